"""Factorisations and solvers for a stack of matrices, [batch, rows, columns].

They are the textbook's unblocked methods, with LAPACK's conventions. No matrix affects another.
"""

from typing import NamedTuple

import numpy as np

from exactgrad.arith.indexing import positions_of
from exactgrad.backends.arrays import Array, Indices, to_host
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Scalar, log, select, sqrt

_TAYLOR_TERMS = 18  # 1 / 19! is below binary64's unit roundoff


def transposed(a: Array) -> Array:
    return a.swapaxes(-1, -2)


def where(be: Backend, mask: Array, a: Array, b: Array) -> Array:
    """By a mask of host booleans."""
    return be.map(lambda mask, a, b: select(mask == 1, a, b), be.exact(mask), a, b)


def identity(be: Backend, batch: int, rows: int, columns: int) -> Array:
    return be.broadcast_to(be.exact(np.eye(rows, columns, dtype=bool)), (batch, rows, columns))


def upper_part(be: Backend, a: Array) -> Array:
    return where(be, np.tri(a.shape[1], a.shape[2], -1, dtype=bool), 0, a)


def symmetric(be: Backend, a: Array) -> Array:
    """The lower triangle and its mirror image."""
    return where(be, np.tri(a.shape[-1], dtype=bool), a, transposed(a))


def diagonal(a: Array) -> Array:
    batch, m, n = a.shape
    return a.reshape(batch, m * n)[:, :: n + 1][:, : min(m, n)]


def take_rows(be: Backend, a: Array, order: Indices) -> Array:
    """Row i of matrix b becomes its row order[b, i]."""
    batch, m = a.shape[:2]
    return be.take(a.reshape(batch * m, *a.shape[2:]), order + m * positions_of((batch, 1)))


def first_failures(failed: Array) -> Indices:
    """LAPACK's `info`: each row's first true place, counted from 1, or else 0."""
    none = np.zeros((len(failed), 1), bool)
    return np.asarray(np.concatenate([none, failed], 1).argmax(1), np.int64)


# Scaling by powers of two, which is exact, keeps squares and long products in range.


def _exponents(x: Array) -> Indices:
    """⌊log₂ abs(x)⌋, or 0 for a zero, an infinity or a NaN."""
    values = to_host(x)
    usual = np.where(np.isfinite(values) & (values != 0), values, 1)
    return np.asarray(np.frexp(usual)[1] - 1, np.int64)


def _powers_of_two(be: Backend, exponents: Indices) -> Array:
    one = np.ones((), be.zero.dtype)
    return be.kernels.adopt(np.asarray(np.ldexp(one, exponents.astype(np.intc))))


def scaled_rows(be: Backend, rows: Array) -> tuple[Array, Array]:
    """The rows with their largest sizes in [1, 2), and the column that they were divided by."""
    scales = _powers_of_two(be, _exponents(be.max(be.map(lambda x: abs(x), rows)))[..., None])
    return be.map(lambda x, scale: x / scale, rows, scales), scales


def lengths(be: Backend, rows: Array) -> Array:
    """Euclidean norms whose squares neither overflow nor underflow."""
    scaled, scales = scaled_rows(be, rows)
    return be.map(lambda s, scale: sqrt(s) * scale, be.dot(scaled, scaled), scales[..., 0])


def solve_triangular(be: Backend, a: Array, b: Array, upper: bool, unit: bool = False) -> Array:
    """Substitution, which reads only that triangle, and with `unit` not its diagonal."""
    if upper:
        return solve_triangular(be, a[:, ::-1, ::-1], b[:, ::-1], False, unit)[:, ::-1]
    x = b[:, :0]
    for i in range(a.shape[-1]):
        row = slice(i, i + 1)
        known, pivot = be.scalar_cores.matmul(a[:, row, :i], x), 1 if unit else a[:, row, row]
        x = be.concat([x, be.map(lambda b, s, d: (b - s) / d, b[:, row], known, pivot)], 1)
    return x


