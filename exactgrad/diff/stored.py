"""Tensors that stay in their files, and are read in matching blocks of bounded size."""

import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from itertools import product
from math import isqrt, prod
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

import numpy as np

from exactgrad.backends.arrays import Shape
from exactgrad.diff.encodings import Encoding, Integers
from exactgrad.errors import ArgumentError, FileError

MAX_AXES = 64  # numpy's own limit


@dataclass(frozen=True)
class StoredTensor:
    path: str
    encoding: Encoding
    shape: Shape
    open: Callable[[], AbstractContextManager[IO[bytes]]]
    start: int  # of the values, in what `open` gives
    byte_order: str = "<"
    is_fortran: bool = False
    is_zipped: bool = False  # then it can only be read from start to end

    @property
    def size(self) -> int:
        return prod(self.shape)

    def pieces(self, count: int) -> Iterator[bytes]:
        """The bytes as they lie, `count` elements at a time."""
        with naming_file(self.path), self.open() as file:
            if self.is_zipped:  # from Python 3.12 on, seeking can turn the checksum off
                read_exactly(file, self.start)
            else:
                file.seek(self.start)
            for first in range(0, self.size, count):
                yield read_exactly(file, min(count, self.size - first) * self.encoding.size)

    def bits(self, data: bytes) -> Integers:
        with naming_file(self.path):
            return self.encoding.bits(data, self.byte_order)


class Dump(NamedTuple):
    path: str
    tensors: Mapping[str, StoredTensor]  # in the order to report them in
    has_names: bool = True
    metadata: Mapping[str, Any] = {}
    refused: Mapping[str, str] = {}  # why each other entry cannot be compared


class UncomparedTypeError(ArgumentError):
    """An entry is sound, but of a type that is not compared. The rest of its file may be."""


def read_exactly(file: IO[bytes], count: int) -> bytes:
    if len(data := file.read(count)) < count:
        raise ArgumentError("it is truncated")
    return data


def check_fit(what: str, shape: Sequence[int], encoding: Encoding, length: int) -> None:
    """`length` is the number of bytes that the file really has for the tensor."""
    if len(shape) > MAX_AXES or any(size >> 63 for size in shape):
        raise ArgumentError(f"{what} is damaged: its shape is absurd")
    if (needed := prod(shape) * encoding.size) != length:
        raise ArgumentError(
            f"{what} is {'truncated or ' if length < needed else ''}damaged: it has {length:,} "
            f"bytes of values, and {encoding.name} of shape {tuple(shape)} takes {needed:,}"
        )


@contextmanager
def naming_file(path: str) -> Iterator[None]:
    """Names the file in whatever goes wrong."""
    try:
        yield
    except FileError:
        raise
    except (ArgumentError, OSError) as error:
        reason = getattr(error, "strerror", None) or str(error)
        raise FileError(f"cannot read {path}: {reason[:1].lower()}{reason[1:]}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        detail = f" ({str(error)[:200]})" if str(error) else ""
        raise FileError(f"cannot read {path}: it is truncated or damaged{detail}") from None


_Box = Sequence[range]


class Block(NamedTuple):
    a: Integers
    b: Integers
    box: _Box  # the indices on each axis
    skipped: int = 0  # the box's elements that came in earlier blocks
    is_fortran: bool = False

    def earliest(self, positions: Integers) -> tuple[tuple[int, ...], int]:
        """Of these positions in the block, the index and the position of the row-major first."""
        sizes = [axis.stop - axis.start for axis in self.box]
        strides = _strides(sizes[::-1])[::-1] if self.is_fortran else _strides(sizes)
        flat, index = positions.astype(np.int64) + self.skipped, []
        for axis, size, stride in zip(self.box, sizes, strides, strict=True):
            along = flat // stride % size
            index.append(axis.start + int(along.min()))
            flat = flat[along == along.min()]
        return tuple(index), int(flat[0]) - self.skipped


def blocks(a: StoredTensor, b: StoredTensor, count: int) -> Iterator[Block]:
    """Each has at most `count` elements."""
    if a.is_fortran == b.is_fortran or not a.size or max(a.shape, default=1) == a.size:
        box = [range(size) for size in a.shape]
        for number, (x, y) in enumerate(zip(a.pieces(count), b.pieces(count), strict=True)):
            yield Block(a.bits(x), b.bits(y), box, number * count, a.is_fortran)
        return
    with ExitStack() as stack:
        left, right = _BoxReader(a, count, stack), _BoxReader(b, count, stack)
        for box in _tiles(a.shape, count):
            yield Block(left.read(box), right.read(box), box)


def _tiles(shape: Sequence[int], count: int) -> Iterator[list[range]]:
    """Long on the last axes and on the first, so that both layouts are read in long runs."""
    tile = [1] * len(shape)
    for limit, axes in ((isqrt(count), reversed(range(len(shape)))), (count, range(len(shape)))):
        for axis in axes:
            tile[axis] = min(shape[axis], limit // (prod(tile) // tile[axis]))
    for corner in product(*map(range, [0] * len(shape), shape, tile)):
        yield [range(i, min(i + n, end)) for i, n, end in zip(corner, tile, shape, strict=True)]


def _strides(shape: Sequence[int]) -> list[int]:
    return [prod(shape[axis + 1 :]) for axis in range(len(shape))]


class _BoxReader:
    def __init__(self, tensor: StoredTensor, count: int, stack: ExitStack) -> None:
        self._tensor = tensor
        self._file: IO[bytes]
        if tensor.is_zipped:
            self._file, self._start = stack.enter_context(TemporaryFile()), 0  # noqa: SIM115
            self._file.writelines(tensor.pieces(count))
        else:
            self._file, self._start = stack.enter_context(tensor.open()), tensor.start

    def read(self, box: _Box) -> Integers:
        """In row-major order."""
        tensor, shape = self._tensor, self._tensor.shape
        if tensor.is_fortran:
            box, shape = box[::-1], shape[::-1]
        # Whole axes at the end lie in one run with the axis before them.
        cut = max((n for n, axis in enumerate(box) if len(axis) < shape[n]), default=0)
        strides = [stride * tensor.encoding.size for stride in _strides(shape)]
        offsets = [[i * strides[n] for i in box[n]] for n in range(cut)]
        first, runs = self._start + box[cut].start * strides[cut], []
        with naming_file(tensor.path):
            for terms in product(*offsets):
                self._file.seek(first + sum(terms))
                runs.append(read_exactly(self._file, len(box[cut]) * strides[cut]))
        bits = tensor.bits(b"".join(runs)).reshape([len(axis) for axis in box if len(axis) > 1])
        return (bits.T if tensor.is_fortran else bits).ravel()
