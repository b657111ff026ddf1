"""`interpolate`, `grid_sample`, `affine_grid`, and the gradients of the pads that repeat pixels."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from exactgrad.arith import resampling
from exactgrad.arith.convolution import Windows
from exactgrad.arith.resampling import Filter, GridSampler, Taps
from exactgrad.backends.arrays import Array, Indices, Shape
from exactgrad.backends.backend import Backend
from exactgrad.torch.kernels.arguments import only_wanted, require
from exactgrad.torch.kernels.table import aten, composed, replaces


def _check_sizes(shape: Sequence[int], sizes: Sequence[int], rank: int) -> None:
    fits = len(shape) == rank + 2 and len(sizes) == rank and min(*shape[1:], *sizes) > 0
    require(fits, f"cannot resize {rank} axes of shape {tuple(shape)} to {tuple(sizes)}")


def _spread(be: Backend, g: Array, shape: Shape, lines: Sequence[Indices]) -> Array:
    """The gradient of reading, along each of the last axes, the pixels in its line."""
    outer, grid = shape[: -len(lines)], tuple(map(len, lines))
    require(g.shape == outer + grid, f"the gradient must have shape {outer + grid}", g)
    windows = Windows(shape[-len(lines) :], [line[:, None] for line in lines])
    return windows.spread(be, g.reshape(*outer, prod(grid), 1))


def _nearest_pixels(n: int, size: int, factor: float | None, centred: bool) -> Indices:
    """PyTorch finds them in binary32, whatever the image's type."""
    i = np.arange(size, dtype=np.int64)
    scale = np.float32(1 / factor) if factor else np.float32(n) / np.float32(size)
    places = (i.astype(np.float32) + np.float32(centred / 2)) * scale
    return np.minimum(places, np.float32(n - 1)).astype(np.int64)


def _nearest(name: str, rank: int, centred: bool) -> None:
    def lines(shape: Sequence[int], sizes: Sequence[int], factors: Sequence[Any]) -> list[Indices]:
        _check_sizes(shape, sizes, rank)
        # PyTorch's kernel for small 2-D results ignores the factor if a size stays or doubles.
        is_small = rank == 2 and not centred and sum(sizes) <= 128
        return [
            _nearest_pixels(n, size, None if is_small and size in (n, 2 * n) else factor, centred)
            for n, size, factor in zip(shape[2:], sizes, factors, strict=True)
        ]

    @replaces(getattr(aten, name).default, keeps_format=True)
    def forward(be: Backend, x: Array, sizes: Sequence[int], *factors: float | None) -> Array:
        for axis, line in enumerate(lines(x.shape, sizes, factors), 2):
            x = be.take(x.swapaxes(0, axis), line).swapaxes(0, axis)
        return x

    @replaces(getattr(aten, f"{name}_backward").default)
    def backward(be: Backend, g: Array, sizes: Shape, shape: Shape, *factors: Any) -> Array:
        return _spread(be, g, tuple(shape), lines(shape, sizes, factors))


def _scale(be: Backend, n: int, size: int, aligned: bool, factor: float | None) -> Array:
    """How far apart the result's pixels lie in the image."""
    ratio = (n - 1, size - 1) if aligned else (1, factor) if factor else (n, size)
    return be.map(lambda a, b: a / b, *ratio) if ratio[1] else be.zero


def _interpolating(name: str, rank: int, taps_of: Callable[..., Taps | None]) -> None:
    def axes(be: Backend, shape: Shape, sizes: Shape, aligned: bool, *factors: Any) -> list[Any]:
        _check_sizes(shape, sizes, rank)
        each = [
            taps_of(be, n, size, _scale(be, n, size, aligned, factor), aligned)
            for n, size, factor in zip(shape[2:], sizes, factors, strict=True)
        ]
        return [(axis, taps) for axis, taps in enumerate(each, 2) if taps]

    @replaces(getattr(aten, name).default, keeps_format=True)
    def forward(be: Backend, x: Array, *settings: Any) -> Array:
        for axis, taps in reversed(axes(be, x.shape, *settings)):
            x = resampling.resize(be, x, axis, taps)
        return x

    @replaces(getattr(aten, f"{name}_backward").default)
    def backward(be: Backend, g: Array, sizes: Shape, shape: Shape, *settings: Any) -> Array:
        require(g.shape == (*shape[:2], *sizes), "the gradient does not fit the result", g)
        for axis, taps in axes(be, shape, sizes, *settings):
            g = resampling.resize_backward(be, g, axis, taps, shape[axis])
        return g


