"""Room for kernels' results. Large buffers are used again, since fresh pages cost as much as
filling them.

Spare buffers are dropped, the longest unused size first, before the whole would pass the most that
was ever in use by half. A full garbage collection drops them all.
"""

import gc
import threading
from collections import deque
from math import prod
from typing import Any

import numpy as np

from exactgrad.backends.arrays import Array, Shape
from exactgrad.backends.axes import FLOAT_BYTES
from exactgrad.backends.native.launch import current_log
from exactgrad.backends.native.vectors import LINE_BYTES

_LARGE = 1 << 14  # elements
_SLACK = 1.5
_OLDEST_GENERATION = 2


class _Buffer:
    __slots__ = ("address", "memory", "size")

    def __init__(self, size: int) -> None:
        self.size, self.memory = size, np.empty(size + LINE_BYTES, np.uint8)
        # On a cache line, or most of its vectors would straddle two.
        self.address: int = -(-self.memory.ctypes.data // LINE_BYTES) * LINE_BYTES


class _Lease:
    """The base of a result. It dies with the result's last view, and hands the buffer back."""

    __slots__ = ("__array_interface__", "_buffer", "_returned")

    def __init__(self, buffer: _Buffer, shape: Shape, returned: deque[_Buffer]) -> None:
        self._buffer, self._returned = buffer, returned
        data = (buffer.address, False)
        self.__array_interface__ = {"version": 3, "typestr": "<f4", "shape": shape, "data": data}

    def __del__(self) -> None:
        self._returned.append(self._buffer)  # which needs no lock


class _Store:
    def __init__(self) -> None:
        # Nobody waits for this lock, so neither a fork nor a collection can deadlock on it.
        self._lock = threading.Lock()
        self._returned: deque[_Buffer] = deque()
        self._spares: dict[int, list[_Buffer]] = {}
        self._in_use = self._held = self._peak = 0

    def lend(self, shape: Shape, size: int) -> Array:
        if not self._lock.acquire(blocking=False):
            return np.empty(shape, np.float32)
        try:
            return np.asarray(_Lease(self._take(size), shape, self._returned))
        finally:
            self._lock.release()

    def after_collection(self, phase: str, facts: dict[str, Any]) -> None:
        is_full = phase == "stop" and facts["generation"] == _OLDEST_GENERATION
        if is_full and self._lock.acquire(blocking=False):
            try:
                self._shelve_returned()
                self._shrink_to(0)
                self._peak = self._in_use
            finally:
                self._lock.release()

    def _take(self, size: int) -> _Buffer:
        self._shelve_returned()
        if spares := self._spares.pop(size, None):
            buffer = spares.pop()
            if spares:
                self._spares[size] = spares
        else:
            self._shrink_to(_SLACK * max(self._peak, self._in_use + size) - size)
            buffer = _Buffer(size)
            self._held += size
        self._in_use += size
        self._peak = max(self._peak, self._in_use)
        return buffer

    def _shelve_returned(self) -> None:
        while self._returned:
            buffer = self._returned.popleft()
            self._in_use -= buffer.size
            self._spares.setdefault(buffer.size, []).append(buffer)

    def _shrink_to(self, limit: float) -> None:
        while self._held > limit and self._spares:
            size, spares = next(iter(self._spares.items()))
            spares.pop(0)
            self._held -= size
            if not spares:
                del self._spares[size]


_store = _Store()
gc.callbacks.append(_store.after_collection)


def new_result(shape: Shape) -> Array:
    count = prod(shape)
    if (log := current_log.get()) is not None:
        log.results.append(np.empty(shape, np.float32))
        return log.results[-1]
    if count < _LARGE:
        return np.empty(shape, np.float32)
    return _store.lend(shape, count * FLOAT_BYTES)
