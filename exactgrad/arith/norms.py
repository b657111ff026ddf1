"""Normalisation of rows: RMS norm, and the layer, group and batch norms."""

from typing import Any, NamedTuple

from exactgrad.arith import Maybe, Term, fused
from exactgrad.arith.hard_rows import (
    EIGHT_BITS,
    flag,
    flagging_map,
    hard_flags,
    has_lost_bits,
    is_finite,
    is_out_of_range,
    scaled,
    with_hard_flags,
)
from exactgrad.arith.reductions import (
    careful_moments,
    has_offset,
    moments,
    scaled_mean_square,
    variances_and_means,
)
from exactgrad.backends.arrays import Array
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Number, Scalar, select, sqrt


def _mean_square_and_root(squares: Scalar, n: Scalar, eps: Scalar) -> tuple[Scalar, Scalar]:
    v = squares / n + eps
    return v, sqrt(v)


def _tested_mean_square(squares: Scalar, n: Scalar, eps: Scalar) -> tuple[Scalar, ...]:
    v, d = _mean_square_and_root(squares, n, eps)
    return v, d, flag(is_out_of_range(v))


def _careful_root(squares: Scalar, n: Scalar, eps: Scalar, scale: Scalar) -> tuple[Scalar, Scalar]:
    """From the squares of x / scale: d / unit, and the unit, which is 1 where only eps counts."""
    unit = select((squares == 0) | ((eps / scale) / scale == "inf"), 1, scale)
    return sqrt(scaled_mean_square(squares, n, scale / unit) + (eps / unit) / unit), unit


@fused
def _plain_rms_norm(be: Backend, x: Array, eps: Array) -> tuple[Array, ...]:
    squares, n = be.dot(x, x)[..., None], x.shape[-1]
    v, d, *flags = flagging_map(be, _mean_square_and_root, _tested_mean_square, squares, n, eps)
    return be.map(lambda x, d: x / d, x, d), v, d, *flags


def rms_norm(be: Backend, x: Array, eps: Array) -> tuple[Array, ...]:
    """y = x / d; then as columns v = mean(x²) + eps, d = sqrt(v), and any corrected rows' flags."""
    y, v, d, moves = with_hard_flags(be, _plain_rms_norm(be, x, eps))
    if moves is None:
        return y, v, d
    scale, z = scaled(be, x)
    careful = be.map(_careful_root, be.dot(z, z)[..., None], x.shape[-1], eps, scale[..., None])
    moves, d, unit = be.map(_chosen_root, moves, 0, d, *careful)
    y = be.map(lambda x, unit, d: (x / unit) / d, x, unit, d)
    return y, v, be.map(lambda d, unit: d * unit, d, unit), moves


def _chosen_root(
    is_hard: Scalar, is_shifted: Scalar, plain: Scalar, d: Scalar, unit: Scalar
) -> tuple[Scalar, ...]:
    moves = (is_hard > 0) & ((is_shifted > 0) | has_lost_bits(plain, d * unit))
    return flag(moves), select(moves, d, plain), select(moves, unit, 1)


def rms_norm_backward(
    be: Backend, g: Array, x: Array, y: Array, v: Array, d: Array, moves: Maybe = None
) -> Term:
    operands = g, y, be.dot(g, x)[..., None], v, d, x.shape[-1]
    if moves is None:
        return _rms_gradient, *operands
    return _corrected_rms_gradient, moves, be.dot(g, y)[..., None], *operands


def _rms_gradient(g: Scalar, y: Scalar, gx: Scalar, v: Scalar, d: Scalar, n: Scalar) -> Scalar:
    return g / d - (y * gx) / (n * v)


def _corrected_rms_gradient(moves: Scalar, gy: Scalar, *operands: Scalar) -> Scalar:
    g, y, _, _, d, n = operands
    return select(moves > 0, (g - y * (gy / n)) / d, _rms_gradient(*operands))


class Statistics(NamedTuple):
    """Of each row. `centred` and `d` are in multiples of `unit`; `squares` is the plain sum."""

    means: Array
    centred: Array
    squares: Array
    d: Array
    unit: Array | int = 1
    hard: Maybe = None


