"""Plans a matrix product: how to cut it into blocks, what to pack, and which tiles to use."""

import threading
from functools import lru_cache

import numpy as np

from exactgrad.backends.arrays import Array, Shape, broadcast_shapes
from exactgrad.backends.axes import (
    FLOAT_BYTES,
    Layout,
    axes_of,
    count_positions,
    layouts_of,
    parts,
    row_major,
)
from exactgrad.backends.native.blocks import (
    BAND_ROW_BYTES,
    MAX_BLOCK_WIDTH,
    SEAT_BYTES,
    Settings,
    block_kernel,
    tile_size,
)
from exactgrad.backends.native.launch import PLANS_KEPT, Plan, count_tasks, current_log, part_size
from exactgrad.backends.native.odometer import odometer_words
from exactgrad.backends.native.results import new_result
from exactgrad.backends.native.rows import has_adjacent_rows, with_adjacent_rows
from exactgrad.backends.native.target import target
from exactgrad.backends.native.tiles import DEPTH, packer, tile_kernel
from exactgrad.backends.native.vectors import LINE_BYTES
from exactgrad.backends.spans import Spans
from exactgrad.backends.threads import get_num_threads

_CACHED_ELEMENTS = 1 << 16  # a right operand this small is not worth prefetching
# Of one element, in terms. Reading a where it lies is not free: it may be in another core's cache.
_PACKING_COST, _READING_COST = 24, 12

_local = threading.local()


def multiply(
    a: Array,
    b: Array,
    start: Array | None,
    terms: Spans | None,
    wanted: Spans | None,
    run: int | None,
    offset: int,
    is_fused: bool = False,
) -> Array:
    """`offset` is the index that `terms` gives to a's first column."""
    assert run in (None, DEPTH)
    walked = [_readable(a), _readable(b)]
    if start is not None:
        walked.append(with_adjacent_rows(start))
    cycle = None if terms is None else (max(terms.period, 1), offset)
    has_wanted, threads = wanted is not None, get_num_threads()
    plan, shape = _plan(layouts_of(walked), cycle, has_wanted, run, is_fused, threads)
    result = new_result(shape)
    bounds = [bound for spans in (terms, wanted) if spans for bound in spans.bounds]
    plan.run(scratch_for(plan.seats), result, *walked, *bounds)
    return result


def _readable(x: Array) -> Array:
    """The packers take a matrix whose rows or whose columns are adjacent."""
    return x if x.strides[-2] == FLOAT_BYTES or has_adjacent_rows(x) else with_adjacent_rows(x)


def scratch_for(seats: int) -> Array:
    if current_log.get() is not None:  # any thread may replay it
        return new_result((seats * SEAT_BYTES // FLOAT_BYTES,))
    scratch: Array = getattr(_local, "scratch", None)
    if scratch is None or len(scratch) < seats * SEAT_BYTES:
        room = np.empty(seats * SEAT_BYTES + LINE_BYTES, np.uint8)
        scratch = _local.scratch = room[-room.ctypes.data % LINE_BYTES :]
    return scratch


@lru_cache(maxsize=PLANS_KEPT)
def _plan(
    layouts: tuple[Layout, ...],
    cycle: tuple[int, int] | None,
    has_wanted: bool,
    run: int | None,
    is_fused: bool,
    threads: int,
) -> tuple[Plan, Shape]:
    (a_shape, a_strides), (b_shape, b_strides) = layouts[:2]
    (rows, depth), columns = a_shape[-2:], b_shape[-1]
    shape = (*broadcast_shapes(a_shape[:-2], b_shape[:-2]), rows, columns)
    if 0 in shape:
        return Plan(0, 0, 1, ()), shape
    batch = axes_of(shape[:-2], [(n[:-2], s[:-2]) for n, s in (row_major(shape), *layouts)])
    matrices = count_positions(batch)
    a_is_transposed = a_strides[-1] != FLOAT_BYTES and depth > 1
    b_is_transposed = b_strides[-1] != FLOAT_BYTES and columns > 1
    if count_tasks(matrices * rows * columns * (depth + 8) / 48, threads) == 1:
        threads = 1
    height, width = _block_size(matrices, rows, columns, a_is_transposed, threads)
    tile_rows, tile_columns = tile_size()
    # Packing pays only if a panel is read often, or lies far apart.
    b_in_place = not b_is_transposed and (rows <= 2 * tile_rows or columns <= tile_columns)
    lanes = target().lanes
    lines = min(width, columns) if b_is_transposed else min(depth, DEPTH)
    tiles = parts(min(height, rows), tile_rows) * parts(min(width, columns), tile_columns)
    settings = Settings(
        rows=rows,
        columns=columns,
        depth=depth,
        block_height=height,
        block_width=width,
        blocks_down=parts(rows, height),
        blocks_across=parts(columns, width),
        a_row_stride=a_strides[-2],
        a_term_stride=a_strides[-1],
        b_term_stride=b_strides[-2],
        b_column_stride=b_strides[-1],
        start_stride=layouts[-1][1][-2],
        pack_a=packer(DEPTH, BAND_ROW_BYTES, True) if a_is_transposed else 0,
        pack_b=packer(tile_columns, tile_columns * FLOAT_BYTES, b_is_transposed),
        pack_b_stride=b_strides[-1 if b_is_transposed else -2],
        b_in_place_below=columns // lanes * lanes if b_in_place else 0,
        prefetched_lines=parts(lines, tiles) if depth * columns > _CACHED_ELEMENTS else 0,
        in_runs=run is not None,
        period=cycle[0] if cycle else 1,
        offset=cycle[1] if cycle else 0,
        **_tile_kernels(rows, columns, cycle is not None, is_fused),
    )
    kernel = block_kernel(len(layouts) > 2, cycle is not None, has_wanted)
    tasks = matrices * settings.blocks_down * settings.blocks_across
    words = [*settings, *odometer_words(batch, 1 + len(layouts))]
    return Plan(kernel, tasks, threads, words), shape


def _tile_kernels(rows: int, columns: int, has_spans: bool, is_fused: bool) -> dict[str, int]:
    (inner_rows, edge_rows), (inner_columns, edge_columns) = (
        (min(size, tile), size % tile or tile)
        for size, tile in zip((rows, columns), tile_size(), strict=True)
    )
    sizes = {
        "inner_tile": (inner_rows, inner_columns),
        "right_tile": (inner_rows, edge_columns),
        "bottom_tile": (edge_rows, inner_columns),
        "corner_tile": (edge_rows, edge_columns),
    }
    return {
        name: tile_kernel(height, parts(width, target().lanes), has_spans, is_fused)
        for name, (height, width) in sizes.items()
    }


def _block_size(
    matrices: int, rows: int, columns: int, packs_a: bool, threads: int
) -> tuple[int, int]:
    """The one that the busiest thread should finish soonest with."""
    tile_rows, tile_columns = tile_size()

    a_cost = _PACKING_COST if packs_a else _READING_COST

    def time(block: tuple[int, int]) -> float:
        height, width = min(block[0], rows), min(block[1], columns)
        tasks = matrices * parts(rows, height) * parts(columns, width)
        each = height * width + _PACKING_COST * width + a_cost * height
        share = matrices * rows * columns / (height * width) / threads
        return each * (share + parts(tasks, threads)) / 2

    heights = {part_size(rows, count, tile_rows) for count in range(1, threads + 1)}
    widths = range(tile_columns, MAX_BLOCK_WIDTH + 1, tile_columns)
    return min(((height, width) for height in sorted(heights) for width in widths), key=time)
