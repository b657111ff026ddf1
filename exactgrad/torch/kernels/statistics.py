"""Products, medians and other order statistics, distinct values and histograms."""

from functools import partial
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from exactgrad.arith import statistics
from exactgrad.arith.ranking import row_minima
from exactgrad.arith.representation import holds
from exactgrad.backends.arrays import Array, Indices
from exactgrad.backends.backend import Backend
from exactgrad.torch.kernels.arguments import axis_of, from_rows, reduction_of, require, rows_along
from exactgrad.torch.kernels.table import Ordered, aten, replaces, rewrites


def _is_float(x: Tensor, *others: Any) -> bool:
    return bool(x.is_floating_point())


@replaces(aten.prod.default, aten.prod.dim_int)
def product(be: Backend, x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    rows, shape = reduction_of(x, dim, keepdim)
    return statistics.products(be, rows).reshape(shape)


@replaces(aten.cumprod.default)
def cumprod(be: Backend, x: Array, dim: int) -> Array:
    return from_rows(statistics.running_products(be, rows_along(x, dim)), x, dim)


@replaces(aten.logcumsumexp.default)
def logcumsumexp(be: Backend, x: Array, dim: int) -> Array:
    return from_rows(statistics.running_logsumexp(be, rows_along(x, dim)), x, dim)


def _choice(
    choose: Any, be: Backend, x: Array, dim: int | None, keepdim: bool
) -> tuple[Array, Indices]:
    """The element of each row at the index `choose(be, rows)`, and that index."""
    rows, shape = reduction_of(x, dim, keepdim)
    require(rows.shape[-1], "an empty row has no element to choose", x)
    indices = choose(be, rows)
    return statistics.picked(be, rows, indices).reshape(shape), indices.reshape(shape)


def _median(choose: Any, be: Backend, x: Array) -> Array:
    return _choice(choose, be, x, None, False)[0] if x.size else be.constant("nan")


for _packet, _skips_nan in ((aten.median, False), (aten.nanmedian, True)):
    _choose = partial(statistics.median_index, skips_nan=_skips_nan)
    replaces(_packet.default)(partial(_median, _choose))
    replaces(_packet.dim)(partial(_choice, _choose))
replaces(aten.mode.default, when=_is_float)(partial(_choice, statistics.mode_index))


@replaces(aten.kthvalue.default)
def kthvalue(be: Backend, x: Array, k: int, dim: int, keepdim: bool) -> tuple[Array, Indices]:
    require(1 <= k <= rows_along(x, dim).shape[-1], f"k = {k} is out of range", x)
    return _choice(partial(statistics.index_of_rank, ranks=k - 1), be, x, dim, keepdim)


def _distinct(keys: Indices, wants_inverse: bool, wants_counts: bool) -> list[Indices]:
    """Where each distinct key, or row of keys, first occurs; then the inverse, and the counts."""
    axis = 0 if keys.ndim > 1 else None
    _, first, inverse, counts = np.unique(keys, True, True, True, axis)
    parts = (
        first,
        inverse.ravel()[: None if wants_inverse else 0],
        counts[: None if wants_counts else 0],
    )
    return [part.astype(np.int64) for part in parts]


@replaces(aten._unique2.default)
def unique(
    be: Backend, x: Array, is_sorted: bool, wants_inverse: bool, wants_counts: bool
) -> tuple[Array, ...]:
    wants_inverse |= wants_counts
    ranks = statistics.dense_ranks(be, x).ravel()
    first, inverse, counts = _distinct(ranks, wants_inverse, wants_counts)
    return be.take(x.reshape(-1), first), inverse.reshape(x.shape if wants_inverse else 0), counts


@replaces(aten.unique_dim.default)
def unique_slices(be: Backend, x: Array, dim: int, *flags: bool) -> tuple[Array, ...]:
    require(x.ndim, "a tensor with no axes has no slices")
    axis = axis_of(x, dim)
    others = [other for other in range(x.ndim) if other != axis]
    width = prod(x.shape[other] for other in others)
    require(width, "only the axis of the slices may be empty", x)
    ranks = statistics.dense_ranks(be, x).transpose(axis, *others).reshape(-1, width)
    first, inverse, counts = _distinct(ranks, True, True)
    slices = be.take(x.swapaxes(0, axis), first).swapaxes(0, axis)
    return Ordered(slices, [axis, *others]), inverse, counts


@replaces(aten.histc.default)
def histc(be: Backend, x: Array, bins: int, low: Any, high: Any) -> Array:
    require(bins > 0, f"there cannot be {bins} bins")
    if low == high and x.size:
        low, high = row_minima(be, x.reshape(-1)), be.max(x.reshape(-1))
    if holds(be, lambda low, high: low == high, low, high):
        low, high = be.map(lambda x: (x - 1, x + 1), low)
    is_sound = holds(be, lambda a, b, n: (a < b) & ((b - a) * n < "inf"), low, high, bins)
    require(is_sound, "the range must be finite, and wide enough to divide")
    return statistics.bin_counts(be, x, bins, low, high)


def _has_plain_weights(ids: Tensor, weights: Tensor | None, *others: Any) -> bool:
    return weights is not None and weights.dtype in (torch.float32, torch.float64)


@replaces(aten.bincount.default, when=_has_plain_weights)
def bincount(be: Backend, ids: Indices, weights: Array, least: int) -> Array:
    fits = ids.dtype.kind in "iu" and ids.shape == weights.shape == (ids.size,)
    require(
        fits and least >= 0 and (ids >= 0).all(), "each weight needs an id from 0 on", ids, weights
    )
    count = max(int(ids.max()) + 1 if ids.size else 0, least)
    return be.scatter_add(be.zeros((count,)), ids.astype(np.int64), weights)


@rewrites(aten.put.default, when=_is_float)
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    """The gradient of `take`."""
    require(
        index.dtype is torch.int64 and index.numel() == source.numel(), "the index does not fit"
    )
    flat = x.reshape(-1).index_put([index.reshape(-1)], source.reshape(-1), accumulate)
    return flat.view(x.shape)
