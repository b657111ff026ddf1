"""The rounding test, the small steps that the estimates share, and fma, which needs no more."""

from fractions import Fraction

from exactgrad.backends.formula import Scalar, select
from exactgrad.backends.program import narrow, traced, widen

UNIT = Fraction(1, 1 << 53)

# A float64 this large has no fraction. Adding it rounds a small number to an integer (at most
# 1/2 + 2⁻¹¹ away, with double rounding) and leaves that integer in the low bits of the sum.
ROUNDER = 3 << 51

FMA_ERROR = 4 * UNIT


def rounded(estimate: Scalar, error: Fraction, *, signed: bool = True) -> Scalar:
    """The binary32 result, for an estimate whose relative error is below `error` − 2u.

    The true value lies between the two products, and rounding is monotonic, among subnormals and
    at overflow too. Zeros, infinities and NaN pass through without doubt.
    """
    inner, outer = narrow(estimate * (1 - error)), narrow(estimate * (1 + error))
    traced(estimate).recorder.add_doubt(abs(inner) < abs(outer) if signed else inner < outer)
    return inner


def beyond_doubt(exact: Scalar) -> Scalar:
    """An exact value, moved to where it rounds, so that a tie does not fail the rounding test."""
    return widen(narrow(exact))


def clamp(x: Scalar, low: int, high: int) -> Scalar:
    """A NaN stays a NaN."""
    at_least_low = select(x < low, low, x)
    return select(at_least_low > high, high, at_least_low)


def fma(a: Scalar, b: Scalar, c: Scalar) -> Scalar:
    """From the float64 product, which is exact."""
    product, addend = widen(a) * widen(b), widen(c)
    total = product + addend
    # Taking the larger term from a rounded sum is exact, and leaves the other only if the sum was.
    is_exact = (total - product == addend) & (total - addend == product)
    return rounded(select(is_exact, beyond_doubt(total), total), FMA_ERROR)
