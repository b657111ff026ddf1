"""Compares two traces: where they diverge, how far, and the verdict."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from exactgrad.errors import FileError
from exactgrad.traces.distances import Argument, Separation, separations
from exactgrad.traces.divergence import (
    DATA,
    RANDOM,
    SEQUENCE,
    Divergence,
    find_divergence,
    is_finished,
)
from exactgrad.traces.format import FINISHED, INPUT_BITS, STOPPED, Trace
from exactgrad.traces.judge import (
    CHANGED,
    DIFFERENT,
    ROUNDING,
    SAME,
    Excess,
    Judgement,
    Limits,
    judge,
)
from exactgrad.traces.snapshots import (
    BUFFER,
    EVALUATION,
    GRADIENT,
    INCIDENTAL,
    LOSS,
    OUTPUT,
    WEIGHT,
)


class Growth(NamedTuple):
    """Distances over the norm at one step; None where there is nothing to measure."""

    step: int
    loss: float | None
    gradients: float | None
    weights: float | None
    gradients_envelope: float | None
    weights_envelope: float | None


@dataclass(frozen=True)
class TraceDiff:
    a: Trace
    b: Trace
    divergence: Divergence | None
    differs: bool  # in some bit, which an unfinished comparison may not have reached
    judgement: Judgement
    shortfalls: list[str]  # why the traces cannot be the same, whatever they hold
    growth: list[Growth]
    first_loss: int | None  # the first step whose loss differs
    arguments: list[Argument]  # the first of each name

    @property
    def verdict(self) -> str:
        return self.judgement.verdict

    def status(self, allow_rounding: bool = False) -> str:
        if self.verdict == SAME or (self.verdict == ROUNDING and allow_rounding):
            return "same"
        return "different" if self.differs else "error"

    def settings(self) -> dict[str, tuple[str | None, str | None]]:
        """Of the provenance, what differs. A truncated trace has none."""
        if not (self.a.end and self.b.end):
            return {}
        a, b = (
            {f"{section} {name}": x for section in facts for name, x in facts[section].items()}
            for facts in (self.a.end.provenance, self.b.end.provenance)
        )
        return {key: (a.get(key), b.get(key)) for key in a | b if a.get(key) != b.get(key)}


def compare_traces(a: Trace, b: Trace) -> TraceDiff:
    for trace in (a, b):
        if not trace.operation_count:
            raise FileError(f"the trace {trace.path} holds no operation to compare")
    divergence, shortfalls = find_divergence(a, b), list(_shortfalls(a, b))
    growth, judged, has_distance = [], list[Separation](), False
    arguments: dict[str, Argument] = {}
    for at in separations(a, b):
        growth.append(_growth(at))
        has_distance |= any(p.distance for p in at.pairs if p.tensor.kind != OUTPUT)
        if not judged or judged[-1].has_envelope:
            judged.append(at)
        if at.has_envelope or (divergence and divergence.operation.step == at.step):
            arguments |= {it.name: it for it in at.arguments if it.name not in arguments}
    differs = bool(divergence) or (not shortfalls and _closing(a) != _closing(b))
    if not differs:
        judgement = Judgement(DIFFERENT, shortfalls[0]) if shortfalls else Judgement(SAME, "")
    else:
        judgement = _judged(a, b, divergence, judged)
    if judgement.verdict == ROUNDING:
        unseen = _unseen(a, b, divergence, judgement, has_distance)
        if reason := next(iter(shortfalls), unseen):
            judgement = judgement._replace(verdict=DIFFERENT, reason=reason)
    found = judgement, shortfalls, growth, _first_loss(a, b), [*arguments.values()]
    return TraceDiff(a, b, divergence, differs, *found)


def _closing(trace: Trace) -> Any:
    return trace.end and (trace.end.digest, trace.steps)


def _shortfalls(a: Trace, b: Trace) -> Iterator[str]:
    for side, trace in zip("AB", (a, b), strict=True):
        if trace.end is None:
            yield f"{side} is truncated at step {trace.steps:,}: it was killed, or copied in part"
        elif trace.end.ending not in (FINISHED, STOPPED):
            yield f"{side} is incomplete: {trace.end.failure or 'it was interrupted'}"
        yield from (f"{side} is not covered: {gap}" for gap in trace.end.gaps) if trace.end else ()
    extents = {(trace.end.ending, trace.steps) for trace in (a, b) if trace.end}
    if len(extents) == 2 and STOPPED in dict(extents):
        yield f"the traces cover other steps: A {_extent(a)}, and B {_extent(b)}"


def _extent(trace: Trace) -> str:
    return (
        f"all {trace.steps:,} and the end" if is_finished(trace) else f"the first {trace.steps:,}"
    )


def _judged(
    a: Trace, b: Trace, divergence: Divergence | None, judged: list[Separation]
) -> Judgement:
    envelopes = [trace.envelope for trace in (a, b) if trace.envelope]
    if not envelopes:
        return Judgement(DIFFERENT, "to tell rounding from a change, trace one run with --noise 3")
    reach = max(max(envelope.radii, default=0) for envelope in envelopes)
    if not reach:
        return Judgement(DIFFERENT, "the envelope covers no step")
    if divergence and divergence.operation.step > reach:
        return Judgement(
            DIFFERENT, f"the runs diverge after step {reach:,}, where the envelope ends"
        )
    if not any(pair.tensor.kind not in INCIDENTAL for at in judged for pair in at.pairs):
        return Judgement(DIFFERENT, "the runs have no loss, gradient or weight in common")
    limits = Limits.of(max(envelopes, key=lambda envelope: (envelope.epsilon, envelope.runs)))
    found = judge(judged, limits, [*a.sites, *b.sites])
    if found.verdict == ROUNDING and (step := _loss_outside(a, b, judged, limits)):
        reason = f"at step {step:,} the losses differ by more than rounding explains"
        return found._replace(verdict=DIFFERENT, reason=reason, inside_until=step - 1)
    if found.verdict == CHANGED and found.outside and _is_at_early_end(a, b, found.outside):
        return found._replace(verdict=DIFFERENT, reason=_lengths(a, b))
    has_cause = any(at.arguments for at in judged) or (divergence and divergence.cause == RANDOM)
    if found.verdict == CHANGED and found.outside and not has_cause:
        module = found.outside.module
        ours, theirs = (_draws(trace, module, found.outside.step) for trace in (a, b))
        if module and len(ours) == len(theirs) and ours != theirs:
            reason = f"{module} draws other random numbers, as it may in another memory layout"
            return found._replace(verdict=DIFFERENT, reason=reason)
    return found


def _loss_outside(a: Trace, b: Trace, judged: list[Separation], limits: Limits) -> int | None:
    """A step between two snapshots has a loss too. It gets the widest envelope up to the next."""
    known = {at.step: p for at in judged for p in at.pairs if p.tensor.kind == LOSS}
    if not known:
        return None
    last = min(a.steps, b.steps, judged[-1].step)
    ours, theirs = (dict(takewhile(lambda it: it[0] <= last, _losses(t))) for t in (a, b))
    epsilon, radius, ahead = max(p.tensor.epsilon for p in known.values()), 0.0, iter(known)
    snapshot = 0
    for step in sorted({*ours, *theirs}):
        while snapshot < step and (following := next(ahead, None)):
            snapshot, radius = following, max(radius, known[following].radius or 0)
        x, y = ours.get(step, math.nan), theirs.get(step, math.nan)
        bounds = {"rel_tol": limits.rounding * epsilon, "abs_tol": limits.rounding * radius}
        if step not in known and not math.isclose(x, y, **bounds):
            return step
    return None


def _is_at_early_end(a: Trace, b: Trace, excess: Excess) -> bool:
    """A run's last snapshot includes what the script does after its loop, as in loading weights."""
    is_last = a.steps != b.steps and excess.step == min(a.steps, b.steps)
    return is_last and excess.kind in (WEIGHT, BUFFER, EVALUATION)


