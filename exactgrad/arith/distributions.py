"""Samplers, and the derivatives of samples by their parameters. They are meant for binary64.

`uniform(n)` gives the next n draws, strictly between 0 and 1. A rejection sampler goes in rounds,
each of which draws again for the elements that are still open, in their order.
"""

from collections.abc import Callable
from math import isqrt
from typing import TypeAlias

import numpy as np

from exactgrad.arith.elementary import log1p
from exactgrad.arith.gamma import digamma, lgamma
from exactgrad.arith.representation import holds
from exactgrad.arith.rounding import floor
from exactgrad.arith.series import PI
from exactgrad.backends.arrays import Array, to_host
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Formula, Scalar, cos, exp, is_nan, log, select, sin, sqrt
from exactgrad.errors import NotCoveredError

Uniform: TypeAlias = Callable[[int], Array]

LARGEST_CONCENTRATION = 10**8  # for derivatives, whose series grow with its root
LARGEST_COUNT = 10**12  # past it, binary64 no longer resolves the test of a candidate
_SMALL_MEAN = 10  # below it, counts are found by inversion


def normal(u: Scalar, v: Scalar) -> Scalar:
    return sqrt(-2 * log(u)) * cos(2 * PI * v)


def cauchy(u: Scalar, median: Scalar, scale: Scalar) -> Scalar:
    angle = PI * (u - "0.5")
    return median + scale * (sin(angle) / cos(angle))


def geometric(u: Scalar, p: Scalar) -> Scalar:
    """The number of the first success."""
    return 1 + floor(log(u) / log1p(-p))


def _by_rejection(
    be: Backend, uniform: Uniform, candidate: Formula, draws: int, *parameters: Array
) -> Array:
    """`candidate(*draws, *parameters)` is a sample, or NaN if it is rejected."""
    samples, left = be.zeros(parameters[0].shape), np.arange(parameters[0].size)
    while left.size:
        operands = [uniform(left.size) for _ in range(draws)]
        found = be.map(candidate, *operands, *(be.take(x, left) for x in parameters))
        samples, left = be.put(samples, left, found), left[holds(be, is_nan, found)]
    return samples


def _gamma_candidate(u: Scalar, v: Scalar, w: Scalar, a: Scalar) -> Scalar:
    """Marsaglia and Tsang's, for a ≥ 1."""
    d, z = (3 * a - 1) / 3, normal(u, v)
    root = 1 + z / sqrt(9 * d)
    cube = (root * root) * root
    return select(log(w) < (z * z) / 2 + d * ((1 - cube) + log(cube)), d * cube, "nan")


def log_gamma_samples(be: Backend, uniform: Uniform, a: Array) -> Array:
    """The logarithms of samples for a row of concentrations. The samples may underflow."""
    raised = be.map(lambda a: select(a < 1, a + 1, a), a)
    samples = _by_rejection(be, uniform, _gamma_candidate, 3, raised)
    return be.map(
        lambda x, u, a: log(x) + select(a < 1, log(u) / a, 0), samples, uniform(a.size), a
    )


def _by_inversion(be: Backend, u: Array, first: Array, above: Array, falling: Array) -> Array:
    """For counts with P(0) = first and P(k) / P(k − 1) = (above − falling · k) / k."""
    count, mass, k = be.zeros(u.shape), first, 0
    while holds(be, _is_beyond, u, mass).any():
        k += 1
        count, u, mass = be.map(_next_count, count, u, mass, above, falling, k)
    return count


def _is_beyond(u: Scalar, mass: Scalar) -> Scalar:
    return (u > mass) & (mass > "1e-30")  # rounding may leave the masses' sum short of u


def _next_count(
    count: Scalar, u: Scalar, mass: Scalar, above: Scalar, falling: Scalar, k: Scalar
) -> tuple[Scalar, ...]:
    goes_on = _is_beyond(u, mass)
    return select(goes_on, k, count), u - mass, select(goes_on, mass * (above / k - falling), 0)


