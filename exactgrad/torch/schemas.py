"""What an operator's schema says: its arguments, those it writes, and its functional form."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

import torch

from exactgrad.torch.kernels.table import KERNELS, Operator, aten

Args: TypeAlias = Sequence[Any]
Kwargs: TypeAlias = Mapping[str, Any]

_OPTIONS = frozenset({"dtype", "layout", "device", "pin_memory", "memory_format"})


def name_of(operator: Operator) -> str:
    """Such as "add_", without the namespace or the overload."""
    return str(operator.overloadpacket.__name__)


def tensors_in(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    """Through what arguments are made of. PyTorch's `tree_map` takes ten times as long."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {name: map_tensors(function, item) for name, item in value.items()}
    return value


@cache
def _defaults(operator: Operator) -> dict[str, Any]:
    return {x.name: x.default_value for x in operator._schema.arguments}


def by_name(operator: Operator, args: Args, kwargs: Kwargs) -> dict[str, Any]:
    """Every argument, in the schema's order."""
    named = _defaults(operator).copy()
    named.update(zip(named, args, strict=False), **kwargs)
    return named


def by_position(named: Kwargs, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """Undoes `by_name`, with the values that `named` has by now."""
    return list(named.values())[: len(args)], {name: named[name] for name in kwargs}


def without_options(named: Kwargs) -> list[Any]:
    return [value for name, value in named.items() if name not in _OPTIONS]


@cache
def out_names(operator: Operator) -> tuple[str, ...]:
    return tuple(x.name for x in operator._schema.arguments if x.is_out)


@cache
def written_names(operator: Operator) -> tuple[str, ...]:
    """The arguments that a call changes. Batch norm's schema omits its statistics."""
    declared = [x.name for x in operator._schema.arguments if x.is_write]
    kernel = KERNELS.get(functional_form(operator))
    return tuple(dict.fromkeys((*declared, *(kernel.updates if kernel else ()))))


def written(operator: Operator, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
    if not (names := written_names(operator)):
        return []
    named = by_name(operator, args, kwargs)
    return list(tensors_in(named[name] for name in names))


def _inputs(operator: Operator) -> list[str]:
    arguments = operator._schema.arguments
    return [str(x.type) for x in arguments if not x.is_out and x.name not in _OPTIONS]


@cache
def functional_form(operator: Operator) -> Operator | None:
    """The replaced operator of which this one is the plain, the in-place or the `out=` form."""
    if operator in KERNELS:
        return operator
    if operator.namespace != "aten" or not operator._schema.is_mutable:
        return None
    packet = getattr(aten, name_of(operator).removesuffix("_"), None)
    for overload in packet.overloads() if packet else ():
        candidate = getattr(packet, overload)
        if candidate in KERNELS and _inputs(candidate) == _inputs(operator):
            return candidate
    return None


def without_outs(operator: Operator, args: Args, kwargs: Kwargs) -> tuple[Kwargs, list[Any]]:
    """The keywords for the functional form, and the `out=` tensors, which also imply a `dtype`."""
    form = functional_form(operator)
    if form is operator or not (names := out_names(operator)):
        return kwargs, []
    outs = [kwargs[name] for name in names]
    kwargs = {name: value for name, value in kwargs.items() if name not in names}
    if by_name(form, args, kwargs).get("dtype", ...) is None:
        kwargs["dtype"] = outs[0].dtype
    return kwargs, outs
