"""`torch.linalg`'s factorisations and solvers. Autograd composes their gradients from them."""

from math import prod
from typing import Any

import numpy as np
import torch

from exactgrad.arith import jacobi, linalg
from exactgrad.arith.linalg import LU, Reflectors, diagonal, identity, transposed
from exactgrad.backends.arrays import Array, Indices, broadcast_shapes, to_host
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import select
from exactgrad.torch.kernels.arguments import require
from exactgrad.torch.kernels.table import Ordered, aten, own_operator, replaces, rewrites


class _Batch:
    """Between the operands' leading axes, which broadcast, and the one that `arith` takes."""

    def __init__(self, be: Backend, *operands: Array, square: bool = False) -> None:
        require(all(x.ndim >= 2 for x in operands), "the operands must be matrices", *operands)
        rows, columns = operands[0].shape[-2:]
        require(rows == columns or not square, "the matrix must be square", operands[0])
        self.be, self.shape = be, broadcast_shapes(*(x.shape[:-2] for x in operands))
        self.count = prod(self.shape)

    def stack(self, x: Array, rank: int = 2) -> Array:
        own = x.shape[-rank:]
        spread = self.be.broadcast_to if x.dtype.kind == "f" else np.broadcast_to
        return spread(x, (*self.shape, *own)).reshape(self.count, *own)

    def result(self, x: Array) -> Array:
        return x.reshape((*self.shape, *x.shape[1:]))

    def by_columns(self, x: Array) -> Ordered:
        return _column_major(self.result(x))

    def right_side(self, a: Array, b: Array, left: bool = True) -> Array:
        """X A = B is solved as Aᵀ Xᵀ = Bᵀ."""
        sides = self.stack(b if left else transposed(b))
        require(sides.shape[1] == a.shape[-2], "the two sides do not fit", a, b)
        return sides

    def solution(self, x: Array, left: bool) -> Array:
        return self.by_columns(x) if left else self.result(transposed(x))

    def info(self, failures: Indices, check: bool, name: str) -> Array:
        """With `check`, a failure raises PyTorch's `LinAlgError`."""
        info = self.result(failures.astype(np.int32))
        if check:
            aten._linalg_check_errors(torch.from_numpy(info), name, is_matrix=not self.shape)
        return info

    def pivots(self, lu: LU) -> Array:
        return self.result((lu.pivots + 1).astype(np.int32))


