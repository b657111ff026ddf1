"""The audit's statistics, which need no PyTorch, against the exact ones of `diff`."""

import math
import pickle

import numpy as np
import pytest

from exactgrad.diff.encodings import encoding_of
from exactgrad.diff.statistics import UlpTally
from exactgrad.torch_audit.deviation import Deviation


def deviation_of(theirs, ours):
    deviation = Deviation()
    deviation.add(np.asarray(theirs, np.float32), np.asarray(ours, np.float32), False)
    return deviation


@pytest.mark.parametrize("spread", [3, 100, 5000, 1 << 22])
def test_merged_parts_agree_with_the_exact_tally_and_stay_small(spread):
    rng = np.random.default_rng(spread)
    ours = rng.random(100_000, np.float32) + np.float32(1)
    theirs = (ours.view(np.int32) + rng.integers(spread, size=len(ours), dtype=np.int32)).view("f4")
    tally, merged = UlpTally(), Deviation()
    tally.add(theirs, ours)
    for part in (slice(70_000), slice(70_000, None)):
        merged.merge(deviation_of(theirs[part], ours[part]))
    exact = tally.statistics()
    assert (merged.elements, merged.differing) == (exact.size, exact.differing)
    assert merged.largest_ulp == exact.largest_ulp
    assert exact.median_ulp - exact.median_ulp // 32 <= merged.median_ulp <= exact.median_ulp
    assert len(pickle.dumps(merged)) < 8192


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("is_finite", [True, False])
def test_any_signs_and_distances_agree_with_the_exact_tally(dtype, is_finite):
    rng = np.random.default_rng(0)
    ours = rng.normal(size=40_000).astype(dtype)
    theirs = ours + (rng.normal(size=len(ours)) * 10.0 ** rng.integers(-7, 1, len(ours))).astype(
        dtype
    )
    theirs[:3], ours[:3] = (0, 0, 1), (-0.0, np.finfo(dtype).smallest_subnormal, 1)
    theirs[-1] = ours[-1] = 1 if is_finite else math.inf
    tally, found = UlpTally(*[encoding_of(ours.dtype)] * 2), Deviation()
    tally.add(theirs, ours)
    found.add(theirs, ours, False)
    exact, x, y = tally.statistics(), theirs[:-1].astype(float), ours[:-1].astype(float)
    assert (found.differing, found.largest_ulp) == (exact.differing, exact.largest_ulp)
    assert exact.median_ulp - exact.median_ulp // 32 <= found.median_ulp <= exact.median_ulp
    assert +found.kinds == {"zero_sign": 1, "flushed": 1}
    assert found.scaled_error == abs(x - y).max() / max(abs(x).max(), abs(y).max())


def test_a_sign_that_flips_near_zero_is_a_small_scaled_error():
    found = deviation_of([4, 2**-30, -math.inf], [4, -(2**-30), -math.inf])
    assert found.largest_ulp > 10**9
    assert found.scaled_error == 2**-31


@pytest.mark.parametrize("other", [math.inf, math.nan])
def test_a_number_against_none_is_an_infinite_error(other):
    assert deviation_of([1, other], [1, 2]).scaled_error == math.inf


def test_differences_without_a_distance():
    found = deviation_of([0.0, math.nan, 0, 1], [-0.0, -math.nan, 2**-140, 1])
    assert +found.kinds == {"zero_sign": 1, "nan_bits": 1, "flushed": 1}
    assert found.add(np.array([[1, 2], [3, 4]]), np.array([[1, 2], [5, 4]]), False) == 2
    assert (found.differing, found.kinds["integers"]) == (4, 1)
