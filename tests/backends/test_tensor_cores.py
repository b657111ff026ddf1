"""The order `mma:CHIP:FORMAT` on every backend, against `softfloat.mma` on each row and column."""

from dataclasses import replace

import numpy as np
import pytest

import exactgrad as eg
from exactgrad import softfloat as sf
from exactgrad.backends.orders import find_order
from exactgrad.backends.threads import using_threads
from exactgrad.recipes.training import TRAIN
from exactgrad.softfloat.tensor_cores import CHIPS, find_core, formats_of
from support import floats, layouts
from support.floats import assert_same_bits, from_bits
from support.goldens import TEXT, TINY, second_opinion
from support.orders import ZERO, primitive

PAIRS = [(chip, name) for chip, row in CHIPS.items() for name in formats_of(row)]
# Chips that share a core need one test.
DISTINCT = list({(find_core(*pair), pair[1]): pair for pair in reversed(PAIRS)}.values())


def binades(low, high):
    return lambda rng, shape: floats.in_binades(rng, shape, low, high)


DRAWS = [
    *(floats.moderate, floats.awkward, floats.zeros),
    *(binades(*ends) for ends in [(-26, 4), (-78, -62), (-56, -46), (50, 58), (61, 64)]),
]


def restated(chip, format, a, b, live=True):
    with eg.use_backend("numpy"):
        a, b = (eg.round_to(x, format).numpy() for x in (a, b))
    both = [np.where(live, x, ZERO).view(np.uint32) for x in (a[..., None, :], b.T)]
    a, b = np.broadcast_arrays(*both)
    shape = a.shape[:-1]
    totals = [sf.mma(a[i].tolist(), b[i].tolist(), 0, chip, format) for i in np.ndindex(shape)]
    return from_bits(totals).reshape(shape)


@pytest.mark.parametrize(("chip", "format"), DISTINCT)
def test_matrix_products(fast_backend, chip, format):
    check_products(chip, format)


@pytest.mark.parametrize("pair", [("a100", "bfloat16"), ("b200", "fp8_e5m2")])
def test_the_references_matrix_products(pair):
    with eg.use_backend("reference"):
        check_products(*pair)


def check_products(chip, format):
    rng = np.random.default_rng(1)
    for draw in DRAWS:
        m, k, n = layouts.pick(rng, [(2, 38, 1), (1, 70, 1), (3, 6, 2), (1, 18, 3)])
        a, b = draw(rng, (2, m, k)), layouts.laid_out(rng, draw(rng, (k, n)))
        start = layouts.pick(rng, [None, None, draw(rng, (m, n))])
        live = layouts.pick(rng, [None, layouts.periodic_spans(rng, m, k)])
        wanted = layouts.pick(rng, [None, None, layouts.any_spans(rng, m, n)])
        y = restated(chip, format, a, b, True if live is None else live.mask(k)[:, None])
        with np.errstate(all="ignore"):
            y = y if start is None else start + y
        y = y if wanted is None else np.where(wanted.mask(n), y, ZERO)
        found = primitive(f"mma:{chip}:{format}", "matmul", a, b, start, terms=live, wanted=wanted)
        assert_same_bits(found, y)


@pytest.mark.parametrize("order", ["mma:h100:bfloat16", "mma:b200:fp8_e4m3"])
@pytest.mark.parametrize(("m", "k", "n"), [(2, 0, 3), (0, 3, 2), (2, 3, 0)])
def test_empty_products(backend, order, m, k, n):
    found = primitive(order, "matmul", np.ones((m, k), np.float32), np.ones((k, n), np.float32))
    assert_same_bits(found, np.zeros((m, n), np.float32))


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_block_needs_33_bits(backend, sign):
    a, b = (
        np.full((1, 32), sign * (2 - 2**-10), np.float32),
        np.full((32, 1), 2 - 2**-10, np.float32),
    )
    a[0, :16] /= 64
    found = primitive("mma:h100:binary16", "matmul", a, b)
    right = restated("h100", "binary16", a, b)
    assert_same_bits(found, right)
    assert abs(right.item()) > 64


@pytest.mark.parametrize("order", ["mma:h100:bfloat16", "mma:ada:fp8_e5m2"])
def test_ragged_tiles_threads_and_a_few_doubts(fast_backend, order):
    rng = np.random.default_rng(2)
    a, b = floats.moderate(rng, (2, 1, 37, 531)), floats.moderate(rng, (2, 531, 35))
    a[0, 0, 5, 300], a[1, 0, 36], b[1, 7, 33] = np.inf, 2.0**-120, np.nan
    with using_threads(3):
        found = primitive(order, "matmul", a, b)
    with eg.use_backend("numpy"):
        assert_same_bits(found, primitive(order, "matmul", a, b))


def test_other_sums_are_under_runs(backend):
    a, b = floats.moderate(np.random.default_rng(3), (2, 300))
    for name, operands in (("sum", [a]), ("dot", [a, b])):
        found = primitive("mma:a100:tf32", name, *operands)
        assert_same_bits(found, primitive("runs", name, *operands))


def test_the_backward_pass_is_the_chips_too(backend):
    rng = np.random.default_rng(4)
    a, b, g = (floats.moderate(rng, shape) for shape in ((3, 9), (9, 10), (3, 10)))
    x, w = eg.tensor(a, requires_grad=True), eg.tensor(b, requires_grad=True)
    with eg.use_order("mma:a100:bfloat16"):
        loss = ((x @ w) * g).sum()
    loss.backward()
    assert_same_bits(x.grad, restated("a100", "bfloat16", g, b.T))
    assert_same_bits(w.grad, restated("a100", "bfloat16", a.T, g))


def whole_run(order):
    with eg.use_order(order):
        steps = TRAIN.run(replace(TINY, steps=2, width=20, hidden=18), {"text": TEXT})
        return [x.bits().tobytes() for step in steps for x in (step.loss, *step.gradients.values())]


@pytest.mark.parametrize("chip", CHIPS)
def test_native_and_numpy_agree_on_a_training_run(chip):
    order, runs = f"mma:{chip}:binary16", []
    for name in {"numpy", second_opinion()}:
        with eg.use_backend(name):
            runs.append(whole_run(order))
    assert runs[0] == runs[1]


def test_a_name_may_be_spelt_loosely():
    assert find_order(" MMA : H100 : BF16").name == "mma:h100:bfloat16"


@pytest.mark.parametrize("name", ["mma", "mma:h300", "mma:v100:bf16", "mma:a2:e4m3", "mma:a2:x:y"])
def test_a_missing_pair_lists_those_that_exist(name):
    with pytest.raises(eg.ArgumentError, match="v100 with binary16; a100, a2 with binary16, bfl"):
        find_order(name)


def test_only_the_bridge_can_leave_the_format_out():
    with eg.use_order("mma:h100"), pytest.raises(eg.ArgumentError, match="needs a format"):
        eg.ones((2, 2)) @ eg.ones((2, 2))
