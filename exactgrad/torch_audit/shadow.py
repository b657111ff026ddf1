"""The mode under which PyTorch runs each call itself, while we compute it too, on the side."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from exactgrad.backends import fpstate
from exactgrad.backends.backend import observe_calls
from exactgrad.diff.encodings import NUMPY_TYPES
from exactgrad.torch.coverage import UNKNOWN, Kind, classify, made_unknown_floats
from exactgrad.torch.kernels.table import Operator
from exactgrad.torch.mode import compute, outputs, run_composite, user_line
from exactgrad.torch.places import Place
from exactgrad.torch.schemas import Args, Kwargs, by_name, name_of
from exactgrad.torch_audit.causes import Inquiry, aliased, host_array, sample_of
from exactgrad.torch_audit.deviation import Deviation
from exactgrad.torch_audit.findings import NOT_COVERED, RANDOM, Findings, First, Row, Site, Skipped

_TINY = torch.ones((), dtype=torch.int32, device="cpu").view(torch.float32)  # a subnormal


def kind_of(operator: Operator, types: Any, args: Args, kwargs: Kwargs) -> tuple[Kind, str]:
    if any(kind is not torch.Tensor for kind in types):
        return Kind.NOT_COVERED, "a subclass of Tensor handles it"
    kind, reason = classify(operator, args, kwargs)
    # Running it a second time would take draws from the script.
    may_draw = kind is Kind.REPLACED and torch.Tag.nondeterministic_seeded in operator.tags
    if may_draw and by_name(operator, args, kwargs).get("dropout_p", 1):
        return Kind.RANDOM, ""
    return kind, reason


def shown_name(operator: Operator) -> str:
    return name_of(operator) if operator.namespace == "aten" else str(operator.overloadpacket)


def form_of(value: Any) -> Any:
    """What may steer a kernel. Floats, such as a learning rate, change from call to call."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride()
    if isinstance(value, list | tuple):
        return tuple(map(form_of, value))
    return value if isinstance(value, int | str) else None


def reason_of(error: Exception) -> str:
    """Without the operation and the line, which the report has columns for."""
    message = str(error).partition("\n")[0]
    return message.partition(" cannot be exact: ")[2] or f"our kernel failed: {message}"


@contextmanager
def without_flushing() -> Iterator[bool]:
    """Undoes `torch.set_flush_denormal(True)` for our side; tells whether there was need to."""
    is_flushing = bool(fpstate.fault()) and not (_TINY * 1).view(torch.int32)
    try:
        if is_flushing:
            torch.set_flush_denormal(False)
        yield is_flushing
    finally:
        if is_flushing:
            torch.set_flush_denormal(True)


_MAX_INQUIRIES = 48  # for one operator: generating text makes new shapes for ever
# PyTorch computes these, or their gradients, in another way under any mode.
_SHY = ("prod", "cumprod", "_linalg_svd", "_linalg_eigh")
_CAUTION = "; being watched may change PyTorch's own bits here"


class Shadow(TorchDispatchMode):  # type: ignore[misc]
    """`here` gives the place, or None where nothing is to be noted."""

    def __init__(self, findings: Findings, here: Callable[[], Place | None]) -> None:
        super().__init__()
        self._findings, self._here = findings, here
        self._inquiries: dict[Any, Inquiry] = {}
        self._shapes_seen: Counter[Operator] = Counter()

    def __torch_dispatch__(
        self, operator: Operator, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        kind, reason = kind_of(operator, types, args, kwargs)
        if kind is Kind.COMPOSITE:
            return run_composite(self, operator, args, kwargs)
        if kind is Kind.REPLACED and (place := self._here()):
            return self._run_both(place, operator, args, kwargs)
        result = operator(*args, **kwargs)
        if kind is Kind.RANDOM:
            self._skip(RANDOM, operator, "each side has its own generator")
        elif kind is Kind.NOT_COVERED:
            self._skip(NOT_COVERED, operator, reason)
        elif kind is Kind.EXACT and made_unknown_floats(operator, args, kwargs, result):
            self._skip(NOT_COVERED, operator, UNKNOWN)
        return result

    def _run_both(self, place: Place, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        """Ours goes first, because PyTorch's may overwrite the operands."""
        inquiry, is_new = self._inquiry(operator, args, kwargs)
        try:
            with without_flushing(), observe_calls(inquiry.makeup) if is_new else nullcontext():
                sample = sample_of(operator, args, kwargs) if inquiry.is_open else None
                ours = compute(operator, *aliased((args, kwargs)))
        except Exception as error:  # if the call itself is wrong, PyTorch says so next
            ours, refusal = None, reason_of(error)
        result = operator(*args, **kwargs)
        theirs = outputs(operator, args, kwargs, result)
        if ours is None:
            self._skip(NOT_COVERED, operator, refusal)
        elif [(x.shape, x.dtype) for x in theirs] != [(x.shape, x.dtype) for x in ours]:
            self._skip(NOT_COVERED, operator, "our results have other shapes or types")
        else:
            with without_flushing() as is_flushing:
                if self._note(place, inquiry, theirs, ours, is_flushing) and sample:
                    inquiry.examine(sample, theirs, ours)
        return result

    def _note(
        self,
        place: Place,
        inquiry: Inquiry,
        theirs: Sequence[torch.Tensor],
        ours: Sequence[torch.Tensor],
        is_flushing: bool,
    ) -> bool:
        found, name, deviation = self._findings, shown_name(inquiry.operator), Deviation()
        first = found.first
        for output, pair in enumerate(zip(theirs, ours, strict=True)):
            a, b = map(host_array, pair)
            position = deviation.add(a, b, is_flushing)
            if position is not None and first is None:
                element = tuple(map(int, np.unravel_index(position, a.shape)))
                encoding = NUMPY_TYPES[f"{a.dtype.kind}{a.itemsize}"]
                bits = (int(x[element].view(f"u{x.itemsize}")) for x in (a, b))
                where = (place, name, user_line(), output, a.shape, element)
                first = First(*where, encoding, next(bits), next(bits), inquiry, deviation)
        site = Site(place.phase, name, place.module)
        found.rows.setdefault(site, Row()).add(1, [(inquiry, deviation)])
        found.first = first
        return deviation.differing > 0

    def _inquiry(self, operator: Operator, args: Args, kwargs: Kwargs) -> tuple[Inquiry, bool]:
        key: Any = (operator, *map(form_of, (*args, *kwargs.items())))
        if key not in self._inquiries and self._shapes_seen[operator] >= _MAX_INQUIRIES:
            key = operator
        if is_new := key not in self._inquiries:
            self._shapes_seen[operator] += 1
            self._inquiries[key] = Inquiry(operator, 0) if key is operator else Inquiry(operator)
        return self._inquiries[key], is_new

    def _skip(self, kind: str, operator: Operator, reason: str) -> None:
        if self._here():
            caution = _CAUTION if shown_name(operator) in _SHY else ""
            skipped = Skipped(kind, shown_name(operator), reason + caution)
            if skipped not in self._findings.skipped:
                self._findings.skipped_at[skipped] = user_line()
            self._findings.skipped[skipped] += 1
