"""The one rounding routine. Every operation computes an exact value and hands it here.

A value with no finite binary expansion is passed *jammed*: cut off at least one bit below the
format's last place, with a 1 appended. That lies between the same two rounding boundaries as the
true value, so it gives the same result and flags in every mode.
"""

from exactgrad.softfloat.context import Context, Flags, raise_flags, rounding_of
from exactgrad.softfloat.formats import BINARY32, Format


def round_to_format(
    negative: bool, significand: int, exponent: int, ctx: Context | None, fmt: Format = BINARY32
) -> int:
    """The pattern of ±significand · 2**exponent, rounded once."""
    if not significand:
        return fmt.sign_bit if negative else 0
    length = significand.bit_length()
    excess = length - fmt.precision
    binade = exponent + excess - fmt.min_quantum  # 0 for the smallest normal numbers
    if binade < 0:
        # All values below half the last place round alike, so the shift need not be longer.
        excess = min(excess - binade, length + 1)
        binade = 0
    if ctx is None and excess > 0:  # the common case of drop_bits, without the call
        odd = significand >> excess & 1
        kept = (significand + (1 << (excess - 1)) - 1 + odd) >> excess
    else:
        kept = drop_bits(negative, significand, excess, ctx)
    # The hidden bit, and any carry out of the significand, add themselves to the exponent field.
    magnitude = (binade << fmt.fraction_bits) + kept
    if magnitude >= fmt.infinity:
        magnitude = _overflow(negative, ctx, fmt)
    elif ctx is not None and loses_bits(significand, excess):
        tiny = binade == 0 and _is_tiny(negative, significand, exponent, ctx, fmt)
        raise_flags(ctx, Flags.INEXACT | Flags.UNDERFLOW if tiny else Flags.INEXACT)
    return magnitude | fmt.sign_bit if negative else magnitude


def drop_bits(negative: bool, magnitude: int, count: int, ctx: Context | None) -> int:
    """magnitude / 2**count, rounded to an integer in the direction that the mode and sign give."""
    rounding = rounding_of(ctx)
    if count <= 0:
        return magnitude << -count
    half = 1 << (count - 1)
    if rounding == "nearest_even":
        odd = magnitude >> count & 1
        return (magnitude + half - 1 + odd) >> count
    if rounding == "nearest_away":
        return (magnitude + half) >> count
    if _truncates(negative, rounding):
        return magnitude >> count
    return (magnitude + 2 * half - 1) >> count


def loses_bits(magnitude: int, count: int) -> bool:
    return count > 0 and magnitude & ((1 << count) - 1) != 0


def round_ratio(
    negative: bool,
    numerator: int,
    denominator: int,
    exponent: int,
    ctx: Context | None,
    fmt: Format = BINARY32,
) -> int:
    """The pattern of ±(numerator / denominator) · 2**exponent, rounded once."""
    shift = fmt.precision + 1 + denominator.bit_length() - numerator.bit_length()
    if shift >= 0:
        quotient, remainder = divmod(numerator << shift, denominator)
    else:
        quotient, remainder = divmod(numerator, denominator << -shift)
    jammed = quotient << 1 | (remainder != 0)
    return round_to_format(negative, jammed, exponent - shift - 1, ctx, fmt)


def _truncates(negative: bool, rounding: str) -> bool:
    return rounding in ("toward_zero", "up" if negative else "down")


def _overflow(negative: bool, ctx: Context | None, fmt: Format) -> int:
    raise_flags(ctx, Flags.OVERFLOW | Flags.INEXACT)
    return fmt.infinity - 1 if _truncates(negative, rounding_of(ctx)) else fmt.infinity


def _is_tiny(negative: bool, significand: int, exponent: int, ctx: Context, fmt: Format) -> bool:
    """Tininess after rounding: below every normal number even if the exponent were unbounded."""
    excess = significand.bit_length() - fmt.precision
    kept = drop_bits(negative, significand, excess, ctx)
    return kept.bit_length() + excess + exponent < fmt.min_quantum + fmt.precision
