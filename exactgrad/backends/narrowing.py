"""The formula that rounds to a narrow format, for `round_to` and for tensor cores' operands."""

from fractions import Fraction
from functools import lru_cache

from exactgrad.backends.formula import Number, Scalar, select, staircase
from exactgrad.softfloat.formats import BINARY32, Format

_TWO = Fraction(2)
_HEADROOM = _TWO**32


def signed_like(x: Scalar, size: Scalar) -> Scalar:
    return select(x == 0, x, select(x < 0, -size, size))


def largest_finite(fmt: Format) -> Fraction:
    field, fraction = divmod(fmt.overflow - 1, fmt.hidden_bit)
    return (fmt.hidden_bit + fraction) * _TWO ** (fmt.min_quantum + field - 1)


@staircase
def rounded(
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
    return signed_like(x, y)


@lru_cache(maxsize=16)
def limits(fmt: Format, flush_to_zero: bool = False) -> tuple[Number, ...]:
    """The operands of `rounded` after x."""
    dropped = _TWO ** (BINARY32.precision - fmt.precision)
    least = _TWO ** (fmt.min_quantum + fmt.fraction_bits)
    least_kept, overflow = least if flush_to_zero else 0, "nan" if fmt.variant else "inf"
    return dropped + 1, dropped * least, least, least_kept, largest_finite(fmt), overflow
