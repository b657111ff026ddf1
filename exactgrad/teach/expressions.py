"""Formulas and inputs typed as text, such as `a * (1 / b)`. Python parses them and runs none."""

import ast
import json
import operator
import re
from collections.abc import Callable, Mapping
from math import inf, prod
from random import Random
from typing import Any, TypeAlias

from exactgrad import ops
from exactgrad.backends import formula
from exactgrad.backends.arrays import Array, Shape
from exactgrad.backends.backend import Backend
from exactgrad.backends.selection import imposed_backend
from exactgrad.errors import ArgumentError
from exactgrad.ops import from_bits, tensor
from exactgrad.ops.define import Result, operation
from exactgrad.tape import Gradient
from exactgrad.teach.user_functions import MAX_ELEMENTS
from exactgrad.tensors import Tensor, as_tensor

MAX_CHARACTERS = 2000
_MAX_DEPTH = 200
_Term: TypeAlias = Callable[[Mapping[str, Tensor]], Any]

_UNARY = """abs neg sqrt exp expm1 log log1p sin cos tanh erf relu sigmoid silu gelu
softmax log_softmax rmsnorm layernorm rope fnet transpose sum mean max min var std norm"""
_BINARY = """add sub mul div pow maximum minimum dot outer matmul matmul_nt matvec ssm mse
soft_cross_entropy cross_entropy binary_cross_entropy binary_cross_entropy_with_logits"""
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.MatMult: operator.matmul,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_PI = "3.14159265358979323846264338327950288419716939937510582097494459230781640629"
_SPELLINGS = str.maketrans({"^": "**", "−": "-", "·": "*", "×": "*", "÷": "/", "π": "pi"})

DEFAULT_SHAPE = (4,)
_SIZES = re.compile(r"[(\[]?\s*(\d{1,9}(?:\s*[x×,]\s*\d{1,9})*)\s*,?\s*[)\]]?", re.IGNORECASE)
_LOOKS_LIKE_A_SHAPE = re.compile(r"\(.*\)|[1-9]\d*(\s*[x×]\s*\d+)+", re.IGNORECASE)


@operation
def _fma(be: Backend, a: Array, b: Array, c: Array) -> Result:
    def backward(g: Array, da: Gradient, db: Gradient, dc: Gradient) -> None:
        da.add(lambda g, b: g * b, g, b)
        db.add(lambda g, a: g * a, g, a)
        dc.add_gradient(g)

    return be.map(formula.fma, a, b, c), backward


def _softplus(x: Tensor) -> Tensor:
    """Its threshold is a shortcut for binary32, and no part of the function over the reals."""
    return ops.softplus(x, threshold=inf) if imposed_backend() else ops.softplus(x)


# By name and number of arguments.
FUNCTIONS: dict[tuple[str, int], Callable[..., Tensor]] = {
    **{(name, 1): getattr(ops, name) for name in _UNARY.split()},
    **{(name, 2): getattr(ops, name) for name in _BINARY.split()},
    ("logsumexp", 1): lambda x: ops.logsumexp(x, -1),
    ("softplus", 1): _softplus,
    ("max", 2): ops.maximum,
    ("min", 2): ops.minimum,
    ("attention", 3): ops.attention,
    ("fma", 3): _fma,
}


