"""The element types that kernels cover, and the conversions between all types.

A kernel's operands are widened exactly to the type that it computes in, and each result is rounded
once. PyTorch's own conversions will not do: some round twice, and each CPU has its own NaN and its
own integer for a float that is out of range.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import replace
from functools import cache, reduce
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from exactgrad.backends.backend import Backend
from exactgrad.backends.orders import TensorCoreOrder
from exactgrad.backends.selection import current_backend
from exactgrad.errors import NotCoveredError
from exactgrad.scopes import setting
from exactgrad.softfloat.formats import BFLOAT16, BINARY16, narrow_name
from exactgrad.torch.memory import is_dense

_Host: TypeAlias = NDArray[Any]
_widened_from: ContextVar[torch.dtype | None] = ContextVar("widened from", default=None)

# Each covered type, and the one that its kernels compute in.
COMPUTED_IN = {
    torch.float32: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float16: torch.float32,
    torch.float64: torch.float64,
}
HALF_FORMATS = {torch.bfloat16: BFLOAT16, torch.float16: BINARY16}
_NUMPY_FLOATS: dict[torch.dtype, np.dtype[Any]] = {
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
}
TORCH_FLOATS = {theirs: dtype for dtype, theirs in _NUMPY_FLOATS.items()}


def backend_for(dtype: torch.dtype) -> Backend:
    """The backend whose arrays have the type `COMPUTED_IN[dtype]`."""
    return current_backend().binary64 if dtype is torch.float64 else current_backend()


def backend_for_products(dtype: torch.dtype, operands: Iterable[torch.Tensor]) -> Backend:
    """Under `mma:CHIP`, the call's own type names the format of its products."""
    be = backend_for(dtype)
    if not isinstance(be.order, TensorCoreOrder) or be.order.format is not None:
        return be
    own = _widened_from.get() or _first_float(operands)
    return _on_tensor_cores(be, be.order, own) if own in HALF_FORMATS else be.scalar_cores


def widened_from(operands: Iterable[torch.Tensor]) -> AbstractContextManager[None]:
    """For a kernel that calls others on float32 copies: their products keep its type."""
    return setting(_widened_from, _widened_from.get() or _first_float(operands))


def _first_float(operands: Iterable[torch.Tensor]) -> torch.dtype | None:
    """Not their promoted type: attention's backward pass also takes a float32 log-sum-exp."""
    return next((x.dtype for x in operands if is_float(x.dtype)), None)


@cache
def _on_tensor_cores(be: Backend, order: TensorCoreOrder, dtype: torch.dtype) -> Backend:
    # A format that the chip lacks is an error only once there is a product.
    format = narrow_name(str(dtype).removeprefix("torch."))
    return Backend(be.kernels, replace(order, format=format), be.numerics)


def why_not_covered(dtype: torch.dtype) -> str:
    return f"it computes in {str(dtype).removeprefix('torch.')}, which is not covered"


def is_float(dtype: Any) -> bool:
    return isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex)


def is_narrow(dtype: torch.dtype) -> bool:
    return bool(dtype.is_floating_point and dtype.itemsize < 4)


def promoted(tensors: Iterable[torch.Tensor]) -> torch.dtype | None:
    """Of the floats, if any. PyTorch's rule: tensors with axes outrank those without."""
    floats = [x for x in tensors if is_float(x.dtype)]
    if any(x.is_complex() for x in floats):
        return torch.complex64
    dtypes = {x.dtype for x in floats if x.ndim} or {x.dtype for x in floats}
    return reduce(torch.promote_types, dtypes) if dtypes else None


