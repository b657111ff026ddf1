"""`torch.linalg`."""

from functools import partial

import torch
from torch import linalg

from support.bridge_pins.case import Cases, Floats, tied

cases = Cases()
add = partial(cases.add, sums=True)
square, tall, wide, sides = Floats(2, 10, 10), Floats(2, 11, 5), Floats(2, 4, 9), Floats(2, 10, 3)


def definite(a):
    return a @ a.mT + torch.eye(a.shape[-1])


def factor(a):
    return linalg.cholesky(definite(a))


for upper in (False, True):
    solve = partial(linalg.solve_triangular, upper=upper)
    add(f"solve_triangular upper={upper}", solve, square, sides)
    cases.add(f"solve_triangular right upper={upper}", solve, square, Floats(3, 10), left=False)
    cases.add(
        f"cholesky upper={upper}", lambda a, u: linalg.cholesky(definite(a), upper=u), square, upper
    )
cases.add("triangular_solve", torch.triangular_solve, sides, square, False, True, True)
cases.add("cholesky of torch", lambda a: torch.cholesky(definite(a)), square)
cases.add("cholesky_solve", lambda b, a: torch.cholesky_solve(b, factor(a)), sides, square)
cases.add("cholesky_inverse", lambda a: torch.cholesky_inverse(factor(a)), square)
for label, a in {"square": square, "tall": tall, "wide": wide}.items():
    cases.add(f"lu {label}", linalg.lu, a)
    add(f"qr {label}", linalg.qr, a)
    cases.add(f"svd {label}", linalg.svd, a, full_matrices=False)
cases.add("lu with ties", linalg.lu_factor_ex, tied(8, 4, 4), backward=False)
cases.add("lu_unpack", lambda a: torch.lu_unpack(*linalg.lu_factor(a)), tall)
cases.add("lu_solve", lambda a, b: linalg.lu_solve(*linalg.lu_factor(a), b), square, sides)
add("solve", linalg.solve, square, sides)
cases.add("inv", linalg.inv, square)
cases.add("det", linalg.det, Floats(9, 5, 5))
cases.add("slogdet", linalg.slogdet, Floats(9, 5, 5))
cases.add("qr complete", linalg.qr, tall, "complete", backward=False)
cases.add("qr of huge numbers", linalg.qr, Floats(6, 4, low=100, high=104), backward=False)
cases.add("geqrf", torch.geqrf, tall, backward=False)
cases.add("householder_product", linalg.householder_product, tall, Floats(2, 4), backward=False)
cases.add("ormqr", torch.ormqr, tall, Floats(2, 5), Floats(2, 11, 3), backward=False)
cases.add("eigh", linalg.eigh, square)
cases.add("svd full", linalg.svd, tall, backward=False)
cases.add("pinv", linalg.pinv, tall)
cases.add("lstsq", linalg.lstsq, tall, Floats(2, 11, 2), driver="gelsd", backward=False)
cases.add("matrix_exp", linalg.matrix_exp, Floats(3, 4, 4))
cases.add("orthogonal_", lambda: torch.nn.init.orthogonal_(torch.zeros(7, 12)))
