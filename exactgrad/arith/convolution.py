"""Windows over images of any rank, and the convolution and pooling that read them.

Our own pools, and `conv2d` where it is small or observed, are `Windows` followed by ordinary nodes,
each of which a golden pins. `Convolution` and the pools here take the same sums in one call.
"""

from collections.abc import Sequence
from math import inf, prod
from typing import Any

import numpy as np

from exactgrad.arith.indexing import add_at, positions_of, take_at
from exactgrad.arith.ranking import is_new_maximum
from exactgrad.arith.reductions import mean_backward, row_means
from exactgrad.backends.arrays import Array, Indices, Shape, to_host
from exactgrad.backends.axes import Walk
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Scalar, is_nan, select

# Elements of the patches that exist at once, unless a product needs more to be worth its while.
_CHUNK = 1 << 18
_LEAST_COLUMNS, _LEAST_CHANNELS = 512, 32
_SMALL_WINDOW = 27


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


def _padded(be: Backend, x: Array, walks: Sequence[Walk], outside: float = 0) -> Array:
    """So that the windows on its last axes stay within it."""
    for axis, (stops, size, stride, padding, dilation) in enumerate(walks, x.ndim - len(walks)):
        after = (stops - 1) * stride + reach(size, dilation) - padding - x.shape[axis]
        if padding or after > 0:
            shapes = [(*x.shape[:axis], max(n, 0), *x.shape[axis + 1 :]) for n in (padding, after)]
            left, right = (be.broadcast_to(be.constant(outside), shape) for shape in shapes)
            x = be.concat([left, x, right], axis)
    return x


def _unfolded(be: Backend, padded: Array, walks: Sequence[Walk]) -> Array:
    """[..., *image] to [*window, ..., *grid]; on the host a view."""
    for from_end, walk in enumerate(reversed(walks), 1):
        padded = be.windows(padded, padded.ndim - from_end, walk._replace(padding=0))
    return padded


