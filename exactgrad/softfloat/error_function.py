"""erf.

Termination: no theorem says that erf of a rational is irrational, but tests/softfloat/sweep_erf.py
goes through all binary32 inputs and finds none whose erf is a boundary. Should binary64 have one,
the loop would not end; it would never give a wrong result.
"""

from math import isqrt

from exactgrad.softfloat.constants import pi
from exactgrad.softfloat.context import Context
from exactgrad.softfloat.formats import BINARY32, BINARY64, NON_FINITE, Format, unpack, with_sign
from exactgrad.softfloat.nan import propagate_nan
from exactgrad.softfloat.ziv import round_almost_one, round_estimate, to_fixed

SATURATES = {BINARY32: 4, BINARY64: 6}  # 1 − erf 4 is below 2⁻²⁵, and 1 − erf 6 below 2⁻⁵⁴
GUARD_BITS = {BINARY32: 32, BINARY64: 62}


def erf(a: int, ctx: Context | None = None, fmt: Format = BINARY32) -> int:
    """The error function of a, correctly rounded."""
    negative, significand, exponent = unpack(a, fmt)
    if exponent == NON_FINITE:
        return propagate_nan(ctx, a, fmt=fmt) if significand else with_sign(negative, fmt.one, fmt)
    if not significand:
        return with_sign(negative, 0, fmt)
    if to_fixed(significand, exponent, 0) >= SATURATES[fmt]:
        return round_almost_one(negative, ctx, fmt)
    return round_estimate(
        lambda bits: (_erf_fixed(significand, exponent, bits, fmt), -bits), ctx, fmt, negative
    )


def _erf_fixed(significand: int, exponent: int, bits: int, fmt: Format) -> int:
    """erf x at `bits` for 0 < x < 6, within `bits` units: (2/√π) Σ (−1)ⁿ x²ⁿ⁺¹ / (n! (2n + 1)).

    The series is summed with guard bits, and x² is exact. Each power x²ⁿ⁺¹/n! adds a truncation
    of under 1, which j further steps magnify by at most x²ʲ/j!, so every term, and the alternating
    tail, is off by under e**x²: 2²⁴ for x < 4, and 2⁵² for x < 6. There are fewer than bits + 200
    terms, so the guard bits leave under (bits + 201) / 2⁸ units. The factor 2/√π < 1.2 and the last
    division add under 2.
    """
    wide = bits + GUARD_BITS[fmt]
    square = significand * significand
    total, power, n = 0, to_fixed(significand, exponent, wide), 0
    while power:
        term = power // (2 * n + 1)
        total += -term if n % 2 else term
        n += 1
        power = (power * square >> -2 * exponent) // n
    return (2 * total << bits) // isqrt(pi(2 * wide))
