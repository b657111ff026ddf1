"""Notes which kernels a computation launches, so that `Replay` can run them without Python.

The computation is given blanks: arrays and numbers whose values cannot be read. So what it launches
depends on nothing but shapes and strides. If it asks for more, it cannot be recorded.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
from numpy.lib.stride_tricks import as_strided

from exactgrad.backends.arrays import Array, frozen
from exactgrad.backends.axes import FLOAT_BYTES, Layout, axes_of, merged, parts, view_strides
from exactgrad.backends.formula import Number
from exactgrad.backends.kernels import Kernels
from exactgrad.backends.native import guards
from exactgrad.backends.native.copies import copied, copy_into, joined
from exactgrad.backends.native.dispatch import WORD
from exactgrad.backends.native.launch import Launch, Log, current_log
from exactgrad.backends.native.replay import (
    ARENA_BYTES,
    DOUBTS,
    FREE,
    MAX_ARRAYS,
    Frame,
    Place,
    Replay,
    Step,
)
from exactgrad.backends.native.results import new_result
from exactgrad.backends.native.vectors import LINE_BYTES
from exactgrad.scopes import setting

_MAX_CONSTANT_BYTES = 4 << 20


class UnrecordableError(Exception):
    """The computation reads a value, or does something that is no kernel."""


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise UnrecordableError


class Blank:
    """An array with a layout and no values."""

    get = __array__ = __bool__ = __eq__ = _refuse

    def __init__(self, array: Array) -> None:
        if not isinstance(array, np.ndarray):
            raise UnrecordableError
        self._array, self.dtype, self.strides = array, array.dtype, array.strides
        self.shape, self.ndim, self.size = array.shape, array.ndim, array.size

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, index: Any) -> "Blank":
        return Blank(self._array[index])

    def transpose(self, *axes: Any) -> "Blank":
        return Blank(self._array.transpose(*axes))

    def swapaxes(self, a: int, b: int) -> "Blank":
        return Blank(self._array.swapaxes(a, b))

    def reshape(self, *sizes: Any) -> "Blank":
        shape = np.empty(self.size, "V0").reshape(*sizes).shape
        is_view = view_strides((self.shape, self.strides), shape) is not None
        return Blank((self._array if is_view else copied(self._array)).reshape(shape))


class BlankNumber:
    """A Python float of which only this is known: it is neither 0 nor 1."""

    def __init__(self, array: Blank) -> None:
        self._array = array

    def __eq__(self, other: object) -> bool:
        return False if type(other) in (int, float) and other in (0, 1) else _refuse()

    __hash__ = __str__ = __format__ = _refuse


def _bare(x: Any) -> Any:
    if type(x) in (list, tuple):
        return type(x)(map(_bare, x))
    return x._array if isinstance(x, Blank) else x


def _on_blanks(name: str) -> Callable[..., Any]:
    def primitive(self: "Recorder", *arguments: Any) -> Any:
        found = getattr(self._kernels, name)(*_bare(arguments))
        if found is None:
            return None
        return tuple(map(Blank, found)) if type(found) is tuple else Blank(found)

    return primitive


def _span(layout: Layout) -> int:
    return sum((size - 1) * stride for size, stride in zip(*layout, strict=True)) + FLOAT_BYTES


def _address(array: Array) -> int:
    return int(array.ctypes.data)


class Recorder(Kernels):
    """Slots are numbered as they are asked for: by `argument`, `number` and `give`."""

    fuses_rows = True
    map, sum, matmul = _on_blanks("map"), _on_blanks("sum"), _on_blanks("matmul")
    max, rows, scatter_add = _on_blanks("max"), _on_blanks("rows"), _on_blanks("scatter_add")
    fused_dot, fused_matmul = _on_blanks("fused_dot"), _on_blanks("fused_matmul")
    broadcast_to, windows = _on_blanks("broadcast_to"), _on_blanks("windows")
    scan = mma = argmax = argsort = take = put = unit_roots = draws = _refuse

    def __init__(self, kernels: Kernels) -> None:
        self.name, self._kernels, self._log = kernels.name, kernels, Log()
        self._slots = ""
        self._bound: dict[int, int] = {}  # the frame's word for a buffer, by the buffer's address
        self._arguments: list[Array] = []
        self._numbers: dict[int, Place] = {}  # each one's place in the frame, likewise
        self._doubts = np.empty(1, np.int64)
        self._writes: list[tuple[Array, Array]] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        with setting(current_log, self._log):
            yield

    def adopt(self, array: Array) -> Array:
        return array if isinstance(array, Blank) else Blank(frozen(array))

    def constant(self, number: Number) -> Array:
        if isinstance(number, BlankNumber):
            return number._array
        return Blank(self._kernels.constant(number))

    def concat(self, arrays: Sequence[Array], axis: int) -> Array:
        return Blank(joined(_bare(arrays), axis))

    def any(self, flags: Array) -> bool:
        """No, or else the replay stops."""
        guards.no_flag(flags.size).run(flags.reshape(flags.size)._array, self._doubts)
        return False

    def _slot(self, letter: str) -> int:
        self._slots += letter
        return Frame.SLOTS + len(self._slots) - 1

    def _memory(self, layout: Layout) -> Array:
        """The caller's, at the next slot's address."""
        buffer = new_result((_span(layout) // FLOAT_BYTES,))
        self._bound[_address(buffer)] = self._slot("Q")
        return as_strided(buffer, *layout)

    def argument(self, layout: Layout) -> Blank:
        self._arguments.append(self._memory(layout))
        return Blank(self._arguments[-1])

    def number(self) -> BlankNumber:
        rounded, given = new_result(()), np.empty(1, np.float64)
        self._numbers[_address(given)] = Place(Frame.ITSELF, self._slot("d") * WORD)
        guards.rounding().run(rounded, given)
        return BlankNumber(Blank(rounded))

    def give(self, x: Blank, layout: Layout) -> None:
        """x is a result, to be put at the next slot's address."""
        self._writes.append((self._memory(layout), self._own(x)))

    def overwrite(self, argument: Blank, x: Blank) -> None:
        self._writes.append((argument._array, self._own(x)))

    def _buffer_of(self, array: Array) -> Array | None:
        buffers = sorted(filter(np.size, self._log.results), key=_address)
        found = buffers[bisect_right(buffers, _address(array), key=_address) - 1]
        return found if 0 <= _address(array) - _address(found) < found.nbytes else None

    def _own(self, x: Blank) -> Array:
        """As the whole of a buffer that is neither the caller's nor another result's."""
        buffer, array = self._buffer_of(x._array), x._array
        if buffer is None or _address(buffer) in self._bound:
            return copied(array)
        is_taken = any(self._buffer_of(other) is buffer for _, other in self._writes)
        is_whole = array.size == buffer.size and _is_dense(array)
        return array if is_whole and not is_taken else copied(array)

    def finish(self) -> Replay:
        """Results have the canonical NaN. No argument is written to while a guard may yet fail."""
        launches = self._log.launches
        last = launches[-1] if len(self._writes) == 1 else None
        copies = []
        for place, x in self._writes:
            guards.one_nan(x.size).run(x)
            is_argument = any(place is argument for argument in self._arguments)
            if _walk_alike(place, x) and (not is_argument or self._may_write_over(last, place, x)):
                self._bound[_address(x)] = self._bound[_address(place)]
            else:
                copies.append((place, x))
        for place, x in copies:
            copy_into(place, x)
        computing = len(launches)
        for place in (x for x in self._arguments if any(x is at for at, _ in self._writes)):
            for other in (x for x in self._arguments if x is not place):
                written, read = (_span((x.shape, x.strides)) for x in (place, other))
                is_alike = (place.shape, place.strides) == (other.shape, other.strides)
                guards.no_overlap(written, read, is_alike).run(place, other, self._doubts)
        return self._replay(launches[computing:] + launches[:computing])

    def _may_write_over(self, last: Launch | None, place: Array, x: Array) -> bool:
        """If x is from the last kernel, and that reads each element just before it writes it."""
        if last is None or last.settler or not last.plan.is_elementwise:
            return False
        result, *operands = last.arrays
        alike = [a for a in self._arguments if (a.shape, a.strides) == (place.shape, place.strides)]
        read = [a for a in operands if any(self._buffer_of(a) is self._buffer_of(b) for b in alike)]
        is_unshifted = all(_address(a) == _address(self._buffer_of(a)) for a in read)
        is_x = self._buffer_of(result) is self._buffer_of(x)
        return is_x and is_unshifted and all(_walk_alike(result, a) for a in read)

    def _replay(self, launches: Sequence[Launch]) -> Replay:
        buffers = [[self._buffer_of(x) for x in launch.arrays] for launch in launches]
        offsets = _lay_out([[x for x in own if x is not None] for own in buffers], self._bound)
        constants: list[Array] = []

        def place_of(x: Array, buffer: Array | None) -> Place:
            layout = (x.shape, x.strides) if x.dtype == np.float32 else None
            if x is self._doubts:
                return Place(Frame.ARENA, DOUBTS)
            if buffer is None:
                constants.append(x)
                return self._numbers.get(_address(x)) or Place(Frame.ZERO, _constant(x), layout)
            origin, within = _address(buffer), _address(x) - _address(buffer)
            if origin in self._bound:
                return Place(self._bound[origin], within, layout)
            return Place(Frame.ARENA, offsets[origin] + within, layout)

        steps = []
        for (plan, arrays, settler), own in zip(launches, buffers, strict=True):
            places = [*map(place_of, arrays, own), *[Place(Frame.ARENA, DOUBTS)] * bool(settler)]
            steps.append(Step(plan, places, settler))
        replay = Replay(steps, self._slots, list(map(_root, constants)))
        if replay.held > _MAX_CONSTANT_BYTES or any(len(x.places) > MAX_ARRAYS for x in steps):
            raise UnrecordableError
        return replay


