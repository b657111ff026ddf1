"""Images read between their pixels: resizing, and sampling at a grid of points.

A *tap* is one pixel that a result reads, with its weight. A tap outside the image reads +0.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from exactgrad.arith.indexing import positions_of
from exactgrad.backends.arrays import Array, Indices, Shape, to_host
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Scalar, select, sin

_PI = "3.14159265358979323846264338327950288419716939937510582097494"
_FAR = 2**40  # farther than any pixel


class Taps(NamedTuple):
    """Along one axis. The last axis of each array runs over the taps of one result."""

    pixels: Indices
    weights: Array


def floor(be: Backend, x: Array) -> Array:
    return be.kernels.adopt(np.asarray(np.floor(to_host(x))))


def as_pixels(whole: Array) -> Indices:
    """Whole numbers as integers. A far one stays on its side, and a NaN lies before any image."""
    values = to_host(whole)
    return np.where(np.isnan(values), -_FAR, np.clip(values, -_FAR, _FAR)).astype(np.int64)


def _stacked(be: Backend, arrays: Sequence[Array]) -> Array:
    return be.concat([x[..., None] for x in arrays], arrays[0].ndim)


def _near(x: Scalar, a_plus_2: str = "1.25", a_plus_3: str = "2.25") -> Scalar:
    """Keys's cubic up to 1, and in `_far` from 1 to 2."""
    return ((a_plus_2 * x - a_plus_3) * x) * x + 1


def _far(x: Scalar, a: str = "-0.75") -> Scalar:
    return (((x - 5) * x + 8) * x - 4) * a


def _linear(t: Scalar) -> tuple[Scalar, ...]:
    return 1 - t, t


def _cubic(t: Scalar) -> tuple[Scalar, ...]:
    return _far(t + 1), _near(t), _near(1 - t), _far(2 - t)


def _cubic_slopes(t: Scalar) -> tuple[Scalar, ...]:
    def near(x: Scalar) -> Scalar:
        return ("3.75" * x - "4.5") * x

    def far(x: Scalar) -> Scalar:
        return ((3 * x - 10) * x + 8) * "-0.75"

    return far(t + 1), near(t), -near(1 - t), -far(2 - t)


def taps_at(be: Backend, x: Array, cubic: bool) -> tuple[Taps, Array]:
    """Those round the coordinates x, and how far x lies past the pixel below it."""
    whole = floor(be, x)
    t = be.map(lambda x, whole: x - whole, x, whole)
    offsets = np.arange(-1, 3) if cubic else np.arange(2)
    weights = _stacked(be, be.map(_cubic if cubic else _linear, t))
    return Taps(as_pixels(whole)[..., None] + offsets, weights), t


# Resizing, one axis at a time


def resizing_taps(be: Backend, n: int, size: int, scale: Array, aligned: bool, cubic: bool) -> Taps:
    """From n pixels to `size`, which lie `scale` apart. The edge pixels are repeated."""
    i = be.exact(np.arange(size))
    if aligned:
        x = be.map(lambda i, scale: scale * i, i, scale)
    else:
        x = be.map(lambda i, scale: scale * (i + "0.5") - "0.5", i, scale)
    if not cubic:
        x = be.map(lambda x: select(x < 0, 0, x), x)
    (pixels, weights), _ = taps_at(be, x, cubic)
    return Taps(np.clip(pixels, 0, n - 1), weights)


class Filter(NamedTuple):
    radius: int
    weight: Callable[[Scalar], Scalar]  # of a distance below the radius


def _sinc(x: Scalar) -> Scalar:
    return select(x == 0, 1, sin(x * _PI) / (x * _PI))


TRIANGLE = Filter(1, lambda x: 1 - x)
CUBIC = Filter(2, lambda x: select(x < 1, _near(x, "1.5", "2.5"), _far(x, "-0.5")))
LANCZOS = Filter(3, lambda x: _sinc(x) * _sinc(x / 3))


