"""`gradcheck` on homework in numpy, as students write it."""

import math

import numpy as np
import pytest

import exactgrad as eg

RANDOM = np.random.default_rng(0)
X, W, B = RANDOM.normal(size=(4, 3)), RANDOM.normal(size=(3, 3)), RANDOM.normal(size=3)
Y = np.array([0, 2, 1, 2])


def softmax(x):
    x -= np.max(x, axis=-1, keepdims=True)
    return np.exp(x) / np.sum(np.exp(x), axis=-1, keepdims=True)


def loss(x, y):
    return -np.mean(np.log(softmax(x)[np.arange(len(y)), y]))


def d_loss(x, y):
    p = softmax(x)
    p[range(len(y)), y] -= 1
    return p / len(y)


def hinge(w, x, y):
    scores = x.dot(w)
    margins = np.maximum(0, scores - scores[np.arange(len(y)), y][:, None] + 1)
    margins[np.arange(len(y)), y] = 0
    return float(margins.sum() / len(y))


def d_hinge(w, x, y):
    scores = x.dot(w)
    mask = np.zeros_like(scores)
    mask[scores - scores[np.arange(len(y)), y][:, None] + 1 > 0] = 1
    mask[np.arange(len(y)), y] -= mask.sum(axis=1)
    return x.T.dot(mask) / len(y), None, None


def relu(x):
    x[x < 0] = 0
    return x


def d_relu(x, g):
    g[x <= 0] = 0
    return g


def norm(x):
    return (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5)


def d_norm(x, g):
    return (g - g.mean(0) - norm(x) * (g * norm(x)).mean(0)) / np.sqrt(x.var(0) + 1e-5)


def affine(x, w, b):
    return x @ w + b


def d_softmax(x, g):
    p = softmax(x)
    return p * (g - (g * p).sum(-1, keepdims=True))


HOMEWORK = {
    "cross-entropy": (loss, d_loss, X, Y),
    "labels in a list": (loss, d_loss, X, [0, 2, 1, 2]),
    "huge logits": (loss, d_loss, X + 1000, Y),
    "saturated": (softmax, d_softmax, [30.0, 0, -20]),
    "float32 inputs": (loss, d_loss, X.astype(np.float32), Y),
    "float32 gradient": (np.exp, lambda x, g: (g * np.exp(x)).astype(np.float32), X),
    "hinge": (hinge, d_hinge, W, X, Y),
    "tiny weights": (hinge, d_hinge, 1e-4 * W, X, Y),
    "in place": (relu, d_relu, X),
    "near a kink": (relu, d_relu, [1e-5, -1e-5, 1]),
    "batch norm": (norm, d_norm, X),
    "affine": (affine, lambda x, w, b, g: (g @ w.T, x.T @ g, g.sum(0, keepdims=True)), X, W, B),
    "whole numbers": (lambda x: x**3 / 7, lambda x: 3 * x**2 / 7, [1, 2, -3]),
    "math": (lambda x: math.log(x), lambda x: 1 / x, 0.001),
    "fast wave": (lambda x: np.sin(1000 * x), lambda x: 1000 * np.cos(1000 * x), B),
    "with a cache": (lambda x: (np.tanh(x), {"x": x}), lambda x, g=1: g / np.cosh(x) ** 2, B),
    "exactgrad": (lambda x: eg.log(x).sum(), lambda x: 1 / x, [3, 7]),
    "exactgrad both": (eg.sin, lambda x, g: g * eg.cos(x), [3, 7]),
}


def spoiled(df, factor):
    """The last element of the first gradient that is not zero is multiplied."""

    def gradient(*arguments):
        found = df(*arguments)
        first, *rest = found if isinstance(found, tuple) else [found]
        weights = np.ones(first.shape)
        weights.flat[np.flatnonzero(first != 0)[-1:]] = factor
        first = first * (weights - 1) + first
        return first, *rest

    gradient.__wrapped__ = df
    return gradient


@pytest.mark.parametrize("name", HOMEWORK)
def test_homework_is_right_until_one_element_is_off(name):
    f, df, *inputs = HOMEWORK[name]
    before = [np.array(x) for x in inputs]
    check = eg.gradcheck(f, *inputs, gradient=df)
    assert check.verdict == "right", check
    assert "extrapolated differences" in str(check)
    assert all(map(np.array_equal, inputs, before))
    for factor in (1.0001, 0, np.nan):
        check = eg.gradcheck(f, *inputs, gradient=spoiled(df, factor))
        if factor == 0 and name == "saturated":
            continue  # the slope is 1e-22, so zero is right in binary64
        assert check.verdict == "wrong", (factor, check)


