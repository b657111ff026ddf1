"""Correctly rounded one-argument functions that share no code with exactgrad's own.

The platform's float64 library gives an estimate, which is trusted only to within `MARGIN`: a
thousand of its last places. Wherever that leaves the rounding open, mpmath decides.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import mpmath
import numpy as np
from numpy.typing import NDArray

from exactgrad.backends import fpstate
from exactgrad.backends.arrays import Bits, Floats, canonical_bits
from exactgrad.errors import FloatingPointStateError

_Doubles: TypeAlias = NDArray[np.float64]
# The results, and which of them were close calls.
_Rounded: TypeAlias = tuple[Floats, NDArray[np.bool_]]

MARGIN = 2.0**-42
_PRECISION = 300
_CACHED_ELEMENTS = 1 << 15


def right_results(name: str, inputs: Bits) -> tuple[Bits, NDArray[np.bool_]]:
    """The bits for a row of inputs, and which were close calls."""
    if fault := fpstate.fault():
        raise FloatingPointStateError(f"the oracle cannot be exact: {fault}")
    bits, is_close = np.empty_like(inputs), np.empty(inputs.shape, bool)
    with np.errstate(all="ignore"):
        for first in range(0, len(inputs), _CACHED_ELEMENTS):
            part = slice(first, first + _CACHED_ELEMENTS)
            results, is_close[part] = _FUNCTIONS[name](inputs[part].view(np.float32))
            bits[part] = canonical_bits(results)
    return bits, is_close


def _erf(x: _Doubles) -> _Doubles:
    # Python's erf is slow. Outside this range two terms, or none, are right to 2⁻⁵³.
    size = np.abs(x)
    y = np.where(size >= 6, np.sign(x), x * (2 / math.sqrt(math.pi)) * (1 - x * x / 3))
    needed = (size > 2.0**-14) & (size < 6)
    y[needed] = list(map(math.erf, x[needed].tolist()))
    return y


def _rounded(estimate: Callable[[_Doubles], _Doubles], exact: Any, x: Floats) -> _Rounded:
    y = estimate(x.astype(np.float64))
    inner, outer = ((y * factor).astype(np.float32) for factor in (1 - MARGIN, 1 + MARGIN))
    is_close = (inner.view(np.uint32) != outer.view(np.uint32)) & ~np.isnan(y)
    close = np.flatnonzero(is_close)
    # Inside a formula, millions of inputs may lead to one close call. The first stands for all.
    for at in close[np.unique(x[close], return_index=True)[1]]:
        same = close[x[close] == x[at]]
        is_close[same[1:]] = False
        if _is_beyond_midpoint(exact, float(x[at]), float(inner[at]), float(outer[at])):
            inner[same] = outer[at]
    return inner, is_close


def _is_beyond_midpoint(exact: Any, x: float, inner: float, outer: float) -> bool:
    """No result of these functions is a tie. ∞ takes the place of 2¹²⁸."""
    with mpmath.workprec(_PRECISION):
        midpoint = (mpmath.mpf(abs(inner)) + min(abs(outer), 2.0**128)) / 2
        return bool(abs(exact(mpmath.mpf(x))) > midpoint)


def _by_bits(change: Callable[[Bits], Bits], x: Floats) -> _Rounded:
    return change(x.view(np.uint32)).view(np.float32), np.zeros(x.shape, bool)


def _relu(bits: Bits) -> Bits:
    return np.where((bits >= 0x80000000) & (bits <= 0xFF800000), np.uint32(0), bits)


def _narrowed(x: _Doubles) -> _Doubles:
    """Rounding one sum, product or quotient of binary32 numbers twice does no harm."""
    return x.astype(np.float32).astype(np.float64)


def _sigmoid(x: Floats) -> _Rounded:
    e, is_close = _rounded(np.exp, mpmath.exp, -x)
    return (1 / _narrowed(1 + e.astype(np.float64))).astype(np.float32), is_close


def _silu(x: Floats) -> _Rounded:
    sigma, is_close = _sigmoid(x)
    return (x.astype(np.float64) * sigma).astype(np.float32), is_close


def _log1p(x: Floats) -> _Rounded:
    wide = x.astype(np.float64)
    u = _narrowed(1 + wide)
    log, is_close = _rounded(np.log, mpmath.log, u.astype(np.float32))
    y = (log * _narrowed(wide / _narrowed(u - 1))).astype(np.float32)
    return np.where((u == 1) | (wide == np.inf), x, y), is_close


def _expm1(x: Floats) -> _Rounded:
    wide, (e, is_close) = x.astype(np.float64), _rounded(np.exp, mpmath.exp, x)
    log, is_log_close = _rounded(np.log, mpmath.log, e)
    less = _narrowed(e.astype(np.float64) - 1)
    y = np.where(np.abs(wide) < 1, less * _narrowed(wide / log), less).astype(np.float32)
    return np.where(less == 0, x, y), is_close | is_log_close


def _softplus(x: Floats) -> _Rounded:
    e, is_close = _rounded(np.exp, mpmath.exp, x)
    y, is_log_close = _log1p(e)
    return np.where(x > 20, x, y), is_close | is_log_close


def _gelu(x: Floats) -> _Rounded:
    scaled = x.astype(np.float64) * float(np.float32(math.sqrt(0.5)))
    erf, is_close = _rounded(_erf, mpmath.erf, scaled.astype(np.float32))
    return _gated(x, erf), is_close


def _tanh_gelu(x: Floats) -> _Rounded:
    wide = x.astype(np.float64)
    cubic = _narrowed(float(np.float32(0.044715)) * _narrowed(_narrowed(wide * wide) * wide))
    scaled = float(np.float32(math.sqrt(2 / math.pi))) * _narrowed(wide + cubic)
    tanh, is_close = _rounded(np.tanh, mpmath.tanh, scaled.astype(np.float32))
    return _gated(x, tanh), is_close


def _gated(x: Floats, step: Floats) -> Floats:
    """x times a step that goes from −1 to 1, moved to go from 0 to 1."""
    gate = _narrowed(_narrowed(1 + step.astype(np.float64)) / 2)
    return (x.astype(np.float64) * gate).astype(np.float32)


_FUNCTIONS: dict[str, Callable[[Floats], _Rounded]] = {
    "neg": partial(_by_bits, lambda bits: bits ^ np.uint32(0x80000000)),
    "abs": partial(_by_bits, lambda bits: bits & np.uint32(0x7FFFFFFF)),
    "relu": partial(_by_bits, _relu),
    **{
        name: partial(_rounded, getattr(np, name), getattr(mpmath, name))
        for name in ("sqrt", "exp", "log", "sin", "cos", "tanh")
    },
    "erf": partial(_rounded, _erf, mpmath.erf),
    "sigmoid": _sigmoid,
    "silu": _silu,
    "log1p": _log1p,
    "expm1": _expm1,
    "softplus": _softplus,
    "gelu": _gelu,
    "gelu_tanh": _tanh_gelu,
}
NAMES = tuple(_FUNCTIONS)
