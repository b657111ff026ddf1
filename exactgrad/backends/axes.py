"""The geometry of strided arrays, for the backends that hand addresses to kernels."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple, TypeAlias

import numpy as np

from exactgrad.backends.arrays import Array, Indices, Shape

Layout: TypeAlias = tuple[Shape, Shape]  # an array's shape, and its strides in bytes

FLOAT_BYTES = 4


class Axis(NamedTuple):
    size: int
    strides: Shape  # one for each array


class Walk(NamedTuple):
    """How a window moves along one axis of an image."""

    stops: int
    size: int
    stride: int
    padding: int = 0
    dilation: int = 1

    def line(self) -> Indices:
        """[stops, size]: what each window reads. Some places lie outside the image."""
        starts = np.arange(self.stops, dtype=np.int64) * self.stride - self.padding
        return starts[:, None] + np.arange(self.size, dtype=np.int64) * self.dilation


def row_major(shape: Shape) -> Layout:
    return shape, tuple(FLOAT_BYTES * prod(shape[axis + 1 :]) for axis in range(len(shape)))


def axes_of(shape: Shape, layouts: Sequence[Layout]) -> list[Axis]:
    """The axes of arrays that broadcast to `shape`."""
    strides = [
        [0] * (len(shape) - len(sizes))
        + [s if n > 1 else 0 for n, s in zip(sizes, steps, strict=True)]
        for sizes, steps in layouts
    ]
    return [Axis(size, tuple(steps)) for size, *steps in zip(shape, *strides, strict=True)]


def merged(axes: Sequence[Axis]) -> list[Axis]:
    """The same walk in as few axes as possible."""
    fewer: list[Axis] = []
    for axis in (axis for axis in axes if axis.size != 1):
        if fewer and fewer[-1].strides == tuple(axis.size * stride for stride in axis.strides):
            axis = Axis(fewer.pop().size * axis.size, axis.strides)
        fewer.append(axis)
    return fewer


@lru_cache(maxsize=4096)
def view_strides(layout: Layout, shape: Shape) -> Shape | None:
    """Those of a view with the same elements in this shape; None if it takes a copy."""
    if 0 in shape:
        return row_major(shape)[1]
    # A view exists if each new axis lies within one evenly spaced segment of the old ones.
    segments = merged(axes_of(layout[0], [layout]))
    strides, left, stride = [], 1, 0
    for size in reversed(shape):
        if left == 1 and size > 1:
            left, (stride,) = segments.pop()
        if left % size:
            return None
        strides.append(stride)
        left, stride = left // size, stride * size
    return tuple(reversed(strides))


def count_positions(axes: Sequence[Axis]) -> int:
    return prod(axis.size for axis in axes)


def parts(total: int, size: int) -> int:
    return -(-total // size)


def layouts_of(arrays: Sequence[Array]) -> tuple[Layout, ...]:
    return tuple([(array.shape, array.strides) for array in arrays])
