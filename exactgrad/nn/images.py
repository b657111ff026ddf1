"""Layers for images, which are [batch, channels, height, width]."""

from exactgrad import ops
from exactgrad.errors import ArgumentError
from exactgrad.nn.layers import projection_parameters
from exactgrad.nn.module import Module
from exactgrad.ops.convolution import Pair, checked_pair, margins_of, pooling_window
from exactgrad.random import Generator
from exactgrad.shapes import flag, whole_number
from exactgrad.tensors import Tensor, TensorLike, as_tensor


class Conv2d(Module):
    """`conv2d`, with filters [out, in / groups, c, d]. They and the bias start as `Linear`'s do."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair | str = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        generator: Generator | None = None,
    ) -> None:
        self.in_channels = whole_number(in_channels, "in_channels", 1)
        self.out_channels = whole_number(out_channels, "out_channels", 1)
        self.kernel_size = checked_pair(kernel_size, "kernel_size")
        self.stride = checked_pair(stride, "stride")
        self.dilation = checked_pair(dilation, "dilation")
        margins_of(padding, self.kernel_size, self.stride, self.dilation)  # refuses a bad one now
        self.padding = padding
        self.groups = whole_number(groups, "groups", 1)
        if in_channels % groups or out_channels % groups:
            raise ArgumentError(
                f"{in_channels} and {out_channels} channels do not split into {groups} groups"
            )
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        self.weight, self.bias = projection_parameters(shape, bias, generator)

    def forward(self, x: TensorLike) -> Tensor:
        settings = self.stride, self.padding, self.dilation, self.groups
        return ops.conv2d(x, self.weight, self.bias, *settings)


class MaxPool2d(Module):
    def __init__(self, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0) -> None:
        self.kernel_size, self.stride, self.padding = pooling_window(kernel_size, stride, padding)

    def forward(self, x: TensorLike) -> Tensor:
        return ops.max_pool2d(x, self.kernel_size, self.stride, self.padding)


class AvgPool2d(Module):
    def __init__(
        self,
        kernel_size: Pair,
        stride: Pair | None = None,
        padding: Pair = 0,
        *,
        count_include_pad: bool = True,
    ) -> None:
        self.kernel_size, self.stride, self.padding = pooling_window(kernel_size, stride, padding)
        self.count_include_pad = flag(count_include_pad, "count_include_pad")

    def forward(self, x: TensorLike) -> Tensor:
        window = self.kernel_size, self.stride, self.padding
        return ops.avg_pool2d(x, *window, count_include_pad=self.count_include_pad)


class Flatten(Module):
    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim = whole_number(start_dim, "start_dim")
        self.end_dim = whole_number(end_dim, "end_dim")

    def forward(self, x: TensorLike) -> Tensor:
        return as_tensor(x).flatten(self.start_dim, self.end_dim)
