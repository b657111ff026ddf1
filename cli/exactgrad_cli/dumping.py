"""`verify --dump`: which run is saved, and what the report says of it."""

from collections.abc import Sequence
from typing import Any

from exactgrad.checkpoints.step_ranges import StepRange
from exactgrad.errors import ArgumentError
from exactgrad.goldens.dumps import write_dump
from exactgrad.goldens.subjects import Subject
from exactgrad.goldens.verify import Verdict
from exactgrad.io.files import PathLike, check_writable
from exactgrad.io.text import counted


class Dump:
    """The first run that differs is saved. Until one does, the first run of a lone golden."""

    def __init__(
        self,
        path: str,
        step: int | None,
        subjects: Sequence[Subject],
        stretch: StepRange,
        keep: Sequence[PathLike],
    ) -> None:
        check_writable(path, keep)
        if step and len(subjects) != 1:
            raise ArgumentError("--dump-step needs exactly one golden")
        if step and step > (steps := subjects[0].golden.steps):
            raise ArgumentError(f"cannot dump step {step}: the golden has {counted(steps, 'step')}")
        start, end = stretch
        if step and not start < step <= end:
            raise ArgumentError(f"cannot dump step {step}: only steps {start + 1} to {end} are run")
        self.step = step
        self.saved: dict[str, Any] | None = None
        self._path = path
        self._is_lone = len(subjects) == 1
        self._has_met_difference = False

    def offer(self, name: str, verdict: Verdict) -> list[str]:
        """Save this run if it is the one, and give the lines for the report."""
        if verdict.difference:
            is_due, self._has_met_difference = not self._has_met_difference, True
        else:
            is_due = self._is_lone and not self.saved
        if not is_due or verdict.seen is None:
            return []
        write_dump(verdict.seen, self._path)
        step = verdict.seen.entry.step
        self.saved = {"file": self._path, "golden": name, "step": step}
        hint = f"; on another machine use --dump-step {step}" if verdict.difference else ""
        return [f"saved step {step} in {self._path}{hint}"]
