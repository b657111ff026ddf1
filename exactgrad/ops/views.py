"""Operations that only rearrange. Each is a node like any other."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import prod

from exactgrad.backends.arrays import Array
from exactgrad.backends.backend import Backend
from exactgrad.errors import ArgumentError, ShapeError
from exactgrad.ops.define import Result, operation
from exactgrad.shapes import (
    Axes,
    ShapeLike,
    checked_axis,
    checked_shape,
    whole_number,
    whole_numbers,
    with_numpy_names,
)
from exactgrad.tape import Gradient
from exactgrad.tensors import Tensor, TensorLike, as_tensor


@operation(operands=1)
def reshape(be: Backend, x: Array, shape: ShapeLike) -> Result:
    """The same elements in row-major order. One size may be −1."""
    sizes = asked = whole_numbers(shape, "a size")
    if asked.count(-1) == 1 and (known := -prod(asked)):
        sizes = tuple(x.size // known if size == -1 else size for size in asked)
    if prod(sizes) != x.size or min(sizes, default=0) < 0:
        raise ShapeError(f"cannot reshape {x.shape} to {asked}")

    def backward(g: Array, dx: Gradient) -> None:
        dx.add_gradient(be.reshape(g, dx.shape))

    return be.reshape(x, checked_shape(sizes)), backward


def clone(input: TensorLike) -> Tensor:
    """A tensor of its own with the same values, through which the gradient passes."""
    x = as_tensor(input)
    return reshape(x, x.shape)


@with_numpy_names
def squeeze(input: TensorLike, dim: Axes = None) -> Tensor:
    return as_tensor(input).squeeze(dim)


@with_numpy_names
def unsqueeze(input: TensorLike, dim: int) -> Tensor:
    return as_tensor(input).unsqueeze(dim)


def flatten(input: TensorLike, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    return as_tensor(input).flatten(start_dim, end_dim)


@operation(operands=1)
def permute(be: Backend, x: Array, dims: Sequence[int]) -> Result:
    axes = [checked_axis(dim, x.ndim) for dim in whole_numbers(dims, "an axis")]
    if sorted(axes) != list(range(x.ndim)):
        raise ShapeError(f"{dims} is no ordering of the axes of shape {x.shape}")

    def backward(g: Array, dx: Gradient) -> None:
        dx.add_gradient(g.transpose([axes.index(axis) for axis in range(g.ndim)]))

    return x.transpose(axes), backward


@operation
def transpose(be: Backend, x: Array, dim0: int = -2, dim1: int = -1) -> Result:
    axes = checked_axis(dim0, x.ndim), checked_axis(dim1, x.ndim)

    def backward(g: Array, dx: Gradient) -> None:
        dx.add_gradient(g.swapaxes(*axes))

    return x.swapaxes(*axes), backward


@operation(operands=1)
def broadcast_to(be: Backend, x: Array, shape: ShapeLike) -> Result:
    """x repeated along new or length-1 axes. A size of −1 keeps x's."""
    asked = whole_numbers(shape, "a size")
    own = (-1,) * (len(asked) - x.ndim) + x.shape
    sizes = [own[axis] if size == -1 else size for axis, size in enumerate(asked)]

    def backward(g: Array, dx: Gradient) -> None:
        dx.add_gradient(g)

    return be.broadcast_to(x, checked_shape(sizes)), backward


@with_numpy_names
def concat(tensors: Sequence[TensorLike], dim: int = 0) -> Tensor:
    """Join tensors along an axis that they have."""
    return _concat(*tensors, dim=dim)


@with_numpy_names
def stack(tensors: Sequence[TensorLike], dim: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    parts = [as_tensor(tensor) for tensor in tensors]
    for part in parts:
        if part.shape != parts[0].shape:
            raise ShapeError(f"cannot stack shapes {parts[0].shape} and {part.shape}")
    return concat([part.unsqueeze(dim) for part in parts], dim)


@operation
def _concat(be: Backend, *parts: Array, dim: int) -> Result:
    if not parts:
        raise ArgumentError("there are no tensors to join")
    first = parts[0].shape
    axis = checked_axis(dim, len(first))
    for shape in (part.shape for part in parts):
        others_match = shape[:axis] + shape[axis + 1 :] == first[:axis] + first[axis + 1 :]
        if len(shape) != len(first) or not others_match:
            raise ShapeError(f"cannot join shapes {first} and {shape} along axis {axis}")
    lengths = [part.shape[axis] for part in parts]

    def backward(g: Array, *dparts: Gradient) -> None:
        offset = 0
        for length, dpart in zip(lengths, dparts, strict=True):
            dpart.add_gradient(g[(slice(None),) * axis + (slice(offset, offset + length),)])
            offset += length

    return be.concat(parts, axis), backward


@with_numpy_names
def split(
    tensor: TensorLike, split_size_or_sections: ShapeLike, dim: int = 0
) -> tuple[Tensor, ...]:
    """Parts of one length, of which the last may be shorter; or parts of the listed lengths."""
    x = as_tensor(tensor)
    axis = checked_axis(dim, x.ndim)
    n = x.shape[axis]
    if isinstance(split_size_or_sections, list | tuple):
        lengths = [whole_number(size, "a length", 0) for size in split_size_or_sections]
        if sum(lengths) != n:
            raise ShapeError(f"the lengths {lengths} do not add up to axis {axis} of {x.shape}")
        edges = [0, *accumulate(lengths)]
    else:
        edges = [*range(0, max(n, 1), whole_number(split_size_or_sections, "the length", 1)), n]
    return tuple(x[(slice(None),) * axis + (slice(*part),)] for part in pairwise(edges))


@with_numpy_names
def chunk(input: TensorLike, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """`split` into at most so many parts."""
    x = as_tensor(input)
    return split(x, -(-x.size(dim) // whole_number(chunks, "chunks", 1)) or 1, dim)
