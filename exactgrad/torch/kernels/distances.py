"""`cdist`, `pdist` and `weight_norm`."""

from math import prod

import numpy as np

from exactgrad.arith import distances as arith
from exactgrad.backends.arrays import Array, Shape, broadcast_shapes
from exactgrad.backends.backend import Backend
from exactgrad.torch.kernels.arguments import axis_of, require
from exactgrad.torch.kernels.table import aten, composed, replaces

composed(aten._euclidean_dist.default)  # by a matrix product, which `cdist` picks past 25 rows


def _stacks(be: Backend, *operands: Array) -> tuple[Shape, list[Array]]:
    batch = broadcast_shapes(*(x.shape[:-2] for x in operands))
    spread = (be.broadcast_to(x, batch + x.shape[-2:]) for x in operands)
    return batch, [x.reshape(prod(batch), *x.shape[-2:]) for x in spread]


@replaces(aten._cdist_forward.default)
def cdist(be: Backend, a: Array, b: Array, p: float, mode: int | None = None) -> Array:
    fits = min(a.ndim, b.ndim) >= 2 and a.shape[-1] == b.shape[-1]
    require(fits and p >= 0, "cdist needs matrices of one width, and p ≥ 0", a, b)
    batch, (a, b) = _stacks(be, a, b)
    shape = (*batch, a.shape[1], b.shape[1])
    return arith.distances(be, a, b, p).reshape(shape) if a.size and b.size else be.zeros(shape)


@replaces(aten._cdist_backward.default)
def cdist_backward(be: Backend, g: Array, a: Array, b: Array, p: float, y: Array) -> Array:
    batch, (g, a, b, y) = _stacks(be, g, a, b, y)
    return arith.distances_backward(be, g, a, b, p, y).reshape(batch + a.shape[1:])


@replaces(aten._pdist_forward.default)
def pdist(be: Backend, x: Array, p: float) -> Array:
    rows, columns = np.triu_indices(len(x), 1)
    return be.take(cdist(be, x, x, p).reshape(-1), rows * len(x) + columns)


@replaces(aten._pdist_backward.default)
def pdist_backward(be: Backend, g: Array, x: Array, p: float, y: Array) -> Array:
    pairs = np.zeros((len(x), len(x)), np.int64)
    pairs[np.triu_indices(len(x), 1)] = np.arange(1, y.size + 1)
    g, y = (be.take(be.concat([be.zeros((1,)), part], 0), pairs + pairs.T) for part in (g, y))
    return cdist_backward(be, g, x, x, p, y)


def _slices(x: Array, dim: int) -> Array:
    """A row for each index along the first or the last axis."""
    n = x.shape[dim]
    require(axis_of(x, dim) in (0, x.ndim - 1) and n, "weight_norm keeps an outer axis", x)
    return x.reshape(n, x.size // n) if dim == 0 else x.reshape(x.size // n, n).swapaxes(0, 1)


def _from_slices(rows: Array, x: Array, dim: int) -> Array:
    return (rows if dim == 0 else rows.swapaxes(0, 1)).reshape(x.shape)


@replaces(aten._weight_norm_interface.default, unrounded=(1,))
def weight_norm(be: Backend, v: Array, gains: Array, dim: int) -> tuple[Array, Array]:
    require(gains.size == v.shape[dim], "there must be one gain for each slice", v, gains)
    rows, norms = arith.with_lengths(be, _slices(v, dim), gains.reshape(-1, 1))
    return _from_slices(rows, v, dim), norms.reshape(gains.shape)


@replaces(aten._weight_norm_interface_backward.default)
def weight_norm_backward(
    be: Backend, g: Array, v: Array, gains: Array, norms: Array, dim: int
) -> tuple[Array, Array]:
    rows, column = _slices(v, dim), gains.reshape(-1, 1)
    dv, dgains = arith.with_lengths_backward(be, _slices(g, dim), rows, column)
    return _from_slices(dv, v, dim), dgains.reshape(gains.shape)
