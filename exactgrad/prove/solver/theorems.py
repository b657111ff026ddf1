"""What is claimed of each soft-float function, in the terms of SMT-LIB's IEEE-754.

SMT-LIB defines arithmetic on finite numbers as the exact result, rounded. So where an operation
calls the rounder, the claim is that it hands over the exact result, and `round` proves the rounder.
Everywhere else the result must be that of SMT-LIB's own operation.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple, TypeAlias

import z3

from exactgrad import softfloat
from exactgrad.prove.proof import UndecidedError
from exactgrad.prove.solver.scope import EXPONENTS, FUNCTIONS, KINDS, LONGEST, piece_names
from exactgrad.prove.solver.symbols import Integer, Path, Symbol, Term
from exactgrad.softfloat import conversion, rounding
from exactgrad.softfloat.formats import BINARY32, NARROW_FORMATS

# MODE is a place in MODES, where None stands for a call without a context.
MODE = z3.BitVec("mode", 3)
MODES = ("nearest_even", "nearest_away", "toward_zero", "down", "up", None)
ROUNDING = z3.If(
    MODE == 1,
    z3.RNA(),
    z3.If(MODE == 2, z3.RTZ(), z3.If(MODE == 3, z3.RTN(), z3.If(MODE == 4, z3.RTP(), z3.RNE()))),
)

_SINGLE = z3.Float32()
_PATTERNS = _A, _B, _C = z3.BitVecs("a b c", 32)
_X, _Y, _Z = (z3.fpBVToFP(bits, _SINGLE) for bits in _PATTERNS)
_WIDE = z3.BitVec("a", 64)
_NEGATIVE, _EXPONENT = z3.BitVec("negative", 1), z3.BitVec("exponent", 11)
_SIGNIFICAND = z3.BitVec("significand", LONGEST["round"])
_IS_IN_RANGE = z3.And(_EXPONENT >= EXPONENTS.start, _EXPONENT < EXPONENTS.stop)  # noqa: SIM300

# The lengths of a quotient or a root that may be jammed. What it lacks of the true one is 0, or
# lies between two fractions of _TAIL_BITS bits that are not.
_JAMMED = range(25, 62)
_TAIL_BITS = 64


class Exact(NamedTuple):
    """whole · 2**exponent; and the result if that is 0."""

    whole: Integer
    exponent: Integer
    zero: Term = None


def _patterns(path: Path, inputs: Sequence[Term]) -> list[Any]:
    return [path.unsigned(bits) for bits in inputs]


class Theorem(NamedTuple):
    """For all inputs that meet the condition, in every mode, the function gives `standard`."""

    name: str
    function: Callable[..., Any]
    inputs: Sequence[Term]
    standard: Term
    exact: Callable[..., Exact | None] | None = None
    condition: Term = z3.BoolVal(True)
    arguments: Callable[[Path, Sequence[Term]], list[Any]] = _patterns


# Lemmas are formulas that must hold whatever their variables are.
_Pieces: TypeAlias = dict[str, Theorem | list[Term]]


def is_right(bits: Term, standard: Term) -> Term:
    """SMT-LIB has one NaN, and so has the soft-float: the positive quiet one."""
    if z3.is_bool(standard):
        return (bits == 1) == standard
    value = z3.fpBVToFP(bits, standard.sort())
    return z3.And(value == standard, z3.Implies(z3.fpIsNaN(value), bits == _nan_of(standard)))


def _nan_of(number: Term) -> int:
    return int(((2 << number.ebits()) - 1) << (number.sbits() - 2))


def size_of(standard: Term) -> int:
    return 1 if z3.is_bool(standard) else int(standard.ebits() + standard.sbits())


def bits_of(value: Term) -> int:
    """What the soft-float must return for one of SMT-LIB's values."""
    if z3.is_bool(value):
        return bool(z3.is_true(value))
    return _nan_of(value) if value.isNaN() else int(z3.simplify(z3.fpToIEEEBV(value)).as_long())


def has_length(bits: Term, length: int) -> Term:
    return z3.Extract(bits.size() - 1, length - 1, bits) == 1 if length else bits == 0


def rounded(
    negative: Term, significand: Term, length: int, exponent: Term, mode: Term = ROUNDING
) -> Term:
    """A significand of just this length, put in a format that holds it exactly, and narrowed."""
    if not length:
        return z3.fpFP(negative, z3.BitVecVal(0, 8), z3.BitVecVal(0, 23))
    fraction = z3.Extract(length, 0, z3.Concat(significand, z3.BitVecVal(0, 2)))
    field = exponent + (length - 1 + 1023)
    return z3.fpFPToFP(mode, z3.fpFP(negative, field, fraction), _SINGLE)


def _rounders_arguments(path: Path, inputs: Sequence[Term]) -> list[Any]:
    negative, significand = _patterns(path, inputs[:2])
    significand.bit_length()  # which narrows its term
    return [bool(negative), significand, path.signed(inputs[2])]


