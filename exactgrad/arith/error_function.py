"""The error function's complement and inverse, and the normal distribution's tails."""

from decimal import Context, Decimal
from fractions import Fraction

from exactgrad.arith.elementary import log1p
from exactgrad.arith.representation import copysign
from exactgrad.arith.series import PI, ROOT_PI, ROOT_TWO, polynomial
from exactgrad.backends.formula import Number, Scalar, erf, exp, fma, log, select, sqrt

# The trapezoidal rule with step 1/2: each node's square, and exp of minus that over π.
_NODES = [
    (Fraction(n * n, 4), Fraction(Context(prec=40).exp(Decimal(f"-{25 * n * n}e-2"))) / PI)
    for n in range(12, 0, -1)
]
_WINITZKI = Fraction("0.147")


def _inverse_series(count: int) -> list[Fraction]:
    """Of erfinv(y) / y, in powers of y²."""
    c = [Fraction(1)]
    for k in range(1, count):
        c.append(sum((c[m] * c[k - 1 - m] / ((m + 1) * (2 * m + 1)) for m in range(k)), Fraction()))
    return [c[k] / (2 * k + 1) * (ROOT_PI / 2) ** (2 * k + 1) for k in range(count)]


_ERFINV = _inverse_series(26)


def _exp_of_square(x: Scalar, factor: Number) -> Scalar:
    """exp(factor · x²), for a power of two as the factor, with what rounding x² lost."""
    a = select(abs(x) > 64, 64, x)
    e = exp(factor * (a * a))
    return select(e == "inf", e, e + e * (factor * fma(a, a, -(a * a))))


def _far_erfcx(x: Scalar) -> Scalar:
    """For x above 0.4, by Chiarella and Reichel's sum, whose last term is that of a pole."""
    terms = [weight / (x + square / x) for square, weight in _NODES]
    total = sum(terms[1:], terms[0]) + 1 / (2 * PI) / x
    pole = 2 * exp(x * x) / (exp(4 * PI * x) - 1)
    return select(x < 6, total - pole, total)


def erfcx(x: Scalar) -> Scalar:
    """exp(x²) · erfc(x)."""
    return select(x < "0.5", _exp_of_square(x, 1) * (1 - erf(x)), _far_erfcx(x))


def erfc(x: Scalar) -> Scalar:
    return select(x < "0.5", 1 - erf(x), _exp_of_square(x, -1) * _far_erfcx(x))


def log_ndtr(x: Scalar) -> Scalar:
    """The logarithm of the normal distribution function."""
    scaled_tail = erfcx(abs(x) * (1 / ROOT_TWO)) / 2
    upper_tail = scaled_tail * _exp_of_square(x, "-0.5")
    return select(x < 0, log(scaled_tail) - (x / 2) * x, log1p(-upper_tail))


def _far_inverse(q: Scalar) -> Scalar:
    """The x with erfc(x) = q ≤ 1/2: Winitzki's estimate, then two of Halley's steps on log erfc."""
    log_q = log(q)
    spread = log_q + log(2 - q)
    b = 2 / (PI * _WINITZKI) + spread / 2
    x = sqrt(sqrt(b * b - spread / _WINITZKI) - b)
    for _ in range(2):
        scaled = _far_erfcx(x)
        slope = 2 / ROOT_PI / scaled
        step = (log(scaled) - (log_q + x * x)) / slope
        x = x + step / (1 + step * (slope / 2 - x))
    return select(q == 0, "inf", x)


def erfinv(y: Scalar) -> Scalar:
    far = copysign(_far_inverse(1 - abs(y)), y)
    return select(abs(y) < "0.5", y * polynomial(y * y, _ERFINV), far)


def ndtri(p: Scalar) -> Scalar:
    """The inverse of the normal distribution function."""
    y = 2 * p - 1
    far = copysign(_far_inverse(2 * select(y < 0, p, 1 - p)), y)
    return ROOT_TWO * select(abs(y) < "0.5", y * polynomial(y * y, _ERFINV), far)
