"""Spot checks pass every sound kernel, catch every faulty one, and count what they covered."""

import pickle
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

from exactgrad.backends.numpy.binary64 import Binary64Kernels
from exactgrad.backends.selection import current_backend, use_backend
from exactgrad.backends.spans import Spans, causal_rows
from exactgrad.goldens.runs import Computed, run_of
from exactgrad.recipes.training import TRAIN
from exactgrad.spotcheck import primitives
from exactgrad.spotcheck.checker import SpotChecker
from exactgrad.spotcheck.plan import Sampler, SpotPlan
from exactgrad.spotcheck.report import Coverage
from support.goldens import TEXT, TINY
from support.orders import FOREIGN_ORDERS
from support.spots import spoil, spot_checked

HARDWARE_ORDERS = {"runs:fma": "fused_matmul", "mma:h100:bfloat16": "mma"}  # and their kernels
MASK, BAND = causal_rows(3, 4), Spans(np.array([0, 1, 2]), np.array([0, 3, 5]), 5)
ODD = np.array([[0, -0.0, np.nan, -np.nan], [np.inf, 1e-45, 1, 1], [-0.0, 0, -1, -np.inf]], "f4")


def floats(be, *shape):
    values = np.random.default_rng([len(shape), *shape]).standard_normal(shape)
    return be.cast(values)


def several_maps(be):
    be.map(lambda a, b, c: (a * b + c, a / b), floats(be, 2, 3, 1), floats(be, 4), 0.1, spans=MASK)
    be.map(lambda x: x - x, be.cast(ODD))
    be.map(lambda x: x + 1, floats(be))


def several_scans(be):
    for reverse in (False, True):
        be.scan(lambda y, a, x: a * y + x, floats(be, 3), floats(be, 2, 6, 3), reverse=reverse)


def several_sums(be):
    be.sum(floats(be, 2, 3, 4), floats(be, 3), MASK)
    be.sum(be.cast(ODD), spans=MASK)
    be.sum(floats(be, 300), floats(be))
    be.sum(floats(be, 2, 0))


def several_products(be):
    be.matmul(floats(be, 2, 1, 3, 8), floats(be, 2, 8, 5), floats(be, 5), MASK, BAND)
    be.matmul(floats(be, 1, 300), floats(be, 300, 1))
    be.matmul(floats(be, 3, 4), be.cast(ODD.T), terms=MASK)


def several_maxima(be):
    be.max(be.cast(ODD), MASK)
    be.max(floats(be, 2, 3, 5), BAND)


CALLS = {
    "map": several_maps,
    "scan": several_scans,
    "sum": several_sums,
    "dot": lambda be: be.dot(floats(be, 2, 3, 5), floats(be, 5), floats(be, 2, 1), BAND),
    "matmul": several_products,
    "max": several_maxima,
    "argmax": lambda be: be.argmax(be.cast(ODD)),
    "argsort": lambda be: [be.argsort(be.cast(ODD), down) for down in (False, True)],
    "scatter_add": lambda be: be.scatter_add(
        floats(be, 5, 2, 2), np.array([3, 0, 3, 3]), floats(be, 4, 2, 2)
    ),
}


@pytest.fixture
def numpy_backend():
    with use_backend("numpy"):
        yield


@pytest.mark.parametrize("order", ["runs", "sequential", *FOREIGN_ORDERS, *HARDWARE_ORDERS])
def test_sound_kernels_pass_in_every_element(fast_backend, order):
    report = spot_checked(lambda be: [call(be) for call in CALLS.values()], order=order)
    assert report.mismatches == []
    assert report.coverage.keys() == CALLS.keys()
    for c in report.coverage.values():
        assert (c.calls_checked, c.elements_checked) == (c.calls, c.elements)
        assert c.arithmetic_checked == c.arithmetic > 0


@pytest.mark.parametrize("primitive", CALLS)
def test_one_element_a_call_catches_a_faulty_kernel(numpy_backend, monkeypatch, primitive):
    spoil(monkeypatch, "sum" if primitive == "dot" else primitive)
    first = spot_checked(CALLS[primitive], count=1).mismatches[0]
    assert (first.step, first.primitive, first.backend) == (1, primitive, "numpy")
    base = 10 if primitive.startswith("arg") else 16
    got, expected = (int(text.removeprefix("index "), base) for text in (first.got, first.expected))
    assert got ^ expected == 1
    assert first.output == (primitive == "map")


@pytest.mark.parametrize("primitive", CALLS)
def test_binary64_is_checked_to_its_last_bit(numpy_backend, monkeypatch, primitive):
    def compute(be):
        CALLS[primitive](be.binary64)

    assert spot_checked(compute, count=20).mismatches == []
    spoil(monkeypatch, "sum" if primitive == "dot" else primitive, kernels=Binary64Kernels)
    first = spot_checked(compute, count=1).mismatches[0]
    assert primitive.startswith("arg") or len(first.got) == len(first.expected) == 16


