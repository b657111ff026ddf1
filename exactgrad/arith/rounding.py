"""Rounding to whole numbers and to narrow formats. The values stay in their own format."""

from fractions import Fraction
from functools import lru_cache

from exactgrad.backends.arrays import Array
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Number, Scalar, select, staircase
from exactgrad.errors import ArgumentError, ArgumentTypeError
from exactgrad.softfloat.formats import (
    BFLOAT16,
    BINARY16,
    BINARY32,
    FP8_E4M3,
    FP8_E5M2,
    TF32,
    Format,
)

_TWO = Fraction(2)
_HEADROOM = _TWO**32

# Each with its other names.
NARROW_FORMATS: dict[str, tuple[Format, *tuple[str, ...]]] = {
    "binary16": (BINARY16, "float16", "fp16", "half"),
    "bfloat16": (BFLOAT16, "bf16"),
    "tf32": (TF32, "tensorfloat32"),
    "fp8_e4m3": (FP8_E4M3, "e4m3", "e4m3fn"),
    "fp8_e5m2": (FP8_E5M2, "e5m2"),
}


def _nearest_whole(size: Scalar) -> Scalar:
    all_whole = size.format.hidden_bit  # from here on no number has a fraction
    return select(size < all_whole, (size + all_whole) - all_whole, size)


def _signed_like(x: Scalar, size: Scalar) -> Scalar:
    return select(x == 0, x, select(x < 0, -size, size))


def nearest(x: Scalar) -> Scalar:
    """Ties go to even."""
    return _signed_like(x, _nearest_whole(abs(x)))


def trunc(x: Scalar) -> Scalar:
    near = _nearest_whole(abs(x))
    return _signed_like(x, select(near > abs(x), near - 1, near))


def floor(x: Scalar) -> Scalar:
    return select(trunc(x) > x, trunc(x) - 1, trunc(x))


def narrow_format(name: str) -> Format:
    """The format of this name or alias, in any letter case."""
    if not isinstance(name, str):
        raise ArgumentTypeError(f"a format is a name such as 'bfloat16', not {name!r:.40}")
    key = "".join(filter(str.isalnum, name.lower()))
    for own, (fmt, *aliases) in NARROW_FORMATS.items():
        prefixes = ("", "fp8", "float8") if fmt.width == 8 else ("",)
        if key == own or key in (prefix + alias for prefix in prefixes for alias in aliases):
            return fmt
    raise ArgumentError(f"there is no format {name!r:.40}: choose from {', '.join(NARROW_FORMATS)}")


def largest_finite(fmt: Format) -> Fraction:
    field, fraction = divmod(fmt.overflow - 1, fmt.hidden_bit)
    return (fmt.hidden_bit + fraction) * _TWO ** (fmt.min_quantum + field - 1)


@staircase
def _rounded(
    x: Scalar,
    splitter: Scalar,
    shifter: Scalar,
    least_normal: Scalar,
    least_kept: Scalar,
    largest: Scalar,
    overflow: Scalar,
) -> Scalar:
    size = abs(x)
    # Veltkamp's split keeps the leading bits, to nearest even. Its product must not overflow.
    scaled = size * select(size > 1, 1 / _HEADROOM, 1)
    spread = scaled * splitter
    normal = (spread - (spread - scaled)) * select(size > 1, _HEADROOM, 1)
    # The shifter's last place is the format's least subnormal, so adding it rounds to those.
    y = select(size < least_normal, (size + shifter) - shifter, normal)
    y = select(y < least_kept, 0, y)
    y = select((y > largest) | (size == "inf"), overflow, y)
    return _signed_like(x, y)


@lru_cache(maxsize=16)
def _limits(fmt: Format, flush_to_zero: bool) -> tuple[Number, ...]:
    """The operands of `_rounded` after x."""
    dropped = _TWO ** (BINARY32.precision - fmt.precision)
    least = _TWO ** (fmt.min_quantum + fmt.fraction_bits)
    least_kept, overflow = least if flush_to_zero else 0, "nan" if fmt.variant else "inf"
    return dropped + 1, dropped * least, least, least_kept, largest_finite(fmt), overflow


def narrowed(be: Backend, x: Array, fmt: Format, flush_to_zero: bool = False) -> Array:
    return be.map(_rounded, x, *_limits(fmt, flush_to_zero))
