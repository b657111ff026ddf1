"""The functions of `torch.nn.functional`, with its conventions: classes and channels on axis 1."""

from typing import TYPE_CHECKING, Any

import numpy as np

from exactgrad import ops
from exactgrad import softfloat as sf
from exactgrad.arith.norms import moving_average, running_terms, statistics_and_rstd
from exactgrad.backends.arrays import Indices, as_ids, checked_ids
from exactgrad.backends.formula import Number
from exactgrad.backends.selection import current_backend
from exactgrad.errors import ArgumentError, ArgumentTypeError, ShapeError
from exactgrad.hyperparameters import probability_bits
from exactgrad.ops import (
    avg_pool2d,
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    conv2d,
    gelu,
    log_softmax,
    max_pool2d,
    relu,
    sigmoid,
    silu,
    softplus,
    tanh,
)
from exactgrad.ops.losses import IGNORED_ID, checked_reduction
from exactgrad.random import Generator, rand
from exactgrad.shapes import checked_shape, plain_number, whole_number
from exactgrad.softfloat.formats import ONE
from exactgrad.suggestions import missing
from exactgrad.tensors import Tensor, TensorLike, array_of, as_tensor, wrap

__all__ = [
    "avg_pool2d",
    "batch_norm",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "conv2d",
    "cross_entropy",
    "dropout",
    "gelu",
    "l1_loss",
    "leaky_relu",
    "linear",
    "log_softmax",
    "max_pool2d",
    "mse_loss",
    "nll_loss",
    "one_hot",
    "relu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
]


def linear(input: TensorLike, weight: TensorLike, bias: TensorLike | None = None) -> Tensor:
    y = ops.matmul_nt(input, weight)
    return y if bias is None else y + bias


def softmax(input: TensorLike, dim: int = -1) -> Tensor:
    return ops.softmax(input, dim=dim)


def leaky_relu(input: TensorLike, negative_slope: Number = 0.01) -> Tensor:
    x = as_tensor(input)
    return ops.where(x > 0, x, ops.scale(x, negative_slope))


def one_hot(tensor: Any, num_classes: int = -1) -> Tensor:
    """Without `num_classes`, as many as the largest id needs."""
    ids, classes = _class_ids(tensor), whole_number(num_classes, "num_classes", -1)
    classes = int(ids.max(initial=-1)) + 1 if classes == -1 else classes
    checked_shape((*ids.shape, classes))
    return Tensor(checked_ids(ids, classes)[..., None] == np.arange(classes))


def dropout(
    input: TensorLike, p: Number = 0.5, training: bool = True, *, generator: Generator | None = None
) -> Tensor:
    """Each element is dropped with probability p, and the others are divided by 1 − p."""
    x, rest = as_tensor(input), sf.sub(ONE, probability_bits(p, "the p of dropout"))
    if not training or rest == ONE:
        return x
    is_kept = rand(x.shape, generator=generator) < sf.to_float(rest)
    return x * ops.where(is_kept, sf.to_float(sf.div(ONE, rest)), 0)


def batch_norm(
    input: TensorLike,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    training: bool = False,
    momentum: Number = 0.1,
    eps: Number = 1e-5,
) -> Tensor:
    """Of [N, C, ...], channel by channel. Training gives the running statistics new values."""
    x = as_tensor(input)
    vectors = [as_tensor(v) for v in (running_mean, running_var, weight, bias) if v is not None]
    if x.ndim < 2 or any(v.shape != x.shape[1:2] for v in vectors):
        shapes = ", ".join(str(v.shape) for v in [x, *vectors])
        raise ShapeError(f"batch_norm needs [N, C, ...] and vectors [C], not shapes {shapes}")
    by_channel = x.transpose(0, 1)
    rows = by_channel.flatten(1)
    if training:
        if rows.shape[1] < 2:
            raise ShapeError(f"training needs two values in each channel, not shape {x.shape}")
        y = ops.layernorm(rows, eps)
        _move_statistics(rows, (running_mean, running_var), momentum, eps)
    elif running_mean is None or running_var is None:
        raise ArgumentError("outside training, batch_norm needs running statistics")
    else:
        y = (rows - _column(running_mean)) / (_column(running_var) + eps).sqrt()
    y = y if weight is None else y * _column(weight)
    y = y if bias is None else y + _column(bias)
    return y.reshape(by_channel.shape).transpose(0, 1)


def _column(vector: TensorLike) -> Tensor:
    return ops.unsqueeze(vector, 1)


