"""The vector instructions to compile for. The choice changes the speed, never a bit."""

import os
import platform
import sys
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import cache
from typing import NamedTuple

from llvmlite import binding as llvm

from exactgrad.errors import BackendError
from exactgrad.scopes import setting


class Target(NamedTuple):
    name: str
    cpu: str  # LLVM's name for a generic processor of this level
    lanes: int
    # A matrix product keeps rows × vectors of sums in registers.
    tile_rows: int
    tile_vectors: int
    needs: tuple[str, ...] = ()


_AVX2 = ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_X86 = (
    Target("avx512", "x86-64-v4", 16, 6, 4, _AVX512),
    Target("avx2", "x86-64-v3", 8, 6, 2, _AVX2),
    Target("sse", "x86-64", 4, 4, 2),
)
_ARM = (Target("neon", "generic", 4, 5, 4),)
LEVELS = (*_X86, *_ARM)
_written_for: ContextVar[Target | None] = ContextVar("level", default=None)
# Asked now: a fork during a later call would leave llvmlite locked in the child.
_HOST_CPU: str = llvm.get_host_cpu_name()


def supported_targets() -> tuple[Target, ...]:
    """Those that this processor can run, best first."""
    architecture = llvm.get_process_triple().partition("-")[0]
    if sys.implementation.name != "cpython":
        raise BackendError("the native backend needs CPython")
    if architecture in ("aarch64", "arm64"):
        return _ARM
    if architecture != "x86_64":
        raise BackendError(f"the native backend has no kernels for {platform.machine()}")
    features = llvm.get_host_cpu_features()
    return tuple(level for level in _X86 if all(features.get(name) for name in level.needs))


def writing_for(level: Target) -> AbstractContextManager[None]:
    """For IR that is only read: this processor need not be able to run it."""
    return setting(_written_for, level)


def target() -> Target:
    return _written_for.get() or _chosen_target()


@cache
def _chosen_target() -> Target:
    """EXACTGRAD_VECTOR as it is at first use; else the best."""
    levels = {level.name: level for level in supported_targets()}
    asked = os.environ.get("EXACTGRAD_VECTOR", "").strip().lower() or next(iter(levels))
    if asked not in levels:
        choices = ", ".join(levels)
        raise BackendError(f"EXACTGRAD_VECTOR is {asked!r}, but this processor offers {choices}")
    return levels[asked]


def has_fma() -> bool:
    """Without the instruction, LLVM would call the C library's."""
    return target().name != "sse"


def broadcasts_in_multiply() -> bool:
    """On Zen 4 a broadcast of its own takes an arithmetic slot, and a second load is free."""
    return target().name == "avx512" and _HOST_CPU == "znver4"
