"""Attention on tensor cores, where the CPU has no fused kernel: with dropout, for one.

PyTorch then widens the operands to float32, so their products would leave `mma:CHIP` unnoticed.
"""

from math import inf, sqrt
from typing import Any

import torch

from exactgrad.backends.orders import TensorCoreOrder
from exactgrad.backends.selection import current_backend
from exactgrad.errors import NotCoveredError
from exactgrad.torch.dtypes import HALF_FORMATS, widened_from


def is_for_tensor_cores(q: torch.Tensor) -> bool:
    return q.dtype in HALF_FORMATS and isinstance(current_backend().order, TensorCoreOrder)


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    dropout_mask: torch.Tensor | None = None,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`aten._scaled_dot_product_attention_math`, with the scale after the product as when fused."""
    if is_causal and mask is not None:
        raise RuntimeError("attention takes no attn_mask when is_causal=True")
    if torch._C._are_functorch_transforms_active():
        raise NotCoveredError("torch.func cannot differentiate unfused attention on tensor cores")
    narrow = q.new_empty(0)
    q, k, v = q.float(), k.float(), v.float()
    if enable_gqa:
        k, v = (x.repeat_interleave(q.size(-3) // x.size(-3), -3) for x in (k, v))
    scale = 1 / sqrt(q.size(-1) or 1) if scale is None else scale
    scores = _Product.apply(q, k.mT, narrow) * scale
    if is_causal:
        mask = q.new_full(scores.shape[-2:], -inf).triu(1)
    weights = torch._safe_softmax(scores if mask is None else scores + mask, -1)
    if dropout_mask is None or not dropout_p:
        weights = torch.dropout(weights, dropout_p, True)
    else:
        weights = weights.masked_fill(~dropout_mask, 0) / (1 - dropout_p)
    return _Product.apply(weights, v, narrow).to(narrow.dtype), weights.to(narrow.dtype)


class _Product(torch.autograd.Function):  # type: ignore[misc]
    """Of float32 operands, in the format of the tensor `narrow`; and so are its gradients."""

    @staticmethod
    def forward(ctx: Any, a: torch.Tensor, b: torch.Tensor, narrow: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(a, b, narrow)
        with widened_from([narrow]), torch.autocast("cpu", enabled=False):
            return a @ b

    @staticmethod
    def backward(ctx: Any, g: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        a, b, narrow = ctx.saved_tensors
        return _Product.apply(g, b.mT, narrow), _Product.apply(a.mT, g, narrow), None
