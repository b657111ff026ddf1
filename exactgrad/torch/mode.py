"""The dispatch mode: every PyTorch operation is passed on, replaced or refused."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeAlias

import torch
from torch._C._dynamo import eval_frame
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from exactgrad.backends.selection import current_numerics
from exactgrad.errors import BackendError, ExactGradError, NotCoveredError
from exactgrad.scopes import setting
from exactgrad.scripts.hooks import user_line
from exactgrad.torch import unfused_attention
from exactgrad.torch.collectives import group_of, run_collective
from exactgrad.torch.coverage import COMPOSITE, Kind, classify, is_composite
from exactgrad.torch.cpu_state import without_team
from exactgrad.torch.hard_composites import COMPOSITES, Correction
from exactgrad.torch.hard_gradients import GRADIENTS
from exactgrad.torch.kernels.table import Operator, aten
from exactgrad.torch.libraries import library_line
from exactgrad.torch.passthrough import is_direct, pass_on
from exactgrad.torch.plans import Traits, note_call, plan_passing, plan_replacement, plans
from exactgrad.torch.replacement import run_foreach, run_replacement
from exactgrad.torch.schemas import (
    Args,
    Kwargs,
    by_name,
    by_position,
    functional_form,
    map_tensors,
    tensors_in,
    written,
    written_names,
)
from exactgrad.torch.streams import use_stream

# Gets the operator, its arguments, and what it returned; see `outputs`.
Observer: TypeAlias = Callable[[Operator, Args, Kwargs, Any], None]

_observers: ContextVar[tuple[Observer, ...]] = ContextVar("torch observers", default=())
_is_inner: ContextVar[bool] = ContextVar("inside a replacement", default=False)
_traits: dict[int, Traits] = {}  # by id, because an operator hashes in Python

LIFT = torch.ops.aten.lift_fresh.default
_VIEW_TRACKING = torch._C.DispatchKey.ADInplaceOrView


@contextmanager
def exact(random: str | None = None) -> Iterator[None]:
    """Give this thread's PyTorch operations the same bits on every machine.

    An operation for which that cannot be promised raises `NotCoveredError`. `random` is
    "pytorch" for the draws that plain PyTorch makes, or "exactgrad". By default it is that of the
    block outside, or else "exactgrad".
    """
    with use_stream(random), _without_fast_paths(), nullcontext() if _is_on() else ExactMode():
        yield


def nesting() -> int:
    """Grows with each block of `exact()`, or of any mode, that is open."""
    return len(_users) + len(_get_current_dispatch_mode_stack())


def _is_on() -> bool:
    return any(isinstance(mode, ExactMode) for mode in _get_current_dispatch_mode_stack())


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Report each replaced or random call once it is done, but not the calls that it makes."""
    with setting(_observers, (*_observers.get(), observer)):
        yield


