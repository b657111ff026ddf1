"""The folder of one run's checkpoints: finding them, telling whose they are, and saving durably."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from exactgrad.checkpoints.format import (
    MAX_CHECKPOINT_BYTES,
    Checkpoint,
    DamagedCheckpointError,
    checkpoint_bytes,
    read_checkpoint,
)
from exactgrad.errors import FileError
from exactgrad.goldens.golden import Header, header_changes
from exactgrad.goldens.pretrained import ROLE_PREFIX
from exactgrad.io.documents import excerpt
from exactgrad.io.files import PathLike, read_bytes, write_atomically
from exactgrad.io.text import decode
from exactgrad.recipes.settings import with_implied

_CHECKPOINT_NAME = re.compile(r"step-(?!0{8})([0-9]{8})\.safetensors")


def folder_beside(path: PathLike) -> Path:
    """`run.checkpoints` for `run.json`."""
    path = Path(os.path.abspath(path) if Path(path).name in ("", "..") else path)
    return path.parent / f"{path.stem}.checkpoints"


class CheckpointFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.history_path = self.path / "exactgrad-history.txt"
        self._locks = ExitStack()

    def path_of(self, step: int) -> Path:
        return self.path / f"step-{step:08}.safetensors"

    def steps(self) -> list[int]:
        """Those that have a file, in order."""
        with self._reporting("read"):
            names = os.listdir(self.path) if self.path.exists() else []
        return sorted(int(found[1]) for found in map(_CHECKPOINT_NAME.fullmatch, names) if found)

    def require_spared(self, output: PathLike) -> None:
        """Refuse an output that would take the place of a checkpoint or of the history."""
        folder, name = os.path.split(os.path.realpath(output))
        is_ours = name == self.history_path.name or _CHECKPOINT_NAME.fullmatch(name)
        if is_ours and folder == os.path.realpath(self.path):
            raise FileError(f"cannot write {os.fspath(output)}: that name is for the checkpoints")

    def read(self, step: int, header: Header) -> Checkpoint:
        checkpoint = read_checkpoint(path := self.path_of(step))
        require_same_run(checkpoint.header, header, f"the checkpoint {path}")
        if checkpoint.step != step:
            raise DamagedCheckpointError(
                f"the checkpoint {path} is that of step {checkpoint.step:,}"
            )
        return checkpoint

    def numerics(self) -> int | None:
        """The version under which the newest sound checkpoint was saved, if there is one."""
        for step in reversed(self.steps()):
            with suppress(DamagedCheckpointError):
                return read_checkpoint(self.path_of(step)).header.numerics
        return None

    def read_history(self) -> bytes:
        """As it was written, whatever a copy in text mode or an editor has made of it."""
        text = decode(self._stored_history(), "replace")
        lines = (line.strip() for line in text.encode().splitlines())
        return b"".join(line + b"\n" for line in lines if line)

    def adopt_history(self, text: bytes, used: int) -> None:
        """Give the file the spelling of `read_history`, since `save` writes at offsets into it."""
        if not self._stored_history().startswith(text[:used]):
            # Windows replaces no file that is open, and there the old one holds no lock.
            if sys.platform == "win32":
                self._locks.close()
            write_atomically(self.history_path, text)
            self._lock_history()

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Makes the folder and keeps other runs out. The claim ends with the process, too."""
        with self._reporting("write to"):
            self.path.mkdir(parents=True, exist_ok=True)
            _sync_folder(self.path.parent)
        with self._locks:
            self._lock_history()
            yield

    def clear_scraps(self) -> None:
        """Of saves that were killed half way. Each may be as large as a checkpoint."""
        if not self.steps():
            with self._reporting("write to"):
                os.truncate(self.history_path, 0)
        for scrap in self.path.glob(".exactgrad-*.tmp"):
            with suppress(OSError):
                scrap.unlink()

    def save(self, checkpoint: Checkpoint, news: bytes) -> None:
        """`news` end the checkpoint's history. They reach the disk first, since it needs them."""
        with self._reporting("write to"), open(self.history_path, "r+b") as file:
            # Nothing is cut off: whatever lies further on, this run would write again.
            file.seek(checkpoint.history.size - len(news))
            file.write(news)
            file.flush()
            os.fsync(file.fileno())
        write_atomically(self.path_of(checkpoint.step), checkpoint_bytes(checkpoint))
        _sync_folder(self.path)

    def _stored_history(self) -> bytes:
        return read_bytes(self.history_path, MAX_CHECKPOINT_BYTES, "checkpoints' history")

    def _lock_history(self) -> None:
        with self._reporting("write to"):
            file = self._locks.enter_context(open(self.history_path, "ab"))  # noqa: SIM115
        if not _lock(file.fileno()):
            raise FileError(f"another run is using the checkpoints in {self.path}")

    @contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            is_file = isinstance(error, FileExistsError | NotADirectoryError)
            reason = "it is no folder" if is_file else getattr(error, "strerror", None) or error
            problem = f"cannot {action} the checkpoints' folder {self.path}"
            raise FileError(f"{problem}: {str(reason).lower()}") from error


def require_same_run(saved: Header, header: Header, what: str) -> None:
    if changes := list(_changes(saved, header)):
        raise FileError(f"{what} is another run's: {'; '.join(changes)}")


def _changes(saved: Header, header: Header) -> Iterator[str]:
    before, after = (replace(h, settings=with_implied(h.settings)) for h in (saved, header))
    changes = header_changes(before, after)
    roles = set()
    for what, old, new in changes if saved.recipe == header.recipe else changes[:1]:
        if what.startswith("data."):
            roles.add(what.removeprefix("data.").rpartition(".")[0])
        else:
            name = what.replace("_", "-" if "." in what else " ").removeprefix("settings.")
            yield f"it has {name} {excerpt(old)}, not {excerpt(new)}"
    if any(role.startswith(ROLE_PREFIX) for role in roles):
        yield "it began with another model"
    if "text" in roles:
        yield "it has another text"
    elif any(not role.startswith(ROLE_PREFIX) for role in roles):
        yield "it has another tokenizer"


def _sync_folder(path: Path) -> None:
    """So that a new name in it outlasts a power cut. Windows and some file systems cannot."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _lock(descriptor: int) -> bool:
    """False if another process holds the lock. Where there are no locks, none does."""
    if sys.platform != "win32":
        try:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (ImportError, OSError) as error:
            return not isinstance(error, BlockingIOError)
    return True
