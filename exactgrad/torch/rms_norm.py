"""RMS norm of rows that are too large or too small for the steps in which PyTorch spells it.

Those square the row, and their gradient cubes its reciprocal root. A row over a power of two has
the same result, and the same bits wherever those steps stayed in range.
"""

from collections.abc import Sequence
from math import prod, sqrt

import torch

# Below, that cube overflows. Above, it has lost eight bits as a subnormal.
_PLAIN_RANGES = {torch.float32: (2.0**-42, 2.0**45), torch.float64: (2.0**-341, 2.0**344)}


def row_scales(x: torch.Tensor, shape: Sequence[int], eps: float | None) -> torch.Tensor | None:
    """A power of two for each row, or None if all would be 1."""
    if not (x.numel() and x.is_floating_point()):
        return None
    x = _widened(x.detach())
    sizes = torch.linalg.vector_norm(x, 2, _axes(shape), keepdim=True) / sqrt(prod(shape))
    (low, high), least = _PLAIN_RANGES[x.dtype], sqrt(abs(_eps(x, eps)))
    every = torch.func.debug_unwrap(sizes)  # under `vmap`, those of all samples
    if every.max().item() <= high and (least >= low or every.min().item() >= low):
        return None
    sizes = sizes.clamp(least, torch.finfo(x.dtype).max / 4)
    is_hard = (sizes > high) | ((sizes < low) & (sizes > 0))
    return torch.where(is_hard, sizes.log2().floor().exp2(), 1)


def scaled_rms_norm(
    x: torch.Tensor,
    shape: Sequence[int],
    weight: torch.Tensor | None,
    eps: float | None,
    scales: torch.Tensor,
) -> torch.Tensor:
    """x is divided twice, so that autograd adds up its gradient in the usual order."""
    wide = _widened(x)
    scaled_eps = torch.full_like(scales, _eps(wide, eps)) / scales / scales
    rstd = ((wide / scales).pow(2).mean(_axes(shape), keepdim=True) + scaled_eps).rsqrt()
    y = (wide / scales) * rstd
    return (y if weight is None else y * weight).to(x.dtype)


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x if x.dtype is torch.float64 else x.float()


def _axes(shape: Sequence[int]) -> list[int]:
    return list(range(-len(shape), 0))


def _eps(x: torch.Tensor, eps: float | None) -> float:
    return float(torch.finfo(x.dtype).eps) if eps is None else eps
