"""Input files: their fingerprints, and saying how one has changed since a golden was written."""

import hashlib
import os
from codecs import BOM_UTF8
from collections.abc import Sequence

from exactgrad.errors import FileError
from exactgrad.goldens.golden import DataFile
from exactgrad.io.files import PathLike, read_bytes
from exactgrad.recipes.training import MAX_TEXT_BYTES


def read_data(path: PathLike, what: str = "data file") -> bytes:
    return read_bytes(path, MAX_TEXT_BYTES, what)


def fingerprint(data: bytes, file: str | None = None) -> DataFile:
    return DataFile(len(data), _sha256(data), _sha256(_with_lf(data)), file)


def describe(file: DataFile) -> str:
    return f"{file.size:,} bytes, SHA-256 {file.sha256[:16]}"


def require_unchanged(data: bytes, recorded: DataFile, name: str) -> None:
    if _sha256(data) == recorded.sha256:
        return
    sizes = f"it has {describe(fingerprint(data))}; the golden's had {describe(recorded)}"
    raise FileError(f"the data file {name} has changed{_how(data, recorded)}: {sizes}")


def matching_data(role: str, recorded: DataFile, paths: Sequence[PathLike]) -> bytes:
    """The first of the files that has the recorded contents."""
    changes = []
    for path in paths:
        data = read_data(path)
        try:
            require_unchanged(data, recorded, os.fspath(path))
        except FileError as change:
            changes.append(str(change))
        else:
            return data
    needed = f"it needs the {role} that it was made from ({describe(recorded)}); use --data FILE"
    raise FileError("; ".join(changes) or needed)


def _how(data: bytes, recorded: DataFile) -> str:
    plain = _with_lf(data)
    if _sha256(plain) == recorded.sha256_lf:
        now = "CRLF" if b"\r\n" in data else "CR" if b"\r" in data else "LF"
        return f" in its line ends only (now {now}; git's autocrlf and some editors convert them)"
    other = plain.removeprefix(BOM_UTF8) if plain.startswith(BOM_UTF8) else BOM_UTF8 + plain
    if _sha256(other) == recorded.sha256_lf:
        is_only_change = abs(len(data) - recorded.size) == len(BOM_UTF8)
        return f" in its byte order mark{'' if is_only_change else ' and line ends'} only"
    return ""


def _with_lf(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
