"""Checks part of a training run, from a checkpoint.

A checkpoint's tensors give the chain's digest at its step. If the golden has an entry there, that
checks the checkpoint at once. If not, the next entry does: no other digest leads on to it.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from exactgrad.checkpoints.folder import require_same_run
from exactgrad.checkpoints.format import Checkpoint
from exactgrad.errors import ArgumentError
from exactgrad.goldens.differences import Difference, TensorDifference
from exactgrad.goldens.golden import STATE, Entry, Golden
from exactgrad.goldens.record import Progress, no_progress
from exactgrad.goldens.runs import Run, TrainingRun
from exactgrad.goldens.verify import Verdict, verify
from exactgrad.io.text import counted


class StepRange(NamedTuple):
    """Steps `start` + 1 to `end`. It needs the checkpoint of step `start`, unless that is 0."""

    start: int
    end: int


def next_entry(golden: Golden, step: int) -> Entry:
    """The first that can vouch for the step: its own, or else a later one."""
    if step > golden.steps:
        raise ArgumentError(
            f"there is no step {step}: the golden has {counted(golden.steps, 'step')}"
        )
    return golden.entries[bisect_left(golden.entries, step, key=lambda entry: entry.step)]


def covering_segments(
    golden: Golden, checkpoint_steps: Iterable[int], span: StepRange
) -> list[StepRange]:
    """If all of these pass, so would `span`, which ends at an entry.

    Each goes on to the entry that vouches for the next one's checkpoint, so they may overlap.
    """
    steps = sorted(step for step in checkpoint_steps if span.start < step < span.end)
    starts = {next_entry(golden, step).step: step for step in steps}  # the last before each entry
    starts.pop(span.end, None)  # the segment before it would have to go to the end anyway
    return list(map(StepRange, [span.start, *starts.values()], [*starts, span.end]))


def verify_from(
    golden: Golden,
    run: Run,
    checkpoint: Checkpoint | None,
    end: int,
    backend: str,
    progress: Progress = no_progress,
    keep_step: int | None = None,
    watch: Callable[[Run], Run] | None = None,
) -> Verdict:
    """From the checkpoint, or else from the beginning, up to `next_entry(golden, end)`.

    `watch` may wrap the run, as a spot check does.
    """
    end, watch = next_entry(golden, end).step, watch or (lambda run: run)
    stop = end if end < golden.steps else None  # a run that outlasts its golden differs from it
    if checkpoint is None:
        return verify(golden, watch(run), backend, progress, keep_step, end=stop)
    require_same_run(checkpoint.header, golden.header, "the checkpoint")
    if not isinstance(run, TrainingRun):
        raise ArgumentError("only a run of `exactgrad train` has checkpoints")
    if checkpoint.step >= end:
        raise ArgumentError(f"the checkpoint of step {checkpoint.step} is not before step {end}")
    witness = next_entry(golden, checkpoint.step)
    if witness.step == checkpoint.step and witness.digest != checkpoint.link.digest:
        return Verdict(_foreign(checkpoint, witness), None, 0, frozenset())
    run = replace(run, steps_taken=checkpoint.step, state=checkpoint.state)
    verdict = verify(golden, watch(run), backend, progress, keep_step, checkpoint.link, stop)
    if verdict.difference and verdict.difference.since < witness.step:
        verdict.difference.notes.append(
            f"the golden has no entry for step {checkpoint.step}, so the checkpoint is not "
            "checked; unless a replay agrees with the golden, suspect it too"
        )
    return verdict


def _foreign(checkpoint: Checkpoint, entry: Entry) -> Difference:
    tensors = [
        TensorDifference(STATE, pin.name, "its digest in the checkpoint differs")
        for pin in entry.pins
        if pin.kind == STATE and not checkpoint.digests.get(pin.name, "").startswith(pin.digest)
    ]
    note = f"the checkpoint of step {entry.step} is not the golden's, so nothing was replayed"
    return Difference(entry.step, since=entry.step - 1, tensors=tensors, notes=[note])