def _rounder(length: int) -> Theorem:
    return Theorem(
        "round_to_format",
        rounding.round_to_format,
        [_NEGATIVE, _SIGNIFICAND, _EXPONENT],
        rounded(_NEGATIVE, _SIGNIFICAND, length, _EXPONENT),
        condition=z3.And(has_length(_SIGNIFICAND, length), _IS_IN_RANGE),
        arguments=_rounders_arguments,
    )


def _lengths_cover() -> list[Term]:
    return [z3.Or([has_length(_SIGNIFICAND, n) for n in range(_SIGNIFICAND.size() + 1)])]


def _jamming() -> list[Term]:
    """A whole number of enough bits rounds alike with any fraction but 0, and so with a half."""
    tail, lemmas = z3.BitVec("tail", _TAIL_BITS), []
    for length in _JAMMED:
        whole = z3.Extract(length - 1, 0, _SIGNIFICAND)
        jammed = z3.Concat(whole, z3.If(tail == 0, z3.BitVecVal(0, 1), z3.BitVecVal(1, 1)))
        true = rounded(
            _NEGATIVE, z3.Concat(whole, tail), length + _TAIL_BITS, _EXPONENT + 1 - _TAIL_BITS
        )
        is_same = true == rounded(_NEGATIVE, jammed, length + 1, _EXPONENT)
        lemmas.append(z3.Implies(_IS_IN_RANGE, is_same))
    return lemmas


class _Finite(NamedTuple):
    negative: bool
    significand: Symbol
    exponent: Integer


def _finite(bits: Symbol) -> _Finite | None:
    """The value of a pattern, by IEEE-754's section 3.4."""
    negative, field, fraction = bits >= 1 << 31, bits >> 23 & 0xFF, bits & 0x7FFFFF
    if field == 0xFF:
        return None
    if field == 0:
        return _Finite(negative, fraction, -149)
    return _Finite(negative, fraction + (1 << 23), field - 150)


def _of_finite(exact: Callable[..., Exact | None]) -> Callable[..., Exact | None]:
    def of_patterns(*patterns: Symbol) -> Exact | None:
        values = list(map(_finite, patterns))
        return exact(*values) if all(values) else None

    return of_patterns


def signed(negative: bool, magnitude: Integer) -> Integer:
    return -magnitude if negative else magnitude


def _times(x: _Finite, y: _Finite) -> _Finite:
    return _Finite(x.negative != y.negative, x.significand * y.significand, x.exponent + y.exponent)


def _sum(x: _Finite, y: _Finite) -> Exact:
    high, low = (x, y) if x.exponent > y.exponent else (y, x)
    aligned = high.significand << (high.exponent - low.exponent)
    whole = signed(high.negative, aligned) + signed(low.negative, low.significand)
    zeros = (z3.fpZero(_SINGLE, it.negative) for it in (x, y))
    return Exact(whole, low.exponent, z3.fpAdd(ROUNDING, *zeros))


def _difference(x: _Finite, y: _Finite) -> Exact:
    return _sum(x, y._replace(negative=not y.negative))


def _product(x: _Finite, y: _Finite) -> Exact:
    negative, significand, exponent = _times(x, y)
    return Exact(signed(negative, significand), exponent, z3.fpZero(_SINGLE, negative))


def _fused(x: _Finite, y: _Finite, z: _Finite) -> Exact:
    return _sum(_times(x, y), z)


def _scaling(scaled: Symbol, x: _Finite) -> int | None:
    """By how many places the significand was shifted to give this."""
    places = scaled.bit_length() - x.significand.bit_length()
    return places if places >= 0 and scaled == x.significand << places else None


def _jammed(negative: bool, whole: Symbol, remainder: Symbol, exponent: Integer) -> Exact | None:
    if not 1 << (_JAMMED[0] - 1) <= whole < 1 << _JAMMED[-1]:
        return None
    return Exact(signed(negative, (whole << 1) + (remainder != 0)), exponent - 1)


def _quotient(x: _Finite, y: _Finite) -> Exact | None:
    if (division := x.significand.path.division) is None:
        return None
    numerator, denominator, quotient, remainder = division
    up, down = _scaling(numerator, x), _scaling(denominator, y)
    if up is None or down is None:
        return None
    exponent = x.exponent - y.exponent - up + down
    return _jammed(x.negative != y.negative, quotient, remainder, exponent)


def _root(x: _Finite) -> Exact | None:
    if x.negative or (found := x.significand.path.root) is None:
        return None
    square, root, remainder = found
    up = _scaling(square, x)
    if up is None or (x.exponent - up) & 1:
        return None
    return _jammed(False, root, remainder, (x.exponent - up) >> 1)


def _extreme(is_first: Term) -> Term:
    """IEEE 754-2019's minimum or maximum. SMT-LIB's own are those of 2008, which drop a NaN."""
    return z3.If(z3.Or(z3.fpIsNaN(_X), z3.fpIsNaN(_Y)), z3.fpNaN(_SINGLE), z3.If(is_first, _X, _Y))


