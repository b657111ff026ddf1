"""Runs a script on PyTorch's own kernels, and writes a digest of each operation to a trace."""

import math
import os
import shlex
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch

from exactgrad.errors import ArgumentError
from exactgrad.io.files import PathLike
from exactgrad.io.privacy import anonymous, secrets
from exactgrad.provenance import Witness
from exactgrad.scripts.hooks import user_line, wrapped
from exactgrad.scripts.script import Script, ScriptError
from exactgrad.scripts.watch import Watch, Watcher
from exactgrad.torch.kernels.table import Operator
from exactgrad.torch.mode import ExactMode
from exactgrad.torch.places import Place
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
    INPUT_BITS,
    INTERRUPTED,
    STOPPED,
    TRACE,
    End,
    Writer,
)
from exactgrad.traces.snapshots import BUFFER, EARLY_STEPS, GRADIENT, WEIGHT, Envelope, Snapshot

_RESULT_MASK, _INPUT_MASK = (1 << 32) - (1 << INPUT_BITS), (1 << INPUT_BITS) - 1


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
                self._pytorch = _settings()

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
        with self._lock:
            self._writer.flush(self.steps.closed + 1, loss)

    def operation(self, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        traits = traits_of(operator)
        place = self._place(operator, traits)
        if place and place.step <= self._kept_steps and threading.get_ident() == self._thread:
            self.inputs.note(place.step, operator, args, kwargs)
        if traits.allocates or (traits.copies and digests.is_unwritten(args[0])):
            digests.set_origin(unwritten := operator(*args, **kwargs))
            return unwritten
        if not place:
            return operator(*args, **kwargs)
        self.steps.note_arguments(place, traits, args, kwargs)
        is_random = traits.is_seeded and digests.draws(operator, args, kwargs)
        state = [digests.generator_digest(args, kwargs)] if is_random else []
        inputs = digests.inputs_digest((*args, *kwargs.values(), *state), bool(traits.written))
        dump = self._dump if self._dump and place.step == self._dump.step else None
        if dump:
            dump.add_inputs(place, traits.name, [*args, *kwargs.values()])
        returned = operator(*args, **kwargs)
        results = results_of(operator, args, kwargs, returned)
        digest = digests.results_digest(traits.name, results)
        if dump:
            dump.add_results(results)
        line = _shortened(user_line(), self._folder)
        site = place.step - self.steps.closed - 1, *place[1:], traits.name, line, is_random
        with self._lock:
            self._hash.update(digest.to_bytes(8, "little"))
            if self._writer.operation(site, digest & _RESULT_MASK | inputs & _INPUT_MASK):
                self._flush(math.nan)
        return returned

    def _place(self, operator: Operator, traits: Traits) -> Place | None:
        """None if the call is to stay out of the trace."""
        coverage = self.watch.coverage
        if coverage.is_child:
            _note_in_child(self.watch, operator)
            return None
        if threading.get_ident() != self._thread:
            if traits.moves and not traits.written:
                return None  # as in fetching ahead; the values are read when they are used
            coverage.warn("a second thread computes, so the order of operations may be luck")
        if traits.name in MODE_SENSITIVE:
            coverage.warn(f"being watched may change PyTorch's own bits in {traits.name}")
        place = self.steps.here()
        return place if self.watch.is_running and place.step <= (self.limit or place.step) else None


class _Child(SketchingWatcher):
    def operation(self, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        _note_in_child(self.watch, operator)
        return operator(*args, **kwargs)


def _note_in_child(watch: Watch, operator: Operator) -> None:
    """What a loader's workers make is seen when it arrives."""
    if not traits_of(operator).moves and torch.utils.data.get_worker_info() is None:
        watch.coverage.gap("arithmetic runs in another process, and is not traced")


@cache
def _shortened(line: str | None, folder: str) -> str:
    """The folders outside the run's own may name its user."""
    line = (line or "").removeprefix(folder)
    return os.path.basename(line) if os.path.isabs(line) else line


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