def _lengths(a: Trace, b: Trace) -> str:
    return f"A takes {a.steps:,} steps, and B {b.steps:,}"


def _draws(trace: Trace, module: str, step: int) -> list[int]:
    """The digests of a module's random results in a step."""
    is_wanted = np.array([site.is_random and site.module == module for site in trace.sites])
    frames = (it for it in trace.operations() if it.step == step)
    return [int(word) >> INPUT_BITS for it in frames for word in it.words[is_wanted[it.sites]]]


def _calls(trace: Trace) -> defaultdict[str, Counter[str]]:
    """In each phase, how often each operation is called."""
    counts, calls = np.zeros(len(trace.sites), np.int64), defaultdict[str, Counter[str]](Counter)
    for frame in trace.operations():
        counts += np.bincount(frame.sites, minlength=len(counts))
    for site, count in zip(trace.sites, counts.tolist(), strict=True):
        calls[site.phase][site.operation] += count
    return calls


def _only_added(a: Trace, b: Trace) -> str | None:
    """A refactoring replaces calls; it does not only add some, to the passes or to the update."""
    ours, theirs = _calls(a), _calls(b)
    for phases in (("forward", "backward"), ("optimizer",)):
        x, y = (sum((it[phase] for phase in phases), Counter[str]()) for it in (ours, theirs))
        if x < y or y < x:
            side, more = ("B", y - x) if x < y else ("A", x - y)
            return f"{side} only adds operations, such as {next(iter(more))}"
    return None


def _unseen(
    a: Trace, b: Trace, divergence: Divergence | None, found: Judgement, has_distance: bool
) -> str | None:
    """Why steps that all look like rounding do not speak for the whole runs."""
    if a.steps != b.steps:
        return _lengths(a, b)
    if found.inside_until < a.steps + is_finished(a):
        return "the runs have nothing in common at their end"
    if divergence and divergence.cause == RANDOM:
        return "other random draws are no rounding, however little they do"
    if divergence and divergence.cause == DATA and divergence.operation.site.is_reading:
        return "the script reads or saves another tensor, and all arithmetic before that agrees"
    is_narrow = any(trace.envelope and trace.envelope.is_narrow for trace in (a, b))
    if is_narrow and (added := _only_added(a, b)):
        return f"{added}, whose effect noise hides"
    if not has_distance and not (divergence and divergence.cause == SEQUENCE):
        return "the difference reaches no loss, gradient or weight, and so has no size"
    return None


def _growth(at: Separation) -> Growth:
    distances = (at.relative(kind) for kind in (LOSS, GRADIENT, WEIGHT))
    envelopes = (at.relative(kind, of_envelope=True) for kind in (GRADIENT, WEIGHT))
    return Growth(at.step, *distances, *envelopes)


def _first_loss(a: Trace, b: Trace) -> int | None:
    pairs = zip(_losses(a), _losses(b), strict=False)
    return next((min(x, y)[0] for x, y in pairs if x != y), None)


def _losses(trace: Trace) -> Iterator[tuple[int, float]]:
    return ((x.step, x.loss) for x in trace.operations() if not math.isnan(x.loss))
