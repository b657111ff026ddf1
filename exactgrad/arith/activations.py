"""Activation functions."""

from exactgrad.arith.elementary import expm1, log1p
from exactgrad.backends.formula import Scalar, erf, exp, log, select, tanh

# With the digits that high precision needs.
_ROOT_OF_HALF = "0.70710678118654752440084436210484903928483593768847403658834"
_ROOT_OF_TWO_OVER_PI = "0.797884560802865355879892119868763736951717262329869315331852"
_ONE_OVER_ROOT_OF_TWO_PI = "0.398942280401432677939946059934381868475858631164934657665926"


def relu(x: Scalar) -> Scalar:
    return select(x <= 0, 0, x)


def relu_backward(g: Scalar, x: Scalar) -> Scalar:
    return select(x > 0, g, 0)


def threshold(x: Scalar, limit: Scalar, value: Scalar) -> Scalar:
    return select(x <= limit, value, x)


def threshold_backward(g: Scalar, x: Scalar, limit: Scalar) -> Scalar:
    """PyTorch's rule for relu too. Unlike `relu_backward`, it lets g through at a NaN."""
    return select(x <= limit, 0, g)


def leaky_relu(x: Scalar, slope: Scalar) -> Scalar:
    return select(x > 0, x, x * slope)


def leaky_relu_backward(g: Scalar, x: Scalar, slope: Scalar) -> Scalar:
    return select(x > 0, g, g * slope)


def prelu_backward(g: Scalar, x: Scalar, slope: Scalar) -> tuple[Scalar, Scalar]:
    """A leaky relu whose slope gets a gradient too."""
    return leaky_relu_backward(g, x, slope), select(x > 0, 0, g * x)


def sigmoid(x: Scalar) -> Scalar:
    return 1 / (1 + exp(-x))


def sigmoid_backward(g: Scalar, y: Scalar) -> Scalar:
    return g * (y * (1 - y))


def log_sigmoid(x: Scalar) -> tuple[Scalar, Scalar]:
    """The value, and the e that the backward rule takes."""
    e = exp(-abs(x))
    return select(x > 0, 0, x) - log1p(e), e


def log_sigmoid_backward(g: Scalar, x: Scalar, e: Scalar) -> Scalar:
    return g * (select(x < 0, 1, e) / (1 + e))


def logit(x: Scalar) -> Scalar:
    return log(x / (1 - x))


def logit_backward(g: Scalar, x: Scalar, eps: Scalar, outside: Scalar) -> Scalar:
    return select((x < eps) | (x > 1 - eps), outside, g / (x * (1 - x)))


def silu(x: Scalar) -> Scalar:
    return x * sigmoid(x)


def silu_backward(g: Scalar, x: Scalar) -> Scalar:
    sigma = sigmoid(x)
    return g * (sigma + x * (sigma * (1 - sigma)))


def _normal_cdf(x: Scalar) -> Scalar:
    return "0.5" * (1 + erf(x * _ROOT_OF_HALF))


def gelu(x: Scalar) -> Scalar:
    return x * _normal_cdf(x)


def gelu_backward(g: Scalar, x: Scalar) -> Scalar:
    return g * (_normal_cdf(x) + x * (exp("-0.5" * (x * x)) * _ONE_OVER_ROOT_OF_TWO_PI))


def _tanh_of_cubic(x: Scalar) -> Scalar:
    return tanh(_ROOT_OF_TWO_OVER_PI * (x + "0.044715" * ((x * x) * x)))


def tanh_gelu(x: Scalar) -> Scalar:
    return x * ("0.5" * (1 + _tanh_of_cubic(x)))


def tanh_gelu_backward(g: Scalar, x: Scalar) -> Scalar:
    t = _tanh_of_cubic(x)
    w = x * ("0.5" * (1 - t * t))  # a zero long before x · x overflows, so it goes first
    return g * ("0.5" * (1 + t) + _ROOT_OF_TWO_OVER_PI * (w + "0.134145" * ((w * x) * x)))


# By the value of `approximate`.
GELUS = {"none": (gelu, gelu_backward), "tanh": (tanh_gelu, tanh_gelu_backward)}


def elu(x: Scalar, alpha: Scalar, scale: Scalar, rate: Scalar) -> Scalar:
    return select(x > 0, x * scale, expm1(x * rate) * (alpha * scale))


def elu_backward(
    g: Scalar, alpha: Scalar, scale: Scalar, rate: Scalar, is_result: Scalar, x: Scalar
) -> Scalar:
    height = select(is_result > 0, x + alpha * scale, exp(x * rate) * (alpha * scale))
    return g * select(x > 0, scale, rate * height)


def celu(x: Scalar, alpha: Scalar) -> Scalar:
    return select(x > 0, x, expm1(x / alpha) * alpha)


def softplus(x: Scalar, beta: Scalar, limit: Scalar) -> Scalar:
    return select(x * beta > limit, x, log1p(exp(x * beta)) / beta)


def softplus_backward(g: Scalar, x: Scalar, beta: Scalar, limit: Scalar) -> Scalar:
    return select(x * beta > limit, g, g * sigmoid(x * beta))


def mish(x: Scalar) -> Scalar:
    return x * tanh(log1p(exp(x)))


def mish_backward(g: Scalar, x: Scalar) -> Scalar:
    t = tanh(log1p(exp(x)))
    return g * (t + x * (sigmoid(x) * ((1 - t) * (1 + t))))


def _ramp(x: Scalar) -> Scalar:
    return select(x <= -3, 0, select(x >= 3, 6, x + 3))


def hardsigmoid(x: Scalar) -> Scalar:
    return _ramp(x) / 6


def hardsigmoid_backward(g: Scalar, x: Scalar) -> Scalar:
    return select(abs(x) < 3, g / 6, 0)


def hardswish(x: Scalar) -> Scalar:
    return (x * _ramp(x)) / 6


def hardswish_backward(g: Scalar, x: Scalar) -> Scalar:
    return select(x <= -3, 0, select(x < 3, g * (x / 3 + "0.5"), g))


def dropout(x: Scalar, mask: Scalar, scale: Scalar) -> Scalar:
    """It is its own backward rule."""
    return (x * mask) * scale


def shrink_backward(g: Scalar, x: Scalar, limit: Scalar) -> Scalar:
    """For the hard and the soft shrinkage alike."""
    return select(abs(x) <= limit, 0, g)
