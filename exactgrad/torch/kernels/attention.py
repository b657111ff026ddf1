"""The CPU's fused attention. PyTorch's masks, but for the causal one, are added to the scores."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from exactgrad.arith.attention import Attention, pytorch_block, score_scale
from exactgrad.backends.arrays import Array
from exactgrad.backends.backend import Backend
from exactgrad.torch.kernels.arguments import broadcasts, require
from exactgrad.torch.kernels.table import Ordered, aten, order_of, replaces

# With more scores than this, one group of heads is worked at a time.
_MOST_SCORES = 1 << 22
_HEADS_WITHIN_TOKENS = [0, 2, 1, 3]
# Gets each part, and its index into the axes of batch and group.
_Work = Callable[[Attention, Any], tuple[Array, ...]]


def _in_parts(
    be: Backend, qkv: tuple[Array, ...], work: _Work, causal: bool, mask: Any, scale: Any
) -> tuple[Array, ...]:
    q, k, v = qkv
    fits = q.ndim == k.ndim == 4 and k.shape == v.shape and q.shape[::3] == k.shape[::3]
    fits = fits and k.shape[1] and q.shape[1] % k.shape[1] == 0
    require(fits, "attention needs q [B, H, Tq, D] and k, v [B, H / R, Tk, D]", q, k, v)
    (batch, heads, queries, depth), (_, groups, keys, _) = q.shape, k.shape
    by_head = (batch, groups, heads // groups, queries, keys)
    if mask is not None:
        scores = (batch, heads, queries, keys)
        require(broadcasts(mask.shape, scores), f"the mask does not fit scores {scores}", mask)
        mask = be.broadcast_to(mask, scores).reshape(by_head)
    q, c = _stacked(be, q, groups), score_scale(be, depth, scale)
    blocks = [pytorch_block(*by_head[2:], causal)]

    def part(at: Any) -> tuple[Array, ...]:
        bias = None if mask is None else mask[at]
        return work(Attention(be, (q[at], k[at], v[at]), c, blocks, bias), at)

    if prod(by_head) <= _MOST_SCORES:
        return part(...)
    parts = [part(at) for at in np.ndindex(batch, groups)]
    return tuple(be.concat(results, 0) for results in zip(*parts, strict=True))


def _stacked(be: Backend, x: Array, groups: int) -> Array:
    batch, heads, queries, depth = x.shape
    return be.reshape(x, (batch, groups, heads // groups * queries, depth))


@replaces(aten._scaled_dot_product_flash_attention_for_cpu.default, unrounded=(1,))
def attention(
    be: Backend, q: Array, k: Array, v: Array, dropout_p: float, *settings: Any
) -> tuple[Ordered, ...]:
    require(dropout_p == 0, "the CPU's fused attention takes no dropout")
    y, logsumexp = _in_parts(be, (q, k, v), lambda a, _: (a.forward(), a.logsumexp()), *settings)
    y, logsumexp = y.reshape(q.shape), logsumexp.reshape(q.shape[:-1])
    return Ordered(y, order_of(q)), Ordered(logsumexp, _HEADS_WITHIN_TOKENS[:-1])


@replaces(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def attention_backward(
    be: Backend, g: Array, q: Array, k: Array, v: Array, y: Array, logsumexp: Array, *others: Any
) -> tuple[Ordered, ...]:
    g, (_dropout_p, *settings) = _stacked(be, g, k.shape[1]), others

    def backward(part: Attention, at: Any) -> tuple[Array, ...]:
        return tuple(part.backward(g[at], dict.fromkeys("qkv")).values())

    gradients = zip(_in_parts(be, (q, k, v), backward, *settings), (q, k, v), strict=True)
    return tuple(Ordered(dx.reshape(x.shape), _HEADS_WITHIN_TOKENS) for dx, x in gradients)
