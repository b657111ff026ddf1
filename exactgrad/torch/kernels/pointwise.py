"""Element-wise kernels. A Python number is rounded to the backend's format before it is used."""

from typing import Any

import torch

from exactgrad.arith import activations, elementary, ranking, representation, rounding
from exactgrad.backends import formula as f
from exactgrad.backends.arrays import Array
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Formula, Number, power, select
from exactgrad.errors import ArgumentError
from exactgrad.torch.kernels.centring import correction_due, difference
from exactgrad.torch.kernels.table import aten, elementwise, mapped, rewrites

# Arithmetic


@elementwise(aten.add.Tensor, aten.add.Scalar)
def add(be: Backend, a: Array, b: Array, alpha: Number) -> Array:
    if alpha == 1:
        return be.map(lambda a, b: a + b, a, b)
    return be.map(lambda a, b, alpha: a + alpha * b, a, b, alpha)


@elementwise(aten.sub.Tensor, aten.sub.Scalar, context=correction_due)
def sub(be: Backend, a: Array, b: Array, alpha: Number) -> Array:
    if alpha == 1:
        return difference(be, a, b)
    return be.map(lambda a, b, alpha: a - alpha * b, a, b, alpha)


@elementwise(aten.rsub.Tensor, aten.rsub.Scalar, context=correction_due)
def rsub(be: Backend, a: Array, b: Array, alpha: Number) -> Array:
    return sub(be, b, a, alpha)


mapped(lambda a, b: a * b, aten.mul.Tensor, aten.mul.Scalar)
mapped(lambda a, b: a / b, aten.div.Tensor, aten.div.Scalar, floats_integers=True)
mapped(lambda x: 1 / x, aten.reciprocal.default, floats_integers=True)
mapped(lambda x: -x, aten.neg.default)
mapped(lambda x: abs(x), aten.abs.default)
mapped(lambda x, a, b, value: x + value * (a * b), aten.addcmul.default)
mapped(lambda x, a, b, value: x + value * (a / b), aten.addcdiv.default)
mapped(elementary.lerp, aten.lerp.Scalar, aten.lerp.Tensor)

# Roots, powers and the elementary functions


_FUNCTIONS: dict[object, Formula] = {
    aten.sqrt.default: f.sqrt,
    aten.rsqrt.default: elementary.rsqrt,
    aten.exp.default: f.exp,
    aten.exp2.default: lambda x: power(2, x),
    aten.expm1.default: elementary.expm1,
    aten.log.default: f.log,
    aten.log1p.default: elementary.log1p,
    aten.logaddexp.default: elementary.logaddexp,
    aten.xlogy.Tensor: elementary.xlogy,
    aten.sin.default: f.sin,
    aten.cos.default: f.cos,
    aten.tan.default: elementary.tan,
    aten.tanh.default: f.tanh,
    aten.erf.default: f.erf,
}
for _operator, _formula in _FUNCTIONS.items():
    mapped(_formula, _operator, floats_integers=True)

elementwise(aten.log2.default, floats_integers=True)(lambda be, x: elementary.logarithm(be, x, 2))
elementwise(aten.log10.default, floats_integers=True)(lambda be, x: elementary.logarithm(be, x, 10))
mapped(power, aten.pow.Tensor_Tensor, aten.pow.Scalar)
elementwise(aten.pow.Tensor_Scalar)(elementary.power_of_number)

# Choosing a value, and rounding to a whole number

mapped(ranking.maximum, aten.maximum.default, aten.clamp_min.default, aten.clamp_min.Tensor)
mapped(ranking.minimum, aten.minimum.default, aten.clamp_max.default, aten.clamp_max.Tensor)
mapped(ranking.fmax, aten.fmax.default)
mapped(ranking.fmin, aten.fmin.default)
mapped(lambda x: select(x > 0, 1, select(x < 0, -1, 0)), aten.sign.default, aten.sgn.default)
mapped(rounding.nearest, aten.round.default)
mapped(rounding.trunc, aten.trunc.default)
mapped(rounding.floor, aten.floor.default)
mapped(lambda x: -rounding.floor(-x), aten.ceil.default)
mapped(lambda x: x - rounding.trunc(x), aten.frac.default)


@elementwise(aten.clamp.default, aten.clamp.Tensor)
def clamp(be: Backend, x: Array, low: Any, high: Any) -> Array:
    if low is None and high is None:
        raise ArgumentError("clamp needs min or max")
    return be.map(ranking.clamp, x, "-inf" if low is None else low, "inf" if high is None else high)


