"""A lesson's formulas evaluated in mpmath. Leading axes are batch axes, as in the operations."""

import ast
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
from mpmath import MPContext

from exactgrad.backends.arrays import Shape
from exactgrad.teach.lessons.lesson import Lesson
from exactgrad.teach.lessons.notation import BINDERS, Equation, elements, nodes, subscripts
from exactgrad.tensors import Tensor

DIGITS = 100
mp = MPContext()  # of its own, so that nobody else's precision changes
mp.dps = DIGITS
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: mp.fdiv,
    ast.Pow: mp.power,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(mp, name) for name in ("exp", "log", "sqrt", "sin", "cos", "tanh", "erf")},
    "round": lambda x, bits: mp.fadd(x, 0, prec=int(bits)),
    "size": lambda array: array.size,
    "rows": lambda array: array.shape[-2],
    "columns": lambda array: array.shape[-1],
}


class NotEvaluatedError(Exception):
    """The formulas are not written for these shapes or settings."""


def exactly(values: Any) -> Any:
    """The binary32 values, as an array of mpmath's numbers."""
    rounded = Tensor(values).numpy()
    numbers = [mp.mpf(float(x)) for x in rounded.flat]
    return np.array(numbers, object).reshape(rounded.shape)


def given_values(lesson: Lesson) -> dict[str, Any]:
    """The operands, and the settings and tables that the formulas name."""
    named = _names(lesson)
    if unnamed := sorted(set(_settings(lesson)) - named - set(lesson.free_settings)):
        raise NotEvaluatedError(f"they leave out the setting {', '.join(unnamed)}")
    values = {**lesson.operands, **_settings(lesson), **tables_of(lesson)}
    return {name: exactly(value) for name, value in values.items() if name in named}


def tables_of(lesson: Lesson) -> Mapping[str, Any]:
    operands = {name: Tensor(value) for name, value in lesson.operands.items()}
    return lesson.tables(**operands, **_settings(lesson)) if lesson.tables else {}


def _settings(lesson: Lesson) -> dict[str, Any]:
    """Without those that the formulas lack and that only repeat the operation's default."""
    parameters = inspect.signature(lesson.operation).parameters
    named = {*lesson.free_settings, *_names(lesson)}
    return {
        name: value
        for name, value in lesson.settings.items()
        if name in named or value != parameters[name].default
    }


def _names(lesson: Lesson) -> set[str]:
    return {node.id for node in nodes(lesson.equations) if isinstance(node, ast.Name)}


def applied(lesson: Lesson, arrays: Mapping[str, Any], wanted: Iterable[str]) -> dict[str, Any]:
    """`wanted` names y or gradients. `arrays` holds the givens and g, which has y's shape."""
    twins = _twins(lesson)
    totals = {name: np.zeros(arrays[twins[name]].shape, object) for name in wanted}
    for evaluation, slots in evaluations(lesson, arrays):
        for name, total in totals.items():
            core = evaluation.arrays[twins[name]].shape
            own = total.reshape(-1, *core)
            for place in np.ndindex(core):
                own[slots[twins[name]], *place] += mp.convert(evaluation.element(name, place))
    return totals


def _twins(lesson: Lesson) -> dict[str, str]:
    """A result has the shape of an array that is given."""
    return {"y": "g", **{f"d{name}": name for name in lesson.operands}}


def evaluations(
    lesson: Lesson, arrays: Mapping[str, Any]
) -> Iterator[tuple["Evaluation", dict[str, int]]]:
    """One for each item of the batch, with the item of each array that it reads."""
    equations, twins = lesson.equations, _twins(lesson)
    uses = [(twins.get(name, name), at) for name, at in elements(equations)]
    ranks = dict.fromkeys(arrays, 0) | {name: len(at) for name, at in uses if name in arrays}
    cores = {name: _core(arrays[name].shape, ranks[name], lesson.is_flat) for name in arrays}
    lengths: dict[str, int] = {}
    for name, at in uses:
        for index, length in zip(at, cores.get(name, ()), strict=False):
            is_at_odds = (
                isinstance(index, ast.Name) and lengths.setdefault(index.id, length) != length
            )
            # Flat arrays have no axes to mistake for each other.
            if is_at_odds and not lesson.is_flat:
                raise NotEvaluatedError("they are written for other shapes")
    batch = _batch(arrays["g"].shape, cores["g"])
    slots = {name: _slots(arrays[name].shape, cores[name], batch) for name in arrays}
    stacks = {name: array.reshape(-1, *cores[name]) for name, array in arrays.items()}
    for item in np.ndindex(batch):
        read = {name: slots[name][item] for name in arrays}
        own = {name: stack[read[name], ...] for name, stack in stacks.items()}
        yield Evaluation(equations, own, lengths), read


