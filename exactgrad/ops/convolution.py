"""Patches of images, and convolution and pooling: patches, then a product or a reduction."""

from collections.abc import Sequence
from math import prod
from typing import TypeAlias

import numpy as np

from exactgrad.arith.convolution import Convolution, Windows, count_stops, reach
from exactgrad.backends.arrays import Array, Indices, Shape
from exactgrad.backends.axes import Walk
from exactgrad.backends.backend import Backend
from exactgrad.backends.selection import current_backend
from exactgrad.errors import ArgumentError, ShapeError
from exactgrad.observers import observers
from exactgrad.ops.arithmetic import div
from exactgrad.ops.define import OPERATIONS, Result, operation
from exactgrad.ops.linear import matmul_nt
from exactgrad.shapes import MAX_ELEMENTS, checked_shape, flag, whole_number, whole_numbers
from exactgrad.tape import Gradient
from exactgrad.tensors import Tensor, TensorLike, as_tensor

# One number for both axes, or one for the rows and one for the columns.
Pair: TypeAlias = int | Sequence[int]

# For the rows and for the columns, how much padding comes before and after.
Margins = Sequence[tuple[int, int]]

_MODES = ("valid", "ignore_borders", "wrap_centered")
_MANY_PATCHES = 1 << 18  # elements


@operation(operands=1)
def _patches(be: Backend, x: Array, lines: Sequence[Indices]) -> Result:
    """[..., H, W] to [..., grid rows, grid columns, c · d], with +0 outside the image."""
    windows = Windows(x.shape[-2:], lines)

    def backward(g: Array, dx: Gradient) -> None:
        dx.total = windows.spread(be, be.reshape(g, dx.shape[:-2] + windows.pixels.shape), dx.total)

    y = windows.read(be, x)
    return y.reshape(*x.shape[:-2], *windows.grid, y.shape[-1]), backward


