"""The order `runs:fma` on every backend, against MPFR's fused multiply-add."""

import numpy as np
import pytest

import exactgrad as eg
from exactgrad.backends.spans import Spans
from support import floats, layouts
from support.floats import assert_same_bits
from support.orders import ZERO, primitive, total

ORDER = "runs:fma"


def underflowing(rng, shape):
    """Products too small to keep, so that a total is a zero with the last one's sign."""
    return floats.in_binades(rng, shape, -100, -90)


DRAWS = (floats.moderate, floats.awkward, floats.zeros, underflowing)


def restated(a, b, start, live=True):
    a, b = np.broadcast_arrays(*[np.where(live, x, ZERO) for x in (a, b)])
    y = np.zeros(a.shape[:-1], np.float32)
    starts = np.broadcast_to(ZERO if start is None else start, y.shape)
    with np.errstate(all="ignore"):
        for i in np.ndindex(y.shape):
            y[i] = total(ORDER, a[i], b[i], starts[i])
    return y


@pytest.mark.parametrize("n", [0, 1, 17, 256, 257, 600])
def test_dot_products(backend, n):
    rng = np.random.default_rng(n)
    for draw in DRAWS if n < 600 else DRAWS[::3]:
        a, b = (layouts.laid_out(rng, draw(rng, (5, n))) for _ in range(2))
        start = layouts.pick(rng, [None, draw(rng, 5)])
        spans = layouts.pick(rng, [None, layouts.any_spans(rng, 5, n)])
        y = restated(a, b, start, True if spans is None else spans.mask(n))
        assert_same_bits(primitive(ORDER, "dot", a, b, start, spans=spans), y)


@pytest.mark.parametrize(("m", "k", "n"), [(7, 12, 3), (1, 22, 3), (2, 0, 2), (2, 258, 2)])
def test_matrix_products(backend, m, k, n):
    rng = np.random.default_rng(k)
    for draw in (*DRAWS, underflowing, underflowing):
        a, b = draw(rng, (2, m, k)), layouts.laid_out(rng, draw(rng, (k, n)))
        start = layouts.pick(rng, [None, draw(rng, (m, n))])
        live = layouts.pick(rng, [None, layouts.periodic_spans(rng, m, k)])
        wanted = layouts.pick(rng, [None, layouts.any_spans(rng, m, n)])
        y = restated(a[..., None, :], b.T, start, True if live is None else live.mask(k)[:, None])
        y = y if wanted is None else np.where(wanted.mask(n), y, ZERO)
        assert_same_bits(primitive(ORDER, "matmul", a, b, start, terms=live, wanted=wanted), y)


@pytest.mark.parametrize(("k", "zero"), [(256, -0.0), (257, 0.0)])
def test_runs_that_underflow_are_added_onto_plus_zero(backend, k, zero):
    a = np.full((2, k), 2.0**-100, np.float32)
    assert_same_bits(primitive(ORDER, "dot", a, -a), np.full(2, zero, np.float32))
    assert_same_bits(primitive(ORDER, "matmul", a, -a.T), np.full((2, 2), zero, np.float32))


def test_a_masked_term_between_live_ones_makes_minus_zero_plus(backend):
    a = np.array([[1, -(2.0**-100), 1, -0.0]] * 2, np.float32)
    b = np.full((4, 2), 2.0**-100, np.float32)
    odd = Spans(np.array([1, 1]), np.array([2, 2]), 2)
    assert_same_bits(primitive(ORDER, "matmul", a, b, terms=odd), np.zeros((2, 2), np.float32))


def test_more_than_a_run_of_runs(fast_backend):
    a, b = floats.moderate(np.random.default_rng(3), (2, 66_001))
    y = restated(a, b, None)
    assert_same_bits(primitive(ORDER, "dot", a, b), y)
    assert_same_bits(primitive(ORDER, "matmul", a[None], b[:, None]), y.reshape(1, 1))


def test_only_products_in_a_sum_are_fused(backend):
    a, c = 1 + 2.0**-12, -(1 + 2.0**-11)
    with eg.use_order(" Runs : FMA "):
        x, y = eg.tensor([c, a]), eg.tensor([1, a])
        assert ((x @ y).item(), (x * y).sum().item()) == (2.0**-24, 0)
