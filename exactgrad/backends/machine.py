"""What a report says about where it was made. No name or path of the machine is in it."""

import platform
import sys
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import numpy as np

from exactgrad import __version__
from exactgrad.backends.selection import current_backend, use_backend

_ARITHMETIC = ("softfloat", "backends", "arith", "ops", "prove")


def processor_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def describe_backend(name: str) -> str:
    with use_backend(name):
        return current_backend().kernels.describe()


def machine_facts(backends: Sequence[str]) -> dict[str, str]:
    return {
        "exactgrad": f"exactgrad {__version__}",
        "source": _source_digest(),
        "system": f"{platform.system()} {platform.machine()}, {sys.byteorder}-endian",
        "processor": processor_name(),
        "python": f"{platform.python_implementation()} {platform.python_version()}",
        "numpy": f"numpy {np.__version__}",
        **{name: describe_backend(name) for name in backends},
    }


def _source_digest() -> str:
    """Of the code that computes and checks, because a version number outlives many edits."""
    root, hasher = Path(__file__).parents[1], sha256()
    files = (path for folder in _ARITHMETIC for path in (root / folder).rglob("*.py"))
    for path in sorted(files, key=lambda path: path.parts):
        hasher.update(sha256(path.read_bytes().replace(b"\r\n", b"\n")).digest())
    return hasher.hexdigest()[:16]
