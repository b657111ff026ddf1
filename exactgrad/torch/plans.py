"""Plans a call once for its signature, so that later ones skip the checks and the Python.

A signature is the operator, the backend, each tensor's type and layout, and the other arguments.
A call is planned only after one with its signature has gone the long way and succeeded.
"""

import struct
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cpu

from exactgrad.backends import fpstate
from exactgrad.backends.axes import FLOAT_BYTES, Layout
from exactgrad.backends.backend import Backend, call_observers
from exactgrad.backends.orders import TensorCoreOrder
from exactgrad.backends.selection import current_backend
from exactgrad.backends.threads import get_num_threads
from exactgrad.torch.arrays import in_order, memory_order
from exactgrad.torch.cpu_state import GRAIN, without_team
from exactgrad.torch.kernels.table import KERNELS, Operator, Ordered
from exactgrad.torch.passthrough import unguarded
from exactgrad.torch.replacement import run_kernel
from exactgrad.torch.schemas import (
    Args,
    Kwargs,
    by_name,
    functional_form,
    out_names,
    tensors_in,
    without_options,
)

# Gets a call's arguments, and its addresses and numbers. It gives None to decline the call.
_Run: TypeAlias = Callable[[Args, Kwargs, list[Any]], Any]


class Plan(NamedTuple):
    run: _Run
    is_replacement: bool
    held: int = 0  # bytes of constants, such as a convolution's ids


_MAX_PLANS, _MAX_HELD = 1 << 13, 64 << 20
_LARGEST_RESULT = 2 << 20  # bytes; the backend's own buffers serve a larger one better
_CALLS_BEFORE_PLANNING = 2  # recording costs as much as some dozens of calls

_PLAIN = frozenset({int, bool, str, type(None), torch.dtype, torch.memory_format, torch.layout})
_TENSORS = (Tensor, torch.nn.Parameter)
_bits_of = struct.Struct("d").pack
_float32s = partial(repeat, torch.float32)

plans: dict[Hashable, Plan] = {}
_calls: dict[Hashable, int] = {}


class Traits:
    """What an operator's signatures hold."""

    def __init__(self, operator: Operator, is_direct: bool) -> None:
        self.operator = operator
        self.direct = operator._op if is_direct else None  # if no call needs a look
        kernel = KERNELS.get(functional_form(operator))
        # A number such as a learning rate is then an operand, and one plan serves all its values.
        self.takes_numbers = kernel is not None and kernel.style == "elementwise"
        self.context = kernel.context if kernel else None

    def signature(self, args: Args, kwargs: Kwargs, values: list[Any]) -> Hashable:
        """None if there can be no plan. The call's addresses and numbers go into `values`."""
        if call_observers():
            return None
        parts = [self, current_backend(), get_num_threads(), self.context and self.context()]
        if kwargs:
            parts += kwargs
            args = (*args, *kwargs.values())
        try:
            return tuple(parts) if _describe(args, parts, values, self.takes_numbers) else None
        except RuntimeError:  # a sparse or nested tensor has no strides or no address
            return None


def _describe(
    args: Iterable[Any], parts: list[Any], values: list[Any], takes_numbers: bool
) -> bool:
    for x in args:
        kind = type(x)
        if kind in _TENSORS:
            if not (address := x.data_ptr()) or not x.is_cpu or x.is_neg():
                return False
            parts += x.dtype, x.shape, x.stride()
            values.append(address)
        elif kind is float:
            if takes_numbers and x != 0 and x != 1:
                parts.append(float)
                values.append(x)
            else:
                parts.append(_bits_of(x))
        elif kind in _PLAIN:
            parts += kind, x
        elif kind is list:
            parts += list, len(x)
            if not _describe(x, parts, values, False):
                return False
        else:
            return False
    return True


def note_call(signature: Hashable, make_plan: Callable[..., Plan | None], *call: Any) -> None:
    if signature is None or fpstate.fault():  # in which a recording would keep wrong constants
        return
    if len(_calls) >= _MAX_PLANS:
        forget_plans()
    _calls[signature] = count = _calls.get(signature, 0) + 1
    if count == _CALLS_BEFORE_PLANNING and (plan := make_plan(*call)):
        if sum(other.held for other in plans.copy().values()) > _MAX_HELD:
            forget_plans()
        plans[signature] = plan


def forget_plans() -> None:
    plans.clear()
    _calls.clear()


def plan_passing(traits: Traits, args: Args, kwargs: Kwargs, result: Any) -> Plan | None:
    call, fault = traits.operator._op, unguarded(traits.operator, args, kwargs)
    if fault is None or result is None or functional_form(traits.operator):
        return None

    def run(args: Args, kwargs: Kwargs, values: list[Any]) -> Any:
        return None if fault() else call(*args, **kwargs)

    is_small = all(x.numel() < GRAIN for x in tensors_in([args, result]))
    return Plan(run if is_small and fault is fpstate.fault else partial(without_team, run), False)


