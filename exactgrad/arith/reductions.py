"""Means, moments and norms of rows, and running sums along them."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

import numpy as np

from exactgrad.arith import Maybe
from exactgrad.arith.hard_rows import (
    corrected,
    flag,
    hard_flags,
    has_lost_bits,
    is_finite,
    is_offset,
    is_out_of_range,
    scaled,
    tested_map,
)
from exactgrad.arith.ranking import row_minima
from exactgrad.backends.arrays import Array, Shape, gather_axes
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Number, Scalar, power, select, sqrt


def kept_shape(shape: Shape, axes: list[int]) -> Shape:
    """That of a reduction's result under `keepdim`."""
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def channel_rows(x: Array) -> Array:
    """[N, C, ...] to [C, N · ...]."""
    return gather_axes(x, [0, *range(2, x.ndim)])


def _quotient(total: Scalar, n: Scalar) -> Scalar:
    return total / n


def _tested_quotient(total: Scalar, n: Scalar) -> tuple[Scalar, Scalar]:
    return total / n, flag(~is_finite(total))


def row_means(be: Backend, rows: Array, count: Array | None = None) -> Array:
    """Σ / count, which is the length of a row unless given."""
    n = rows.shape[-1] if count is None else count
    means, hard = tested_map(be, _quotient, _tested_quotient, be.sum(rows), n)
    if hard is None:
        return means
    scale, x = scaled(be, rows)
    careful = be.map(lambda total, n, scale: (total / n) * scale, be.sum(x), n, scale)
    return be.map(corrected, hard, means, careful)


def mean_backward(g: Scalar, count: Scalar) -> Scalar:
    return g / count


def _centred(be: Backend, rows: Array) -> tuple[Array, Array]:
    means = be.map(_quotient, be.sum(rows), rows.shape[-1])
    return means, _less(be, rows, means)


def _less(be: Backend, rows: Array, means: Array) -> Array:
    return be.map(lambda x, mean: x - mean, rows, means[..., None])


def moments(be: Backend, rows: Array) -> tuple[Array, Array, Array]:
    """Each row's mean, the rows less their means, and the sums of the squares of those."""
    means, centred = _centred(be, rows)
    return means, centred, be.dot(centred, centred)


def has_offset(mean: Scalar, squares: Scalar, n: Scalar) -> Scalar:
    return is_offset(mean, sqrt(squares / n))


class CarefulMoments(NamedTuple):
    """`moments` of the rows divided by `scale`. `is_shifted` flags where the plain mean is off."""

    scale: Array
    means: Array
    centred: Array
    squares: Array
    is_shifted: Array


def careful_moments(be: Backend, rows: Array, plain_means: Array) -> CarefulMoments:
    """The pivot is the mean to its last bit, so a constant row less its pivot is exactly zero."""
    scale, x = scaled(be, rows)
    first, rough = _centred(be, x)
    n = rows.shape[-1]
    pivot = be.map(lambda first, total, n: first + total / n, first, be.sum(rough), n)
    rest, centred = _centred(be, _less(be, x, pivot))
    squares = be.dot(centred, centred)
    means, is_shifted = be.map(_mean_and_shift, plain_means, scale, first, pivot, rest, squares, n)
    return CarefulMoments(scale, means, centred, squares, is_shifted)


def _mean_and_shift(*operands: Scalar) -> tuple[Scalar, Scalar]:
    plain, scale, first, pivot, rest, squares, n = operands
    std, shift = sqrt(squares / n), abs((plain / scale - pivot) - rest)
    # Without an offset, x − first is rounded, and the pivot is no better than the first mean.
    return select(is_offset(first, std), pivot, first), flag(has_lost_bits(std + shift, std))


def _tested_moments(mean: Scalar, squares: Scalar, n: Scalar) -> Scalar:
    return flag(has_offset(mean, squares, n) | is_out_of_range(squares / n))


def variances_and_means(
    be: Backend, rows: Array, correction: Number, root: bool = False, among: Maybe = None
) -> tuple[Array, Array]:
    """With `root`, the standard deviations, which may be in range where the variances are not.

    Flags in `among` take the place of the test for hard rows.
    """
    n, (means, _, squares) = rows.shape[-1], moments(be, rows)
    freedom = be.map(_freedom, n, correction)
    plain = be.map((lambda s, n: sqrt(s / n)) if root else _quotient, squares, freedom)
    hard = hard_flags(be, _tested_moments, means, squares, n) if among is None else among
    if hard is None:
        return plain, means
    scale, centres, _, squares, _ = careful_moments(be, rows, means)
    careful = be.map(_scaled_root if root else scaled_mean_square, squares, freedom, scale)
    means = be.map(_corrected_mean, hard, means, centres, scale, squares)
    return be.map(corrected, hard, plain, careful), means


def _freedom(n: Scalar, correction: Scalar) -> Scalar:
    return select(n > correction, n - correction, 0)


def variances_backward(be: Backend, g: Array, rows: Array, correction: Number, root: bool) -> Array:
    """From the careful deviations, whether a row is hard or not."""
    scale, _, centred, squares, _ = careful_moments(be, rows, be.zero)
    g, freedom = g[..., None], be.map(_freedom, rows.shape[-1], correction)
    if root:
        return be.map(_std_gradient, g, centred, squares[..., None], freedom)
    return be.map(lambda g, c, z, k: g * (((2 * c) / k) * z), g, centred, scale[..., None], freedom)


def _std_gradient(g: Scalar, c: Scalar, squares: Scalar, freedom: Scalar) -> Scalar:
    return select(squares == 0, 0, g * (c / sqrt(squares * freedom)))


def _scaled_root(squares: Scalar, n: Scalar, scale: Scalar) -> Scalar:
    return sqrt(squares / n) * scale


