"""log and log1p.

Termination: log x is transcendental for every positive rational x other than 1 (Lindemann), so it
is never a boundary.
"""

from exactgrad.softfloat.arithmetic import pole
from exactgrad.softfloat.constants import arctangent, ln2
from exactgrad.softfloat.context import Context
from exactgrad.softfloat.formats import BINARY32, NON_FINITE, Format, unpack, with_sign
from exactgrad.softfloat.nan import invalid, propagate_nan
from exactgrad.softfloat.ziv import round_estimate, to_fixed


def log(a: int, ctx: Context | None = None, fmt: Format = BINARY32) -> int:
    """The natural logarithm of a, correctly rounded."""
    negative, significand, exponent = unpack(a, fmt)
    if exponent == NON_FINITE:
        return _log_non_finite(a, ctx, fmt)
    return _round_log(-significand if negative else significand, exponent, ctx, fmt)


def log1p(a: int, ctx: Context | None = None, fmt: Format = BINARY32) -> int:
    """log(1 + a), correctly rounded."""
    negative, significand, exponent = unpack(a, fmt)
    if exponent == NON_FINITE:
        return _log_non_finite(a, ctx, fmt)
    if not significand:
        return with_sign(negative, 0, fmt)
    bits = max(-exponent, 0)  # enough to hold 1 + a exactly
    total = (1 << bits) + to_fixed(-significand if negative else significand, exponent, bits)
    return _round_log(total, -bits, ctx, fmt)


def log_fixed(significand: int, exponent: int, bits: int) -> int:
    """log(significand · 2**exponent) at `bits`, within 3 · bits units.

    Write the argument as m · 2**k with 3/4 ≤ m < 3/2. Then log m = 2 atanh z for the exact ratio
    z = (m − 1) / (m + 1), |z| ≤ 1/5, within 2 · bits units. As |k| < 2¹¹, 11 more bits of log 2
    keep k log 2 within 2.
    """
    shift = significand.bit_length()
    if significand << 2 < 3 << shift:
        shift -= 1
    one = 1 << shift
    series = 2 * arctangent(abs(significand - one), significand + one, bits, hyperbolic=True)
    octaves = (exponent + shift) * ln2(bits + 11) >> 11
    return octaves + series if significand >= one else octaves - series


def _round_log(signed: int, exponent: int, ctx: Context | None, fmt: Format) -> int:
    if signed <= 0:
        return invalid(ctx, fmt) if signed else pole(True, ctx, fmt)
    if exponent <= 0 and signed == 1 << -exponent:
        return 0
    return round_estimate(lambda bits: (log_fixed(signed, exponent, bits), -bits), ctx, fmt)


def _log_non_finite(a: int, ctx: Context | None, fmt: Format) -> int:
    negative, payload, _ = unpack(a, fmt)
    if payload:
        return propagate_nan(ctx, a, fmt=fmt)
    return invalid(ctx, fmt) if negative else fmt.infinity
