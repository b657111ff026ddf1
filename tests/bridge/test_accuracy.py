"""Every kind of operation over offsets and scales, and version 2's exact values in the bridge."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import exactgrad as eg
from exactgrad.torch import exact
from support import accuracy
from support.accuracy import OPERATIONS
from support.floats import assert_same_bits

CONTRACT = (Path(__file__).parents[2] / "docs" / "numerics.md").read_text("utf-8")
STATED = {
    name: [int(error) for error in errors.split(" / ")]
    for name, errors in re.findall(r"`((?:eg|torch)\.[^`]+)` \| (\d+(?: / \d+)?) \|", CONTRACT)
}
# A result moves at 128 of its own ULP. These are of the row's largest, at the bottom of a binade.
LEAST_LOSS = 32


@pytest.mark.parametrize("name", OPERATIONS)
def test_errors_are_as_stated_and_only_wrong_results_move(name):
    op, found = OPERATIONS[name], []
    for row in op.inputs():
        truth, old, new = accuracy.true(op, row), *(accuracy.computed(op, row, v) for v in (1, 2))
        found.append(accuracy.errors(op, row, new, truth))
        has_moved = any(
            not np.array_equal(a, b, equal_nan=True) for a, b in zip(old, new, strict=True)
        )
        is_exact = np.array_equal(new[0], truth[0], equal_nan=True)
        if has_moved and not is_exact and name not in ("torch.log2", "torch.log10"):
            unfloored = op._replace(floor=lambda x: (0, 0))
            assert max(accuracy.errors(unfloored, row, old, truth)) >= LEAST_LOSS, row[:4]
    assert (np.max(found, axis=0) <= STATED[name]).all()


def test_the_contract_states_no_error_that_is_not_measured():
    assert STATED.keys() == OPERATIONS.keys()


def test_the_sweep_shows_the_faults_of_version_1():
    for name in ("eg.layernorm", "eg.cross_entropy", "torch.std", "torch.logsumexp", "torch.norm"):
        assert accuracy.worst_errors(OPERATIONS[name], 1).max() > 2**22


def test_constant_rows_have_no_spread(backend):
    x = torch.full((1, 1, 768), 1234.567)
    with exact():
        norms = (
            F.layer_norm(x, [768]),
            F.group_norm(x, 1),
            F.batch_norm(x, None, None, training=True),
        )
        std, mean = torch.std_mean(torch.full((200,), 7.3))
    for y in norms:
        assert_same_bits(y.numpy(), np.zeros(x.shape, np.float32))
    assert (std.item(), mean.item()) == (0, np.float32(7.3))


@pytest.mark.parametrize("size", [1e20, 1e-25])
def test_std_is_in_range_where_its_squares_are_not(backend, size):
    x = torch.tensor([size, 2 * size, 3 * size], requires_grad=True)
    with exact():
        (y := x.std()).backward()
    assert y.item() == pytest.approx(size, rel=2**-22, abs=0)
    assert x.grad.tolist() == pytest.approx([-0.5, 0, 0.5], abs=2**-22)


@pytest.mark.parametrize(("base", "low", "high"), [(2, -149, 127), (10, -37, 38)])
def test_logarithms_are_exact_at_powers_and_monotonic_across_them(backend, base, low, high):
    ks = np.arange(low, high + 1)
    bits = np.array([float(f"1e{k}") if base == 10 else 2.0**k for k in ks], np.float32).view(
        np.int32
    )
    steps = np.arange(-2, 3) if backend == "reference" else np.arange(-300, 301)
    x = np.maximum(bits[:, None] + steps, 1).astype(np.int32).view(np.float32)
    with exact():
        y = getattr(torch, f"log{base}")(torch.tensor(x)).numpy()
    assert y[:, len(steps) // 2].tolist() == ks.tolist()
    assert (np.diff(y) >= 0).all()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.layer_norm(x, x.shape[1:]),
        lambda x: F.rms_norm(x, x.shape[1:], torch.arange(1.0, 13)) + x,
        lambda x: x.var(1),
        lambda x: x.T.std(0),
        lambda x: x.mean(1),
        lambda x: x.norm(dim=1),
        lambda x: x.norm(3, dim=1),
        lambda x: F.pairwise_distance(x, torch.zeros(12), -2),
        lambda x: (
            F.cosine_embedding_loss(x, x.flip(1), torch.ones(len(x)), reduction="none") + x.sum(1)
        ),
        lambda x: x.logsumexp(1),
    ],
)
def test_a_row_does_not_depend_on_its_batch(function):
    def run(rows):
        x = torch.tensor(rows, requires_grad=True)
        with exact():
            y = function(x)
            y.backward(torch.arange(1.0, 13)[: y[0].numel()].expand(len(x), -1).reshape(y.shape))
        return y.detach().numpy(), x.grad.numpy()

    rows = np.stack([row for row in accuracy.rows() if len(row) == 12])
    for together, *alone in zip(run(rows), *(run(row[None]) for row in rows), strict=True):
        assert_same_bits(together, np.concatenate(alone))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rms_norm_is_in_range_where_its_squares_are_not(mode, dtype):
    x, norm = torch.tensor([[1.0, 2.0]], dtype=dtype), torch.nn.RMSNorm(2, 0, dtype=dtype)
    rows = torch.cat([x, x * 2.0**70, x * 2.0**126, x * 2.0**-90])
    with exact(), mode():
        assert norm(rows).tolist() == norm(x).tolist() * 4


@pytest.mark.parametrize("size", [1, 2.0**70])
def test_rms_norm_has_per_sample_gradients(size):
    x = torch.tensor([[1.0, 2.0], [size, 2 * size]])
    with exact():
        slopes = torch.vmap(torch.func.grad(lambda x: F.rms_norm(x, [2], eps=0).sum()))(x)
    assert slopes[0].all()
    assert torch.equal(slopes[0], slopes[1] * size)


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.float16, 2.0**8), (torch.bfloat16, 2.0**70), (torch.float64, 2.0**600)],
)
@pytest.mark.parametrize(
    ("function", "degree"),
    [
        (lambda x: x.norm(3, dim=0), 1),
        (lambda x: x[0].dist(x[1:], 3), 1),
        (lambda x: x[0].atan2(x), 0),
        (lambda x: x.corrcoef(), 0),
        (lambda x: F.cosine_embedding_loss(x, x.flip(1), torch.tensor([1, -1, 1])), 0),
    ],
)
def test_gradients_are_in_range_in_every_type(function, degree, dtype, size):
    x = torch.tensor([[1.0, 2, 4], [3, -1, 2], [2, 5, -3]], dtype=torch.float64)
    truth = torch.func.grad(lambda x: function(x).sum())(x)
    with exact():
        function(leaf := (x * size).to(dtype).requires_grad_()).sum().backward()
    error = (leaf.grad.double() * size ** (1 - degree) - truth).abs().max()
    assert error <= max(8 * torch.finfo(dtype).eps, 1e-11) * truth.abs().max()


def test_a_norm_has_per_sample_gradients():
    x = torch.tensor([[1.0, 2.0], [2.0**70, 2.0**71]])
    with exact():
        slopes = torch.vmap(torch.func.grad(lambda x: x.norm(3)))(x)
    assert slopes[1].tolist() == pytest.approx(slopes[0].tolist(), rel=1e-6)


def test_a_constant_row_has_no_covariance():
    for mode in (torch.enable_grad, torch.inference_mode):
        with exact(), mode():
            assert torch.full((200,), 7.3).cov() == 0


def test_rms_norm_outside_the_bridge_is_pytorchs_own():
    x = torch.tensor([1e20, 2e20])
    assert torch.equal(F.rms_norm(x, [2], eps=0), x * x.pow(2).mean().rsqrt())


def test_a_mean_loss_is_in_range_where_its_sum_is_not():
    with exact():
        loss = F.cross_entropy(torch.tensor([[3e38, 0]] * 2), torch.tensor([1, 1]))
    assert loss.item() == np.float32(3e38)


def test_a_hook_beside_a_variance_subtracts_what_it_says():
    x, found = torch.full((2, 200), 7.3, requires_grad=True), []
    with exact():
        y = x.var(1)
        y.grad_fn.register_prehook(lambda g: found.append(x.detach() - torch.full((2, 1), 7.2999)))
        y.sum().backward()
    assert (found[0] == np.float32(7.3) - np.float32(7.2999)).all()
    assert not x.grad.any()


def test_version_1_keeps_its_wrong_answers():
    with eg.use_numerics(1), exact():
        assert torch.tensor([1e20, 2e20, 3e20]).std() == float("inf")
        assert not F.rms_norm(torch.tensor([1e20, 2e20]), [2]).any()
        assert torch.tensor(2.0**-126).log2() != -126