def _linear_taps(be: Backend, n: int, size: int, scale: Array, aligned: bool) -> Taps | None:
    return None if n == size else resampling.resizing_taps(be, n, size, scale, aligned, False)


def _filter_taps(filter: Filter, be: Backend, n: int, size: int, scale: Array, _: bool) -> Any:
    return None if n == size else resampling.antialiasing_taps(be, n, size, scale, filter)


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    _nearest(f"upsample_nearest{_rank}d", _rank, centred=False)
    _nearest(f"_upsample_nearest_exact{_rank}d", _rank, centred=True)
    _interpolating(f"upsample_{_linear}{_rank}d", _rank, _linear_taps)
_interpolating("upsample_bicubic2d", 2, partial(resampling.resizing_taps, cubic=True))
_interpolating("_upsample_bilinear2d_aa", 2, partial(_filter_taps, resampling.TRIANGLE))
_interpolating("_upsample_bicubic2d_aa", 2, partial(_filter_taps, resampling.CUBIC))
if hasattr(aten, "_upsample_lanczos2d_aa"):
    _interpolating("_upsample_lanczos2d_aa", 2, partial(_filter_taps, resampling.LANCZOS))


def _pad_backward(name: str, pixels_of: Callable[[Indices, int], Indices]) -> None:
    @replaces(*(getattr(aten, f"{name}_pad{rank}d_backward").default for rank in (1, 2, 3)))
    def kernel(be: Backend, g: Array, x: Array, padding: Sequence[int]) -> Array:
        axes = zip(reversed(x.shape), padding[::2], padding[1::2], strict=False)
        lines = [pixels_of(np.arange(-before, n + after), n - 1) for n, before, after in axes]
        return _spread(be, g, x.shape, lines[::-1])


_pad_backward("reflection", lambda i, last: last - abs(last - abs(i)))
_pad_backward("replication", lambda i, last: np.clip(i, 0, last))


def _sampler(
    be: Backend, x: Array, grid: Array, mode: int, padding: int, aligned: bool
) -> GridSampler:
    fits = x.ndim == grid.ndim == grid.shape[-1] + 2 and len(x) == len(grid)
    require(fits and 0 not in x.shape[2:], "the grid does not fit the images", x, grid)
    require(x.dtype == grid.dtype, "the images and the grid must both be floats")
    require(mode != 2 or x.ndim == 4, "bicubic sampling needs [N, C, H, W]", x)
    points = grid.reshape(len(grid), prod(grid.shape[1:-1]), grid.shape[-1])
    names = ("bilinear", "nearest", "bicubic")[mode], ("zeros", "border", "reflection")[padding]
    return GridSampler(be, x.shape[2:], points, *names, aligned)


@replaces(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def grid_sample(be: Backend, x: Array, grid: Array, *settings: Any) -> Array:
    y = _sampler(be, x, grid, *settings).sample(x)
    return y.swapaxes(1, 2).reshape(*x.shape[:2], *grid.shape[1:-1])


@replaces(aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default)
def grid_sample_backward(
    be: Backend, g: Array, x: Array, grid: Array, *others: Any
) -> tuple[Array | None, ...]:
    *settings, mask = others
    sampler = _sampler(be, x, grid, *settings)
    g = g.reshape(*x.shape[:2], prod(grid.shape[1:-1])).swapaxes(1, 2)
    return only_wanted(
        mask,
        lambda: sampler.backward_to_images(g),
        lambda: sampler.backward_to_points(g, x).reshape(grid.shape),
    )


composed(aten.affine_grid_generator.default)
