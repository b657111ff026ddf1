"""Losses. Where one is a mean, n is the number of its terms."""

from exactgrad.arith.activations import sigmoid
from exactgrad.arith.elementary import log1p
from exactgrad.arith.hard_rows import (
    EIGHT_BITS,
    corrected,
    flag,
    is_finite,
    scaled,
    tested_map,
)
from exactgrad.arith.reductions import row_means, scaled_mean_square
from exactgrad.backends.arrays import Array
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Scalar, exp, log, select


def mse(be: Backend, d: Array, n: int) -> Array:
    """Of the differences d."""
    d = d.reshape(-1)
    loss, hard = tested_map(be, _mean_square, _tested_mean_square, be.dot(d, d), n)
    if hard is None:
        return loss
    scale, d = scaled(be, d)
    return be.map(corrected, hard, loss, be.map(scaled_mean_square, be.dot(d, d), n, scale))


def _mean_square(squares: Scalar, n: Scalar) -> Scalar:
    return squares * (1 / n)


def _tested_mean_square(squares: Scalar, n: Scalar) -> tuple[Scalar, Scalar]:
    return _mean_square(squares, n), flag(~is_finite(squares))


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


def _floored_logarithms(x: Scalar) -> list[Scalar]:
    return [select(y < -100, -100, y) for y in (log(x), log1p(-x))]


def bce(x: Scalar, t: Scalar, w: Scalar) -> Scalar:
    yes, no = _floored_logarithms(x)
    return ((t - 1) * no - t * yes) * w


def bce_backward(g: Scalar, x: Scalar, t: Scalar, w: Scalar, n: Scalar) -> Scalar:
    spread = (1 - x) * x
    return (((g * (x - t)) / select(spread < "1e-12", "1e-12", spread)) * w) / n


def bce_backward_target(g: Scalar, x: Scalar, w: Scalar, n: Scalar) -> Scalar:
    yes, no = _floored_logarithms(x)
    return ((g * (no - yes)) * w) / n


def bce_with_logits(x: Scalar, t: Scalar, w: Scalar, positive: Scalar) -> Scalar:
    tail = log1p(exp(-abs(x)))
    if_no, if_yes = select(x > 0, x, 0) + tail, select(x < 0, -x, 0) + tail
    return ((1 - t) * if_no + (positive * t) * if_yes) * w


def bce_with_logits_backward(
    g: Scalar, x: Scalar, t: Scalar, w: Scalar, positive: Scalar, n: Scalar
) -> Scalar:
    """Not σ(x) − t, which cancels where a prediction is sure and right."""
    return ((g * ((1 - t) * sigmoid(x) - (positive * t) * sigmoid(-x))) * w) / n


def bce_with_logits_backward_target(
    g: Scalar, x: Scalar, w: Scalar, positive: Scalar, n: Scalar
) -> Scalar:
    """Either branch is smooth at 0, as a second derivative needs; abs(x) is not."""
    if_yes = select(x < 0, -x, 0) + log1p(exp(select(x < 0, x, -x)))
    return ((g * ((positive - 1) * if_yes - x)) * w) / n


def _row_loss(m: Scalar, s: Scalar, hit: Scalar) -> Scalar:
    return (m + log(s)) - hit


def _tested_row_loss(m: Scalar, s: Scalar, hit: Scalar) -> tuple[Scalar, Scalar]:
    return _row_loss(m, s, hit), flag(abs(m) >= EIGHT_BITS)


def cross_entropy(be: Backend, m: Array, s: Array, hit: Array) -> Array:
    """The mean over the rows of (m + log s) − hit, from `shifted_exponentials` of the logits."""
    losses, hard = tested_map(be, _row_loss, _tested_row_loss, m, s, hit)
    if hard is not None:
        careful = be.map(lambda m, s, hit: log(s) - (hit - m), m, s, hit)
        losses = be.map(corrected, hard, losses, careful)
    return row_means(be, losses.reshape(-1))


def soft_cross_entropy(be: Backend, x: Array, t: Array, m: Array, s: Array) -> Array:
    """The same with hit = Σ t · x, in which a term whose t is zero is masked."""
    hit = be.dot(t, be.map(lambda t, x: select(t == 0, 0, x), t, x))[..., None]
    losses, hard = tested_map(be, _row_loss, _tested_row_loss, m, s, hit)
    if hard is not None:
        gap = be.dot(t, be.map(lambda t, x, m: select(t == 0, 0, x - m), t, x, m))[..., None]
        losses = be.map(_corrected_soft_loss, hard, losses, s, gap, be.sum(t)[..., None])
    return row_means(be, losses.reshape(-1))


def _corrected_soft_loss(
    is_hard: Scalar, plain: Scalar, s: Scalar, gap: Scalar, mass: Scalar
) -> Scalar:
    """m drops out only if the targets add up to 1, as far as rounding lets them."""
    is_distribution = 1 + abs(mass - 1) / EIGHT_BITS == 1
    return select(is_distribution, corrected(is_hard, plain, log(s) - gap), plain)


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
