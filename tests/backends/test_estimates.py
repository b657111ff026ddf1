"""The elementary functions against MPFR: results, stated error bounds and rates of doubt."""

import re
from fractions import Fraction
from functools import cache, partial
from math import pi

import gmpy2
import numpy as np
import pytest

from exactgrad.backends import estimates, formula
from exactgrad.backends.arrays import nearest_float
from exactgrad.backends.estimates import error_function, exponential, logarithm, trigonometric
from exactgrad.backends.estimates.polynomials import ONE, economised
from exactgrad.backends.estimates.power import POWER_ERROR, magnitude_estimate
from exactgrad.backends.estimates.rounding import UNIT
from exactgrad.backends.numpy import formulas
from exactgrad.backends.program import Program, Recorder
from exactgrad.backends.selection import current_backend
from exactgrad.backends.trace import trace
from support import floats
from support.floats import SPECIALS, assert_same_bits, from_bits

UNARY = ("exp", "log", "sin", "cos", "tanh", "erf")
NAMES = (*UNARY, "power", "fma")
MPFR = {name: getattr(gmpy2, name) for name in (*UNARY, "fma")} | {"power": pow}

# From a search of a few binades for inputs at which the estimate alone rounds the wrong way.
CLOSE_CALLS = {
    "exp": [0xC0382E72, 0xC0CB5A44, 0xC145C789],
    "log": [0x41E3B2AF, 0x44BC4360],
    "sin": [0x45A8ABB3, 0x47B6F08F, 0x4A987933],
    "cos": [0x6094669A, 0x60E81EEF, 0x6115CB11],
    "tanh": [0x3D7C3055, 0x3DEE483B, 0x3EF6AFEE],
    "erf": [0x3E1FCC60, 0x3E2F129D],
}
# Where a result overflows, turns subnormal, vanishes or saturates, or the reduction changes step.
THRESHOLDS = {
    "exp": [88.72284, 89, -87.33655, -103.27893, -103.97208, -105, 0.34657, 2**-24, -(2**-25)],
    "log": [1, 0.5**0.5, 2**0.5, 2, 2**-126],
    "sin": [pi / 2, pi, 2**-12, 2**23, 2**24],
    "cos": [pi / 2, pi, 2**-12, 2**23, 2**24],
    "tanh": [0.17329, 0.51986, 9.01091, 10, 2**-12],
    "erf": [3.91921, 4, 8**0.5, 2**-126],
}


