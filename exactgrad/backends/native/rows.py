"""Kernels that go row by row: their layout and plan, each row's maximum, and `scatter_add`."""

from collections.abc import Sequence
from functools import cache, lru_cache
from math import prod

import numpy as np

from exactgrad.backends.arrays import CANONICAL_NAN, Array, Indices, Shape
from exactgrad.backends.axes import FLOAT_BYTES, Layout, axes_of, count_positions, parts
from exactgrad.backends.host import RANK_OF_MINUS_INFINITY
from exactgrad.backends.native import vectors
from exactgrad.backends.native.compiler import address_of
from exactgrad.backends.native.copies import copied
from exactgrad.backends.native.dispatch import WORD
from exactgrad.backends.native.ir import F32, I32, Value
from exactgrad.backends.native.launch import PLANS_KEPT, Kernel, Plan, count_tasks, part_size
from exactgrad.backends.native.odometer import Odometer, bounds_layout, odometer_words
from exactgrad.backends.native.results import new_result
from exactgrad.backends.spans import Spans
from exactgrad.backends.threads import get_num_threads


def has_adjacent_rows(x: Array) -> bool:
    is_adjacent: bool = x.strides[-1] == FLOAT_BYTES or x.shape[-1] <= 1
    return is_adjacent


def with_adjacent_rows(x: Array) -> Array:
    """x itself, or a copy in which the elements of a row lie side by side."""
    if has_adjacent_rows(x):
        return x
    # What is broadcast over the other axes is copied only once.
    once = tuple(slice(None, None if stride else 1) for stride in x.strides[:-1])
    return np.broadcast_to(copied(x[once]), x.shape)


def plan_rows(
    kernel: int,
    shape: Shape,
    layouts: Sequence[Layout],
    has_spans: bool,
    threads: int,
    *,
    together: int = 1,
    settings: Sequence[int] = (),
    passes: int = 1,
) -> Plan:
    """Its words are the rows, the columns, a task's rows, the `settings`, and an odometer."""
    walked = [*layouts, *[bounds_layout(shape)] * 2] if has_spans else layouts
    axes = axes_of(shape, walked)[:-1]
    rows = count_positions(axes)
    height = part_size(rows, count_tasks(passes * rows * (shape[-1] / 8 + 4), threads), together)
    words = [rows, shape[-1], height, *settings, *odometer_words(axes, len(walked))]
    return Plan(kernel, parts(rows, height), threads, words)


def row_maxima(x: Array, spans: Spans | None) -> Array:
    """By the contract's ranking, found by comparing integers."""
    x, result = with_adjacent_rows(x), new_result(x.shape[:-1])
    plan = _maxima_plan((x.shape, x.strides), spans is not None, get_num_threads())
    plan.run(result, x, *(() if spans is None else spans.bounds))
    return result


@lru_cache(maxsize=PLANS_KEPT)
def _maxima_plan(layout: Layout, has_spans: bool, threads: int) -> Plan:
    return plan_rows(_maxima_kernel(has_spans), layout[0], [layout], has_spans, threads)


def _flip_negatives(signed: Value) -> Value:
    return signed ^ (signed.binary("ashr", "", 31) & 0x7FFFFFFF)


def row_maximum(x: Value, first: Value, stop: Value) -> Value:
    """In a kernel: the bits of the top of these columns."""
    f, ranks = first.function, vectors.vector_of("i32")
    tops = f.variable(RANK_OF_MINUS_INFINITY, ranks)
    for column, mask in vectors.each_vector(f, first, stop):
        values = vectors.load(x + column * FLOAT_BYTES, mask)
        flipped = _flip_negatives(values.convert("bitcast", ranks))
        higher = tops.max(values.equals(values).select(flipped, CANONICAL_NAN))
        tops.set(higher if mask is None else mask.select(higher, tops))
    return _flip_negatives(f.call(f"vector.reduce.smax.{ranks.suffix}", tops, returns=I32))


@cache
def _maxima_kernel(has_spans: bool) -> int:
    f = Kernel()
    rows, columns, height = f.words(3)
    result, *walked = f.data(2 + 2 * has_spans)
    odometer = Odometer(f.rest(), walked, f.task * height)
    with f.loop(f.task * height, ((f.task + 1) * height).min(rows)) as row:
        x, *bounds = odometer.addresses
        first, stop = (bound.load() for bound in bounds) if has_spans else (f.lift(0), columns)
        (result + row * FLOAT_BYTES).store(row_maximum(x, first, stop))
        odometer.advance()
    return address_of(f)


def add_rows(table: Array, ids: Indices, rows: Array) -> None:
    """table[ids[t]] += rows[t] in order, on one thread. The table is row-major and not shared."""
    width = prod(table.shape[1:])
    plan = Plan(_scatter_kernel(width == 1), 1, 1, (len(ids), width))
    adjacent = rows if rows.flags.c_contiguous else copied(rows)
    plan.run(table, np.ascontiguousarray(ids, np.int64), adjacent)


@cache
def _scatter_kernel(is_scalar: bool) -> int:
    f = Kernel()
    count, width = f.words(2)
    table, ids, rows = f.data(3)
    with f.loop(0, count) as t:
        target = table + (ids + t * WORD).load() * width * FLOAT_BYTES
        source = rows + t * width * FLOAT_BYTES
        if is_scalar:
            target.store(target.load(F32) + source.load(F32))
        for column, mask in () if is_scalar else vectors.each_vector(f, 0, width):
            total, term = (line + column * FLOAT_BYTES for line in (target, source))
            vectors.store(total, vectors.load(total, mask) + vectors.load(term, mask), mask)
    return address_of(f)