def antialiasing_taps(be: Backend, n: int, size: int, scale: Array, filter: Filter) -> Taps:
    """The filter widens as the image shrinks, and its weights inside the image add up to 1."""

    def extent(i: Scalar, scale: Scalar) -> tuple[Scalar, ...]:
        centre, width = scale * (i + "0.5"), select(scale < 1, 1, scale)
        reach = filter.radius * width
        return centre, width, (centre - reach) + "0.5", (centre + reach) + "0.5"

    def weight(pixel: Scalar, centre: Scalar, width: Scalar) -> Scalar:
        distance = abs(((pixel - centre) + "0.5") / width)
        return select((pixel >= 0) & (distance < filter.radius), filter.weight(distance), 0)

    centres, widths, *ends = be.map(extent, be.exact(np.arange(size)[:, None]), scale)
    first, stop = (np.clip(as_pixels(floor(be, end)), 0, n) for end in ends)
    pixels = first + np.arange((stop - first).max(initial=1))
    pixels = np.where(pixels < stop, pixels, -1)
    weights = be.map(weight, be.exact(pixels), centres, widths)
    weights = be.map(lambda w, s: select(s == 0, 0, w / s), weights, be.sum(weights)[:, None])
    return Taps(np.where(pixels < 0, n, pixels), weights)


def resize(be: Backend, x: Array, axis: int, taps: Taps) -> Array:
    lines = x.swapaxes(0, axis)
    flat = lines.reshape(len(lines), prod(lines.shape[1:]))
    taken = be.take(be.concat([flat, be.zeros(flat[:1].shape)], 0), taps.pixels)
    y = be.scalar_cores.matmul(taps.weights[:, None], taken)
    return y.reshape(len(y), *lines.shape[1:]).swapaxes(0, axis)


def resize_backward(be: Backend, g: Array, axis: int, taps: Taps, n: int) -> Array:
    lines = g.swapaxes(0, axis)
    flat = lines.reshape(len(lines), 1, prod(lines.shape[1:]))
    terms = be.map(lambda g, w: g * w, flat, taps.weights[..., None])
    totals = be.scatter_add(be.zeros((n + 1, flat.shape[-1])), taps.pixels, terms)
    return totals[:n].reshape(n, *lines.shape[1:]).swapaxes(0, axis)


# Sampling at a grid


def _mirrored(x: Scalar, low: Scalar, span: Scalar, turns: Scalar, pairs: Scalar) -> Scalar:
    rest = abs(x - low) - turns * span
    return low + select(turns == 2 * pairs, rest, span - rest)


def _padded(be: Backend, x: Array, n: int, padding: str, aligned: bool) -> tuple[Array, Array]:
    """Coordinates brought inside the image as `padding` says, and their derivatives."""
    slope = be.constant(1)
    if padding == "zeros":
        return x, slope
    if padding == "reflection" and n > 1:
        low, span = (0, n - 1) if aligned else (-0.5, n)
        turns = floor(be, be.map(lambda x, low, span: abs(x - low) / span, x, low, span))
        pairs = floor(be, be.map(lambda turns: turns / 2, turns))
        slope = be.map(lambda turns, pairs: select(turns == 2 * pairs, 1, -1), turns, pairs)
        slope = be.map(lambda s, x, low: select(x < low, -s, s), slope, x, low)
        x = be.map(_mirrored, x, low, span, turns, pairs)
    inside = be.map(lambda x, top: select(x > 0, select(x < top, x, top), 0), x, n - 1)
    return inside, be.map(lambda s, x, top: select((x > 0) & (x < top), s, 0), slope, x, n - 1)