def _core(shape: Shape, rank: int, is_flat: bool) -> Shape:
    """The axes that the formulas subscript."""
    if is_flat and rank == 1:
        return (prod(shape),)
    return ((1,) * rank + shape)[len(shape) :]


def _batch(shape: Shape, core: Shape) -> Shape:
    return () if prod(shape) == prod(core) else shape[: len(shape) - len(core)]


def _slots(shape: Shape, core: Shape, batch: Shape) -> Any:
    """For each item of the batch, which of an array's own items it reads."""
    own = _batch(shape, core)
    try:
        return np.broadcast_to(np.arange(prod(own)).reshape(own), batch)
    except ValueError:
        raise NotEvaluatedError("they are written for other shapes") from None


class Evaluation:
    """Elements are computed on demand and kept, so an equation may refer to itself."""

    def __init__(
        self, equations: Sequence[Equation], arrays: Mapping[str, Any], lengths: Mapping[str, int]
    ) -> None:
        self.equations, self.arrays, self.lengths = equations, arrays, lengths
        self.known: dict[tuple[str, tuple[int, ...]], Any] = {("pi", ()): +mp.pi}

    def element(self, name: str, at: tuple[int, ...]) -> Any:
        if name in self.arrays:
            return self.arrays[name][at]
        if (name, at) not in self.known:
            self.known[name, at] = self.value(*self._definition(name, at))
        return self.known[name, at]

    def _definition(self, name: str, at: tuple[int, ...]) -> tuple[ast.expr, dict[str, int]]:
        """The equation whose left side is this element, and the indices that make it so."""
        for equation in self.equations:
            if equation.name == name:
                solved = [self._solved(*pair) for pair in zip(equation.indices, at, strict=True)]
                if all(solved):
                    return equation.right, dict(filter(None, solved))
        raise NameError(f"no equation defines {name}{list(at)}")

    def _solved(self, subscript: ast.expr, place: int) -> tuple[str, int] | None:
        if isinstance(subscript, ast.Name):
            return subscript.id, place
        (index,) = (node.id for node in ast.walk(subscript) if isinstance(node, ast.Name))
        fits = (i for i in range(place + 1) if self.value(subscript, {index: i}) == place)
        return next(((index, i) for i in fits), None)

    def value(self, node: ast.expr, at: dict[str, int]) -> Any:
        match node:
            case ast.Name(name):
                return at[name] if name in at else self.element(name, ())
            case ast.Subscript(ast.Name(name), key):
                return self.element(name, tuple(int(self.value(k, at)) for k in subscripts(key)))
            case ast.BinOp(left, op, right):
                return _OPERATORS[type(op)](self.value(left, at), self.value(right, at))
            case ast.Compare(first, relations, others):
                sides = [self.value(side, at) for side in (first, *others)]
                return all(_OPERATORS[type(r)](*sides[i : i + 2]) for i, r in enumerate(relations))
            case ast.Constant(number):
                return number if isinstance(number, int) else mp.mpf(repr(number))
            case ast.UnaryOp(ast.USub(), operand):
                return -self.value(operand, at)
            case ast.List([condition]):
                return int(self.value(condition, at))
            case ast.BoolOp(word, conditions):
                combine = all if isinstance(word, ast.And) else any
                return combine(self.value(condition, at) for condition in conditions)
            case ast.IfExp(condition, chosen, otherwise):
                return self.value(chosen if self.value(condition, at) else otherwise, at)
            case ast.Call(ast.Name(binder), [ast.Name(index), term]) if binder in BINDERS:
                terms = [self.value(term, {**at, index: i}) for i in range(self.lengths[index])]
                if binder == "sum":
                    return mp.fsum(terms)
                return max(terms) if binder == "max" else terms.index(max(terms))
            case ast.Call(ast.Name("size" | "rows" | "columns" as measure), [ast.Name(name)]):
                return _FUNCTIONS[measure](self.arrays[name])
            case ast.Call(ast.Name(function), arguments):
                return _FUNCTIONS[function](*(self.value(x, at) for x in arguments))
        raise SyntaxError(f"{ast.unparse(node)!r} is not in the notation")
