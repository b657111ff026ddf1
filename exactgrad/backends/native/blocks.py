"""The matrix product: a task takes a block of one result, and goes through it run by run.

For each run the right operand's block is packed into panels, which stay in the second cache while
the rows pass by. The left operand is read where it lies unless it is transposed. Run totals are
added one by one, which is the contract's order for up to a run of runs. Masked terms are skipped.
"""

from collections.abc import Callable
from functools import cache
from typing import Generic, NamedTuple, TypeVar

from exactgrad.backends.axes import FLOAT_BYTES
from exactgrad.backends.native import vectors
from exactgrad.backends.native.compiler import address_of
from exactgrad.backends.native.dispatch import WORD
from exactgrad.backends.native.ir import I64, POINTER, Value
from exactgrad.backends.native.launch import Kernel
from exactgrad.backends.native.odometer import Odometer
from exactgrad.backends.native.target import target
from exactgrad.backends.native.tiles import DEPTH, Tile
from exactgrad.backends.native.vectors import LINE_BYTES

_Word = TypeVar("_Word", int, Value)

MAX_BLOCK_WIDTH = 384
_BAND_TILES = 8  # a transposed left operand is packed this many tiles' rows at a time
BAND_ROW_BYTES = DEPTH * FLOAT_BYTES + LINE_BYTES  # no power of two, for the cache's sake
_PANELS_BYTES = DEPTH * MAX_BLOCK_WIDTH * FLOAT_BYTES
SEAT_BYTES = _PANELS_BYTES + 64 * BAND_ROW_BYTES


class Settings(NamedTuple, Generic[_Word]):
    rows: _Word
    columns: _Word
    depth: _Word
    block_height: _Word
    block_width: _Word
    blocks_down: _Word
    blocks_across: _Word
    a_row_stride: _Word
    a_term_stride: _Word
    b_term_stride: _Word
    b_column_stride: _Word
    start_stride: _Word
    pack_a: _Word  # 0 to read it where it lies
    pack_b: _Word
    pack_b_stride: _Word
    b_in_place_below: _Word  # the column up to which b is not packed
    prefetched_lines: _Word  # rows or columns of b, before each tile
    in_runs: _Word
    period: _Word
    offset: _Word
    # The kernels of the inner tiles, and of those at the right edge, the bottom and the corner.
    inner_tile: _Word
    right_tile: _Word
    bottom_tile: _Word
    corner_tile: _Word


def tile_size() -> tuple[int, int]:
    return target().tile_rows, target().tile_vectors * target().lanes


