"""Picking elements, and updating rows. Repeated picks are added one at a time, in order."""

from typing import Any

import numpy as np

from exactgrad.arith.indexing import add_along, take_at
from exactgrad.backends.arrays import Array, Indices, Shape, as_ids, checked_ids
from exactgrad.backends.backend import Backend
from exactgrad.errors import ArgumentTypeError, OutOfRangeError, ShapeError
from exactgrad.ops.define import Result, operation
from exactgrad.shapes import checked_axis, with_numpy_names
from exactgrad.tape import Gradient
from exactgrad.tensors import Tensor, TensorLike


@operation(operands=1)
def embedding(be: Backend, w: Array, ids: Any) -> Result:
    """The rows w[ids], for ids in 0 … rows − 1."""
    if w.ndim == 0:
        raise ShapeError("embedding needs a table of rows, not shape ()")
    rows = checked_ids(ids, len(w))

    def backward(g: Array, dw: Gradient) -> None:
        dw.add_at(rows, g)

    return be.take(w, rows), backward


@operation(operands=1)
def index(be: Backend, x: Array, key: Any) -> Result:
    """x[key], by numpy's rules: integers, slices, None, `...`, lists or arrays of ids, masks."""
    parts = key if isinstance(key, tuple) else (key,)
    for part in parts:
        if isinstance(part, Tensor | float | str):
            kind = type(part).__name__
            raise ArgumentTypeError(f"index with integers, slices, lists or arrays, not a {kind}")
    if not any(part is ... for part in parts):
        parts = (*parts, ...)  # one element is then an array of shape (), not a numpy scalar
    if all(_is_basic(part) for part in parts):
        return _slice(x, parts)
    positions = _picked_positions(x.shape, parts)

    def backward(g: Array, dx: Gradient) -> None:
        dx.add_at(positions, g)

    return take_at(be, x, positions), backward


def _is_basic(part: Any) -> bool:
    is_integer = isinstance(part, int | np.integer) and not isinstance(part, bool)
    return is_integer or part is None or part is ... or isinstance(part, slice)


def _pick(x: Array, parts: tuple[Any, ...]) -> Array:
    try:
        return x[parts]
    except (IndexError, OverflowError) as error:
        raise OutOfRangeError(f"cannot index shape {x.shape}: {error}") from None
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(f"cannot index shape {x.shape}: {error}") from None


def _picked_positions(shape: Shape, parts: tuple[Any, ...]) -> Indices:
    """Axis by axis, so that picking a little of a large array costs little."""
    positions = _pick(np.broadcast_to(np.int64(0), shape), parts)
    for size, places in zip(shape, np.indices(shape, np.int64, sparse=True), strict=True):
        positions = positions * size + np.broadcast_to(places, shape)[parts]
    return np.asarray(positions)


def _slice(x: Array, parts: tuple[Any, ...]) -> Result:
    def backward(g: Array, dx: Gradient) -> None:
        dx.add_at(parts, g)

    return _pick(x, parts), backward


@with_numpy_names
def index_add(x: TensorLike, dim: int, index: Any, source: TensorLike) -> Tensor:
    """x with row t of `source` added to row index[t], for one t after another."""
    return _index_add(x, source, dim, index)


@with_numpy_names
def index_copy(x: TensorLike, dim: int, index: Any, source: TensorLike) -> Tensor:
    """x with row index[t] set to row t of `source`. Of equal indices the last wins."""
    return _index_copy(x, source, dim, index)


@operation(operands=2)
def _index_add(be: Backend, x: Array, source: Array, dim: int, index: Any) -> Result:
    axis, ids = _checked_rows(x.shape, source.shape, dim, index)

    def backward(g: Array, dx: Gradient, dsource: Gradient) -> None:
        dx.add_gradient(g)
        dsource.add_gradient(be.take(g.swapaxes(0, axis), ids).swapaxes(0, axis))

    return add_along(be, x, axis, ids, source), backward


@operation(operands=2)
def _index_copy(be: Backend, x: Array, source: Array, dim: int, index: Any) -> Result:
    axis, ids = _checked_rows(x.shape, source.shape, dim, index)
    targets, from_the_end = np.unique(ids[::-1], return_index=True)
    winners = (len(ids) - 1 - from_the_end).astype(np.int64)
    rows, shape = be.take(source.swapaxes(0, axis), winners), source.shape

    def backward(g: Array, dx: Gradient, dsource: Gradient) -> None:
        g = g.swapaxes(0, axis)
        passed = be.take(g, targets)
        dx.add_gradient(be.put(g, targets, be.zeros(passed.shape)).swapaxes(0, axis))
        nothing = be.zeros(shape).swapaxes(0, axis)
        dsource.add_gradient(be.put(nothing, winners, passed).swapaxes(0, axis))

    return be.put(x.swapaxes(0, axis), targets, rows).swapaxes(0, axis), backward


def _checked_rows(shape: Shape, source: Shape, dim: int, index: Any) -> tuple[int, Indices]:
    """The axis and the indices, both counted from the front."""
    axis, ids = checked_axis(dim, len(shape)), as_ids(index, "indices")
    if ids.ndim > 1:
        raise ShapeError(f"the indices must be one list, not of shape {ids.shape}")
    ids, count = ids.reshape(-1), shape[axis]
    wanted = (*shape[:axis], len(ids), *shape[axis + 1 :])
    if source != wanted:
        raise ShapeError(f"these rows of shape {shape} need a source of {wanted}, not {source}")
    outside = ids[(ids < -count) | (ids >= count)]
    if outside.size:
        raise OutOfRangeError(f"index {outside[0]} is out of range for axis {axis} of {shape}")
    return axis, np.where(ids < 0, ids + count, ids)
