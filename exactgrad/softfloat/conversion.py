"""Conversions between binary32 and other formats or integers."""

from exactgrad.softfloat.context import Context, Flags, raise_flags
from exactgrad.softfloat.formats import (
    BFLOAT16,
    BINARY16,
    BINARY32,
    BINARY64,
    NON_FINITE,
    Format,
    pattern,
    unpack,
    with_sign,
)
from exactgrad.softfloat.nan import canonical_nan, is_nan, propagate_nan
from exactgrad.softfloat.rounding import drop_bits, loses_bits, round_to_format

INT32_MODULUS = 1 << 32
INT32_MAX = 0x7FFFFFFF
INT32_MIN = 0x80000000  # both the pattern and the magnitude of −2³¹


def convert(bits: int, source: Format, target: Format, ctx: Context | None = None) -> int:
    """A pattern of one format, rounded to another."""
    negative, significand, exponent = unpack(bits, source)
    if exponent != NON_FINITE:
        return round_to_format(negative, significand, exponent, ctx, target)
    if significand:
        propagate_nan(ctx, bits, fmt=source)
        return canonical_nan(target)
    return with_sign(negative, target.infinity, target)


def to_binary16(a: int, ctx: Context | None = None) -> int:
    """`a` rounded to a binary16 pattern."""
    return convert(a, BINARY32, BINARY16, ctx)


def from_binary16(a: int, ctx: Context | None = None) -> int:
    """The binary16 pattern `a`, widened exactly."""
    return convert(a, BINARY16, BINARY32, ctx)


def to_bfloat16(a: int, ctx: Context | None = None) -> int:
    """`a` rounded to a bfloat16 pattern."""
    return convert(a, BINARY32, BFLOAT16, ctx)


def from_bfloat16(a: int, ctx: Context | None = None) -> int:
    """The bfloat16 pattern `a`, widened exactly."""
    return convert(a, BFLOAT16, BINARY32, ctx)


def to_binary64(a: int, ctx: Context | None = None) -> int:
    """`a` widened exactly to a binary64 pattern."""
    return convert(a, BINARY32, BINARY64, ctx)


def from_binary64(a: int, ctx: Context | None = None) -> int:
    """The binary64 pattern `a`, rounded."""
    return convert(a, BINARY64, BINARY32, ctx)


def from_int32(a: int, ctx: Context | None = None) -> int:
    """The two's-complement pattern `a`, rounded. `from_number` takes a signed Python int."""
    a = pattern(a)
    negative = a > INT32_MAX
    return round_to_format(negative, INT32_MODULUS - a if negative else a, 0, ctx)


def to_int32(a: int, ctx: Context | None = None) -> int:
    """`a` rounded to a two's-complement pattern. It saturates; a NaN gives 7FFFFFFF."""
    negative, significand, exponent = unpack(a)
    limit = INT32_MIN if negative and not is_nan(a) else INT32_MAX
    if exponent != NON_FINITE:
        magnitude = drop_bits(negative, significand, -exponent, ctx)
        if magnitude <= limit:
            if loses_bits(significand, -exponent):
                raise_flags(ctx, Flags.INEXACT)
            return (-magnitude if negative else magnitude) % INT32_MODULUS
    raise_flags(ctx, Flags.INVALID)
    return limit


def round_to_integer(a: int, ctx: Context | None = None, *, exact: bool = False) -> int:
    """`a` rounded to a whole binary32 number. It raises inexact only if `exact` is set."""
    negative, significand, exponent = unpack(a)
    if exponent >= 0:
        return propagate_nan(ctx, a) if is_nan(a) else pattern(a)
    if exact and loses_bits(significand, -exponent):
        raise_flags(ctx, Flags.INEXACT)
    return round_to_format(negative, drop_bits(negative, significand, -exponent, ctx), 0, None)
