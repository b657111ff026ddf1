"""What version 2 of the numerics corrects, what it leaves alone, and how a version is carried."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import exactgrad as eg
from exactgrad.arith.reductions import variances_and_means
from exactgrad.backends.arrays import to_host
from exactgrad.backends.backend import Backend, observe_calls
from exactgrad.backends.orders import find_order
from exactgrad.backends.precise import PreciseKernels
from exactgrad.backends.selection import current_backend, impose
from exactgrad.errors import ArgumentError
from exactgrad.goldens import bundled
from exactgrad.goldens.format import read_golden
from exactgrad.goldens.verify import verify
from exactgrad.recipes import BUNDLED
from support.floats import assert_same_bits
from support.goldens import TEXT, TINY_OPTIONS, exactgrad

LOG_3 = np.float32(1.0986123)
CONSTANT = [1234.567] * 768


@pytest.mark.parametrize("logit", [5e7, 1e4, -3e38])
def test_cross_entropy_ignores_an_offset(backend, logit):
    x = [[logit] * 3]
    assert eg.cross_entropy(x, [0]).item() == LOG_3
    assert eg.soft_cross_entropy(x, [[1, 0, 0]]).item() == LOG_3
    assert eg.soft_cross_entropy(x, [[1 / 3] * 3]).item() == LOG_3


def test_targets_that_are_no_distribution_keep_the_offset():
    assert eg.soft_cross_entropy([[5e7] * 2], [[0.25, 0.25]]).item() == 2.5e7


def test_norms_of_hard_rows(backend):
    assert_same_bits(eg.layernorm(CONSTANT), eg.zeros(768))
    assert eg.rmsnorm([1e20, 2e20]).tolist() == pytest.approx([0.4**0.5, 1.6**0.5], rel=2**-22)
    assert eg.mean([3e38, 3e38]).item() == np.float32(3e38)


def test_version_1_keeps_its_wrong_answers(backend):
    with eg.use_numerics(1):
        assert eg.cross_entropy([[5e7] * 3], [0]).item() == 0
        assert eg.cross_entropy([[1e4] * 3], [0]).item() == np.float32(1.0986328)
        assert abs(eg.layernorm(CONSTANT)[0].item()) == pytest.approx(0.525, abs=1e-3)
        assert eg.rmsnorm([1e20, 2e20]).tolist() == [0, 0]


def _with_gradient(function, row, version):
    x = eg.tensor(row, requires_grad=True)
    with eg.use_numerics(version):
        y = function(x)
    y.backward(eg.pattern_init(y.numel(), 3).reshape(y.shape) + 1)
    return eg.concat([y.detach().flatten(), x.grad.flatten()])


@pytest.mark.parametrize("function", [eg.layernorm, eg.rmsnorm, eg.mean])
@pytest.mark.parametrize(
    "row",
    [[0.0] * 5, [-0.0] * 5, [3.0] * 8, [1e9], [1e-30], [1000, 1001], [np.inf, 1], [np.nan, 1]],
)
def test_hard_rows_that_were_right_keep_their_bits(function, row):
    assert_same_bits(_with_gradient(function, row, 2), _with_gradient(function, row, 1))


@pytest.mark.parametrize("function", [eg.layernorm, eg.rmsnorm])
def test_a_row_does_not_depend_on_its_batch(backend, function):
    rows = [[0.3, -1.7, 0.9], [100.3, 100.1, 100.6], [1e6 + 0.3, 1e6, 1e6], [1e20, 3e20, -2e20]]
    x, g = eg.tensor(rows, requires_grad=True), [0.7, 1.3, -0.2]
    (y := function(x)).backward([g] * len(rows))
    for i, row in enumerate(rows):
        (alone := function(leaf := eg.tensor(row, requires_grad=True))).backward(g)
        assert_same_bits(eg.stack([y[i], x.grad[i]]), eg.stack([alone, leaf.grad]))


def test_ordinary_rows_take_no_more_primitives():
    def primitives(version):
        x, calls = eg.pattern_init(24, 3).reshape(4, 6).detach().requires_grad_(), []
        with eg.use_numerics(version), observe_calls(lambda call: calls.append(call.primitive)):
            y = eg.layernorm(eg.rmsnorm(x))
            losses = eg.cross_entropy(y, [0] * 4), eg.soft_cross_entropy(y, x), eg.mse(x, y)
            eg.stack(losses).mean().backward()
            eg.optim.clip_grad_norm_([x], 1)
        return calls

    assert primitives(2) == primitives(1)


def test_a_lesson_lists_the_same_roundings_under_both_versions(backend):
    def listed(version):
        with eg.use_numerics(version), eg.teach.roundings() as made:
            eg.cross_entropy(eg.layernorm(eg.rmsnorm([[0.3, -1.7, 0.9]])), [0])
        return list(made)

    assert listed(2) == listed(1)


def test_the_binary64_twin_keeps_the_version():
    with eg.use_numerics(1):
        assert current_backend().binary64.numerics == 1


def test_the_careful_formulas_hold_in_binary64(backend):
    be = current_backend().binary64
    rows = be.cast(np.array([[1e200, 2e200, 3e200], [1e-200, 2e-200, 3e-200], [0.1] * 3]))
    deviations, _ = variances_and_means(be, rows, 1, root=True)
    assert to_host(deviations).tolist() == pytest.approx([1e200, 1e-200, 0], rel=2**-51, abs=0)


def test_the_careful_formulas_hold_at_high_precision():
    row = [1e20, 1.0001e20, 1.0003e20]
    with impose(Backend(PreciseKernels(), find_order("sequential"), numerics=2)):
        precise = eg.layernorm(row).tolist()
    assert precise == pytest.approx(eg.layernorm(row).tolist(), rel=1e-6)


def test_gradcheck_sees_what_version_2_corrects():
    x = eg.tensor([1e20, 2e20, -4e20])
    assert eg.gradcheck(eg.rmsnorm, x)
    assert eg.gradcheck(eg.layernorm, eg.tensor([1e6, 1e6 + 1, 1e6 + 2.5, 1e6 - 7]))


def test_a_node_keeps_its_version():
    for forward, backward in ((1, 2), (2, 1)):
        x = eg.tensor([1e20, 2e20], requires_grad=True)
        with eg.use_numerics(forward):
            y = eg.rmsnorm(x)
        with eg.use_numerics(backward):
            y.backward([1, 0])
        assert (x.grad[0].item() > 0) == (forward == 2)


@pytest.mark.parametrize("version", [0, 3, -1, 1.5, True, None, "two"])
def test_an_unknown_version_is_refused(version):
    with (
        pytest.raises(ArgumentError, match=r"unknown numerics version .*choose from 1, 2"),
        eg.use_numerics(version),
    ):
        pass


@pytest.mark.parametrize(
    ("value", "output"), [(" 1 ", "[0.0]"), ("", "[1.0]"), ("v2", "'v2' in EXACTGRAD_NUMERICS")]
)
def test_the_environment_sets_the_default(value, output):
    code = "import exactgrad as eg; print(eg.rmsnorm([1e20]).tolist())"
    env = os.environ | {"EXACTGRAD_NUMERICS": value, "EXACTGRAD_BACKEND": "numpy"}
    done = subprocess.run(
        [sys.executable, "-c", code], env=env, capture_output=True, text=True, check=False
    )
    assert output in done.stdout + done.stderr


TRAINING = [name for name in BUNDLED if not name.startswith("ops-")]


@pytest.mark.parametrize("name", TRAINING)
def test_a_bundled_run_is_the_same_under_version_2(name):
    golden = read_golden(bundled.path_of(name))
    assert golden.header.numerics == 1
    golden = replace(golden, header=replace(golden.header, numerics=2))
    _, run = bundled.header_and_run(BUNDLED[name])
    assert verify(golden, run, eg.available_backends()[-1]).difference is None


def test_the_golden_of_hard_inputs_needs_version_2():
    golden = read_golden(bundled.path_of("ops-hard-inputs"))
    golden = replace(golden, header=replace(golden.header, numerics=1))
    assert verify(golden, bundled.header_and_run(BUNDLED["ops-hard-inputs"])[1], "numpy").difference


SCRIPT = """\
import exactgrad as eg

