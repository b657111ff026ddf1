"""Matrix products, with PyTorch's `beta · offset + alpha · product`."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from exactgrad.backends.arrays import Array
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Number
from exactgrad.torch.kernels.arguments import broadcasts, require
from exactgrad.torch.kernels.table import Operator, aten, composed, replaces, rewrites


@replaces(aten.mm.default)
def mm(be: Backend, a: Array, b: Array) -> Array:
    fits = a.ndim == b.ndim == 2 and a.shape[1] == b.shape[0]
    require(fits, "mat1 and mat2 shapes cannot be multiplied", a, b)
    return be.matmul(a, b)


@replaces(aten.bmm.default)
def bmm(be: Backend, a: Array, b: Array) -> Array:
    _check_batches(a, b)
    return be.matmul(a, b)


@replaces(aten.mv.default)
def mv(be: Backend, a: Array, x: Array) -> Array:
    require(a.ndim == 2 and x.shape == a.shape[1:], "mv needs [M, K] and [K]", a, x)
    return be.matmul(a, x[:, None]).reshape(len(a))


@replaces(aten.dot.default, aten.vdot.default)
def dot(be: Backend, a: Array, b: Array) -> Array:
    require(a.ndim == 1 and a.shape == b.shape, "dot needs two vectors of one length", a, b)
    return be.dot(a, b)


def _sum_of_batches(be: Backend, a: Array, b: Array) -> Array:
    _check_batches(a, b)
    depth = len(b) * b.shape[1]
    return be.matmul(a.swapaxes(0, 1).reshape(a.shape[1], depth), b.reshape(depth, b.shape[2]))


def _outer(be: Backend, a: Array, b: Array) -> Array:
    require(a.ndim == b.ndim == 1, "addr needs two vectors", a, b)
    return be.map(lambda a, b: a * b, a[:, None], b)


def _check_batches(a: Array, b: Array) -> None:
    fits = a.ndim == b.ndim == 3 and (len(a), a.shape[2]) == b.shape[:2]
    require(fits, "a batch of products needs [B, M, K] and [B, K, N]", a, b)


def _with_offset(product: Callable[[Backend, Array, Array], Array], operator: Operator) -> None:
    @replaces(operator)
    def kernel(be: Backend, x: Array, a: Array, b: Array, beta: Number, alpha: Number) -> Array:
        y = product(be, a, b)
        require(broadcasts(x.shape, y.shape), "the offset does not fit the product", x, y)
        if beta == 0:  # the offset is not read, so its NaNs stay out
            return y if alpha == 1 else be.map(lambda alpha, y: alpha * y, alpha, y)
        return be.map(lambda alpha, y, beta, x: alpha * y + beta * x, alpha, y, beta, x)


_with_offset(mm, aten.addmm.default)
_with_offset(bmm, aten.baddbmm.default)
_with_offset(_sum_of_batches, aten.addbmm.default)
_with_offset(mv, aten.addmv.default)
_with_offset(_outer, aten.addr.default)


@rewrites(aten._grouped_mm.default, widened=False)
def grouped_mm(
    a: Tensor, b: Tensor, offs: Tensor | None = None, *rest: Any, **named: Any
) -> Tensor:
    """One product for each expert. `offs` cuts the rows of a, the columns of b, or the terms."""
    with _disable_current_modes():  # with empty groups, for PyTorch's checks and padded layout
        y = aten._grouped_mm(a, b, offs if offs is None else torch.zeros_like(offs), *rest, **named)
    if offs is None:
        return y.copy_(torch.bmm(a, b))
    y.zero_()
    for group, (start, end) in enumerate(pairwise([0, *offs.tolist()])):
        if b.ndim == 3:
            y[start:end] = torch.mm(a[start:end], b[group])
        elif a.ndim == 3:
            y[:, start:end] = torch.mm(a[group], b[:, start:end])
        else:
            y[group] = torch.mm(a[:, start:end], b[start:end])
    return y


composed(aten._trilinear.default)  # `torch.nn.Bilinear`
