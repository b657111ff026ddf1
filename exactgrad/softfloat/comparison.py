"""Comparisons, minimum and maximum, and the distance between two numbers."""

from exactgrad.errors import ArgumentError
from exactgrad.softfloat.context import Context
from exactgrad.softfloat.formats import BINARY32, Format, pattern
from exactgrad.softfloat.nan import invalid, is_nan, propagate_nan


def eq(a: int, b: int, ctx: Context | None = None, fmt: Format = BINARY32) -> bool:
    """a = b. Only a signaling NaN raises invalid."""
    return _difference(a, b, ctx, fmt, quiet=True) == 0


def eq_signaling(a: int, b: int, ctx: Context | None = None, fmt: Format = BINARY32) -> bool:
    """a = b. Any NaN raises invalid."""
    return _difference(a, b, ctx, fmt, quiet=False) == 0


def lt(a: int, b: int, ctx: Context | None = None, fmt: Format = BINARY32) -> bool:
    """a < b. Any NaN raises invalid."""
    difference = _difference(a, b, ctx, fmt, quiet=False)
    return difference is not None and difference < 0


def lt_quiet(a: int, b: int, ctx: Context | None = None, fmt: Format = BINARY32) -> bool:
    """a < b. Only a signaling NaN raises invalid."""
    difference = _difference(a, b, ctx, fmt, quiet=True)
    return difference is not None and difference < 0


def le(a: int, b: int, ctx: Context | None = None, fmt: Format = BINARY32) -> bool:
    """a ≤ b. Any NaN raises invalid."""
    difference = _difference(a, b, ctx, fmt, quiet=False)
    return difference is not None and difference <= 0


def le_quiet(a: int, b: int, ctx: Context | None = None, fmt: Format = BINARY32) -> bool:
    """a ≤ b. Only a signaling NaN raises invalid."""
    difference = _difference(a, b, ctx, fmt, quiet=True)
    return difference is not None and difference <= 0


def minimum(a: int, b: int, ctx: Context | None = None, fmt: Format = BINARY32) -> int:
    """The smaller operand, with −0 below +0, or NaN if either is one."""
    a, b = pattern(a, fmt), pattern(b, fmt)
    if is_nan(a, fmt) or is_nan(b, fmt):
        return propagate_nan(ctx, a, b, fmt=fmt)
    return a if _rank(a, fmt) < _rank(b, fmt) else b


def maximum(a: int, b: int, ctx: Context | None = None, fmt: Format = BINARY32) -> int:
    """The larger operand, with −0 below +0, or NaN if either is one."""
    a, b = pattern(a, fmt), pattern(b, fmt)
    if is_nan(a, fmt) or is_nan(b, fmt):
        return propagate_nan(ctx, a, b, fmt=fmt)
    return a if _rank(a, fmt) > _rank(b, fmt) else b


def ulp_distance(a: int, b: int, fmt: Format = BINARY32) -> int:
    """How many steps from one number of the format to the next lead from a to b.

    The two zeros are 0 apart, as are two NaNs. A NaN and a number have no distance.
    """
    difference = _difference(a, b, None, fmt, quiet=True)
    if difference is not None:
        return abs(difference)
    if is_nan(a, fmt) and is_nan(b, fmt):
        return 0
    raise ArgumentError("there is no ULP distance between a NaN and a number")


def _difference(a: int, b: int, ctx: Context | None, fmt: Format, *, quiet: bool) -> int | None:
    """a − b in steps between neighbouring numbers, or None if the two are unordered."""
    a, b = pattern(a, fmt), pattern(b, fmt)
    a_steps, b_steps = a & fmt.magnitude_mask, b & fmt.magnitude_mask
    if a_steps <= fmt.infinity and b_steps <= fmt.infinity:
        return (a if a == a_steps else -a_steps) - (b if b == b_steps else -b_steps)
    if quiet:
        propagate_nan(ctx, a, b, fmt=fmt)
    else:
        invalid(ctx, fmt)
    return None


def _rank(a: int, fmt: Format) -> int:
    """An integer that sorts as `a` does, with −0 below +0."""
    return fmt.magnitude_mask - a if a >= fmt.sign_bit else a
