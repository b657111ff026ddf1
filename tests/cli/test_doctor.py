import json
import os
import subprocess
import sys
from types import SimpleNamespace

import gmpy2
import numpy as np
import pytest

from exactgrad import doctor
from exactgrad.backends import threads
from exactgrad.backends.numpy import NumpyKernels
from exactgrad.backends.selection import BACKEND_NAMES
from support.cpu_modes import cpu_mode
from support.goldens import exactgrad

on_native = pytest.mark.parametrize("fast_backend", ["native"], indirect=True)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(doctor, "_GOLDENS", ("ops-rows",))
    monkeypatch.setattr(doctor, "_REFERENCE_GOLDENS", ("ops-rows",))


def report(status):
    result = exactgrad("doctor", "--json")
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def statuses(found):
    return {backend: results[0]["status"] for backend, results in found["goldens"].items()}


def in_a_new_process(missing, **settings):
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({['torch', *missing]!r}));"
        "from exactgrad_cli.main import main; main()"
    )
    clean = {key: value for key, value in os.environ.items() if key != "EXACTGRAD_BACKEND"}
    command = [sys.executable, "-c", program, "doctor"]
    return subprocess.run(command, env=clean | settings, capture_output=True, text=True)


def test_a_sound_machine():
    found = report(0)
    assert found["status"] == "same"
    assert list(found["backends"]) == list(BACKEND_NAMES)
    assert set(statuses(found).values()) == {"same"}
    assert list(found["contrast"]) == ["numpy"]


def test_it_needs_only_numpy_mpmath_and_click():
    done = in_a_new_process(["rich", "safetensors", "llvmlite", "threadpoolctl"])
    assert (done.returncode, done.stderr) == (0, "")
    assert "numpy: 6 of 6 the same" in done.stdout
    assert "the native backend cannot run here" in done.stdout


@on_native
def test_every_broken_setting_is_named(fast_backend):
    settings = {f"EXACTGRAD_{name}": "\x1b[2J" for name in ("BACKEND", "THREADS", "VECTOR")}
    done = in_a_new_process([], **settings)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    problems = "".join(line for line in done.stdout.splitlines() if "PROBLEM" in line)
    assert all(name in problems for name in settings)
    assert "\x1b" not in done.stdout + done.stderr


def test_threads_on_the_command_line_get_past_a_broken_setting(monkeypatch):
    monkeypatch.setenv("EXACTGRAD_THREADS", "many")
    monkeypatch.setattr(threads, "_count", None)
    assert "EXACTGRAD_THREADS" in report(2)["error"]
    assert exactgrad("doctor", "--threads=1").exit_code == 0


def test_a_wrong_rounding_mode():
    with cpu_mode("up"):
        found = report(2)
    assert "fesetround" in found["error"]
    assert statuses(found).items() >= {"reference": "same", "numpy": "error"}.items()
    assert found["contrast"]["numpy"]["sqrt"]["different"] > 500


def test_a_faulty_backend_is_different(monkeypatch):
    sound = NumpyKernels.sum
    monkeypatch.setattr(NumpyKernels, "sum", lambda *args: np.asarray(np.negative(sound(*args))))
    result = exactgrad("doctor")
    assert result.exit_code == 1
    assert "DIFFERENT ops-rows" in result.output
    assert "reference: 1 of 1 the same" in result.output


@on_native
def test_a_bad_cache_is_reported_and_is_no_failure(fast_backend, folder, monkeypatch):
    report(0)  # loads the kernels
    (folder / "old.kernel").write_bytes(b"rubbish")
    monkeypatch.setenv("EXACTGRAD_CACHE_DIR", str(folder))
    assert report(0)["cache"].items() >= {"entries": 1, "damaged": 1, "unwritable": None}.items()
    monkeypatch.setenv("EXACTGRAD_CACHE_DIR", str(folder / "text.txt" / "cache"))
    assert "cannot be written (there is no folder" in exactgrad("doctor").output


def test_a_broken_pytorch_is_reported_and_is_no_failure(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(__spec__="broken"))
    result = exactgrad("doctor")
    assert result.exit_code == 0
    assert "torch could not be measured: AttributeError" in result.output


def test_the_contrast_counts_exactly_what_is_planted(monkeypatch):
    def exp(x):
        with gmpy2.context(gmpy2.ieee(32)):
            y = np.array([float(gmpy2.exp(value)) for value in x.tolist()], np.float32)
        y.view(np.uint32)[[5, 70]] += np.array([1, 3], np.uint32)
        return y

    monkeypatch.setattr(np, "exp", exp)
    assert doctor.contrast("numpy")["exp"] == (2000, 2, 3)
