"""`exactgrad prove` passes, and catches each kind of fault when one is planted."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from exactgrad.backends import numpy as numpy_backend
from exactgrad.backends.numpy import NumpyKernels
from exactgrad.backends.threads import get_num_threads
from exactgrad.prove import oracle, runner, sums, sweeps
from exactgrad_cli.prove import prove as command
from support.goldens import assert_refused, exactgrad
from support.spots import spoil

_MAP = NumpyKernels.map


def prove(*args):
    return exactgrad("prove", *args, "--backend=numpy", "--out=c.json")


def assert_disproved(folder, result, *words):
    assert result.exit_code == 1, result.output
    line = next(line for line in result.stdout.splitlines() if line.startswith("COUNTEREXAMPLE"))
    assert all(word in line for word in words), line
    assert json.loads((folder / "c.json").read_text())["status"] == "disproved"
    assert line in exactgrad("prove", "--show=c.json").stdout


def plant_in_map(monkeypatch, fault):
    def faulty(self, formula, operands, shape, spans):
        (result,) = _MAP(self, formula, operands, shape, spans)
        with np.errstate(all="ignore"):
            return (fault(result, *operands),)

    monkeypatch.setattr(NumpyKernels, "map", faulty)


def test_the_quick_pass_holds_and_its_results_are_those_of_every_machine(folder):
    result = exactgrad("prove", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["status"]) == (0, "proved")
    assert [claim["name"] for claim in report["operations"]] == list(runner.NAMES)
    assert report["digest"] == "7686c6246d9adb6f536d75a392ecb0fa2cee54297ef56dc09ff5a81d3963e1be"
    shown = exactgrad("prove", "--show", "certificate-quick.json", "--json")
    assert json.loads(shown.stdout) == report


def test_the_help_lists_every_operation():
    listed = command.help.replace(",", " ").replace(";", " ").split()
    assert {*runner.NAMES, *sums.ON_REQUEST} <= set(listed)


def test_a_contraction_is_caught(folder, monkeypatch):
    def contracted(result, a, b, c):
        return (a.astype(np.float64) * b + c).astype(np.float32)

    plant_in_map(monkeypatch, contracted)
    assert_disproved(folder, prove("unfused"), "unfused of", "numpy gives", "the reference")


_LET_LLVM_FUSE = """
from exactgrad.backends.native import ir, vectors
from exactgrad_cli.main import main

