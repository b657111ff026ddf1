"""log, from x = 2ᵉ · m with m near 1, and log m = 2 atanh((m − 1) / (m + 1))."""

from fractions import Fraction
from functools import cache
from math import inf, isqrt, nan

from exactgrad.backends.arrays import binary64_bits
from exactgrad.backends.estimates.exponential import LN2
from exactgrad.backends.estimates.polynomials import ONE, Polynomial, economised, horner
from exactgrad.backends.estimates.rounding import ROUNDER, UNIT, rounded
from exactgrad.backends.formula import Scalar, select
from exactgrad.backends.program import from_bits, mul_add, shift_left, shift_right, to_bits, widen

LOG_ERROR = 16 * UNIT

_ONE_BITS = binary64_bits(1)
_ROOT_OF_HALF_BITS = binary64_bits(Fraction(isqrt(ONE * ONE // 2), ONE))
_BIAS = 1023
_LARGEST_SQUARE = Fraction(31, 1024)  # a little over ((√2 − 1) / (√2 + 1))²
_TERMS = 16  # the rest of the series is below 2⁻⁸⁰


@cache
def _polynomial() -> Polynomial:
    """2 atanh(s) / s in powers of s², of degree 7."""
    series = [2 * ONE // (2 * n + 1) for n in range(_TERMS)]
    return economised(series, Fraction(0), _LARGEST_SQUARE, UNIT / 8)


def _split(x: Scalar) -> tuple[Scalar, Scalar]:
    """e and m, exactly, with √½ ≤ m < √2. No binary32 number is subnormal as a float64."""
    bits = to_bits(x)
    biased_e = shift_right(bits + (_ONE_BITS - _ROOT_OF_HALF_BITS), 52)
    e = from_bits(biased_e + binary64_bits(ROUNDER)) - (ROUNDER + _BIAS)
    return e, from_bits(bits - shift_left(biased_e, 52) + _ONE_BITS)


def log_estimate(x: Scalar) -> Scalar:
    """log x within 7.5u.

    m ± 1 are exact, so s is off by 1u. The polynomial, whose first coefficient rounds to 2 and
    outweighs the rest a hundred times, is off by 1.3u, and so log m by 3.4u. e · log 2 is off by
    1.4u. Neither log m nor half of e · log 2 is larger than their sum, which is rounded once.
    """
    wide = widen(x)
    e, m = _split(wide)
    s = (m - 1) / (m + 1)
    ordinary = mul_add(e, LN2, s * horner(_polynomial(), s * s))
    special = select(wide == 0, -inf, select(wide < 0, nan, wide))
    return select((wide > 0) & (wide < inf), ordinary, special)


def log(x: Scalar) -> Scalar:
    return rounded(log_estimate(x), LOG_ERROR)
