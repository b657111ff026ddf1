"""What PyTorch runs itself depends on neither threads, nor the processor, nor stale memory."""

import math
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest
import torch

import exactgrad as eg
from exactgrad.backends.threads import using_threads
from exactgrad.torch import exact
from support.cpu_modes import MODES, cpu_mode
from support.torch_cases import bits, normal

aten = torch.ops.aten
INF, NAN = math.inf, math.nan


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    with using_threads(1):  # or PyTorch's would get no work
        yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    "write",
    [
        lambda y, x: y[:, :-1].copy_(x[:, 1:]),
        lambda y, x: y[:, 1:].copy_(x[:, :-1]),
        lambda y, x: y[:, 1:].add_(x[:, :-1]),
        lambda y, x: y[:, 1:].bitwise_xor_(x[:, :-1]),
        lambda y, x: torch.neg(x[1:, 1:].T, out=y[:-1, :-1]),
        lambda y, x: torch.cumsum(x[:, :-1], 1, out=y[:, 1:]),
        lambda y, x: y[:, 1:].index_copy_(0, torch.arange(401).flip(0), x[:, :-1]),
        lambda y, x: y.masked_scatter_(torch.arange(401) % 2 == 1, x),
        lambda y, x: y[1:].copy_(torch.from_numpy(x.numpy()[:-1])),
    ],
)
def test_an_operand_is_read_before_its_memory_is_written(write, threads):
    x = torch.arange(401 * 401).view(401, 401)
    write(wanted := x.clone(), x)
    with exact():
        write(x, x)
    assert torch.equal(x, wanted)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x[1:].copy_(x[:-1]),
        lambda x: x[1:].add_(x[:-1]),
        lambda x: x.index_copy_(0, x, x),
        lambda x: x[:1].expand(4).copy_(torch.arange(4)),
    ],
)
def test_an_overlap_that_pytorch_refuses_stays_refused(write):
    with exact(), pytest.raises(RuntimeError, match=r"refers? to a single memory location"):
        write(torch.arange(4))


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.unfold(0, 3, 1).copy_(torch.ones(4, 3)),
        lambda x: x.unfold(0, 3, 1).add_(1),
        lambda x: x.unfold(0, 3, 1).uniform_(),
        lambda x: x.as_strided_scatter(torch.ones(4, 3), (4, 3), (1, 1)),
    ],
)
def test_a_write_to_windows_that_overlap_is_refused(write):
    with exact():
        assert torch.zeros(6).unfold(0, 3, 1).fill_(2).sum() == 24
        assert torch.zeros(11).as_strided((3, 3), (2, 3)).add_(1).sum() == 9
        with pytest.raises(eg.NotCoveredError, match="share their memory"):
            write(torch.zeros(6))


_IDS = torch.randint(-3, 3, (70, 50), generator=torch.Generator().manual_seed(0)).T
_ALL = slice(None)


@pytest.mark.parametrize(
    "key",
    [
        (_IDS,),
        (_ALL, _IDS),
        (_ALL, _IDS, _IDS.flip(0)),
        (_IDS, _ALL, _IDS[:1].int()),
        (torch.tensor([True, False, True]), _IDS[:, :2]),
    ],
)
def test_the_last_index_in_row_major_order_wins(key, threads):
    x = torch.zeros(3, 4, 5)
    places = torch.arange(60).view(3, 4, 5)[key]
    values, wanted = normal(*places.shape[::-1]).permute(*range(places.ndim)[::-1]), [0.0] * 60
    for place, value in zip(places.flatten().tolist(), values.flatten().tolist(), strict=True):
        wanted[place] = value
    with exact(), patch("torch._C._set_deterministic_algorithms") as switch:
        x[key] = values
    assert x.flatten().tolist() == wanted
    switch.assert_not_called()


def test_index_copy_keeps_the_last_of_equal_indices(threads):
    source = torch.arange(200_000).view(2, -1)
    with exact():
        y = source.new_zeros(2, 2).index_copy(-1, torch.arange(100_000) % 2, source)
    assert torch.equal(y, source[:, -2:])


_ASSIGNMENTS = {
    "to": lambda x, value: value.to(x.dtype),
    "copy_": lambda x, value: x.copy_(value),
    "fill_": lambda x, value: x.fill_(value[0]),
    "fill": lambda x, value: aten.fill.Tensor(x, value[0]),
    "slice_scatter": lambda x, value: x.slice_scatter(value),
    "select_scatter": lambda x, value: x[None].select_scatter(value, 0, 0),
    "diagonal_scatter": lambda x, value: x.diag().diagonal_scatter(value).diag(),
    "as_strided_scatter": lambda x, value: x.as_strided_scatter(value, x.shape, (1,)),
    "_foreach_copy_": lambda x, value: (torch._foreach_copy_([x], [value]), x)[1],
}


