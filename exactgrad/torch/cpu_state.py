"""PyTorch's own threads, and the rounding mode and flush-to-zero in them and in the caller."""

import ctypes
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from exactgrad.backends import fpstate
from exactgrad.backends.threads import get_num_threads
from exactgrad.errors import FloatingPointStateError

GRAIN = 1 << 15  # from this many elements on, PyTorch shares a loop between its threads
_TO_NEAREST = 0
_ENVIRONMENT_BYTES = 512  # more than any system's fenv_t

_checked = threading.local()  # each thread has its own team of PyTorch's
# For the calling thread alone, unlike `torch.set_num_threads`. Windows does not find it this way.
_set_team_size = getattr(ctypes.PyDLL(torch._C.__file__), "omp_set_num_threads", None)


def without_team(function: Callable[..., Any], *args: Any) -> Any:
    """After a loop, PyTorch's threads spin for milliseconds on the cores that ours need."""
    if get_num_threads() == 1 or (count := torch.get_num_threads()) == 1 or not _set_team_size:
        return function(*args)
    _set_team_size(1)
    try:
        return function(*args)
    finally:
        _set_team_size(count)


@contextmanager
def default_state() -> Iterator[None]:
    """IEEE's default for one block. A kernel may then use Python's and numpy's `+ − × ÷`."""
    libm = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    saved = ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
    libm.fegetenv(saved)
    try:
        libm.fesetround(_TO_NEAREST)
        torch.set_flush_denormal(False)
        if problem := fpstate.fault():
            raise FloatingPointStateError(f"the PyTorch bridge cannot be exact: {problem}")
        yield
    finally:
        libm.fesetenv(saved)


def fault_in_threads() -> str | None:
    """A thread keeps the state in which it was started, whatever its parent has set since."""
    count = torch.get_num_threads()
    if count == 1 or getattr(_checked, "count", 0) >= count:
        return None
    # A subnormal, a tie that goes down and a tie that goes up.
    cases = [(1, 1, 2), (0x3F800000, 0x33800000, 0x3F800000), (0x3F800001, 0x33800000, 0x3F800002)]
    a, b, sums = torch.tensor(cases, dtype=torch.int32, device="cpu").T.repeat(1, GRAIN * count)
    if not torch.equal((a.view(torch.float32) + b.view(torch.float32)).view(torch.int32), sums):
        return (
            "PyTorch's threads were started under flush-to-zero or another rounding mode; "
            "call torch.set_num_threads(1)"
        )
    _checked.count = count
    return None