def plan_replacement(traits: Traits, args: Args, kwargs: Kwargs, result: Any) -> Plan | None:
    """For float32 on `native`: the call's kernels, recorded. `result` shows the layouts wanted."""
    operator, be = traits.operator, current_backend()
    kernel = KERNELS.get(functional_form(operator))
    if kernel is None or kernel.style not in ("arrays", "elementwise") or kernel.when:
        return None
    is_native = type(be) is Backend and be.name == "native"
    if not is_native or isinstance(be.order, TensorCoreOrder) or out_names(operator):
        return None
    if not any(True for _ in tensors_in(args)):  # a factory's type is the default of the moment
        return None
    dtypes = {x.dtype for x in tensors_in([args, list(kwargs.values()), result])}
    floats = {dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex}
    if floats != {torch.float32} or by_name(operator, args, kwargs).get("dtype"):
        return None
    made = () if operator not in KERNELS else tensors_in([result])  # in place, it makes none
    if dtypes == floats and all(0 < x.nbytes <= _LARGEST_RESULT for x in made):
        with suppress(Exception):  # the long way has worked, so this is only a blank that was read
            return _recorded(traits, be, args, kwargs, result)
    if kernel.style == "arrays" and operator in KERNELS and not kernel.updates:
        return Plan(partial(without_team, _unchecked, operator, be), True)
    return None


def _unchecked(operator: Operator, be: Backend, args: Args, kwargs: Kwargs, values: Any) -> Any:
    """A kernel that reads values, such as ids, still needs its Python."""
    if not fpstate.fault():
        with suppress(Exception):  # the long way words the error
            return run_kernel(KERNELS[operator], be, by_name(operator, args, kwargs), _float32s)
    return None


def _layout(x: Tensor) -> Layout:
    return tuple(x.shape), tuple(stride * FLOAT_BYTES for stride in x.stride())


def _recorded(traits: Traits, be: Backend, args: Args, kwargs: Kwargs, result: Any) -> Plan:
    from exactgrad.backends.native.recorder import Recorder  # which needs llvmlite

    form, recorder = functional_form(traits.operator), Recorder(be.kernels)
    kernel, order = KERNELS[form], None

    def blank(x: Any, takes_numbers: bool = traits.takes_numbers) -> Any:
        """In the order of `_describe`."""
        if isinstance(x, Tensor):
            return recorder.argument(_layout(x))
        if takes_numbers and type(x) is float and x not in (0, 1):
            return recorder.number()
        return [blank(item, False) for item in x] if type(x) is list else x

    with recorder.recording():
        blanks = [blank(x) for x in args], {name: blank(x) for name, x in kwargs.items()}
        named = by_name(form, *blanks)
        operands = without_options(named)
        if kernel.style == "elementwise":
            order = memory_order(list(tensors_in(by_name(form, args, kwargs).values())))
            operands = [in_order(x, order) if hasattr(x, "ndim") else x for x in operands]
        typed = {"dtype": torch.float32} if kernel.typed else {}
        found = kernel.function(Backend(recorder, be.order, be.numerics), *operands, **typed)
        arrays = [x.array if isinstance(x, Ordered) else x for x in _listed(found)]
        if order:
            arrays = [x.transpose([order.index(axis) for axis in range(x.ndim)]) for x in arrays]
        count, is_in_place = len(arrays) - len(kernel.updates), form is not traits.operator
        tensors = [] if is_in_place else _listed(result)
        for x, like in zip(arrays[:count], tensors, strict=not is_in_place):
            if like is not None:
                recorder.give(x, _layout(like))
        updates = zip(kernel.updates, arrays[count:], strict=True)
        for name, x in [(next(iter(named)), arrays[0])] if is_in_place else updates:
            if x is not None:
                recorder.overwrite(named[name], x)
        replay = recorder.finish()
    makers, run = [None if like is None else _maker(like) for like in tensors], replay.run
    if is_in_place:
        return Plan(
            lambda args, kwargs, values: args[0] if run(values) else None, True, replay.held
        )
    if isinstance(result, Tensor):
        return Plan(partial(_give_one, run, makers[0]), True, replay.held)
    return Plan(partial(_give_several, run, makers, type(result)), True, replay.held)


def _listed(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple | list) else [results]


def _maker(like: Tensor) -> Callable[[], Tensor]:
    return partial(_empty_strided_cpu, tuple(like.shape), like.stride(), torch.float32)


def _give_one(run: Any, make: Any, args: Args, kwargs: Kwargs, values: list[Any]) -> Tensor | None:
    values.append((result := make()).data_ptr())
    return result if run(values) else None


def _give_several(
    run: Any, makers: list[Any], kind: type, args: Args, kwargs: Kwargs, values: list[Any]
) -> Any:
    results = [make and make() for make in makers]
    values += [x.data_ptr() for x in results if x is not None]
    return kind(results) if run(values) else None