def _move_statistics(
    rows: Tensor, running: tuple[Tensor | None, ...], momentum: Number, eps: Number
) -> None:
    be, momentum = current_backend(), plain_number(momentum, "the momentum")
    values = array_of(rows, be)
    found, _ = statistics_and_rstd(be, values, eps)
    for old, new in zip(running, running_terms(be, values, found), strict=True):
        if old is not None:
            old.copy_(wrap(be.map(moving_average, array_of(old, be), *new, momentum)))


# Losses


def _reduced(terms: Tensor, reduction: str) -> Tensor:
    if checked_reduction(reduction) == "none":
        return terms
    return terms.mean() if reduction == "mean" else terms.sum()


def _differences(op: str, input: TensorLike, target: TensorLike) -> Tensor:
    x, t = as_tensor(input), as_tensor(target)
    if x.shape != t.shape:  # [N, 1] against [N] would compare every pair
        raise ShapeError(f"{op} needs a target of the same shape, not {x.shape} and {t.shape}")
    return x - t


def mse_loss(input: TensorLike, target: TensorLike, *, reduction: str = "mean") -> Tensor:
    if reduction == "mean":
        return ops.mse(input, target)
    return _reduced(_differences("mse_loss", input, target).square(), reduction)


def l1_loss(input: TensorLike, target: TensorLike, *, reduction: str = "mean") -> Tensor:
    return _reduced(abs(_differences("l1_loss", input, target)), reduction)


def _class_ids(target: Any) -> Indices:
    """A tensor of whole numbers will do: `eg.tensor([0, 2])` is how PyTorch spells ids."""
    if not isinstance(target, Tensor):
        return as_ids(target)
    values = target.numpy()
    if not ((np.abs(values) <= 2**24) & (values == np.trunc(values))).all():
        raise ArgumentTypeError("a tensor of class ids must hold whole numbers up to 2**24")
    return values.astype(np.int64)


def _class_axis(x: Tensor) -> int:
    if x.ndim == 0:
        raise ShapeError("a loss over classes needs [C] or [N, C, ...], not shape ()")
    return min(1, x.ndim - 1)


def _class_weights(weight: TensorLike | None, classes: int) -> Tensor:
    weights = ops.ones(classes) if weight is None else as_tensor(weight)
    if weights.shape != (classes,):
        raise ShapeError(f"{classes} classes need as many weights, not shape {weights.shape}")
    return weights


def nll_loss(
    input: TensorLike,
    target: Any,
    weight: TensorLike | None = None,
    *,
    ignore_index: int = IGNORED_ID,
    reduction: str = "mean",
) -> Tensor:
    """−input[id] · weight[id]. The mean divides by the sum of those weights."""
    x, ids = as_tensor(input), _class_ids(target)
    axis = _class_axis(x)
    if ids.shape != x.shape[:axis] + x.shape[axis + 1 :]:
        raise ShapeError(f"ids of shape {ids.shape} do not fit {x.shape}, with classes on axis 1")
    kept = np.flatnonzero(ids != ignore_index)
    labels = checked_ids(ids.reshape(-1)[kept], x.shape[axis])
    where = list(np.indices(ids.shape).reshape(ids.ndim, ids.size)[:, kept])
    weights = _class_weights(weight, x.shape[axis])[labels]
    terms = -x[(*where[:axis], labels, *where[axis:])] * weights
    if reduction == "none":
        return ops.zeros(ids.size).index_copy(0, kept, terms).reshape(ids.shape)
    if reduction == "mean" and weight is not None:
        return terms.sum() / weights.sum()
    return _reduced(terms, reduction)


def cross_entropy(
    input: TensorLike,
    target: Any,
    weight: TensorLike | None = None,
    *,
    ignore_index: int = IGNORED_ID,
    reduction: str = "mean",
) -> Tensor:
    """`nll_loss` of `log_softmax`. A target of the input's own shape holds probabilities."""
    x = as_tensor(input)
    axis = _class_axis(x)
    log_p = ops.log_softmax(x, axis)
    if as_tensor(target).shape != x.shape:
        return nll_loss(log_p, target, weight, ignore_index=ignore_index, reduction=reduction)
    weights = _class_weights(weight, x.shape[axis]).reshape(-1, *[1] * (x.ndim - axis - 1))
    return _reduced(-(log_p * target * weights).sum(axis), reduction)


if not TYPE_CHECKING:

    def __getattr__(name):
        raise missing(__name__, name)
