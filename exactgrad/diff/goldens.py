"""Compares two goldens: what ran, and where the results first differ."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from exactgrad.backends.arrays import Shape
from exactgrad.goldens.differences import (
    Difference,
    NodeDifference,
    Sides,
    compare_endings,
    compare_entries,
    compare_pinned_nodes,
    is_same_graph,
    last_movement,
)
from exactgrad.goldens.golden import Change, Entry, Golden, Pin, header_changes
from exactgrad.goldens.scripts import is_script
from exactgrad.io.text import counted

_SIDES = Sides("A", "B")


def _describe(change: Change) -> str:
    a, b = ("none" if x is None else json.dumps(x, ensure_ascii=False) for x in change[1:])
    return f"{change.what}: {a} in A, {b} in B"


@dataclass
class GoldenDiff:
    """The names and shapes are those of the step that differs first."""

    what_ran: list[Change]
    agreed: int = 0  # the last step up to which the results are known to agree
    difference: Difference | None = None
    only_in_a: list[str] = field(default_factory=list)
    only_in_b: list[str] = field(default_factory=list)
    changed_shapes: dict[str, tuple[Shape, Shape]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def status(self) -> str:
        return "different" if self.what_ran or self.difference else "same"

    def lines(self) -> list[str]:
        lines = [_describe(change) for change in self.what_ran]
        lines = ["what ran differs:", *(f"  {line}" for line in lines)] if lines else []
        if self.difference:
            first, *details = self.difference.lines(_SIDES.actual)
            lines += [first, *(f"  {line}" for line in details)]
        lines += [f"only in A: {name}" for name in self.only_in_a]
        lines += [f"only in B: {name}" for name in self.only_in_b]
        lines += [f"{n}: shape {a} in A, {b} in B" for n, (a, b) in self.changed_shapes.items()]
        lines += [f"note: {note}" for note in self.notes]
        if self.difference:
            return [*lines, "DIFFERENT"]
        verdict = "DIFFERENT: the results are the same bits" if self.what_ran else "same: the bits"
        return [*lines, f"{verdict} of {counted(self.agreed, 'step')}"]

    def as_json(self) -> dict[str, Any]:
        return {
            "status": self.status,
            "kind": "goldens",
            **vars(self),
            "what_ran": [change._asdict() for change in self.what_ran],
            "difference": self.difference and self.difference.as_json(),
        }


def compare_goldens(a: Golden, b: Golden) -> GoldenDiff:
    diff = GoldenDiff(header_changes(a.header, b.header, (a.steps, b.steps)))
    names_count = not (is_script(a.header) or is_script(b.header))
    theirs = {entry.step: entry for entry in b.entries}
    for entry in a.entries:
        other = theirs.get(entry.step)
        if other and (difference := compare_entries(entry, other, names_count, _SIDES)):
            if names_count:
                difference = _by_name(diff, entry, other) or difference
            diff.difference = replace(difference, since=diff.agreed)
            break
        diff.agreed = entry.step if other else diff.agreed
    if diff.difference is None and diff.agreed < min(a.steps, b.steps):
        diff.notes.append(f"after step {diff.agreed:,} the goldens pin no step in common")
    if diff.difference is None and a.steps == b.steps:
        diff.difference = compare_endings(a, b.ending, _SIDES) or compare_endings(
            b, a.ending, Sides(*reversed(_SIDES))
        )
    for side, golden in zip(_SIDES, (a, b), strict=True):
        diff.notes += [f"{side} is partial: {cause}" for cause in golden.partial]
        diff.notes += [f"{side} stops its script early"] if golden.is_stopped else []
    if not diff.difference and [change.what for change in diff.what_ran] == ["numerics_version"]:
        # A golden from before an upgrade, and the same run after it.
        diff.notes.append(_describe(diff.what_ran.pop()))
    _add_node(diff, a, b)
    diff.notes += last_movement(a, b, diff.difference.step) if diff.difference else []
    return diff


def _by_name(diff: GoldenDiff, a: Entry, b: Entry) -> Difference | None:
    """Lists what cannot be paired, so that one missing tensor does not displace all the rest."""
    left: dict[str, Pin]
    left, right = ({f"{pin.kind}/{pin.name}": pin for pin in entry.pins} for entry in (a, b))
    diff.only_in_a = [name for name in left if name not in right]
    diff.only_in_b = [name for name in right if name not in left]
    shapes = {name: (pin.shape, right[name].shape) for name, pin in left.items() if name in right}
    diff.changed_shapes = {name: (x, y) for name, (x, y) in shapes.items() if x != y}
    paired = [name for name in shapes if name not in diff.changed_shapes]
    a, b = replace(a, pins=[left[n] for n in paired]), replace(b, pins=[right[n] for n in paired])
    return compare_entries(a, b, True, _SIDES)


def _add_node(diff: GoldenDiff, a: Golden, b: Golden) -> None:
    """A golden pins the nodes of its first step only."""
    if diff.difference and diff.difference.is_ending:
        return
    node: NodeDifference | None = None
    is_first_step = diff.difference is not None and diff.difference.step == 1
    if a.nodes and b.nodes:
        node = compare_pinned_nodes(a.nodes, b.nodes)
        if not is_same_graph(a.nodes, b.nodes):
            diff.notes.append("the operations of step 1 are not the same")
    if diff.difference and is_first_step:
        diff.difference.node = node
    elif node:
        diff.notes.append(f"the results of step 1 agree, but not its {node.describe()}")
    if diff.difference and not (is_first_step and a.nodes and b.nodes):
        diff.notes.append(
            f"no nodes are pinned for this step; to find the node, compare the dumps of "
            f"`exactgrad verify --dump FILE --dump-step {diff.difference.step}`"
        )
