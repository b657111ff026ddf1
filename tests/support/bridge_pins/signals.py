"""Fourier transforms, windows, complex numbers and resampling."""

from functools import partial

import torch
from torch import fft
from torch.nn import functional as F

from support.bridge_pins.case import Cases, Floats, aten

cases = Cases()


def on_pairs(function):
    """Takes and gives complex numbers as pairs along a last axis."""

    def wrapped(*pairs):
        z = function(*map(torch.view_as_complex, pairs))
        return torch.view_as_real(z.resolve_conj()) if z.is_complex() else z

    return wrapped


for n in (16, 21):
    z = Floats(3, n, 2)
    cases.add(f"fft {n}", on_pairs(fft.fft), z)
    cases.add(f"ifft2 {n}", on_pairs(partial(fft.ifft2, norm="ortho")), z)
    cases.add(f"rfft2 {n}", lambda x: torch.view_as_real(fft.rfft2(x)), Floats(3, n))
    cases.add(f"irfft2 {n}", on_pairs(partial(fft.irfft2, s=(3, n))), z)
cases.add(
    "stft",
    lambda x: torch.view_as_real(x.stft(20, 8, window=torch.hann_window(20), return_complex=True)),
    Floats(2, 70),
)
cases.add("fftfreq", fft.fftfreq, 21, 0.3)
cases.add("rfftfreq", fft.rfftfreq, 21, 0.3)
for name in ("hann", "hamming", "blackman", "bartlett"):
    cases.add("", getattr(aten, f"{name}_window").default, 50)
    cases.add("", getattr(aten, f"{name}_window").periodic, 50, False)
cases.add("", aten.hamming_window.periodic_alpha, 50, True, 0.6)
cases.add("", aten.hamming_window.periodic_alpha_beta, 50, True, 0.6, 0.3)

z = Floats(6, 6, 2)
for label, function in {
    "add": lambda z, w: aten.add.Scalar(z.add(w, alpha=0.3), 0.3j),
    "sub": lambda z, w: aten.sub.Scalar(z.sub(w, alpha=0.3j), 0.3),
    "rsub": lambda z, w: aten.rsub.Scalar(aten.rsub.Tensor(z, w), 0.3),
    "mul": lambda z, w: aten.mul.Scalar(z * w.conj(), 0.3),
    "div": lambda z, w: aten.div.Scalar(z / w, 0.3),
    "mm": torch.mm,
    "bmm": lambda z, w: z[None].bmm(w[None]),
    "mv and dot": lambda z, w: z.mv(w[0]).dot(w[1]),
}.items():
    cases.add(f"complex {label}", on_pairs(function), z, z)
for label, function in {
    "reciprocal": lambda z: -z.reciprocal(),
    "sums": lambda z: z.sum() + z.sum(0) + z.mean() + z.mean(0) + z.cumsum(0),
    "unfold": lambda z: z.conj_physical().unfold(0, 3, 1),
    "exp": torch.exp,
    "abs": torch.abs,
    "sgn": torch.sgn,
    "angle": torch.angle,
    "pow": lambda z: z**5 + z**-2,
}.items():
    cases.add(f"complex {label}", on_pairs(function), z)
cases.add("polar", lambda *a: torch.view_as_real(torch.polar(*a)), z, z, backward=False)
cases.add("polar and back", lambda *a: torch.view_as_real(torch.polar(*a)), z, z)
cases.add("complex", lambda *a: torch.view_as_real(torch.complex(*a)), z, z)
cases.add("angle", torch.angle, z, special=4, backward=False)

for rank, linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    x, size = Floats(2, 2, *(7, 5, 4)[:rank]), (11, 3, 6)[:rank]
    for mode in ("nearest", "nearest-exact", linear, *["bicubic"] * (rank == 2)):
        cases.add(f"interpolate {mode} {rank}d", F.interpolate, x, size, mode=mode)
        cases.add(f"interpolate {mode} {rank}d by a factor", F.interpolate, x, None, 1.7, mode)
    cases.add(f"interpolate {linear} aligned", F.interpolate, x, size, None, linear, True)
    for mode in ("reflect", "replicate"):
        cases.add(f"pad {mode} {rank}d", lambda x, *a: F.pad(x, *a) * 2, x, (3, 2) * rank, mode)
for mode in ("bilinear", "bicubic", "lanczos"):
    resize = partial(F.interpolate, mode=mode, antialias=True)
    cases.add(f"interpolate {mode} antialiased", resize, Floats(2, 2, 23, 5), (4, 8), sums=True)
for mode in ("bilinear", "nearest", "bicubic"):
    for padding in ("zeros", "border", "reflection"):
        for aligned in (False, True):
            operands = Floats(2, 3, 5, 6), Floats(2, 4, 5, 2), mode, padding, aligned
            cases.add(f"grid_sample {mode} {padding} {aligned}", F.grid_sample, *operands)
points = Floats(2, 3, 3, 3, 3, high=0)
cases.add("grid_sample 3d", F.grid_sample, Floats(2, 2, 3, 4, 5), points, align_corners=False)
cases.add("affine_grid", F.affine_grid, Floats(2, 2, 3), (2, 1, 7, 5), False)
