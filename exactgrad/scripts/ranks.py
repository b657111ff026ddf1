"""Processes that take their steps side by side. Each reports to the one that started them all.

The run's k-th step is the k-th of every rank that has one, so timing changes nothing.
"""

import os
import pickle
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import Pipe, parent_process
from multiprocessing.process import BaseProcess
from tempfile import SpooledTemporaryFile
from time import sleep
from typing import Any

from exactgrad.scripts.hooks import line_of, short_line
from exactgrad.scripts.script import ScriptError
from exactgrad.scripts.threads import Stop
from exactgrad.scripts.values import Value
from exactgrad.scripts.watch import Watch

MAX_RANKS = 256
_STEP, _END, _FAILURE = b"s", b"e", b"f"
# A rank waits at each step for the others. If they take longer, they may be waiting for it.
_PATIENCE_SECONDS = 5
_ECHO_SECONDS = 2
_MOST_BYTES_IN_MEMORY = 1 << 28


class Failure(Stop):
    """The ranks have failed, and the script may not catch that."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Link:
    """A rank's end of its pipe."""

    def __init__(self, rank: int, pipe: Any) -> None:
        self.rank, self._pipe = rank, pipe

    def step(self, report: Any) -> None:
        self._send(_STEP, report)
        self._pipe.recv_bytes()

    def serve(self, watch: Watch, main: Callable[[], dict[str, Any]]) -> None:
        """Runs the rank. `main` returns its variables."""
        if sys.platform != "win32":
            os.setpgid(0, 0)  # so that its own workers can be ended with it
            # A worker that held the pipe would hide the rank's death.
            os.set_inheritable(self._pipe.fileno(), False)
            os.register_at_fork(after_in_child=self._pipe.close)
            threading.Thread(target=_end_with_parent, daemon=True).start()
        watch.become_rank()
        try:
            names = main()
            watch.threads.wait()
            watch.threads.require_ended()
            watch.rank_pid = None
            watch.watcher.finished(names)
        except (Exception, SystemExit) as error:
            cause = _describe(error)
            if "gloo" in cause:  # likely the echo of another rank's failure, which should be heard
                sleep(_ECHO_SECONDS)
            self._send(_FAILURE, cause)
            raise
        finally:
            sys.stdout.flush()
        self._send(_END, watch.ending.values())

    def _send(self, kind: bytes, content: Any) -> None:
        self._pipe.send_bytes(kind + pickle.dumps(content, pickle.HIGHEST_PROTOCOL))


def _end_with_parent() -> None:
    if parent := parent_process():
        parent.join()
        os.killpg(0, signal.SIGKILL)


def _describe(error: BaseException) -> str:
    error = error.__cause__ or error if isinstance(error, ScriptError) else error
    if isinstance(error, SystemExit):
        return f"exited with {error.code!r}"
    line, cause = short_line(line_of(error)), str(error).strip().partition("\n")[0]
    return f"failed{f' at {line}' if line else ''}: {type(error).__name__}: {cause}"


class _Rank:
    """The other end, with the steps that wait for other ranks'."""

    def __init__(self, number: int, process: BaseProcess, pipe: Any) -> None:
        self.number, self.process, self.pipe = number, process, pipe
        self.ending: list[Value] | None = None
        self.is_held = False
        self.offsets: deque[int] = deque()
        self._steps = SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY)  # noqa: SIM115

    def hear(self) -> None:
        try:
            message = memoryview(self.pipe.recv_bytes())
        except (EOFError, OSError):
            self.process.join(1)
            code = self.process.exitcode or 0
            how = f"by signal {-code}" if code < 0 else f"with status {code}"
            raise ScriptError(f"rank {self.number} died {how}") from None
        kind, content = message[:1], message[1:]
        if kind == _FAILURE:
            raise ScriptError(f"rank {self.number} {pickle.loads(content)}")
        if kind == _END:
            self.ending = [value._replace(rank=self.number) for value in pickle.loads(content)]
        else:
            self.offsets.append(self._steps.seek(0, os.SEEK_END))
            self._steps.write(content)
            self.is_held = True

    def next_step(self) -> Any:
        self._steps.seek(self.offsets.popleft())
        report = pickle.load(self._steps)
        if not self.offsets:
            self._steps.truncate(0)
        return report

    def release(self) -> None:
        if self.is_held:
            self.is_held = False
            with suppress(OSError):  # its death is heard next
                self.pipe.send_bytes(b"go on")

    def kill(self) -> None:
        with suppress(ValueError, OSError):
            self.process.kill()
            if sys.platform != "win32" and self.process.pid:
                os.killpg(self.process.pid, signal.SIGKILL)

    def close(self) -> None:
        with suppress(ValueError):  # the script has closed it
            self.process.join()
        self.pipe.close()
        self._steps.close()


class Ranks:
    """`on_step` gets each step's reports by rank, in a thread of its own."""

    def __init__(self, watch: Watch, on_step: Callable[[dict[int, Any]], None]) -> None:
        self._watch, self._on_step = watch, on_step
        self._ranks: list[_Rank] = []
        self._listener: threading.Thread | None = None
        self._has_stepped = self._is_awaited = self._is_closing = self.have_ended = False

    @contextmanager
    def starting(self, number: int, process: BaseProcess) -> Iterator[Link]:
        ours, theirs = Pipe()
        with theirs:
            yield Link(number, theirs)
        self._ranks.append(_Rank(number, process, ours))

    def listen(self, is_daemon: bool) -> None:
        self._ranks.sort(key=lambda rank: rank.number)
        self._listener = self._watch.threads.start_own(self._listen, is_daemon)

    def join(self, timeout: float | None) -> bool:
        """Tells whether all have ended. Their endings are then part of the run's."""
        assert self._listener
        self._is_awaited = timeout is None
        self._listener.join(timeout)
        if self._watch.stopped:
            raise self._watch.stopped
        if not (self.have_ended or self._listener.is_alive()):
            self.have_ended = True
            if self._has_stepped:
                self._watch.ending.restart()
            self._watch.ending.add_ranks([x for rank in self._ranks for x in rank.ending or ()])
        return self.have_ended

    def close(self) -> None:
        self._is_closing = True
        if not self.have_ended:
            self._kill()
        if self._listener:
            self._listener.join()
        for rank in self._ranks:
            rank.close()

    def _listen(self) -> None:
        try:
            self._merge()
        except (Stop, Exception) as error:
            if not self._is_closing:
                stop = self._watch.stopped = error if isinstance(error, Stop) else Failure(error)
                self._kill()
                if not self._is_awaited:
                    raise stop from None

    def _merge(self) -> None:
        from multiprocessing.connection import wait  # which WebAssembly cannot import

        is_lockstep = True
        while live := {rank.pipe: rank for rank in self._ranks if rank.ending is None}:
            is_any_held = any(rank.is_held for rank in self._ranks)
            ready = wait(live, _PATIENCE_SECONDS if is_any_held else None)
            is_lockstep &= bool(ready)
            for pipe in ready:
                live[pipe].hear()
            stepped = False
            while due := self._due():
                self._watch.threads.step()
                stepped = self._has_stepped = True
                self._on_step({rank.number: rank.next_step() for rank in due})
            for rank in self._ranks if stepped or not is_lockstep else ():
                rank.release()

    def _due(self) -> list[_Rank]:
        is_whole = all(rank.offsets or rank.ending is not None for rank in self._ranks)
        return [rank for rank in self._ranks if rank.offsets] if is_whole else []

    def _kill(self) -> None:
        for rank in self._ranks:
            rank.kill()
