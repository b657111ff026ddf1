"""The fused optimizers take the very steps of the plain ones, so the three forms agree.

They have no formula of their own. The steps are PyTorch's, which round otherwise than `optim`'s.
A narrow parameter and its state are widened for their step, and rounded once after it.
`GradScaler`'s two operators are here too.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from mpmath import libmp
from torch import Tensor

from exactgrad.torch.dtypes import COMPUTED_IN, HALF_FORMATS
from exactgrad.torch.kernels.table import aten, rewrites

Tensors = Sequence[Tensor]


def _widened(x: Tensor) -> Tensor:
    return x.to(COMPUTED_IN[x.dtype]) if x.dtype in HALF_FORMATS else x


@contextmanager
def _updating(*tensors: Tensor) -> Iterator[list[Tensor]]:
    wide = [_widened(x) for x in tensors]
    yield wide
    for x, new in zip(tensors, wide, strict=True):
        if new is not x:
            x.copy_(new)


def _gradients(
    grads: Tensors, grad_scale: Tensor | None = None, found_inf: Tensor | None = None
) -> Iterator[tuple[int, Tensor]]:
    """Each with its place, unscaled; none if `GradScaler` has found one that is not finite."""
    for i, g in enumerate(grads if found_inf is None or found_inf.item() != 1 else ()):
        if grad_scale is None:
            yield i, _widened(g)
        else:
            with _updating(g) as (wide,):
                yield i, wide.div_(grad_scale.reshape(()))


def _bias_correction(beta: float, step: Tensor) -> float:
    """1 − βᵗ in binary64, without the C library's pow."""
    power = libmp.mpf_pow_int(libmp.from_float(beta), int(step), 53, libmp.round_nearest)
    return 1 - float(libmp.to_float(power))


def _adam(
    decouples: bool,
    params: Tensors,
    grads: Tensors,
    means: Tensors,
    squares: Tensors,
    peaks: Tensors,
    steps: Tensors,
    *,
    lr: float | Tensor,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    **scaling: Any,
) -> None:
    rate = float(lr)
    for i, g in _gradients(grads, **scaling):
        with _updating(params[i], means[i], squares[i], *peaks[i : i + 1]) as (p, m, v, *peak):
            g = -g if maximize else g
            if weight_decay and decouples:
                p.mul_(1 - rate * weight_decay)
            elif weight_decay:
                g = g.add(p, alpha=weight_decay)
            m.lerp_(g, 1 - beta1)
            v.mul_(beta2).addcmul_(g, g, value=1 - beta2)
            if amsgrad:
                v = peak[0].clamp_min_(v)
            spread = (v.sqrt() / math.sqrt(_bias_correction(beta2, steps[i]))).add_(eps)
            p.addcdiv_(m, spread, value=-(rate / _bias_correction(beta1, steps[i])))


_steps = partial(rewrites, widened=False)
_steps(aten._fused_adam_.default, aten._fused_adam_.tensor_lr)(partial(_adam, False))
_steps(aten._fused_adamw_.default, aten._fused_adamw_.tensor_lr)(partial(_adam, True))


@_steps(aten._fused_sgd_.default, aten._fused_sgd_.tensor_lr)
def _sgd(
    params: Tensors,
    grads: Tensors,
    velocities: Tensors,
    *,
    weight_decay: float,
    momentum: float,
    lr: float | Tensor,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    **scaling: Any,
) -> None:
    for i, g in _gradients(grads, **scaling):
        with _updating(params[i], *velocities[i : i + 1]) as (p, *state):
            g = -g if maximize else g
            if weight_decay:
                g = g.add(p, alpha=weight_decay)
            if momentum:
                (velocity,) = state
                if is_first_step:
                    velocity.copy_(g)
                else:
                    velocity.mul_(momentum).add_(g, alpha=1 - dampening)
                g = g.add(velocity, alpha=momentum) if nesterov else velocity
            p.add_(g, alpha=-float(lr))


@_steps(aten._amp_foreach_non_finite_check_and_unscale_.default)
def _unscale(grads: Tensors, found_inf: Tensor, inverse_scale: Tensor) -> None:
    for g in grads:
        if g.isinf().any() or g.isnan().any():
            found_inf.fill_(1)
        g.mul_(inverse_scale.reshape(()))


@_steps(aten._amp_update_scale_.default)
def _update_scale(
    scale: Tensor, streak: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    """The products are in binary64, as in PyTorch."""
    if not found_inf.item() and streak.add_(1).item() != interval:
        return scale
    streak.zero_()
    factor = backoff if found_inf.item() else growth
    new = scale.new_full((), scale.item() * factor, dtype=torch.float64).to(scale.dtype)
    return scale.copy_(new) if found_inf.item() or math.isfinite(new.item()) else scale
