"""Distances and their statistics, against numpy's and ml_dtypes' own conversions."""

import itertools
import statistics
from collections import Counter

import ml_dtypes
import numpy as np
import pytest

from exactgrad import softfloat as sf
from exactgrad.diff.distances import coarser, gaps
from exactgrad.diff.encodings import FLOAT32, FLOAT64, NUMPY_TYPES, SAFETENSORS_TYPES, Float
from exactgrad.diff.statistics import UlpTally
from exactgrad.errors import ExactGradError
from support.cpu_modes import cpu_mode

FLOATS = [kind for kind in SAFETENSORS_TYPES.values() if isinstance(kind, Float)]


def dtype_of(kind):
    return np.dtype(getattr(ml_dtypes, kind.name, kind.name))


def values_of(bits, kind):
    with np.errstate(invalid="ignore"):
        return bits.view(dtype_of(kind)).astype(np.float64)


def patterns(kind, rng, count=3000):
    if kind.size <= 2:
        return np.arange(256**kind.size).astype(f"u{kind.size}")
    near = rng.standard_normal(count) * 2.0 ** rng.integers(-150, 20, count)
    ties = rng.integers(-4096, 4096, count) * 2.0 ** rng.integers(-30, 8, count)
    values = np.concatenate([near, ties, [0, -0.0, np.inf, -np.inf]]).astype(dtype_of(kind))
    anything = np.frombuffer(rng.bytes(count * kind.size), f"u{kind.size}")
    return np.concatenate([values.view(anything.dtype), anything])


def summary(a, b, *kinds):
    tally = UlpTally(*kinds)
    tally.add(a, b)
    return tally.statistics()


@pytest.mark.parametrize(
    "pair",
    [p for p in itertools.combinations_with_replacement(FLOATS, 2) if coarser(*p).size <= 2],
    ids=lambda pair: "-".join(kind.name for kind in pair),
)
def test_distances_are_steps_on_the_list_of_the_coarser_formats_values(pair):
    rng, coarse = np.random.default_rng(0), coarser(*pair)
    fine = pair[1] if coarse is pair[0] else pair[0]
    y_bits = patterns(fine, rng)
    x_bits = rng.choice(patterns(coarse, rng), len(y_bits))
    x, y = values_of(x_bits, coarse), values_of(y_bits, fine)
    ladder = np.unique(abs(values_of(patterns(coarse, rng), coarse)))
    ladder = ladder[np.isfinite(ladder)]
    ladder = np.append(ladder, 2 * ladder[-1] - ladder[-2])  # what overflows

    def rung(values):
        middles = (ladder[1:] + ladder[:-1]) / 2
        low, high = (np.searchsorted(middles, abs(values), side) for side in ("left", "right"))
        return np.where(low % 2, high, low) * np.where(values < 0, -1, 1)

    found, numbers = gaps(coarse, x_bits, fine, y_bits), ~(np.isnan(x) | np.isnan(y))
    assert found.ulps.tolist() == np.where(numbers, abs(rung(x) - rung(y)), 0).tolist()
    assert (found.nan_and_number == (np.isnan(x) != np.isnan(y))).all()

    with np.errstate(all="ignore"):
        x_bits = y.astype(dtype_of(coarse)).view(x_bits.dtype)
    x, found = values_of(x_bits, coarse), gaps(fine, y_bits, coarse, x_bits)
    level = ~(np.isnan(x) | np.isnan(y)) & (rung(x) == rung(y))
    assert (found.rounding == level & (x != y)).all()
    assert (found.zero_sign == (x == y) & (np.signbit(x) != np.signbit(y))).all()


def test_float64_rounds_to_float32_as_numpy_does():
    wide = patterns(FLOAT64, np.random.default_rng(1)).view(np.float64)
    wide = wide[~np.isnan(wide)]
    with np.errstate(all="ignore"):
        narrow = wide.astype(np.float32)
    found = summary(wide, narrow, FLOAT64, FLOAT32)
    assert found.differing == found.rounding == np.count_nonzero(wide != narrow) > 1000


