"""exp, expm1 and tanh.

Termination: e**x is transcendental for every rational x other than 0 (Lindemann), and so are
e**x − 1 and tanh x. None of them is a boundary.
"""

from exactgrad.softfloat.constants import ln2
from exactgrad.softfloat.context import Context
from exactgrad.softfloat.formats import BINARY32, BINARY64, NON_FINITE, Format, unpack, with_sign
from exactgrad.softfloat.nan import propagate_nan
from exactgrad.softfloat.ziv import round_almost_one, round_estimate, to_fixed

# e**1024 overflows and e**−1024 is below 2⁻¹⁴⁷⁷, so larger arguments round as these do.
ARGUMENT_LIMIT = 1024
# e**−18 and 1 − tanh 10 are both below 2⁻²⁵; e**−38 and 1 − tanh 20 are below 2⁻⁵⁴.
EXPM1_SATURATES = {BINARY32: 18, BINARY64: 38}
TANH_SATURATES = {BINARY32: 10, BINARY64: 20}


def exp(a: int, ctx: Context | None = None, fmt: Format = BINARY32) -> int:
    """e**a, correctly rounded."""
    negative, significand, exponent = unpack(a, fmt)
    if exponent == NON_FINITE:
        if significand:
            return propagate_nan(ctx, a, fmt=fmt)
        return 0 if negative else fmt.infinity
    if not significand:
        return fmt.one
    signed = -significand if negative else significand
    return round_estimate(lambda bits: exp_fixed(to_fixed(signed, exponent, bits), bits), ctx, fmt)


def expm1(a: int, ctx: Context | None = None, fmt: Format = BINARY32) -> int:
    """e**a − 1, correctly rounded."""
    negative, significand, exponent = unpack(a, fmt)
    if exponent == NON_FINITE:
        if significand:
            return propagate_nan(ctx, a, fmt=fmt)
        return with_sign(negative, fmt.one if negative else fmt.infinity, fmt)
    if not significand:
        return with_sign(negative, 0, fmt)
    if negative and to_fixed(significand, exponent, 0) >= EXPM1_SATURATES[fmt]:
        return round_almost_one(negative, ctx, fmt)
    signed = -significand if negative else significand

    def estimate(bits: int) -> tuple[int, int]:
        # Writing 1 in the power's units adds less than one unit to its error.
        power, scale = exp_fixed(to_fixed(signed, exponent, bits), bits)
        return power - to_fixed(1, 0, -scale), scale

    return round_estimate(estimate, ctx, fmt)


def tanh(a: int, ctx: Context | None = None, fmt: Format = BINARY32) -> int:
    """tanh a, correctly rounded."""
    negative, significand, exponent = unpack(a, fmt)
    if exponent == NON_FINITE:
        return propagate_nan(ctx, a, fmt=fmt) if significand else with_sign(negative, fmt.one, fmt)
    if not significand:
        return with_sign(negative, 0, fmt)
    if to_fixed(significand, exponent, 0) >= TANH_SATURATES[fmt]:
        return round_almost_one(negative, ctx, fmt)

    def estimate(bits: int) -> tuple[int, int]:
        # tanh |a| = (E − 1) / (E + 1) with E = e**(2|a|). A relative error δ in E moves that by
        # about 2Eδ / (E + 1)² ≤ δ/2, which is under 2 · bits units; the division adds one.
        power, scale = exp_fixed(to_fixed(significand, exponent + 1, bits), bits)
        one = 1 << -scale  # E < 2**bits, so the scale is negative
        return ((power - one) << bits) // (power + one), -bits

    return round_estimate(estimate, ctx, fmt, negative)


def exp_fixed(x: int, bits: int) -> tuple[int, int]:
    """(v, e) with e**x ≈ v · 2**e and v ≥ 2**bits. If x is within 2 units, v is within 3 · bits.

    Write x = k log 2 + r with 0 ≤ r < log 2. As |k| < 2¹¹, 11 more bits of log 2 keep r within
    4 units, which moves e**r < 2 by 8. In the Taylor series, a term that is off by e makes the next
    one off by under 0.7 e/n + 1, which stays below 2. There are at most bits + 1 terms and the
    tail is below 4, so the error is under 2 · bits + 14.
    """
    limit = ARGUMENT_LIMIT << bits
    if not -limit <= x <= limit:
        x = limit if x > 0 else -limit
    k, r = divmod(x << 11, ln2(bits + 11))
    r >>= 11
    total, term, n = 1 << bits, r, 1
    while term:
        total += term
        n += 1
        term = (term * r >> bits) // n
    return total, k - bits
