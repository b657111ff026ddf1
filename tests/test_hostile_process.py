"""Whole runs in a process that works against them: CPU modes, threads, forks and bad caches."""

import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from types import CodeType

import pytest

import exactgrad as eg
from exactgrad import softfloat as sf
from exactgrad.backends import fpstate
from exactgrad.goldens.targets import RunInputs, load_targets
from exactgrad.goldens.verify import verify
from support import workload
from support.cpu_modes import MODES, cpu_mode

each_mode = pytest.mark.parametrize("mode", MODES)
on_native = pytest.mark.parametrize("fast_backend", ["native"], indirect=True)

GOLDENS = {
    "reference": ["ops-rows"],
    "native": ["ops-elementwise", "ops-rows", "ops-mixers", "ssm-ragged"],
}
OUTCOMES = """
from support.workload import outcome
print(json.dumps({name: outcome(name) for name in ("native", "numpy", "reference")}))
"""
PRODUCT = "from support.workload import product; print(json.dumps(product()))"


def start(*lines, environment=(), **options):
    """A new interpreter, whose default backend is native."""
    settings = {"EXACTGRAD_BACKEND": "native", **dict(environment)}
    return subprocess.Popen(
        [sys.executable, "-c", "\n".join(["import json", *lines])],
        cwd=Path(__file__).parent,
        env=os.environ | {name: str(value) for name, value in settings.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def answer(process):
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert (process.returncode, errors) == (0, "")
    return json.loads(output)


def entering(mode):
    with cpu_mode(mode):  # skips where no mode can be set
        return f"from support.cpu_modes import cpu_mode; (m := cpu_mode({mode!r})).__enter__()"


@cache
def expected(backend):
    with eg.use_backend("numpy"):
        return workload.training() if backend == "reference" else workload.outcome("numpy")


def assert_names_cause_and_cure(message, mode):
    if mode == "flush":
        assert "flush-to-zero" in message
        assert "set_flush_denormal(False)" in message
    else:
        assert "round to nearest even" in message
        assert "fesetround(FE_TONEAREST)" in message


def assert_right_or_refused(outcomes, mode):
    for backend, outcome in outcomes.items():
        if backend == "numpy" and mode:
            assert_names_cause_and_cure(outcome, mode)
        else:
            assert outcome == expected(backend), backend


# The floating-point state


@each_mode
def test_a_mode_set_after_import_in_a_worker_thread(backend, mode):
    def work():
        with cpu_mode(mode):
            subjects = [load_targets([name], RunInputs())[0] for name in GOLDENS.get(backend, [])]
            verdicts = [verify(subject.golden, subject.run, backend) for subject in subjects]
            return workload.outcome(backend), verdicts, fpstate.fault()

    with ThreadPoolExecutor(1) as worker:
        outcome, verdicts, fault = worker.submit(work).result()
    assert_right_or_refused({backend: outcome}, mode)
    assert [verdict.difference for verdict in verdicts] == [None] * len(verdicts)
    assert_names_cause_and_cure(fault, mode)  # the user's mode is left as it was


@on_native
@pytest.mark.parametrize("mode", ["up", "toward_zero"])
def test_a_mode_set_before_import_and_before_the_pool_starts(fast_backend, mode):
    assert_right_or_refused(answer(start(entering(mode), OUTCOMES)), mode)


@on_native
def test_what_is_compiled_in_a_wrong_mode_is_right_then_and_later(fast_backend, tmp_path):
    """Python's bytecode and the kernels both outlive the process that compiled them."""
    library = tmp_path / "exactgrad"
    shutil.copytree(eg.__path__[0], library, ignore=shutil.ignore_patterns("__pycache__"))
    fresh = {"PYTHONPATH": tmp_path, "EXACTGRAD_CACHE_DIR": tmp_path / "kernels"}
    fresh |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": ""}
    assert_right_or_refused(answer(start(entering("down"), OUTCOMES, environment=fresh)), "down")
    kernels = set((tmp_path / "kernels").iterdir())
    assert kernels
    assert list(library.glob("__pycache__/optim.*.pyc"))
    assert_right_or_refused(answer(start(OUTCOMES, environment=fresh)), None)
    assert set((tmp_path / "kernels").iterdir()) == kernels


@on_native
def test_a_library_built_with_fast_math(fast_backend, tmp_path):
    with cpu_mode("flush"):  # skips on other systems
        if not shutil.which("gcc"):
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs gcc")
    # From version 13 on, gcc links this start-up code into a library only on request.
    startup = subprocess.check_output(["gcc", "-print-file-name=crtfastmath.o"], text=True).strip()
    source, library = tmp_path / "fast.c", tmp_path / "fast.so"
    source.write_text("float half(float x) { return x / 2; }")
    subprocess.run(["gcc", "-shared", "-ffast-math", source, startup, "-o", library], check=True)
    loading = f"import ctypes; ctypes.CDLL({str(library)!r})"
    assert_right_or_refused(answer(start(loading, OUTCOMES)), "flush")


def floats_in(constant):
    if isinstance(constant, float):
        yield constant
    elif isinstance(constant, CodeType | tuple | frozenset):
        for inner in getattr(constant, "co_consts", constant):
            yield from floats_in(inner)


def test_no_literal_of_the_library_depends_on_the_mode_that_compiles_it():
    """Python may read 1e-6 as a neighbouring double. In binary32 that must make no difference."""
    moved = set()
    for path in Path(eg.__path__[0]).rglob("*.py"):
        source = path.read_text("utf-8")
        if not (right := list(floats_in(compile(source, path, "exec")))):
            continue
        for mode in MODES:
            with cpu_mode(mode):
                found = list(floats_in(compile(source, path, "exec")))
            assert set(map(sf.from_number, found)) == set(map(sf.from_number, right)), (path, mode)
            if set(map(float.hex, found)) != set(map(float.hex, right)):
                moved.add(path)
    # The estimates use all 53 bits.
    assert [path for path in moved if "backends" in path.parts[-3:]] == []


# Threads and forks

CROWD = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
import exactgrad as eg
sys.setswitchinterval(1e-4)
together = threading.Barrier(6)

def call(backend, order):
    together.wait()
    with eg.use_backend(backend), eg.use_order(order):
        w = eg.tensor([2**24] + [1] * 299, requires_grad=True)
        losses = [eg.sum(w * (i + 1)) for i in range(10)]
    for loss in losses:
        loss.backward()
    return [losses[0].item(), w.grad.tolist() == [55] * 300]

with ThreadPoolExecutor(6) as pool:
    orders = ["runs"] * 3 + ["sequential"] * 3
    print(json.dumps(list(pool.map(call, ["native", "numpy", "reference"] * 2, orders))))
"""


@on_native
def test_threads_that_all_start_at_once_keep_their_own_backend_and_order(fast_backend):
    assert answer(start(CROWD)) == [[2**24 + 44, True]] * 3 + [[2**24, True]] * 3


def test_concurrent_training_runs(fast_backend):
    backends = [fast_backend, "reference", fast_backend, "numpy"]
    with workload.threads(3), ThreadPoolExecutor(len(backends)) as pool:
        assert list(pool.map(workload.outcome, backends)) == list(map(expected, backends))


@on_native
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_while_another_thread_is_in_the_compiler(fast_backend):
    from exactgrad.backends.native import compiler, dispatch

    function, right, done = dispatch.caller(), expected("native")["product"], threading.Event()
    assert workload.product() == right

    def keep_compiling():
        while not done.is_set():
            compiler.address_of(function)

    def child_status():
        if child := os.fork():
            return os.waitpid(child, 0)[1]
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)  # ends a deadlock
            compiler.address_of(function)
            os._exit(workload.product() != right)
        finally:
            os._exit(2)

    with ThreadPoolExecutor(1) as other:
        other.submit(keep_compiling)
        try:
            assert not any(child_status() for _ in range(8))
        finally:
            done.set()


# The kernel cache


def product_with(folder, *lines, **options):
    return start(*lines, PRODUCT, environment={"EXACTGRAD_CACHE_DIR": folder}, **options)


@on_native
def test_processes_that_fill_one_cache_at_once(fast_backend, tmp_path):
    processes = [product_with(tmp_path), product_with(tmp_path, entering("flush"))]
    assert list(map(answer, processes)) == [expected("native")["product"]] * 2
    assert {entry.suffix for entry in tmp_path.iterdir()} == {".kernel"}


OLDER_VERSION = """
from exactgrad.backends.native.ir import Function
source = Function.source
Function.source = lambda self: source(self).replace("fadd", "fsub")
"""


def obey_permissions():
    """Root gives up its right to ignore them; for anybody else this does nothing."""
    drop_from_bounding_set, override = 24, 1
    ctypes.CDLL(None).prctl(drop_from_bounding_set, override, 0, 0, 0)


@on_native
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's capabilities")
def test_a_cache_that_is_stale_and_then_damaged_and_read_only(fast_backend, tmp_path):
    right = expected("native")["product"]
    assert answer(product_with(tmp_path, OLDER_VERSION)) != right
    assert answer(product_with(tmp_path)) == right
    entries = sorted(tmp_path.iterdir())
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:-64] + bytes(range(64)))
    before = {entry: entry.read_bytes() for entry in entries}
    tmp_path.chmod(0o500)
    try:
        probe = ["test", "-w", tmp_path]
        if subprocess.run(probe, preexec_fn=obey_permissions).returncode == 0:
            pytest.skip("permissions do not bind this account")
        assert answer(product_with(tmp_path, preexec_fn=obey_permissions)) == right
    finally:
        tmp_path.chmod(0o700)
    assert {entry: entry.read_bytes() for entry in tmp_path.iterdir()} == before