def _is_below(x: Term, y: Term) -> Term:
    return z3.Or(z3.fpLT(x, y), z3.And(z3.fpIsNegative(x), z3.fpIsPositive(y)))


def _kinds(bits: Term) -> dict[str, Term]:
    field, signs = z3.Extract(30, 23, bits), {"+": bits >= 0, "-": bits < 0}
    sizes = {"normal": z3.And(field != 0, field != 0xFF), "subnormal": field == 0}
    return {kind: z3.And(signs[kind[0]], sizes[kind[1:]]) for kind in KINDS}


def _by_kind(inputs: Sequence[Term]) -> Iterator[tuple[str, Term]]:
    yield "non-finite", z3.Or([z3.Extract(30, 23, bits) == 0xFF for bits in inputs])
    for kinds in product(*(_kinds(bits).items() for bits in inputs)):
        names, conditions = zip(*kinds, strict=True)
        yield ",".join(names), z3.And(conditions)


def _is_special(bits: Term) -> Term:
    return z3.Or(z3.Extract(30, 0, bits) == 0, z3.Extract(30, 23, bits) == 0xFF)


def _by_dividend() -> Iterator[tuple[str, Term]]:
    is_special = z3.Or([_is_special(bits) for bits in (_A, _B)])
    yield "special", is_special
    magnitude = z3.Extract(30, 0, _A)
    yield "normal", z3.And(z3.Not(is_special), z3.UGE(magnitude, 1 << 23))
    for length in range(1, 24):
        yield str(length), z3.And(z3.Not(is_special), has_length(magnitude, length))


def _split(theorem: Theorem, cases: Iterable[tuple[str, Term]]) -> _Pieces:
    parts = {name: theorem._replace(condition=condition) for name, condition in cases}
    return {"cover": [z3.Or([part.condition for part in parts.values()])], **parts}


def _plain(name: str, inputs: Sequence[Term], standard: Term) -> Theorem:
    return Theorem(name, getattr(softfloat, name), inputs, standard)


def _arithmetic(
    name: str, standard: Any, exact: Callable[..., Exact | None], arity: int
) -> Theorem:
    result = standard(ROUNDING, *(_X, _Y, _Z)[:arity])
    return _plain(name, _PATTERNS[:arity], result)._replace(exact=_of_finite(exact))


def _narrowed(exponent_bits: int, precision: int) -> Term:
    return z3.fpFPToFP(ROUNDING, _X, z3.FPSort(exponent_bits, precision))


def _conversion(name: str, standard: Term) -> Theorem:
    def convert(bits: int, ctx: Any) -> int:
        return conversion.convert(bits, BINARY32, NARROW_FORMATS[name], ctx)

    return Theorem(f"convert to {name}", convert, [_A], standard)


def piece_of(name: str, piece: str) -> Theorem | list[Term]:
    if name == "round":
        lemmas = {"cover": _lengths_cover, "jam": _jamming}
        return lemmas[piece]() if piece in lemmas else _rounder(int(piece))
    pieces = _pieces_of(name)
    if list(pieces) != piece_names(name):
        raise UndecidedError("its cases are not those that were planned")
    return pieces[piece]


def _pieces_of(name: str) -> _Pieces:
    pair = [_A, _B]
    if name == "add":
        return _split(_arithmetic(name, z3.fpAdd, _sum, 2), _by_kind(pair))
    if name == "sub":
        return _split(_arithmetic(name, z3.fpSub, _difference, 2), _by_kind(pair))
    if name == "fma":
        return _split(_arithmetic(name, z3.fpFMA, _fused, 3), _by_kind(_PATTERNS))
    if name == "div":
        return _split(_arithmetic(name, z3.fpDiv, _quotient, 2), _by_dividend())
    if name == "narrow":
        single = z3.fpFPToFP(ROUNDING, z3.fpBVToFP(_WIDE, z3.Float64()), _SINGLE)
        return {
            "to_binary16": _plain("to_binary16", [_A], _narrowed(5, 11)),
            "to_bfloat16": _plain("to_bfloat16", [_A], _narrowed(8, 8)),
            "from_binary64": _plain("from_binary64", [_WIDE], single),
            "tf32": _conversion("tf32", _narrowed(8, 11)),
            "fp8_e5m2": _conversion("fp8_e5m2", _narrowed(5, 3)),
        }
    relations = {"eq": z3.fpEQ(_X, _Y), "lt": z3.fpLT(_X, _Y), "le": z3.fpLEQ(_X, _Y)}
    wholes = [
        _arithmetic("mul", z3.fpMul, _product, 2),
        _arithmetic("sqrt", z3.fpSqrt, _root, 1),
        *(_plain(it, pair, relations[it[:2]]) for it in FUNCTIONS["compare"]),
        _plain("minimum", pair, _extreme(_is_below(_X, _Y))),
        _plain("maximum", pair, _extreme(_is_below(_Y, _X))),
    ]
    return {it.name: it for it in wholes if it.name in FUNCTIONS[name]}
