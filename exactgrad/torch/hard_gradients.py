"""Gradients that autograd spells with a square or a power which can leave the range.

There is no backward operator to replace. So the node of a hard call gets a hook, which takes a
careful gradient wherever the plain one has lost bits.
"""

from collections.abc import Callable, Sequence
from math import inf
from typing import Any

import torch
from torch import Tensor

from exactgrad.torch.hard_composites import (
    Careful,
    Correction,
    has_lost_bits,
    holds_anywhere,
    squarable,
    widened,
)
from exactgrad.torch.kernels.table import Operator, aten


def _hooked(y: Tensor, is_hard: Tensor, gradients: Callable[[Tensor], Sequence[Tensor]]) -> Careful:
    """`gradients` of the result's gradient gives one for each operand, in the broadcast shape."""

    def hook(plains: Sequence[Tensor | None], given: Sequence[Tensor | None]) -> Any:
        if given[0] is None:
            return None
        pairs = zip(plains, gradients(widened(given[0])), strict=True)
        return tuple(None if x is None else _better(is_hard, x, careful) for x, careful in pairs)

    def careful() -> Tensor:
        y.grad_fn.register_hook(hook)
        return y

    return careful if holds_anywhere(is_hard) else None


def _better(is_hard: Tensor, plain: Tensor, careful: Tensor) -> Tensor:
    is_hard = is_hard.expand(careful.shape).sum_to_size(plain.shape) > 0
    careful = careful.sum_to_size(plain.shape)
    return torch.where(is_hard & has_lost_bits(plain, careful), careful.to(plain.dtype), plain)


def _is_extreme(sizes: Tensor, dtype: torch.dtype) -> Tensor:
    return (sizes > squarable(dtype)) | (sizes < 1 / squarable(dtype))


def _norm_gradient(g: Tensor, x: Tensor, p: float, dim: Any) -> Tensor:
    norms = torch.linalg.vector_norm(x, p, dim, keepdim=True)
    slopes = (x.abs() / norms).pow(p - 1).masked_fill(x == 0, 0)
    return g.reshape(norms.shape) * (x.sign() * slopes)


def _has_power(p: float | None) -> bool:
    return p not in (None, 0, 1, 2, inf, -inf)


def _is_hard_norm(y: Tensor, p: float) -> Tensor:
    return _is_extreme(y.detach().pow(p - 1), y.dtype) & (y > 0)


def _norm(y: Tensor, x: Tensor, p: Any = 2, dim: Any = None, *_: Any, **__: Any) -> Careful:
    if not (y.requires_grad and _has_power(p)):
        return None
    axes = [axis % x.ndim for axis in dim] if dim and x.ndim else range(x.ndim)
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    is_hard = _is_hard_norm(y, p).reshape(kept)
    return _hooked(y, is_hard, lambda g: [_norm_gradient(g, x.to(g.dtype), p, dim)])


def _dist(y: Tensor, a: Tensor, b: Tensor, p: Any = 2) -> Careful:
    if not (y.requires_grad and _has_power(p)):
        return None

    def gradients(g: Tensor) -> list[Tensor]:
        gradient = _norm_gradient(g, a.to(g.dtype) - b, p, None)
        return [gradient, -gradient]

    return _hooked(y, _is_hard_norm(y, p), gradients)


def _asinh_or_acosh(y: Tensor, x: Tensor) -> Careful:
    """Where x · x is out of range, 1 is nothing beside it."""
    if not y.requires_grad:
        return None
    is_hard = x.detach().square().isinf()
    return _hooked(y, is_hard, lambda g: [g / x.abs().masked_fill(~is_hard, 1)])


def _atan2(y: Tensor, a: Tensor, b: Tensor) -> Careful:
    if not y.requires_grad:
        return None

    def gradients(g: Tensor) -> list[Tensor]:
        size = torch.hypot(a.to(g.dtype), b.to(g.dtype))
        return [g * (b / size / size), -g * (a / size / size)]

    sizes = torch.maximum(a.detach().abs(), b.detach().abs())
    return _hooked(y, _is_extreme(sizes, y.dtype) & (sizes > 0), gradients)


GRADIENTS: dict[Operator, Correction] = {
    aten.linalg_vector_norm.default: _norm,
    aten.norm.Scalar: _norm,
    aten.norm.ScalarOpt_dim: _norm,
    aten.norm.ScalarOpt_dtype: _norm,
    aten.norm.ScalarOpt_dim_dtype: _norm,
    aten.dist.default: _dist,
    aten.asinh.default: _asinh_or_acosh,
    aten.acosh.default: _asinh_or_acosh,
    aten.atan2.default: _atan2,
}
