"""Runs a script in this process as `python SCRIPT ARGS` would, and leaves the process as it was."""

import io
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, chdir, contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from exactgrad.errors import ExactGradError
from exactgrad.io.files import PathLike, read_bytes
from exactgrad.random import manual_seed
from exactgrad.scripts.processes import Exit
from exactgrad.scripts.threads import Stop
from exactgrad.scripts.unwinding import tracer_restored
from exactgrad.scripts.watch import Watch

MAX_SCRIPT_BYTES = 64 << 20


class ScriptError(ExactGradError, RuntimeError):
    """The user's script failed; the cause is its own exception."""


class Script:
    """Whatever can be refused is refused here, before anything runs."""

    def __init__(
        self, path: PathLike, args: Sequence[str] = (), workdir: PathLike | None = None
    ) -> None:
        self.name, self.args = os.fspath(path), list(args)
        self._source = read_bytes(path, MAX_SCRIPT_BYTES, "script")
        self.path = Path(path).resolve()
        if workdir is not None:
            os.makedirs(workdir, exist_ok=True)
        self._workdir = workdir

    def run(self, watch: Watch) -> None:
        """A `Stop` passes through. Afterwards, `watch.coverage` says what escaped."""
        manual_seed(0)  # as in a new process, whatever has run in this one
        with (
            as_main(self.path, [str(self.path), *self.args]),
            chdir(self._workdir or os.curdir),
            _main_module(self.path) as names,
            _streams_lent(),
            tracer_restored(),
            watch,
        ):
            try:
                self._run_to_end(watch, names)
            except (KeyboardInterrupt, ScriptError):  # as it may, once it has been stopped
                if not (watch.threads.stop or watch.stopped):
                    raise
            finally:
                watch.processes.stop()
            if (stop := watch.stopped or watch.threads.stop) and not watch.exits:
                raise stop
            if code := watch.exits and watch.exits[0].code:
                raise ScriptError(f"the script {self.name} exited with {code}")
            watch.threads.require_ended()
            watch.is_running = False
            watch.watcher.finished(names)

    def run_in_rank(self, watch: Watch) -> dict[str, Any]:
        """In a process that is watched already, and ends with the script. Gives its variables."""
        with as_main(self.path, [str(self.path), *self.args]), _main_module(self.path) as names:
            self._run_to_end(watch, names)
        return names

    def execute(self, names: dict[str, Any]) -> None:
        exec(compile(self._source, self.path, "exec", dont_inherit=True), names)

    def _run_to_end(self, watch: Watch, names: dict[str, Any]) -> None:
        """The end of a process: its last line, its threads, its exit handlers and its children."""
        with ExitStack() as stack:
            stack.callback(watch.threads.close)
            stack.enter_context(suppress(Exit))
            if watch.follows:
                stack.enter_context(watch.processes.keeping_exit_handlers())
            with _ending_a_fork(watch), self._failures_described():
                self.execute(names)
            watch.threads.wait()
            with self._failures_described():
                watch.processes.run_exit_handlers()
            watch.processes.wait()

    @contextmanager
    def _failures_described(self) -> Iterator[None]:
        try:
            yield
        except SystemExit as end:
            if end.code:
                raise ScriptError(f"the script {self.name} exited with {end.code!r}") from end
        except (Stop, KeyboardInterrupt):
            raise
        except BaseException as error:  # asyncio's CancelledError is no Exception
            raise ScriptError(describe_failure(error, self.name, self.path)) from error


@contextmanager
def _ending_a_fork(watch: Watch) -> Iterator[None]:
    """A child of `os.fork` that reaches the script's end must not go on to give a verdict."""
    status = 0
    try:
        yield
    except BaseException as error:
        code = getattr(error.__cause__, "code", 1)
        status = code if isinstance(code, int) else 1
        raise
    finally:
        if not watch.is_pinned:
            _flush()
            os._exit(status)


@contextmanager
def _main_module(path: Path) -> Iterator[dict[str, Any]]:
    """Not `runpy`, which takes it away before the script's threads have ended."""
    module, ours = ModuleType("__main__"), sys.modules["__main__"]
    vars(module).update(__file__=str(path), __cached__=None)
    sys.modules["__main__"] = module
    try:
        yield vars(module)
    finally:
        sys.modules["__main__"] = ours


class _Lent(io.BufferedIOBase):
    """Another stream's bytes. Closing this leaves that open."""

    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer
        self.name, self.mode = getattr(buffer, "name", ""), "wb"

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        return int(self._buffer.write(data))

    def flush(self) -> None:
        if not self._buffer.closed:
            self._buffer.flush()

    def fileno(self) -> int:
        return int(self._buffer.fileno())

    def isatty(self) -> bool:
        return bool(self._buffer.isatty())


@contextmanager
def _streams_lent() -> Iterator[None]:
    """The script may close, replace or redirect its output; the verdict still has to get out."""
    _flush()
    with ExitStack() as undo:
        for descriptor in (1, 2):
            with suppress(OSError):
                copy = os.dup(descriptor)
                undo.callback(os.close, copy)
                undo.callback(os.dup2, copy, descriptor)
        for name in ("stdout", "stderr", "__stdout__", "__stderr__"):
            stream = getattr(sys, name)
            undo.callback(setattr, sys, name, stream)
            if hasattr(stream, "buffer"):
                lent: Any = _Lent(stream.buffer)
                options = stream.encoding, stream.errors, None, stream.line_buffering
                setattr(sys, name, io.TextIOWrapper(lent, *options, write_through=True))
        undo.callback(_flush)
        yield


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):  # absent, full or closed
            stream.flush()


@contextmanager
def as_main(script: Path, argv: list[str]) -> Iterator[None]:
    saved_argv, saved_path, folder, modules = sys.argv, sys.path[:], os.getcwd(), set(sys.modules)
    sys.argv = argv
    sys.path.insert(0, str(script.parent))
    try:
        yield
    finally:
        sys.argv, sys.path[:] = saved_argv, saved_path
        os.chdir(folder)
        # The script's own modules may hold a model, which the next run must build afresh.
        for name in set(sys.modules) - modules:
            if _lies_beside(name, script):
                del sys.modules[name]


def _lies_beside(module: str, script: Path) -> bool:
    package = module.partition(".")[0]
    if package.startswith("exactgrad"):
        return False
    file = Path(getattr(sys.modules[module], "__dict__", {}).get("__file__") or "")
    return file == script.with_name(f"{package}.py") or script.parent / package in file.parents


def describe_failure(error: BaseException, name: str, script: Path) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(script)]
    where = f" at line {lines[-1]}" if lines else ""
    cause = str(error).strip().partition("\n")[0]
    return f"the script {name} failed{where}: {type(error).__name__}{': ' if cause else ''}{cause}"
