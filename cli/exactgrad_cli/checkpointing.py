"""What `train` does about --checkpoint-every, --checkpoints and --resume."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from exactgrad import softfloat as sf
from exactgrad.checkpoints.folder import CheckpointFolder, folder_beside
from exactgrad.checkpoints.resume import ResumableRecorder
from exactgrad.errors import FileError
from exactgrad.goldens.golden import Golden, Header
from exactgrad.goldens.record import Progress, record
from exactgrad.goldens.runs import run_of
from exactgrad.io.files import check_writable
from exactgrad.recipes.training import Training
from exactgrad.teach.loss_curve import LossCurve
from exactgrad_cli.output import echo, report_line


class Checkpointing(ExitStack):
    """Holds the folder for as long as its block lasts."""

    def __init__(
        self,
        every: int | None,
        resume: bool,
        path: str | None,
        text_path: str,
        outputs: Sequence[str | None],
    ) -> None:
        """The folder is named after the first of `outputs` that is given, or else the text."""
        super().__init__()
        self.is_on = bool(every or resume)
        if path is not None and not (self.is_on and path):
            raise click.UsageError(
                "--checkpoints needs a folder, and --checkpoint-every or --resume"
            )
        given = [output for output in outputs if output]
        self._folder = CheckpointFolder(path or folder_beside([*given, Path(text_path).name][0]))
        self._every, self._resume = every, resume
        self._recorder: ResumableRecorder | None = None
        self._damaged: list[str] = []
        if self.is_on and os.path.realpath(self._folder.path) in map(os.path.realpath, given):
            raise click.UsageError(f"{self._folder.path} cannot also be the checkpoints' folder")
        for output in given:
            self._folder.require_spared(output)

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
            recorder.resume(self._warn)
            if step := recorder.start.step:
                report_line(f"resuming after step {step:,}, from {folder.path_of(step)}")
            else:
                report_line(f"no checkpoint to resume from in {folder.path}; starting at step 1")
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
                echo(advice, err=True)
            raise
        except FileError as error:
            raise FileError("; ".join(filter(None, [str(error), self._advice()]))) from error
        report_line(f"checkpoints are in {self._folder.path}")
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

    def _warn(self, message: str) -> None:
        self._damaged.append(message)
        echo(f"warning: {message}", err=True)