@pytest.mark.parametrize("kind", FLOATS, ids=lambda kind: kind.name)
def test_decimals_read_back_as_the_same_number(kind):
    rng = np.random.default_rng(2)
    bits = rng.choice(patterns(kind, rng), 200)
    read = np.array([float(kind.decimal(int(pattern))) for pattern in bits]).astype(dtype_of(kind))
    is_nan = np.isnan(values_of(bits, kind))
    assert (np.isnan(read.astype(np.float64)) == is_nan).all()
    assert (read.view(bits.dtype) == bits)[~is_nan].all()


@pytest.mark.parametrize("spread", [3, 15, 17, 18, 30])
def test_statistics_from_chunks_are_those_of_the_soft_float(spread):
    rng = np.random.default_rng(spread)
    a = rng.integers(0, 1 << 29, 5001).astype(np.uint32)
    b = a + rng.integers(0, 1 << spread, a.size).astype(np.uint32)
    b[::50] ^= np.uint32(1 << 31)
    tally = UlpTally()
    for x, y in zip(np.array_split(a, 7), np.array_split(b, 7), strict=True):
        assert tally.add(x.view(np.float32), y).tolist() == np.flatnonzero(x != y).tolist()
        found = tally.statistics()
    steps = [n for n in map(sf.ulp_distance, a.tolist(), b.tolist()) if n]
    assert found[:4] == (a.size, len(steps), statistics.median_low(steps), max(steps))
    assert found.share == len(steps) / a.size
    lengths = Counter(n.bit_length() for n in steps)
    assert {b.most.bit_length(): b.elements for b in found.histogram if b.elements} == lengths


@pytest.mark.parametrize(("a", "b"), [("i8", "i8"), ("i8", "u8"), ("i1", "u4"), ("u2", "i2")])
def test_integers_are_apart_by_their_difference(a, b):
    rng = np.random.default_rng(3)
    x, y = (np.frombuffer(rng.bytes(70_000 * int(code[1])), code) for code in (a, b))
    steps = [abs(p - q) for p, q in zip(x.tolist(), y.tolist(), strict=True) if p != q]
    found = summary(x, y, NUMPY_TYPES[a], NUMPY_TYPES[b])
    assert found[1:4] == (len(steps), statistics.median_low(steps), max(steps))


def test_the_whole_range_of_float64():
    found = summary(np.array([-np.inf]), np.array([np.inf], ">f8"), FLOAT64, FLOAT64)
    assert found.median_ulp == found.largest_ulp == 2 * 0x7FF0000000000000


def test_zeros_and_nans_are_told_apart():
    a = np.array([0, 0x7FC00000, 0x7FC00000, 0x7FC00000, 0x7FC00000, 1], np.uint32)
    b = np.array([1 << 31, 0xFFC00000, 0x7FC00001, 0x7FC00000, 0x7F800000, 0x80000001], np.uint32)
    assert summary(a, b) == (6, 5, 2, 2, [(2, 3, 1)], 1, 2, 1, 0, 0)
    wide = np.array([0x7FF8 << 48, 0xFFF8 << 48, (0x7FF8 << 48) + 1], np.uint64)
    assert summary(a[1:4], wide, FLOAT32, FLOAT64).nan_bits == 2


def test_flush_to_zero_hides_nothing():
    a, b = np.array([1, 5], np.uint32).view(np.float32), np.array([0, 3 * 2.0**-149])
    with cpu_mode("flush"):
        found = summary(a, b, FLOAT32, FLOAT64)
    assert (found.differing, found.largest_ulp) == (2, 2)


@pytest.mark.parametrize("other", [np.zeros(3, np.float32), np.zeros(2, np.float64)])
def test_arrays_that_do_not_fit_are_refused(other):
    with pytest.raises(ExactGradError):
        UlpTally().add(np.zeros(2, np.float32), other)
