"""Between binary32 and the bits of bfloat16 or binary16, in a way that no CPU mode can disturb.

Arrays have one axis and no gaps. Every NaN comes out as its format's quiet, positive one.
"""

from functools import cache
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from exactgrad.backends.arrays import Bits, Floats, canonical_bits, nan_mask
from exactgrad.softfloat.formats import BFLOAT16, BINARY16, MAGNITUDE, Format

Halves: TypeAlias = NDArray[np.uint16]

# Binary32's exponent field for binary16's least normal number.
LEAST_NORMAL_FIELD = 113
# Elements at a time, so that the temporaries stay in the cache.
_CHUNK = 1 << 15


def widen_halves(halves: Halves, fmt: Format) -> Floats:
    wide, table = np.empty(len(halves), np.uint32), _widened(fmt)
    for start in range(0, len(halves), _CHUNK):
        part = slice(start, start + _CHUNK)
        table.take(halves[part], out=wide[part], mode="wrap")
    return wide.view(np.float32)


def round_to_halves(floats: Floats, fmt: Format) -> Halves:
    """To nearest even."""
    halves, bits = np.empty(len(floats), np.uint16), floats.view(np.uint32)
    for start in range(0, len(floats), _CHUNK):
        part = slice(start, start + _CHUNK)
        halves[part] = _rounded(bits[part], fmt)
    return halves


@cache
def _widened(fmt: Format) -> Bits:
    patterns = np.arange(fmt.pattern_count, dtype=np.uint32)
    if fmt is BFLOAT16:
        return canonical_bits(patterns << 16)
    magnitude = patterns & (fmt.sign_bit - 1)
    # The quotient is exact, and normal.
    subnormal = (magnitude.astype(np.float32) / np.float32(1 << 24)).view(np.uint32)
    normal = (magnitude << 13) + ((LEAST_NORMAL_FIELD - 1) << 23)
    wide = np.where(magnitude < fmt.hidden_bit, subnormal, normal)
    wide[magnitude >= fmt.infinity] |= 0xFF << 23
    return canonical_bits(wide | (patterns & fmt.sign_bit) << 16)


def _rounded(bits: Bits, fmt: Format) -> Bits:
    magnitude = bits & np.uint32(MAGNITUDE)
    shift: Bits | np.uint32 = np.uint32(23 - fmt.fraction_bits)
    if fmt is BINARY16:  # a subnormal result keeps its hidden bit, and is shifted further
        field = np.minimum(magnitude >> 23, LEAST_NORMAL_FIELD)
        magnitude = magnitude + (1 << 23) - (field << 23)
        shift = np.minimum(shift + (LEAST_NORMAL_FIELD - field), 31)
    below_half = (np.uint32(1) << (shift - 1)) - 1
    rounded = (magnitude + below_half + (magnitude >> shift & 1)) >> shift
    halves: Bits = np.minimum(rounded, fmt.infinity) | bits >> 16 & fmt.sign_bit
    halves[nan_mask(bits)] = fmt.infinity | fmt.quiet_bit
    return halves
