"""Integers that also write down, as bit-vectors, what is done to them.

A function runs on real values, so it takes one path. Each comparison adds its outcome to that
path's conditions, and the result's term is then the result for every input that meets them.

No term overflows. A symbol carries bounds, in Python's integers, on all the values that it can
have on its path, and each operation is made wide enough for the bounds of its result.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

import z3

Term: TypeAlias = Any  # one of z3's
Integer: TypeAlias = "Symbol | int"
_Operator: TypeAlias = Callable[[Any, Any], Any]

_LONGEST_SHIFT = 1024


class Unfollowed(BaseException):
    """Something that a symbol cannot do as an `int` would. No `except Exception` may hide it."""


class Path:
    """One run, on the values that a model gives to the variables.

    A solver is slow on wide products, quotients and roots, so they are unknowns: what holds for
    every number within the bounds holds for the true one.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.conditions: list[Term] = []
        self.unknowns = 0
        self.division: tuple[Symbol, Symbol, Symbol, Symbol] | None = None
        self.root: tuple[Symbol, Symbol, Symbol] | None = None
        # What the unknowns really are. No proof uses this; it helps to find a counterexample.
        self.definitions: list[Term] = []
        self._products: list[tuple[Symbol, Symbol, Symbol]] = []
        self._shifts: list[tuple[Symbol, Symbol, Symbol]] = []

    def decide(self, condition: Term, outcome: bool) -> bool:
        self.conditions.append(condition if outcome else z3.Not(condition))
        return outcome

    def signed(self, bits: Term) -> Symbol:
        half = 1 << (bits.size() - 1)
        return self._read(bits, -half, half - 1)

    def unsigned(self, bits: Term) -> Symbol:
        return self._read(z3.ZeroExt(1, bits), 0, (1 << bits.size()) - 1)

    def unknown(self, least: int, most: int) -> Symbol:
        self.unknowns += 1
        width = _width_for(least, most)
        free = z3.BitVec(f"unknown {self.unknowns} of {width} bits", width)
        return self._read(z3.If(z3.And(free >= least, free <= most), free, least), least, most)

    def _read(self, term: Term, least: int, most: int) -> Symbol:
        value = self.model.eval(term, model_completion=True).as_signed_long()
        return Symbol(self, term, value, least, most)

    def multiply(self, x: Symbol, y: Symbol) -> Symbol:
        for left, right, product in self._products:
            if (x == left and y == right) or (x == right and y == left):
                return product
        product = self.unknown(*_extremes(operator.mul, x, y))
        self.definitions.append(relation(operator.eq, product, _product(x, y)))
        self._products.append((x, y, product))
        return product

    def shift(self, x: Symbol, count: Symbol) -> Symbol:
        """Equal shifts share a term, as a solver is slow to see that two shifters agree."""
        for earlier, places, shifted in self._shifts:
            if x == earlier and count == places:
                return shifted
        self._shifts.append((x, count, _monotonic(operator.lshift, x, count)))
        return self._shifts[-1][2]

    def divmod(self, numerator: Symbol, denominator: Symbol) -> tuple[Integer, Integer]:
        if numerator < 0 or denominator <= 0:
            raise Unfollowed("divmod of a negative number, or by 0")
        if not numerator:
            return 0, 0
        quotient = self.unknown(*_extremes(operator.floordiv, numerator, denominator))
        remainder = self.unknown(0, denominator.most - 1)
        self.definitions += [
            relation(operator.eq, numerator, _product(quotient, denominator) + remainder),
            relation(operator.lt, remainder, denominator),
        ]
        self.division = numerator, denominator, quotient, remainder
        return quotient, remainder

    def isqrt(self, square: Symbol) -> Symbol:
        if square < 0:
            raise Unfollowed("isqrt of a negative number")
        square.bit_length()  # which tightens its bounds
        root = self.unknown(math.isqrt(square.least), math.isqrt(square.most))
        remainder = self.unknown(0, 2 * root.most)
        self.definitions += [
            relation(operator.eq, square, _product(root, root) + remainder),
            relation(operator.le, remainder, root << 1),
        ]
        self._products.append((root, root, square - remainder))
        self.root = square, root, remainder
        return root


