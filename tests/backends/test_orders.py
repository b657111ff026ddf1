"""The other kernels' orders on every backend, against their restatement."""

import numpy as np
import pytest

import exactgrad as eg
from exactgrad.backends import orders
from exactgrad.backends.orders import MAX_WIDTH, find_order
from support import floats, layouts
from support.floats import assert_same_bits, from_bits
from support.orders import FOREIGN_ORDERS, ZERO, primitive, total

B = 2**24
EDGE_ORDERS = ["lanes:1", "lanes:1:fma", "lanes:16:fma", "warp:1", "warp:32", "strided:64"]
DRAWS = (floats.moderate, floats.awkward, floats.zeros, floats.tiny)


def restated(order, a, b, start, live=True):
    """Along the last axis of operands that broadcast."""
    factors = np.broadcast_arrays(*[np.where(live, x, ZERO) for x in (a, b) if x is not None])
    y = np.zeros(factors[0].shape[:-1], np.float32)
    with np.errstate(all="ignore"):
        for i in np.ndindex(y.shape):
            y[i] = total(order, *[x[i] for x in factors])
        return y if start is None else np.asarray(start + y)


@pytest.mark.parametrize("order", FOREIGN_ORDERS + EDGE_ORDERS)
def test_sums_and_dot_products(backend, order):
    rng = np.random.default_rng(1)
    for n in (0, 1, 2, 3, 4, 5, 7, 8, 17, 33, 70):
        for draw in DRAWS:
            a, b = (layouts.laid_out(rng, draw(rng, (3, n))) for _ in range(2))
            start = layouts.pick(rng, [None, draw(rng, 3)])
            spans = layouts.pick(rng, [None, layouts.any_spans(rng, 3, n)])
            live = True if spans is None else spans.mask(n)
            summed = primitive(order, "sum", a, start, spans=spans)
            assert_same_bits(summed, restated(order, a, None, start, live))
            product = primitive(order, "dot", a, b, start, spans=spans)
            assert_same_bits(product, restated(order, a, b, start, live))


@pytest.mark.parametrize("order", FOREIGN_ORDERS)
@pytest.mark.parametrize("terms_at_once", [20, 1 << 21])
def test_matrix_products(backend, order, terms_at_once, monkeypatch):
    monkeypatch.setattr(orders, "_TERMS_AT_ONCE", terms_at_once)
    rng = np.random.default_rng(2)
    for m, k, n in ((3, 10, 2), (1, 22, 3), (2, 0, 2), (0, 3, 2), (2, 1, 1)):
        for draw in DRAWS:
            a, b = draw(rng, (2, 1, m, k)), layouts.laid_out(rng, draw(rng, (2, k, n)))
            start = layouts.pick(rng, [None, draw(rng, (m, n))])
            live = layouts.pick(rng, [None, layouts.periodic_spans(rng, m, k)])
            wanted = layouts.pick(rng, [None, layouts.any_spans(rng, m, n)])
            mask = True if live is None else live.mask(k)[:, None]
            y = restated(order, a[..., None, :], b.swapaxes(1, 2)[:, None], start, mask)
            y = y if wanted is None else np.where(wanted.mask(n), y, ZERO)
            assert_same_bits(primitive(order, "matmul", a, b, start, terms=live, wanted=wanted), y)


@pytest.mark.parametrize("order", [*FOREIGN_ORDERS, "lanes:16:fma", "warp:1024", "strided:300"])
def test_a_long_sum_has_no_runs(fast_backend, order):
    a, b = floats.moderate(np.random.default_rng(3), (2, 5003))
    assert_same_bits(primitive(order, "dot", a, b), restated(order, a, b, None))


def test_the_orders_differ_from_one_another():
    a, b = floats.moderate(np.random.default_rng(4), (2, 20, 23))
    results = {primitive(order, "dot", a, b).tobytes() for order in ["runs", *FOREIGN_ORDERS]}
    assert len(results) == 1 + len(FOREIGN_ORDERS)


@pytest.mark.parametrize(("order", "expected"), [("runs", 0), ("pairwise", 1), ("exact", 2)])
@pytest.mark.parametrize("batch", [1, 2, 33])
def test_the_batch_does_not_change_a_row(backend, order, expected, batch):
    with eg.use_order(order):
        y = eg.tensor([[B, 1, 1, -B]] * batch) @ eg.ones(4)
    assert y.tolist() == [expected] * batch


@pytest.mark.parametrize(
    ("summed", "expected"),
    [
        ([0x7F7FFFFF, 0x7F7FFFFF, 0xFF7FFFFF], 0x7F7FFFFF),  # no overflow on the way
        ([0x7F7FFFFF, 0x73000000], 0x7F800000),  # a tie, to the even side
        ([0x7F7FFFFF, 0x73000000, 0x80000001], 0x7F7FFFFF),
        ([0x3F800000, 0x33800000, 0x00000001], 0x3F800001),
        ([0x7F000000, 0x00000003, 0xFF000000], 0x00000003),
        ([0x7F7FFFFF, 0x7F7FFFFF, 0xFF800000], 0xFF800000),
        ([0x7F800000, 0xFF800000], 0x7FC00000),
        ([0x80000000, 0x80000000], 0x00000000),
    ],
)
def test_an_exact_sum_rounds_once(backend, summed, expected):
    assert_same_bits(primitive("exact", "sum", from_bits(summed)), from_bits(expected))


def test_many_exact_sums_of_any_numbers():
    x = floats.in_binades(np.random.default_rng(5), (4100, 3), -127, 128)
    assert_same_bits(primitive("exact", "sum", x), restated("exact", x, None, None))


def test_a_name_may_be_spelt_loosely():
    assert find_order(" Lanes : 016 : FMA ").name == "lanes:16:fma"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("lanes", "choose from"),
        ("warp:32:fma", "choose from"),
        ("strided:-1", "choose from"),
        ("lanes:12", "power of two"),
        ("strided:0", "from 1 to"),
        (f"warp:{2 * MAX_WIDTH}", "from 1 to"),
    ],
)
def test_a_bad_name_is_refused(name, message):
    with pytest.raises(eg.ArgumentError, match=message):
        find_order(name)