@pytest.mark.parametrize("order", FOREIGN_ORDERS)
def test_a_faulty_kernel_is_caught_under_other_orders(numpy_backend, monkeypatch, order):
    spoil(monkeypatch, "map")
    assert {m.primitive for m in spot_checked(several_products, order=order).mismatches} == {
        "matmul"
    }


@pytest.mark.parametrize(("order", "kernel"), HARDWARE_ORDERS.items())
def test_a_faulty_product_of_an_orders_own_is_caught(numpy_backend, monkeypatch, order, kernel):
    spoil(monkeypatch, kernel)
    assert spot_checked(several_products, count=2, order=order).mismatches[0].primitive == "matmul"


def test_a_scatter_is_checked_where_it_adds(numpy_backend):
    def scatter(be):
        be.scatter_add(be.zeros((10_000, 4)), np.array([7, 7]), floats(be, 2, 4))

    assert spot_checked(scatter, count=4).total == Coverage(1, 1, 0, 0, 40_000, 4, 8, 4)


def test_a_long_scan_starts_from_its_own_earlier_result(fast_backend, monkeypatch):
    monkeypatch.setattr(primitives, "_LONGEST_SCAN", 2)
    report = spot_checked(several_scans, count=5)
    assert report.mismatches == []
    assert report.total.arithmetic_checked <= 2 * report.total.elements_checked == 20


def long_dot(be, length=140_001):
    mask = Spans(np.array([100]), np.array([length - 900]), length)
    be.dot(floats(be, 1, length), floats(be, length), floats(be, 1), mask)


@pytest.mark.parametrize("order", ["runs", "sequential"])
def test_a_long_sum_is_checked_in_part(fast_backend, monkeypatch, order):
    monkeypatch.setattr(primitives, "_LONGEST_WHOLE_SUM", 512)  # so that there are two levels
    report = spot_checked(long_dot, count=3, order=order)
    assert report.mismatches == []
    assert (report.total.calls_in_part, report.total.elements_checked) == (1, 0)
    assert 512 < report.total.arithmetic_checked <= 3 * primitives._BLOCK
    assert any(line.startswith("in part: 1 call") for line in report.lines())


@pytest.mark.parametrize("order", ["runs", "sequential"])
@pytest.mark.parametrize("only_whole", [True, False])
def test_a_faulty_long_sum_is_caught(numpy_backend, monkeypatch, order, only_whole):
    spoil(monkeypatch, "sum", lambda a, *_: a.shape[-1] > 140_000 or not only_whole)
    part = spot_checked(long_dot, count=1, order=order).mismatches[0].part
    assert (part == "from partial totals") == only_whole


def test_what_is_skipped_is_said(numpy_backend):
    report = spot_checked(
        lambda be: (long_dot(be, 300_000), be.max(be.zeros((300_000,)))), 1, 0, "pairwise"
    )
    assert report.total == Coverage(calls=2, calls_skipped=2, elements=2, arithmetic=600_000)
    assert any(line.startswith("skipped: 2 calls") for line in report.lines())


def test_samples_are_distinct_even_and_fixed_by_the_seed():
    samples = [Sampler(seed, "a call").sample(3, 10) for seed in range(1000)]
    assert all(len(set(sample)) == 3 for sample in samples)
    assert all(240 < count < 360 for count in np.bincount(np.ravel(samples), minlength=10))
    assert Sampler(7, "a call").sample(3, 10**12) == [262436095370, 487667871715, 633379021310]


def test_the_seed_chooses_the_elements(numpy_backend, monkeypatch):
    spoil(monkeypatch, "matmul")
    first, again, other = (spot_checked(several_products, 3, seed) for seed in (1, 1, 2))
    assert first == again != other
    assert first.mismatches != other.mismatches


def test_backends_are_checked_alike(fast_backend):
    run = run_of(lambda: TRAIN.run(replace(TINY, steps=1), {"text": TEXT}))

    def coverage():
        checker = SpotChecker(SpotPlan(1, 5))
        checker.checking(run)(lambda computed: None)
        return checker.report

    with use_backend("reference"):
        expected = coverage()
    found = coverage()
    assert found.total == expected.total
    if fast_backend == "native":  # whose fused kernels are compared with their steps besides
        rows = found.coverage.pop("rows")
        assert rows.elements_checked == rows.elements > 0
    assert found == expected


def test_the_reports_of_step_ranges_merge_into_that_of_the_whole(numpy_backend, monkeypatch):
    def report(first, last):
        def run(on_step):
            for call in islice(CALLS.values(), first - 1, last):
                call(current_backend())
                on_step(Computed([]))

        checker = SpotChecker(SpotPlan(2, 9), first_step=first)
        checker.checking(run)(lambda computed: None)
        return pickle.loads(pickle.dumps(checker.report))

    spoil(monkeypatch, "sum")
    merged = report(4, 9)
    merged.merge(report(1, 3))
    assert merged == report(1, 9)
    assert {mismatch.step for mismatch in merged.mismatches} >= {3, 4}
