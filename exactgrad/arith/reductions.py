"""Means, moments and norms of rows, and running sums along them."""

from math import inf

import numpy as np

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


def row_means(be: Backend, rows: Array, count: Array | None = None) -> Array:
    """Σ / count, which is the length of a row unless given."""
    return be.map(
        lambda total, n: total / n, be.sum(rows), rows.shape[-1] if count is None else count
    )


def mean_backward(g: Scalar, count: Scalar) -> Scalar:
    return g / count


def moments(be: Backend, rows: Array) -> tuple[Array, Array, Array]:
    """Each row's mean, the rows less their means, and the sums of the squares of those."""
    means = row_means(be, rows)
    centred = be.map(lambda x, mean: x - mean, rows, means[..., None])
    return means, centred, be.dot(centred, centred)


def variances_and_means(be: Backend, rows: Array, correction: Number) -> tuple[Array, Array]:
    means, _, squares = moments(be, rows)
    freedom = be.map(lambda n, lost: select(n > lost, n - lost, 0), rows.shape[-1], correction)
    return be.map(lambda s, n: s / n, squares, freedom), means


def row_norms(be: Backend, rows: Array, p: float) -> Array:
    if p == 2:
        return be.map(sqrt, be.dot(rows, rows))
    if p == 0:
        return be.sum(be.map(lambda x: select(x == 0, 0, 1), rows))
    sizes = be.map(lambda x: abs(x), rows)
    if abs(p) == inf:
        return be.max(sizes) if p > 0 else row_minima(be, sizes)
    if p == 1:
        return be.sum(sizes)
    return be.map(lambda total, p: power(total, 1 / p), be.sum(be.map(power, sizes, p)), p)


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
