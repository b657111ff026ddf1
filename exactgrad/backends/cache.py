"""Machine code on disk. A cache that is missing, damaged or read-only costs time and no more.

An entry is named by a hash of all that went into it, and begins with a hash of its name and its
code, so neither an old nor a damaged nor a misplaced entry is ever loaded.
"""

import os
import sys
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from exactgrad.errors import FileError
from exactgrad.io.files import check_writable, read_bytes, write_atomically

MAX_ENTRIES = 4096
_MAX_ENTRY_BYTES = 1 << 26
_SUFFIX = ".kernel"
_SEAL_BYTES = 32


def cache_folder() -> Path | None:
    """None for an account with no home."""
    if chosen := os.environ.get("EXACTGRAD_CACHE_DIR", "").strip():
        return Path(chosen)
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    try:
        return Path(base or Path.home() / ".cache", "exactgrad")
    except RuntimeError:
        return None


def _seal(key: str, code: bytes) -> bytes:
    return sha256(key.encode() + code).digest()


def recall(key: str) -> bytes | None:
    if folder := cache_folder():
        with suppress(FileError):
            entry = read_bytes(folder / (key + _SUFFIX), _MAX_ENTRY_BYTES, "kernel")
            seal, code = entry[:_SEAL_BYTES], entry[_SEAL_BYTES:]
            return code if seal == _seal(key, code) else None
    return None


def remember(key: str, code: bytes) -> None:
    if folder := cache_folder():
        with suppress(OSError, FileError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            _drop_oldest(folder)
            write_atomically(folder / (key + _SUFFIX), _seal(key, code) + code)


def survey() -> dict[str, Any]:
    """Where the cache is, what it holds, and why it cannot grow, if so."""
    folder = cache_folder()
    if folder is None:
        raise FileError("this account has no home folder; set EXACTGRAD_CACHE_DIR")
    keys = [entry.stem for entry in folder.glob("*" + _SUFFIX)]
    damaged = [key for key in keys if recall(key) is None]
    facts = {"folder": str(folder), "entries": len(keys), "damaged": len(damaged)}
    try:
        check_writable(folder / ("new" + _SUFFIX))
    except FileError as error:
        return facts | {"unwritable": str(error).rpartition(_SUFFIX + ": ")[2]}
    return facts | {"unwritable": None}


@cache
def _drop_oldest(folder: Path) -> None:
    """Once a process."""
    entries = list(folder.glob("*" + _SUFFIX))
    if len(entries) > MAX_ENTRIES:
        with suppress(OSError):  # another process may be doing the same
            for entry in sorted(entries, key=os.path.getmtime)[: -MAX_ENTRIES // 2]:
                entry.unlink()
