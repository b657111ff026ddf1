"""Random tensors from exactgrad's generator.

Each call takes one integer from PyTorch's generator as the seed of its own draws. All state thus
stays where `manual_seed`, `get_rng_state`, `fork_rng` and activation checkpointing expect it.
A narrow tensor gets the float32 draws, rounded; a float64 one the same formulas, of 53 bits.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from exactgrad.arith.activations import dropout
from exactgrad.backends.arrays import Array, Shape, to_host
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Scalar, log
from exactgrad.backends.selection import current_numerics
from exactgrad.errors import ArgumentError, NotCoveredError
from exactgrad.random import Generator, normal_draw, uniform_draw
from exactgrad.tensors import array_of
from exactgrad.torch.arrays import as_argument, as_tensor, overwrite
from exactgrad.torch.dtypes import (
    COMPUTED_IN,
    HALF_FORMATS,
    backend_for,
    converted,
    values_of,
    why_not_covered,
)
from exactgrad.torch.kernels.table import aten, draws
from exactgrad.torch.memory import check_own_overlap
from exactgrad.torch.streams import follows_pytorch

_Fill: TypeAlias = Callable[..., Tensor]


def source_of(generator: Any) -> Generator:
    if follows_pytorch():
        raise NotCoveredError('random="pytorch" does not follow PyTorch\'s draws for it')
    seed = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)
    return Generator(seed.item())


def float_shape(x: Tensor) -> Shape:
    if x.dtype not in COMPUTED_IN:
        raise NotCoveredError(why_not_covered(x.dtype))
    return tuple(x.shape)


def filled(x: Tensor, values: Array) -> Tensor:
    check_own_overlap(x)
    overwrite(x, as_tensor(values, [], dtype=x.dtype))
    return x


def _uniforms(source: Generator, shape: Shape, dtype: Any, low: float, high: float) -> Array:
    be = backend_for(dtype)
    if dtype is not torch.float64:
        return array_of(source.uniform(shape, low, high), be)
    if not 0 <= high - low < math.inf:
        raise ArgumentError(f"{low} to {high} is no finite range")
    return be.map(uniform_draw, be.exact(source.integers(0, 1 << 53, shape)), low, high)


def _normals(source: Generator, shape: Shape, dtype: Any, mean: float, std: float) -> Array:
    be = backend_for(dtype)
    if dtype is not torch.float64:
        return array_of(source.normal(shape, mean, std), be)
    if not (math.isfinite(mean) and 0 <= std < math.inf):
        raise ArgumentError(f"no normal distribution has the mean {mean} and the deviation {std}")
    steps = be.exact(source.integers(0, 1 << 53, (math.prod(shape), 3)))
    return be.map(normal_draw, *steps.T, mean, std).reshape(shape)


@draws(aten.uniform_.default)
def uniform_(x: Tensor, low: float = 0, high: float = 1, *, generator: Any = None) -> Tensor:
    filled(x, _uniforms(source_of(generator), float_shape(x), x.dtype, low, high))
    if x.dtype in HALF_FORMATS:  # this rounding too can reach the excluded end
        first, end = converted(torch.tensor([low, high], dtype=torch.float32), x.dtype)
        x.masked_fill_(x == end, first)
    return x


@draws(aten.normal_.default)
def normal_(x: Tensor, mean: float = 0, std: float = 1, *, generator: Any = None) -> Tensor:
    return filled(x, _normals(source_of(generator), float_shape(x), x.dtype, mean, std))


@draws(aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor)
def normal(mean: Any, std: Any = 1, *, generator: Any = None) -> Tensor:
    shapes = [float_shape(x) for x in (mean, std) if isinstance(x, Tensor)]
    if not torch.as_tensor(std >= 0).all():
        raise ArgumentError("a standard deviation must be at least 0")
    dtype = (mean if isinstance(mean, Tensor) else std).dtype
    be = backend_for(dtype)
    z = _normals(source_of(generator), np.broadcast_shapes(*shapes), dtype, 0, 1)
    y = be.map(lambda mean, std, z: mean + std * z, *as_argument(be, (mean, std), []), z)
    return as_tensor(y, [], dtype=dtype)


def _steps(x: Tensor, generator: Any) -> tuple[Backend, Array]:
    """For each element an integer below 2²³, or in float64 below 2⁵²."""
    be, source = backend_for(x.dtype), source_of(generator)
    return be, be.exact(source.integers(0, be.format.hidden_bit, float_shape(x)))


def _waiting_time(k: Scalar) -> Scalar:
    return -log((k + "0.5") / k.format.hidden_bit)


@draws(aten.exponential_.default)
def exponential_(x: Tensor, rate: float = 1, *, generator: Any = None) -> Tensor:
    if not rate > 0:
        raise ArgumentError(f"the rate must be above 0, not {rate}")
    be, k = _steps(x, generator)
    return filled(x, be.map(lambda k, rate: _waiting_time(k) / rate, k, rate))


@draws(aten.bernoulli_.float, aten.bernoulli_.Tensor)
def bernoulli_(x: Tensor, p: Any = 0.5, *, generator: Any = None) -> Tensor:
    if not torch.as_tensor((p >= 0) & (p <= 1)).all():
        raise ArgumentError("a probability must be between 0 and 1")
    is_wide = isinstance(p, Tensor) and p.dtype is torch.float64 and current_numerics() > 1
    dtype = torch.float64 if is_wide else torch.float32
    u = uniform_(x.new_empty(x.shape, dtype=dtype), generator=generator)
    check_own_overlap(x)
    return x.copy_(u < p)


@draws(aten.bernoulli.default, aten.bernoulli.p)
def bernoulli(x: Tensor, p: float | None = None, *, generator: Any = None) -> Tensor:
    return bernoulli_(torch.empty_like(x), x if p is None else p, generator=generator)


@draws(aten.native_dropout.default)
def native_dropout(
    x: Tensor, p: float, train: bool | None, draw: _Fill = bernoulli_
) -> tuple[Tensor, Tensor]:
    kept = torch.ones_like(x, dtype=torch.bool)
    if train is False:
        return x.clone(), kept
    float_shape(x)
    be, scale = backend_for(x.dtype), 0 if p == 1 else 1 / (1 - p)
    kept = draw(kept, 1 - p)
    values, mask = as_argument(be, (x, kept.float()), [])
    return filled(torch.empty_like(x), be.map(dropout, values, mask, scale)), kept


def _whole_numbers(dtype: torch.dtype) -> range:
    """Those that the type holds without a gap."""
    if dtype is torch.bool:
        return range(2)
    if dtype.is_floating_point:
        top = int(2 / torch.finfo(dtype).eps)
        return range(-top, top + 1)
    return range(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1)


@draws(aten.random_.default, aten.random_.to, getattr(aten.random_, "from"))
def random_(x: Tensor, *bounds: int | None, generator: Any = None) -> Tensor:
    low, high = bounds if len(bounds) == 2 else (0, *(bounds or (None,)))
    held = _whole_numbers(x.dtype)
    high = held.stop if high is None else high
    if low is None or low < held.start or high > held.stop:
        raise ArgumentError(f"{x.dtype} does not hold every whole number from {low} to {high - 1}")
    return filled(x, source_of(generator).integers(low, high, tuple(x.shape)))


@draws(aten.randperm.default, aten.randperm.generator)
def randperm(n: int, *, generator: Any = None, **options: Any) -> Tensor:
    x = torch.empty(n, **{"dtype": torch.int64, **options})
    if n > _whole_numbers(x.dtype).stop:
        raise ArgumentError(f"{x.dtype} does not hold every whole number below {n}")
    return filled(x, np.argsort(source_of(generator).integers(0, 1 << 63, n), kind="stable"))


@draws(aten.multinomial.default)
def multinomial(
    weights: Tensor, count: int, replacement: bool = False, *, generator: Any = None
) -> Tensor:
    check_multinomial(weights, count, replacement)
    if replacement:
        return as_tensor(_with_replacement(values_of(weights), count, source_of(generator)), [])
    be, k = _steps(weights, generator)
    speeds = be.map(lambda w, k: w / _waiting_time(k), as_argument(be, weights, []), k)
    return winners(be, speeds, count)


def check_multinomial(weights: Tensor, count: int, replacement: bool) -> None:
    shape = float_shape(weights)
    is_sound = weights.isfinite().all() and (weights >= 0).all() and (weights > 0).any(-1).all()
    if len(shape) not in (1, 2) or not is_sound or count < 1:
        raise ArgumentError("multinomial needs rows of finite weights, at least 0 and not all 0")
    if not replacement and count > shape[-1]:
        raise ArgumentError(f"cannot draw {count} of {shape[-1]} without replacement")


def winners(be: Backend, speeds: Array, count: int) -> Tensor:
    ranked = be.argmax(speeds)[..., None] if count == 1 else be.argsort(speeds, descending=True)
    return as_tensor(to_host(ranked)[..., :count], [])


def _with_replacement(weights: Array, count: int, source: Generator) -> Array:
    wide, steps = np.atleast_2d(weights).astype(np.float64), 1 << 32
    if weights.dtype == np.float64:  # whose totals could leave the range
        wide, steps = wide / wide.max(axis=-1, keepdims=True), 1 << 53
    totals = np.add.accumulate(wide, axis=-1)
    shares = source.integers(0, steps, (len(totals), count)) / steps
    rows = zip(totals, shares, strict=True)
    picks = [np.searchsorted(row, share * row[-1], side="right") for row, share in rows]
    return np.array(picks, np.int64).reshape(*weights.shape[:-1], count)


def _new(fill: _Fill, *args: Any, generator: Any = None, **options: Any) -> Tensor:
    """The last argument is the shape; those before it are the distribution's."""
    return fill(torch.empty(args[-1], **options), *args[:-1], generator=generator)


def _like(fill: _Fill, x: Tensor, *args: Any, generator: Any = None, **options: Any) -> Tensor:
    return fill(torch.empty_like(x, **options), *args, generator=generator)


def declare_factories(declare: Any, uniform: _Fill, normal: _Fill, integers: _Fill) -> None:
    """The operators that make a tensor and fill it."""
    declare(aten.rand.default, aten.rand.generator)(partial(_new, uniform))
    declare(aten.randn.default, aten.randn.generator, aten.normal.float_float)(
        partial(_new, normal)
    )
    declare(
        aten.randint.default, aten.randint.generator, aten.randint.low, aten.randint.low_generator
    )(partial(_new, integers, dtype=torch.int64))
    declare(aten.rand_like.default, aten.rand_like.generator)(partial(_like, uniform))
    declare(aten.randn_like.default, aten.randn_like.generator)(partial(_like, normal))
    declare(aten.randint_like.default, aten.randint_like.low_dtype)(partial(_like, integers))


declare_factories(draws, uniform_, normal_, random_)
