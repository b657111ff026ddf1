"""The code and the data that a run reads, in this process and in those that it starts."""

import hashlib
import json
import os
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing import spawn
from tempfile import TemporaryDirectory
from typing import Any

from exactgrad.scripts.hooks import frames, is_users, is_within, listening, wrapped
from exactgrad.scripts.processes import CalledWhenUnpickled

PACKAGE, MODULE, DATA = "package", "module", "data"
MAX_FILES = 10_000
MAX_DIGESTED_BYTES, _END_BYTES = 1 << 30, 1 << 20

_SYSTEM = ("/proc/", "/sys/", "/etc/")
# They read caches, and source for messages.
_BYSTANDERS = ("importlib", "linecache", "zipimport", "exactgrad.backends")
_for_life = ExitStack()


def file_digest(path: str) -> str:
    with open(path, "rb") as file:
        if (size := os.fstat(file.fileno()).st_size) <= MAX_DIGESTED_BYTES:
            return hashlib.file_digest(file, "sha256").hexdigest()
        head = file.read(_END_BYTES)
        file.seek(-_END_BYTES, os.SEEK_END)
        return f"{size} bytes, ends {hashlib.sha256(head + file.read()).hexdigest()}"


class Reads:
    """A file is digested when it is first opened, since the run may go on to overwrite it."""

    def __init__(self) -> None:
        self.found: dict[str, dict[str, str]] = {PACKAGE: {}, MODULE: {}, DATA: {}}

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """`found` is filled at the end, with digests by path; a package has only its name."""
        with TemporaryDirectory(prefix="exactgrad-") as folder:
            log = os.path.join(folder, "reads")
            try:
                with _logging(log, time.time_ns()):
                    yield
            finally:
                with suppress(FileNotFoundError), open(log, "rb") as file:
                    for line in file:
                        with suppress(ValueError):  # a child was killed while it wrote
                            kind, name, digest = json.loads(line)
                            self.found[kind].setdefault(name, digest)


@contextmanager
def _logging(log: str, start: int) -> Iterator[None]:
    def prepare(prepare: Callable[[str], dict[str, Any]], name: str) -> dict[str, Any]:
        return prepare(name) | {log: CalledWhenUnpickled(partial(_log_in_child, log, start))}

    with (
        listening(_Listener(log, start), "import", "exec", "open"),
        wrapped(spawn, "get_preparation_data", prepare),
    ):
        yield


def _log_in_child(log: str, start: int) -> None:
    _for_life.enter_context(_logging(log, start))


class _Listener:
    def __init__(self, log: str, start: int) -> None:
        self._log, self._start = log, start
        self._packages, self._files, self._counted = set(sys.stdlib_module_names), {log}, 0

    def __call__(self, event: str, args: tuple[Any, ...]) -> None:
        with suppress(OSError, ValueError):  # the script gets its own error, if one is due
            if event == "import":
                self._imported(args[0].partition(".")[0])
            elif event == "exec":
                self._read(getattr(args[0], "co_filename", ""), is_run=True)
            elif isinstance(args[0], str | bytes | os.PathLike):
                if args[2] & (os.O_TRUNC | os.O_EXCL):
                    self._files.add(os.path.abspath(os.fsdecode(args[0])))
                elif not args[2] & os.O_WRONLY:
                    self._read(os.fsdecode(args[0]), is_run=False)

    def _imported(self, package: str) -> None:
        if package not in self._packages:
            self._packages.add(package)
            self._write(PACKAGE, package, "")

    def _read(self, name: str, is_run: bool) -> None:
        path = os.path.abspath(name)
        # One more than the limit, to show that there were more.
        if self._counted > MAX_FILES or path in self._files or not is_users(path):
            return
        # A hidden file, such as .env, may hold secrets that a digest would let one guess.
        if path.startswith(_SYSTEM) or os.path.basename(path).startswith("."):
            return
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode) and (is_run or _is_for_the_script()):
            self._files.add(path)
            # Else the run wrote it after all: from C, in a child, or under another name.
            if not self._start <= status.st_mtime_ns <= time.time_ns():
                self._counted += 1
                kind = MODULE if is_run or path.endswith(".py") else DATA
                self._write(kind, path, file_digest(path))

    def _write(self, *row: str) -> None:
        with open(self._log, "ab", buffering=0) as file:
            file.write(f"{json.dumps(row)}\n".encode())


def _is_for_the_script() -> bool:
    """Rather than for a package that is being imported."""
    for frame in frames():
        if is_users(frame.f_code.co_filename):
            break
        module = str(frame.f_globals.get("__name__"))
        if frame.f_code.co_name == "<module>" or is_within(module, *_BYSTANDERS):
            return False
    return True
