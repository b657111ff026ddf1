"""Runs our kernel in whichever form it was called: plain, in place, with `out=` or foreach.

Here too a narrow call becomes a float32 one, whose results are rounded once.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeAlias

import torch
from torch.utils._pytree import tree_leaves, tree_map

from exactgrad.backends import fpstate
from exactgrad.backends.backend import Backend
from exactgrad.errors import NotCoveredError
from exactgrad.torch.arrays import (
    as_argument,
    as_tensor,
    in_format_of,
    in_order,
    memory_order,
    overwrite,
)
from exactgrad.torch.coverage import result_type
from exactgrad.torch.cpu_state import default_state
from exactgrad.torch.dtypes import (
    COMPUTED_IN,
    backend_for,
    backend_for_products,
    converted,
    is_float,
    widened_from,
)
from exactgrad.torch.kernels.table import (
    FOLLOWERS,
    KERNELS,
    Kernel,
    Operator,
    Ordered,
    aten,
    complex_kernel,
)
from exactgrad.torch.memory import check_own_overlap, check_partial_overlap, resize
from exactgrad.torch.schemas import (
    Args,
    Kwargs,
    by_name,
    by_position,
    functional_form,
    map_tensors,
    name_of,
    tensors_in,
    without_options,
    without_outs,
    written_names,
)
from exactgrad.torch.streams import follows_pytorch

_Inside: TypeAlias = Callable[[], AbstractContextManager[Any]]

# The types of PyTorch's results, by the operator and what `_signature` keeps of its arguments.
_mixed_types: dict[Any, list[torch.dtype | None]] = {}

# The foreach operations whose plain form has another name.
_PLAIN_NAMES = {
    "norm": "linalg_vector_norm",
    "maximum": "clamp_min",
    "maximum_": "clamp_min_",
    "minimum": "clamp_max",
    "minimum_": "clamp_max_",
}


def run_replacement(operator: Operator, args: Args, kwargs: Kwargs, inside: _Inside) -> Any:
    """`inside()` turns the mode back on, for a replacement that calls other operations."""
    if fpstate.fault():
        with default_state():
            return run_replacement(operator, args, kwargs, inside)
    form = functional_form(operator)
    kernel, (kwargs, outs) = KERNELS[form], without_outs(operator, args, kwargs)
    if on_parts := complex_kernel(form, args):
        with inside():
            result = on_parts.function(*args, **kwargs)
    elif kernel.style == "random" and follows_pytorch() and form in FOLLOWERS:
        if not all(out.is_contiguous() for out in outs):
            raise NotCoveredError('under random="pytorch" its out= must be contiguous')
        result = FOLLOWERS[form](*args, **kwargs)
    elif kernel.style == "random":
        result = kernel.function(*args, **kwargs)
    elif kernel.style == "tensors":
        result = _on_tensors(form, args, kwargs, inside)
    elif kernel.style == "elementwise":
        _check_mixed_types(form, args, kwargs)
        if form is not operator:
            check_partial_overlap(outs[0] if outs else args[0], args)
        result = _elementwise(kernel, by_name(form, args, kwargs))
    else:
        result = _on_arrays(form, args, kwargs)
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


def _elementwise(kernel: Kernel, named: dict[str, Any]) -> Any:
    dtype, values = result_type(kernel, named), without_options(named)
    order = memory_order([x for x in values if isinstance(x, torch.Tensor)])
    be = backend_for(dtype)
    seen: list[Any] = []
    for place, x in enumerate(values):
        if isinstance(x, torch.Tensor):
            x = as_argument(be, x, seen)
            x = x if x.dtype == be.zero.dtype else be.kernels.adopt(x.astype(be.zero.dtype))
            values[place] = in_order(x, order)
    arrays = kernel.function(be, *values, **({"dtype": dtype} if kernel.typed else {}))
    return _each(lambda array: as_tensor(array, seen, order, dtype), arrays)


def _on_arrays(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    kernel, named = KERNELS[operator], _with_type_asked(by_name(operator, args, kwargs))
    dtype = result_type(kernel, named)
    be = backend_for_products(dtype, tensors_in(named.values()))
    return run_kernel(
        kernel, be, named, partial(_result_types, operator, named, dtype, args, kwargs)
    )


def run_kernel(
    kernel: Kernel, be: Backend, named: Kwargs, types: Callable[[], Iterator[torch.dtype]]
) -> Any:
    """One that takes arrays. `types` gives those of its results, once it has run."""
    values = without_options(named)
    seen: list[Any] = []
    arrays = kernel.function(be, *[as_argument(be, value, seen) for value in values])
    updates = []
    if kernel.updates:
        count = len(arrays) - len(kernel.updates)
        arrays, updates = arrays[:count] if count > 1 else arrays[0], arrays[count:]
    result = _each(lambda array, own: _laid_out(array, seen, own), arrays, types())
    for name, array in zip(kernel.updates, updates, strict=True):
        if array is not None:
            _store(named[name], as_tensor(array, seen))
    if kernel.keeps_format:
        return _each(lambda tensor: in_format_of(values[0], tensor), result)
    return result


def _on_tensors(operator: Operator, args: Args, kwargs: Kwargs, inside: _Inside) -> Any:
    kernel, named = KERNELS[operator], by_name(operator, args, kwargs)
    dtypes = {named.get("dtype"), *(x.dtype for x in tensors_in(named.values()))}
    if not kernel.widened or all(COMPUTED_IN.get(own, own) is own for own in dtypes):
        with inside():
            return kernel.function(*args, **kwargs)
    named = _with_type_asked(named)
    dtype = result_type(kernel, named)
    computed_in = COMPUTED_IN[dtype]
    wide = map_tensors(lambda x: converted(x, computed_in) if is_float(x.dtype) else x, named)
    if named.get("dtype"):
        wide["dtype"] = computed_in
    wide_args, wide_kwargs = by_position(wide, args, kwargs)
    with widened_from(tensors_in(named.values())), inside():
        result = kernel.function(*wide_args, **wide_kwargs)
    result_types = _result_types(operator, named, dtype, args, kwargs)
    written = {}
    for name in written_names(operator):
        for own, x in zip(tensors_in([named[name]]), tensors_in([wide[name]]), strict=True):
            written[id(x)] = own if own is x else _store(own, x)

    def rounded(x: Any, own: torch.dtype) -> Any:
        if id(x) in written:
            return written[id(x)]
        return converted(x, own) if is_float(getattr(x, "dtype", None)) else x

    return _each(rounded, result, result_types)


def _with_type_asked(named: dict[str, Any]) -> dict[str, Any]:
    """`dtype=` converts the first operand before anything else."""
    if (dtype := named.get("dtype")) and isinstance(x := named.get("self"), torch.Tensor):
        return named | {"self": converted(x, dtype)}
    return named


def _result_types(
    operator: Operator, named: Kwargs, dtype: torch.dtype, args: Args, kwargs: Kwargs
) -> Iterator[torch.dtype]:
    """One for each result, and as many more as are wanted."""
    if len({x.dtype for x in tensors_in(named.values()) if is_float(x.dtype)}) <= 1:
        unrounded = KERNELS[operator].unrounded
        return (COMPUTED_IN[dtype] if at in unrounded else dtype for at in itertools.count())
    # Each operator has its own rule for a mixture, or refuses it. Ask PyTorch, once.
    key = (operator, *tree_leaves(tree_map(_signature, list(named.values()))))
    if key not in _mixed_types:
        copies = dict(named)
        for name in written_names(operator):
            copies[name] = map_tensors(torch.clone, named[name])
        args, kwargs = by_position(copies, args, kwargs)
        with torch.random.fork_rng(devices=[]):
            results = tree_leaves(operator(*args, **kwargs))
        _mixed_types[key] = [getattr(x, "dtype", None) for x in results]
    return itertools.chain((own or dtype for own in _mixed_types[key]), itertools.repeat(dtype))


def _signature(value: Any) -> Any:
    """What may decide the type of a result."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.ndim == 0
    return value if isinstance(value, bool | torch.dtype) else type(value)


