"""Lets PyTorch run an exact operation, and closes the gaps in which even those can differ.

Each guard takes the call's arguments by name, and puts others in their place with which every
machine does the same.
"""

import math
from collections.abc import Callable
from functools import cache, reduce
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, UntypedStorage
from torch.utils._pytree import tree_map_only

from exactgrad.backends import fpstate
from exactgrad.errors import FloatingPointStateError, NotCoveredError
from exactgrad.torch import memory
from exactgrad.torch.coverage import TOTALS, UNKNOWN, is_on_meta, made_unknown_floats, plain_name
from exactgrad.torch.cpu_state import GRAIN, fault_in_threads
from exactgrad.torch.dtypes import converted, is_float, is_narrow, promoted, rounded_to_odd
from exactgrad.torch.kernels.table import Operator, aten
from exactgrad.torch.schemas import (
    Args,
    Kwargs,
    by_name,
    by_position,
    name_of,
    tensors_in,
    written_names,
)

_Named: TypeAlias = dict[str, Any]

_EMPTY = frozenset(
    {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
)
# These write one value, so it does not matter which thread is last.
_FILLING = frozenset({"fill", "zero", "masked_fill", "index_fill"})
# These share even a few hundred elements between threads.
_SEARCHING = frozenset({"searchsorted", "bucketize"})
# The names under which operands are promoted to a common type.
_PROMOTED = frozenset(
    {"self", "other", "element", "elements", "test_element", "test_elements"}
    | {"sorted_sequence", "boundaries"}
)


def pass_on(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    if _keeps_values(operator):
        if plain_name(operator) in ("resize", "resize_as") and args[0].is_cpu:
            return _resize(operator, args, kwargs)
        if plain_name(operator) == "set" and args[1:] and isinstance(args[1], UntypedStorage):
            held = args[1].nbytes()  # which grows if the tensor needs more
            memory.clear(result := operator(*args, **kwargs), held)
            return result
        return operator(*args, **kwargs)
    name, tensors = plain_name(operator), list(tensors_in((*args, *kwargs.values())))
    # Comparisons feel it too.
    if problem := fpstate.fault() or (_is_shared(name, tensors) and fault_in_threads()):
        raise FloatingPointStateError(f"{operator} cannot be exact: {problem}")
    if is_on_meta(tensors, kwargs.get("device")):
        return _on_meta(operator, args, kwargs)
    if name == "_to_copy":
        return _to_copy(operator, args, kwargs)
    if name == "topk":
        return _top_integers(operator, args, kwargs)
    if name == "sort":
        return _sort_integers(operator, args, kwargs)
    if name in TOTALS and name == name_of(operator):  # in place, no other type can be asked for
        dtype = kwargs.get("dtype") or kwargs.get("out", args[0]).dtype
        args = (converted(args[0], dtype) if is_float(args[0].dtype) else args[0], *args[1:])
    if name in _GUARDS or written_names(operator):
        named = by_name(operator, args, kwargs)
        if name in _GUARDS:
            _GUARDS[name](named)
        if written_names(operator):
            _read_before_writing(operator, named, lambda: by_position(named, args, kwargs))
        args, kwargs = by_position(named, args, kwargs)
    result = operator(*args, **kwargs)
    if made_unknown_floats(operator, args, kwargs, result):
        raise NotCoveredError(UNKNOWN)
    if name in _EMPTY and "out" not in kwargs:
        memory.clear(result)
    elif name == "copysign" and is_narrow(result.dtype):  # its vector loop makes its own NaN
        result.masked_fill_(result.isnan(), math.nan)
    return result


def is_direct(operator: Operator) -> bool:
    """Whether every call may go straight to PyTorch."""
    if operator.namespace == "profiler":
        return True
    return _keeps_values(operator) and plain_name(operator) not in ("resize", "resize_as", "set")


def unguarded(operator: Operator, args: Args, kwargs: Kwargs) -> Callable[[], Any] | None:
    """If `pass_on` only checks the threads' state for a call like this one, that check."""
    name, tensors = plain_name(operator), list(tensors_in((*args, *kwargs.values())))
    is_guarded = name in _GUARDS and (
        _GUARDS[name] not in (_join, _promote) or any(is_narrow(x.dtype) for x in tensors)
    )
    is_special = name in (*_EMPTY, *TOTALS, "_to_copy", "topk", "sort", "copysign")
    if is_guarded or is_special or written_names(operator) or _keeps_values(operator):
        return None
    if _is_shared(name, tensors):
        return lambda: fpstate.fault() or fault_in_threads()
    return fpstate.fault


@cache
def _keeps_values(operator: Operator) -> bool:
    return operator.namespace == "aten" and (
        operator.is_view or torch.Tag.inplace_view in operator.tags
    )


def _on_meta(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """PyTorch lets a product with a meta weight return whatever was in memory."""
    result = operator(*args, **kwargs)
    if any(is_float(x.dtype) and not x.is_meta for x in tensors_in([result])):
        raise NotCoveredError("an operand is on the meta device, so it has no values")
    return result


def _resize(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    if operator is aten.resize_.default:
        return memory.resize(*args, **kwargs)
    if operator is aten.resize_as_.default and not kwargs:
        return memory.resize(args[0], args[1].shape)
    held = args[0].untyped_storage().nbytes()
    memory.clear(result := operator(*args, **kwargs), held)
    return result


def _is_shared(name: str, tensors: list[Tensor]) -> bool:
    """Between threads. Operands that broadcast can make a large loop, so sizes are multiplied."""
    return name in _SEARCHING or math.prod([x.numel() for x in tensors]) >= GRAIN


def _to_copy(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    x = args[0]
    y = x if x.is_meta else converted(x, kwargs.get("dtype") or x.dtype)
    layout = kwargs.get("memory_format") or torch.preserve_format
    is_done = layout is torch.preserve_format and kwargs.get("layout") in (None, torch.strided)
    return y if is_done and y is not x and not kwargs.get("pin_memory") else operator(y, **kwargs)


def _sort_integers(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """Stably, where otherwise the C++ library would order the ties."""
    named = by_name(operator, args, kwargs) | {"stable": True}
    return aten.sort(named.pop("self"), **named)


def _top_integers(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """Ties go to the lower index, where otherwise the C++ library would choose."""
    results = operator(*args, **kwargs)
    x, k, dim, largest, *_ = by_name(operator, args, kwargs).values()
    if x.ndim:
        ranked = x.sort(dim=dim, descending=largest, stable=True)
        for result, whole in zip(results, ranked, strict=True):
            result.copy_(whole.narrow(dim, 0, k))
    return results


# Overlaps


def _read_before_writing(
    operator: Operator, named: _Named, call: Callable[[], tuple[Args, Kwargs]]
) -> None:
    """An operand in the memory that is written is copied first, or threads would race for it."""
    written = written_names(operator)
    targets = list(tensors_in(named[name] for name in written))
    sources = [name for name in named if name not in written]
    for target in targets:
        if not target.is_contiguous() and plain_name(operator) not in _FILLING:
            memory.check_own_overlap(target)
        shared = [x for x in tensors_in(map(named.get, sources)) if memory.may_overlap(x, target)]
        if any(memory.pytorch_sees_overlap(x, target) for x in shared):
            _rehearse(operator, *call(), target)
        for name in sources if shared else ():
            named[name] = tree_map_only(Tensor, Tensor.clone, named[name])


def _rehearse(operator: Operator, args: Args, kwargs: Kwargs, target: Tensor) -> None:
    """Raises PyTorch's error, if this operator is one that refuses an overlap."""
    storage = target.untyped_storage().clone()

    def moved(x: Tensor) -> Tensor:
        if not torch._C._is_alias_of(x, target):
            return x
        return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())

    args, kwargs = tree_map_only(Tensor, moved, (args, kwargs))
    operator(*args, **kwargs)


def _scatter_view(named: _Named) -> None:
    memory.check_distinct(named["size"], named["stride"])
    _assign(named)


# Conversions that an operator makes on its way


def _assign(named: _Named) -> None:
    """The value takes the type of the tensor that it goes into."""
    like = named.get("out", named.get("self"))
    dtype = named.get("dtype") or (torch.get_default_dtype() if like is None else like.dtype)
    for name in named.keys() & {"src", "value", "fill_value", "s"}:
        value = named[name]
        named[name] = (
            converted(value, dtype) if isinstance(value, Tensor) else _number(value, dtype)
        )


def _assign_number(named: _Named) -> None:
    """These read a tensor as a number, and PyTorch checks that it fits."""
    value, dtype = named.get("value"), named["self"].dtype
    if isinstance(value, int | float):
        named["value"] = _number(value, dtype)
    elif isinstance(value, Tensor) and value.ndim == 0 and value.dtype is torch.float64:
        number = _number(value.item(), dtype)
        own = torch.float64 if isinstance(number, float) else torch.int64
        named["value"] = torch.tensor(number, dtype=own, device="cpu")


def _number(value: Any, dtype: torch.dtype) -> Any:
    """One that PyTorch converts to `dtype` as we would, or refuses as it would the value."""
    if type(value) in (int, float) and is_narrow(dtype):
        if value != value:
            return math.nan
        return type(value)(rounded_to_odd(np.array([value]))[0])
    if type(value) is float and dtype in (torch.int64, torch.uint64):
        top = torch.iinfo(dtype).max  # which PyTorch's check rounds up
        return top if value == top + 1 else value
    return value


def _promote(named: _Named) -> None:
    """Widening is exact, so only a narrow common type matters."""
    names = named.keys() & _PROMOTED
    operands = list(tensors_in(map(named.get, names)))
    dtypes = {x.dtype for x in operands}
    if any(map(is_narrow, dtypes)) and is_narrow(dtype := promoted(operands)):
        for name in names:
            value = named[name]
            named[name] = (
                converted(value, dtype) if isinstance(value, Tensor) else _number(value, dtype)
            )


def _join(named: _Named) -> None:
    dtypes = {x.dtype for x in named["tensors"]}
    out = named.get("out")
    if dtypes and (len(dtypes) > 1 or out is not None):
        dtype = reduce(torch.promote_types, dtypes) if out is None else out.dtype
        if is_narrow(dtype) and not any(own.is_complex for own in dtypes):
            named["tensors"] = [converted(x, dtype) for x in named["tensors"]]


def _copy_sign(named: _Named) -> None:
    _promote(named)
    if "out" in named and is_float(named["self"].dtype) and is_narrow(named["out"].dtype):
        named["self"] = converted(named["self"], named["out"].dtype)


# Indices that come twice. All get the value of the last in row-major order, so no race matters.


def _index_copy(named: _Named) -> None:
    index, source, dim = named["index"], named["source"], named["dim"]
    fits = -source.ndim <= dim < source.ndim and index.shape == (source.shape[dim],)
    if fits and (last := _last_of_equals(index.numpy())) is not None:
        named["source"] = source.index_select(dim, last)


def _index_put(named: _Named) -> None:
    x, values = named["self"], named["values"]
    if named["accumulate"] or values.numel() <= 1:
        return
    given = [at for at in named["indices"] if at is not None]
    if all(map(_is_mask, given)):
        return
    try:
        axes, keys = _advanced_index(x.shape, named["indices"])
        if (last := _last_of_equals(keys.reshape(-1))) is None:
            return
        # As in numpy, the indices' axes come first unless those that they index are adjacent.
        others = [size for axis, size in enumerate(x.shape) if axis not in axes]
        place = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
        shape = (*others[:place], *keys.shape, *others[place:])
        spread = values.expand(*[1] * (values.ndim - len(shape)), *shape).reshape(shape)
    except (IndexError, ValueError, RuntimeError, TypeError):
        return  # the call is wrong, and PyTorch says how
    rows = spread.flatten(place, place + keys.ndim - 1)
    named["values"] = rows.index_select(place, last).reshape(shape)


def _is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _advanced_index(shape: Args, indices: Args) -> tuple[list[int], Any]:
    """The indexed axes, and the row-major position among them that each index names."""
    each: list[Any] = []
    for at in indices:
        each += [at] if at is None or not _is_mask(at) else at.nonzero().unbind(1)
    axes = [axis for axis, at in enumerate(each) if at is not None]
    sizes = [shape[axis] for axis in axes]
    return axes, np.asarray(np.ravel_multi_index([each[i].numpy() for i in axes], sizes, "wrap"))


def _last_of_equals(keys: Any) -> Tensor | None:
    """For each key the position of its last equal; None if all are distinct."""
    distinct, from_end, which = np.unique(keys[::-1], return_index=True, return_inverse=True)
    if len(distinct) == len(keys):
        return None
    return torch.from_numpy(len(keys) - 1 - from_end[which[::-1]])


_GUARDS: dict[str, Callable[[_Named], None]] = {
    name: guard
    for guard, names in {
        _assign: "copy fill full full_like new_full scalar_tensor constant_pad_nd "
        "select_scatter slice_scatter diagonal_scatter",
        _assign_number: "masked_fill index_fill scatter",
        _scatter_view: "as_strided_scatter",
        _promote: "eq ne lt le gt ge equal isin where logical_and logical_or logical_xor "
        "searchsorted bucketize",
        _join: "cat stack _stack block_diag",
        _copy_sign: "copysign",
        _index_copy: "index_copy",
        _index_put: "index_put _index_put_impl _unsafe_index_put",
    }.items()
    for name in names.split()
}
