"""How far PyTorch's results are from ours, in a kilobyte or two however many there are."""

import math
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exactgrad.backends.elements import BY_DTYPE, ElementType
from exactgrad.diff.distances import bit_lengths, gaps
from exactgrad.diff.encodings import Integers, encoding_of

MEDIAN_BITS = 6
KINDS = ("zero_sign", "nan_bits", "nan_and_number", "flushed", "integers")
ZERO_SIGN, NAN_BITS, NAN_AND_NUMBER, FLUSHED, INTEGERS = KINDS
_CHUNK = 1 << 15
_COUNTED = 1 << 12


class Deviation:
    def __init__(self) -> None:
        self.elements = self.differing = self.largest_ulp = 0
        # Over a tensor's largest finite magnitude, so that a result near zero counts for little.
        self.scaled_error = 0.0
        self.kinds: Counter[str] = Counter()  # differences that a distance does not describe
        self._distances: Counter[int] = Counter()

    def add(self, theirs: NDArray[Any], ours: NDArray[Any], is_flushing: bool) -> int | None:
        """Gives the first row-major position that differs."""
        theirs, ours = theirs.reshape(-1), ours.reshape(-1)
        self.elements += len(ours)
        element = BY_DTYPE.get(ours.dtype)
        unequal = element.words(theirs) != element.words(ours) if element else theirs != ours
        if not (count := int(np.count_nonzero(unequal))):
            return None
        self.differing += count
        if element:
            self._add_floats(element, theirs, ours, is_flushing)
        else:
            self.kinds[INTEGERS] += count
        return int(unequal.argmax())

    def _add_distances(self, ulps: Integers) -> None:
        self.largest_ulp = max(self.largest_ulp, int(ulps.max()))
        is_small = ulps < _COUNTED
        counts = np.bincount(ulps[is_small].astype(np.intp))
        small, large = np.flatnonzero(counts), ulps[~is_small]
        large = np.minimum(large, np.iinfo(np.int64).max)  # which float64's can pass
        values, slots = np.unique(
            _leading_bits(np.concatenate([small, large.astype(np.int64)])), return_inverse=True
        )
        totals = np.zeros(len(values), np.int64)
        np.add.at(totals, slots, np.concatenate([counts[small], np.ones(len(large), np.intp)]))
        self._distances.update(dict(zip(values.tolist(), totals.tolist(), strict=True)))

    def merge(self, other: "Deviation") -> None:
        self.elements += other.elements
        self.differing += other.differing
        self.largest_ulp = max(self.largest_ulp, other.largest_ulp)
        self.scaled_error = max(self.scaled_error, other.scaled_error)
        self.kinds.update(other.kinds)
        self._distances.update(other._distances)

    @property
    def share(self) -> float:
        return self.differing / max(self.elements, 1)

    @property
    def median_ulp(self) -> int:
        """Of the elements at least 1 ULP apart, rounded down to MEDIAN_BITS significant bits."""
        rank = (self._distances.total() - 1) // 2
        for distance in sorted(self._distances):
            if (rank := rank - self._distances[distance]) < 0:
                return distance
        return 0

    def _add_floats(
        self, element: ElementType, theirs: NDArray[Any], ours: NDArray[Any], is_flushing: bool
    ) -> None:
        """Distances are in the type's own ULP."""
        gap = scale = 0.0
        encoding, magnitude = encoding_of(element.dtype), element.format.sign_bit - 1
        for start in range(0, len(ours), _CHUNK):
            pair = theirs[start : start + _CHUNK], ours[start : start + _CHUNK]
            (a, b), (x, y) = map(element.words, pair), map(element.values, pair)
            scale = max(scale, _largest_finite(x), _largest_finite(y))
            if len(positions := np.flatnonzero(a != b)):
                a, b, x, y = (array[positions] for array in (a, b, x, y))
                found = gaps(encoding, a, encoding, b)
                if len(ulps := found.ulps[found.ulps != 0]):
                    self._add_distances(ulps)
                for kind in (ZERO_SIGN, NAN_BITS, NAN_AND_NUMBER):
                    self.kinds[kind] += int(np.count_nonzero(getattr(found, kind)))
                lost = b[a & magnitude == 0] & magnitude
                # A subnormal operand that is read as zero can take a normal result with it.
                is_flushed = (lost != 0) & ((lost < element.format.hidden_bit) | is_flushing)
                self.kinds[FLUSHED] += int(np.count_nonzero(is_flushed))
                with np.errstate(all="ignore"):
                    gap = max(gap, float(np.fmax.reduce(abs(x.astype(float) - y), initial=0.0)))
        if self.kinds[NAN_AND_NUMBER] or gap == math.inf:
            self.scaled_error = math.inf
        elif gap:
            self.scaled_error = max(self.scaled_error, gap / scale)


def _leading_bits(ulps: Integers) -> Integers:
    dropped = np.maximum(bit_lengths(ulps) - MEDIAN_BITS, 0)
    kept: Integers = ulps.astype(np.int64) >> dropped << dropped
    return kept


def _largest_finite(x: NDArray[Any]) -> float:
    magnitudes = np.abs(x)
    top = float(magnitudes.max())
    return top if top < math.inf else float(magnitudes[np.isfinite(x)].max(initial=0))
