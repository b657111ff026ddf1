"""Every operation, forward and backward, against a restatement of the contract, bit for bit."""

import re
import zlib
from functools import cache

import numpy as np
import pytest

import exactgrad as eg
from exactgrad import ops
from exactgrad.ops.define import OPERATIONS
from support import calls, floats
from support.calls import LONG_CALLS, SHORT_CALLS, each
from support.contract import Contract, Value
from support.floats import assert_same_bits
from support.orders import FOREIGN_ORDERS
from support.watching import operations_differentiated

MANY_BLOCKS = calls.call("attention in blocks", *[(1, 1, 259, 1)] * 3)
CALLS = {(call.name, call.shapes): call for call in [*SHORT_CALLS, *LONG_CALLS, MANY_BLOCKS]}
WITH_HARD_ROWS = [
    call for call in SHORT_CALLS if re.search("norm|var|std|mean|mse|entropy|avg_pool", call.name)
]


def ordinary(rng, shape):
    return floats.in_binades(rng, shape, -3, 2)


def small(rng, shape):
    kinds = [draw(rng, shape) for draw in (ordinary, floats.tiny, floats.tiny, floats.zeros)]
    return np.asarray(np.choose(rng.integers(0, 4, shape), kinds))


def offset(rng, shape):
    return np.asarray(ordinary(rng, shape) + np.float32(1e5))


def huge(rng, shape):
    return floats.in_binades(rng, shape, 60, 66)


def largest(rng, shape):
    return floats.in_binades(rng, shape, 126, 128)


@cache
def expectation(key, draw, order, has_earlier, numerics=2):
    """Operands, gradients that they already hold, g; then the contract's result and gradients."""
    call, rng = CALLS[key], np.random.default_rng(zlib.crc32(repr(key).encode()))
    contract = Contract(order, numerics)
    operands = [Value(draw(rng, shape)) for shape in call.shapes]
    earlier = [draw(rng, shape) for shape in call.shapes] if has_earlier else []
    with np.errstate(all="ignore"):
        for operand, gradient in zip(operands, earlier, strict=False):
            operand.grad += gradient
        y = call.function(contract, *operands)
        g = draw(rng, y.shape)
        contract.backward(y, g)
    return [x.data for x in operands], earlier, g, [y.data, *(x.grad for x in operands)]


def check(call, draw, order, has_earlier, numerics=2):
    key = call.name, call.shapes
    operands, earlier, g, expected = expectation(key, draw, order, has_earlier, numerics)
    leaves = [eg.tensor(x, requires_grad=True) for x in operands]
    with eg.use_order(order), eg.use_numerics(numerics):
        y = call.function(ops, *leaves)
    # Newer nodes run first, so through this one the leaves hold `earlier` before y's rule runs.
    root = eg.concat([x.flatten() for x in (y, *leaves[: len(earlier)])])
    root.backward(np.concatenate([x.ravel() for x in (g, *earlier)]))
    for actual, wanted in zip([y, *(x.grad for x in leaves)], expected, strict=True):
        assert_same_bits(actual, wanted)


@pytest.mark.parametrize(**each(SHORT_CALLS))
def test_short_calls(backend, call):
    for draw in (ordinary, small, floats.awkward, floats.special):
        for has_earlier in (False, True):
            check(call, draw, "runs", has_earlier)
    check(call, ordinary, "sequential", has_earlier=True)


@pytest.mark.parametrize(**each(WITH_HARD_ROWS))
def test_hard_rows_under_both_versions(backend, call):
    for draw in (offset, huge, largest, floats.tiny, floats.special):
        for numerics in (1, 2):
            check(call, draw, "runs", False, numerics)


@pytest.mark.parametrize("order", ["runs", "sequential"])
@pytest.mark.parametrize(**each(LONG_CALLS))
def test_sums_longer_than_a_run(backend, call, order):
    check(call, ordinary, order, has_earlier=True)


@pytest.mark.parametrize("order", FOREIGN_ORDERS)
def test_every_sum_follows_another_kernels_order(fast_backend, order):
    order = order.replace(":4", ":2")  # so that the short calls fill the lanes
    for call in SHORT_CALLS:
        check(call, ordinary, order, has_earlier=True)
        check(call, small, order, has_earlier=False)
        check(call, floats.awkward, order, has_earlier=False)


def test_attention_over_many_queries_is_one_sum_under_another_order(fast_backend):
    check(MANY_BLOCKS, ordinary, "pairwise", has_earlier=True)


@pytest.mark.parametrize(**each(LONG_CALLS))
def test_the_long_calls_tell_the_orders_apart(call):
    results = [
        [x.tobytes() for x in expectation((call.name, call.shapes), ordinary, order, True)[-1]]
        for order in ("runs", "sequential")
    ]
    has_no_runs = call.name in ("sum of 256", "embedding")
    assert (results[0] == results[1]) == has_no_runs


@pytest.mark.parametrize("order", ["runs", "sequential"])
def test_the_totals_of_runs_are_summed_in_runs(backend, order):
    terms = ordinary(np.random.default_rng(0), 70_000)
    with eg.use_order(order):
        assert_same_bits(eg.sum(terms), Contract(order).total(terms))


def test_every_operation_is_restated():
    def check_all():
        for call in SHORT_CALLS:
            check(call, ordinary, "runs", has_earlier=False)

    with eg.use_backend("numpy"):
        assert operations_differentiated(check_all) == set(OPERATIONS)
