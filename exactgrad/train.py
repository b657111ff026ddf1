"""Trains a new byte-level model on a text, or fine-tunes a pretrained one, with checkpoints."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from exactgrad import models
from exactgrad import softfloat as sf
from exactgrad.backends.selection import current_numerics, use_numerics, use_order
from exactgrad.checkpoints.folder import CheckpointFolder, folder_beside
from exactgrad.checkpoints.resume import ResumableRecorder
from exactgrad.cluster.train import contributions_from
from exactgrad.errors import ArgumentError, FileError
from exactgrad.goldens.data_files import fingerprint, read_data
from exactgrad.goldens.format import write_golden
from exactgrad.goldens.golden import GOLDEN, Golden, Header
from exactgrad.goldens.pretrained import TEXT, TOKENS, PretrainedModel, model_header, tokens_pin
from exactgrad.goldens.record import Progress, record
from exactgrad.goldens.runs import recipe_header, run_of
from exactgrad.io.files import PathLike, check_writable, read_bytes, write_atomically
from exactgrad.io.plots import PLOT
from exactgrad.io.text import printable
from exactgrad.models.sources import COMPANION_FILES, MAX_JSON_BYTES, is_safetensors
from exactgrad.models.storage import MODEL_FILE
from exactgrad.models.tokenizer import MAX_TOKENIZER_BYTES, TextStream
from exactgrad.recipes.datasets import example_of
from exactgrad.recipes.pretrained import FINETUNE, FinetuneSettings, finetuning
from exactgrad.recipes.training import TRAIN, TextTraining, Training, TrainSettings
from exactgrad.teach.loss_curve import LossCurve

if TYPE_CHECKING:
    from exactgrad.cluster.pool import Cluster


class TrainingJob:
    """Checks its inputs and outputs at once. Train, save and sample inside `started()`."""

    def __init__(
        self,
        text_path: str,
        base: str | None,
        options: dict[str, Any],
        order: str,
        *,
        golden_path: str | None,
        out: str | None,
        plot: str | None,
        every: int | None,
        resume: bool,
        folder: str | None,
        notify: Callable[[str], None],
        warn: Callable[[str], None],
    ) -> None:
        """`base` names a model to fine-tune, and `options` replace the default settings."""
        self._text_path, self._base, self._order = text_path, base, order
        self._golden_path, self._out, self._plot = golden_path, out, plot
        self._curve = None if plot is None else LossCurve(plot)
        text = read_data(text_path, "text")
        self.source = source = (
            _NewModel(options, text) if base is None else _FinetunedModel(options, text, base, out)
        )
        outputs = [golden_path, out, plot]
        self.checkpoints = _Checkpoints(every, resume, folder, text_path, outputs, notify, warn)
        _check_outputs([text_path, *source.reads], golden_path, out, plot, source.extra_files)
        with use_numerics(self.checkpoints.numerics()):
            self._header = source.header(order, golden_path is not None or self.checkpoints.is_on)

    @contextmanager
    def started(self) -> Iterator[int]:
        """Builds or resumes the model on the backend in force, and gives its parameter count."""
        with use_order(self._order), use_numerics(self._header.numerics), self.checkpoints:
            self._training = self.source.start()
            self.checkpoints.prepare(self._header, self._training, self._curve)
            yield sum(parameter.numel() for parameter in self.source.model.parameters())

    def train(self, progress: Progress, cluster: Cluster | None = None) -> Golden:
        if cluster:
            self._training.spread = partial(contributions_from, cluster)
        if self._curve is not None:
            progress = self._curve.noting(progress)
        return self.checkpoints.record(
            self._header, self._training, progress, bool(self._golden_path)
        )

    def save(self, golden: Golden) -> list[str]:
        """Gives the paths written. An output that fails does not cost the others."""
        writers: list[tuple[str | None, Callable[[str], None]]] = [
            (self._golden_path, partial(write_golden, golden)),
            (self._out, self.source.save),
            (self._plot, lambda path: self._draw()),
        ]
        saved, failures = [], []
        for path, write in writers:
            try:
                if path is not None:
                    write(path)
                    saved.append(path)
            except FileError as error:
                failures.append(str(error))
        if failures:
            raise FileError("; ".join([*failures, *(f"wrote {path}" for path in saved)]))
        return saved

    def _draw(self) -> None:
        assert self._curve is not None
        action = "Training" if self._base is None else f"Fine-tuning {self._base}"
        title = printable(f"{action} on {Path(self._text_path).name}")
        self._curve.write(title, "byte" if self._base is None else "token")


class _NewModel:
    def __init__(self, options: dict[str, Any], text: bytes) -> None:
        self.settings = TrainSettings(**options)
        self.size = f"{len(text):,} bytes"
        self.reads: list[PathLike] = []
        self.extra_files: list[str] = []
        self._text = text

    def header(self, order: str, is_pinned: bool) -> Header:
        return recipe_header(TRAIN, self.settings, {TEXT: self._text}, order)

    def start(self) -> Training:
        self._training = TextTraining(self.settings, self._text)
        self.model = self._training.model
        return self._training

    def save(self, out: str) -> None:
        assert isinstance(self.model, models.Llama)
        models.save(self.model, out)

    def sample(self, length: int, prompt: str) -> str:
        lead = os.fsencode(prompt)
        return (lead + self._training.sample(length, lead)).decode("utf-8", "backslashreplace")


class _FinetunedModel:
    def __init__(self, options: dict[str, Any], text: bytes, name: str, out: str | None) -> None:
        for option in options.keys() - vars(FinetuneSettings()).keys():
            raise ArgumentError(f"--{option.replace('_', '-')} is set by the model of --from")
        self._pretrained = source = PretrainedModel(name, may_bridge=False)
        if source.source.tokenizer_path and out and is_safetensors(out):
            raise ArgumentError("--out must be a folder, so that it can hold the tokenizer")
        self._text, self._tokens = text, example_of(source.tokenizer().encode(text))
        count = len(self._tokens.ids)
        fitting = min(FinetuneSettings.context, source.config.max_position_embeddings, count - 1)
        self.settings = FinetuneSettings(**{"context": max(1, fitting), **options})
        self.size = f"{count:,} tokens"
        wanted = COMPANION_FILES if out and not is_safetensors(out) else ()
        paths = {file: path for file in wanted if (path := source.source.find(file))}
        self._companions = {file: read_bytes(paths[file], MAX_TOKENIZER_BYTES) for file in paths}
        self.reads = [*source.paths, *paths.values()]
        self.extra_files = list(paths)

    def header(self, order: str, is_pinned: bool) -> Header:
        data = {TEXT: fingerprint(self._text), TOKENS: tokens_pin([self._tokens])}
        pins = self._pretrained.pins if is_pinned else {}
        return model_header(FINETUNE, self.settings, data | pins, order)

    def start(self) -> Training:
        self.model = models.load(self._pretrained.source)
        return finetuning(self.settings, self.model, [self._tokens])

    def save(self, out: str) -> None:
        models.save(self.model, out)
        for file, contents in self._companions.items():
            write_atomically(Path(out, file), contents)

    def sample(self, length: int, prompt: str) -> str:
        tokenizer, stop = self._pretrained.tokenizer(), self.model.config.eos_token_ids
        lead = list(tokenizer.encode(os.fsencode(prompt))) or self._tokens.ids[:1].tolist()
        stream = TextStream(tokenizer, lead)
        written = models.generate(self.model, lead, length, seed=self.settings.seed)
        pieces = [stream.add(token) for token in written if token not in stop]
        return "".join([prompt, *pieces, stream.flush()])


class _Checkpoints(ExitStack):
    """Holds the folder for as long as its block lasts."""

    def __init__(
        self,
        every: int | None,
        resume: bool,
        path: str | None,
        text_path: str,
        outputs: Sequence[str | None],
        notify: Callable[[str], None],
        warn: Callable[[str], None],
    ) -> None:
        """The folder is named after the first of `outputs` that is given, or else the text."""
        super().__init__()
        self.is_on = bool(every or resume)
        if path is not None and not (self.is_on and path):
            raise ArgumentError("--checkpoints needs a folder, and --checkpoint-every or --resume")
        paths = [output for output in outputs if output]
        self._folder = CheckpointFolder(path or folder_beside([*paths, Path(text_path).name][0]))
        self._every, self._resume = every, resume
        self._notify, self._warn = notify, warn
        self._recorder: ResumableRecorder | None = None
        self._damaged: list[str] = []
        if self.is_on and os.path.realpath(self._folder.path) in map(os.path.realpath, paths):
            raise ArgumentError(f"{self._folder.path} cannot also be the checkpoints' folder")
        for output in paths:
            self._folder.require_spared(output)

    def numerics(self) -> int:
        """A resumed run goes on under the version with which it began."""
        return (self._folder.numerics() if self._resume else None) or current_numerics()

    def prepare(self, header: Header, training: Training, curve: LossCurve | None) -> None:
        if not self.is_on:
            return
        folder = self._folder
        self.enter_context(folder.claimed())
        if not self._resume and folder.steps():
            raise FileError(
                f"{folder.path} already holds checkpoints: go on with --resume, "
                "or name another folder with --checkpoints"
            )
        check_writable(folder.path_of(training.settings.steps))
        self._recorder = recorder = ResumableRecorder(header, training, folder)
        if self._resume:
            recorder.resume(self._note_damage)
            if step := recorder.start.step:
                self._notify(f"resuming after step {step:,}, from {folder.path_of(step)}")
            else:
                self._notify(f"no checkpoint to resume from in {folder.path}; starting at step 1")
        if curve is not None:
            curve.losses.extend(map(sf.to_float, recorder.history.losses))

    def record(
        self, header: Header, training: Training, progress: Progress, with_nodes: bool
    ) -> Golden:
        if self._recorder is None:
            return record(header, run_of(training.steps), progress, with_nodes)
        try:
            golden = self._recorder.record(self._every, progress)
        except KeyboardInterrupt:
            if advice := self._advice():
                self._warn(advice)
            raise
        except FileError as error:
            raise FileError("; ".join(filter(None, [str(error), self._advice()]))) from error
        self._notify(f"checkpoints are in {self._folder.path}")
        return golden

    def report(self) -> dict[str, Any]:
        if self._recorder is None:
            return {}
        return {
            "checkpoints": os.fspath(self._folder.path),
            "resumed_after": self._recorder.start.step,
            "damaged_checkpoints": self._damaged,
        }

    def _advice(self) -> str:
        step = self._recorder and self._recorder.saved_step
        return f"step {step:,} is saved in {self._folder.path}; --resume goes on" if step else ""

    def _note_damage(self, message: str) -> None:
        self._damaged.append(message)
        self._warn(f"warning: {message}")


def _check_outputs(
    inputs: Sequence[PathLike],
    golden_path: str | None,
    out: str | None,
    plot: str | None,
    extra_files: Sequence[str],
) -> None:
    paths = [path for path in (golden_path, plot) if path is not None]
    if out is not None:
        paths += _made_by_saving(out, extra_files)
    for index, path in enumerate(paths):
        check_writable(path, keep=[*inputs, *paths[:index]])
    if golden_path is not None:
        GOLDEN.check_destination(golden_path)
    if plot is not None:
        PLOT.check_destination(plot)
    if out and is_safetensors(out):
        MODEL_FILE.check_destination(out)
    if out and Path(out).is_dir():
        _check_folder(Path(out), extra_files)


def _check_folder(folder: Path, extra_files: Sequence[str]) -> None:
    config = folder / "config.json"
    if config.exists() and not any(folder.glob("model.safetensors*")):
        raise ArgumentError(f"{folder} holds a config.json that is no model's; choose another")
    if not config.exists():
        MODEL_FILE.check_destination(folder / "model.safetensors")
    if config.is_file() and b'"transformers_version"' in read_bytes(config, MAX_JSON_BYTES):
        raise ArgumentError(f"{folder} holds a model that transformers saved; choose another")
    for file in COMPANION_FILES:
        if (folder / file).exists() and file not in extra_files:
            raise ArgumentError(f"{folder} holds another model's {file}; choose another")


def _made_by_saving(out: str, extra_files: Sequence[str]) -> list[str]:
    """The files that `models.save` writes, or else the first folder that it has to make."""
    if not out or out.lower().endswith(".safetensors"):
        return [out]
    missing = [path for path in (Path(out), *Path(out).parents) if not path.exists()]
    files = [Path(out, name) for name in ("model.safetensors", "config.json", *extra_files)]
    return [str(path) for path in missing[-1:] or files]
