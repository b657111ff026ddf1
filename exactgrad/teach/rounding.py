"""One scalar rounding: the exact result, how far rounding moves it, and a table of many."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, cached_property
from math import isqrt
from typing import Any

from exactgrad import softfloat as sf
from exactgrad.io.text import table
from exactgrad.softfloat.formats import BINARY32, INFINITY, Format

# The cosine of the smallest subnormal first differs from 1 in its 299th bit.
_PRECISION = 640
# Beyond 2**±this, a value is not held as a fraction: exp(1e38) would fill any memory.
FAR = 4096
_ALMOST_ONE = 1 - Fraction(1, 2**_PRECISION)
CUT_DIGITS = 40

_RATIONAL: dict[str, Callable[..., Fraction]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "fma": lambda a, b, c: a * b + c,
    "sum": lambda *terms: sum(terms, Fraction(0)),
}
# The one operand at which each has a rational value, and that value.
_RATIONAL_AT = {"exp": (0, 1), "cos": (0, 1), "log": (1, 0)} | dict.fromkeys(
    ("expm1", "log1p", "sin", "tanh", "erf"), (0, 0)
)
_POWERS = {"sqrt": Fraction(1, 2), "rsqrt": Fraction(-1, 2)}
ROUNDED_OPERATIONS = frozenset([*_RATIONAL, *_RATIONAL_AT, *_POWERS, "pow"])

SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
HEADINGS = ("operation", "exact", "rounded", "bits", "error (ULP)")
_TABLE_DIGITS, _SHOWN_TERMS = 12, 4


@dataclass(frozen=True)
class Exact:
    """A real number. If `is_cut`, then `value` only stands in for it, and rounds the same way."""

    value: Fraction
    is_cut: bool = False
    far_text: str = ""  # the only true account of a value beyond 2**±FAR

    def digits(self, count: int | None = None) -> str:
        """At most `count` digits, or by default all if they end. Dots follow any that are cut."""
        if self.far_text:
            return self.far_text
        if not self.value:
            return "0"
        size = abs(self.value)
        ends = not self.is_cut and pow(10, size.denominator.bit_length(), size.denominator) == 0
        if count is None:
            count = size.numerator.bit_length() + size.denominator.bit_length()
            count = min(count, FAR) if ends else CUT_DIGITS
        power = _decade(size)
        kept, rest = divmod(size * Fraction(10) ** (count - 1 - power), 1)
        dots = "..." if rest or self.is_cut else ""
        digits = str(kept) if dots else str(kept).rstrip("0")
        sign = "-" if self.value < 0 else ""
        if not -5 < power < min(count, 16):
            return f"{sign}{digits[0]}.{digits[1:]}".rstrip(".") + f"{dots}e{power:+03d}"
        digits, point = "0" * -power + digits.ljust(power + 1, "0"), max(power, 0) + 1
        return f"{sign}{digits[:point]}.{digits[point:]}".rstrip(".") + dots

    def as_json(self) -> dict[str, str | None]:
        is_short = max(map(int.bit_length, self.value.as_integer_ratio())) <= 2 * FAR
        fraction = str(self.value) if is_short and not self.is_cut else None
        return {"decimal": self.digits(), "fraction": fraction}

    def error_of(self, bits: int, fmt: Format = BINARY32) -> Fraction | None:
        """The binary32 `bits` − this, in ULP of the format at this. None after an overflow."""
        power = binade(abs(self.value)) if self.value else 0
        last_place = max(power - fmt.fraction_bits, fmt.min_quantum)
        top_field = (fmt.overflow - 1) >> fmt.fraction_bits
        if not is_finite(bits) or last_place >= fmt.min_quantum + top_field:
            return None
        return (sf.to_fraction(bits) - self.value) / Fraction(2) ** last_place


def is_finite(bits: int) -> bool:
    return bits & INFINITY != INFINITY


def binade(size: Fraction) -> int:
    """⌊log₂ size⌋"""
    power = size.numerator.bit_length() - size.denominator.bit_length()
    return power - (size < Fraction(2) ** power)


def _decade(size: Fraction) -> int:
    power = binade(size) * 30103 // 100000 + 2
    while size < Fraction(10) ** power:
        power -= 1
    return power


def exact_result(op: str, operands: Sequence[int]) -> Exact | None:
    """None where IEEE-754 gives the result by rule: for ±∞ or NaN, at a pole, off the domain."""
    if not all(map(is_finite, operands)):
        return None
    values = [sf.to_fraction(bits) for bits in operands]
    if op in _RATIONAL:
        return None if op == "div" and not values[1] else Exact(_RATIONAL[op](*values))
    x = values[0]
    if op not in _RATIONAL_AT:
        return _power(x, _POWERS.get(op) or values[1])
    if x == _RATIONAL_AT[op][0]:
        return Exact(Fraction(_RATIONAL_AT[op][1]))
    if (op == "log" and x <= 0) or (op == "log1p" and x <= -1):
        return None
    estimate = _estimate(op, x)
    if op in ("tanh", "erf", "expm1") and abs(estimate.value) == 1:
        return Exact(estimate.value * _ALMOST_ONE, is_cut=True)
    return estimate


def _power(x: Fraction, y: Fraction) -> Exact | None:
    if (x == 0 and y < 0) or (x < 0 and y.denominator > 1):
        return None
    while y.denominator > 1:
        root = Fraction(isqrt(x.numerator), isqrt(x.denominator))
        if root * root != x:
            return _estimate("power", x, y)
        x, y = root, 2 * y
    length = max(abs(x.numerator), x.denominator).bit_length() - 1
    return Exact(x**y.numerator) if length * abs(y) <= FAR else _estimate("power", x, y)


@cache
def high_precision() -> Any:
    """A context of our own, so that a user's `mpmath.mp.prec` neither matters nor changes."""
    import mpmath

    context = mpmath.MPContext()
    context.prec = _PRECISION
    return context


