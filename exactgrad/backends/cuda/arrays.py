"""An array in the device's memory. Views are worked out here, so CuPy's own kernels never run."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exactgrad.backends.arrays import Shape
from exactgrad.backends.axes import axes_of, row_major, view_strides
from exactgrad.backends.cuda.driver import Buffer
from exactgrad.backends.cuda.launch import launch_map
from exactgrad.backends.trace import trace


class DeviceArray:
    """Binary32 elements, with numpy's views. Strides and the offset count bytes."""

    __slots__ = ("buffer", "offset", "shape", "strides")
    dtype = np.dtype(np.float32)

    def __init__(self, buffer: Buffer, shape: Shape, strides: Shape, offset: int = 0) -> None:
        self.buffer = buffer
        self.shape = shape
        self.strides = strides
        self.offset = offset

    @classmethod
    def empty(cls, shape: Shape) -> DeviceArray:
        return cls(Buffer(prod(shape) * cls.dtype.itemsize), *row_major(shape))

    @classmethod
    def holding(cls, host: NDArray[Any]) -> DeviceArray:
        """The axes keep their order in memory, and what is broadcast is sent once."""
        once = host[*(slice(None, None if stride else 1) for stride in host.strides), ...]
        order = sorted(range(host.ndim), key=lambda axis: -abs(host.strides[axis]))
        dense = once.transpose(order)
        array = cls(Buffer.holding(dense), *row_major(dense.shape))
        return array.transpose(np.argsort(order).tolist()).broadcast_to(host.shape)

    @property
    def address(self) -> int:
        return self.buffer.address + self.offset

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def get(self) -> NDArray[Any]:
        """A copy on the host."""
        dense = self.dense()
        return dense.buffer.read(self.shape, self.dtype, dense.offset)

    def dense(self) -> DeviceArray:
        """Itself if it is row-major, or else a copy that is."""
        axes = axes_of(self.shape, [(self.shape, self.strides), row_major(self.shape)])
        return self if all(len(set(axis.strides)) == 1 for axis in axes) else self.copy()

    def copy(self) -> DeviceArray:
        result = DeviceArray.empty(self.shape)
        copy_into(result, self)
        return result

    def _view(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> DeviceArray:
        return DeviceArray(self.buffer, tuple(shape), tuple(strides), self.offset + shift)

    def broadcast_to(self, shape: Shape) -> DeviceArray:
        axes = axes_of(shape, [(self.shape, self.strides)])
        return self._view(shape, [axis.strides[0] for axis in axes])

    def transpose(self, axes: Sequence[int]) -> DeviceArray:
        return self._view([self.shape[i] for i in axes], [self.strides[i] for i in axes])

    def swapaxes(self, first: int, second: int) -> DeviceArray:
        axes = list(range(self.ndim))
        axes[first], axes[second] = axes[second], axes[first]
        return self.transpose(axes)

    def reshape(self, *sizes: Any) -> DeviceArray:
        shape: Shape = self._stand_in().reshape(*sizes).shape
        strides = view_strides((self.shape, self.strides), shape)
        return self.copy().reshape(shape) if strides is None else self._view(shape, strides)

    def __getitem__(self, index: Any) -> DeviceArray:
        """By integers, slices, None and `...`."""
        parts = list(index) if isinstance(index, tuple) else [index]
        shape: Shape = self._stand_in()[index].shape
        axes, strides, shift = list(zip(self.shape, self.strides, strict=True)), [], 0
        skipped = self.ndim - sum(part is not None and part is not ... for part in parts)
        for part in parts if any(part is ... for part in parts) else [*parts, ...]:
            if part is None:
                strides.append(0)
            elif part is ...:
                strides += [axes.pop(0)[1] for _ in range(skipped)]
            elif isinstance(part, slice):
                size, stride = axes.pop(0)
                first, _, step = part.indices(size)
                strides.append(stride * step)
                shift += stride * first
            else:
                size, stride = axes.pop(0)
                shift += stride * (operator.index(part) % size)
        return self._view(shape, strides, shift)

    def _stand_in(self) -> NDArray[Any]:
        """A numpy array of this shape in one byte, which gives numpy's shapes and errors."""
        return np.ndarray(self.shape, np.uint8, b"\0", 0, (0,) * self.ndim)


def copy_into(destination: DeviceArray, source: DeviceArray) -> None:
    launch_map(trace(lambda x: x, 1), [destination, source], None)
