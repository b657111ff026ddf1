"""Extremes and clamping. −0 ranks below +0, and a NaN wins both a maximum and a minimum."""

from exactgrad.backends.arrays import Array
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Scalar, is_nan, select


def _is_above(a: Scalar, b: Scalar) -> Scalar:
    """a > b, with +0 above −0: their reciprocals are +∞ and −∞."""
    return (a > b) | ((a == b) & (1 / a > 1 / b))


def is_new_maximum(a: Scalar, b: Scalar) -> Scalar:
    return is_nan(b) | _is_above(b, a)


def is_new_minimum(a: Scalar, b: Scalar) -> Scalar:
    return is_nan(b) | _is_above(a, b)


def maximum(a: Scalar, b: Scalar) -> Scalar:
    return select(is_new_maximum(a, b), b, a)


def minimum(a: Scalar, b: Scalar) -> Scalar:
    return select(is_new_minimum(a, b), b, a)


def fmax(a: Scalar, b: Scalar) -> Scalar:
    """In this and in `fmin`, a NaN loses."""
    return select(is_nan(a) | _is_above(b, a), b, a)


def fmin(a: Scalar, b: Scalar) -> Scalar:
    return select(is_nan(a) | _is_above(a, b), b, a)


def clamp(x: Scalar, low: Scalar, high: Scalar) -> Scalar:
    return minimum(maximum(x, low), high)


def hardtanh_backward(g: Scalar, x: Scalar, low: Scalar, high: Scalar) -> Scalar:
    """For a clamp that passes no gradient at its bounds."""
    return select((x <= low) | (x >= high), 0, g)


def nan_to_num(x: Scalar, nan: Scalar, high: Scalar, low: Scalar) -> Scalar:
    return select(is_nan(x), nan, select(x == "inf", high, select(x == "-inf", low, x)))


def negated(be: Backend, x: Array) -> Array:
    """Turns the ranking round, except that a NaN still wins."""
    return be.map(lambda x: -x, x)


def row_minima(be: Backend, rows: Array) -> Array:
    return negated(be, be.max(negated(be, rows)))
