"""The fused optimizers take the very steps of the plain ones, so the three forms agree.

They have no formula of their own. The steps are PyTorch's, which round otherwise than `optim`'s.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from mpmath import libmp
from torch import Tensor

from exactgrad.errors import NotCoveredError
from exactgrad.torch.kernels.table import aten, rewrites

Tensors = Sequence[Tensor]


def _refuse_scaling(grad_scale: Tensor | None = None, found_inf: Tensor | None = None) -> None:
    if grad_scale is not None or found_inf is not None:
        raise NotCoveredError("a fused step under a GradScaler is not covered")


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
    _refuse_scaling(**scaling)
    rate = float(lr)
    for i, (p, g, m, v) in enumerate(zip(params, grads, means, squares, strict=True)):
        g = -g if maximize else g
        if weight_decay and decouples:
            p.mul_(1 - rate * weight_decay)
        elif weight_decay:
            g = g.add(p, alpha=weight_decay)
        m.lerp_(g, 1 - beta1)
        v.mul_(beta2).addcmul_(g, g, value=1 - beta2)
        if amsgrad:
            v = peaks[i].clamp_min_(v)
        spread = (v.sqrt() / math.sqrt(_bias_correction(beta2, steps[i]))).add_(eps)
        p.addcdiv_(m, spread, value=-(rate / _bias_correction(beta1, steps[i])))


rewrites(aten._fused_adam_.default, aten._fused_adam_.tensor_lr)(partial(_adam, False))
rewrites(aten._fused_adamw_.default, aten._fused_adamw_.tensor_lr)(partial(_adam, True))


@rewrites(aten._fused_sgd_.default, aten._fused_sgd_.tensor_lr)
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
    _refuse_scaling(**scaling)
    for i, (p, g) in enumerate(zip(params, grads, strict=True)):
        g = -g if maximize else g
        if weight_decay:
            g = g.add(p, alpha=weight_decay)
        if momentum:
            velocity = velocities[i]
            if is_first_step:
                velocity.copy_(g)
            else:
                velocity.mul_(momentum).add_(g, alpha=1 - dampening)
            g = g.add(velocity, alpha=momentum) if nesterov else velocity
        p.add_(g, alpha=-float(lr))
