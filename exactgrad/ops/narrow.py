"""Rounding to formats narrower than binary32. The values stay in binary32, which holds them all."""

from fractions import Fraction
from typing import NamedTuple

from exactgrad.backends.arrays import Array
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Scalar, select, staircase
from exactgrad.errors import ArgumentError, ArgumentTypeError
from exactgrad.ops.define import Result, operation
from exactgrad.shapes import flag
from exactgrad.tape import Gradient

_TWO = Fraction(2)
_PRECISION = 24
_HEADROOM = _TWO**32


class NarrowFormat(NamedTuple):
    name: str
    precision: int  # significant bits, the hidden one included
    least_normal: Fraction
    largest: Fraction
    overflow: str
    aliases: tuple[str, ...]


FORMATS = (
    NarrowFormat("binary16", 11, _TWO**-14, Fraction(65504), "inf", ("float16", "fp16", "half")),
    NarrowFormat("bfloat16", 8, _TWO**-126, _TWO**128 - _TWO**120, "inf", ("bf16",)),
    NarrowFormat("tf32", 11, _TWO**-126, _TWO**128 - _TWO**117, "inf", ("tensorfloat32",)),
    NarrowFormat("fp8_e4m3", 4, _TWO**-6, Fraction(448), "nan", ("e4m3", "e4m3fn")),
    NarrowFormat("fp8_e5m2", 3, _TWO**-14, Fraction(57344), "inf", ("e5m2",)),
)


def narrow_format(name: str) -> NarrowFormat:
    """The format of this name or alias, in any letter case."""
    if not isinstance(name, str):
        raise ArgumentTypeError(f"a format is a name such as 'bfloat16', not {name!r:.40}")
    key = "".join(filter(str.isalnum, name.lower()))
    for narrow in FORMATS:
        prefixes = ("", "fp8", "float8") if narrow.name.startswith("fp8") else ("",)
        if key == narrow.name or key in (p + alias for p in prefixes for alias in narrow.aliases):
            return narrow
    names = ", ".join(narrow.name for narrow in FORMATS)
    raise ArgumentError(f"there is no format {name!r:.40}: choose from {names}")


@staircase
def _rounded(
    x: Scalar,
    splitter: Scalar,
    shifter: Scalar,
    least_normal: Scalar,
    least_kept: Scalar,
    largest: Scalar,
    overflow: Scalar,
) -> Scalar:
    size = abs(x)
    # Veltkamp's split keeps the leading bits, to nearest even. Its product must not overflow.
    scaled = size * select(size > 1, 1 / _HEADROOM, 1)
    spread = scaled * splitter
    normal = (spread - (spread - scaled)) * select(size > 1, _HEADROOM, 1)
    # The shifter's last place is the format's least subnormal, so adding it rounds to those.
    y = select(size < least_normal, (size + shifter) - shifter, normal)
    y = select(y < least_kept, 0, y)
    y = select((y > largest) | (size == "inf"), overflow, y)
    return select(x == 0, x, select(x < 0, -y, y))


def narrowed(be: Backend, x: Array, format: str, *, flush_to_zero: bool = False) -> Array:
    """`round_to` for an array, off the tape."""
    narrow = narrow_format(format)
    dropped = _TWO ** (_PRECISION - narrow.precision)
    least = narrow.least_normal
    least_kept = least if flag(flush_to_zero, "flush_to_zero") else 0
    return be.map(
        _rounded,
        x,
        dropped + 1,
        dropped * least,
        least,
        least_kept,
        narrow.largest,
        narrow.overflow,
    )


@operation(operands=1)
def round_to(be: Backend, x: Array, format: str, *, flush_to_zero: bool = False) -> Result:
    """The nearest values of binary16, bfloat16, tf32, fp8_e4m3 or fp8_e5m2, ties to even.

    Overflow gives an infinity, or NaN in fp8_e4m3, which has none. `flush_to_zero` acts after the
    rounding: a subnormal result becomes a zero of its sign. The gradient passes straight through.
    """

    def backward(g: Array, dx: Gradient) -> None:
        dx.add_gradient(g)

    return narrowed(be, x, format, flush_to_zero=flush_to_zero), backward
