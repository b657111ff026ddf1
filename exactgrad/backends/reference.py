"""The definition of every primitive, in Python integers. numpy only holds the bits."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import cmp_to_key, partial, reduce
from itertools import repeat
from math import prod
from typing import Any, TypeAlias

import numpy as np

from exactgrad import softfloat as sf
from exactgrad.backends.arrays import BIT_TYPES, Array, Indices, Shape, floats_from_bits, format_of
from exactgrad.backends.formula import Formula, Operand, Scalar, results_of
from exactgrad.backends.host import HostKernels
from exactgrad.backends.kernels import Kernels
from exactgrad.backends.spans import Spans
from exactgrad.backends.trace import trace
from exactgrad.scopes import setting
from exactgrad.softfloat.formats import BINARY32, BINARY64, Format
from exactgrad.softfloat.nan import canonical_nan
from exactgrad.softfloat.tensor_cores import Core, accumulate

ZERO = 0x00000000


def power_of(x: int, y: int, fmt: Format = BINARY32) -> int:
    # IEEE's pow tells a signalling NaN from a quiet one. A tensor has only one NaN.
    x, y = (canonical_nan(fmt) if sf.is_nan(bits, fmt) else bits for bits in (x, y))
    return sf.pow(x, y, None, fmt)


_Factors: TypeAlias = tuple[list[int], list[int], list[int]]
_Operations: TypeAlias = dict[str, Callable[..., int]]

_ARITHMETIC: _Operations = {
    **{name: getattr(sf, name) for name in ("add", "sub", "mul", "div", "sqrt", "fma")},
    **{name: getattr(sf, name) for name in ("neg", "abs", "lt", "le", "eq")},
    **{name: getattr(sf, name) for name in ("exp", "log", "sin", "cos", "tanh", "erf")},
    "pow": power_of,
}
_LOGIC: _Operations = {
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    "select": lambda condition, if_true, if_false: if_true if condition else if_false,
}
_OPERATIONS = _LOGIC | _ARITHMETIC
_IN_BINARY64 = _LOGIC | {
    op: partial(function, fmt=BINARY64) for op, function in _ARITHMETIC.items()
}
_operations = ContextVar("scalar operations", default=_OPERATIONS)


def operations(fmt: Format) -> _Operations:
    """The scalar operations on a format's bit patterns, by name."""
    return _operations.get() if fmt is BINARY32 else _IN_BINARY64


def observe_scalars(
    observer: Callable[[str, tuple[int, ...], int], None],
) -> AbstractContextManager[None]:
    """Report the name, the operands and the result of each binary32 operation made here."""

    def observed(op: str, *operands: int) -> int:
        result = _OPERATIONS[op](*operands)
        observer(op, operands, result)
        return result

    table: _Operations = {op: partial(observed, op) for op in _OPERATIONS}
    return setting(_operations, table)


class SoftScalar(Scalar):
    """A scalar that computes at once, with `softfloat`."""

    __slots__ = ("bits", "format")

    def __init__(self, bits: int, fmt: Format) -> None:
        self.bits = bits
        self.format = fmt

    def apply(self, op: str, *operands: Operand) -> Scalar:
        fmt = self.format
        return SoftScalar(operations(fmt)[op](*map(self.bits_of, operands)), fmt)

    def bits_of(self, operand: Any) -> int:
        is_scalar = type(operand) is SoftScalar
        return operand.bits if is_scalar else sf.from_number(operand, None, self.format)


def evaluate(formula: Formula, operands: Iterable[int], fmt: Format = BINARY32) -> list[int]:
    """A formula's results for one element."""
    results: Any = results_of(formula, *map(SoftScalar, operands, repeat(fmt)))
    return [result.bits for result in results]


def carry_along(formula: Formula, steps: Iterable[Sequence[int]], fmt: Format) -> list[int]:
    """A scan's results for one channel."""
    carried = [ZERO]
    for operands in steps:
        carried.append(evaluate(formula, (carried[-1], *operands), fmt)[0])
    return carried[1:]


def total(terms: Sequence[int], start: int, run: int | None, fmt: Format = BINARY32) -> int:
    """The contract's Σ[start]."""
    if run is None or len(terms) <= run:
        return reduce(operations(fmt)["add"], terms, start)
    run_totals = [
        total(terms[first : first + run], ZERO if first else start, run, fmt)
        for first in range(0, len(terms), run)
    ]
    return total(run_totals, ZERO, run, fmt)


def compare_ranks(a: int, b: int, fmt: Format = BINARY32) -> int:
    if a == b or sf.is_nan(a, fmt) or sf.is_nan(b, fmt):
        return sf.is_nan(a, fmt) - sf.is_nan(b, fmt)
    return 1 if sf.maximum(a, b, None, fmt) == a else -1


def _elements(array: Array, shape: Shape) -> list[int]:
    bits = array.view(BIT_TYPES[format_of(array)])
    elements: list[int] = np.broadcast_to(bits, shape).ravel().tolist()
    return elements


def _rows(array: Array, shape: Shape) -> list[list[int]]:
    elements, n = _elements(array, shape), shape[-1]
    return [elements[row * n : (row + 1) * n] for row in range(prod(shape[:-1]))]


def _liveness(spans: Spans | None, shape: Shape) -> Array:
    return (np.array(True) if spans is None else spans.mask(shape[-1])).astype(np.uint32)


def _live_elements(spans: Spans | None, shape: Shape) -> list[int]:
    return _elements(_liveness(spans, shape), shape)


def _live_rows(spans: Spans | None, shape: Shape) -> list[list[int]]:
    return _rows(_liveness(spans, shape), shape)


