"""`make platforms` can fail: on other bits or bytes, on the wrong platform, and without a tool."""

import json
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from exactgrad.backends.numpy import NumpyKernels, binary64
from exactgrad.goldens import bundled

SCRIPTS = Path(__file__).resolve().parents[1] / ".ci" / "platforms"
GOLDEN = "ops-linear"


@pytest.fixture
def guest(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(SCRIPTS)
    usual = [str(tmp_path), "--backends", "numpy", "--goldens", GOLDEN]
    return lambda *options: import_module("guest").main([*usual, *options])


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(SCRIPTS)
    module = import_module("run")
    monkeypatch.setattr(module, "OUT", tmp_path)
    return module


def test_the_written_golden_is_the_committed_one(guest, tmp_path):
    assert guest("--claims", f"endian={sys.byteorder}") == 0
    assert (tmp_path / f"{GOLDEN}.numpy.json").read_bytes() == bundled.path_of(GOLDEN).read_bytes()
    assert json.loads((tmp_path / "report.json").read_text())["same"] == {"numpy": 1}


def test_a_product_that_is_one_ulp_off_fails(guest, monkeypatch, capsys):
    matmul = NumpyKernels.matmul
    up = np.float32(np.inf)
    monkeypatch.setattr(NumpyKernels, "matmul", lambda *call: np.nextafter(matmul(*call), up))
    with np.errstate(all="ignore"):
        assert guest() == 1
    assert f"{GOLDEN} on numpy: " in capsys.readouterr().out


def test_a_binary64_sum_that_is_rounded_twice_fails(guest, monkeypatch, capsys):
    if np.finfo(np.longdouble).nmant != 63:
        pytest.skip("long double is not the x87's")
    monkeypatch.setitem(binary64._CALLS, "add", lambda a, b: (np.longdouble(a) + b).astype(float))
    assert guest() == 1
    assert "binary64 on numpy: " in capsys.readouterr().out


def test_the_reference_gives_the_binary64_digest(guest):
    assert guest("--backends", "reference") == 0


def test_the_same_results_in_other_bytes_fail(guest, monkeypatch, tmp_path, capsys):
    crlf = tmp_path / "crlf.json"
    crlf.write_bytes(bundled.path_of(GOLDEN).read_bytes().replace(b"\n", b"\r\n"))
    monkeypatch.setattr(bundled, "path_of", lambda name: crlf)
    assert guest() == 1
    assert "the same results in other bytes" in capsys.readouterr().out


def test_a_choice_of_no_goldens_fails(guest, capsys):
    assert guest("--goldens", "none") == 1
    assert "no golden for numpy matches none" in capsys.readouterr().out


def test_a_python_that_is_not_the_platform_claimed_fails(run, monkeypatch, capsys):
    monkeypatch.setattr(run, "emulator", lambda architecture: [sys.executable])
    assert run.main(["armhf"]) == 1
    printed = capsys.readouterr().out
    assert "bits is 64, not 32" in printed
    assert "armhf: FAILED" in printed


def test_a_missing_tool_fails(run, monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    assert run.main(["newest"]) == 1
    assert "micromamba must be on the PATH" in capsys.readouterr().out


def test_proofs_with_different_digests_fail(run, monkeypatch, capsys):
    for name in ("wasm", "i386"):
        monkeypatch.setitem(run.PLATFORMS, name, lambda space, n=name: space.facts.update(proof=n))
    assert run.main(["WASM,", "i386"]) == 1
    assert "digests differ" in capsys.readouterr().out


def test_an_unknown_platform_is_refused(run, capsys):
    with pytest.raises(SystemExit, match="2"):
        run.main(["vax"])
    assert "unknown platform 'vax'; choose from aarch64" in capsys.readouterr().err
