"""PyTorch's arguments as the kernels need them: checks of shapes, and rows along axes."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from exactgrad.arith.reductions import kept_shape
from exactgrad.backends.arrays import Array, Shape, gather_axes
from exactgrad.errors import ShapeError
from exactgrad.shapes import checked_axes, checked_axis

Dims: TypeAlias = int | Sequence[int] | None


def require(condition: Any, message: str, *operands: Array | None) -> None:
    """The mode shows PyTorch's own error instead, wherever PyTorch refuses the call too."""
    if not condition:
        shapes = ", ".join(str(x.shape) for x in operands if x is not None)
        raise ShapeError(f"{message} (shapes: {shapes})" if shapes else message)


def is_shaped(x: Array | None, *shape: int) -> bool:
    """True of an optional operand that is absent."""
    return x is None or x.shape == shape


def broadcasts(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def axis_of(x: Array, dim: int) -> int:
    """To PyTorch a tensor with no axes has the axes 0 and −1."""
    return checked_axis(dim, x.ndim or 1)


class Reduction(NamedTuple):
    rows: Array  # the reduced axes as one, at the end
    shape: Shape  # of the result


def reduction_of(x: Array, dim: Dims, keepdim: bool) -> Reduction:
    """No axes at all means every axis."""
    dims = [dim] if isinstance(dim, int) else list(dim or range(x.ndim))
    require(len({axis_of(x, d) for d in dims}) == len(dims), f"the axes {dims} name one twice")
    axes = checked_axes(dims, x.ndim) if x.ndim else []
    rows = gather_axes(x, axes)
    return Reduction(rows, kept_shape(x.shape, axes) if keepdim else rows.shape[:-1])


def rows_along(x: Array, dim: int) -> Array:
    return x.reshape(x.shape or 1).swapaxes(axis_of(x, dim), -1)


def from_rows(rows: Array, x: Array, dim: int) -> Array:
    """Undoes `rows_along(x, dim)`."""
    return rows.swapaxes(axis_of(x, dim), -1) if x.ndim else rows.reshape(())


def only_wanted(mask: Sequence[bool], *makers: Any) -> tuple[Array | None, ...]:
    """A backward kernel's results, of which PyTorch asks for some."""
    return tuple(
        make() if is_wanted else None for is_wanted, make in zip(mask, makers, strict=True)
    )


def per_axis(values: Sequence[int], rank: int, what: str, least: int) -> Shape:
    fits = len(values) in (1, rank) and min(values) >= least
    require(fits, f"{what} must be 1 or {rank} numbers of at least {least}, not {values}")
    return tuple(values) * (rank // len(values))
