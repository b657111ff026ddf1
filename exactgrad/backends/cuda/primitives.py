"""The host's side of each primitive: the arguments and the grid of its `.cu` kernel."""

from collections.abc import Sequence
from math import prod

import numpy as np

from exactgrad.backends.arrays import Indices, Shape, broadcast_shapes
from exactgrad.backends.axes import layouts_of, parts
from exactgrad.backends.cuda import driver
from exactgrad.backends.cuda.arrays import DeviceArray
from exactgrad.backends.cuda.driver import Buffer
from exactgrad.backends.cuda.formulas import definition_of
from exactgrad.backends.cuda.launch import (
    THREADS,
    blocks_for,
    elements,
    launch,
    launch_map,
    outer_walk,
    span_words,
    walk,
)
from exactgrad.backends.formula import Formula
from exactgrad.backends.program import Program
from exactgrad.backends.settle import settled_bits
from exactgrad.backends.spans import Spans
from exactgrad.backends.trace import trace
from exactgrad.softfloat.tensor_cores import Core

_DOUBTS_EXPECTED = 62
_WORD = 8

_SIDE = 16  # a block's threads form a square
# Sums a thread keeps along each side. Small tiles fill the device when large ones are too few.
_LARGE, _SMALL = 8, 2
_ENOUGH_LARGE_TILES = 64

_COLUMNS_A_THREAD = 16

_NO_FLOOR = -500  # below any product's exponent

TAKE, PUT, ADD = range(3)


def map_formula(
    formula: Formula, operands: Sequence[DeviceArray], shape: Shape, spans: Spans | None
) -> tuple[DeviceArray, ...]:
    program = trace(formula, len(operands))
    results = tuple(DeviceArray.empty(shape) for _ in program.results)
    if program.doubt is None:
        launch_map(program, [*results, *operands], spans)
        return results
    # The list of doubts: a count, then each one's position and the bits of its operands.
    width, room, found = 1 + program.arity, 0, _DOUBTS_EXPECTED + (prod(shape) >> 16)
    while found > room:
        room, doubts = found, Buffer(_WORD * (1 + found * width))
        driver.upload(doubts.address, np.zeros(1, np.int64))
        launch_map(program, [*results, *operands], spans, (doubts.address, room))
        found = doubts.read((1,), np.int64).item()
    if found:
        positions, *inputs = doubts.read((found, width), np.int64, _WORD).T
        settled = settled_bits(formula, [bits.astype(np.uint32) for bits in inputs])
        for result, bits in zip(results, settled, strict=True):
            values = DeviceArray.holding(bits.view(np.float32))
            move_rows(PUT, result.reshape(-1), positions, values)
    return results


def scan_formula(
    program: Program, operands: Sequence[DeviceArray], shape: Shape, reverse: bool
) -> DeviceArray:
    """The program has no doubt."""
    result = DeviceArray.empty(shape)
    time = np.s_[..., :: -1 if reverse else 1, :]
    arrays = [x.broadcast_to(shape)[time] for x in (result, *operands)]
    if result.size:
        firsts = [array[..., 0, :] for array in arrays]
        words = [*(x.address for x in arrays), *elements([x.strides[-2] for x in arrays])]
        channels, across = firsts[0].size, walk(firsts[0].shape, layouts_of(firsts))
        words += [channels, shape[-2]]
        launch("scan", blocks_for(channels), words, across, definition_of(program))
    return result


def row_sums(
    a: DeviceArray,
    b: DeviceArray | None,
    start: DeviceArray | None,
    spans: Spans | None,
    run: int | None,
    is_fused: bool = False,
) -> DeviceArray:
    """A thread for each run of each row, and then the same on the runs' totals."""
    *outer, n = a.shape
    length, rows = run or max(n, 1), prod(outer)
    runs = max(parts(n, length), 1)
    totals = DeviceArray.empty((runs, *outer))
    given = (a, b, None if start is None else start[..., None])
    arrays = [a if x is None else x for x in given]
    words = [totals.address, *(0 if x is None else x.address for x in given)]
    words += [rows, runs, n, length, *elements([x.strides[-1] for x in arrays[:2]])]
    words += span_words(spans)
    variant = f"constexpr int FUSED = {int(is_fused)};"
    launch("sum", parts(rows * runs, THREADS), words, outer_walk(a.shape, arrays, 1), variant)
    if runs == 1:
        return totals[0]
    return row_sums(totals.transpose([*range(1, a.ndim), 0]), None, None, None, run)