def nearest_multiples_of_half_pi():
    """For each binade from 1 up, the x = M · 2ʲ with M < 2²⁴ that is nearest to one, and its |f|.

    No M brings M · α nearer to an integer than α's last convergent with a denominator below 2²⁴.
    """
    with gmpy2.context(precision=400):
        half_pi = Fraction(*map(int, (gmpy2.const_pi() / 2).as_integer_ratio()))
    for j in range(-23, 105):
        alpha = Fraction(2) ** j / half_pi
        before, denominator, rest = 0, 1, 1 / (alpha % 1)
        while (following := rest // 1 * denominator + before) < 2**24:
            before, denominator, rest = denominator, following, 1 / (rest % 1)
        turns = denominator * alpha
        yield denominator * 2.0**j, abs(turns - round(turns)) / 2


def neighbours(values, reach):
    bits = np.array(values, np.float32).view(np.uint32).astype(np.int64)
    return from_bits((bits[:, None] + np.arange(-reach, reach + 1)).ravel())


def unary_inputs(name, rng, count):
    near = [neighbours(THRESHOLDS[name], 20), from_bits(CLOSE_CALLS[name])]
    if name in ("sin", "cos"):
        worst = [x for x, _ in nearest_multiples_of_half_pi()]
        near.append(neighbours(worst + [2 * x for x in worst if x < 2**127], 1))
    kinds = (floats.any_bits, floats.moderate, partial(floats.in_binades, low=-2, high=7))
    drawn = [kind(rng, count // 3) for kind in kinds]
    return [np.concatenate([SPECIALS, floats.tiny(rng, 50), *drawn, *near, -np.concatenate(near)])]


def power_inputs(rng, count):
    bases = np.abs(np.r_[floats.in_binades(rng, count // 2, -127, 128), neighbours([1], 200)])
    bases = bases[bases != 1]
    in_range = rng.uniform(-104, 89, len(bases)) / np.log(bases.astype(np.float64))
    whole = rng.integers(-9, 10, count // 4)
    # Powers of short numbers are often exact, or ties.
    short = [*range(255, 300, 2), *range(4095, 4130, 2), 29, 31, 63, 65, 66049, 2, -2, 2**-75, -1]
    exponents = [2, 3, 4, 5, 0.5, 1.5, -1, -149, -150, 2**23 + 1, 2**24 - 1, 2**24 + 2, 1e30]
    pairs = [
        np.meshgrid(SPECIALS, SPECIALS),
        np.meshgrid(short, exponents),
        (bases, in_range),
        (floats.moderate(rng, len(whole)), whole),
    ]
    return [
        np.concatenate([x.astype(np.float32).ravel() for x in xs])
        for xs in zip(*pairs, strict=True)
    ]


def fma_inputs(rng, count):
    a, b = floats.moderate(rng, (2, count // 4))
    # The product of two odd 13-bit numbers is often a tie, which a far smaller addend breaks.
    odd = (2 * rng.integers(2048, 2896, (2, count // 4)) + 1).astype(np.float32)
    triples = [
        floats.special(rng, (3, count // 4)),
        floats.any_bits(rng, (3, count // 4)),
        (a, b, -(a * b)),
        (*odd, floats.in_binades(rng, count // 4, -60, -20)),
        (*odd, floats.zeros(rng, count // 4)),
    ]
    return [np.concatenate(column) for column in zip(*triples, strict=True)]


@cache
def inputs(name, count=3000):
    draw = {"power": power_inputs, "fma": fma_inputs}.get(name, partial(unary_inputs, name))
    return draw(np.random.default_rng(count), count)


def by_mpfr(name, operands, context):
    with np.errstate(invalid="ignore"), context:
        rows = zip(*(x.tolist() for x in operands), strict=True)
        return [MPFR[name](*map(gmpy2.mpfr, row)) for row in rows]


@cache
def correctly_rounded(name):
    return np.array([float(y) for y in by_mpfr(name, inputs(name), gmpy2.ieee(32))], np.float32)


def unsettled(name, *operands):
    """The estimate's own rounding, and where it is in doubt."""
    program = trace(getattr(formula, name), len(operands))
    with np.errstate(all="ignore"):
        values = formulas.run(program, operands)
    return values[program.results[0]], values[program.doubt]


@pytest.mark.parametrize("name", NAMES)
def test_correctly_rounded(backend, name):
    results = current_backend().map(getattr(formula, name), *inputs(name))
    assert_same_bits(results, correctly_rounded(name), *inputs(name))


@pytest.mark.parametrize("name", NAMES)
def test_the_inputs_include_some_that_only_the_fallback_gets_right(name):
    results, doubts = unsettled(name, *inputs(name))
    wrong = floats.bits_of(results) != floats.bits_of(correctly_rounded(name))
    assert wrong.any()
    assert doubts[wrong].all()


@pytest.mark.parametrize("name", NAMES)
def test_doubt_is_rare(name):
    rng, arity = np.random.default_rng(0), len(inputs(name))
    for kind in (floats.any_bits, floats.moderate, floats.tiny, floats.zeros):
        assert unsettled(name, *kind(rng, (arity, 50_000)))[1].sum() <= 3


@pytest.mark.parametrize("exponent", [2, 3, 4, 1, -1, 0.5, -0.5])
def test_common_powers_of_whole_numbers_are_not_in_doubt(exponent):
    bases = np.arange(-4096, 4097, dtype=np.float32)
    assert not unsettled("power", bases, np.full_like(bases, exponent))[1].any()


# The estimate, the function whose docstring states its bound, and the error that `rounded` is told.
BOUNDS = {
    "exp": (exponential.exp_estimate, exponential.exp_in_range, exponential.EXP_ERROR),
    "tanh": (exponential.tanh_estimate, exponential.tanh_estimate, exponential.TANH_ERROR),
    "log": (logarithm.log_estimate, logarithm.log_estimate, logarithm.LOG_ERROR),
    "erf": (error_function.erf_estimate, error_function.erf_estimate, error_function.ERF_ERROR),
    "sin": (trigonometric.sine_estimate, trigonometric.sine_estimate, trigonometric.SINE_ERROR),
    "cos": (
        partial(trigonometric.sine_estimate, quarter_turn=True),
        trigonometric.sine_estimate,
        trigonometric.SINE_ERROR,
    ),
    "power": (magnitude_estimate, magnitude_estimate, POWER_ERROR),
}


def unclamped(name, x, *rest):
    if name == "power":
        exponent = rest[0].astype(np.float64) * np.log(np.abs(x).astype(np.float64))
        return (x > 0) & (exponent > -105) & (exponent < 89)
    low, high = {"exp": (-105, 89), "tanh": (-10, 10), "erf": (-4, 4)}.get(name, (-np.inf, np.inf))
    return (x != 0) & (x > low) & (x < high) & ((x > 0) & (x != 1) | (name != "log"))


def worst_error(name, operands):
    """The largest relative error of the float64 estimate, in units of 2⁻⁵³."""
    recorder = Recorder(estimates.EXPANSIONS)
    arguments = [recorder.emit("input", "f32", detail=n) for n in range(len(operands))]
    position = BOUNDS[name][0](*arguments).position
    program = Program(len(operands), tuple(recorder.positions), (position,), None)
    with np.errstate(all="ignore"):
        kept = unclamped(name, *operands)
        operands = [x[kept] for x in operands]
        found = formulas.run(program, operands)[position].tolist()
    truths = by_mpfr(name, operands, gmpy2.context(precision=100))
    with gmpy2.context(precision=100):
        errors = [float(abs(y / truth - 1)) for y, truth in zip(found, truths, strict=True)]
    return np.max(errors) * 2**53


def fused_mul_add(a, b, c):
    with gmpy2.ieee(64):
        return np.frompyfunc(gmpy2.fma, 3, 1)(a, b, c).astype(np.float64)


@pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
@pytest.mark.parametrize("name", BOUNDS)
def test_the_stated_error_bound_holds(monkeypatch, name, fused):
    if fused:
        monkeypatch.setitem(formulas._CALLS, "mul_add", fused_mul_add)
    _, documented, allowed = BOUNDS[name]
    stated = Fraction(re.search(r"within ([\d.]+)u", documented.__doc__)[1])
    assert 0.5 < worst_error(name, inputs(name, 6000)) <= stated <= allowed / UNIT - 2


def test_no_argument_comes_too_near_a_multiple_of_half_pi():
    x, distance = min(nearest_multiples_of_half_pi(), key=lambda case: case[1])
    assert 2**-31 < distance < 2**-30
    with gmpy2.context(precision=100):
        smallest = min(abs(gmpy2.sin(x)), abs(gmpy2.cos(x)))
    assert float(smallest) == pytest.approx(pi * distance, rel=1e-9, abs=0)


def test_economising_drops_terms_and_stays_within_its_tolerance():
    series, tolerance = [ONE >> n for n in range(40)], Fraction(1, 2**30)
    polynomial = economised(series, Fraction(-1, 2), Fraction(1), tolerance)
    assert len(polynomial) < 18
    for v in (Fraction(n, 64) for n in range(-32, 65)):
        value = sum(Fraction(c) * v**n for n, c in enumerate(polynomial))
        assert abs(value - sum((v / 2) ** n for n in range(40))) <= tolerance


def test_binary64_constants_are_rounded_as_python_rounds_them():
    rng = np.random.default_rng(0)
    ratios = [Fraction(int(a), int(b)) for a, b in rng.integers(-(2**62), 2**62, (200, 2))]
    ties = [2**53 + 1, 2**53 + 3, 2**53 + 1 + Fraction(1, 3**50), Fraction(3, 2**1075), 0]
    for number in ratios + ties:
        assert nearest_float(number) == float(number)
