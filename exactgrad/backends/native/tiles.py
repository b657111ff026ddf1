"""The heart of the matrix product: a tile of sums that stay in registers for a whole run.

Each lane is one element of the result and takes its terms in order, by a multiplication and then
an addition, or fused. Vectors only ever hold different sums, so their width changes no bit.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from exactgrad.backends.axes import FLOAT_BYTES
from exactgrad.backends.native import vectors
from exactgrad.backends.native.compiler import address_of
from exactgrad.backends.native.dispatch import WORD
from exactgrad.backends.native.ir import I64, POINTER, Function, Value, Variable
from exactgrad.backends.native.target import target

_ADDRESSES = 6

# Terms of each sum that are worked on at once: one run.
DEPTH = 256


class Tile(NamedTuple):
    """A tile's arguments. Each stride is between rows."""

    a: Value
    b: Value  # whole vectors of it can be read
    y: Value
    start: Value  # null for +0
    firsts: Value  # the spans of a's rows
    stops: Value
    a_stride: Value
    b_stride: Value
    y_stride: Value
    start_stride: Value
    depth: Value
    columns: Value
    adds_to_y: Value
    period: Value
    offset: Value  # the index of the first term, which the spans refer to


@cache
def tile_kernel(rows: int, width: int, has_spans: bool, is_fused: bool) -> int:
    """For `rows` rows of `width` vectors, the last of which may be ragged."""
    f = Function(*[POINTER] * _ADDRESSES, *[I64] * (len(Tile._fields) - _ADDRESSES))
    tile = Tile(*f.parameters)
    sums = [[f.variable(0, vectors.vector_of()) for _ in range(width)] for _ in range(rows)]
    with f.when(~tile.start.equals(0)):
        for total, address, mask in _places(sums, tile.start, tile.start_stride, tile.columns):
            total.set(vectors.load(address, mask))
    for _, address, _ in _places(sums, tile.y, tile.y_stride, tile.columns):
        vectors.prefetch(address)
    if has_spans:
        _add_live_terms(tile, sums, is_fused)
    else:
        with f.loop(0, tile.depth) as k:
            _add_term(tile, sums, k, is_fused)
    with f.when(tile.adds_to_y > 0):
        for total, address, mask in _places(sums, tile.y, tile.y_stride, tile.columns):
            total.add(vectors.load(address, mask))
            if is_fused:  # runs' totals are added onto +0, and fused ones can all be −0
                total.add(0)
    for total, address, mask in _places(sums, tile.y, tile.y_stride, tile.columns):
        vectors.store(address, total, mask)
    return address_of(f)


def _places(
    sums: list[list[Variable]], corner: Value, stride: Value, columns: Value
) -> Iterator[tuple[Variable, Value, Value | None]]:
    lanes, last = target().lanes, len(sums[0]) - 1
    ragged = vectors.lanes_below(columns - last * lanes)
    for i, row in enumerate(sums):
        for j, total in enumerate(row):
            address = corner + stride * i + j * lanes * FLOAT_BYTES
            yield total, address, ragged if j == last else None


def _add_term(
    tile: Tile,
    sums: list[list[Variable]],
    k: Value,
    is_fused: bool,
    live: Sequence[Value] | None = None,
) -> None:
    line, size = tile.b + k * tile.b_stride, target().lanes * FLOAT_BYTES
    right = [vectors.load(line + j * size) for j in range(len(sums[0]))]
    for i, row in enumerate(sums):
        left = tile.a + tile.a_stride * i + k * FLOAT_BYTES
        for total, factor in zip(row, right, strict=True):
            if is_fused:
                added = k.function.intrinsic("fma", vectors.load_splat(left), factor, total.get())
            else:
                added = total + vectors.times_float_at(left, factor)
            total.set(added if live is None else vectors.splat(live[i]).select(added, total))


def _add_live_terms(tile: Tile, sums: list[list[Variable]], is_fused: bool) -> None:
    """In each period, the terms that are live in every row take the quick loop."""
    f = tile.a.function
    with f.loop(tile.offset % tile.period * -1, tile.depth, tile.period) as period_start:
        firsts, stops = (
            [(bounds + i * WORD).load() + period_start for i in range(len(sums))]
            for bounds in (tile.firsts, tile.stops)
        )
        (some_first, all_first), (all_stop, some_stop) = _extremes(firsts), _extremes(stops)
        k, stop = f.variable(some_first.max(0)), some_stop.min(tile.depth)
        if is_fused:
            _add_masked_terms(sums, [first > period_start for first in firsts])
        with f.repeat(lambda: k < stop):
            for all_live in f.branches((k >= all_first) & (k < all_stop)):
                if all_live:
                    with f.repeat(lambda: k < all_stop.min(stop)):
                        _add_term(tile, sums, k.get(), is_fused)
                        k.add(1)
                else:
                    live = [(k >= a) & (k < b) for a, b in zip(firsts, stops, strict=True)]
                    _add_term(tile, sums, k.get(), is_fused, live)
                    k.add(1)
        if is_fused:
            _add_masked_terms(sums, [last < period_start + tile.period for last in stops])


def _add_masked_terms(sums: list[list[Variable]], has_some: Sequence[Value]) -> None:
    """A fused total can underflow to −0, and then a term of +0 shows."""
    for row, is_masked in zip(sums, has_some, strict=True):
        for total in row:
            total.set(vectors.splat(is_masked).select(total + 0, total))


def _extremes(values: Sequence[Value]) -> tuple[Value, Value]:
    least = most = values[0]
    for value in values[1:]:
        least, most = least.min(value), most.max(value)
    return least, most


@cache
def packer(width: int, row_bytes: int, transposing: bool) -> int:
    """pack(packed, source, stride, rows, columns) copies a block into the panels that tiles read.

    A panel is `width` columns of DEPTH rows. The stride is that between the source's rows or, when
    `transposing`, between its columns. Whole vectors and squares are written.
    """
    f, lanes = Function(POINTER, POINTER, I64, I64, I64), target().lanes
    packed, source, stride, rows, columns = f.parameters

    def place(row: Value, column: Value) -> Value:
        panel = packed + column // width * (DEPTH * row_bytes)
        return panel + (row * row_bytes + column % width * FLOAT_BYTES)

    if transposing:
        with f.loop(0, columns, lanes) as column:
            lines = [source + (column + lane).min(columns - 1) * stride for lane in range(lanes)]
            for row, mask in vectors.each_vector(f, 0, rows):
                square = [vectors.load(line + row * FLOAT_BYTES, mask) for line in lines]
                corner = place(row, column)
                for lane, vector in enumerate(vectors.transposed(square)):
                    (corner + lane * row_bytes).store(vector)
    else:
        with f.loop(0, rows) as row:
            line = source + row * stride
            for column, mask in vectors.each_vector(f, 0, columns):
                place(row, column).store(vectors.load(line + column * FLOAT_BYTES, mask))
    return address_of(f)