def _estimate(function: str, *values: Fraction) -> Exact:
    mp = high_precision()
    return cut_short(getattr(mp, function)(*(mp.mpf(x.numerator) / x.denominator for x in values)))


def cut_short(number: Any) -> Exact:
    """A number of `high_precision()`, which may be of any size."""
    mp = high_precision()
    significand, power = mp.frexp(number)
    near = int(min(max(power, -FAR), FAR))
    value = int(mp.ldexp(significand, _PRECISION)) * Fraction(2) ** (near - _PRECISION)
    return Exact(value, True, "" if near == power else f"about {mp.nstr(number, 6)}")


@dataclass(frozen=True)
class Rounding:
    """`operation` on the bit patterns `operands` gave `bits`.

    It was part of the `phase`, forward or backward, of the tape operation `op`. `run` counts such
    parts, and so separates one `op` from the next of the same name.
    """

    operation: str
    operands: tuple[int, ...]
    bits: int
    op: str | None = None
    phase: str | None = None
    run: int = 0

    @cached_property
    def exact(self) -> Exact | None:
        """None if there is no real value to round, as for 1 / 0 or a NaN."""
        return exact_result(self.operation, self.operands)

    @cached_property
    def error(self) -> Fraction | None:
        """Rounded minus exact, in ULP. None if there is no exact value, or it overflows."""
        return None if self.exact is None else self.exact.error_of(self.bits)

    @property
    def expression(self) -> str:
        shown = [sf.to_decimal(bits) for bits in self.operands[:_SHOWN_TERMS]]
        if self.operation in SYMBOLS:
            return f" {SYMBOLS[self.operation]} ".join(shown)
        more = ", ..." if len(self.operands) > _SHOWN_TERMS else ""
        return f"{self.operation}({', '.join(shown)}{more})"

    def as_json(self) -> dict[str, Any]:
        return {
            "op": self.op,
            "phase": self.phase,
            "operation": self.operation,
            "operands": [f"{bits:08X}" for bits in self.operands],
            "expression": self.expression,
            "exact": self.exact and self.exact.as_json(),
            "bits": f"{self.bits:08X}",
            "rounded": sf.to_decimal(self.bits),
            "error_ulp": None if self.error is None else float(self.error),
        }


class Roundings(list[Rounding]):
    """Prints as a table. `is_cut` if more roundings were made than the list may hold."""

    is_cut = False

    def __str__(self) -> str:
        return "\n".join(_table(self))


def digits_of(bits: int, count: int | None = None) -> str:
    """What a pattern stands for, which its shortest decimal only points to."""
    value = sf.to_fraction(bits) if is_finite(bits) else 0
    return Exact(Fraction(value)).digits(count) if value else sf.to_decimal(bits).removesuffix(".0")


def describe_error(error: Fraction) -> str:
    """Only no error reads as 0, and only a tie as 0.5."""
    size, sign = abs(error), "-" if error < 0 else "+"
    if not size:
        return "0"
    if size in (Fraction(1, 2), 1):
        return f"{sign}{float(size):g}"
    if size < Fraction(1, 10**99):
        return f"{sign}tiny"
    if size < Fraction(1, 1000):
        return f"{float(error):+.0e}"
    return sign + f"{int(size * 1000) / 1000:.3f}".replace("0.500", "0.500...")


def _table(made: Roundings) -> Iterator[str]:
    """A table, with a heading for each tape operation."""
    head, *lines = (f"  {line}" for line in table([HEADINGS, *map(table_row, made)]))
    yield head if made else "  nothing was rounded"
    earlier = None
    for rounding, line in zip(made, lines, strict=True):
        if (owner := (rounding.op, rounding.phase, rounding.run)) != earlier:
            yield f"{rounding.op}, {rounding.phase}" if rounding.op else "outside any operation"
        earlier = owner
        yield line
    if made.is_cut:
        yield f"cut short: more roundings followed these {len(made):,}"


def table_row(rounding: Rounding) -> tuple[str, ...]:
    exact, error = rounding.exact, rounding.error
    return (
        rounding.expression,
        "-" if exact is None else exact.digits(_TABLE_DIGITS),
        digits_of(rounding.bits, _TABLE_DIGITS),
        f"{rounding.bits:08X}",
        "-" if exact is None else "overflow" if error is None else describe_error(error),
    )
