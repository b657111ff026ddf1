"""sin, cos and the roots of unity.

Termination: the sine and cosine of a rational other than 0 are transcendental (Lindemann). Those
of a rational multiple of π are rational only where they are 0, ±1/2 or ±1 (Niven).
"""

import operator

from exactgrad.errors import ArgumentError
from exactgrad.softfloat.constants import pi
from exactgrad.softfloat.context import Context
from exactgrad.softfloat.formats import BINARY32, NON_FINITE, Format, unpack, with_sign
from exactgrad.softfloat.nan import invalid, propagate_nan
from exactgrad.softfloat.rounding import round_to_format
from exactgrad.softfloat.ziv import round_estimate, to_fixed


def sin(a: int, ctx: Context | None = None, fmt: Format = BINARY32) -> int:
    """sin a, correctly rounded."""
    negative, significand, exponent = unpack(a, fmt)
    if exponent == NON_FINITE:
        return propagate_nan(ctx, a, fmt=fmt) if significand else invalid(ctx, fmt)
    if not significand:
        return with_sign(negative, 0, fmt)
    return round_estimate(
        lambda bits: _shifted_sine(significand, exponent, 0, bits), ctx, fmt, negative
    )


def cos(a: int, ctx: Context | None = None, fmt: Format = BINARY32) -> int:
    """cos a, correctly rounded."""
    _, significand, exponent = unpack(a, fmt)
    if exponent == NON_FINITE:
        return propagate_nan(ctx, a, fmt=fmt) if significand else invalid(ctx, fmt)
    if not significand:
        return fmt.one
    return round_estimate(lambda bits: _shifted_sine(significand, exponent, 1, bits), ctx, fmt)


def unit_root(k: int, n: int, fmt: Format = BINARY32) -> tuple[int, int]:
    """cos(2πk/n) and sin(2πk/n), rounded to nearest even. An exact zero is +0."""
    k, n = operator.index(k), operator.index(n)
    if n < 1:
        raise ArgumentError(f"a root of unity needs n of at least 1, not {n}")
    quadrant, part = divmod(4 * k, n)
    return _sine_in_quadrant(quadrant + 1, part, n, fmt), _sine_in_quadrant(quadrant, part, n, fmt)


def _sine_in_quadrant(quadrant: int, part: int, n: int, fmt: Format) -> int:
    """The sine of quadrant + part/n right angles."""
    negative = quadrant % 4 >= 2
    if quadrant % 2:
        part = n - part
    if part == 0:
        return 0
    if n in (part, 3 * part):
        return round_to_format(negative, 1, 0 if part == n else -1, None, fmt)
    return round_estimate(
        lambda bits: (_sine_fixed(pi(bits - 1) * part // n, bits), -bits), None, fmt, negative
    )


def _shifted_sine(significand: int, exponent: int, right_angles: int, bits: int) -> tuple[int, int]:
    """An estimate of sin(significand · 2**exponent + right_angles · π/2)."""
    # The argument holds fewer than 2**(extra − 2) right angles, so with that many more bits of π,
    # taking them all off costs less than one unit. Whole words, so that π is seldom computed anew.
    extra = (max(significand.bit_length() + exponent, 0) | 63) + 2
    wide = bits + extra
    right_angle = pi(wide - 1)
    quadrant, angle = divmod(to_fixed(significand, exponent, wide), right_angle)
    quadrant += right_angles
    if quadrant % 2:
        angle = right_angle - angle
    sine = _sine_fixed(angle >> extra, bits)
    return -sine if quadrant % 4 >= 2 else sine, -bits


def _sine_fixed(angle: int, bits: int) -> int:
    """The sine of 0 ≤ angle ≤ π/2. If the angle is within 2 units, this is within 3 · bits.

    The angle's error passes through at most unchanged. In the Taylor series the square is off by
    under 1, so a term that is off by e makes the next one off by under (2.5 e + 1.6) / 6 + 1. From
    e = 0, and with divisors of 20 or more from then on, that stays below 2. Terms at least halve,
    so there are at most bits + 1, and the alternating tail is below 2.
    """
    square = angle * angle >> bits
    total, term, n = 0, angle, 1
    while term:
        total += term if n % 4 == 1 else -term
        n += 2
        term = (term * square >> bits) // (n * (n - 1))
    return total
