"""Copies between any two layouts. One that transposes goes by squares of vectors."""

from collections.abc import Sequence
from functools import cache, lru_cache

from exactgrad.backends.arrays import Array
from exactgrad.backends.axes import (
    FLOAT_BYTES,
    Layout,
    axes_of,
    count_positions,
    merged,
    parts,
)
from exactgrad.backends.native import vectors
from exactgrad.backends.native.compiler import address_of
from exactgrad.backends.native.launch import PLANS_KEPT, Kernel, Plan, count_tasks, part_size
from exactgrad.backends.native.maps import plan_copy
from exactgrad.backends.native.odometer import Odometer, odometer_words
from exactgrad.backends.native.results import new_result
from exactgrad.backends.native.target import target
from exactgrad.backends.threads import get_num_threads
from exactgrad.errors import ShapeError

# With a shorter side than this, a square would be mostly empty.
_NARROWEST = 3


def copy_into(place: Array, x: Array) -> None:
    _plan((place.shape, place.strides), (x.shape, x.strides), get_num_threads()).run(place, x)


def copied(x: Array) -> Array:
    """In row-major order."""
    copy_into(result := new_result(x.shape), x)
    return result


def joined(arrays: Sequence[Array], axis: int) -> Array:
    shape, first = list(arrays[0].shape), 0
    shape[axis] = sum(x.shape[axis] for x in arrays)
    result, before = new_result(tuple(shape)), (slice(None),) * (axis % len(shape))
    for x in arrays:
        place = result[*before, first : first + x.shape[axis]]
        if place.shape != x.shape:
            raise ShapeError(
                f"cannot join shapes {arrays[0].shape} and {x.shape} along axis {axis}"
            )
        copy_into(place, x)
        first += x.shape[axis]
    return result


@lru_cache(maxsize=PLANS_KEPT)
def _plan(place: Layout, source: Layout, threads: int) -> Plan:
    axes = merged(sorted(axes_of(place[0], [place, source]), key=lambda axis: -axis.strides[0]))
    across, down = (
        next((axis for axis in axes if axis.strides[side] == FLOAT_BYTES), None) for side in (0, 1)
    )
    is_straight = across and across.strides[1] == FLOAT_BYTES
    if not (across and down) or is_straight or min(across.size, down.size) < _NARROWEST:
        shape = tuple(axis.size for axis in axes)
        to, of = [(shape, tuple(axis.strides[side] for axis in axes)) for side in (0, 1)]
        return plan_copy(to, of, threads)
    batch, lanes = (
        [axis for axis in axes if axis is not across and axis is not down],
        target().lanes,
    )
    count = count_positions(batch)
    tasks = count_tasks(count * across.size * down.size / 8, threads)
    height = part_size(down.size, parts(tasks, max(count, 1)), lanes)
    words = [down.size, across.size, height, down.strides[0], across.strides[1]]
    tasks = count * parts(down.size, height)
    return Plan(_transposing_kernel(), tasks, threads, [*words, *odometer_words(batch, 2)])


@cache
def _transposing_kernel() -> int:
    """A task writes some rows of one matrix, whose source has adjacent columns."""
    f, lanes = Kernel(), target().lanes
    rows, columns, height, row_stride, column_stride = f.words(5)
    bands = (rows + height - 1) // height
    place, source = (x.get() for x in Odometer(f.rest(), f.data(2), f.task // bands).addresses)
    top = f.task % bands * height
    with f.loop(top, (top + height).min(rows), lanes) as row, f.loop(0, columns, lanes) as column:
        down, across = vectors.lanes_below(rows - row), vectors.lanes_below(columns - column)
        lines = [(column + lane).min(columns - 1) * column_stride for lane in range(lanes)]
        square = [vectors.load(source + (line + row * FLOAT_BYTES), down) for line in lines]
        for lane, vector in enumerate(vectors.transposed(square)):
            with f.when(row + lane < rows):
                corner = (row + lane) * row_stride + column * FLOAT_BYTES
                vectors.store(place + corner, vector, across)
    return address_of(f)
