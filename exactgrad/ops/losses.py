"""Losses. Each gives one number, unless its `reduction` is "none"."""

from math import prod
from typing import Any

import numpy as np

from exactgrad.arith import losses
from exactgrad.arith.indexing import take_at
from exactgrad.arith.reductions import row_means
from exactgrad.arith.softmax import normalisers, shifted_exponentials
from exactgrad.backends.arrays import Array, Indices, as_ids, broadcast_shapes, checked_ids
from exactgrad.backends.backend import Backend
from exactgrad.errors import ArgumentError, ShapeError
from exactgrad.ops.define import Result, operation
from exactgrad.tape import Gradient
from exactgrad.tensors import Tensor, TensorLike, as_tensor

IGNORED_ID = -100
# Class numbers are compared inside a formula, so each must be a binary32 number.
MAX_CLASSES = 2**24


def _require_same_shape(op: str, x: Array, t: Array) -> None:
    if x.shape != t.shape:
        raise ShapeError(f"{op} needs a target of the same shape, not {x.shape} and {t.shape}")


@operation
def mse(be: Backend, p: Array, t: Array) -> Result:
    """The mean squared error over all elements."""
    _require_same_shape("mse", p, t)
    d, n = be.map(lambda p, t: p - t, p, t), p.size

    def backward(g: Array, dp: Gradient, dt: Gradient) -> None:
        dp.add(losses.mse_backward, g, d, n)
        dt.add(lambda g, d, n: -losses.mse_backward(g, d, n), g, d, n)

    return losses.mse(be, d, n), backward


@operation
def soft_cross_entropy(be: Backend, x: Array, t: Array) -> Result:
    """Cross-entropy of the logits x against the distributions t, averaged over the rows."""
    _require_same_shape("soft_cross_entropy", x, t)
    m, e, s = shifted_exponentials(be, x)

    def backward(g: Array, dx: Gradient, dt: Gradient) -> None:
        dx.add(losses.soft_cross_entropy_backward, g, m.size, e, s, t)
        dt.add(lambda g, rows, x: -((g / rows) * x), g, m.size, x)

    return losses.soft_cross_entropy(be, x, t, m, s), backward


@operation(operands=1)
def cross_entropy(be: Backend, x: Array, ids: Any) -> Result:
    """Cross-entropy of the logits x [..., classes] against ids [...], averaged over the rows.

    Rows whose id is −100 are dropped first; with none left the loss is +0.
    """
    kept, targets = _kept_rows(x, ids)
    if len(kept) == 0:
        return be.zero, lambda g, dx: None
    rows, classes = prod(x.shape[:-1]), x.shape[-1]
    count = len(kept)
    logits = x if count == rows else be.take(x.reshape(rows, classes), kept)
    m, s = normalisers(be, logits)
    targets = targets.reshape(m.shape)
    hit = take_at(be, logits, np.arange(count).reshape(m.shape) * classes + targets)

    def backward(g: Array, dx: Gradient) -> None:
        operands = (g, logits, m, s, be.exact(np.arange(classes)), be.exact(targets), count)
        if count == rows:
            dx.add(losses.cross_entropy_backward, *operands)
        else:
            terms = be.map(losses.cross_entropy_backward, *operands)
            by_row = be.scatter_add(dx.array.reshape(rows, classes), kept, terms)
            dx.total = by_row.reshape(dx.shape)

    return losses.cross_entropy(be, m, s, hit), backward


def _kept_rows(x: Array, ids: Any) -> tuple[Indices, Indices]:
    """The rows that count, and their targets."""
    labels = as_ids(ids)
    if x.ndim == 0 or labels.shape != x.shape[:-1]:
        raise ShapeError(
            f"cross_entropy needs one id for each row of logits, "
            f"not shapes {x.shape} and {labels.shape}"
        )
    if x.shape[-1] > MAX_CLASSES:
        raise ShapeError(f"{x.shape[-1]:,} classes are past the limit of {MAX_CLASSES:,}")
    kept = np.flatnonzero(labels != IGNORED_ID)
    return kept.astype(np.int64), checked_ids(labels.reshape(-1)[kept], x.shape[-1])


def checked_reduction(reduction: str) -> str:
    if reduction not in ("mean", "sum", "none"):
        raise ArgumentError(f"the reduction is 'mean', 'sum' or 'none', not {reduction!r:.40}")
    return reduction


def _reduced(be: Backend, terms: Array, reduction: str) -> tuple[Array, int]:
    """The loss, and what its terms were divided by."""
    if checked_reduction(reduction) == "mean":
        return row_means(be, terms.reshape(-1)), terms.size
    return (terms if reduction == "none" else be.sum(terms.reshape(-1))), 1


def _weights(weight: TensorLike | None, x: TensorLike) -> Tensor:
    weights, shape = as_tensor(1 if weight is None else weight), as_tensor(x).shape
    if weights.requires_grad:
        raise ArgumentError("a loss has no gradient for its weights: detach() them")
    if broadcast_shapes(weights.shape, shape) != shape:
        raise ShapeError(f"weights of shape {weights.shape} do not fit shape {shape}")
    return weights


def binary_cross_entropy(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    *,
    reduction: str = "mean",
) -> Tensor:
    """−(t · log x + (1 − t) · log(1 − x)), with neither logarithm below −100."""
    x, t = as_tensor(input), as_tensor(target)
    for name, values in (("input", x), ("target", t)):
        if ((values < 0) | (values > 1)).any():
            raise ArgumentError(f"the {name} of binary_cross_entropy must be between 0 and 1")
    return _binary_cross_entropy(x, t, _weights(weight, x), reduction)


@operation(operands=3)
def _binary_cross_entropy(be: Backend, x: Array, t: Array, w: Array, reduction: str) -> Result:
    _require_same_shape("binary_cross_entropy", x, t)
    loss, n = _reduced(be, be.map(losses.bce, x, t, w), reduction)

    def backward(g: Array, dx: Gradient, dt: Gradient, _: Gradient) -> None:
        dx.add(losses.bce_backward, g, x, t, w, n)
        dt.add(losses.bce_backward_target, g, x, w, n)

    return loss, backward


def binary_cross_entropy_with_logits(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    *,
    reduction: str = "mean",
    pos_weight: TensorLike | None = None,
) -> Tensor:
    """`binary_cross_entropy` of sigmoid(x), also where that rounds to 0 or 1."""
    weights = _weights(weight, input), _weights(pos_weight, input)
    return _binary_cross_entropy_with_logits(input, target, *weights, reduction)


@operation(operands=4)
def _binary_cross_entropy_with_logits(
    be: Backend, x: Array, t: Array, w: Array, positive: Array, reduction: str
) -> Result:
    _require_same_shape("binary_cross_entropy_with_logits", x, t)
    loss, n = _reduced(be, be.map(losses.bce_with_logits, x, t, w, positive), reduction)

    def backward(g: Array, dx: Gradient, dt: Gradient, *_: Gradient) -> None:
        dx.add(losses.bce_with_logits_backward, g, x, t, w, positive, n)
        dt.add(losses.bce_with_logits_backward_target, g, x, w, positive, n)

    return loss, backward
