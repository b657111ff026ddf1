"""The one way to watch a user's code. A command adds what it needs as a `Watcher`."""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from threading import Thread
from typing import Any, NoReturn, Self

from exactgrad.backends.selection import current_backend, use_backend, use_numerics, use_order
from exactgrad.scripts.coverage import Coverage
from exactgrad.scripts.hooks import caller, is_within, wrapped
from exactgrad.scripts.processes import Exit, Processes, exits_caught
from exactgrad.scripts.threads import Stop, Threads
from exactgrad.scripts.unwinding import insist
from exactgrad.scripts.values import Ending, RoundTrips

OTHER_PROCESS = "{} runs in another process, whose steps are not pinned"
OTHER_THREAD = "a thread that the script did not start computes, unwatched"


class Watcher:
    """Override what you need."""

    def process(self, watch: "Watch") -> AbstractContextManager[Any]:
        """Surrounds the whole run, in its first thread. Context variables reach the others."""
        return nullcontext()

    def thread(self) -> AbstractContextManager[Any]:
        """Surrounds each thread that the script starts, and each task that it gives a pool."""
        return nullcontext()

    def for_child(self) -> Callable[[], "Watcher"]:
        """Makes the watcher of a spawned process, so it must pickle. A fork keeps this one."""
        return Watcher

    def finished(self, names: dict[str, Any]) -> None:
        """The script has run to its end, and these are its variables."""


class Watch:
    """`with Watch(watcher):` follows the block into its threads and processes.

    Without `follows` it stays in this thread, as the first version of the scripts' recipes did.
    """

    def __init__(
        self, watcher: Watcher, coverage: Coverage | None = None, follows: bool = True
    ) -> None:
        self.watcher, self.follows = watcher, follows
        self.coverage = coverage or Coverage()
        self.threads = Threads(self.coverage, watcher.thread)
        self.processes = Processes(self.coverage, self._child_entry)
        self.ending = Ending()
        self.round_trips = RoundTrips(self.coverage)
        self.exits: list[Exit] = []
        self.is_running = False
        self.stopped: Stop | None = None
        self.rank_pid: int | None = None
        self._hooks = ExitStack()
        self._backend = current_backend()

    def __enter__(self) -> Self:
        coverage = self.coverage
        with ExitStack() as hooks:
            if not coverage.is_child:
                hooks.enter_context(coverage.collecting())
            self.exits = hooks.enter_context(exits_caught(coverage))
            hooks.enter_context(self.watcher.process(self))
            if self.follows:
                hooks.enter_context(self.processes.following())
                hooks.enter_context(self.threads.following())
            else:
                hooks.enter_context(wrapped(Thread, "start", self._start_unfollowed))
            self._hooks, self.is_running = hooks.pop_all(), True
        return self

    def __exit__(self, *error: Any) -> None:
        self.is_running = False
        self._hooks.__exit__(*error)

    @property
    def is_pinned(self) -> bool:
        """Whether this process's steps are the run's: it is the first, or one of its ranks."""
        return not self.coverage.is_child or os.getpid() == self.rank_pid

    def become_rank(self) -> None:
        self.rank_pid, self.ending = os.getpid(), Ending()
        self.threads.forget()

    def step(self) -> bool:
        """Call as a `backward()` begins or ends. Tells whether it is one of this run's steps."""
        if (is_ours := self._in_order("backward()")) and self.follows:
            self.ending.restart()
        return is_ours

    def call(self) -> bool:
        """Likewise after a model's call. Only a run's first begins the ending."""
        if (is_ours := self._in_order("a model")) and self.threads.steps == 1:
            self.ending.restart()
        return is_ours

    def _in_order(self, what: str) -> bool:
        if self.stopped:
            insist(self.stopped)
        if not self.is_running:
            return False
        if not self.is_pinned:
            self.coverage.gap(OTHER_PROCESS.format(what))
            return False
        if self.follows:
            self.threads.step()
        return True

    def stop(self, stop: Stop) -> NoReturn:
        """Ends the script from any thread. If it catches that, it gets no further than a step."""
        self.stopped = stop
        raise stop

    @contextmanager
    def refusals_noted(self, kind: type[Exception]) -> Iterator[None]:
        """Round pinning a step. A script that catches our error would go on without that step."""
        try:
            yield
        except kind as error:
            self.coverage.gap(f"a refusal was caught: {error}")
            raise

    def strayed(self) -> None:
        """Call when a thread computes that the watch does not follow."""
        if self.follows:
            self.coverage.gap(OTHER_THREAD)

    def _child_entry(self) -> Callable[[], None]:
        be = self._backend
        settings = be.name, be.order.name, be.numerics
        return partial(_enter_child, self.watcher.for_child(), self.coverage.log, *settings)

    def _start_unfollowed(self, start: Callable[[Thread], None], thread: Thread) -> None:
        if not is_within(caller("threading", "concurrent"), "exactgrad"):
            self.coverage.warn("this golden is too old to cover the script's threads; record again")
        start(thread)


def _enter_child(
    make_watcher: Callable[[], Watcher], log: str | None, backend: str, order: str, numerics: int
) -> None:
    for_life = ExitStack()
    atexit.register(for_life.close)
    for setting in (use_backend(backend), use_order(order), use_numerics(numerics)):
        for_life.enter_context(setting)
    for_life.enter_context(Watch(make_watcher(), Coverage(log)))
