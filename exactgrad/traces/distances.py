"""How far apart two runs' tensors are at each step, also when a refactoring has renamed them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from exactgrad.scripts.values import SAVED
from exactgrad.traces.format import Trace
from exactgrad.traces.snapshots import (
    BUFFER,
    EVALUATION,
    GRADIENT,
    INITIAL,
    WEIGHT,
    Sketch,
    Sketched,
    Snapshot,
    distance,
)

_ALIKE = 1e-2  # of their norm: initial weights this near are one parameter under two names
_SAME_CONSTANT = 2**-22  # as when 1 / 3 has been through binary32
_OF_PARAMETERS = (INITIAL, GRADIENT, WEIGHT)


class Pair(NamedTuple):
    tensor: Sketched  # as A knows it
    distance: float
    norm: float  # the larger that is finite
    radius: float | None  # of the envelope, if there is one


class Argument(NamedTuple):
    """A number or a word that the two runs give to one operation, and that differs."""

    step: int
    name: str
    a: float | str
    b: float | str

    def __str__(self) -> str:
        return f"at step {self.step:,}, the {self.name} is {self.a} in A and {self.b} in B"


class Separation(NamedTuple):
    """Between two snapshots of one step."""

    step: int
    pairs: list[Pair]
    unpaired: list[Sketched]  # weights, evaluations and what is saved
    arguments: list[Argument]
    have_updated: tuple[bool, ...]  # by now, A and B
    has_envelope: bool

    def relative(self, kind: str, of_envelope: bool = False) -> float | None:
        """The distance of all tensors of a kind, over their norm."""
        pairs = [pair for pair in self.pairs if pair.tensor.kind == kind]
        if not pairs or (of_envelope and not self.has_envelope):
            return None
        length = math.hypot(*((p.radius or 0) if of_envelope else p.distance for p in pairs))
        norm = math.hypot(*(pair.norm for pair in pairs))
        return length and (length / norm if 0 < norm < math.inf else math.inf)


def separations(a: Trace, b: Trace) -> Iterator[Separation]:
    computed = {name for t in (a, b) if t.envelope for name in t.envelope.computed}
    starts = [_of_kind(next(t.snapshots(), Snapshot(1)), INITIAL) for t in (a, b)]
    renamed, others = _renamed(*starts), b.snapshots()
    theirs = next(others, None)
    for ours in a.snapshots():
        while theirs and theirs.step < ours.step:
            theirs = next(others, None)
        # What one script ends with is not the other's next step.
        if theirs and theirs.step == ours.step and (ours.step > a.steps) == (ours.step > b.steps):
            radii = [t.envelope.radii.get(ours.step) if t.envelope else None for t in (a, b)]
            partners = _partners(ours, theirs, renamed)
            alone = {*theirs.sketches} - {*partners.values()}
            unpaired = [*(x for x in ours.sketches if x not in partners), *sorted(alone)]
            yield Separation(
                ours.step,
                [_pair(ours, theirs, x, y, *radii) for x, y in partners.items()],
                [tensor for tensor in unpaired if tensor.kind in (WEIGHT, EVALUATION, SAVED)],
                [it for it in _other_arguments(ours, theirs) if it.name not in computed],
                tuple(map(_has_updated, (ours, theirs), starts)),
                radii != [None, None],
            )


def _partners(a: Snapshot, b: Snapshot, renamed: dict[str, str]) -> dict[Sketched, Sketched]:
    rest, partners = {y[:3]: y for y in b.sketches}, {}
    for x in a.sketches:
        name = renamed.get(x.name, x.name) if x.kind in _OF_PARAMETERS else x.name
        if y := rest.pop((x.kind, name, x.shape), None):
            partners[x] = y
    for kind in (BUFFER, EVALUATION):  # those that have been renamed keep their order
        ours = [x for x in a.sketches if x.kind == kind and x not in partners]
        theirs = [y for y in rest.values() if y.kind == kind]
        if [x.shape for x in ours] == [y.shape for y in theirs]:
            partners.update(zip(ours, theirs, strict=True))
    for x, y in [*partners.items()]:  # a parameter frozen on one side has a gradient of zero
        if x.kind == WEIGHT:
            x, y = x._replace(kind=GRADIENT), y._replace(kind=GRADIENT)
            if (x in a.sketches) != (y in b.sketches):
                partners[x] = y
    return partners


def _pair(
    a: Snapshot, b: Snapshot, x: Sketched, y: Sketched, *radii: dict[Sketched, float] | None
) -> Pair:
    zeros = np.zeros_like(a.sketches[x] if x in a.sketches else b.sketches[y])
    ours, theirs = a.sketches.get(x, zeros), b.sketches.get(y, zeros)
    known = [found[t] for found, t in zip(radii, (x, y), strict=True) if found and t in found]
    norm = max(filter(math.isfinite, (float(ours[0]), float(theirs[0]))), default=0.0)
    narrower = x._replace(epsilon=max(x.epsilon, y.epsilon))
    return Pair(narrower, distance(ours, theirs), norm, max(known, default=None))


def _other_arguments(a: Snapshot, b: Snapshot) -> Iterator[Argument]:
    """Only of an operation that both call as often, which a refactoring is unlikely to touch."""
    for name, values in a.arguments.items():
        if len(values) == len(others := b.arguments.get(name, [])):
            ours, theirs = (sorted(v, key=lambda x: (type(x) is str, x)) for v in (values, others))
            pairs = [(x, y) for x, y in zip(ours, theirs, strict=True) if not _is_same(x, y)]
            if pairs:  # one new value shifts its neighbours in the order
                x = next((x for x, _ in pairs if x not in theirs), pairs[0][0])
                y = next((y for _, y in pairs if y not in ours), pairs[0][1])
                yield Argument(a.step, name, x, y)


def _is_same(x: float | str, y: float | str) -> bool:
    if isinstance(x, str) or isinstance(y, str):
        return x == y
    return math.isclose(x, y, rel_tol=_SAME_CONSTANT) or (math.isnan(x) and math.isnan(y))


def _has_updated(now: Snapshot, start: dict[Sketched, Sketch]) -> bool:
    """By an optimizer, or by hand."""
    weights = ((x, now.sketches.get(tensor._replace(kind=WEIGHT))) for tensor, x in start.items())
    return now.updates > 0 or any(y is not None and (x != y).any() for x, y in weights)


def _renamed(ours: dict[Sketched, Sketch], theirs: dict[Sketched, Sketch]) -> dict[str, str]:
    """B's names for A's parameters. Their first values tell, and among equals, their order."""
    if {x[:3] for x in ours} == {y[:3] for y in theirs}:
        return {}
    names, rest = {}, dict(theirs)
    for x, sketch in ours.items():
        alike = (y for y in rest if y.shape == x.shape)
        if y := next((y for y in alike if distance(sketch, rest[y]) <= _ALIKE * sketch[0]), None):
            names[x.name] = y.name
            del rest[y]
    return names


def _of_kind(snapshot: Snapshot, kind: str) -> dict[Sketched, Sketch]:
    return {x: sketch for x, sketch in snapshot.sketches.items() if x.kind == kind}
