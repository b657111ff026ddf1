"""sin and cos, from x / π = k + f with a whole k and |f| ≤ 1/2: sin x = (−1)ᵏ · sin πf.

A binary32 number is M · 2ʲ with j ≥ 0 and M < 2²⁴, and M is whole unless j = 0. So of 2ʲ / π only
the remainder modulo 2 matters. A table holds it for each j, in three pieces.
"""

from fractions import Fraction
from functools import cache
from math import factorial

from exactgrad.backends.arrays import nearest_float
from exactgrad.backends.estimates.polynomials import ONE, PLACES, Polynomial, economised, horner
from exactgrad.backends.estimates.rounding import ROUNDER, UNIT, rounded
from exactgrad.backends.formula import Scalar, select
from exactgrad.backends.program import from_bits, lookup, shift_left, shift_right, to_bits, widen
from exactgrad.softfloat.constants import pi

SINE_ERROR = 32 * UNIT

_PIECE_BITS = 29  # times 24 bits, a piece still fits a float64
_ROWS = 128  # j ≤ 104
_FIELD_OF_FIRST_ROW = 1023 + 23
_LARGEST_SQUARE = Fraction(257, 1024)  # a little over (1/2 + 2⁻¹¹)²
_TERMS = 16  # the rest of the series is below 2⁻⁹⁰


@cache
def _polynomial() -> Polynomial:
    """sin(πf) / f in powers of f², of degree 7."""
    series = [
        (-1) ** n * pi(PLACES) ** (2 * n + 1) // (ONE ** (2 * n) * factorial(2 * n + 1))
        for n in range(_TERMS)
    ]
    return economised(series, Fraction(0), _LARGEST_SQUARE, 4 * UNIT)


def _row(j: int) -> tuple[float, ...]:
    """(2ʲ / π mod 2) / 2ʲ as two short pieces and the rest."""
    period = 2 * ONE >> j
    whole = ONE * ONE // pi(PLACES) % period
    tail = whole % (period >> _PIECE_BITS)
    rest = whole % (period >> 2 * _PIECE_BITS)
    return tuple(nearest_float(Fraction(part, ONE)) for part in (whole - tail, tail - rest, rest))


@cache
def _tables() -> list[tuple[float, ...]]:
    return list(zip(*map(_row, range(_ROWS)), strict=True))


def _half_turns(x: Scalar) -> list[Scalar]:
    """Three terms that add up to x / π modulo 2. The first two are exact."""
    j = shift_right(to_bits(abs(x)), 52) - _FIELD_OF_FIRST_ROW
    return [x * lookup(table, select(j < 0, 0, j)) for table in _tables()]


def sine_estimate(x: Scalar, *, quarter_turn: bool = False) -> Scalar:
    """sin x, or with `quarter_turn` cos x, within 16u.

    Taking k from the first term is exact wherever it cancels. No binary32 number above 1 brings
    |f| under 2⁻³¹ (the tests find the worst cases by continued fractions), and the third term is
    below 2⁻³³, so f is off by 4u, and sin πf by no more. Against sin(πf) / f > 1.99 the polynomial
    adds 2.1u, Horner's rule with the rounding of f² 7.2u, and the product one.
    """
    first, second, third = _half_turns(widen(x))
    offset = Fraction(1, 2)
    shifted_k = (first + second + offset if quarter_turn else first + second) + ROUNDER
    k = shifted_k - ROUNDER
    f = first - (k - offset if quarter_turn else k) + second + third
    sine = f * horner(_polynomial(), f * f)
    return from_bits(to_bits(sine) + shift_left(to_bits(shifted_k), 63))


def sin(x: Scalar) -> Scalar:
    return rounded(sine_estimate(x), SINE_ERROR)


def cos(x: Scalar) -> Scalar:
    return rounded(sine_estimate(x, quarter_turn=True), SINE_ERROR)
