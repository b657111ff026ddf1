"""Runs a script on PyTorch's own kernels, and writes a digest of each operation to a trace."""

import math
import os
import shlex
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from exactgrad.errors import ArgumentError
from exactgrad.io.files import PathLike
from exactgrad.io.privacy import anonymous, secrets
from exactgrad.provenance import Witness
from exactgrad.scripts.hooks import user_frame, wrapped
from exactgrad.scripts.script import Script, ScriptError
from exactgrad.scripts.watch import Watch, Watcher
from exactgrad.torch.kernels.table import Operator
from exactgrad.torch.mode import ExactMode
from exactgrad.torch.places import OPTIMIZER, Place
from exactgrad.torch.schemas import Args, Kwargs
from exactgrad.torch_audit import digests
from exactgrad.torch_audit.dumps import StepDump
from exactgrad.torch_audit.noise import Inputs, measure_envelope
from exactgrad.torch_audit.plain import Traits, results_of, traits_of, unwatched
from exactgrad.torch_audit.script import MODE_SENSITIVE
from exactgrad.torch_audit.sketches import SketchingWatcher, StepLimitReached
from exactgrad.traces.format import (
    FAILED,
    FINISHED,
    INTERRUPTED,
    MAX_OPERATIONS,
    STOPPED,
    TRACE,
    End,
    Writer,
)
from exactgrad.traces.snapshots import BUFFER, EARLY_STEPS, GRADIENT, WEIGHT, Envelope, Snapshot

# The frame that called an operation, the user's frame above that, and its file.
_NO_FRAMES: tuple[FrameType | None, FrameType | None, str] = None, None, ""
_SWEEP = torch.autograd.graph._engine_run_backward.__code__
# Its place, name, file and line, whether it draws, and the digests of its inputs and its results.
_Call: TypeAlias = tuple[Place, str, str, int, bool, int, int]


class Traced(NamedTuple):
    end: End
    operations: int
    envelope: Envelope | None
    dump: str | None

    @property
    def problem(self) -> str | None:
        """Why this trace can never be the same as another."""
        if self.end.gaps:
            return self.end.failure or f"the run is not covered: {self.end.gaps[0]}"
        return self.end.failure or (None if self.operations else "the script ran no operation")


def trace_script(
    path: PathLike,
    out: PathLike,
    args: Sequence[str] = (),
    steps: int | None = None,
    noise: int = 0,
    noise_steps: int = EARLY_STEPS,
    dump_step: int | None = None,
) -> Traced:
    """A script that fails or is interrupted raises nothing: see the result's `end`."""
    script, dump = Script(path, args), StepDump(out, dump_step) if dump_step else None
    TRACE.check_destination(out, keep=[path])
    if dump and steps and dump.step > steps:
        raise ArgumentError(f"step {dump.step:,} cannot be dumped if the run stops after {steps:,}")
    header, witness = {"script": script.path.name}, Witness(script.path)
    with open(out, "wb") as file:
        writer, envelope = Writer(file, header), None
        run = _TracedRun(writer, steps, noise_steps + 1 if noise else 0, dump)
        with witness.watching():
            end = run.run(script)
        end.provenance |= witness.facts()
        end.provenance["source"]["arguments"] = anonymous(shlex.join(script.args), secrets())
        try:
            if run.plain and end.ending in (FINISHED, STOPPED):
                is_whole = end.ending == FINISHED and end.steps <= noise_steps
                plain = {n: x for n, x in run.plain.items() if is_whole or n <= noise_steps}
                limit = None if is_whole else max(plain)
                warn = end.warnings.append
                envelope = measure_envelope(
                    script, plain, run.inputs, noise, limit, dump_step, warn
                )
        finally:
            writer.end(end, envelope)
    if dump and not dump.is_written:
        end.failure = end.failure or f"there is no step {dump.step:,} to dump"
    return Traced(end, writer.operations, envelope, dump.path if dump and dump.is_written else None)


