"""The soft-float in binary64, against Berkeley SoftFloat and MPFR: results and flags."""

import itertools
import random
import struct
from fractions import Fraction

import gmpy2
import pytest
import softfloatpy as berkeley

from exactgrad import softfloat as sf
from exactgrad.softfloat import error_function, exponential, logarithm, power, trigonometric, ziv
from exactgrad.softfloat.formats import BINARY64
from support.softfloat_oracles import fraction

NAN = 0x7FF8000000000000
MODES = {
    "nearest_even": gmpy2.RoundToNearest,
    "toward_zero": gmpy2.RoundToZero,
    "down": gmpy2.RoundDown,
    "up": gmpy2.RoundUp,
}
FUNCTIONS = ["exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf"]


def value_of(bits):
    return struct.unpack(">d", bits.to_bytes(8, "big"))[0]


def bits_of(value):
    return NAN if value != value else int.from_bytes(struct.pack(">d", value), "big")


def operand(rng, low=0, high=2046):
    return rng.getrandbits(1) << 63 | rng.randint(low, high) << 52 | fraction(rng, 52)


EDGES = [
    bits_of(sign * x)
    for sign in (1, -1)
    for x in (0.0, 5e-324, 2.0**-1022, 2.0**-53, 0.5, 1.0, 3.0, 1.7976931348623157e308, 1e999)
]
# Where a function saturates, overflows or underflows, and an angle very near a multiple of π/2.
LIMITS = (1, 5.86, 5.92, 6, 18.7, 19.06, 20, 36.7, 37.4, 38, 708.3964185322641, 709.782712893384)
LIMITS += (744.4400719213812, 745.1332191019411, 1024, 6381956970095103 * 2.0**797)


def outcome(name, operands, rounding):
    ctx = sf.Context(rounding)
    return getattr(sf, name)(*operands, ctx, BINARY64), ctx.flags


def by_mpfr(function, operands, rounding):
    def run(context):
        context.round = MODES[rounding]
        with context as ctx:
            return function(*values), ctx

    values = [gmpy2.mpfr(value_of(a), 53) for a in operands]
    result, ctx = run(gmpy2.ieee(64))
    tiny = abs(run(gmpy2.context(precision=53))[0]) < 2.0**-1022
    raised = (ctx.inexact, ctx.inexact and tiny, ctx.overflow, ctx.divzero, ctx.invalid)
    return bits_of(float(result)), sum(flag << index for index, flag in enumerate(raised))


def assert_like_mpfr(name, function, cases):
    for operands, other in zip(cases, itertools.cycle(list(MODES)[1:])):
        for rounding in ("nearest_even", other):
            expected = by_mpfr(function, operands, rounding)
            assert outcome(name, operands, rounding) == expected, (operands, rounding)


@pytest.mark.parametrize(
    ("name", "count"), [("add", 2), ("sub", 2), ("mul", 2), ("div", 2), ("sqrt", 1), ("fma", 3)]
)
def test_arithmetic_is_berkeleys(name, count):
    rng, theirs = random.Random(name), getattr(berkeley, "f64_" + name.replace("fma", "mul_add"))
    cases = list(itertools.product([*EDGES, NAN, 0x7FF0000000000001], repeat=count))
    for span in ((0, 2046), (990, 1060), (0, 3), (480, 540), (2040, 2046)):
        cases += [[operand(rng, *span) for _ in range(count)] for _ in range(1000)]
    modes = {"nearest_even": 0, "toward_zero": 1, "down": 2, "up": 3, "nearest_away": 4}
    berkeley.set_tininess_mode(berkeley.TininessMode.AFTER_ROUNDING)
    try:
        for operands in cases:
            rounding = rng.choice(list(modes))
            berkeley.set_rounding_mode(berkeley.RoundingMode(modes[rounding]))
            berkeley.set_exception_flags(0)
            result = theirs(*(berkeley.Float64.from_bytes(a.to_bytes(8, "big")) for a in operands))
            expected = bits_of(struct.unpack(">d", result.to_bytes())[0])
            flags = berkeley.get_exception_flags()
            assert outcome(name, operands, rounding) == (expected, flags), (operands, rounding)
    finally:
        berkeley.set_rounding_mode(berkeley.RoundingMode(0))


