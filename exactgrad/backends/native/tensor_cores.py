"""A tensor core's matrix product. Each lane is one result, and takes its blocks in order.

A block takes two passes: its largest exponent, in 16-bit lanes, and then its terms, scaled by that
and cut to integers. A product of narrow numbers is exact in binary32, or else too small to count.
That holds while the exponent is moderate. Any other result is left in doubt, as NaN, for the host.
"""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from exactgrad.backends import tensor_cores
from exactgrad.backends.arrays import CANONICAL_NAN, Array, Shape, broadcast_shapes, nan_mask
from exactgrad.backends.axes import (
    FLOAT_BYTES,
    Layout,
    axes_of,
    count_positions,
    layouts_of,
    parts,
    row_major,
)
from exactgrad.backends.native import vectors
from exactgrad.backends.native.blocks import SEAT_BYTES
from exactgrad.backends.native.compiler import address_of
from exactgrad.backends.native.ir import I32, I64, Function, Type, Value, Variable
from exactgrad.backends.native.launch import PLANS_KEPT, Kernel, Plan, count_tasks, part_size
from exactgrad.backends.native.odometer import Odometer, odometer_words
from exactgrad.backends.native.products import scratch_for
from exactgrad.backends.native.results import new_result
from exactgrad.backends.native.rows import with_adjacent_rows
from exactgrad.backends.native.target import target
from exactgrad.backends.threads import get_num_threads
from exactgrad.softfloat.formats import BINARY32, INFINITY, MAGNITUDE
from exactgrad.softfloat.tensor_cores import Core

_DEPTH = 256  # terms that are packed at once
_FRACTION = BINARY32.fraction_bits
_BIAS = BINARY32.one >> _FRACTION
# Exponents. Between the first two, no scale, term or sum of a block leaves the normal range.
_LOWEST, _HIGHEST = -100, 110
_OF_ZERO, _OF_NON_FINITE = -4000, 10_000


def multiply(a: Array, b: Array, live: Array | None, core: Core) -> Array:
    # A block's products are added in 32 bits, and no block straddles two packings.
    fits = core.length << core.fraction_bits + 2 <= 1 << 31 and _DEPTH % core.length == 0
    if not fits or (core.floor is not None and core.floor > _LOWEST):
        return tensor_cores.multiply(a, b, live, core)
    a, b, has_doubts = with_adjacent_rows(a), with_adjacent_rows(b), np.zeros(1, np.int64)
    plan, shape = _plan(layouts_of([a, b]), core, get_num_threads())
    y = new_result(shape)
    plan.run(scratch_for(plan.seats), has_doubts, y, a, b)
    if has_doubts[0]:
        _settle(y, a, b, live, core)
    return y


def _settle(y: Array, a: Array, b: Array, live: Array | None, core: Core) -> None:
    batch, doubts = y.shape[:-2], nan_mask(y.view(np.uint32))
    a, b = (np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b))
    for at in np.ndindex(batch):
        rows, columns = (np.flatnonzero(doubts[at].any(axis)) for axis in (1, 0))
        factors = a[at][rows], b[at][:, columns], None if live is None else live[rows]
        y[at][np.ix_(rows, columns)] = tensor_cores.multiply(*factors, core)


def _tile_size() -> tuple[int, int]:
    """Two vectors of results across, whose exponents fill one."""
    return 4 if target().lanes == 16 else 2, 2 * target().lanes


@lru_cache(maxsize=PLANS_KEPT)
def _plan(layouts: tuple[Layout, ...], core: Core, threads: int) -> tuple[Plan, Shape]:
    (a_shape, a_strides), (b_shape, b_strides) = layouts
    (rows, depth), columns = a_shape[-2:], b_shape[-1]
    shape = (*broadcast_shapes(a_shape[:-2], b_shape[:-2]), rows, columns)
    if 0 in shape:
        return Plan(0, 0, 1, ()), shape
    batch = axes_of(shape[:-2], [(n[:-2], s[:-2]) for n, s in (row_major(shape), *layouts)])
    tile_rows, tile_columns = _tile_size()
    panels = count_positions(batch) * parts(columns, tile_columns)
    tasks = count_tasks(panels * tile_columns * rows * depth / 16, threads)
    height = part_size(rows, parts(tasks, panels), tile_rows)
    least = core.operands.min_quantum + core.operands.fraction_bits
    words = [rows, columns, depth, height, a_strides[-2], b_strides[-2], core.length]
    words += [core.fraction_bits, least, -1 << BINARY32.precision - core.result_bits]
    words += odometer_words(batch, 3)
    return Plan(_kernel(), panels * parts(rows, height), min(tasks, threads), words), shape