def _root(x: Array) -> Array:
    return x if x.base is None else _root(x.base)


def _constant(x: Array) -> int:
    """The address of ids, or of frozen floats. Any other floats are numpy's copy of a blank."""
    root = _root(x)
    if x.size and x.dtype != np.int64 and (type(root) is not np.ndarray or root.flags.writeable):
        raise UnrecordableError
    return _address(x)


def _is_dense(x: Array) -> bool:
    axes = sorted(axes_of(x.shape, [(x.shape, x.strides)]), key=lambda axis: -axis.strides[0])
    return [axis.strides for axis in merged(axes)] in ([], [(FLOAT_BYTES,)])


def _walk_alike(a: Array, b: Array) -> bool:
    if a.shape != b.shape:
        return False
    axes = axes_of(a.shape, [(x.shape, x.strides) for x in (a, b)])
    return all(axis.strides[0] == axis.strides[1] for axis in axes)


def _lay_out(uses: Sequence[Sequence[Array]], bound: dict[int, int]) -> dict[int, int]:
    """Each temporary's offset in the arena. One that is done with leaves its room to the next."""
    last_use = {_address(x): step for step, buffers in enumerate(uses) for x in buffers}
    offsets: dict[int, int] = {}
    vacant: defaultdict[int, list[int]] = defaultdict(list)
    end = FREE
    for step, buffers in enumerate(uses):
        sizes = {_address(x): parts(x.nbytes, LINE_BYTES) * LINE_BYTES for x in buffers}
        sizes = {address: size for address, size in sizes.items() if address not in bound}
        for address, size in sizes.items():
            if address not in offsets:
                offsets[address] = vacant[size].pop() if vacant[size] else end
                end = max(end, offsets[address] + size)
        for address, size in sizes.items():
            if last_use[address] == step:
                vacant[size].append(offsets[address])
    if end > ARENA_BYTES:
        raise UnrecordableError
    return offsets
