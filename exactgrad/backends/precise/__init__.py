"""The primitives over the real numbers, as near as mpmath comes. Users cannot choose it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from exactgrad.backends.arrays import Array, Indices, Shape, canonical_bits
from exactgrad.backends.formula import STAIRCASES, Formula, Number, Operand, Scalar, results_of
from exactgrad.backends.kernels import Kernels
from exactgrad.backends.precise.arrays import Journal, PreciseArray, Reals, each
from exactgrad.backends.precise.reals import (
    OPERATIONS,
    ZERO,
    Real,
    from_bits,
    from_number,
    mp,
    rank,
)
from exactgrad.backends.reference import ReferenceKernels
from exactgrad.backends.spans import Spans
from exactgrad.errors import ArgumentError

MAX_WORK = 50_000_000
_SHORT_SIGNIFICAND = 16

_from_bits = lru_cache(maxsize=1 << 14)(from_bits)
_from_number = lru_cache(maxsize=1024, typed=True)(from_number)


class _Values(Scalar):
    """A formula's value at every element."""

    __slots__ = ("kernels", "values")

    def __init__(self, kernels: PreciseKernels, values: Reals) -> None:
        self.kernels, self.values = kernels, values

    def apply(self, op: str, *operands: Operand) -> Scalar:
        kernels, journal = self.kernels, self.kernels.journal
        arrays = [x.values if isinstance(x, _Values) else kernels.real(x) for x in operands]
        kernels.charge(np.broadcast(*arrays).size)
        result = each(OPERATIONS[op], *arrays)
        if op in ("lt", "le", "eq"):
            journal.branches.extend(result.flat)
        elif op == "abs":
            journal.branches.extend(each(lambda x: x > 0, self.values).flat)
        elif op in ("exp", "pow"):
            sizes = (mp.mag(x) for x in result.flat if x and mp.isfinite(x))
            journal.reach = max([journal.reach, *sizes])
        kernels.computed(op, arrays, result)
        return _Values(kernels, result)


class PreciseKernels(Kernels):
    """Good for one run, which `journal` describes afterwards.

    `nudged` replaces some constants. Staircases pass on any change since the run `anchor`.
    """

    name = "precise"

    def __init__(
        self, nudged: Mapping[Real, Real] | None = None, anchor: Journal | None = None
    ) -> None:
        self.journal = Journal()
        self._nudged = nudged or {}
        self._anchors = iter(anchor.roundings if anchor else ())

    def in_binary64(self) -> Kernels:
        return self

    def array(self, values: Any, spans: Spans | None = None) -> PreciseArray:
        return PreciseArray(_masked(values, spans), self.journal)

    def charge(self, work: int) -> None:
        self.journal.work += work
        if self.journal.work > MAX_WORK:
            raise ArgumentError(f"past the limit of {MAX_WORK:,} operations at high precision")

    def computed(self, op: str, operands: Sequence[Any], result: Reals) -> None:
        """A hook for each operator of a formula."""

    def real(self, number: Any) -> Real:
        x = _from_number(number)
        if mp.isfinite(x) and x.bc > _SHORT_SIGNIFICAND and not mp.isint(x):
            self.journal.constants[x] = type(number)
            return self._nudged.get(x, x)
        return x

    def adopt(self, array: Array) -> Array:
        if isinstance(array, PreciseArray):
            return array
        self.charge(array.size)
        return self.array(each(_from_bits, canonical_bits(array)))

    def constant(self, number: Number) -> Array:
        return self.array(self.real(number))

    def unit_roots(self, steps: Indices, n: int) -> tuple[Array, Array]:
        half_turns = each(lambda step: mp.mpf(2 * step) / n, steps)
        return self.array(each(mp.cospi, half_turns)), self.array(each(mp.sinpi, half_turns))

    def map(
        self, formula: Formula, operands: Sequence[Array], shape: Shape, spans: Spans | None
    ) -> tuple[Array, ...]:
        if formula in STAIRCASES:
            return (self.array(self._staircase(formula, operands, shape), spans),)
        results: Any = results_of(formula, *(_Values(self, x.values) for x in operands))
        return tuple(self.array(np.broadcast_to(y.values, shape), spans) for y in results)

    def _staircase(self, formula: Formula, operands: Sequence[Array], shape: Shape) -> Any:
        x, anchor = operands[0].values, next(self._anchors, None)
        if anchor is not None and anchor[0].shape == x.shape:
            return each(lambda x, x0, y0: y0 + (x - x0) if mp.isfinite(x0) else y0, x, *anchor)
        unread = [PreciseArray(operand.values, Journal()).get() for operand in operands]
        y = self.adopt(ReferenceKernels().map(formula, unread, shape, None)[0]).values
        self.journal.roundings.append((x, y))
        return y

    def sum(
        self, a: Array, b: Array | None, start: Array | None, spans: Spans | None, run: int | None
    ) -> Array:
        self.charge(a.size)
        return self.array(_total(a.values if b is None else a.values * b.values, start, spans))

    def matmul(
        self,
        a: Array,
        b: Array,
        start: Array | None,
        terms: Spans | None,
        wanted: Spans | None,
        run: int | None,
    ) -> Array:
        rows, columns = a.values[..., None, :, :], b.values.swapaxes(-1, -2)[..., None, :]
        self.charge(prod(np.broadcast_shapes(rows.shape, columns.shape)))
        products = _masked(rows * columns, terms).swapaxes(-2, -3)
        return self.array(_total(products, start, None), wanted)

    def max(self, x: Array, spans: Spans | None) -> Array:
        if x.shape[-1] == 0:
            return self.array(np.full(x.shape[:-1], mp.ninf, dtype=object))
        live = _masked(x.values, spans, mp.ninf)
        winners = self.argmax(self.array(live)).astype(np.intp)
        return self.array(np.take_along_axis(live, winners[..., None], -1)[..., 0])

    def argmax(self, x: Array) -> Indices:
        return self.argsort(x, descending=True)[..., 0]

    def argsort(self, x: Array, descending: bool) -> Indices:
        self.charge(x.size)
        order = np.empty(x.shape, np.int64)
        for row in np.ndindex(x.shape[:-1]):
            keys = [rank(value) for value in x.values[row]]
            order[row] = sorted(range(len(keys)), key=keys.__getitem__, reverse=descending)
        self.journal.branches.extend(order.flat)
        return order

    def scatter_add(self, base: Array, ids: Indices, rows: Array) -> Array:
        table = base.values.copy()
        for row_id, row in zip(ids.tolist(), rows.values, strict=True):
            table[row_id] = table[row_id] + row
        return self.array(table)

    def take(self, x: Array, ids: Indices) -> Array:
        return x[ids, ...]

    def put(self, base: Array, index: Any, values: Array) -> Array:
        result = base.values.copy()
        result[index] = values.values[()]
        return self.array(result)

    def concat(self, arrays: Sequence[Array], axis: int) -> Array:
        return self.array(np.concatenate([x.values for x in arrays], axis))

    def broadcast_to(self, x: Array, shape: Shape) -> Array:
        return self.array(np.broadcast_to(x.values, shape))


def _masked(values: Any, spans: Spans | None, filler: Real = ZERO) -> Any:
    return values if spans is None else np.where(spans.mask(values.shape[-1]), values, filler)


def _total(terms: Reals, start: Array | None, spans: Spans | None) -> Any:
    total = np.add.reduce(_masked(terms, spans), axis=-1, initial=ZERO)
    return total if start is None else each(OPERATIONS["add"], start.values, total)