class _Packed(NamedTuple):
    """Room for lines of an operand. a's exponents fill both halves of a 32-bit word."""

    values: Value
    exponents: Value


class _Core(NamedTuple):
    """A `Core` as arguments, so that one kernel serves every chip. All but `length` are vectors."""

    length: Value
    fraction_bits: Value
    least_exponent: Value
    result_mask: Value


@cache
def _kernel() -> int:
    """A task is some rows of one panel of columns."""
    f, lanes, (tile_rows, tile_columns) = Kernel(), target().lanes, _tile_size()
    rows, columns, depth, height, a_stride, b_stride, length, *others = f.words(10)
    core = _Core(length, *(vectors.splat(word.convert("trunc", I32)) for word in others))
    scratch, has_doubts, *origins = f.data(5)
    across, down = (columns + tile_columns - 1) // tile_columns, (rows + height - 1) // height
    y, a, b = (x.get() for x in Odometer(f.rest(), origins, f.task // (across * down)).addresses)
    top, left = f.task // across % down * height, f.task % across * tile_columns
    bottom, y_stride = (top + height).min(rows), columns * FLOAT_BYTES
    y, b = y + left * FLOAT_BYTES, b + left * FLOAT_BYTES
    room = _DEPTH * tile_columns * FLOAT_BYTES  # for the largest of the four
    rooms = [scratch + f.seat * SEAT_BYTES + number * room for number in range(4)]
    panel, band = _Packed(*rooms[:2]), _Packed(*rooms[2:])
    halves = [(j * FLOAT_BYTES, vectors.lanes_below(columns - left - j)) for j in (0, lanes)]
    with f.loop(0, depth.max(1), _DEPTH) as k:
        count = (depth - k).min(_DEPTH)
        padded = (count + core.length - 1) // core.length * core.length
        with f.loop(0, padded) as term:
            line, exists = b + (k + term) * b_stride, vectors.splat(term < count)
            values = [vectors.load(line + at, mask & exists) for at, mask in halves]
            (panel.values + term * tile_columns * FLOAT_BYTES).store(vectors.joined(values))
            exponents = vectors.joined([_exponents(half, core) for half in values])
            exponents = exponents.convert("trunc", Type("i16", tile_columns))
            (panel.exponents + term * lanes * FLOAT_BYTES).store(exponents)
        with f.loop(top, bottom, tile_rows) as first:
            tile = [(first + i).min(bottom - 1) for i in range(tile_rows)]  # the last may repeat
            lines = [a + row * a_stride + k * FLOAT_BYTES for row in tile]
            _pack_band(band, lines, a_stride * tile_rows, count, padded, core)
            places = [(y + row * y_stride + at, mask) for row in tile for at, mask in halves]
            is_later = vectors.splat(k > 0)
            sums = [f.variable(vectors.load(place, mask & is_later)) for place, mask in places]
            for place, _ in places:
                vectors.prefetch(place + y_stride * tile_rows)
            with f.loop(0, padded, core.length) as term:
                _add_block(sums, band, panel, term, core)
            for total, (place, mask) in zip(sums, places, strict=True):
                vectors.store(place, total.get(), mask)
                with f.when(vectors.any_lane(~total.equals(total.get()) & mask)):
                    has_doubts.store(f.lift(1, I64))
    return address_of(f)


def _pack_band(
    band: _Packed, lines: list[Value], ahead: Value, count: Value, padded: Value, core: _Core
) -> None:
    with count.function.loop(0, padded, target().lanes) as term:
        exists = vectors.lanes_below(count - term)
        for i, line in enumerate(lines):
            source, at = line + term * FLOAT_BYTES, (term + i * _DEPTH) * FLOAT_BYTES
            vectors.prefetch(source + ahead, soon=False)
            values = vectors.load(source, exists)
            exponents = _exponents(values, core)
            (band.values + at).store(values)
            (band.exponents + at).store(exponents & 0xFFFF | exponents.binary("shl", "", 16))


def _bits(x: Value) -> Value:
    return x.convert("bitcast", x.type.of("i32"))


def _shifted_right(x: Value, count: int) -> Value:
    return x.binary("lshr", "", count)


def _exponents(x: Value, core: _Core) -> Value:
    size = _bits(x) & MAGNITUDE
    own = (_shifted_right(size, _FRACTION) - _BIAS).max(core.least_exponent)
    return (size > 0).select((size < INFINITY).select(own, _OF_NON_FINITE), _OF_ZERO)


def _power_of_two(exponent: Value) -> Value:
    return (exponent + _BIAS).binary("shl", "", _FRACTION).convert("bitcast", vectors.vector_of())


def _whole(x: Value) -> Value:
    return x.convert("fptosi", vectors.vector_of("i32"))


def _add_block(
    sums: list[Variable], band: _Packed, panel: _Packed, first: Value, core: _Core
) -> None:
    f, size = first.function, target().lanes * FLOAT_BYTES
    tops = _largest_exponents(f, band, panel, first, core.length)
    units, doubts = [], []
    for top, c in zip(tops, sums, strict=True):
        own = _shifted_right(_bits(c) & MAGNITUDE, _FRACTION) - _BIAS
        top = c.equals(0).select(top, top.max(own))
        doubts.append((top > _HIGHEST) | ((top < _LOWEST) & (top > _OF_ZERO // 2)))
        units.append(top.max(_LOWEST) - core.fraction_bits)
    scales = [_power_of_two(unit * -1) for unit in units]
    totals = [f.variable(0, vectors.vector_of("i32")) for _ in sums]
    with f.loop(first, first + core.length) as term:
        right = [vectors.load(panel.values + (term * 2 + j) * size) for j in range(2)]
        for place, (total, scale) in enumerate(zip(totals, scales, strict=True)):
            left = vectors.load_splat(band.values + (term + place // 2 * _DEPTH) * FLOAT_BYTES)
            total.add(_whole(left * right[place % 2] * scale))
    for c, total, scale, unit, doubt in zip(sums, totals, scales, units, doubts, strict=True):
        y = _cut(total.get(), _whole(c * scale), core.result_mask) * _power_of_two(unit)
        c.set((~doubt).select(y, CANONICAL_NAN))


def _largest_exponents(
    f: Function, band: _Packed, panel: _Packed, first: Value, length: Value
) -> list[Value]:
    """Of the block's products: a vector for each of the tile's."""
    rows, columns = _tile_size()
    narrow, size = Type("i16", columns), target().lanes * FLOAT_BYTES
    tops = [f.variable(2 * _OF_ZERO, narrow) for _ in range(rows)]
    with f.loop(first, first + length) as term:
        right = (panel.exponents + term * size).load(narrow)
        for i, top in enumerate(tops):
            word = (band.exponents + (term + i * _DEPTH) * FLOAT_BYTES).load(I32)
            top.set(top.max(vectors.splat(word).convert("bitcast", narrow) + right))
    return [half for top in tops for half in vectors.split(top.convert("sext", narrow.of("i32")))]


def _cut(products: Value, c: Value, kept: Value) -> Value:
    """Their sum as a float, toward zero. Its magnitude can need all 32 bits."""
    is_negative, total = products < c * -1, products + c
    size = is_negative.select(total * -1, total)
    # With the first dropped bit cleared, the conversion rounds down.
    size = size & ~_shifted_right(size, BINARY32.precision)
    bits = _bits(size.convert("uitofp", vectors.vector_of())) & kept
    return is_negative.select(bits | ~MAGNITUDE, bits).convert("bitcast", vectors.vector_of())
