"""What a verdict on a script does not cover: gaps, which are certain, and warnings."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from exactgrad.errors import ExactGradError
from exactgrad.scripts.hooks import short_line, user_line


class Note(NamedTuple):
    cause: str  # names nothing of the machine, since a golden may hold it
    line: str | None = None

    def __str__(self) -> str:
        return f"{short_line(self.line)}: {self.cause}" if self.line else self.cause

    def as_json(self) -> dict[str, Any]:
        return {"cause": self.cause, "line": short_line(self.line)}


class GapError(ExactGradError, RuntimeError):
    """Something escaped the watch, so there is no verdict."""

    def __init__(self, gaps: list[Note], advice: str = "") -> None:
        more = f" (and {len(gaps) - 1} more)" if gaps[1:] else ""
        super().__init__(f"the run is not covered: {gaps[0]}{more}{advice}")
        self.gaps = gaps


class Coverage:
    """Each cause is kept once, with its first line. Child processes report through a file."""

    def __init__(self, log: str | None = None) -> None:
        """Only a child is given the `log`."""
        self.log = log
        self._owner = None if log else os.getpid()
        self._notes: dict[str, dict[str, Note]] = {"gap": {}, "warning": {}}

    @property
    def is_child(self) -> bool:
        return os.getpid() != self._owner

    @property
    def gaps(self) -> list[Note]:
        return list(self._notes["gap"].values())

    @property
    def warnings(self) -> list[Note]:
        return list(self._notes["warning"].values())

    def gap(self, cause: str, line: str | None = None) -> None:
        self._add("gap", cause, line)

    def warn(self, cause: str, line: str | None = None) -> None:
        self._add("warning", cause, line)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """What children have reported is added at the end."""
        with TemporaryDirectory(prefix="exactgrad-") as folder:
            self.log = os.path.join(folder, "notes")
            try:
                yield
            finally:
                self.collect()

    def collect(self) -> None:
        with suppress(FileNotFoundError), open(self.log or "", "rb") as file:
            for kind, cause, line in map(json.loads, file):
                self._notes[kind].setdefault(cause, Note(cause, line))

    def _add(self, kind: str, cause: str, line: str | None) -> None:
        """By default the line is the one that is running. An empty one stands for none."""
        if cause not in self._notes[kind]:
            note = self._notes[kind][cause] = Note(
                cause, user_line() if line is None else line or None
            )
            if self.is_child and self.log:
                with suppress(FileNotFoundError), open(self.log, "ab", buffering=0) as file:
                    file.write(f"{json.dumps([kind, *note])}\n".encode())
