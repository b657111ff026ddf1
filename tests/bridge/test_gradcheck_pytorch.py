"""`gradcheck` on homework in PyTorch."""

import pytest
import torch
import torch.nn.functional as F

import exactgrad as eg
from support.goldens import exactgrad

GENERATOR = torch.Generator().manual_seed(0)
X, W = torch.randn(4, 3, generator=GENERATOR), torch.randn(3, 3, generator=GENERATOR)
Y = torch.tensor([0, 2, 1, 2])


def cube(rule):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, g):
            return rule(g, *ctx.saved_tensors)

    return Cube


@pytest.mark.parametrize(
    ("rule", "verdict"),
    [
        (lambda g, x: g * 3 * x**2, "right"),
        (lambda g, x: g * 2 * x**2, "wrong"),
        (lambda g, x: g * 3.0003 * x**2, "wrong"),
        (lambda g, x: g.clamp(-3, 3) * 3 * x**2, "wrong"),
        (lambda g, x: 3 * x**2, "wrong"),
        (lambda g, x: g * torch.nan, "wrong"),
        (lambda g, x: None, "wrong"),
        (lambda g, x: g[:1], "wrong"),
    ],
)
def test_a_functions_own_backward_runs(rule, verdict):
    function = cube(rule)
    for f, x in [
        (function.apply, torch.tensor([1.5, -2])),
        (function, eg.tensor([1.5, -2], requires_grad=True)),
        (lambda x: (2 * function.apply(x)).sum(), [1.5, -2]),
    ]:
        check = eg.gradcheck(f, x)
        assert check.verdict == verdict, check
        assert all(element.input == "x" for element in check.elements)


class Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, labels, scale):
        ctx.save_for_backward(logits.softmax(1), labels)
        ctx.scale = scale
        return F.cross_entropy(logits, labels)

    @staticmethod
    def backward(ctx, g):
        p, labels = ctx.saved_tensors
        return g * (p - F.one_hot(labels, 3)) * ctx.scale, None, None


def test_labels_and_settings_have_no_gradient():
    assert eg.gradcheck(Loss.apply, X, Y, 0.25).verdict == "right"
    assert "batch size" in str(eg.gradcheck(Loss.apply, X, Y, 1))


@pytest.mark.parametrize(
    ("f", "inputs", "verdict"),
    [
        (F.cross_entropy, (X, Y), "right"),
        (lambda x, y: F.cross_entropy(x, y), (X.tolist(), Y.tolist()), "right"),
        (lambda x, w: F.gelu(F.layer_norm(x @ w, (3,))), (X, W), "right"),
        (lambda x: F.relu(x @ W, inplace=True), (X,), "right"),
        (lambda x: F.linear(x.mul_(2), W).softmax(1), (X,), "right"),
        (lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True), (X[None],), "right"),
        (lambda x: x * x.detach(), (X,), "wrong"),
        (lambda x: x.relu() + (-x.abs()).exp().log1p(), (torch.zeros(1),), "wrong"),
        (F.relu, (torch.zeros(2),), "kink"),
        (lambda x: ((x * x).sum(), 3 * x), (X,), "inconclusive"),
        (lambda x: ((x * x).sum(), (3 * x).detach().numpy()), (X,), "inconclusive"),
        (lambda x: ((x * x).sum(), {"x": 3 * x.T}), (X,), "inconclusive"),
        (lambda x: x.amax(), (torch.ones(3),), "kink"),
        (lambda w: (X @ W).sum(), (W,), "inconclusive"),
        (lambda x: x.float().tanh().sum(), (3 * X,), "inconclusive"),
    ],
)
def test_autograd(f, inputs, verdict):
    with torch.no_grad():
        check = eg.gradcheck(f, *inputs)
    assert check.verdict == verdict, check
    assert torch.get_default_dtype() == torch.float32


def test_a_gradient_written_with_pytorch():
    def df(x, y):
        return (x.softmax(1) - F.one_hot(y, 3)) / 4

    assert eg.gradcheck(F.cross_entropy, X, Y, gradient=df).verdict == "right"
    assert eg.gradcheck(F.cross_entropy, X.numpy(), Y.numpy(), gradient=df).verdict == "right"
    assert eg.gradcheck(F.cross_entropy, X, Y, gradient=lambda x, y: -df(x, y)).verdict == "wrong"


def test_a_layers_own_backward_meets_its_float32_parameters():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x @ w

        @staticmethod
        def backward(ctx, g):
            x, w = ctx.saved_tensors
            return g @ w.T, 2 * x.T @ g

    w = torch.nn.Parameter(W)
    check = eg.gradcheck(lambda x: Product.apply(x, w), X)
    assert check.verdict == "right"
    assert "not checked, as they are no arguments" in str(check)
    check = eg.gradcheck(Product.apply, X, W)
    assert check.verdict == "wrong"
    assert "not checked" not in str(check)


def test_dropout_is_refused():
    with pytest.raises(eg.ArgumentError, match="random numbers"):
        eg.gradcheck(lambda x: F.dropout(x), X)


def test_our_own_tensors_stay_on_the_tape():
    assert eg.gradcheck(lambda x: (x * x).sum(), [1, 2]).method == "high precision"
    assert eg.gradcheck(eg.exp, X[0]).max_ulp < 1
    assert eg.gradcheck(eg.exp, [1, 2], gradient=lambda x, g: g * eg.exp(x))


def test_the_command(tmp_path):
    (script := tmp_path / "own.py").write_text("""
import torch

class Cube(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, g):
        return 2 * ctx.saved_tensors[0] ** 2 * g
""")
    for name in ("Cube.apply", "Cube"):
        result = exactgrad("gradcheck", f"{script}:{name}")
        assert result.exit_code == 1, result.output
        assert "2/3 times the derivative" in result.output
