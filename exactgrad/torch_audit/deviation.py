"""How far PyTorch's results are from ours, in a few kilobytes however many there are."""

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
# A distance is counted under the leading bits of its float32, whose exponent starts at that of 1.
_SHIFT = 24 - MEDIAN_BITS
_FIRST_SLOT = 127 << MEDIAN_BITS - 1
_NONE_COUNTED = np.zeros(0, np.int64)


class Deviation:
    def __init__(self) -> None:
        self.elements = self.differing = self.largest_ulp = 0
        # Over a tensor's largest finite magnitude, so that a result near zero counts for little.
        self.scaled_error = 0.0
        self.kinds: Counter[str] = Counter()  # differences that a distance does not describe
        self._counts: NDArray[np.int64] = _NONE_COUNTED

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

    def merge(self, other: "Deviation") -> None:
        self.elements += other.elements
        if not other.differing:
            return
        self.differing += other.differing
        self.largest_ulp = max(self.largest_ulp, other.largest_ulp)
        self.scaled_error = max(self.scaled_error, other.scaled_error)
        self.kinds.update(other.kinds)
        self._add_counts(other._counts)

    @property
    def share(self) -> float:
        return self.differing / max(self.elements, 1)

    @property
    def median_ulp(self) -> int:
        """Of the elements at least 1 ULP apart, rounded down to MEDIAN_BITS significant bits."""
        if not (totals := self._counts.cumsum()).size:
            return 0
        slot = _FIRST_SLOT + np.searchsorted(totals, (totals[-1] - 1) // 2, "right")
        return int(np.int32(slot << _SHIFT).view(np.float32))

    def _add_floats(
        self, element: ElementType, theirs: NDArray[Any], ours: NDArray[Any], is_flushing: bool
    ) -> None:
        """Distances are in the type's own ULP."""
        gap = scale = 0.0
        others = []
        with np.errstate(all="ignore"):
            for start in range(0, len(ours), _CHUNK):
                pair = theirs[start : start + _CHUNK], ours[start : start + _CHUNK]
                (a, b), (x, y) = map(element.words, pair), map(element.values, pair)
                tops = [abs(float(top)) for top in (x.max(), x.min(), y.max(), y.min())]
                if all(map(math.isfinite, tops)):
                    positions = self._add_near(element, a, b)
                    at = np.concatenate(
                        [positions, [np.abs(x - y).argmax()]]
                    )  # far ones may overflow
                else:
                    positions = at = np.flatnonzero(a != b)
                    tops = [float(abs(z[np.isfinite(z)]).max(initial=0)) for z in (x, y)]
                scale = max(scale, *tops)
                gap = np.fmax.reduce(abs(x[at].astype(float) - y[at]), initial=gap)
                others.append(start + positions)
        if len(positions := np.concatenate(others)):
            a, b = element.words(theirs[positions]), element.words(ours[positions])
            self._add_any(element, a, b, is_flushing)
        if self.kinds[NAN_AND_NUMBER] or gap == math.inf:
            self.scaled_error = math.inf
        elif gap:
            self.scaled_error = max(self.scaled_error, float(gap) / scale)

    def _add_near(self, element: ElementType, a: NDArray[Any], b: NDArray[Any]) -> NDArray[np.intp]:
        """Of finite numbers. It leaves out zeros and those far apart, and gives their positions.

        The words of numbers with two signs are at least a binade apart, so they are among those.
        """
        ulps = np.abs((a - b).view(f"i{a.itemsize}")).view(a.dtype)
        is_left = ulps >= min(element.format.hidden_bit, 1 << 24)
        if not (magnitudes := a + a).min():
            is_left |= (magnitudes == 0) & (ulps != 0)
        ulps[positions := np.flatnonzero(is_left)] = 0
        self._add_distances(ulps.view(f"i{a.itemsize}"), int(ulps.max()))
        return positions

    def _add_any(
        self, element: ElementType, a: NDArray[Any], b: NDArray[Any], is_flushing: bool
    ) -> None:
        encoding, magnitude = encoding_of(element.dtype), element.format.sign_bit - 1
        found = gaps(encoding, a, encoding, b)
        self._add_distances(_leading_bits(found.ulps), int(found.ulps.max()))
        for kind in (ZERO_SIGN, NAN_BITS, NAN_AND_NUMBER):
            self.kinds[kind] += int(np.count_nonzero(getattr(found, kind)))
        lost = b[a & magnitude == 0] & magnitude
        # A subnormal operand that is read as zero can take a normal result with it.
        is_flushed = (lost != 0) & ((lost < element.format.hidden_bit) | is_flushing)
        self.kinds[FLUSHED] += int(np.count_nonzero(is_flushed))

    def _add_distances(self, ulps: Integers, largest: int) -> None:
        """Each must fit a float32. Zeros do not count."""
        if largest:
            self.largest_ulp = max(self.largest_ulp, largest)
            slots = ulps.astype(np.float32).view(np.int32)
            slots >>= _SHIFT
            self._add_counts(np.bincount(slots)[_FIRST_SLOT:])

    def _add_counts(self, counts: NDArray[np.int64]) -> None:
        shorter, longer = sorted((self._counts, counts), key=len)
        self._counts = longer.copy()
        self._counts[: len(shorter)] += shorter


def _leading_bits(ulps: Integers) -> Integers:
    dropped = np.maximum(bit_lengths(ulps) - MEDIAN_BITS, 0).astype(ulps.dtype)
    kept: Integers = ulps >> dropped << dropped
    return kept
