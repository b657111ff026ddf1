"""Where a tensor's elements lie: gaps, overlaps, and memory that nobody has written to."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from exactgrad.errors import NotCoveredError

# We refuse the writes that PyTorch refuses, so that a script that runs here runs there too.
_OVERLAP = (
    "unsupported operation: {} to a single memory location. "
    "Please clone() the tensor before performing the operation."
)


def is_dense(x: torch.Tensor) -> bool:
    """Without gaps or overlaps, in any order of axes."""
    if x.is_contiguous():
        return True
    span = 1
    for stride, size in _axes(x.shape, x.stride()):
        if stride != span:
            return False
        span *= size
    return True


def _axes(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """Strides and sizes, from the innermost out."""
    return sorted((stride, size) for stride, size in zip(strides, shape, strict=True) if size > 1)


def may_overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """By addresses, since two storages can share an array of numpy's."""
    first, second = a.untyped_storage(), b.untyped_storage()
    if not -first.nbytes() < first.data_ptr() - second.data_ptr() < second.nbytes():
        return False
    return bool(a.numel() and b.numel() and -_span(a) < a.data_ptr() - b.data_ptr() < _span(b))


def _span(x: torch.Tensor) -> int:
    last = sum(stride * (size - 1) for stride, size in _axes(x.shape, x.stride()))
    return int((last + 1) * x.element_size())


def pytorch_sees_overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """It judges only tensors without gaps, and in one storage."""
    return bool(torch._C._is_alias_of(a, b) and is_dense(a) and is_dense(b) and may_overlap(a, b))


def check_partial_overlap(target: torch.Tensor, operands: Sequence[Any]) -> None:
    for x in operands:
        if x is target or not isinstance(x, torch.Tensor) or not pytorch_sees_overlap(x, target):
            continue
        if len({(y.data_ptr(), y.nbytes, y.stride()) for y in (x, target)}) > 1:
            elements = "some elements of the input tensor and the written-to tensor refer"
            raise RuntimeError(_OVERLAP.format(elements))


def check_own_overlap(target: torch.Tensor) -> None:
    if target.is_contiguous():
        return
    if torch._debug_has_internal_overlap(target) == 1:
        raise RuntimeError(_OVERLAP.format("more than one element of the written-to tensor refers"))
    check_distinct(target.shape, target.stride())


def check_distinct(shape: Sequence[int], strides: Sequence[int]) -> None:
    """Refuses a write to elements that share an address, for which threads would race."""
    axes, span = _axes(shape, strides), 1
    for stride, size in axes if 0 not in shape else ():
        if stride < span:
            offsets = sum(np.ix_(*(np.arange(size) * stride for stride, size in axes)))
            if np.unique(offsets).size < np.size(offsets):
                raise NotCoveredError("it writes to elements that share their memory")
            return
        span += stride * (size - 1)


def clear(x: torch.Tensor, start: int = 0) -> None:
    """Zeroes the storage from this byte on, unless PyTorch has been asked to fill it."""
    is_filled = torch.are_deterministic_algorithms_enabled()
    if x.is_cpu and not (is_filled and torch._C._get_deterministic_fill_uninitialized_memory()):
        storage = x.untyped_storage()
        if storage.nbytes() > start:
            ctypes.memset(storage.data_ptr() + start, 0, storage.nbytes() - start)


def resize(tensor: torch.Tensor, shape: Sequence[int], **options: Any) -> torch.Tensor:
    """`resize_`, also for memory that numpy has seen, which PyTorch will not move."""
    storage = tensor.untyped_storage()
    held = storage.nbytes()
    needed = (tensor.storage_offset() + torch.Size(shape).numel()) * tensor.element_size()
    if needed > held and not storage.resizable():
        # Within the storage, so that its other views follow. numpy's may still read the old memory.
        storage._swap_data_ptr_(old := storage.clone())
        vars(storage).setdefault("outgrown", []).append(old)
    clear(tensor.resize_(shape, **options), held)
    return tensor
