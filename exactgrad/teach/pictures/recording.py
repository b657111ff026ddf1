"""The observer behind a `Tape`. It keeps a corner of each tensor, and neither nodes nor arrays."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import ROUND_HALF_EVEN, Context, Decimal
from math import prod
from typing import Literal

from exactgrad import softfloat as sf
from exactgrad.backends.arrays import Array, Shape, canonical_bits
from exactgrad.backends.selection import current_backend
from exactgrad.io.text import printable
from exactgrad.observers import Label, Observer, current_module
from exactgrad.tape import Node
from exactgrad.tensors import Tensor, array_of, node_of

MAX_SIDE = 6
MAX_NAME = 60

MAX_TENSORS = 500
MAX_STEPS = 2000


@dataclass(frozen=True)
class Sample:
    """The first rows and columns of a tensor's first matrix, as bits. A vector is one row."""

    shape: Shape
    rows: list[list[int]]

    @classmethod
    def of(cls, array: Array) -> Sample:
        if not array.size:
            return cls(array.shape, [])
        matrix = array.reshape(1, -1) if array.ndim < 2 else array[(0,) * (array.ndim - 2)]
        return cls(array.shape, canonical_bits(matrix[:MAX_SIDE, :MAX_SIDE]).tolist())

    @property
    def is_whole(self) -> bool:
        return sum(map(len, self.rows)) == prod(self.shape)

    def text(self, count: int = 3, digits: int | None = None) -> str:
        """The first elements in row-major order: as they read back, or cut to `digits`."""
        is_narrow = bool(self.shape) and self.shape[-1] <= MAX_SIDE
        first = [bits for row in self.rows[: None if is_narrow else 1] for bits in row][:count]
        shown = [sf.to_decimal(bits) if digits is None else _rough(bits, digits) for bits in first]
        if not self.shape:
            return shown[0]
        return f"[{' '.join(shown)}{' ...' if len(shown) < prod(self.shape) else ''}]"


def _rough(bits: int, digits: int) -> str:
    context = Context(prec=digits, rounding=ROUND_HALF_EVEN)
    number = Decimal(sf.to_decimal(bits))
    if not number.is_finite():
        return sf.to_decimal(bits)
    number = context.normalize(number)
    return format(number, "f" if -4 < number.adjusted() < 5 else "e")


