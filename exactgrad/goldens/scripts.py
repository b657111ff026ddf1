"""A user's own code: a script as a run with a step for each `backward()`, or `file.py:function`."""

import io
import os
import runpy
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import wraps
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from exactgrad.backends.arrays import to_host
from exactgrad.backends.elements import BY_DTYPE
from exactgrad.backends.orders import DEFAULT_ORDER, find_order
from exactgrad.backends.selection import imposed_backend
from exactgrad.errors import ArgumentError, ExactGradError, FileError
from exactgrad.goldens.chain import ChainObserver
from exactgrad.goldens.data_files import fingerprint
from exactgrad.goldens.golden import LOSS, OUTPUTS, Header
from exactgrad.goldens.runs import Computed, OnStep, Outcome, Run
from exactgrad.io.files import read_bytes
from exactgrad.observers import observers
from exactgrad.scripts.coverage import Coverage, GapError, Note
from exactgrad.scripts.processes import Exit, exits_caught
from exactgrad.scripts.ranks import MAX_RANKS
from exactgrad.scripts.script import (
    MAX_SCRIPT_BYTES,
    Script,
    ScriptError,
    as_main,
    describe_failure,
)
from exactgrad.scripts.threads import Stop
from exactgrad.scripts.watch import Watch, Watcher

# Version 1 saw neither other threads and processes, nor the ending.
SCRIPT, TORCH_SCRIPT, SCRIPT_VERSION = "script", "torch-script", 2
NPROC = "nproc"
# A PyTorch script's setting, which is written only for this stream and not for the default.
RANDOM, PYTORCHS_STREAM = "random", "pytorch"


def script_header(
    args: Sequence[str] = (),
    order: str = DEFAULT_ORDER,
    data: Iterable[bytes] = (),
    recipe: str = SCRIPT,
    random: str | None = None,
    nproc: int | None = None,
) -> Header:
    files = {f"input {number}": fingerprint(content) for number, content in enumerate(data, 1)}
    settings: dict[str, Any] = {"args": [_as_text(arg) for arg in args]}
    if random == PYTORCHS_STREAM:
        settings[RANDOM] = random
    if nproc:
        settings[NPROC] = nproc
    return Header(recipe, SCRIPT_VERSION, settings, find_order(order).name, files)


def _as_text(arg: str) -> str:
    """Its bytes read as UTF-8, whatever the locale."""
    return os.fsencode(arg).decode("utf-8", "surrogateescape")


def is_script(header: Header) -> bool:
    return header.recipe in (SCRIPT, TORCH_SCRIPT)


class Pinning:
    """One watched run of a user's code, and whether it may have a verdict."""

    def __init__(
        self,
        make_watcher: Callable[[OnStep], Watcher],
        on_step: OnStep,
        version: int = SCRIPT_VERSION,
        allowed: Collection[str] | None = (),
        steps: int | None = None,
    ) -> None:
        """Gaps with the `allowed` causes may pass; with None, all may. It stops after `steps`."""
        self.watch = Watch(make_watcher(self._step), follows=version > 1)
        self._on_step, self._allowed = on_step, allowed
        self._steps, self._most_steps = 0, steps
        self._are_losses_nan: set[bool] = set()
        self.stops_at_gaps = False

    def outcome(self) -> Outcome:
        """Call when the watch has closed."""
        watch, coverage = self.watch, self.watch.coverage
        if self._are_losses_nan == {True}:
            coverage.warn("every loss is NaN, and NaNs agree whatever went wrong", "")
        if refused := self.refused_gaps():
            raise GapError(refused)
        if not watch.follows:
            return Outcome((), (), [*coverage.gaps, *coverage.warnings])
        if self._steps == self._most_steps:
            return Outcome((), coverage.gaps, coverage.warnings, is_stopped=True)
        return Outcome(watch.ending.values(), coverage.gaps, coverage.warnings)

    def refused_gaps(self) -> list[Note]:
        """A golden of the first version keeps its verdict, unless the script never ended."""
        if self._allowed is None or not (self.watch.follows or self.watch.exits):
            return []
        return [gap for gap in self.watch.coverage.gaps if gap.cause not in self._allowed]

    def _step(self, computed: Computed) -> None:
        if self.stops_at_gaps and self.refused_gaps():
            self.watch.stop(_GapFound())
        for kind, name, array in computed.tensors[:1]:
            if kind in (LOSS, OUTPUTS) and name == LOSS:
                loss = to_host(array)
                self._are_losses_nan.add(bool(np.isnan(BY_DTYPE[loss.dtype].values(loss)).all()))
        self._steps += 1
        try:
            with self.watch.refusals_noted(ExactGradError):
                self._on_step(computed)
        except Stop as stop:
            self.watch.stop(stop)
        if self._steps == self._most_steps:
            self.watch.stop(_Enough())


class _Enough(Stop):
    """The script has taken the steps that were asked for."""


class _GapFound(Stop):
    """There will be no verdict, so the rest of a long run would be wasted."""


