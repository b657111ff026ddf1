"""The body of a test, recorded in its golden or checked against it."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from exactgrad.backends.selection import use_numerics
from exactgrad.errors import ExactGradError, FileError
from exactgrad.goldens.format import read_golden, write_golden
from exactgrad.goldens.golden import Golden
from exactgrad.goldens.record import Recorder
from exactgrad.goldens.scripts import SCRIPT_VERSION, Pinning, script_header
from exactgrad.goldens.sweeps import Sweeps
from exactgrad.goldens.verify import Checker
from exactgrad.observers import observe

_COMMAND = "pytest --regen-goldens"


class CoverageWarning(UserWarning):
    """Something in a pinned test may have escaped its golden."""


class PinnedTest:
    def __init__(self, path: Path, is_recording: bool) -> None:
        self._path, self._is_recording = path, is_recording
        self._hooks = ExitStack()
        self._problem: str | None = None

    def start(self) -> None:
        header = script_header()
        try:
            golden = None if self._is_recording else self._read()
        except FileError as error:
            self._problem = f"{error}; run {_COMMAND} to write it"
            return
        header = golden.header if golden else header
        self._run = Checker(golden, may_stop=False) if golden else Recorder(header)
        observer = self._run.observer
        watcher = partial(Sweeps, is_test=True)
        self._pinning = Pinning(watcher, observer.on_step, header.recipe_version)
        self._hooks.enter_context(use_numerics(header.numerics))
        self._hooks.enter_context(observe(observer))
        self._hooks.enter_context(self._pinning.watch)

    def stop(self) -> None:
        self._hooks.close()

    def finish(self, warn: Callable[[Warning], None]) -> str | None:
        """For a test that has passed by itself. Gives the reason, if it must fail after all."""
        if self._problem:
            return self._problem
        try:
            self._pinning.watch.threads.require_ended()
            for warning in self._pinning.outcome().warnings:
                warn(CoverageWarning(str(warning)))
            if isinstance(self._run, Recorder):
                golden = self._run.golden()
                self._path.parent.mkdir(parents=True, exist_ok=True)
                write_golden(golden, self._path)
            elif difference := self._run.difference():
                advice = f"if the change is meant, run {_COMMAND}"
                return "\n  ".join(
                    [f"the bits differ from {self._path}", *difference.lines(), advice]
                )
        except (ExactGradError, OSError) as error:
            return str(error)
        return None

    def _read(self) -> Golden:
        golden = read_golden(self._path)
        header = golden.header
        version = min(header.recipe_version, SCRIPT_VERSION)
        ours = replace(script_header(), recipe_version=version, numerics=header.numerics)
        if header != ours or golden.partial:
            raise FileError(
                f"the golden {self._path} was not written by this version of the fixture"
            )
        return golden
