"""The special functions' errors against mpmath.

    PYTHONPATH=tests python -m support.special_functions POINTS

prints the largest errors for the table in docs/numerics.md.
"""

import sys
from typing import Any, NamedTuple

import mpmath
import numpy as np

from exactgrad.arith import bessel, error_function, gamma, trigonometry
from exactgrad.backends.selection import current_backend

mp = mpmath.mp.clone()
mp.prec = 160
INF = float("inf")


class Function(NamedTuple):
    formula: Any
    truth: Any
    low: float = -INF
    high: float = INF
    hard: tuple = ()  # zeros, poles, and where the formula changes
    floor: float = 0  # a result below this counts in this number's ULP


def _erfcx(x):
    if x > 1e6:
        return (1 - 1 / (2 * x * x) + 3 / (4 * x**4)) / (x * mp.sqrt(mp.pi))
    return mp.exp(x * x) * mp.erfc(x) if x > -30 else mp.inf


def _erfc(x):
    return mp.erfc(max(min(x, 40), -40))


def _log_ndtr(x):
    t = x / mp.sqrt(2)
    return mp.log(_erfcx(-t) / 2) - t * t if x < 0 else mp.log1p(-_erfc(t) / 2)


def _ndtri(p):
    if p > 1e-9:
        return mp.sqrt(2) * mp.erfinv(2 * p - 1)
    return mp.findroot(lambda x: _log_ndtr(x) - mp.log(p), -mp.sqrt(-2 * mp.log(p)))


def _polygamma(n):
    def truth(x):
        if x > 0:
            return mp.psi(n, x)
        c = mp.cospi(x) / mp.sinpi(x)
        s = 1 + c * c
        slopes = c, -s, 2 * c * s, -2 * s * (1 + 3 * c * c), 8 * c * s * (2 + 3 * c * c)
        return (-1) ** n * mp.psi(n, 1 - x) - mp.pi ** (n + 1) * slopes[n]

    return truth


def _lgamma(x):
    return mp.re(mp.loggamma(x))


def _bessel(order, is_scaled):
    def truth(x):
        if is_scaled and abs(x) > 1e20:
            return mp.sign(x) ** order / mp.sqrt(2 * mp.pi * abs(x))
        x = x if is_scaled else max(min(x, 800), -800)
        return mp.besseli(order, x) * (mp.exp(-abs(x)) if is_scaled else 1)

    return truth


def _bounded(function):
    return lambda x: function(max(min(x, 800), -800))


_POLES = -1, -2, -3, -4, -7, -10, -30, -0.25, -0.5, -1.5, -2.457024738, -2.747682646, -0.504083008
_STEPS = 0.25, 1, 1.25, 1.461632144968362, 2, 2.5, 3.5, 9.5, 10
FUNCTIONS = {
    "`asin`": Function(trigonometry.asin, mp.asin, -1, 1, (0.4, 0.5, 1)),
    "`acos`": Function(trigonometry.acos, mp.acos, -1, 1, (-1, 1)),
    "`atan`": Function(trigonometry.atan, mp.atan, hard=(0.4375, 0.6875, 1.1875, 2.4375)),
    "`sinh`": Function(trigonometry.sinh, _bounded(mp.sinh), hard=(1, 80, 89.41598, 710.4758)),
    "`cosh`": Function(trigonometry.cosh, _bounded(mp.cosh), hard=(80, 89.41598, 710.4758)),
    "`asinh`": Function(trigonometry.asinh, mp.asinh, hard=(2**28,)),
    "`acosh`": Function(trigonometry.acosh, mp.acosh, 1, hard=(1, 2**28)),
    "`atanh`": Function(trigonometry.atanh, mp.atanh, -1, 1, (1,)),
    "`sinc`": Function(trigonometry.sinc, mp.sincpi, hard=(0.5, 1, 2, 1001)),
    "`erfc`": Function(error_function.erfc, _erfc, hard=(0.5, 6, 9.2, 10, 26.5, 27.2)),
    "`erfcx`": Function(error_function.erfcx, _erfcx, hard=(0.5, 6, -9.38, -26.62)),
    "`log_ndtr`": Function(error_function.log_ndtr, _log_ndtr, hard=(0.7071, 13, 38)),
    "`erfinv`": Function(error_function.erfinv, mp.erfinv, -1, 1, (0.5, 1)),
    "`ndtri`": Function(error_function.ndtri, _ndtri, 0, 1, (0.25, 0.5, 0.75, 1)),
    "`lgamma`, `x > 0`": Function(gamma.lgamma, _lgamma, 0, hard=_STEPS),
    "`lgamma`, `x < 0`": Function(gamma.lgamma, _lgamma, -INF, 0, _POLES, floor=8),
    "`digamma`, `x > 0`": Function(gamma.digamma, _polygamma(0), 0, hard=_STEPS),
    "`digamma`, `x < 0`": Function(gamma.digamma, _polygamma(0), -INF, 0, _POLES, floor=8),
    "`polygamma(1, x)`": Function(gamma.polygamma(1), _polygamma(1), hard=_POLES),
    "`polygamma(4, x)`, `x > 0`": Function(gamma.polygamma(4), _polygamma(4), 0),
    "`i0`": Function(bessel.i0, _bessel(0, False), hard=(19, 91.9, 713.98)),
    "`i1`": Function(bessel.i1, _bessel(1, False), hard=(19, 91.9, 713.98)),
    "`i0e`": Function(bessel.i0e, _bessel(0, True), hard=(19,)),
    "`i1e`": Function(bessel.i1e, _bessel(1, True), hard=(19,)),
}


def points(function, dtype, count):
    """A third each: any bit pattern, ordinary sizes, and at every distance from the hard places."""
    source, n = np.random.default_rng(0), count // 3
    anywhere = np.frombuffer(source.bytes(n * np.dtype(dtype).itemsize), dtype)
    ordinary = source.uniform(-1, 1, n) * source.choice([1, 1, 4, 12, 40], n)
    distances = np.ldexp(source.uniform(-1, 1, n), -source.integers(0, np.finfo(dtype).nmant, n))
    near = source.choice(function.hard or (1,), n) * (1 + distances)
    x = np.concatenate([anywhere, ordinary.astype(dtype), near.astype(dtype)])
    x = x[np.isfinite(x) & (x > function.low) & (x < function.high)]
    return x[(x > 0) | (x != np.floor(x))]  # no poles


def error(found, truth, dtype, floor=0):
    """In ULP of the true value. ∞ counts as the first number past the largest."""
    limits = np.finfo(dtype)
    top = mp.ldexp(1, limits.maxexp)
    if found != found:
        return INF
    found, truth = (max(min(mp.mpf(y), top), -top) for y in (float(found), truth))
    size = max(abs(truth), floor, mp.ldexp(1, limits.minexp))
    return float(mp.ldexp(abs(found - truth), limits.nmant + 1 - mp.frexp(size)[1]))


def backend_for(dtype):
    return current_backend().binary64 if dtype is np.float64 else current_backend()


def largest_error(function, dtype, count):
    """And where it is."""
    x = points(function, dtype, count)
    pairs = zip(x.tolist(), backend_for(dtype).map(function.formula, x), strict=True)
    return max((error(y, function.truth(mp.mpf(x)), dtype, function.floor), x) for x, y in pairs)


if __name__ == "__main__":
    for name, function in FUNCTIONS.items():
        found = (largest_error(function, t, int(sys.argv[1])) for t in (np.float32, np.float64))
        print(name, *(f"{size:.2f} at {x!r}" for size, x in found), sep=" | ", flush=True)
