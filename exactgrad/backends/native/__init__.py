"""The `native` backend: vector code written as LLVM IR, compiled on first use, run on threads.

This file picks a kernel for each call, and cuts up the sums that are too long for one.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from math import prod

import llvmlite
import numpy as np

from exactgrad.backends.arrays import Array, Indices, Shape, broadcast_shapes, frozen
from exactgrad.backends.axes import FLOAT_BYTES, view_strides
from exactgrad.backends.formula import Formula
from exactgrad.backends.host import HostKernels
from exactgrad.backends.kernels import Product, StepByStep, product_in_parts
from exactgrad.backends.native import tensor_cores
from exactgrad.backends.native.copies import copied, joined
from exactgrad.backends.native.fused_rows import fuse_rows
from exactgrad.backends.native.halves import round_to_halves, widen_halves
from exactgrad.backends.native.launch import check_launching
from exactgrad.backends.native.maps import map_formula, scan_formula
from exactgrad.backends.native.philox import draws
from exactgrad.backends.native.products import multiply
from exactgrad.backends.native.rows import (
    add_rows,
    has_adjacent_rows,
    row_maxima,
    with_adjacent_rows,
)
from exactgrad.backends.native.sums import row_sums
from exactgrad.backends.native.target import has_fma, target
from exactgrad.backends.rows import TracedRows
from exactgrad.backends.spans import Spans
from exactgrad.backends.threads import get_num_threads
from exactgrad.backends.trace import trace
from exactgrad.softfloat.tensor_cores import Core

# From this many runs on, a few rows are summed faster with a run in each lane.
_MANY_RUNS = 64
_LARGE_COPY = 1 << 14
# Rows this long are shared out better step by step, unless each thread has a group of them.
_LONG_ROW = 1 << 12


@lru_cache(maxsize=16)
def _ones(count: int) -> Array:
    return frozen(np.ones((1, count), np.float32))


class NativeKernels(HostKernels):
    name = "native"
    fuses_rows = True
    draws = staticmethod(draws)
    widen, narrow = staticmethod(widen_halves), staticmethod(round_to_halves)

    def __init__(self) -> None:
        check_launching()
        self._lanes = target().lanes

    def describe(self) -> str:
        return f"native with {target().name}, llvmlite {llvmlite.__version__}"

    def map(
        self, formula: Formula, operands: Sequence[Array], shape: Shape, spans: Spans | None
    ) -> tuple[Array, ...]:
        return map_formula(formula, operands, shape, spans)

    def scan(
        self, formula: Formula, operands: Sequence[Array], shape: Shape, reverse: bool
    ) -> Array:
        program = trace(formula, 1 + len(operands))
        if program.doubt is None:
            return scan_formula(program, operands, shape, reverse)
        return super().scan(formula, operands, shape, reverse)

    def max(self, x: Array, spans: Spans | None) -> Array:
        return row_maxima(x, spans)

    def rows(
        self,
        traced: TracedRows,
        operands: Sequence[Array],
        shape: Shape,
        spans: Spans | None,
        run: int | None,
        is_fused: bool,
        step_by_step: StepByStep,
    ) -> tuple[Array, ...] | None:
        n, count = shape[-1], prod(shape[:-1])
        is_too_few = n >= _LONG_ROW and count < self._lanes * get_num_threads()
        if is_too_few or n > (run or n) ** 2 or (is_fused and (spans or not has_fma())):
            return None
        inputs = [*operands, *map(self.constant, traced.numbers)]
        return fuse_rows(traced, inputs, shape, spans, run, is_fused, partial(step_by_step, self))

    def lacks_minus_zero(self, x: Array) -> bool:
        is_worth_a_look = x.size >= _LARGE_COPY and x.dtype == np.float32
        return is_worth_a_look and bool(x.view(np.int32).min() > np.iinfo(np.int32).min)

    def reshape(self, x: Array, shape: Shape) -> Array:
        is_worth_threads = x.size >= _LARGE_COPY and x.size == prod(shape)
        if is_worth_threads and view_strides((x.shape, x.strides), shape) is None:
            x = copied(x)
        return x.reshape(shape)

    def concat(self, arrays: Sequence[Array], axis: int) -> Array:
        is_worth_threads = sum(x.size for x in arrays) > _LARGE_COPY * len(arrays)
        if is_worth_threads and all(x.dtype == np.float32 for x in arrays):
            return joined(arrays, axis)
        return super().concat(arrays, axis)

    def scatter_add(self, base: Array, ids: Indices, rows: Array) -> Array:
        result = copied(base)
        add_rows(result, ids, rows)
        return result

    def sum(
        self, a: Array, b: Array | None, start: Array | None, spans: Spans | None, run: int | None
    ) -> Array:
        factors, n = [a] if b is None else [a, b], a.shape[-1]
        if run and self._has_many_runs(a, run):
            return self._sum_of_runs(factors, start, spans, run)
        if spans is None and a.ndim > 1 and a.strides[-2] == FLOAT_BYTES != a.strides[-1]:
            return self._sum_of_columns(factors, start, run)
        if spans is not None and start is not None:
            start = self._after_masked_terms(start[..., None], spans, n)[..., 0]
        return row_sums([with_adjacent_rows(x) for x in factors], a.shape, start, spans, run)

    def fused_dot(
        self, a: Array, b: Array, start: Array | None, spans: Spans | None, run: int
    ) -> Array:
        if not has_fma():
            return super().fused_dot(a, b, start, spans, run)
        factors = [self._terms([x], spans) for x in (a, b)]
        if self._has_many_runs(a, run):
            return self._sum_of_runs(factors, start, None, run, is_fused=True)
        rows = [with_adjacent_rows(x) for x in factors]
        return row_sums(rows, a.shape, start, None, run, is_fused=True)

    def _has_many_runs(self, x: Array, run: int) -> bool:
        n, size = x.shape[-1], x.size
        return bool(n > run * run or (n >= run * _MANY_RUNS and 2 * size <= self._lanes * n))

    def _terms(self, factors: Sequence[Array], spans: Spans | None) -> Array:
        if len(factors) == 1 and spans is None:
            return factors[0]
        formula: Formula = (lambda a, b: a * b) if len(factors) == 2 else (lambda a: a)
        return self.map(formula, factors, factors[0].shape, spans)[0]

    def _sum_of_columns(
        self, factors: Sequence[Array], start: Array | None, run: int | None
    ) -> Array:
        """As a row of ones times the terms, which is exact and has a sum in each lane."""
        terms = self._terms([x.swapaxes(-1, -2) for x in factors], None)
        ones = _ones(terms.shape[-2])
        first = None if start is None else start[..., None, :]
        return product_in_parts(self, multiply, (ones, terms, first, None, None), run)[..., 0, :]

    def _sum_of_runs(
        self,
        factors: Sequence[Array],
        start: Array | None,
        spans: Spans | None,
        run: int,
        is_fused: bool = False,
    ) -> Array:
        if spans is not None:
            factors = [self._terms(factors, spans)]
        *outer, n = factors[0].shape
        whole = n // run
        starts = None
        if start is not None:
            starts = np.zeros((*outer, whole), np.float32)
            starts[..., 0] = start
        shape = (*outer, whole, run)
        runs = [with_adjacent_rows(x[..., : whole * run].reshape(shape)) for x in factors]
        totals = [row_sums(runs, shape, starts, None, run, is_fused)]
        if n % run:
            last = [with_adjacent_rows(x[..., None, whole * run :]) for x in factors]
            totals.append(row_sums(last, last[0].shape, None, None, run, is_fused))
        return self.sum(joined(totals, -1) if n % run else totals[0], None, None, None, run)

    def _after_masked_terms(self, start: Array, spans: Spans, n: int) -> Array:
        """The kernels skip masked terms, whose only effect is to turn a start of −0 into +0."""
        is_whole = (spans.stop - spans.first == spans.period) | (n == 0)
        zeros = (is_whole.astype(np.uint32) << np.uint32(31)).view(np.float32)[:, None]
        return self.map(lambda start, zero: start + zero, (start, zeros), start.shape, None)[0]

    def matmul(
        self,
        a: Array,
        b: Array,
        start: Array | None,
        terms: Spans | None,
        wanted: Spans | None,
        run: int | None,
    ) -> Array:
        return self._product((a, b, start, terms, wanted), run, is_fused=False)

    def fused_matmul(self, product: Product, run: int) -> Array:
        if not has_fma():
            return super().fused_matmul(product, run)
        return self._product(product, run, is_fused=True)

    def mma(self, a: Array, b: Array, live: Array | None, core: Core) -> Array:
        return tensor_cores.multiply(a, b, live, core)

    def _product(self, product: Product, run: int | None, is_fused: bool) -> Array:
        a, b, start, terms, wanted = product
        depth = a.shape[-1]
        is_plain = terms is None and wanted is None and 1 < depth <= (run or depth) ** 2
        if is_plain and 1 in (a.shape[-2], b.shape[-1]):
            columns = b.swapaxes(-1, -2)
            if has_adjacent_rows(a) and has_adjacent_rows(columns):
                shape = (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
                factors = (a[..., None, :], columns[..., None, :, :])
                return row_sums(factors, (*shape, depth), start, None, run, is_fused)
        if terms is not None and start is not None:
            start = self._after_masked_terms(start, terms, depth)
        kernel = partial(multiply, is_fused=True) if is_fused else multiply
        return product_in_parts(self, kernel, (a, b, start, terms, wanted), run)