def _masked(terms: Iterable[int], live: Iterable[int], filler: int = ZERO) -> list[int]:
    return [term if is_live else filler for term, is_live in zip(terms, live, strict=True)]


def _products(a: Iterable[int], b: Iterable[int], live: Iterable[int], fmt: Format) -> list[int]:
    mul = operations(fmt)["mul"]
    return [mul(x, y) if is_live else ZERO for x, y, is_live in zip(a, b, live, strict=True)]


def _starts(start: Array | None, shape: Shape) -> list[int]:
    return [ZERO] * prod(shape) if start is None else _elements(start, shape)


def _rows_and_columns(a: Array, b: Array, live: Array) -> tuple[Shape, Iterable[_Factors]]:
    """A product's shape, and for each result its row, its column and which terms are live."""
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    (m, k), n = a.shape[-2:], b.shape[-1]
    rows = zip(_rows(a, (*batch, m, k)), _rows(live, (*batch, m, k)), strict=True)
    columns = _rows(b.swapaxes(-1, -2), (*batch, n, k))
    factors = (
        (row, column, is_live)
        for i, (row, is_live) in enumerate(rows)
        for column in columns[i // m * n : (i // m + 1) * n]
    )
    return (*batch, m, n), factors


class ReferenceKernels(HostKernels):
    name = "reference"

    def __init__(self, fmt: Format = BINARY32) -> None:
        self.format = fmt

    def in_binary64(self) -> Kernels:
        return ReferenceKernels(BINARY64)

    def map(
        self, formula: Formula, operands: Sequence[Array], shape: Shape, spans: Spans | None
    ) -> tuple[Array, ...]:
        # The trace decides no bit here. It counts the results and refuses ill-formed formulas.
        count = len(trace(formula, len(operands)).results)
        elements = zip(*(_elements(operand, shape) for operand in operands), strict=True)
        results = [
            evaluate(formula, element, self.format) if is_live else [ZERO] * count
            for element, is_live in zip(elements, _live_elements(spans, shape), strict=True)
        ]
        return tuple(
            floats_from_bits([result[which] for result in results], shape, self.format)
            for which in range(count)
        )

    def scan(
        self, formula: Formula, operands: Sequence[Array], shape: Shape, reverse: bool
    ) -> Array:
        time = slice(None, None, -1 if reverse else 1)
        by_channel = [np.broadcast_to(x, shape).swapaxes(-1, -2)[..., time] for x in operands]
        channels = zip(*(_rows(x, x.shape) for x in by_channel), strict=True)
        carried = [
            carry_along(formula, zip(*channel, strict=True), self.format) for channel in channels
        ]
        results = floats_from_bits(carried, by_channel[0].shape, self.format)
        return results[..., time].swapaxes(-1, -2)

    def sum(
        self, a: Array, b: Array | None, start: Array | None, spans: Spans | None, run: int | None
    ) -> Array:
        rows, live = _rows(a, a.shape), _live_rows(spans, a.shape)
        terms = (
            map(_masked, rows, live)
            if b is None
            else map(_products, rows, _rows(b, a.shape), live, repeat(self.format))
        )
        sums = zip(terms, _starts(start, a.shape[:-1]), strict=True)
        totals = [total(row, first, run, self.format) for row, first in sums]
        return floats_from_bits(totals, a.shape[:-1], self.format)

    def matmul(
        self,
        a: Array,
        b: Array,
        start: Array | None,
        terms: Spans | None,
        wanted: Spans | None,
        run: int | None,
    ) -> Array:
        shape, factors = _rows_and_columns(a, b, _liveness(terms, a.shape))
        sums = zip(factors, _starts(start, shape), _live_elements(wanted, shape), strict=True)
        totals = [
            total(_products(*pairs, self.format), first, run, self.format) if is_wanted else ZERO
            for pairs, first, is_wanted in sums
        ]
        return floats_from_bits(totals, shape, self.format)

    def mma(self, a: Array, b: Array, live: Array | None, core: Core) -> Array:
        shape, factors = _rows_and_columns(a, b, np.array(live is None or live, np.uint32))
        totals = [
            accumulate(row, _masked(column, mask), ZERO, core) for row, column, mask in factors
        ]
        return floats_from_bits(totals, shape)

    def max(self, x: Array, spans: Spans | None) -> Array:
        rows = zip(_rows(x, x.shape), _live_rows(spans, x.shape), strict=True)
        lowest = self.format.sign_bit | self.format.infinity
        live_rows = (_masked(row, live, lowest) for row, live in rows)
        tops = [reduce(partial(sf.maximum, fmt=self.format), row, lowest) for row in live_rows]
        return floats_from_bits(tops, x.shape[:-1], self.format)

    def argmax(self, x: Array) -> Indices:
        return self.argsort(x, descending=True)[..., 0]

    def argsort(self, x: Array, descending: bool) -> Indices:
        rank = cmp_to_key(partial(compare_ranks, fmt=self.format))
        keyed_rows = ([rank(bits) for bits in row] for row in _rows(x, x.shape))
        orders = [
            sorted(range(len(keys)), key=keys.__getitem__, reverse=descending)
            for keys in keyed_rows
        ]
        return np.array(orders, dtype=np.int64).reshape(x.shape)

    def scatter_add(self, base: Array, ids: Indices, rows: Array) -> Array:
        width = prod(base.shape[1:])
        table = _rows(base.reshape(len(base), width), (len(base), width))
        added = _rows(rows.reshape(len(ids), width), (len(ids), width))
        for row_id, row in zip(ids.tolist(), added, strict=True):
            table[row_id] = list(map(operations(self.format)["add"], table[row_id], row))
        return floats_from_bits(table, base.shape, self.format)
