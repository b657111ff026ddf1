"""A function's slopes at one point, at high precision: by differences, and by its rules."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, zip_longest
from math import prod
from random import Random
from typing import NamedTuple

import numpy as np

from exactgrad.backends.arrays import Array, Floats, Shape, round_to_binary32
from exactgrad.backends.precise import PreciseKernels
from exactgrad.backends.precise.arrays import Journal, PreciseArray, Reals, each
from exactgrad.backends.precise.reals import TWO, Real, mp
from exactgrad.backends.selection import current_backend
from exactgrad.tape import gradients_of
from exactgrad.teach.differences import Doubles
from exactgrad.teach.user_functions import as_leaves, one_tensor, precisely
from exactgrad.tensors import Tensor, array_of, node_of

# Far below the least binary32 number, 2⁻¹⁴⁹, and far above the noise of 1,024 bits.
STEP = TWO**-384
_RELATIVE, _ABSOLUTE = TWO**-100, TWO**-170
_VISIBLE = TWO**-20  # in binary32
_FEW_DIGITS = 16  # bits


def agree(a: Real, b: Real) -> bool:
    return bool(mp.isfinite(a - b) and abs(a - b) <= _RELATIVE * abs(a) + _ABSOLUTE)


def all_agree(a: Sequence[Real], b: Sequence[Real]) -> bool:
    return all(map(agree, a, b))


def seeds_for(shape: Shape) -> list[Floats]:
    """Gradients of the output. The report is for the first.

    The second catches a rule that drops g or its sign, and its multiples one that clips g.
    """
    random, n = Random(1), prod(shape)
    first = [1.0] if n == 1 else [0.5 + random.random() for _ in range(n)]
    second = [(0.5 + random.random()) * (-1) ** (i + 1) for i in range(n)]
    multiples = [[scale * g for g in second] for scale in (2.0**40, -(2.0**40), 2.0**-40)]
    return [round_to_binary32(weights).reshape(shape) for weights in (first, second, *multiples)]


class _Kernels(PreciseKernels):
    """Lists the inputs that may be roundings of other numbers, and replaces some of them."""

    def __init__(
        self, constants: Mapping[Real, Real], inputs: Mapping[Real, Real], anchor: Journal | None
    ) -> None:
        super().__init__(constants, anchor)
        self._inputs = inputs
        self.adopted: list[Reals] = []

    def adopt(self, array: Array) -> Array:
        if isinstance(array, PreciseArray):
            return array
        values = super().adopt(array).values
        self.adopted.append(values)
        return self.array(_replaced(values, self._inputs))


def _replaced(values: Reals, nudges: Mapping[Real, Real]) -> Reals:
    return each(lambda x: nudges.get(x, x), values) if nudges else values


@dataclass(frozen=True)
class Function:
    """A call, and the tensors in it whose elements, end to end, are the variables."""

    call: Callable[[], object]
    variables: Sequence[Tensor]

    def run(self, point: Array, seeds: Sequence[Floats] = ()) -> tuple[Array, list[Array]]:
        """The value at a point, and the tape's gradient for each seed."""
        be = current_backend()
        ends = accumulate(x.numel() for x in self.variables)
        arrays = [
            point[end - x.numel() : end].reshape(x.shape)
            for x, end in zip(self.variables, ends, strict=True)
        ]
        with as_leaves(self.variables, arrays) as leaves:
            y = one_tensor(self.call())
            sweeps = [gradients_of(node_of(y), seed, leaves, be) for seed in seeds]
            return array_of(y, be), [be.concat([g.reshape(-1) for g in gs], 0) for gs in sweeps]


class Slopes(NamedTuple):
    """Along one variable, for each seed."""

    left: list[Real]
    right: list[Real]
    flips: int  # comparisons that the steps turned round
    leaks: bool  # the result depends on it through a value that was read off the tape

    @property
    def middle(self) -> list[Real]:
        return [(a + b) / 2 for a, b in zip(self.left, self.right, strict=True)]


