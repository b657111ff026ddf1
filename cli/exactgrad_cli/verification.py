"""What `verify` runs where, and its report."""

from __future__ import annotations

import shlex
import time
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from exactgrad.backends.selection import BACKEND_NAMES, why_unavailable
from exactgrad.checkpoints.folder import CheckpointFolder, folder_beside
from exactgrad.checkpoints.step_ranges import StepRange, next_entry, verify_from
from exactgrad.cluster.verifying import Outcome, VerifyJob, VerifyJobs, VerifyOptions
from exactgrad.goldens import bundled
from exactgrad.goldens.subjects import RunInputs, Subject
from exactgrad.goldens.verify import REFERENCE_BUDGET, verify
from exactgrad.io.files import PathLike
from exactgrad.io.text import counted
from exactgrad.spotcheck.checker import SpotChecker
from exactgrad.spotcheck.plan import SpotPlan
from exactgrad_cli.clusters import chosen_cluster, cluster_report
from exactgrad_cli.dumping import Dump
from exactgrad_cli.errors import DIFFERENT, SAME
from exactgrad_cli.excerpting import Excerpt
from exactgrad_cli.options import chosen_backend, script_output
from exactgrad_cli.output import echo, loss_report, print_json, report_line
from exactgrad_cli.progress import step_bar

if TYPE_CHECKING:
    from exactgrad.cluster.pool import Cluster


