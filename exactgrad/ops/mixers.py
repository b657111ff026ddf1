"""Operations that mix the positions of a sequence: attention, a state-space scan, and FNet's."""

from typing import Any

import numpy as np

from exactgrad.arith.attention import attend, attend_without_padding, score_scale
from exactgrad.arith.fourier import real_part_of_dft2
from exactgrad.backends.arrays import Array, Shape, gather_axes
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Number
from exactgrad.errors import ArgumentError, ShapeError
from exactgrad.ops.define import Result, operation
from exactgrad.shapes import flag, plain_number
from exactgrad.tape import Gradient


@operation
def attention(
    be: Backend,
    q: Array,
    k: Array,
    v: Array,
    causal: bool = True,
    scale: Number | None = None,
    *,
    mask: Any = None,
) -> Result:
    """softmax((q kᵀ) · scale) v, with scale = 1 / sqrt(D) unless given.

    q is [B, H, Tq, D]; k and v are [B, H / R, Tk, D]. `mask` [B, Tk] is 0 or false at padding.
    """
    _check_shapes(q.shape, k.shape, v.shape)
    given = None if scale is None else plain_number(scale, "the scale of attention")
    c = score_scale(be, q.shape[-1], given)
    causal = flag(causal, "attention's `causal`")
    is_real = None if mask is None else checked_mask(mask, (*k.shape[:-3], k.shape[-2]))
    if is_real is None or is_real.all():
        y, rule = attend(be, (q, k, v), c, causal)
    else:
        y, rule = attend_without_padding(be, (q, k, v), c, causal, is_real)

    def backward(g: Array, *totals: Gradient) -> None:
        wanted = {x: dx for x, dx in zip("qkv", totals, strict=True) if dx.wanted}
        # One tensor in two places: each place is served in full before the next.
        is_shared = len(set(totals)) < len(totals)
        for served in list(wanted) if is_shared else ["".join(wanted)]:
            for x, total in rule(g, {x: wanted[x].start for x in served}).items():
                wanted[x].total = total.reshape(wanted[x].shape)

    return y, backward


def checked_mask(mask: Any, shape: Shape) -> Any:
    """As booleans, true where there is a token."""
    try:
        values = np.asarray(mask)
    except ValueError as error:
        raise ShapeError("the rows of the attention mask have different lengths") from error
    if values.shape != shape:
        raise ShapeError(f"the attention mask must have shape {shape}, not {values.shape}")
    if values.dtype.kind not in "biuf" or not ((values == 0) | (values == 1)).all():
        raise ArgumentError("an attention mask holds 1 for a token and 0 for padding")
    return values != 0


def _check_shapes(q: Shape, k: Shape, v: Shape) -> None:
    heads, shared_heads = (q[-3], k[-3]) if len(q) == len(k) > 2 else (1, 1)
    fits = len(q) == len(k) >= 2 and q[:-3] == k[:-3] and q[-1] == k[-1] and k[:-1] == v[:-1]
    if not fits or shared_heads == 0 or heads % shared_heads:
        raise ShapeError(
            "attention needs q [B, H, Tq, D] and k, v [B, H / R, Tk, D], "
            f"not shapes {q}, {k} and {v}"
        )


@operation
def ssm(be: Backend, a: Array, x: Array) -> Result:
    """h[t] = a · h[t − 1] + x[t] per channel, from +0, for x [..., T, C].

    The decay a is [..., C] or [..., 1, C], and broadcasts over x's batch axes.
    """
    decay = a.reshape(_decay_shape(a.shape, x.shape))
    h = be.scan(lambda h, a, x: a * h + x, decay, x)

    def backward(g: Array, da: Gradient, dx: Gradient) -> None:
        r = be.scan(lambda r, a, g: g + a * r, decay, g, reverse=True)
        if da.wanted:  # operands are served left to right
            before = be.concat([be.zeros(h[..., :1, :].shape), h[..., :-1, :]], h.ndim - 2)
            summed = [axis for axis, size in enumerate(decay.shape) if size == 1]
            late_first = [gather_axes(factor[..., ::-1, :], summed) for factor in (r, before)]
            start = da.array.reshape(late_first[0].shape[:-1])
            da.total = be.dot(late_first[0], late_first[1], start).reshape(da.shape)
        dx.add_array(r)

    return h, backward


def _decay_shape(a: Shape, x: Shape) -> Shape:
    """a's shape with all of x's axes, and length 1 along time."""
    shape = a if a[-2:-1] in ((), (1,)) else (*a[:-1], 1, a[-1])
    shape = (1,) * (len(x) - len(shape)) + shape
    fits = len(shape) == len(x) >= 2 and all(m in (1, n) for m, n in zip(shape, x, strict=True))
    if not fits:
        raise ShapeError(f"ssm needs a [..., C] and x [..., T, C], not shapes {a} and {x}")
    return shape


@operation
def fnet(be: Backend, x: Array) -> Result:
    """The real part of the 2-D discrete Fourier transform over the last two axes."""
    if x.ndim < 2:
        raise ShapeError(f"fnet needs at least two axes, not shape {x.shape}")

    def backward(g: Array, dx: Gradient) -> None:
        dx.add_array(real_part_of_dft2(be, g))

    return real_part_of_dft2(be, x), backward