binary = ir.Value.binary
ir.Value.binary = lambda x, integer, real, *rest: binary(x, integer, real + " contract", *rest)
vectors.broadcasts_in_multiply = lambda: False
main(["prove", "matmul", "--backend=native"])
"""


@pytest.mark.parametrize("fast_backend", ["native"], indirect=True)
def test_a_compiler_that_contracts_the_matrix_product_is_caught(fast_backend, folder):
    from exactgrad.backends.native.target import target

    if target().name == "sse":
        pytest.skip("this level has no fused multiply-add")
    command = [sys.executable, "-c", _LET_LLVM_FUSE]
    settings = os.environ | {"EXACTGRAD_CACHE_DIR": str(folder)}
    done = subprocess.run(command, env=settings, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (1, "")
    assert "COUNTEREXAMPLE matmul of" in done.stdout


@pytest.mark.parametrize("name", ["add", "mul", "exp"])
def test_a_flush_is_caught(folder, monkeypatch, name):
    plant_in_map(monkeypatch, lambda y, *_: np.where(abs(y) < 2.0**-126, y * np.float32(0), y))
    assert_disproved(folder, prove(name), f"{name} of", "0000000 (")


@pytest.mark.parametrize("name", ["sum", "dot"])
def test_a_reordered_sum_is_caught(folder, monkeypatch, name):
    total = numpy_backend.sums._one_by_one
    monkeypatch.setattr(numpy_backend.sums, "_one_by_one", lambda x, s: total(x[..., ::-1], s))
    assert_disproved(folder, prove(name), f"{name} of", "the reference")


@pytest.mark.parametrize(
    ("name", "kernel"),
    [("dot:fma", "fused_dot"), ("matmul:fma", "fused_matmul"), ("matmul:mma", "mma")],
)
def test_the_other_orders_are_proved_by_name(folder, monkeypatch, name, kernel):
    monkeypatch.setattr(sums, "EDGES", (17,))
    monkeypatch.setattr(sums, "_LONG", (33,))
    assert prove(name).exit_code == 0
    spoil(monkeypatch, kernel)
    assert_disproved(folder, prove(name), name.partition(":")[2], "the reference")


def test_a_product_that_depends_on_layout_and_threads_is_caught(folder, monkeypatch):
    matmul = NumpyKernels.matmul

    def faulty(self, a, b, start, terms, wanted, run):
        is_split = get_num_threads() == 3 and not b.flags.c_contiguous
        return matmul(self, a, b, start, terms, wanted, 8 if is_split else run)

    monkeypatch.setattr(NumpyKernels, "matmul", faulty)
    assert_disproved(folder, prove("matmul"), "matmul of", "on 3 threads")


def test_an_exp_that_is_one_ulp_off_on_one_input_is_caught(folder, monkeypatch):
    def off_by_one(y, x):
        return (y.view(np.uint32) + (x.view(np.uint32) == 0x3F123456)).view(np.float32)

    assert prove("exp", "--slices=3f").exit_code == 0
    plant_in_map(monkeypatch, off_by_one)
    assert_disproved(folder, prove("exp", "--slices=3f"), "exp of 3F123456", "the oracle")


def test_a_wrong_reference_is_caught_on_a_close_call(folder, monkeypatch):
    from exactgrad.backends import reference

    log = reference._OPERATIONS["log"]
    monkeypatch.setitem(reference._OPERATIONS, "log", lambda x: log(x) + (x == 0x41178FEB))
    with pytest.raises(runner.DisprovedError, match=r"log of 41178FEB.*reference gives 400FE5E8"):
        sweeps.Sweep("log").check("41", [])


def test_an_oracle_and_a_backend_that_share_a_fault_are_caught_by_the_pin(folder, monkeypatch):
    monkeypatch.setitem(oracle._FUNCTIONS, "neg", oracle._FUNCTIONS["abs"])
    monkeypatch.setattr(sweeps.ops, "neg", sweeps.ops.abs)
    assert_disproved(folder, prove("neg", "--slices=01"), "neg over slice 01", "the pin")


def test_an_interrupted_sweep_resumes(folder, monkeypatch):
    check, pieces = sweeps.Sweep.check, []

    def interrupted(self, piece, backends):
        pieces.append(piece)
        if len(pieces) == 3:
            raise KeyboardInterrupt
        return check(self, piece, backends)

    assert prove("abs", "--slices=7e-80").exit_code == 0
    whole = (folder / "c.json").read_bytes()
    monkeypatch.setattr(sweeps.Sweep, "check", interrupted)
    assert prove("abs", "--slices=7e-80").exit_code == 130
    assert exactgrad("prove", "--show=c.json").exit_code == 2
    assert_refused(prove("neg", "--slices=00"), "holds an unfinished proof")
    assert "2 of 3 pieces are done" in prove("abs", "--slices=7e-80").stdout
    assert pieces == ["7E", "7F", "80", "80"]
    assert (folder / "c.json").read_bytes() == whole


def test_a_finished_sweep_or_a_newer_certificate_is_not_replaced(folder):
    assert prove("neg", "--slices=00").exit_code == 0
    sweep = (folder / "c.json").read_text()
    for text, args, cause in [
        (sweep, [], "would not repeat"),
        (sweep, ["--slices=01"], "would not repeat"),
        (sweep.replace('"processor": "', '"processor": "other '), ["--slices=00"], "not repeat"),
        (sweep.replace('"format_version": 2', '"format_version": 3'), [], "newer exactgrad"),
    ]:
        (folder / "c.json").write_text(text)
        assert_refused(prove("neg", *args), cause)
        assert (folder / "c.json").read_text() == text


def test_the_default_name_tells_slices_and_backends_apart(folder):
    assert exactgrad("prove", "neg", "--slices=01", "--backend=numpy").exit_code == 0
    assert (folder / "certificate-neg-numpy-slices-01.json").exists()


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["cosh"], "no proof of 'cosh'"),
        (["exp", "--slices=100"], "hex numbers up to FF"),
        (["exp", "--slices=80-7F"], "hex numbers up to FF"),
        (["exp", "--slices="], "hex numbers up to FF"),
        (["sum", "--slices=FF"], f"last slice of sum is {sums.ROUNDS - 1:02X}"),
        (["exp", "--backend=reference"], "name a fast backend"),
        (["exp", "--out=text.txt"], "is no certificate"),
        (["--show=g.json"], "not a certificate"),
        (["--show=g.json", "--slices="], "no other options"),
    ],
)
def test_bad_requests_are_refused(args, cause):
    assert_refused(exactgrad("prove", *args), cause)


def test_a_certificate_that_was_edited_is_refused_and_one_saved_another_way_is_not(folder):
    prove("neg")
    text = (folder / "c.json").read_text()
    (folder / "c.json").write_text(text.replace("\n", "\r\n"), encoding="utf-8-sig")
    assert exactgrad("prove", "--show=c.json").exit_code == 0
    (folder / "c.json").write_text(text.replace('"cases": 1', '"cases": 91'))
    assert_refused(exactgrad("prove", "--show=c.json"), "do not add up")


def test_a_damaged_pin_is_no_counterexample(folder, monkeypatch):
    copy = folder / "abs.json"
    shutil.copy(sweeps.path_of("abs"), copy)
    copy.write_text(copy.read_text().replace(sweeps.read_pins("abs")["05"], "0" * 64))
    monkeypatch.setattr(sweeps, "path_of", lambda name: copy)
    result = prove("abs", "--slices=05")
    assert (result.exit_code, "is damaged" in result.stderr) == (2, True)
