"""Spreads, norms, running sums and logsumexp over axes. Several axes count as one."""

from math import inf, isnan
from numbers import Real

import numpy as np

from exactgrad.arith import reductions, softmax
from exactgrad.backends.arrays import Array, Shape, gather_axes
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Number
from exactgrad.errors import ArgumentError
from exactgrad.ops.arithmetic import abs
from exactgrad.ops.define import Result, operation
from exactgrad.ops.reductions import max, min, sum
from exactgrad.shapes import Axes, checked_axes, checked_axis, flag, plain_number, with_numpy_names
from exactgrad.tape import Gradient
from exactgrad.tensors import Tensor, TensorLike, as_tensor


class _Rows:
    """An array with the axes to be reduced at its end, as one; and the way back."""

    def __init__(self, x: Array, dim: Axes, keepdim: bool) -> None:
        axes = checked_axes(dim, x.ndim)
        self.x = gather_axes(x, axes)
        self._order = [axis for axis in range(x.ndim) if axis not in axes] + axes
        self._moved = [x.shape[axis] for axis in self._order]
        self.outer: Shape = self.x.shape[:-1]
        self.result = reductions.kept_shape(x.shape, axes) if keepdim else self.outer

    def in_place(self, terms: Array) -> Array:
        return terms.reshape(self._moved).transpose(np.argsort(self._order).tolist())


@with_numpy_names
def var(
    input: TensorLike,
    dim: Axes = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: Number | None = None,
) -> Tensor:
    """Σ (x − mean)² / (n − correction). The correction is 1, or 0 with `unbiased=False`."""
    return _var(input, *_axes_and_correction(dim, unbiased, correction), keepdim)


@with_numpy_names
def std(
    input: TensorLike,
    dim: Axes = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: Number | None = None,
) -> Tensor:
    """The square root of `var`. A constant row gets no gradient."""
    return _std(input, *_axes_and_correction(dim, unbiased, correction), keepdim)


def _axes_and_correction(
    dim: Axes, unbiased: bool | None, correction: Number | None
) -> tuple[Axes, Number]:
    if isinstance(dim, bool) and unbiased is None:  # PyTorch's x.var(False)
        dim, unbiased = None, dim
    if unbiased is None:
        return dim, 1 if correction is None else plain_number(correction, "the correction")
    if correction is not None:
        raise ArgumentError("give unbiased or correction, not both")
    return dim, int(flag(unbiased, "unbiased"))


@operation(operands=1)
def _var(be: Backend, x: Array, dim: Axes, correction: Number, keepdim: bool) -> Result:
    return _spread(be, _Rows(x, dim, keepdim), correction, root=False)


@operation(operands=1)
def _std(be: Backend, x: Array, dim: Axes, correction: Number, keepdim: bool) -> Result:
    return _spread(be, _Rows(x, dim, keepdim), correction, root=True)


def _spread(be: Backend, rows: _Rows, correction: Number, root: bool) -> Result:
    y, _ = reductions.variances_and_means(be, rows.x, correction, root)

    def backward(g: Array, dx: Gradient) -> None:
        terms = reductions.variances_backward(be, g.reshape(rows.outer), rows.x, correction, root)
        dx.add_array(rows.in_place(terms))

    return y.reshape(rows.result), backward


@with_numpy_names
def norm(
    input: TensorLike, p: float | str | None = "fro", dim: Axes = None, keepdim: bool = False
) -> Tensor:
    """The p-norm of the elements as one vector. "fro" and None mean 2."""
    order = 2 if p is None or (isinstance(p, str) and p == "fro") else p
    if not isinstance(order, Real) or isnan(order):
        raise ArgumentError(f"the p of norm is a number or 'fro', not {p!r:.40}")
    if order == 0:
        return sum(as_tensor(input) != 0, dim, keepdim)
    if reduction := {1: sum, inf: max, -inf: min}.get(float(order)):
        return reduction(abs(input), dim, keepdim)
    return _norm(input, float(order), dim, keepdim)


@operation(operands=1)
def _norm(be: Backend, x: Array, p: float, dim: Axes, keepdim: bool) -> Result:
    rows = _Rows(x, dim, keepdim)

    def backward(g: Array, dx: Gradient) -> None:
        terms = reductions.row_norms_backward(be, g.reshape(rows.outer), rows.x, p)
        dx.add_array(rows.in_place(terms))

    return reductions.row_norms(be, rows.x, p).reshape(rows.result), backward


@with_numpy_names
@operation(operands=1)
def logsumexp(be: Backend, input: Array, dim: Axes, keepdim: bool = False) -> Result:
    """log Σ exp(x), with no overflow."""
    rows = _Rows(input, dim, keepdim)

    def backward(g: Array, dx: Gradient) -> None:
        dx.add_array(rows.in_place(softmax.logsumexp_backward(be, g.reshape(rows.outer), rows.x)))

    return softmax.logsumexp(be, rows.x).reshape(rows.result), backward


@with_numpy_names
@operation(operands=1)
def cumsum(be: Backend, input: Array, dim: int) -> Result:
    axis = checked_axis(dim, input.ndim)

    def backward(g: Array, dx: Gradient) -> None:
        dx.add_array(reductions.running_sums_backward(be, g.swapaxes(axis, -1)).swapaxes(axis, -1))

    return reductions.running_sums(be, input.swapaxes(axis, -1)).swapaxes(axis, -1), backward
