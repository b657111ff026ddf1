"""The conversions to and from bfloat16 and binary16, against ml_dtypes and numpy."""

from contextlib import nullcontext

import ml_dtypes
import numpy as np
import pytest

import exactgrad as eg
from exactgrad.backends.selection import current_backend
from exactgrad.backends.threads import using_threads
from exactgrad.softfloat.formats import BFLOAT16, BINARY16
from support.cpu_modes import MODES, cpu_mode

PATTERNS = np.arange(1 << 16, dtype=np.uint32)
# Every top half, with the low halves at which either format's rounding turns.
_TIES = [(odd << 13 | 1 << 12) + step for odd in range(8) for step in (-1, 0, 1)]
_LOWS = np.array([0, 1, 0x2000, 0x4000, 0x4001, 0x7FFF, 0x8000, 0x8001, 0xC000, 0xFFFF, *_TIES])
FLOATS = (PATTERNS[:, None] << 16 | _LOWS.astype(np.uint32)).ravel().view(np.float32)


@pytest.mark.parametrize("mode", [None, *MODES])
@pytest.mark.parametrize("name", ["numpy", "native"])
@pytest.mark.parametrize(
    ("fmt", "oracle", "nan"), [(BFLOAT16, ml_dtypes.bfloat16, 0x7FC0), (BINARY16, np.half, 0x7E00)]
)
def test_every_pattern_widens_and_every_boundary_rounds(fmt, oracle, nan, name, mode):
    halves = PATTERNS.astype(np.uint16)
    with np.errstate(all="ignore"):
        wide, narrow = halves.view(oracle).astype(np.float32), FLOATS.astype(oracle)
        wide = np.where(np.isnan(wide), 0x7FC00000, wide.view(np.uint32))
        narrow = np.where(np.isnan(FLOATS), nan, narrow.view(np.uint16))
    with eg.use_backend(name), using_threads(2):
        kernels = current_backend().kernels
        with cpu_mode(mode) if mode else nullcontext():
            for part in (np.s_[:], np.s_[15301:15302], np.s_[15301:15338], np.s_[:0]):
                assert np.array_equal(kernels.widen(halves[part], fmt).view(np.uint32), wide[part])
                assert np.array_equal(kernels.narrow(FLOATS[part], fmt), narrow[part])
