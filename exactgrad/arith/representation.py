"""Signs, exponents and remainders: what is exact on a number's own digits."""

from collections.abc import Callable
from typing import Any

import numpy as np

from exactgrad.arith.rounding import floor, trunc
from exactgrad.backends.arrays import (
    Array,
    Indices,
    canonical_bits,
    floats_from_bits,
    to_host,
)
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Number, Scalar, is_nan, power, select

_FAR = 1 << 12  # a power of two this large or small takes any number out of range


def has_sign_bit(x: Scalar) -> Scalar:
    return (x < 0) | (1 / x < 0)


def copysign(size: Scalar, x: Scalar) -> Scalar:
    """The size must have no sign of its own."""
    return select(has_sign_bit(x), -size, size)


def holds(be: Backend, condition: Callable[..., Scalar], *operands: Array | Number) -> Any:
    """A formula's condition as booleans on the host."""
    return to_host(be.map(lambda *xs: select(condition(*xs), 1, 0), *operands)) != 0


def _split(be: Backend, x: Array) -> tuple[Indices, Indices]:
    """The integers m and e with |x| = m · 2ᵉ, where e is the place of the last bit."""
    fmt = be.format
    bits = canonical_bits(x).astype(np.int64) & fmt.magnitude_mask
    steps = np.maximum((bits >> fmt.fraction_bits) - 1, 0)
    return bits - (steps << fmt.fraction_bits), steps + fmt.min_quantum


def _power_of_two(be: Backend, exponents: Any) -> Array:
    """They must be those of normal numbers."""
    bits = be.format.one + (exponents << be.format.fraction_bits)
    return be.kernels.adopt(floats_from_bits(bits, np.shape(bits), be.format))


def _is_special(x: Scalar) -> Scalar:
    return (x == 0) | (abs(x) == "inf") | is_nan(x)


def frexp(be: Backend, x: Array) -> tuple[Array, Indices]:
    """x as f · 2ᵉ with 0.5 ≤ |f| < 1. Zero, ∞ and NaN stay, with e = 0."""
    digits, place = _split(be, x)
    whole = be.exact(np.maximum(digits, 1))
    length = _split(be, whole)[1] + be.format.precision
    fraction = be.map(
        lambda x, whole, scale: select(_is_special(x), x, copysign(whole * scale, x)),
        x,
        whole,
        _power_of_two(be, -length),
    )
    return fraction, np.where(holds(be, _is_special, x), 0, place + length)


def scaled(be: Backend, x: Array, exponents: Indices) -> Array:
    """x · 2ᵉ, rounded once: the first of the two products is exact."""
    fraction, own = frexp(be, x)
    lowest = be.format.min_quantum - 2
    total = np.clip(own + exponents, lowest, -lowest)
    halves = (_power_of_two(be, half) for half in (total // 2, total - total // 2))
    return be.map(lambda f, a, b: (f * a) * b, fraction, *halves)


def ldexp(be: Backend, x: Array, n: Array) -> Array:
    """x · 2ⁿ, which rounds only once if n is whole."""
    whole = be.map(lambda n: select(abs(n) < _FAR, trunc(n), select(n < 0, -_FAR, _FAR)), n)
    y = scaled(be, x, to_host(whole).astype(np.int64))
    return be.map(lambda x, y, n: select(n - trunc(n) == 0, y, x * power(2, n)), x, y, n)


def fmod(be: Backend, a: Array, b: Array) -> Array:
    """a − b · trunc(a / b), exactly: a long division of the significands, in integers."""
    a, b = be.map(lambda a, b: (a, b), a, b)  # as arrays of one shape
    (rest, high), (divisor, low) = (_split(be, x.reshape(-1)) for x in (a, b))
    divisor, gap = np.maximum(divisor, 1), np.maximum(high - low, 0)
    rest %= divisor
    while (left := np.flatnonzero(gap)).size:
        step = np.minimum(gap[left], 63 - be.format.precision)
        rest[left] = (rest[left] << step) % divisor[left]
        gap[left] -= step
    return be.map(_signed_rest, a, b, scaled(be, be.exact(rest), low).reshape(a.shape))


def _signed_rest(a: Scalar, b: Scalar, size: Scalar) -> Scalar:
    is_defined = (abs(a) < "inf") & (abs(b) > 0)
    return select(is_defined, select(abs(a) < abs(b), a, copysign(size, a)), "nan")


def _wraps(rest: Scalar, b: Scalar) -> Scalar:
    return ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))


def remainder(be: Backend, a: Array, b: Array) -> Array:
    """With the divisor's sign, unless it is zero."""
    return be.map(lambda rest, b: select(_wraps(rest, b), rest + b, rest), fmod(be, a, b), b)


def floor_divide(be: Backend, a: Array, b: Array) -> Array:
    """Python's `//`. The floor of a rounded quotient could be one too high."""
    return be.map(_floored_quotient, a, b, fmod(be, a, b))


def _floored_quotient(a: Scalar, b: Scalar, rest: Scalar) -> Scalar:
    q = (a - rest) / b
    q = select(_wraps(rest, b), q - 1, q)
    whole = select(q - floor(q) > "0.5", floor(q) + 1, floor(q))
    return select(b == 0, a / b, select(q == 0, copysign(abs(q), a / b), whole))