def patches(x: TensorLike, size: Pair, stride: Pair | None = None, mode: str = "valid") -> Tensor:
    """[..., H, W] to one row for each c × d patch, as Theano's `images2neibs` has them.

    `valid` wants the patches to end at the image's edge, and `ignore_borders` drops what is left
    over. `wrap_centered` centres a patch on every stride-th pixel, and wraps round the edges.
    """
    x, sizes = as_tensor(x), checked_pair(size, "size")
    strides = sizes if stride is None else checked_pair(stride, "stride")
    image, mode = _image_size(x, "patches"), _checked_mode(mode)
    axes = list(zip(image, sizes, strides, strict=True))
    if mode != "ignore_borders" and any(n < c for n, c, _ in axes):
        raise ShapeError(f"a patch of {sizes} does not fit in shape {x.shape}")
    if mode == "valid" and any((n - c) % step for n, c, step in axes):
        raise ShapeError(
            f"patches of {sizes} with stride {strides} leave a border of shape {x.shape}: "
            "mode='ignore_borders' drops it"
        )
    if mode == "wrap_centered":
        if not all(c % 2 for c in sizes):
            raise ArgumentError(f"a centred patch needs odd sizes, not {sizes}")
        lines = _lines_of(x, [Walk(-(-n // step), c, step, c // 2) for n, c, step in axes])
        lines = [line % n for line, n in zip(lines, image, strict=True)]
    else:
        lines = _lines_of(
            x, [Walk(max(count_stops(n, c, step), 0), c, step) for n, c, step in axes]
        )
    return _patches(x, lines).flatten(0, -2)


def conv2d(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """The cross-correlation of [B, C, H, W] or [C, H, W] with filters [O, C / groups, c, d]."""
    x, weight, groups = as_tensor(x), as_tensor(weight), whole_number(groups, "groups", 1)
    _check_filters(x.shape, weight.shape, groups)
    strides, dilations = checked_pair(stride, "stride"), checked_pair(dilation, "dilation")
    outputs, sizes = len(weight), weight.shape[2:]
    offsets = None if bias is None else as_tensor(bias)
    if offsets is not None and offsets.shape != (outputs,):
        raise ShapeError(f"a bias of shape {offsets.shape} does not fit filters {weight.shape}")
    margins = margins_of(padding, sizes, strides, dilations)
    walks = _padded_walks(x, sizes, strides, margins, dilations)
    lines = _lines_of(x, walks)
    # Goldens pin the node of the patches; and outside a chain, a sum's start of +0 is a term.
    is_large = prod(x.shape[:-2]) * lines[0].size * lines[1].size > _MANY_PATCHES
    if is_large and outputs and current_backend().order.is_chain and not observers():
        y = _convolution(x, weight, walks, groups)
    else:
        y = _patches_times_filters(x, weight, lines, groups)
    return y if offsets is None else y + offsets.reshape(outputs, 1, 1)


def _patches_times_filters(
    x: Tensor, weight: Tensor, lines: Sequence[Indices], groups: int
) -> Tensor:
    batch, grid = len(x) if x.ndim == 4 else 1, [len(line) for line in lines]
    (outputs, inputs), places, area = weight.shape[:2], prod(grid), prod(weight.shape[2:])
    taken = _patches(x, lines).reshape(batch, groups, inputs, places, area)
    rows = taken.permute(1, 0, 3, 2, 4).reshape(groups, batch * places, inputs * area)
    y = matmul_nt(rows, weight.reshape(groups, outputs // groups, inputs * area))
    y = y.reshape(groups, batch, places, outputs // groups).permute(1, 0, 3, 2)
    return y.reshape(*x.shape[:-3], outputs, *grid)


@operation(operands=2)
def _convolution(
    be: Backend, x: Array, weight: Array, walks: Sequence[Walk], groups: int
) -> Result:
    """The bits of `_patches_times_filters` from one node, which never holds all the patches."""
    call = Convolution(be, x.shape[-2:], walks, weight, groups)

    def batched(images: Array) -> Array:
        return images if x.ndim == 4 else images[None]

    def backward(g: Array, dx: Gradient, dweight: Gradient) -> None:
        if dweight.wanted:
            dweight.add_gradient(call.to_filters(batched(x), batched(g)))
        if dx.wanted:
            start = None if dx.total is None else batched(dx.total)
            dx.total = call.to_images(batched(g), start).reshape(x.shape)

    y = call.to_grids(batched(x))
    return y.reshape(*x.shape[:-3], *y.shape[1:]), backward


del OPERATIONS["convolution"]  # no golden or lesson can see it


def max_pool2d(
    x: TensorLike, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0
) -> Tensor:
    """The top of each window of [..., H, W]. Its first top pixel gets the gradient."""
    x = as_tensor(x)
    lines = _pooled_lines(x, kernel_size, stride, padding)
    # Padding repeats the window's own edge, so it cannot take the gradient even from a −∞.
    inside = [line.clip(0, n - 1) for line, n in zip(lines, x.shape[-2:], strict=True)]
    return _patches(x, inside).max(-1)


def avg_pool2d(
    x: TensorLike,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    *,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window of [..., H, W]. Padding is +0."""
    x = as_tensor(x)
    lines = _pooled_lines(x, kernel_size, stride, padding)
    if flag(count_include_pad, "count_include_pad"):
        return _patches(x, lines).mean(-1)
    inside = [(line >= 0) & (line < n) for line, n in zip(lines, x.shape[-2:], strict=True)]
    rows, columns = (mask.sum(-1, np.int64) for mask in inside)
    return div(_patches(x, lines).sum(-1), np.outer(rows, columns))


def checked_pair(value: Pair, what: str, least: int = 1) -> tuple[int, int]:
    numbers = [whole_number(n, what, least) for n in whole_numbers(value, what)]
    if len(numbers) not in (1, 2):
        raise ArgumentError(f"{what} must be one number or two, not {len(numbers)}")
    if max(numbers) > MAX_ELEMENTS:
        raise ArgumentError(f"{what} is past the limit of {MAX_ELEMENTS:,}")
    return numbers[0], numbers[-1]


def margins_of(padding: Pair | str, sizes: Shape, strides: Shape, dilations: Shape) -> Margins:
    if not isinstance(padding, str):
        return [(n, n) for n in checked_pair(padding, "padding", 0)]
    if padding.lower() == "valid":
        return [(0, 0), (0, 0)]
    if padding.lower() != "same":
        raise ArgumentError(f"padding is one number, two, 'valid' or 'same', not {padding!r:.40}")
    if strides != (1, 1):
        raise ArgumentError(f"padding='same' needs a stride of 1, not {strides}")
    totals = [(size - 1) * dilation for size, dilation in zip(sizes, dilations, strict=True)]
    return [(total // 2, total - total // 2) for total in totals]


def pooling_window(kernel_size: Pair, stride: Pair | None, padding: Pair) -> tuple[Shape, ...]:
    """The three settings as checked pairs."""
    sizes, pads = checked_pair(kernel_size, "kernel_size"), checked_pair(padding, "padding", 0)
    if any(2 * pad > size for pad, size in zip(pads, sizes, strict=True)):
        raise ArgumentError(f"padding {pads} is more than half of kernel_size {sizes}")
    return sizes, sizes if stride is None else checked_pair(stride, "stride"), pads


def _check_filters(x: Shape, weight: Shape, groups: int) -> None:
    if len(x) not in (3, 4) or len(weight) != 4 or x[-3] != weight[1] * groups or 0 in weight[2:]:
        raise ShapeError(
            f"conv2d needs [B, C, H, W] and filters [O, C / groups, c, d], not shapes {x} and "
            f"{weight} with groups={groups}"
        )
    if weight[0] % groups:
        raise ShapeError(f"the filters of shape {weight} do not split into {groups} groups")


def _checked_mode(mode: str) -> str:
    name = str(mode).lower().replace("-", "_").replace("centred", "centered")
    if name not in _MODES:
        raise ArgumentError(f"there is no mode {mode!r:.40}: choose from {', '.join(_MODES)}")
    return name


def _image_size(x: Tensor, op: str) -> Shape:
    if x.ndim < 2:
        raise ShapeError(f"{op} needs [..., height, width], not shape {x.shape}")
    return x.shape[-2:]


def _lines_of(x: Tensor, walks: Sequence[Walk]) -> list[Indices]:
    """The rows, then the columns, that each stop reads. Some may lie outside the image."""
    checked_shape([*x.shape[:-2], *(n for walk in walks for n in (walk.stops, walk.size))])
    return [walk.line() for walk in walks]


def _pooled_lines(x: Tensor, size: Pair, stride: Pair | None, padding: Pair) -> list[Indices]:
    sizes, strides, pads = pooling_window(size, stride, padding)
    if 0 in _image_size(x, "pooling"):
        raise ShapeError(f"shape {x.shape} has no pixels to pool")
    return _lines_of(x, _padded_walks(x, sizes, strides, [(pad, pad) for pad in pads], (1, 1)))


def _padded_walks(
    x: Tensor, sizes: Shape, strides: Shape, margins: Margins, dilations: Shape
) -> list[Walk]:
    walks = []
    axes = zip(x.shape[-2:], sizes, strides, margins, dilations, strict=True)
    for length, size, stride, (before, after), dilation in axes:
        padded = before + length + after
        if (stops := count_stops(padded, size, stride, dilation)) < 1:
            raise ShapeError(
                f"a window of {sizes} does not fit in shape {x.shape}: "
                f"it spans {reach(size, dilation)} pixels of {padded}, padding included"
            )
        walks.append(Walk(stops, size, stride, before, dilation))
    return walks
