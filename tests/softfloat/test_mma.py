"""`softfloat.mma` on cases worked by hand. test_vectors.py has the measurements of real chips."""

import pytest

from exactgrad import softfloat as sf
from exactgrad.errors import ArgumentError, ArgumentTypeError

INF, NAN = float("inf"), float("nan")


def mma(a, b, c=0, *core):
    a, b = ([sf.from_number(x) for x in factors] for factors in (a, b))
    return sf.mma(a, b, sf.from_number(c), *core)


@pytest.mark.parametrize(("chip", "kept"), [("v100", 23), ("a100", 24), ("h100", 25)])
def test_a_term_is_cut_toward_zero_below_the_kept_bits(chip, kept):
    for sign in (1, -1):
        found = mma([2**12, 2**12, sign * 1.75], [1, -1, 2.0 ** (12 - kept)], 0, chip, "binary16")
        assert found == sf.from_number(sign * 2.0 ** (12 - kept))


@pytest.mark.parametrize(
    ("a", "b", "c", "core", "right"),
    [
        ([1.5, 1.5, 2**-25], [1.5, -1.5, 1], 0, (), 2**-25),  # 2.25 has the exponent 0
        ([2.25, 2.25, 2**-25], [1, -1, 1], 0, (), 0),
        ([1, 1.5], [1, 2**-24], 0, (), 1),  # the sum is cut, not rounded
        ([1, 1.5], [1, 2**-11], 0, ("h100", "binary16", "binary16"), 1 + 2**-10),
        ([1, -1] + [0] * 6 + [2**-30], [1] * 9, 0, ("a100",), 2**-30),  # in a block of its own
        ([1, -1] + [0] * 6 + [2**-30], [1] * 9, 0, ("h100",), 0),
        ([2**-24, 2**-24], [2**15, -(2**15)], 2**-24, ("h100", "binary16"), 2**-24),
        ([2**-24, 2**-24], [2**15, -(2**15)], 2**-25, ("h100", "binary16"), 0),  # subnormals align
        ([2**127, 2**127], [4, -4], 0, (), 0),
        ([2**127], [-2], 0, (), -INF),
        ([-0.0], [1], -0.0, (), 0),
        ([INF, 1], [0, 1], 0, (), NAN),
        ([INF], [1], -INF, (), NAN),
        ([], [], 3, (), 3),
    ],
)
def test_by_hand(a, b, c, core, right):
    assert mma(a, b, c, *core) == sf.from_number(right)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (([1 + 2**-8], [1]), "bfloat16 cannot hold"),
        (([2**16], [1], 0, "v100", "binary16"), "binary16 cannot hold"),
        (([INF], [1], 0, "ada", "fp8_e4m3"), "fp8_e4m3 cannot hold"),
        (([1], [1], 2**-25, "v100", "binary16", "binary16"), "the result's format cannot hold"),
        (([1, 1], [1]), "one length"),
        (([1], [1], 0, "v100"), "v100 with binary16"),
        (([1], [1], 0, "h100", "tf32", "binary16"), "the result for tf32 is binary32"),
    ],
)
def test_bad_input_is_named(arguments, words):
    with pytest.raises(ArgumentError, match=words):
        mma(*arguments)


def test_floats_are_not_patterns():
    with pytest.raises(ArgumentTypeError):
        sf.mma([1.0], [1.0], 0)
