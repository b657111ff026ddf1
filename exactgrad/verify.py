"""Checks goldens: which run on which backend, from which checkpoint, and what is reported."""

from __future__ import annotations

import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from exactgrad.backends.selection import BACKEND_NAMES, why_unavailable
from exactgrad.checkpoints.folder import CheckpointFolder, folder_beside
from exactgrad.checkpoints.format import Checkpoint
from exactgrad.checkpoints.step_ranges import StepRange, next_entry, verify_from
from exactgrad.cluster.verify import VerifyJob, VerifyJobs, VerifyOptions, VerifyResult
from exactgrad.errors import ArgumentError, FileError
from exactgrad.goldens import bundled
from exactgrad.goldens.dumps import DUMP, write_dump
from exactgrad.goldens.record import Progress
from exactgrad.goldens.runs import TrainingRun
from exactgrad.goldens.scripts import recorded_args
from exactgrad.goldens.sidecar import Origins, WitnessedRun, provenance_path
from exactgrad.goldens.targets import RunInputs, Target, load_targets
from exactgrad.goldens.verify import REFERENCE_BUDGET, Verdict, verify
from exactgrad.io.files import PathLike
from exactgrad.io.text import counted
from exactgrad.provenance import Witness
from exactgrad.spotcheck.checker import SpotChecker
from exactgrad.spotcheck.plan import SpotPlan

if TYPE_CHECKING:
    from exactgrad.cluster.pool import Cluster


ALL_BACKENDS = "all"
# Surrounds each run, given its target, its last step and a title.
Monitor: TypeAlias = Callable[[Target, int, str], AbstractContextManager[Progress]]


class Result(NamedTuple):
    """One golden on one backend."""

    report: dict[str, Any]
    summary: str
    details: Sequence[str] = ()
    loss: int | None = None  # the golden's bits, at the last step that was checked
    origins: Origins | None = None  # of a script


