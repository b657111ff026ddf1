"""Factorisations and solvers: against PyTorch in float64, and on matrices that are hard."""

from functools import partial

import pytest
import torch
from torch import linalg
from torch.testing import assert_close

from exactgrad.torch import exact
from support.torch_cases import bits, case, check_against_pytorch, check_backends_agree, normal

pytestmark = pytest.mark.filterwarnings("ignore:torch.(cholesky|triangular_solve) is deprecated")

case = partial(case, tolerance=2e-4)
square, tall, wide = normal(2, 3, 3) + 3 * torch.eye(3).flip(0), normal(2, 4, 3), normal(2, 4)
dominant, sides = square.flip(1), normal(3, 2)


def definite(a):
    return a @ a.mT + torch.eye(3)


def least_squares(a, b):
    return [x.contiguous() for x in linalg.lstsq(a, b, driver="gelsd")]


def sizes(factors):
    """An eigenvector's sign is free."""
    return [x.abs() for x in factors]


CASES = [
    case(linalg.solve_triangular, dominant, sides, upper=True),
    case(linalg.solve_triangular, dominant, sides.mT, upper=False, left=False, unitriangular=True),
    case(torch.triangular_solve, sides, dominant, False, True),
    case(lambda a: linalg.cholesky(definite(a), upper=True), square),
    case(lambda a: torch.cholesky(definite(a)), square),
    case(torch.cholesky_solve, sides, dominant),
    case(torch.cholesky_inverse, dominant, True),
    *(case(factorise, a) for factorise in (linalg.lu, linalg.qr) for a in (square, tall, wide)),
    case(lambda a: torch.lu_unpack(*linalg.lu_factor(a)), tall),
    case(lambda a, b: linalg.lu_solve(*linalg.lu_factor(a), b, adjoint=True), square, sides),
    case(linalg.solve, square, normal(3)),
    case(linalg.solve, square, normal(4, 3), left=False),
    case(linalg.inv, square),
    *(case(det, a) for det in (linalg.det, linalg.slogdet) for a in (square, square.mT)),
    case(linalg.qr, tall, "complete", backward=False),
    case(torch.geqrf, tall, backward=False),
    case(linalg.householder_product, tall, normal(2, 2), backward=False),
    case(torch.ormqr, tall, normal(2, 3), normal(2, 2, 4), False, True, backward=False),
    case(lambda a: sizes(linalg.eigh(a, "U")), square),
    *(case(lambda a: sizes(linalg.svd(a, False)), a) for a in (tall, wide)),
    case(linalg.pinv, tall),
    case(least_squares, tall, normal(2, 4, 2)),
    case(linalg.matrix_exp, normal(3, 3)),
    case(
        lambda mean, a, x: torch.distributions.MultivariateNormal(mean, definite(a)).log_prob(x),
        *(normal(3), square, normal(3)),
    ),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_it_agrees_with_pytorch_in_float64(case):
    check_against_pytorch(case)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_backends_give_the_same_bits(case):
    check_backends_agree(case)


HARD = {
    "huge": normal(9, 9) * 1e30,
    "tiny": normal(9, 9) * 1e-30,
    "zeros": torch.zeros(9, 9),
    "ones": torch.ones(9, 9),
    "rank two": normal(9, 2) @ normal(2, 9),
    "graded": normal(9, 9) * torch.logspace(0, -36, 9),
    "hilbert": 1 / (1 + torch.arange(9) + torch.arange(9)[:, None]),
    "swap": torch.eye(9).flip(0),
    "large": normal(70, 70),
}


@pytest.mark.parametrize("name", HARD)
def test_orthogonal_factors_rebuild_a_hard_matrix(name):
    a = HARD[name]
    with exact():
        factors = (*linalg.qr(a), *linalg.svd(a), *linalg.eigh(a))
    (q, r, u, s, vt, w, v), a = (x.double() for x in factors), a.double()
    for basis in (q, u, vt, v):
        assert_close(basis.mT @ basis, torch.eye(len(a)).double(), rtol=0, atol=3e-6)
    near = partial(assert_close, rtol=0, atol=2e-6 * linalg.matrix_norm(a, 2).item())
    near(q @ r, a)
    near(u * s @ vt, a)
    near(s, linalg.svdvals(a))
    near(v * w @ v.mT, a.tril() + a.tril(-1).mT)
    near(w, linalg.eigvalsh(a))


@pytest.mark.parametrize("function", [linalg.svd, linalg.eigh, linalg.qr, linalg.lu_factor_ex])
def test_a_matrix_has_the_same_bits_in_any_batch(function):
    batch = torch.stack([a for a in HARD.values() if len(a) == 9])
    with exact():
        together = function(batch)
        for i, a in enumerate(batch):
            assert bits(function(a)) == bits(x[i] for x in together)


def test_a_determinant_depends_on_no_strides_and_survives_large_factors():
    with exact():
        assert bits([square.det()]) == bits([square.mT.contiguous().mT.det()])
        assert torch.tensor([2.0**100, 2.0**100, 2.0**-90, -(2.0**-109)]).diag().det() == -2
        assert torch.tensor([2.0**100, 2.0**100]).diag().det() == torch.inf
        assert torch.tensor([2.0**100, 2.0**100, 2.0**100, 0]).diag().det() == 0


def test_a_singular_matrix_gets_pytorchs_info_and_errors():
    a = torch.stack([torch.eye(3), torch.ones(3, 3)])
    with exact():
        for function in (linalg.inv_ex, linalg.cholesky_ex, linalg.lu_factor_ex):
            assert function(a).info.tolist() == [0, 2]
        for function in (linalg.inv, linalg.cholesky, partial(linalg.inv_ex, check_errors=True)):
            with pytest.raises(linalg.LinAlgError, match="Batch element 1"):
                function(a)
        with pytest.raises(linalg.LinAlgError, match="non-finite"):
            linalg.svd(a / 0)


def test_a_nan_spares_the_earlier_columns_of_q():
    a = normal(4, 3)
    a[2, 1] = torch.nan
    with exact():
        ours = linalg.qr(a).Q
    assert_close(ours, linalg.qr(a).Q, equal_nan=True)


@pytest.mark.parametrize("shape", [(0, 0), (0, 3, 3), (2, 0, 0)])
def test_empty_matrices_give_pytorchs_results(shape):
    a = torch.zeros(shape)
    for name in [
        "qr",
        "cholesky",
        "inv",
        "det",
        "slogdet",
        "lu",
        "eigh",
        "svd",
        "pinv",
        "matrix_exp",
    ]:
        with exact():
            ours = getattr(linalg, name)(a)
        assert_close(ours, getattr(linalg, name)(a))


def test_orthogonal_initialisation():
    with exact():
        weight = torch.nn.init.orthogonal_(torch.empty(5, 8))
    assert_close(weight @ weight.T, torch.eye(5))
