"""Checks a run against its golden and, if the bits differ, replays it to find the node at fault."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from exactgrad.backends.backend import Call, observe_calls
from exactgrad.backends.selection import (
    changing_backend,
    current_backend,
    use_backend,
    why_unavailable,
)
from exactgrad.errors import ExactGradError
from exactgrad.goldens.chain import BEGINNING, ChainObserver, ChainState, StepRecord
from exactgrad.goldens.differences import (
    Difference,
    compare_endings,
    compare_entries,
    compare_events,
    compare_pinned_nodes,
    compare_tensors,
    is_same_graph,
)
from exactgrad.goldens.golden import GRADIENTS, Golden, sketches_of
from exactgrad.goldens.record import Progress, no_progress
from exactgrad.goldens.runs import Run
from exactgrad.goldens.scripts import TORCH_SCRIPT, is_script, silenced
from exactgrad.io.text import counted
from exactgrad.scripts.coverage import Note
from exactgrad.scripts.weights import are_renamed, unnamed_models

_RENAMED = "the weights have new names, so the golden's are unconfirmed; --weights goes by those"


class Checker:
    def __init__(
        self,
        golden: Golden,
        progress: Progress = no_progress,
        keep_step: int | None = None,
        may_stop: bool = True,
        start: ChainState = BEGINNING,
        end: int | None = None,
    ) -> None:
        """A run that begins after `start` is stopped after step `end`, which has an entry."""
        self.observer = ChainObserver(self._on_record, keep_events=may_stop, start=start)
        self.start = start
        self.golden = golden
        self.latest: StepRecord | None = None  # the step that differs, or else the last
        self.kept: StepRecord | None = None  # step `keep_step`, which the run always goes on to
        self.unconfirmed: dict[int, str] = {}  # each step's digest since the last that agreed
        self._entries = {entry.step: entry for entry in golden.entries}
        self._progress = progress
        self._keep_step = keep_step
        self._may_stop = may_stop  # not a test's body, which gets no replay either
        self._agreed = start.step
        self._end = end
        self._difference: Difference | None = None

    def difference(self) -> Difference | None:
        """Call when the run has ended."""
        steps = self.observer.steps
        if self._difference is None and steps < self._last:
            note = f"the run ended after {counted(steps, 'step')} of {self.golden.steps:,}"
            return Difference(steps + 1, since=self._agreed, notes=[note])
        if self._difference is None and steps == self.golden.steps and self.golden.ending:
            outcome = self.observer.outcome
            return compare_endings(self.golden, outcome.ending if outcome else ())
        return self._difference

    @property
    def _last(self) -> int:
        return self._end or self.golden.steps

    def _on_record(self, step_record: StepRecord) -> bool:
        step = step_record.entry.step
        if step == self._keep_step:
            self.kept = step_record
        if self._difference is None:
            self.unconfirmed[step] = step_record.entry.digest
            self._difference = self._compare(step_record)
            self.latest = step_record if self._difference or step == self._last else None
        self._progress(step_record.entry)
        if step == self._end and not (step == self.golden.steps and self.golden.ending):
            return False
        return self._difference is None or not self._may_stop or step < (self._keep_step or 0)

    def _compare(self, step_record: StepRecord) -> Difference | None:
        step = step_record.entry.step
        if step > self.golden.steps:
            note = f"the run goes on, but the golden has {counted(self.golden.steps, 'step')}"
            return Difference(step, since=self._agreed, notes=[note])
        if step not in self._entries:
            return None
        names_count = not is_script(self.golden.header)
        difference = compare_entries(self._entries[step], step_record.entry, names_count)
        if difference is None:
            self._agreed = step
            self.unconfirmed.clear()
            return None
        if sketches_of(self._entries[step].pins):
            entry = step_record.sketched_entry()
            difference = compare_entries(self._entries[step], entry, names_count) or difference
        difference.since = self._agreed
        if step == 1 and self.golden.nodes:
            nodes = self.golden.nodes, self.observer.first_nodes
            difference.node = compare_pinned_nodes(*nodes)
            if not is_same_graph(*nodes):
                difference.notes.append("the step's operations are not those that the golden saw")
        return difference


def replay(run: Run, checker: Checker, difference: Difference, backend: str, other: str) -> None:
    """Add to `difference` what `other` shows. Call it with `backend` in force.

    Only the doubtful steps run on `other`. Those before them agree with the golden, so they are
    left to the backend under test, which is usually the quicker.
    """
    ours, last = checker.latest, difference.step
    assert ours is not None
    digests = {entry.step: entry.digest for entry in checker.golden.entries}
    diverged: list[StepRecord] = []

    def compare(step_record: StepRecord) -> bool:
        step, digest = step_record.entry.step, step_record.entry.digest
        if not diverged and step > difference.since and digest != checker.unconfirmed.get(step):
            diverged.append(step_record)
        return step < last

    # Ranks keep the backend that they start with.
    is_whole = checker.observer.has_ranks
    after = 0 if is_whole else _last_trusted(checker.golden, ours, difference.since)
    theirs, used = _run_again(run, checker, other, after, compare)
    if backend in used:
        difference.notes.append(f"a replay shows nothing: the script itself chooses {backend}")
    elif theirs is None or theirs.entry.step != last:
        difference.notes.append(f"a replay on {other} ended early, so the run does not repeat")
    elif not diverged:
        difference.notes.append(
            f"{other} gives the same bits as {backend}, so suspect a change in the program, "
            "its inputs or the golden rather than this backend"
        )
    elif theirs.entry.digest != digests[last]:
        difference.notes.append(
            f"a replay on {other} agrees with neither this run nor the golden; "
            "look for something unseeded or timed"
        )
    else:
        step = diverged[0].entry.step
        if step < last:
            ours, _ = _run_again(run, checker, backend, 0, lambda done: done.entry.step < step)
        if ours is not None and ours.entry.digest == checker.unconfirmed[step]:
            _pinpoint(difference, other, diverged[0], ours)
        else:
            difference.notes.append(f"step {step} differs first, but not alike in every run")
        difference.notes.append(f"{other} agrees with the golden, so the fault is in {backend}")


def _last_trusted(golden: Golden, ours: StepRecord, since: int) -> int:
    """The step after whose report the doubtful ones have yet to begin."""
    if golden.header.recipe != TORCH_SCRIPT:
        return since
    # Training reports a step after the next one's forward pass. A model's calls may wait longer.
    is_training = any(tensor.kind == GRADIENTS for tensor in ours.tensors)
    return max(since - 1, 0) if is_training else 0


def _run_again(
    run: Run, checker: Checker, backend: str, after: int, on_record: Callable[[StepRecord], bool]
) -> tuple[StepRecord | None, set[str]]:
    """Switch to `backend` after a step. Gives the last record, and the backends used since."""
    latest: StepRecord | None = None
    in_force = current_backend().name if after > checker.start.step else backend

    def switch_backend(step_record: StepRecord) -> bool:
        nonlocal latest, in_force
        if step_record.entry.step == after:
            in_force = backend
            observer.backends.clear()
        if step_record.entry.step <= after:
            return True
        latest = step_record
        return on_record(step_record)

    observer = ChainObserver(switch_backend, keep_events=True, start=checker.start)
    with changing_backend(lambda: in_force):
        observer.follow(run, checker.golden.header)
    return latest, observer.backends


def _pinpoint(difference: Difference, other: str, theirs: StepRecord, ours: StepRecord) -> None:
    difference.step, difference.since = ours.entry.step, ours.entry.step - 1
    difference.name = ours.entry.name
    difference.tensors = list(compare_tensors(other, theirs, ours))
    difference.node = compare_events(other, theirs, ours) or difference.node
    if difference.node is None:
        difference.notes.append(
            "every node agrees, so the fault is off the tape, as in the optimizer's update"
            if ours.has_all_events
            else f"the first {len(ours.events):,} nodes agree; the rest were too large to keep"
        )


# Roughly in scalar operations, of which the reference does about a million a second.
REFERENCE_BUDGET = 100_000_000
_SECOND_OPINIONS = ("numpy", "native", "reference")


@dataclass(frozen=True)
class Verdict:
    difference: Difference | None
    step_record: StepRecord | None  # of `keep_step`; else the step that differs, or the last
    work: int  # measured on numpy alone
    backends: frozenset[str]  # that did the computing
    warnings: Sequence[Note] = ()


class _WorkMeter:
    def __init__(self) -> None:
        self.work = 0

    def __call__(self, call: Call) -> None:
        first = call.arguments[0]
        if call.primitive == "matmul":
            self.work += 2 * call.result.size * first.shape[-1]
        elif hasattr(first, "size"):
            self.work += first.size
        else:
            result = call.result[0] if isinstance(call.result, tuple) else call.result
            self.work += 4 * result.size


def verify(
    golden: Golden,
    run: Run,
    backend: str,
    progress: Progress = no_progress,
    keep_step: int | None = None,
    start: ChainState = BEGINNING,
    end: int | None = None,
) -> Verdict:
    """`start` and `end` are for a step range: see `checkpoints.step_ranges`."""
    checker, meter = Checker(golden, progress, keep_step, start=start, end=end), _WorkMeter()
    with use_backend(backend):
        # Only numpy is followed by the reference, and under an observer no call is planned.
        with observe_calls(meter) if backend == "numpy" else nullcontext():
            checker.observer.follow(run, golden.header)
        if checker.observer.has_ranks:  # whose work is not metered
            meter.work = (REFERENCE_BUDGET + 1) * checker.observer.steps
        difference, steps = checker.difference(), checker.observer.steps
        if difference and not difference.is_ending and difference.step <= min(steps, golden.steps):
            work = meter.work * (difference.step - difference.since) // (steps - start.step)
            _diagnose(run, checker, difference, backend, work)
    step_record = checker.kept if keep_step else checker.latest
    backends, outcome = frozenset(checker.observer.backends), checker.observer.outcome
    warnings = list(outcome.warnings) if outcome else []
    is_whole = not difference and steps == golden.steps
    if outcome and is_whole and are_renamed(golden.ending, outcome.ending):
        warnings.append(Note(_RENAMED))
    if outcome and is_whole and (models := unnamed_models(golden.ending, outcome.ending)):
        warnings.append(
            Note(f"the golden leaves out weights of {models[0]}, so --weights does too")
        )
    return Verdict(difference, step_record, meter.work, backends, warnings)


def _diagnose(run: Run, checker: Checker, difference: Difference, backend: str, work: int) -> None:
    others = (name for name in _SECOND_OPINIONS if name != backend and not why_unavailable(name))
    other = next(others, None)
    if other is None or (other == "reference" and work > REFERENCE_BUDGET):
        difference.notes.append("no other backend here is quick enough to replay this step")
        return
    try:
        replay(silenced(run), checker, difference, backend, other)
    except ExactGradError as error:
        difference.notes.append(f"a replay on {other} failed: {error}")
    except KeyboardInterrupt:
        difference.notes.append(f"the replay on {other} was interrupted")
