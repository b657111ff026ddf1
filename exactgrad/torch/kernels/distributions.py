"""The samplers behind `torch.distributions`, and the gradients of `rsample`.

They compute in binary64 whatever the type, as PyTorch's do, and round the result.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from exactgrad.arith import distributions
from exactgrad.arith.distributions import LARGEST_COUNT, Uniform
from exactgrad.arith.softmax import softmax
from exactgrad.backends.arrays import Array, to_host
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import exp, select
from exactgrad.backends.selection import current_backend
from exactgrad.torch.dtypes import converted, values_of
from exactgrad.torch.kernels.arguments import require
from exactgrad.torch.kernels.sampling import filled, source_of
from exactgrad.torch.kernels.table import aten, draws, elementwise

_HALF = 1 << 26


def _start(generator: Any) -> tuple[Backend, Uniform]:
    be, source = current_backend().binary64, source_of(generator)

    def uniform(count: int) -> Array:
        high, low = be.exact(source.integers(0, _HALF, (2, count)))
        return be.map(lambda high, low: (high + (low + "0.5") / _HALF) / _HALF, high, low)

    return be, uniform


def _row(x: Tensor) -> Array:
    require(x.is_floating_point(), f"a parameter cannot be {x.dtype}")
    return values_of(converted(x, torch.float64)).reshape(-1)


def _filled(x: Tensor, row: Array) -> Tensor:
    return filled(x, row.reshape(tuple(x.shape)))


def _require_within(x: Tensor, largest: float, what: str) -> None:
    is_within = (x.double() >= 0) & (x.double() <= largest)
    require(is_within.all(), f"{what} must be between 0 and {largest:g}")


@draws(aten.cauchy_.default)
def cauchy_(x: Tensor, median: float = 0, scale: float = 1, *, generator: Any = None) -> Tensor:
    require(x.is_floating_point() and scale > 0, "it needs floats, and a scale above 0")
    be, uniform = _start(generator)
    return _filled(x, be.map(distributions.cauchy, uniform(x.numel()), median, scale))


@draws(aten.log_normal_.default)
def log_normal_(x: Tensor, mean: float = 1, std: float = 2, *, generator: Any = None) -> Tensor:
    require(x.is_floating_point() and std > 0, "it needs floats, and a deviation above 0")
    be, uniform = _start(generator)
    z = be.map(distributions.normal, uniform(x.numel()), uniform(x.numel()))
    return _filled(x, be.map(lambda z, mean, std: exp(mean + std * z), z, mean, std))


@draws(aten.geometric_.default)
def geometric_(x: Tensor, p: float, *, generator: Any = None) -> Tensor:
    require(0 < p < 1 and not x.is_complex(), "it needs reals, and a probability between 0 and 1")
    be, uniform = _start(generator)
    counts = be.map(distributions.geometric, uniform(x.numel()), p)
    if not x.is_floating_point():
        top = float(to_host(counts).max(initial=0))
        require(top <= torch.iinfo(x.dtype).max, f"{top} is outside the range of {x.dtype}")
    return _filled(x, counts)


def _log_gammas(a: Tensor, generator: Any) -> tuple[Backend, Array]:
    _require_within(a, LARGEST_COUNT, "a concentration")
    be, uniform = _start(generator)
    return be, distributions.log_gamma_samples(be, uniform, _row(a))


@draws(aten._standard_gamma.default)
def standard_gamma(a: Tensor, generator: Any = None) -> Tensor:
    be, logs = _log_gammas(a, generator)
    return _filled(a.new_empty(a.shape), be.map(exp, logs)).clamp_(torch.finfo(a.dtype).tiny)


@draws(aten._sample_dirichlet.default)
def dirichlet(a: Tensor, generator: Any = None) -> Tensor:
    """From logarithms, since with small concentrations a whole row of gammas may underflow."""
    be, logs = _log_gammas(a, generator)
    logs = be.map(lambda x: select(x == "-inf", "-1e300", x), logs)
    shares, limits = softmax(be, logs.reshape(tuple(a.shape) or 1)), torch.finfo(a.dtype)
    return _filled(a.new_empty(a.shape), shares).clamp_(limits.tiny, 1 - limits.eps / 2)


@draws(aten.poisson.default)
def poisson(rate: Tensor, generator: Any = None) -> Tensor:
    _require_within(rate, LARGEST_COUNT, "a rate")
    counts = distributions.poisson_samples(*_start(generator), _row(rate))
    return _filled(rate.new_empty(rate.shape), counts)


@draws(aten.binomial.default)
def binomial(n: Tensor, p: Tensor, generator: Any = None) -> Tensor:
    _require_within(n, LARGEST_COUNT, "a count")
    _require_within(p, 1, "a probability")
    require(n.dtype is p.dtype and n.equal(n.long().to(n.dtype)), "a count must be whole")
    require(np.broadcast_shapes(n.shape, p.shape) == n.shape, "the shapes differ", n, p)
    counts = distributions.binomial_samples(*_start(generator), _row(n), _row(p.expand_as(n)))
    return _filled(n.new_empty(n.shape), counts)


@draws(aten.rrelu_with_noise.default)
def rrelu(
    x: Tensor,
    noise: Tensor,
    low: float = 1 / 8,
    high: float = 1 / 3,
    is_training: bool = False,
    generator: Any = None,
) -> Tensor:
    be, shares = current_backend().binary64, "0.5"
    if is_training:
        shares = _start(generator)[1](x.numel())
    slopes = be.map(
        lambda x, u, a, b: select(x > 0, 1, a + (b - a) * u), _row(x), shares, low, high
    )
    kept = _filled(noise if is_training else torch.empty_like(x), slopes)
    return _filled(torch.empty_like(x), be.map(lambda x, slope: x * slope, _row(x), _row(kept)))


def _in_binary64(function: Any, operator: Any) -> None:
    @elementwise(operator)
    def kernel(be: Backend, *operands: Array) -> Array:
        return be.cast(function(be.binary64, *map(be.binary64.cast, operands)))


_in_binary64(distributions.gamma_sample_backward, aten._standard_gamma_grad.default)
_in_binary64(distributions.dirichlet_sample_backward, aten._dirichlet_grad.default)
_in_binary64(partial(distributions.gamma_tail, is_upper=False), aten.igamma.default)
_in_binary64(partial(distributions.gamma_tail, is_upper=True), aten.igammac.default)
