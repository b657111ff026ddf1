"""A summation tree with the width of every value in it, and its replay in integers."""

from dataclasses import dataclass
from functools import cached_property
from math import ldexp
from typing import TypeAlias

import numpy as np

from exactgrad.reveal.blackbox import Inputs
from exactgrad.softfloat.rounding import drop_bits

# Widths count the bits of a significand. This one is more than any sum here can fill.
EXACT, SINGLE, DOUBLE = 1000, 24, 53
_NAMES = {
    8: "bfloat16",
    11: "binary16",
    SINGLE: "binary32",
    DOUBLE: "binary64",
    64: "x87 extended",
    113: "binary128",
    EXACT: "exact",
}
_QUANTUM = -149

# Nodes 0 to n − 1 are the terms. Node n + k adds the nodes in entry k, which come before it.
Additions: TypeAlias = list[tuple[int, ...]]


def width_name(width: int) -> str:
    return _NAMES.get(width, f"{width}-bit significand")


@dataclass(frozen=True)
class Model:
    n: int
    additions: Additions
    # Of each node's value as the next addition receives it. A fused product is EXACT.
    widths: list[int]
    # What a dot product's factors are rounded to; None for a sum.
    factor_width: int | None
    # An exact sum may pass through binary64 on its way to a narrower result.
    exact_width: int = EXACT

    @property
    def root(self) -> int:
        return len(self.widths) - 1

    @property
    def is_exact(self) -> bool:
        return len(self.additions) == 1

    def operands(self, node: int) -> tuple[int, ...]:
        return () if node < self.n else self.additions[node - self.n]

    def accumulator(self, node: int) -> int:
        """As in C, an addition is as wide as its widest operand; its result may be narrowed."""
        if self.is_exact:
            return self.exact_width
        return max(self.widths[x] for x in (node, *self.operands(node)) if x >= self.n)

    @cached_property
    def _steps(self) -> list[tuple[tuple[int, ...], int, int]]:
        nodes = enumerate(self.additions, self.n)
        return [(operands, self.accumulator(node), self.widths[node]) for node, operands in nodes]

    def replay(self, inputs: Inputs) -> float:
        """For inputs that neither overflow nor underflow: the model has no range of exponents."""
        scaled = [np.ldexp(x.astype(np.float64), -_QUANTUM).tolist() for x in inputs]
        terms = list(map(int, scaled[0]))
        if width := self.factor_width:
            pairs = zip(terms, map(int, scaled[1]), strict=True)
            terms = [_rounded(a, width) * _rounded(b, width) for a, b in pairs]
        values = list(map(_rounded, terms, self.widths))
        for operands, accumulator, width in self._steps:
            total = _rounded(sum([values[x] for x in operands]), accumulator)
            values.append(total if width == accumulator else _rounded(total, width))
        return ldexp(values[-1], _QUANTUM * len(inputs))


def _rounded(value: int, width: int) -> int:
    excess = value.bit_length() - width
    if excess <= 0:
        return value
    magnitude = drop_bits(False, abs(value), excess, None) << excess
    return -magnitude if value < 0 else magnitude


def term_counts(n: int, additions: Additions) -> list[int]:
    """How many terms lie under each node."""
    counts = [1] * n
    for operands in additions:
        counts.append(sum(counts[x] for x in operands))
    return counts


def first_terms(n: int, additions: Additions) -> list[int]:
    """The lowest index under each node."""
    first = list(range(n))
    for operands in additions:
        first.append(min(first[x] for x in operands))
    return first
