"""Forward mode: a recorded operation runs again on dual numbers, and so then does its rule.

The rules say what a derivative is: at a kink, through `round_to`, in a user's own operation. So a
result's tangent comes from its rule, and from its forward formulas only for a built-in operation
that mixes elements, where the two agree.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from exactgrad.arith.indexing import positions_of
from exactgrad.backends.arrays import Array, Shape, broadcast_shapes, canonical_bits
from exactgrad.backends.backend import Backend
from exactgrad.backends.dual import Dual, DualBackend, paired, tangent_of, value_of
from exactgrad.backends.formula import Number, Scalar
from exactgrad.backends.spans import Spans
from exactgrad.errors import TapeError
from exactgrad.ops.define import Application, is_built_in
from exactgrad.tape import Gradient, Rule

# Of a user's operation that mixes elements: its rule runs once for each element of its result.
MAX_ROWS = 2**14


def run_again(
    op: str, application: Application, be: DualBackend, tangents: Sequence[Array | None]
) -> tuple[Array | None, Rule]:
    """The result's tangent, and the rule on dual numbers."""
    definition, arrays, args, settings, recorded = application
    tangents = [None if t is None else be.kernels.adopt(t) for t in tangents]
    operands = [paired(x, t) for x, t in zip(arrays, tangents, strict=True)]
    y, rule = definition(be, *operands, *args, **settings)
    if not np.array_equal(canonical_bits(value_of(y)), canonical_bits(recorded)):
        raise TapeError(f"{op} gave another result when it ran again: something it reads changed")
    if all(t is None for t in tangents):
        return None, rule
    try:
        tangent = _element_by_element(be.inner, rule, y.shape, tangents)
    except _MixesElementsError:
        if is_built_in(definition) and y.size != 1:
            return tangent_of(y), rule
        if y.size > MAX_ROWS:
            raise TapeError(
                f"{op} is not element-wise, and its {y.size:,} results are past "
                f"forward mode's limit of {MAX_ROWS:,}"
            ) from None
        tangent = _row_by_row(be, rule, y.shape, tangents)
    if isinstance(y, Dual) and not any(y is x for x in operands):
        y.tangent = tangent  # the rule may read y
    return tangent, rule


class _MixesElementsError(Exception):
    pass


def _mixes(*args: Any) -> NoReturn:
    raise _MixesElementsError


class _Placeholder(Dual):
    """A g that a rule can only pass on to its gradients."""

    def __init__(self, like: Array) -> None:
        self.shape, self.ndim, self.size, self.dtype = like.shape, like.ndim, like.size, like.dtype

    value = tangent = property(_mixes)


class _Transposed(Gradient):
    """A diagonal Jacobian is its own transpose: `dx += term(g)` becomes `y′ += term(x′)`."""

    def __init__(self, result: Gradient, g: _Placeholder, tangent: Array | None) -> None:
        shape = () if tangent is None else tangent.shape
        super().__init__(result.backend, shape, wanted=tangent is not None)
        self._result, self._g, self._tangent = result, g, tangent

    def add(
        self, term: Callable[..., Scalar], *operands: Array | Number, spans: Spans | None = None
    ) -> None:
        if not self.wanted:
            return
        shape = broadcast_shapes(self.shape, *[getattr(x, "shape", ()) for x in operands])
        if shape != self._g.shape or not any(x is self._g for x in operands):
            raise _MixesElementsError
        tangent = self.backend.broadcast_to(self._tangent, shape)
        values = (tangent if x is self._g else value_of(x) for x in operands)
        self._result.add(term, *values, spans=spans)

    def add_array(self, term: Array) -> None:
        self.add(lambda g: g, term)

    def add_gradient(self, g: Array) -> None:
        self.add_array(g)

    def add_at(self, where: Any, g: Array) -> None:
        raise _MixesElementsError

    total = property(_mixes, _mixes)


def _element_by_element(
    be: Backend, rule: Rule, shape: Shape, tangents: Sequence[Array | None]
) -> Array:
    result, g = Gradient(be, shape), _Placeholder(be.zeros(shape))
    rule(g, *(_Transposed(result, g, tangent) for tangent in tangents))
    return result.array


def _row_by_row(
    be: DualBackend, rule: Rule, shape: Shape, tangents: Sequence[Array | None]
) -> Array:
    """Each row of the Jacobian, times the operands' tangents."""
    products = [be.zeros((0,))]
    for g in unit_arrays(be, shape):
        rows = [Gradient(be, getattr(t, "shape", ()), wanted=t is not None) for t in tangents]
        rule(g, *rows)
        total = None
        for row, t in zip(rows, tangents, strict=True):
            if t is not None:
                total = be.dot(value_of(row.array).reshape(1, t.size), t.reshape(1, t.size), total)
        products.append(total)
    return be.concat(products, 0).reshape(shape)


def unit_arrays(be: Backend, shape: Shape) -> Iterator[Array]:
    """With a 1 at each place in turn, in row-major order."""
    positions = positions_of(shape)
    return (be.exact(positions == place) for place in range(positions.size))
