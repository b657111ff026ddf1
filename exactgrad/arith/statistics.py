"""Running products and log-sums of rows, their order statistics, and counts of values."""

import numpy as np

from exactgrad.arith.elementary import log1p
from exactgrad.arith.indexing import positions_along, take_at
from exactgrad.arith.representation import frexp, holds, scaled
from exactgrad.backends.arrays import Array, Indices, to_host
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Number, Scalar, exp, is_nan, select

_SHIFT = 32


def _is_low(product: Scalar) -> Scalar:
    return abs(product) * (1 << _SHIFT) < 1


def _next_product(product: Scalar, x: Scalar, is_first: Scalar) -> Scalar:
    return select(is_first > 0, x, select(_is_low(product), product * (1 << _SHIFT), product) * x)


def _split_products(be: Backend, rows: Array) -> tuple[Array, Indices]:
    """The running products as f · 2ᵉ. With the exponents apart, none can leave the range."""
    fractions, exponents = frexp(be, rows)
    columns = fractions.reshape(-1, rows.shape[-1]).swapaxes(0, 1)
    is_first = be.exact(np.arange(len(columns))[:, None] == 0)
    running = be.scan(_next_product, columns, is_first).swapaxes(0, 1).reshape(rows.shape)
    exponents[..., 1:] -= _SHIFT * holds(be, _is_low, running[..., :-1])
    return running, np.cumsum(exponents, -1)


def running_products(be: Backend, rows: Array) -> Array:
    """One factor after another."""
    return scaled(be, *_split_products(be, rows)) if rows.size else rows


def products(be: Backend, rows: Array) -> Array:
    if rows.size == 0:
        return be.broadcast_to(be.constant(1), rows.shape[:-1])
    return scaled(be, *(part[..., -1:] for part in _split_products(be, rows)))[..., 0]


def _joined(a: Scalar, rest_a: Scalar, b: Scalar, rest_b: Scalar) -> tuple[Scalar, Scalar]:
    """The sum of two numbers, each given as exp(top) · (1 + rest)."""
    ratio = exp(select(a == b, 0, -abs(a - b)))
    rest = select(a < b, rest_b + (1 + rest_a) * ratio, rest_a + (1 + rest_b) * ratio)
    return select(a < b, b, a), rest


def running_logsumexp(be: Backend, rows: Array) -> Array:
    """By doubling spans, so that the error grows only with the logarithm of the length."""
    pair, span = [rows, be.zeros(rows.shape)], 1
    while span < rows.shape[-1]:
        joined = be.map(_joined, *(x[..., :-span] for x in pair), *(x[..., span:] for x in pair))
        parts = zip(pair, joined, strict=True)
        pair, span = [be.concat([x[..., :span], y], rows.ndim - 1) for x, y in parts], 2 * span
    return be.map(lambda top, rest: select(rest == 0, top, top + log1p(rest)), *pair)


def picked(be: Backend, rows: Array, indices: Indices) -> Array:
    return take_at(be, rows, positions_along(rows.shape, indices, -1))


def index_of_rank(be: Backend, rows: Array, ranks: Indices | int) -> Indices:
    """As a column. The lowest element has rank 0, and equal ones rank by their index."""
    columns = np.broadcast_to(ranks, (*rows.shape[:-1], 1)).astype(np.intp)
    return np.take_along_axis(to_host(be.argsort(rows)), columns, -1)


def median_index(be: Backend, rows: Array, skips_nan: bool) -> Indices:
    """The lower of two middle elements; or the first NaN, unless those are skipped."""
    n = rows.shape[-1]
    numbers = n - np.count_nonzero(holds(be, is_nan, rows), axis=-1, keepdims=True)
    if skips_nan:
        return index_of_rank(be, rows, (np.where(numbers, numbers, n) - 1) // 2)
    return index_of_rank(be, rows, np.where(numbers < n, numbers, (n - 1) // 2))


def _sorted_runs(be: Backend, rows: Array) -> tuple[Indices, Array]:
    """The sorting order, and where in it a run of equal values starts. No NaN equals another."""
    order = to_host(be.argsort(rows))
    ranked, starts = picked(be, rows, order), np.ones(rows.shape, bool)
    starts[..., 1:] = holds(be, lambda a, b: a != b, ranked[..., :-1], ranked[..., 1:])
    return order, starts


def mode_index(be: Backend, rows: Array) -> Indices:
    """As a column: the last place of the lowest of the most frequent values."""
    order, starts = _sorted_runs(be, rows)
    places = np.arange(rows.shape[-1])
    lengths = places - np.maximum.accumulate(np.where(starts, places, 0), -1)
    return np.take_along_axis(order, lengths.argmax(-1)[..., None], -1)


def dense_ranks(be: Backend, x: Array) -> Indices:
    """For each element, how many distinct values lie below it."""
    order, starts = _sorted_runs(be, x.reshape(-1))
    ranks = np.empty(x.size, np.int64)
    ranks[order] = np.cumsum(starts) - 1
    return ranks.reshape(x.shape)


def _bin_of(x: Scalar, low: Scalar, high: Scalar, bins: Scalar) -> Scalar:
    return select((x >= low) & (x <= high), ((x - low) * bins) / (high - low), -1)


def bin_counts(
    be: Backend, x: Array, bins: int, low: Array | Number, high: Array | Number
) -> Array:
    """In equal bins, of which the last includes `high`."""
    places = be.map(
        lambda y, bins: select(y < bins, y, bins), be.map(_bin_of, x, low, high, bins), bins
    )
    ids = to_host(places).astype(np.int64).ravel()
    return be.exact(
        np.bincount(np.minimum(ids[ids >= 0], bins - 1).astype(np.intp), minlength=bins)
    )
