"""Element-wise arithmetic and selection. Operands broadcast."""

from typing import Any

import numpy as np

from exactgrad.arith.ranking import is_new_maximum, is_new_minimum
from exactgrad.backends.arrays import Array, Indices
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Number, is_nan, select
from exactgrad.errors import ArgumentError, ArgumentTypeError, ShapeError
from exactgrad.ops.define import Result, operation
from exactgrad.shapes import plain_number, whole_number
from exactgrad.tape import Gradient
from exactgrad.tensors import Tensor, TensorLike, as_tensor


@operation
def add(be: Backend, a: Array, b: Array) -> Result:
    def backward(g: Array, da: Gradient, db: Gradient) -> None:
        da.add_gradient(g)
        db.add_gradient(g)

    return be.map(lambda a, b: a + b, a, b), backward


@operation
def sub(be: Backend, a: Array, b: Array) -> Result:
    def backward(g: Array, da: Gradient, db: Gradient) -> None:
        da.add_gradient(g)
        db.add(lambda g: -g, g)

    return be.map(lambda a, b: a - b, a, b), backward


@operation
def mul(be: Backend, a: Array, b: Array) -> Result:
    def backward(g: Array, da: Gradient, db: Gradient) -> None:
        da.add(lambda g, b: g * b, g, b)
        db.add(lambda g, a: g * a, g, a)

    return be.map(lambda a, b: a * b, a, b), backward


@operation
def div(be: Backend, a: Array, b: Array) -> Result:
    y = be.map(lambda a, b: a / b, a, b)

    def backward(g: Array, da: Gradient, db: Gradient) -> None:
        da.add(lambda g, b: g / b, g, b)
        db.add(lambda g, y, b: -(g * (y / b)), g, y, b)

    return y, backward


@operation(operands=1)
def scale(be: Backend, x: Array, c: Number) -> Result:
    """x times a plain number."""
    factor = be.constant(plain_number(c, "the factor of scale"))

    def backward(g: Array, dx: Gradient) -> None:
        dx.add(lambda g, c: g * c, g, factor)

    return be.map(lambda x, c: x * c, x, factor), backward


@operation
def neg(be: Backend, x: Array) -> Result:
    def backward(g: Array, dx: Gradient) -> None:
        dx.add(lambda g: -g, g)

    return be.map(lambda x: -x, x), backward


@operation
def abs(be: Backend, x: Array) -> Result:
    def backward(g: Array, dx: Gradient) -> None:
        dx.add(lambda g, x: select(x > 0, g, select(x < 0, -g, 0)), g, x)

    return be.map(lambda x: x.__abs__(), x), backward


def _choose(be: Backend, takes_a: Array, a: Array, b: Array) -> Result:
    def backward(g: Array, da: Gradient, db: Gradient) -> None:
        da.add(lambda g, takes_a: select(takes_a > 0, g, 0), g, takes_a)
        db.add(lambda g, takes_a: select(takes_a > 0, 0, g), g, takes_a)

    return be.map(lambda takes_a, a, b: select(takes_a > 0, a, b), takes_a, a, b), backward


@operation
def maximum(be: Backend, a: Array, b: Array) -> Result:
    """The larger of each pair, or NaN if either is. A tie's gradient goes to a."""
    takes_a = be.map(lambda a, b: select(~is_nan(a) & is_new_maximum(a, b), 0, 1), a, b)
    return _choose(be, takes_a, a, b)


@operation
def minimum(be: Backend, a: Array, b: Array) -> Result:
    """The smaller of each pair, or NaN if either is. A tie's gradient goes to a."""
    takes_a = be.map(lambda a, b: select(~is_nan(a) & is_new_minimum(a, b), 0, 1), a, b)
    return _choose(be, takes_a, a, b)


def clamp(
    input: TensorLike, min: TensorLike | None = None, max: TensorLike | None = None
) -> Tensor:
    """minimum(maximum(x, min), max). At a bound the gradient still passes to x."""
    if min is None and max is None:
        raise ArgumentError("clamp needs min or max")
    raised = input if min is None else maximum(input, min)
    return raised if max is None else minimum(raised, max)


def where(condition: Any, a: TensorLike, b: TensorLike) -> Tensor:
    """a where the condition, a plain array or list of booleans, holds; b elsewhere."""
    try:
        mask = np.asarray(condition)
    except ValueError as error:
        raise ShapeError("the lists of the condition have different lengths") from error
    if mask.dtype.kind not in "biu" and mask.size:
        raise ArgumentTypeError(f"a condition holds booleans, not {mask.dtype.name}")
    return _where(a, b, mask != 0)


@operation(operands=2)
def _where(be: Backend, a: Array, b: Array, mask: Any) -> Result:
    return _choose(be, be.exact(mask), a, b)


def masked_fill(input: TensorLike, mask: Any, value: TensorLike) -> Tensor:
    """The value where the mask, a plain array of booleans, holds."""
    x = as_tensor(input)
    y = where(mask, value, x)
    if y.shape != x.shape:
        raise ShapeError(f"a mask of shape {np.shape(mask)} does not fit shape {x.shape}")
    return y


def tril(input: TensorLike, diagonal: int = 0) -> Tensor:
    """+0 above that diagonal of the last two axes."""
    x = as_tensor(input)
    return where(_diagonals(x, "tril") <= whole_number(diagonal, "the diagonal"), x, 0)


def triu(input: TensorLike, diagonal: int = 0) -> Tensor:
    """+0 below that diagonal of the last two axes."""
    x = as_tensor(input)
    return where(_diagonals(x, "triu") >= whole_number(diagonal, "the diagonal"), x, 0)


def _diagonals(x: Tensor, op: str) -> Indices:
    """Each element's column less its row."""
    if x.ndim < 2:
        raise ShapeError(f"{op} needs at least two axes, not shape {x.shape}")
    rows, columns = np.indices(x.shape[-2:], np.int64, sparse=True)
    return np.asarray(columns - rows)
