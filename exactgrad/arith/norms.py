"""Normalisation of rows: RMS norm, and the layer, group and batch norms."""

from typing import Any

from exactgrad.arith import Maybe, Term
from exactgrad.arith.reductions import moments
from exactgrad.backends.arrays import Array
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Scalar, sqrt


def _mean_square_and_root(squares: Scalar, n: Scalar, eps: Scalar) -> tuple[Scalar, Scalar]:
    v = squares / n + eps
    return v, sqrt(v)


def rms_norm(be: Backend, x: Array, eps: Array) -> tuple[Array, Array, Array]:
    """y = x / d, with v = mean(x²) + eps and d = sqrt(v) as columns."""
    v, d = be.map(_mean_square_and_root, be.dot(x, x)[..., None], x.shape[-1], eps)
    return be.map(lambda x, d: x / d, x, d), v, d


def rms_norm_backward(be: Backend, g: Array, x: Array, y: Array, v: Array, d: Array) -> Term:
    gx, n = be.dot(g, x)[..., None], x.shape[-1]
    return lambda g, y, gx, v, d, n: g / d - (y * gx) / (n * v), g, y, gx, v, d, n


def layer_norm(be: Backend, x: Array, eps: Array) -> tuple[Array, Array]:
    """y = (x − mean) / d, with d = sqrt(variance + eps) as a column."""
    _, centred, squares = moments(be, x)
    _, d = be.map(_mean_square_and_root, squares[..., None], x.shape[-1], eps)
    return be.map(lambda x, d: x / d, centred, d), d


def layer_norm_backward(be: Backend, g: Array, y: Array, d: Array) -> Term:
    return lambda d, *others: _projected(*others) / d, d, *_projection_operands(be, g, y)


def _projected(g: Scalar, y: Scalar, gs: Scalar, gy: Scalar, n: Scalar) -> Scalar:
    """g less its parts along a constant row and along y."""
    return (g - gs / n) - y * (gy / n)


def _projection_operands(be: Backend, g: Array, y: Array) -> tuple[Any, ...]:
    return g, y, be.sum(g)[..., None], be.dot(g, y)[..., None], y.shape[-1]


# PyTorch's norms have the same forward bits. But they keep only the mean and rstd = 1 / d, so their
# backward rule multiplies where ours divides, both in y and in its result.


def root_and_reciprocal(squares: Scalar, n: Scalar, eps: Scalar) -> tuple[Scalar, Scalar]:
    _, d = _mean_square_and_root(squares, n, eps)
    return d, 1 / d


def affine_norm(be: Backend, centred: Array, d: Array, weight: Maybe, bias: Maybe) -> Array:
    # Adding −0 changes no bit.
    w, b = 1 if weight is None else weight, -0.0 if bias is None else bias
    return be.map(lambda x, d, w, b: (x / d) * w + b, centred, d, w, b)


def standardised(be: Backend, x: Array, mean: Array, rstd: Array) -> Array:
    return be.map(lambda x, mean, rstd: (x - mean) * rstd, x, mean, rstd)


def times(be: Backend, g: Array, weight: Maybe) -> Array:
    return g if weight is None else be.map(lambda g, w: g * w, g, weight)


def standardised_backward(be: Backend, g: Array, y: Array, rstd: Array) -> Array:
    rstd, operands = rstd.reshape(*y.shape[:-1], 1), _projection_operands(be, g, y)
    return be.map(lambda rstd, *others: _projected(*others) * rstd, rstd, *operands)


def moving_average(old: Scalar, total: Scalar, count: Scalar, momentum: Scalar) -> Scalar:
    """Batch norm's running statistics."""
    return momentum * (total / count) + (1 - momentum) * old
