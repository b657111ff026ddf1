"""p-norm distances between the rows of [batch, rows, columns], and weight normalisation."""

from collections.abc import Iterator
from math import inf

from exactgrad.arith.linalg import lengths, scaled_rows
from exactgrad.arith.reductions import row_norms
from exactgrad.backends.arrays import Array
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Formula, Scalar, power, select

_PART = 1 << 22  # differences in memory at a time


def _differences(be: Backend, a: Array, b: Array) -> Iterator[tuple[slice, Array]]:
    """[batch, some rows of a, rows of b, columns]"""
    step = max(_PART // max(b.size, 1), 1)
    for first in range(0, max(a.shape[1], 1), step):
        rows = slice(first, first + step)
        yield rows, be.map(lambda a, b: a - b, a[:, rows, None], b[:, None])


def _norms(be: Backend, rows: Array, p: float) -> Array:
    if p in (0, 1, inf):
        return row_norms(be, rows, p)
    if p == 2:
        return lengths(be, rows)
    scaled, scales = scaled_rows(be, rows)
    return be.map(lambda x, scale: x * scale, row_norms(be, scaled, p), scales[..., 0])


def distances(be: Backend, a: Array, b: Array, p: float) -> Array:
    return be.concat([_norms(be, d, p) for _, d in _differences(be, a, b)], 1)


def _sign(d: Scalar) -> Scalar:
    return select(d > 0, 1, select(d < 0, -1, d))


def _slope(d: Scalar, y: Scalar, p: Scalar) -> Scalar:
    return select(d == 0, 0, _sign(d) * power(abs(d) / y, p - 1))


_SLOPES: dict[float, Formula] = {
    1: lambda d, y, p: _sign(d),
    2: lambda d, y, p: select(y == 0, 0, d / y),
    inf: lambda d, y, p: select(abs(d) == y, _sign(d), 0),
}


def distances_backward(be: Backend, g: Array, a: Array, b: Array, p: float, y: Array) -> Array:
    """The gradient of a."""
    if p == 0:
        return be.zeros(a.shape)
    parts = []
    for rows, d in _differences(be, a, b):
        slopes = be.map(_SLOPES.get(p, _slope), d, y[:, rows, :, None], p)
        parts.append(be.scalar_cores.matmul(g[:, rows, None], slopes)[:, :, 0])
    return be.concat(parts, 1)


def with_lengths(be: Backend, v: Array, gains: Array) -> tuple[Array, Array]:
    """The rows of v with the lengths in the column `gains`, and the lengths that they had."""
    norms = lengths(be, v)[:, None]
    return be.map(lambda v, norm, gain: (v / norm) * gain, v, norms, gains), norms


def with_lengths_backward(be: Backend, g: Array, v: Array, gains: Array) -> tuple[Array, Array]:
    units, norms = with_lengths(be, v, 1)
    along = be.dot(g, units)[:, None]
    across = be.map(lambda g, u, along: g - u * along, g, units, along)
    return be.map(lambda x, gain, norm: x * (gain / norm), across, gains, norms), along
