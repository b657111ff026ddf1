"""`rows`: one kernel takes a group of rows through all of a function's steps, in the cache.

A group has a row for each lane, as a sum needs. A wide value is a table of its rows' addresses,
and any other is one vector. A row with a close call is computed again, step by step.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from math import prod
from typing import TypeAlias

import numpy as np

from exactgrad.backends.arrays import Array, Indices, Shape
from exactgrad.backends.axes import FLOAT_BYTES, Layout, layouts_of, parts
from exactgrad.backends.native import vectors
from exactgrad.backends.native.compiler import address_of
from exactgrad.backends.native.dispatch import WORD
from exactgrad.backends.native.formulas import evaluate
from exactgrad.backends.native.ir import F32, POINTER, Value
from exactgrad.backends.native.launch import PLANS_KEPT, Kernel, Plan, note_doubt
from exactgrad.backends.native.maps import Line, map_row
from exactgrad.backends.native.odometer import Odometer
from exactgrad.backends.native.results import new_result
from exactgrad.backends.native.rows import plan_rows, row_maximum, with_adjacent_rows
from exactgrad.backends.native.sums import Group
from exactgrad.backends.native.target import target
from exactgrad.backends.program import Program
from exactgrad.backends.rows import RowProgram, Step, TracedRows
from exactgrad.backends.spans import Spans
from exactgrad.backends.threads import get_num_threads

_StepByStep: TypeAlias = Callable[[Sequence[Array], Spans | None], tuple[Array, ...]]

_LINE = vectors.LINE_BYTES // FLOAT_BYTES


def fuse_rows(
    traced: TracedRows,
    inputs: Sequence[Array],
    shape: Shape,
    spans: Spans | None,
    run: int | None,
    is_fused: bool,
    step_by_step: _StepByStep,
) -> tuple[Array, ...]:
    program, inputs = traced.program, [with_adjacent_rows(x) if x.ndim else x for x in inputs]
    results = tuple([new_result(shape[:-1] + ending) for ending in traced.endings])
    plan, room = _plan(program, shape, layouts_of(inputs), run, is_fused, get_num_threads())
    arrays = (new_result((room,)), *results, *inputs, *(spans.bounds if spans else ()))
    if program.has_doubt:
        settler = partial(_settle, traced, shape, spans, step_by_step)
        plan.run_and_settle(arrays, settler, prod(shape) >> 16)
    else:
        plan.run(*arrays)
    return results


def _settle(
    traced: TracedRows,
    shape: Shape,
    spans: Spans | None,
    step_by_step: _StepByStep,
    arrays: Sequence[Array],
    doubtful: Indices,
) -> None:
    count, outer = len(traced.endings), shape[:-1] or (1,)
    operands = arrays[1 + count :][: len(traced.program.inputs) - len(traced.numbers)]
    where = np.unravel_index(np.unique(doubtful).astype(np.intp), outer)
    rows = [np.broadcast_to(x, outer + x.shape[-1:])[where] if x.ndim else x for x in operands]
    own = spans and Spans(spans.first[where[-1]], spans.stop[where[-1]], spans.period)
    for result, right, ending in zip(
        arrays[1:], step_by_step(rows, own), traced.endings, strict=False
    ):
        result.reshape(outer + ending)[where] = right


def _temporaries(program: RowProgram) -> list[int]:
    kept = (*program.inputs, *program.results)
    return [value for value, is_wide in enumerate(program.is_wide) if is_wide and value not in kept]


@lru_cache(maxsize=PLANS_KEPT)
def _plan(
    program: RowProgram,
    shape: Shape,
    layouts: tuple[Layout, ...],
    run: int | None,
    is_fused: bool,
    threads: int,
) -> tuple[Plan, int]:
    """With the floats of scratch that it needs."""
    pitch = (parts(shape[-1], _LINE) | 1) * _LINE  # no power of two, for the cache's sake
    settings, lanes = [run or shape[-1], pitch * FLOAT_BYTES], target().lanes
    plan = plan_rows(
        _kernel(program, is_fused),
        shape,
        layouts,
        program.has_spans,
        threads,
        together=lanes,
        settings=settings,
        passes=len(program.steps) + 4 * program.has_doubt,
    )
    return plan, plan.seats * len(_temporaries(program)) * lanes * pitch


@lru_cache(maxsize=PLANS_KEPT)
def _kernel(program: RowProgram, is_fused: bool) -> int:
    f, lanes, count = Kernel(), target().lanes, len(program.results)
    rows, columns, height, run, pitch = f.words(5)
    walked = len(program.inputs) + 2 * program.has_spans
    scratch, *data = f.data(1 + count + walked + program.has_doubt)
    results = dict(zip(program.results, data, strict=False))
    odometer = Odometer(f.rest(), data[count : count + walked], f.task * height)
    tables = [f.array(POINTER if is_wide else F32, lanes) for is_wide in program.is_wide]
    temporaries = _temporaries(program)
    scratch += f.seat * pitch * (len(temporaries) * lanes)
    with f.loop(f.task * height, ((f.task + 1) * height).min(rows), lanes) as row:
        group, here, live = Group(f, columns), odometer.addresses, (rows - row).min(lanes)
        with f.loop(0, lanes) as lane:
            own = lane.min(live - 1)  # spare lanes repeat the last row
            places = dict(zip(program.inputs, (x.get() for x in here), strict=False))
            for index, value in enumerate(temporaries):
                places[value] = scratch + (own + index * lanes) * pitch
            for value in (value for value in results if program.is_wide[value]):
                places[value] = results[value] + (row + own) * columns * FLOAT_BYTES
            for value, place in places.items():
                if program.is_wide[value]:
                    (tables[value] + lane * WORD).store(place)
                else:
                    (tables[value] + lane * FLOAT_BYTES).store(place.load(F32))
            group.place(lane, here[-2:] if program.has_spans else None)
            with f.when(row + lane + 1 < rows):
                odometer.advance()

        def on_doubt(lane: Value) -> None:
            note_doubt(data[-1], lambda: row + lane)

        steps = _Steps(program, tables, group, live, on_doubt)
        for step in program.steps:
            if isinstance(step.primitive, Program):
                steps.map(step.primitive, step)
            elif step.primitive == "max":
                steps.max(step)
            else:
                factors, zero = [tables[x] for x in step.operands], f.lift(0, vectors.vector_of())
                total = group.totals(factors, zero, run, is_fused and len(factors) == 2)
                tables[step.results[0]].store(total)
        for value in (value for value in results if not program.is_wide[value]):
            numbers = vectors.load(tables[value])
            vectors.store(results[value] + row * FLOAT_BYTES, numbers, vectors.lanes_below(live))
    return address_of(f)


class _Steps:
    """In a kernel: the maps and maxima of a group's `live` rows."""

    def __init__(
        self,
        program: RowProgram,
        tables: list[Value],
        group: Group,
        live: Value,
        on_doubt: Callable[[Value], None],
    ) -> None:
        self._program, self._tables, self._group = program, tables, group
        self._f, self._live, self._on_doubt = live.function, live, on_doubt

    def _line(self, value: int, lane: Value) -> Line:
        if self._program.is_wide[value]:
            return Line((self._tables[value] + lane * WORD).load(POINTER), "adjacent")
        return Line(self._tables[value] + lane * FLOAT_BYTES, "same")

    def max(self, step: Step) -> None:
        tops = self._tables[step.results[0]]
        tops.store(self._f.lift(0, vectors.vector_of()))
        with self._f.loop(0, self._live) as lane:
            x = self._line(step.operands[0], lane).start
            (tops + lane * FLOAT_BYTES).store(row_maximum(x, *self._group.bounds(lane)))

    def map(self, formula: Program, step: Step) -> None:
        if self._program.is_wide[step.results[0]]:
            self._map_rows(formula, step)
            return
        values = evaluate(self._f, formula, [vectors.load(self._tables[x]) for x in step.operands])
        for value, position in zip(step.results, formula.results, strict=True):
            self._tables[value].store(values[position])
        if formula.doubt is not None:
            doubt = values[formula.doubt] & vectors.lanes_below(self._live)
            with vectors.each_lane_of(doubt) as lane:
                self._on_doubt(lane)

    def _map_rows(self, formula: Program, step: Step) -> None:
        f = self._f
        with f.loop(0, self._live) as lane:
            lines = [self._line(value, lane) for value in (*step.results, *step.operands)]
            first, stop = self._group.bounds(lane)
            for value, line in zip(step.results, lines, strict=False):
                if self._program.has_spans and value in self._program.results:
                    vectors.clear(line.start, 0, first)
                    vectors.clear(line.start, stop, self._group.columns)

            def on_doubt(doubt: Value, column: Value) -> None:
                with f.when(vectors.any_lane(doubt)):
                    self._on_doubt(lane)

            map_row(formula, lines, first, stop, on_doubt, self._coming(step, lane))

    def _coming(self, step: Step, lane: Value) -> list[Value]:
        """The longest map fetches the next group's rows, where they follow on in memory."""
        program = self._program
        maps = [x for x in program.steps if program.is_wide[x.results[0]]]
        if step is not max(maps, key=lambda x: len(getattr(x.primitive, "instructions", ()))):
            return []
        ahead = self._group.columns * (target().lanes * FLOAT_BYTES)
        kept = [x for x in (*program.inputs, *program.results) if program.is_wide[x]]
        return [self._line(value, lane).start + ahead for value in kept]
