"""Conversions between binary32 and Python's own numbers.

A float is only ever copied to or from its bytes, so the CPU's modes cannot touch it.
"""

import numbers
import struct
import sys
from decimal import Decimal
from fractions import Fraction
from typing import Any

from exactgrad.errors import ArgumentError, ArgumentTypeError
from exactgrad.softfloat.context import Context
from exactgrad.softfloat.conversion import convert, to_binary64
from exactgrad.softfloat.formats import BINARY16, BINARY32, BINARY64, NON_FINITE, Format, unpack
from exactgrad.softfloat.nan import canonical_nan
from exactgrad.softfloat.rounding import round_ratio
from exactgrad.softfloat.text import parse, to_decimal

BUFFER_FORMATS = {"e": BINARY16, "f": BINARY32}


def from_number(value: object, ctx: Context | None = None, fmt: Format = BINARY32) -> int:
    """An int, float, Fraction, Decimal, string or numpy scalar, rounded once from its value."""
    if isinstance(value, float):
        return convert(int.from_bytes(struct.pack(">d", value), "big"), BINARY64, fmt, ctx)
    if isinstance(value, int | numbers.Rational):
        numerator = int(value.numerator)
        return round_ratio(numerator < 0, abs(numerator), int(value.denominator), 0, ctx, fmt)
    if isinstance(value, str):
        return parse(value, ctx, fmt)
    if isinstance(value, Decimal):
        # Through text, because the ratio of Decimal("1e999999999") would fill the memory.
        return canonical_nan(fmt) if value.is_nan() else parse(str(value), ctx, fmt)
    if isinstance(value, numbers.Real) and hasattr(value, "dtype"):
        return _from_numpy_float(value, ctx, fmt)
    kind = type(value).__name__
    raise ArgumentTypeError(f"cannot round a value of type {kind} to binary{fmt.width}")


def to_float(a: int) -> float:
    """The Python float with exactly the value of `a`."""
    value: float = struct.unpack(">d", to_binary64(a).to_bytes(8, "big"))[0]
    return value


def to_fraction(a: int) -> Fraction:
    """The exact value of a finite `a`."""
    negative, significand, exponent = unpack(a)
    if exponent == NON_FINITE:
        raise ArgumentError(f"{to_decimal(a)} has no value as a fraction")
    numerator = -significand if negative else significand
    return Fraction(numerator << max(exponent, 0), 1 << max(-exponent, 0))


def _from_numpy_float(value: Any, ctx: Context | None, fmt: Format) -> int:
    source = BUFFER_FORMATS.get(value.dtype.char)
    if source is not None:
        return convert(int.from_bytes(value.tobytes(), sys.byteorder), source, fmt, ctx)
    # A long double's layout depends on the platform, but it knows its own ratio.
    try:
        ratio = Fraction(*value.as_integer_ratio())
    except (OverflowError, ValueError):
        ratio = Fraction(0)
    return from_number(ratio or str(value), ctx, fmt)  # text spells ±0, ±∞ and NaN exactly
