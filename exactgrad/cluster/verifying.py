"""Goldens checked on workers. One that has snapshots is cut into stretches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from exactgrad.backends.arrays import to_host
from exactgrad.backends.selection import current_backend
from exactgrad.checkpoints.folder import CheckpointFolder, require_same_run
from exactgrad.checkpoints.format import (
    MAX_CHECKPOINT_BYTES,
    DamagedCheckpointError,
    parse_checkpoint,
)
from exactgrad.checkpoints.step_ranges import StepRange, covering_segments, next_entry, verify_from
from exactgrad.cluster.jobs import ClusterError, Job
from exactgrad.cluster.parcels import Unpacked, parcel_of
from exactgrad.goldens.chain import StepRecord
from exactgrad.goldens.record import Progress
from exactgrad.goldens.runs import TrainingRun
from exactgrad.goldens.subjects import RunInputs, Subject
from exactgrad.goldens.verify import Verdict
from exactgrad.io.files import read_bytes
from exactgrad.spotcheck.checker import SpotChecker
from exactgrad.spotcheck.plan import SpotPlan
from exactgrad.spotcheck.report import SpotReport

if TYPE_CHECKING:
    from exactgrad.cluster.pool import Cluster


class VerifyOptions(NamedTuple):
    backend: str | None  # or each worker's own
    spots: SpotPlan | None = None
    wants_seen: bool = False
    keep_step: int | None = None


class VerifyJob(NamedTuple):
    """`span` begins at a snapshot or at 0, and ends at an entry."""

    subject: Subject
    span: StepRange
    folder: CheckpointFolder


class Credit(NamedTuple):
    first_step: int
    last_step: int
    worker: str
    backend: str


class Outcome(NamedTuple):
    verdict: Verdict
    spots: SpotReport | None
    credits: Sequence[Credit] = ()  # none if this process computed


class VerifyJobs:
    """All are under way at once. Ask for their outcomes in order."""

    def __init__(
        self,
        cluster: Cluster,
        errands: Sequence[VerifyJob],
        given: RunInputs,
        manner: VerifyOptions,
    ) -> None:
        self._errands, self._given, self._manner = errands, given, manner
        self._turn = 0
        self._asked: list[tuple[int, StepRange]] = []
        self._answers = enumerate(cluster.map(self._jobs()))

    def next_outcome(self, progress: Progress) -> Outcome:
        """It ends with the first stretch that differs, as a run in one process would."""
        errand, plan = self._errands[self._turn], self._manner.spots
        spots = SpotReport(plan) if plan else None
        credits: list[Credit] = []
        work = 0
        for number, ((verdict, report), worker) in self._answers:
            turn, (start, end) = self._asked[number]
            if turn < self._turn:
                continue
            backend = self._manner.backend or worker.backend
            credits.append(Credit(start + 1, end, worker.name, backend))
            work += verdict.work
            if spots:
                spots.merge(report)
            progress(next_entry(errand.subject.golden, end))
            if verdict.difference or end == errand.span.end:
                break
        else:
            raise ClusterError(f"the workers left steps of {errand.subject.name} unchecked")
        self._turn += 1
        backends = frozenset(credit.backend for credit in credits)
        return Outcome(replace(verdict, work=work, backends=backends), spots, credits)

    def _jobs(self) -> Iterator[Job]:
        for turn, errand in enumerate(self._errands):
            parcel, manner = parcel_of(errand.subject, self._given), self._manner
            # A run goes on to `keep_step` past a difference, which stretches would not.
            for stretch in [errand.span] if manner.keep_step else _stretches(errand):
                if turn < self._turn:
                    break
                path = str(errand.folder.path_of(stretch.start))
                saved = (
                    read_bytes(path, MAX_CHECKPOINT_BYTES, "checkpoint") if stretch.start else b""
                )
                self._asked.append((turn, stretch))
                is_last = stretch.end == errand.span.end
                yield Job(_verified, (stretch, path, saved, manner, is_last), (parcel,))


def _stretches(errand: VerifyJob) -> list[StepRange]:
    subject, span, folder = errand
    steps = folder.steps() if isinstance(subject.run, TrainingRun) else []
    return covering_segments(subject.golden, steps, span)


def _verified(
    parcel: Unpacked,
    stretch: StepRange,
    path: str,
    saved: bytes,
    manner: VerifyOptions,
    is_last: bool,
) -> tuple[Verdict, SpotReport | None]:
    """On a worker. `path` is only for messages."""
    golden, run, snapshot = parcel.subject.golden, parcel.subject.run, None
    if stretch.start:
        snapshot = parse_checkpoint(saved, path)
        require_same_run(snapshot.header, golden.header, f"the checkpoint {path}")
        if snapshot.step != stretch.start:
            raise DamagedCheckpointError(f"the checkpoint {path} is that of step {snapshot.step:,}")
    spots = SpotChecker(manner.spots, stretch.start + 1) if manner.spots else None
    backend, watch = manner.backend or current_backend().name, spots.checking if spots else None
    verdict = verify_from(
        golden, run, snapshot, stretch.end, backend, keep_step=manner.keep_step, watch=watch
    )
    seen = verdict.seen if manner.wants_seen and (is_last or verdict.difference) else None
    return replace(verdict, seen=seen and _on_host(seen)), spots.report if spots else None


def _on_host(seen: StepRecord) -> StepRecord:
    return seen._replace(
        tensors=[named._replace(array=to_host(named.array)) for named in seen.tensors],
        events=[event._replace(arrays=list(map(to_host, event.arrays))) for event in seen.events],
    )
