"""The formats that `bits` shows. Each of their numbers is also a binary32 number."""

from copy import copy
from fractions import Fraction
from typing import NamedTuple

from exactgrad import softfloat as sf
from exactgrad.errors import ArgumentError
from exactgrad.softfloat.formats import (
    BINARY32,
    INFINITY,
    NARROW_FORMATS,
    Format,
    narrow_name,
    with_sign,
)
from exactgrad.softfloat.nan import canonical_nan
from exactgrad.teach.rounding import Exact, exact_result

_SINGLE = ("binary32", "float32", "fp32", "single")


class Rounded(NamedTuple):
    """It has no `exact` value if a rule gives it, as for ±∞, a NaN or a bit pattern."""

    bits: int
    exact: Exact | None = None
    flags: sf.Flags = sf.Flags(0)


class NumberFormat:
    def __init__(self, name: str) -> None:
        if "".join(filter(str.isalnum, name.lower())) in _SINGLE:
            self.name, self.layout = "binary32", BINARY32
        else:
            self.name, self.layout = _narrow(name)
        self.hex_digits = -(-self.layout.width // 4)
        # Where a format has no infinity, its NaN takes that place, after the largest number.
        self._target = copy(self.layout)
        self._target.infinity = self.layout.overflow

    def hex(self, bits: int) -> str:
        return f"{bits:0{self.hex_digits}X}"

    def fields(self, bits: int) -> tuple[int, int, int]:
        """The sign, the exponent and the fraction."""
        field, fraction = divmod(bits & self.layout.magnitude_mask, self.layout.hidden_bit)
        return bits >> (self.layout.width - 1), field, fraction

    def last_place(self, bits: int) -> int:
        """The exponent of a finite number's ULP."""
        return self.layout.min_quantum + max(self.fields(bits)[1], 1) - 1

    def kind(self, bits: int) -> str:
        _, field, fraction = self.fields(bits)
        if bits & self.layout.magnitude_mask < self.layout.overflow:
            return "normal" if field else "subnormal" if fraction else "zero"
        if not fraction:
            return "infinity"
        return "quiet NaN" if fraction & self.layout.quiet_bit else "signalling NaN"

    def widened(self, bits: int) -> int:
        """The binary32 pattern of the same value."""
        sign, field, fraction = self.fields(bits)
        if bits & self.layout.magnitude_mask >= self.layout.overflow:
            size = INFINITY | fraction << (BINARY32.precision - self.layout.precision)
        else:
            significand = fraction + (self.layout.hidden_bit if field else 0)
            size = sf.from_number(significand * Fraction(2) ** self.last_place(bits))
        return with_sign(bool(sign), size)

    def rounded(self, exact: Exact, mode: str) -> Rounded:
        ctx = sf.Context(mode)
        return Rounded(sf.from_number(exact.value, ctx, self._target), exact, ctx.flags)

    def special(self, wide: int) -> int:
        """The pattern for a binary32 infinity, NaN or other number that needs no rounding."""
        if sf.is_nan(wide):
            return self.layout.overflow if self.layout.variant else canonical_nan(self.layout)
        return sf.parse(sf.to_hex(wide), None, self._target)

    def computed(self, operation: str, operands: list[int], mode: str) -> Rounded:
        """The exact result, rounded once to this format."""
        if operation == "neg":
            return Rounded(operands[0] ^ self.layout.sign_bit)
        ctx, wide = sf.Context(mode), [self.widened(bits) for bits in operands]
        single, exact = getattr(sf, operation)(*wide, ctx), exact_result(operation, wide)
        if self.layout is BINARY32:
            return Rounded(single, exact, ctx.flags)
        if exact is not None and exact.value:
            return self.rounded(exact, mode)
        # The rules for poles, NaNs and the signs of zeros are those of binary32.
        return Rounded(self.special(single), exact, ctx.flags)


def _narrow(name: str) -> tuple[str, Format]:
    try:
        own = narrow_name(name)
    except ArgumentError as error:
        raise ArgumentError(f"{error} or binary32") from None
    return own, NARROW_FORMATS[own]