x = eg.tensor([[5e7] * 3], requires_grad=True)
eg.cross_entropy(x, [0]).backward()
with eg.use_numerics(1):
    eg.cross_entropy(x, [0]).backward()
"""


@pytest.mark.parametrize(("version", "loss"), [(1, 0), (2, LOG_3)])
def test_a_golden_is_replayed_under_its_version(tmp_path, monkeypatch, version, loss):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.py").write_text(SCRIPT)
    with eg.use_numerics(version):
        assert exactgrad("record", "--golden", "a.json", "a.py").exit_code == 0
    stored = json.loads((tmp_path / "a.json").read_text())
    assert stored["numerics_version"] == version
    assert [np.float32(entry["loss"]) for entry in stored["results"]] == [loss, 0]
    with eg.use_numerics(3 - version):
        result = exactgrad("verify", "a.json", "--script", "a.py", "--spot-check", "20")
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize(("logit", "status"), [("5e7", 1), ("5.0", 0)])
def test_goldens_of_two_versions_differ_only_if_results_do(tmp_path, monkeypatch, logit, status):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.py").write_text(SCRIPT.replace("5e7", logit))
    for version in (1, 2):
        with eg.use_numerics(version):
            assert exactgrad("record", "--golden", f"{version}.json", "a.py").exit_code == 0
    result = exactgrad("diff", "1.json", "2.json")
    assert result.exit_code == status, result.output
    assert "numerics_version: 1 in A, 2 in B" in result.output


@pytest.mark.parametrize("version", [1, 2])
def test_a_resumed_run_goes_on_under_its_version(tmp_path, monkeypatch, version):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_bytes(TEXT)
    command = [
        "train",
        "a.txt",
        *TINY_OPTIONS,
        "--sample=0",
        "--golden=a.json",
        "--checkpoint-every=2",
    ]
    with eg.use_numerics(version):
        assert exactgrad(*command).exit_code == 0
    files = [tmp_path / "a.json", tmp_path / "a.checkpoints" / "step-00000004.safetensors"]
    whole = [file.read_bytes() for file in files]
    for file in files:
        file.unlink()
    with eg.use_numerics(3 - version):
        assert "resuming after step 2" in exactgrad(*command, "--resume").output
    assert [file.read_bytes() for file in files] == whole
    assert json.loads(whole[0])["numerics_version"] == version
