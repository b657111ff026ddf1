"""Inverse, hyperbolic and special functions; remainders, exponents and neighbours."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from exactgrad.arith import bessel, elementary, error_function, gamma, representation, trigonometry
from exactgrad.arith.rounding import nearest
from exactgrad.backends.arrays import Array
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Formula, Number, power
from exactgrad.errors import NotCoveredError
from exactgrad.torch.kernels.arguments import require
from exactgrad.torch.kernels.ranges import linspace
from exactgrad.torch.kernels.table import aten, elementwise, mapped, rewrites

_HIGHEST_POLYGAMMA = 20

_FUNCTIONS: dict[object, Formula] = {
    aten.asin.default: trigonometry.asin,
    aten.acos.default: trigonometry.acos,
    aten.atan.default: trigonometry.atan,
    aten.atan2.default: trigonometry.atan2,
    aten.sinh.default: trigonometry.sinh,
    aten.cosh.default: trigonometry.cosh,
    aten.asinh.default: trigonometry.asinh,
    aten.acosh.default: trigonometry.acosh,
    aten.atanh.default: trigonometry.atanh,
    aten.sinc.default: trigonometry.sinc,
    aten.erfc.default: error_function.erfc,
    aten.erfinv.default: error_function.erfinv,
    aten.special_erfcx.default: error_function.erfcx,
    aten.special_log_ndtr.default: error_function.log_ndtr,
    aten.special_ndtri.default: error_function.ndtri,
    aten.lgamma.default: gamma.lgamma,
    aten.digamma.default: gamma.digamma,
    aten.i0.default: bessel.i0,
    aten.special_i0e.default: bessel.i0e,
    aten.special_i1.default: bessel.i1,
    aten.special_i1e.default: bessel.i1e,
    aten.special_modified_bessel_i0.default: bessel.i0,
    aten.special_modified_bessel_i1.default: bessel.i1,
    aten.special_entr.default: elementary.entropy,
    aten.special_xlog1py.default: elementary.xlog1py,
}
for _operator, _formula in _FUNCTIONS.items():
    mapped(_formula, _operator, floats_integers=True)

mapped(trigonometry.hypot, aten.hypot.default)
mapped(elementary.logaddexp2, aten.logaddexp2.default)
elementwise(aten.ldexp.Tensor, floats_integers=True)(representation.ldexp)
elementwise(aten.fmod.Tensor, aten.fmod.Scalar)(representation.fmod)
elementwise(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)(
    representation.remainder
)
elementwise(aten.floor_divide.default, aten.floor_divide.Scalar)(representation.floor_divide)


@elementwise(aten.polygamma.default, floats_integers=True)
def polygamma(be: Backend, n: int, x: Array) -> Array:
    require(n >= 0, f"polygamma has no order {n}")
    if n > _HIGHEST_POLYGAMMA:
        raise NotCoveredError(f"its order is above {_HIGHEST_POLYGAMMA}")
    return be.map(gamma.polygamma(n) if n else gamma.digamma, x)


@rewrites(aten.polygamma_.default)
def polygamma_(x: Tensor, n: int) -> Tensor:
    """Its arguments are those of the plain form, the other way round."""
    return x.copy_(torch.polygamma(n, x))


@elementwise(aten.mvlgamma.default, floats_integers=True)
def mvlgamma(be: Backend, x: Array, p: int) -> Array:
    require(p >= 1, f"mvlgamma has no dimension {p}")
    return gamma.multigammaln(be, x, p)


@elementwise(aten.round.decimals)
def round_to_decimals(be: Backend, x: Array, decimals: int) -> Array:
    if decimals < 0:
        return be.map(lambda x, unit: nearest(x / unit) * unit, x, f"1e{-decimals}")
    return be.map(lambda x, scale: nearest(x * scale) / scale, x, f"1e{decimals}")


@elementwise(aten.frexp.Tensor)
def frexp(be: Backend, x: Array) -> tuple[Array, Array]:
    fraction, exponent = representation.frexp(be, x)
    return fraction, exponent.astype(np.int32)


@rewrites(aten.nextafter.default, widened=False)
def nextafter(x: Tensor, target: Tensor) -> Tensor:
    """On the bits of the operands' own type, since a wider one has other neighbours."""
    dtype = torch.result_type(x, target)
    x, target = x.to(dtype), target.to(dtype)
    bits = x.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[x.element_size()])
    moved = (bits + torch.where((x < target) == (x > 0), 1, -1).to(bits.dtype)).view(dtype)
    least = torch.ones_like(bits).view(dtype)
    y = torch.where(x == 0, torch.where(target < 0, -least, least), moved)
    return torch.where(x == target, target, y).masked_fill(x.isnan() | target.isnan(), torch.nan)


@elementwise(aten.logspace.default, floats_integers=True)
def logspace(be: Backend, start: float, end: float, count: int, base: Number) -> Array:
    """In binary64, since a power magnifies the rounding of its exponent."""
    exponents = linspace(be.binary64, start, end, count, dtype=torch.float64)
    return be.cast(be.binary64.map(power, base, exponents))


@rewrites(
    aten.logspace.Tensor_Tensor,
    aten.logspace.Tensor_Scalar,
    aten.logspace.Scalar_Tensor,
    widened=False,
)
def logspace_of_tensors(start: Any, end: Any, *args: Any, **options: Any) -> Tensor:
    require(not any(getattr(x, "ndim", 0) for x in (start, end)), "an end must have no axes")
    ends = (x.item() if isinstance(x, Tensor) else x for x in (start, end))
    return aten.logspace.default(*ends, *args, **options)
