"""The algebraic operations: an exact result in integers, rounded once.

`add` and `mul` are the reference backend's inner loop, so they take two normal binary32 operands
apart in line, which saves the calls to `unpack`. There `top` is a pattern's sign and exponent
field, below 0x200 in any valid pattern, and the value is (fraction + 2²³) · 2**(field − 150).
"""

from math import isqrt

from exactgrad.softfloat.context import Context, Flags, raise_flags, rounding_of
from exactgrad.softfloat.formats import (
    BINARY32,
    NON_FINITE,
    Format,
    is_zero,
    pattern,
    unpack,
    with_sign,
)
from exactgrad.softfloat.nan import canonical_nan, invalid, is_nan, propagate_nan
from exactgrad.softfloat.rounding import round_ratio, round_to_format


def neg(a: int, ctx: Context | None = None, fmt: Format = BINARY32) -> int:
    """−a. It raises no flag."""
    return canonical_nan(fmt) if is_nan(a, fmt) else pattern(a, fmt) ^ fmt.sign_bit


def abs(a: int, ctx: Context | None = None, fmt: Format = BINARY32) -> int:
    """|a|. It raises no flag."""
    return canonical_nan(fmt) if is_nan(a, fmt) else pattern(a, fmt) & fmt.magnitude_mask


def add(a: int, b: int, ctx: Context | None = None, fmt: Format = BINARY32) -> int:
    """a + b."""
    if fmt is BINARY32 and type(a) is type(b) is int:
        if a & 0x7FFFFFFF < b & 0x7FFFFFFF:
            a, b = b, a
        a_top, b_top = a >> 23, b >> 23
        a_field, b_field = a_top & 0xFF, b_top & 0xFF
        if 0 <= a_top | b_top < 0x200 and b_field > 0 and a_field < 0xFF:
            larger = (a & 0x7FFFFF | 0x800000) << (a_field - b_field)
            smaller = b & 0x7FFFFF | 0x800000
            total = larger - smaller if a_top ^ b_top > 0xFF else larger + smaller
            if total:
                return round_to_format(a_top > 0xFF, total, b_field - 150, ctx)
    a_negative, a_significand, a_exponent = unpack(a, fmt)
    b_negative, b_significand, b_exponent = unpack(b, fmt)
    if a_exponent == NON_FINITE or b_exponent == NON_FINITE:
        return _add_non_finite(pattern(a, fmt), pattern(b, fmt), ctx, fmt)
    return _round_sum(
        a_negative, a_significand, a_exponent, b_negative, b_significand, b_exponent, ctx, fmt
    )


def sub(a: int, b: int, ctx: Context | None = None, fmt: Format = BINARY32) -> int:
    """a − b."""
    return add(a, pattern(b, fmt) ^ fmt.sign_bit, ctx, fmt)


def mul(a: int, b: int, ctx: Context | None = None, fmt: Format = BINARY32) -> int:
    """a · b."""
    if fmt is BINARY32 and type(a) is type(b) is int:
        a_top, b_top = a >> 23, b >> 23
        a_field, b_field = a_top & 0xFF, b_top & 0xFF
        if 0 <= a_top | b_top < 0x200 and 0 < a_field < 0xFF and 0 < b_field < 0xFF:
            product = (a & 0x7FFFFF | 0x800000) * (b & 0x7FFFFF | 0x800000)
            return round_to_format(a_top ^ b_top > 0xFF, product, a_field + b_field - 300, ctx)
    a_negative, a_significand, a_exponent = unpack(a, fmt)
    b_negative, b_significand, b_exponent = unpack(b, fmt)
    negative = a_negative is not b_negative
    if a_exponent != NON_FINITE and b_exponent != NON_FINITE:
        return round_to_format(
            negative, a_significand * b_significand, a_exponent + b_exponent, ctx, fmt
        )
    if is_nan(a, fmt) or is_nan(b, fmt):
        return propagate_nan(ctx, a, b, fmt=fmt)
    if is_zero(a, fmt) or is_zero(b, fmt):
        return invalid(ctx, fmt)
    return with_sign(negative, fmt.infinity, fmt)


def fma(a: int, b: int, c: int, ctx: Context | None = None, fmt: Format = BINARY32) -> int:
    """a · b + c, rounded once. 0 · ∞ is invalid even when c is a quiet NaN."""
    a_negative, a_significand, a_exponent = unpack(a, fmt)
    b_negative, b_significand, b_exponent = unpack(b, fmt)
    c_negative, c_significand, c_exponent = unpack(c, fmt)
    if a_exponent == NON_FINITE or b_exponent == NON_FINITE:
        return add(mul(a, b, ctx, fmt), c, ctx, fmt)  # such a product is never rounded
    if c_exponent == NON_FINITE:
        return add(0, c, ctx, fmt)
    negative = a_negative is not b_negative
    product, exponent = a_significand * b_significand, a_exponent + b_exponent
    return _round_sum(negative, product, exponent, c_negative, c_significand, c_exponent, ctx, fmt)


