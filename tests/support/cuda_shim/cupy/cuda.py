"""cupy.cuda. It asserts what a real device would punish, or silently get wrong."""

import ctypes
import os
import threading
from itertools import count
from types import SimpleNamespace

import numpy as np

from . import building

CAPACITY = 8 << 30
LEGACY = 1  # cudaStreamLegacy
POISON = 0xFF  # NaN as a float
GUARD = bytes([POISON]) * 256

_thread = threading.local()
_overruns = []


class CUDARuntimeError(RuntimeError):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


class CUDADriverError(RuntimeError):
    pass


def lacks(what):
    return os.environ.get("CUDA_SHIM_LACKS") == what


def _check_state():
    assert vars(_thread).get("entered"), "a call relied on the thread's current device"
    # Handle 0 will not do: CUPY_CUDA_PER_THREAD_DEFAULT_STREAM makes it each thread's own stream.
    assert get_current_stream().ptr == LEGACY, "a call was on a stream that other threads are not"
    if _overruns:
        raise AssertionError(f"a write went outside a buffer of {_overruns.pop()} bytes")


class Device:
    id = 0

    def __enter__(self):
        _thread.entered = vars(_thread).get("entered", 0) + 1

    def __exit__(self, *error):
        _thread.entered -= 1

    def synchronize(self):
        _check_state()


class Stream:
    def __init__(self, ptr=None, non_blocking=False):
        self.ptr = ptr

    @classmethod
    def from_external(cls, stream):
        version, ptr = stream.__cuda_stream__()
        assert version == 0
        return cls(ptr)

    def use(self):
        _thread.stream = self


Stream.null = Stream(0)


def get_current_stream():
    return vars(_thread).get("stream", Stream.null)


class _Memory:
    """Poisoned when new and when dropped, with a guard at each end."""

    def __init__(self, pool, size):
        self.pool, self.size = pool, size
        self.bytes = np.full(size + 2 * len(GUARD), POISON, np.uint8)
        self.ptr = self.bytes.ctypes.data + len(GUARD)
        pool.used += size

    def __del__(self, guard=GUARD, poison=POISON, overruns=_overruns):
        if not self.bytes[: len(guard)].tobytes() == guard == self.bytes[-len(guard) :].tobytes():
            overruns.append(self.size)
        self.bytes.fill(poison)
        self.pool.used -= self.size


class MemoryPool:
    used = 0

    def malloc(self, size):
        _check_state()
        if lacks("memory") or self.used + size > CAPACITY:
            raise MemoryError(f"Out of memory allocating {size:,} bytes")
        return _Memory(self, size)

    def used_bytes(self):
        return self.used


class Module:
    def load(self, image):
        _check_state()
        self.library = building.kernel(image.decode())
        self.launches = count()

    def get_function(self, name):
        assert hasattr(self.library, name)
        return self._launch

    def _launch(self, grid, block, args):
        _check_state()
        (blocks,), (threads,), (struct,) = grid, block, args
        assert 1 <= blocks < 1 << 31, f"a grid of {blocks} blocks"
        assert 1 <= threads <= 1024, f"a block of {threads} threads"
        assert struct.size == 1, "CuPy passes only an array of one element by value"
        wanted = self.library.argument_bytes()
        assert struct.nbytes == wanted <= 4096, f"{struct.nbytes} bytes for a struct of {wanted}"
        # No result may depend on which block or thread goes first.
        backwards = next(self.launches) % 2
        words, sizes = ctypes.c_void_p(struct.ctypes.data), (int(blocks), int(threads))
        agreed = self.library.run_grid(words, *sizes, backwards, *building.runtime())
        assert agreed, "some threads ended while others waited at a barrier"


def _device_count():
    if lacks("device"):
        raise CUDARuntimeError(100, "cudaErrorNoDevice: no CUDA-capable device is detected")
    return 1


def _memcpy(target, source, size, kind):
    _check_state()
    ctypes.memmove(target, source, size)


driver = SimpleNamespace(CUDADriverError=CUDADriverError)
runtime = SimpleNamespace(
    CUDARuntimeError=CUDARuntimeError,
    driverGetVersion=lambda: 0 if lacks("driver") else 12090,
    runtimeGetVersion=lambda: 13000 if lacks("a driver for CuPy") else 12090,
    getDeviceCount=_device_count,
    getDeviceProperties=lambda device: {"name": b"host shim, not a GPU", "major": 7, "minor": 5},
    memcpy=_memcpy,
    memcpyHostToDevice=1,
    memcpyDeviceToHost=2,
)
