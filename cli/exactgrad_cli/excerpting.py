"""What `verify --steps A:B` replays, and from which checkpoint."""

import re
from pathlib import Path
from typing import Any

import click

from exactgrad.checkpoints.folder import CheckpointFolder, folder_beside
from exactgrad.checkpoints.format import Checkpoint
from exactgrad.checkpoints.step_ranges import StepRange, next_entry
from exactgrad.errors import FileError
from exactgrad.goldens.runs import TrainingRun
from exactgrad.goldens.subjects import Subject

_RANGE = re.compile(r"\s*([0-9]{0,18})\s*:\s*([0-9]{0,18})\s*")


class Excerpt:
    """The shortest stretch that holds the steps asked for, and that the golden can judge."""

    def __init__(self, subjects: list[Subject], steps: str, folder: str | None) -> None:
        if len(subjects) != 1:
            raise click.UsageError("--steps needs exactly one golden")
        (subject,) = subjects
        self._golden = golden = subject.golden
        self._asked = asked = _parse(steps, golden.steps)
        end = next_entry(golden, asked.end).step
        self._folder = CheckpointFolder(folder or folder_beside(subject.path))
        start = self._start(subject) if asked.start else 0
        self.stretch = StepRange(start, end)
        self.path: Path | None = self._folder.path_of(start) if start else None
        self.snapshot: Checkpoint | None = (
            self._folder.read(start, golden.header) if start else None
        )

    def lines(self, is_same: bool) -> list[str]:
        (start, end), lines = self.stretch, []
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
        start, end = self.stretch
        witness = next_entry(self._golden, start).step if self.path and is_same else None
        return {
            "first_step": start + 1,
            "last_step": end,
            "checkpoint": self.path and str(self.path),
            "checkpoint_confirmed_at": witness,
        }

    def _start(self, subject: Subject) -> int:
        after, end = self._asked
        advice = f"--steps 0:{end} needs none"
        if not isinstance(subject.run, TrainingRun):
            raise FileError(f"only a run of `exactgrad train` has checkpoints; {advice}")
        steps = self._folder.steps()
        if not steps:
            raise FileError(
                f"there is no checkpoint in {self._folder.path}: "
                f"name their folder with --checkpoints; {advice}"
            )
        return max((step for step in steps if step <= after), default=0)


def _parse(text: str, steps: int) -> StepRange:
    found = _RANGE.fullmatch(text)
    if found is None:
        raise click.UsageError(f"--steps must be A:B, as in 100:200, not {text[:40]!r}")
    start, end = int(found[1] or 0), int(found[2] or steps)
    if start >= end:
        raise click.UsageError(f"--steps {start}:{end} is empty: A:B means steps A + 1 to B")
    return StepRange(start, end)
