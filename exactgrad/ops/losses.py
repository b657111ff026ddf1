"""Losses. Each gives one number."""

from math import prod
from typing import Any

import numpy as np

from exactgrad.arith import losses
from exactgrad.arith.indexing import take_at
from exactgrad.arith.softmax import shifted_exponentials
from exactgrad.backends.arrays import Array, Indices, as_ids, checked_ids
from exactgrad.backends.backend import Backend
from exactgrad.errors import ShapeError
from exactgrad.ops.define import Result, operation
from exactgrad.tape import Gradient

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
    m, _, s = shifted_exponentials(be, logits)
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
