"""What a backend's array is, and the ways into and out of one that no CPU state can disturb."""

import struct
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from math import prod
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from exactgrad import softfloat as sf
from exactgrad.backends import fpstate
from exactgrad.backends.formula import Number
from exactgrad.errors import ArgumentTypeError, OutOfRangeError, ShapeError
from exactgrad.softfloat.formats import BINARY32, BINARY64, Format
from exactgrad.softfloat.nan import canonical_nan

# A backend's own array of binary32 or binary64 values. It has numpy's shape, ndim, size, basic
# indexing, reshape, transpose and swapaxes. Never compute with its operators, or write to it.
Array: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]
Floats: TypeAlias = NDArray[np.float32]
Bits: TypeAlias = NDArray[np.uint32]
Indices: TypeAlias = NDArray[np.int64]

CANONICAL_NAN = 0x7FC00000
_EXACT_IN_BINARY64 = 2**53

_INT64 = np.iinfo(np.int64)

FLOAT_TYPES: dict[Format, Any] = {BINARY32: np.float32, BINARY64: np.float64}
BIT_TYPES: dict[Format, Any] = {BINARY32: np.uint32, BINARY64: np.uint64}


def to_host(array: Array) -> NDArray[Any]:
    """A numpy array with the same elements; no copy if it is one already."""
    host: NDArray[Any] = array if isinstance(array, np.ndarray) else array.get()
    return host


def format_of(array: Array) -> Format:
    """That of a host array's numbers, or of its bit patterns."""
    return BINARY64 if array.itemsize == 8 else BINARY32


def canonical_bits(array: Array) -> Bits:
    """A row-major copy of the bits in which every NaN is 7FC00000, or binary64's 7FF8…0."""
    host = to_host(array)
    fmt = format_of(host)
    bits: Bits = np.array(host.view(BIT_TYPES[fmt]), order="C")
    bits[nan_mask(bits)] = canonical_nan(fmt)
    return bits


def nan_mask(bits: Bits) -> NDArray[np.bool_]:
    fmt, word = format_of(bits), bits.dtype.type
    return (bits & word(fmt.magnitude_mask)) > word(fmt.infinity)


def floats_from_bits(bits: Sequence[Any] | int, shape: Shape, fmt: Format = BINARY32) -> Floats:
    floats: Floats = np.array(bits, dtype=BIT_TYPES[fmt]).reshape(shape).view(FLOAT_TYPES[fmt])
    return floats


def frozen(array: NDArray[Any]) -> NDArray[Any]:
    """A copy that nobody can write to."""
    copy = array.copy()
    copy.flags.writeable = False
    return copy


def round_to_binary32(values: Any) -> Floats:
    """A new array in which each number is rounded once, from its exact value."""
    if hasattr(values, "__array__"):
        return round_array(np.asarray(values))
    if isinstance(values, list | tuple) and fpstate.fault():
        values = _with_arrays_rounded(values)
    # As objects, because numpy would round a list's large integers to float64 first.
    try:
        objects = np.array(values, dtype=object)
    except ValueError as error:
        raise ShapeError("the nested lists have different lengths") from error
    if all(type(value) is float for value in objects.flat):
        return round_array(objects.astype(np.float64))
    return _round_each(objects)


def _with_arrays_rounded(values: Any) -> Any:
    """numpy would widen the arrays inside a list to Python floats, and flush them on the way."""
    if hasattr(values, "__array__"):
        values = round_array(np.asarray(values))
        return values if values.ndim == 0 else [_with_arrays_rounded(x) for x in values]
    return [_with_arrays_rounded(x) for x in values] if isinstance(values, list | tuple) else values


def round_array(values: NDArray[Any], fmt: Format = BINARY32) -> Floats:
    """A new array of binary32 or binary64 numbers, each rounded once from its exact value."""
    kind, size = values.dtype.kind, values.dtype.itemsize
    if kind == "f" and 8 * size == fmt.width:
        return values.astype(FLOAT_TYPES[fmt], order="C")
    if kind not in "biufOU":
        if values.dtype.name == "bfloat16":
            top_halves = values.view(np.uint16).astype(np.uint32, order="C")
            floats = np.asarray(top_halves << np.uint32(16)).view(np.float32)
            return floats if fmt is BINARY32 else round_array(floats, fmt)
        raise ArgumentTypeError(f"a tensor holds real numbers, not {values.dtype.name}")
    if kind in "OU" or size > 8 or fpstate.fault() or _has_huge_integers(values):
        return _round_each(values, fmt)
    with np.errstate(all="ignore"):
        return values.astype(np.float64, copy=False).astype(FLOAT_TYPES[fmt], order="C")


