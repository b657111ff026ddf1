"""Sums along rows whose terms lie side by side, a vector's worth of rows at a time.

One row's additions must follow each other, so each lane takes a row: a square of terms is loaded,
transposed in registers and added in order. Run totals are added one by one, which is the
contract's order for up to a run of runs. Masked terms are skipped.
"""

from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np

from exactgrad.backends.arrays import Array, Shape
from exactgrad.backends.axes import FLOAT_BYTES, Layout, axes_of, layouts_of, merged
from exactgrad.backends.native import vectors
from exactgrad.backends.native.compiler import address_of
from exactgrad.backends.native.dispatch import WORD
from exactgrad.backends.native.ir import F32, I64, POINTER, Function, Integer, Value
from exactgrad.backends.native.launch import PLANS_KEPT, Kernel, Plan
from exactgrad.backends.native.odometer import Odometer
from exactgrad.backends.native.rows import plan_rows
from exactgrad.backends.native.target import target
from exactgrad.backends.spans import Spans
from exactgrad.backends.threads import get_num_threads

_MINUS_ZERO = 1 << 31  # adding it changes no sum


def row_sums(
    factors: Sequence[Array],
    shape: Shape,
    start: Array | None,
    spans: Spans | None,
    run: int | None,
    is_fused: bool = False,
) -> Array:
    """Σ[start] of one array, or of the product of two, which broadcast to `shape`."""
    result = np.empty(shape[:-1], np.float32)
    walked = factors if start is None else (*factors, start[..., None])
    has_spans, threads = spans is not None, get_num_threads()
    plan = _plan(shape, layouts_of(walked), len(factors), has_spans, run, is_fused, threads)
    plan.run(result, *walked, *(() if spans is None else spans.bounds))
    return result


@lru_cache(maxsize=PLANS_KEPT)
def _plan(
    shape: Shape,
    layouts: tuple[Layout, ...],
    factors: int,
    has_spans: bool,
    run: int | None,
    is_fused: bool,
    threads: int,
) -> Plan:
    lanes = target().lanes
    # The next rows of the last factor, which in a product with one row is the matrix.
    axes = merged(axes_of(shape, layouts[factors - 1 : factors])[:-1])
    ahead = lanes * axes[-1].strides[0] if axes else 0
    kernel = _kernel(factors, len(layouts) > factors, has_spans, is_fused)
    length = run or max(shape[-1], 1)
    return plan_rows(
        kernel, shape, layouts, has_spans, threads, together=lanes, settings=[length, ahead]
    )


class _Group:
    """The rows in the lanes: where their factors are, and which of their columns are live."""

    def __init__(self, f: Function, factors: int, columns: Value, ahead: Value) -> None:
        self._ahead = ahead
        lanes = target().lanes
        self._rows = [f.array(POINTER, lanes) for _ in range(factors)]
        self._firsts, self._stops = f.array(I64, lanes), f.array(I64, lanes)
        # Some lane is live from `first` to `stop`, and all are from `all_first` to `all_stop`.
        self.first, self.stop = f.variable(columns), f.variable(0)
        self.all_first, self.all_stop = f.variable(0), f.variable(columns)

    def place(self, lane: Value, rows: Sequence[Value], first: Value, stop: Value) -> None:
        tables = (*self._rows, self._firsts, self._stops)
        for table, value in zip(tables, (*rows, first, stop), strict=True):
            (table + lane * WORD).store(value)
        self.first.set(self.first.min(first))
        self.stop.set(self.stop.max(stop))
        self.all_first.set(self.all_first.max(first))
        self.all_stop.set(self.all_stop.min(stop))

    def terms(self, lane: Integer, column: Value, *, whole: bool, is_fused: bool) -> list[Value]:
        """A vector of one row's terms, or if they are to be fused, one of each factor."""
        offset = column.function.lift(lane) * WORD
        mask = None
        if not whole:
            first, stop = ((table + offset).load() for table in (self._firsts, self._stops))
            mask = vectors.lanes_below(stop - column) & ~vectors.lanes_below(first - column)
        addresses = [(table + offset).load(POINTER) + column * FLOAT_BYTES for table in self._rows]
        vectors.prefetch(addresses[-1] + self._ahead, soon=False)
        term, *others = (vectors.load(address, mask) for address in addresses)
        if others and not is_fused:
            term = term * others.pop()
        return [term if mask is None else mask.select(term, _MINUS_ZERO), *others]


@cache
def _kernel(factors: int, has_start: bool, has_spans: bool, is_fused: bool) -> int:
    f, lanes, kind = Kernel(), target().lanes, vectors.vector_of()
    rows, columns, height, run, ahead = f.words(5)
    result, *walked = f.data(1 + factors + has_start + 2 * has_spans)
    odometer = Odometer(f.rest(), walked, f.task * height)
    starts = f.array(F32, lanes)
    with f.loop(f.task * height, ((f.task + 1) * height).min(rows), lanes) as row:
        group, here = _Group(f, factors, columns, ahead), odometer.addresses
        with f.loop(0, lanes) as lane:
            first, stop = (x.load() for x in here[-2:]) if has_spans else (f.lift(0), columns)
            group.place(lane, here[:factors], first, stop)
            start = here[factors].load(F32) if has_start else f.lift(0, F32)
            (starts + lane * FLOAT_BYTES).store(start)
            with f.when(row + lane + 1 < rows):  # spare lanes repeat the last row
                odometer.advance()
        total, partial = f.variable(_MINUS_ZERO, kind), f.variable(starts.load(kind))
        with f.loop(0, group.stop.max(1), run) as run_start:
            first = run_start.max(group.first // lanes * lanes)
            with f.loop(first, (run_start + run).min(group.stop), lanes) as column:
                squares = map(vectors.transposed, _squares(group, column, is_fused))
                for term in zip(*squares, strict=True):
                    if is_fused:
                        partial.set(f.intrinsic("fma", *term, partial.get()))
                    else:
                        partial.add(*term)
            total.add(partial)
            partial.set(0)
        if is_fused:  # runs' totals are added onto +0, and fused ones can all be −0
            with f.when(columns > run):
                total.add(0)
        vectors.store(result + row * FLOAT_BYTES, total, vectors.lanes_below(rows - row))
    return address_of(f)


def _squares(group: _Group, column: Value, is_fused: bool) -> list[list[Value]]:
    """One of terms, or one of each factor."""
    f, lanes, kind = column.function, target().lanes, vectors.vector_of()
    count, size = 1 + is_fused, lanes * FLOAT_BYTES
    squares = [[f.variable(0, kind) for _ in range(lanes)] for _ in range(count)]
    stagings = [f.array(kind, lanes) for _ in range(count)]
    for whole in f.branches((column >= group.all_first) & (column + lanes <= group.all_stop)):
        if not whole:
            with f.loop(0, lanes) as index:
                rows = group.terms(index, column, whole=False, is_fused=is_fused)
                for staging, row in zip(stagings, rows, strict=True):
                    (staging + index * size).store(row)
        for lane in range(lanes):
            rows = (
                group.terms(lane, column, whole=True, is_fused=is_fused)
                if whole
                else [(staging + lane * size).load(kind) for staging in stagings]
            )
            for square, row in zip(squares, rows, strict=True):
                square[lane].set(row)
    return [[row.get() for row in square] for square in squares]
