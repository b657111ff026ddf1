"""Losses. Where one is a mean, n is the number of its terms."""

from exactgrad.arith.elementary import log1p
from exactgrad.arith.reductions import row_means
from exactgrad.backends.arrays import Array
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Scalar, exp, log, select


def mse(be: Backend, d: Array, n: int) -> Array:
    """Of the differences d."""
    squares = be.dot(d.reshape(-1), d.reshape(-1))
    return be.map(lambda squares, n: squares * (1 / n), squares, n)


def mse_backward(g: Scalar, d: Scalar, n: Scalar) -> Scalar:
    return g * ((2 / n) * d)


def huber(x: Scalar, t: Scalar, delta: Scalar, divisor: Scalar) -> Scalar:
    """The divisor is 1 for Huber's loss, and delta for smooth L1."""
    d = abs(x - t)
    return select(d < delta, ((0.5 * d) * d) / divisor, (delta / divisor) * (d - 0.5 * delta))


def huber_backward(
    g: Scalar, x: Scalar, t: Scalar, delta: Scalar, divisor: Scalar, n: Scalar
) -> Scalar:
    d = x - t
    return (g / n) * (select(d > delta, delta, select(d < -delta, -delta, d)) / divisor)


def bce(x: Scalar, t: Scalar, w: Scalar) -> Scalar:
    yes, no = (select(y < -100, -100, y) for y in (log(x), log1p(-x)))
    return ((t - 1) * no - t * yes) * w


def bce_backward(g: Scalar, x: Scalar, t: Scalar, w: Scalar, n: Scalar) -> Scalar:
    spread = (1 - x) * x
    return (((g * (x - t)) / select(spread < "1e-12", "1e-12", spread)) * w) / n


def bce_with_logits(x: Scalar, t: Scalar, w: Scalar, positive: Scalar) -> Scalar:
    tail = log1p(exp(-abs(x)))
    if_no, if_yes = select(x > 0, x, 0) + tail, select(x < 0, -x, 0) + tail
    return ((1 - t) * if_no + (positive * t) * if_yes) * w


def cross_entropy(be: Backend, m: Array, s: Array, hit: Array) -> Array:
    """The mean over the rows of (m + log s) − hit, from `shifted_exponentials` of the logits."""
    return row_means(be, be.map(lambda m, s, hit: (m + log(s)) - hit, m, s, hit).reshape(-1))


def cross_entropy_backward(
    g: Scalar, x: Scalar, m: Scalar, s: Scalar, column: Scalar, target: Scalar, n: Scalar
) -> Scalar:
    p = exp(x - m) / s  # computed again: for a language model, e is the largest array of the step
    return g * (minus_one_hot(p, column, target) * (1 / n))


def minus_one_hot(p: Scalar, column: Scalar, target: Scalar) -> Scalar:
    return select(column == target, p - 1, p)


def soft_cross_entropy_backward(g: Scalar, n: Scalar, e: Scalar, s: Scalar, t: Scalar) -> Scalar:
    return (g / n) * (e / s - t)


def nll(log_p: Scalar, weight: Scalar) -> Scalar:
    """PyTorch's cross-entropy is this after `log_softmax`, so its bits are not those above."""
    return -log_p * weight


def nll_backward(g: Scalar, n: Scalar, weight: Scalar) -> Scalar:
    return -(g / n) * weight
