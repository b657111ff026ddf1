"""A formula written down as typed instructions: what the fast backends run or compile.

| Instruction | Operands | Meaning |
| --- | --- | --- |
| input | | the formula's argument number `detail` |
| constant | | the bits `detail` (for i64 the signed value) |
| add sub mul | f32, f64, i64 | one IEEE operation; integers wrap |
| div neg abs sqrt | f32, f64 | one IEEE operation |
| mul_add | f64 | a · b + c, fused or not as the backend likes: only for tested estimates |
| lt le eq | f32, f64, i64 | false on NaN; integers are signed |
| and or | bool, i64 | bitwise |
| not | bool | |
| select | bool, any, any | |
| shift_left shift_right | i64 | by the constant `detail`; the right shift is logical |
| widen narrow | f32, f64 | conversion, to nearest even |
| to_bits from_bits | f64, i64 | the same 64 bits |
| lookup | i64 | the f64 with bits `detail[index mod len(detail)]`; the length is a power of two |
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from exactgrad import softfloat as sf
from exactgrad.backends.arrays import binary64_bits
from exactgrad.backends.formula import Number, Operand, Scalar
from exactgrad.errors import ArgumentTypeError

Kind: TypeAlias = Literal["f32", "f64", "i64", "bool"]

_FLOATS = ("f32", "f64")
_NUMBERS = (*_FLOATS, "i64")
_OPERAND_KINDS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("add", "sub", "mul", "lt", "le", "eq"), _NUMBERS),
    **dict.fromkeys(("div", "neg", "abs", "sqrt"), _FLOATS),
    **dict.fromkeys(("and", "or"), ("bool", "i64")),
    "not": ("bool",),
    "mul_add": ("f64",),
}
_COMPARISONS = ("lt", "le", "eq")


class Instruction(NamedTuple):
    op: str
    kind: Kind  # of the result
    operands: tuple[int, ...] = ()  # positions of earlier instructions
    detail: Any = None


@dataclass(frozen=True, eq=False)
class Program:
    """Equal programs are one object (see `trace`), so caches can key on identity."""

    arity: int
    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]
    # Where this condition holds, an estimate was too close to call and the reference must decide.
    doubt: int | None


class Recorder:
    """Collects the instructions of one formula. `expansions` spell out the compound operations."""

    def __init__(self, expansions: Mapping[str, Callable[..., Scalar]]) -> None:
        self.expansions = expansions
        self.positions: dict[Instruction, int] = {}
        self.doubt: Scalar | None = None

    def emit(self, op: str, kind: Kind, *operands: Traced, detail: Any = None) -> Traced:
        instruction = Instruction(op, kind, tuple(operand.position for operand in operands), detail)
        return Traced(self, self.positions.setdefault(instruction, len(self.positions)), kind)

    def lift(self, operand: Operand, kind: Kind) -> Traced:
        """The operand as a traced value of `kind`; a Python number becomes a constant."""
        if isinstance(operand, Traced) and operand.kind == kind:
            return operand
        if isinstance(operand, Scalar) or kind == "bool":
            raise ArgumentTypeError("a formula mixes conditions and numbers: use select")
        return self.emit("constant", kind, detail=_constant_bits(operand, kind))

    def add_doubt(self, condition: Scalar) -> None:
        self.doubt = condition if self.doubt is None else self.doubt | condition


def _constant_bits(number: Number, kind: Kind) -> int:
    if kind == "f32":
        return sf.from_number(number)
    return binary64_bits(number) if kind == "f64" else int(number)


def _kind_of(operands: Sequence[Operand], default: Kind) -> Kind:
    return next((operand.kind for operand in operands if isinstance(operand, Traced)), default)


class Traced(Scalar):
    """A scalar that records what is done to it."""

    __slots__ = ("kind", "position", "recorder")

    def __init__(self, recorder: Recorder, position: int, kind: Kind) -> None:
        self.recorder = recorder
        self.position = position
        self.kind = kind

    def apply(self, op: str, *operands: Operand) -> Scalar:
        recorder = self.recorder
        if op in recorder.expansions:
            return recorder.expansions[op](*(recorder.lift(x, "f32") for x in operands))
        if op == "select":
            kind = _kind_of(operands[1:], "f32")
            choices = (recorder.lift(x, kind) for x in operands[1:])
            return recorder.emit(op, kind, recorder.lift(operands[0], "bool"), *choices)
        kind = _kind_of(operands, self.kind)
        if kind not in _OPERAND_KINDS[op]:
            raise ArgumentTypeError("a formula mixes conditions and numbers: use select")
        lifted = (recorder.lift(x, kind) for x in operands)
        return recorder.emit(op, "bool" if op in _COMPARISONS else kind, *lifted)


def traced(x: Scalar) -> Traced:
    assert isinstance(x, Traced), "only a traced formula has float64 and integers"
    return x


def _convert(op: str, x: Scalar, source: Kind, target: Kind, detail: Any = None) -> Scalar:
    recorder = traced(x).recorder
    return recorder.emit(op, target, recorder.lift(x, source), detail=detail)


def widen(x: Scalar) -> Scalar:
    return _convert("widen", x, "f32", "f64")


def narrow(x: Scalar) -> Scalar:
    return _convert("narrow", x, "f64", "f32")


def to_bits(x: Scalar) -> Scalar:
    return _convert("to_bits", x, "f64", "i64")


def from_bits(x: Scalar) -> Scalar:
    return _convert("from_bits", x, "i64", "f64")


def shift_left(x: Scalar, places: int) -> Scalar:
    return _convert("shift_left", x, "i64", "i64", places)


def shift_right(x: Scalar, places: int) -> Scalar:
    return _convert("shift_right", x, "i64", "i64", places)


def lookup(table: Sequence[Number], index: Scalar) -> Scalar:
    assert len(table).bit_count() == 1, "the index is masked, so the length is a power of two"
    return _convert("lookup", index, "i64", "f64", tuple(map(binary64_bits, table)))


def mul_add(a: Scalar, b: Operand, c: Operand) -> Scalar:
    return a.apply("mul_add", a, b, c)