class Expression:
    def __init__(self, text: str) -> None:
        if len(text) > MAX_CHARACTERS:
            raise ArgumentError(f"a formula is past the limit of {MAX_CHARACTERS:,} characters")
        self.text = " ".join(text.translate(_SPELLINGS).split())
        self.names: set[str] = set()
        self.numbers: set[int | str] = set()
        try:
            tree = ast.parse(self.text, mode="eval")
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise ArgumentError(f"cannot read {text!r:.80}: write it as in 2 * exp(-a)") from None
        self._term = self._compile(tree.body, 0)

    def __call__(self, values: Mapping[str, Tensor]) -> Tensor:
        return as_tensor(self._term(values))

    def _compile(self, node: ast.expr, depth: int) -> _Term:
        if depth > _MAX_DEPTH:
            raise ArgumentError(f"a formula is past the limit of {_MAX_DEPTH} levels")
        source = ast.get_source_segment(self.text, node) or ""

        def applied(function: Callable[..., Any], *operands: ast.expr) -> _Term:
            terms = [self._compile(operand, depth + 1) for operand in operands]
            return lambda values: function(*(term(values) for term in terms))

        match node:
            case ast.Constant(value) if type(value) in (int, float):
                digits = value if type(value) is int else source.replace("_", "")
                self.numbers.add(digits)
                return lambda values: as_tensor(digits)
            case ast.Name("pi"):
                return lambda values: as_tensor(_PI)
            case ast.Name(name):
                self.names.add(name)
                return lambda values: values[name]
            case ast.UnaryOp(sign, x) if type(sign) in _OPERATORS:
                return applied(_OPERATORS[type(sign)], x)
            case ast.BinOp(a, op, b) if type(op) in _OPERATORS:
                return applied(_OPERATORS[type(op)], a, b)
            case ast.Subscript(x, key):
                index = self._whole_number(key)
                return applied(lambda x: x[index], x)
            case ast.Call(ast.Name("cross_entropy"), [x, key], []):
                target = self._whole_number(key)
                return applied(lambda x: ops.cross_entropy(x, target), x)
            case ast.Call(ast.Name(name), arguments, []):
                return applied(_function(name.lower(), len(arguments)), *arguments)
        raise ArgumentError(
            f"{source!r:.60} cannot be in a formula: use numbers, names, + - * / ** and functions"
        )

    def _whole_number(self, node: ast.expr) -> int:
        source = ast.get_source_segment(self.text, node) or ""
        try:
            return int(source)
        except ValueError:
            raise ArgumentError(f"an index is one whole number, not {source!r:.40}") from None


def _function(name: str, count: int) -> Callable[..., Tensor]:
    if (name, count) in FUNCTIONS:
        return FUNCTIONS[name, count]
    if counts := [str(n) for known, n in FUNCTIONS if known == name]:
        raise ArgumentError(f"the number of arguments of {name} is {' or '.join(counts)}")
    known_names = " ".join(sorted({known for known, _ in FUNCTIONS}))
    raise ArgumentError(f"there is no function {name!r:.40}: choose from {known_names}")


def parse_shape(text: str) -> Shape:
    """`3`, `2x3` or `(2, 3)`."""
    if not (match := _SIZES.fullmatch(text.strip())):
        raise ArgumentError(f"{text!r:.40} is not a shape such as 3 or 2x3")
    shape = tuple(map(int, re.findall(r"\d+", match[1])))
    if not 0 < prod(shape) <= MAX_ELEMENTS or len(shape) > 8:
        raise ArgumentError(f"a shape has 1 to {MAX_ELEMENTS:,} elements in up to 8 axes: {shape}")
    return shape


def random_input(shape: Shape, random: Random, positive: bool = False) -> Tensor:
    """Sizes from 1/4 to 4. The signs alternate, so that both sides of a ReLU are met."""
    signs = [0 if positive else i % 2 << 31 for i in range(prod(shape))]
    return from_bits([sign | 0x3E800000 + random.getrandbits(25) for sign in signs]).reshape(shape)


def parse_input(text: str, random: Random, positive: bool = False) -> Tensor:
    clean = text.strip().replace("−", "-")
    if _LOOKS_LIKE_A_SHAPE.fullmatch(clean):
        return random_input(parse_shape(clean), random, positive)
    # Each number stays text, so that it is rounded once.
    quoted = re.sub(r"[^\s,\[\]]+", lambda number: json.dumps(number[0]), clean)
    try:
        values = json.loads("[" + re.sub(r'(["\]])\s+(["\[])', r"\1,\2", quoted) + "]")
        return tensor(values[0] if len(values) < 2 else values)
    except (ValueError, IndexError, RuntimeError):  # the last for lists nested too deeply
        raise ArgumentError(
            f"{text!r:.40} is not a number, a list such as [[1,2],[3,4]] or a shape such as 2x3"
        ) from None
