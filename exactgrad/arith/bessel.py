"""The modified Bessel functions of the first kind, of order 0 and 1."""

from fractions import Fraction

from exactgrad.arith.representation import copysign
from exactgrad.arith.series import ROOT_PI, ROOT_TWO
from exactgrad.backends.formula import Scalar, exp, fma, select, sqrt

_FAR, _TERMS = 19, 36


def _near(a: Scalar, order: int) -> Scalar:
    """The power series in y = a² / 4, and its slope times what rounding y lost."""
    half = a / 2
    y = half * half
    total, slope = 1 + y * Fraction(1, _TERMS * (_TERMS + order)), y - y
    for k in reversed(range(1, _TERMS)):
        divisor = k * (k + order)
        total, slope = 1 + (y * total) / divisor, (total + y * slope) / divisor
    total = total + slope * fma(half, half, -y)
    return half * total if order else total


def _far(a: Scalar, order: int) -> Scalar:
    """The asymptotic series of exp(−a) times the function."""
    u = total = 1 / a
    for k in reversed(range(1, _TERMS)):
        total = 1 + (u * total) * Fraction((2 * k - 1) ** 2 - 4 * order, 8 * k)
    return (total * (1 / (ROOT_TWO * ROOT_PI))) / sqrt(a)


def _plain(a: Scalar, order: int) -> Scalar:
    root = exp(a / 2)
    return select(a < _FAR, _near(a, order), select(a == "inf", a, (root * _far(a, order)) * root))


def _scaled(a: Scalar, order: int) -> Scalar:
    return select(a < _FAR, exp(-a) * _near(a, order), _far(a, order))


def i0(x: Scalar) -> Scalar:
    return _plain(abs(x), 0)


def i1(x: Scalar) -> Scalar:
    return copysign(_plain(abs(x), 1), x)


def i0e(x: Scalar) -> Scalar:
    return _scaled(abs(x), 0)


def i1e(x: Scalar) -> Scalar:
    return copysign(_scaled(abs(x), 1), x)
