"""Choosing a backend, an order and a number of threads."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from exactgrad.backends import threads
from exactgrad.backends.selection import current_backend, use_backend, use_order
from exactgrad.errors import ArgumentError, BackendError

_FIRST_USE = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[1:]))  # as if they were not installed
from exactgrad.backends.selection import current_backend
from exactgrad.errors import BackendError
try:
    print(current_backend().name)
except BackendError as error:
    print(error)
"""


def first_use(asked, *missing):
    command = [sys.executable, "-c", _FIRST_USE, *missing]
    environment = {**os.environ, "EXACTGRAD_BACKEND": asked}
    return subprocess.check_output(command, env=environment, text=True).strip()


def in_force():
    return current_backend().name, current_backend().order.name


@pytest.mark.parametrize("backend", ["native"], indirect=True)
def test_the_default_is_native_where_it_runs(backend):
    assert first_use("") == "native"


def test_without_llvmlite_the_default_is_numpy_and_native_is_an_error():
    assert first_use("", "llvmlite") == "numpy"
    assert first_use("native", "llvmlite").startswith("the native backend cannot run here")


def test_the_environment_names_the_default():
    assert first_use(" Reference\r") == "reference"
    assert "'gpu' in EXACTGRAD_BACKEND; choose from reference, numpy" in first_use("gpu")


def test_blocks_nest_and_are_undone_by_an_error():
    with use_backend("NumPy"), use_order(" Sequential"):
        with use_backend("reference"):
            assert in_force() == ("reference", "sequential")
        with pytest.raises(KeyError), use_backend("reference"), use_order("runs"):
            raise KeyError
        assert in_force() == ("numpy", "sequential")


def test_a_block_in_one_thread_leaves_the_others_alone():
    with ThreadPoolExecutor(1) as pool, use_backend("numpy"):
        block = use_backend("reference")
        pool.submit(block.__enter__).result()
        assert (pool.submit(in_force).result()[0], in_force()[0]) == ("reference", "numpy")
        pool.submit(block.__exit__, None, None, None).result()


@pytest.mark.parametrize("name", ["", "blas", None])
def test_unknown_names_are_refused_with_the_choices(name):
    with pytest.raises(BackendError, match="choose from reference, numpy"), use_backend(name):
        pass
    with (
        pytest.raises(ArgumentError, match="choose from runs, runs:fma, sequential"),
        use_order(name),
    ):
        pass


@pytest.fixture
def threads_variable(monkeypatch):
    monkeypatch.setattr(threads, "_count", None)
    return lambda value: monkeypatch.setenv("EXACTGRAD_THREADS", value)


def test_the_thread_count_comes_from_the_call_then_the_environment(threads_variable):
    threads_variable(" 3 ")
    assert threads.get_num_threads() == 3
    threads.set_num_threads(np.int64(5))
    assert threads.get_num_threads() == 5
    assert type(threads.get_num_threads()) is int


def test_the_default_thread_count_is_the_usable_cores_up_to_16(threads_variable, monkeypatch):
    threads_variable("")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert threads.get_num_threads() == 16


@pytest.mark.parametrize("value", ["0", "-1", "257", "two", "1.5", "²", "9" * 5000], ids=range(7))
def test_a_bad_thread_variable_is_named(threads_variable, value):
    threads_variable(value)
    with pytest.raises(ArgumentError, match=r"EXACTGRAD_THREADS must be .* from 1 to 256"):
        threads.get_num_threads()


@pytest.mark.parametrize("count", [0, 257, 2.0, "2", None, True])
def test_a_bad_thread_count_changes_nothing(threads_variable, count):
    threads_variable("3")
    with pytest.raises(ArgumentError, match="from 1 to 256"):
        threads.set_num_threads(count)
    assert threads.get_num_threads() == 3
