"""A tensor core's matrix product on the host: `softfloat.tensor_cores` over arrays of integers.

No floating-point state can change it, so it also settles what the native kernel leaves in doubt.
"""

from typing import NamedTuple

import numpy as np

from exactgrad.backends.arrays import CANONICAL_NAN, Array, broadcast_shapes
from exactgrad.softfloat.formats import BINARY32, INFINITY, MAGNITUDE, SIGN, Format
from exactgrad.softfloat.tensor_cores import Core

_TERMS_AT_ONCE = 1 << 16
_FRACTION = BINARY32.fraction_bits
_BIAS = BINARY32.one >> _FRACTION
_OF_ZERO = -1000  # an exponent that is never a block's largest
# What a term that is not finite adds. Both together make NaN.
_RISES, _FALLS = 1, 2
_NON_FINITE = np.array([0, INFINITY, SIGN | INFINITY, CANONICAL_NAN], np.int64)


class _Numbers(NamedTuple):
    """significand · 2**(exponent − the format's fraction bits), with the sign apart."""

    sign: Array
    significand: Array
    exponent: Array

    def at(self, index: slice) -> "_Numbers":
        return _Numbers(*(field[index] for field in self))


def multiply(a: Array, b: Array, live: Array | None, core: Core) -> Array:
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    (m, k), n = a.shape[-2:], b.shape[-1]
    count = int(np.prod(batch))
    # The factors' axes: [k, batch, row or 1, 1 or column].
    left, right = (
        np.broadcast_to(x.view(np.int32), (*batch, *x.shape[-2:])).reshape(count, *shape)
        for x, shape in ((a, (m, 1, k)), (b, (k, 1, n)))
    )
    left, right = left.transpose(3, 0, 1, 2), right.transpose(1, 0, 2, 3)
    mask = np.broadcast_to(True if live is None else live.T[:, None, :, None], (k, 1, m, 1))
    y = np.empty((count, m, n), np.uint32)
    results = _TERMS_AT_ONCE // core.length
    width = max(1, min(n, results // 16))
    height = max(1, min(m, results // width))
    for some in _slices(count, max(1, results // (height * width))):
        for columns in _slices(n, width):
            for rows in _slices(m, height):
                factors = left[:, some, rows], right[:, some, :, columns]
                y[some, rows, columns] = _totals(*factors, mask[:, :, rows], core)
    return y.view(np.float32).reshape(*batch, m, n)


def _slices(size: int, step: int) -> list[slice]:
    return [slice(first, first + step) for first in range(0, size, step)]


def _totals(a: Array, b: Array, live: Array, core: Core) -> Array:
    shape = broadcast_shapes(a.shape[1:], b.shape[1:])
    c, non_finite = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
    are_finite = all((x & MAGNITUDE < INFINITY).all() for x in (a, b))
    left, right = (_unpacked(np.ascontiguousarray(x), core.operands) for x in (a, b))
    for block in _slices(len(a), core.length):
        if not are_finite:
            non_finite |= _non_finite_terms(a[block], b[block], live[block])
        c = _add_block(left.at(block), right.at(block), c, core)
        overflows = (c & MAGNITUDE >= INFINITY) & (non_finite == 0)
        non_finite[overflows] = np.where(c[overflows] & SIGN, _FALLS, _RISES)
    return np.where(non_finite, _NON_FINITE[non_finite.astype(np.intp)], c)


def _unpacked(bits: Array, fmt: Format) -> _Numbers:
    field = bits >> _FRACTION & BINARY32.field_mask
    significand = bits & BINARY32.fraction_mask | (field > 0).astype(bits.dtype) << _FRACTION
    own = np.maximum(field, 1) - _BIAS
    exponent = np.maximum(own, fmt.min_quantum + fmt.fraction_bits)
    significand >>= np.minimum(exponent - own + _FRACTION - fmt.fraction_bits, 31)
    exponent[significand == 0] = _OF_ZERO
    return _Numbers(1 - 2 * (bits >> 31 & 1), significand, exponent)


def _add_block(a: _Numbers, b: _Numbers, c_bits: Array, core: Core) -> Array:
    c, exponents = _unpacked(c_bits, BINARY32), a.exponent + b.exponent
    top = np.maximum(exponents.max(axis=0), c.exponent)
    top = np.maximum(top, _OF_ZERO if core.floor is None else core.floor).astype(np.int32)
    terms = (a.significand << core.fraction_bits - 2 * core.operands.fraction_bits) * b.significand
    terms >>= np.minimum(top - exponents, 31)
    terms *= a.sign
    terms *= b.sign
    own = c.significand << core.fraction_bits >> np.minimum(top - c.exponent + _FRACTION, 63)
    total = terms.sum(axis=0, dtype=np.int64) + own * c.sign
    return _cut(total, top.astype(np.int64) - core.fraction_bits, core.result_bits)


def _cut(total: Array, unit: Array, kept: int) -> Array:
    """The pattern of total · 2**unit, cut toward zero to so many significant bits."""
    size = np.abs(total)
    length = np.frexp(size.astype(np.float64))[1].astype(np.int64)  # both steps are exact
    dropped = np.maximum(length - kept, 0)
    quantum = np.maximum(unit + length - BINARY32.precision, BINARY32.min_quantum)
    size = size >> dropped << dropped << np.clip(unit - quantum, 0, 63)
    size >>= np.clip(quantum - unit, 0, 63)
    magnitude = np.minimum((quantum - BINARY32.min_quantum << _FRACTION) + size, INFINITY)
    return np.where(total == 0, 0, magnitude | (total < 0).astype(np.int64) << 31)


def _non_finite_terms(a: Array, b: Array, live: Array) -> Array:
    sizes = a & MAGNITUDE, b & MAGNITUDE
    larger, smaller = np.maximum(*sizes), np.minimum(*sizes)
    kinds = np.where((a ^ b) < 0, _FALLS, _RISES)
    kinds[(larger > INFINITY) | (smaller == 0)] = _RISES | _FALLS
    return np.bitwise_or.reduce(np.where(live & (larger >= INFINITY), kinds, 0), axis=0)
