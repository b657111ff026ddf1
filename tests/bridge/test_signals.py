"""Fourier transforms, windows, complex numbers and resampling, against PyTorch in float64."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import fft
from torch.nn import functional as fn

from exactgrad.torch import exact
from exactgrad.torch.kernels.table import COMPLEX_KERNELS
from exactgrad.torch.mode import observing, outputs
from support.bridge_pins import digests, signals
from support.bridge_pins.signals import on_pairs
from support.torch_cases import case, check_against_pytorch, check_backends_agree, normal, uniform

aten = torch.ops.aten
WINDOWS = aten.hann_window, aten.hamming_window, aten.blackman_window, aten.bartlett_window
z, w = normal(3, 3, 2), normal(3, 3, 2)


def like(x, function, *args):
    """A factory's result, in x's type."""
    return function(*args, dtype=x.dtype) * x


def round_trip(x):
    window = torch.hann_window(6, dtype=x.dtype)
    return (x.stft(6, 2, window=window, return_complex=True) * 1j).istft(6, 2, window=window)


def power_spectrum(x):
    window = torch.hann_window(6, dtype=x.dtype)
    return (x.stft(6, 2, window=window, return_complex=True).abs() ** 2).contiguous()


FOURIER = [
    *(case(on_pairs(lambda z: fft.fft(z).contiguous()), normal(2, n, 2)) for n in (1, 4, 5)),
    case(on_pairs(lambda z: fft.ifft2(z, norm="ortho").contiguous()), z),
    case(lambda x: torch.view_as_real(fft.rfft2(x)).contiguous(), normal(2, 5)),
    *(case(on_pairs(partial(fft.irfft, n=n)), z) for n in (4, 5)),
    case(round_trip, normal(8)),
    case(power_spectrum, torch.cat([normal(5), torch.zeros(7)])),
    *(case(like, normal(), f, n, 0.3) for f in (fft.fftfreq, fft.rfftfreq) for n in (4, 5)),
    *(
        case(like, normal(), window, n, *periodic)
        for window in WINDOWS
        for n, *periodic in ((0,), (1,), (6,), (5, True), (5, False))
    ),
    case(like, normal(), aten.hamming_window, 5, True, 0.6),
    case(like, normal(), aten.hamming_window, 5, True, 0.6, 0.3),
]

COMPLEX = [
    case(on_pairs(lambda z, w: z.add(w, alpha=2j) - w.real + (1j - z) + (z.imag - w)), z, w),
    case(on_pairs(lambda z, w: z * w.conj() * w.imag * (2 + 1j)), z, w),
    case(on_pairs(lambda z, w: z / w + z.real / w + z / 3 + w.reciprocal()), z, w + 3),
    case(on_pairs(torch.div), z * 1e30, w * 1e30),
    case(on_pairs(lambda z, w: z.mH @ w + z.mv(w[0]) + z[0].dot(w[1])), z, w),
    case(on_pairs(lambda z: -z.sum(0) + z.mean() + z.cumsum(1).conj_physical()), z),
    case(on_pairs(lambda z: z.exp() + z**3 + z**0 + z.clone().mul_(z)), z),
    case(lambda a, b: torch.view_as_real(torch.complex(a, b)), normal(3), normal(2, 1)),
    case(lambda a, b: torch.view_as_real(torch.polar(a, b)), uniform(3), normal(3)),
    case(on_pairs(lambda z: z.sgn() * z.abs() ** 2 + z.angle()), z),
    case(on_pairs(lambda z: z.abs() / 1e30), z * 1e30),
    case(torch.angle, normal(5)),
]

RESAMPLING = [
    *(
        case(fn.interpolate, normal(1, 2, *(5, 3, 2)[:rank]), mode=mode, **size)
        for rank, linear in enumerate(("linear", "bilinear", "trilinear"), 1)
        for mode in ("nearest", "nearest-exact", linear, *["bicubic"] * (rank == 2))
        for size in ({"size": (3, 4, 2)[:rank]}, {"scale_factor": 1.7})
    ),
    *(
        case(fn.interpolate, normal(1, 1, *shape), None, factor, backward=False)
        for shape in ((5,), (2, 5), (2, 150))
        for factor in (1.005, 2.004)
    ),
    case(fn.interpolate, normal(1, 2, 3, 4), (5, 1), mode="bicubic", align_corners=True),
    *(
        case(fn.interpolate, normal(1, 1, 11, 3), (3, 5), mode=mode, antialias=True)
        for mode in ("bilinear", "bicubic", "lanczos")
    ),
    *(
        case(fn.pad, normal(1, 2, *(3, 4, 4)[-rank:]), (3, -1, 1, 2, 2, 0)[: 2 * rank], mode)
        for rank in (1, 2, 3)
        for mode in ("reflect", "replicate")
    ),
    *(
        case(fn.grid_sample, normal(2, 2, 3, 4), 2 * normal(2, 2, 3, 2), mode, padding, aligned)
        for mode in ("bilinear", "nearest", "bicubic")
        for padding in ("zeros", "border", "reflection")
        for aligned in (False, True)
    ),
    case(fn.grid_sample, normal(1, 2, 2, 3, 4), normal(1, 2, 2, 2, 3), align_corners=False),
    case(fn.affine_grid, normal(2, 2, 3), (2, 1, 3, 4), False),
]

CASES = [*FOURIER, *COMPLEX, *RESAMPLING]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_it_agrees_with_pytorch_in_float64(case):
    check_against_pytorch(case)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_backends_give_the_same_bits(case):
    check_backends_agree(case)


@pytest.mark.parametrize("n", [400, 1024, 1009])
def test_a_long_transform_is_accurate(n):
    x = normal(2, n)
    with exact():
        ours = fft.rfft(x)
    true = fft.rfft(x.double())
    assert (ours - true).norm() / true.norm() < 4e-7


def test_a_signal_has_the_same_bits_among_many():
    x = normal(3000, 100)
    with exact():
        assert torch.equal(fft.rfft(x)[[0, -1]], fft.rfft(x[[0, -1]]))


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_a_far_point_reads_its_own_side_of_the_border(mode):
    image = torch.tensor([[[[1.0, 2], [3, 4]]]])
    points = torch.tensor([[[[-1.0, -1], [1, -1], [-1, 1], [1, 1]]]])
    with exact():
        for scale in (2.0**30, 2.0**100):
            read = fn.grid_sample(image, points * scale, mode, "border", False)
            assert read.flatten().tolist() == [1, 2, 3, 4]


def test_resizing_reaches_the_end_of_a_very_long_signal():
    x = torch.zeros(1, 1, 2**24 + 9)
    x[..., -1] = 5
    with exact():
        assert fn.interpolate(x, 2, mode="linear", align_corners=True).tolist() == [[[0, 5]]]


@pytest.mark.parametrize("name", ["hann", "hamming", "blackman", "bartlett"])
def test_a_window_is_symmetric_and_never_negative(name):
    with exact():
        window = getattr(torch, f"{name}_window")(401, periodic=False)
    assert torch.equal(window, window.flip(0))
    assert window.min() >= 0
    assert window[200] == 1


def test_every_complex_kernel_has_a_pin(monkeypatch):
    reached = set()

    def noting(operator, function, /, *args, **kwargs):
        reached.add(operator)
        return function(*args, **kwargs)

    for operator, kernel in COMPLEX_KERNELS.items():
        noted = replace(kernel, function=partial(noting, operator, kernel.function))
        monkeypatch.setitem(COMPLEX_KERNELS, operator, noted)
    for pinned in signals.cases:
        if pinned.name.startswith("complex"):
            digests(pinned)
    assert sorted(map(str, COMPLEX_KERNELS.keys() - reached)) == []


def test_observers_get_a_complex_result_as_real_pairs():
    seen = []
    with exact(), observing(lambda *call: seen.extend(outputs(*call))):
        spectrum = fft.rfft(z)
    assert [x.tolist() for x in seen] == [torch.view_as_real(spectrum).tolist()]
