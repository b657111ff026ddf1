"""The logarithm of the gamma function, and its derivatives."""

from fractions import Fraction
from functools import cache
from math import comb

from exactgrad.arith.elementary import log1p
from exactgrad.arith.rounding import nearest
from exactgrad.arith.series import LOG_PI, LOG_TWO, PI, bernoulli, pieces, polynomial
from exactgrad.backends.arrays import Array
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Formula, Scalar, log, select, sin

_FAR = 10  # from here on the asymptotic series serve
_EULER = Fraction("0.57721566490153286060651209008240243104215933593992")
_DIGAMMA_ZERO = Fraction("1.46163214496836234126265954232572132846819620400644")


def _tail_series(n: int) -> list[Fraction]:
    """Euler and Maclaurin's n · xⁿ · Σ (x + k)^−(n + 1) − 1 − n / 2x, in powers of 1 / x²."""
    return [bernoulli(2 * j) * comb(n + 2 * j - 1, 2 * j) for j in range(1, 11)]


@cache
def _taylor_series() -> list[Fraction]:
    """Of lgamma(2 + t) / t: 1 − γ, and then ±(ζ(k) − 1) / k."""
    series, far = [1 - _EULER], Fraction(2 * _FAR)
    for n in range(1, 36):
        rest = sum(c / far ** (2 * j) for j, c in enumerate(_tail_series(n), 1))
        zeta = sum(Fraction(1, k ** (n + 1)) for k in range(2, 2 * _FAR))
        series.append(
            (zeta + (1 + n / (2 * far) + rest) / (n * far**n)) / (n + 1) * (-1) ** (n + 1)
        )
    return series


_STIRLING = [bernoulli(2 * j) / (2 * j * (2 * j - 1)) for j in range(1, 9)]


def _lgamma_near(x: Scalar) -> Scalar:
    """For −1/4 < x < 10: Taylor's series about 2, and the factors that lead from there to x."""
    n = nearest(select(x > 2, x, x + "0.25"))
    t = x - n
    factors = select(n == 0, abs(x + x * x), select(n == 1, x, 1))
    for k in range(1, _FAR - 1):
        factors = select(n >= k + 2, factors * (x - k), factors)
    at_two = t * polynomial(t, _taylor_series())
    return select(n < 2, at_two - log(factors), at_two + log(factors))


def lgamma(x: Scalar) -> Scalar:
    is_reflected = x <= "-0.25"
    a = select(is_reflected, -x, x)
    log_a, u = log(a), 1 / a
    rest = (LOG_TWO + LOG_PI - 1) / 2 + u * polynomial(u * u, _STIRLING)
    y = select(a < _FAR, _lgamma_near(a), (a - "0.5") * (log_a - 1) + rest)
    sine = abs(sin(PI * (x - nearest(x))))
    y = select(is_reflected, -log((a * sine) * (1 / PI)) - y, y)
    return select((abs(x) == "inf") | (is_reflected & (sine == 0)), "inf", y)


def multigammaln(be: Backend, x: Array, p: int) -> Array:
    terms = be.map(lambda x, j: lgamma(x - j / 2), x[..., None], be.exact(range(p)))
    return be.map(lambda a, b: a + b, be.sum(terms), LOG_PI * Fraction(p * (p - 1), 4))


@cache
def _digamma_series() -> list[Fraction]:
    """With A(u) = log(1 / u) − ψ(1 / u) and v = 1 / (x₀ + 10): v · (A(u) − A(v)) / (u − v)."""
    v = 1 / (_DIGAMMA_ZERO + _FAR)
    a = [Fraction(1, 2), *(bernoulli(k) / k for k in range(2, 17))]
    return [sum((c * v**k for k, c in enumerate(a[i:], 1)), Fraction()) for i in range(len(a))]


def digamma(x: Scalar) -> Scalar:
    """About its zero x₀, ψ(x) = (x − x₀) · Σ 1 / ((x + k) · (x₀ + k)), in which nothing cancels."""
    a = d = select(x < 0, 1 - x, x)
    for piece in pieces(_DIGAMMA_ZERO, 4):
        d = d - piece
    y = (d / (a + _FAR)) * polynomial(1 / (a + _FAR), _digamma_series())
    for k in reversed(range(_FAR)):
        y = y + (d * (1 / (_DIGAMMA_ZERO + k))) / (a + k)
    y = y + log1p(d * (1 / (_DIGAMMA_ZERO + _FAR)))
    r = x - nearest(x)
    cotangent = sin(PI * ("0.5" - abs(r))) / sin(PI * r)
    reflected = select(r == 0, "nan", y - PI * cotangent)
    return select(abs(x) < "1e-18", -1 / x, select(x == "inf", x, select(x < 0, reflected, y)))


def _rising_power(x: Scalar, n: int) -> Scalar:
    """n! / x^(n + 1), by factors, so that neither part overflows alone."""
    y = 1 / x
    for k in range(1, n + 1):
        y = y * (k / x)
    return y


def _polygamma_size(x: Scalar, n: int) -> Scalar:
    """n! · Σ (x + k)^−(n + 1), for x above 0."""
    u = 1 / (x + _FAR)
    series = 1 + u * (Fraction(n, 2) + u * polynomial(u * u, _tail_series(n)))
    y = _rising_power(x + _FAR, n - 1) * series
    for k in reversed(range(_FAR)):
        y = y + _rising_power(x + k, n)
    return y


def polygamma(n: int) -> Formula:
    """The n-th derivative of digamma, for n ≥ 1."""

    def formula(x: Scalar) -> Scalar:
        # Below 0: the terms past the nearest pole, those before it, and the pole's own.
        r = x - nearest(x)
        after = _polygamma_size(select(x < 0, 1 + r, x), n)
        before = _polygamma_size(1 - r, n) - _polygamma_size(1 - x, n)
        total = (after + before if n % 2 else after - before) + _rising_power(r, n)
        y = select(x < 0, total, select(x == 0, "inf", after))
        return y if n % 2 else -y

    return formula