class Verification:
    """Whatever can be refused is refused here, before `results` computes anything."""

    def __init__(
        self,
        names: Sequence[str],
        inputs: RunInputs,
        backends: Sequence[str],
        *,
        is_imposed: bool = True,
        spots: SpotPlan | None = None,
        steps: str | None = None,
        folder: str | None = None,
        dump: str | None = None,
        dump_step: int | None = None,
        is_reported: bool = False,
    ) -> None:
        """Unless `backends` are imposed, a cluster's workers use their own."""
        self.targets = targets = load_targets(names, inputs)
        self._inputs, self._spots, self._folder = inputs, spots, folder
        if (
            folder is not None
            and steps is None
            and not (len(targets) == 1 and os.path.isdir(folder))
        ):
            raise ArgumentError("--checkpoints needs a folder that exists, and exactly one golden")
        self._is_reported = is_reported
        self._selection = None if steps is None else _Selection(targets, steps, folder)
        self.unavailable: dict[str, str] = {}
        self._backends = list(dict.fromkeys(backends))
        if ALL_BACKENDS in backends:
            self.unavailable = {n: why for n in BACKEND_NAMES if (why := why_unavailable(n))}
            # The quickest first. numpy also measures whether the reference could ever finish.
            self._backends = [n for n in reversed(BACKEND_NAMES) if n not in self.unavailable]
        self.imposed_backends = self._backends if is_imposed else []
        self._insists_on = backends if names else ()
        self._work: dict[str, int] = {}
        self._reports: list[dict[str, Any]] = []
        self.dump = None if dump is None else self._planned_dump(dump, dump_step)

    def results(self, monitor: Monitor, cluster: Cluster | None = None) -> Iterator[Result]:
        for backend in self._backends:
            skips = self._skips(backend, cluster)
            due = [target for target in self.targets if not skips[target.name]]
            jobs = self._send(cluster, due, backend) if cluster else None
            for target in self.targets:
                result = self._result(target, backend, skips[target.name], jobs, monitor)
                self._reports.append(result.report)
                yield result

    @property
    def is_same(self) -> bool:
        return bool(self._reports) and all(r["status"] != "different" for r in self._reports)

    def summary(self) -> Iterator[str]:
        if len(self._reports) > 1:
            for backend in dict.fromkeys(report["backend"] for report in self._reports):
                reports = [report for report in self._reports if report["backend"] == backend]
                counts = Counter(report["status"] for report in reports)
                tiers = {r["tier"]: None for r in reports if r["tier"] and r["status"] != "skipped"}
                where = f" (tiers: {', '.join(tiers)})" if tiers else ""
                yield f"{backend}: {', '.join(f'{n} {word}' for word, n in counts.items())}{where}"
        for backend, reason in self.unavailable.items():
            yield f"{backend}: not run, because {reason}"
        if self.dump and not self.dump.saved:
            why = "nothing differs" if self.is_same else "the run ended before that step"
            yield f"no dump: {why}"

    def _planned_dump(self, path: str, step: int | None) -> _Dump:
        data, script, model = self._inputs
        keep = [*data, *(target.path for target in self.targets)]
        keep += [script.path] if script else []
        keep += [self._selection.path] if self._selection and self._selection.path else []
        keep += model.paths if model else []
        for target in self.targets:
            self._folder_of(target).require_spared(path)
        return _Dump(path, step, self.targets, self._span(self.targets[0]), keep)

    def _folder_of(self, target: Target) -> CheckpointFolder:
        return CheckpointFolder(self._folder or folder_beside(target.path))

    def _span(self, target: Target) -> StepRange:
        return self._selection.span if self._selection else StepRange(0, target.golden.steps)

    def _send(self, cluster: Cluster, targets: list[Target], backend: str) -> VerifyJobs:
        """A script stays here, with whatever it imports and reads."""
        jobs = [
            VerifyJob(one, self._span(one), self._folder_of(one))
            for one in targets
            if not one.command
        ]
        imposed, dump = backend if self.imposed_backends else None, self.dump
        options = VerifyOptions(imposed, self._spots, bool(dump), dump.step if dump else None)
        return VerifyJobs(cluster, jobs, self._inputs, options)

    def _result(
        self,
        target: Target,
        backend: str,
        skip: str | None,
        jobs: VerifyJobs | None,
        monitor: Monitor,
    ) -> Result:
        golden, tier = target.golden, target.bundled and target.bundled.tier
        report = {"golden": target.name, "tier": tier, "backend": backend, "steps": golden.steps}
        if skip:
            return Result(report | {"status": "skipped", "reason": skip}, skip)
        start = time.perf_counter()
        span, selection = self._span(target), self._selection
        last = next_entry(golden, span.end)
        witnessed = self._witnessed(target)
        target = target._replace(run=witnessed or target.run)
        verdict, spots, segments = self._verify(target, backend, jobs, monitor)
        self._work[target.name] = max(verdict.work, self._work.get(target.name, 0))
        seconds, difference = time.perf_counter() - start, verdict.difference
        is_same = not (difference or (spots and spots.mismatches))
        details = difference.lines() if difference else []
        origins = None
        if witnessed and (difference or self._is_reported):
            origins = witnessed.origins(golden, target.path, backend)
            details += origins.lines() if difference else []
        if difference and target.command and target.command[1:] != recorded_args(golden.header):
            details.append("the script was given other arguments than the recorded ones")
        if golden.is_stopped:
            details.append(f"the golden stops the script after step {golden.steps:,}")
        details += [f"partial golden: {cause}" for cause in golden.partial]
        details += [f"warning: {warning}" for warning in verdict.warnings]
        details += selection.lines(not difference) if selection else []
        if spots:
            details += spots.lines(golden_agrees=not difference)
        if segments:
            report["backend"] = "+".join(sorted(verdict.backends))
            if difference:
                details.append("steps {} to {} ran on worker {}, on {}".format(*segments[-1]))
        elif others := sorted(verdict.backends - {backend}):
            details.append(f"note: the script itself chose the backend {' and '.join(others)}")
        details += self.dump.offer(target.name, verdict) if self.dump else []
        agreed = f"  {last.digest[:16]}  {seconds:.1f} s" if is_same else ""
        some = f"steps {span.start + 1} to {span.end} of {golden.steps}"
        summary = f"{some if selection else counted(golden.steps, 'step'):>10}{agreed}"
        findings = {
            "status": "same" if is_same else "different",
            "digest": last.digest,
            "computed_by": sorted(verdict.backends),
            "seconds": round(seconds, 3),
            "difference": difference and difference.as_json(),
            "provenance": origins and origins.as_json(),
            "stopped": golden.is_stopped,
            "partial": list(golden.partial),
            "warnings": [warning.as_json() for warning in verdict.warnings],
            "spot_check": spots and spots.as_json(),
            **({"workers": [segment._asdict() for segment in segments]} if segments else {}),
            "stretch": selection and selection.as_json(not difference),
        }
        return Result(report | findings, summary, details, last.loss, origins)

    def _witnessed(self, target: Target) -> WitnessedRun | None:
        """Digests of a script's files take time, so only if they may be wanted."""
        script, has_file = self._inputs.script, os.path.isfile(provenance_path(target.path))
        if script and target.command and (has_file or self._is_reported):
            return WitnessedRun(target.run, Witness(script.path, script.workdir))
        return None

    def _verify(
        self, target: Target, backend: str, jobs: VerifyJobs | None, monitor: Monitor
    ) -> VerifyResult:
        golden, (after, end) = target.golden, self._span(target)
        if jobs and not target.command:
            with monitor(target, end, f"{target.name} on the workers") as progress:
                return jobs.next_result(progress)
        keep = self.dump.step if self.dump else None
        spots = SpotChecker(self._spots, after + 1) if self._spots else None
        run, wrap = target.run, spots.checking if spots else None
        with monitor(target, end, f"{target.name} on {backend}") as progress:
            if self._selection:
                checkpoint = self._selection.checkpoint
                verdict = verify_from(golden, run, checkpoint, end, backend, progress, keep, wrap)
            else:
                verdict = verify(golden, wrap(run) if wrap else run, backend, progress, keep)
        return VerifyResult(verdict, spots.report if spots else None)

    def _skips(self, backend: str, cluster: Cluster | None) -> dict[str, str | None]:
        """Workers on their own backends get only what the slowest of them could finish."""
        if backend in self._insists_on:
            return dict.fromkeys(target.name for target in self.targets)
        if cluster and not self.imposed_backends:
            backend = min(cluster.backends, key=BACKEND_NAMES.index, default=backend)
        return {target.name: self._why_skip(target, backend) for target in self.targets}

    def _why_skip(self, target: Target, backend: str) -> str | None:
        if target.bundled:
            is_checked = bundled.is_checked_on(target.bundled, backend)
            return None if is_checked else f"the {target.bundled.tier} tier is too slow here"
        if backend == "reference" and self._work[target.name] > REFERENCE_BUDGET:
            return "too large for pure Python; --backend reference insists"
        return None