def _laid_out(result: Any, seen: list[Any], dtype: torch.dtype) -> torch.Tensor:
    if isinstance(result, Ordered):
        return as_tensor(result.array.transpose(result.axes), seen, tuple(result.axes), dtype)
    return as_tensor(result, seen, None, dtype)


def _each(function: Callable[..., Any], result: Any, *others: Iterator[Any]) -> Any:
    """The function of each result but None, and of the next item from each of the `others`."""
    if isinstance(result, tuple | list):
        rows = zip(result, *others, strict=False)
        return type(result)(None if row[0] is None else function(*row) for row in rows)
    return function(result, *map(next, others))


def _check_mixed_types(operator: Operator, args: Args, kwargs: Kwargs) -> None:
    """PyTorch refuses some mixtures, such as subtracting booleans. Ask it, with one element."""
    dtypes = {x.dtype for x in args if isinstance(x, torch.Tensor)}
    if len(dtypes) > 1 or not dtypes <= COMPUTED_IN.keys():
        small = [x.new_ones([1] * x.ndim) if isinstance(x, torch.Tensor) else x for x in args]
        operator(*small, **kwargs)


def _store(target: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    if target.shape != value.shape:
        shapes = f"{list(target.shape)} doesn't match the broadcast shape {list(value.shape)}"
        raise RuntimeError(f"output with shape {shapes}")
    if not torch.can_cast(value.dtype, target.dtype):
        raise RuntimeError(f"result type {value.dtype} can't be cast to {target.dtype}")
    check_own_overlap(target)
    overwrite(target, value)
    return target
