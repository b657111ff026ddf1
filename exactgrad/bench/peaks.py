"""The peak resident size of a fresh process."""

import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context
from pathlib import Path
from typing import TypeVar

from exactgrad.errors import BackendError, MissingDependencyError

_Found = TypeVar("_Found")


def with_peak(work: Callable[[], _Found]) -> tuple[_Found, float]:
    """What `work` returns in a process of its own, and that process's peak in bytes."""
    if sys.platform != "linux":
        raise MissingDependencyError("this benchmark reads the peak from Linux's /proc")
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        try:
            return process.submit(_measured, work).result()
        except BrokenProcessPool:
            raise BackendError("the benchmark's process died, perhaps for want of memory") from None


def _measured(work: Callable[[], _Found]) -> tuple[_Found, float]:
    found = work()
    # Not getrusage, whose peak a child inherits from its parent.
    kibibytes = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return found, 1024 * int(kibibytes)
