"""Attention's blocks and padding change no bit, and its memory does not grow with T²."""

import gc
import tracemalloc

import numpy as np
import pytest

import exactgrad as eg
from exactgrad.arith import attention
from exactgrad.backends.spans import causal_columns, causal_rows
from support.floats import assert_same_bits, in_binades


def values(*shape, seed=0):
    return in_binades(np.random.default_rng([seed, *shape]), shape, -3, 1)


def value_and_gradients(operands, g, **settings):
    """Each gradient already holds something when attention's rule runs. Equal operands are one."""
    leaves = {id(x): eg.tensor(x, requires_grad=True) for x in operands}
    y = eg.attention(*(leaves[id(x)] for x in operands), **settings)
    loss = (y * g).sum()
    for leaf in leaves.values():
        loss = loss + (leaf * 0.3).sum()
    loss.backward()
    return [y.numpy(), *(leaf.grad.numpy() for leaf in leaves.values())]


def one_block(repeats, queries, keys, causal, may_split):
    spans = (causal_rows(queries, keys, repeats), causal_columns(queries, keys))
    return [attention.Block(slice(0, None), keys, *(spans if causal else (None, None)))]


@pytest.mark.parametrize("order", ["runs", "sequential"])
@pytest.mark.parametrize(
    ("repeats", "queries", "keys", "causal"),
    [(3, 300, 300, True), (2, 257, 600, True), (1, 600, 40, True), (2, 300, 70, False),
     (4, 1, 300, True), (260, 257, 2, False)],
)  # fmt: skip
def test_blocks_give_the_bits_of_the_whole(
    fast_backend, monkeypatch, order, repeats, queries, keys, causal
):
    q, g = (values(1, repeats, queries, 3, seed=seed) for seed in (1, 2))
    operands = [q, values(1, 1, keys, 3), values(1, 1, keys, 3, seed=3)]
    with eg.use_order(order):
        in_blocks = value_and_gradients(operands, g, causal=causal)
        monkeypatch.setattr(attention, "_blocks", one_block)
        for pair in zip(in_blocks, value_and_gradients(operands, g, causal=causal), strict=True):
            assert_same_bits(*pair)


def test_one_tensor_in_three_places_is_served_in_order(fast_backend, monkeypatch):
    x, g = values(1, 2, 300, 3), values(1, 2, 300, 3, seed=1)
    in_blocks = value_and_gradients([x, x, x], g)
    monkeypatch.setattr(attention, "_blocks", one_block)
    assert_same_bits(in_blocks[1], value_and_gradients([x, x, x], g)[1])


@pytest.mark.parametrize("causal", [True, False])
def test_a_padded_sequence_is_computed_as_if_alone(backend, causal):
    length = 7 if backend == "reference" else 300
    at = np.arange(length)
    mask = np.stack([at >= 3, at < length - 2, at % 5 != 1, at < 0, at >= 0])
    q, g = (values(5, 2, length, 2, seed=seed) for seed in (1, 2))
    operands = [q, values(5, 1, length, 2), values(5, 1, length, 2, seed=3)]
    for x in operands:
        x.swapaxes(1, 2)[~mask] = np.nan
    padded = value_and_gradients(operands, g, causal=causal, mask=mask)
    for row, is_real in enumerate(mask):
        own = [x[row][None][:, :, is_real] for x in (*operands, g)]
        alone = value_and_gradients(own[:3], own[3], causal=causal)
        for whole, part, untouched in zip(padded, alone, (0, 0.3, 0.3, 0.3), strict=True):
            assert_same_bits(whole[row][:, is_real], part[0])
            assert (whole[row][:, ~is_real] == np.float32(untouched)).all()


@pytest.mark.parametrize(
    ("mask", "cause"),
    [([[1, 1]], r"shape \(1, 3\), not \(1, 2\)"), ([[0, -np.inf, 0]], "1 for a token")],
)
def test_a_bad_mask_is_refused(mask, cause):
    x = eg.ones(1, 1, 3, 2)
    with pytest.raises(eg.ArgumentError, match=cause):
        eg.attention(x, x, x, mask=mask)


@pytest.mark.parametrize("fast_backend", ["native"], indirect=True)
def test_no_square_matrix_is_ever_whole(fast_backend):
    length = 8192  # a dozen blocks of 256 rows are then well under one square
    gc.collect()
    q, k, v = (eg.tensor(values(length, 4, seed=seed), requires_grad=True) for seed in range(3))
    tracemalloc.start()
    try:
        eg.attention(q, k, v).sum().backward()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.6 * (4 * length * length)
