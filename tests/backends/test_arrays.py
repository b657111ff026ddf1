"""The ways into a backend: numbers are rounded once, and ids are checked."""

from decimal import Decimal
from fractions import Fraction

import gmpy2
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from exactgrad.backends.arrays import (
    as_ids,
    canonical_bits,
    checked_ids,
    gather_axes,
    round_to_binary32,
)
from exactgrad.errors import ArgumentError, ArgumentTypeError, OutOfRangeError, ShapeError
from support.floats import assert_same_bits, from_bits

HUGE = 2**60 + 2**36 + 1  # through float64 it becomes a tie


def by_mpfr(numbers):
    with gmpy2.ieee(32):
        return np.array([float(gmpy2.mpfr(number)) for number in numbers], np.float32)


@pytest.mark.parametrize(
    ("values", "bits"),
    [
        (HUGE, 0x5D800001),
        ([HUGE, 0.5], [0x5D800001, 0x3F000000]),
        (np.array([HUGE, -HUGE]), [0x5D800001, 0xDD800001]),
        (np.array([2**63 + 2**39 + 1], np.uint64), [0x5F000001]),
        ([np.array([HUGE]), np.array([0.5])], [[0x5D800001], [0x3F000000]]),
        (np.int64(HUGE), 0x5D800001),
        (-(10**400), 0xFF800000),
        ("16777217.0000000001", 0x4B800001),
        (np.array(["16777217.0000000001"]), [0x4B800001]),
        ([Decimal("16777217.0000000001"), Fraction(1, 3)], [0x4B800001, 0x3EAAAAAB]),
        ([True, np.False_, np.float16(-0.0), np.array(2.0)], [0x3F800000, 0, 1 << 31, 1 << 30]),
        (np.array([True, False]), [0x3F800000, 0]),
        (np.array([1e39, -1e-46, 1e-45, np.nan]), [0x7F800000, 1 << 31, 1, 0x7FC00000]),
        (np.array([1, 2], ">f4"), [0x3F800000, 0x40000000]),
        (np.array([1, 2], "<f4"), [0x3F800000, 0x40000000]),
        (np.array([1.5, -(2**-133)], ml_dtypes.bfloat16), [0x3FC00000, 0x80010000]),
        (ml_dtypes.bfloat16(1.5), 0x3FC00000),
        (range(2), [0, 0x3F800000]),
        ([], []),
        ([[], []], [[], []]),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_each_number_is_rounded_once(values, bits):
    assert_same_bits(round_to_binary32(values), from_bits(bits))


@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 63, reason="long double is float64 here")
def test_a_long_double_is_rounded_once():
    assert_same_bits(round_to_binary32(np.array([HUGE], np.longdouble)), from_bits([0x5D800001]))


@given(st.lists(st.tuples(st.integers(-(2**24), 2**24), st.integers(0, 37), st.integers(-1, 1))))
def test_integers_next_to_ties(parts):
    numbers = [(2 * high + 1 << shift) + nudge for high, shift, nudge in parts]
    for values in (numbers, np.array(numbers, np.int64)):
        assert_same_bits(round_to_binary32(values), by_mpfr(numbers))


@given(st.lists(st.floats() | st.floats(-1e-37, 1e-37)))
def test_floats(numbers):
    for values in (numbers, np.array(numbers), np.array(numbers, object)):
        assert_same_bits(round_to_binary32(values), by_mpfr(numbers))


def test_the_result_is_a_row_major_copy():
    x = np.ones((2, 3), np.float32)
    for source in (x, x.T):
        result = round_to_binary32(source)
        assert result.flags.c_contiguous
        assert not np.shares_memory(result, x)


@pytest.mark.parametrize(
    ("values", "error"),
    [
        ([[1, 2], [3]], ShapeError),
        ([1, [2]], ShapeError),
        ([np.ones((2, 2)), np.ones((2, 3))], ShapeError),
        (np.array([1j]), ArgumentTypeError),
        ([1j], ArgumentTypeError),
        (np.array(["2020"], "datetime64[Y]"), ArgumentTypeError),
        (None, ArgumentTypeError),
        ({1: 2}, ArgumentTypeError),
        (b"1", ArgumentTypeError),
        (["one"], ArgumentError),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_what_is_not_a_block_of_real_numbers_is_refused(values, error):
    with pytest.raises(error):
        round_to_binary32(values)


def test_canonical_bits_change_only_nan_and_only_in_the_copy():
    bits = [0xFFC00001, 0x7F800001, 0xFF800000, 0x80000000]
    x = from_bits(bits)
    assert canonical_bits(x).tolist() == [0x7FC00000, 0x7FC00000, *bits[2:]]
    assert x.view(np.uint32).tolist() == bits


def test_gathered_axes_are_in_row_major_order():
    x = np.arange(8).reshape(2, 2, 2)
    assert gather_axes(x, [0, 2]).tolist() == [[0, 1, 4, 5], [2, 3, 6, 7]]


@pytest.mark.parametrize("values", [[1, 2], b"\1\2", np.array([1, 2], np.uint8), np.array([1, 2])])
def test_ids_are_copied_as_int64(values):
    ids = as_ids(values)
    assert (ids.dtype, ids.tolist()) == (np.int64, [1, 2])
    assert ids is not values


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ([0, 3], OutOfRangeError, "id 3 is out of range 0 to 2"),
        ([-1], OutOfRangeError, "id -1"),
        ([2**70], OutOfRangeError, str(2**70)),
        (np.array([2**64 - 1], np.uint64), OutOfRangeError, str(2**64 - 1)),
        ([1.0], ArgumentTypeError, "float64"),
        ([True], ArgumentTypeError, "bool"),
        ([[0], [0, 1]], ShapeError, "different lengths"),
    ],
)
def test_bad_ids_are_refused(values, error, message):
    with pytest.raises(error, match=message):
        checked_ids(values, 3)