def cholesky(be: Backend, a: Array) -> tuple[Array, Indices]:
    """The lower factor from the lower triangle, and the first minor that is not positive."""
    batch, n, _ = a.shape
    factor, failed = a[..., :0], np.zeros((batch, n), bool)
    for j in range(n):
        known = be.scalar_cores.matmul(factor[:, j:], transposed(factor[:, j : j + 1]))
        rest = be.map(lambda a, s: a - s, a[:, j:, j : j + 1], known)
        failed[:, j] = ~(to_host(rest[:, 0, 0]) > 0)
        root = be.map(sqrt, rest[:, :1])
        below = be.map(lambda x, root: x / root, rest[:, 1:], root)
        factor = be.concat([factor, be.concat([be.zeros((batch, j, 1)), root, below], 1)], 2)
    return factor, first_failures(failed)


def cholesky_solve(be: Backend, lower: Array, b: Array) -> Array:
    return solve_triangular(be, transposed(lower), solve_triangular(be, lower, b, False), True)


class LU(NamedTuple):
    packed: Array  # U, and under its diagonal L
    pivots: Indices  # step j swapped rows j and pivots[j]


def _less_product(x: Scalar, a: Scalar, b: Scalar) -> Scalar:
    return x - a * b


def lu_factor(be: Backend, a: Array) -> LU:
    """Gaussian elimination. The pivot is the column's first element of the largest size."""
    batch, m, n = a.shape
    pivots = np.zeros((batch, min(m, n)), np.int64)
    for j in range(min(m, n)):
        pivots[:, j] = j + be.argmax(be.map(lambda x: abs(x), a[:, j:, j]))
        a = take_rows(be, a, _swap(np.tile(np.arange(m), (batch, 1)), j, pivots[:, j]))
        column, row = a[:, j + 1 :, j : j + 1], a[:, j : j + 1, j:]
        column = be.map(lambda x, pivot: select(pivot == 0, x, x / pivot), column, row[..., :1])
        rest = be.map(_less_product, a[:, j + 1 :, j + 1 :], column, row[..., 1:])
        a = be.put(a, np.s_[:, j + 1 :, j:], be.concat([column, rest], 2))
    return LU(a, pivots)


def _swap(order: Indices, j: int, others: Indices) -> Indices:
    each = np.arange(len(order))
    order[each, j], order[each, others] = order[each, others], order[each, j]
    return order


def row_order(pivots: Indices, m: int) -> Indices:
    """Row i of L U is row order[i] of the matrix."""
    order = np.tile(np.arange(m, dtype=np.int64), (len(pivots), 1))
    for j, others in enumerate(pivots.T):
        _swap(order, j, others)
    return order


def lu_solve(be: Backend, lu: LU, b: Array, adjoint: bool = False) -> Array:
    """Solves A x = b, or with `adjoint` Aᵀ x = b."""
    a, order = lu.packed, row_order(lu.pivots, b.shape[1])
    if not adjoint:
        y = solve_triangular(be, a, take_rows(be, b, order), False, unit=True)
        return solve_triangular(be, a, y, True)
    y = solve_triangular(be, transposed(a), b, False)
    x = solve_triangular(be, transposed(a), y, True, unit=True)
    return take_rows(be, x, np.argsort(order, kind="stable"))


def _swap_signs(be: Backend, lu: LU) -> Array:
    swaps = np.count_nonzero(lu.pivots != np.arange(lu.pivots.shape[1]), axis=1)
    return be.exact(1 - 2 * (swaps % 2))


