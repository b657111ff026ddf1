"""Follows a run, checks each primitive call as it returns, and locates each mismatch."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from exactgrad.backends.arrays import Array
from exactgrad.backends.backend import Call, observe_calls
from exactgrad.errors import ArgumentError
from exactgrad.goldens.chain import ChainObserver, Event, Seen
from exactgrad.goldens.runs import Computed, OnStep, Run
from exactgrad.observers import current_module, observe
from exactgrad.spotcheck.plan import Sampler, SpotPlan
from exactgrad.spotcheck.primitives import inspect_call, name_of, shape_of
from exactgrad.spotcheck.report import MAX_KEPT, Mismatch, SpotReport
from exactgrad.tape import Node


class SpotChecker:
    def __init__(self, plan: SpotPlan, first_step: int = 1) -> None:
        self.report = SpotReport(plan)
        self._step = first_step
        self._calls: Counter[str] = Counter()  # in this step, by kind
        self._has_run = False

    def checking(self, run: Run) -> Run:
        """The same run, checked only the first time that it is made: a diagnosis replays it."""

        def checked_run(on_step: OnStep) -> None:
            if self._has_run:
                run(on_step)
            else:
                self._has_run = True
                self._follow(run, on_step)

        return checked_run

    def check(self, call: Call) -> None:
        report, primitive, shape = self.report, name_of(call), shape_of(call)
        # Counted by kind, so that a table which is built only once shifts no other call's choice.
        kind = " ".join([primitive, *map(str, shape)])
        self._calls[kind] += 1
        sampler = Sampler(report.plan.seed, f"step {self._step} {kind} call {self._calls[kind]}")
        spot = inspect_call(call, report.plan.count, sampler)
        report.cover(primitive, spot.coverage)
        report.mismatch_count += len(spot.wrong)
        report.mismatches += [
            Mismatch(self._step, primitive, call.backend.name, shape, *wrong)
            for wrong in spot.wrong[: MAX_KEPT - len(report.mismatches)]
        ]

    def _follow(self, run: Run, on_step: OnStep) -> None:
        locator, first = _Locator(self.report.mismatches), self._step

        def end_step(computed: Computed) -> None:
            self._step += 1
            self._calls.clear()
            if computed.is_late:
                locator.move_unsettled(self._step)
            else:
                locator.settle()
            on_step(computed)

        with observe(locator), observe_calls(self.check):
            run(end_step)
        # What a script computes after its last step counts with that step.
        locator.move_unsettled(max(self._step - 1, first))


class _Locator(ChainObserver):
    """Names each mismatch's operation. A PyTorch script reports to a `ChainObserver`."""

    def __init__(self, found: list[Mismatch]) -> None:
        super().__init__(lambda seen: True)
        self._found = found
        self._latest = range(0)  # the mismatches of the operation that has just ended
        self._settled_count = 0

    @property
    def wants_events(self) -> bool:
        return bool(self._latest)

    @property
    def follows_operations(self) -> bool:
        return True

    def starting(self) -> None:
        self._ended()

    def forward(self, op: str, operands: Sequence[Array], value: Array, node: Node | None) -> None:
        self._ended(phase="forward", op=op, module=str(current_module() or "") or None)

    def backward(self, node: Node, gradients: Sequence[Array]) -> None:
        self._ended(phase="backward", op=node.op, module=str(node.label or "") or None)

    def dispatched(self, op: str) -> None:
        self._ended(op=op)

    def note(self, event: Event) -> None:
        for i in self._latest:
            # A foreach operation has an event for each parameter, so its owner is unknown.
            is_first = self._found[i].phase is None
            module = event.module if is_first or event.module == self._found[i].module else ""
            self._change([i], phase=event.phase, module=module or None)

    def absorb(self, seen: Seen, prefix: str) -> None:
        raise ArgumentError("--spot-check cannot follow a script into its ranks")

    def settle(self) -> None:
        self._settled_count = len(self._found)

    def move_unsettled(self, step: int) -> None:
        """They belong to this step: a late report comes after the next one's forward pass."""
        self._change(range(self._settled_count, len(self._found)), step=step)

    def _ended(self, **owner: str | None) -> None:
        self._latest = range(self._latest.stop, len(self._found))
        self._change(self._latest, **owner)

    def _change(self, places: Sequence[int], **changes: Any) -> None:
        for i in places:
            self._found[i] = replace(self._found[i], **changes)
