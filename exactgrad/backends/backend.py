"""The primitives that operations are written in: one backend's kernels under one order and one
version of the numerics.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from exactgrad import NUMERICS_VERSION
from exactgrad.backends.arrays import (
    FLOAT_TYPES,
    Array,
    Indices,
    Shape,
    broadcast_shapes,
    checked_ids,
    round_array,
    to_host,
)
from exactgrad.backends.formula import Formula, Number
from exactgrad.backends.kernels import Kernels
from exactgrad.backends.numpy.binary64 import Binary64Kernels
from exactgrad.backends.orders import (
    DEFAULT_ORDER,
    FusedOrder,
    Order,
    TensorCoreOrder,
    TermOrder,
    find_order,
)
from exactgrad.backends.rows import RowFunction, as_tuple, call_rows, trace_rows
from exactgrad.backends.spans import Spans
from exactgrad.backends.trace import trace
from exactgrad.errors import ArgumentTypeError, ShapeError
from exactgrad.scopes import setting
from exactgrad.softfloat.formats import BINARY64

_Result = TypeVar("_Result")


class Call(NamedTuple):
    """One finished call of an arithmetic primitive, with the arguments that `Kernels` names."""

    backend: "Backend"
    primitive: str
    arguments: tuple[Any, ...]
    result: Any


_observers: ContextVar[tuple[Callable[[Call], None], ...]] = ContextVar("calls", default=())
call_observers = _observers.get


@contextmanager
def observe_calls(observer: Callable[[Call], None]) -> Iterator[None]:
    with setting(_observers, (*_observers.get(), observer)):
        yield


class Backend:
    """Row primitives work on the last axis. See `Kernels` for the exact meaning of each."""

    def __init__(self, kernels: Kernels, order: Order, numerics: int = NUMERICS_VERSION) -> None:
        self.kernels = kernels
        self.order = order
        self.numerics = numerics  # for `arith`: the primitives are the same in every version
        self.name = kernels.name
        self.format = kernels.format
        self.reshape = kernels.reshape
        self.any, self.windows, self.draws = kernels.any, kernels.windows, kernels.draws
        self.zero: Array = kernels.constant(0)
        # A subclass has primitives of its own, which a fused kernel would pass by.
        is_plain = type(self) is Backend and not isinstance(order, TermOrder)
        self._fuses_rows = is_plain and kernels.fuses_rows

    def __repr__(self) -> str:
        return f"<backend {self.name}, order {self.order.name}, numerics {self.numerics}>"

    @cached_property
    def binary64(self) -> "Backend":
        """The same primitives and order in binary64. `cast` takes arrays there and back."""
        if self.format is BINARY64:
            return self
        return Backend(self.kernels.in_binary64() or Binary64Kernels(), self.order, self.numerics)

    @cached_property
    def scalar_cores(self) -> "Backend":
        """Without tensor cores: for sums that use `matmul` and are no matrix product to a user."""
        if not isinstance(self.order, TensorCoreOrder):
            return self
        return Backend(self.kernels, find_order(DEFAULT_ORDER), self.numerics)

    def cast(self, x: Array) -> Array:
        """Real numbers of any type, on the host or on a backend, rounded once to this format."""
        is_own = x.dtype == self.zero.dtype
        return self.kernels.adopt(x if is_own else round_array(to_host(x), self.format))

    def map(self, formula: Formula, *operands: Array | Number, spans: Spans | None = None) -> Array:
        """A formula over broadcast arrays and numbers; a tuple if it has several results."""
        arrays, shape = self._operands(operands)
        _check_spans(spans, shape)
        results = self.kernels.map(formula, arrays, shape, spans)
        self._report("map", (formula, arrays, shape, spans), results)
        return results[0] if len(results) == 1 else results

    def scan(self, formula: Formula, *operands: Array | Number, reverse: bool = False) -> Array:
        """y[t] = formula(y[t − 1], *operands[t]) along the last axis but one, from +0."""
        arrays, shape = self._operands(operands)
        if len(shape) < 2:
            raise ShapeError(f"a scan needs [..., time, channels], not shape {shape}")
        if len(trace(formula, len(arrays) + 1).results) != 1:
            raise ArgumentTypeError("a scan's formula must return one value")
        result = self.kernels.scan(formula, arrays, shape, reverse)
        return self._report("scan", (formula, arrays, shape, reverse), result)

    def sum(self, x: Array, start: Array | None = None, spans: Spans | None = None) -> Array:
        return self._sum(x, None, start, spans)

    def dot(
        self, a: Array, b: Array, start: Array | None = None, spans: Spans | None = None
    ) -> Array:
        """Σ[start] a · b; the factors broadcast."""
        shape = broadcast_shapes(a.shape, b.shape)
        return self._sum(self.broadcast_to(a, shape), self.broadcast_to(b, shape), start, spans)

    def matmul(
        self,
        a: Array,
        b: Array,
        start: Array | None = None,
        terms: Spans | None = None,
        wanted: Spans | None = None,
    ) -> Array:
        if a.ndim < 2 or b.ndim < 2 or a.shape[-1] != b.shape[-2]:
            raise ShapeError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}")
        shape = (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
        if start is not None:
            start = self.broadcast_to(start, shape)
        self._check_types(a, b, start)
        _check_spans(terms, a.shape, periodic=True)
        _check_spans(wanted, shape)
        result = self.order.matmul(self.kernels, a, b, start, terms, wanted)
        return self._report("matmul", (a, b, start, terms, wanted), result)

    def max(self, x: Array, spans: Spans | None = None) -> Array:
        _check_spans(spans, x.shape)
        return self._report("max", (x, spans), self.kernels.max(self._with_rows(x), spans))

    def rows(
        self, function: RowFunction, *operands: Array | Number, spans: Spans | None = None
    ) -> Any:
        """`function(self, *operands)`, in one kernel where the backend has one: see `rows.py`.

        The function gets any spans by name, and must trace alike each time.
        """
        if not self._fuses_rows:
            return call_rows(function, self, operands, spans)
        arrays, shape = self._operands(operands)
        results = None
        if shape and shape[-1] > 1 and 0 not in shape:
            _check_spans(spans, shape)
            endings = tuple([x.shape[-1:] for x in arrays])
            traced = trace_rows(function, endings, spans is not None, self.numerics)
            order = self.order.run, type(self.order) is FusedOrder
            steps = partial(self._unobserved_steps, function)
            results = self.kernels.rows(traced, arrays, shape, spans, *order, steps)
        if results is None:
            return call_rows(function, self._unfused(self.kernels), arrays, spans)
        if _observers.get():  # they hear of each step, and then get both results to compare
            expected = as_tuple(call_rows(function, self._unfused(self.kernels), arrays, spans))
            self._report("rows", (function, arrays, shape, expected), results)
        return results[0] if len(results) == 1 else results

    def _unfused(self, kernels: Kernels) -> "Backend":
        twin = Backend(kernels, self.order, self.numerics)
        twin._fuses_rows = False
        return twin

    def _unobserved_steps(
        self, function: RowFunction, kernels: Kernels, arrays: Sequence[Array], spans: Spans | None
    ) -> tuple[Array, ...]:
        with setting(_observers, ()):
            return as_tuple(call_rows(function, self._unfused(kernels), arrays, spans))

    def argmax(self, x: Array) -> Indices:
        if x.shape[-1:] == (0,):
            raise ShapeError(f"shape {x.shape} has no largest element")
        return self._report("argmax", (x,), self.kernels.argmax(self._with_rows(x)))

    def argsort(self, x: Array, descending: bool = False) -> Indices:
        order = self.kernels.argsort(self._with_rows(x), descending)
        return self._report("argsort", (x, descending), order)

    def scatter_add(self, base: Array, ids: Indices, rows: Array) -> Array:
        """A copy of `base` with the rows added at `ids`, one at a time in row-major order."""
        self._check_types(base, rows)
        rows = self.broadcast_to(rows, ids.shape + base.shape[1:])
        ids, rows = checked_ids(ids, len(base)).ravel(), rows.reshape(ids.size, *base.shape[1:])
        result = self.kernels.scatter_add(base, ids, rows)
        return self._report("scatter_add", (base, ids, rows), result)

    def take(self, x: Array, ids: Indices) -> Array:
        return self.kernels.take(x, checked_ids(ids, len(x)))

    def put(self, base: Array, index: Any, values: Array) -> Array:
        if isinstance(index, np.ndarray | list):
            index = checked_ids(index, len(base))
        return self.kernels.put(base, index, values)

    def concat(self, arrays: Sequence[Array], axis: int) -> Array:
        return self.kernels.concat(arrays, axis)

    def broadcast_to(self, x: Array, shape: Shape) -> Array:
        if x.shape == shape:
            return x
        if broadcast_shapes(x.shape, shape) != shape:
            raise ShapeError(f"shape {x.shape} does not broadcast to {shape}")
        return self.kernels.broadcast_to(x, shape)

    def zeros(self, shape: Shape) -> Array:
        return self.broadcast_to(self.zero, shape)

    def lacks_minus_zero(self, x: Array) -> bool:
        """If so, +0 + x need not be computed. False may only mean that nobody has looked."""
        return type(self) is Backend and not _observers.get() and self.kernels.lacks_minus_zero(x)

    def constant(self, number: Number) -> Array:
        return self.kernels.constant(number)

    def exact(self, integers: Any) -> Array:
        """Host booleans or integers up to 2²⁴, or 2⁵³ in binary64, as an operand of a formula."""
        return self.kernels.adopt(np.asarray(integers).astype(FLOAT_TYPES[self.format]))

    def unit_roots(self, steps: Indices, n: int) -> tuple[Array, Array]:
        return self.kernels.unit_roots(steps, n)

    def _operands(self, operands: Sequence[Any]) -> tuple[list[Array], Shape]:
        constant = self.kernels.constant
        # Tells any backend's arrays from numbers, numpy's scalars included.
        arrays = [
            x if hasattr(x, "__len__") and type(x) is not str else constant(x) for x in operands
        ]
        self._check_types(*arrays)
        return arrays, broadcast_shapes(*[array.shape for array in arrays])

    def _sum(self, a: Array, b: Array | None, start: Array | None, spans: Spans | None) -> Array:
        if start is not None:
            start = self.broadcast_to(start, a.shape[:-1])
        self._check_types(b, start)
        _check_spans(spans, a.shape)
        result = self.order.sum(self.kernels, self._with_rows(a), b, start, spans)
        return self._report("sum", (a, b, start, spans), result)

    def _with_rows(self, x: Array) -> Array:
        self._check_types(x)
        if x.ndim == 0:
            raise ShapeError("a row operation needs at least one axis, not shape ()")
        return x

    def _check_types(self, *arrays: Array | None) -> None:
        """A user's operation may pass any array, and a compiled kernel would misread its bytes."""
        own = self.zero.dtype
        for x in arrays:
            if x is not None and getattr(x, "dtype", None) != own:
                found = getattr(x, "dtype", type(x).__name__)
                raise ArgumentTypeError(f"a primitive takes arrays of {own}, not {found}")

    def _report(self, primitive: str, arguments: tuple[Any, ...], result: _Result) -> _Result:
        for observer in _observers.get():
            observer(Call(self, primitive, arguments, result))
        return result


def _check_spans(spans: Spans | None, shape: Shape, periodic: bool = False) -> None:
    if spans is None:
        return
    rows, period = len(spans.first), spans.period
    divides = periodic and period > 0 and shape[-1] % period == 0
    if shape[-2:-1] != (rows,) or not (divides or shape[-1] == period):
        raise ShapeError(f"spans of {rows} rows and {period} columns do not fit shape {shape}")
