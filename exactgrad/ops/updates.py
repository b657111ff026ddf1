"""Copies of a tensor with some rows added to or replaced. A row is a slice along any one axis."""

from typing import Any

import numpy as np

from exactgrad.backends.arrays import Array, Indices, Shape, as_ids
from exactgrad.backends.backend import Backend
from exactgrad.errors import OutOfRangeError, ShapeError
from exactgrad.ops.define import Result, operation
from exactgrad.shapes import checked_axis, with_numpy_names
from exactgrad.tape import Gradient
from exactgrad.tensors import Tensor, TensorLike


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
    y = be.scatter_add(x.swapaxes(0, axis), ids, source.swapaxes(0, axis))

    def backward(g: Array, dx: Gradient, dsource: Gradient) -> None:
        dx.add_gradient(g)
        dsource.add_gradient(be.take(g.swapaxes(0, axis), ids).swapaxes(0, axis))

    return y.swapaxes(0, axis), backward


@operation(operands=2)
def _index_copy(be: Backend, x: Array, source: Array, dim: int, index: Any) -> Result:
    axis, ids = _checked_rows(x.shape, source.shape, dim, index)
    targets, from_the_end = np.unique(ids[::-1], return_index=True)
    winners = (len(ids) - 1 - from_the_end).astype(np.int64)
    rows = be.take(source.swapaxes(0, axis), winners)

    def backward(g: Array, dx: Gradient, dsource: Gradient) -> None:
        g = g.swapaxes(0, axis)
        passed = be.take(g, targets)
        dx.add_gradient(be.put(g, targets, be.zeros(passed.shape)).swapaxes(0, axis))
        nothing = be.zeros(dsource.shape).swapaxes(0, axis)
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
