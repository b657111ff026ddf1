"""Rounding to whole numbers and to narrow formats. The values stay in their own format."""

from exactgrad.backends.arrays import Array
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Scalar, select
from exactgrad.backends.narrowing import limits, rounded, signed_like
from exactgrad.softfloat.formats import NARROW_FORMATS, Format, narrow_name


def _nearest_whole(size: Scalar) -> Scalar:
    all_whole = size.format.hidden_bit  # from here on no number has a fraction
    return select(size < all_whole, (size + all_whole) - all_whole, size)


def nearest(x: Scalar) -> Scalar:
    """Ties go to even."""
    return signed_like(x, _nearest_whole(abs(x)))


def trunc(x: Scalar) -> Scalar:
    near = _nearest_whole(abs(x))
    return signed_like(x, select(near > abs(x), near - 1, near))


def floor(x: Scalar) -> Scalar:
    return select(trunc(x) > x, trunc(x) - 1, trunc(x))


def narrow_format(name: str) -> Format:
    return NARROW_FORMATS[narrow_name(name)]


def narrowed(be: Backend, x: Array, fmt: Format, flush_to_zero: bool = False) -> Array:
    return be.map(rounded, x, *limits(fmt, flush_to_zero))
