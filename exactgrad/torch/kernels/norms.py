"""Layer, group and batch norm. Each lays out its own rows, and they share the rest."""

from collections.abc import Sequence
from math import prod
from typing import Any, TypeAlias

from exactgrad.arith import Maybe
from exactgrad.arith.norms import (
    affine_norm,
    affine_rows,
    moving_average,
    root_and_reciprocal,
    running_terms,
    standardised,
    standardised_backward,
    standardised_rows,
    statistics_and_rstd,
    times,
)
from exactgrad.arith.reductions import channel_rows
from exactgrad.backends.arrays import Array, Shape
from exactgrad.backends.backend import Backend
from exactgrad.torch.kernels.arguments import is_shaped, only_wanted, require
from exactgrad.torch.kernels.table import aten, replaces

Results: TypeAlias = tuple[Maybe, ...]


def _layer_rows(x: Array, shape: Shape) -> Array:
    fits = shape and x.shape[-len(shape) :] == shape
    require(fits, f"the input does not end in normalized_shape {shape}", x)
    return x.reshape(prod(x.shape[: -len(shape)]), prod(shape))


def _flat(x: Maybe) -> Maybe:
    return None if x is None else x.reshape(-1)


@replaces(aten.native_layer_norm.default)
def layer_norm(
    be: Backend, x: Array, shape: Sequence[int], weight: Maybe, bias: Maybe, eps: float
) -> Results:
    rows = _layer_rows(x, tuple(shape))
    fits = is_shaped(weight, *shape) and is_shaped(bias, *shape)
    require(fits, f"weight and bias must have normalized_shape {shape}", weight, bias)
    y, means, rstd = affine_rows(be, rows, eps, _flat(weight), _flat(bias))
    kept = x.shape[: -len(shape)] + (1,) * len(shape)
    return y.reshape(x.shape), means.reshape(kept), rstd.reshape(kept)


@replaces(aten.native_layer_norm_backward.default)
def layer_norm_backward(
    be: Backend,
    g: Array,
    x: Array,
    shape: Sequence[int],
    mean: Array,
    rstd: Array,
    weight: Maybe,
    bias: Maybe,
    mask: Sequence[bool],
) -> Results:
    g, rows = (_layer_rows(a, tuple(shape)) for a in (g, x))
    y = standardised_rows(be, rows, mean, rstd)
    return only_wanted(
        mask,
        lambda: standardised_backward(be, g, y, rstd, _flat(weight)).reshape(x.shape),
        lambda: be.dot(g.swapaxes(0, 1), y.swapaxes(0, 1)).reshape(shape),
        lambda: be.sum(g.swapaxes(0, 1)).reshape(shape),
    )


