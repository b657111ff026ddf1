"""What only the CUDA backend has: arrays of its own, grids, and two sizes of tile."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ctypes import memmove
from functools import cache
from importlib import import_module
from threading import Barrier, BrokenBarrierError
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, basic_indices
from hypothesis.strategies import data

import exactgrad as eg
from exactgrad.backends.cuda import CudaKernels, driver, launch, selftest
from exactgrad.backends.cuda.arrays import DeviceArray
from exactgrad.backends.cuda.driver import Buffer
from exactgrad.backends.numpy import NumpyKernels
from exactgrad.backends.selection import current_backend
from exactgrad.backends.spans import Spans, causal_rows
from exactgrad.backends.trace import trace
from support.floats import assert_same_bits, moderate
from support.layouts import laid_out, rngs
from support.seam import assert_agrees


@pytest.fixture
def cuda(fast_backend):
    return current_backend()


def on_cuda(test):
    return pytest.mark.parametrize("fast_backend", ["cuda"], indirect=True)(test)


def values(*shape):
    return moderate(np.random.default_rng(shape), shape)


@on_cuda
@given(rngs, array_shapes(min_dims=0, max_dims=6, min_side=0, max_side=4), data())
def test_views_are_numpys(cuda, rng, shape, draws):
    host = laid_out(rng, moderate(rng, shape))
    index = draws.draw(basic_indices(shape, allow_newaxis=True))
    host, device = host[index], DeviceArray.holding(host)[index]
    assert_same_bits(device, host)
    axes = rng.permutation(np.ndim(host)).tolist()
    sizes = [*rng.permutation(np.shape(host)).tolist(), 1]
    assert_same_bits(device.transpose(axes).reshape(sizes), host.transpose(axes).reshape(sizes))


@on_cuda
@pytest.mark.parametrize(("numerics", "flags"), [(1, []), (2, [[0] * 8, [0]])])
def test_tensors_stay_on_the_device(cuda, monkeypatch, numerics, flags):
    """Only the flags of hard rows come back: the norm's eight, and the loss's one."""
    x, w = eg.tensor(values(8, 8)), eg.tensor(values(8, 8), requires_grad=True)
    read, download = [], driver.download

    def noting(address, host):
        download(address, host)
        read.append(host.ravel().tolist())

    with eg.use_numerics(numerics):
        eg.mse(eg.rmsnorm(x @ w), x).backward()
        monkeypatch.setattr(driver, "upload", lambda *_: pytest.fail("an array crossed over"))
        monkeypatch.setattr(driver, "download", noting)
        eg.mse(eg.rmsnorm(x @ w), x).backward()
    assert read == flags


@on_cuda
def test_more_rows_than_a_grids_second_dimension_holds(cuda):
    x = values(70_001, 3)
    for primitive in ("sum", "max", "argmax", "argsort"):
        assert_agrees("numpy", primitive, x)
    assert_agrees("numpy", "matmul", x, values(3, 2))


@on_cuda
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("order", ["runs", "sequential"])
def test_the_large_tile(cuda, order, masked):
    a, b = values(16, 131, 267), values(133, 267).T
    spans = {"terms": causal_rows(131, 267), "wanted": causal_rows(131, 133)} if masked else {}
    with eg.use_order(order):
        assert_agrees("numpy", "matmul", a, b, values(131, 133), **spans)
        assert_agrees("numpy", "matmul", b.T, a.swapaxes(-1, -2).copy())


@on_cuda
def test_offsets_past_32_bits(cuda, request, tmp_path, monkeypatch):
    """Two rows that lie 2³² elements apart; the memory between them is never touched."""
    host, gap = values(2, 40), 4 * 2**32 + 4096
    if request.config.getoption("cuda") == "shim":  # whose own memory is filled beforehand
        room = np.memmap(tmp_path / "sparse", np.uint8, "w+", shape=gap + 160)
        buffer = SimpleNamespace(address=room.ctypes.data)
        monkeypatch.setattr(driver, "upload", lambda to, x: memmove(to, x.ctypes.data, x.nbytes))
    else:
        try:
            buffer = Buffer(gap + 160)
        except eg.BackendError:
            pytest.skip("needs a device with over 16 GiB")
    far = DeviceArray(buffer, host.shape, (gap, 4))
    for row in range(2):
        driver.upload(far[row].address, host[row])
    with eg.use_backend("numpy"):
        plain = current_backend()
    for compute in (
        lambda be, x: be.map(lambda x: x + x, x),
        lambda be, x: be.scan(lambda h, x: h + x, x),
        lambda be, x: be.concat([be.sum(x), be.sum(x.swapaxes(0, 1)), be.max(x)], 0),
        lambda be, x: be.matmul(x, x.swapaxes(0, 1)),
        lambda be, x: be.matmul(x.swapaxes(0, 1), x),
        lambda be, x: be.take(x, np.array([1, 0])),
    ):
        assert_same_bits(compute(cuda, far), compute(plain, host))


def in_two_threads(work):
    with ThreadPoolExecutor(2) as threads:
        return [each.result() for each in [threads.submit(work) for _ in range(2)]]


def meeting(function):
    """Holds each call until another thread makes one too, if another can."""
    both = Barrier(2, timeout=0.5)

    def call(*arguments):
        with suppress(BrokenBarrierError):
            both.wait()
        return function(*arguments)

    return call


@on_cuda
def test_arrays_cross_threads_whatever_their_streams(cuda):
    """A new thread for each product, with a stream of its own, which it keeps."""
    cupy = import_module("cupy")

    def step(x):
        stream = cupy.cuda.Stream(non_blocking=True)
        stream.use()
        with eg.use_backend("cuda"):
            y = x @ w
        assert cupy.cuda.get_current_stream() is stream
        return y

    x = expected = eg.tensor(values(40, 40))
    w = eg.tensor(values(40, 40, 1)[..., 0] / 64)
    for _ in range(3):
        with ThreadPoolExecutor(1) as thread:
            x = thread.submit(step, x).result()
        with eg.use_backend("numpy"):
            expected = expected @ w
    assert_same_bits(x.numpy(), expected.numpy())


@on_cuda
def test_threads_that_bring_one_mask_at_once_share_its_memory(cuda, monkeypatch):
    spans = Spans(np.zeros(2, np.int64), np.ones(2, np.int64), 2)
    monkeypatch.setattr(driver, "upload", meeting(driver.upload))
    assert in_two_threads(lambda: launch.span_words(spans)) == [launch.span_words(spans)] * 2


@on_cuda
def test_threads_that_start_at_once_open_one_device(cuda, monkeypatch):
    monkeypatch.setattr(driver, "_open", cache(meeting(driver._open.__wrapped__)))
    first, second = in_two_threads(driver._session)
    assert first is second


class _Minimizing(NumpyKernels):
    def map(self, formula, operands, *rest):
        is_choice = any(step.op == "lt" for step in trace(formula, len(operands)).instructions)
        ys = super().map(formula, operands, *rest)
        return [np.where(y == 0, np.copysign(y, operands[0]), y) for y in ys] if is_choice else ys


class _Flushing(NumpyKernels):
    def map(self, *arguments):
        return tuple(y * (abs(y) >= 2.0**-126) for y in super().map(*arguments))


class _Fusing(NumpyKernels):
    def matmul(self, a, b, *_):
        return (a.astype(np.float64) @ b).astype(np.float32)


@pytest.mark.parametrize(
    ("faulty", "what"), [(_Flushing, "subnormals"), (_Fusing, "unfused"), (_Minimizing, "zeros")]
)
def test_the_self_test_refuses_a_faulty_device(faulty, what):
    selftest.check(NumpyKernels())
    with pytest.raises(eg.BackendError, match=f"failed its self-test of .*{what}"):
        selftest.check(faulty())


@on_cuda
def test_the_self_test_runs_before_first_use(cuda, monkeypatch):
    monkeypatch.setattr(CudaKernels, "sum", lambda self, a, *_: a[..., 0])
    with pytest.raises(eg.BackendError, match="self-test"):
        CudaKernels()
