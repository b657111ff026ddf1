"""Random tensors from exactgrad's generator.

Each call takes one integer from PyTorch's generator as the seed of its own draws. All state thus
stays where `manual_seed`, `get_rng_state`, `fork_rng` and activation checkpointing expect it.
A narrow tensor gets the float32 draws, rounded.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from exactgrad.arith.activations import dropout
from exactgrad.backends.arrays import Array, Shape, to_host
from exactgrad.backends.formula import Scalar, log
from exactgrad.backends.selection import current_backend
from exactgrad.errors import ArgumentError, NotCoveredError
from exactgrad.random import Generator
from exactgrad.tensors import array_of
from exactgrad.torch.arrays import as_argument, as_tensor, overwrite
from exactgrad.torch.dtypes import COMPUTED_IN, HALF_FORMATS, converted, values_of, why_not_covered
from exactgrad.torch.kernels.table import aten, draws
from exactgrad.torch.memory import check_own_overlap

_STEPS = 1 << 23


def source_of(generator: Any) -> Generator:
    seed = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)
    return Generator(seed.item())


def _float_shape(x: Tensor) -> Shape:
    if COMPUTED_IN.get(x.dtype) is not torch.float32:
        raise NotCoveredError(why_not_covered(x.dtype))
    return tuple(x.shape)


def filled(x: Tensor, values: Array) -> Tensor:
    check_own_overlap(x)
    overwrite(x, as_tensor(values, [], dtype=x.dtype))
    return x


@draws(aten.uniform_.default)
def uniform_(x: Tensor, low: float = 0, high: float = 1, *, generator: Any = None) -> Tensor:
    sample = source_of(generator).uniform(_float_shape(x), low, high)
    filled(x, array_of(sample, current_backend()))
    if x.dtype in HALF_FORMATS:  # this rounding too can reach the excluded end
        first, end = converted(torch.tensor([low, high], dtype=torch.float32), x.dtype)
        x.masked_fill_(x == end, first)
    return x


@draws(aten.normal_.default)
def normal_(x: Tensor, mean: float = 0, std: float = 1, *, generator: Any = None) -> Tensor:
    sample = source_of(generator).normal(_float_shape(x), mean, std)
    return filled(x, array_of(sample, current_backend()))


@draws(aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor)
def normal(mean: Any, std: Any = 1, *, generator: Any = None) -> Tensor:
    shapes = [_float_shape(x) for x in (mean, std) if isinstance(x, Tensor)]
    if not torch.as_tensor(std >= 0).all():
        raise ArgumentError("a standard deviation must be at least 0")
    be, z = current_backend(), source_of(generator).normal(np.broadcast_shapes(*shapes))
    y = be.map(
        lambda mean, std, z: mean + std * z, *as_argument(be, (mean, std), []), array_of(z, be)
    )
    return as_tensor(y, [], dtype=(mean if isinstance(mean, Tensor) else std).dtype)


def _waiting_time(k: Scalar) -> Scalar:
    return -log((k + "0.5") / _STEPS)


@draws(aten.exponential_.default)
def exponential_(x: Tensor, rate: float = 1, *, generator: Any = None) -> Tensor:
    if not rate > 0:
        raise ArgumentError(f"the rate must be above 0, not {rate}")
    be, k = current_backend(), source_of(generator).integers(0, _STEPS, _float_shape(x))
    return filled(x, be.map(lambda k, rate: _waiting_time(k) / rate, be.exact(k), rate))


@draws(aten.bernoulli_.float, aten.bernoulli_.Tensor)
def bernoulli_(x: Tensor, p: Any = 0.5, *, generator: Any = None) -> Tensor:
    if not torch.as_tensor((p >= 0) & (p <= 1)).all():
        raise ArgumentError("a probability must be between 0 and 1")
    u = uniform_(x.new_empty(x.shape, dtype=torch.float32), generator=generator)
    check_own_overlap(x)
    return x.copy_(u < p)


@draws(aten.bernoulli.default, aten.bernoulli.p)
def bernoulli(x: Tensor, p: float | None = None, *, generator: Any = None) -> Tensor:
    return bernoulli_(torch.empty_like(x), x if p is None else p, generator=generator)


@draws(aten.native_dropout.default)
def native_dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    kept = torch.ones_like(x, dtype=torch.bool)
    if train is False:
        return x.clone(), kept
    _float_shape(x)
    be, scale = current_backend(), 0 if p == 1 else 1 / (1 - p)
    values, mask = as_argument(be, (x, bernoulli_(kept, 1 - p).float()), [])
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
    shape, be = _float_shape(weights), current_backend()
    is_sound = weights.isfinite().all() and (weights >= 0).all() and (weights > 0).any(-1).all()
    if len(shape) not in (1, 2) or not is_sound or count < 1:
        raise ArgumentError("multinomial needs rows of finite weights, at least 0 and not all 0")
    if replacement:
        return as_tensor(_with_replacement(values_of(weights), count, source_of(generator)), [])
    if count > shape[-1]:
        raise ArgumentError(f"cannot draw {count} of {shape[-1]} without replacement")
    k = be.exact(source_of(generator).integers(0, _STEPS, shape))
    speeds = be.map(lambda w, k: w / _waiting_time(k), as_argument(be, weights, []), k)
    winners = be.argmax(speeds)[..., None] if count == 1 else be.argsort(speeds, descending=True)
    return as_tensor(to_host(winners)[..., :count], [])


def _with_replacement(weights: Array, count: int, source: Generator) -> Array:
    totals = np.add.accumulate(np.atleast_2d(weights).astype(np.float64), axis=-1)
    shares = source.integers(0, 1 << 32, (len(totals), count)) / (1 << 32)
    rows = zip(totals, shares, strict=True)
    picks = [np.searchsorted(row, share * row[-1], side="right") for row, share in rows]
    return np.array(picks, np.int64).reshape(*weights.shape[:-1], count)


def _new(fill: Callable[..., Tensor], *args: Any, generator: Any = None, **options: Any) -> Tensor:
    """The last argument is the shape; those before it are the distribution's."""
    return fill(torch.empty(args[-1], **options), *args[:-1], generator=generator)


def _like(
    fill: Callable[..., Tensor], x: Tensor, *args: Any, generator: Any = None, **options: Any
) -> Tensor:
    return fill(torch.empty_like(x, **options), *args, generator=generator)


draws(aten.rand.default, aten.rand.generator)(partial(_new, uniform_))
draws(aten.randn.default, aten.randn.generator, aten.normal.float_float)(partial(_new, normal_))
draws(aten.randint.default, aten.randint.generator, aten.randint.low, aten.randint.low_generator)(
    partial(_new, random_, dtype=torch.int64)
)
draws(aten.rand_like.default, aten.rand_like.generator)(partial(_like, uniform_))
draws(aten.randn_like.default, aten.randn_like.generator)(partial(_like, normal_))
draws(aten.randint_like.default, aten.randint_like.low_dtype)(partial(_like, random_))
