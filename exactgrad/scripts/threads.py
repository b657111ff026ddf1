"""The threads that a script starts: each is watched as the first is, and their steps are ordered.

A thread knows how many steps certainly came before its present line. It learns that from the thread
that starts it, and from those that it waits for. If it takes a step without knowing of the one
before, then only luck put the two in that order.
"""

import _thread
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import Context, copy_context
from functools import partial
from queue import Queue
from time import monotonic, sleep
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from exactgrad.scripts.coverage import Coverage
from exactgrad.scripts.hooks import caller, is_users_module, is_within, line_of, user_line, wrapped

RACE = "steps race: nothing makes this backward() or model wait for the last, in another thread"
_GRACE_SECONDS = 1


class Stop(BaseException):
    """Ends a script from any of its threads, also through its `except Exception`."""


class _Here(threading.local):
    known = 0  # steps
    is_followed = False


class Threads:
    def __init__(self, coverage: Coverage, hook: Callable[[], AbstractContextManager[Any]]) -> None:
        """`hook()` surrounds all that a new thread does."""
        self.steps = 0
        self.stop: Stop | None = None  # from another thread, which has interrupted the first
        self._coverage, self._hook = coverage, hook
        self._context = Context()
        self._here = _Here()
        self._lock = threading.Lock()
        self._may_interrupt = threading.current_thread() is threading.main_thread()
        self._told: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # by thread, queue, …
        self._awaited: list[threading.Thread] = []  # as Python would before it exits
        self._busy: set[threading.Thread] = set()  # of those, the ones that still run
        self._tasks: WeakSet[Future[Any]] = WeakSet()
        self._latest_line: str | None = None
        self._stepper_has_ended = threading.Event()
        self._stepper: int | None = None

    @property
    def is_followed(self) -> bool:
        return self._here.is_followed

    @property
    def is_after_last_step(self) -> bool:
        return self._here.known == self.steps

    @contextmanager
    def following(self) -> Iterator[None]:
        """New threads get the backend, the order and the observers that are in force now."""
        self._context, self._here.is_followed = copy_context(), True
        with ExitStack() as hooks:
            for owner, name, wrapper in (
                (threading.Thread, "start", self._start),
                (_thread, "start_new_thread", self._start_bare),
                (ThreadPoolExecutor, "submit", self._submit),
                (threading.Thread, "join", self._hear),
                (Future, "result", self._hear),
                (Future, "exception", self._hear),
                (Queue, "put", self._tell),
                (Queue, "task_done", self._tell),
                (Queue, "get", self._hear),
                (Queue, "join", self._hear),
                (threading.Event, "set", self._tell),
                (threading.Event, "wait", self._hear),
            ):
                hooks.enter_context(wrapped(owner, name, wrapper))
            yield

    def step(self) -> None:
        with self._lock:
            if not self.is_after_last_step:
                self._coverage.gap(RACE)
            self.steps = self._here.known = self.steps + 1
            self._stepper, self._latest_line = threading.get_ident(), user_line()
            self._stepper_has_ended.clear()

    def start_own(self, work: Callable[[], None], is_daemon: bool) -> threading.Thread:
        """A thread of ours whose steps count as the script's."""
        args = self._here.known, lambda: thread, work
        thread: threading.Thread = threading.Thread(target=self._run, args=args, daemon=True)
        thread.start()
        if not is_daemon:
            self._awaited.append(thread)
        return thread

    def forget(self) -> None:
        """The steps and threads of the process that this one is a fork of."""
        self.steps = self._here.known = 0
        self._awaited, self._busy, self._tasks = [], set(), WeakSet()
        self._told.clear()

    def wait(self) -> None:
        """For the threads and tasks that would keep the process alive."""
        while self._awaited or any(not task.done() for task in list(self._tasks)):
            wait(list(self._tasks))
            if self._awaited:
                self._awaited.pop().join()
        for task in list(self._tasks):
            self._learn(task)

    def close(self) -> None:
        """Interrupt no more. Others get a moment to show whether they race."""
        with self._lock:
            self._may_interrupt = False
        deadline = monotonic() + _GRACE_SECONDS
        # Not `join`: once one has been interrupted, Python may take the thread for ended.
        while self._busy and monotonic() < deadline:
            sleep(0.01)

    def require_ended(self) -> None:
        if not (self.is_after_last_step or self._stepper_has_ended.wait(_GRACE_SECONDS)):
            cause = "the script ends without waiting for a thread that takes steps"
            self._coverage.gap(cause, self._latest_line)

    def _start(self, start: Callable[..., None], thread: threading.Thread) -> None:
        if thread.ident is not None or is_within(caller("threading", "concurrent"), "exactgrad"):
            return start(thread)
        run, known, is_daemon = thread.run, self._here.known, thread.daemon

        def followed() -> None:
            del vars(thread)["run"]
            vars(thread)["_daemonic"] = is_daemon
            try:
                self._run(known, lambda: thread, run)
            finally:
                self._busy.discard(thread)

        # A library's, such as a pool's, may end only when the interpreter does.
        is_awaited = not is_daemon and is_users_module(caller("threading"))
        # It starts as a daemon, or it might wait for ever for a script that we have stopped.
        vars(thread).update(run=followed, _daemonic=is_daemon or is_awaited)
        if is_awaited:
            self._busy.add(thread)
        start(thread)
        if is_awaited:
            self._awaited.append(thread)
        return None

    def _start_bare(
        self, start: Callable[..., int], function: Any, args: Any, kwargs: Any = None
    ) -> int:
        work = partial(function, *args, **kwargs or {})
        return start(self._run, (self._here.known, lambda: None, work))

    def _submit(
        self, submit: Callable[..., Any], pool: Any, function: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """The pool's threads may be older than the script. Which of them gets a task is luck."""
        if is_within(caller("concurrent"), "exactgrad"):
            return submit(pool, function, *args, **kwargs)
        known, work = self._here.known, partial(function, *args, **kwargs)
        is_serial, has_future = pool._max_workers == 1, threading.Lock()

        def its_future() -> Any:
            with has_future:
                return future

        def task() -> Any:
            before = self._here.known
            try:
                return self._run(max(known, before) if is_serial else known, its_future, work)
            finally:
                self._here.known = max(self._here.known, before)

        with has_future:
            future = None
            future = submit(pool, task)
        self._tasks.add(future)
        return future

    def _run(self, known: int, handle: Callable[[], Any], work: Callable[[], Any]) -> Any:
        """Whoever waits for the `handle()` learns what this thread knew at the end."""
        self._here.known = known
        try:
            return work() if self.is_followed else self._context.copy().run(self._follow, work)
        except Stop as stop:
            self._interrupt(stop)
        except Exception as error:
            if isinstance(handle(), threading.Thread | None):  # a task's goes to its future
                self._coverage.warn(f"a thread failed with {type(error).__name__}", line_of(error))
            raise
        finally:
            if (waited_for := handle()) is not None:
                self._told[waited_for] = self._here.known
            if self._stepper == threading.get_ident():
                self._stepper_has_ended.set()

    def _follow(self, work: Callable[[], Any]) -> Any:
        self._here.is_followed = True
        try:
            with self._hook():
                return work()
        finally:
            self._here.is_followed = False

    def _interrupt(self, stop: Stop) -> None:
        with self._lock:
            if self.stop is None:
                self.stop = stop
                if self._may_interrupt and sys.platform != "win32":
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _tell(self, call: Callable[..., Any], it: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._here.known > self._told.get(it, 0):
            self._told[it] = self._here.known
        return call(it, *args, **kwargs)

    def _hear(self, call: Callable[..., Any], it: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return call(it, *args, **kwargs)
        finally:
            self._learn(it)

    def _learn(self, it: Any) -> None:
        self._here.known = max(self._here.known, self._told.get(it, 0))
