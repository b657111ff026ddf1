"""Losses. PyTorch builds cross-entropy and label smoothing from `log_softmax` and `nll_loss`."""

from typing import NamedTuple

import numpy as np

from exactgrad.arith import Maybe, losses
from exactgrad.arith.indexing import take_at
from exactgrad.arith.reductions import row_means
from exactgrad.backends.arrays import Array, Indices, to_host
from exactgrad.backends.backend import Backend
from exactgrad.errors import NotCoveredError, OutOfRangeError, ShapeError
from exactgrad.torch.kernels.arguments import broadcasts, is_shaped, require
from exactgrad.torch.kernels.table import aten, replaces

# PyTorch's numbers for `reduction`.
NONE, MEAN = 0, 1


def reduced(be: Backend, terms: Array, reduction: int) -> Array:
    if reduction == NONE:
        return terms
    return row_means(be, terms.reshape(-1)) if reduction == MEAN else be.sum(terms.reshape(-1))


def divisor_of(x: Array, reduction: int) -> int:
    return x.size if reduction == MEAN else 1


@replaces(aten.mse_loss.default)
def mse_loss(be: Backend, x: Array, t: Array, reduction: int) -> Array:
    d = be.map(lambda x, t: x - t, x, t)
    if reduction == NONE:
        return be.map(lambda d: d * d, d)
    return losses.mse(be, d, divisor_of(d, reduction))


@replaces(aten.mse_loss_backward.default)
def mse_loss_backward(be: Backend, g: Array, x: Array, t: Array, reduction: int) -> Array:
    n = divisor_of(x, reduction)
    return be.map(lambda g, x, t, n: losses.mse_backward(g, x - t, n), g, x, t, n)


def _weights(weight: Maybe, x: Array) -> Array | int:
    if weight is None:
        return 1
    require(broadcasts(weight.shape, x.shape), "the weights do not fit the input", weight, x)
    return weight


@replaces(aten.binary_cross_entropy.default)
def bce(be: Backend, x: Array, t: Array, weight: Maybe, reduction: int) -> Array:
    require(x.size == t.size, "there must be one target for each input", x, t)
    for name, values in (("input", to_host(x)), ("target", to_host(t))):
        is_inside = ((values >= 0) & (values <= 1)).all()
        require(is_inside, f"all elements of {name} should be between 0 and 1")
    return reduced(be, be.map(losses.bce, x, t.reshape(x.shape), _weights(weight, x)), reduction)


@replaces(aten.binary_cross_entropy_backward.default)
def bce_backward(be: Backend, g: Array, x: Array, t: Array, weight: Maybe, reduction: int) -> Array:
    return be.map(
        losses.bce_backward, g, x, t.reshape(x.shape), _weights(weight, x), divisor_of(x, reduction)
    )


@replaces(aten.binary_cross_entropy_with_logits.default)
def bce_with_logits(
    be: Backend, x: Array, t: Array, weight: Maybe, pos_weight: Maybe, reduction: int
) -> Array:
    terms = be.map(losses.bce_with_logits, x, t, _weights(weight, x), _weights(pos_weight, x))
    return reduced(be, terms, reduction)


@replaces(aten.huber_loss.default)
def huber(be: Backend, x: Array, t: Array, reduction: int, delta: float) -> Array:
    require(delta > 0, f"huber_loss needs a positive delta, not {delta}")
    return reduced(be, be.map(losses.huber, x, t, delta, 1), reduction)


@replaces(aten.huber_loss_backward.default)
def huber_backward(
    be: Backend, g: Array, x: Array, t: Array, reduction: int, delta: float
) -> Array:
    return be.map(losses.huber_backward, g, x, t, delta, 1, divisor_of(x, reduction))


@replaces(aten.smooth_l1_loss.default)
def smooth_l1(be: Backend, x: Array, t: Array, reduction: int, beta: float) -> Array:
    if beta == 0:  # `torch.nn.functional` calls l1_loss instead
        raise NotCoveredError("beta is 0")
    require(beta > 0, f"smooth_l1_loss needs a positive beta, not {beta}")
    return reduced(be, be.map(losses.huber, x, t, beta, beta), reduction)


@replaces(aten.smooth_l1_loss_backward.default)
def smooth_l1_backward(
    be: Backend, g: Array, x: Array, t: Array, reduction: int, beta: float
) -> Array:
    return be.map(losses.huber_backward, g, x, t, beta, beta, divisor_of(x, reduction))


class _Targets(NamedTuple):
    """Those that are not ignored."""

    places: Indices  # among all targets
    hits: Indices  # among all of the input's elements
    weights: Array


def _targets(be: Backend, x: Array, ids: Indices, weight: Maybe, ignored: int) -> _Targets:
    if ids.dtype not in (np.int64, np.uint8):
        raise ShapeError(f"class targets must be int64, not {ids.dtype}")
    require(x.ndim in (1, 2, 4), "nll_loss needs [C], [N, C] or [N, C, H, W]", x)
    batch = x[None] if x.ndim == 1 else x
    classes, places = batch.shape[1], batch.shape[:1] + batch.shape[2:]
    fits = ids.shape == places or (x.ndim == 1 and ids.ndim == 0)
    require(fits, "the targets do not fit the input", x, ids)
    require(is_shaped(weight, classes), "there must be one weight for each class", x, weight)
    labels = ids.reshape(-1).astype(np.int64)
    kept = np.flatnonzero(labels != ignored)
    labels = labels[kept]
    if (outside := labels[(labels < 0) | (labels >= classes)]).size:
        raise OutOfRangeError(f"Target {outside[0]} is out of bounds for {classes} classes")
    area = max(ids.size // max(len(batch), 1), 1)
    hits = (kept // area * classes + labels) * area + kept % area
    weights = be.exact(np.ones(len(kept), bool)) if weight is None else be.take(weight, labels)
    return _Targets(kept, hits, weights)


@replaces(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def nll_loss(
    be: Backend, x: Array, ids: Indices, weight: Maybe, reduction: int, ignore_index: int
) -> tuple[Array, Array]:
    places, hits, weights = _targets(be, x, ids, weight, ignore_index)
    terms = be.map(losses.nll, take_at(be, x, hits), weights)
    if reduction == NONE and x.ndim > 1:
        return be.put(be.zeros((ids.size,)), places, terms).reshape(ids.shape), be.exact(0)
    total_weight = be.sum(weights)
    return row_means(be, terms, total_weight) if reduction == MEAN else be.sum(terms), total_weight


@replaces(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def nll_loss_backward(
    be: Backend,
    g: Array,
    x: Array,
    ids: Indices,
    weight: Maybe,
    reduction: int,
    ignore_index: int,
    total_weight: Array,
) -> Array:
    places, hits, weights = _targets(be, x, ids, weight, ignore_index)
    g = take_at(be, g, places) if reduction == NONE else g.reshape(())
    divisor = total_weight if reduction == MEAN else 1
    slopes = be.map(losses.nll_backward, g, divisor, weights)
    return be.scatter_add(be.zeros((x.size,)), hits, slopes).reshape(x.shape)
