"""Special functions, remainders, products, order statistics and the distributions' samplers."""

from functools import partial

import torch

from support.bridge_pins.case import Cases, Floats, Integers, aten, fractions, positive, tied

cases = Cases()
add = partial(cases.add, special=1)
forward = partial(add, backward=False)
N = 1000
X, WIDE, UNIT = Floats(N), Floats(N, low=-8, high=7), Floats(N, low=-8, high=0)
ANY, ROWS = Floats(N, low=-126, high=128), Floats(30, 20, low=-1, high=1)

for name in (
    *("atan", "sinh", "cosh", "asinh", "acosh", "sinc", "erfc", "lgamma", "digamma", "i0"),
    *("special_erfcx", "special_log_ndtr", "special_i0e", "special_i1", "special_i1e"),
):
    add("", getattr(aten, name).default, WIDE)
    cases.add("any size", getattr(aten, name).default, ANY, backward=False)
for name in ("asin", "acos", "atanh", "erfinv", "special_ndtri", "special_entr"):
    add("", getattr(aten, name).default, UNIT)
cases.add("tail", aten.special_ndtri.default, positive(N, low=-126, high=0), backward=False)
for operator in (aten.special_modified_bessel_i0, aten.special_modified_bessel_i1):
    forward("", operator.default, WIDE)
for order in (0, 1, 2, 5):
    add(str(order), aten.polygamma.default, order, WIDE)
forward("", aten.polygamma_.default, WIDE, 1)
add("", aten.mvlgamma.default, positive(N, low=1, high=6), 4)

for operator in (aten.atan2, aten.hypot, aten.logaddexp2, aten.special_xlog1py):
    add("", operator.default, X, X)
for operator in (aten.igamma, aten.igammac):
    forward("", operator.default, positive(100, high=6), positive(100, high=6))
for operator in (aten.fmod, aten.remainder):
    add("", operator.Tensor, WIDE, X)
    add("", operator.Scalar, WIDE, 0.7)
for operator in (aten.fmod.Tensor, aten.hypot.default, aten.nextafter.default):
    forward("any size", operator, ANY, ANY)
forward("", aten.remainder.Scalar_Tensor, 100.3, X)
forward("", aten.floor_divide.default, WIDE, X)
forward("", aten.floor_divide.Scalar, WIDE, 0.7)
forward("floor", aten.div.Tensor_mode, WIDE, X, rounding_mode="floor")
forward("", aten.frexp.Tensor, ANY)
add("", aten.ldexp.Tensor, X, WIDE)
forward("whole", aten.ldexp.Tensor, ANY, Integers(300, N))
for decimals in (2, -1):
    add(str(decimals), aten.round.decimals, WIDE, decimals=decimals)
END = Floats(grad=False)
cases.add("", aten.logspace.default, -7.3, 9.1, 200, 2.7)
cases.add("", aten.logspace.Tensor_Tensor, END, END, 200)
cases.add("", aten.logspace.Tensor_Scalar, END, 9.1, 200)
cases.add("", aten.logspace.Scalar_Tensor, -7.3, END, 200)

add = partial(cases.add, special=20)
for operator in (aten.prod, aten.median, aten.nanmedian):
    add("", operator.default, Floats(40, low=-1, high=1), repeats=8)
for operator in (aten.prod.dim_int, aten.cumprod.default, aten.logcumsumexp.default):
    add("", operator, ROWS, 0, special=0)
    add("of any values", operator, ROWS, 1, backward=False)
for operator in (aten.median.dim, aten.nanmedian.dim, aten.mode.default):
    add("", operator, tied(30, 20), 1)
add("", aten.kthvalue.default, tied(30, 20), 7)
add("quantile", torch.quantile, ROWS, 0.3, 1, special=0)
add("", aten._unique2.default, tied(30, 20), True, True, True, backward=False)
add("", aten.unique_dim.default, tied(2, 90), 1, True, True, True, backward=False)
add("", aten.histc.default, X, 37, -1.3, 2.9, backward=False)
cases.add("own range", aten.histc.default, X, 37, backward=False)
add("", aten.bincount.default, Integers(30, N), X, backward=False)
add("", aten.put.default, ROWS, Integers(600, N), X, True)

# The second draw shows how far the first moved the generator.
add = partial(cases.add, repeats=2)
FEW = Floats(100, grad=False)
add("", aten.cauchy_.default, FEW, -0.3, 1.7)
add("", aten.log_normal_.default, FEW, -0.3, 1.7)
add("", aten.geometric_.default, FEW, 0.03)
add("", aten._standard_gamma.default, positive(100, low=-4, high=6))
add("dirichlet", lambda a: torch.distributions.Dirichlet(a).rsample(), positive(20, 4))
add("", aten.poisson.default, positive(100, low=-2, high=10, grad=False))
add(
    "binomial",
    lambda n, p: torch.binomial(n.float(), p),
    Integers(300, 100),
    fractions(100),
    backward=False,
)
for is_training in (False, True):
    add(f"rrelu {is_training}", torch.rrelu, Floats(100), training=is_training)
