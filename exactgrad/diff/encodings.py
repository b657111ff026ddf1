"""How a dump's bytes stand for numbers. All is integer work, which no mode of the CPU can alter."""

from dataclasses import dataclass
from decimal import ROUND_HALF_EVEN, Context
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from exactgrad import softfloat as sf
from exactgrad.backends.elements import BY_DTYPE
from exactgrad.errors import ArgumentError
from exactgrad.softfloat.formats import (
    BFLOAT16,
    BINARY16,
    BINARY32,
    BINARY64,
    FP8_E4M3,
    FP8_E5M2,
    Format,
)

# Of a numpy integer type, or of Python's own integers where 64 bits are too few.
Integers: TypeAlias = NDArray[Any]
Mask: TypeAlias = NDArray[np.bool_]

_LOW_63 = (1 << 63) - 1
_EXTENDED = Format(15, 63)  # x87's, without its explicit leading bit


class Parts(NamedTuple):
    negative: Mask
    magnitude: Integers  # how many steps lead from zero to the number
    is_nan: Mask


@dataclass(frozen=True)
class Encoding:
    """An integer type, unless it is a `Float`."""

    name: str
    size: int  # in bytes, with any padding

    def bits(self, data: bytes, byte_order: str) -> Integers:
        return np.frombuffer(data, f"{byte_order}u{self.size}").astype(f"u{self.size}", copy=False)

    def hex(self, bits: int) -> str:
        return f"{bits:0{2 * self.size}X}"

    def decimal(self, bits: int) -> str:
        return str(self.whole_numbers(np.array([bits], f"u{self.size}"))[0])

    def whole_numbers(self, bits: Integers) -> Integers:
        return bits.view(f"i{self.size}") if self.name.startswith("int") else bits


@dataclass(frozen=True)
class Float(Encoding):
    format: Format

    def parts(self, bits: Integers) -> Parts:
        words = bits if self.size > 8 else bits.astype(np.uint64).view(np.int64)
        magnitude = words & (self.format.sign_bit - 1)
        negative = words != magnitude
        if self.format.variant == "fnuz":
            return Parts(negative, magnitude, negative & (magnitude == 0))
        return Parts(
            negative, magnitude, magnitude >= self.format.overflow + (not self.format.variant)
        )

    def unpack(self, magnitude: Integers) -> tuple[Integers, Integers]:
        """Significands and exponents, for the values significand · 2**exponent."""
        binade = np.maximum((magnitude >> self.format.fraction_bits) - 1, 0)
        return magnitude - (binade << self.format.fraction_bits), binade + self.format.min_quantum

    def bits(self, data: bytes, byte_order: str) -> Integers:
        if self.size <= 8:
            return super().bits(data, byte_order)
        order: Any = "big" if byte_order == ">" else "little"
        starts = range(0, len(data), self.size)
        return np.array([int.from_bytes(data[i : i + self.size], order) for i in starts], object)

    def decimal(self, bits: int) -> str:
        """With enough digits to tell it from its neighbours."""
        if self == FLOAT32:
            return sf.to_decimal(bits)
        negative, magnitude, is_nan = self.parts(np.array([bits], object))
        sign = "-" if negative[0] else ""
        if is_nan[0] or magnitude[0] == self.format.overflow:
            return "nan" if is_nan[0] else f"{sign}inf"
        significand, exponent = (int(part[0]) for part in self.unpack(magnitude))
        context = Context(2 + (self.format.fraction_bits + 1) * 302 // 1000, ROUND_HALF_EVEN)
        value = context.divide(significand << max(exponent, 0), 1 << max(-exponent, 0))
        return f"{sign}{value:g}"


class _X87(Float):
    """80 bits that spell out the significand's leading bit, and then padding of any content."""

    def bits(self, data: bytes, byte_order: str) -> Integers:
        bits = super().bits(data, byte_order) & ((1 << 80) - 1)
        if (((bits >> 63 & 1) == 1) != ((bits >> 64 & 0x7FFF) != 0)).any():
            raise ArgumentError("its long doubles are not x87 numbers; see --long-double")
        return bits

    def hex(self, bits: int) -> str:
        return f"{bits:020X}"

    def parts(self, bits: Integers) -> Parts:
        return super().parts(bits >> 64 << 63 | bits & _LOW_63)


FLOAT16, FLOAT32 = Float("float16", 2, BINARY16), Float("float32", 4, BINARY32)
FLOAT64 = Float("float64", 8, BINARY64)
LONG_DOUBLES = {
    "x87": _X87("x87", 16, _EXTENDED),
    "binary128": Float("binary128", 16, Format(15, 112)),
}

# By numpy's letter and size in bytes. What "f16" means depends on the machine that wrote it.
NUMPY_TYPES: dict[str, Encoding] = {
    "b1": Encoding("bool", 1),
    **{f"i{size}": Encoding(f"int{8 * size}", size) for size in (1, 2, 4, 8)},
    **{f"u{size}": Encoding(f"uint{8 * size}", size) for size in (1, 2, 4, 8)},
    **{f"f{kind.size}": kind for kind in (FLOAT16, FLOAT32, FLOAT64, _X87("x87", 12, _EXTENDED))},
}
SAFETENSORS_TYPES: dict[str, Encoding] = {
    "BOOL": NUMPY_TYPES["b1"],
    **{f"{c.upper()}{8 * n}": NUMPY_TYPES[f"{c}{n}"] for c in "iu" for n in (1, 2, 4, 8)},
    **{f"F{8 * kind.size}": kind for kind in (FLOAT16, FLOAT32, FLOAT64)},
    "BF16": Float("bfloat16", 2, BFLOAT16),
    "F8_E5M2": Float("float8_e5m2", 1, FP8_E5M2),
    "F8_E4M3": Float("float8_e4m3fn", 1, FP8_E4M3),
    "F8_E5M2FNUZ": Float("float8_e5m2fnuz", 1, Format(5, 2, "fnuz")),
    "F8_E4M3FNUZ": Float("float8_e4m3fnuz", 1, Format(4, 3, "fnuz")),
}


def encoding_of(dtype: np.dtype[Any]) -> Encoding:
    """Of an array in memory."""
    kind = BY_DTYPE.get(dtype)
    return SAFETENSORS_TYPES[kind.code] if kind else NUMPY_TYPES[f"{dtype.kind}{dtype.itemsize}"]


def native_long_double() -> str | None:
    return {63: "x87", 112: "binary128"}.get(int(np.finfo(np.longdouble).nmant))
