"""What the backends that keep numpy arrays share: constants, ranking and data movement.

Nothing here does floating-point arithmetic.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from exactgrad.backends.arrays import (
    Array,
    Floats,
    Indices,
    Shape,
    canonical_bits,
    floats_from_bits,
    format_of,
    frozen,
    number_bits,
    round_array,
    to_host,
)
from exactgrad.backends.axes import Walk
from exactgrad.backends.formula import Number
from exactgrad.backends.kernels import Kernels
from exactgrad.softfloat.formats import BINARY32, BINARY64, Format
from exactgrad.softfloat.trigonometric import unit_root

RANK_OF_MINUS_INFINITY = -0x7F800001


def ranks(x: Array) -> NDArray[Any]:
    """Integers in the contract's order: −∞ … −0, +0 … +∞, NaN."""
    return flip_negatives(canonical_bits(x).view(f"i{x.itemsize}"))


def flip_negatives(signed: NDArray[Any]) -> NDArray[Any]:
    """Takes sign-and-magnitude bits to ranks, and ranks back to bits."""
    fmt, word = format_of(signed), signed.dtype.type
    return np.asarray(signed ^ ((signed >> word(fmt.width - 1)) & word(fmt.magnitude_mask)))


@lru_cache(maxsize=4096)
def _constant_array(bits: int, fmt: Format) -> Floats:
    return frozen(floats_from_bits(bits, (), fmt))


_cached_integer_bits = lru_cache(maxsize=4096)(number_bits)
_cached_unit_root = lru_cache(maxsize=1 << 16)(unit_root)


def unit_roots(steps: Indices, n: int, fmt: Format = BINARY32) -> tuple[Floats, Floats]:
    roots = [_cached_unit_root(int(step) % n, n, fmt) for step in steps.flat]
    pairs = floats_from_bits(roots, (*steps.shape, 2), fmt)
    return pairs[..., 0].copy(), pairs[..., 1].copy()


class HostKernels(Kernels):
    def adopt(self, array: Array) -> Array:
        host = to_host(array)
        is_narrow = self.format is BINARY64 and host.dtype == np.float32
        return round_array(host, BINARY64) if is_narrow else host

    def constant(self, number: Number) -> Array:
        # Floats are no cache keys: −0.0 equals 0.0, and so do subnormals under flush-to-zero.
        to_bits = _cached_integer_bits if type(number) is int else number_bits
        return _constant_array(to_bits(number, self.format), self.format)

    def unit_roots(self, steps: Indices, n: int) -> tuple[Array, Array]:
        return unit_roots(steps, n, self.format)

    def argmax(self, x: Array) -> Indices:
        return np.asarray(np.argmax(ranks(x), axis=-1), dtype=np.int64)

    def argsort(self, x: Array, descending: bool) -> Indices:
        keys = ~ranks(x) if descending else ranks(x)
        return np.argsort(keys, axis=-1, kind="stable").astype(np.int64, copy=False)

    def take(self, x: Array, ids: Indices) -> Array:
        return x[ids, ...]

    def put(self, base: Array, index: Any, values: Array) -> Array:
        result = base.copy()
        result[index] = values
        return result

    def concat(self, arrays: Sequence[Array], axis: int) -> Array:
        return np.concatenate(arrays, axis)

    def windows(self, x: Array, axis: int, walk: Walk) -> Array:
        stops, size, stride, _, dilation = walk
        assert (stops - 1) * stride + (size - 1) * dilation < x.shape[axis]
        shape, strides, step = list(x.shape), list(x.strides), x.strides[axis]
        shape[axis], strides[axis] = stops, step * stride * (stops > 1)
        return as_strided(x, (size, *shape), (step * dilation * (size > 1), *strides))

    def broadcast_to(self, x: Array, shape: Shape) -> Array:
        return np.broadcast_to(x, shape)
