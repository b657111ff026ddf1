"""Kernels that work along axes: sums, moments, norms, softmax, extremes and sorting.

Several axes count as one, in row-major order. −0 ranks below +0, and ties go to the lower index;
PyTorch's own kernels pick between ±0 by the width of a vector, and break ties as a library does.
"""

from collections.abc import Callable
from math import inf
from typing import Any

from exactgrad.arith import softmax
from exactgrad.arith.indexing import positions_along, take_at
from exactgrad.arith.ranking import negated, row_minima
from exactgrad.arith.reductions import row_means, row_norms, running_sums, variances_and_means
from exactgrad.backends.arrays import Array, Indices
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import is_nan, select
from exactgrad.errors import OutOfRangeError
from exactgrad.torch.kernels.arguments import (
    Dims,
    Reduction,
    axis_of,
    from_rows,
    reduction_of,
    require,
    rows_along,
)
from exactgrad.torch.kernels.table import Operator, Ordered, aten, order_of, replaces


def _reduces(of_rows: Callable[[Backend, Array], Array], *operators: Operator) -> None:
    """Replace operators that give one number for each row."""

    @replaces(*operators)
    def kernel(be: Backend, x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
        rows, shape = reduction_of(x, dim, keepdim)
        return of_rows(be, rows).reshape(shape)


def _along(of_rows: Callable[..., Array], operator: Operator, operands: int = 1) -> None:
    """Replace an operator that gives a row for each row. Its operands come first, then `dim`."""

    @replaces(operator)
    def kernel(be: Backend, *args: Any) -> Array:
        arrays, x, dim = args[:operands], args[0], args[operands]
        require(x.shape == arrays[-1].shape, "a gradient must have its result's shape", *arrays)
        return from_rows(of_rows(be, *(rows_along(a, dim) for a in arrays)), x, dim)


_reduces(lambda be, x: be.sum(x), aten.sum.default, aten.sum.dim_IntList)
_reduces(lambda be, x: be.sum(be.map(lambda x: select(is_nan(x), 0, x), x)), aten.nansum.default)
_reduces(row_means, aten.mean.default, aten.mean.dim)
_reduces(softmax.logsumexp, aten.logsumexp.default)
_along(running_sums, aten.cumsum.default)
_along(softmax.softmax, aten._softmax.default)
_along(lambda be, x: softmax.safe_softmax(be, x)[0], aten._safe_softmax.default)
_along(softmax.softmax_backward, aten._softmax_backward_data.default, operands=2)
_along(softmax.log_softmax, aten._log_softmax.default)
_along(softmax.log_softmax_backward, aten._log_softmax_backward_data.default, operands=2)


def _spread_and_mean(
    root: bool,
    be: Backend,
    x: Array,
    dim: Dims = None,
    correction: float | None = None,
    keepdim: bool = False,
) -> tuple[Array, Array]:
    rows, shape = reduction_of(x, dim, keepdim)
    spreads, means = variances_and_means(be, rows, 1 if correction is None else correction, root)
    return spreads.reshape(shape), means.reshape(shape)


@replaces(aten.var_mean.correction)
def var_mean(be: Backend, *args: Any) -> tuple[Array, Array]:
    return _spread_and_mean(False, be, *args)


@replaces(aten.std_mean.correction)
def std_mean(be: Backend, *args: Any) -> tuple[Array, Array]:
    return _spread_and_mean(True, be, *args)


@replaces(aten.var.correction)
def var(be: Backend, *args: Any) -> Array:
    return var_mean(be, *args)[0]


@replaces(aten.std.correction)
def std(be: Backend, *args: Any) -> Array:
    return std_mean(be, *args)[0]


@replaces(
    aten.linalg_vector_norm.default,
    aten.norm.Scalar,
    aten.norm.ScalarOpt_dim,
    aten.norm.ScalarOpt_dtype,
    aten.norm.ScalarOpt_dim_dtype,
)
def vector_norm(
    be: Backend, x: Array, p: float | None = 2, dim: Dims = None, keepdim: bool = False
) -> Array:
    rows, shape = reduction_of(x, dim, keepdim)
    p = 2 if p is None else p
    require(rows.shape[-1] or 0 <= p < inf, f"an empty row has no norm of order {p}")
    return row_norms(be, rows, p).reshape(shape)


def _candidates(x: Array, dim: Dims, keepdim: bool) -> Reduction:
    found = reduction_of(x, dim, keepdim)
    if found.rows.shape[-1] == 0:
        require(dim not in (None, []), "an empty tensor has no extreme element", x)
        raise OutOfRangeError(f"shape {x.shape} has no extreme element along {dim}")
    return found


@replaces(aten.amax.default, aten.max.default)
def amax(be: Backend, x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    rows, shape = _candidates(x, dim, keepdim)
    return be.max(rows).reshape(shape)


@replaces(aten.amin.default, aten.min.default)
def amin(be: Backend, x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    rows, shape = _candidates(x, dim, keepdim)
    return row_minima(be, rows).reshape(shape)


@replaces(aten.aminmax.default)
def aminmax(be: Backend, x: Array, dim: Dims = None, keepdim: bool = False) -> tuple[Array, Array]:
    return amin(be, x, dim, keepdim), amax(be, x, dim, keepdim)


@replaces(aten.argmax.default)
def argmax(be: Backend, x: Array, dim: Dims = None, keepdim: bool = False) -> Indices:
    rows, shape = _candidates(x, dim, keepdim)
    return be.argmax(rows).reshape(shape)


@replaces(aten.argmin.default)
def argmin(be: Backend, x: Array, dim: Dims = None, keepdim: bool = False) -> Indices:
    return argmax(be, negated(be, x), dim, keepdim)


@replaces(aten.max.dim)
def max_along(be: Backend, x: Array, dim: int, keepdim: bool = False) -> tuple[Array, Indices]:
    return amax(be, x, dim, keepdim), argmax(be, x, dim, keepdim)


@replaces(aten.min.dim)
def min_along(be: Backend, x: Array, dim: int, keepdim: bool = False) -> tuple[Array, Indices]:
    return amin(be, x, dim, keepdim), argmin(be, x, dim, keepdim)


@replaces(aten.topk.default)
def topk(
    be: Backend, x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Array, ...]:
    rows = rows_along(x, dim)
    require(0 <= k <= rows.shape[-1], f"k = {k} is out of range for axis {axis_of(x, dim)}", x)
    order = be.argsort(rows, largest)[..., : k if x.ndim else 1]
    values = take_at(be, rows, positions_along(rows.shape, order, -1))
    return from_rows(values, x, dim), from_rows(order, x, dim)


@replaces(aten.sort.default)
def sort(be: Backend, x: Array, dim: int, descending: bool) -> tuple[Ordered, ...]:
    results = topk(be, x, rows_along(x, dim).shape[-1], dim, descending)
    return tuple(Ordered(y, order_of(x)) for y in results)


@replaces(aten.sort.stable)
def stable_sort(
    be: Backend, x: Array, stable: bool | None, dim: int, descending: bool
) -> tuple[Ordered, ...]:
    return sort(be, x, dim, descending)