def _has_huge_integers(values: NDArray[Any]) -> bool:
    if values.dtype.kind not in "iu" or values.size == 0:
        return False
    return max(int(values.max()), -int(values.min())) > _EXACT_IN_BINARY64


def _round_each(values: NDArray[Any], fmt: Format = BINARY32) -> Floats:
    return floats_from_bits([number_bits(value, fmt) for value in values.flat], values.shape, fmt)


def number_bits(value: Any, fmt: Format = BINARY32) -> int:
    """The bits of one Python or numpy number."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if isinstance(value, list | tuple | np.ndarray):
        raise ShapeError("the nested lists have different lengths")
    if isinstance(value, np.float32):
        bits = int(value.view(np.uint32))
        return bits if fmt is BINARY32 else sf.to_binary64(bits)
    if isinstance(value, np.longdouble) and np.isfinite(value) and value != 0:
        return sf.from_number(Fraction(*value.as_integer_ratio()), None, fmt)
    if isinstance(value, np.floating):
        return sf.from_number(float(value), None, fmt)
    return sf.from_number(value.item() if isinstance(value, np.generic) else value, None, fmt)


def broadcast_shapes(*shapes: Shape) -> Shape:
    """numpy's rule, quickly in the common case, with an error that names the shapes."""
    result: Shape = ()
    for shape in shapes:
        if not result:
            result = shape
        elif shape and shape != result:
            return _broadcast_unequal(shapes)
    return result


@lru_cache(maxsize=1024)
def _broadcast_unequal(shapes: tuple[Shape, ...]) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(str(shape) for shape in shapes if shape)
        raise ShapeError(f"shapes {listed} do not broadcast together") from None


def gather_axes(x: Array, axes: Sequence[int]) -> Array:
    """Move `axes` to the end and make one axis of them, in row-major order."""
    others = [axis for axis in range(x.ndim) if axis not in axes]
    sizes = [x.shape[axis] for axis in others]
    return x.transpose((*others, *axes)).reshape(*sizes, prod(x.shape[axis] for axis in axes))


def binary64_bits(number: Number) -> int:
    """The nearest binary64 pattern, rounded in integers so that no CPU mode can change it."""
    return sf.from_number(number, None, BINARY64)


def nearest_float(number: Number) -> float:
    value: float = struct.unpack(">d", binary64_bits(number).to_bytes(8, "big"))[0]
    return value


def as_ids(values: Any, what: str = "ids") -> Indices:
    """A copy, so that the caller may reuse its array before the backward sweep."""
    try:
        ids = np.asarray(list(values) if isinstance(values, bytes | bytearray) else values)
    except ValueError as error:
        raise ShapeError(f"the lists of {what} have different lengths") from error
    if ids.dtype.kind in "iu" or (ids.dtype == object and all(type(x) is int for x in ids.flat)):
        for extreme in (int(ids.min()), int(ids.max())) if ids.size else ():
            if not _INT64.min <= extreme <= _INT64.max:
                raise OutOfRangeError(f"id {extreme} is out of range")
    elif ids.size:
        raise ArgumentTypeError(f"{what} must be integers in a list or array, not {ids.dtype.name}")
    return ids.astype(np.int64)


def checked_ids(values: Any, count: int) -> Indices:
    """`values` as ids, each in 0 … count − 1. Compiled kernels trust them, hence the check."""
    is_ready = type(values) is np.ndarray and values.dtype == np.int64
    ids: Indices = values.copy() if is_ready else as_ids(values)
    if ids.size and ids.view(np.uint64).max() >= count:  # as which a negative id is huge
        outside = ids[(ids < 0) | (ids >= count)]
        raise OutOfRangeError(f"id {outside.flat[0]} is out of range 0 to {count - 1}")
    return ids
