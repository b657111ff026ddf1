"""Runs a script again with every result one ULP off, to see how far rounding can carry it."""

import math
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from exactgrad.scripts.script import Script, ScriptError
from exactgrad.scripts.watch import Watch
from exactgrad.torch.kernels.table import Operator
from exactgrad.torch.schemas import Args, Kwargs, tensors_in, written
from exactgrad.torch_audit import digests
from exactgrad.torch_audit.dry_run import dry_run
from exactgrad.torch_audit.plain import results_of, traits_of
from exactgrad.torch_audit.sketches import SketchingWatcher, StepLimitReached
from exactgrad.traces.snapshots import Envelope, Snapshot, distance

_WORDS = {
    torch.float64: torch.int64,
    torch.float32: torch.int32,
    torch.float16: torch.int16,
    torch.bfloat16: torch.int16,
}
# These round nothing, and some find their gradient by comparing the result with the input.
_CHOICES = """
    max min amax amin aminmax maximum minimum median nanmedian kthvalue sort topk clamp clamp_min
    clamp_max relu abs neg max_pool2d_with_indices max_pool3d_with_indices
"""
_SELECTING = frozenset(_CHOICES.split())
_OWN = "exactgrad_own"  # an attribute of a storage that a training thread has written last


class Inputs(dict[int, int]):
    """For each step, a digest of what the threads that train have not computed themselves.

    That is Python's numbers and slices, the generators' states, and the tensors that come from
    numpy, from a loader's workers or from another thread.
    """

    def note(self, step: int, operator: Operator, args: Args, kwargs: Kwargs) -> None:
        values = [*args, *kwargs.values()]
        if digests.draws(operator, args, kwargs):
            values.append(digests.generator_digest(args, kwargs))
        digest = digests.inputs_digest(values, bool(traits_of(operator).written), _OWN)
        self[step] = hash((self.get(step, 0), digest))

    def mark(
        self, operator: Operator, args: Args, kwargs: Kwargs, returned: Any, own: bool
    ) -> None:
        for x in (*tensors_in([returned]), *written(operator, args, kwargs)):
            digests.set_origin(x, 1 if own else None, _OWN)

    def steps_unlike(self, *others: "Inputs") -> set[int]:
        return {step for other in others for step, _ in self.items() ^ other.items()}


def measure_envelope(
    script: Script,
    plain: dict[int, Snapshot],
    inputs: Inputs,
    runs: int,
    limit: int | None,
    extra_step: int | None,
    warn: Callable[[str], None],
) -> Envelope:
    """It covers the steps of `plain` that every run reaches, with the same data and seeds."""

    def rerun(seed: int | None) -> _NoisyRun:
        run = _NoisyRun(seed, limit, extra_step)
        try:
            with dry_run(), suppress(StepLimitReached):
                script.run(Watch(run))
        except ScriptError as error:
            warn(f"with noise, {error}")
        return run

    envelope = Envelope(runs, 0.0, {n: dict.fromkeys(plain[n].sketches, 0.0) for n in plain})
    noisy_inputs = []
    for seed in range(runs):
        run = rerun(seed)
        noisy_inputs.append(run.inputs)
        envelope.epsilon = max([envelope.epsilon, *(torch.finfo(x).eps for x in run.moved)])
        envelope.radii = {n: radii for n, radii in envelope.radii.items() if n in run.snapshots}
        for step, radii in envelope.radii.items():
            ours, theirs = plain[step].sketches, run.snapshots[step].sketches
            for x, radius in radii.items():
                radii[x] = max(radius, distance(ours[x], theirs[x]) if x in theirs else math.inf)
            given, noisy = plain[step].arguments, run.snapshots[step].arguments
            envelope.computed |= {x for x in given if repr(given[x]) != repr(noisy.get(x))}
    # Inputs may be made of noisy results, or only by a first import. Runs without noise tell.
    last = max(envelope.radii, default=0)
    if envelope.radii and min(inputs.steps_unlike(*noisy_inputs), default=math.inf) <= last:
        control = rerun(None).inputs
        varying = control.steps_unlike(inputs) & control.steps_unlike(*noisy_inputs)
        if varying:
            varying &= control.steps_unlike(rerun(None).inputs)
        if (first := min(varying, default=math.inf)) <= last:
            warn(f"from step {first:,} each run has other data or random draws, so no envelope")
            envelope.radii = {n: radii for n, radii in envelope.radii.items() if n < first}
    return envelope


class _NoisyRun(SketchingWatcher):
    """With no seed, it adds no noise."""

    def __init__(self, seed: int | None, limit: int | None, extra_step: int | None) -> None:
        super().__init__(limit, extra_step)
        self.snapshots: dict[int, Snapshot] = {}
        self.moved: set[torch.dtype] = set()
        self.inputs, self._is_noisy = Inputs(), seed is not None
        self._generator = torch.Generator("cpu").manual_seed(seed or 0)

    def snapshot(self, snapshot: Snapshot) -> None:
        self.snapshots[snapshot.step] = snapshot

    def operation(self, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        traits, place = traits_of(operator), self.steps.here()
        self.steps.note_arguments(place, traits, args, kwargs)
        if is_own := threading.get_ident() in self.steps.trainers:
            self.inputs.note(place.step, operator, args, kwargs)
        returned = operator(*args, **kwargs)
        self.inputs.mark(operator, args, kwargs, returned, is_own)
        if self._is_noisy and not traits.moves and traits.name.removesuffix("_") not in _SELECTING:
            for result in tensors_in(results_of(operator, args, kwargs, returned)):
                self._move(torch.view_as_real(result) if result.is_complex() else result)
        return returned

    def _move(self, x: Any) -> None:
        """Small whole numbers stay: they are masks, counts and zeros, which nothing rounds."""
        if x.dtype not in _WORDS or x.layout is not torch.strided or x.is_nested or x.is_meta:
            return
        if any(n > 1 and not stride for n, stride in zip(x.shape, x.stride(), strict=True)):
            return
        size, info, word = x.abs(), torch.finfo(x.dtype), _WORDS[x.dtype]
        is_rounded = size.frac().logical_or(size > 1 / info.eps).logical_and_(size < info.max)
        coins = torch.randint(2, x.shape, generator=self._generator, dtype=word, device="cpu")
        x.view(word).add_(coins.to(x.device).mul_(2).sub_(1).mul_(is_rounded))
        self.moved.add(x.dtype)
