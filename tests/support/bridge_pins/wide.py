"""float64: a kernel of each family, mixed types, and every draw that has bits of its own."""

from functools import partial

import numpy as np
import torch
from torch.nn import functional

from support.bridge_pins.case import Cases, Floats, Integers
from support.bridge_pins.narrow import steps

cases = Cases()


class Doubles(Floats):
    """With 29 more random bits, except where all that binary32 has are not random either."""

    def draw(self, source, special=0):
        narrow = super().draw(source, special).detach().numpy()
        tails = source.integers(0, 1 << 29, self.shape) * (self.bits == 23)
        bits = narrow.astype(np.float64).view(np.int64) | np.where(_is_plain(narrow), tails, 0)
        return torch.from_numpy(np.array(bits).view(np.float64)).requires_grad_(self.grad)


def _is_plain(x):
    return x.view(np.uint32) & 0xFFFF != 0


X, ROWS, HEADS = Doubles(100), Doubles(6, 40), Doubles(2, 2, 5, 8)
LONG, CHANCES = Doubles(3, 300), Doubles(6, 40, low=-5, high=0, signed=False)
LARGE, SQUARE = Doubles(200, low=-2, high=54), Doubles(4, 4)
for label, function, *args in (
    ("add", partial(torch.add, alpha=0.3), X, X),
    ("div", lambda x, y: x / y / 0.1, X, X),
    ("functions", lambda x: (x.exp(), x.sin(), x.cos(), x.tanh(), x.erf(), x.expm1()), X),
    ("logarithms", lambda x: (x.log(), x.log1p(), x.log2(), x.sqrt(), x**0.3), CHANCES),
    ("whole numbers", lambda x: (x.round(), x.floor(), x.ceil(), x.frac()), LARGE),
    ("gelu", lambda x: (functional.gelu(x), functional.gelu(x, approximate="tanh")), X),
    ("nan_to_num", torch.nan_to_num, X),
    ("linear", functional.linear, LONG, Doubles(2, 300), Doubles(2)),
    ("sum", partial(torch.sum, dim=1), LONG),
    ("cumsum", partial(torch.cumsum, dim=1), LONG),
    ("var", partial(torch.var, dim=1), ROWS),
    ("var of an offset row", lambda x: (x + 1e12).var(1), ROWS),
    ("norm of a huge row", lambda x: (x * 1e300).norm(dim=1), ROWS),
    ("sort", torch.sort, X),
    ("layer_norm", lambda x, w: functional.layer_norm(x, [40], w), ROWS, Doubles(40)),
    ("attention", functional.scaled_dot_product_attention, HEADS, HEADS, HEADS),
    ("conv2d", functional.conv2d, HEADS, Doubles(3, 2, 3, 3)),
    ("embedding", functional.embedding, Integers(6, 20), ROWS),
    ("cross_entropy", functional.cross_entropy, ROWS, Integers(40, 6)),
    ("dropout", partial(functional.dropout, p=0.3), X),
    ("special", lambda x: (x.atan(), x.sinh(), x.erfc(), x.lgamma(), x.i0()), Doubles(20)),
    ("remainder", torch.remainder, LARGE, Doubles(200)),
    ("bicubic", partial(functional.interpolate, scale_factor=1.3, mode="bicubic"), HEADS),
    ("rfft", lambda x: torch.view_as_real(torch.fft.rfft(x)), Doubles(2, 11)),
    ("solve", torch.linalg.solve, SQUARE, SQUARE),
    ("spectra", lambda a: (torch.linalg.svdvals(a), torch.linalg.eigvalsh(a)), SQUARE),
    ("matrix_exp", torch.matrix_exp, SQUARE),
    ("mixed", lambda x, y, n: (x * y + n, y * x[0]), X, Floats(100), Integers(1 << 60, 100)),
    ("total of float32", partial(torch.sum, dim=1, dtype=torch.float64), Floats(3, 300)),
):
    special = 3 if label in ("div", "functions", "nan_to_num", "sort") else 0
    cases.add(f"float64 {label}", function, *args, special=special, sums=label in ("sum", "linear"))

for label, function, *args in (
    ("uniform", lambda x: x.uniform_(-0.1, 0.7), X),
    ("normal", lambda x: (x.normal_(0.1, 0.7), torch.normal(x, 0.3)), X),
    ("exponential", lambda x: x.exponential_(0.3), X),
    ("bernoulli", torch.bernoulli, CHANCES),
    ("multinomial", lambda x: (x.multinomial(5), x.multinomial(50, True)), CHANCES),
    ("arange", lambda x: torch.arange(0, 7, 0.3, dtype=x.dtype), X),
    ("linspace", lambda x: torch.linspace(0.1, 7, 30, dtype=x.dtype), X),
    ("fused AdamW", partial(steps, torch.optim.AdamW, fused=True), X, X),
):
    cases.add(f"float64 {label}", function, *args, backward=False)
