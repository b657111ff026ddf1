"""A function of rows, written down as its maps and reductions: what a fused kernel runs.

Such a function takes a backend and arrays, and uses only `map`, `sum`, `dot` and `max`, without a
start, `[..., None]`, and other such functions. So each row's results depend on that row alone.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from exactgrad.backends.arrays import Shape
from exactgrad.backends.formula import Formula, Number
from exactgrad.backends.program import Program
from exactgrad.backends.trace import trace

RowFunction: TypeAlias = Callable[..., Any]


class Step(NamedTuple):
    primitive: str | Program  # "sum", which may have two factors, "max", or a map
    operands: tuple[int, ...]
    results: tuple[int, ...]


class RowProgram(NamedTuple):
    """Values are numbered as they are made. A *wide* one is a row; any other, a number a row."""

    is_wide: tuple[bool, ...]
    inputs: tuple[int, ...]  # the operands, then the numbers that the function brings in
    steps: tuple[Step, ...]
    results: tuple[int, ...]
    has_spans: bool

    @property
    def has_doubt(self) -> bool:
        maps = (step.primitive for step in self.steps if isinstance(step.primitive, Program))
        return any(program.doubt is not None for program in maps)


class TracedRows(NamedTuple):
    program: RowProgram
    numbers: tuple[Number, ...]
    endings: tuple[Shape, ...]  # each result's shape, after the axes that count the rows


def call_rows(function: RowFunction, be: Any, operands: Sequence[Any], spans: object) -> Any:
    return function(be, *operands) if spans is None else function(be, *operands, spans=spans)


def as_tuple(results: Any) -> tuple[Any, ...]:
    return results if type(results) is tuple else (results,)


class _Value:
    def __init__(self, number: int, ending: Shape) -> None:
        self.number, self.shape = number, ending

    def __getitem__(self, index: Any) -> "_Value":
        assert index == (..., None), "a function of rows may only add an axis"
        return _Value(self.number, (*self.shape, 1))


class _Tracer:
    """Stands in for the backend."""

    def __init__(self, length: int, numerics: int, spans: object) -> None:
        self.numerics, self._length, self._spans = numerics, length, spans
        self.is_wide: list[bool] = []
        self.steps: list[Step] = []
        self.numbers: dict[int, Number] = {}

    def new(self, ending: Shape) -> _Value:
        self.is_wide.append(ending == (self._length,))
        return _Value(len(self.is_wide) - 1, ending)

    def map(self, formula: Formula, *operands: Any, spans: object = None) -> Any:
        values, program = list(map(self._lifted, operands)), trace(formula, len(operands))
        results = [self.new(max(x.shape for x in values)) for _ in program.results]
        self._add(program, values, results, spans)
        return results[0] if len(results) == 1 else tuple(results)

    def sum(self, x: _Value, spans: object = None) -> _Value:
        return self._reduction("sum", [x], spans)

    def dot(self, a: _Value, b: _Value, spans: object = None) -> _Value:
        return self._reduction("sum", [a, b], spans)

    def max(self, x: _Value, spans: object = None) -> _Value:
        return self._reduction("max", [x], spans)

    def rows(self, function: RowFunction, *operands: Any, spans: object = None) -> Any:
        return call_rows(function, self, operands, spans)

    def _lifted(self, operand: Any) -> _Value:
        if isinstance(operand, _Value):
            return operand
        value = self.new(())
        self.numbers[value.number] = operand
        return value

    def _reduction(self, name: str, operands: list[_Value], spans: object) -> _Value:
        assert all(self.is_wide[x.number] for x in operands), "only whole rows are reduced"
        self._add(name, operands, [result := self.new(())], spans)
        return result

    def _add(
        self, primitive: str | Program, operands: list[_Value], results: list[_Value], spans: object
    ) -> None:
        is_along_rows = any(self.is_wide[x.number] for x in operands)
        assert spans is (self._spans if is_along_rows else None), "all steps share the spans"
        numbers = (tuple(x.number for x in values) for values in (operands, results))
        self.steps.append(Step(primitive, *numbers))


@lru_cache(maxsize=1024)
def trace_rows(
    function: RowFunction, endings: Sequence[Shape], has_spans: bool, numerics: int
) -> TracedRows:
    """`endings` has each operand's last axis, if any. The longest is above 1."""
    spans = object() if has_spans else None
    tracer = _Tracer(max(endings)[0], numerics, spans)
    results = as_tuple(call_rows(function, tracer, list(map(tracer.new, endings)), spans))
    inputs, outputs = (*range(len(endings)), *tracer.numbers), tuple(x.number for x in results)
    assert len({*inputs, *outputs}) == len(inputs) + len(outputs), "each result is a new array"
    program = RowProgram(tuple(tracer.is_wide), inputs, tuple(tracer.steps), outputs, has_spans)
    return TracedRows(program, tuple(tracer.numbers.values()), tuple(x.shape for x in results))