def multiply(
    a: DeviceArray,
    b: DeviceArray,
    start: DeviceArray | None,
    terms: Spans | None,
    wanted: Spans | None,
    run: int | None,
    offset: int,
    is_fused: bool = False,
) -> DeviceArray:
    """Run totals are added one by one. To `terms`, a's first column is number `offset`."""
    (m, depth), n = a.shape[-2:], b.shape[-1]
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    result = DeviceArray.empty((*batch, m, n))

    def tiles(each: int) -> int:
        return prod(batch) * parts(m, _SIDE * each) * parts(n, _SIDE * each)

    is_large = tiles(_LARGE) >= _ENOUGH_LARGE_TILES and min(m, n) > _SIDE * _SMALL
    each, arrays = _LARGE if is_large else _SMALL, [a, b, result if start is None else start]
    words = [result.address, a.address, b.address, 0 if start is None else start.address]
    words += [m, n, depth, run or 0, offset]
    words += [stride for x in arrays for stride in elements(x.strides[-2:])]
    words += [*span_words(terms), *span_words(wanted)]
    variant = f"constexpr int SIDE = {_SIDE}, EACH = {each}, MASKED = {int(terms is not None)};"
    variant += f"constexpr int FUSED = {int(is_fused)};"
    launch("matmul", tiles(each), words, outer_walk(result.shape, arrays, 2), variant)
    return result


def tensor_core_product(
    a: DeviceArray, b: DeviceArray, live: DeviceArray | None, core: Core
) -> DeviceArray:
    (m, depth), n, fmt = a.shape[-2:], b.shape[-1], core.operands
    y = DeviceArray.empty((*broadcast_shapes(a.shape[:-2], b.shape[:-2]), m, n))
    words = [y.address, a.address, b.address, 0 if live is None else live.address]
    words += [y.size, m, n, depth, *elements([*a.strides[-2:], *b.strides[-2:]])]
    words += [core.length, core.fraction_bits, _NO_FLOOR if core.floor is None else core.floor]
    words += [fmt.min_quantum + fmt.fraction_bits, core.result_bits]
    launch("mma", blocks_for(y.size), words, outer_walk(y.shape, [a, b], 2))
    return y


def tops(x: DeviceArray, spans: Spans | None) -> tuple[DeviceArray, Buffer]:
    """Each row's top, and the lowest index that has it."""
    rows, n = prod(x.shape[:-1]), x.shape[-1]
    values, places = DeviceArray.empty(x.shape[:-1]), Buffer(rows * _WORD)
    team = min(1 << (n // _COLUMNS_A_THREAD).bit_length(), THREADS)
    words = [values.address, places.address, x.address, rows, n, *elements(x.strides[-1:]), team]
    blocks = parts(rows * team, THREADS)
    launch("top", blocks, [*words, *span_words(spans)], outer_walk(x.shape, [x], 1))
    return values, places


def sorted_indices(x: DeviceArray, descending: bool) -> Indices:
    """A merge sort, with one launch for each doubling of the sorted runs."""
    n, rows = x.shape[-1], outer_walk(x.shape, [x], 1)
    order, merged = (Buffer(x.size * _WORD) for _ in range(2))
    for doubling in range(max(n - 1, 1).bit_length()):
        words = [merged.address, order.address, x.address, x.size, n, *elements(x.strides[-1:])]
        launch("merge", blocks_for(x.size), [*words, 1 << doubling, int(descending)], rows)
        order, merged = merged, order
    return order.read(x.shape, np.int64)


def move_rows(action: int, table: DeviceArray, ids: Indices, rows: DeviceArray) -> None:
    """Between table[ids[t]] and rows[t].

    The ids are grouped first, so that one thread adds all of an element's terms, in order.
    """
    if action == ADD:
        order = np.argsort(ids, kind="stable")
        edges = np.flatnonzero(np.diff(ids[order], prepend=-1, append=-1))
    else:
        order, edges = np.arange(len(ids)), np.arange(len(ids) + 1)
    lists = [Buffer.holding(numbers.astype(np.int64)) for numbers in (ids, order, edges)]
    groups, width = max(len(edges) - 1, 0), prod(table.shape[1:])
    words = [table.address, rows.address, *(numbers.address for numbers in lists)]
    words += [action, groups, width, *elements([table.strides[0], rows.strides[0]])]
    within = walk(table.shape[1:], tuple((x.shape[1:], x.strides[1:]) for x in (table, rows)))
    launch("rows", blocks_for(groups * width), words, within)
