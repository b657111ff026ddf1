"""The special functions keep to the errors that the contract states; remainders are exact."""

import math
import re
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from exactgrad.arith import representation, trigonometry
from support.special_functions import FUNCTIONS, backend_for, error, largest_error, mp

CONTRACT = (Path(__file__).parents[1] / "docs" / "numerics.md").read_text("utf-8")
pytestmark = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def stated_error(name):
    return float(re.search(rf"^\| {re.escape(name)} \|.*\| ([\d.]+) \|$", CONTRACT, re.M)[1])


def pairs(dtype, count=300):
    """Finite ones: of any bit patterns, of like sizes, and with a subnormal divisor."""
    source = np.random.default_rng(1)
    a, b = np.frombuffer(source.bytes(2 * count * np.dtype(dtype).itemsize), dtype).reshape(2, -1)
    a, b = (np.where(np.isfinite(x), x, dtype(1)) for x in (a, b))
    alike = a * source.uniform(-1, 1, count).astype(dtype)
    least = source.integers(1, 999, count).astype(dtype) * np.finfo(dtype).smallest_subnormal
    a, b = np.concatenate([a, a, a, least[::-1]]), np.concatenate([b, alike, least, least])
    return a[b != 0], b[b != 0]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_error_is_within_what_is_stated(name, dtype):
    size, where = largest_error(FUNCTIONS[name], dtype, 240)
    assert size <= stated_error(name), where


@pytest.mark.parametrize("name", ["atan2", "hypot"])
def test_error_of_two_arguments_is_within_what_is_stated(name, dtype):
    a, b = pairs(dtype)
    found = backend_for(dtype).map(getattr(trigonometry, name), a, b)
    truths = map(getattr(mp, name), a.tolist(), b.tolist())
    errors = [error(y, truth, dtype) for y, truth in zip(found, truths, strict=True)]
    assert max(errors) <= stated_error(f"`{name}(a, b)`")


def test_fmod_is_exact(dtype):
    a, b = pairs(dtype)
    found = representation.fmod(backend_for(dtype), a, b)
    assert np.array_equal(np.signbit(found), np.signbit(a))
    for a_i, b_i, y in zip(a.tolist(), b.tolist(), found.tolist(), strict=True):
        assert Fraction(abs(y)) == Fraction(abs(a_i)) % Fraction(abs(b_i))


def test_frexp_is_exact_and_ldexp_rounds_once(dtype):
    be, x = backend_for(dtype), pairs(dtype)[1]
    fractions, exponents = representation.frexp(be, x)
    assert list(zip(fractions, exponents, strict=True)) == [math.frexp(y) for y in x]
    reach = 3 * np.finfo(dtype).maxexp
    n = np.random.default_rng(2).integers(-reach, reach, x.size)
    n[::2] = np.finfo(dtype).minexp - exponents[::2] - n[::2] % 30  # into the subnormals
    with np.errstate(all="ignore"):
        wanted = np.ldexp(x, n.astype(np.int32))
    assert representation.ldexp(be, x, n.astype(dtype)).tobytes() == wanted.tobytes()