def scaled_mean_square(squares: Scalar, n: Scalar, scale: Scalar) -> Scalar:
    return ((squares / n) * scale) * scale


def _corrected_mean(
    is_hard: Scalar, plain: Scalar, mean: Scalar, scale: Scalar, squares: Scalar
) -> Scalar:
    is_constant = (is_hard > 0) & (squares == 0)
    return select(is_constant, mean * scale, corrected(is_hard, plain, mean * scale))


def corrected_deviations(be: Backend, rows: Array, means: Array, plain: Array) -> Array:
    """`plain` is the rows less `means`. A row for which that is not its mean stays as it is."""
    n = rows.shape[-1]
    if (hard := hard_flags(be, _tested_moments, means, be.dot(plain, plain), n)) is None:
        return plain
    scale, _, centred, _, is_shifted = careful_moments(be, rows, means)
    moves = be.map(
        lambda h, s, a, b: h * s * flag(a == b), hard, is_shifted, means, row_means(be, rows)
    )
    return be.map(
        lambda moves, plain, c, scale: select(moves > 0, c * scale, plain),
        moves[..., None],
        plain,
        centred,
        scale[..., None],
    )


def _root(squares: Scalar, n: Scalar) -> Scalar:
    return sqrt(squares)


def _tested_root(squares: Scalar, n: Scalar) -> tuple[Scalar, Scalar]:
    return sqrt(squares), flag(is_out_of_range(squares / n))


def row_norms(be: Backend, rows: Array, p: float) -> Array:
    if p == 2:
        return _lengths(be, rows)
    if p == 0:
        return be.sum(be.map(lambda x: select(x == 0, 0, 1), rows))
    sizes = be.map(lambda x: abs(x), rows)
    if abs(p) == inf:
        return _dominant(be, sizes, p)
    if p == 1:
        return be.sum(sizes)
    total = be.sum(be.map(power, sizes, p))
    norms = be.map(lambda total, p: power(total, 1 / p), total, p)
    hard = hard_flags(be, lambda total, n: flag(is_out_of_range(total / n)), total, rows.shape[-1])
    if hard is None:
        return norms
    # By the dominant element itself: a high power of even 2¹⁶ is out of range.
    top = _dominant(be, sizes, p)
    total = be.sum(be.map(lambda x, top, p: power(x / top, p), sizes, top[..., None], p))
    careful = be.map(lambda total, top, p: power(total, 1 / p) * top, total, top, p)
    return be.map(corrected, hard, norms, careful)


def row_norms_backward(be: Backend, g: Array, rows: Array, p: float) -> Array:
    """For a finite p other than 0. A row's scale changes no slope, so it is taken out."""
    _, x = scaled(be, rows)
    operands = g[..., None], x, row_norms(be, x, p)[..., None]
    if p == 2:
        return be.map(lambda g, x, norm: select(norm == 0, 0, g * (x / norm)), *operands)
    return be.map(_norm_gradient, *operands, p)


def _norm_gradient(g: Scalar, x: Scalar, norm: Scalar, p: Scalar) -> Scalar:
    size = g * power(abs(x) / norm, p - 1)
    return select(x == 0, 0, select(x < 0, -size, size))


def _dominant(be: Backend, sizes: Array, p: float) -> Array:
    return be.max(sizes) if p > 0 else row_minima(be, sizes)


def _lengths(be: Backend, rows: Array) -> Array:
    norms, hard = tested_map(be, _root, _tested_root, be.dot(rows, rows), rows.shape[-1])
    if hard is None:
        return norms
    scale, x = scaled(be, rows)
    return be.map(corrected, hard, norms, be.map(_scaled_root, be.dot(x, x), 1, scale))


def joint_norm(be: Backend, arrays: Sequence[Array]) -> Array:
    """The 2-norm of all their elements, from each array's own sum of squares."""
    rows = [x.reshape(1, -1) if x.size else be.zeros((1, 0)) for x in arrays]
    squares = be.sum(be.concat([be.dot(x, x) for x in rows], 0))
    norm, hard = tested_map(be, _root, _tested_root, squares, sum(x.size for x in rows))
    if hard is None:
        return norm
    careful = _lengths(be, be.concat([_lengths(be, x) for x in rows], 0))
    return be.map(corrected, hard, norm, careful)


def running_sums(be: Backend, rows: Array) -> Array:
    """Element t is the Σ of the terms up to t: its own run's part, then each level of totals."""
    n = rows.shape[-1]
    run = be.order.run or max(n, 1)
    running = _sums_within_runs(be, rows, run)
    y, span = _joined(running)[..., :n], run
    while span < n:
        running = _sums_within_runs(be, running[..., -1], run)
        before = be.concat([be.zeros(running[..., :1].shape), running[..., :-1]], rows.ndim)
        before = be.take(_joined(before).swapaxes(0, -1), np.arange(n) // span).swapaxes(0, -1)
        y, span = be.map(lambda before, y: before + y, before, y), span * run
    return y


def running_sums_backward(be: Backend, g: Array) -> Array:
    return running_sums(be, g[..., ::-1])[..., ::-1]


def _joined(runs: Array) -> Array:
    return runs.reshape(*runs.shape[:-2], runs.shape[-2] * runs.shape[-1])


def _sums_within_runs(be: Backend, rows: Array, run: int) -> Array:
    """[..., n] to [..., runs, run], with zeros as the last run's missing terms."""
    *outer, n = rows.shape
    run = min(run, max(n, 1))
    padded = be.concat([rows, be.zeros((*outer, -n % run))], len(outer))
    runs = padded.reshape(padded.size // run, run).swapaxes(0, 1)
    running = be.scan(lambda total, x: total + x, runs)
    return running.swapaxes(0, 1).reshape(*outer, -(-n // run), run)
