"""`map` and `scan`: one kernel for each formula and each way of reading its operands.

The kernel walks rows with an odometer and each row with vectors. Its arrays are the results, the
operands, the spans' bounds if there are any, and a list for the positions in doubt.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import product
from math import prod
from typing import Literal, TypeAlias

import numpy as np

from exactgrad.backends.arrays import Array, Indices, Shape
from exactgrad.backends.axes import (
    FLOAT_BYTES,
    Axis,
    Layout,
    axes_of,
    count_positions,
    layouts_of,
    merged,
    parts,
    row_major,
)
from exactgrad.backends.formula import Formula
from exactgrad.backends.native import vectors
from exactgrad.backends.native.compiler import address_of
from exactgrad.backends.native.formulas import evaluate
from exactgrad.backends.native.ir import I64, Value
from exactgrad.backends.native.launch import (
    PLANS_KEPT,
    Kernel,
    Plan,
    count_tasks,
    note_doubt,
    part_size,
)
from exactgrad.backends.native.odometer import Odometer, bounds_layout, odometer_words
from exactgrad.backends.native.results import new_result
from exactgrad.backends.native.target import target
from exactgrad.backends.program import Program
from exactgrad.backends.settle import settle
from exactgrad.backends.spans import Spans
from exactgrad.backends.threads import get_num_threads
from exactgrad.backends.trace import trace

Access: TypeAlias = Literal["same", "adjacent", "strided"]

# Rows this short waste most of a vector, so a longer axis is taken for the rows.
_SHORT_ROW = 4


def map_formula(
    formula: Formula, operands: Sequence[Array], shape: Shape, spans: Spans | None
) -> tuple[Array, ...]:
    program = trace(formula, len(operands))
    results = tuple([new_result(shape) for _ in program.results])
    plan = _plan_map(program, shape, layouts_of(operands), spans is not None, get_num_threads())
    arrays = (*results, *operands) if spans is None else (*results, *operands, *spans.bounds)
    if program.doubt is None:
        plan.run(*arrays)
    else:
        plan.run_and_settle(arrays, partial(_settle, formula, program), prod(shape) >> 16)
    return results


def _settle(formula: Formula, program: Program, arrays: Sequence[Array], doubtful: Indices) -> None:
    count = len(program.results)
    settle(formula, arrays[count : count + program.arity], arrays[:count], doubtful)


def plan_copy(target: Layout, source: Layout, threads: int) -> Plan:
    return _plan_map(trace(lambda x: x, 1), target[0], (source,), False, threads, target)


def scan_formula(program: Program, operands: Sequence[Array], shape: Shape, reverse: bool) -> Array:
    """A map whose first operand is its own result, one step earlier. The program has no doubt."""
    time = np.s_[..., :: -1 if reverse else 1, :]
    steps = np.empty((*shape[:-2], shape[-2] + 1, shape[-1]), np.float32)[time]
    steps[..., 0, :] = 0
    arrays = [steps[..., 1:, :], steps[..., :-1, :]]
    arrays += [x[time] if x.ndim > 1 else x for x in operands]
    _plan_scan(program, shape, layouts_of(arrays), get_num_threads()).run(*arrays)
    return arrays[0][time]


@lru_cache(maxsize=PLANS_KEPT)
def _plan_map(
    program: Program,
    shape: Shape,
    operands: tuple[Layout, ...],
    has_spans: bool,
    threads: int,
    result: Layout | None = None,
) -> Plan:
    layouts = [*[result or row_major(shape)] * len(program.results), *operands]
    if has_spans:
        *rows, row = axes_of(shape, [*layouts, *[bounds_layout(shape)] * 2])
        return _plan(program, rows, row, has_spans, threads)
    rows = merged(axes_of(shape, layouts)) or [Axis(1, (0,) * len(layouts))]
    row = rows[-1]
    if row.size < _SHORT_ROW:
        row = max(reversed(rows), key=lambda axis: min(axis.size, target().lanes))
    plan = _plan(program, [axis for axis in rows if axis is not row], row, has_spans, threads)
    plan.is_elementwise = len(program.results) == 1
    return plan


@lru_cache(maxsize=PLANS_KEPT)
def _plan_scan(program: Program, shape: Shape, layouts: tuple[Layout, ...], threads: int) -> Plan:
    *rows, row = axes_of(shape, layouts)
    return _plan(program, rows, row, False, threads, rows_together=shape[-2])


def _plan(
    program: Program,
    rows: list[Axis],
    row: Axis,
    has_spans: bool,
    threads: int,
    rows_together: int = 1,
) -> Plan:
    count = count_positions(rows)
    if count * row.size == 0:
        return Plan(0, 0, 1, ())
    strides = row.strides[: len(program.results) + program.arity]
    accesses = tuple(
        _access(FLOAT_BYTES if row.size == 1 and index < len(program.results) else stride)
        for index, stride in enumerate(strides)
    )
    cost = count * row.size * (len(strides) + len(program.instructions) / 2) / 32
    tasks = count_tasks(cost, threads)
    height = part_size(count, tasks, rows_together)
    across = 1 if has_spans else parts(tasks, parts(count, height))
    width = part_size(row.size, across, vectors.LINE_BYTES // FLOAT_BYTES)
    across = parts(row.size, width)
    words = [count, row.size, height, width, across, *strides]
    words += odometer_words(rows, len(row.strides))
    kernel = _kernel(program, accesses, has_spans)
    return Plan(kernel, parts(count, height) * across, threads, words)


def _access(stride: int) -> Access:
    return "same" if stride == 0 else "adjacent" if stride == FLOAT_BYTES else "strided"


@lru_cache(maxsize=PLANS_KEPT)
def _kernel(program: Program, accesses: tuple[Access, ...], has_spans: bool) -> int:
    return address_of(write_map(Kernel(), program, accesses, has_spans))


def write_map(f: Kernel, program: Program, accesses: Sequence[Access], has_spans: bool) -> Kernel:
    rows, columns, height, width, across = f.words(5)
    strides = [
        stride if access == "strided" else None
        for stride, access in zip(f.words(len(accesses)), accesses, strict=True)
    ]
    walked = len(accesses) + 2 * has_spans
    data = f.data(walked + (program.doubt is not None))
    top, left = f.task // across * height, f.task % across * width
    odometer = Odometer(f.rest(), data[:walked], top)
    with f.loop(top, (top + height).min(rows)):
        row = [address.get() for address in odometer.addresses]
        first, stop = left, (left + width).min(columns)
        if has_spans:
            first, stop = row[-2].load(), row[-1].load()
            for result in row[: len(program.results)]:
                vectors.clear(result, 0, first)
                vectors.clear(result, stop, columns)
        lines = [Line(*line) for line in zip(row, accesses, strides, strict=False)]
        map_row(program, lines, first, stop, partial(_list_doubts, lines[0], data[0], data[-1]))
        odometer.advance()
    return f


class Line:
    """One array's part of a row."""

    def __init__(self, start: Value, access: Access, stride: Value | None = None) -> None:
        self.start = start
        self.stride = stride
        self._same = vectors.load_splat(start) if access == "same" else None

    def address(self, column: Value) -> Value:
        return self.start + column * (FLOAT_BYTES if self.stride is None else self.stride)

    def load(self, column: Value, mask: Value | None) -> Value:
        return self._same or vectors.load(self.address(column), mask, self.stride)


