"""Runs a script on PyTorch's own kernels, and computes each call with ours too, on the side."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from exactgrad.backends import fpstate
from exactgrad.backends.backend import observe_calls
from exactgrad.diff.encodings import encoding_of
from exactgrad.io.files import PathLike
from exactgrad.scripts.hooks import user_line
from exactgrad.scripts.script import Script, ScriptError
from exactgrad.scripts.threads import Stop
from exactgrad.scripts.watch import Watch, Watcher
from exactgrad.torch.arrays import host_view
from exactgrad.torch.coverage import UNKNOWN, Kind, classify, made_unknown_floats
from exactgrad.torch.dtypes import COMPUTED_IN, is_float, why_not_covered
from exactgrad.torch.kernels.table import Operator
from exactgrad.torch.mode import LIFT, compute, outputs, run_composite
from exactgrad.torch.places import Place, Places
from exactgrad.torch.schemas import Args, Kwargs, by_name, name_of, tensors_in, written_names
from exactgrad.torch_audit.causes import CauseSearch, aliased, host_array, sample_of
from exactgrad.torch_audit.deviation import Deviation
from exactgrad.torch_audit.findings import Findings, FirstDifference, Row, Site, Skipped
from exactgrad.torch_audit.script import MODE_SENSITIVE, TorchWatcher

_TINY = torch.ones((), dtype=torch.int32, device="cpu").view(torch.float32)  # a subnormal

_MAX_SEARCHES = 48  # for one operator: generating text makes new shapes for ever
_CAUTION = "; being watched may change PyTorch's own bits here"


def audit_script(
    path: PathLike,
    args: Sequence[str] = (),
    steps: int | None = None,
    on_call: Callable[[Place], None] = lambda place: None,
) -> Findings:
    """A script that fails or is interrupted raises nothing: see the findings' `ending`."""
    script, findings = Script(path, args), Findings(os.fspath(path))
    audit = _Audit(findings, steps, on_call)
    try:
        script.run(Watch(audit, findings.coverage))
    except _StepLimitReached:
        findings.ending = "stopped"
    except KeyboardInterrupt:
        findings.ending = "interrupted"
    except ScriptError as error:
        findings.ending, findings.failure = "failed", str(error)
    findings.steps = audit.places.sweeps
    return findings


class _Audit(TorchWatcher):
    """Each call is compared on its own, so the order of the threads' steps does not matter."""

    def __init__(
        self,
        findings: Findings,
        steps: int | None = None,
        on_call: Callable[[Place], None] = lambda place: None,
    ) -> None:
        self.findings, self._steps, self._on_call = findings, steps, on_call
        self.searches: dict[Any, CauseSearch] = {}
        self.shapes_seen: Counter[Operator] = Counter()
        self.lock = threading.RLock()

    def make_places(self) -> Places:
        self._first_steps = _FirstSteps(self._steps, self._on_call, self.is_followed)
        return self._first_steps

    def make_mode(self) -> "_AuditMode":
        return _AuditMode(self)

    @contextmanager
    def process(self, watch: Watch) -> Iterator[None]:
        with super().process(watch):
            try:
                yield
            finally:
                self.findings.pytorch = {
                    "version": str(torch.__version__),
                    "cpu_capability": torch.backends.cpu.get_cpu_capability(),
                    "threads": torch.get_num_threads(),  # as the script has set it
                }

    def for_child(self) -> Callable[[], Watcher]:
        return partial(_Audit, Findings(self.findings.script))

    def here(self, kind: Kind) -> Place | None:
        """Of a call of this kind; None where nothing is to be noted."""
        if self.watch.coverage.is_child:
            if kind is not Kind.RANDOM:
                self.watch.coverage.gap("arithmetic runs in another process, and is not compared")
            return None
        return self._first_steps.place() if self.watch.is_running else None


class _StepLimitReached(Stop):
    pass


