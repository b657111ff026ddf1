"""`reveal` against trees that are written out here from the orders' definitions."""

from dataclasses import replace
from functools import reduce

import numpy as np
import pytest

from exactgrad.reveal import inference, report
from exactgrad.reveal.blackbox import BlackBox, opened
from exactgrad.reveal.inference import Confirmed, Unconfirmed, reveal
from support import black_boxes

BOXES = black_boxes.__file__


def revealed(target, n, order=None):
    with opened(target if "." in target else f"{BOXES}:{target}", n, order) as box:
        return reveal(box)


def tree(model):
    nodes = list(range(model.n))
    for operands in model.additions:
        nodes.append(frozenset(nodes[x] for x in operands))
    return nodes[-1]


def chain(items):
    return reduce(lambda a, b: frozenset((a, b)), items)


def neighbours(items):
    pairs = [chain(items[i : i + 2]) for i in range(0, len(items), 2)]
    return neighbours(pairs) if pairs[1:] else pairs[0]


def halves(items):
    half = len(items) // 2
    return halves([chain(items[i::half]) for i in range(half)]) if half else items[0]


def slots(n, width):
    return [chain(range(i, n, width)) for i in range(width)]


def numpy_tree(terms):
    if len(terms) > 128:
        half = len(terms) // 16 * 8
        return chain([numpy_tree(terms[:half]), numpy_tree(terms[half:])])
    body = len(terms) // 8 * 8
    return chain([neighbours([chain(terms[i:body:8]) for i in range(8)]), *terms[body:]])


OURS = {
    "runs": (300, chain([chain(range(256)), chain(range(256, 300))])),
    "sequential": (260, chain(range(260))),
    "pairwise": (37, neighbours(range(37))),
    "lanes:8": (37, chain([halves(slots(32, 8)), *range(32, 37)])),
    "warp:8": (37, halves(slots(37, 8))),
    "strided:5": (37, chain(slots(37, 5))),
    "exact": (37, frozenset(range(37))),
}


@pytest.mark.parametrize("order", OURS)
def test_our_own_orders_are_recovered_and_named(order):
    n, expected = OURS[order]
    found = revealed("exactgrad.sum", n, order)
    assert found.orders == [order]
    assert tree(found.model) == expected
    assert set(found.model.widths) == {24}


@pytest.mark.parametrize(("order", "fused"), [("lanes:8", []), ("lanes:8:fma", [*range(8, 32)])])
def test_fused_lanes_are_told_from_their_tail(order, fused):
    found = revealed("exactgrad.matmul", 37, order)
    assert found.orders == [order]
    assert tree(found.model) == OURS["lanes:8"][1]
    assert report.as_data(found.model)["fused"] == fused


@pytest.mark.parametrize("n", [100, 300])
def test_numpy_sum_is_the_tree_of_its_source(n):
    found = revealed("numpy.sum", n)
    assert tree(found.model) == numpy_tree(range(n))
    assert found.orders == []


@pytest.mark.parametrize("n", [3, 77, 203])
def test_the_model_of_numpy_dot_predicts_fresh_inputs(n):
    with opened("numpy.dot", n) as box:
        model = reveal(box).model
        for a, b in np.random.RandomState(n).randn(20, 2, n).astype(np.float32):
            assert model.replay((a, b)) == box((a, b))


