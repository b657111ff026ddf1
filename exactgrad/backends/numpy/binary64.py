"""The fast backends' binary64: numpy's + − · / and sqrt, and the soft-float for all else.

Wherever numpy's arithmetic may not be IEEE's, the reference does the whole call.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from exactgrad.backends import fpstate
from exactgrad.backends.arrays import Array, Indices, Shape, floats_from_bits
from exactgrad.backends.formula import Formula, Operand, Scalar, results_of
from exactgrad.backends.numpy import NumpyKernels, masked
from exactgrad.backends.reference import ReferenceKernels, operations
from exactgrad.backends.spans import Spans
from exactgrad.backends.trace import trace
from exactgrad.softfloat.formats import BINARY64

_REFERENCE = ReferenceKernels(BINARY64)
_CALLS: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "sqrt": np.sqrt,
    "neg": np.negative,
    "abs": np.absolute,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "select": np.where,
}
# Elements at a time in the soft-float, so that few Python integers are alive at once.
_BLOCK = 1 << 16

# 1 + (2⁻⁵³ + 2⁻¹⁰⁵) lies just above a tie. Rounded to the x87's 64 bits first, it lands on it.
_ABOVE_A_TIE = floats_from_bits([BINARY64.one, 0x3CA0000000000001], (2,), BINARY64)


def rounds_twice() -> bool:
    """Whether numpy's sums pass through a wider format."""
    return int(np.add.accumulate(_ABOVE_A_TIE).view(np.uint64)[1]) != BINARY64.one + 1


def is_numpy_exact() -> bool:
    # No test would do for a 32-bit build, which may use SSE2 in one loop and the x87 in the next.
    return sys.maxsize > 1 << 32 and not fpstate.fault() and not rounds_twice()


class Binary64Kernels(NumpyKernels):
    format = BINARY64

    def map(
        self, formula: Formula, operands: Sequence[Array], shape: Shape, spans: Spans | None
    ) -> tuple[Array, ...]:
        if not is_numpy_exact():
            return _REFERENCE.map(formula, operands, shape, spans)
        trace(formula, len(operands))  # refuses an ill-formed formula
        with np.errstate(all="ignore"):
            results: Any = results_of(formula, *map(_Values, operands))
        return tuple(masked(np.broadcast_to(y.values, shape).copy(), spans) for y in results)

    def sum(self, *arguments: Any, **named: Any) -> Array:
        return (super().sum if is_numpy_exact() else _REFERENCE.sum)(*arguments, **named)

    def matmul(self, *arguments: Any, **named: Any) -> Array:
        return (super().matmul if is_numpy_exact() else _REFERENCE.matmul)(*arguments, **named)

    def scatter_add(self, base: Array, ids: Indices, rows: Array) -> Array:
        return (super().scatter_add if is_numpy_exact() else _REFERENCE.scatter_add)(
            base, ids, rows
        )


class _Values(Scalar):
    """A formula's value at every element."""

    __slots__ = ("values",)

    format = BINARY64

    def __init__(self, values: Array) -> None:
        self.values = values

    def apply(self, op: str, *operands: Operand) -> Scalar:
        arrays = [_values_of(operand) for operand in operands]
        return _Values(_CALLS[op](*arrays) if op in _CALLS else _in_integers(op, arrays))


def _values_of(operand: Any) -> Array:
    return operand.values if type(operand) is _Values else _REFERENCE.constant(operand)


def _in_integers(op: str, arrays: Sequence[Array]) -> Array:
    function, operands = operations(BINARY64)[op], np.broadcast_arrays(*arrays)
    columns = [x.reshape(-1).view(np.uint64) for x in operands]
    bits = np.empty(len(columns[0]), np.uint64)
    for first in range(0, len(bits), _BLOCK):
        part = slice(first, first + _BLOCK)
        elements = list(zip(*(column[part].tolist() for column in columns), strict=True))
        results = {element: function(*element) for element in set(elements)}
        bits[part] = np.array([results[element] for element in elements], np.uint64)
    return bits.view(np.float64).reshape(operands[0].shape)
