"""`torch.fft`, from which PyTorch composes `stft` and the gradients, and the windows."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import torch

from exactgrad.arith import fourier
from exactgrad.backends.arrays import Array
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import sqrt
from exactgrad.torch.kernels.arguments import require
from exactgrad.torch.kernels.complex_numbers import joined, parts
from exactgrad.torch.kernels.table import aten, elementwise, own_operator, replaces, rewrites

# PyTorch's numbers for `normalization`.
_UNSCALED, _BY_ROOT = 0, 1

_dft = own_operator("dft(Tensor re, Tensor im, int dim, bool inverse) -> (Tensor, Tensor)")
_normalised = own_operator("normalised(Tensor x, int normalization, int count) -> Tensor")


@replaces(_dft)
def dft(be: Backend, re: Array, im: Array, dim: int, inverse: bool) -> tuple[Array, Array]:
    return fourier.dft(be, re, im, dim, inverse) if re.size else (re, im)


@replaces(_normalised)
def normalised(be: Backend, x: Array, normalization: int, count: int) -> Array:
    if normalization == _UNSCALED:
        return x
    if normalization == _BY_ROOT:
        return be.map(lambda x, n: x / sqrt(n), x, count)
    return be.map(lambda x, n: x / n, x, count)


def _transformed(z: Sequence[Any], dims: Sequence[int], inverse: bool) -> Sequence[Any]:
    for dim in reversed(dims):
        z = _dft(*z, dim, inverse)
    return z


@rewrites(aten._fft_c2c.default, widened=False)
def complex_to_complex(x: Any, dims: Sequence[int], normalization: int, forward: bool) -> Any:
    z, count = _transformed(parts(x), dims, not forward), prod(x.shape[dim] for dim in dims)
    return joined(*(_normalised(part, normalization, count) for part in z))


@rewrites(aten._fft_r2c.default, widened=False)
def real_to_complex(x: Any, dims: Sequence[int], normalization: int, onesided: bool) -> Any:
    last, n = dims[-1], x.shape[dims[-1]]
    re, im = _dft(x, torch.zeros_like(x), last, False)
    _zero_own_mirrors(im, last, n)
    kept = [part.narrow(last, 0, n // 2 + 1 if onesided else n) for part in (re, im)]
    z, count = _transformed(kept, dims[:-1], False), prod(x.shape[dim] for dim in dims)
    return joined(*(_normalised(part, normalization, count) for part in z))


@rewrites(aten._fft_c2r.default, widened=False)
def complex_to_real(x: Any, dims: Sequence[int], normalization: int, n: int) -> Any:
    *others, last = dims
    re, im = _transformed(parts(x.narrow(last, 0, n // 2 + 1)), others, True)
    re_tail, im_tail = (part.narrow(last, 1, (n - 1) // 2).flip(last) for part in (re, im))
    re, im = torch.cat([re, re_tail], last), torch.cat([im, -im_tail], last)
    _zero_own_mirrors(im, last, n)
    count = n * prod(x.shape[dim] for dim in others)
    return _normalised(_dft(re, im, last, True)[0], normalization, count)


def _zero_own_mirrors(im: Any, dim: int, n: int) -> None:
    """A real signal's bins 0 and n / 2 are their own conjugates, and so are real."""
    for place in (0,) if n % 2 else (0, n // 2):
        im.select(dim, place).zero_()


@elementwise(aten.fft_fftfreq.default, floats_integers=True)
def frequencies(be: Backend, n: int, spacing: float) -> Array:
    require(n >= 0, f"there are no {n} frequencies")
    bins = (np.arange(n) + n // 2) % max(n, 1) - n // 2
    return be.map(lambda k, n, d: k / (n * d), be.exact(bins), n, spacing)


@elementwise(aten.fft_rfftfreq.default, floats_integers=True)
def real_frequencies(be: Backend, n: int, spacing: float) -> Array:
    require(n >= 0, f"there are no {n} frequencies")
    return be.map(lambda k, n, d: k / (n * d), be.exact(np.arange(n // 2 + 1)), n, spacing)


# Windows. Their cosines are correctly rounded, so they are exactly symmetric.


def _steps(n: int, periodic: bool) -> tuple[Any, int]:
    """The places, and the period. A window of one point is the middle of a longer one."""
    require(n >= 0, f"a window cannot have {n} points")
    return (np.array([1]), 2) if n == 1 else (np.arange(n), max(n - (not periodic), 1))


@elementwise(aten.hann_window.default, aten.hann_window.periodic, floats_integers=True)
def hann(be: Backend, n: int, periodic: bool = True) -> Array:
    return hamming(be, n, periodic, 0.5, 0.5)


@elementwise(
    aten.hamming_window.default,
    aten.hamming_window.periodic,
    aten.hamming_window.periodic_alpha,
    aten.hamming_window.periodic_alpha_beta,
    floats_integers=True,
)
def hamming(
    be: Backend, n: int, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46
) -> Array:
    if n == 1:
        return be.exact([1])
    cosines, _ = be.unit_roots(*_steps(n, periodic))
    return be.map(lambda c, alpha, beta: alpha - beta * c, cosines, alpha, beta)


@elementwise(aten.blackman_window.default, aten.blackman_window.periodic, floats_integers=True)
def blackman(be: Backend, n: int, periodic: bool = True) -> Array:
    """0.42 − 0.5 cos θ + 0.08 cos 2θ, in factors that make the ends 0 and the middle 1."""
    cosines, _ = be.unit_roots(*_steps(n, periodic))
    return be.map(lambda c: (1 - c) * ("0.5" - "0.16" * (1 + c)), cosines)


@elementwise(aten.bartlett_window.default, aten.bartlett_window.periodic, floats_integers=True)
def bartlett(be: Backend, n: int, periodic: bool = True) -> Array:
    steps, period = _steps(n, periodic)
    return be.map(lambda k, n: k / n, be.exact(2 * np.minimum(steps, period - steps)), period)