class _TracedRun(SketchingWatcher):
    def __init__(
        self, writer: Writer, limit: int | None, kept_steps: int, dump: StepDump | None
    ) -> None:
        super().__init__(limit, dump.step if dump else None)
        self.plain: dict[int, Snapshot] = {}  # what the noisy runs are compared with
        self.inputs = Inputs()
        self._writer, self._dump = writer, dump
        self._kept_steps = kept_steps
        self._hash, self._lock = digests.new_hash(), threading.RLock()
        self._calls: list[_Call] = []  # not yet written
        self._frames = _NO_FRAMES
        self._pytorch: dict[str, str] = {}
        self._folder = os.path.join(os.getcwd(), "")

    def run(self, script: Script) -> End:
        watch, ending, failure = Watch(self), FINISHED, None
        try:
            script.run(watch)
        except StepLimitReached:
            pass
        except KeyboardInterrupt:
            ending = INTERRUPTED
        except ScriptError as error:
            ending, failure = FAILED, str(error)
        steps = self.steps.sweeps
        if ending == FINISHED and steps == self.limit:
            ending = STOPPED
        self._flush(self.steps.loss if self.steps.closed < steps else math.nan)
        with unwatched():  # in case something other than an operation wrote to them
            self._hash.update(str([digests.digest_of(x) for *_, x in self.steps.state()]).encode())
        if self._dump:
            self._dump.write()
        coverage = watch.coverage
        gaps, warnings = ([*map(str, notes)] for notes in (coverage.gaps, coverage.warnings))
        provenance = {"pytorch": self._pytorch}
        return End(ending, steps, self._hash.hexdigest(), failure, gaps, warnings, provenance)

    @contextmanager
    def process(self, watch: Watch) -> Iterator[None]:
        def compiling(compile: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if not kwargs.get("disable"):
                watch.coverage.gap("what torch.compile makes of the code is not traced")
            return compile(*args, **kwargs)

        def entering(enter: Callable[[Any], Any], mode: Any) -> Any:
            watch.coverage.gap("what exact() computes is not traced; pin it with record --torch")
            return enter(mode)

        with (
            super().process(watch),
            wrapped(torch, "compile", compiling),
            wrapped(ExactMode, "__enter__", entering),
        ):
            try:
                yield
            finally:
                self._pytorch, self._frames = _settings(), _NO_FRAMES

    def for_child(self) -> Callable[[], Watcher]:
        return _Child

    def snapshot(self, snapshot: Snapshot) -> None:
        with self._lock:
            self._writer.snapshot(snapshot)
        if snapshot.step <= self._kept_steps:
            self.plain[snapshot.step] = snapshot

    def sketched(self, kind: str, name: str, tensor: Any) -> None:
        dump = self._dump
        if dump and dump.step == self.steps.closed + 1 and kind in (GRADIENT, WEIGHT, BUFFER):
            dump.add(f"{kind}s/{name}", tensor)

    def step_closed(self, step: int) -> None:
        self._flush(self.steps.loss)
        if self._dump and step > self._dump.step:  # only now is its update surely over
            self._dump.write()

    def _flush(self, loss: float) -> None:
        """All that need not be done between two kernels, where the caches are cold."""
        with self._lock:
            calls, step = self._calls[:], self.steps.closed + 1
            del self._calls[: len(calls)]
            for (at, *place), name, file, line, is_random, inputs, results in calls:
                site = at - step, *place, name, _line(file, line, self._folder), is_random
                self._writer.operation(site, results, inputs)
            self._hash.update(np.array([call[-1] for call in calls], "<u8").tobytes())
            self._writer.flush(step, loss)

    def read(self, kind: str, tensor: Any) -> None:
        """As an operation, since no other may tell which tensor it is, or which part of one."""
        super().read(kind, tensor)
        if (place := self.steps.here()).step <= (self.limit or place.step):
            inputs, digest = digests.inputs_digest([tensor], False), digests.digest_of(tensor)
            line = self._user_line(sys._getframe(), is_lasting=False)
            self._note((place, f"({kind})", *line, False, inputs, digest))

    def operation(self, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        traits = traits_of(operator)
        place = self._place(operator, traits)
        if self.steps.closed >= self._kept_steps:
            return self._run(place, operator, traits, args, kwargs)
        if (is_own := threading.get_ident() in self.steps.trainers) and place:
            self.inputs.note(place.step, operator, args, kwargs)
        returned = self._run(place, operator, traits, args, kwargs)
        self.inputs.mark(operator, args, kwargs, returned, is_own)
        return returned

    def _run(
        self, place: Place | None, operator: Operator, traits: Traits, args: Args, kwargs: Kwargs
    ) -> Any:
        if traits.allocates or (traits.copies and digests.is_unwritten(args[0])):
            digests.set_origin(unwritten := operator(*args, **kwargs))
            return unwritten
        if not place:
            return operator(*args, **kwargs)
        self.steps.note_arguments(place, traits, args, kwargs)
        values = (*args, *kwargs.values()) if kwargs else args
        if is_random := traits.is_seeded and digests.draws(operator, args, kwargs):
            values = (*values, digests.generator_digest(args, kwargs))
        inputs = digests.inputs_digest(values, bool(traits.written))
        caller = sys._getframe(3)  # above `operation` and the mode
        is_lasting = place.phase == OPTIMIZER or caller.f_code is _SWEEP
        file, line = self._user_line(caller, is_lasting)
        dump = self._dump if self._dump and place.step == self._dump.step else None
        if dump:
            dump.add_inputs(place, traits.name, values)
            dump.describe(operator, args, kwargs)
        returned = operator._op(*args, **kwargs)
        results = results_of(operator, args, kwargs, returned)
        digest = digests.results_digest(traits.name, results)
        if dump:
            dump.add_results(results)
        self._note((place, traits.name, file, line, is_random, inputs, digest))
        return returned

    def _note(self, call: _Call) -> None:
        self._calls.append(call)
        if len(self._calls) >= MAX_OPERATIONS:
            self._flush(math.nan)

    def _user_line(self, caller: FrameType, is_lasting: bool) -> tuple[str, int]:
        """A sweep or an update makes all its calls from one frame, so the stack is read once."""
        known, frame, file = self._frames
        if caller is not known:
            frame = user_frame(caller)
            file = frame.f_code.co_filename if frame else ""
            # A frame that is held keeps its tensors.
            self._frames = (caller, frame, file) if is_lasting else _NO_FRAMES
        return file, frame.f_lineno if frame else 0

    def _place(self, operator: Operator, traits: Traits) -> Place | None:
        """None if the call is to stay out of the trace."""
        watch = self.watch
        if watch.coverage.is_child:
            _note_in_child(watch, operator)
            return None
        if threading.get_ident() != self._thread:
            if traits.moves and not traits.written:
                return None  # as in fetching ahead; the values are read when they are used
            watch.coverage.warn("a second thread computes, so the order of operations may be luck")
        if traits.name in MODE_SENSITIVE:
            watch.coverage.warn(f"being watched may change PyTorch's own bits in {traits.name}")
        place = self.steps.here()
        return place if watch.is_running and (not self.limit or place.step <= self.limit) else None


class _Child(SketchingWatcher):
    def operation(self, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        _note_in_child(self.watch, operator)
        return operator(*args, **kwargs)


def _note_in_child(watch: Watch, operator: Operator) -> None:
    """What a loader's workers make is seen when it arrives."""
    if not traits_of(operator).moves and torch.utils.data.get_worker_info() is None:
        watch.coverage.gap("arithmetic runs in another process, and is not traced")


@cache
def _line(file: str, number: int, folder: str) -> str:
    """The folders outside the run's own may name its user."""
    file = file.removeprefix(folder)
    return file and f"{os.path.basename(file) if os.path.isabs(file) else file}:{number}"


def _settings() -> dict[str, str]:
    """PyTorch's, as the script has left them."""
    settings = {
        "version": torch.__version__,
        "cpu capability": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "mkldnn": torch.backends.mkldnn.enabled,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }
    return {name: str(value) for name, value in settings.items()}
