"""Statistics of the ULP distances between two arrays, gathered a chunk at a time."""

import weakref
from collections import Counter
from collections.abc import Iterator
from tempfile import SpooledTemporaryFile
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from exactgrad.diff.distances import bit_lengths, coarser, gaps
from exactgrad.diff.encodings import FLOAT32, Encoding, Float, Integers
from exactgrad.errors import ArgumentError, ShapeError

_BASE = 1 << 16
_PIECE = 1 << 15  # numbers


class Median:
    """Small numbers are counted. Large ones go to a temporary file, and are searched by digit."""

    def __init__(self, size: int) -> None:
        """No number has more than `size` bytes, which is even."""
        self.count = 0
        self._size = size
        self._small = np.zeros(0, np.int64)
        self._large = SpooledTemporaryFile(_PIECE * size)  # noqa: SIM115
        weakref.finalize(self, self._large.close)

    def add(self, numbers: Integers) -> None:
        self.count += len(numbers)
        is_small = numbers < _BASE
        counts = np.bincount(numbers[is_small].astype(np.intp), minlength=len(self._small))
        counts = counts.astype(np.int64)
        counts[: len(self._small)] += self._small
        self._small, large = counts, numbers[~is_small]
        self._large.seek(0, 2)
        if self._size in (2, 4, 8):
            self._large.write(large.astype(f">u{self._size}").tobytes())
        else:
            self._large.write(b"".join(n.to_bytes(self._size, "big") for n in large.tolist()))

    def value(self) -> int:
        """The lower of the middle two if the count is even, and 0 if it is zero."""
        rank, small = (self.count - 1) // 2, int(self._small.sum())
        if rank < small:
            return _select(self._small, rank)[0]
        rank -= small
        found: list[int] = []
        for place in range(self._size // 2):
            counts = np.zeros(_BASE, np.int64)
            for digits in self._large_digits():
                column = digits[(digits[:, :place] == found).all(axis=1), place]
                counts += np.bincount(column, minlength=_BASE)
            digit, rank = _select(counts, rank)
            found.append(digit)
        return int.from_bytes(np.array(found, ">u2").tobytes(), "big")

    def _large_digits(self) -> Iterator[Integers]:
        self._large.seek(0)
        while data := self._large.read(_PIECE * self._size):
            yield np.frombuffer(data, ">u2").reshape(-1, self._size // 2)


def _select(counts: Integers, rank: int) -> tuple[int, int]:
    """The value that has this rank, and the rank among its equals."""
    value = int(np.searchsorted(np.cumsum(counts), rank, "right"))
    return value, rank - int(counts[:value].sum())


class Bucket(NamedTuple):
    least: int
    most: int
    elements: int


class Statistics(NamedTuple):
    """`differing` is the histogram's elements and the next four counts, which `Gaps` explains."""

    size: int
    differing: int
    median_ulp: int  # of the elements that are at least 1 ULP apart
    largest_ulp: int
    histogram: list[Bucket]  # by powers of two, from the first that is hit to the last
    zero_sign: int = 0
    nan_bits: int = 0
    nan_and_number: int = 0
    rounding: int = 0
    out_of_range: int = 0

    @property
    def share(self) -> float:
        return self.differing / max(self.size, 1)


class UlpTally:
    """Its memory does not grow with the number of elements."""

    def __init__(self, a: Encoding = FLOAT32, b: Encoding = FLOAT32) -> None:
        self._a, self._b = a, b
        self._size = self._largest = 0
        self._kinds: Counter[str] = Counter()
        self._by_length: Counter[int] = Counter()
        # Two integer types together may span more than either.
        needed = coarser(a, b).size if isinstance(a, Float) or a == b else 2 * max(a.size, b.size)
        self._median = Median(max(needed, 2))

    def add(self, a: NDArray[Any], b: NDArray[Any]) -> Integers:
        """Takes values or their bit patterns, and gives the row-major positions that differ."""
        if a.shape != b.shape:
            raise ShapeError(f"cannot compare the shapes {a.shape} and {b.shape}")
        a, b = _bits(a, self._a), _bits(b, self._b)
        self._size += len(a)
        positions = np.flatnonzero(a != b) if self._a == self._b else np.arange(len(a))
        if not len(positions):
            return positions
        masks = gaps(self._a, a[positions], self._b, b[positions])._asdict()
        ulps = masks.pop("ulps")
        differs = ulps != 0
        self._add_distances(ulps[differs])
        for kind, mask in masks.items():
            self._kinds[kind] += int(np.count_nonzero(mask))
            differs |= mask
        found: Integers = positions[differs]
        return found

    def statistics(self) -> Statistics:
        lengths = range(min(self._by_length, default=1), max(self._by_length, default=0) + 1)
        histogram = [Bucket(1 << (n - 1), (1 << n) - 1, self._by_length[n]) for n in lengths]
        differing = self._median.count + self._kinds.total() - self._kinds["out_of_range"]
        median = self._median.value()
        return Statistics(self._size, differing, median, self._largest, histogram, **self._kinds)

    def _add_distances(self, ulps: Integers) -> None:
        if len(ulps):
            self._median.add(ulps)
            self._largest = max(self._largest, int(ulps.max()))
            counts = np.bincount(bit_lengths(ulps).astype(np.intp)).tolist()
            self._by_length.update({length: n for length, n in enumerate(counts) if n})


def _bits(array: NDArray[Any], encoding: Encoding) -> Integers:
    if array.dtype == object:
        return array.ravel()
    if array.itemsize != encoding.size:
        raise ArgumentError(f"expected {encoding.name} or its bits, not {array.dtype}")
    word = np.dtype(f"u{encoding.size}")
    return array.ravel().view(word if array.dtype.isnative else word.newbyteorder())