def test_the_error_estimate_holds():
    x = RANDOM.normal(size=20) * 3
    for f, df in [(np.sin, np.cos), (np.exp, np.exp), (np.arctan, lambda x: 1 / (1 + x * x))]:
        for e in eg.gradcheck(lambda x, f=f: f(x).sum(), x, gradient=lambda x, d=df: d(x)).elements:
            assert abs(e.right - df(e.value)) <= e.error < 1e-8


def mlp(w, dtype):
    hidden = np.maximum(0, X.astype(dtype) @ w.astype(dtype))
    return float(loss(hidden, Y))


def d_mlp(w, dtype):
    return X.T @ (d_loss(np.maximum(0, X @ w), Y) * (X @ w > 0))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("scale", [1, 0.01])
def test_a_cast_gives_no_false_verdict(dtype, scale):
    check = eg.gradcheck(mlp, scale * W, dtype, gradient=d_mlp)
    assert check.verdict in ("right", "inconclusive"), check
    check = eg.gradcheck(mlp, scale * W, dtype, gradient=spoiled(d_mlp, 1.0001))
    assert not check


def test_a_cast_hides_no_gross_mistake():
    def f(x, y):
        return loss(x.astype(np.float32), y)

    check = eg.gradcheck(f, X, Y, gradient=lambda x, y: 4 * d_loss(x, y))
    assert check.verdict == "wrong"
    assert "batch size" in str(check)
    assert "float32" in str(eg.gradcheck(f, 4 * X, Y, gradient=d_loss))


@pytest.mark.parametrize(
    ("f", "df", "x", "verdict"),
    [
        (relu, d_relu, [0, 1], "kink"),
        (relu, d_relu, [-1, -2], "right"),
        (relu, lambda x, g: g * (x < 0), [0], "wrong"),
        (np.max, lambda x: np.eye(3)[x.argmax()], [2, 2, 1], "kink"),
        (np.max, lambda x: (x == x.max()) / sum(x == x.max()), [2, 2, 1], "kink"),
        (np.max, lambda x: (x == x.max()) * 1.0, [2, 2, 1], "inconclusive"),
        (relu, d_relu, [0, 0], "kink"),
        (softmax, lambda x: 7 * d_softmax(x, 1), B, "inconclusive"),
        (lambda x: (x * x).sum(), lambda x: 2 * x * [1, 0], [1e6, 1e-3], "wrong"),
        (np.abs, lambda x, g: g * np.where(x == 0, 5, np.sign(x)), 0, "inconclusive"),
        (np.abs, lambda x, g: g * x / abs(x), 0, "undefined"),
        (np.floor, lambda x, g: 0 * g, 1, "jump"),
        (np.sqrt, lambda x, g: g / (2 * np.sqrt(x)), 0, "undefined"),
        (np.log, lambda x, g: g / x, -1, "undefined"),
        (lambda x: x**3, lambda x, g: 3 * x * x * g, 0, "right"),
        (np.cos, lambda x, g: -np.sin(x) * g, 0, "right"),
        (np.cos, lambda x, g: (1e-6 - np.sin(x)) * g, 0, "wrong"),
        (np.tanh, lambda x, g: g * (1 - np.tanh(x) ** 2), [12, 18, 25], "right"),
        (np.tanh, lambda x, g: g * 2 / np.cosh(x) ** 2, [25], "wrong"),
        (lambda x: np.tanh(x.astype(float)), lambda x: 2 / np.cosh(x) ** 2, [25], "inconclusive"),
        (softmax, d_softmax, [1, 2, -np.inf], "right"),
        (lambda b: norm(X + b), lambda b, g: d_norm(X + b, g).sum(0), B, "right"),
        (lambda w: ((w - 1) ** 2).sum() + 5, lambda w: 2 * (w - 1), [1, 1], "right"),
        (lambda x: 1e20 + x, lambda x: 0 * x, 1.5, "wrong"),
        (lambda x: np.float32(2 + 1e-6 * x), lambda x: 0 * x, 1.5, "inconclusive"),
        (lambda w: X.sum(), lambda w: 0 * w, B, "inconclusive"),
        (lambda w: X.sum(), lambda w: w, B, "inconclusive"),
    ],
)
def test_special_points(f, df, x, verdict):
    check = eg.gradcheck(lambda x: f(x), x, gradient=df)
    assert check.verdict == verdict, check
    assert bool(check) == (verdict in ("right", "kink", "jump"))


def test_rounded_labels():
    def f(x, t):
        return -np.sum(t * np.log(softmax(x)))

    t = np.float32([0.9, 0.1, 0])
    check = eg.gradcheck(f, B, t, gradient=lambda x, t: (softmax(x) - t, None))
    assert check.verdict == "right"
    assert "the inputs' own rounding" in str(check)
    assert "not checked, as no gradient was given: t" in str(check)


