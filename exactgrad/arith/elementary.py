"""The elementary functions' backward rules, and the functions that are built from them."""

from exactgrad.arith.rounding import nearest
from exactgrad.backends.arrays import Array
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import (
    Formula,
    Number,
    Scalar,
    cos,
    exp,
    is_nan,
    log,
    power,
    select,
    sin,
    sqrt,
)

# With the digits that high precision needs.
_TWO_OVER_ROOT_PI = "1.12837916709551257389615890312154517168810125865799771368817"
_LOG_OF_TWO = "0.69314718055994530941723212145817656807550013436025525412068"
_LOG_OF_TEN = "2.30258509299404568401799145468436420760110148862877297603333"


def tanh_backward(g: Scalar, y: Scalar) -> Scalar:
    """Near ±1 one factor is exact, where 1 − y · y would cancel a rounded square."""
    return g * ((1 - y) * (1 + y))


def erf_backward(g: Scalar, x: Scalar) -> Scalar:
    return g * (_TWO_OVER_ROOT_PI * exp(-(x * x)))


def pow_backward_base(g: Scalar, a: Scalar, b: Scalar) -> Scalar:
    """At b = 0 the term is a zero unless it is NaN, and it keeps its slope along b."""
    term = g * (b * power(a, b - 1))
    return select((b == 0) & is_nan(term), 0, term)


def pow_backward_exponent(g: Scalar, a: Scalar, b: Scalar, y: Scalar) -> Scalar:
    return select((a == 0) & (b >= 0), 0, g * (y * log(a)))


def rsqrt(x: Scalar) -> Scalar:
    return 1 / sqrt(x)


# The first three are the correctly rounded power, sooner. PyTorch too takes the roots for these.
_POWERS: dict[Number, Formula] = {
    1: lambda x: x,
    2: lambda x: x * x,
    -1: lambda x: 1 / x,
    0.5: sqrt,
    -0.5: rsqrt,
}


def power_of_number(be: Backend, x: Array, exponent: Number) -> Array:
    shortcut = _POWERS.get(exponent)
    return be.map(shortcut, x) if shortcut else be.map(power, x, exponent)


def log2(x: Scalar) -> Scalar:
    return log(x) / _LOG_OF_TWO


def log10(x: Scalar) -> Scalar:
    return log(x) / _LOG_OF_TEN


def _exact_at_powers(x: Scalar, y: Scalar, base: int) -> Scalar:
    """A logarithm y within 2 ULP of a whole k is put on the side of k that x is on of baseᵏ."""
    k = nearest(y)
    p = power(base, k)
    is_astray = ((x <= p) & (y > k)) | ((x >= p) & (y < k))
    return select(is_astray & (k + (y - k) / 4 == k), k, y)


def _exact_log2(x: Scalar) -> Scalar:
    return _exact_at_powers(x, log2(x), 2)


def _exact_log10(x: Scalar) -> Scalar:
    return _exact_at_powers(x, log10(x), 10)


def logarithm(be: Backend, x: Array, base: int) -> Array:
    """To the base 2 or 10."""
    plain, exact = (log2, _exact_log2) if base == 2 else (log10, _exact_log10)
    return be.map(plain if be.numerics == 1 else exact, x)


def log1p(x: Scalar) -> Scalar:
    """The quotient makes up for what rounding 1 + x lost."""
    u = 1 + x
    return select((u == 1) | (x == "inf"), x, log(u) * (x / (u - 1)))


def log1p_backward(g: Scalar, x: Scalar) -> Scalar:
    return g / (1 + x)


def expm1(x: Scalar) -> Scalar:
    u = exp(x)
    return select(u == 1, x, select(abs(x) < 1, (u - 1) * (x / log(u)), u - 1))


def expm1_backward(g: Scalar, x: Scalar) -> Scalar:
    """Not from y + 1, which cancels where y is near −1."""
    return g * exp(x)


def logaddexp(a: Scalar, b: Scalar) -> Scalar:
    gap = select(a == b, 0, abs(a - b))  # no ∞ − ∞
    return select(a < b, b, a) + log1p(exp(-gap))


def xlogy(x: Scalar, y: Scalar) -> Scalar:
    return select((x == 0) & ~is_nan(y), 0, x * log(y))


def logaddexp2(a: Scalar, b: Scalar) -> Scalar:
    gap = select(a == b, 0, abs(a - b))
    return select(a < b, b, a) + log1p(power(2, -gap)) / _LOG_OF_TWO


def xlog1py(x: Scalar, y: Scalar) -> Scalar:
    return select((x == 0) & ~is_nan(y), 0, x * log1p(y))


def entropy(x: Scalar) -> Scalar:
    return select(x < 0, "-inf", select(x == 0, 0, -(x * log(x))))


def tan(x: Scalar) -> Scalar:
    return sin(x) / cos(x)


def lerp(a: Scalar, b: Scalar, w: Scalar) -> Scalar:
    """From the nearer end, so that both ends are met exactly."""
    return select(abs(w) < "0.5", a + w * (b - a), b - (b - a) * (1 - w))
