"""Records a training run so that it can be stopped at any moment and resumed."""

import hashlib
import io
import json
from array import array
from collections.abc import Callable
from dataclasses import replace

from exactgrad.checkpoints.folder import CheckpointFolder, require_same_run
from exactgrad.checkpoints.format import (
    Checkpoint,
    DamagedCheckpointError,
    Prefix,
    checkpoint_of,
    compact_json,
)
from exactgrad.errors import FileError
from exactgrad.goldens.chain import BEGINNING, ChainObserver, StepRecord
from exactgrad.goldens.format import (
    entry_fields,
    header_fields,
    take_entry,
    take_header,
    take_nodes,
)
from exactgrad.goldens.golden import Entry, Golden, Header, NodePin, hex_bits
from exactgrad.goldens.record import Progress, is_sketched, no_progress, stride_of
from exactgrad.goldens.runs import run_of
from exactgrad.io.documents import DamageError, Fields
from exactgrad.recipes.training import Training
from exactgrad.tensors import wrap


class History:
    """What the golden and the plot need of the steps so far: a line a step, in a growing file.

    The checkpoints share it. If each held its own copy, their total size would grow as a square.
    """

    def __init__(self, header: Header) -> None:
        self.header = header
        self.text = bytearray(f"{compact_json(header_fields(header))}\n".encode())
        self.losses = array("L")  # as bits
        self._steps: int = header.settings["steps"]
        self._stride = stride_of(self._steps)
        self._hasher = hashlib.sha256(self.text)
        self._entries: list[Entry] = []
        self._nodes: list[NodePin] = []

    @property
    def prefix(self) -> Prefix:
        return Prefix(len(self.text), self._hasher.hexdigest())

    def add(self, seen: StepRecord, first_nodes: list[NodePin]) -> None:
        """Keeps of the entry just what `Recorder` does, in a run whose steps are all alike."""
        entry = seen.entry
        assert entry.loss is not None
        line, is_last = hex_bits(entry.loss), entry.step == self._steps
        if entry.step == 1 or is_last or entry.step % self._stride == 0:
            entry = seen.sketched_entry() if is_sketched(self.header, seen, is_last) else entry
            is_brief, digest = 1 < entry.step < self._steps, entry.state_digest
            kept = replace(entry, is_brief=is_brief, state_digest=digest if is_last else None)
            nodes = {"nodes": [node._asdict() for node in first_nodes]} if first_nodes else {}
            line += f" {compact_json(entry_fields(kept) | nodes)}"
        self._append(f"{line}\n".encode())

    def take_over(self, text: bytes) -> None:
        """Begin with a saved history of the same run."""
        try:
            for line in io.BytesIO(text[text.index(b"\n") + 1 :]):
                self._append(line)
        except DamageError:
            raise
        except (ValueError, OverflowError, RecursionError) as error:
            raise DamageError("it has a line that is no step's") from error

    def golden(self) -> Golden:
        return Golden(self.header, self._stride, self._entries, self._nodes)

    def _append(self, line: bytes) -> None:
        loss, _, rest = line.partition(b" ")
        self.losses.append(int(loss, 16))
        if rest:
            fields = Fields(json.loads(rest))
            self._nodes += take_nodes(fields)
            self._entries.append(take_entry(fields, self._entries[0].pins if self._entries else ()))
        self.text += line
        self._hasher.update(line)


def header_in(text: bytes) -> Header | None:
    """Whose history it is, if that can still be read."""
    try:
        return take_header(Fields(json.loads(io.BytesIO(text).readline())))
    except (ValueError, RecursionError):
        return None


class ResumableRecorder:
    """Use it while the folder is claimed."""

    def __init__(self, header: Header, training: Training, folder: CheckpointFolder) -> None:
        self.history = History(header)
        self.start = BEGINNING
        self.saved_step = 0
        self._header = header
        self._training = training
        self._folder = folder
        self._saved_bytes = 0

    def resume(self, warn: Callable[[str], None]) -> None:
        """From the newest sound checkpoint, if there is one. `warn` hears of each damaged one."""
        steps, text = self._folder.steps(), self._folder.read_history()
        for step in reversed(steps):
            try:
                checkpoint = self._folder.read(step, self._header)
                self._restore(checkpoint, text[: checkpoint.history.size])
            except DamagedCheckpointError as error:
                warn(str(error))
            else:
                self._folder.adopt_history(text, checkpoint.history.size)
                return
        if steps and (owner := header_in(text)):
            owner = replace(owner, numerics=self._header.numerics)  # a history does not say
            require_same_run(owner, self._header, f"the folder {self._folder.path}")

    def record(self, every: int | None, progress: Progress = no_progress) -> Golden:
        """Take the steps that are left. The last is always saved, as is the latest on Ctrl-C."""
        latest: tuple[StepRecord, Prefix] | None = None

        def visit(seen: StepRecord) -> bool:
            nonlocal latest
            step = seen.entry.step
            self.history.add(seen, observer.first_nodes if step == 1 else [])
            latest = seen, self.history.prefix  # in one go, as Ctrl-C may come at any time
            if step == self._training.settings.steps or (every and step % every == 0):
                self._save(*latest)
            progress(seen.entry)
            return True

        observer = ChainObserver(visit, start=self.start)
        self._folder.clear_scraps()
        try:
            observer.follow(run_of(self._training.steps), self._header)
        except KeyboardInterrupt:
            if latest is not None and latest[0].entry.step > self.saved_step:
                self._save(*latest)
            raise
        return self.history.golden()

    def _restore(self, checkpoint: Checkpoint, text: bytes) -> None:
        name, path = self._folder.path_of(checkpoint.step), self._folder.history_path
        if not text:  # more likely left behind in a copy than lost, so do not start afresh
            raise FileError(f"cannot resume from {name}: {path} is missing or empty")
        if hashlib.sha256(text).hexdigest() != checkpoint.history.sha256:
            raise DamagedCheckpointError(f"the checkpoint {name} needs a damaged part of {path}")
        try:
            self.history.take_over(text)
        except DamageError as error:
            raise FileError(f"cannot resume from {path}: {error}") from None
        self._training.restore(checkpoint.step, {k: wrap(x) for k, x in checkpoint.state.items()})
        self.start, self.saved_step, self._saved_bytes = checkpoint.link, checkpoint.step, len(text)

    def _save(self, seen: StepRecord, prefix: Prefix) -> None:
        news = bytes(self.history.text[self._saved_bytes : prefix.size])
        self._folder.save(checkpoint_of(self._header, seen, prefix), news)
        self.saved_step, self._saved_bytes = seen.entry.step, prefix.size
