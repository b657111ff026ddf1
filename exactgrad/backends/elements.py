"""The types of the floats that a run's arrays may hold, and their bits."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from exactgrad.backends.arrays import Array, to_host
from exactgrad.backends.halves import widen_halves
from exactgrad.softfloat.formats import BFLOAT16, BINARY16, BINARY32, BINARY64, Format


class ElementType(NamedTuple):
    name: str
    code: str  # in a safetensors file
    format: Format
    dtype: np.dtype[Any]

    @property
    def word(self) -> np.dtype[Any]:
        return np.dtype(f"u{self.dtype.itemsize}")

    @property
    def digits(self) -> int:
        """Of an element's bits, in hex."""
        return 2 * self.dtype.itemsize

    def words(self, array: Array) -> NDArray[Any]:
        """The bits as they are, in the same memory."""
        return to_host(array).view(self.word)

    def canonical_bits(self, array: Array) -> NDArray[Any]:
        """A row-major copy of the bits, in which every NaN is the quiet, positive one."""
        bits, fmt = np.array(self.words(array), order="C"), self.format
        bits[bits & (fmt.sign_bit - 1) > fmt.infinity] = fmt.infinity | fmt.quiet_bit
        return bits

    def values(self, array: Array) -> NDArray[Any]:
        """In a type that numpy computes with."""
        if self.format.width > 16:
            return to_host(array)
        return widen_halves(self.words(array).ravel(), self.format).reshape(array.shape)


ELEMENT_TYPES = {
    kind.name: kind
    for kind in (
        ElementType("float32", "F32", BINARY32, np.dtype(np.float32)),
        # numpy has no such type, so it is a record that holds the bits.
        ElementType("bfloat16", "BF16", BFLOAT16, np.dtype([("bfloat16", np.uint16)])),
        ElementType("float16", "F16", BINARY16, np.dtype(np.float16)),
        ElementType("float64", "F64", BINARY64, np.dtype(np.float64)),
    )
}
BY_DTYPE = {kind.dtype: kind for kind in ELEMENT_TYPES.values()}
FLOAT32 = ELEMENT_TYPES["float32"]


def type_of(array: Array) -> ElementType:
    """A device's arrays are all float32."""
    return BY_DTYPE[array.dtype] if isinstance(array, np.ndarray) else FLOAT32