def _deviation(squares: Scalar, n: Scalar, eps: Scalar, mean: Scalar) -> Scalar:
    return _mean_square_and_root(squares, n, eps)[1]


def _tested_deviation(squares: Scalar, n: Scalar, eps: Scalar, mean: Scalar) -> tuple[Scalar, ...]:
    v, d = _mean_square_and_root(squares, n, eps)
    return d, flag(has_offset(mean, squares, n) | is_out_of_range(v))


def _corrected(
    be: Backend, rows: Array, eps: Array | Number, plain: Statistics, hard: Array
) -> Statistics:
    scale, means, centred, squares, is_shifted = careful_moments(be, rows, plain.means)
    careful = be.map(_careful_root, squares, rows.shape[-1], eps, scale)
    moves, d, unit = be.map(_chosen_root, hard, is_shifted, plain.d, *careful)
    ratio = be.map(lambda scale, unit: scale / unit, scale, unit)
    means = be.map(_chosen, moves, plain.means, means, scale)
    centred = be.map(_chosen, moves[..., None], plain.centred, centred, ratio[..., None])
    return Statistics(means, centred, plain.squares, d, unit, hard)


def _chosen(moves: Scalar, plain: Scalar, careful: Scalar, factor: Scalar) -> Scalar:
    return select(moves > 0, careful * factor, plain)


@fused
def _plain_layer_norm(be: Backend, x: Array, eps: Array) -> tuple[Array, ...]:
    means, centred, squares = moments(be, x)
    d, *flags = flagging_map(be, _deviation, _tested_deviation, squares, x.shape[-1], eps, means)
    return be.map(lambda x, d: x / d, centred, d[..., None]), d, *flags


def layer_norm(be: Backend, x: Array, eps: Array) -> tuple[Array, Array]:
    """y = (x − mean) / d, with d = sqrt(variance + eps) as a column."""
    y, d, hard = with_hard_flags(be, _plain_layer_norm(be, x, eps))
    if hard is None:
        return y, d[..., None]
    found = _corrected(be, x, eps, Statistics(*moments(be, x), d), hard)
    y = be.map(lambda x, d: x / d, found.centred, found.d[..., None])
    return y, be.map(lambda d, unit: d * unit, found.d, found.unit)[..., None]


def layer_norm_backward(be: Backend, g: Array, y: Array, d: Array) -> Term:
    return lambda d, *others: _projected(*others) / d, d, *_projection_operands(be, g, y)


def _projected(g: Scalar, y: Scalar, gs: Scalar, gy: Scalar, n: Scalar) -> Scalar:
    """g less its parts along a constant row and along y."""
    return (g - gs / n) - y * (gy / n)


def _projection_operands(be: Backend, g: Array, y: Array) -> tuple[Any, ...]:
    return g, y, be.sum(g)[..., None], be.dot(g, y)[..., None], y.shape[-1]


# PyTorch's norms have the same forward bits. But they keep only the mean and rstd = 1 / d, so their
# backward rule multiplies where ours divides, both in y and in its result.


def root_and_reciprocal(squares: Scalar, n: Scalar, eps: Scalar) -> tuple[Scalar, Scalar]:
    _, d = _mean_square_and_root(squares, n, eps)
    return d, 1 / d


def _tested_reciprocal(*operands: Scalar) -> tuple[Scalar, ...]:
    d, is_hard = _tested_deviation(*operands)
    return d, 1 / d, is_hard


def _reciprocal(squares: Scalar, n: Scalar, eps: Scalar, mean: Scalar) -> tuple[Scalar, Scalar]:
    return root_and_reciprocal(squares, n, eps)


@fused
def _plain_statistics(be: Backend, rows: Array, eps: Number) -> tuple[Array, ...]:
    means, centred, squares = moments(be, rows)
    operands = squares, rows.shape[-1], eps, means
    return means, centred, squares, *flagging_map(be, _reciprocal, _tested_reciprocal, *operands)


def statistics_and_rstd(be: Backend, rows: Array, eps: Number) -> tuple[Statistics, Array]:
    *plain, rstd, hard = with_hard_flags(be, _plain_statistics(be, rows, eps))
    if hard is None:
        return Statistics(*plain), rstd
    found = _corrected(be, rows, eps, Statistics(*plain), hard)
    return found, be.map(lambda d, unit: (1 / d) / unit, found.d, found.unit)