def _poisson_candidate(u: Scalar, v: Scalar, rate: Scalar) -> Scalar:
    """Hörmann's transformed rejection, PTRS."""
    b = "0.931" + "2.53" * sqrt(rate)
    a, edge = "0.02483" * b - "0.059", "0.5" - abs(u - "0.5")
    k = floor((2 * a / edge + b) * (u - "0.5") + rate + "0.43")
    height = v * ("1.1239" + "1.1328" / (b - "3.4")) / (a / (edge * edge) + b)
    return select((k >= 0) & (log(height) <= (k * log(rate) - rate) - lgamma(k + 1)), k, "nan")


def poisson_samples(be: Backend, uniform: Uniform, rate: Array) -> Array:
    is_small = holds(be, lambda rate: rate < _SMALL_MEAN, rate)
    small, large = np.flatnonzero(is_small), np.flatnonzero(~is_small)
    own = be.take(rate, small)
    few = _by_inversion(be, uniform(small.size), be.map(lambda x: exp(-x), own), own, be.zero)
    many = _by_rejection(be, uniform, _poisson_candidate, 2, be.take(rate, large))
    return be.put(be.put(rate, small, few), large, many)


def _binomial_candidate(u: Scalar, v: Scalar, n: Scalar, p: Scalar) -> Scalar:
    """Hörmann's BTRS, for p ≤ 1/2."""
    spread, mode = sqrt(n * p * (1 - p)), floor((n + 1) * p)
    b = "1.15" + "2.53" * spread
    a, edge = "0.0248" * b + "0.01" * p - "0.0873", "0.5" - abs(u - "0.5")
    k = floor((2 * a / edge + b) * (u - "0.5") + n * p + "0.5")
    height = v * ("2.83" + "5.1" / b) * spread / (a / (edge * edge) + b)
    ways = (lgamma(mode + 1) - lgamma(k + 1)) + (lgamma(n - mode + 1) - lgamma(n - k + 1))
    is_under = log(height) <= ways + (k - mode) * log(p / (1 - p))
    return select((k >= 0) & (k <= n) & is_under, k, "nan")


def _binomial_masses(n: Scalar, p: Scalar) -> tuple[Scalar, ...]:
    odds = p / (1 - p)
    return exp(n * log1p(-p)), (n + 1) * odds, odds


def binomial_samples(be: Backend, uniform: Uniform, n: Array, p: Array) -> Array:
    """Counts the rarer outcome."""
    rarer = be.map(lambda p: select(p > "0.5", 1 - p, p), p)
    is_small = holds(be, lambda n, p: n * p < _SMALL_MEAN, n, rarer)
    small, large = np.flatnonzero(is_small), np.flatnonzero(~is_small)
    masses = be.map(_binomial_masses, be.take(n, small), be.take(rarer, small))
    few = _by_inversion(be, uniform(small.size), *masses)
    many = _by_rejection(
        be, uniform, _binomial_candidate, 2, be.take(n, large), be.take(rarer, large)
    )
    k = be.put(be.put(n, small, few), large, many)
    return be.map(lambda k, n, p: select(p > "0.5", n - k, k), k, n, p)


# A sample x moves with its parameter so that the distribution function F stays put:
# dx = −∂F / density. F is a continued fraction, which is evaluated with its own derivative.


def _depth(be: Backend, concentrations: Array) -> int:
    finite = be.map(lambda a: select(abs(a) < "inf", abs(a), 0), concentrations)
    largest = int(to_host(be.max(be.concat([finite.reshape(-1), be.zeros((1,))], 0))))
    if largest > LARGEST_CONCENTRATION:
        raise NotCoveredError(f"its concentration is above {LARGEST_CONCENTRATION:,}")
    return 100 + 9 * isqrt(largest)


def _gamma_step(f: Scalar, df: Scalar, a: Scalar, x: Scalar, k: Scalar) -> tuple[Scalar, Scalar]:
    """One level of the lower tail's series, or of the upper tail's continued fraction."""
    ratio, quotient = x / (a + k), k * (a - k) / f
    is_low = x < a + 1
    return (
        select(is_low, 1 + ratio * f, (x - a) + (2 * k - 1) + quotient),
        select(is_low, ratio * (df - f / (a + k)), (k - quotient * df) / f - 1),
    )


