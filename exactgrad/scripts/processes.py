"""The processes that a script starts, and the ways in which it could end ours."""

import atexit
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing import spawn
from multiprocessing.process import BaseProcess
from typing import Any

from exactgrad.scripts.coverage import Coverage
from exactgrad.scripts.hooks import caller, is_users_module, is_within, listening, wrapped
from exactgrad.scripts.threads import Stop

# By audit event, where its command is among the arguments.
_LAUNCHES = {"subprocess.Popen": 1, "os.system": 0, "os.posix_spawn": 1, "os.spawn": 2}
# Loky starts joblib's workers, which run the script's own functions.
_COMPUTES = re.compile(r"\b(?:import|from)\s[^\n;]*\b(?:torch|exactgrad)\b|\bloky\b|\btorchrun\b")
_RUNS_MODULE = re.compile(r"-m\s+(?:torch|exactgrad)\b")
_PYTHON_FILE = re.compile(r"""[^\s'";&|]+\.py\b""")
_HEAD_BYTES = 1 << 20


class Exit(Stop):
    """The script has tried to end the process, or to replace it. `code` is its status."""

    def __init__(self, code: int | str) -> None:
        self.code = code


@contextmanager
def exits_caught(coverage: Coverage) -> Iterator[list[Exit]]:
    """Or the script's status would pass for our verdict. Lists them, in case it catches one."""
    exits: list[Exit] = []

    def leave(name: str, code: int | str) -> None:
        if not coverage.is_child:
            coverage.gap(f"the script ends the process with os.{name}")
            exits.append(Exit(code))
            raise exits[-1]

    def on_exit(call: Callable[..., None], status: int) -> None:
        leave("_exit", status)
        call(status)

    def on_abort(call: Callable[[], None]) -> None:
        leave("abort", "os.abort()")
        call()

    def on_event(event: str, args: tuple[Any, ...]) -> None:
        leave("exec", 0)
        _note_program(coverage, args[1])

    with ExitStack() as hooks:
        for owner in (os, sys.modules[os.name]):
            hooks.enter_context(wrapped(owner, "_exit", on_exit))
            hooks.enter_context(wrapped(owner, "abort", on_abort))
        hooks.enter_context(listening(on_event, "os.exec"))
        yield exits


class Processes:
    """A fork inherits the watch. `entry()` gives what a fresh interpreter must call first."""

    def __init__(self, coverage: Coverage, entry: Callable[[], Callable[[], None]]) -> None:
        self._coverage, self._entry = coverage, entry
        self._awaited: list[BaseProcess] = []
        self._at_exit: list[partial[Any]] = []

    @contextmanager
    def following(self) -> Iterator[None]:
        with ExitStack() as hooks:
            hooks.enter_context(wrapped(spawn, "get_preparation_data", self._prepare))
            hooks.enter_context(wrapped(BaseProcess, "start", self._start))
            hooks.enter_context(listening(self._on_event, *_LAUNCHES))
            if sys.platform not in ("win32", "emscripten", "wasi"):  # which have no fork
                import _posixsubprocess
                from multiprocessing import forkserver

                hooks.enter_context(wrapped(_posixsubprocess, "fork_exec", self._fork_exec))
                server = forkserver.ForkServer
                hooks.enter_context(wrapped(server, "ensure_running", _without_preloading))
            yield

    @contextmanager
    def keeping_exit_handlers(self) -> Iterator[None]:
        """The script's own `atexit` functions are part of its run: see `run_exit_handlers`."""
        with (
            wrapped(atexit, "register", self._register),
            wrapped(atexit, "unregister", self._unregister),
        ):
            yield

    def run_exit_handlers(self) -> None:
        while self._at_exit:
            self._at_exit.pop()()

    def wait(self) -> None:
        while self._awaited:
            with suppress(ValueError):  # the script has closed it
                self._awaited.pop().join()

    def stop(self) -> None:
        """Those of a script that broke off may wait for it for ever."""
        for process in self._awaited:
            with suppress(ValueError):
                process.terminate()

    def _prepare(self, prepare: Callable[[str], dict[str, Any]], name: str) -> dict[str, Any]:
        """The child unpickles this before it imports the script, which may compute already."""
        return prepare(name) | {"exactgrad": CalledWhenUnpickled(self._entry())}

    def _start(self, start: Callable[..., None], process: BaseProcess) -> None:
        start(process)
        # A library's, such as a pool's, may end only when the interpreter does.
        if not process.daemon and is_users_module(caller("torch")):
            self._awaited.append(process)

    def _on_event(self, event: str, args: tuple[Any, ...]) -> None:
        _note_program(self._coverage, args[_LAUNCHES[event]])

    def _fork_exec(self, fork_exec: Callable[..., int], command: Any, *rest: Any) -> int:
        if not is_within(caller(), "multiprocessing", "subprocess"):
            _note_program(self._coverage, command)
        return fork_exec(command, *rest)

    def _register(self, register: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_users_module(caller()):
            return register(function, *args, **kwargs)
        self._at_exit.append(partial(function, *args, **kwargs))
        return function

    def _unregister(self, unregister: Callable[[Any], None], function: Any) -> None:
        self._at_exit = [handler for handler in self._at_exit if handler.func != function]
        unregister(function)


class CalledWhenUnpickled:
    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Any, ...]:
        return self._function, ()


def _without_preloading(ensure_running: Callable[..., None], server: Any) -> None:
    """The server is not watched, so it must leave importing the script to its children."""
    server.set_forkserver_preload([])
    ensure_running(server)


def _note_program(coverage: Coverage, command: Any) -> None:
    """Another program cannot be watched. Its text shows whether it is likely to matter."""
    parts = [command] if isinstance(command, str | bytes | os.PathLike) else command
    words = [os.fsdecode(word) for word in parts]
    text = " ".join(words)
    for file in {*_PYTHON_FILE.findall(text), *(word for word in words if word.endswith(".py"))}:
        if os.path.isfile(file):
            with suppress(OSError), open(file, "rb") as source:
                text += f"\n{source.read(_HEAD_BYTES).decode(errors='replace')}"
    is_python = re.search(r"python|torchrun|\.py\b", " ".join(words)) or sys.executable in words
    if is_python and (_COMPUTES.search(text) or _RUNS_MODULE.search(text)):
        coverage.gap("the script starts another Python program that computes, unwatched")
    elif is_python or is_users_module(caller("subprocess", "os")):
        coverage.warn("the script starts another program, which is not watched")
