"""The reverse sweep: its order, what it frees, and what it refuses."""

import gc
import threading
import tracemalloc

import numpy as np
import pytest

import exactgrad as eg
from exactgrad.backends.backend import observe_calls
from exactgrad.observers import Label, Observer, inside_module, observe
from support.floats import assert_same_bits

B = 2**24


@pytest.fixture(autouse=True)
def _on_numpy():
    with eg.use_backend("numpy"):
        yield


def leaf(values):
    return eg.tensor(values, requires_grad=True)


def test_a_first_example(backend):
    with eg.use_backend(backend), eg.use_order("sequential"):
        w = leaf([[1, 2], [3, 4]])
        loss = eg.mse(eg.matvec(w, eg.tensor([1, 1])), eg.tensor([0, 0]))
        loss.backward()
    assert loss.item() == 29
    assert w.grad.numpy().tolist() == [[3, 3], [7, 7]]
    assert w.grad.bits().tolist() == [[0x40400000] * 2, [0x40E00000] * 2]


@pytest.mark.parametrize(("factors", "gradient"), [((1, B, -B), 1), ((-B, B, 1), 0)])
def test_the_newest_node_gives_its_gradient_first(factors, gradient):
    x = leaf(1)
    first, second, third = (x * factor for factor in factors)
    (second + (third + first)).backward()
    assert x.grad.item() == gradient


def test_a_gradient_starts_at_plus_zero():
    x, y = leaf([1]), leaf([1])
    x.backward([-0.0])
    (y * -0.0).backward()
    assert x.grad.bits() == y.grad.bits() == 0


def test_a_sweep_ends_before_its_gradient_joins_an_earlier_one():
    x = leaf(1)
    x.grad = 1
    (x * B + x * -B).backward()
    assert x.grad.item() == 1


def test_only_the_roots_ancestors_are_swept():
    x, unused = leaf(2), leaf(3)
    aside = x * unused * float("nan")
    (x * x).backward()
    assert (x.grad.item(), unused.grad, aside.grad) == (4, None, None)


def test_a_node_keeps_its_backend_and_order():
    b = leaf([1])
    with eg.use_backend("reference"), eg.use_order("sequential"):
        y = eg.zeros(512) + b
    used = []
    with observe_calls(lambda call: used.append(call.backend.name)):
        y.backward([B] + [1] * 511)
    assert b.grad.item() == B  # under `runs` the second run would add 256
    assert set(used) == {"reference"}


def test_one_graph_may_mix_backends(backend):
    def gradient(first):
        x = leaf([0.3, -1.7])
        with eg.use_backend(first):
            hidden = eg.tanh(x)
        (hidden * x).sum().backward()
        return x.grad

    with eg.use_backend(backend):
        assert_same_bits(gradient("reference"), gradient(backend))


def test_a_chain_of_100_000_operations_runs_backward_and_is_freed():
    x = y = leaf([1, 2])
    for _ in range(50_000):
        y = (y + 1).reshape(2)
    y.backward([3, 4])
    assert (y.tolist(), x.grad.tolist()) == ([50_001, 50_002], [3, 4])
    del y  # must not overflow the stack


def test_memory_stays_flat_without_the_cycle_collector(fast_backend):
    w, x, losses = eg.pattern_init((32, 32), 3, requires_grad=True), eg.ones(64, 32), []

    def held_after(steps):
        for _ in range(steps):
            losses.append(eg.mse(eg.tanh(x @ w), x))
            losses[-1].backward()
            w.copy_(w.detach() - 0.01 * w.grad).grad = None
            eg.relu(x @ w)  # a graph that is dropped with no sweep
        return tracemalloc.get_traced_memory()[0]

    held_after(1)
    gc.disable()
    tracemalloc.start()
    try:
        with eg.use_backend(fast_backend):
            early, late = held_after(20), held_after(100)
    finally:
        tracemalloc.stop()
        gc.enable()
    # A kept loss keeps its few nodes, but none of their arrays, of which one is 8192 bytes.
    assert (late - early) / 100 < 2000


def test_a_second_backward_is_refused_and_changes_nothing():
    x = leaf(3)
    square = x * x
    square.backward()
    for root in (square, square + x):
        with pytest.raises(eg.TapeError, match="retain_graph"):
            root.backward()
    assert x.grad.item() == 6


def test_a_retained_graph_runs_again():
    x = leaf(3)
    square = x * x
    square.retain_grad()
    loss = square * 2
    loss.backward(retain_graph=True)
    loss.backward()
    assert (x.grad.item(), square.grad.item()) == (24, 4)


def test_an_update_before_backward_does_not_reach_the_graph():
    w = leaf([3])
    loss = w * w
    with eg.no_grad():
        w -= 1
    loss.backward()
    assert (w.tolist(), w.grad.tolist()) == ([2], [6])


def test_ids_and_masks_may_be_reused_before_backward():
    w, ids, mask = leaf([[1, 2], [3, 4]]), np.array([0, 0]), np.array([True, False])
    picked = eg.embedding(w, ids) + w[ids] + eg.where(mask, w, 0)
    ids[:], mask[:] = 1, False
    picked.sum().backward()
    assert w.grad.tolist() == [[5, 4], [1, 0]]


def test_no_grad_holds_for_one_block_in_one_thread():
    x, elsewhere = leaf(1), []

    def add_elsewhere():
        with eg.use_backend("numpy"):
            elsewhere.append(x + 1)

    with eg.no_grad():
        thread = threading.Thread(target=add_elsewhere)
        thread.start()
        thread.join()
        inside = x + 1
    assert [y.requires_grad for y in (inside, *elsewhere, x + 1)] == [False, True, True]
    assert not eg.no_grad()(eg.neg)(x).requires_grad
    with pytest.raises(eg.TapeError, match="requires_grad"):
        inside.backward()


def test_an_observer_sees_each_node_both_ways():
    seen = []

    class Log(Observer):
        def forward(self, op, operands, value, node):
            seen.append((op, str(node.label), float(value)))

        def backward(self, node, gradients):
            seen.append((node.op, [float(gradient) for gradient in gradients]))

        def swept(self, value, leaves):
            seen.append((float(value), [float(gradient) for _, gradient in leaves]))

    a, b = leaf(2), leaf(5)
    with observe(Log()), inside_module(Label("inner", Label("outer"))):
        (-(a * b)).backward()
    assert seen == [
        ("mul", "outer.inner", 10),
        ("neg", "outer.inner", -10),
        ("neg", [-1]),
        ("mul", [-5, -2]),
        (-10, [-5, -2]),
    ]


@pytest.mark.parametrize("last", [-0.0, 0.0, -1e-45])
def test_a_large_starting_gradient_loses_its_minus_zero_too(fast_backend, last):
    x, g = eg.zeros(1 << 15, requires_grad=True), np.full(1 << 15, -2, np.float32)
    g[-1] = last
    x.reshape(-1).backward(eg.tensor(g))
    assert x.grad.bits()[-2:].tolist() == [0xC0000000, 0x80000001 if last else 0]
