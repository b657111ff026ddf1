"""Compares two traces: where they part, how far they go apart, and the verdict."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from exactgrad.errors import FileError
from exactgrad.traces.distances import Argument, Separation, separations
from exactgrad.traces.format import FINISHED, STOPPED, Trace
from exactgrad.traces.judge import DIFFERENT, ROUNDING, SAME, Judgement, Limits, judge
from exactgrad.traces.parting import RANDOM, SEQUENCE, Parting, find_parting, is_finished
from exactgrad.traces.snapshots import GRADIENT, LOSS, OUTPUT, WEIGHT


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
    parting: Parting | None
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
        """Of the provenance, what differs. A trace that breaks off has none."""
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
    parting, shortfalls = find_parting(a, b), list(_shortfalls(a, b))
    growth, judged, has_distance = [], list[Separation](), False
    arguments: dict[str, Argument] = {}
    for at in separations(a, b):
        growth.append(_growth(at))
        has_distance |= any(p.distance for p in at.pairs if p.tensor.kind != OUTPUT)
        if not judged or judged[-1].has_envelope:
            judged.append(at)
        if at.has_envelope or (parting and parting.operation.step == at.step):
            arguments |= {it.name: it for it in at.arguments if it.name not in arguments}
    differs = bool(parting) or (not shortfalls and _closing(a) != _closing(b))
    if not differs:
        judgement = Judgement(DIFFERENT, shortfalls[0]) if shortfalls else Judgement(SAME, "")
    else:
        judgement = _judged(a, b, parting, judged)
    if judgement.verdict == ROUNDING:
        unseen = _unseen(a, b, parting, judgement, has_distance)
        if reason := next(iter(shortfalls), unseen):
            judgement = judgement._replace(verdict=DIFFERENT, reason=reason)
    found = judgement, shortfalls, growth, _first_loss(a, b), [*arguments.values()]
    return TraceDiff(a, b, parting, differs, *found)


def _closing(trace: Trace) -> Any:
    return trace.end and (trace.end.digest, trace.steps)


def _shortfalls(a: Trace, b: Trace) -> Iterator[str]:
    for side, trace in zip("AB", (a, b), strict=True):
        if trace.end is None:
            yield f"{side} breaks off at step {trace.steps:,}: it was killed, or is cut short"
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


def _judged(a: Trace, b: Trace, parting: Parting | None, judged: list[Separation]) -> Judgement:
    envelopes = [trace.envelope for trace in (a, b) if trace.envelope]
    if not envelopes:
        return Judgement(DIFFERENT, "to tell rounding from a change, trace one run with --noise 3")
    reach = max(max(envelope.radii, default=0) for envelope in envelopes)
    if parting and parting.operation.step > reach:
        return Judgement(DIFFERENT, f"the runs part after step {reach:,}, where the envelope ends")
    if not any(pair.tensor.kind != OUTPUT for at in judged for pair in at.pairs):
        return Judgement(DIFFERENT, "the runs have no loss, gradient or weight in common")
    limits = Limits.of(max(envelopes, key=lambda envelope: (envelope.epsilon, envelope.runs)))
    return judge(judged, limits, [*a.sites, *b.sites])


def _unseen(
    a: Trace, b: Trace, parting: Parting | None, found: Judgement, has_distance: bool
) -> str | None:
    """Why steps that all look like rounding do not speak for the whole runs."""
    if a.steps != b.steps:
        return f"A takes {a.steps:,} steps, and B {b.steps:,}"
    if found.inside_until < a.steps + is_finished(a):
        return "the runs have nothing in common at their end"
    if parting and parting.cause == RANDOM:
        return "other random draws are no rounding, however little they do"
    if not has_distance and not (parting and parting.cause == SEQUENCE):
        return "the difference reaches no loss, gradient or weight, and so has no size"
    return None


def _growth(at: Separation) -> Growth:
    distances = (at.relative(kind) for kind in (LOSS, GRADIENT, WEIGHT))
    envelopes = (at.relative(kind, of_envelope=True) for kind in (GRADIENT, WEIGHT))
    return Growth(at.step, *distances, *envelopes)


def _first_loss(a: Trace, b: Trace) -> int | None:
    losses = (((x.step, x.loss) for x in t.operations() if not math.isnan(x.loss)) for t in (a, b))
    return next((min(x, y)[0] for x, y in zip(*losses, strict=False) if x != y), None)