@pytest.mark.parametrize("assign", _ASSIGNMENTS.values(), ids=_ASSIGNMENTS)
def test_a_float_that_is_out_of_range_has_one_integer(assign):
    for source, value, dtype, wanted in [
        (torch.float32, 1e20, torch.int32, 2**31 - 1),
        (torch.float32, -INF, torch.int64, -(2**63)),
        (torch.float32, 2.0**63, torch.int64, 2**63 - 1),
        (torch.float64, NAN, torch.int64, 0),
        (torch.float64, 2**31 - 1.5, torch.int32, 2**31 - 2),
        (torch.bfloat16, -2.75, torch.int32, -2),
        (torch.float16, INF, torch.int32, 2**31 - 1),
        (torch.float8_e5m2, INF, torch.int32, 2**31 - 1),
        (torch.float32, -1.5, torch.uint8, 255),
        (torch.float32, 300.0, torch.int8, 44),
    ]:
        values = torch.full((37,), value, dtype=torch.float64).to(source)
        with exact():
            y = assign(torch.zeros(37, dtype=dtype), values)
        assert (y.dtype, set(y.flatten().tolist())) == (dtype, {wanted})


@pytest.mark.parametrize("name", ["sum", "nansum", "cumsum", "prod", "cumprod"])
def test_a_total_in_an_integer_type_converts_first(name):
    total, whole = getattr(torch, name), torch.tensor([2, 2**31 - 1, -1], dtype=torch.int32)
    x, wanted = torch.tensor([2.9, 1e20, -1.5]), total(whole, 0, dtype=torch.int32)
    with exact():
        ours = total(x, 0, dtype=torch.int32), total(x, 0, out=torch.zeros_like(wanted))
    torch.testing.assert_close(ours, (wanted, wanted), rtol=0, atol=0)


def test_a_number_at_the_edge_of_int64_saturates():
    with exact():
        assert torch.full((2,), 2.0**63, dtype=torch.int64).tolist() == [2**63 - 1] * 2


def _wide(x):
    return torch.tensor(x, dtype=torch.float64)


_ROUNDINGS = {
    **{
        name: lambda x, v, assign=assign: assign(x, _wide([v] * len(x)))
        for name, assign in _ASSIGNMENTS.items()
    },
    "full": lambda x, v: torch.full((3,), v, dtype=x.dtype),
    "full_like": lambda x, v: torch.full_like(x, v),
    "fill_ a number": lambda x, v: x.fill_(v),
    "masked_fill": lambda x, v: x.masked_fill(x == 0, v),
    "masked_fill a tensor": lambda x, v: x.masked_fill(x == 0, _wide(v)),
    "index_fill": lambda x, v: x.index_fill(0, torch.arange(len(x)), v),
    "scatter": lambda x, v: x.scatter(0, torch.arange(len(x)), v),
    "pad": lambda x, v: torch.nn.functional.pad(x, (1, 0), value=v)[0],
    "where": lambda x, v: torch.where(x != 0, x, v),
    "where a tensor": lambda x, v: torch.where(x != 0, x, _wide(v)),
    "cat": lambda x, v: torch.cat([_wide([v] * len(x))], out=x),
    "isin": lambda x, v: x.fill_(v) * torch.isin(x, v) * torch.isin(v, x[:2]),
    "bucketize": lambda x, v: x.fill_(v) * (torch.bucketize(v, x, right=True) == len(x)),
    "searchsorted": lambda x, v: x.fill_(v) * (torch.searchsorted(x, _wide(v)) == 0),
    "eq": lambda x, v: x.fill_(v) * (x == v) * (x == _wide(v)),
}


@pytest.mark.parametrize("rounded", _ROUNDINGS.values(), ids=_ROUNDINGS)
@pytest.mark.parametrize(("dtype", "ulp"), [(torch.float16, 2**-10), (torch.bfloat16, 2**-7)])
def test_float64_is_rounded_once(dtype, ulp, rounded):
    for value in (1 + ulp / 2 + 2**-30, 1 + ulp * 3 / 2 - 2**-30):
        with exact():
            y = rounded(torch.zeros(37, dtype=dtype), value)
        assert (y.dtype, set(y.flatten().tolist())) == (dtype, {1 + ulp})