class Point:
    def __init__(
        self,
        function: Function,
        x: Reals,
        seeds: Sequence[Floats],
        anchor: Journal | None = None,
        constants: Mapping[Real, Real] | None = None,
        inputs: Mapping[Real, Real] | None = None,
    ) -> None:
        self.function, self.x, self.seeds, self.anchor = function, x, seeds, anchor
        self._constants, self._inputs = constants or {}, inputs or {}
        self.value, _, self.journal = self._run(x)
        self.anchor = anchor or self.journal
        self._weights = [PreciseKernels().adopt(seed).values.ravel() for seed in seeds]

    def _kernels(self) -> _Kernels:
        return _Kernels(self._constants, self._inputs, self.anchor)

    def _run(self, x: Reals, seeds: Sequence[Floats] = ()) -> tuple[Reals, list[Array], Journal]:
        kernels = self._kernels()
        exact = [PreciseKernels.adopt(kernels, seed) for seed in seeds]
        y, gradients = precisely(kernels, lambda: self.function.run(kernels.array(x), exact))
        return y.values, gradients, kernels.journal

    def rounded_inputs(self) -> list[Real]:
        """The numbers with many digits in the variables, and in any other tensor that is used."""
        kernels = self._kernels()
        precisely(kernels, lambda: self.function.run(kernels.array(self.x)))
        numbers: set[Real] = {x for values in (self.x, *kernels.adopted) for x in values.flat}
        return sorted(x for x in numbers if mp.isfinite(x) and x.bc > _FEW_DIGITS)

    def nudged(
        self,
        constants: Mapping[Real, Real] | None = None,
        inputs: Mapping[Real, Real] | None = None,
    ) -> Point:
        x = _replaced(self.x, inputs or {})
        return Point(self.function, x, self.seeds, self.anchor, constants, inputs)

    def column(self, i: int) -> Doubles:
        """Each output's slope to the right along variable i."""
        x = self.x.copy()
        x[i] += STEP
        y = self._run(x)[0]
        if y.shape != self.value.shape:
            return np.full(self.value.size, np.nan)
        return np.array([float(rise / STEP) for rise in np.ravel(y - self.value)])

    @cached_property
    def swept(self) -> tuple[list[tuple[Real, ...]], Journal]:
        _, gradients, journal = self._run(self.x, self.seeds)
        return list(zip(*(g.values for g in gradients), strict=True)), journal

    def rules(self, i: int) -> tuple[Real, ...]:
        """What the backward rules give for variable i, for each seed."""
        return self.swept[0][i]

    def slopes(self, i: int | list[int], step: Real = STEP) -> Slopes:
        """Along one variable, or along several at once."""
        sides, journals = [], []
        for signed in (-step, step):
            x = self.x.copy()
            x[i] += signed
            y, _, journal = self._run(x)
            # A mask may pick another number of elements on one side.
            fits = y.shape == self.value.shape
            rise = np.ravel(y - self.value) if fits else [mp.nan] * self.value.size
            sides.append([mp.fdot(weights, rise) / signed for weights in self._weights])
            journals.append(journal)
        outcomes = zip_longest(self.journal.branches, *(journal.branches for journal in journals))
        flips = sum(not here == left == right for here, left, right in outcomes)
        return Slopes(sides[0], sides[1], flips, self._leaks(journals[1]))

    def _leaks(self, stepped: Journal) -> bool:
        """`item()` rounds a step away. So change what it gives by more, and see if that matters."""
        kernels = self._kernels()
        kernels.journal.misreads = {
            number: a + _VISIBLE * max(abs(a), _VISIBLE**3)
            for number, (a, b) in enumerate(zip(self.journal.reads, stepped.reads, strict=False))
            if 0 < abs(a - b) < _ABSOLUTE  # a comparison's 0 or 1 moves by more, or not at all
        }
        if not kernels.journal.misreads:
            return False
        y, _ = precisely(kernels, lambda: self.function.run(kernels.array(self.x)))
        return y.shape != self.value.shape or not all(map(agree, y.values.flat, self.value.flat))
