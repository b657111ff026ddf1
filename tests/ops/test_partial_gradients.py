"""Gradients of some operands only, and of many small parts of one."""

from itertools import product

import numpy as np
import pytest

import exactgrad as eg
from exactgrad import ops
from exactgrad.backends.numpy import NumpyKernels
from support import floats
from support.calls import SHORT_CALLS, each
from support.floats import assert_same_bits


@pytest.mark.parametrize(**each([call for call in SHORT_CALLS if len(call.shapes) > 1]))
def test_each_subset_of_operands_gets_the_same_gradients(call):
    rng = np.random.default_rng(0)
    values = [floats.in_binades(rng, shape, -3, 2) for shape in call.shapes]

    def gradients(wanted):
        leaves = [eg.tensor(x, requires_grad=w) for x, w in zip(values, wanted, strict=True)]
        with eg.use_backend("numpy"):
            call.function(ops, *leaves).sum().backward()
        return [leaf.grad for leaf in leaves]

    expected = gradients([True] * len(values))
    for wanted in filter(any, product([False, True], repeat=len(values))):
        for is_wanted, found, right in zip(wanted, gradients(wanted), expected, strict=True):
            if is_wanted:
                assert_same_bits(found, right)
            else:
                assert found is None


KEYS = [1, np.s_[2, 1], np.s_[::-9, None, 1:], np.s_[[1, 1, 2]], np.s_[[2, 2], [1, 1]], np.s_[:0]]


@pytest.mark.parametrize("draw", [floats.awkward, floats.special, floats.zeros, floats.tiny])
@pytest.mark.parametrize("repeats", [1, 3, 12])
def test_many_picks_are_added_one_at_a_time(backend, draw, repeats):
    rng, keys = np.random.default_rng(repeats), [*KEYS, "rows"] * repeats
    w = eg.tensor(np.ones((40, 3), np.float32), requires_grad=True)
    parts = [eg.embedding(w, [2, 1, 2]) if key == "rows" else w[key] for key in keys]
    seeds = [np.asarray(draw(rng, (part.numel(),))).reshape(part.shape) for part in parts]
    eg.concat([part.reshape(part.numel()) for part in parts]).backward(
        np.concatenate([seed.ravel() for seed in seeds])
    )
    expected, every = np.zeros(120, np.float32), np.arange(120).reshape(40, 3)
    with np.errstate(all="ignore"):
        for key, seed in zip(keys[::-1], seeds[::-1], strict=True):
            np.add.at(expected, every[[2, 1, 2] if key == "rows" else key], seed)
    assert_same_bits(w.grad, expected.reshape(40, 3))


@pytest.mark.parametrize(
    "pick",
    [lambda w, i: w[i], lambda w, i: w[i : i + 2, 1], lambda w, i: w[[i]], eg.embedding],
    ids=["row", "slice", "list", "embedding"],
)
def test_a_loop_over_rows_does_not_copy_the_gradient_for_each(pick, monkeypatch):
    copied = []
    for name in ("put", "scatter_add"):

        def counting(self, base, *args, kernel=getattr(NumpyKernels, name)):  # noqa: B008
            copied.append(base.size)
            return kernel(self, base, *args)

        monkeypatch.setattr(NumpyKernels, name, counting)
    w = eg.tensor(np.ones((100, 4), np.float32), requires_grad=True)
    with eg.use_backend("numpy"):
        eg.concat([pick(w, i) for i in range(100)]).sum().backward()
    assert copied == [w.numel()]
