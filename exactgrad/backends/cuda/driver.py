"""Memory, copies and launches, through CuPy, which computes nothing for us.

CuPy's current device and stream belong to the thread, and the user's own code may change them.
So each call here enters the device that was current at first use, and its legacy default stream,
and then puts the thread's own back. That one stream orders all threads' kernels and copies, and
makes it safe to reuse a buffer that was dropped while a kernel still waits to read it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from threading import Lock
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from exactgrad.backends.arrays import Shape
from exactgrad.backends.cuda import nvrtc
from exactgrad.errors import BackendError

Launch = Callable[[int, int, Sequence[int]], None]

_WORD_MASK = (1 << 64) - 1
_OUT_OF_MEMORY, _NO_DEVICE = 2, 100  # the same numbers in the runtime's API and the driver's
_opening = Lock()


class Memory(Protocol):
    @property
    def ptr(self) -> int: ...


class _LegacyStream:
    """Not `Stream.null`, which CUPY_CUDA_PER_THREAD_DEFAULT_STREAM makes each thread's own."""

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, 1  # the protocol's version, and cudaStreamLegacy


class _Session(NamedTuple):
    cuda: Any  # cupy.cuda
    device: Any
    stream: Any
    pool: Any  # our own, since a user may give CuPy any allocator
    architecture: str
    description: str


def _import_cupy() -> Any:
    try:
        return import_module("cupy")
    except ImportError as error:
        if error.name == "cupy":
            raise BackendError(f"the cuda backend needs cupy: {nvrtc.INSTALL_HINT}") from error
        # CuPy wraps the cause in a page of advice.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise BackendError(f"the cuda backend cannot import cupy: {cause}") from error


def _refusal(error: Exception) -> BackendError:
    status = getattr(error, "status", None)
    if status == _NO_DEVICE:
        return BackendError("the cuda backend found no CUDA device")
    if status == _OUT_OF_MEMORY:
        return BackendError("the CUDA device is out of memory")
    return BackendError("the CUDA device failed: " + str(error).partition("\n")[0])


def _session() -> _Session:
    with _opening:  # or two threads could each open their own device
        return _open()


@cache
def _open() -> _Session:
    cupy = _import_cupy()
    cuda, runtime = cupy.cuda, cupy.cuda.runtime
    try:
        major, rest = divmod(runtime.driverGetVersion(), 1000)
        driver = f"CUDA {major}.{rest // 10}"
        if not major:
            raise BackendError("the cuda backend found no NVIDIA driver")
        if major < 12:
            raise BackendError(f"the NVIDIA driver is for {driver}; the cuda backend needs 12")
        # Beside PyTorch's NVRTC 13, even the bindings for CUDA 12 load that one.
        for name, needs in ("CuPy", runtime.runtimeGetVersion() // 1000), ("NVRTC", nvrtc.major()):
            if major < needs:
                raise BackendError(
                    f"the NVIDIA driver is for {driver}, but this {name} needs {needs}: update "
                    f"the driver, or in a new environment {nvrtc.INSTALL}"
                )
        runtime.getDeviceCount()  # raises if there is none
        device = cuda.Device()
        facts = runtime.getDeviceProperties(device.id)
    except runtime.CUDARuntimeError as error:
        raise _refusal(error) from error
    capability = 10 * facts["major"] + facts["minor"]
    description = (
        f"{facts['name'].decode(errors='replace')} (sm_{capability}), driver for {driver}, "
        f"NVRTC {nvrtc.version()}, CuPy {cupy.__version__}"
    )
    architecture = nvrtc.architecture_for(capability)
    stream = cuda.Stream.from_external(_LegacyStream())
    return _Session(cuda, device, stream, cuda.MemoryPool(), architecture, description)


@contextmanager
def _entered() -> Iterator[_Session]:
    session = _session()
    cuda = session.cuda
    try:
        with session.device:
            # Not `with stream`, whose exit forgets a stream that the user chose with `use()`.
            theirs = cuda.get_current_stream()
            session.stream.use()
            try:
                yield session
            finally:
                theirs.use()
    except (cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError) as error:
        raise _refusal(error) from error


def open_device() -> str:
    """Describes the device for reports, or says why there is none to use."""
    return _session().description


def allocate(nbytes: int) -> Memory:
    """The memory goes back to the pool when the result is dropped."""
    with _entered() as session:
        try:
            memory: Memory = session.pool.malloc(nbytes)
        except (MemoryError, OverflowError) as error:
            raise BackendError(
                f"the CUDA device is out of memory: {nbytes:,} bytes do not fit "
                f"beside the {session.pool.used_bytes():,} in use"
            ) from error
    return memory


def upload(address: int, host: NDArray[Any]) -> None:
    """`host` may be changed or dropped as soon as this returns."""
    with _entered() as session:
        runtime = session.cuda.runtime
        runtime.memcpy(address, host.ctypes.data, host.nbytes, runtime.memcpyHostToDevice)


def download(address: int, host: NDArray[Any]) -> None:
    """Waits for the kernels started so far."""
    with _entered() as session:
        runtime = session.cuda.runtime
        runtime.memcpy(host.ctypes.data, address, host.nbytes, runtime.memcpyDeviceToHost)


def synchronize() -> None:
    with _entered() as session:
        session.device.synchronize()


@cache
def _struct_of(count: int) -> np.dtype[np.void]:
    return np.dtype([("words", np.uint64, (count,))])


def load(source: str) -> Launch:
    """`source` defines `kernel`, whose one argument is a struct of 64-bit words."""
    with _entered() as session:
        # RawModule would want a file, and would read it only at the first launch on each device.
        module = session.cuda.Module()
        module.load(nvrtc.image(source, session.architecture))
        kernel = module.get_function("kernel")  # which keeps the module loaded

    def launch(blocks: int, threads: int, words: Sequence[int]) -> None:
        if blocks:  # CuPy would make none into one
            packed = np.array([word & _WORD_MASK for word in words], np.uint64)
            # CuPy passes a host array of one element by value.
            arguments = packed.view(_struct_of(len(words)))
            with _entered():
                kernel((blocks,), (threads,), (arguments,))

    return launch


class Buffer:
    """Memory on the device, for the host's integers or an array's elements."""

    def __init__(self, size: int) -> None:
        self._memory = allocate(max(size, 1))
        self.address: int = self._memory.ptr

    @classmethod
    def holding(cls, host: NDArray[Any]) -> Self:
        buffer = cls(host.nbytes)
        if host.size:
            upload(buffer.address, np.ascontiguousarray(host))
        return buffer

    def read(self, shape: Shape, dtype: Any, offset: int = 0) -> NDArray[Any]:
        host = np.empty(shape, dtype)
        if host.size:
            download(self.address + offset, host)
        return host
