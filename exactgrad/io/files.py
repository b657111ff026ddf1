"""Reading within a limit and writing all or nothing. Every failure is a one-line FileError."""

import errno
import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeAlias

from exactgrad.errors import FileError

PathLike: TypeAlias = str | os.PathLike[str]

_CHUNK_BYTES = 1 << 24
_OPENING_BYTES = 4096


@contextmanager
def reading(path: PathLike, what: str) -> Iterator[BinaryIO]:
    with _reporting(f"cannot read the {what}", path), open(_not_a_folder(path), "rb") as file:
        yield file


def read_bytes(path: PathLike, limit: int, what: str = "file") -> bytes:
    """The whole file, which may be a pipe. `what` names it in errors, as in "golden"."""
    chunks: list[bytes] = []
    with reading(path, what) as file:
        size, total = os.fstat(file.fileno()).st_size, 0
        while max(size, total) <= limit and (chunk := file.read(_CHUNK_BYTES)):
            chunks.append(chunk)
            total += len(chunk)
    if max(size, total) > limit:
        raise FileError(f"the {what} {os.fspath(path)} is over the limit of {limit:,} bytes")
    return b"".join(chunks)


def write_atomically(path: PathLike, data: bytes) -> None:
    """Replace the file, or what it links to, in one step; on any failure it stays as it was."""
    with _reporting("cannot write", path):
        if _is_stream(path):
            Path(path).write_bytes(data)
            return
        target = _target(path)
        with _scratch_beside(target) as file:
            with file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            with suppress(FileNotFoundError):
                os.chmod(file.name, stat.S_IMODE(target.stat().st_mode))
            os.replace(file.name, target)


def check_writable(path: PathLike, keep: Iterable[PathLike] = ()) -> None:
    """Fail now, not after a long run, if `path` cannot be written or is one of `keep`."""
    with _reporting("cannot write", path):
        if _is_stream(path):
            return
        for other in keep:
            if _is_same_file(path, other):
                raise OSError(f"that would overwrite {os.fspath(other)}, which this run also uses")
        with _scratch_beside(_target(path)):
            pass


class Output(NamedTuple):
    """A kind of file that a command writes. It replaces only an empty file, or one of its kind."""

    noun: str
    opening: bytes  # a pattern for how one starts

    def check_destination(self, path: PathLike, keep: Iterable[PathLike] = ()) -> None:
        check_writable(path, keep)
        if os.path.isfile(path):
            with reading(path, "file") as file:
                opening = file.read(_OPENING_BYTES)
            if opening and not opening.isspace() and not re.match(self.opening, opening, re.DOTALL):
                raise FileError(f"cannot write {os.fspath(path)}: it exists and is no {self.noun}")


def _is_same_file(a: PathLike, b: PathLike) -> bool:
    try:
        return os.path.samefile(a, b)
    except OSError:
        return os.path.realpath(a) == os.path.realpath(b)


def _is_stream(path: PathLike) -> bool:
    """A device or a pipe is written to: renaming over it would destroy it."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def _not_a_folder(path: PathLike) -> PathLike:
    if os.path.isdir(path):
        raise OSError("it is a folder")
    return path


def _target(path: PathLike) -> Path:
    if not os.path.basename(_not_a_folder(path)):
        raise OSError("that is no file name")
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise OSError(f"there is no folder {target.parent}")
    with suppress(FileNotFoundError):
        target.stat()  # finds a loop of links, and a name that is too long
        if not os.access(target, os.W_OK):
            raise OSError(errno.EACCES, "it is read-only")
    return target


@contextmanager
def _scratch_beside(target: Path) -> Iterator[BinaryIO]:
    # Not tempfile, whose files ignore the umask.
    scratch = target.with_name(f".exactgrad-{os.urandom(8).hex()}.tmp")
    try:
        with open(scratch, "xb") as file:
            yield file
    finally:
        with suppress(OSError):
            scratch.unlink()


@contextmanager
def _reporting(action: str, path: PathLike) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:  # ValueError: a NUL in the name
        reason = getattr(error, "strerror", None) or str(error)
        raise FileError(f"{action} {os.fspath(path)}: {reason[:1].lower()}{reason[1:]}") from error