def div(a: int, b: int, ctx: Context | None = None, fmt: Format = BINARY32) -> int:
    """a / b."""
    a_negative, a_significand, a_exponent = unpack(a, fmt)
    b_negative, b_significand, b_exponent = unpack(b, fmt)
    negative = a_negative is not b_negative
    if a_exponent != NON_FINITE and b_exponent != NON_FINITE:
        if b_significand:
            exponent = a_exponent - b_exponent
            return round_ratio(negative, a_significand, b_significand, exponent, ctx, fmt)
        return pole(negative, ctx, fmt) if a_significand else invalid(ctx, fmt)
    if is_nan(a, fmt) or is_nan(b, fmt):
        return propagate_nan(ctx, a, b, fmt=fmt)
    if a_exponent == b_exponent:  # ∞ / ∞
        return invalid(ctx, fmt)
    return with_sign(negative, fmt.infinity if a_exponent == NON_FINITE else 0, fmt)


def sqrt(a: int, ctx: Context | None = None, fmt: Format = BINARY32) -> int:
    """√a. The root of −0 is −0."""
    negative, significand, exponent = unpack(a, fmt)
    if is_nan(a, fmt):
        return propagate_nan(ctx, a, fmt=fmt)
    if is_zero(a, fmt):
        return with_sign(negative, 0, fmt)
    if negative:
        return invalid(ctx, fmt)
    if exponent == NON_FINITE:
        return fmt.infinity
    return _round_root(significand, 1, exponent, ctx, fmt)


def rsqrt(a: int, ctx: Context | None = None, fmt: Format = BINARY32) -> int:
    """1 / √a, rounded once. ±0 gives ±∞."""
    negative, significand, exponent = unpack(a, fmt)
    if is_nan(a, fmt):
        return propagate_nan(ctx, a, fmt=fmt)
    if is_zero(a, fmt):
        return pole(negative, ctx, fmt)
    if negative:
        return invalid(ctx, fmt)
    return 0 if exponent == NON_FINITE else _round_root(1, significand, -exponent, ctx, fmt)


def pole(negative: bool, ctx: Context | None, fmt: Format) -> int:
    """An exact infinity from finite operands."""
    raise_flags(ctx, Flags.DIVIDE_BY_ZERO)
    return with_sign(negative, fmt.infinity, fmt)


def _round_sum(
    a_negative: bool,
    a_significand: int,
    a_exponent: int,
    b_negative: bool,
    b_significand: int,
    b_exponent: int,
    ctx: Context | None,
    fmt: Format,
) -> int:
    if a_exponent > b_exponent:
        a_significand <<= a_exponent - b_exponent
        exponent = b_exponent
    else:
        b_significand <<= b_exponent - a_exponent
        exponent = a_exponent
    if a_negative is b_negative:
        return round_to_format(a_negative, a_significand + b_significand, exponent, ctx, fmt)
    if a_significand > b_significand:
        return round_to_format(a_negative, a_significand - b_significand, exponent, ctx, fmt)
    if a_significand < b_significand:
        return round_to_format(b_negative, b_significand - a_significand, exponent, ctx, fmt)
    return fmt.sign_bit if rounding_of(ctx) == "down" else 0


def _add_non_finite(a: int, b: int, ctx: Context | None, fmt: Format) -> int:
    if is_nan(a, fmt) or is_nan(b, fmt):
        return propagate_nan(ctx, a, b, fmt=fmt)
    if a ^ b == fmt.sign_bit:  # ∞ − ∞
        return invalid(ctx, fmt)
    return a if a & fmt.magnitude_mask == fmt.infinity else b


def _round_root(
    numerator: int, denominator: int, exponent: int, ctx: Context | None, fmt: Format
) -> int:
    """√((numerator / denominator) · 2**exponent)."""
    # This leaves more bits than the format has in the root of a significand or of its reciprocal.
    shift = 4 * fmt.precision + (exponent & 1)
    scaled = numerator << shift
    root = isqrt(scaled // denominator)
    inexact = root * root * denominator != scaled
    return round_to_format(False, root << 1 | inexact, (exponent - shift) // 2 - 1, ctx, fmt)