@rewrites(aten.allclose.default)
def allclose(*args: Any, **kwargs: Any) -> bool:
    return bool(aten.isclose(*args, **kwargs).all())


@elementwise(aten.nan_to_num.default, typed=True)
def nan_to_num(be: Backend, x: Array, *given: Number | None, dtype: torch.dtype) -> Array:
    pairs = zip(given, (0, torch.finfo(dtype).max, torch.finfo(dtype).min), strict=True)
    return be.map(ranking.nan_to_num, x, *(usual if own is None else own for own, usual in pairs))


@elementwise(aten.div.Tensor_mode, aten.div.Scalar_mode, floats_integers=True)
def rounded_quotient(be: Backend, a: Array, b: Array, rounding_mode: str | None) -> Array:
    if rounding_mode is None:
        return be.map(lambda a, b: a / b, a, b)
    if rounding_mode == "floor":
        return representation.floor_divide(be, a, b)
    if rounding_mode != "trunc":
        raise ArgumentError(f"there is no rounding mode {rounding_mode!r}")
    return be.map(lambda a, b: rounding.trunc(a / b), a, b)


# Activations

mapped(activations.relu, aten.relu.default)
mapped(activations.threshold, aten.threshold.default)
mapped(activations.threshold_backward, aten.threshold_backward.default)
mapped(activations.leaky_relu, aten.leaky_relu.default, aten._prelu_kernel.default)
mapped(
    lambda g, x, a, _: activations.leaky_relu_backward(g, x, a), aten.leaky_relu_backward.default
)
mapped(activations.prelu_backward, aten._prelu_kernel_backward.default)
mapped(activations.sigmoid, aten.sigmoid.default, floats_integers=True)
mapped(activations.sigmoid_backward, aten.sigmoid_backward.default)
mapped(activations.log_sigmoid, aten.log_sigmoid_forward.default)
mapped(activations.log_sigmoid_backward, aten.log_sigmoid_backward.default)
mapped(elementary.tanh_backward, aten.tanh_backward.default)
mapped(activations.silu, aten.silu.default)
mapped(activations.silu_backward, aten.silu_backward.default)
mapped(activations.elu, aten.elu.default)
mapped(activations.elu_backward, aten.elu_backward.default)
mapped(activations.softplus, aten.softplus.default)
mapped(activations.softplus_backward, aten.softplus_backward.default)
mapped(activations.mish, aten.mish.default)
mapped(activations.mish_backward, aten.mish_backward.default)
mapped(ranking.clamp, aten.hardtanh.default)
mapped(ranking.hardtanh_backward, aten.hardtanh_backward.default)
mapped(activations.hardsigmoid, aten.hardsigmoid.default)
mapped(activations.hardsigmoid_backward, aten.hardsigmoid_backward.default)
mapped(activations.hardswish, aten.hardswish.default)
mapped(activations.hardswish_backward, aten.hardswish_backward.default)
mapped(activations.dropout, aten.native_dropout_backward.default)
mapped(activations.shrink_backward, aten.hardshrink_backward.default)
mapped(activations.shrink_backward, aten.softshrink_backward.default)


@elementwise(aten.gelu.default)
def gelu(be: Backend, x: Array, approximate: str) -> Array:
    return be.map(activations.GELUS[approximate][0], x)


@elementwise(aten.gelu_backward.default)
def gelu_backward(be: Backend, g: Array, x: Array, approximate: str) -> Array:
    return be.map(activations.GELUS[approximate][1], g, x)


@elementwise(aten.celu.default)
def celu(be: Backend, x: Array, alpha: Number) -> Array:
    if alpha == 0:
        raise ArgumentError("celu's alpha must not be 0")
    return be.map(activations.celu, x, alpha)


@elementwise(aten.logit.default, floats_integers=True)
def logit(be: Backend, x: Array, eps: float | None) -> Array:
    if eps is None or eps < 0:
        return be.map(activations.logit, x)
    return be.map(lambda x, eps: activations.logit(ranking.clamp(x, eps, 1 - eps)), x, eps)


@elementwise(aten.logit_backward.default)
def logit_backward(be: Backend, g: Array, x: Array, eps: float | None) -> Array:
    return be.map(
        activations.logit_backward, g, x, *((0, "nan") if eps is None or eps < 0 else (eps, 0))
    )
