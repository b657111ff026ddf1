"""Reading and writing decimal and hexadecimal text."""

import re
from decimal import Decimal

from exactgrad.errors import ArgumentError, ArgumentTypeError
from exactgrad.softfloat.context import Context
from exactgrad.softfloat.formats import (
    BINARY32,
    MAGNITUDE,
    NON_FINITE,
    Format,
    pattern,
    unpack,
    with_sign,
)
from exactgrad.softfloat.nan import canonical_nan
from exactgrad.softfloat.rounding import round_ratio, round_to_format

# The groups are the whole digits, the fraction's digits and the exponent.
DECIMAL = r"(?=\.?[0-9])([0-9]*)(?:\.([0-9]*))?(?:e([+-]?[0-9]+))?"
HEXADECIMAL = r"0x(?=\.?[0-9a-f])([0-9a-f]*)(?:\.([0-9a-f]*))?(?:p([+-]?[0-9]+))?"

# No rounding boundary has more than 769 significant digits, so of the digits past this many it
# only matters whether any is not zero.
DECIDING_DIGITS = 780
# An exponent with more digits outweighs any string of digits that fits in memory.
EXPONENT_DIGITS = 20
# 10**310 overflows, and 10**−330 is less than a quarter of the smallest subnormal.
HUGE_POWER = 310
TINY_POWER = -330
# Every binary32 number is a whole multiple of 10**−149.
FRACTION_DIGITS = 149
BYTE_ORDER_MARK = "\ufeff"


def parse(text: str, ctx: Context | None = None, fmt: Format = BINARY32) -> int:
    """A decimal or hexadecimal number, `inf`, `infinity` or `nan`, rounded once.

    Letter case and surrounding space do not matter. The time is linear in the text's length.
    """
    if not isinstance(text, str):
        raise ArgumentTypeError(f"parse takes a string, not {type(text).__name__}")
    body = text.removeprefix(BYTE_ORDER_MARK).strip().lower()
    negative = body.startswith("-")
    if body.startswith(("-", "+")):
        body = body[1:]
    if match := re.fullmatch(DECIMAL, body):
        whole, fraction, power = match.groups("")
        exponent = _exponent(power) - len(fraction)
        return _round_decimal(negative, whole + fraction, exponent, ctx, fmt)
    if match := re.fullmatch(HEXADECIMAL, body):
        whole, fraction, power = match.groups("")
        exponent = _exponent(power) - 4 * len(fraction)
        return round_to_format(negative, int(whole + fraction, 16), exponent, ctx, fmt)
    if body in ("inf", "infinity"):
        return with_sign(negative, fmt.infinity, fmt)
    if body == "nan":
        return canonical_nan(fmt)
    shown = text if len(text) <= 40 else text[:40] + "..."
    raise ArgumentError(f"{shown!r} is not a decimal or hexadecimal number")


def to_decimal(a: int) -> str:
    """The shortest decimal that `parse` reads back as `a`, in the style of Python's repr."""
    negative, significand, exponent = unpack(a)
    sign = "-" if negative else ""
    if exponent == NON_FINITE:
        return "nan" if significand else sign + "inf"
    if not significand:
        return sign + "0.0"
    exact = significand * 5**FRACTION_DIGITS << (exponent + FRACTION_DIGITS)
    digits = str(_shortest(exact, pattern(a) & MAGNITUDE))
    return sign + _place_point(digits.rstrip("0"), len(digits) - FRACTION_DIGITS)


def to_hex(a: int) -> str:
    """The exact value as a hexadecimal float with a leading 1, such as `0x1.99999ap-4`."""
    negative, significand, exponent = unpack(a)
    if exponent == NON_FINITE:
        return to_decimal(a)
    sign = "-" if negative else ""
    if not significand:
        return sign + "0x0p+0"
    length = significand.bit_length()
    digits = f"{significand << (25 - length):x}"  # a 1 and six more digits
    number = f"1.{digits[1:]}".rstrip("0").rstrip(".")
    return f"{sign}0x{number}p{exponent + length - 1:+d}"


def _exponent(text: str) -> int:
    digits = text.lstrip("+-0") or "0"
    size = int(digits) if len(digits) <= EXPONENT_DIGITS else 10**EXPONENT_DIGITS
    return -size if text.startswith("-") else size


def _round_decimal(
    negative: bool, digits: str, power: int, ctx: Context | None, fmt: Format
) -> int:
    """±digits · 10**power, first replaced by a short number that rounds the same way."""
    digits = digits.lstrip("0") or "0"
    point = min(max(len(digits) + power, TINY_POWER), HUGE_POWER + 1)
    if len(digits) > DECIDING_DIGITS:
        rest = "1" if digits[DECIDING_DIGITS:].strip("0") else ""
        digits = digits[:DECIDING_DIGITS] + rest
    power = point - len(digits)
    significand = int(Decimal(digits))  # `int` may be set to refuse over 640 digits
    if power >= 0:
        return round_to_format(negative, significand * 10**power, 0, ctx, fmt)
    return round_ratio(negative, significand, 10**-power, 0, ctx, fmt)


def _shortest(exact: int, magnitude: int) -> int:
    """The nearest of the roundest numbers that read back as `magnitude`, in units of 10**−149."""
    scale = 10**FRACTION_DIGITS
    step: int = 10 ** len(str(exact))
    while True:  # nine digits always suffice
        step //= 10
        count, distance = divmod(exact, step)
        below, above = exact - distance, exact - distance + step
        above_is_nearer = 2 * distance + count % 2 > step  # a tie goes to the even digit
        for candidate in (above, below) if above_is_nearer else (below, above):
            if round_ratio(False, candidate, scale, 0, None) == magnitude:
                return candidate


def _place_point(digits: str, point: int) -> str:
    """The number 0.digits · 10**point."""
    if not -4 < point <= 16:
        number = f"{digits[0]}.{digits[1:]}".rstrip(".")
        return f"{number}e{point - 1:+03d}"
    if point <= 0:
        return "0." + "0" * -point + digits
    return digits[:point].ljust(point, "0") + "." + (digits[point:] or "0")
