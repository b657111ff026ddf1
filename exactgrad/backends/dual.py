"""Dual numbers over any backend: each primitive gives its value and that value's tangent.

Both are computed by the backend underneath, so they are the same bits on all. A plain array is a
constant. It has no tangent at all, not a zero one, so no 0 · ∞ comes of it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add
from typing import Any, NoReturn

import numpy as np

from exactgrad.backends import formula as f
from exactgrad.backends.arrays import Array, Indices, Shape, to_host
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Formula, Number, Operand, Scalar, results_of, select
from exactgrad.backends.spans import Spans
from exactgrad.backends.trace import trace
from exactgrad.errors import ArgumentTypeError

_TWO_OVER_ROOT_PI = "1.12837916709551257389615890312154517168810125865799771368817"


class Dual:
    """An array and its tangent, of one shape. Like a device's array, it has only views."""

    __array_ufunc__ = None

    def __init__(self, value: Array, tangent: Array) -> None:
        self.value, self.tangent = value, tangent

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "ndim", "size", "dtype"):
            return getattr(self.value, name)
        if name in ("reshape", "transpose", "swapaxes"):
            return lambda *args: self._viewed(lambda x: getattr(x, name)(*args))
        raise AttributeError(f"an operation's arrays have no {name}: compute with the backend")

    @property
    def T(self) -> Dual:
        return self._viewed(lambda x: x.transpose())

    def __len__(self) -> int:
        return len(self.value)

    def __getitem__(self, index: Any) -> Dual:
        return self._viewed(lambda x: x[index])

    def _viewed(self, view: Callable[[Array], Array]) -> Dual:
        return Dual(view(self.value), view(self.tangent))

    def get(self) -> Any:
        return to_host(self.value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise ArgumentTypeError("an operation must compute with its backend, not with numpy")


def value_of(x: Any) -> Any:
    return x.value if isinstance(x, Dual | _DualScalar) else x


def tangent_of(x: Any) -> Any:
    """None for a constant."""
    return x.tangent if isinstance(x, Dual | _DualScalar) else None


def paired(value: Array, tangent: Array | None) -> Array:
    return value if tangent is None else Dual(value, tangent)


def _is_apex(t: Scalar, x: Scalar) -> Scalar:
    """A root of this is a kink, as a norm has at 0. Like that of `abs`, its slope is 0."""
    return (x == 0) & (t == 0)


def _power_by_base(t: Scalar, y: Scalar, a: Any, b: Any) -> Scalar:
    b = b if isinstance(b, Scalar) else select(t == t, b, b)
    return select((b == 0) | _is_apex(t, a), 0, t * (b * f.power(a, b - 1)))


def _power_by_exponent(t: Scalar, y: Scalar, a: Any, b: Any) -> Scalar:
    a = a if isinstance(a, Scalar) else select(t == t, a, a)
    return select((a == 0) & (y == 0), 0, t * (y * f.log(a)))


# For each operand, its share of the tangent, from its own tangent t, the result y and the operands.
_SHARES: dict[str, Sequence[Callable[..., Scalar]]] = {
    "add": (lambda t, y, a, b: t, lambda t, y, a, b: t),
    "sub": (lambda t, y, a, b: t, lambda t, y, a, b: -t),
    "mul": (lambda t, y, a, b: t * b, lambda t, y, a, b: a * t),
    "div": (lambda t, y, a, b: t / b, lambda t, y, a, b: -(y * (t / b))),
    "fma": (lambda t, y, a, b, c: t * b, lambda t, y, a, b, c: a * t, lambda t, y, a, b, c: t),
    "pow": (_power_by_base, _power_by_exponent),
    "neg": (lambda t, y, x: -t,),
    "abs": (lambda t, y, x: select(x == 0, 0, select(x < 0, -t, t)),),
    "sqrt": (lambda t, y, x: select(_is_apex(t, x), 0, t / (2 * y)),),
    "exp": (lambda t, y, x: t * y,),
    "log": (lambda t, y, x: t / x,),
    "sin": (lambda t, y, x: t * f.cos(x),),
    "cos": (lambda t, y, x: -(t * f.sin(x)),),
    "tanh": (lambda t, y, x: t * ((1 - y) * (1 + y)),),
    "erf": (lambda t, y, x: t * (_TWO_OVER_ROOT_PI * f.exp(-(x * x))),),
}


class _DualScalar(Scalar):
    """`is_exponential` marks exp x plus a constant, whose reciprocal is flat where it overflows."""

    __slots__ = ("is_exponential", "tangent", "value")

    def __init__(self, value: Scalar, tangent: Scalar | None, is_exponential: bool = False) -> None:
        self.value, self.tangent, self.is_exponential = value, tangent, is_exponential

    def apply(self, op: str, *operands: Operand) -> Scalar:
        values, tangents = [value_of(x) for x in operands], [tangent_of(x) for x in operands]
        y = self.value.apply(op, *values)
        moving = [i for i, t in enumerate(tangents) if t is not None]
        if not moving or op in ("lt", "le", "eq"):
            return _DualScalar(y, None)
        if op == "select":
            return _DualScalar(y, select(values[0], *(0 if t is None else t for t in tangents[1:])))
        tangent = reduce(add, (_SHARES[op][i](tangents[i], y, *values) for i in moving))
        grows = [getattr(operands[i], "is_exponential", False) for i in moving]
        if op == "div" and moving == [1] and grows[0]:
            tangent = select(values[1] == "inf", 0, tangent)
        return _DualScalar(y, tangent, op == "exp" or (op == "add" and grows == [True]))


class _Lifted:
    """A formula of the values, then of the tangents that exist. Its results come likewise."""

    def __init__(self, formula: Formula, is_moving: Sequence[bool]) -> None:
        self.formula, self.is_moving = formula, is_moving
        self.moves: list[bool] = []  # which results have a tangent; known after one call

    def __call__(self, *operands: Scalar) -> tuple[Scalar, ...]:
        tangents = iter(operands[len(self.is_moving) :])
        pairs = zip(operands, self.is_moving, strict=False)
        inputs = [_DualScalar(x, next(tangents) if moves else None) for x, moves in pairs]
        results = results_of(self.formula, *inputs)
        self.moves = [tangent_of(y) is not None for y in results]
        return (*map(value_of, results), *_tangents(results))


def _tangents(operands: Sequence[Any]) -> list[Any]:
    return [t for t in map(tangent_of, operands) if t is not None]


class _Adopter:
    """All that a rule or the tape asks of the kernels themselves."""

    def __init__(self, inner: Backend) -> None:
        self._adopt = inner.kernels.adopt

    def adopt(self, x: Array) -> Array:
        return x._viewed(self._adopt) if isinstance(x, Dual) else self._adopt(x)


class DualBackend(Backend):
    def __init__(self, inner: Backend) -> None:
        super().__init__(inner.kernels, inner.order, inner.numerics)
        self.inner = inner
        self.kernels: Any = _Adopter(inner)
        self.reshape = lambda x, shape: self._linear(lambda x: inner.reshape(x, shape), x)

    def _linear(self, primitive: Callable[..., Array], *operands: Array) -> Array:
        value = primitive(*map(value_of, operands))
        if not _tangents(operands):
            return value
        tangents = (x.tangent if isinstance(x, Dual) else self.zeros(x.shape) for x in operands)
        return Dual(value, primitive(*tangents))

    def _bilinear(self, primitive: Callable[..., Array], a: Array, b: Array, start: Any) -> Array:
        """The tangent is Σ[Σ[start′] a′ · b] a · b′."""
        value, tangent = primitive(value_of(a), value_of(b), value_of(start)), tangent_of(start)
        if isinstance(a, Dual):
            tangent = primitive(a.tangent, value_of(b), tangent)
        if isinstance(b, Dual):
            tangent = primitive(value_of(a), b.tangent, tangent)
        return value if tangent is None else Dual(value, self.broadcast_to(tangent, value.shape))

    def map(self, formula: Formula, *operands: Array | Number, spans: Spans | None = None) -> Array:
        if not (tangents := _tangents(operands)):
            return self.inner.map(formula, *operands, spans=spans)
        lifted = _Lifted(formula, [isinstance(x, Dual) for x in operands])
        found = self.inner.map(lifted, *map(value_of, operands), *tangents, spans=spans)
        if not lifted.moves:  # there was no element to call it for
            trace(lifted, len(operands) + len(tangents))
        found = found if isinstance(found, tuple) else (found,)
        rest = iter(found[len(lifted.moves) :])
        results = [
            Dual(y, next(rest)) if m else y for y, m in zip(found, lifted.moves, strict=False)
        ]
        return results[0] if len(results) == 1 else tuple(results)

    def scan(self, formula: Formula, *operands: Array | Number, reverse: bool = False) -> Array:
        values = [value_of(x) for x in operands]
        y = self.inner.scan(formula, *values, reverse=reverse)
        if not (tangents := _tangents(operands)):
            return y
        first = self.zeros(y[..., :1, :].shape)
        parts = [y[..., 1:, :], first] if reverse else [first, y[..., :-1, :]]
        lifted = _Lifted(formula, [True, *(isinstance(x, Dual) for x in operands)])

        def step(carried: Scalar, *others: Scalar) -> Scalar:
            results = lifted(*others[: len(values) + 1], carried, *others[len(values) + 1 :])
            return results[1] if len(results) == 2 else carried  # which then stays +0

        before = self.concat(parts, y.ndim - 2)
        return Dual(y, self.inner.scan(step, before, *values, *tangents, reverse=reverse))

    def sum(self, x: Array, start: Array | None = None, spans: Spans | None = None) -> Array:
        if start is None:
            return self._linear(lambda x: self.inner.sum(x, None, spans), x)
        return self._linear(lambda x, start: self.inner.sum(x, start, spans), x, start)

    def dot(
        self, a: Array, b: Array, start: Array | None = None, spans: Spans | None = None
    ) -> Array:
        return self._bilinear(lambda a, b, s: self.inner.dot(a, b, s, spans), a, b, start)

    def matmul(
        self,
        a: Array,
        b: Array,
        start: Array | None = None,
        terms: Spans | None = None,
        wanted: Spans | None = None,
    ) -> Array:
        y = self._bilinear(lambda a, b, s: self.inner.matmul(a, b, s, terms, wanted), a, b, start)
        return y if wanted is None else self.map(lambda y: y, y, spans=wanted)

    def max(self, x: Array, spans: Spans | None = None) -> Array:
        """The tangent is that of the first top element."""
        y, live = self.inner.max(value_of(x), spans), value_of(x)
        if not isinstance(x, Dual) or not x.size:
            return y
        if spans is not None:
            mask = self.exact(spans.mask(x.shape[-1]))
            live = self.map(lambda x, mask: select(mask > 0, x, "-inf"), live, mask)
        firsts = np.arange(0, x.size, x.shape[-1], dtype=np.int64).reshape(y.shape)
        return Dual(y, self.take(x.tangent.reshape(-1), np.asarray(firsts + self.argmax(live))))

    def argmax(self, x: Array) -> Indices:
        return self.inner.argmax(value_of(x))

    def argsort(self, x: Array, descending: bool = False) -> Indices:
        return self.inner.argsort(value_of(x), descending)

    def scatter_add(self, base: Array, ids: Indices, rows: Array) -> Array:
        return self._linear(lambda base, rows: self.inner.scatter_add(base, ids, rows), base, rows)

    def take(self, x: Array, ids: Indices) -> Array:
        return self._linear(lambda x: self.inner.take(x, ids), x)

    def put(self, base: Array, index: Any, values: Array) -> Array:
        return self._linear(lambda base, values: self.inner.put(base, index, values), base, values)

    def concat(self, arrays: Sequence[Array], axis: int) -> Array:
        return self._linear(lambda *parts: self.inner.concat(parts, axis), *arrays)

    def broadcast_to(self, x: Array, shape: Shape) -> Array:
        return self._linear(lambda x: self.inner.broadcast_to(x, shape), x)

    def constant(self, number: Number) -> Array:
        return self.inner.constant(number)

    def unit_roots(self, steps: Indices, n: int) -> tuple[Array, Array]:
        return self.inner.unit_roots(steps, n)
