"""Turns a run into a golden, in bounded memory however long it is."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeAlias

from exactgrad.errors import ArgumentError
from exactgrad.goldens.chain import ChainObserver, StepRecord
from exactgrad.goldens.golden import STATE, Entry, Golden, Header
from exactgrad.goldens.runs import Run

MAX_STRIDES = 1000
_EARLY_STEPS, _FEW_TENSORS = 32, 8

Progress: TypeAlias = Callable[[Entry], None]


def no_progress(entry: Entry) -> None:
    pass


def stride_of(steps: int) -> int:
    stride = 1
    while steps > stride * MAX_STRIDES:
        stride *= 10
    return stride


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
        self._stride = 1
        self._entries: list[Entry] = []

    def golden(self) -> Golden:
        if not self._entries:
            raise NothingToPinError("there is nothing to pin: backward() was never called")
        return Golden(self._header, self._stride, list(self._trimmed()), self.observer.first_nodes)

    def _on_record(self, step_record: StepRecord) -> bool:
        if step_record.entry.step > self._stride * MAX_STRIDES:
            self._stride *= 10
            self._entries = [entry for entry in self._entries if self._is_due(entry)]
        elif self._entries and not self._is_due(self._entries[-1]):
            self._entries.pop()
        self._entries.append(step_record.entry)
        self._progress(step_record.entry)
        return True

    def _is_due(self, entry: Entry) -> bool:
        return entry.step == 1 or entry.step % self._stride == 0

    def _trimmed(self) -> Iterator[Entry]:
        """An entry that lists the same tensors as the one before it can be brief."""
        earlier = None
        for entry in self._entries:
            layout = [(pin.kind, pin.name, pin.shape, pin.dtype) for pin in entry.pins]
            is_last = entry is self._entries[-1]
            is_cheap = entry.step <= _EARLY_STEPS and len(layout) <= _FEW_TENSORS
            has_state = any(pin.kind == STATE for pin in entry.pins)
            yield replace(
                entry,
                is_brief=layout == earlier and not (is_last or is_cheap or entry.name),
                state_digest=entry.state_digest if is_last and has_state else None,
            )
            earlier = layout


def record(
    header: Header, run: Run, progress: Progress = no_progress, with_nodes: bool = True
) -> Golden:
    """Compute on the backend in force."""
    recorder = Recorder(header, progress, with_nodes)
    recorder.observer.follow(run, header)
    return recorder.golden()
