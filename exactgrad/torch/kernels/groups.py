"""Reductions at indices: `scatter_reduce`, `index_reduce` and bags of embeddings."""

from typing import Any, NamedTuple

import numpy as np
import torch

from exactgrad.arith import Maybe, groups
from exactgrad.arith.indexing import add_at, positions_of, take_at
from exactgrad.backends.arrays import Array, Indices
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Number
from exactgrad.errors import NotCoveredError
from exactgrad.torch.kernels.arguments import axis_of, is_shaped, require
from exactgrad.torch.kernels.scatter import checked_indices, scatter_add, scattered
from exactgrad.torch.kernels.table import aten, replaces, rewrites

_REDUCTIONS = ("prod", "mean", "amax", "amin")


@replaces(aten.scatter_reduce.two)
def scatter_reduce(
    be: Backend, x: Array, dim: int, index: Indices, source: Array, how: str, include_self: bool
) -> Array:
    how = {"max": "amax", "min": "amin"}.get(how, how)
    require(how in ("sum", *_REDUCTIONS), f"scatter_reduce cannot reduce by {how!r}")
    if not index.size or (how == "sum" and include_self):
        return scatter_add(be, x, dim, index, source)
    return groups.reduce_at(be, x, *scattered(x, dim, index, source), how, include_self)


@replaces(aten.scatter.reduce)
def scatter(be: Backend, x: Array, dim: int, index: Indices, source: Array, how: str) -> Array:
    require(how in ("add", "multiply"), f"scatter cannot reduce by {how!r}")
    return scatter_reduce(be, x, dim, index, source, "sum" if how == "add" else "prod", True)


@replaces(aten.scatter.value_reduce)
def scatter_value(
    be: Backend, x: Array, dim: int, index: Indices, value: Number, how: str
) -> Array:
    return scatter(be, x, dim, index, be.broadcast_to(be.constant(value), index.shape), how)


@replaces(aten.index_reduce.default)
def index_reduce(
    be: Backend, x: Array, dim: int, index: Indices, source: Array, how: str, include_self: bool
) -> Array:
    require(how in _REDUCTIONS, f"index_reduce cannot reduce by {how!r}")
    axis, shape = axis_of(x, dim), x.shape or (1,)
    positions = positions_of(shape).take(checked_indices(index, shape[axis]).reshape(-1), axis)
    fits = index.ndim <= 1 and positions.shape == (source.shape or (1,))
    require(fits, "the source does not fit the tensor and the index", x, index, source)
    return groups.reduce_at(be, x, positions, source, how, include_self)


# PyTorch's numbers for a bag's `mode`.
_SUM, _MEAN, _MAX = 0, 1, 2


class _Members(NamedTuple):
    """The indices that are in a bag and are not padding."""

    places: Indices
    ids: Indices
    bags: Indices


def _bags_of(indices: Indices, offsets: Indices) -> Indices:
    return np.searchsorted(offsets, np.arange(indices.size), "right").astype(np.int64) - 1


def _members(indices: Indices, offsets: Indices, count: int, words: int, padding: int) -> _Members:
    require(
        indices.ndim == offsets.ndim == 1, "indices and offsets need one axis", indices, offsets
    )
    is_sorted = (np.diff(offsets, append=indices.size) >= 0).all()
    require(is_sorted and not offsets[:1].any(), "the offsets must rise from 0 within the indices")
    ids, bags = checked_indices(indices, words), _bags_of(indices, offsets)
    places = np.flatnonzero((ids != padding) & (bags >= 0) & (bags < count))
    return _Members(places, ids[places], bags[places])


def _weighted(be: Backend, rows: Array, weights: Maybe, places: Indices) -> Array:
    if weights is None:
        return rows
    return be.map(lambda x, w: x * w, rows, be.take(weights, places)[:, None])


def _means(be: Backend, totals: Array, sizes: Indices) -> Array:
    return be.map(lambda x, n: x / n, totals, be.exact(np.maximum(sizes, 1)[:, None]))


@replaces(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    be: Backend, table: Array, indices: Indices, offsets: Indices, *settings: Any
) -> tuple[Array, ...]:
    _, mode, _, weights, has_last_offset, padding = settings
    require(table.ndim == 2 and len(offsets) >= has_last_offset, "no table, or no offset", table)
    fits = weights is None or (mode == _SUM and is_shaped(weights, indices.size))
    require(fits, "per_sample_weights need mode='sum', and one weight for each index")
    count, width = len(offsets) - has_last_offset, table.shape[1]
    places, ids, bags = _members(indices, offsets, count, len(table), padding)
    rows, sizes = _weighted(be, be.take(table, ids), weights, places), groups.sizes(bags, count)
    tops = np.zeros((count, width) if mode == _MAX else count, np.int64)
    if mode == _MAX:
        cells = (bags[:, None] * width + np.arange(width)).reshape(-1)
        found, winners = groups.winners(be, rows.reshape(-1), cells)
        y = be.put(be.zeros((tops.size,)), found, take_at(be, rows, winners)).reshape(tops.shape)
        tops.flat[found] = ids[winners // max(width, 1)]
    else:
        y = be.scatter_add(be.zeros((count, width)), bags, rows)
        y = _means(be, y, sizes) if mode == _MEAN else y
    return y, *(x.astype(indices.dtype) for x in (_bags_of(indices, offsets), sizes, tops))


@replaces(aten._embedding_bag_backward.default)
def embedding_bag_backward(
    be: Backend, g: Array, indices: Indices, offsets: Indices, *others: Any
) -> Array:
    _, _, tops, words, scale_by_frequency, mode, is_sparse, weights, padding = others
    if is_sparse:
        raise NotCoveredError("sparse gradients are not covered")
    places, ids, bags = _members(indices, offsets, len(g), words, padding)
    sizes, blank = groups.sizes(bags, len(g)), be.zeros((words, g.shape[1]))
    if mode == _MAX:
        filled = np.flatnonzero(sizes)
        positions = tops[filled].astype(np.int64) * g.shape[1] + np.arange(g.shape[1])
        return add_at(be, blank, positions, be.take(g, filled))
    rows = _weighted(
        be, be.take(_means(be, g, sizes) if mode == _MEAN else g, bags), weights, places
    )
    if scale_by_frequency:
        rows = _means(be, rows, groups.sizes(ids, words)[ids])
    return be.scatter_add(blank, ids, rows)


@replaces(aten._embedding_bag_per_sample_weights_backward.default)
def embedding_bag_weights_backward(
    be: Backend, g: Array, table: Array, indices: Indices, offsets: Indices, *others: Any
) -> Array:
    places, ids, bags = _members(indices, offsets, len(g), len(table), others[-1])
    return be.put(be.zeros(indices.shape), places, be.dot(be.take(g, bags), be.take(table, ids)))


@rewrites(aten.embedding_renorm.default)
def embedding_renorm(table: Any, indices: Any, limit: float, p: float) -> Any:
    """`max_norm` of an embedding."""
    ids = indices.reshape(-1).long()
    rows = table[ids]
    norms = torch.linalg.vector_norm(rows, p, 1, keepdim=True)
    shorter = rows * (norms.new_full((), limit) / (norms + 1e-7))
    return table.index_put([ids], torch.where(norms > limit, shorter, rows))
