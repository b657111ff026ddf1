"""Elements by their row-major positions. Additions to them are made one at a time, in order."""

from math import prod

import numpy as np

from exactgrad.backends.arrays import Array, Indices, Shape
from exactgrad.backends.backend import Backend


def positions_of(shape: Shape) -> Indices:
    """Each element's row-major position."""
    return np.arange(prod(shape), dtype=np.int64).reshape(shape)


def positions_along(shape: Shape, indices: Indices, axis: int) -> Indices:
    """Those of the elements that the indices pick along one axis."""
    return np.take_along_axis(positions_of(shape), indices.astype(np.intp), axis)


def take_at(be: Backend, x: Array, positions: Indices) -> Array:
    return be.take(x.reshape(-1), positions)


def add_at(be: Backend, x: Array, positions: Indices, values: Array) -> Array:
    """The backward rule of `take_at`, when x is the gradient so far."""
    return be.scatter_add(x.reshape(-1), positions, values).reshape(x.shape)


def add_along(be: Backend, x: Array, axis: int, ids: Indices, source: Array) -> Array:
    """x with slice t of `source` added to its slice ids[t]."""
    return be.scatter_add(x.swapaxes(0, axis), ids, source.swapaxes(0, axis)).swapaxes(0, axis)
