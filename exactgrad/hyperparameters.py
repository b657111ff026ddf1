"""Checks on the real numbers that users give. Each returns the number's binary32 bits."""

from typing import Any

from exactgrad import softfloat as sf
from exactgrad.errors import ArgumentError, ArgumentTypeError
from exactgrad.softfloat.formats import INFINITY, ONE


def real_bits(value: Any, what: str) -> int:
    try:
        return sf.from_number(value)
    except (ArgumentError, ArgumentTypeError):
        raise ArgumentTypeError(f"{what} must be a number, not {value!r:.40}") from None


def finite_bits(value: Any, what: str) -> int:
    bits = real_bits(value, what)
    if sf.abs(bits) >= INFINITY:
        raise ArgumentError(f"{what} must be finite in binary32, not {sf.to_decimal(bits)}")
    return bits


def non_negative_bits(value: Any, what: str) -> int:
    bits = finite_bits(value, what)
    if sf.lt(bits, 0):
        raise ArgumentError(f"{what} must be at least 0, not {sf.to_decimal(bits)}")
    return bits


def positive_bits(value: Any, what: str) -> int:
    bits = finite_bits(value, what)
    if sf.le(bits, 0):
        raise ArgumentError(f"{what} must be above 0, not {sf.to_decimal(bits)}")
    return bits


def probability_bits(value: Any, what: str) -> int:
    bits = non_negative_bits(value, what)
    if sf.lt(ONE, bits):
        raise ArgumentError(f"{what} must be at most 1, not {sf.to_decimal(bits)}")
    return bits
