"""Additions at indices: one at a time, in the row-major order of the indices."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from exactgrad.arith.indexing import add_along, add_at, positions_of
from exactgrad.backends.arrays import Array, Indices
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Number
from exactgrad.errors import OutOfRangeError
from exactgrad.torch.kernels.arguments import axis_of, broadcasts, require
from exactgrad.torch.kernels.table import aten, replaces


def checked_indices(index: Any, count: int) -> Indices:
    require(index.dtype.kind == "i" and index.itemsize >= 4, f"indices cannot be {index.dtype}")
    outside = index[(index < 0) | (index >= count)]
    require(not outside.size, f"index {outside[:1].sum()} is out of bounds for size {count}")
    ids: Indices = index.astype(np.int64)
    return ids


@replaces(aten.embedding_dense_backward.default)
def embedding_backward(
    be: Backend, g: Array, index: Indices, count: int, padding_idx: int, scale_by_frequency: bool
) -> Array:
    ids, rows = checked_indices(index, count).reshape(-1), g.reshape(index.size, g.shape[-1])
    if scale_by_frequency:
        frequencies = np.bincount(ids.astype(np.intp))[ids]
        rows = be.map(lambda g, n: g / n, rows, be.exact(frequencies[:, None]))
    if len(kept := np.flatnonzero(ids != padding_idx)) < len(ids):
        ids, rows = ids[kept], be.take(rows, kept)
    return be.scatter_add(be.zeros((count, g.shape[-1])), ids, rows)


@replaces(aten.index_add.default)
def index_add(
    be: Backend, x: Array, dim: int, index: Indices, source: Array, alpha: Number = 1
) -> Array:
    axis = axis_of(x, dim)
    require(index.ndim <= 1 and source.ndim == x.ndim, "index_add's ranks differ", x, index, source)
    base, rows = (a.reshape(a.shape or 1) for a in (x, source))
    fits = rows.shape == (*base.shape[:axis], index.size, *base.shape[axis + 1 :])
    require(fits, "the source does not fit the tensor and the index", x, index, source)
    if alpha != 1:
        rows = be.map(lambda alpha, x: alpha * x, alpha, rows)
    ids = checked_indices(index, base.shape[axis]).reshape(-1)
    return add_along(be, base, axis, ids, rows).reshape(x.shape)


@replaces(aten.scatter_add.default)
def scatter_add(be: Backend, x: Array, dim: int, index: Indices, source: Array) -> Array:
    axis_of(x, dim)
    return add_at(be, x, *scattered(x, dim, index, source)) if index.size else x


def scattered(x: Array, dim: int, index: Indices, source: Array) -> tuple[Indices, Array]:
    """The positions in x that `scatter` writes to, and the part of the source that it reads."""
    axis = axis_of(x, dim)
    base, index, source = (a.reshape(a.shape or 1) for a in (x, index, source))
    fits = base.ndim == index.ndim == source.ndim and all(
        n <= source.shape[at] and (at == axis or n <= base.shape[at])
        for at, n in enumerate(index.shape)
    )
    require(fits, "the index does not fit the tensor and the source", x, index, source)
    where: list[Any] = list(np.indices(index.shape, sparse=True))
    where[axis] = checked_indices(index, base.shape[axis])
    positions = np.ravel_multi_index(tuple(where), base.shape).astype(np.int64)
    return positions, source[tuple(map(slice, index.shape))]


def _accumulates(x: Any, indices: Any, values: Any, accumulate: bool, *others: Any) -> bool:
    return accumulate


@replaces(aten.index_put.default, aten._index_put_impl.default, when=_accumulates)
@replaces(aten._unsafe_index_put.default, when=_accumulates)
def index_put(
    be: Backend, x: Array, indices: Sequence[Indices | None], values: Array, *flags: bool
) -> Array:
    key = [slice(None) if at is None else at != 0 if at.dtype == np.uint8 else at for at in indices]
    try:
        positions = positions_of(x.shape)[(*key, ...)]
    except IndexError as error:
        raise OutOfRangeError(f"cannot index shape {x.shape}: {error}") from None
    while values.ndim > positions.ndim and len(values) == 1:
        values = values[0, ...]
    require(broadcasts(values.shape, positions.shape), "the values do not fit", values, positions)
    return add_at(be, x, positions, values)


@replaces(aten.unfold_backward.default)
def unfold_backward(
    be: Backend, g: Array, shape: Sequence[int], dim: int, size: int, step: int
) -> Array:
    positions = positions_of(tuple(shape) or (1,))
    axis = axis_of(positions, dim)
    windows = np.lib.stride_tricks.sliding_window_view(positions, size, axis)
    windows = windows[(*[slice(None)] * axis, slice(None, None, step))]
    return add_at(be, be.zeros(tuple(shape)), windows, g)