def _chunks(outer: int, inner: int, room: int) -> list[tuple[slice, slice]]:
    """Cuts a table, in row-major order, into blocks of about `room` entries or fewer."""
    if outer * inner <= room:
        return [(slice(0, outer), slice(0, inner))]
    height, width = max(room // inner, 1), min(max(room, 1), inner)
    return [
        (slice(i, min(i + height, outer)), slice(j, min(j + width, inner)))
        for i in range(0, outer, height)
        for j in range(0, inner, width)
    ]


def _joined(be: Backend, parts: Sequence[Array], axis: int) -> Array:
    return parts[0] if len(parts) == 1 else be.concat(parts, axis)


class Convolution:
    """Between images, which the windows walk over, and grids, which have a pixel for each stop.

    `to_grids` convolves. Its backward rules are `to_images`, which is also the transposed
    convolution, and `to_filters`. Each makes only a chunk of the patches at a time, and cuts
    along axes that it does not sum over, so the chunks change no bit.
    """

    def __init__(
        self, be: Backend, image: Shape, walks: Sequence[Walk], weight: Array, groups: int
    ) -> None:
        self.be, self.image, self.walks = be, image, walks
        self.groups, self.weight_shape, self.inputs = groups, weight.shape, weight.shape[1]
        self.grid, self.window = tuple(walk.stops for walk in walks), prod(weight.shape[2:])
        self.filters = weight.reshape(groups, len(weight) // groups, self.inputs * self.window)

    def _patches(self, padded: Array, walks: Sequence[Walk]) -> Array:
        """[batch, groups, channels, *image] to [groups, channels · window, batch · places]."""
        (batch, groups, channels), rank = padded.shape[:3], len(walks)
        order = (rank + 1, rank + 2, *range(rank), rank, *range(rank + 3, 2 * rank + 3))
        shape = (groups, channels * self.window, batch * prod(walk.stops for walk in walks))
        return self.be.reshape(_unfolded(self.be, padded, walks).transpose(order), shape)

    def _by_group(self, images: Array) -> Array:
        padded = _padded(self.be, images, self.walks)
        return padded.reshape(len(images), self.groups, self.inputs, *padded.shape[2:])

    def _by_place(self, grids: Array) -> Array:
        """[groups, batch · places, filters of a group]"""
        (groups, filters, _), places = self.filters.shape, prod(self.grid)
        rows = grids.reshape(len(grids), groups, filters, places).transpose((1, 0, 3, 2))
        return self.be.reshape(rows, (groups, len(grids) * places, filters))

    def to_grids(self, images: Array) -> Array:
        padded, (down, *others) = self._by_group(images), self.walks
        columns = max(_CHUNK // (self.groups * self.filters.shape[-1]), _LEAST_COLUMNS)
        parts = []
        for batch, rows in _chunks(len(images), down.stops, columns // prod(self.grid[1:])):
            walks = [down._replace(stops=rows.stop - rows.start), *others]
            patches = self._patches(padded[batch, :, :, rows.start * down.stride :], walks)
            parts.append(self.be.matmul(self.filters, patches))
        y = _joined(self.be, parts, 2)
        return y.reshape(self.weight_shape[0], len(images), *self.grid).swapaxes(0, 1)

    def to_images(self, grids: Array, start: Array | None = None) -> Array:
        be, (groups, count, _) = self.be, self.filters.shape
        windows = Windows(self.image, [walk.line() for walk in self.walks])
        pixels, area = windows.pixels.reshape(-1), windows.area
        filters = self.filters.reshape(groups, count, self.inputs, self.window).swapaxes(2, 3)
        room = max(_CHUNK // (groups * len(pixels)), _LEAST_CHANNELS)
        parts = []
        for batch, channels in _chunks(len(grids), self.inputs, room):
            images, width = batch.stop - batch.start, channels.stop - channels.start
            own = be.reshape(filters[..., channels], (groups, count, self.window * width))
            terms = be.matmul(self._by_place(grids[batch]), own)
            ids = (pixels + np.arange(images)[:, None] * (area + 1)).reshape(-1)
            rows = terms.reshape(groups, len(ids), width).swapaxes(0, 1)
            base = be.zeros((images, area + 1, groups, width))
            if start is not None:
                own = start[batch].reshape(images, groups, self.inputs, area)[:, :, channels]
                base = be.concat([own.transpose((0, 3, 1, 2)), base[:, :1]], 1)
            totals = be.scatter_add(base.reshape(images * (area + 1), groups, width), ids, rows)
            totals = totals.reshape(images, area + 1, groups, width)[:, :area]
            parts.append(be.reshape(totals.transpose((2, 0, 3, 1)), (groups, images * width, area)))
        planes = _joined(be, parts, 1).reshape(groups, len(grids), self.inputs, area).swapaxes(0, 1)
        return planes.reshape(len(grids), groups * self.inputs, *self.image)

    def to_filters(self, images: Array, grids: Array) -> Array:
        padded, by_place = self._by_group(images), self._by_place(grids)
        rows = max(_CHUNK // max(by_place.shape[1], 1), _LEAST_CHANNELS)
        parts = []
        for groups, channels in _chunks(self.groups, self.inputs, rows // self.window):
            y = self.be.matmul(
                self._patches(padded[:, groups, channels], self.walks), by_place[groups]
            )
            parts.append(y.reshape(y.shape[0] * y.shape[1], y.shape[2]))
        y = _joined(self.be, parts, 0).reshape(self.groups, -1, self.filters.shape[1])
        return y.swapaxes(1, 2).reshape(self.weight_shape)


def max_pool(be: Backend, x: Array, windows: Windows) -> tuple[Array, Indices]:
    """Each window's top, and the pixel that it came from."""
    taken, places = windows.read(be, x, -inf), np.arange(len(windows.pixels))
    winners = be.argmax(taken)
    # Padding only wins a window that is all −∞, whose first real pixel then stands in.
    winners = np.where(windows.inside[places, winners], winners, windows.inside.argmax(-1))
    return windows.on_grid(be.max(taken)), windows.on_grid(windows.pixels[places, winners])


def sliding_max_pool(be: Backend, x: Array, walks: Sequence[Walk]) -> tuple[Array, Indices]:
    """`max_pool`, in one pass if the window is small."""
    windows = Windows(x.shape[-len(walks) :], [walk.line() for walk in walks])
    if windows.pixels.shape[1] > _SMALL_WINDOW or windows.area > be.format.hidden_bit:
        return max_pool(be, x, windows)
    stand_ins = np.take_along_axis(windows.pixels, windows.inside.argmax(-1)[:, None], -1)
    pixels = be.exact(windows.on_grid(np.where(windows.inside, windows.pixels, stand_ins).T.copy()))
    taken = _unfolded(be, _padded(be, x, walks, -inf), walks)
    offsets = list(np.ndindex(taken.shape[: len(walks)]))
    tops, winners = be.map(
        _first_top, *(taken[at] for at in offsets), *(pixels[j] for j in range(len(offsets)))
    )
    return tops, to_host(winners).astype(np.int64)


def _first_top(*operands: Scalar) -> tuple[Scalar, Scalar]:
    """Of some values, and then as many pixels."""
    (top, pixel), *others = zip(operands, operands[len(operands) // 2 :], strict=False)
    for x, own in others:
        wins = is_new_maximum(top, x) & ~is_nan(top)
        top, pixel = select(wins, x, top), select(wins, own, pixel)
    return top, pixel


def max_pool_backward(be: Backend, g: Array, shape: Shape, pixels: Indices, rank: int) -> Array:
    """For images that are the last `rank` axes of `shape`."""
    area, planes = prod(shape[-rank:]), positions_of((*shape[:-rank], *[1] * rank))
    positions, terms = (planes * area + pixels).reshape(-1), g.reshape(-1)
    if pixels.max(initial=0) >= area:  # a dilated window may see nothing but padding
        real = np.flatnonzero(pixels < area)
        positions, terms = positions[real], take_at(be, g, real)
    return add_at(be, be.zeros((prod(shape),)), positions, terms).reshape(shape)


def avg_pool(be: Backend, x: Array, windows: Windows, counts: Any) -> Array:
    return windows.on_grid(row_means(be, windows.read(be, x), be.exact(counts)))


def avg_pool_backward(be: Backend, g: Array, shape: Shape, windows: Windows, counts: Any) -> Array:
    outer = shape[: -len(windows.image)]
    shares = be.map(mean_backward, g.reshape(*outer, len(windows.pixels)), be.exact(counts))
    return windows.spread(be, be.broadcast_to(shares[..., None], outer + windows.pixels.shape))
