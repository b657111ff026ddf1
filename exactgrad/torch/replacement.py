"""Runs our kernel in whichever form it was called: plain, in place, with `out=` or foreach."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false as is_dense

from exactgrad.backends.backend import Backend
from exactgrad.backends.selection import current_backend
from exactgrad.errors import NotCoveredError
from exactgrad.torch.arrays import (
    as_argument,
    as_tensor,
    in_format_of,
    memory_order,
    overwrite,
    resize,
)
from exactgrad.torch.kernels.table import KERNELS, Kernel, Operator, Ordered, aten
from exactgrad.torch.schemas import (
    Args,
    Kwargs,
    by_name,
    functional_form,
    name_of,
    out_names,
    without_options,
)

# We refuse the writes that PyTorch refuses, so that a script that runs here runs there too.
_OVERLAP = (
    "unsupported operation: {} to a single memory location. "
    "Please clone() the tensor before performing the operation."
)

# The foreach operations whose plain form has another name.
_PLAIN_NAMES = {
    "norm": "linalg_vector_norm",
    "maximum": "clamp_min",
    "maximum_": "clamp_min_",
    "minimum": "clamp_max",
    "minimum_": "clamp_max_",
}


def run_replacement(
    operator: Operator,
    args: Args,
    kwargs: Kwargs,
    inside: Callable[[], AbstractContextManager[Any]],
) -> Any:
    """`inside()` turns the mode back on, for a replacement that calls other operations."""
    form = functional_form(operator)
    kernel, outs = KERNELS[form], []
    if form is not operator and (names := out_names(operator)):
        outs = [kwargs[name] for name in names]
        kwargs = {name: value for name, value in kwargs.items() if name not in names}
        if "dtype" in by_name(form, (), {}) and "dtype" not in by_name(operator, (), {}):
            kwargs["dtype"] = outs[0].dtype
    if kernel.style == "random":
        result = kernel.function(*args, **kwargs)
    elif kernel.style == "tensors":
        with inside():
            result = kernel.function(*args, **kwargs)
    else:
        if kernel.style == "elementwise":
            _check_mixed_types(form, args, kwargs)
            if form is not operator:
                _check_partial_overlap(outs[0] if outs else args[0], args)
        result = _on_arrays(kernel, by_name(form, args, kwargs))
    if form is operator:
        return result
    if not outs:
        return _store(args[0], result)
    for out, value in zip(outs, result if len(outs) > 1 else [result], strict=True):
        _store(out if out.shape == value.shape else resize(out, value.shape), value)
    return tuple(outs) if len(outs) > 1 else outs[0]


def run_foreach(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """The plain operation, on one tensor of the list after another."""
    name = name_of(operator).removeprefix("_foreach_")
    plain = getattr(aten, _PLAIN_NAMES.get(name, name), None)
    if plain is None or "out" in kwargs:
        raise NotCoveredError("it has no plain form")
    takes_factors = name.startswith(("addcmul", "addcdiv")) and len(args) == 4
    if takes_factors and isinstance(args[3], torch.Tensor):
        args = (*args[:3], args[3].tolist())
    count, *others = {len(x) for x in args if isinstance(x, list | tuple)}
    if others or not count:
        raise RuntimeError("Tensor lists must have the same number of tensors, and at least one")
    results = []
    for place in range(count):
        row = [x[place] if isinstance(x, list | tuple) else x for x in args]
        options = {"value": row.pop()} if takes_factors else kwargs
        results.append(plain(*row, **options))
    return None if name.endswith("_") else results


def _on_arrays(kernel: Kernel, named: dict[str, Any]) -> Any:
    be, values = current_backend(), without_options(named)
    if kernel.style == "elementwise":
        return _elementwise(be, kernel, values)
    if named.get("dtype") is torch.float32 and isinstance(values[0], torch.Tensor):
        values[0] = values[0].float()
    seen: list[Any] = []
    arrays = kernel.function(be, *[as_argument(be, value, seen) for value in values])
    result = _each(lambda array: _laid_out(array, seen), arrays)
    if kernel.updates:
        count = len(result) - len(kernel.updates)
        for name, value in zip(kernel.updates, result[count:], strict=True):
            if value is not None:
                _store(named[name], value)
        result = result[:count] if count > 1 else result[0]
    if kernel.keeps_format:
        return _each(lambda tensor: in_format_of(values[0], tensor), result)
    return result


def _elementwise(be: Backend, kernel: Kernel, values: list[Any]) -> Any:
    order = memory_order([x for x in values if isinstance(x, torch.Tensor)])
    seen: list[Any] = []
    for place, x in enumerate(values):
        if isinstance(x, torch.Tensor):
            x = as_argument(be, x if x.dtype is torch.float32 else x.float(), seen)
            values[place] = x[(None,) * (len(order) - x.ndim)].transpose(order) if order else x
    return _each(lambda array: as_tensor(array, seen, order), kernel.function(be, *values))


def _laid_out(result: Any, seen: list[Any]) -> torch.Tensor:
    if isinstance(result, Ordered):
        return as_tensor(result.array.transpose(result.axes), seen, tuple(result.axes))
    return as_tensor(result, seen)


def _each(function: Callable[[Any], Any], result: Any) -> Any:
    if isinstance(result, tuple | list):
        return type(result)(None if item is None else function(item) for item in result)
    return function(result)


def _check_mixed_types(operator: Operator, args: Args, kwargs: Kwargs) -> None:
    """PyTorch refuses some mixtures, such as subtracting booleans. Ask it, with one element."""
    if not {getattr(x, "dtype", torch.float32) for x in args} <= {torch.float32}:
        small = [x.new_ones([1] * x.ndim) if isinstance(x, torch.Tensor) else x for x in args]
        operator(*small, **kwargs)


def _store(target: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    if target.shape != value.shape:
        shapes = f"{list(target.shape)} doesn't match the broadcast shape {list(value.shape)}"
        raise RuntimeError(f"output with shape {shapes}")
    if not torch.can_cast(value.dtype, target.dtype):
        raise RuntimeError(f"result type {value.dtype} can't be cast to {target.dtype}")
    _check_own_overlap(target)
    overwrite(target, value)
    return target


def _check_own_overlap(target: torch.Tensor) -> None:
    if not target.is_contiguous() and torch._debug_has_internal_overlap(target) == 1:
        raise RuntimeError(_OVERLAP.format("more than one element of the written-to tensor refers"))


def _check_partial_overlap(target: torch.Tensor, operands: Args) -> None:
    for x in operands:
        if x is not target and isinstance(x, torch.Tensor) and _overlap_partly(x, target):
            elements = "some elements of the input tensor and the written-to tensor refer"
            raise RuntimeError(_OVERLAP.format(elements))


def _overlap_partly(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Like PyTorch, this judges only tensors without gaps."""
    if not (torch._C._is_alias_of(a, b) and a.numel() and b.numel()):
        return False
    if not (is_dense(a) and is_dense(b)):
        return False
    if (a.data_ptr(), a.nbytes) == (b.data_ptr(), b.nbytes):
        return bool(a.stride() != b.stride())
    return bool(-a.nbytes < a.data_ptr() - b.data_ptr() < b.nbytes)
