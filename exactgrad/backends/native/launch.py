"""Running a compiled kernel: its plan, its arrays, and the threads that help.

A plan holds all that depends only on shapes and strides, so it is made once and cached. A kernel
finds its arrays' data through the Python tuple itself, which saves a microsecond an array.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from exactgrad.backends.arrays import Array, Indices
from exactgrad.backends.axes import parts
from exactgrad.backends.native import dispatch
from exactgrad.backends.native.compiler import address_of
from exactgrad.backends.native.dispatch import WORD, Pool, atomic
from exactgrad.backends.native.ir import I64, POINTER, Function, Value
from exactgrad.errors import BackendError

# Where a tuple keeps its items and an array its data. Both are part of the C interfaces.
ITEMS_OFFSET = tuple.__basicsize__
DATA_OFFSET = object.__basicsize__

# Work, in roughly nanoseconds, that is worth a task of its own.
_TASK_COST = 4000
_TASKS_PER_THREAD = 8

PLANS_KEPT = 4096
_DOUBTS_EXPECTED = 62

# Gets a kernel's arrays, and overwrites its results at the positions that it listed as doubtful.
Settler: TypeAlias = Callable[[Sequence[Array], Indices], None]


class Launch(NamedTuple):
    plan: "Plan"
    arrays: Sequence[Array]
    settler: Settler | None = None  # if so, a list for the doubts follows the arrays


@dataclass
class Log:
    """While there is one, kernels are noted in it and not run: see `recorder.py`."""

    launches: list[Launch] = field(default_factory=list)
    results: list[Array] = field(default_factory=list)  # memory that only kernels write to


current_log: ContextVar[Log | None] = ContextVar("log", default=None)


class Kernel(Function):
    """The function that does one task of a plan."""

    def __init__(self) -> None:
        super().__init__(POINTER, POINTER, I64, I64)
        self._unread, self._arrays, self.seat, self.task = self.parameters

    def words(self, count: int) -> list[Value]:
        """The plan's next words."""
        words = [(self._unread + index * WORD).load() for index in range(count)]
        self._unread += count * WORD
        return words

    def rest(self) -> Value:
        """The address of the plan's remaining words."""
        return self._unread

    def data(self, count: int) -> list[Value]:
        """The addresses of the first arrays' first elements."""
        items = [self._arrays + (ITEMS_OFFSET + index * WORD) for index in range(count)]
        return [(item.load(POINTER) + DATA_OFFSET).load(POINTER) for item in items]


class Plan:
    __slots__ = ("_words", "address", "is_elementwise", "seats")

    def __init__(self, kernel: int, tasks: int, threads: int, words: Iterable[int]) -> None:
        self.seats, self.is_elementwise = min(tasks, threads), False
        self._words = np.array([kernel, tasks, self.seats, *words], np.int64)
        self.address: int = self._words.ctypes.data

    def run(self, *arrays: Array) -> None:
        if (log := current_log.get()) is not None:
            log.launches.append(Launch(self, arrays))
            return
        workers = pool()
        if self.seats > 1:
            workers.wake(self.seats)
        workers.run(workers.address, self.address, id(arrays))

    def run_and_settle(self, arrays: Sequence[Array], settler: Settler, room: int) -> None:
        """For a kernel that may call `note_doubt`, about `room` times."""
        if (log := current_log.get()) is not None:
            log.launches.append(Launch(self, arrays, settler))
            return
        doubts = np.empty(2 + _DOUBTS_EXPECTED + room, np.int64)
        doubts[0], doubts[1] = 0, len(doubts) - 2
        self.run(*arrays, doubts)
        if (found := doubts.item(0)) > len(doubts) - 2:
            self.run_and_settle(arrays, settler, found)
        elif found:
            settler(arrays, doubts[2 : 2 + found])


def note_doubt(doubts: Value, position: Callable[[], Value]) -> None:
    """`doubts` holds a count, how many positions it has room for, and then those."""
    slot = atomic("add", doubts, 1)
    with doubts.function.when(slot < (doubts + WORD).load()):
        (doubts + (slot + 2) * WORD).store(position())


def count_tasks(nanoseconds: float, threads: int) -> int:
    """Into how many parts to cut this much work."""
    if threads == 1:
        return 1
    return max(1, min(int(nanoseconds / _TASK_COST), threads * _TASKS_PER_THREAD))


def part_size(total: int, count: int, multiple: int = 1) -> int:
    """The size, a multiple of `multiple`, that cuts `total` into at most `count` even parts."""
    return max(1, parts(parts(total, count), multiple)) * multiple


class _Entries(NamedTuple):
    run: Callable[[int, int, int], None]
    serve: Callable[[int, int], None]


@cache
def _entries() -> _Entries:
    word = ctypes.c_void_p
    return _Entries(
        ctypes.CFUNCTYPE(None, word, word, word)(address_of(dispatch.caller())),
        ctypes.CFUNCTYPE(None, word, ctypes.c_int64)(address_of(dispatch.worker())),
    )


class _Workers:
    """Python threads that wait in compiled code while jobs keep coming, and otherwise sleep."""

    def __init__(self) -> None:
        self.run, self._serve = _entries()
        self._shared = np.zeros(Pool.SIZE, np.int64)
        self._shared[Pool.YIELD] = ctypes.cast(_system_yield(), ctypes.c_void_p).value or 0
        self._shared[Pool.CALLER] = address_of(dispatch.caller())
        self.address: int = self._shared.ctypes.data
        self._alarms: list[threading.Lock] = []  # each is locked while its worker may sleep
        self._asleep: set[int] = set()
        self._hiring = threading.Lock()

    def wake(self, seats: int) -> None:
        if not self._asleep and len(self._alarms) >= seats - 1:
            return
        with self._hiring:
            for seat in [seat for seat in self._asleep.copy() if seat < seats]:
                self._asleep.remove(seat)
                self._alarms[seat - 1].release()
            while len(self._alarms) < seats - 1:
                self._hire(len(self._alarms) + 1)

    def _hire(self, seat: int) -> None:
        alarm = threading.Lock()
        alarm.acquire()
        self._alarms.append(alarm)
        name = f"exactgrad-{seat}"
        try:
            threading.Thread(target=self._live, args=(seat, alarm), name=name, daemon=True).start()
        except RuntimeError:
            return  # the system has no thread to spare, and the others do this seat's share

    def _live(self, seat: int, alarm: threading.Lock) -> None:
        while True:
            self._serve(self.address, seat)
            self._asleep.add(seat)
            alarm.acquire()


def _system_yield() -> Any:
    if sys.platform == "win32":
        return ctypes.WinDLL("kernel32").SwitchToThread
    return ctypes.CDLL(None).sched_yield


pool = cache(_Workers)
if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=pool.cache_clear)


def check_launching() -> None:
    """Raise an error unless this process lets kernels run and find their arrays."""
    arrays = (np.zeros(2)[1:],)
    item = ctypes.c_void_p.from_address(id(arrays) + ITEMS_OFFSET).value
    data = ctypes.c_void_p.from_address(id(arrays[0]) + DATA_OFFSET).value
    if (item, data) != (id(arrays[0]), arrays[0].ctypes.data):
        raise BackendError("the native backend does not know this Python's layout of objects")
    pool()