def determinant(be: Backend, lu: LU) -> Array:
    """The exponents are added apart, so only the result can overflow or underflow."""
    product, total = _swap_signs(be, lu), np.zeros(len(lu.packed), np.int64)
    for factor in transposed(diagonal(lu.packed)):
        first, second = _exponents(product), _exponents(factor)
        scales = _powers_of_two(be, first), _powers_of_two(be, second)
        product = be.map(lambda a, b, s, t: (a / s) * (b / t), product, factor, *scales)
        total += first + second
    limit = np.finfo(be.zero.dtype).maxexp - 2
    halves = (np.clip(half, -limit, limit) for half in (total // 2, total - total // 2))
    return be.map(lambda x, s, t: (x * s) * t, product, *(_powers_of_two(be, e) for e in halves))


def signed_log_determinant(be: Backend, lu: LU) -> tuple[Array, Array]:
    factors, sign = diagonal(lu.packed), _swap_signs(be, lu)
    for factor in transposed(factors):
        sign = be.map(lambda s, x: select(x > 0, s, select(x < 0, 0 - s, 0)), sign, factor)
    return sign, be.sum(be.map(lambda x: log(abs(x)), factors))


class Reflectors(NamedTuple):
    """Q is the product of the reflections I − τ v vᵀ, where v begins with 1 on the diagonal."""

    packed: Array  # R, and under its diagonal the rest of each v
    taus: Array


def _reflection(
    first: Scalar, top: Scalar, scale: Scalar, tail: Scalar, is_done: Scalar
) -> tuple[Scalar, ...]:
    """R's diagonal element, τ and v's divisor. `top` and the squares in `tail` are scaled."""
    length = sqrt(top * top + tail)
    beta = select(1 / top < 0, length, -length)  # −0 counts as negative
    done = is_done == 0
    return (
        select(done, first, beta * scale),
        select(done, 0, (beta - top) / beta),
        select(done, 1, top - beta),
    )


def householder(be: Backend, a: Array) -> Reflectors:
    taus = [be.zeros((len(a), 0))]
    for j in range(min(a.shape[1:])):
        column, scale = scaled_rows(be, a[:, j:, j])
        top, tail = column[:, :1], column[:, 1:]
        squares, size = be.dot(tail, tail), be.sum(be.map(lambda x: abs(x), tail))
        beta, tau, divisor = be.map(
            _reflection, a[:, j, j : j + 1], top, scale, squares[:, None], size[:, None]
        )
        tail = be.map(lambda x, divisor: x / divisor, tail, divisor)
        rest = _reflected(be, tail, tau, a[:, j:, j + 1 :])
        a = be.put(a, np.s_[:, j:, j:], be.concat([be.concat([beta, tail], 1)[..., None], rest], 2))
        taus.append(tau)
    return Reflectors(a, be.concat(taus, 1))


def _reflected(be: Backend, tail: Array, tau: Array, x: Array) -> Array:
    v = be.concat([identity(be, len(x), 1, 1), tail[:, None]], 2)
    weights = be.map(lambda tau, s: tau * s, tau[..., None], be.scalar_cores.matmul(v, x))
    return be.map(_less_product, x, transposed(v), weights)


def times_q(be: Backend, q: Reflectors, x: Array, adjoint: bool = False) -> Array:
    """Q x, or Qᵀ x."""
    steps = range(q.taus.shape[1])
    for j in steps if adjoint else reversed(steps):
        rest = _reflected(be, q.packed[:, j + 1 :, j], q.taus[:, j : j + 1], x[:, j:])
        x = be.concat([x[:, :j], rest], 1)
    return x


def q_columns(be: Backend, q: Reflectors, count: int) -> Array:
    """Reflection j leaves the first j rows and columns of the identity as they are."""
    x = identity(be, len(q.packed), q.packed.shape[1], count)
    for j in reversed(range(q.taus.shape[1])):
        rest = _reflected(be, q.packed[:, j + 1 :, j], q.taus[:, j : j + 1], x[:, j:, j:])
        x = be.put(x, np.s_[:, j:, j:], rest)
    return x


def exponential(be: Backend, a: Array) -> Array:
    """Taylor's series of a / 2ˢ, whose rows' sizes add up to less than 1, squared s times."""
    norms = be.max(be.sum(be.map(lambda x: abs(x), a)))
    halvings = np.maximum(_exponents(norms) + 1, 0)[:, None, None]
    small = be.map(lambda a, scale: a * scale, a, _powers_of_two(be, -halvings))
    y = one = identity(be, *a.shape)
    for k in range(_TAYLOR_TERMS, 0, -1):
        y = be.map(lambda one, s, k: one + s / k, one, be.scalar_cores.matmul(small, y), k)
    for step in range(halvings.max(initial=0)):
        y = where(be, step < halvings, be.scalar_cores.matmul(y, y), y)
    return y