def _gamma_slope(f: Scalar, df: Scalar, a: Scalar, x: Scalar) -> Scalar:
    is_low = x < a + 1
    gap = log(x) - digamma(select(is_low, a + 1, a))
    return select(x == 0, 0, select(is_low, -(x / a) * (f * gap + df), (x / f) * (gap - df / f)))


def _gamma_fraction(be: Backend, a: Array, x: Array) -> tuple[Array, Array]:
    f, df = be.map(lambda x: 1 + x, x), be.zero
    for k in range(_depth(be, a), 0, -1):
        f, df = be.map(_gamma_step, f, df, a, x, k)
    return f, df


def gamma_sample_backward(be: Backend, a: Array, x: Array) -> Array:
    return be.map(_gamma_slope, *_gamma_fraction(be, a, x), a, x)


def _gamma_tail(f: Scalar, a: Scalar, x: Scalar, is_upper: Scalar) -> Scalar:
    is_low = (x < a + 1) & (a > 0)
    weight = exp((a * log(x) - x) - lgamma(select(is_low, a + 1, a)))
    near = select(is_low, weight * f, weight / f)
    near = select((a == 0) | (a == "inf") | (x == "inf"), 0, near)
    is_defined = (a >= 0) & (x >= 0) & ~((a == x) & ((a == 0) | (a == "inf")))
    tail = select(select(is_low, 0, 1) == is_upper, near, 1 - near)
    return select(is_defined, tail, "nan")


def gamma_tail(be: Backend, a: Array, x: Array, is_upper: bool) -> Array:
    """The regularised incomplete gamma function: the chance of a sample below x, or above it."""
    return be.map(_gamma_tail, _gamma_fraction(be, a, x)[0], a, x, int(is_upper))


def _is_low(x: Scalar, a: Scalar, total: Scalar) -> Scalar:
    return x * (total + 2) < a + 1


def _beta_step(
    f: Scalar, df: Scalar, x: Scalar, a: Scalar, total: Scalar, m: Scalar
) -> tuple[Scalar, Scalar]:
    """Two levels of the nearer tail's fraction. In the upper one, the parameters change places."""
    is_low, b = _is_low(x, a, total), total - a
    p, q, y = select(is_low, a, b), select(is_low, b, a), select(is_low, x, 1 - x)
    s = p + 2 * m
    share = (m + 1) * y / ((s + 1) * (s + 2))
    even = share * (q - (m + 1))
    d_even = select(is_low, -even * (1 / (s + 1) + 1 / (s + 2)), share)
    odd = -((p + m) * (total + m)) * y / (s * (s + 1))
    d_odd = odd * (1 / (total + m) + select(is_low, (1 / (p + m) - 1 / s) - 1 / (s + 1), 0))
    for term, slope in ((even, d_even), (odd, d_odd)):
        f, df = 1 + term / f, (slope - term * (df / f)) / f
    return f, df


def _beta_slope(f: Scalar, df: Scalar, x: Scalar, a: Scalar, total: Scalar) -> Scalar:
    is_low = _is_low(x, a, total)
    gap = (log(x) + (digamma(total) - digamma(select(is_low, a + 1, a)))) - df / f
    # A concentration that rounding has lost in the total leaves x = 1, and nothing to move.
    return select((x == 0) | (total == a), 0, x * gap / (f * select(is_low, -a, total - a)))


def dirichlet_sample_backward(be: Backend, x: Array, a: Array, total: Array) -> Array:
    """dx / da of the marginal beta distribution, over 1 − x."""
    f, df = be.constant(1), be.zero
    for m in range(_depth(be, total), -1, -1):
        f, df = be.map(_beta_step, f, df, x, a, total, m)
    return be.map(_beta_slope, f, df, x, a, total)