def map_row(
    program: Program,
    lines: Sequence[Line],
    first: Value,
    stop: Value,
    on_doubt: Callable[[Value, Value], None],
    coming: Sequence[Value] = (),
) -> None:
    """The lines are the results, then the operands. `on_doubt` gets a mask, and its column.

    The rows that start at `coming` are prefetched along the way.
    """
    f, lanes = first.function, target().lanes
    results, operands = lines[: len(program.results)], lines[len(program.results) :]

    def compute(columns: list[Value], mask: Value | None) -> None:
        for start, at in product(coming, columns):
            vectors.prefetch(start + at * FLOAT_BYTES, soon=False)
        inputs = [vectors.joined([line.load(at, mask) for at in columns]) for line in operands]
        values = evaluate(f, program, inputs)
        for line, position in zip(results, program.results, strict=True):
            for at, vector in zip(columns, vectors.split(values[position]), strict=True):
                vectors.store(line.address(at), vector, mask, line.stride)
        if program.doubt is not None:
            doubt = values[program.doubt]
            on_doubt(doubt if mask is None else doubt & mask, columns[0])

    if program.doubt is None:
        for column, mask in vectors.each_vector(f, first, stop):
            compute([column], mask)
        return
    # An elementary function is one long chain, so two go side by side to fill the pipes.
    ragged = stop - (stop - first) % (2 * lanes)
    with f.loop(first, ragged, 2 * lanes) as column:
        compute([column, column + lanes], None)
    with f.loop(ragged, stop, lanes) as column:
        compute([column], vectors.lanes_below(stop - column))


def _list_doubts(line: Line, result: Value, doubts: Value, doubt: Value, column: Value) -> None:
    with vectors.each_lane_of(doubt) as lane:
        here, origin = (x.convert("ptrtoint", I64) for x in (line.address(column + lane), result))
        note_doubt(doubts, lambda: (here - origin) // FLOAT_BYTES)
