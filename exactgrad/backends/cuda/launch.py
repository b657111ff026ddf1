"""Puts a kernel's source together and starts it. Its arguments are one struct of 64-bit words."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from importlib.resources import files
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from exactgrad.backends.arrays import Array, Shape
from exactgrad.backends.axes import FLOAT_BYTES, Layout, axes_of, layouts_of, merged, parts
from exactgrad.backends.cuda import driver
from exactgrad.backends.cuda.driver import Buffer
from exactgrad.backends.cuda.formulas import definition_of
from exactgrad.backends.program import Program
from exactgrad.backends.spans import Spans

THREADS = 256
# Most walks have no more axes than this, and then share one compiled kernel.
_USUAL_AXES = 4
# A kernel with more elements than threads loops.
_MAX_BLOCKS = 1 << 20

_bounds: WeakKeyDictionary[Spans, Buffer] = WeakKeyDictionary()


class Walk(NamedTuple):
    """The struct of that name in common.cu, and the room for axes that it needs."""

    room: int
    words: tuple[int, ...]


@lru_cache(maxsize=4096)
def walk(shape: Shape, layouts: tuple[Layout, ...]) -> Walk:
    axes = merged(axes_of(shape, layouts))[::-1]
    room = max(len(axes), _USUAL_AXES)
    words = [word for size, strides in axes for word in (size, *elements(strides))]
    return Walk(room, (len(axes), *words, *[0] * ((room - len(axes)) * (1 + len(layouts)))))


def outer_walk(shape: Shape, arrays: Sequence[Array], inner: int) -> Walk:
    """Over all but the `inner` last axes."""
    return walk(shape[:-inner], tuple((x.shape[:-inner], x.strides[:-inner]) for x in arrays))


def elements(strides: Sequence[int]) -> list[int]:
    return [stride // FLOAT_BYTES for stride in strides]


def span_words(spans: Spans | None) -> list[int]:
    """The struct Spans in common.cu."""
    if spans is None:
        return [0, 0, 0]
    if spans not in _bounds:
        # Never replaced: another thread may be about to launch with the first one's address.
        _bounds.setdefault(spans, Buffer.holding(np.stack(spans.bounds, axis=1)))
    return [_bounds[spans].address, len(spans.first), spans.period]


def blocks_for(count: int) -> int:
    """For a kernel that uses `each_position`."""
    return min(parts(count, THREADS), _MAX_BLOCKS)


def launch(name: str, blocks: int, words: Sequence[int], last: Walk, definitions: str = "") -> None:
    """Run `name`.cu, whose arguments end with a walk."""
    if blocks:
        _kernel(name, last.room, definitions)(blocks, THREADS, [*words, *last.words])


@lru_cache(maxsize=4096)
def _kernel(name: str, room: int, definitions: str) -> Callable[[int, int, list[int]], None]:
    common, own = (
        (files(__package__) / f"{file}.cu").read_text("utf-8") for file in ("common", name)
    )
    sizes = f"constexpr int THREADS = {THREADS}, AXES = {room};"
    return driver.load("\n".join([sizes, common, definitions, own]))


def launch_map(
    program: Program,
    arrays: Sequence[Array],
    spans: Spans | None,
    doubts: tuple[int, int] = (0, 0),
) -> None:
    """`arrays` are the results, then the operands."""
    shape, count = arrays[0].shape, arrays[0].size
    words = [*(array.address for array in arrays), count, *span_words(spans), *doubts]
    launch("map", blocks_for(count), words, walk(shape, layouts_of(arrays)), definition_of(program))
