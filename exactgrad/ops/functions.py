"""Element-wise functions: the correctly rounded elementary ones, activations, and rounding."""

from collections.abc import Callable
from typing import Literal

from exactgrad.arith import activations, elementary
from exactgrad.arith.rounding import narrow_format, narrowed
from exactgrad.backends import formula as f
from exactgrad.backends.arrays import Array
from exactgrad.backends.backend import Backend
from exactgrad.errors import ArgumentError
from exactgrad.ops.define import Result, operation
from exactgrad.shapes import flag, plain_number
from exactgrad.tape import Gradient

_Formula = Callable[..., f.Scalar]


def _unary(be: Backend, x: Array, value: _Formula, rule: _Formula, reads_y: bool = False) -> Result:
    """y = value(x), and dx += rule(g, x) or rule(g, y). Only the one that is read is kept."""
    y = be.map(value, x)
    kept = y if reads_y else x
    return y, lambda g, dx: dx.add(rule, g, kept)


@operation
def sqrt(be: Backend, x: Array) -> Result:
    return _unary(be, x, f.sqrt, lambda g, y: g / (2 * y), reads_y=True)


@operation
def exp(be: Backend, x: Array) -> Result:
    return _unary(be, x, f.exp, lambda g, y: g * y, reads_y=True)


@operation
def log(be: Backend, x: Array) -> Result:
    return _unary(be, x, f.log, lambda g, x: g / x)


@operation
def log1p(be: Backend, input: Array) -> Result:
    """log(1 + x), also where x is too small to show in 1 + x."""
    return _unary(be, input, elementary.log1p, elementary.log1p_backward)


@operation
def expm1(be: Backend, input: Array) -> Result:
    """exp(x) − 1, also where exp(x) rounds to 1."""
    return _unary(be, input, elementary.expm1, elementary.expm1_backward)


@operation
def sin(be: Backend, x: Array) -> Result:
    return _unary(be, x, f.sin, lambda g, x: g * f.cos(x))


@operation
def cos(be: Backend, x: Array) -> Result:
    return _unary(be, x, f.cos, lambda g, x: -(g * f.sin(x)))


@operation
def tanh(be: Backend, x: Array) -> Result:
    return _unary(be, x, f.tanh, elementary.tanh_backward, reads_y=True)


@operation
def erf(be: Backend, x: Array) -> Result:
    return _unary(be, x, f.erf, elementary.erf_backward)


@operation
def pow(be: Backend, a: Array, b: Array) -> Result:
    y = be.map(f.power, a, b)

    def backward(g: Array, da: Gradient, db: Gradient) -> None:
        da.add(elementary.pow_backward_base, g, a, b)
        db.add(elementary.pow_backward_exponent, g, a, b, y)

    return y, backward


@operation
def relu(be: Backend, x: Array) -> Result:
    return _unary(be, x, activations.relu, activations.relu_backward)


@operation
def sigmoid(be: Backend, x: Array) -> Result:
    return _unary(be, x, activations.sigmoid, activations.sigmoid_backward, reads_y=True)


@operation
def silu(be: Backend, x: Array) -> Result:
    return _unary(be, x, activations.silu, activations.silu_backward)


@operation
def softplus(be: Backend, input: Array, beta: f.Number = 1, threshold: f.Number = 20) -> Result:
    """log(1 + exp(beta · x)) / beta, or x where beta · x is above the threshold."""
    settings = plain_number(beta, "beta"), plain_number(threshold, "the threshold")

    def backward(g: Array, dx: Gradient) -> None:
        dx.add(activations.softplus_backward, g, input, *settings)

    return be.map(activations.softplus, input, *settings), backward


@operation
def gelu(be: Backend, x: Array, approximate: Literal["none", "tanh"] = "none") -> Result:
    """x times the normal distribution function of x, or GPT-2's `tanh` estimate of that."""
    if approximate not in ("none", "tanh"):
        raise ArgumentError(f"approximate is 'none' or 'tanh', not {approximate!r:.40}")
    return _unary(be, x, *activations.GELUS[approximate])


@operation(operands=1)
def round_to(be: Backend, x: Array, format: str, *, flush_to_zero: bool = False) -> Result:
    """The nearest values of binary16, bfloat16, tf32, fp8_e4m3 or fp8_e5m2, ties to even.

    Overflow gives an infinity, or NaN in fp8_e4m3, which has none. `flush_to_zero` acts after the
    rounding: a subnormal result becomes a zero of its sign. The gradient passes straight through.
    """

    def backward(g: Array, dx: Gradient) -> None:
        dx.add_gradient(g)

    return narrowed(be, x, narrow_format(format), flag(flush_to_zero, "flush_to_zero")), backward