class _FirstSteps(Places):
    """A step's update follows its backward(), so the script goes on until it begins the next."""

    def __init__(
        self, steps: int | None, on_call: Callable[[Place], None], is_followed: Callable[[], bool]
    ) -> None:
        super().__init__(is_followed)
        self._steps, self._on_call = steps, on_call

    def place(self) -> Place | None:
        place = self.here()
        if self._steps is not None and place.step > self._steps:
            return None
        self._on_call(place)
        return place

    def call(self, call: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._stop_if_done()
        return super().call(call, module, *args, **kwargs)

    def sweep(self, run: Callable[..., Any], roots: Sequence[Any], /, *args: Any, **kw: Any) -> Any:
        self._stop_if_done()
        return super().sweep(run, roots, *args, **kw)

    def _stop_if_done(self) -> None:
        if self.sweeps == self._steps and not self.depth:
            raise _StepLimitReached


class _AuditMode(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, audit: _Audit) -> None:
        super().__init__()
        self._audit, self._findings, self._here = audit, audit.findings, audit.here
        self._searches, self._shapes_seen = audit.searches, audit.shapes_seen

    def __torch_dispatch__(
        self, operator: Operator, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        kind, reason = _classify(operator, types, args, kwargs)
        if kind is Kind.COMPOSITE:
            return run_composite(self, operator, args, kwargs)
        if kind is Kind.REPLACED and (place := self._here(kind)):
            with self._audit.lock:
                return self._run_both(place, operator, args, kwargs)
        if operator is LIFT:
            self._audit.lifted(args[0])
        result = operator(*args, **kwargs)
        if kind is Kind.RANDOM:
            self._skip(Kind.RANDOM, operator, "each side has its own generator")
        elif kind is Kind.NOT_COVERED:
            self._skip(Kind.NOT_COVERED, operator, reason)
        elif kind is Kind.EXACT and made_unknown_floats(operator, args, kwargs, result):
            self._skip(Kind.NOT_COVERED, operator, UNKNOWN)
        return result

    def _run_both(self, place: Place, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        """Ours goes first, because PyTorch's may overwrite the operands."""
        search, is_new = self._search(operator, args, kwargs)
        is_flushing = _is_flushing()
        our_side = _without_flushing if is_flushing else nullcontext
        try:
            with our_side(), observe_calls(search.profile) if is_new else nullcontext():
                # A sample is dear, so it waits for a difference unless the call destroys it.
                is_due = bool(written_names(operator)) and search.is_promising
                sample = sample_of(operator, args, kwargs) if is_due else None
                ours = compute(operator, *aliased((args, kwargs)))
        except Exception as error:  # if the call itself is wrong, PyTorch says so next
            ours, refusal = None, _reason_of(error)
        result = operator(*args, **kwargs)
        theirs = outputs(operator, args, kwargs, result)
        if ours is None:
            self._skip(Kind.NOT_COVERED, operator, refusal)
        elif [(x.shape, x.dtype) for x in theirs] != [(x.shape, x.dtype) for x in ours]:
            self._skip(Kind.NOT_COVERED, operator, "our results have other shapes or types")
        else:
            with our_side():
                differs = self._note(place, search, theirs, ours, is_flushing)
                search.agreeing = 0 if differs else search.agreeing + 1
                if differs and search.is_open and not written_names(operator):
                    sample = sample_of(operator, args, kwargs)
                if differs and sample:
                    search.examine(sample, theirs, ours)
            if _shown_name(operator) in MODE_SENSITIVE:
                self._skip(Kind.NOT_COVERED, operator, "only its watched form is compared")
        return result

    def _note(
        self,
        place: Place,
        search: CauseSearch,
        theirs: Sequence[torch.Tensor],
        ours: Sequence[torch.Tensor],
        is_flushing: bool,
    ) -> bool:
        found, name, deviation = self._findings, _shown_name(search.operator), Deviation()
        first = found.first
        for output, pair in enumerate(zip(theirs, ours, strict=True)):
            a, b = host_array(pair[0]), host_view(pair[1])
            position = deviation.add(a, b, is_flushing)
            if position is not None and first is None:
                element = tuple(map(int, np.unravel_index(position, a.shape)))
                encoding = encoding_of(a.dtype)
                bits = (int(x.view(f"u{x.itemsize}")[element]) for x in (a, b))
                where = (place, name, user_line(), output, a.shape, element)
                first = FirstDifference(*where, encoding, next(bits), next(bits), search, deviation)
        site = Site(place.phase, name, place.module)
        found.rows.setdefault(site, Row()).add(1, [(search, deviation)])
        found.first = first
        return deviation.differing > 0

    def _search(self, operator: Operator, args: Args, kwargs: Kwargs) -> tuple[CauseSearch, bool]:
        key: Any = (operator, *map(_signature, (*args, *kwargs.items())))
        if key not in self._searches and self._shapes_seen[operator] >= _MAX_SEARCHES:
            key = operator
        if is_new := key not in self._searches:
            self._shapes_seen[operator] += 1
            self._searches[key] = (
                CauseSearch(operator, 0) if key is operator else CauseSearch(operator)
            )
        return self._searches[key], is_new

    def _skip(self, kind: Kind, operator: Operator, reason: str) -> None:
        if self._here(kind):
            caution = _CAUTION if _shown_name(operator) in MODE_SENSITIVE else ""
            skipped = Skipped(kind.value, _shown_name(operator), reason + caution)
            if skipped not in self._findings.skipped:
                self._findings.skipped_at[skipped] = user_line()
            self._findings.skipped[skipped] += 1


def _classify(operator: Operator, types: Any, args: Args, kwargs: Kwargs) -> tuple[Kind, str]:
    if any(kind is not torch.Tensor for kind in types):
        return Kind.NOT_COVERED, "a subclass of Tensor handles it"
    kind, reason = classify(operator, args, kwargs)
    if kind is Kind.RANDOM:
        for dtype in (kwargs.get("dtype"), *(x.dtype for x in tensors_in(args))):
            if is_float(dtype) and dtype not in COMPUTED_IN:
                return Kind.NOT_COVERED, why_not_covered(dtype)
    # Running it a second time would take draws from the script.
    may_draw = kind is Kind.REPLACED and torch.Tag.nondeterministic_seeded in operator.tags
    if may_draw and by_name(operator, args, kwargs).get("dropout_p", 1):
        return Kind.RANDOM, ""
    return kind, reason


def _shown_name(operator: Operator) -> str:
    return name_of(operator) if operator.namespace == "aten" else str(operator.overloadpacket)


def _signature(value: Any) -> Any:
    """What may steer a kernel. Floats, such as a learning rate, change from call to call."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride()
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return value if isinstance(value, int | str) else None


def _reason_of(error: Exception) -> str:
    """Without the operation and the line, which the report has columns for."""
    message = str(error).partition("\n")[0]
    return message.partition(" cannot be exact: ")[2] or f"our kernel failed: {message}"


def _is_flushing() -> bool:
    return bool(fpstate.fault()) and not (_TINY * 1).view(torch.int32)


@contextmanager
def _without_flushing() -> Iterator[None]:
    """Undoes `torch.set_flush_denormal(True)` for our side."""
    try:
        torch.set_flush_denormal(False)
        yield
    finally:
        torch.set_flush_denormal(True)
