"""Windows over images of any rank, and the convolution and pooling that read them.

Our own `conv2d` and pools are `Windows` followed by ordinary nodes, each of which a golden pins.
`Convolution` and the pools here take the same sums in one call, as PyTorch's kernels must.
"""

from collections.abc import Sequence
from math import inf, prod
from typing import Any, NamedTuple

import numpy as np

from exactgrad.arith.indexing import add_at, positions_of, take_at
from exactgrad.arith.reductions import channel_rows, mean_backward, row_means
from exactgrad.backends.arrays import Array, Indices, Shape
from exactgrad.backends.backend import Backend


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


def reach(size: int, dilation: int) -> int:
    """How many pixels a window spans."""
    return (size - 1) * dilation + 1


def count_stops(padded_length: int, size: int, stride: int, dilation: int = 1) -> int:
    return (padded_length - reach(size, dilation)) // stride + 1


class Windows:
    """`pixels` is [places, window]. A pixel outside the image has the number `area`."""

    def __init__(self, image: Shape, lines: Sequence[Indices]) -> None:
        self.image, self.area = image, prod(image)
        self.grid = tuple(len(line) for line in lines)
        pixels, inside = np.zeros((1, 1), np.int64), np.ones((1, 1), bool)
        for n, line in zip(image, lines, strict=True):
            shape = (len(pixels) * len(line), pixels.shape[1] * line.shape[1])
            line = line[None, :, None, :]
            pixels = (pixels[:, None, :, None] * n + line).reshape(shape)
            inside = (inside[:, None, :, None] & ((line >= 0) & (line < n))).reshape(shape)
        self.inside, self.pixels = inside, np.where(inside, pixels, self.area)

    def _by_pixel(self, be: Backend, x: Array, outside: float = 0) -> Array:
        """A row for each pixel, so that all planes share the ids; the last row is the padding."""
        planes = prod(x.shape[: -len(self.image)])
        margin = be.broadcast_to(be.constant(outside), (1, planes))
        return be.concat([x.reshape(planes, self.area).swapaxes(0, 1), margin], 0)

    def read(self, be: Backend, x: Array, outside: float = 0) -> Array:
        """[..., *image] to [..., places, window]."""
        taken = be.take(self._by_pixel(be, x, outside), self.pixels.reshape(-1))
        return taken.swapaxes(0, 1).reshape(x.shape[: -len(self.image)] + self.pixels.shape)

    def spread(self, be: Backend, terms: Array, start: Array | None = None) -> Array:
        """The backward rule of `read`: each term is added to its pixel of `start`, in order."""
        outer = terms.shape[:-2]
        rows = be.reshape(terms, (prod(outer), self.pixels.size)).swapaxes(0, 1)
        base = (
            be.zeros((self.area + 1, prod(outer))) if start is None else self._by_pixel(be, start)
        )
        totals = be.scatter_add(base, self.pixels.reshape(-1), rows)
        return totals[: self.area].swapaxes(0, 1).reshape(*outer, *self.image)

    def on_grid(self, y: Array) -> Array:
        """[..., places] to [..., *grid]."""
        return y.reshape(*y.shape[:-1], *self.grid)


class Convolution:
    """Between images, which the windows walk over, and grids, which have a pixel for each stop.

    `to_grids` convolves. Its backward rules are `to_images`, which is also the transposed
    convolution, and `to_filters`.
    """

    def __init__(
        self, be: Backend, windows: Windows, weight: Array, batch: int, groups: int
    ) -> None:
        self.be, self.windows = be, windows
        self.batch, self.groups, self.weight_shape = batch, groups, weight.shape
        self.filters = weight.reshape(groups, len(weight) // groups, prod(weight.shape[1:]))

    def _patches(self, images: Array) -> Array:
        """[groups, batch · places, channels of a group · window]"""
        places, inputs = len(self.windows.pixels), self.weight_shape[1]
        taken = self.windows.read(self.be, images)
        taken = taken.reshape(self.batch, self.groups, inputs, *taken.shape[2:])
        shape = (self.groups, self.batch * places, self.filters.shape[-1])
        return self.be.reshape(taken.transpose((1, 0, 3, 2, 4)), shape)

    def _by_filter(self, grids: Array) -> Array:
        """[groups, filters of a group, batch · places]"""
        rows = channel_rows(grids)
        return rows.reshape(*self.filters.shape[:2], rows.shape[-1])

    def to_grids(self, images: Array) -> Array:
        y = self.be.matmul(self._patches(images), self.filters.swapaxes(-1, -2))
        shape = (self.weight_shape[0], self.batch, *self.windows.grid)
        return self.be.reshape(y.swapaxes(-1, -2), shape).swapaxes(0, 1)

    def to_images(self, grids: Array) -> Array:
        (places, window), inputs = self.windows.pixels.shape, self.weight_shape[1]
        terms = self.be.matmul(self._by_filter(grids).swapaxes(-1, -2), self.filters)
        terms = terms.reshape(self.groups, self.batch, places, inputs, window)
        images = self.windows.spread(self.be, terms.transpose((1, 0, 3, 2, 4)))
        return images.reshape(self.batch, self.groups * inputs, *self.windows.image)

    def to_filters(self, images: Array, grids: Array) -> Array:
        y = self.be.matmul(self._by_filter(grids), self._patches(images))
        return y.reshape(self.weight_shape)


def max_pool(be: Backend, x: Array, windows: Windows) -> tuple[Array, Indices]:
    """Each window's top, and the pixel that it came from."""
    taken, places = windows.read(be, x, -inf), np.arange(len(windows.pixels))
    winners = be.argmax(taken)
    # Padding only wins a window that is all −∞, whose first real pixel then stands in.
    winners = np.where(windows.inside[places, winners], winners, windows.inside.argmax(-1))
    return windows.on_grid(be.max(taken)), windows.on_grid(windows.pixels[places, winners])


def max_pool_backward(be: Backend, g: Array, shape: Shape, pixels: Indices, rank: int) -> Array:
    """For images that are the last `rank` axes of `shape`."""
    area, planes = prod(shape[-rank:]), positions_of((*shape[:-rank], *[1] * rank))
    real = np.flatnonzero(pixels < area)  # a dilated window may see nothing but padding
    positions = (planes * area + pixels).reshape(-1)[real]
    return add_at(be, be.zeros((prod(shape),)), positions, take_at(be, g, real)).reshape(shape)


def avg_pool(be: Backend, x: Array, windows: Windows, counts: Any) -> Array:
    return windows.on_grid(row_means(be, windows.read(be, x), be.exact(counts)))


def avg_pool_backward(be: Backend, g: Array, shape: Shape, windows: Windows, counts: Any) -> Array:
    outer = shape[: -len(windows.image)]
    shares = be.map(mean_backward, g.reshape(*outer, len(windows.pixels)), be.exact(counts))
    return windows.spread(be, be.broadcast_to(shares[..., None], outer + windows.pixels.shape))
