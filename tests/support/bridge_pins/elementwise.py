"""Arithmetic, elementary functions, activations and ranges."""

from functools import partial

import torch

from support.bridge_pins.case import Cases, Floats, Integers, aten, booleans, fractions, positive

cases = Cases()
add = partial(cases.add, special=1)
N = 2000
X, WIDE, POSITIVE = Floats(N), Floats(N, low=-8, high=5), positive(N, low=-8, high=8)

for name in (
    *("neg", "abs", "reciprocal", "sign", "sgn", "round", "trunc", "floor", "ceil", "frac"),
    *("exp", "exp2", "expm1", "sin", "cos", "tan", "tanh", "erf", "nan_to_num"),
    *("relu", "sigmoid", "silu", "mish", "gelu", "elu", "celu", "softplus", "leaky_relu"),
    *("hardtanh", "hardsigmoid", "hardswish", "log_sigmoid_forward", "glu"),
):
    add("", getattr(aten, name).default, WIDE)
for name in ("sqrt", "rsqrt", "log", "log2", "log10", "log1p"):
    add("", getattr(aten, name).default, POSITIVE)
for name in ("round", "trunc", "floor", "ceil", "frac"):
    cases.add("near 2^23", getattr(aten, name).default, Floats(N, low=20, high=26))
cases.add("around zero", aten.log1p.default, Floats(N, low=-28, high=0))
cases.add("around zero", aten.expm1.default, Floats(N, low=-28, high=0))
cases.add("[exact powers]", aten.log2.default, positive(N, low=-126, high=128, bits=0))
cases.add("log10 [exact powers]", lambda: torch.tensor([10**n for n in range(11)]).float().log10())
for name in ("sqrt", "sigmoid", "reciprocal"):
    cases.add("of integers", getattr(aten, name).default, Integers(1000, N))

for operator in (aten.add, aten.sub, aten.rsub):
    add("", operator.Tensor, X, X)
    add("alpha", operator.Tensor, X, X, alpha=0.3)
    add("", operator.Scalar, X, 0.7)
    add("alpha", operator.Scalar, X, 0.7, 0.3)
for operator in (aten.mul, aten.div):
    add("", operator.Tensor, X, X)
    add("", operator.Scalar, X, 0.7)
    cases.add("broadcast", operator.Tensor, Floats(300, 7), Floats(7), sums=True)
cases.add("of integers", aten.div.Tensor, Integers(1 << 30, N), Integers(1000, N))
for mode in (None, "trunc"):
    add(str(mode), aten.div.Tensor_mode, WIDE, X, rounding_mode=mode)
    add(str(mode), aten.div.Scalar_mode, WIDE, 0.7, rounding_mode=mode)
for operator in (aten.addcmul.default, aten.addcdiv.default):
    add("", operator, X, X, X)
    add("value", operator, X, X, X, value=0.3)
add("", aten.lerp.Tensor, X, X, X)
for weight in (0.3, 0.5, 0.8):
    add(str(weight), aten.lerp.Scalar, X, X, weight)
add("in place", lambda x, y: x.mul_(y).add_(y, alpha=0.3), X, X, backward=False)
add("out", lambda x, y, out: torch.div(x, y, out=out), X, X, X, backward=False)
add("", aten._foreach_addcmul_.Scalar, [X, X], [X, X], [X, X], 0.3, backward=False)

for name in ("maximum", "minimum", "fmax", "fmin", "logaddexp"):
    add("", getattr(aten, name).default, X, X)
for operator in (aten.clamp_min, aten.clamp_max):
    add("", operator.default, X, 0.7)
    add("zero", operator.default, X, 0.0)
    add("", operator.Tensor, X, X)
add("", aten.clamp.default, X, -0.3, 0.7)
add("min", aten.clamp.default, X, 0.0)
add("max", aten.clamp.default, X, None, 0.0)
add("", aten.clamp.Tensor, X, X, X)
add("given", aten.nan_to_num.default, X, 0.1, 0.2, 0.3)
add("", aten.allclose.default, Floats(1), Floats(1), 0.9, 0.3, backward=False, repeats=24)

add("", aten.xlogy.Tensor, X, POSITIVE)
add("", aten.pow.Tensor_Tensor, POSITIVE, X)
cases.add("signed [special]", aten.pow.Tensor_Tensor, X, Floats(N, low=-1, high=3, bits=1))
add("", aten.pow.Scalar, 1.7, X)
for exponent in (0, 1, 2, 3, -1, -2):
    add(str(exponent), aten.pow.Tensor_Scalar, X, exponent)
for exponent in (0.5, -0.5, 1.7):
    add(str(exponent), aten.pow.Tensor_Scalar, POSITIVE, exponent)

add("", aten.threshold.default, X, 1.5, -0.7)
add("slope", aten.leaky_relu.default, X, 0.3)
add("limits", aten.hardtanh.default, WIDE, 0, 6)
add("tanh", aten.gelu.default, WIDE, approximate="tanh")
add("scaled", aten.elu.default, X, 1.3, 0.7, 0.9)
add("elu_ from its result", lambda x: aten.elu_(x.clone(), 1.3, 0.7, 0.9), X)
add("alpha", aten.celu.default, X, 1.3)
add("beta", aten.softplus.default, X, 1.7, 3)
add("", aten._prelu_kernel.default, X, X)
cases.add("prelu", torch.prelu, Floats(30, 7, 10), Floats(7), sums=True)
cases.add("first axis", aten.glu.default, Floats(20, 50), 0)
add("", aten.logit.default, fractions(N))
add("eps", aten.logit.default, fractions(N), 0.1)
add("", aten.native_dropout_backward.default, X, booleans(N), 1.3)

cases.add("", aten.arange.default, 300.5)
cases.add("", aten.arange.start, 0.1, 300.5)
cases.add("", aten.arange.start_step, -1.3, 70.1, 0.07)
cases.add("down", aten.arange.start_step, 1.3, -70.1, -0.07)
for count in (0, 1, 2, 1000, 1001):
    cases.add(str(count), aten.linspace.default, -1.3, 70.1, count)
