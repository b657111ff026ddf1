"""Each backend's binary64 twin: the reference against Python's floats, the rest against it."""

import math
from functools import reduce
from operator import add

import numpy as np
import pytest

from exactgrad.arith import rounding
from exactgrad.backends import formula as f
from exactgrad.backends.arrays import canonical_bits
from exactgrad.backends.numpy import binary64
from exactgrad.backends.reference import ReferenceKernels
from exactgrad.backends.selection import current_backend, use_backend, use_order
from exactgrad.backends.spans import causal_rows
from exactgrad.errors import ArgumentTypeError

EDGES = [0.0, -0.0, 5e-324, -2e-308, 1.0, -1.0, 1e308, math.inf, -math.inf, math.nan]
ORDERS = ["runs", "sequential", "pairwise", "exact", "lanes:4", "lanes:4:fma", "warp:8"]


def twin(name):
    with use_backend(name):
        return current_backend().binary64


def numbers(*shape):
    rng = np.random.default_rng(shape)
    return rng.normal(size=shape) * 2.0 ** rng.integers(-8, 8, shape)


def every_operation(a, b):
    functions = (f.sqrt, f.exp, f.log, f.sin, f.cos, f.tanh, f.erf, abs)
    chosen = f.select((a < b) & ~(a == 0) | (b <= -1), "0.1", -a)
    return (
        a + b,
        a - b,
        a * b,
        a / b,
        f.power(a, b),
        f.fma(a, b, 1),
        chosen,
        *(g(a) for g in functions),
    )


def sums(be):
    long, a, b, mask = numbers(3, 600), numbers(2, 4, 7), numbers(7, 5), causal_rows(4, 7)
    yield be.sum(long, numbers(3))
    yield be.dot(long[:, ::-1], long[0])
    yield be.sum(a, spans=mask)
    yield be.matmul(a, b, numbers(4, 5), mask, causal_rows(4, 5))
    yield be.matmul(long, long.T)
    yield be.matmul(numbers(40, 2), numbers(2, 20))
    yield be.sum(np.array([EDGES[:7], EDGES[1:8], EDGES[2:9], [-0.0] * 7]))
    yield be.sum(numbers(2, 0))


def other_primitives(be):
    x = np.concatenate([EDGES, numbers(6)])
    yield from be.map(every_operation, x[:, None], x[::-1])
    yield from be.map(every_operation, be.constant("0.3"), 7)
    yield be.map(f.exp, numbers(4, 7), spans=causal_rows(4, 7))
    yield be.map(f.exp, numbers(0, 3))
    yield be.scan(lambda h, x: f.tanh(h) + x, numbers(5, 2), reverse=True)
    yield be.scatter_add(numbers(3, 2), np.array([2, 0, 2, 2]), numbers(4, 2))
    rows = np.array([x, -abs(x), np.where(np.isnan(x), 0, -x)])
    yield from (be.max(rows), be.max(rows.reshape(12, 4), causal_rows(12, 4)))
    yield from (be.argmax(rows), be.argsort(rows), be.argsort(rows, descending=True))
    yield from be.unit_roots(np.arange(7), 7)


def bits(arrays):
    return [(x.dtype, canonical_bits(x).tolist()) for x in arrays]


def test_primitives_agree_with_the_reference(fast_backend):
    be = current_backend().binary64
    assert bits(other_primitives(be)) == bits(other_primitives(twin("reference")))


@pytest.mark.parametrize("order", ORDERS)
def test_sums_agree_with_the_reference(order):
    with use_order(order):
        assert twin("numpy").order.name == order
        assert bits(sums(twin("numpy"))) == bits(sums(twin("reference")))


def test_the_reference_adds_as_the_contract_says():
    x = numbers(600)
    runs = [reduce(add, x[i : i + 256].tolist(), 0.0) for i in (0, 256, 512)]
    totals = {"runs": reduce(add, runs), "sequential": reduce(add, x), "exact": math.fsum(x)}
    assert len(set(totals.values())) == 3
    for order, total in totals.items():
        with use_order(order):
            assert type(twin("reference").kernels) is ReferenceKernels
            assert twin("reference").sum(x) == total


def test_constants_have_all_their_digits(backend):
    be = current_backend().binary64
    assert be.map(lambda x, y: x * "0.1" + y, be.exact(2**40 + 1), 0.3) == (2**40 + 1) * 0.1 + 0.3


def test_whole_numbers_are_found_in_all_53_bits(backend):
    halves = np.array([0.5, 1.5, 2.5, 2**23 + 0.5, 2**51 + 0.5, 2**52, 2**53])
    x = np.concatenate([halves, np.nextafter(halves, 0), np.nextafter(halves, 1e99), EDGES])
    pairs = (rounding.nearest, np.rint), (rounding.trunc, np.trunc), (rounding.floor, np.floor)
    for formula, theirs in pairs:
        ours = current_backend().binary64.map(formula, np.array([x, -x]))
        assert bits([ours]) == bits([theirs([x, -x])])


def test_cast_rounds_once(backend):
    be = current_backend()
    wide = be.binary64.cast(be.cast(np.array([1e-45, 0.1])))
    assert wide.tolist() == [2.0**-149, 0.10000000149011612]
    assert canonical_bits(be.cast(np.array(2**60 + 2**36 + 1))) == 0x5D800001
    assert be.binary64.cast(np.array([2**53 + 1, 2**53 + 3])).tolist() == [2**53, 2**53 + 4]
    assert be.binary64.binary64 is be.binary64


def test_the_formats_do_not_mix(backend):
    with pytest.raises(ArgumentTypeError, match="arrays of float64, not float32"):
        current_backend().binary64.sum(np.ones(3, np.float32))


def test_the_reference_takes_over_where_numpy_rounds_twice(monkeypatch):
    expected = bits([*sums(twin("reference")), *other_primitives(twin("reference"))])
    monkeypatch.setattr(binary64, "rounds_twice", lambda: True)
    monkeypatch.setattr(binary64, "_CALLS", None)
    for kernel in ("sum", "matmul", "scatter_add"):
        monkeypatch.setattr(binary64.NumpyKernels, kernel, None)
    assert bits([*sums(twin("numpy")), *other_primitives(twin("numpy"))]) == expected
