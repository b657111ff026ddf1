"""Where a run first diverges from its golden: finding the place, and reporting it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, zip_longest
from typing import Any, NamedTuple

import numpy as np

from exactgrad import softfloat as sf
from exactgrad.backends.arrays import Array
from exactgrad.backends.elements import ELEMENT_TYPES, FLOAT32, type_of
from exactgrad.goldens.chain import StepRecord
from exactgrad.goldens.golden import (
    GRADIENTS,
    LOSS,
    NAMED_KINDS,
    OUTPUTS,
    STATE,
    Entry,
    Golden,
    NodePin,
    Pin,
    describe_bits,
    hex_bits,
    sketches_of,
)
from exactgrad.goldens.sketches import Movement, movement, sketch_of
from exactgrad.io.text import counted
from exactgrad.scripts.hooks import short_line
from exactgrad.scripts.values import EVALUATED, Value, further_calls, missing_values
from exactgrad.scripts.weights import misplaced_weights

THIS_RUN = "this run"

_NOUNS = {LOSS: "loss", OUTPUTS: "output", GRADIENTS: "gradient", STATE: "state tensor"}


@dataclass(frozen=True)
class Element:
    """The first element that differs. `source` is who expected otherwise: golden or a backend."""

    source: str
    index: tuple[int, ...]
    expected: int
    actual: int
    differing: int = 1
    size: int = 1
    dtype: str = FLOAT32.name

    def describe(self, actual: str = THIS_RUN) -> str:
        place = f"at {list(self.index)} " if self.index else ""
        kind = ELEMENT_TYPES[self.dtype]
        text = f"{place}{self.source} has {describe_bits(self.expected, kind)}, "
        text += f"{actual} {describe_bits(self.actual, kind)}"
        if not (sf.is_nan(self.expected, kind.format) or sf.is_nan(self.actual, kind.format)):
            text += f", {sf.ulp_distance(self.expected, self.actual, kind.format):,} ULP apart"
        return f"{text}; {self.differing:,} of {self.size:,} differ" if self.size > 1 else text

    def as_json(self) -> dict[str, Any]:
        kind = ELEMENT_TYPES[self.dtype]
        expected, actual = hex_bits(self.expected, kind), hex_bits(self.actual, kind)
        return vars(self) | {"expected": expected, "actual": actual}


def first_element(source: str, a: Array, b: Array) -> Element | None:
    """None if the bits are the same, or if the shapes or the types are not."""
    if a.shape != b.shape or (kind := type_of(a)) is not type_of(b):
        return None
    expected, actual = kind.canonical_bits(a), kind.canonical_bits(b)
    if not (unequal := expected != actual).any():
        return None
    index = tuple(int(i) for i in np.unravel_index(int(np.argmax(unequal)), expected.shape))
    count = int(np.count_nonzero(unequal))
    bits = int(expected[index]), int(actual[index])
    return Element(source, index, *bits, count, expected.size, kind.name)


@dataclass(frozen=True)
class TensorDifference:
    kind: str
    name: str
    problem: str = "its digest differs"
    element: Element | None = None
    moved: Movement | None = None

    def describe(self, actual: str = THIS_RUN) -> str:
        what = LOSS if self.kind == LOSS else f"{_NOUNS[self.kind]} {self.name}"
        how = self.element.describe(actual) if self.element else self.moved or self.problem
        return f"{what}: {how}"

    def as_json(self) -> dict[str, Any]:
        return _as_json(self) | {"moved": self.moved and self.moved._asdict()}


def _furthest(tensors: Iterable[TensorDifference]) -> TensorDifference | None:
    measured = [(tensor.moved.size, tensor) for tensor in tensors if tensor.moved]
    return max(measured, key=lambda pair: pair[0])[1] if measured else None


@dataclass(frozen=True)
class NodeDifference:
    number: int  # from 1, among the step's forward and backward events
    phase: str
    module: str
    op: str
    element: Element | None = None

    def describe(self, actual: str = THIS_RUN) -> str:
        text = f"node {self.number}, {self.op} {self.phase}"
        text += f" in {self.module}" if self.module else ""
        return f"{text}: {self.element.describe(actual)}" if self.element else text


@dataclass
class Difference:
    step: int
    name: str = ""
    since: int = 0  # the last step that is known to agree
    tensors: list[TensorDifference] = field(default_factory=list)
    node: NodeDifference | None = None
    notes: list[str] = field(default_factory=list)
    is_ending: bool = False  # every step agrees, but not what a script did afterwards

    def lines(self, actual: str = THIS_RUN) -> list[str]:
        where = f"step {self.step}" + (f" ({self.name})" if self.name else "")
        if self.since < self.step - 1:
            where = f"after step {self.since}, and by {where}"
        if self.is_ending:
            after = f"after the last step, {self.step}"
            where = "in an evaluation between steps" if self.name == EVALUATED else after
        lines = [f"first difference: {where}"]
        for kind, noun in _NOUNS.items():
            if tensors := [tensor for tensor in self.tensors if tensor.kind == kind]:
                lines.append(tensors[0].describe(actual))
            if tensors[1:]:
                far = _furthest(tensors[1:])
                of_them = f"; the furthest is {far.name}: {far.moved}" if far else ""
                lines.append(f"  and {counted(len(tensors) - 1, f'more {noun}')}{of_them}")
        if self.node:
            lines.append(f"first at {self.node.describe(actual)}")
        return lines + self.notes

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {
            "tensors": [tensor.as_json() for tensor in self.tensors],
            "node": _as_json(self.node) if self.node else None,
        }


def _as_json(item: TensorDifference | NodeDifference) -> dict[str, Any]:
    return vars(item) | {"element": item.element.as_json() if item.element else None}


class Sides(NamedTuple):
    """What the messages call the two."""

    expected: str
    actual: str


_GOLDEN_AND_RUN = Sides("the golden", THIS_RUN)


def compare_entries(
    expected: Entry, actual: Entry, names_count: bool, sides: Sides = _GOLDEN_AND_RUN
) -> Difference | None:
    """Every pinned field is compared, not only the chain that covers them all."""
    tensors = list(_differing_tensors(expected, actual, names_count, sides))
    notes = []
    if names_count and expected.name != actual.name:
        notes.append(f"{sides.expected} calls this step {expected.name!r}")
    if expected.state_digest and actual.state_digest not in (None, expected.state_digest):
        notes.append("the state digest differs")
    if expected.digest == actual.digest:
        if not tensors and not notes:
            return None
        notes.append("the chained digest agrees: the golden was edited, or names have changed")
    elif not tensors:
        digests = f"{actual.digest}, and {expected.digest} in {sides.expected}"
        notes.append(f"the chained digest is {digests}")
    return Difference(actual.step, actual.name, actual.step - 1, tensors, notes=notes)


def _differing_tensors(
    expected: Entry, actual: Entry, names_count: bool, sides: Sides
) -> Iterator[TensorDifference]:
    if expected.loss != actual.loss:
        if expected.loss is None or actual.loss is None:
            yield TensorDifference(LOSS, LOSS, f"only one of {' and '.join(sides)} has it")
        else:
            element = Element(sides.expected, (), expected.loss, actual.loss)
            yield TensorDifference(LOSS, LOSS, element=element)
    for kind in NAMED_KINDS:
        pins = ([pin for pin in entry.pins if pin.kind == kind] for entry in (expected, actual))
        for old, new in zip_longest(*pins):
            if difference := _compare_pins(old, new, names_count, sides):
                yield difference


def _compare_pins(
    old: Pin | None, new: Pin | None, names_count: bool, sides: Sides
) -> TensorDifference | None:
    if old is None or new is None:
        pin = old or new
        assert pin is not None
        owner = sides.expected if old else sides.actual
        return TensorDifference(pin.kind, pin.name, f"only {owner} has it")
    if names_count and old.name != new.name:
        return TensorDifference(new.kind, new.name, f"{sides.expected} has {old.name} in its place")
    if old.shape != new.shape:
        problem = f"its shape is {new.shape}, and {old.shape} in {sides.expected}"
        return TensorDifference(new.kind, new.name, problem)
    if old.dtype != new.dtype:
        problem = f"it is {new.dtype}, and {old.dtype} in {sides.expected}"
        return TensorDifference(new.kind, new.name, problem)
    # Either side may be a brief entry's mark.
    if new.digest.startswith(old.digest) or old.digest.startswith(new.digest):
        return None
    if not (old.values and new.values):
        moved = movement(old.sketch, new.sketch) if old.sketch and new.sketch else None
        return TensorDifference(new.kind, new.name, moved=moved)
    kind = ELEMENT_TYPES[new.dtype]
    a, b = (np.array(x.values, kind.word).view(kind.dtype).reshape(x.shape) for x in (old, new))
    element, moved = first_element(sides.expected, a, b), movement(sketch_of(a), sketch_of(b))
    return TensorDifference(new.kind, new.name, element=element, moved=moved)


def last_movement(a: Golden, b: Golden, after: int) -> list[str]:
    """How far apart two goldens are at the last step that both have sketches of."""
    theirs = {entry.step: entry for entry in b.entries if sketches_of(entry.pins)}
    for entry in reversed(a.entries):
        if entry.step > after and entry.step in theirs and sketches_of(entry.pins):
            tensors = _differing_tensors(entry, theirs[entry.step], False, _GOLDEN_AND_RUN)
            if far := _furthest(tensors):
                what = f"{_NOUNS[far.kind]} {far.name}"
                return [f"at step {entry.step:,} the furthest is {what}: {far.moved}"]
            break
    return []


def compare_endings(
    golden: Golden, actual: Sequence[Value], sides: Sides = _GOLDEN_AND_RUN
) -> Difference | None:
    missing = list(missing_values(golden.ending, actual))
    added = further_calls(golden.ending, actual)
    if added and not missing:
        return _in_ending(golden, added, [_lacks(added[0], sides.actual, sides.expected)])
    if not missing:
        names = ", ".join(islice(misplaced_weights(golden.ending, actual), 4))
        notes = [f"{' and '.join(sides)} hold the same weights, but not the same as {names}"]
        steps = golden.steps
        return Difference(steps, since=steps, notes=notes, is_ending=True) if names else None
    first = missing[0]
    notes = [_lacks(first, sides.expected, sides.actual)]
    alike = (x for x in missing_values(actual, golden.ending) if x[:3] == first[:3])
    new = (x for x in alike if x.rank == first.rank)
    if other := next(new, None):
        where = f" at {short_line(other.line)}" if other.line else ""
        notes.append(f"{sides.actual} {other.kind} {other.number or 'another'}{where}")
    return _in_ending(golden, missing, notes)


def _lacks(value: Value, has: str, lacks: str) -> str:
    return f"{has} {value.kind} {value.describe()}, and {lacks} did not"


def _in_ending(golden: Golden, missing: list[Value], notes: list[str]) -> Difference:
    if missing[1:]:
        notes.append(f"  and {counted(len(missing) - 1, 'more value')}")
    name = EVALUATED if missing[0].kind == EVALUATED else ""
    return Difference(golden.steps, name=name, since=golden.steps, notes=notes, is_ending=True)


def is_same_graph(expected: Sequence[NodePin], actual: Sequence[NodePin]) -> bool:
    return [(n.phase, n.op) for n in expected] == [(n.phase, n.op) for n in actual]


def compare_pinned_nodes(
    expected: Sequence[NodePin], actual: Sequence[NodePin]
) -> NodeDifference | None:
    """The first of this run's nodes that differs from the golden's."""
    are_paired = is_same_graph(expected, actual)
    # After a refactoring nodes cannot be paired, so look for a value that the golden never saw.
    known = {node.digest for node in expected}
    for index, node in enumerate(actual):
        if node.digest != expected[index].digest if are_paired else node.digest not in known:
            return NodeDifference(index + 1, node.phase, node.module, node.op)
    return None


def compare_events(source: str, expected: StepRecord, actual: StepRecord) -> NodeDifference | None:
    for number, (old, new) in enumerate(zip(expected.events, actual.events, strict=False), 1):
        if (old.phase, old.op) != (new.phase, new.op):
            return NodeDifference(number, new.phase, new.module, new.op)
        for a, b in zip(old.arrays, new.arrays, strict=False):
            element = first_element(source, a, b)
            if element or a.shape != b.shape or type_of(a) is not type_of(b):
                return NodeDifference(number, new.phase, new.module, new.op, element)
    return None


def compare_tensors(
    source: str, expected: StepRecord, actual: StepRecord
) -> Iterator[TensorDifference]:
    for old, new in zip(expected.tensors, actual.tensors, strict=False):
        if element := first_element(source, old.array, new.array):
            yield TensorDifference(new.kind, new.name, element=element)
