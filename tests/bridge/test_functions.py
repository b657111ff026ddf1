"""Special functions, remainders, products and order statistics, against PyTorch's."""

from math import inf, nan

import pytest
import torch
from torch import special

from exactgrad.torch import exact
from support.torch_cases import case, check_against_pytorch, check_backends_agree, normal, uniform

aten = torch.ops.aten
X, Y, UNIT, ABOVE = (
    normal(3, 4),
    normal(3, 4),
    uniform(3, 4, high=0.95),
    uniform(3, 4, low=1.1, high=9),
)
TIED = torch.tensor([[2.0, 1, 2, 1, 3], [5, 5, 5, 4, 4], [2, 1, 2, 1, 3]])
HOLES = torch.tensor([[2, nan, 1, nan, 3], [nan] * 5, [5, 4, 3, 2, 1]])
EDGES = [0.0, -0.0, inf, -inf, nan, 1, -1, 2, -2, 0.5, -0.5, 3e38, -3e38, 1e-30, -1e-30, 200, -200]
ANYWHERE = (
    *(torch.atan, torch.sinh, torch.cosh, torch.asinh, torch.sinc, torch.erfc, torch.lgamma),
    *(special.erfcx, special.log_ndtr, torch.i0, special.i0e, special.i1, special.i1e),
)
IN_UNIT = torch.asin, torch.acos, torch.atanh, torch.erfinv, special.ndtri, special.entr
OF_TWO = torch.atan2, torch.hypot, torch.logaddexp2, torch.fmod, torch.remainder, torch.ldexp


def forward(*args, **kwargs):
    return case(*args, backward=False, **kwargs)