def shape_text(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "scalar"


def short_name(name: str, limit: int = MAX_NAME) -> str:
    """One line that cannot drive a terminal. Of a long dotted name, the end is kept."""
    name = printable(name[-limit - 1 :])
    return name if len(name) <= limit else "..." + name[3 - limit :]


@dataclass(eq=False)
class Entry:
    """One tensor: an operation's result or, with no operands, a leaf or a constant."""

    index: int
    op: str
    value: Sample
    serial: int | None  # of its node; None if it wants no gradient
    operands: Sequence[Entry] = ()
    label: Label | None = None  # as `Node.label`
    given_name: str = ""
    gradient: Sample | None = None

    @property
    def name(self) -> str:
        own = "" if self.operands else str(self.label or "")
        return short_name(self.given_name or own or f"%{self.index}")

    @property
    def module(self) -> str:
        return short_name(str(self.label or "")) if self.operands else ""

    @property
    def origin(self) -> str:
        return f"{self.op} in {self.module}" if self.module else self.op

    @property
    def call(self) -> str:
        operands = ", ".join(operand.name for operand in self.operands)
        return f"{self.op}({operands})" if operands else self.op


@dataclass
class Step:
    kind: Literal["forward", "seed", "backward"]
    entry: Entry | None  # None for consecutive rules whose operations were left out
    totals: dict[Entry, Sample] = field(default_factory=dict)


class Recording(Observer):
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.steps: list[Step] = []
        self.operations_left_out = 0
        self.steps_left_out = 0
        self._by_serial: dict[int, Entry] = {}
        # An id is used again once its array is freed, so each comes with a weak reference.
        self._by_array: dict[int, tuple[weakref.ref[Array], list[Entry]]] = {}
        self._names: dict[int, str] = {}

    @property
    def note(self) -> str:
        counts = {"operations": self.operations_left_out, "steps": self.steps_left_out}
        lost = " and ".join(f"{count:,} later {what}" for what, count in counts.items() if count)
        limits = f"a tape keeps {MAX_TENSORS} tensors and {MAX_STEPS:,} steps"
        return lost and f"Left out: {lost}; {limits}."

    def name(self, /, **tensors: Tensor) -> None:
        for name, tensor in tensors.items():
            self._name(array_of(tensor, current_backend()), node_of(tensor), name)

    def _name(self, array: Array, node: Node | None, name: str) -> None:
        if node:
            self._names[node.serial] = name
        entries = [e for e in self.entries if node and e.serial == node.serial]
        entries = entries or [e for e in self._holders(array) if e.serial is None]
        if not entries and len(self.entries) < MAX_TENSORS:
            entries = [self._add_input(array, node)]
        for entry in entries:
            entry.given_name = name

    def forward(self, op: str, operands: Sequence[Array], value: Array, node: Node | None) -> None:
        sources = list(
            zip(operands, node.operands if node else [None] * len(operands), strict=True)
        )
        known = [self._find(array, source, node is not None) for array, source in sources]
        if self.operations_left_out or len(self.entries) + known.count(None) >= MAX_TENSORS:
            self.operations_left_out += 1
            return
        inputs = [
            self._find(array, source, node is not None) or self._add_input(array, source)
            for array, source in sources
        ]
        self._step(
            Step("forward", self._add(short_name(op), value, node, inputs, current_module()))
        )

    def seeded(self, root: Node, gradient: Array) -> None:
        if entry := self._by_serial.get(root.serial):
            entry.gradient = Sample.of(gradient)
            self._step(Step("seed", entry, {entry: entry.gradient}))

    def backward(self, node: Node, gradients: Sequence[Array]) -> None:
        entry = self._by_serial.get(node.serial)
        if entry and entry.operands:
            pairs = zip(entry.operands, node.operands, strict=True)
            targets: list[Entry | None] = [operand for operand, source in pairs if source]
        else:
            entry, targets = None, [self._by_serial.get(n.serial) for n in node.operands if n]
        totals = {t: Sample.of(g) for t, g in zip(targets, gradients, strict=True) if t}
        for target, total in totals.items():
            target.gradient = total
        if entry is None and self.steps and self.steps[-1].entry is None:
            self.steps[-1].totals.update(totals)
        elif totals:
            self._step(Step("backward", entry, totals))

    def _step(self, step: Step) -> None:
        if len(self.steps) < MAX_STEPS:
            self.steps.append(step)
        else:
            self.steps_left_out += 1

    def _holders(self, array: Array) -> list[Entry]:
        reference, entries = self._by_array.get(id(array), (None, []))
        return entries if reference and reference() is array else []

    def _find(self, array: Array, source: Node | None, is_tracked: bool) -> Entry | None:
        holders = self._holders(array)
        if source is None:  # under no_grad any holder will do; otherwise it was detached
            return next((e for e in holders[::-1] if not is_tracked or e.serial is None), None)
        entry = self._by_serial.get(source.serial)
        if entry and not source.operands and entry not in holders:
            del self._by_serial[source.serial]  # the leaf has been given new values
            return None
        return entry

    def _add_input(self, array: Array, node: Node | None) -> Entry:
        if node and not node.operands:
            return self._add("leaf", array, node, (), node.label)
        return self._add("earlier result" if node else "constant", array, node, (), None)

    def _add(
        self, op: str, array: Array, node: Node | None, inputs: Sequence[Entry], label: Label | None
    ) -> Entry:
        serial = node.serial if node else None
        entry = Entry(len(self.entries), op, Sample.of(array), serial, inputs, label)
        self.entries.append(entry)
        if serial is not None:
            self._by_serial[serial] = entry
            entry.given_name = self._names.get(serial, "")
        if type(array).__weakrefoffset__:  # a user's operation may return a numpy scalar
            self._by_array[id(array)] = weakref.ref(array), [*self._holders(array), entry]
        return entry