def _per_group(x: Maybe, groups: int) -> Maybe:
    return None if x is None else x.reshape(groups, len(x) // groups, 1)


@replaces(aten.native_group_norm.default, keeps_format=True)
def group_norm(be: Backend, x: Array, weight: Maybe, bias: Maybe, *settings: Any) -> Results:
    batch, channels, area, groups, eps = settings
    fits = groups > 0 and channels % groups == 0 and x.size == batch * channels * area
    require(fits, f"the channels do not split into {groups} groups", x)
    _check_channels(channels, weight, bias)
    members = channels // groups
    rows = x.reshape(batch, groups, members * area)
    (means, centred, _, d, *_), rstd = statistics_and_rstd(be, rows, eps)
    centred, d = centred.reshape(batch, groups, members, area), d[..., None, None]
    y = affine_norm(be, centred, d, _per_group(weight, groups), _per_group(bias, groups))
    return y.reshape(x.shape), means, rstd


@replaces(aten.native_group_norm_backward.default)
def group_norm_backward(
    be: Backend, g: Array, x: Array, mean: Array, rstd: Array, weight: Maybe, *settings: Any
) -> Results:
    batch, channels, area, groups, mask = settings
    rows = (batch, groups, channels // groups * area)
    y = standardised_rows(be, x.reshape(rows), mean, rstd)
    g = g.reshape(batch, groups, channels // groups, area)

    def input_gradient() -> Array:
        weighted = times(be, g, _per_group(weight, groups)).reshape(rows)
        return standardised_backward(be, weighted, y, rstd, None).reshape(x.shape)

    g_rows, y_rows = (channel_rows(a.reshape(batch, channels, area)) for a in (g, y))
    return only_wanted(mask, input_gradient, lambda: be.dot(g_rows, y_rows), lambda: be.sum(g_rows))


def _check_channels(channels: int, *vectors: Maybe) -> None:
    fits = all(is_shaped(vector, channels) for vector in vectors)
    require(fits, f"a norm's vectors need one element for each of {channels} channels", *vectors)


def _from_channel_rows(rows: Array, x: Array) -> Array:
    return rows.reshape(x.swapaxes(0, 1).shape).swapaxes(0, 1)


def _column(x: Maybe) -> Maybe:
    return None if x is None else x[:, None]


@replaces(
    aten.native_batch_norm.default,
    aten._native_batch_norm_legit.default,
    updates=("running_mean", "running_var"),
    keeps_format=True,
)
def batch_norm(
    be: Backend,
    x: Array,
    weight: Maybe,
    bias: Maybe,
    running_mean: Maybe,
    running_var: Maybe,
    training: bool,
    momentum: float,
    eps: float,
) -> Results:
    """The rows are the channels, and training moves the running statistics."""
    require(x.ndim >= 2, "batch norm needs [N, C, ...]", x)
    _check_channels(x.shape[1], weight, bias, running_mean, running_var)
    rows = channel_rows(x)
    if training:
        found, rstd = statistics_and_rstd(be, rows, eps)
        means, centred, d = found.means, found.centred, found.d
        updates = [
            None if old is None else be.map(moving_average, old, *new, momentum)
            for old, new in zip(
                (running_mean, running_var), running_terms(be, rows, found), strict=True
            )
        ]
    else:
        require(
            running_mean is not None and running_var is not None, "eval needs running statistics"
        )
        centred = be.map(lambda x, mean: x - mean, rows, _column(running_mean))
        d, _ = be.map(root_and_reciprocal, running_var, 1, eps)
        means, rstd, updates = be.exact([]), be.exact([]), [None, None]
    y = affine_norm(be, centred, d[:, None], _column(weight), _column(bias))
    return _from_channel_rows(y, x), means, rstd, *updates


@replaces(aten._native_batch_norm_legit.no_stats, keeps_format=True)
def batch_norm_without_statistics(
    be: Backend, x: Array, weight: Maybe, bias: Maybe, training: bool, momentum: float, eps: float
) -> Results:
    return batch_norm(be, x, weight, bias, None, None, training, momentum, eps)[:3]


@replaces(aten.native_batch_norm_backward.default)
def batch_norm_backward(
    be: Backend,
    g: Array,
    x: Array,
    weight: Maybe,
    running_mean: Maybe,
    running_var: Maybe,
    mean: Maybe,
    rstd: Maybe,
    training: bool,
    eps: float,
    mask: Sequence[bool],
) -> Results:
    g, rows = channel_rows(g), channel_rows(x)
    if training:
        y = standardised_rows(be, rows, mean, rstd)
    else:
        rstd = be.map(root_and_reciprocal, running_var, 1, eps)[1]
        y = standardised(be, rows, _column(running_mean), _column(rstd))

    def input_gradient() -> Array:
        if training:
            return _from_channel_rows(standardised_backward(be, g, y, rstd, _column(weight)), x)
        return _from_channel_rows(times(be, times(be, g, _column(weight)), _column(rstd)), x)

    return only_wanted(mask, input_gradient, lambda: be.dot(g, y), lambda: be.sum(g))
