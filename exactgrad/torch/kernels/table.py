"""How a kernel file says what it replaces.

Only the functional form is declared. The in-place, `out=` and foreach forms are derived from it.
So are those for bfloat16 and float16: a kernel gets them widened, and its results are rounded.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias, TypeVar

import torch

from exactgrad.backends.arrays import Array
from exactgrad.backends.formula import Formula

Operator: TypeAlias = Any  # one overload, such as aten.add.Tensor
_Function = TypeVar("_Function", bound=Callable[..., Any])

aten = torch.ops.aten


@dataclass(frozen=True)
class Kernel:
    function: Callable[..., Any]
    style: Literal["arrays", "elementwise", "tensors", "random"]
    updates: tuple[str, ...] = ()
    when: Callable[..., bool] | None = None
    floats_integers: bool = False
    keeps_format: bool = False
    unrounded: tuple[int, ...] = ()
    typed: bool = False
    widened: bool = True
    context: Callable[[], Hashable] | None = None


@dataclass(frozen=True)
class Ordered:
    """A result that PyTorch does not lay out row-major. A later `view` relies on that."""

    array: Array
    axes: Sequence[int]  # from the outermost in memory to the innermost


def order_of(x: Array) -> list[int]:
    """That of `torch.empty_like(x)`."""
    axes = list(range(x.ndim))
    return axes if 0 in x.strides else sorted(axes, key=lambda axis: -x.strides[axis])


KERNELS: dict[Operator, Kernel] = {}
# What runs in place of an operator's kernel when a call has complex numbers.
COMPLEX_KERNELS: dict[Operator, Kernel] = {}
# What runs in place of a random operator's kernel under `random="pytorch"`.
FOLLOWERS: dict[Operator, Callable[..., Any]] = {}

_OWN_OPERATORS = torch.library.Library("exactgrad", "DEF")


def own_operator(schema: str) -> Operator:
    """A step that PyTorch has no operator for, so that a rewrite can reach a kernel on arrays."""
    return getattr(torch.ops.exactgrad, _OWN_OPERATORS.define(schema)).default


def complex_kernel(operator: Operator, args: Iterable[Any]) -> Kernel | None:
    kernel = COMPLEX_KERNELS.get(operator)
    return kernel if kernel and any(map(_is_complex, args)) else None


def _is_complex(x: Any) -> bool:
    return isinstance(x, complex) or (isinstance(x, torch.Tensor) and x.is_complex())


def _declaring(operators: tuple[Operator, ...], **traits: Any) -> Callable[[_Function], _Function]:
    def declare(function: _Function) -> _Function:
        for operator in operators:
            assert isinstance(operator, torch._ops.OpOverload), f"{operator} needs an overload"
            assert operator not in KERNELS, f"{operator} is replaced twice"
            KERNELS[operator] = Kernel(function, **traits)
        return function

    return declare


def replaces(
    *operators: Operator,
    updates: tuple[str, ...] = (),
    when: Callable[..., bool] | None = None,
    keeps_format: bool = False,
    unrounded: tuple[int, ...] = (),
) -> Callable[[_Function], _Function]:
    """Declare `kernel(be, *arguments)`, which returns an array or a tuple of arrays and Nones.

    It gets the schema's arguments by position, keyword-only ones too, with defaults filled in and
    without dtype, layout, device, pin_memory and memory_format. A float tensor arrives as a
    backend array, an integer or boolean one as a numpy array. Calls without floats stay PyTorch's.

    Results become contiguous tensors, unless `Ordered`; with `keeps_format`, those of the first
    argument's rank are channels-last if it is. After its results the kernel returns a new value,
    or None, for each argument named in `updates`. `when` gets the same arguments as tensors, and
    may decline a call.

    Float results have the operands' type, but those at the positions `unrounded` keep the type that
    they were computed in. Where the operands' types differ, PyTorch is asked for the results'.

    A kernel refuses with `NotCoveredError(reason)`. If it raises anything else and PyTorch's
    kernel raises too, the user sees PyTorch's error.
    """
    traits = {"updates": updates, "when": when, "keeps_format": keeps_format}
    return _declaring(operators, style="arrays", unrounded=unrounded, **traits)


def elementwise(
    *operators: Operator,
    floats_integers: bool = False,
    typed: bool = False,
    context: Callable[[], Hashable] | None = None,
) -> Callable[[_Function], _Function]:
    """Like `replaces`, but every tensor is promoted to a float and results keep the memory order.

    With `floats_integers`, integer operands give a float, as they do in a division. With
    `typed`, the kernel gets its result's type as `dtype=`, which may then be an integer type.
    Calls are planned by their arguments, so `context` must give all else that the kernel asks.
    """
    traits = {"floats_integers": floats_integers, "typed": typed, "context": context}
    return _declaring(operators, style="elementwise", **traits)


def mapped(formula: Formula, *operators: Operator, floats_integers: bool = False) -> None:
    """Replace element-wise operators whose arguments are just the formula's."""
    elementwise(*operators, floats_integers=floats_integers)(
        lambda be, *operands: be.map(formula, *operands)
    )


def rewrites(
    *operators: Operator, when: Callable[..., bool] | None = None, widened: bool = True
) -> Callable[[_Function], _Function]:
    """Declare a function of the operator's own arguments that calls other PyTorch operations.

    Without `widened` it gets every call, whatever its types, and with the tensors as they are.
    """
    return _declaring(operators, style="tensors", when=when, widened=widened)


def draws(*operators: Operator) -> Callable[[_Function], _Function]:
    """Declare a function of the operator's own arguments that runs with the mode off."""
    return _declaring(operators, style="random")


def follows(*operators: Operator) -> Callable[[_Function], _Function]:
    """Like `draws`, for the same operators' draws from PyTorch's stream."""

    def declare(function: _Function) -> _Function:
        FOLLOWERS.update(dict.fromkeys(operators, function))
        return function

    return declare


def composed(operator: Operator) -> None:
    """Rely on PyTorch's own kernel, which serves every device by calling other operations."""
    cpu = torch._C.DispatchKey.CPU
    if not operator.has_kernel_for_dispatch_key(cpu):
        rewrites(operator)(partial(operator.redispatch, torch._C.DispatchKeySet(cpu)))