def _scale_and_shift(weight: Maybe, bias: Maybe) -> tuple[Any, Any]:
    """A product with 1 changes no bit, nor does adding −0."""
    return 1 if weight is None else weight, -0.0 if bias is None else bias


def affine_norm(be: Backend, centred: Array, d: Array, weight: Maybe, bias: Maybe) -> Array:
    return be.map(lambda x, d, w, b: (x / d) * w + b, centred, d, *_scale_and_shift(weight, bias))


@fused
def _plain_affine_rows(be: Backend, rows: Array, eps: Number, *affine: Any) -> tuple[Array, ...]:
    means, centred, _, d, *others = _plain_statistics(be, rows, eps)
    return affine_norm(be, centred, d[..., None], *affine), means, *others


def affine_rows(
    be: Backend, rows: Array, eps: Number, weight: Maybe, bias: Maybe
) -> tuple[Array, Array, Array]:
    """`affine_norm` by the rows' own statistics, then their means and rstd."""
    plain = _plain_affine_rows(be, rows, eps, *_scale_and_shift(weight, bias))
    y, means, rstd, hard = with_hard_flags(be, plain)
    if hard is None:
        return y, means, rstd
    found, rstd = statistics_and_rstd(be, rows, eps)
    return affine_norm(be, found.centred, found.d[..., None], weight, bias), found.means, rstd


def standardised(be: Backend, x: Array, mean: Array, rstd: Array) -> Array:
    return be.map(lambda x, mean, rstd: (x - mean) * rstd, x, mean, rstd)


def standardised_rows(be: Backend, rows: Array, mean: Array, rstd: Array) -> Array:
    """By their own statistics. Beside an offset, a rounded mean is too coarse to centre them."""
    mean, rstd = (x.reshape(*rows.shape[:-1], 1) for x in (mean, rstd))
    y = standardised(be, rows, mean, rstd)
    if (hard := hard_flags(be, _tested_rstd, mean, rstd)) is None:
        return y
    y = be.map(_without_overflow, hard, y, rows, mean, rstd)
    return be.map(_recentred, hard, y, be.sum(y)[..., None], rows.shape[-1])


def _tested_rstd(mean: Scalar, rstd: Scalar) -> Scalar:
    return flag((abs(mean) * rstd > EIGHT_BITS) | (rstd * rstd == 0))


def _without_overflow(is_hard: Scalar, y: Scalar, x: Scalar, mean: Scalar, rstd: Scalar) -> Scalar:
    return select((is_hard > 0) & ~is_finite(y), ((x / 2 - mean / 2) * rstd) * 2, y)


def _recentred(is_hard: Scalar, y: Scalar, total: Scalar, n: Scalar) -> Scalar:
    shift = total / n
    return select((is_hard > 0) & (1 + abs(shift) / EIGHT_BITS > 1), y - shift, y)


def times(be: Backend, g: Array, weight: Maybe) -> Array:
    return g if weight is None else be.map(lambda g, w: g * w, g, weight)


def standardised_backward(be: Backend, g: Array, y: Array, rstd: Array, weight: Maybe) -> Array:
    """g is the gradient of y · weight."""
    rstd = rstd.reshape(*y.shape[:-1], 1)
    return _input_gradient(be, g, y, rstd, *([] if weight is None else [weight]))


@fused
def _input_gradient(be: Backend, g: Array, y: Array, rstd: Array, weight: Maybe = None) -> Array:
    operands = _projection_operands(be, times(be, g, weight), y)
    return be.map(lambda rstd, *others: _projected(*others) * rstd, rstd, *operands)


def running_terms(be: Backend, rows: Array, found: Statistics) -> list[tuple[Array, int]]:
    """What batch norm's running mean and variance move towards, each as a total and a count."""
    if found.hard is None:
        return [(found.means, 1), (found.squares, rows.shape[-1] - 1)]
    variances, means = variances_and_means(be, rows, 1, among=found.hard)
    return [(means, 1), (variances, 1)]


def moving_average(old: Scalar, total: Scalar, count: Scalar, momentum: Scalar) -> Scalar:
    return momentum * (total / count) + (1 - momentum) * old
