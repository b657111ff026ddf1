"""Sums and matrix products in the contract's order, from element-wise numpy calls."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from math import prod

import numpy as np

from exactgrad.backends.arrays import Array

# With this many sums side by side, a loop over the terms beats `add.accumulate`.
_MANY_SUMS = 512
# Results at a time in a matrix product: they and one term of each stay in the cache.
_TILE = 1 << 16


def total(terms: Array, start: Array | None, run: int | None) -> Array:
    """Σ[start] along the last axis."""
    *outer, n = terms.shape
    if start is None:
        start = np.zeros(outer, terms.dtype)
    if run is None or n <= run:
        return _one_by_one(terms, start)
    whole = n // run
    starts = np.zeros((*outer, whole), terms.dtype)
    starts[..., 0] = start
    run_totals = _one_by_one(terms[..., : whole * run].reshape(*outer, whole, run), starts)
    if n % run:
        last = total(terms[..., whole * run :], None, run)
        run_totals = np.concatenate([run_totals, last[..., None]], axis=-1)
    return total(run_totals, None, run)


def _one_by_one(terms: Array, start: Array) -> Array:
    if start.size < _MANY_SUMS:
        chain = np.concatenate([start[..., None], terms], axis=-1)
        return np.add.accumulate(chain, axis=-1, out=chain)[..., -1].copy()
    totals = start.copy()
    for k in range(terms.shape[-1]):
        totals += terms[..., k]
    return totals


def matmul(a: Array, b: Array, start: Array | None, live: Array | None, run: int | None) -> Array:
    """`live` masks the (i, k) of a."""
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    count, (m, k), n = prod(batch), a.shape[-2:], b.shape[-1]
    result = np.zeros((count, m, n), a.dtype)
    if start is not None:
        result[...] = start.reshape(result.shape)
    # The factors' axes: [k, batch, row or 1, 1 or column].
    left = np.broadcast_to(a, (*batch, m, k)).reshape(count, m, 1, k).transpose(3, 0, 1, 2)
    right = np.broadcast_to(b, (*batch, k, n)).reshape(count, k, 1, n).transpose(1, 0, 2, 3)
    dead = None if live is None else np.broadcast_to(~live.T[:, None, :, None], left.shape)
    with _unbuffered():
        for batches, rows, columns in _tiles(count, m, n):
            tile = result[batches, rows, columns]
            tile[...] = _tile_product(
                left[:, batches, rows],
                right[:, batches, :, columns],
                tile,
                None if dead is None else dead[:, batches, rows],
                run,
            )
    return result.reshape(*batch, m, n)


@contextmanager
def _unbuffered() -> Iterator[None]:
    # With its usual buffer numpy copies a broadcast factor out in full before it multiplies.
    size = np.setbufsize(16)
    try:
        yield
    finally:
        np.setbufsize(size)


def _tiles(count: int, m: int, n: int) -> Iterator[tuple[slice, ...]]:
    columns = max(1, min(n, _TILE // 32))
    rows = max(1, min(m, _TILE // columns))
    steps = ((count, max(1, _TILE // (rows * columns))), (m, rows), (n, columns))
    return product(*([slice(i, i + step) for i in range(0, size, step)] for size, step in steps))


def _tile_product(
    left: Array, right: Array, start: Array, dead: Array | None, run: int | None
) -> Array:
    k = len(left)
    if start.size < _MANY_SUMS and start.size * k <= 64 * _TILE:
        terms = left * right if dead is None else np.where(dead, start.dtype.type(0), left * right)
        return total(np.moveaxis(terms, 0, -1), start, run)
    if start.shape[-1] < start.shape[-2]:  # numpy is quick only along a long last axis
        left, right, start = (x.swapaxes(-1, -2) for x in (left, right, start))
        dead = None if dead is None else dead.swapaxes(-1, -2)
        return _tile_product(left, right, start, dead, run).swapaxes(-1, -2)
    left, right = np.ascontiguousarray(left), np.ascontiguousarray(right)
    length = run or max(k, 1)
    run_totals = np.zeros((max(1, -(-k // length)), *start.shape), start.dtype)
    run_totals[0] = start
    term = np.empty_like(start, order="C")
    for index in range(k):
        np.multiply(left[index], right[index], out=term)
        if dead is not None:
            np.copyto(term, np.float32(0), where=dead[index])
        run_totals[index // length] += term
    return run_totals[0] if k <= length else total(np.moveaxis(run_totals, 0, -1), None, run)
