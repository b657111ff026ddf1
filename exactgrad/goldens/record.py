"""Turns a run into a golden, in bounded memory however long it is."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from exactgrad.errors import ArgumentError
from exactgrad.goldens.chain import ChainObserver, StepRecord
from exactgrad.goldens.format import TooLargeError, size_of
from exactgrad.goldens.golden import STATE, Entry, Golden, Header, Marks, Pin, marks_of, sketches_of
from exactgrad.goldens.runs import Run
from exactgrad.goldens.scripts import TORCH_SCRIPT
from exactgrad.io.documents import MAX_DOCUMENT_BYTES

MAX_STRIDES = 1000
_EARLY_STEPS, _FEW_TENSORS = 32, 8
# The last step is known only afterwards, so each step's tensors are held until the next.
_MAX_HELD_ELEMENTS = 1 << 27

Progress: TypeAlias = Callable[[Entry], None]


def no_progress(entry: Entry) -> None:
    pass


def stride_of(steps: int) -> int:
    stride = 1
    while steps > stride * MAX_STRIDES:
        stride *= 10
    return stride


def is_sketched(header: Header, step_record: StepRecord, is_last: bool = False) -> bool:
    """Only the first steps and the last, since a sketch costs time and room."""
    if header.numerics == header.recipe_version == 1:
        return False  # as readers of format 1 expect of such a run
    step, tensors = step_record.entry.step, len(step_record.entry.pins)
    is_early = step <= _EARLY_STEPS and step * tensors <= _EARLY_STEPS * _FEW_TENSORS
    return step <= 2 or ((is_early or is_last) and _can_be_held(step_record))


def _can_be_held(step_record: StepRecord) -> bool:
    return sum(tensor.array.size for tensor in step_record.tensors) <= _MAX_HELD_ELEMENTS


class NothingToPinError(ArgumentError):
    """A run without a step."""


class Recorder:
    """Keeps the first step, the last, and every `stride`-th; the stride grows with the run."""

    def __init__(
        self, header: Header, progress: Progress = no_progress, with_nodes: bool = True
    ) -> None:
        self.observer = ChainObserver(self._on_record, with_nodes=with_nodes)
        self._header = header
        self._progress = progress
        self._with_sketches = with_nodes  # both serve only to explain a mismatch
        self._held: StepRecord | None = None  # the latest, if it needs sketches to be the last
        self._stride = 1
        self._latest: Entry | None = None
        self._entries: list[Entry] = []  # that are due, before the latest
        self._size = 0  # of those, in the file
        self._room = 0  # for them
        self._has_one_layout = True

    def golden(self) -> Golden:
        if self._latest is None:
            nor = ", nor any module" if self._header.recipe == TORCH_SCRIPT else ""
            raise NothingToPinError(f"there is nothing to pin: backward() was never called{nor}")
        if self._held:
            self._latest, self._held = self._held.sketched_entry(), None
        has_state = any(pin.kind == STATE for pin in self._latest.pins)
        last = self._latest if has_state else replace(self._latest, state_digest=None)
        golden = Golden(
            self._header, self._stride, [*self._entries, last], self.observer.first_nodes
        )
        if (outcome := self.observer.outcome) is None:
            return golden
        causes = sorted(gap.cause for gap in outcome.gaps)
        golden = replace(golden, is_stopped=outcome.is_stopped)
        return replace(golden, ending=tuple(outcome.ending), partial=tuple(causes))

    def _on_record(self, step_record: StepRecord) -> bool:
        entry, self._held = step_record.entry, None
        if self._with_sketches and is_sketched(self._header, step_record):
            entry = step_record.sketched_entry()
        elif self._with_sketches and is_sketched(self._header, step_record, is_last=True):
            self._held = step_record
        if self._latest and self._is_due(self._latest):
            self._keep(replace(self._latest, state_digest=None))
        self._latest = entry
        # The last entry is about as large as the first. The rest is for the nodes and the ending.
        if entry.step == 1:
            self._room = MAX_DOCUMENT_BYTES * 7 // 8 - size_of(entry)
        while entry.step > self._stride * MAX_STRIDES or self._size > self._room:
            if len(self._entries) <= 1 and self._size > self._room:
                raise TooLargeError
            self._thin()
        self._progress(entry)
        return True

    def _thin(self) -> None:
        self._stride *= 10
        entries, self._entries, self._size = self._entries, [], 0
        for entry in filter(self._is_due, entries):
            self._keep(entry)

    def _is_due(self, entry: Entry) -> bool:
        return entry.step == 1 or entry.step % self._stride == 0

    def _keep(self, entry: Entry) -> None:
        """An entry that lists the same tensors as the one before it can be brief."""
        earlier = self._entries[-1].pins if self._entries else None
        is_alike = earlier is not None and _layout(earlier) == _layout(entry.pins)
        self._has_one_layout &= is_alike or earlier is None
        is_cheap = entry.step <= _EARLY_STEPS and len(entry.pins) <= _FEW_TENSORS
        entry = replace(entry, is_brief=is_alike and not (is_cheap or entry.name))
        # After a thinning, another entry comes before it.
        may_be_listed = not self._has_one_layout and entry.step % (10 * self._stride) == 0
        if earlier is not None and entry.is_brief and not may_be_listed:
            entry = replace(
                entry, pins=Marks(earlier, marks_of(entry.pins), sketches_of(entry.pins))
            )
        self._entries.append(entry)
        self._size += size_of(entry)


def _layout(pins: Sequence[Pin]) -> list[tuple[Any, ...]]:
    listed = pins.like if isinstance(pins, Marks) else pins
    return [(pin.kind, pin.name, pin.shape, pin.dtype) for pin in listed]


def record(
    header: Header, run: Run, progress: Progress = no_progress, with_nodes: bool = True
) -> Golden:
    """Compute on the backend in force."""
    recorder = Recorder(header, progress, with_nodes)
    recorder.observer.follow(run, header)
    return recorder.golden()
