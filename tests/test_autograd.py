"""`eg.autograd`: known values, users' own rules, and refusals in place of wrong derivatives."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import exactgrad as eg
from exactgrad import formula, nn, ops
from exactgrad.autograd import grad, hessian, hvp, jacobian, jvp, vjp
from support import floats
from support.calls import SHORT_CALLS, each
from support.floats import assert_same_bits


@pytest.fixture(autouse=True)
def _on_numpy():
    with eg.use_backend("numpy"):
        yield


def leaf(*values):
    return eg.tensor(values, requires_grad=True)


def test_grad_has_the_bits_of_backward_and_fills_in_nothing():
    x, w = eg.pattern_init((3, 4), 3, True), eg.pattern_init((4, 2), 5, True)
    loss = (x @ w).tanh().sum() * x.exp().mean()
    dx, dw = grad(loss, [x, w], retain_graph=True)
    assert x.grad is None
    loss.backward()
    assert_same_bits(dx, x.grad)
    assert_same_bits(dw, w.grad)


def test_grad_of_several_outputs_and_of_inner_tensors():
    x = leaf(1, 2)
    h = x * x
    dh, dx = grad([h * 3, h.sum(), x], (h, x), [eg.tensor([1, 2]), None, eg.tensor([1, 1])])
    assert (dh.tolist(), dx.tolist()) == ([4, 7], [9, 29])


def test_grad_frees_only_what_it_ran():
    x, w = leaf(1, 2), leaf(3)
    h = w.exp()
    y = (x * h).sum()
    grad(y, x)
    with pytest.raises(eg.TapeError, match="retain_graph"):
        grad(y, x)
    h.backward()
    assert w.grad == h


def test_an_unused_input():
    x, unused = leaf(1), leaf(1, 2)
    y = x * 2
    with pytest.raises(eg.TapeError, match="input 1: pass allow_unused"):
        grad(y, (x, unused))
    assert grad(y, (x, unused), retain_graph=True, allow_unused=True)[1] is None
    assert grad(y, (x, unused), materialize_grads=True)[1].tolist() == [0, 0]


@pytest.mark.parametrize(**each(SHORT_CALLS))
def test_forward_mode_is_the_transpose_of_the_rules(call):
    rng = np.random.default_rng(0)
    x, v = (tuple(rng.uniform(0.25, 2, shape) for shape in call.shapes) for _ in "xv")
    y, tangent = jvp(lambda *xs: call.function(ops, *xs), x, v)
    g = rng.uniform(0.25, 2, y.shape)
    gradients = vjp(lambda *xs: call.function(ops, *xs), x, g)[1]
    pulled = sum(np.sum(dx.numpy() * each) for dx, each in zip(gradients, v, strict=True))
    assert np.sum(tangent.numpy() * g) == pytest.approx(pulled, rel=1e-5, abs=1e-5)


@pytest.mark.parametrize("order", ["runs", "pairwise"])
def test_every_backend_gives_the_same_bits(backend, order):
    x = floats.moderate(np.random.default_rng(0), (2, 2))
    results = []
    for chosen in (backend, "numpy"):
        with eg.use_backend(chosen), eg.use_order(order):
            results.append(hvp(lambda x: (x @ x).softmax().square().sum(), x, x)[1])
    assert_same_bits(*results)


def test_a_hessian_is_symmetric_across_padding_and_blocks():
    mask, rng = [[0, 1, 1], [1, 1, 1]], np.random.default_rng(0)
    x = rng.uniform(-1, 1, (2, 1, 3, 2))
    h = hessian(lambda x: eg.attention(x, x, x, mask=mask).sin().sum(), x).numpy().reshape(12, 12)
    assert np.abs(h).max() > 0.1
    assert not h[:2].any()
    assert np.allclose(h, h.T, atol=1e-5)


@pytest.mark.parametrize(
    ("function", "at", "expected"),
    [
        # Where a formula branches, but the function is smooth.
        (lambda x: x[0] ** x[1], [2, 0], [[0, 0.5], [0.5, np.log(2) ** 2]]),
        (lambda x: eg.binary_cross_entropy_with_logits(x[0], x[1]), [0, 1], [[0.25, -1], [-1, 0]]),
        (lambda x: eg.binary_cross_entropy_with_logits(x, [1, 0]), [-200, 200], np.zeros((2, 2))),
        (lambda x: eg.soft_cross_entropy([3, 3], x) ** 2, [0, 1], np.full((2, 2), 18)),
        (lambda x: x.round_to("bfloat16").square().sum(), [0.1, 3], 2 * np.eye(2)),
        (lambda x: eg.tensor(x).square().sum() * x[0], [1, 2], np.zeros((2, 2))),
        (lambda x: eg.no_grad()(eg.exp)(x).sum() * x[0], [1, 2], np.zeros((2, 2))),
        (lambda x: x[:0].sum() + x[:0].exp().sum() + eg.tensor(1), [1, 2], np.zeros((2, 2))),
        (lambda x: x.norm() * 1e30, [3e30, 4e30], [[0.128, -0.096], [-0.096, 0.072]]),
    ],
)
def test_known_hessians(function, at, expected):
    assert np.allclose(hessian(function, at).numpy(), expected, 1e-5, 1e-7)


@pytest.mark.parametrize("function", [eg.std, eg.norm, lambda x, dim: eg.norm(x, 3, dim)])
def test_both_modes_agree_on_a_row_of_zeros(function):
    forward, reverse = (
        jacobian(lambda x: function(x, dim=1), [[0, 0], [3, 4]], strategy=strategy).numpy()
        for strategy in ("forward-mode", "reverse-mode")
    )
    assert not forward[0].any()
    assert np.allclose(forward, reverse)


def test_logits_of_zero_have_their_true_tangent():
    def losses(x):
        return eg.binary_cross_entropy_with_logits(x, [1, 0], reduction="none")

    assert jvp(losses, [0, 0], [1, 1])[1].tolist() == [-0.5, 0.5]


@eg.operation
def reversed_gradient(be, x):
    return x, lambda g, dx: dx.add(lambda g: -g, g)


@eg.operation
def falsely_kinked_softplus(be, x):
    y = be.map(lambda x: formula.select(x > 0, x, 0) + formula.log(1 + formula.exp(-abs(x))), x)
    return y, lambda g, dx: dx.add(lambda g, y: g * (1 - formula.exp(-y)), g, y)


@eg.operation
def flipped_sign(be, x):
    """Its rule is straight through, and mixes elements."""
    y = be.map(lambda x: formula.select(x < 0, -1, 1), x[::-1])
    return y, lambda g, dx: dx.add_array(g[::-1])


@eg.operation
def gram(be, x):
    def backward(g, dx):
        dx.add_array(be.matmul(be.map(lambda a, b: a + b, g, g.T), x))

    return be.matmul(x, x.T), backward


@pytest.mark.parametrize(
    ("function", "slopes", "curvature"),
    [
        (reversed_gradient, [[-1, 0], [0, -1]], [[2, 0], [0, 2]]),
        (flipped_sign, [[0, 1], [1, 0]], [[2, 0], [0, 2]]),
        (falsely_kinked_softplus, np.eye(2) / 2, np.eye(2) * (1 + np.log(2)) / 2),
        (lambda x: gram(x[None] + 1)[0], [[2, 2]], [[16, 8], [8, 16]]),
    ],
)
def test_a_users_rule_says_what_the_derivative_is(function, slopes, curvature):
    for strategy in ("reverse-mode", "forward-mode"):
        assert np.allclose(jacobian(function, [0, 0], strategy=strategy).numpy(), slopes)
    assert np.allclose(hessian(lambda x: function(x).square().sum(), [0, 0]).numpy(), curvature)


def test_the_function_runs_once_and_leaves_the_model_alone():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout(generator=eg.random.Generator(1)))
    with eg.no_grad():
        h = hessian(lambda x: model(x).exp().sum(), [[1, 2], [0, 5], [3, 3]]).numpy().reshape(6, 6)
    assert h.any()
    assert np.allclose(h, h.T, atol=1e-5)
    assert model[0].num_batches_tracked == 1
    assert all(p.grad is None for p in model.parameters())


def inner_backward(x):
    (x**3).sum().backward()
    return x.grad


def on_another_thread(x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(eg.exp, x).result().sum()


def with_a_changing_index(x):
    ids = [0]
    first = x[ids]
    ids[0] = 1
    return (first * x[ids]).sum()


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda x: grad((x**3).sum(), x, create_graph=True), "use eg.autograd.hessian"),
        (lambda x: (x**3).sum().backward(create_graph=True), "use eg.autograd.hessian"),
        (lambda x: jacobian(eg.exp, x, create_graph=True), "use eg.autograd.hessian"),
        (lambda x: grad(grad((x**3).sum(), x)[0].sum(), x), "use eg.autograd.hessian"),
        (lambda x: jacobian(lambda x: jacobian(eg.exp, x), x), "use eg.autograd.hessian"),
        (lambda x: jvp(lambda x: grad((x**3).sum(), x)[0], x, x), "use eg.autograd.hessian"),
        (lambda x: jacobian(inner_backward, x), "use eg.autograd.hessian"),
        (lambda x: hessian(on_another_thread, x), "another thread"),
        (lambda x: hessian(with_a_changing_index, x), "ran again"),
        (lambda x: hessian(eg.exp, x), r"one number, not \(2,\)"),
        (lambda x: grad(x * 2, x), "needs grad_outputs"),
        (lambda x: jvp(eg.exp, x, [1, 2, 3]), "does not fit"),
        (lambda x: jvp(eg.add, (x, x), (x,)), "needs 2 tensors"),
        (lambda x: jacobian(lambda x: x.sum().item(), x), "must be a tensor, not a float"),
        (lambda x: jacobian(lambda x: x.detach(), x, strict=True), "does not depend"),
        (lambda x: jacobian(eg.exp, x, strategy="forward"), "strategy"),
        (lambda x: jvp(flipped_sign, eg.ones(20_000), eg.ones(20_000)), "limit of 16,384"),
    ],
)
def test_refusals(attempt, words):
    with pytest.raises(eg.ExactGradError, match=words):
        attempt(leaf(1, 2))
