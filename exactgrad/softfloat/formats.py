"""Binary floating-point formats, and how a bit pattern is taken apart."""

import operator
from typing import Any

from exactgrad.errors import ArgumentError, ArgumentTypeError


class Format:
    """A sign, a biased exponent and a fraction, with subnormals, infinities and NaNs.

    Some 8-bit formats have no infinity, and are known by a suffix, their `variant`. In "fn" all
    ones is NaN; in "fnuz" −0 is, and the bias is one more. `unpack` takes neither.
    """

    def __init__(self, exponent_bits: int, fraction_bits: int, variant: str = "") -> None:
        self.exponent_bits = exponent_bits
        self.fraction_bits = fraction_bits
        self.variant = variant
        self.width = 1 + exponent_bits + fraction_bits
        self.precision = fraction_bits + 1
        self.hidden_bit = 1 << fraction_bits
        self.fraction_mask = self.hidden_bit - 1
        self.quiet_bit = self.hidden_bit >> 1
        self.field_mask = (1 << exponent_bits) - 1
        self.sign_bit = 1 << (self.width - 1)
        self.magnitude_mask = self.sign_bit - 1
        self.pattern_count = 1 << self.width
        self.infinity = self.field_mask << fraction_bits
        # The magnitude after the largest finite one.
        self.overflow = {"": self.infinity, "fn": self.sign_bit - 1, "fnuz": self.sign_bit}[variant]
        bias = (self.field_mask >> 1) + (variant == "fnuz")
        self.one = bias << fraction_bits
        self.min_quantum = 1 - bias - fraction_bits  # the smallest subnormal is 2**min_quantum


FP8_E4M3 = Format(exponent_bits=4, fraction_bits=3, variant="fn")
FP8_E5M2 = Format(exponent_bits=5, fraction_bits=2)
BINARY16 = Format(exponent_bits=5, fraction_bits=10)
BFLOAT16 = Format(exponent_bits=8, fraction_bits=7)
TF32 = Format(exponent_bits=8, fraction_bits=10)
BINARY32 = Format(exponent_bits=8, fraction_bits=23)
BINARY64 = Format(exponent_bits=11, fraction_bits=52)

NARROW_FORMATS = {
    "binary16": BINARY16,
    "bfloat16": BFLOAT16,
    "tf32": TF32,
    "fp8_e4m3": FP8_E4M3,
    "fp8_e5m2": FP8_E5M2,
}
_OTHER_NAMES = {
    "binary16": ("float16", "fp16", "half"),
    "bfloat16": ("bf16",),
    "tf32": ("tensorfloat32",),
    "fp8_e4m3": ("e4m3", "e4m3fn"),
    "fp8_e5m2": ("e5m2",),
}

SIGN = 0x80000000
MAGNITUDE = 0x7FFFFFFF
INFINITY = 0x7F800000
ONE = 0x3F800000

NON_FINITE = 1 << 20  # the exponent that `unpack` gives an infinity or a NaN


def narrow_name(name: str) -> str:
    """The key in NARROW_FORMATS for any of a format's names, in any letter case."""
    if not isinstance(name, str):
        raise ArgumentTypeError(f"a format is a name such as 'bfloat16', not {name!r:.40}")
    key = "".join(filter(str.isalnum, name.lower()))
    for own, aliases in _OTHER_NAMES.items():
        prefixes = ("", "fp8", "float8") if NARROW_FORMATS[own].width == 8 else ("",)
        if key == own or key in (prefix + alias for prefix in prefixes for alias in aliases):
            return own
    raise ArgumentError(f"there is no format {name!r:.40}: choose from {', '.join(NARROW_FORMATS)}")


def pattern(bits: Any, fmt: Format = BINARY32) -> int:
    """An operand as a plain int. Anything that is not a pattern of the format is an error."""
    if type(bits) is not int:
        bits = _integer(bits, fmt)
    if not 0 <= bits < fmt.pattern_count:
        found = f"{bits:#x}" if bits.bit_length() <= 128 else f"a {bits.bit_length()}-bit integer"
        raise ArgumentError(f"a bit pattern must lie in 0 to 2**{fmt.width} - 1, not {found}")
    checked: int = bits
    return checked


def _integer(bits: Any, fmt: Format) -> int:
    kind = type(bits).__name__
    if not kind.startswith("bool"):  # Python's or numpy's
        try:
            return int(operator.index(bits))
        except TypeError:
            pass
    raise ArgumentTypeError(
        f"a {fmt.width}-bit pattern must be an integer, not {kind}; from_number converts a value"
    )


def unpack(bits: int, fmt: Format = BINARY32) -> tuple[bool, int, int]:
    """(negative, significand, exponent), for the value ±significand · 2**exponent.

    An infinity or a NaN has the exponent NON_FINITE; only the infinity's significand is zero.
    """
    if type(bits) is not int or not 0 <= bits < fmt.pattern_count:
        bits = pattern(bits, fmt)
    negative = bits >= fmt.sign_bit
    field = bits >> fmt.fraction_bits & fmt.field_mask
    fraction = bits & fmt.fraction_mask
    if field == 0:
        return negative, fraction, fmt.min_quantum
    if field == fmt.field_mask:
        return negative, fraction, NON_FINITE
    return negative, fraction + fmt.hidden_bit, fmt.min_quantum + field - 1


def with_sign(negative: bool, magnitude: int, fmt: Format = BINARY32) -> int:
    return magnitude | fmt.sign_bit if negative else magnitude


def is_zero(bits: int, fmt: Format = BINARY32) -> bool:
    return pattern(bits, fmt) & fmt.magnitude_mask == 0
