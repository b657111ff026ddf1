"""Convolution of any rank, and `fold`."""

from collections.abc import Sequence
from typing import Any

from exactgrad.arith.convolution import Convolution, Windows, count_stops, reach
from exactgrad.arith.reductions import channel_rows
from exactgrad.backends.arrays import Array, Shape
from exactgrad.backends.axes import Walk
from exactgrad.backends.backend import Backend
from exactgrad.torch.kernels.arguments import is_shaped, only_wanted, per_axis, require
from exactgrad.torch.kernels.table import aten, replaces


def _convolution(be: Backend, x: Array, weight: Array, settings: Sequence[Any]) -> Convolution:
    stride, padding, dilation, transposed, output_padding, groups = settings
    _check_filters(x, weight, transposed, groups)
    rank, sizes = x.ndim - 2, weight.shape[2:]
    strides, pads = per_axis(stride, rank, "stride", 1), per_axis(padding, rank, "padding", 0)
    dilations = per_axis(dilation, rank, "dilation", 1)
    extras = per_axis(output_padding, rank, "output_padding", 0)
    image, walks = [], []
    axes = zip(x.shape[2:], sizes, strides, pads, dilations, extras, strict=True)
    for n, size, step, pad, gap, extra in axes:
        if transposed:
            require(extra < max(step, gap), "output_padding must be below stride or dilation")
            length, stops = (n - 1) * step + reach(size, gap) - 2 * pad + extra, n
        else:
            length, stops = n, count_stops(n + 2 * pad, size, step, gap)
        require(min(length, stops) > 0, "the kernel does not fit the padded input", x, weight)
        image.append(length)
        walks.append(Walk(stops, size, step, pad, gap))
    return Convolution(be, tuple(image), walks, weight, groups)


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
    pairs = [per_axis(values, 2, *rule) for values, rule in zip(settings, rules, strict=True)]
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