CASES = [
    *(case(f, X) for f in ANYWHERE),
    *(case(f, UNIT) for f in IN_UNIT),
    *(case(f, X, Y) for f in OF_TWO),
    *(case(f, ABOVE) for f in (torch.acosh, torch.digamma)),
    *(forward(f, X) for f in (special.modified_bessel_i0, special.modified_bessel_i1, torch.frexp)),
    *(case(torch.polygamma, n, X) for n in (0, 1, 2)),
    case(torch.polygamma, 12, ABOVE),
    forward(torch.Tensor.polygamma_, ABOVE, 1),
    *(forward(f, ABOVE, ABOVE.T.reshape(3, 4)) for f in (torch.igamma, torch.igammac)),
    case(torch.mvlgamma, ABOVE, 3),
    case(special.xlog1py, X, UNIT),
    *(case(f, X, 0.3) for f in (torch.fmod, torch.remainder)),
    forward(torch.remainder, 7.5, Y),
    forward(torch.floor_divide, X, Y),
    forward(aten.floor_divide.Scalar, X, 0.3),
    case(torch.div, X, Y, rounding_mode="floor"),
    forward(torch.ldexp, X, torch.arange(4)),
    forward(torch.nextafter, X, Y),
    *(case(torch.round, X * 99, decimals=n) for n in (1, -1)),
    *(forward(torch.logspace, a, b, 5, 3) for a in (-1, X[0, 0]) for b in (2.5, X[0, 1])),
    *(case(f, X) for f in (torch.prod, torch.median, torch.nanmedian)),
    *(case(f, X, 0) for f in (torch.prod, torch.cumprod, torch.logcumsumexp, torch.cummax)),
    *(case(f, X.round(), 1) for f in (torch.prod, torch.cumprod)),
    *(case(f, x, 1) for f in (torch.median, torch.nanmedian) for x in (X, TIED, HOLES)),
    *(forward(f, X[:0]) for f in (torch.prod, torch.median, torch.unique, torch.histc)),
    case(torch.kthvalue, X, 2, 0, True),
    case(torch.mode, TIED),
    case(lambda x: x.quantile(0.3, 1), X),
    *(forward(torch.unique, TIED, True, True, True, dim) for dim in (None, 0, 1)),
    forward(torch.unique, TIED),
    forward(torch.histc, TIED, 4),
    forward(torch.histc, X, 5, -1, 1),
    forward(torch.histc, TIED[1, :3], 3),
    forward(torch.bincount, torch.tensor([3, 0, 3, 1]), X[0], 6),
    case(torch.take, X, torch.tensor([[0, -1], [0, 5]])),
    case(torch.nn.functional.rrelu, X),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_is_right_and_the_same_on_every_backend(case):
    check_against_pytorch(case)
    check_backends_agree(case)


def check_edges(function, *operands, truth=None):
    """Zeros with their signs, infinities and NaN are exactly PyTorch's."""
    wanted = (truth or function)(*(x.double() for x in operands)).to(operands[0].dtype)
    with exact():
        found = function(*operands)
    limit = 8 * torch.finfo(found.dtype).eps
    torch.testing.assert_close(found, wanted, rtol=limit, atol=0, equal_nan=True)
    assert found.signbit().equal(wanted.signbit() & ~wanted.isnan())


# Where PyTorch's own result is poor, the true one.
_TRUTHS = {
    torch.sinc: lambda x: x.sinc().masked_fill((x == x.round()) & (x != 0) & x.isfinite(), 0),
    torch.i0: lambda x: x.i0().masked_fill(x.isinf(), inf),
    special.i1: lambda x: special.i1(x).where(~x.isinf(), x).copysign(x),
    special.i1e: lambda x: special.i1e(x).copysign(x),
}


@pytest.mark.parametrize("function", [*ANYWHERE, *IN_UNIT, torch.acosh, torch.digamma])
def test_special_values(function):
    check_edges(function, torch.tensor(EDGES), truth=_TRUTHS.get(function))


@pytest.mark.parametrize(
    "function", [*OF_TWO[:-1], torch.floor_divide, torch.igamma, torch.igammac]
)
def test_special_pairs(function):
    is_limited = function in (torch.logaddexp2, torch.igamma, torch.igammac)
    edges = torch.tensor([*EDGES[:5], 0.5, 7, -200] if is_limited else EDGES)
    a, b = torch.cartesian_prod(edges, edges).T
    if is_limited:  # PyTorch's igamma loses a NaN beside 0 or ∞
        check_edges(function, a, b, truth=lambda a, b: function(a, b).where(a.eq(a) & b.eq(b), nan))
    else:
        check_edges(function, a, b)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_nextafter_steps_in_the_operands_own_type(dtype):
    edges = torch.tensor(EDGES).to(dtype)
    x, target = torch.cartesian_prod(edges, edges).T
    with exact():
        found = x.nextafter(target)
    torch.testing.assert_close(found, x.nextafter(target), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("first", [1e30, -1e-30, 1e-42, 0.0, inf])
def test_a_product_comes_back_into_range(first):
    x = torch.tensor([first, 3e30, 7e30, *[0.51] * 900, -1e30, 1e30, *[1.9] * 250])
    with exact():
        found = torch.cat([x.cumprod(0), x.prod()[None]])
    wanted = x.double().cumprod(0).float()
    torch.testing.assert_close(found, torch.cat([wanted, wanted[-1:]]), rtol=4e-6, atol=2e-45)


HARD = {
    "dist": lambda x: torch.dist(x[0], x[1]),
    "renorm": lambda x: x.renorm(2, 0, x.abs().max().item() / 2 + 1),
    "hypot": lambda x: torch.hypot(x[0], x[1]),
    "atan2": lambda x: torch.atan2(x[0], x[1]),
    "logcumsumexp": lambda x: x.abs().logcumsumexp(1),
    "quantile": lambda x: x.abs().quantile(0.5, 1),
    "remainder": lambda x: x % 0.75,
    "histc": lambda x: x.histc(3),
}


@pytest.mark.parametrize("name", HARD)
@pytest.mark.parametrize("x", [X * 1e-30, X * 1e30, X + 1e6], ids=["tiny", "huge", "offset"])
def test_hard_inputs(name, x):
    check_edges(HARD[name], x)


def test_a_long_logcumsumexp_does_not_stall():
    x = torch.zeros(100_000)
    with exact():
        found = x.logcumsumexp(0)
    torch.testing.assert_close(found.double(), x.double().logcumsumexp(0), rtol=1e-6, atol=0)


def test_logcumsumexp_rounds_an_offset_once():
    x = uniform(4, 300) + 1e4
    with exact():
        found = x.logcumsumexp(1)
    assert (found - x.double().logcumsumexp(1)).abs().max() <= 0.501 * 2**-10


def test_zeros_are_one_value_and_each_nan_is_its_own():
    with exact():
        values, counts = torch.tensor([0.0, nan, -0.0, 1, nan]).unique(return_counts=True)
    assert (str(values.tolist()), counts.tolist()) == ("[0.0, 1.0, nan, nan]", [2, 1, 1, 1])


@pytest.mark.parametrize("descending", [False, True])
def test_integers_are_sorted_stably(descending):
    ids, out = torch.arange(300) * 7 % 5, (torch.zeros(0).long(), torch.zeros(0).long())
    with exact():
        orders = ids.argsort(0, descending), torch.sort(ids, 0, descending, out=out)[1]
    wanted = sorted(range(300), key=ids.tolist().__getitem__, reverse=descending)
    assert [order.tolist() for order in orders] == [wanted, wanted]


WRONG = {
    "out of range": lambda: X.kthvalue(5),
    "non-zero size": lambda: X[:, :0].median(1),
    "not finite": lambda: HOLES.histc(),
    "max must be larger": lambda: X.histc(3, 2, 1),
    "negative n": lambda: X.polygamma(-1),
    "non-negative": lambda: torch.bincount(torch.tensor([-1]), X[0, :1]),
}


@pytest.mark.parametrize("message", WRONG)
def test_a_wrong_call_gets_pytorchs_error(message):
    with exact(), pytest.raises((RuntimeError, IndexError), match=message):
        WRONG[message]()
