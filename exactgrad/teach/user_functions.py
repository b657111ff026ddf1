"""Calls a user's function in binary32 or at high precision, and leaves no trace on the tape."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import Context
from typing import Any, TypeVar

from exactgrad.backends.arrays import Array
from exactgrad.backends.backend import Backend
from exactgrad.backends.orders import find_order
from exactgrad.backends.precise import PreciseKernels
from exactgrad.backends.selection import (
    current_backend,
    impose,
    use_backend,
    use_numerics,
    use_order,
)
from exactgrad.errors import ArgumentError, ArgumentTypeError, ExactGradError
from exactgrad.ops import concat
from exactgrad.tape import Node
from exactgrad.tensors import Tensor

MAX_ELEMENTS = 4096  # of all inputs together
# Beside a larger value than 2 to this power, a small difference is lost in the noise.
MAX_REACH = 400

_Result = TypeVar("_Result")


def in_binary32(task: Callable[[], _Result]) -> _Result:
    """With the caller's backend and settings, but outside its `no_grad` and unseen by goldens."""
    be = current_backend()

    def run() -> _Result:
        with use_backend(be.name), use_order(be.order.name), use_numerics(be.numerics):
            return task()

    return Context().run(run)


def precisely(
    kernels: PreciseKernels, task: Callable[[], _Result], exact_numbers: bool = False
) -> _Result:
    """For a task that has already run in binary32."""

    def run() -> _Result:
        # Here the plain formulas lose nothing, and a test for hard rows would look like a kink.
        with impose(Backend(kernels, find_order("sequential"), numerics=1), exact_numbers):
            return task()

    try:
        return Context().run(run)
    except ExactGradError:
        raise
    except (TypeError, AttributeError) as error:
        raise ArgumentTypeError(
            f"the function cannot run at high precision ({error}): an operation must compute "
            "with its backend's primitives, not with an array's own operators"
        ) from error


@contextmanager
def as_leaves(tensors: Sequence[Tensor], arrays: Sequence[Array]) -> Iterator[list[Node]]:
    """Make the tensors new leaves with these values for a while, wherever else they are used."""
    saved = [(tensor._array, tensor._node) for tensor in tensors]
    leaves = [Node("leaf", tensor.shape) for tensor in tensors]
    try:
        for tensor, array, leaf in zip(tensors, arrays, leaves, strict=True):
            tensor._array, tensor._node = array, leaf
        yield leaves
    finally:
        for tensor, (array, node) in zip(tensors, saved, strict=True):
            tensor._array, tensor._node = array, node


def one_tensor(result: Any) -> Tensor:
    """A function's result. Several tensors are laid end to end."""
    several = result if isinstance(result, tuple | list) else [result]
    parts = [part for part in several if isinstance(part, Tensor)]
    if not parts:
        raise ArgumentTypeError(f"the function must return a tensor, not {type(result).__name__}")
    return parts[0] if len(parts) == 1 else concat([part.reshape(-1) for part in parts])


def _signature(function: Any) -> inspect.Signature:
    """For a `torch.autograd.Function` or its `apply`, that of `forward` without the context."""
    owner = inspect.unwrap(function)
    owner = getattr(owner, "__self__", owner)
    if not (inspect.isclass(owner) and hasattr(owner, "setup_context")):
        return inspect.signature(function)
    signature = inspect.signature(owner.forward)  # type: ignore[attr-defined]
    has_context = owner.setup_context.__module__.startswith("torch.")
    return signature.replace(parameters=list(signature.parameters.values())[has_context:])


def parameter_names(function: Any, count: int | None = None) -> list[str]:
    """Names for `count` arguments; by default, those of the arguments that the function needs."""
    if not callable(function):
        raise ArgumentTypeError(f"expected a function, not {type(function).__name__}")
    try:
        signature = _signature(function)
    except (TypeError, ValueError):
        return [f"input{i}" for i in range(count or 1)]
    positional = [p for p in signature.parameters.values() if p.kind < p.VAR_POSITIONAL]
    if count is None:
        return [p.name for p in positional if p.default is p.empty]
    try:
        signature.bind(*range(count))
    except TypeError as error:
        raise ArgumentError(f"the function cannot take {count} inputs: {error}") from None
    return [positional[i].name if i < len(positional) else f"input{i}" for i in range(count)]


def elements_text(x: Tensor) -> str:
    """On one line, as an input is typed."""
    return " ".join(repr(x)[7:-1].split())
