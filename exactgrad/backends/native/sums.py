"""Sums along rows whose terms lie side by side, a vector's worth of rows at a time.

One row's additions must follow each other, so each lane takes a row: a square of terms is loaded,
transposed in registers and added in order. Run totals are added one by one, which is the
contract's order for up to a run of runs. Masked terms are skipped.
"""

from collections.abc import Sequence
from functools import cache, lru_cache, partial

from exactgrad.backends.arrays import Array, Shape
from exactgrad.backends.axes import FLOAT_BYTES, Layout, axes_of, layouts_of, merged
from exactgrad.backends.native import vectors
from exactgrad.backends.native.compiler import address_of
from exactgrad.backends.native.dispatch import WORD
from exactgrad.backends.native.ir import F32, I64, POINTER, Function, Value
from exactgrad.backends.native.launch import PLANS_KEPT, Kernel, Plan
from exactgrad.backends.native.odometer import Odometer
from exactgrad.backends.native.results import new_result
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
    result = new_result(shape[:-1])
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


class Group:
    """In a kernel: a row for each lane, and which of its columns are live.

    A factor is a table of the rows' addresses.
    """

    def __init__(self, f: Function, columns: Value, ahead: Value | None = None) -> None:
        self._f, self.columns, self._ahead = f, columns, ahead
        self._firsts, self._stops = (f.array(I64, target().lanes) for _ in range(2))
        # Some lane is live from `first` to `stop`, and all are from `all_first` to `all_stop`.
        self._first, self._stop = f.variable(columns), f.variable(0)
        self._all_first, self._all_stop = f.variable(0), f.variable(columns)

    def place(self, lane: Value, bounds: Sequence[Value] | None) -> None:
        """`bounds` are the addresses of the row's span."""
        first, stop = (x.load() for x in bounds) if bounds else (self._f.lift(0), self.columns)
        (self._firsts + lane * WORD).store(first)
        (self._stops + lane * WORD).store(stop)
        self._first.set(self._first.min(first))
        self._stop.set(self._stop.max(stop))
        self._all_first.set(self._all_first.max(first))
        self._all_stop.set(self._all_stop.min(stop))

    def bounds(self, lane: Value) -> tuple[Value, Value]:
        return (self._firsts + lane * WORD).load(), (self._stops + lane * WORD).load()

    def totals(self, factors: Sequence[Value], starts: Value, run: Value, is_fused: bool) -> Value:
        f, lanes = self._f, target().lanes
        total, part = f.variable(_MINUS_ZERO, starts.type), f.variable(starts)
        with f.loop(0, self._stop.max(1), run) as run_start:
            first = run_start.max(self._first // lanes * lanes)
            with f.loop(first, (run_start + run).min(self._stop), lanes) as column:
                squares = map(vectors.transposed, self._squares(factors, column, is_fused))
                for term in zip(*squares, strict=True):
                    if is_fused:
                        part.set(f.intrinsic("fma", *term, part.get()))
                    else:
                        part.add(*term)
            total.add(part)
            part.set(0)
        if is_fused:  # runs' totals are added onto +0, and fused ones can all be −0
            with f.when(self.columns > run):
                total.add(0)
        return total.get()

    def _squares(
        self, factors: Sequence[Value], column: Value, is_fused: bool
    ) -> list[list[Value]]:
        """One of terms, or one of each factor."""
        f, lanes, kind = self._f, target().lanes, vectors.vector_of()
        count, size = 1 + is_fused, lanes * FLOAT_BYTES
        squares = [[f.variable(0, kind) for _ in range(lanes)] for _ in range(count)]
        stagings = [f.array(kind, lanes) for _ in range(count)]
        terms = partial(self._terms, factors, column, is_fused)
        for whole in f.branches((column >= self._all_first) & (column + lanes <= self._all_stop)):
            if not whole:
                with f.loop(0, lanes) as index:
                    for staging, row in zip(stagings, terms(index, whole), strict=True):
                        (staging + index * size).store(row)
            for lane in range(lanes):
                rows = (
                    terms(f.lift(lane), whole)
                    if whole
                    else [(staging + lane * size).load(kind) for staging in stagings]
                )
                for square, row in zip(squares, rows, strict=True):
                    square[lane].set(row)
        return [[row.get() for row in square] for square in squares]

    def _terms(
        self, factors: Sequence[Value], column: Value, is_fused: bool, lane: Value, whole: bool
    ) -> list[Value]:
        """A vector of one row's terms, or if they are to be fused, one of each factor."""
        mask = None
        if not whole:
            first, stop = self.bounds(lane)
            mask = vectors.lanes_below(stop - column) & ~vectors.lanes_below(first - column)
        addresses = [(x + lane * WORD).load(POINTER) + column * FLOAT_BYTES for x in factors]
        if self._ahead is not None:
            vectors.prefetch(addresses[-1] + self._ahead, soon=False)
        term, *others = (vectors.load(address, mask) for address in addresses)
        if others and not is_fused:
            term = term * others.pop()
        return [term if mask is None else mask.select(term, _MINUS_ZERO), *others]


@cache
def _kernel(factors: int, has_start: bool, has_spans: bool, is_fused: bool) -> int:
    f, lanes = Kernel(), target().lanes
    rows, columns, height, run, ahead = f.words(5)
    result, *walked = f.data(1 + factors + has_start + 2 * has_spans)
    odometer = Odometer(f.rest(), walked, f.task * height)
    starts, tables = f.array(F32, lanes), [f.array(POINTER, lanes) for _ in range(factors)]
    with f.loop(f.task * height, ((f.task + 1) * height).min(rows), lanes) as row:
        group, here = Group(f, columns, ahead), odometer.addresses
        with f.loop(0, lanes) as lane:
            group.place(lane, here[-2:] if has_spans else None)
            for table, address in zip(tables, here, strict=False):
                (table + lane * WORD).store(address)
            start = here[factors].load(F32) if has_start else f.lift(0, F32)
            (starts + lane * FLOAT_BYTES).store(start)
            with f.when(row + lane + 1 < rows):  # spare lanes repeat the last row
                odometer.advance()
        totals = group.totals(tables, vectors.load(starts), run, is_fused)
        vectors.store(result + row * FLOAT_BYTES, totals, vectors.lanes_below(rows - row))
    return address_of(f)
