"""Softmax, its logarithm, and the parts of it that the losses and attention share."""

from math import inf

from exactgrad.arith import Term, fused
from exactgrad.arith.hard_rows import EIGHT_BITS, flag, hard_flags
from exactgrad.backends.arrays import Array
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Scalar, exp, log, select
from exactgrad.backends.spans import Spans


@fused
def shifted_exponentials(be: Backend, x: Array, spans: Spans | None = None) -> tuple[Array, ...]:
    """m = max x, e = exp(x − m) and s = Σ e, with m and s as columns."""
    m = be.max(x, spans)[..., None]
    e = be.map(lambda x, m: exp(x - m), x, m, spans=spans)
    return m, e, be.sum(e, spans=spans)[..., None]


@fused
def normalisers(be: Backend, x: Array) -> tuple[Array, Array]:
    m, _, s = shifted_exponentials(be, x)
    return m, s


@fused
def softmax(be: Backend, x: Array) -> Array:
    """A row that is all −∞ gives NaN, as PyTorch's does. Ours is `safe_softmax`."""
    _, e, s = shifted_exponentials(be, x)
    return be.map(lambda e, s: e / s, e, s)


def logit_gradient(y: Scalar, g: Scalar, mean: Scalar) -> Scalar:
    """The mean is Σ y · g."""
    return y * (g - mean)


@fused
def softmax_backward(be: Backend, g: Array, y: Array) -> Array:
    return be.map(logit_gradient, y, g, be.dot(y, g)[..., None])


def unless_row_is_dead(m: Scalar, value: Scalar) -> Scalar:
    """A row that is all −∞ gives zeros and no gradient."""
    return select(m == -inf, 0, value)


@fused
def safe_softmax(be: Backend, x: Array, spans: Spans | None = None) -> tuple[Array, ...]:
    """The softmax, and each row's m and s."""
    m, e, s = shifted_exponentials(be, x, spans=spans)
    return be.map(lambda e, s, m: unless_row_is_dead(m, e / s), e, s, m, spans=spans), m, s


def safe_softmax_backward(
    be: Backend, g: Array, y: Array, m: Array, spans: Spans | None = None
) -> Term:
    mean = be.dot(y, g, spans=spans)[..., None]
    return lambda y, g, mean, m: unless_row_is_dead(m, logit_gradient(y, g, mean)), y, g, mean, m


@fused
def log_softmax(be: Backend, x: Array) -> Array:
    m, s = normalisers(be, x)
    # Not x − (m + log s), which loses log s beside a large m.
    return be.map(lambda x, m, log_s: (x - m) - log_s, x, m, be.map(log, s))


@fused
def log_softmax_backward(be: Backend, g: Array, y: Array) -> Array:
    return be.map(lambda g, y, total: g - exp(y) * total, g, y, be.sum(g)[..., None])


@fused
def logsumexp(be: Backend, x: Array) -> Array:
    m = be.map(lambda m: select(abs(m) == inf, 0, m), be.max(x))  # no ∞ − ∞
    s = be.sum(be.map(lambda x, m: exp(x - m), x, m[..., None]))
    return be.map(lambda m, s: m + log(s), m, s)


def logsumexp_backward(be: Backend, g: Array, x: Array) -> Array:
    """Not from exp(x − y): beside a large offset, y is too coarse."""
    return be.map(lambda g, p: g * p, g[..., None], softmax(be, x))


def corrected_log_softmax(be: Backend, x: Array, y: Array, plain: Array) -> Array:
    """`plain` is the rows less y. A row for which that is not its `logsumexp` stays as it is."""
    if (hard := hard_flags(be, lambda y: flag(abs(y) >= EIGHT_BITS), y)) is None:
        return plain
    m, s = normalisers(be, x)
    return be.map(_log_probability, hard[..., None], plain, x, y[..., None], m, be.map(log, s))


def _log_probability(
    is_hard: Scalar, plain: Scalar, x: Scalar, y: Scalar, m: Scalar, log_s: Scalar
) -> Scalar:
    is_coarse = 1 + abs((y - m) - log_s) / EIGHT_BITS > 1
    return select((is_hard > 0) & (y == m + log_s) & is_coarse, (x - m) - log_s, plain)