def test_integers_and_eight_bits_are_rounded_once():
    with exact():
        for top in (2**30, 2**62, -(2**62)):
            x = torch.tensor([top + top // 256 + top // abs(top), top + top // 256])
            assert x.bfloat16().tolist() == [top + top // 128, top]
        assert _wide([1 + 2**-3 + 2**-40]).to(torch.float8_e5m2).item() == 1.25


def test_a_conversion_gives_each_type_one_nan_and_keeps_the_layout():
    words = {2: torch.int16, 4: torch.int32, 8: torch.int64}
    nans = {
        torch.bfloat16: 0x7FC0,
        torch.float16: 0x7E00,
        torch.float32: 0x7FC00000,
        torch.float64: 0x7FF8 << 48,
    }
    for source in nans:
        x = torch.full((5, 1, 74), -1, dtype=words[source.itemsize]).view(source).permute(2, 1, 0)
        for dtype in nans.keys() - {source}:
            for view in (x, x[::2], x.expand(74, 3, 5)):
                with exact():
                    y = view.to(dtype)
                assert y.stride() == view.to(dtype).stride()
                assert y.view(words[dtype.itemsize]).unique().tolist() == [nans[dtype]]
    with exact():
        y = torch.full((70,), NAN).bfloat16().copysign(-1)
    assert y.view(torch.int16).unique().tolist() == [0x7FC0]


@pytest.mark.parametrize("dtype", [torch.int64, torch.int16])
def test_integer_linspace_is_never_fused(dtype):
    start, end, count = -3000, 7001, 301
    step = (end - start) / (count - 1)
    points = [start + i * step for i in range(150)] + [end - i * step for i in range(150, -1, -1)]
    with exact():
        for ends in ((start, end), (torch.tensor(start), torch.tensor(end + 0.5))):
            assert torch.linspace(*ends, count, dtype=dtype).tolist() == list(map(int, points))


def test_integers_summed_into_a_float_are_added_in_our_order():
    x = torch.tensor([2**24] + [1] * 63)
    with exact():
        assert torch.sum(x, 0, out=torch.empty(())).item() == 2**24


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.empty(500),
        lambda: torch.Tensor(500),
        lambda: torch.empty_like(torch.ones(500)),
        lambda: torch.ones(1).new_empty(500),
        lambda: torch.empty_strided((250,), (2,)).as_strided((499,), (1,)),
        lambda: torch.zeros(1).resize_(500),
        lambda: torch.zeros(0).set_(torch.zeros(1).untyped_storage(), 0, (500,)),
        lambda: torch.zeros(1).resize_as_(torch.ones(500)),
    ],
)
def test_memory_that_was_never_written_is_zero(make):
    for _ in range(5):
        [torch.full((500,), 7.0) for _ in range(8)]
        with exact():
            assert not make().view(torch.int32).any()


@pytest.mark.parametrize("mode", MODES)
def test_kernels_ignore_the_threads_mode_and_leave_it_as_it_was(mode, backend):
    weights = normal(300).abs()

    def results():
        generator = torch.Generator().manual_seed(0)
        with exact():
            ranges = torch.linspace(-1, 1, 21), torch.arange(-3.0, 3.0)
            return [*ranges, weights.multinomial(9, True, generator=generator)]

    wanted = results()
    with cpu_mode(mode):
        found = results()
        assert eg.backends.fpstate.fault()
    assert bits(found) == bits(wanted)


@pytest.mark.parametrize("mode", MODES)
def test_threads_that_pytorch_started_in_another_mode_are_refused(mode):
    tiny = torch.from_numpy(np.ones(1 << 17, np.uint32).view(np.float32))

    def compare():
        torch.set_num_threads(2)
        with cpu_mode(mode):
            tiny.gt(0)
        with exact(), pytest.raises(eg.FloatingPointStateError, match="PyTorch's threads"):
            tiny.gt(0)
        with exact(), pytest.raises(eg.FloatingPointStateError, match="PyTorch's threads"):
            torch.bucketize(tiny[:500], tiny[:1])
        with using_threads(2), exact():  # beside our threads, PyTorch's get no work
            assert all(tiny.gt(0).all() for _ in range(4))
            assert torch.get_num_threads() == 2

    before = torch.get_num_threads()
    try:
        with using_threads(1), ThreadPoolExecutor(1) as pool:  # whose team ends with it
            pool.submit(compare).result()
    finally:
        torch.set_num_threads(before)
