"""`arange` and `linspace`. Like PyTorch's `arange` they work in binary64, but never fused."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from exactgrad.arith import ranges
from exactgrad.backends.arrays import Array
from exactgrad.backends.backend import Backend
from exactgrad.errors import ArgumentError
from exactgrad.torch.arrays import as_argument
from exactgrad.torch.dtypes import tensor_of
from exactgrad.torch.kernels.table import aten, elementwise, rewrites


def _rounded(be: Backend, points: NDArray[np.float64]) -> Array:
    return as_argument(be, torch.from_numpy(points), [])


@elementwise(aten.arange.start_step, aten.arange.start)
def arange(be: Backend, start: float, end: float, step: float = 1) -> Array:
    return _rounded(be, ranges.arange(start, end, step))


@elementwise(aten.arange.default)
def arange_from_zero(be: Backend, end: float) -> Array:
    return arange(be, 0, end)


@elementwise(aten.linspace.default, floats_integers=True, typed=True)
def linspace(be: Backend, start: float, end: float, count: int, *, dtype: torch.dtype) -> Array:
    if count < 0 or dtype is torch.bool:
        raise ArgumentError(f"linspace cannot make {count} points of {dtype}")
    if not dtype.is_floating_point:  # PyTorch checks that the ends fit, and cuts them
        start, end = (torch.scalar_tensor(x, dtype=dtype).item() for x in (start, end))
    points = ranges.linspace(start, end, count)
    return _rounded(be, points) if dtype.is_floating_point else tensor_of(points, dtype).numpy()


@rewrites(
    aten.linspace.Tensor_Tensor,
    aten.linspace.Tensor_Scalar,
    aten.linspace.Scalar_Tensor,
    widened=False,
)
def linspace_of_tensors(start: Any, end: Any, count: int, **options: Any) -> torch.Tensor:
    if any(getattr(x, "ndim", 0) for x in (start, end)):
        raise ArgumentError("the ends of linspace must have no axes")
    ends = (x.item() if isinstance(x, torch.Tensor) else x for x in (start, end))
    return aten.linspace.default(*ends, count, **options)
