"""Theano's GPU softmax and cross-entropy, each with a bias, and the softmax backward of numr."""

from typing import Any, NamedTuple

import numpy as np

from exactgrad import ops
from exactgrad.arith.losses import minus_one_hot
from exactgrad.arith.softmax import shifted_exponentials, softmax_backward
from exactgrad.backends.arrays import Array, Indices, Shape, checked_ids
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import log
from exactgrad.backends.selection import current_backend, use_order
from exactgrad.errors import ShapeError
from exactgrad.foreign.storage import stored
from exactgrad.ops.define import Result, operation
from exactgrad.ops.losses import MAX_CLASSES
from exactgrad.tape import Gradient
from exactgrad.tensors import Tensor, TensorLike, array_of, wrap


class CrossEntropy(NamedTuple):
    losses: Tensor  # one for each row, and the only result on the tape
    probabilities: Tensor
    argmax: Indices


def theano_softmax(
    x: TensorLike, b: TensorLike, *, order: str = "warp:32", storage: str | None = None
) -> Tensor:
    """softmax(x + b). With `storage`, x and b are loaded and the result stored in that format."""
    x, b = _loaded(x, b, storage)
    with use_order(order):
        return stored(ops.softmax(x + b), storage)


def theano_cross_entropy(
    x: TensorLike,
    b: TensorLike,
    ids: Any,
    *,
    order: str = "strided:256",
    storage: str | None = None,
) -> CrossEntropy:
    """Each row's loss, softmax and argmax of x + b. The older kernel's order is `sequential`."""
    x, b = _loaded(x, b, storage)
    targets = _checked_targets(ids, x.shape)
    with use_order(order):
        be = current_backend()
        logits = array_of(x.detach() + b.detach(), be)
        m, e, s = shifted_exponentials(be, logits)
        # e waits in the output buffer while it is summed, so it is stored twice; s is not.
        p = stored(stored(wrap(e), storage) * (1 / wrap(s)), storage)
        losses = _fused_losses(x, b, targets, m[..., 0], s[..., 0], p, storage)
        return CrossEntropy(stored(losses, storage), p, be.argmax(logits))


def theano_cross_entropy_backward(
    g: TensorLike, probabilities: TensorLike, ids: Any, *, storage: str | None = None
) -> Tensor:
    """g · (p − onehot), with one g for each row or one for all. It is assigned, so −0 survives."""
    be = current_backend()
    g, p = (array_of(stored(x, storage), be) for x in (g, probabilities))
    targets = _checked_targets(ids, p.shape)
    if g.shape not in ((), (1,), targets.shape):
        raise ShapeError(f"g must be one number or one for each row of {p.shape}, not {g.shape}")
    dx = be.map(
        lambda g, p, column, target: g * minus_one_hot(p, column, target),
        g.reshape(()) if g.size == 1 else g[..., None],
        p,
        be.exact(np.arange(p.shape[-1])),
        be.exact(targets[..., None]),
    )
    return stored(wrap(dx), storage)


@operation(operands=2)
def _fused_losses(
    be: Backend,
    x: Array,
    b: Array,
    targets: Indices,
    m: Array,
    s: Array,
    p: Tensor,
    storage: str | None,
) -> Result:
    def backward(g: Array, dx: Gradient, db: Gradient) -> None:
        term = array_of(theano_cross_entropy_backward(wrap(g), p, targets, storage=storage), be)
        dx.add_array(term)
        db.add_array(term)

    ids = targets.reshape(-1)
    x_id = be.take(x.reshape(-1), np.arange(len(ids)) * len(b) + ids).reshape(m.shape)
    b_id = be.take(b, ids).reshape(m.shape)
    return be.map(lambda x, b, m, s: ((-x - b) + m) + log(s), x_id, b_id, m, s), backward


def _loaded(x: TensorLike, b: TensorLike, storage: str | None) -> tuple[Tensor, Tensor]:
    x, b = stored(x, storage), stored(b, storage)
    if x.ndim == 0 or b.shape != x.shape[-1:]:
        raise ShapeError(f"the bias needs one number for each column of {x.shape}, not {b.shape}")
    return x, b


def _checked_targets(ids: Any, shape: Shape) -> Indices:
    if not shape or not 1 <= shape[-1] <= MAX_CLASSES:
        raise ShapeError(f"a row needs from 1 to {MAX_CLASSES:,} classes, not shape {shape}")
    targets = checked_ids(ids, shape[-1])
    if targets.shape != shape[:-1]:
        raise ShapeError(f"each row of {shape} needs one id, not ids of shape {targets.shape}")
    return targets


def numr_softmax_backward(g: TensorLike, y: TensorLike, *, order: str = "lanes:16:fma") -> Tensor:
    """y · (g − Σ g · y) for the softmax's output y. It is assigned, not added, so −0 survives."""
    with use_order(order):
        be = current_backend()
    g, y = array_of(g, be), array_of(y, be)
    if g.shape != y.shape or y.ndim == 0:
        raise ShapeError(
            f"numr_softmax_backward needs rows of g and y alike, not shapes {g.shape} and {y.shape}"
        )
    return wrap(softmax_backward(be, g, y))