@pytest.mark.parametrize(
    ("df", "name", "kind", "text"),
    [
        (lambda x, w, b, g: (-g @ w.T, None, None), "x", "sign", "wrong sign"),
        (lambda x, w, b, g: (None, x.T @ g * 4, None), "w", "factor", "division by 4"),
        (lambda x, w, b, g: (None, None, g.mean(0)), "b", "factor", "1/4 times"),
        (lambda x, w, b, g: (None, g.T @ x, None), "w", "transpose", "is transposed"),
        (lambda x, w, b, g: (w @ g.T, None, None), "x", "transpose", "(3, 4), not (4, 3)"),
        (lambda x, w, b, g: (g @ w, None, None), "x", "transpose", "lacks a transpose"),
        (lambda x, w, b, g: (None, None, g), "b", "broadcast", "sum it over axis 0"),
        (lambda x, w, b, g: (None, None, g[0]), "b", "broadcast", "one term"),
        (lambda x, w, b, g: (None, None, g.sum(1)), "b", "shape", "(4,), not (3,)"),
        (lambda x, w, b, g: {"w": x.T @ np.ones((4, 3))}, "w", "forgotten g", "multiply by g"),
        (lambda x, w, b, g: {"x": np.clip(g, -3, 3) @ w.T}, "x", "nonlinear", "not linear in g"),
        (lambda x, w, b, g: {"x": g * np.diag(w)}, "x", "diagonal", "diagonal"),
    ],
)
def test_the_kind_of_mistake(df, name, kind, text):
    check = eg.gradcheck(affine, X, W, B, gradient=df)
    assert check.verdict == "wrong"
    assert [(mistake.input, mistake.kind) for mistake in check.mistakes] == [(name, kind)]
    assert text in str(check)


def test_a_jacobian_is_not_a_gradient():
    check = eg.gradcheck(lambda x: X @ x, B, gradient=lambda x: X)
    assert check.verdict == "wrong"
    assert "it is the Jacobian" in str(check)


def test_dropout_needs_a_seed():
    def mask(seed):
        return np.random.default_rng(seed).random(X.shape) < 0.5

    assert eg.gradcheck(lambda x: x * mask(1), X, gradient=lambda x, g: g * mask(1))
    for first, second in [(None, 1), (1, None)]:
        with pytest.raises(eg.ArgumentError, match="fix its random numbers"):
            eg.gradcheck(
                lambda x, s=first: x * mask(s), X, gradient=lambda x, g, s=second: g * mask(s)
            )


@pytest.mark.parametrize(
    ("df", "message"),
    [
        (lambda x, w, b, g: (g @ w.T, x.T @ g), "one gradient for each of x, w, b"),
        (lambda dout, x, w, b: None, "takes dout first"),
        (lambda dz, x, w, b: None, "takes dz first"),
        (lambda x, b, w: None, "takes b in place of w"),
        (lambda x, w, cache, g: None, "takes cache in place of b"),
        (lambda x: x, "must take the inputs"),
        (lambda x, w, b: (None, None, None), "no gradient"),
        (lambda x, w, b: {"dx": x}, "no such input"),
    ],
)
def test_refusals(df, message):
    with pytest.raises(eg.ArgumentError, match=message):
        eg.gradcheck(affine, X, W, B, gradient=df)


@pytest.mark.parametrize("parameters", [{"w": B}, [B, W], (1.5, 2.5)])
def test_a_gradient_that_cannot_be_checked_is_not_passed_over(parameters):
    with pytest.raises(eg.ArgumentError, match="make each of its arrays an argument"):
        eg.gradcheck(lambda x, p: x.sum(), B, parameters, gradient=lambda x, p: (x * 0 + 1, p))


def test_a_layer_keeps_what_its_backward_needs():
    kept = {}

    def forward(x):
        kept["mask"] = x > 0
        return x * kept["mask"]

    assert eg.gradcheck(forward, [0, 1], gradient=lambda x, g: g * kept["mask"]).verdict == "kink"


def test_the_report_says_what_was_not_tested():
    assert "every slope is 0" in str(eg.gradcheck(relu, [-1, -2], gradient=lambda x: 0 * x))
    check = eg.gradcheck(lambda x, w: x @ w, [1.5, 2], [1, 2], gradient=lambda x, w: w)
    assert "no gradient was given: w" in str(check)


def test_gradients_may_be_stacked():
    assert eg.gradcheck(lambda a, b: a * b, 2.0, 3.0, gradient=lambda a, b: np.array([b, a]))


def test_numpy_without_a_gradient_is_told_where_it_goes():
    with pytest.raises(eg.ExactGradError, match="gradient="):
        eg.gradcheck(lambda x: np.exp(x), B)
