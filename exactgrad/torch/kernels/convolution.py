"""Convolution of any rank, and pooling of [C, H, W] and [N, C, H, W], which serves for 1-D too."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from exactgrad.arith import convolution as arith
from exactgrad.arith.convolution import Convolution, Walk, Windows, count_stops, reach
from exactgrad.arith.reductions import channel_rows
from exactgrad.backends.arrays import Array, Indices, Shape
from exactgrad.backends.backend import Backend
from exactgrad.torch.kernels.arguments import is_shaped, only_wanted, require
from exactgrad.torch.kernels.table import aten, replaces


def _per_axis(values: Sequence[int], rank: int, what: str, least: int) -> Shape:
    fits = len(values) in (1, rank) and min(values) >= least
    require(fits, f"{what} must be 1 or {rank} numbers of at least {least}, not {values}")
    return tuple(values) * (rank // len(values))


def _convolution(be: Backend, x: Array, weight: Array, settings: Sequence[Any]) -> Convolution:
    stride, padding, dilation, transposed, output_padding, groups = settings
    _check_filters(x, weight, transposed, groups)
    rank, sizes = x.ndim - 2, weight.shape[2:]
    strides, pads = _per_axis(stride, rank, "stride", 1), _per_axis(padding, rank, "padding", 0)
    dilations = _per_axis(dilation, rank, "dilation", 1)
    extras = _per_axis(output_padding, rank, "output_padding", 0)
    image, lines = [], []
    axes = zip(x.shape[2:], sizes, strides, pads, dilations, extras, strict=True)
    for n, size, step, pad, gap, extra in axes:
        if transposed:
            require(extra < max(step, gap), "output_padding must be below stride or dilation")
            length, stops = (n - 1) * step + reach(size, gap) - 2 * pad + extra, n
        else:
            length, stops = n, count_stops(n + 2 * pad, size, step, gap)
        require(min(length, stops) > 0, "the kernel does not fit the padded input", x, weight)
        image.append(length)
        lines.append(Walk(stops, size, step, pad, gap).line())
    return Convolution(be, Windows(tuple(image), lines), weight, len(x), groups)


def _check_filters(x: Array, weight: Array, transposed: bool, groups: int) -> None:
    fits = x.ndim == weight.ndim >= 3 and groups > 0 and weight.size > 0
    fits = fits and len(weight) % groups == 0
    fits = fits and x.shape[1] == (len(weight) if transposed else weight.shape[1] * groups)
    require(fits, f"the filters do not fit the input's channels in {groups} groups", x, weight)


@replaces(aten.convolution.default, keeps_format=True)
def convolution(be: Backend, x: Array, weight: Array, bias: Array | None, *settings: Any) -> Array:
    call, transposed = _convolution(be, x, weight, settings), settings[3]
    y = call.to_images(x) if transposed else call.to_grids(x)
    require(is_shaped(bias, y.shape[1]), "there must be one bias for each channel", y, bias)
    if bias is not None:
        y = be.map(lambda y, b: y + b, y, bias.reshape(-1, *[1] * (y.ndim - 2)))
    return y


@replaces(aten.convolution_backward.default)
def convolution_backward(
    be: Backend, g: Array, x: Array, weight: Array, bias_shape: Shape | None, *others: Any
) -> tuple[Array | None, ...]:
    *settings, mask = others
    call, transposed = _convolution(be, x, weight, settings), settings[3]
    images, grids = (g, x) if transposed else (x, g)
    return only_wanted(
        mask,
        lambda: call.to_grids(g) if transposed else call.to_images(g),
        lambda: call.to_filters(images, grids),
        lambda: be.sum(channel_rows(g)),
    )


@replaces(aten.col2im.default)
def fold(be: Backend, x: Array, image: Sequence[int], *settings: Sequence[int]) -> Array:
    """Also the gradient of `torch.nn.functional.unfold`."""
    rules = (("kernel_size", 1), ("dilation", 1), ("padding", 0), ("stride", 1))
    pairs = [_per_axis(values, 2, *rule) for values, rule in zip(settings, rules, strict=True)]
    lines = [
        Walk(count_stops(n + 2 * pad, size, step, gap), size, step, pad, gap).line()
        for n, size, gap, pad, step in zip(image, *pairs, strict=True)
    ]
    windows = Windows(tuple(image), lines)
    places, window = windows.pixels.shape
    fits = x.ndim in (2, 3) and x.shape[-1] == places > 0 and x.shape[-2] % window == 0
    require(fits, f"fold needs [N, C · {window}, {places}]", x)
    terms = x.reshape(*x.shape[:-2], x.shape[-2] // window, window, places)
    return windows.spread(be, terms.swapaxes(-1, -2))


def _check_images(x: Array) -> None:
    require(
        x.ndim in (3, 4) and 0 not in x.shape[-3:], "pooling needs [N, C, H, W] or [C, H, W]", x
    )


def _sliding_lines(
    x: Array,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> list[Indices]:
    _check_images(x)
    sizes, pads = _per_axis(kernel_size, 2, "kernel_size", 1), _per_axis(padding, 2, "padding", 0)
    strides, gaps = (
        _per_axis(stride or sizes, 2, "stride", 1),
        _per_axis(dilation, 2, "dilation", 1),
    )
    lines = []
    for n, size, step, pad, gap in zip(x.shape[-2:], sizes, strides, pads, gaps, strict=True):
        require(2 * pad <= size, f"padding {pads} is more than half of kernel_size {sizes}")
        stops = count_stops(n + 2 * pad + (step - 1) * ceil_mode, size, step, gap)
        if ceil_mode and (stops - 1) * step >= n + pad:  # no window starts past the image
            stops -= 1
        require(stops > 0, f"a window of {sizes} does not fit the input", x)
        lines.append(Walk(stops, size, step, pad, gap).line())
    return lines


def _adaptive_windows(x: Array, grid: Sequence[int]) -> Windows:
    """They differ in size, so the smaller ones end in pixels outside the image."""
    _check_images(x)
    lines = []
    for n, stops in zip(x.shape[-2:], _per_axis(grid, 2, "output_size", 0), strict=True):
        edges = np.arange(stops + 1, dtype=np.int64)[:, None] * n
        first, stop = edges[:-1] // max(stops, 1), -(-edges[1:] // max(stops, 1))
        line = first + np.arange((stop - first).max(initial=1))
        lines.append(np.where(line < stop, line, -1))
    return Windows(x.shape[-2:], lines)


@replaces(aten.max_pool2d_with_indices.default, keeps_format=True)
def max_pool(be: Backend, x: Array, *settings: Any) -> tuple[Array, Indices]:
    return arith.max_pool(be, x, Windows(x.shape[-2:], _sliding_lines(x, *settings)))


@replaces(aten.adaptive_max_pool2d.default, keeps_format=True)
def adaptive_max_pool(be: Backend, x: Array, grid: Sequence[int]) -> tuple[Array, Indices]:
    return arith.max_pool(be, x, _adaptive_windows(x, grid))


@replaces(aten.max_pool2d_with_indices_backward.default, aten.adaptive_max_pool2d_backward.default)
def max_pool_backward(be: Backend, g: Array, x: Array, *settings: Any) -> Array:
    return arith.max_pool_backward(be, g, x.shape, settings[-1])


def _averaged_windows(
    x: Array,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> tuple[Windows, Any]:
    """With each window's divisor, which never counts what `ceil_mode` adds."""
    require(divisor_override != 0, "the divisor must not be zero")
    lines = _sliding_lines(x, kernel_size, stride, padding, (1,), ceil_mode)
    windows = Windows(x.shape[-2:], lines)
    if divisor_override or not count_include_pad:
        return windows, divisor_override or windows.inside.sum(-1)
    axes = zip(lines, windows.image, _per_axis(padding, 2, "padding", 0), strict=True)
    rows, columns = ((line < n + pad).sum(-1) for line, n, pad in axes)
    return windows, np.outer(rows, columns).reshape(-1)


@replaces(aten.avg_pool2d.default, keeps_format=True)
def avg_pool(be: Backend, x: Array, *settings: Any) -> Array:
    return arith.avg_pool(be, x, *_averaged_windows(x, *settings))


@replaces(aten.avg_pool2d_backward.default)
def avg_pool_backward(be: Backend, g: Array, x: Array, *settings: Any) -> Array:
    return arith.avg_pool_backward(be, g, x.shape, *_averaged_windows(x, *settings))


@replaces(aten._adaptive_avg_pool2d.default, keeps_format=True)
def adaptive_avg_pool(be: Backend, x: Array, grid: Sequence[int]) -> Array:
    windows = _adaptive_windows(x, grid)
    return arith.avg_pool(be, x, windows, windows.inside.sum(-1))


@replaces(aten._adaptive_avg_pool2d_backward.default)
def adaptive_avg_pool_backward(be: Backend, g: Array, x: Array) -> Array:
    windows = _adaptive_windows(x, g.shape[-2:])
    return arith.avg_pool_backward(be, g, x.shape, windows, windows.inside.sum(-1))
