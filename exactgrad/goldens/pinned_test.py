"""The body of a test, recorded in its golden or checked against it."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from exactgrad.backends.selection import use_numerics
from exactgrad.errors import ExactGradError, FileError
from exactgrad.goldens.format import golden_bytes, parse_golden, read_golden
from exactgrad.goldens.golden import Golden
from exactgrad.goldens.record import Recorder
from exactgrad.goldens.regen import changes_to
from exactgrad.goldens.runs import OnStep, Outcome
from exactgrad.goldens.scripts import SCRIPT, SCRIPT_VERSION, Pinning, script_header
from exactgrad.goldens.sweeps import Sweeps
from exactgrad.goldens.verify import Checker
from exactgrad.io.files import write_atomically
from exactgrad.observers import observe
from exactgrad.scripts.watch import Watcher

_COMMAND = "pytest --regen-goldens"


class CoverageWarning(UserWarning):
    """Something in a pinned test may have escaped its golden."""


class PinnedTest:
    recipe = SCRIPT

    def __init__(self, path: Path, is_recording: bool) -> None:
        self.path, self._is_recording = path, is_recording
        self.hooks = ExitStack()
        self.changes: list[str] = []  # that recording has made to the file
        self._pinning: Pinning | None = None
        self._problem: str | None = None

    @property
    def has_started(self) -> bool:
        return self._pinning is not None

    def watcher(self, on_step: OnStep) -> Watcher:
        return Sweeps(on_step, is_test=True)

    def outcome(self, pinning: Pinning) -> Outcome:
        return pinning.outcome()._replace(ending=())

    def start(self) -> None:
        golden = None
        try:
            golden = None if self._is_recording else self._read()
        except FileError as error:
            self._problem = f"{error}; run {_COMMAND} to write it"
        header = golden.header if golden else script_header(recipe=self.recipe)
        self._run = Checker(golden, may_stop=False) if golden else Recorder(header)
        observer = self._run.observer
        self._pinning = Pinning(self.watcher, observer.on_step, header.recipe_version)
        self.hooks.enter_context(use_numerics(header.numerics))
        self.hooks.enter_context(observe(observer))
        self.hooks.enter_context(self._pinning.watch)

    def stop(self) -> None:
        self.hooks.close()

    def finish(self, warn: Callable[[Warning], None]) -> str | None:
        """For a test that has passed by itself. Gives the reason, if it must fail after all."""
        if self._problem:
            return self._problem
        assert self._pinning is not None
        try:
            self._pinning.watch.threads.require_ended()
            self._run.observer.outcome = outcome = self.outcome(self._pinning)
            for warning in outcome.warnings:
                warn(CoverageWarning(str(warning)))
            if isinstance(self._run, Recorder):
                self._write(self._run.golden())
            elif difference := self._run.difference():
                advice = f"if the change is meant, run {_COMMAND}"
                return "\n  ".join(
                    [f"the bits differ from {self.path}", *difference.lines(), advice]
                )
        except (ExactGradError, OSError) as error:
            return str(error)
        return None

    def _write(self, golden: Golden) -> None:
        data = golden_bytes(golden)
        changes = changes_to(self.path, parse_golden(data, self.path.name), data)
        self.changes = changes if self.path.exists() else ["it is new"]
        if self.changes:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self.path, data)

    def _read(self) -> Golden:
        golden = read_golden(self.path)
        header, ours = golden.header, script_header(recipe=self.recipe)
        version = min(header.recipe_version, SCRIPT_VERSION)
        ours = replace(ours, recipe_version=version, numerics=header.numerics)
        if header != ours or golden.partial:
            raise FileError(
                f"the golden {self.path} was not written by this version of the fixture"
            )
        return golden
