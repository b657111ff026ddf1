"""Between PyTorch's tensors and a backend's arrays, in the same memory wherever that is safe."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch._prims_common import compute_elementwise_output_logical_to_physical_perm

from exactgrad.backends.arrays import Array, Shape, to_host
from exactgrad.backends.backend import Backend
from exactgrad.backends.elements import ELEMENT_TYPES
from exactgrad.torch.cpu_state import GRAIN
from exactgrad.torch.dtypes import HALF_FORMATS, TORCH_FLOATS, converted, tensor_of, values_of

_SMALL = 1 << 12  # below this, `max` takes longer to start than `argmax` to finish
_numpy = torch._C.TensorBase.numpy  # past the hooks with which a script is watched


def host_view(tensor: torch.Tensor) -> NDArray[Any]:
    if tensor.dtype is torch.bfloat16:
        words: NDArray[Any] = _numpy(tensor.resolve_neg().view(torch.uint16))
        return words.view(ELEMENT_TYPES["bfloat16"].dtype)
    view: NDArray[Any] = _numpy(tensor, force=True)
    return view


def as_argument(be: Backend, value: Any, seen: list[NDArray[Any]]) -> Any:
    """The value with its tensors as arrays, which are also appended to `seen`.

    Floats take the backend's type.
    """
    if isinstance(value, torch.Tensor):
        if not value.is_floating_point():
            seen.append(view := host_view(value))
            return view
        if (view := values_of(value)).dtype != be.zero.dtype:
            view = host_view(converted(value, TORCH_FLOATS[be.zero.dtype]))
        seen.append(view)
        return be.kernels.adopt(view)
    if isinstance(value, list | tuple):
        return [as_argument(be, item, seen) for item in value]
    return value


def as_tensor(
    result: Array,
    seen: list[NDArray[Any]],
    order: Shape | None = None,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """A dense tensor that shares no memory with the arrays `seen`, and then joins them.

    The result's axes are the tensor's in `order`, which becomes their order in memory. Floats
    are rounded to `dtype`.
    """
    array = np.asarray(result) if isinstance(result, np.generic) else to_host(result)
    back = order and [order.index(axis) for axis in range(len(order))]
    own = TORCH_FLOATS.get(array.dtype)
    dtype = own and (dtype or own)
    if array.size == 0:
        shape = array.transpose(back).shape if back else array.shape
        return torch.empty(shape, dtype=dtype or getattr(torch, array.dtype.name))
    if dtype is not own:
        rounded = tensor_of(array.ravel(), dtype)
        return rounded.view(array.shape).permute(back) if back else rounded.view(array.shape)
    is_own = array.flags.c_contiguous and array.flags.writeable
    if not is_own or any(np.may_share_memory(array, other) for other in seen):
        array = array.copy()
    if 1 in array.shape:  # numpy lets such an axis have any stride, and PyTorch reads it
        array = array.reshape(-1).reshape(array.shape)
    if own and _has_nan(array):
        array[np.isnan(array)] = np.nan
    seen.append(array)
    return torch.from_numpy(array.transpose(back) if back else array)


def _has_nan(array: NDArray[Any]) -> bool:
    """In one pass and with no temporary, since numpy ranks NaN above everything."""
    top = array.item(array.argmax()) if array.size < _SMALL else array.max()
    return bool(top != top)


def overwrite(target: torch.Tensor, value: torch.Tensor) -> None:
    """Not by `copy_` where that wakes PyTorch's threads, which then spin in the way of ours."""
    value = converted(value, target.dtype)
    if target.numel() < GRAIN or target.is_neg() or target.is_conj() or target.itemsize == 1:
        target.copy_(value)
    elif target.dtype in HALF_FORMATS:
        np.copyto(host_view(target.view(torch.uint16)), host_view(value.view(torch.uint16)))
    else:
        np.copyto(host_view(target), host_view(value))


def memory_order(tensors: Sequence[torch.Tensor]) -> tuple[int, ...] | None:
    """The axes of an element-wise result from the outermost in, or None for row-major order."""
    if all(tensor.is_contiguous() for tensor in tensors):
        return None
    return _memory_order(tuple((tuple(tensor.shape), tensor.stride()) for tensor in tensors))


def in_order(x: Array, order: Shape | None) -> Array:
    """An operand with its axes in a `memory_order`."""
    return x[(None,) * (len(order) - x.ndim)].transpose(order) if order else x


@lru_cache(maxsize=1024)
def _memory_order(layouts: tuple[tuple[Shape, Shape], ...]) -> tuple[int, ...] | None:
    blanks = [torch.empty_strided(shape, strides, device="meta") for shape, strides in layouts]
    spread = torch.broadcast_tensors(*blanks)
    order, _ = compute_elementwise_output_logical_to_physical_perm(*spread)
    return None if order == sorted(order) else tuple(order)


def in_format_of(model: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    if model.ndim == result.ndim == 4 and not model.is_contiguous():
        layout = torch._prims_common.suggest_memory_format(model)
        return result.contiguous(memory_format=layout)
    return result
