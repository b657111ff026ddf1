"""Runs a recorded list of kernels on new memory, in one call from Python.

The call gets a *frame*: a few words for the replay itself, then an address or a float64 for each of
the recording's *slots*. What the kernels pass on to each other lies in an *arena*.
"""

import ctypes
import struct
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache
from typing import NamedTuple

import numpy as np

from exactgrad.backends.arrays import Array
from exactgrad.backends.axes import Layout
from exactgrad.backends.native import dispatch
from exactgrad.backends.native.compiler import address_of
from exactgrad.backends.native.dispatch import WORD
from exactgrad.backends.native.ir import I64, POINTER, Function
from exactgrad.backends.native.launch import DATA_OFFSET, ITEMS_OFFSET, Plan, Settler, pool
from exactgrad.backends.native.vectors import LINE_BYTES

ARENA_BYTES = 32 << 20
MAX_ARRAYS = 64  # of one kernel
# An arena begins with the step that ran last, and the kernels' list of doubts.
DOUBTS, FREE = WORD, 16 * LINE_BYTES
_DOUBTS_ROOM = FREE // WORD - 3


class Frame(IntEnum):
    """Its first words. A `Place` may count from one of the first three, as from a slot."""

    ZERO = 0
    ARENA = 1
    ITSELF = 2  # stands for the frame's own address
    POOL = 3
    STEP = 4  # the address of the first step's words
    SLOTS = 5


class Place(NamedTuple):
    word: int  # of the frame
    offset: int
    layout: Layout | None = None  # if it holds floats


class Step(NamedTuple):
    """A kernel stops the replay by counting a doubt. Without a settler, that is the end of it."""

    plan: Plan
    places: Sequence[Place]
    settler: Settler | None


class _Arena:
    def __init__(self) -> None:
        memory = np.empty(ARENA_BYTES + LINE_BYTES, np.uint8)  # only what is used takes pages
        aligned = memory[-memory.ctypes.data % LINE_BYTES :][:FREE]
        self.address, self.words = aligned.ctypes.data, memoryview(aligned.data).cast("q")
        self.words[2] = _DOUBTS_ROOM


_idle_arenas: list[_Arena] = []


class Replay:
    def __init__(self, steps: Sequence[Step], slots: str, constants: Sequence[Array]) -> None:
        """`slots` has `struct`'s letter for each: Q for an address and d for a number."""
        self._steps, self._constants, self._starts = steps, constants, []
        self.held: int = sum(x.nbytes for x in constants)
        words: list[int] = []
        for number, (plan, places, _) in enumerate(steps):
            self._starts.append(len(words))
            words += [plan.address, number, len(places), *(x for at in places for x in at[:2])]
        self._starts.append(len(words))
        self._words = np.array([*words, 0], np.int64)
        self._address = self._words.ctypes.data
        self._pack = struct.Struct("=" + "Q" * Frame.SLOTS + slots).pack
        self._seats, self._run = max(step.plan.seats for step in steps), _entry()

    def run(self, values: Sequence[float], step: int = 0) -> bool:
        """False if a guard stopped it, which is before any argument has been written to."""
        workers = pool()
        try:
            arena = _idle_arenas.pop()
        except IndexError:
            arena = _Arena()
        while True:
            if self._seats > 1:
                workers.wake(self._seats)
            first = self._address + self._starts[step] * WORD
            self._run(self._pack(0, arena.address, 0, workers.address, first, *values))
            step, doubts = arena.words[0], arena.words[1]
            if not doubts or not self._settle(self._steps[step], arena, values):
                _idle_arenas.append(arena)
                return not doubts
            step += 1

    def _settle(self, step: Step, arena: _Arena, values: Sequence[float]) -> bool:
        if step.settler is None or (count := arena.words[1]) > _DOUBTS_ROOM:
            return False
        frame = [0, arena.address, *[0] * (Frame.SLOTS - 2), *values]
        arrays = [
            at.layout and _view(int(frame[at.word]) + at.offset, at.layout) for at in step.places
        ]
        step.settler(arrays, np.array(arena.words[3 : 3 + count], np.int64))
        return True


class _Memory:
    def __init__(self, address: int, layout: Layout) -> None:
        self.__array_interface__ = {
            "version": 3,
            "typestr": "<f4",
            "data": (address, False),
            "shape": layout[0],
            "strides": layout[1],
        }


def _view(address: int, layout: Layout) -> Array:
    return np.asarray(_Memory(address, layout))


@cache
def _entry() -> Callable[[bytes], None]:
    """Each kernel gets a likeness of a tuple of arrays, with only the words that it reads."""
    f = Function(POINTER)
    (frame,) = f.parameters
    arena, workers, first = (
        (frame + word * WORD).load(POINTER) for word in (Frame.ARENA, Frame.POOL, Frame.STEP)
    )
    launch = (workers + dispatch.Pool.CALLER * WORD).load(POINTER)
    items, addresses = f.array(POINTER, MAX_ARRAYS), f.array(POINTER, MAX_ARRAYS)
    step, doubts = f.variable(first), arena + DOUBTS
    doubts.store(0)
    with f.repeat(lambda: ~step.load().equals(0) & doubts.load().equals(0)):
        plan, number, count = ((step + index * WORD).load() for index in range(3))
        step.add(3 * WORD)
        with f.loop(0, count) as index:
            word, offset = step.load(), (step + WORD).load()
            origin = word.equals(Frame.ITSELF.value).select(
                frame, (frame + word * WORD).load(POINTER)
            )
            address = addresses + index * WORD
            address.store(origin + offset)
            (items + index * WORD).store(address.convert("ptrtoint", I64) - DATA_OFFSET)
            step.add(2 * WORD)
        arena.store(number)
        likeness = items.convert("ptrtoint", I64) - ITEMS_OFFSET
        f.call(launch, workers, *(x.convert("inttoptr", POINTER) for x in (plan, likeness)))
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p)(address_of(f))
