"""A few integers for a tensor, from which to estimate how far it has moved.

It is a count sketch in fixed point: each element gets a pseudo-random sign, and is added to one of
eight sums. Integers add alike in any order, so a sketch is the same on every machine.
"""

import math
import re
from collections.abc import Sequence
from fractions import Fraction
from functools import cache
from hashlib import shake_128
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from exactgrad.backends.arrays import Array
from exactgrad.backends.elements import BY_DTYPE, type_of

SUMS = 8
_BITS = 30  # of the largest element
_COLUMNS, _BLOCK = 1 << 8, 1 << 15
_SHIFT = 12_347  # of the signs from block to block, or the blocks of a constant would cancel
_SPELLING = re.compile(rf"\s*(?:-?[0-9]{{1,19}}\s+){{{SUMS + 2}}}-?[0-9]{{1,19}}\s*")


class Sketch(NamedTuple):
    exponent: int  # the norm and the sums count in units of two to this power
    non_finite: int  # so many elements, which count as zero
    norm: int  # an estimate
    sums: tuple[int, ...]

    def __str__(self) -> str:
        return " ".join(map(str, (*self[:3], *self.sums)))


def parse_sketch(text: str) -> Sketch | None:
    if not _SPELLING.fullmatch(text):
        return None
    exponent, non_finite, norm, *sums = map(int, text.split())
    is_sound = abs(exponent) < 1024 and min(non_finite, norm) >= 0
    return Sketch(exponent, non_finite, norm, tuple(sums)) if is_sound else None


@cache
def _signs() -> NDArray[np.int32]:
    octets = np.frombuffer(shake_128(b"exactgrad sketch").digest(_BLOCK), np.uint8)
    return np.tile(1 - 2 * (octets & 1).astype(np.int32), 2)


def sketch_of(array: Array) -> Sketch:
    """Of an array that is not empty."""
    values = type_of(array).values(array).ravel()
    element = BY_DTYPE[values.dtype]
    fmt, bits, non_finite = element.format, element.words(values), 0
    if (largest := _largest_magnitude(bits)) >= fmt.infinity:
        is_finite = bits & (fmt.sign_bit - 1) < fmt.infinity
        bits, non_finite = bits * is_finite, bits.size - int(np.count_nonzero(is_finite))
        values, largest = bits.view(values.dtype), _largest_magnitude(bits)
    fraction_bits = fmt.precision - 1
    bias = fmt.infinity >> fraction_bits + 1
    # The unit is never subnormal, so it does not matter whether the processor flushes those.
    exponent = max((largest >> fraction_bits) + 1 - _BITS, 1) - bias
    scale = np.array(bias - exponent << fraction_bits, element.word).view(values.dtype)
    columns = _column_sums(values, scale)
    norm = math.isqrt(sum(total * total for total in columns.tolist()))
    return Sketch(exponent, non_finite, norm, tuple(columns.reshape(-1, SUMS).sum(0).tolist()))


def _largest_magnitude(bits: NDArray[Any]) -> int:
    sign = 1 << 8 * bits.itemsize - 1
    return max(int(bits.view(f"i{bits.itemsize}").max()), int(bits.max()) & sign - 1)


def _column_sums(values: NDArray[Any], scale: NDArray[Any]) -> NDArray[np.int64]:
    columns = np.zeros(_COLUMNS, np.int64)
    for number, start in enumerate(range(0, values.size, _BLOCK)):
        block, shift = values[start : start + _BLOCK], number * _SHIFT % _BLOCK
        with np.errstate(under="ignore"):
            terms = (block * scale).astype(np.int32)
        terms *= _signs()[shift : shift + block.size]
        rest = block.size % _COLUMNS
        columns += terms[: block.size - rest].reshape(-1, _COLUMNS).sum(0, dtype=np.int64)
        columns[:rest] += terms[block.size - rest :]
    return columns


class Movement(NamedTuple):
    """An estimate, for a tensor whose digest differs. It never makes that the same."""

    relative: float  # the distance, over the larger of the two norms
    non_finite: tuple[int, int]  # elements, before and after

    @property
    def size(self) -> float:
        return self.relative if self.non_finite[0] == self.non_finite[1] else math.inf

    def __str__(self) -> str:
        before, after = self.non_finite
        if before != after:
            return f"its NaNs and infinities went from {before:,} to {after:,}"
        if not self.relative:
            return "its digest differs, by less than its sketch can show"
        return f"moved by about {self.relative:.0e} of its norm"


def movement(old: Sketch, new: Sketch) -> Movement:
    unit = min(old.exponent, new.exponent)
    a, b = (_in_units(sketch, unit) for sketch in (old, new))
    squares = sum((x - y) ** 2 for x, y in zip(a[1:], b[1:], strict=True))
    relative = Fraction(squares, max(a[0], b[0], 1) ** 2)
    # Two vectors are no further apart than twice the longer one.
    return Movement(math.sqrt(min(relative, Fraction(4))), (old.non_finite, new.non_finite))


def _in_units(sketch: Sketch, unit: int) -> Sequence[int]:
    return [number << sketch.exponent - unit for number in (sketch.norm, *sketch.sums)]
