"""The language of formulas: straight-line scalar code that every backend can run.

A formula is a plain function of `Scalar`s, such as `lambda g, y: g * (1 - y * y)`. Each operator
is one operation in the backend's format, in the order written, and each Python number is rounded
to that format once. The reference calls a formula per element; the other backends trace it once.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import NoReturn, TypeAlias, TypeVar

from exactgrad.errors import ArgumentTypeError
from exactgrad.softfloat.formats import BINARY32, Format

Number: TypeAlias = int | float | Fraction | Decimal | str
Operand: TypeAlias = "Scalar | Number"
Formula: TypeAlias = "Callable[..., Scalar | tuple[Scalar, ...]]"

_Formula = TypeVar("_Formula", bound=Formula)
# Formulas whose purpose is to round. They mean nothing in any arithmetic but binary32.
STAIRCASES: list[Formula] = []


class Scalar:
    """One value inside a formula: a number, or the condition that a comparison gives."""

    __slots__ = ()

    format: Format = BINARY32  # for the few constants that depend on it

    def apply(self, op: str, *operands: Operand) -> Scalar:
        """Carry out `op` in this scalar's own arithmetic."""
        raise NotImplementedError

    def __add__(self, other: Operand) -> Scalar:
        return self.apply("add", self, other)

    def __radd__(self, other: Operand) -> Scalar:
        return self.apply("add", other, self)

    def __sub__(self, other: Operand) -> Scalar:
        return self.apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Scalar:
        return self.apply("sub", other, self)

    def __mul__(self, other: Operand) -> Scalar:
        return self.apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Scalar:
        return self.apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Scalar:
        return self.apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Scalar:
        return self.apply("div", other, self)

    def __neg__(self) -> Scalar:
        return self.apply("neg", self)

    def __abs__(self) -> Scalar:
        return self.apply("abs", self)

    def __lt__(self, other: Operand) -> Scalar:
        return self.apply("lt", self, other)

    def __le__(self, other: Operand) -> Scalar:
        return self.apply("le", self, other)

    def __gt__(self, other: Operand) -> Scalar:
        return self.apply("lt", other, self)

    def __ge__(self, other: Operand) -> Scalar:
        return self.apply("le", other, self)

    def __eq__(self, other: Operand) -> Scalar:  # type: ignore[override]
        return self.apply("eq", self, other)

    def __ne__(self, other: Operand) -> Scalar:  # type: ignore[override]
        return ~(self == other)

    def __and__(self, other: Operand) -> Scalar:
        return self.apply("and", self, other)

    def __or__(self, other: Operand) -> Scalar:
        return self.apply("or", self, other)

    def __invert__(self) -> Scalar:
        return self.apply("not", self)

    def __bool__(self) -> NoReturn:
        raise ArgumentTypeError("a formula cannot branch on a value: use select(condition, a, b)")


def _apply(op: str, *operands: Operand) -> Scalar:
    for operand in operands:
        if isinstance(operand, Scalar):
            return operand.apply(op, *operands)
    raise ArgumentTypeError(f"{op} in a formula needs at least one of the formula's own values")


def select(condition: Scalar, if_true: Operand, if_false: Operand) -> Scalar:
    return _apply("select", condition, if_true, if_false)


def is_nan(x: Scalar) -> Scalar:
    return x != x


def fma(a: Operand, b: Operand, c: Operand) -> Scalar:
    """a · b + c, rounded once."""
    return _apply("fma", a, b, c)


def sqrt(x: Scalar) -> Scalar:
    return _apply("sqrt", x)


def exp(x: Scalar) -> Scalar:
    return _apply("exp", x)


def log(x: Scalar) -> Scalar:
    return _apply("log", x)


def sin(x: Scalar) -> Scalar:
    return _apply("sin", x)


def cos(x: Scalar) -> Scalar:
    return _apply("cos", x)


def tanh(x: Scalar) -> Scalar:
    return _apply("tanh", x)


def erf(x: Scalar) -> Scalar:
    return _apply("erf", x)


def power(x: Operand, y: Operand) -> Scalar:
    return _apply("pow", x, y)


@dataclass(slots=True)
class Accumulating:
    """The formula `total + term(*operands)`, so that `dx += …` takes one pass."""

    term: Callable[..., Scalar]

    def __call__(self, total: Scalar, *operands: Scalar) -> Scalar:
        return total + self.term(*operands)


def results_of(formula: Formula, *operands: Scalar) -> tuple[Scalar, ...]:
    """Call a formula, and give its one or several results as a tuple."""
    returned = formula(*operands)
    results = returned if isinstance(returned, tuple) else (returned,)
    if not results or not all(isinstance(result, Scalar) for result in results):
        raise ArgumentTypeError("a formula must return values computed from its arguments")
    return results


def staircase(formula: _Formula) -> _Formula:
    """Mark a formula that rounds its first operand, so that it does so at high precision too."""
    STAIRCASES.append(formula)
    return formula