def _column_major(x: Array) -> Ordered:
    """As LAPACK leaves its results."""
    return Ordered(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def _zero_pivots(a: Array) -> Indices:
    return linalg.first_failures(to_host(diagonal(a)) == 0)


# Triangular matrices and Cholesky's factor


@replaces(aten.linalg_solve_triangular.default)
def solve_triangular(be: Backend, a: Array, b: Array, upper: bool, left: bool, unit: bool) -> Array:
    batch = _Batch(be, a, b, square=True)
    triangle, sides = batch.stack(a if left else transposed(a)), batch.right_side(a, b, left)
    x = linalg.solve_triangular(be, triangle, sides, upper == left, unit)
    return batch.by_columns(x if left else transposed(x))


@replaces(aten.triangular_solve.default)
def triangular_solve(
    be: Backend, b: Array, a: Array, upper: bool, transpose: bool, unit: bool
) -> tuple[Array, Array]:
    batch = _Batch(be, a, b, square=True)
    x = solve_triangular(be, transposed(a) if transpose else a, b, upper != transpose, True, unit)
    return x, batch.by_columns(batch.stack(a))


@replaces(aten.linalg_cholesky_ex.default)
def cholesky(be: Backend, a: Array, upper: bool, check: bool) -> tuple[Array, Array]:
    batch = _Batch(be, a, square=True)
    factor, failures = linalg.cholesky(be, batch.stack(transposed(a) if upper else a))
    info = batch.info(failures, check, "linalg.cholesky_ex")
    return batch.by_columns(transposed(factor) if upper else factor), info


@replaces(aten.cholesky.default)
def checked_cholesky(be: Backend, a: Array, upper: bool) -> Array:
    return cholesky(be, a, upper, check=True)[0]


@replaces(aten.cholesky_solve.default)
def cholesky_solve(be: Backend, b: Array, factor: Array, upper: bool) -> Array:
    batch = _Batch(be, factor, b, square=True)
    lower = batch.stack(transposed(factor) if upper else factor)
    return batch.by_columns(linalg.cholesky_solve(be, lower, batch.right_side(factor, b)))


@replaces(aten.cholesky_inverse.default)
def cholesky_inverse(be: Backend, factor: Array, upper: bool) -> Array:
    batch = _Batch(be, factor, square=True)
    lower = batch.stack(transposed(factor) if upper else factor)
    batch.info(_zero_pivots(lower), True, "cholesky_inverse")
    inverse = linalg.cholesky_solve(be, lower, identity(be, *lower.shape))
    return batch.by_columns(linalg.symmetric(be, inverse))


# LU


@replaces(aten.linalg_lu_factor_ex.default)
def lu_factor(be: Backend, a: Array, pivot: bool, check: bool) -> tuple[Array, ...]:
    require(pivot, "LU without pivoting is not implemented on the CPU")
    batch = _Batch(be, a)
    lu = linalg.lu_factor(be, batch.stack(a))
    info = batch.info(_zero_pivots(lu.packed), check, "torch.linalg.lu_factor_ex")
    return batch.by_columns(lu.packed), batch.pivots(lu), info


def _given_lu(batch: _Batch, packed: Array, pivots: Indices) -> LU:
    m, n = packed.shape[-2:]
    fits = pivots.dtype == np.int32 and pivots.shape == (*packed.shape[:-2], min(m, n))
    require(fits, "the pivots must be int32, and one for each step", packed, pivots)
    require(((pivots >= 1) & (pivots <= m)).all(), f"the pivots must be from 1 to {m}")
    return LU(batch.stack(packed), batch.stack(pivots.astype(np.int64) - 1, rank=1))


@replaces(aten.lu_unpack.default)
def lu_unpack(
    be: Backend, packed: Array, pivots: Indices, with_data: bool = True, with_pivots: bool = True
) -> tuple[Array, ...]:
    batch = _Batch(be, packed)
    p = lower = upper = be.zeros((0,))
    a, m, k = batch.stack(packed), packed.shape[-2], min(packed.shape[-2:])
    if with_pivots:
        order = linalg.row_order(_given_lu(batch, packed, pivots).pivots, m)
        p = batch.result(be.exact(order[:, None, :] == np.arange(m)[:, None]))
    if with_data:
        is_below = np.tri(m, k, -1, dtype=bool)
        lower = batch.result(linalg.where(be, is_below, a[..., :k], identity(be, 1, m, k)))
        upper = batch.result(linalg.upper_part(be, a[:, :k]))
    return p, lower, upper


@replaces(aten.linalg_lu.default)
def lu(be: Backend, a: Array, pivot: bool) -> tuple[Array, ...]:
    packed, pivots, _ = lu_factor(be, a, pivot, check=False)
    return lu_unpack(be, packed.array, pivots)


@replaces(aten.linalg_lu_solve.default)
def lu_solve(
    be: Backend, packed: Array, pivots: Indices, b: Array, left: bool, adjoint: bool
) -> Array:
    batch = _Batch(be, packed, b, square=True)
    lu, sides = _given_lu(batch, packed, pivots), batch.right_side(packed, b, left)
    return batch.solution(linalg.lu_solve(be, lu, sides, adjoint == left), left)


def _is_vector(a: Array, b: Array) -> bool:
    return bool(b.ndim == 1 or b.shape == a.shape[:-1])


@replaces(aten._linalg_solve_ex.default)
def solve(be: Backend, a: Array, b: Array, left: bool, check: bool) -> tuple[Array, ...]:
    is_vector = _is_vector(a, b)
    require(left or not is_vector, "a vector cannot be solved for with left=False")
    packed, pivots, info = lu_factor(be, a, True, check=False)
    _Batch(be, a).info(info.reshape(-1), check, "torch.linalg.solve_ex")
    x = lu_solve(be, packed.array, pivots, b[..., None] if is_vector else b, left, False)
    if is_vector:  # PyTorch lays even a batch of vectors out by columns
        x = x.array[..., 0]
        x = _column_major(x) if x.ndim > 1 else x
    return x, packed, pivots, info


@replaces(aten.linalg_inv_ex.default)
def inverse(be: Backend, a: Array, check: bool) -> tuple[Array, Array]:
    batch = _Batch(be, a, square=True)
    lu = linalg.lu_factor(be, batch.stack(a))
    info = batch.info(_zero_pivots(lu.packed), check, "linalg.inv_ex")
    return batch.by_columns(linalg.lu_solve(be, lu, identity(be, *lu.packed.shape))), info


_det_of_lu = own_operator("det_of_lu(Tensor packed, Tensor pivots) -> Tensor")
_slogdet_of_lu = own_operator("slogdet_of_lu(Tensor packed, Tensor pivots) -> (Tensor, Tensor)")


@replaces(_det_of_lu)
def det_of_lu(be: Backend, packed: Array, pivots: Indices) -> Array:
    batch = _Batch(be, packed, square=True)
    return batch.result(linalg.determinant(be, _given_lu(batch, packed, pivots)))


@replaces(_slogdet_of_lu)
def slogdet_of_lu(be: Backend, packed: Array, pivots: Indices) -> tuple[Array, ...]:
    batch = _Batch(be, packed, square=True)
    results = linalg.signed_log_determinant(be, _given_lu(batch, packed, pivots))
    return tuple(map(batch.result, results))


def _determinants_factors(a: Any) -> tuple[Any, Any]:
    """Those of Aᵀ, and those that PyTorch's backward rules expect, which depend on A's strides."""
    factors = aten.linalg_lu_factor_ex(a.mT)[:2]
    return factors, factors if a.is_contiguous() else aten.linalg_lu_factor_ex(a)[:2]


@rewrites(aten._linalg_det.default)
def det(a: Any) -> tuple[Any, ...]:
    factors, saved = _determinants_factors(a)
    return _det_of_lu(*factors), *saved


@rewrites(aten._linalg_slogdet.default)
def slogdet(a: Any) -> tuple[Any, ...]:
    factors, saved = _determinants_factors(a)
    return *_slogdet_of_lu(*factors), *saved


# QR


@replaces(aten.geqrf.default)
def geqrf(be: Backend, a: Array) -> tuple[Array, Array]:
    batch = _Batch(be, a)
    packed, taus = linalg.householder(be, batch.stack(a))
    return batch.by_columns(packed), batch.result(taus)


@replaces(aten.linalg_qr.default)
def qr(be: Backend, a: Array, mode: str) -> tuple[Array, Array]:
    require(mode in ("reduced", "complete", "r"), f"qr has no mode {mode!r}")
    batch = _Batch(be, a)
    q = linalg.householder(be, batch.stack(a))
    k = a.shape[-2] if mode == "complete" else min(a.shape[-2:])
    r = batch.by_columns(linalg.upper_part(be, q.packed[:, :k]))
    return be.zeros((0,)) if mode == "r" else batch.by_columns(linalg.q_columns(be, q, k)), r


def _given_reflectors(batch: _Batch, packed: Array, taus: Array) -> Reflectors:
    fits = taus.ndim == packed.ndim - 1 and taus.shape[:-1] == packed.shape[:-2] == batch.shape
    require(fits and taus.shape[-1] <= min(packed.shape[-2:]), "tau does not fit", packed, taus)
    return Reflectors(batch.stack(packed), batch.stack(taus, rank=1))


@replaces(aten.linalg_householder_product.default)
def householder_product(be: Backend, packed: Array, taus: Array) -> Array:
    batch, (m, n) = _Batch(be, packed), packed.shape[-2:]
    require(m >= n, "the reflectors need at least as many rows as columns", packed)
    return batch.by_columns(linalg.q_columns(be, _given_reflectors(batch, packed, taus), n))


@replaces(aten.ormqr.default)
def ormqr(be: Backend, packed: Array, taus: Array, x: Array, left: bool, adjoint: bool) -> Array:
    batch = _Batch(be, packed, x)
    require(x.shape[:-2] == batch.shape, "the batches differ", packed, x)
    q, sides = _given_reflectors(batch, packed, taus), batch.right_side(packed, x, left)
    y = linalg.times_q(be, q, sides, adjoint == left)
    return batch.by_columns(y if left else transposed(y))


# Eigenvalues, singular values, and what is made of them


def _finite(a: Array, name: str) -> Array:
    if not np.isfinite(to_host(a)).all():
        raise torch.linalg.LinAlgError(f"{name}: the input matrix contained non-finite values")
    return a


@replaces(aten._linalg_eigh.default)
def eigh(be: Backend, a: Array, triangle: str, with_vectors: bool) -> tuple[Array, Array]:
    require(triangle.upper() in ("L", "U"), f"UPLO must be L or U, not {triangle!r}")
    batch = _Batch(be, a, square=True)
    whole = linalg.symmetric(be, batch.stack(a if triangle.upper() == "L" else transposed(a)))
    values, vectors = jacobi.eigh(be, _finite(whole, "linalg.eigh"))
    return batch.result(values), batch.by_columns(vectors) if with_vectors else be.zeros((0,))


@replaces(aten._linalg_svd.default)
def svd(
    be: Backend, a: Array, full: bool, with_vectors: bool, driver: str | None
) -> tuple[Array, ...]:
    require(driver is None, "only CUDA has drivers")
    batch = _Batch(be, a)
    u, values, vt = jacobi.svd(be, _finite(batch.stack(a), "linalg.svd"), full and with_vectors)
    if not with_vectors:
        return be.zeros((0,)), batch.result(values), be.zeros((0,))
    return batch.by_columns(u), batch.result(values), batch.by_columns(vt)


@rewrites(aten.linalg_pinv.atol_rtol_tensor)
def pinv(a: Any, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Any:
    if not a.numel():
        return a.new_zeros(a.mT.shape)
    if hermitian:
        values, u = torch.linalg.eigh(a)
        vt = u.mT
    else:
        u, values, vt = torch.linalg.svd(a, full_matrices=False)
    atol = a.new_zeros(()) if atol is None else atol.to(a.dtype)
    if rtol is None:
        rtol = torch.where(
            atol > 0, 0, a.new_full((), torch.finfo(a.dtype).eps * max(a.shape[-2:]))
        )
    bounds = torch.maximum(atol, rtol.to(a.dtype) * values.abs().amax(-1))
    inverses = torch.where(values.abs() > bounds[..., None], values.reciprocal(), 0)
    return (vt.mT * inverses[..., None, :]) @ u.mT


@replaces(aten.linalg_lstsq.default)
def lstsq(
    be: Backend, a: Array, b: Array, rcond: float | None, driver: str | None
) -> tuple[Array, ...]:
    """Always by singular values. The driver decides the cut-off, and which results are filled."""
    driver, is_vector = (driver or "gelsy").lower(), _is_vector(a, b)
    require(driver in ("gels", "gelsy", "gelsd", "gelss"), f"lstsq has no driver {driver!r}")
    require(0 <= a.ndim - b.ndim <= 1, "the two sides' ranks do not fit", a, b)
    b = b[..., None] if is_vector else b
    batch, (m, n), none = _Batch(be, a, b), a.shape[-2:], be.zeros((0,))
    a, b = _finite(batch.stack(a), "linalg.lstsq"), batch.right_side(a, b)
    u, values, vt = jacobi.svd(be, a)
    eps = float(np.finfo(be.zero.dtype).eps)
    cut = 0 if driver == "gels" else eps * max(m, n) if rcond is None else rcond
    cut = eps if cut < 0 else cut
    kept = be.map(lambda s, top, cut: select(s > cut * top, s, 0), values, values[:, :1], cut)
    ranks = np.count_nonzero(to_host(kept), axis=1).astype(np.int64)
    require(driver != "gels" or (ranks == min(m, n)).all(), "gels needs a matrix of full rank")
    parts = be.scalar_cores.matmul(transposed(u), b)
    parts = be.map(lambda x, s: select(s == 0, 0, x / s), parts, kept[..., None])
    x, residuals = be.scalar_cores.matmul(transposed(vt), parts), none
    if m > n and driver != "gelsy" and (ranks == n).all():
        errors = transposed(be.map(lambda y, b: y - b, be.scalar_cores.matmul(a, x), b))
        residuals = batch.result(be.dot(errors, errors))
    return (
        batch.result(x[..., 0]) if is_vector else batch.by_columns(x),
        residuals,
        ranks[:0] if driver == "gels" else batch.result(ranks),
        batch.result(values) if driver in ("gelsd", "gelss") else none,
    )


@replaces(aten.linalg_matrix_exp.default)
def matrix_exp(be: Backend, a: Array) -> Array:
    batch = _Batch(be, a, square=True)
    return batch.result(linalg.exponential(be, batch.stack(a))) if a.size else a