def value_of(x: Any) -> Any:
    return x.value if isinstance(x, Symbol) else x


def bounds_of(x: Integer) -> tuple[int, int]:
    if isinstance(x, Symbol):
        return x.least, x.most
    if not isinstance(x, int):
        raise Unfollowed(f"an integer meets a {type(x).__name__}")
    return x, x


def _width_for(*numbers: int) -> int:
    """In two's complement."""
    return 1 + max((~number if number < 0 else number).bit_length() for number in numbers)


def width_of(*integers: Integer) -> int:
    return _width_for(*(bound for x in integers for bound in bounds_of(x)))


def term_of(x: Integer, width: int) -> Term:
    if width < width_of(x):
        raise Unfollowed("a bit-vector would overflow")
    if not isinstance(x, Symbol):
        return z3.BitVecVal(int(x), width)
    spare = width - x.term.size()
    if spare < 0:
        return z3.Extract(width - 1, 0, x.term)
    return z3.SignExt(spare, x.term) if spare else x.term


def relation(compare: _Operator, x: Integer, y: Integer) -> Term:
    """A comparison as a term, which decides nothing."""
    width = width_of(x, y)
    return compare(term_of(x, width), term_of(y, width))


def _path_of(x: Any, y: Any) -> Path:
    path: Path = (x if isinstance(x, Symbol) else y).path
    return path


def _applied(op: _Operator, x: Integer, y: Integer, least: int, most: int) -> Symbol:
    width = width_of(x, y, least, most)
    term = op(term_of(x, width), term_of(y, width))
    return Symbol(_path_of(x, y), term, op(value_of(x), value_of(y)), least, most)


def _extremes(op: _Operator, x: Integer, y: Integer) -> tuple[int, int]:
    """Of an operation that only rises or only falls with each operand, if the other is fixed."""
    corners = [op(left, right) for left in bounds_of(x) for right in bounds_of(y)]
    return min(corners), max(corners)


def _monotonic(op: _Operator, x: Integer, y: Integer) -> Symbol:
    return _applied(op, x, y, *_extremes(op, x, y))


def _bitwise(op: _Operator, x: Integer, y: Integer) -> Symbol:
    half = 1 << (width_of(x, y) - 1)
    naturals = [most for least, most in map(bounds_of, (x, y)) if least >= 0]
    if op is operator.and_ and naturals:
        return _applied(op, x, y, 0, min(naturals))
    return _applied(op, x, y, 0 if len(naturals) == 2 else -half, half - 1)


def _product(x: Integer, y: Integer) -> Symbol:
    return _monotonic(operator.mul, x, y)


def _shifted(op: _Operator, x: Integer, count: Integer) -> Symbol:
    if count < 0 or (op is operator.lshift and count > _LONGEST_SHIFT):
        raise Unfollowed(f"a shift by {value_of(count)} places")
    if op is operator.lshift and isinstance(x, Symbol) and isinstance(count, Symbol):
        return x.path.shift(x, count)
    return _monotonic(op, x, count)


def _is_below(x: Integer, y: Integer) -> bool:
    (x_least, x_most), (y_least, y_most) = bounds_of(x), bounds_of(y)
    if x_most < y_least or x_least >= y_most:
        return x_most < y_least
    if _path_of(x, y).decide(relation(operator.lt, x, y), value_of(x) < value_of(y)):
        _confine(x, x_least, y_most - 1)
        _confine(y, x_least + 1, y_most)
        return True
    _confine(x, y_least, x_most)
    _confine(y, y_least, x_most)
    return False


def _confine(x: Integer, least: int, most: int) -> None:
    """Only after a condition of the path has said so."""
    if isinstance(x, Symbol):
        x.least, x.most = max(x.least, least), min(x.most, most)


def _is_equal(x: Symbol, y: Integer) -> bool:
    least, most = bounds_of(y)
    if x is y or x.most < least or x.least > most:
        return x is y
    is_equal = x.path.decide(relation(operator.eq, x, y), x.value == value_of(y))
    if is_equal:
        _confine(x, least, most)
    elif least == most:
        _confine(x, x.least + (x.least == least), x.most - (x.most == most))
    return is_equal