@cache
def block_kernel(has_start: bool, has_terms: bool, has_wanted: bool) -> int:
    f = Kernel()
    plan = Settings(*f.words(len(Settings._fields)))
    scratch, *data = f.data(4 + has_start + 2 * has_terms + 2 * has_wanted)
    blocks = plan.blocks_down * plan.blocks_across
    matrices = Odometer(f.rest(), data[: 3 + has_start], f.task // blocks).addresses
    y, a, b, *start = (address.get() for address in matrices)
    top = f.task % blocks // plan.blocks_across * plan.block_height
    left = f.task % plan.blocks_across * plan.block_width
    null = f.lift(0, POINTER)
    block = _Block(
        plan,
        *(y, a, b, start[0] if has_start else null),
        terms=data[3 + has_start :][:2] if has_terms else [null, null],
        wanted=data[-2:] if has_wanted else [],
        top=top,
        bottom=(top + plan.block_height).min(plan.rows),
        left=left,
        right=(left + plan.block_width).min(plan.columns),
        panels=scratch + f.seat * SEAT_BYTES,
    )
    with f.loop(0, plan.depth.max(1), DEPTH) as k:
        block.add_run(k, (plan.depth - k).min(DEPTH))
    if has_wanted:
        block.clear_unwanted()
    return address_of(f)


class _Block(NamedTuple):
    """One task's part of the result, in a kernel."""

    plan: Settings[Value]
    y: Value
    a: Value
    b: Value
    start: Value
    terms: list[Value]
    wanted: list[Value]
    top: Value
    bottom: Value
    left: Value
    right: Value
    panels: Value

    def add_run(self, k: Value, depth: Value) -> None:
        f, plan, (tile_rows, tile_columns) = k.function, self.plan, tile_size()
        b = self.b + k * plan.b_term_stride
        packed_from = (plan.b_in_place_below // tile_columns * tile_columns).max(self.left)
        with f.when(plan.b_in_place_below < self.right):
            source, columns = b + packed_from * plan.b_column_stride, self.right - packed_from
            f.call(plan.pack_b, self.panels, source, plan.pack_b_stride, depth, columns)
        fetch_some = self._prefetcher(k)
        with f.loop(self.top, self.bottom, _BAND_TILES * tile_rows) as band:
            band_stop = (band + _BAND_TILES * tile_rows).min(self.bottom)
            a, a_stride = self._band(band, band_stop, k, depth)
            with f.loop(band, band_stop, tile_rows) as row:
                first, stop = self._wanted_columns(row)
                with f.loop(first, stop, tile_columns) as column:
                    fetch_some()
                    in_place = (column + tile_columns).min(plan.columns) <= plan.b_in_place_below
                    panel = self.panels + (column - packed_from) * (DEPTH * FLOAT_BYTES)
                    self._add_tile(
                        (row, column, k, depth),
                        a + (row - band) * a_stride,
                        a_stride,
                        in_place.select(b + column * FLOAT_BYTES, panel),
                        in_place.select(plan.b_term_stride, tile_columns * FLOAT_BYTES),
                    )

    def _prefetcher(self, k: Value) -> Callable[[], None]:
        """Brings b's next block nearer, a few lines before each tile, so that packing it is quick.

        After the last run comes the first run of the columns to the right.
        """
        f, plan = k.function, self.plan
        is_last = k + DEPTH >= plan.depth
        first_term, first_column = (
            (~is_last).select(k + DEPTH, 0),
            is_last.select(self.right, self.left),
        )
        terms = (plan.depth - first_term).min(DEPTH)
        columns = (plan.columns - first_column).min(plan.block_width)
        by_column = plan.pack_b_stride.equals(plan.b_column_stride)
        length = by_column.select(terms, columns) * FLOAT_BYTES
        left = f.variable(by_column.select(columns, terms))
        line = f.variable(
            self.b + first_term * plan.b_term_stride + first_column * plan.b_column_stride
        )

        def fetch_some() -> None:
            with f.loop(0, left.min(plan.prefetched_lines)):
                with f.loop(0, length, LINE_BYTES) as offset:
                    vectors.prefetch(line + offset, soon=False)
                line.add(plan.pack_b_stride)
                left.add(-1)

        return fetch_some

    def _band(self, top: Value, bottom: Value, k: Value, depth: Value) -> tuple[Value, Value]:
        """Where these rows of a lie with their terms adjacent, and how far apart."""
        f, plan = k.function, self.plan
        source = self.a + top * plan.a_row_stride + k * plan.a_term_stride
        packed, in_place = self.panels + _PANELS_BYTES, plan.pack_a.equals(0)
        with f.when(~in_place):
            f.call(plan.pack_a, packed, source, plan.a_term_stride, bottom - top, depth)
        return in_place.select(source, packed), in_place.select(plan.a_row_stride, BAND_ROW_BYTES)

    def _wanted_columns(self, top: Value) -> tuple[Value, Value]:
        """From the first tile to the last column that any of a tile's rows wants."""
        if not self.wanted:
            return self.left, self.right
        f, (tile_rows, tile_columns) = top.function, tile_size()
        first, stop = f.variable(self.right), f.variable(self.left)
        with f.loop(top, (top + tile_rows).min(self.bottom)) as row:
            first.set(first.min((self.wanted[0] + row * WORD).load()))
            stop.set(stop.max((self.wanted[1] + row * WORD).load()))
        return (first // tile_columns * tile_columns).max(self.left), stop.min(self.right)

    def _add_tile(
        self, place: tuple[Value, ...], a: Value, a_stride: Value, b: Value, b_stride: Value
    ) -> None:
        (row, column, k, depth), plan, (tile_rows, tile_columns) = place, self.plan, tile_size()
        y_stride = plan.columns * FLOAT_BYTES
        y = self.y + row * y_stride + column * FLOAT_BYTES
        start = self.start + row * plan.start_stride + column * FLOAT_BYTES
        first_start = self.start.equals(0).select(self.start, start)
        later_start = plan.in_runs.equals(0).select(y, 0)
        is_first = k.equals(0)
        tile = Tile(
            a=a,
            b=b,
            y=y,
            start=is_first.select(first_start, later_start),
            firsts=self.terms[0] + row * WORD,
            stops=self.terms[1] + row * WORD,
            a_stride=a_stride,
            b_stride=b_stride,
            y_stride=y_stride,
            start_stride=is_first.select(plan.start_stride, y_stride),
            depth=depth,
            columns=plan.columns - column,
            adds_to_y=(~is_first).convert("zext", I64) & plan.in_runs,
            period=plan.period,
            offset=plan.offset + k,
        )
        at_right = column + tile_columns >= plan.columns
        kernel = (row + tile_rows >= plan.rows).select(
            at_right.select(plan.corner_tile, plan.bottom_tile),
            at_right.select(plan.right_tile, plan.inner_tile),
        )
        k.function.call(kernel, *tile)

    def clear_unwanted(self) -> None:
        with self.y.function.loop(self.top, self.bottom) as row:
            line = self.y + row * self.plan.columns * FLOAT_BYTES
            first, stop = ((bounds + row * WORD).load() for bounds in self.wanted)
            vectors.clear(line, self.left, first.min(self.right))
            vectors.clear(line, stop.max(self.left), self.right)
