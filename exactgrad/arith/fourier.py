"""The discrete Fourier transform. docs/numerics.md gives the order of the butterflies."""

from typing import NamedTuple

import numpy as np

from exactgrad.backends.arrays import Array, Indices
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Scalar

# Elements transformed at a time, to stay in the cache, and the signals that share their roots.
_PART, _FEWEST_SIGNALS = 1 << 18, 256


class _Complex(NamedTuple):
    re: Array
    im: Array


def real_part_of_dft2(be: Backend, x: Array) -> Array:
    """Over the last two axes. It is its own backward rule."""
    if x.size == 0:
        return x
    along_rows = _dft(be, _Complex(x.swapaxes(-1, -2), be.zeros(x.shape).swapaxes(-1, -2)))
    return _dft(be, _Complex(*(part.swapaxes(-1, -2) for part in along_rows))).re


def dft(be: Backend, re: Array, im: Array, axis: int, inverse: bool) -> tuple[Array, Array]:
    """Along one axis, and not normalised. The inverse swaps the parts before and after."""
    if inverse:
        im, re = dft(be, im, re, axis, False)
        return re, im
    front = re.swapaxes(0, axis).shape
    re, im = (part.swapaxes(0, axis).reshape(front[0], -1) for part in (re, im))
    step = max(_PART // len(re), _FEWEST_SIGNALS)
    blocks = [np.s_[:, first : first + step] for first in range(0, re.shape[1], step)]
    spectra = [_dft(be, _Complex(re[block], im[block])) for block in blocks]
    re, im = (be.concat(part, 1).reshape(front) for part in zip(*spectra, strict=True))
    return re.swapaxes(0, axis), im.swapaxes(0, axis)


def _dft(be: Backend, z: _Complex) -> _Complex:
    """Along the last axis but one, so that the last is there for vector instructions."""
    is_power_of_two = z.re.shape[-2].bit_count() == 1
    return _radix2(be, z) if is_power_of_two else _bluestein(be, z)


def _times(ar: Scalar, ai: Scalar, br: Scalar, bi: Scalar) -> tuple[Scalar, Scalar]:
    return ar * br - ai * bi, ar * bi + ai * br


def _butterfly(
    even_re: Scalar, even_im: Scalar, odd_re: Scalar, odd_im: Scalar, cos: Scalar, sin: Scalar
) -> tuple[Scalar, ...]:
    re, im = _times(odd_re, odd_im, cos, sin)
    return even_re + re, even_re - re, even_im + im, even_im - im


def _roots(be: Backend, steps: Indices, n: int) -> _Complex:
    """exp(2πi · steps / n), as a column."""
    return _Complex(*be.unit_roots(steps[:, None], n))


def _radix2(be: Backend, z: _Complex, sign: int = -1) -> _Complex:
    """Decimation in time. After each stage, [..., k, j, :] is bin k of the subsequence at j."""
    shape = z.re.shape
    re, im = (part[..., None, :, :] for part in z)
    while (half := re.shape[-2] // 2) > 0:
        bins, axis = re.shape[-3], re.ndim - 3
        twiddles = (part[..., None] for part in _roots(be, sign * np.arange(bins), 2 * bins))
        even, odd = (re[..., :half, :], im[..., :half, :]), (re[..., half:, :], im[..., half:, :])
        halves = be.map(_butterfly, *even, *odd, *twiddles)
        re, im = be.concat(halves[:2], axis), be.concat(halves[2:], axis)
    return _Complex(re.reshape(shape), im.reshape(shape))


def _bluestein(be: Backend, z: _Complex) -> _Complex:
    """Any length, as a cyclic convolution with a chirp whose length is a power of two."""
    *batch, n, columns = z.re.shape
    size = 1 << (2 * n - 2).bit_length()
    squares = np.square(np.arange(n, dtype=np.int64))
    chirp = _roots(be, -squares, 2 * n)
    gap, padding = be.zeros((size - 2 * n + 1, 1)), be.zeros((*batch, size - n, columns))
    kernel = (be.concat([part, gap, part[:0:-1]], 0) for part in _roots(be, squares, 2 * n))
    signal = (be.concat([part, padding], len(batch)) for part in be.map(_times, *z, *chirp))
    spectrum = be.map(_times, *_radix2(be, _Complex(*signal)), *_radix2(be, _Complex(*kernel)))
    convolved = (part[..., :n, :] for part in _radix2(be, _Complex(*spectrum), sign=1))
    scaled = be.map(lambda re, im, size: (re / size, im / size), *convolved, size)
    return _Complex(*be.map(_times, *scaled, *chirp))
