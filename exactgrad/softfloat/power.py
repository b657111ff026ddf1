"""pow.

Termination: unlike the other functions, x**y is often a boundary. `_exact_power` finds every such
case in integers, so Ziv's loop sees only the others.
"""

from math import isqrt

from exactgrad.softfloat.arithmetic import pole
from exactgrad.softfloat.context import Context
from exactgrad.softfloat.exponential import exp_fixed
from exactgrad.softfloat.formats import (
    BINARY32,
    BINARY64,
    NON_FINITE,
    Format,
    is_zero,
    pattern,
    unpack,
    with_sign,
)
from exactgrad.softfloat.logarithm import log_fixed
from exactgrad.softfloat.nan import invalid, is_nan, is_signaling, propagate_nan
from exactgrad.softfloat.rounding import round_to_format
from exactgrad.softfloat.ziv import round_estimate, to_fixed

# 3¹⁶ has 26 bits and 3³⁵ has 56, more than a boundary.
LARGEST_EXACT_POWER = {BINARY32: 15, BINARY64: 34}


def pow(x: int, y: int, ctx: Context | None = None, fmt: Format = BINARY32) -> int:
    """x**y, correctly rounded, with the special cases of IEEE-754's pow."""
    x, y = pattern(x, fmt), pattern(y, fmt)
    if x == fmt.one or is_zero(y, fmt):  # 1 whatever the other operand is, even a quiet NaN
        signals = is_signaling(x, fmt) or is_signaling(y, fmt)
        return propagate_nan(ctx, x, y, fmt=fmt) if signals else fmt.one
    if is_nan(x, fmt) or is_nan(y, fmt):
        return propagate_nan(ctx, x, y, fmt=fmt)
    x_negative, x_significand, x_exponent = unpack(x, fmt)
    y_negative, y_significand, y_exponent = unpack(y, fmt)
    if y_exponent == NON_FINITE:
        return _infinite_power(x & fmt.magnitude_mask, y_negative, fmt)
    y_odd, y_scale = _odd_part(-y_significand if y_negative else y_significand, y_exponent)
    negative = x_negative and y_scale == 0  # y is an odd integer
    if x_exponent == NON_FINITE:
        return with_sign(negative, 0 if y_negative else fmt.infinity, fmt)
    if not x_significand:
        return pole(negative, ctx, fmt) if y_negative else with_sign(negative, 0, fmt)
    if x_negative and y_scale < 0:
        return invalid(ctx, fmt)
    x_odd, x_scale = _odd_part(x_significand, x_exponent)
    if exact := _exact_power(x_odd, x_scale, y_odd, y_scale, fmt):
        return round_to_format(negative, *exact, ctx, fmt)
    return round_estimate(
        lambda bits: _power_fixed(x_odd, x_scale, y_odd, y_scale, bits), ctx, fmt, negative
    )


def _infinite_power(magnitude: int, y_negative: bool, fmt: Format) -> int:
    if magnitude == fmt.one:
        return fmt.one
    return fmt.infinity if (magnitude < fmt.one) == y_negative else 0


def _odd_part(significand: int, exponent: int) -> tuple[int, int]:
    """The same non-zero value as (odd, scale), for odd · 2**scale."""
    zeros = (significand & -significand).bit_length() - 1
    return significand >> zeros, exponent + zeros


def _exact_power(
    x_odd: int, x_scale: int, y_odd: int, y_scale: int, fmt: Format
) -> tuple[int, int] | None:
    """x**y as (significand, exponent), or None, in which case it is certainly not a boundary.

    If y = n / 2**j with n odd, x**y is rational only if x is a perfect 2**j-th power. That leaves
    an integer power of odd · 2**scale. Unless odd is 1, a negative power has no finite binary
    expansion, and a large one has too many bits.
    """
    for _ in range(-y_scale):
        root = isqrt(x_odd)
        if x_scale % 2 or root * root != x_odd:
            return None
        x_odd, x_scale = root, x_scale // 2
    n = y_odd << max(y_scale, 0)
    if x_odd == 1:
        return 1, x_scale * n
    if 0 < n <= LARGEST_EXACT_POWER[fmt]:
        return x_odd**n, x_scale * n
    return None


def _power_fixed(x_odd: int, x_scale: int, y_odd: int, y_scale: int, bits: int) -> tuple[int, int]:
    """An estimate of e**(y log x).

    The logarithm is within 3 · wide < 64 · bits of its own units. It gets enough extra bits to
    absorb both that and the factor |y|, so y log x is within the 2 units that `exp_fixed` allows.
    """
    wide = bits + max(y_odd.bit_length() + y_scale, 0) + (64 * bits).bit_length()
    product = y_odd * log_fixed(x_odd, x_scale, wide)
    return exp_fixed(to_fixed(product, y_scale - wide, bits), bits)