def compute(operator: Operator, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
    """The `outputs` of a call in our arithmetic, while no mode is on. No argument changes."""
    args, kwargs = _with_copies(operator, args, kwargs)
    with setting(_observers, ()):
        result = ExactMode().__torch_dispatch__(operator, (), args, kwargs)
    return outputs(operator, args, kwargs, result)


class ExactMode(TorchDispatchMode):  # type: ignore[misc]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the wrapper would import the compiler, and slow every call; see below

    def refused(self, error: ExactGradError) -> None:
        """Hears of an error that plain PyTorch would not raise, before the program can catch it."""

    def lifted(self, tensor: torch.Tensor) -> None:
        """Hears of a tensor that was made from numpy's or Python's numbers."""

    def communicating(self, group: Any) -> None:
        """Hears of a collective in this process group."""

    def __torch_dispatch__(
        self, operator: Operator, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        traits = _traits.get(id(operator)) or _learn(operator)
        if traits.direct:
            return traits.direct(*args, **kwargs) if kwargs else traits.direct(*args)
        kwargs = kwargs or {}
        values: list[Any] = []
        signature = traits.signature(args, kwargs, values)
        plan = plans.get(signature)
        if plan is None or (result := plan.run(args, kwargs, values)) is None:
            return without_team(self._dispatch, traits, signature, args, kwargs)
        if plan.is_replacement and _observers.get():
            _report(operator, args, kwargs, result)
        return result

    def _dispatch(self, traits: Traits, signature: Hashable, args: Args, kwargs: Kwargs) -> Any:
        operator = traits.operator
        kind, reason = classify(operator, args, kwargs)
        if kind is Kind.COMPOSITE:
            return run_composite(self, operator, args, kwargs)
        try:
            if (group := group_of(operator, args, kwargs)) is not None:
                self.communicating(group)
                return run_collective(operator, args, kwargs, self._inside)
            if kind is Kind.EXACT:
                if operator is LIFT:
                    self.lifted(args[0])
                result = pass_on(operator, args, kwargs)
                note_call(signature, plan_passing, traits, args, kwargs, result)
                return result
            if kind is Kind.NOT_COVERED:
                raise NotCoveredError(reason)
            result = self._replace(operator, args, kwargs)
        except NotCoveredError as error:
            if _is_inner.get():  # the user knows only the outermost operation
                raise NotCoveredError(f"{error} (in its step {operator})") from None
            self.refused(refusal := _refusal(operator, str(error)))
            raise refusal from None
        except BackendError as error:
            self.refused(error)
            raise
        note_call(signature, plan_replacement, traits, args, kwargs, result)
        _report(operator, args, kwargs, result)
        return result

    def _replace(self, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        try:
            if functional_form(operator) is not None:
                return run_replacement(operator, args, kwargs, self._inside)
            with self._inside():
                result = run_foreach(operator, args, kwargs)
            # PyTorch leaves this to a foreach kernel, so that autograd notices the change.
            torch.autograd.graph.increment_version(written(operator, args, kwargs))
            return result
        except (NotCoveredError, BackendError, MemoryError):
            raise
        except Exception as error:
            if not _is_inner.get():
                _raise_pytorchs_error(operator, args, kwargs)
                if isinstance(error, ExactGradError):  # a check of ours is stricter than PyTorch's
                    raise NotCoveredError(str(error)) from None
            raise

    @contextmanager
    def _inside(self) -> Iterator[None]:
        with reentered(self), setting(_is_inner, True):
            yield


def _learn(operator: Operator) -> Traits:
    is_plain = is_direct(operator) and operator is not LIFT and not is_composite(operator)
    return _traits.setdefault(id(operator), Traits(operator, is_plain))


def _report(operator: Operator, args: Args, kwargs: Kwargs, result: Any) -> None:
    if (observers := _observers.get()) and not _is_inner.get():
        for observer in observers:
            observer(operator, args, kwargs, result)


# `torch.compile` leaves code alone only under a mode, so it would compile our kernels.
eval_frame.set_code_exec_strategy(
    ExactMode.__torch_dispatch__.__code__,
    eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP),
)


def outputs(operator: Operator, args: Args, kwargs: Kwargs, result: Any) -> list[torch.Tensor]:
    """The tensors that a finished call returned, then the others that it wrote to.

    A complex one is given as pairs of real numbers.
    """
    tensors = (*tensors_in([result]), *written(operator, args, kwargs))
    distinct = {id(tensor): tensor for tensor in tensors}.values()
    return [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in distinct]


def run_composite(mode: Any, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """Runs a composite as the operations in which PyTorch spells it outside `inference_mode`."""
    # Untracked, a weight's transpose loses `requires_grad`, by which matmul chooses its kernel.
    # But `narrow` and `chunk` track their own results, and no view may be tracked twice.
    tracks_itself = operator.is_view and operator.has_kernel_for_dispatch_key(_VIEW_TRACKING)
    with reentered(mode), torch._C._SetExcludeDispatchKeyGuard(_VIEW_TRACKING, tracks_itself):
        if override := _OVERRIDES.get(operator):
            return override(*args, **kwargs)
        return operator._op_dk(COMPOSITE, *args, **kwargs)


def _corrected(
    key: Any, operator: Operator, correction: Correction, /, *args: Any, **kwargs: Any
) -> Any:
    plain = operator._op_dk(key, *args, **kwargs)
    if not (_is_on() and current_numerics() > 1 and args[0].numel()):
        return plain
    with setting(_observers, ()):  # an ordinary call has the same steps in every version
        careful = correction(plain, *args, **kwargs) if args[0].is_floating_point() else None
    return plain if careful is None else careful()


def _matrix_rank(operator: Operator, *args: Any, out: torch.Tensor, **kwargs: Any) -> Any:
    """Under any dispatch mode, PyTorch's own forgets to write to `out`."""
    operator._op_dk(COMPOSITE, *args, out=out, **kwargs)
    if _get_current_dispatch_mode_stack():
        out.copy_(aten.linalg_matrix_rank(*args, **kwargs))
    return out


def _attention(operator: Operator, q: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if _is_on() and unfused_attention.is_for_tensor_cores(q):
        return unfused_attention.attention(q, *args, **kwargs)
    return operator._op_dk(COMPOSITE, q, *args, **kwargs)


# Autograd splits a composite up, and picks a gradient's formula, before any mode sees the call.
_OVERRIDES: dict[Operator, Callable[..., Any]] = {
    operator: partial(_corrected, key, operator, correction)
    for key, table in ((COMPOSITE, COMPOSITES), (torch._C.DispatchKey.Autograd, GRADIENTS))
    for operator, correction in table.items()
}
for _name in ("out", "out_tol_tensor", "atol_rtol_tensor_out", "atol_rtol_float_out"):
    _operator = getattr(aten.linalg_matrix_rank, _name)
    _OVERRIDES[_operator] = partial(_matrix_rank, _operator)
_operator = aten._scaled_dot_product_attention_math.default
_OVERRIDES[_operator] = partial(_attention, _operator)
_library = torch.library.Library("aten", "IMPL")
for _operator, _override in _OVERRIDES.items():
    _library.impl(_operator, _override, "AutogradCPU")


@contextmanager
def reentered(mode: Any) -> Iterator[None]:
    """PyTorch takes a mode off its stack while the mode handles a call."""
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def _raise_pytorchs_error(operator: Operator, args: Args, kwargs: Kwargs) -> None:
    args, kwargs = _with_copies(operator, args, kwargs)
    try:
        operator(*args, **kwargs)
    except Exception as error:
        raise error from None


def _with_copies(operator: Operator, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The arguments, with copies of those that the call would change."""
    if not written_names(operator):
        return args, kwargs
    named = by_name(operator, args, kwargs)
    for name in written_names(operator):
        named[name] = map_tensors(torch.clone, named[name])
    return by_position(named, args, kwargs)


def _refusal(operator: Operator, reason: str) -> NotCoveredError:
    node, line = torch._C._current_autograd_node(), user_line()
    parts = {"in": node and node.name(), "at": line, "via": library_line(line)}
    place = "".join(f" {word} {part}" for word, part in parts.items() if part)
    return NotCoveredError(f"{operator}{place} cannot be exact: {reason}")


# The switches belong to the process, so the last thread to leave puts them back.
_lock = threading.Lock()
_users: list[None] = []
_restoring = ExitStack()


@contextmanager
def _without_fast_paths() -> Iterator[None]:
    """Turns off the choices that PyTorch makes above the mode, by what is built in or installed."""
    with _lock:
        if not _users:
            _turn_off_fast_paths()
        _users.append(None)
    try:
        yield
    finally:
        with _lock:
            _users.pop()
            if not _users:
                _restoring.close()


def _turn_off_fast_paths() -> None:
    attention, einsum = torch.backends.mha, torch.backends.opt_einsum
    _restoring.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
    attention.set_fastpath_enabled(False)
    _restoring.callback(torch._C._set_mkldnn_enabled, torch._C._get_mkldnn_enabled())
    torch._C._set_mkldnn_enabled(False)
    _restoring.enter_context(einsum.flags(enabled=False))
