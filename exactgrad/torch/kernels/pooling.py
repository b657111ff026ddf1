"""Pooling and unpooling over two or three axes. PyTorch does one axis as two."""

from collections.abc import Sequence
from functools import reduce
from math import prod
from typing import Any

import numpy as np

from exactgrad.arith import convolution as arith
from exactgrad.arith.convolution import Windows, count_stops
from exactgrad.arith.indexing import positions_of, take_at
from exactgrad.backends.arrays import Array, Indices, to_host
from exactgrad.backends.axes import Walk
from exactgrad.backends.backend import Backend
from exactgrad.torch.kernels.arguments import per_axis, require
from exactgrad.torch.kernels.table import Operator, aten, replaces, rewrites


def _check_images(x: Array, rank: int) -> None:
    fits = x.ndim - rank in (1, 2) and 0 not in x.shape[-rank - 1 :]
    require(fits, f"pooling needs [N, C] or [C], and then {rank} axes", x)


def _walks(
    x: Array,
    rank: int,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> list[Walk]:
    _check_images(x, rank)
    sizes = per_axis(kernel_size, rank, "kernel_size", 1)
    strides = per_axis(stride or sizes, rank, "stride", 1)
    pads, gaps = per_axis(padding, rank, "padding", 0), per_axis(dilation, rank, "dilation", 1)
    walks = []
    for n, size, step, pad, gap in zip(x.shape[-rank:], sizes, strides, pads, gaps, strict=True):
        require(2 * pad <= size, f"padding {pads} is more than half of kernel_size {sizes}")
        stops = count_stops(n + 2 * pad + (step - 1) * ceil_mode, size, step, gap)
        if ceil_mode and (stops - 1) * step >= n + pad:  # no window starts past the image
            stops -= 1
        require(stops > 0, f"a window of {sizes} does not fit the input", x)
        walks.append(Walk(stops, size, step, pad, gap))
    return walks


def _adaptive_windows(x: Array, rank: int, grid: Sequence[int]) -> Windows:
    """They differ in size, so the smaller ones end in pixels outside the image."""
    _check_images(x, rank)
    lines = []
    for n, stops in zip(x.shape[-rank:], per_axis(grid, rank, "output_size", 0), strict=True):
        edges = np.arange(stops + 1, dtype=np.int64)[:, None] * n
        first, stop = edges[:-1] // max(stops, 1), -(-edges[1:] // max(stops, 1))
        line = first + np.arange((stop - first).max(initial=1))
        lines.append(np.where(line < stop, line, -1))
    return Windows(x.shape[-rank:], lines)


def _averaged_windows(
    x: Array,
    rank: int,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> tuple[Windows, Any]:
    """With each window's divisor, which never counts what `ceil_mode` adds."""
    require(divisor_override != 0, "the divisor must not be zero")
    lines = [walk.line() for walk in _walks(x, rank, kernel_size, stride, padding, (1,), ceil_mode)]
    windows = Windows(x.shape[-rank:], lines)
    if divisor_override or not count_include_pad:
        return windows, divisor_override or windows.inside.sum(-1)
    axes = zip(lines, windows.image, per_axis(padding, rank, "padding", 0), strict=True)
    counts = [(line < n + pad).sum(-1) for line, n, pad in axes]
    return windows, reduce(np.outer, counts).reshape(-1)


def _fractional_pixels(
    be: Backend, x: Array, sizes: Sequence[int], grid: Sequence[int], samples: Array
) -> Indices:
    """[planes, places, window]. Each plane has a random offset for each axis."""
    rank, planes = len(sizes), prod(x.shape[: -len(sizes)])
    batch = x.shape[0] if x.ndim == rank + 2 else 1
    fits = samples.ndim == 3 and samples.shape[1:] == (x.shape[-rank - 1], rank)
    require(fits and len(samples) >= batch, "the random samples do not fit", x, samples)
    offsets = samples[:batch].reshape(planes, rank)[:, :: -1 if rank == 2 else 1]
    pixels = np.zeros((planes, 1, 1), np.int64)
    for axis, (n, size, stops) in enumerate(zip(x.shape[-rank:], sizes, grid, strict=True)):
        require(min(size, stops) > 0 and stops + size - 1 <= n, "the windows do not fit", x)
        operands = be.exact(np.arange(stops)), offsets[:, axis, None], n - size, max(stops - 1, 1)
        places = to_host(be.map(lambda i, u, room, gaps: (i + u) * (room / gaps), *operands))
        require((np.abs(places) < 2**31).all(), "the samples must be from 0 to 1")
        starts = places.astype(np.int64) - places[:, :1].astype(np.int64)
        starts[:, -1] = n - size
        line = np.clip(starts, 0, n - size)[:, None, :, None, None] + np.arange(size)
        shape = (planes, pixels.shape[1] * stops, pixels.shape[2] * size)
        pixels = (pixels[:, :, None, :, None] * n + line).reshape(shape)
    return pixels


def _declare(rank: int) -> None:
    def named(name: str) -> Operator:
        return getattr(aten, name.format(rank)).default

    @replaces(named("max_pool{}d_with_indices"), keeps_format=rank == 2)
    def max_pool(be: Backend, x: Array, *settings: Any) -> tuple[Array, Indices]:
        return arith.sliding_max_pool(be, x, _walks(x, rank, *settings))

    @replaces(named("adaptive_max_pool{}d"), keeps_format=rank == 2)
    def adaptive_max_pool(be: Backend, x: Array, grid: Sequence[int]) -> tuple[Array, Indices]:
        return arith.max_pool(be, x, _adaptive_windows(x, rank, grid))

    @replaces(named("fractional_max_pool{}d"))
    def fractional_max_pool(be: Backend, x: Array, *settings: Any) -> tuple[Array, Indices]:
        _check_images(x, rank)
        pixels, shape = _fractional_pixels(be, x, *settings), (*x.shape[:-rank], *settings[1])
        taken = take_at(be, x, pixels + prod(x.shape[-rank:]) * positions_of((len(pixels), 1, 1)))
        winners = np.take_along_axis(pixels, be.argmax(taken)[..., None], -1)
        return be.max(taken).reshape(shape), winners.reshape(shape)

    @replaces(
        named("max_pool{}d_with_indices_backward"),
        named("adaptive_max_pool{}d_backward"),
        named("fractional_max_pool{}d_backward"),
    )
    def max_pool_backward(be: Backend, g: Array, x: Array, *settings: Any) -> Array:
        return arith.max_pool_backward(be, g, x.shape, settings[-1], rank)

    @replaces(named("avg_pool{}d"), keeps_format=rank == 2)
    def avg_pool(be: Backend, x: Array, *settings: Any) -> Array:
        return arith.avg_pool(be, x, *_averaged_windows(x, rank, *settings))

    @replaces(named("avg_pool{}d_backward"))
    def avg_pool_backward(be: Backend, g: Array, x: Array, *settings: Any) -> Array:
        return arith.avg_pool_backward(be, g, x.shape, *_averaged_windows(x, rank, *settings))

    @replaces(named("_adaptive_avg_pool{}d"), keeps_format=rank == 2)
    def adaptive_avg_pool(be: Backend, x: Array, grid: Sequence[int]) -> Array:
        windows = _adaptive_windows(x, rank, grid)
        return arith.avg_pool(be, x, windows, windows.inside.sum(-1))

    @replaces(named("_adaptive_avg_pool{}d_backward"))
    def adaptive_avg_pool_backward(be: Backend, g: Array, x: Array) -> Array:
        windows = _adaptive_windows(x, rank, g.shape[-rank:])
        return arith.avg_pool_backward(be, g, x.shape, windows, windows.inside.sum(-1))


_declare(2)
_declare(3)


@rewrites(aten.max_unpool2d.default, aten.max_unpool3d.default)
def max_unpool(x: Any, pixels: Any, image: Sequence[int], *walk: Any) -> Any:
    """Of equal indices the last wins, where PyTorch's threads would race."""
    rank = len(image)
    _check_images(x, rank)
    require(x.shape == pixels.shape, "there must be one index for each element", x, pixels)
    blank = x.new_zeros(*x.shape[:-rank], prod(image))
    return blank.scatter(-1, pixels.flatten(-rank), x.flatten(-rank)).unflatten(-1, image)
