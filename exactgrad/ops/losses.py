"""Losses. Each gives one number."""

from math import prod
from typing import Any

import numpy as np

from exactgrad.backends.arrays import Array, Indices, as_ids, checked_ids
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Scalar, exp, log, select
from exactgrad.errors import ShapeError
from exactgrad.ops.define import Result, operation
from exactgrad.ops.probability import shifted_exponentials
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
        dp.add(lambda g, d, n: g * ((2 / n) * d), g, d, n)
        dt.add(lambda g, d, n: -(g * ((2 / n) * d)), g, d, n)

    squares = be.dot(d.reshape(-1), d.reshape(-1))
    return be.map(lambda squares, n: squares * (1 / n), squares, n), backward


def _mean_loss(be: Backend, m: Array, s: Array, hit: Array) -> Array:
    """The mean over the rows of (m + log s) − hit."""
    losses = be.map(lambda m, s, hit: (m + log(s)) - hit, m, s, hit)
    return be.map(lambda total, rows: total / rows, be.sum(losses.reshape(-1)), losses.size)


@operation
def soft_cross_entropy(be: Backend, x: Array, t: Array) -> Result:
    """Cross-entropy of the logits x against the distributions t, averaged over the rows."""
    _require_same_shape("soft_cross_entropy", x, t)
    m, e, s = shifted_exponentials(be, x)
    hit = be.dot(t, be.map(lambda t, x: select(t == 0, 0, x), t, x))[..., None]

    def backward(g: Array, dx: Gradient, dt: Gradient) -> None:
        dx.add(lambda g, rows, e, s, t: (g / rows) * (e / s - t), g, m.size, e, s, t)
        dt.add(lambda g, rows, x: -((g / rows) * x), g, m.size, x)

    return _mean_loss(be, m, s, hit), backward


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
    hit = be.take(logits.reshape(-1), np.arange(count).reshape(m.shape) * classes + targets)

    def backward(g: Array, dx: Gradient) -> None:
        operands = (g, logits, m, s, be.exact(np.arange(classes)), be.exact(targets), count)
        if count == rows:
            dx.add(_logit_gradient, *operands)
        else:
            terms = be.map(_logit_gradient, *operands)
            by_row = be.scatter_add(dx.array.reshape(rows, classes), kept, terms)
            dx.total = by_row.reshape(dx.shape)

    return _mean_loss(be, m, s, hit), backward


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


def _logit_gradient(
    g: Scalar, x: Scalar, m: Scalar, s: Scalar, column: Scalar, target: Scalar, count: Scalar
) -> Scalar:
    p = exp(x - m) / s  # computed again: for a language model, e is the largest array of the step
    return g * (select(column == target, p - 1, p) * (1 / count))
