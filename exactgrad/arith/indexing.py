"""Elements by their row-major positions. Additions to them are made one at a time, in order."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from exactgrad.backends.arrays import Array, Indices, Shape
from exactgrad.backends.backend import Backend

# Up to so many picks, copying the array for each is quicker than listing their positions.
_FEW_PICKS = 8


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


class Pick(NamedTuple):
    """Values for part of an array.

    A tuple is a basic index. Ids count the array's rows, each of the shape that `values` has after
    the ids' own axes; so for rows of shape () they are positions.
    """

    where: tuple[Any, ...] | Indices
    values: Array


def add_picks(be: Backend, x: Array, picks: Sequence[Pick]) -> Array:
    """x with each pick added in turn. Many cost one copy of x, and the additions are the same."""
    if len(picks) <= _FEW_PICKS:
        for pick in picks:
            x = _add_pick(be, x, *pick)
        return x
    every = positions_of(x.shape)
    positions = [
        every[where] if isinstance(where, tuple) else _as_rows(every, where, values)[where]
        for where, values in picks
    ]
    terms = be.concat([be.reshape(values, (values.size,)) for _, values in picks], 0)
    return add_at(be, x, np.concatenate([part.reshape(-1) for part in positions]), terms)


def _add_pick(be: Backend, x: Array, where: tuple[Any, ...] | Indices, values: Array) -> Array:
    if isinstance(where, tuple):
        return be.put(x, where, be.map(lambda dx, g: dx + g, x[where], values))
    return be.scatter_add(_as_rows(x, where, values), where, values).reshape(x.shape)


def _as_rows(x: Array, ids: Indices, values: Array) -> Array:
    return x.reshape(-1, *values.shape[ids.ndim :])