def converted(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`x.to(dtype)`, with the same bits on every machine. Call it with the mode off."""
    if x.dtype is dtype:
        return x
    if dtype is torch.complex32 and x.dtype in (torch.float64, torch.complex128):
        raise NotCoveredError(why_not_covered(dtype))
    is_plain = (
        dtype is torch.bool or dtype.is_complex or not (is_float(x.dtype) or is_narrow(dtype))
    )
    if is_plain or not x.numel() or x._is_zerotensor():
        return x.to(dtype)
    if x.is_complex():
        return converted(x.real.clone(), dtype)
    if not is_dense(x):
        x = x.clone()
    flat = values_of(x.as_strided((x.numel(),), (1,)))
    return tensor_of(flat, dtype).as_strided(x.shape, x.stride())


def values_of(x: torch.Tensor) -> _Host:
    """A numpy array, in the same memory unless x is narrow: then it is widened to float32."""
    if (fmt := HALF_FORMATS.get(x.dtype)) is not None:
        halves = x.resolve_neg().view(torch.uint16).numpy()
        return _in_same_layout(lambda flat: current_backend().kernels.widen(flat, fmt), halves)
    values: _Host = (x.float() if is_narrow(x.dtype) else x).numpy(force=True)
    return values


def tensor_of(values: _Host, dtype: torch.dtype) -> torch.Tensor:
    """A new tensor of the values, each rounded once. Its axes have the same order in memory."""
    if (fmt := HALF_FORMATS.get(dtype)) is not None:
        narrow = current_backend().kernels.narrow
        halves = _in_same_layout(lambda flat: narrow(flat, fmt), rounded_to_odd(values))
        return torch.from_numpy(halves).view(dtype)
    if not dtype.is_floating_point:
        return _integers(values, dtype)
    if dtype not in _NUMPY_FLOATS:  # 8 bits, to which PyTorch rounds in software
        return tensor_of(rounded_to_odd(values), torch.float32).to(dtype)
    with np.errstate(all="ignore"):
        floats = values.astype(_NUMPY_FLOATS[dtype])
    floats[np.isnan(floats)] = np.nan
    return torch.from_numpy(floats)


def rounded_to_odd(values: _Host) -> _Host:
    """As float32, cut toward zero with the last bit set if that lost anything.

    Rounding those to a narrower type gives what rounding the values themselves would.
    """
    if values.dtype == np.float32:
        return values
    if values.dtype.kind in "iu" and values.itemsize == 8:  # first to what binary64 holds
        odd = values >> 11 << 11 | (values & 0x7FF != 0).astype(values.dtype) << 11
        values = np.where((values >= 1 << 53) | (values <= -(1 << 53)), odd, values)
    wide = values.astype(np.float64, copy=False)
    with np.errstate(all="ignore"):
        floats = wide.astype(np.float32)
        is_inexact, is_too_large = floats != wide, np.abs(floats) > np.abs(wide)
    bits = floats.view(np.uint32)
    bits -= is_too_large
    bits |= is_inexact
    return floats


def _integers(floats: _Host, dtype: torch.dtype) -> torch.Tensor:
    """Cut toward zero. NaN is 0, and what is out of range becomes the nearer end.

    Types of 8 and 16 bits keep the low bits of the int64, as PyTorch's uint8 does.
    """
    limits = np.iinfo(str(dtype if dtype.itemsize >= 4 else torch.int64).removeprefix("torch."))
    with np.errstate(all="ignore"):
        is_above, is_below = floats >= float(limits.max + 1), floats < float(limits.min)
        whole = np.where(is_above | is_below | np.isnan(floats), 0, floats).astype(limits.dtype)
    whole[is_above], whole[is_below] = limits.max, limits.min
    return torch.from_numpy(whole).to(dtype)


def _in_same_layout(convert: Callable[[_Host], _Host], array: _Host) -> _Host:
    """`convert` takes a flat array. What is broadcast is converted once, and gaps are closed."""
    if array.flags.c_contiguous:
        return convert(array.reshape(-1)).reshape(array.shape)
    if array.flags.f_contiguous:
        return _in_same_layout(convert, array.T).T
    once = array[tuple(slice(None if stride else 1) for stride in array.strides)]
    order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    dense = _in_same_layout(convert, np.ascontiguousarray(once.transpose(order)))
    result = dense.transpose([order.index(axis) for axis in range(array.ndim)])
    return result if result.shape == array.shape else np.broadcast_to(result, array.shape)