class GridSampler:
    """Reads images [N, C, *image] at points [N, P, rank], whose coordinates go from −1 to 1.

    A point's first coordinate belongs to the image's last axis.
    """

    def __init__(
        self, be: Backend, image: Shape, points: Array, mode: str, padding: str, aligned: bool
    ) -> None:
        self.be, self.image, self.mode = be, image, mode
        self.padded = partial(_padded, be, padding=padding, aligned=aligned)
        batch, count, _ = points.shape
        self.axes = [self._axis(points[..., -1 - at], n, aligned) for at, n in enumerate(image)]
        pixels, inside = positions_of((batch, 1, 1)), np.ones((batch, count, 1), bool)
        for n, (taps, _) in zip(image, self.axes, strict=True):
            own = taps.pixels[:, :, None]
            shape = (batch, count, inside.shape[2] * own.shape[3])
            pixels = (pixels[..., None] * n + own).reshape(shape)
            inside = (inside[..., None] & (own >= 0) & (own < n)).reshape(shape)
        self.pixels = np.where(inside, pixels, batch * prod(image))

    def _axis(self, x: Array, n: int, aligned: bool) -> tuple[Taps, Array]:
        """The taps, and their weights' derivatives."""
        be, length = self.be, n - 1 if aligned else n
        if aligned:
            x = be.map(lambda x, length: ((x + 1) * length) / 2, x, length)
        else:
            x = be.map(lambda x, length: ((x + 1) * length - 1) / 2, x, length)
        if self.mode == "bicubic":  # each tap is padded, not the point
            (pixels, weights), t = taps_at(be, x, cubic=True)
            taps = Taps(as_pixels(self.padded(be.exact(pixels), n)[0]), weights)
            slopes, slope = _stacked(be, be.map(_cubic_slopes, t)), be.constant(1)
        elif self.mode == "nearest":
            nearest = np.rint(to_host(self.padded(x, n)[0]))[..., None]
            ones = be.broadcast_to(be.constant(1), nearest.shape)
            return Taps(as_pixels(nearest), ones), be.zeros(nearest.shape)
        else:
            x, slope = self.padded(x, n)
            taps, slopes = taps_at(be, x, cubic=False)[0], be.exact([-1, 1])
        slopes = be.map(
            lambda w, s, length: w * (s * (length / 2)), slopes, slope[..., None], length
        )
        return taps, be.broadcast_to(slopes, taps.pixels.shape)

    def _weights(self, derived: int | None = None) -> Array:
        """[N, P, taps]: the products of the axes' weights, or their derivatives along one."""
        factors = [ds if at == derived else taps.weights for at, (taps, ds) in enumerate(self.axes)]
        product = factors[0]
        for factor in factors[1:]:
            outer = self.be.map(lambda a, b: a * b, product[..., None], factor[:, :, None])
            product = outer.reshape(*outer.shape[:2], prod(outer.shape[2:]))
        return product

    def _read(self, x: Array) -> Array:
        """[N, P, taps, C]"""
        (batch, channels), area = x.shape[:2], prod(self.image)
        rows = x.reshape(batch, channels, area).swapaxes(1, 2).reshape(batch * area, channels)
        return self.be.take(self.be.concat([rows, self.be.zeros((1, channels))], 0), self.pixels)

    def sample(self, x: Array) -> Array:
        """[N, P, C]"""
        if self.mode == "nearest":
            return self._read(x)[:, :, 0]
        return self.be.scalar_cores.matmul(self._weights()[:, :, None], self._read(x))[:, :, 0]

    def backward_to_images(self, g: Array) -> Array:
        be, (batch, _, channels), area = self.be, g.shape, prod(self.image)
        terms = be.map(lambda g, w: g * w, g[:, :, None], self._weights()[..., None])
        totals = be.scatter_add(be.zeros((batch * area + 1, channels)), self.pixels, terms)
        images = totals[:-1].reshape(batch, area, channels).swapaxes(1, 2)
        return images.reshape(batch, channels, *self.image)

    def backward_to_points(self, g: Array, x: Array) -> Array:
        be, axes = self.be, range(len(self.image))
        if self.mode == "nearest":
            return be.zeros((*g.shape[:2], len(axes)))
        shares = be.dot(self._read(x), g[:, :, None])
        return _stacked(be, [be.dot(shares, self._weights(at)) for at in reversed(axes)])