@pytest.mark.parametrize(
    ("target", "n", "expected"),
    [
        ("in_double", 20, ("binary32", "binary64", "binary32")),
        ("in_half", 20, ("binary16", "binary16", "binary16")),
        ("half_round_single", 20, ("binary16", "binary32", "binary16")),
        ("in_bfloat16", 12, ("bfloat16", "bfloat16", "bfloat16")),
        ("overwriting", 20, ("binary32", "binary32", "binary32")),
        ("math.fsum", 20, ("binary32", "exact", "binary64")),
        ("rounded_fsum", 20, ("binary32", "exact, then rounded to binary64", "binary32")),
        (
            "blocks_in_double",
            20,
            ("binary32", "binary32 for 16 additions, binary64 for 3", "binary32"),
        ),
        ("dot_in_double", 20, ("binary32", "not rounded", "binary64", "binary64")),
        ("exact_dot", 9, ("binary32", "not rounded", "exact", "binary64")),
        ("narrow_factors", 20, ("bfloat16", "not rounded", "binary32", "binary32")),
        ("narrow_products", 20, ("binary32", "rounded to bfloat16", "binary32", "binary32")),
    ],
)
def test_widths(target, n, expected):
    assert tuple(report.summary(revealed(target, n).model).values()) == expected


def test_a_chain_too_long_for_its_accumulator_to_count():
    found = revealed("in_half", 2100)
    assert report.draw(found.model) == ["x0 + x1 + … + x2099"]


def test_fused_lanes_with_a_tail_in_binary64():
    model = revealed("sdot", 15).model
    assert tree(model) == chain([*slots(12, 4), 12, 13, 14])
    assert report.as_data(model)["fused"] == list(range(4, 12))
    assert report.accumulators(model) == {"binary32": 11, "binary64": 3}


@pytest.mark.parametrize("target", ["one_swap", "one_fused"])
def test_a_near_miss_is_no_match_even_if_no_random_input_shows_it(target, monkeypatch):
    def ones(box, scale):
        return [(np.ones(box.n, np.float32),) * (1 + box.is_dot)]

    monkeypatch.setattr(inference, "_trials", ones)
    assert revealed(target, 9).orders == []


def test_only_the_tail_is_fused():
    found = revealed("fused_tail", 10)
    assert report.as_data(found.model)["fused"] == [8, 9]
    assert found.orders == []


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        ("kahan", "compensated"),
        ("neumaier", "suggest an exact sum"),
        ("neumaier_in_double", "suggest an exact sum"),
        ("ascending", "depend on the data"),
        ("by_magnitude", "depend on the data"),
        ("shuffled", "not deterministic"),
        ("truncating", "no fixed tree"),
        ("whole_numbers", "not a floating-point sum"),
        ("numpy.mean", "not a sum"),
        ("numpy.prod", "not a sum"),
    ],
)
def test_what_has_no_model_is_not_confirmed(target, reason):
    found = revealed(target, 24)
    assert isinstance(found, Unconfirmed)
    assert reason in found.reason


def test_the_replay_refuses_a_model_with_one_wrong_width(monkeypatch):
    measure = inference._WidthProbe.model

    def spoiled(*args):
        model = measure(*args)
        return replace(model, widths=[*model.widths[:-5], 53, *model.widths[-4:]])

    monkeypatch.setattr(inference._WidthProbe, "model", spoiled)
    assert "suggest a tree" in revealed("numpy.sum", 30).reason


def random_tree(n):
    random, nodes, pairs = np.random.RandomState(n), list(range(n)), []
    while nodes[1:]:
        pairs.append([nodes.pop(random.randint(len(nodes))) for _ in range(2)])
        nodes.append(n + len(pairs) - 1)

    def total(x, plus=lambda a, b: a + b):
        values = list(x)
        for a, b in pairs:
            values.append(plus(values[a], values[b]))
        return values[-1]

    return BlackBox(lambda x: float(total(x)), False, n), total(
        range(n), lambda *pair: frozenset(pair)
    )


@pytest.mark.parametrize("n", [3, 4, 7, 30, 250])
def test_any_tree_is_recovered(n):
    box, expected = random_tree(n)
    found = reveal(box)
    assert isinstance(found, Confirmed)
    assert tree(found.model) == expected
    lines = report.draw(found.model)
    assert lines[-1].startswith("… and more") == (n == 250)
    assert len(lines) <= report.MAX_LINES


def test_fused_runs_are_named():
    assert revealed("exactgrad.matmul", 9, "runs:fma").orders == ["runs:fma", "lanes:1:fma"]
