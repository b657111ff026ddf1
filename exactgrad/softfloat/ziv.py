"""Ziv's strategy: estimate in fixed point, and double the precision until the rounding is sure.

An integer `v` at `bits` stands for v / 2**bits, and a *unit* is 2**−bits. A *boundary* is a
number with at most one significant bit more than the format has: those include every point at which
a result or flag changes, in any mode.
"""

from collections.abc import Callable

from exactgrad.softfloat.context import Context
from exactgrad.softfloat.formats import Format
from exactgrad.softfloat.rounding import round_to_format

SPARE_BITS = 32  # of the first estimate, beyond the format's own

# Takes `bits` and returns (v, e): the true value is within error_bound(bits) · 2**e of v · 2**e.
Estimate = Callable[[int], tuple[int, int]]


def error_bound(bits: int) -> int:
    """What every estimate's error stays strictly below."""
    return 4 * bits


def round_estimate(
    estimate: Estimate, ctx: Context | None, fmt: Format, negate: bool = False
) -> int:
    """The correctly rounded value that `estimate` converges to.

    The interval round the estimate shrinks to the true value, so the loop ends unless that value
    is zero or a boundary. Each caller settles those cases first, and says why no others exist.
    """
    bits = fmt.precision + SPARE_BITS
    while True:
        value, exponent = estimate(bits)
        error = error_bound(bits)
        low, high = abs(value) - error, abs(value) + error
        shift = high.bit_length() - fmt.precision - 1
        if shift > 0 and low >> shift == high >> shift:
            negative, jammed = (value < 0) is not negate, (high >> shift) << 1 | 1
            return round_to_format(negative, jammed, exponent + shift - 1, ctx, fmt)
        bits *= 2


def round_almost_one(negative: bool, ctx: Context | None, fmt: Format) -> int:
    """Any magnitude strictly between 1 and the boundary below it: 1 − 2⁻²⁵, or 1 − 2⁻⁵⁴."""
    bits = fmt.precision + 2
    return round_to_format(negative, (1 << bits) - 1, -bits, ctx, fmt)


def to_fixed(significand: int, exponent: int, bits: int) -> int:
    """significand · 2**exponent at `bits`, less than one unit too low."""
    shift = exponent + bits
    return significand << shift if shift >= 0 else significand >> -shift