_RANGE = re.compile(r"\s*([0-9]{0,18})\s*:\s*([0-9]{0,18})\s*")


class _Selection:
    """What `--steps A:B` replays: the shortest range around them that the golden can check."""

    def __init__(self, targets: list[Target], steps: str, folder: str | None) -> None:
        if len(targets) != 1:
            raise ArgumentError("--steps needs exactly one golden")
        (target,) = targets
        self._golden = golden = target.golden
        self._asked = asked = _parse_range(steps, golden.steps)
        end = next_entry(golden, asked.end).step
        self._folder = CheckpointFolder(folder or folder_beside(target.path))
        start = self._start(target) if asked.start else 0
        self.span = StepRange(start, end)
        self.path: Path | None = self._folder.path_of(start) if start else None
        self.checkpoint: Checkpoint | None = (
            self._folder.read(start, golden.header) if start else None
        )

    def lines(self, is_same: bool) -> list[str]:
        (start, end), lines = self.span, []
        if self.path and is_same:
            witness = next_entry(self._golden, start).step
            how = "at its own step" if witness == start else f"through the chain at step {witness}"
            lines.append(f"from {self.path}, which agrees with the golden {how}")
        elif self.path:
            lines.append(f"from {self.path}")
        if start != self._asked.start:
            where = "from an earlier one" if start else "at step 1, as none is earlier"
            lines.append(f"step {self._asked.start} has no checkpoint, so this began {where}")
        if end != self._asked.end:
            lines.append(f"the golden has no entry for step {self._asked.end}; the next is {end}")
        return lines

    def as_json(self, is_same: bool) -> dict[str, Any]:
        start, end = self.span
        witness = next_entry(self._golden, start).step if self.path and is_same else None
        return {
            "first_step": start + 1,
            "last_step": end,
            "checkpoint": self.path and str(self.path),
            "checkpoint_confirmed_at": witness,
        }

    def _start(self, target: Target) -> int:
        after, end = self._asked
        advice = f"--steps 0:{end} needs none"
        if not isinstance(target.run, TrainingRun):
            raise FileError(f"only a run of `exactgrad train` has checkpoints; {advice}")
        steps = self._folder.steps()
        if not steps:
            raise FileError(
                f"there is no checkpoint in {self._folder.path}: "
                f"name their folder with --checkpoints; {advice}"
            )
        return max((step for step in steps if step <= after), default=0)


def _parse_range(text: str, steps: int) -> StepRange:
    found = _RANGE.fullmatch(text)
    if found is None:
        raise ArgumentError(f"--steps must be A:B, as in 100:200, not {text[:40]!r}")
    start, end = int(found[1] or 0), int(found[2] or steps)
    if start >= end:
        raise ArgumentError(f"--steps {start}:{end} is empty: A:B means steps A + 1 to B")
    return StepRange(start, end)


class _Dump:
    """The first run that differs is saved. Until one does, the first run of a lone golden."""

    def __init__(
        self,
        path: str,
        step: int | None,
        targets: Sequence[Target],
        span: StepRange,
        keep: Sequence[PathLike],
    ) -> None:
        DUMP.check_destination(path, keep)
        if step and len(targets) != 1:
            raise ArgumentError("--dump-step needs exactly one golden")
        if step and step > (steps := targets[0].golden.steps):
            raise ArgumentError(f"cannot dump step {step}: the golden has {counted(steps, 'step')}")
        start, end = span
        if step and not start < step <= end:
            raise ArgumentError(f"cannot dump step {step}: only steps {start + 1} to {end} are run")
        self.step = step
        self.saved: dict[str, Any] | None = None
        self._path = path
        self._is_lone = len(targets) == 1
        self._has_differed = False

    def offer(self, name: str, verdict: Verdict) -> list[str]:
        """Save this run if it is the one, and give the lines for the report."""
        if verdict.difference:
            is_due, self._has_differed = not self._has_differed, True
        else:
            is_due = self._is_lone and not self.saved
        if not is_due or verdict.step_record is None:
            return []
        write_dump(verdict.step_record, self._path)
        step = verdict.step_record.entry.step
        self.saved = {"file": self._path, "golden": name, "step": step}
        hint = f"; on another machine use --dump-step {step}" if verdict.difference else ""
        return [f"saved step {step} in {self._path}{hint}"]