def script_run(
    script: Script,
    make_watcher: Callable[[OnStep], Watcher],
    version: int = SCRIPT_VERSION,
    allowed: Collection[str] | None = (),
    steps: int | None = None,
) -> Run:
    """The `ChainObserver`s in force get its outcome, also if one of them stops it."""

    def run(on_step: OnStep) -> None:
        pinning = Pinning(make_watcher, on_step, version, allowed, steps)
        pinning.stops_at_gaps, has_failed = True, False
        try:
            with suppress(_Enough):
                script.run(pinning.watch)
        except (Exception, KeyboardInterrupt):
            has_failed = True
            raise
        finally:
            if not has_failed:
                outcome = pinning.outcome()
                for observer in observers():
                    if isinstance(observer, ChainObserver):
                        observer.outcome = outcome

    return run


def recorded_nproc(header: Header) -> int | None:
    if NPROC not in header.settings or header.recipe != TORCH_SCRIPT or header.recipe_version < 2:
        return None
    if type(count := header.settings[NPROC]) is not int or not 1 <= count <= MAX_RANKS:
        raise FileError(f"a script's nproc must be a number from 1 to {MAX_RANKS}")
    return count


def recorded_args(header: Header) -> list[str]:
    settings = dict(header.settings)
    if header.recipe == TORCH_SCRIPT and settings.pop(RANDOM, PYTORCHS_STREAM) != PYTORCHS_STREAM:
        raise FileError(f"its setting {RANDOM} can only be {PYTORCHS_STREAM!r}")
    if recorded_nproc(header):
        del settings[NPROC]
    args = settings.pop("args", None)
    if settings or type(args) is not list or any(type(a) is not str for a in args):
        raise FileError("a script's settings must be args, a list of strings, and nothing else")
    if header.recipe_version == 1:
        return args
    try:
        return [os.fsdecode(arg.encode("utf-8", "surrogateescape")) for arg in args]
    except UnicodeError:
        raise FileError("a script's args must be text") from None


def silenced(run: Run) -> Run:
    """For a replay, whose output the user has seen once already."""

    def silent_run(on_step: OnStep) -> None:
        with (
            open(os.devnull, "w", encoding="utf-8") as nowhere,
            redirect_stdout(nowhere),
            redirect_stderr(nowhere),
        ):
            stdin, sys.stdin = sys.stdin, io.StringIO()
            try:
                run(on_step)
            finally:
                sys.stdin = stdin

    return silent_run


def script_of(target: str) -> str | None:
    if target.lower().endswith(".py"):
        raise ArgumentError(f"name a function in that file, as in {target}:function")
    path = target.rpartition(":")[0]
    return path if path.lower().endswith(".py") else None


def script_names(path: str) -> dict[str, Any]:
    """All that the script defines."""
    with _loaded(path) as (names, _):
        return names


@contextmanager
def _loaded(path: str) -> Iterator[tuple[dict[str, Any], Callable[[BaseException], str]]]:
    read_bytes(path, MAX_SCRIPT_BYTES, "script")
    script = Path(path).resolve()

    def describe(error: BaseException) -> str:
        return describe_failure(error, path, script)

    with as_main(script, [path]), _exits_refused():
        try:
            names = runpy.run_path(str(script), run_name=script.stem + "_loaded")
        except (Exception, SystemExit) as error:
            raise ScriptError(describe(error)) from error
        yield names, describe


@contextmanager
def script_function(target: str) -> Iterator[tuple[Any, Callable[[BaseException], str]]]:
    """What the script defines under that name, and a way to describe its failures in one line."""
    path = script_of(target)
    if path is None:
        raise ArgumentError(f"{target!r} does not name a function, as in file.py:function")
    name = target.rpartition(":")[2]
    with _loaded(path) as (names, describe):
        try:
            function = attrgetter(name)(SimpleNamespace(**names))
        except AttributeError:
            raise ArgumentError(f"the script {path} has no function {name!r}") from None
        yield function, describe


@contextmanager
def _exits_refused() -> Iterator[None]:
    coverage = Coverage()
    with exits_caught(coverage) as exits, suppress(Exit):
        yield
    if exits:
        raise GapError(coverage.gaps)


@contextmanager
def guarded_function(target: str) -> Iterator[Callable[..., Any]]:
    """The function, whose failures are `ScriptError`s; so are those of its backward rules."""
    with script_function(target) as (function, describe):
        if not callable(function):
            raise ArgumentError(f"{target} is not a function")

        @wraps(function, updated=())
        def guarded(*arguments: Any) -> Any:
            try:
                return function(*arguments)
            except (Exception, SystemExit) as error:
                if imposed_backend() and isinstance(error, TypeError | AttributeError):
                    raise  # it ran in binary32, so whoever imposed the backend knows more
                raise ScriptError(describe(error)) from error

        try:
            yield guarded
        except (ExactGradError, OSError, MemoryError):
            raise
        except (Exception, SystemExit) as error:
            raise ScriptError(describe(error)) from error
