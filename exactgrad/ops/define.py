"""How an operation is defined, by the library and by its users alike."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeAlias, overload

from exactgrad.backends.arrays import Array
from exactgrad.backends.backend import Backend
from exactgrad.backends.selection import current_backend
from exactgrad.errors import ArgumentTypeError
from exactgrad.observers import observers
from exactgrad.tape import Node, Rule, is_grad_enabled
from exactgrad.tensors import Tensor, array_of, as_tensor, wrap

_Parameters = ParamSpec("_Parameters")
Result: TypeAlias = tuple[Array, Rule]
Definition: TypeAlias = Callable[Concatenate[Backend, _Parameters], Result]

# The library's own operations by name, so that tests can ask whether each is covered.
OPERATIONS: dict[str, Callable[..., Tensor]] = {}


class Application(NamedTuple):
    """How a node was made, so that its definition can run again on other kinds of array."""

    definition: Callable[..., Result]
    arrays: Sequence[Array]
    args: Sequence[Any]
    settings: Mapping[str, Any]
    value: Array


# While it is set, each new node is entered in it.
applications: ContextVar[dict[Node, Application] | None] = ContextVar("applications", default=None)


@overload
def operation(definition: Definition[_Parameters], /) -> Callable[_Parameters, Tensor]: ...
@overload
def operation(
    *, operands: int
) -> Callable[[Definition[_Parameters]], Callable[_Parameters, Tensor]]: ...
def operation(definition: Any = None, /, *, operands: int | None = None) -> Any:
    """Turn a function of arrays into a differentiable function of tensors.

        @operation
        def square(be, x):
            def backward(g, dx):
                dx.add(lambda g, x: g * (2 * x), g, x)

            return be.map(lambda x: x * x, x), backward

    The definition gets the backend, then its operands as arrays, then any settings unchanged. The
    operands are its first `operands` parameters: by default, those with no default value.
    """
    if definition is None:
        return partial(operation, operands=operands)
    name = definition.__name__.lstrip("_")
    signature = inspect.signature(definition)
    signature = signature.replace(parameters=list(signature.parameters.values())[1:])
    count = _count_operands(signature) if operands is None else operands

    @wraps(definition)
    def run(*args: Any, **settings: Any) -> Tensor:
        if count is not None and len(args) < count:
            bound = signature.bind(*args, **settings)
            args, settings = bound.args, bound.kwargs
        be = current_backend()
        inputs = [as_tensor(operand) for operand in args[:count]]
        arrays = [array_of(tensor, be) for tensor in inputs]
        for observer in observers():
            observer.starting()
        result = definition(be, *arrays, *args[len(inputs) :], **settings)
        if type(result) is not tuple or len(result) != 2 or not callable(result[1]):
            raise ArgumentTypeError(f"{name} must return its value and its backward rule")
        value, rule = result
        sources = [tensor._node for tensor in inputs]
        is_tracked = is_grad_enabled() and any(sources)
        node = Node(name, value.shape, sources, rule, be) if is_tracked else None
        if node is not None and (record := applications.get()) is not None:
            record[node] = Application(definition, arrays, args[len(inputs) :], settings, value)
        for observer in observers():
            observer.forward(name, arrays, value, node)
        return wrap(value, node)

    run.__dict__["__signature__"] = signature.replace(return_annotation="Tensor")
    if is_built_in(definition):
        OPERATIONS[name] = run
    return run


def is_built_in(definition: Callable[..., Any]) -> bool:
    return (definition.__module__ or "").startswith("exactgrad.ops.")


def _count_operands(signature: inspect.Signature) -> int | None:
    """None if the definition takes any number."""
    parameters = signature.parameters.values()
    if any(p.kind is p.VAR_POSITIONAL for p in parameters):
        return None
    return sum(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters)