def _methods(apply: Callable[..., Any], op: _Operator) -> tuple[_Operator, _Operator]:
    """An operator, and its reflection."""
    return lambda x, y: apply(op, x, y), lambda x, y: apply(op, y, x)


class Symbol:
    """It is no subclass of `int`, so nothing can read its value without a condition to say so."""

    __slots__ = ("least", "most", "path", "term", "value")

    def __init__(self, path: Path, term: Term, value: int, least: int, most: int) -> None:
        if not least <= value <= most:
            raise Unfollowed("an integer is outside its bounds")
        self.path, self.term, self.value, self.least, self.most = path, term, value, least, most

    __add__, __radd__ = _methods(_monotonic, operator.add)
    __sub__, __rsub__ = _methods(_monotonic, operator.sub)
    __and__, __rand__ = _methods(_bitwise, operator.and_)
    __or__, __ror__ = _methods(_bitwise, operator.or_)
    __xor__, __rxor__ = _methods(_bitwise, operator.xor)
    __lshift__, __rlshift__ = _methods(_shifted, operator.lshift)
    __rshift__, __rrshift__ = _methods(_shifted, operator.rshift)

    def __mul__(self, other: Integer) -> Symbol:
        if isinstance(other, Symbol):
            return self.path.multiply(self, other)
        return _product(self, other)

    __rmul__ = __mul__

    def __floordiv__(self, divisor: int) -> Symbol:
        return _shifted(operator.rshift, self, _exponent_of(divisor))

    def __mod__(self, divisor: int) -> Symbol:
        return _bitwise(operator.and_, self, (1 << _exponent_of(divisor)) - 1)

    def __divmod__(self, divisor: Integer) -> tuple[Integer, Integer]:
        if isinstance(divisor, Symbol):
            return self.path.divmod(self, divisor)
        return self // divisor, self % divisor

    def __neg__(self) -> Symbol:
        return _monotonic(operator.sub, 0, self)

    def __invert__(self) -> Symbol:
        return _monotonic(operator.sub, -1, self)

    def __abs__(self) -> Symbol:
        return -self if self < 0 else self

    def __lt__(self, other: Integer) -> bool:
        return _is_below(self, other)

    def __gt__(self, other: Integer) -> bool:
        return _is_below(other, self)

    def __le__(self, other: Integer) -> bool:
        return not _is_below(other, self)

    def __ge__(self, other: Integer) -> bool:
        return not _is_below(self, other)

    def __eq__(self, other: Any) -> bool:
        return _is_equal(self, other)

    def __bool__(self) -> bool:
        return not _is_equal(self, 0)

    def __index__(self) -> int:
        """A path for each value."""
        _is_equal(self, self.value)
        return self.value

    def bit_length(self) -> int:
        """A path for each length."""
        if self < 0:
            return (-self).bit_length()
        length = self.value.bit_length()
        if not length:
            return self.__index__()
        bits = term_of(self, width_of(self))
        self.path.decide(z3.Extract(bits.size() - 1, length - 1, bits) == 1, True)
        _confine(self, 1 << (length - 1), (1 << length) - 1)
        lead = z3.BitVecVal(1, 2)  # a constant, of which the solver makes much
        self.term = z3.Concat(lead, z3.Extract(length - 2, 0, bits)) if length > 1 else lead
        return length

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for isinstance and match
        return int

    def _refuse(self, *_: object) -> NoReturn:
        raise Unfollowed("it hashes or prints an integer, or makes a float or a power of it")

    __hash__ = __repr__ = __format__ = __float__ = __round__ = __pos__ = _refuse
    __pow__ = __rpow__ = __truediv__ = __rtruediv__ = _refuse

    def __rfloordiv__(self, _: int) -> NoReturn:
        raise Unfollowed("it divides a constant by a variable")

    __rmod__ = __rdivmod__ = __rfloordiv__

    def __getattr__(self, name: str) -> NoReturn:
        raise Unfollowed(f"it reads an integer's {name}")


def _exponent_of(power: Integer) -> int:
    if isinstance(power, Symbol) or bounds_of(power)[0] <= 0 or power.bit_count() != 1:
        raise Unfollowed("// or % by anything but a constant power of two")
    return power.bit_length() - 1