class Verification:
    def __init__(
        self,
        subjects: list[Subject],
        backend: str | None,
        is_whole_bundle: bool,
        spots: SpotPlan | None = None,
        excerpt: Excerpt | None = None,
    ) -> None:
        self._subjects = subjects
        self._spots = spots
        self._excerpt = excerpt
        self._unavailable: dict[str, str] = {}
        is_all = (backend or "").strip().lower() == "all"
        if is_all:
            self._unavailable = {n: why for n in BACKEND_NAMES if (why := why_unavailable(n))}
            # The quickest first: it also measures whether the reference could ever finish.
            self._backends = [n for n in reversed(BACKEND_NAMES) if n not in self._unavailable]
        else:
            self._backends = [chosen_backend(backend)]
        self._chosen_backends = [] if backend is None else self._backends
        self._errands: VerifyJobs | None = None
        self._may_skip = is_all or is_whole_bundle
        self._work: dict[str, int] = {}
        self._results: list[dict[str, Any]] = []
        self._dump: Dump | None = None

    def plan_dump(self, path: str, step: int | None, keep: Sequence[PathLike]) -> None:
        self._dump = Dump(path, step, self._subjects, self._stretch(self._subjects[0]), keep)

    def run(self, given: RunInputs, folder: str | None) -> int:
        """The files and the checkpoints' folder are what a cluster's workers are sent."""
        with chosen_cluster(self._chosen_backends) as cluster:
            if self._spots:
                report_line(
                    f"spot checks: --spot-check {self._spots.count} --seed {self._spots.seed}"
                )
            for backend in self._backends:
                skips = self._skips(backend, cluster)
                if cluster:
                    subjects = [one for one in self._subjects if not skips[one.name]]
                    self._errands = self._send(cluster, subjects, backend, given, folder)
                for subject in self._subjects:
                    self._results.append(self._result(subject, backend, skips[subject.name]))
        is_same = all(result["status"] != "different" for result in self._results)
        self._summarize(is_same)
        print_json(
            {
                "status": "same" if is_same else "different",
                "results": self._results,
                "unavailable": self._unavailable,
                "dump": self._dump and self._dump.saved,
                **cluster_report(cluster, self._chosen_backends),
            }
        )
        return SAME if is_same else DIFFERENT

    def _send(
        self,
        cluster: Cluster,
        subjects: list[Subject],
        backend: str,
        given: RunInputs,
        folder: str | None,
    ) -> VerifyJobs:
        """A script stays here, with whatever it imports and reads."""
        errands = [
            VerifyJob(one, self._stretch(one), CheckpointFolder(folder or folder_beside(one.path)))
            for one in subjects
            if not one.command
        ]
        chosen, dump = backend if self._chosen_backends else None, self._dump
        manner = VerifyOptions(chosen, self._spots, bool(dump), dump.step if dump else None)
        return VerifyJobs(cluster, errands, given, manner)

    def _result(self, subject: Subject, backend: str, reason: str | None) -> dict[str, Any]:
        golden, tier = subject.golden, subject.bundled and subject.bundled.tier
        result = {"golden": subject.name, "tier": tier, "backend": backend, "steps": golden.steps}
        if reason:
            self._line("skipped", subject, backend, reason)
            return result | {"status": "skipped", "reason": reason}
        start = time.perf_counter()
        stretch, excerpt = self._stretch(subject), self._excerpt
        last = next_entry(golden, stretch.end)
        verdict, spots, credits = self._verify(subject, backend)
        self._work[subject.name] = max(verdict.work, self._work.get(subject.name, 0))
        seconds, difference = time.perf_counter() - start, verdict.difference
        is_same = not (difference or (spots and spots.mismatches))
        status = "same" if is_same else "different"
        details = difference.lines() if difference else []
        details += excerpt.lines(not difference) if excerpt else []
        if spots:
            details += spots.lines(golden_agrees=not difference)
        if credits:
            backend = result["backend"] = "+".join(sorted(verdict.backends))
            if difference:
                details.append("steps {} to {} ran on worker {}, on {}".format(*credits[-1]))
        elif others := sorted(verdict.backends - {backend}):
            details.append(f"note: the script itself chose the backend {' and '.join(others)}")
        agreed = f"  {last.digest[:16]}  {seconds:.1f} s" if is_same else ""
        part = f"steps {stretch.start + 1} to {stretch.end} of {golden.steps}"
        summary = f"{part if excerpt else counted(golden.steps, 'step'):>10}{agreed}"
        details += self._dump.offer(subject.name, verdict) if self._dump else []
        self._line(status, subject, backend, summary, details)
        return result | {
            "status": status,
            "digest": last.digest,
            **loss_report(last.loss),
            "computed_by": sorted(verdict.backends),
            "seconds": round(seconds, 3),
            "difference": difference and difference.as_json(),
            "spot_check": spots and spots.as_json(),
            **({"workers": [credit._asdict() for credit in credits]} if credits else {}),
            "stretch": excerpt and excerpt.as_json(not difference),
        }

    def _stretch(self, subject: Subject) -> StepRange:
        return self._excerpt.stretch if self._excerpt else StepRange(0, subject.golden.steps)

    def _verify(self, subject: Subject, backend: str) -> Outcome:
        if subject.command and len(subject.command) > 1:
            echo(f"running {shlex.join(subject.command)}", err=True)
        golden, (after, end) = subject.golden, self._stretch(subject)
        keep = self._dump.step if self._dump else None
        # A script draws on the terminal itself.
        with step_bar(end, not subject.command) as start, script_output():
            if self._errands and not subject.command:
                return self._errands.next_outcome(start(f"{subject.name} on the workers"))
            progress = start(f"{subject.name} on {backend}")
            spots = SpotChecker(self._spots, after + 1) if self._spots else None
            run, watch = subject.run, spots.checking if spots else None
            if self._excerpt:
                snapshot = self._excerpt.snapshot
                verdict = verify_from(golden, run, snapshot, end, backend, progress, keep, watch)
            else:
                verdict = verify(golden, watch(run) if watch else run, backend, progress, keep)
        return Outcome(verdict, spots.report if spots else None)

    def _skips(self, backend: str, cluster: Cluster | None) -> dict[str, str | None]:
        """Workers on their own backends get only what the slowest of them could finish."""
        if cluster and not self._chosen_backends:
            backend = min(cluster.backends, key=BACKEND_NAMES.index, default=backend)
        return {subject.name: self._why_skip(subject, backend) for subject in self._subjects}

    def _why_skip(self, subject: Subject, backend: str) -> str | None:
        if not self._may_skip:
            return None
        if subject.bundled:
            is_checked = bundled.is_checked_on(subject.bundled, backend)
            return None if is_checked else f"the {subject.bundled.tier} tier is too slow here"
        if backend == "reference" and self._work[subject.name] > REFERENCE_BUDGET:
            return "too large for pure Python; --backend reference insists"
        return None

    def _line(
        self, status: str, subject: Subject, backend: str, text: str, details: Sequence[str] = ()
    ) -> None:
        width = max(len(other.name) for other in self._subjects)
        word = status.upper() if status == "different" else status
        report_line(f"{word:9}  {subject.name:{width}}  {backend:9}  {text}", details)

    def _summarize(self, is_same: bool) -> None:
        if len(self._results) > 1:
            for backend in dict.fromkeys(result["backend"] for result in self._results):
                results = [result for result in self._results if result["backend"] == backend]
                counts = Counter(result["status"] for result in results)
                tiers = {r["tier"]: None for r in results if r["tier"] and r["status"] != "skipped"}
                where = f" (tiers: {', '.join(tiers)})" if tiers else ""
                report_line(
                    f"{backend}: {', '.join(f'{n} {word}' for word, n in counts.items())}{where}"
                )
        for backend, reason in self._unavailable.items():
            report_line(f"{backend}: not run, because {reason}")
        if self._dump and not self._dump.saved:
            report_line(
                "no dump: " + ("nothing differs" if is_same else "the run ended before that step")
            )
