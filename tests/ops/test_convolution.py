"""A convolution in chunks has the bits of the nodes that goldens pin, and needs less memory."""

import tracemalloc

import numpy as np
import pytest

import exactgrad as eg
from exactgrad.arith import convolution as arith
from exactgrad.observers import Observer, observe
from exactgrad.ops import convolution as ops
from support.floats import assert_same_bits, awkward, moderate, tiny

SETTINGS = [
    ((3, 4, 7, 6), (6, 4, 3, 3), {"padding": 1}),
    ((2, 6, 9, 8), (4, 3, 2, 3), {"stride": (2, 1), "dilation": (1, 2), "groups": 2}),
    ((3, 8, 8), (3, 1, 4, 2), {"padding": "same", "groups": 3}),
    ((5, 33, 9, 9), (2, 33, 3, 3), {"stride": 3, "padding": (4, 0)}),
]


def results(arrays, options):
    """x and the filters already have a gradient when the convolution's rule runs."""
    x, w = leaves = [eg.tensor(array, requires_grad=True) for array in arrays[:2]]
    y = eg.conv2d(x, w, **options)
    ((y * arrays[2](y.shape)).sum() + (x * x).sum() + (w * w).sum()).backward()
    first = [y.numpy(), *(leaf.grad.numpy() for leaf in leaves)]
    x.grad = w.grad = None
    eg.conv2d(x, w, **options).backward(arrays[2](y.shape))
    return [*first, x.grad.numpy(), w.grad.numpy()]


@pytest.mark.parametrize("order", ["runs", "runs:fma"])
@pytest.mark.parametrize("chunk", [1, 1 << 18])
def test_chunks_change_no_bit(fast_backend, monkeypatch, order, chunk):
    monkeypatch.setattr(ops, "_MANY_PATCHES", 0)
    for name in ("_CHUNK", "_LEAST_COLUMNS", "_LEAST_CHANNELS"):
        monkeypatch.setattr(arith, name, chunk)
    for (*shapes, options), draw in zip(SETTINGS, [moderate, tiny, awkward, moderate], strict=True):

        def values(shape, draw=draw):
            return draw(np.random.default_rng(shape), shape)

        arrays = [*map(values, shapes), values]
        with eg.use_order(order):
            found = results(arrays, options)
            with observe(Observer()):
                for chunked, whole in zip(found, results(arrays, options), strict=True):
                    assert_same_bits(chunked, whole)


def test_the_patches_are_never_all_in_memory():
    x, w = (eg.ones(shape, requires_grad=True) for shape in [(16, 32, 32, 32), (2, 32, 7, 7)])
    tracemalloc.start()
    try:
        eg.conv2d(x, w, padding=3).sum().backward()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 49 * 4 * x.numel() / 2
