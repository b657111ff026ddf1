"""Goldens checked on workers, which are sent every file. Checkpoints cut a run into segments."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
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
from exactgrad.cluster.jobs import ClusterError, Job, Shared
from exactgrad.goldens.chain import StepRecord
from exactgrad.goldens.data_files import read_data
from exactgrad.goldens.golden import Golden
from exactgrad.goldens.pretrained import PretrainedModel
from exactgrad.goldens.record import Progress
from exactgrad.goldens.runs import TrainingRun
from exactgrad.goldens.targets import RunInputs, Target, target_of
from exactgrad.goldens.verify import Verdict
from exactgrad.io.files import read_bytes
from exactgrad.models.sources import Source
from exactgrad.recipes import MODEL_RECIPES
from exactgrad.spotcheck.checker import SpotChecker
from exactgrad.spotcheck.plan import SpotPlan
from exactgrad.spotcheck.report import SpotReport

if TYPE_CHECKING:
    from exactgrad.cluster.pool import Cluster


class VerifyOptions(NamedTuple):
    backend: str | None  # or each worker's own
    spots: SpotPlan | None = None
    wants_record: bool = False
    keep_step: int | None = None


class VerifyJob(NamedTuple):
    """`span` begins at a checkpoint or at 0, and ends at an entry."""

    target: Target
    span: StepRange
    folder: CheckpointFolder


class WorkerSegment(NamedTuple):
    first_step: int
    last_step: int
    worker: str
    backend: str


class VerifyResult(NamedTuple):
    verdict: Verdict
    spots: SpotReport | None
    segments: Sequence[WorkerSegment] = ()  # none if this process computed


class VerifyJobs:
    """All are under way at once. Ask for their results in order."""

    def __init__(
        self,
        cluster: Cluster,
        jobs: Sequence[VerifyJob],
        inputs: RunInputs,
        options: VerifyOptions,
    ) -> None:
        self._jobs, self._inputs, self._options = jobs, inputs, options
        self._turn = 0
        self._asked: list[tuple[int, StepRange]] = []
        self._answers = enumerate(cluster.map(self._cluster_jobs()))

    def next_result(self, progress: Progress) -> VerifyResult:
        """It ends with the first segment that differs, as a run in one process would."""
        job, plan = self._jobs[self._turn], self._options.spots
        spots = SpotReport(plan) if plan else None
        segments: list[WorkerSegment] = []
        work = 0
        for number, ((verdict, report), worker) in self._answers:
            turn, (start, end) = self._asked[number]
            if turn < self._turn:
                continue
            backend = self._options.backend or worker.backend
            segments.append(WorkerSegment(start + 1, end, worker.name, backend))
            work += verdict.work
            if spots:
                spots.merge(report)
            progress(next_entry(job.target.golden, end))
            if verdict.difference or end == job.span.end:
                break
        else:
            raise ClusterError(f"the workers left steps of {job.target.name} unchecked")
        self._turn += 1
        backends = frozenset(segment.backend for segment in segments)
        return VerifyResult(replace(verdict, work=work, backends=backends), spots, segments)

    def _cluster_jobs(self) -> Iterator[Job]:
        for turn, job in enumerate(self._jobs):
            shared, options = _shared_target(job.target, self._inputs), self._options
            # A run goes on to `keep_step` past a difference, which segments would not.
            for segment in [job.span] if options.keep_step else _segments(job):
                if turn < self._turn:
                    break
                path = str(job.folder.path_of(segment.start))
                saved = (
                    read_bytes(path, MAX_CHECKPOINT_BYTES, "checkpoint") if segment.start else b""
                )
                self._asked.append((turn, segment))
                is_last = segment.end == job.span.end
                yield Job(_verified, (segment, path, saved, options, is_last), (shared,))


def _segments(job: VerifyJob) -> list[StepRange]:
    target, span, folder = job
    steps = folder.steps() if isinstance(target.run, TrainingRun) else []
    return covering_segments(target.golden, steps, span)


def _verified(
    shared: _WorkerTarget,
    segment: StepRange,
    path: str,
    saved: bytes,
    options: VerifyOptions,
    is_last: bool,
) -> tuple[Verdict, SpotReport | None]:
    """On a worker. `path` is only for messages."""
    golden, run, checkpoint = shared.target.golden, shared.target.run, None
    if segment.start:
        checkpoint = parse_checkpoint(saved, path)
        require_same_run(checkpoint.header, golden.header, f"the checkpoint {path}")
        if checkpoint.step != segment.start:
            raise DamagedCheckpointError(
                f"the checkpoint {path} is that of step {checkpoint.step:,}"
            )
    spots = SpotChecker(options.spots, segment.start + 1) if options.spots else None
    backend, watch = options.backend or current_backend().name, spots.checking if spots else None
    verdict = verify_from(
        golden, run, checkpoint, segment.end, backend, keep_step=options.keep_step, watch=watch
    )
    step_record = (
        verdict.step_record if options.wants_record and (is_last or verdict.difference) else None
    )
    return replace(
        verdict, step_record=step_record and _on_host(step_record)
    ), spots.report if spots else None


def _on_host(step_record: StepRecord) -> StepRecord:
    return step_record._replace(
        tensors=[named._replace(array=to_host(named.array)) for named in step_record.tensors],
        events=[
            event._replace(arrays=list(map(to_host, event.arrays))) for event in step_record.events
        ],
    )


_MAX_MODEL_FILE_BYTES = 1 << 38


class _WorkerTarget(NamedTuple):
    target: Target
    folder: TemporaryDirectory[str]  # removed when the worker lets go of this


class _Model(NamedTuple):
    """Files are known by their names alone, which within one model differ."""

    name: str
    config: str
    weights: Sequence[str]
    tokenizer: str | None
    contents: Mapping[str, bytes]


def _shared_target(target: Target, inputs: RunInputs) -> Shared:
    """The worker checks the files against the golden's digests again."""
    header = target.golden.header
    data = [read_data(path) for path in inputs.data] if header.data else []
    model = _packed(inputs.model) if inputs.model and header.recipe in MODEL_RECIPES else None
    return Shared("target", _unpacked, target.name, target.golden, data, model)


def _packed(model: PretrainedModel) -> _Model:
    config, weights, tokenizer, _ = model.source
    contents = {
        Path(path).name: read_bytes(path, _MAX_MODEL_FILE_BYTES, "model")
        for path in dict.fromkeys(model.paths)
    }
    names = [path.name for path in weights]
    return _Model(model.name, config.name, names, tokenizer.name if tokenizer else None, contents)


def _unpacked(
    name: str, golden: Golden, data: Sequence[bytes], model: _Model | None
) -> _WorkerTarget:
    folder = TemporaryDirectory(prefix="exactgrad-inputs-")
    root, pretrained = Path(folder.name), None
    files = {f"data-{number}": contents for number, contents in enumerate(data)}
    data_paths = [root / file for file in files]
    if model:
        files |= model.contents
        pretrained = PretrainedModel(model.name)
        pretrained.source = Source(
            root / model.config,
            tuple(root / file for file in model.weights),
            root / model.tokenizer if model.tokenizer else None,
        )
    for file, contents in files.items():
        (root / file).write_bytes(contents)
    return _WorkerTarget(target_of(golden, name, RunInputs(data_paths, model=pretrained)), folder)
