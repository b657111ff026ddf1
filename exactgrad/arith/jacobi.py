"""Symmetric eigenvalues and singular values of a stack of finite matrices, by Jacobi's rotations.

A pair that is already close enough is left alone, so a matrix that has converged keeps its bits
while the others of its batch go on.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from exactgrad.arith import linalg
from exactgrad.arith.linalg import diagonal, take_rows, transposed
from exactgrad.backends.arrays import Array, Indices, to_host
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Scalar, select, sqrt
from exactgrad.errors import ArgumentError

_MOST_SWEEPS = 100


def eigh(be: Backend, a: Array) -> tuple[Array, Array]:
    """The eigenvalues in ascending order, and the eigenvectors as columns."""
    (batch, n, _), (a, scales) = a.shape, _scaled(be, a)
    vectors, sweeps = linalg.identity(be, batch, n, n), _Sweeps(be, n, terms=1)
    for p, q in sweeps:
        flat = transposed(a.reshape(batch, n * n))
        pp, qq, pq = (transposed(be.take(flat, i * n + j)) for i, j in ((p, p), (q, q), (p, q)))
        if turn := sweeps.rotation(p, q, pp, qq, pq):
            a = transposed(turn.of_rows(transposed(turn.of_rows(a))))
            vectors = turn.of_rows(vectors)
            # The 2 × 2 blocks are known more accurately than the two rotations leave them.
            blocks = be.map(_rotated_block, pp, qq, pq, turn.tangent)
            places = np.concatenate([p * n + p, q * n + q, p * n + q, q * n + p])
            values = transposed(be.concat([*blocks, blocks[-1]], 1))
            flat = be.put(transposed(a.reshape(batch, n * n)), places, values)
            rotated = transposed(flat).reshape(batch, n, n)
            a = linalg.symmetric(be, rotated)  # rounding differs between the two triangles
    order = be.argsort(diagonal(a))
    values = be.map(lambda x, scale: x * scale, take_rows(be, diagonal(a), order), scales)
    vectors = take_rows(be, vectors, order)
    return values, transposed(_times(be, vectors, _signs(be, vectors)))


def svd(be: Backend, a: Array, full: bool = False) -> tuple[Array, Array, Array]:
    """U, the singular values in descending order, and Vᵀ. Rotations make the columns orthogonal."""
    batch, m, n = a.shape
    if m < n:
        v, values, ut = svd(be, transposed(a), full)
        return transposed(ut), values, transposed(v)
    columns, scales = _scaled(be, transposed(a))
    vt, sweeps = linalg.identity(be, batch, n, n), _Sweeps(be, n, terms=m)
    for p, q in sweeps:
        x, y = _rows(be, columns, p), _rows(be, columns, q)
        if turn := sweeps.rotation(p, q, be.dot(x, x), be.dot(y, y), be.dot(x, y)):
            columns, vt = turn.of_rows(columns), turn.of_rows(vt)
    values = linalg.lengths(be, columns)
    order = be.argsort(values, descending=True)
    values, columns, vt = (take_rows(be, x, order) for x in (values, columns, vt))
    signs = _signs(be, vt)
    # QR normalises the columns, and completes the basis where they are zero or too few.
    basis = linalg.householder(be, transposed(_times(be, columns, signs)))
    ut = transposed(linalg.q_columns(be, basis, m if full else n))
    ut = be.concat([_times(be, ut[:, :n], diagonal(basis.packed)), ut[:, n:]], 1)
    return transposed(ut), be.map(lambda x, scale: x * scale, values, scales), _times(be, vt, signs)


def _scaled(be: Backend, a: Array) -> tuple[Array, Array]:
    flat, scales = linalg.scaled_rows(be, a.reshape(len(a), a.shape[1] * a.shape[2]))
    return flat.reshape(a.shape), scales


def _signs(be: Backend, rows: Array) -> Array:
    """Each row's first element of the largest size, which is to become positive."""
    if not rows.size:
        return be.zeros(rows.shape[:2])
    tops = be.argmax(be.map(lambda x: abs(x), rows)).reshape(-1, 1)
    return take_rows(be, rows.reshape(len(tops), -1), tops).reshape(rows.shape[:2])


def _times(be: Backend, rows: Array, signs: Array) -> Array:
    return be.map(lambda x, sign: select(sign < 0, -x, x), rows, signs[..., None])


def _rows(be: Backend, a: Array, ids: Indices) -> Array:
    return be.take(a.swapaxes(0, 1), ids).swapaxes(0, 1)


def _tangent(pp: Scalar, qq: Scalar, pq: Scalar, terms: Scalar, eps: Scalar) -> Scalar:
    """Of the smaller angle that makes pq zero; 0 if it is as small as rounding leaves it."""
    half = (qq - pp) / 2
    size = select(abs(half) < abs(pq), abs(pq), abs(half))
    h, g = half / size, pq / size
    tangent = select(h < 0, -g, g) / (abs(h) + sqrt(h * h + g * g))
    bound = (sqrt(terms) * eps) * (sqrt(abs(pp)) * sqrt(abs(qq)))
    is_small = (abs(pq) <= bound) | (abs(pq) <= (eps * eps) * (eps * eps))
    return select(is_small, 0, tangent)


def _rotated(x: Scalar, y: Scalar, t: Scalar) -> tuple[Scalar, Scalar]:
    """Rutishauser's form, in which a cosine that rounds to 1 does not lengthen the vectors."""
    secant = sqrt(1 + t * t)
    sine, half = t / secant, t / (1 + secant)
    new_x, new_y = x - sine * (y + half * x), y + sine * (x - half * y)
    return select(t == 0, x, new_x), select(t == 0, y, new_y)


def _rotated_block(pp: Scalar, qq: Scalar, pq: Scalar, t: Scalar) -> tuple[Scalar, ...]:
    return select(t == 0, pp, pp - t * pq), select(t == 0, qq, qq + t * pq), select(t == 0, pq, 0)


class _Rotation(NamedTuple):
    be: Backend
    p: Indices
    q: Indices
    tangent: Array  # [batch, pairs]

    def of_rows(self, a: Array) -> Array:
        be, p, q, tangent = self
        pair = be.map(_rotated, _rows(be, a, p), _rows(be, a, q), tangent[..., None])
        rows = be.concat(pair, 1).swapaxes(0, 1)
        return be.put(a.swapaxes(0, 1), np.concatenate([p, q]), rows).swapaxes(0, 1)


class _Sweeps:
    """Rounds of disjoint pairs p < q, until a whole sweep has needed no rotation."""

    def __init__(self, be: Backend, n: int, terms: int) -> None:
        self.be, self.n, self.terms, self.has_rotated = be, n, terms, False

    def __iter__(self) -> Iterator[tuple[Indices, Indices]]:
        each = np.arange(self.n, dtype=np.int64)
        for _ in range(_MOST_SWEEPS):
            self.has_rotated = False
            for total in range(self.n):
                partners = (total - each) % self.n
                if (is_first := each < partners).any():
                    yield each[is_first], partners[is_first]
            if not self.has_rotated:
                return
        raise ArgumentError(f"Jacobi's method did not converge in {_MOST_SWEEPS} sweeps")

    def rotation(self, p: Indices, q: Indices, *block: Array) -> _Rotation | None:
        eps = float(np.finfo(self.be.zero.dtype).eps)
        tangent = self.be.map(_tangent, *block, self.terms, eps)
        if not to_host(tangent).any():
            return None
        self.has_rotated = True
        return _Rotation(self.be, p, q, tangent)
