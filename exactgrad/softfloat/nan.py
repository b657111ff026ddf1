"""The NaN policy: every NaN result is the format's positive quiet NaN, with no payload."""

from exactgrad.softfloat.context import Context, Flags, raise_flags
from exactgrad.softfloat.formats import BINARY32, Format, pattern


def canonical_nan(fmt: Format = BINARY32) -> int:
    return fmt.infinity | fmt.quiet_bit


def is_nan(a: int, fmt: Format = BINARY32) -> bool:
    """Whether `a` is a NaN, quiet or signaling."""
    return pattern(a, fmt) & fmt.magnitude_mask > fmt.infinity


def is_signaling(bits: int, fmt: Format = BINARY32) -> bool:
    magnitude = pattern(bits, fmt) & fmt.magnitude_mask
    return fmt.infinity < magnitude < canonical_nan(fmt)


def invalid(ctx: Context | None, fmt: Format) -> int:
    """The result of an operation that has no meaningful value, such as ∞ − ∞."""
    raise_flags(ctx, Flags.INVALID)
    return canonical_nan(fmt)


def propagate_nan(ctx: Context | None, *operands: int, fmt: Format = BINARY32) -> int:
    """The result of an operation on a NaN. Only a signaling one raises a flag."""
    for bits in operands:
        if is_signaling(bits, fmt):
            raise_flags(ctx, Flags.INVALID)
    return canonical_nan(fmt)
