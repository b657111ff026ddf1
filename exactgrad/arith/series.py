"""Polynomials and constants for the special functions.

Coefficients are exact fractions, and every series is long enough for binary64. A backend rounds
each once to its own format, so one formula serves binary32 and binary64.
"""

from collections.abc import Sequence
from fractions import Fraction
from functools import cache
from math import comb

from exactgrad.backends.formula import Number, Scalar

PI = Fraction("3.14159265358979323846264338327950288419716939937511")
ROOT_PI = Fraction("1.77245385090551602729816748334114518279754945612239")
ROOT_TWO = Fraction("1.41421356237309504880168872420969807856967187537695")
LOG_PI = Fraction("1.14472988584940017414342735135305871164729481291531")
LOG_TWO = Fraction("0.69314718055994530941723212145817656807550013436026")


def polynomial(x: Scalar, coefficients: Sequence[Number]) -> Scalar:
    """c₀ + x · (c₁ + x · (c₂ + …))."""
    first, *middle, last = coefficients
    total = x * last
    for coefficient in reversed(middle):
        total = x * (coefficient + total)
    return first + total


def pieces(number: Fraction, count: int = 2) -> list[Fraction]:
    """Terms that add up to a number below 4. All but the last are exact in binary32."""
    heads = [Fraction(round(number * 4 ** (11 * n)), 4 ** (11 * n)) for n in range(1, count)]
    return [b - a for a, b in zip([Fraction(0), *heads], [*heads, number], strict=True)]


@cache
def bernoulli(n: int) -> Fraction:
    earlier = sum(comb(n + 1, k) * bernoulli(k) for k in range(n))
    return -Fraction(earlier) / (n + 1) if n else Fraction(1)
