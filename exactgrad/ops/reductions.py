"""Sums, means and top elements over axes. Several axes count as one, in row-major order.

−0 ranks below +0, NaN is on top, and ties go to the lower index.
"""

from math import prod
from typing import NamedTuple

import numpy as np

from exactgrad.arith.indexing import add_at, positions_along, positions_of, take_at
from exactgrad.arith.ranking import negated
from exactgrad.arith.reductions import kept_shape, mean_backward, row_means
from exactgrad.backends.arrays import Array, Indices, gather_axes
from exactgrad.backends.backend import Backend
from exactgrad.backends.selection import current_backend
from exactgrad.errors import ArgumentTypeError, OutOfRangeError, ShapeError
from exactgrad.ops.arithmetic import neg
from exactgrad.ops.define import Result, operation
from exactgrad.shapes import Axes, checked_axes, checked_axis, flag, whole_number, with_numpy_names
from exactgrad.tape import Gradient, export
from exactgrad.tensors import Tensor, TensorLike, array_of, as_tensor, wrap


@with_numpy_names
@operation
def sum(be: Backend, x: Array, dim: Axes = None, keepdim: bool = False) -> Result:
    axes = checked_axes(dim, x.ndim)
    kept = kept_shape(x.shape, axes)
    y = be.sum(gather_axes(x, axes))

    def backward(g: Array, dx: Gradient) -> None:
        dx.add_gradient(be.broadcast_to(g.reshape(kept), dx.shape))

    return (y.reshape(kept) if keepdim else y), backward


@with_numpy_names
@operation
def mean(be: Backend, x: Array, dim: Axes = None, keepdim: bool = False) -> Result:
    axes = checked_axes(dim, x.ndim)
    kept, n = kept_shape(x.shape, axes), prod(x.shape[axis] for axis in axes)
    y = row_means(be, gather_axes(x, axes))

    def backward(g: Array, dx: Gradient) -> None:
        dx.add(mean_backward, be.broadcast_to(g.reshape(kept), dx.shape), n)

    return (y.reshape(kept) if keepdim else y), backward


@with_numpy_names
@operation
def max(be: Backend, x: Array, dim: Axes = None, keepdim: bool = False) -> Result:
    """The largest values, with −0 below +0 and NaN on top. The first of a tie gets the gradient."""
    if isinstance(dim, Tensor):
        raise ArgumentTypeError("max and min take an axis: for two tensors, use maximum or minimum")
    axes = checked_axes(dim, x.ndim)
    rows = _candidates(x, axes)
    y = be.max(rows)

    def backward(g: Array, dx: Gradient) -> None:
        winners = be.argmax(rows)[..., None].astype(np.intp)
        positions = np.take_along_axis(gather_axes(positions_of(dx.shape), axes), winners, -1)
        dx.total = add_at(be, dx.array, positions.reshape(-1), g.reshape(-1))

    return (y.reshape(kept_shape(x.shape, axes)) if keepdim else y), backward


@with_numpy_names
def min(input: TensorLike, dim: Axes = None, keepdim: bool = False) -> Tensor:
    """−max(−x): a NaN wins here too, and the first of a tie gets the gradient."""
    return neg(max(neg(input), dim, keepdim))


def _candidates(x: Array, axes: list[int]) -> Array:
    rows = gather_axes(x, axes)
    if rows.shape[-1] == 0:
        raise ShapeError(f"shape {x.shape} has no largest or least element on axes {tuple(axes)}")
    return rows


class TopK(NamedTuple):
    values: Tensor
    indices: Indices


@with_numpy_names
def argmax(x: TensorLike, dim: int | None = None, keepdim: bool = False) -> Indices:
    """The index of the first top element along one axis, or else in row-major order."""
    be = current_backend()
    array = array_of(x, be)
    axes = list(range(array.ndim)) if dim is None else [checked_axis(dim, array.ndim)]
    indices = export(np.array(be.argmax(_candidates(array, axes)), np.int64))
    return np.expand_dims(indices, tuple(axes)) if keepdim else indices


@with_numpy_names
def argmin(input: TensorLike, dim: int | None = None, keepdim: bool = False) -> Indices:
    be = current_backend()
    return argmax(wrap(negated(be, array_of(input, be))), dim, keepdim)


@with_numpy_names
def sort(input: TensorLike, dim: int = -1, descending: bool = False) -> TopK:
    """The values and their indices. Equal elements keep their order."""
    x = as_tensor(input)
    return topk(x, x.size(dim), dim, flag(descending, "descending"))


@with_numpy_names
def argsort(input: TensorLike, dim: int = -1, descending: bool = False) -> Indices:
    return sort(as_tensor(input).detach(), dim, descending).indices


@with_numpy_names
def topk(x: TensorLike, k: int, dim: int = -1, largest: bool = True) -> TopK:
    """The k highest elements along an axis, highest first; or the k lowest, lowest first."""
    x, be = as_tensor(x), current_backend()
    axis, k = checked_axis(dim, x.ndim), whole_number(k, "k", 0)
    if k > x.shape[axis]:
        raise OutOfRangeError(f"k = {k} is more than axis {axis} of shape {x.shape} holds")
    ranked = be.argsort(array_of(x, be).swapaxes(axis, -1), flag(largest, "largest"))
    indices = np.array(ranked[..., :k].swapaxes(axis, -1), np.int64, order="C")
    return TopK(_topk(x, indices, axis), export(indices))


@operation(operands=1)
def _topk(be: Backend, x: Array, indices: Indices, axis: int) -> Result:
    positions = positions_along(x.shape, indices, axis)

    def backward(g: Array, dx: Gradient) -> None:
        dx.total = add_at(be, dx.array, positions, g)

    return take_at(be, x, positions), backward
