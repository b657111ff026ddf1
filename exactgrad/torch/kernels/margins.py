"""The margin losses that PyTorch does not compose from other operations."""

from typing import Any

import numpy as np

from exactgrad.arith import Maybe, margins
from exactgrad.arith.margins import Hinges
from exactgrad.backends.arrays import Array, Indices
from exactgrad.backends.backend import Backend
from exactgrad.torch.kernels.arguments import is_shaped, require
from exactgrad.torch.kernels.losses import divisor_of, reduced
from exactgrad.torch.kernels.scatter import checked_indices
from exactgrad.torch.kernels.table import aten, replaces


@replaces(aten.soft_margin_loss.default)
def soft_margin(be: Backend, x: Array, t: Array, reduction: int) -> Array:
    return reduced(be, be.map(margins.soft_margin, x, _as_floats(be, t)), reduction)


@replaces(aten.soft_margin_loss_backward.default)
def soft_margin_backward(be: Backend, g: Array, x: Array, t: Array, reduction: int) -> Array:
    return be.map(margins.soft_margin_backward, g, x, _as_floats(be, t), divisor_of(x, reduction))


def _as_floats(be: Backend, t: Array) -> Array:
    return t if t.dtype.kind == "f" else be.exact(t)


def _scores(x: Array) -> Array:
    require(x.ndim <= 2 and x.shape[-1:] != (0,), "the scores must be [N, C] or [C]", x)
    return x if x.ndim == 2 else x.reshape(1, -1)


def _shares(be: Backend, g: Array, rows: Array, weights: Array, reduction: int) -> Array:
    """The gradient of each sample's loss."""
    shares = be.map(
        lambda g, n, w: (g / n) * w, g.reshape(-1), divisor_of(rows, reduction), weights
    )
    return be.broadcast_to(shares, rows.shape)


def _single_label(
    be: Backend, x: Array, t: Indices, p: float, margin: float, weight: Maybe
) -> tuple[Hinges, Array]:
    x = _scores(x)
    require(p in (1, 2), f"p must be 1 or 2, not {p}")
    require(t.ndim <= 1 and t.size == len(x), "there must be one target for each row", x, t)
    require(is_shaped(weight, x.shape[1]), "there must be one weight for each class", x, weight)
    ids = checked_indices(t.reshape(-1), x.shape[1])
    weights = 1 if weight is None else be.take(weight, ids)
    return Hinges(be, x, ids[:, None], margin, p == 2), weights


@replaces(aten.multi_margin_loss.default)
def multi_margin(be: Backend, x: Array, t: Indices, *settings: Any) -> Array:
    hinges, weights = _single_label(be, x, t, *settings[:-1])
    losses = be.map(lambda loss, w: loss * w, hinges.losses(), weights)
    return reduced(be, losses.reshape(t.shape), settings[-1])


@replaces(aten.multi_margin_loss_backward.default)
def multi_margin_backward(be: Backend, g: Array, x: Array, t: Indices, *settings: Any) -> Array:
    hinges, weights = _single_label(be, x, t, *settings[:-1])
    return hinges.backward(_shares(be, g, t.reshape(-1), weights, settings[-1])).reshape(x.shape)


def _multilabel(be: Backend, x: Array, t: Indices) -> Hinges:
    rows, ids = _scores(x), _scores(t)
    require(rows.shape == ids.shape, "the targets must have the scores' shape", x, t)
    checked_indices(ids + 1, rows.shape[1] + 1)
    counts = np.logical_and.accumulate(ids >= 0, axis=1)  # the first −1 ends a row's labels
    width = counts.sum(1).max(initial=0)
    return Hinges(be, rows, np.where(counts, ids, -1)[:, :width], 1, squared=False)


@replaces(aten.multilabel_margin_loss_forward.default)
def multilabel_margin(be: Backend, x: Array, t: Indices, reduction: int) -> tuple[Array, Array]:
    hinges = _multilabel(be, x, t)
    losses = reduced(be, hinges.losses().reshape(x.shape[:-1]), reduction)
    return losses, be.exact(hinges.is_right.reshape(t.shape))


@replaces(aten.multilabel_margin_loss_backward.default)
def multilabel_margin_backward(
    be: Backend, g: Array, x: Array, t: Indices, reduction: int, is_right: Array
) -> Array:
    shares = _shares(be, g, _scores(x)[:, 0], 1, reduction)
    return _multilabel(be, x, t).backward(shares).reshape(x.shape)
