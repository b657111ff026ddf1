"""Operations that PyTorch spells in steps which square a row, or subtract its rounded mean.

Each step is right, but on a hard row the whole is not. Such a row is first divided by a power of
two, which changes no bit wherever the steps stayed in range, or is moved to the origin.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod, sqrt
from typing import Any, TypeAlias

import torch
from torch import Tensor

from exactgrad.arith.hard_rows import EIGHT_BITS
from exactgrad.torch.coverage import COMPOSITE
from exactgrad.torch.kernels.losses import MEAN, NONE
from exactgrad.torch.kernels.table import Operator, aten

# A correction gets a call's plain result and its arguments. For an ordinary call it gives None.
Careful: TypeAlias = Callable[[], Tensor] | None
Correction: TypeAlias = Callable[..., Careful]

# Below, the cube in RMS norm's gradient overflows. Above, it has lost eight bits as a subnormal.
_CUBED_RANGES = {torch.float32: (2.0**-42, 2.0**45), torch.float64: (2.0**-341, 2.0**344)}
_COSINE_EPS = 1e-12


def widened(x: Tensor) -> Tensor:
    return x if x.dtype is torch.float64 else x.float()


def holds_anywhere(mask: Tensor) -> bool:
    return bool(torch.func.debug_unwrap(mask).any())  # under `vmap`, in any sample


def has_lost_bits(plain: Tensor, careful: Tensor) -> Tensor:
    return careful.isfinite() & (careful + (plain - careful) / EIGHT_BITS != careful)


def squarable(dtype: torch.dtype) -> float:
    """A size whose square, and the reciprocal of that, are in range with room for a gradient."""
    return float(1 << (int(torch.finfo(dtype).max).bit_length() * 3 // 8))


def _scales(is_hard: Tensor, sizes: Tensor, dtype: torch.dtype) -> Tensor:
    powers = sizes.clamp(max=torch.finfo(dtype).max / 4).log2().floor().exp2()
    return torch.where(is_hard, powers, 1).to(dtype)


def _rms_norm(
    plain: Tensor,
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Careful:
    axes, rows = list(range(-len(shape), 0)), widened(x.detach())
    eps = float(torch.finfo(rows.dtype).eps) if eps is None else eps
    sizes = torch.linalg.vector_norm(rows, 2, axes, keepdim=True) / sqrt(prod(shape))
    (low, high), least = _CUBED_RANGES[rows.dtype], sqrt(abs(eps))
    every = torch.func.debug_unwrap(sizes)
    if every.max().item() <= high and (least >= low or every.min().item() >= low):
        return None
    sizes = sizes.clamp(min=least)
    scales = _scales((sizes > high) | ((sizes < low) & (sizes > 0)), sizes, rows.dtype)

    def careful() -> Tensor:
        """x is divided at each use, so that autograd adds up its gradient in the usual order."""
        wide, scaled_eps = widened(x), torch.full_like(scales, eps) / scales / scales
        rstd = ((wide / scales).pow(2).mean(axes, keepdim=True) + scaled_eps).rsqrt()
        y = (wide / scales) * rstd
        return (y if weight is None else y * weight).to(x.dtype)

    return careful


def _cosine_embedding_loss(
    plain: Tensor, a: Tensor, b: Tensor, target: Tensor, margin: float = 0, reduction: int = MEAN
) -> Careful:
    if not b.is_floating_point():
        return None
    norms = [
        torch.linalg.vector_norm(widened(x.detach()), 2, -1, keepdim=True).clamp(min=1)
        for x in (a, b)
    ]
    is_hard = norms[0] * norms[1] > min(squarable(a.dtype), squarable(b.dtype))
    if not holds_anywhere(is_hard):
        return None
    z, w = _scales(is_hard, norms[0], a.dtype), _scales(is_hard, norms[1], b.dtype)

    def squares(x: Tensor, scales: Tensor) -> Tensor:
        eps = torch.full_like(widened(scales), _COSINE_EPS) / scales / scales
        return (((x / scales) * (x / scales)).sum(-1) + eps[..., 0]).to(x.dtype)

    def careful() -> Tensor:
        cosine = ((a / z) * (b / w)).sum(-1) / (squares(a, z) * squares(b, w)).sqrt()
        near, far = 1 - cosine, (cosine - margin).clamp_min(0)
        terms = torch.where(target == 1, near, 0) + torch.where(target == -1, far, 0)
        return terms if reduction == NONE else terms.mean() if reduction == MEAN else terms.sum()

    return careful


def _cov(plain: Tensor, x: Tensor, **options: Any) -> Careful:
    rows, cov = torch.atleast_2d(x.detach()), partial(aten.cov.default._op_dk, COMPOSITE, **options)
    std, mean = torch.std_mean(rows, 1, correction=0, keepdim=True)
    if not holds_anywhere(is_hard := mean.abs() > EIGHT_BITS * std):
        return None
    origins = rows[:, :1]  # so near that the differences are exact
    moves = is_hard & has_lost_bits(_variances(plain), _variances(cov(rows - origins)))
    origins = torch.where(moves, origins, 0)
    return (lambda: cov(x - origins)) if holds_anywhere(moves) else None


def _variances(covariances: Tensor) -> Tensor:
    return torch.atleast_2d(covariances.detach()).diagonal()[:, None]


def _corrcoef(plain: Tensor, x: Tensor) -> Careful:
    rows = torch.atleast_2d(x.detach())
    std = widened(rows).std(1, correction=0, keepdim=True)
    is_hard = (std > 0) & (~_variances(rows.cov()).isfinite() | (std < 1 / squarable(x.dtype)))
    if not holds_anywhere(is_hard):
        return None
    scales = _scales(is_hard, std, x.dtype)
    return lambda: aten.corrcoef.default._op_dk(COMPOSITE, x / scales)


COMPOSITES: dict[Operator, Correction] = {
    aten.rms_norm.default: _rms_norm,
    aten.cosine_embedding_loss.default: _cosine_embedding_loss,
    aten.cov.default: _cov,
    aten.corrcoef.default: _corrcoef,
}