@pytest.mark.parametrize("name", [*FUNCTIONS, "rsqrt"])
def test_functions_are_correctly_rounded(name):
    rng = random.Random(name)
    near = [bits_of(s * float(x)) + step for x in LIMITS for s in (1, -1) for step in (-1, 0, 1)]
    drawn = [operand(rng, 1000, 1033) for _ in range(600)] + [operand(rng) for _ in range(60)]
    inputs = [a for a in EDGES + near + drawn if (name, a) != ("rsqrt", 1 << 63)]  # MPFR: +∞
    function = getattr(gmpy2, name.replace("rsqrt", "rec_sqrt"))
    assert_like_mpfr(name, function, [[a] for a in inputs])


def test_pow_is_correctly_rounded():
    rng = random.Random(0)
    cases = list(itertools.product(EDGES, repeat=2))
    cases += [(operand(rng, 1015, 1030) % 2**63, operand(rng, 1010, 1031)) for _ in range(500)]
    cases += [(BINARY64.one + rng.randint(-99, 99), operand(rng, 1060, 1080)) for _ in range(100)]
    cases += [(operand(rng), operand(rng, 1015, 1024)) for _ in range(100)]
    # Exact powers and ties.
    cases += [(bits_of(x), bits_of(n / 2)) for x in (-3.0, 9.0, 2.0**-31) for n in range(-4, 76)]
    cases += [(bits_of(2.0**27 - 1), bits_of(2.0)), (bits_of(2.0), bits_of(-1075.0))]
    assert_like_mpfr("pow", pow, cases)


@pytest.mark.parametrize("name", [*FUNCTIONS, "pow"])
def test_estimates_keep_their_error_bound(name, monkeypatch):
    estimates, bits = [], BINARY64.precision + ziv.SPARE_BITS
    for module in (error_function, exponential, logarithm, power, trigonometric):
        monkeypatch.setattr(module, "round_estimate", lambda f, *_: estimates.append(f(bits)))
    rng, checked = random.Random(name), 0
    for _ in range(600):
        operands = [operand(rng, 1018, 2046 if name in ("log", "sin", "cos") else 1032)]
        if name == "pow":
            operands = [BINARY64.one + rng.randint(-999, 999), operand(rng, 1040, 1074)]
        getattr(sf, name)(*operands, None, BINARY64)
        if estimates:
            value, exponent = estimates.pop()
            with gmpy2.context(precision=bits + 2000):
                truth = getattr(gmpy2, name, pow)(*(gmpy2.mpfr(value_of(a)) for a in operands))
                error = abs(gmpy2.mul_2exp(abs(truth), -exponent) - abs(value))
            assert error < ziv.error_bound(bits), operands
            checked += 1
    assert checked > 200


def test_comparisons_are_pythons():
    for a, b in itertools.product([*EDGES, NAN], repeat=2):
        x, y = value_of(a), value_of(b)
        assert [f(a, b, None, BINARY64) for f in (sf.lt, sf.le, sf.eq)] == [x < y, x <= y, x == y]
        if NAN not in (a, b):
            top = max(a, b, key=lambda bits: (value_of(bits), -(bits >> 63)))
            assert sf.maximum(a, b, None, BINARY64) == top


def test_numbers_and_text_are_rounded_once():
    rng = random.Random(1)
    for bits in [0, 1, (1 << 53) - 2, (1 << 53) - 1, *(operand(rng) % 2**63 for _ in range(200))]:
        tie = (Fraction(value_of(bits)) + Fraction(value_of(bits + 1))) / 2
        digits = str(int(tie * 10**1100))
        assert sf.from_number(tie, None, BINARY64) == bits + bits % 2
        for text in (f"{digits}e-1100", f"{digits}1e-1101", repr(value_of(bits))):
            assert sf.parse(text, None, BINARY64) == bits_of(float(text))
    for number in ("1e309", "-1e-400", "-inf", "nan", 2**63 + 2**10 + 1, 0.1):
        assert sf.from_number(number, None, BINARY64) == bits_of(float(number))


def test_unit_roots():
    for k, n in [(i, size) for size in (1, 5, 12, 64, 77) for i in range(size)]:
        with gmpy2.context(precision=300):
            truth = gmpy2.sin_cos(2 * gmpy2.const_pi() * k / n)[::-1]
        expected = tuple(bits_of(float(x)) if abs(x) > 1e-50 else 0 for x in truth)
        assert trigonometric.unit_root(k, n, BINARY64) == expected
