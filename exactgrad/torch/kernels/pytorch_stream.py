"""Random tensors under `random="pytorch"`: the draws of PyTorch's CPU kernels, in our arithmetic.

PyTorch itself makes the integers and the fractions in [0, 1), in which nothing is rounded.
"""

import math
import struct
from typing import Any

import numpy as np
import torch
from torch import Tensor

from exactgrad.arith import distributions
from exactgrad.arith.series import PI
from exactgrad.backends.arrays import Array, to_host
from exactgrad.backends.formula import Scalar, cos, exp, fma, log, sin, sqrt
from exactgrad.torch.arrays import as_argument, as_tensor
from exactgrad.torch.dtypes import COMPUTED_IN, backend_for, converted, values_of
from exactgrad.torch.kernels import sampling
from exactgrad.torch.kernels.arguments import require
from exactgrad.torch.kernels.sampling import filled, float_shape
from exactgrad.torch.kernels.table import aten, follows
from exactgrad.torch.memory import check_own_overlap

_WIDE = torch.float64
_BLOCK = 16  # normals that PyTorch makes at a time
# In a generator's state: the normal that is left of a pair, and whether there is one.
_SPARE, _SPARE_OFFSET, _STATE_BYTES = struct.Struct("d8xi"), 5024, 5056


def _fractions(count: int, dtype: torch.dtype, generator: Any) -> Array:
    """24 bits of one word each, or in float64 53 bits of two."""
    fractions = torch.empty(count, dtype=dtype, device="cpu").uniform_(generator=generator)
    return as_argument(backend_for(dtype), fractions, [])


def _in_memory_order(x: Tensor, row: Array) -> Tensor:
    view = x.permute(sorted(range(x.ndim), key=lambda axis: -x.stride(axis)))
    filled(view, row.reshape(tuple(view.shape)))
    return x


@follows(aten.uniform_.default)
def uniform_(x: Tensor, low: float = 0, high: float = 1, *, generator: Any = None) -> Tensor:
    count, largest = math.prod(float_shape(x)), torch.finfo(x.dtype).max
    require(-largest <= low <= high <= largest and high - low <= largest, "it needs a finite range")
    u = _fractions(count, COMPUTED_IN[x.dtype], generator)
    _in_memory_order(x, backend_for(x.dtype).map(lambda u, a, b: fma(u, b - a, a), u, low, high))
    first, end = converted(torch.tensor([low, high], dtype=COMPUTED_IN[x.dtype]), x.dtype)
    return x.masked_fill_(x == end, first)


def _box_muller(u: Scalar, turn: Scalar) -> tuple[Scalar, Scalar]:
    radius, angle = sqrt(-2 * log(1 - u)), (turn + turn) * PI
    return radius * cos(angle), radius * sin(angle)


def _normals_in_blocks(count: int, dtype: torch.dtype, generator: Any) -> Array:
    """A block's first half gives the radii, and its second half the angles."""
    be, whole = backend_for(dtype), count - count % _BLOCK

    def block_by_block(drawn: int, used: int) -> Array:
        u = _fractions(drawn, COMPUTED_IN[dtype], generator)[:used].reshape(-1, 2, _BLOCK // 2)
        return np.stack([to_host(z) for z in be.map(_box_muller, u[:, 0], u[:, 1])], 1).ravel()

    # The wide types draw for the elements past the last block too, and drop those draws.
    z = block_by_block(count if dtype is COMPUTED_IN[dtype] else whole, whole)
    if whole < count:
        z = np.concatenate([z[: count - _BLOCK], block_by_block(_BLOCK, _BLOCK)])
    return be.kernels.adopt(z)


def _normals_in_pairs(count: int, generator: Any) -> Array:
    """In binary64. One that is left over waits in the generator for a later call."""
    generator = generator or torch.default_generator
    state = generator.get_state()
    require(len(state) == _STATE_BYTES, "this PyTorch's generator has a state of unknown layout")
    spare, has_spare = _SPARE.unpack_from(state.numpy(), _SPARE_OFFSET)
    u = _fractions((count - has_spare + 1) // 2 * 2, _WIDE, generator)
    pairs = np.stack(backend_for(_WIDE).map(_box_muller, u[1::2], u[::2]), 1)
    z = np.concatenate([[spare] * has_spare, pairs.ravel()])
    state, is_left = generator.get_state(), len(z) > count
    _SPARE.pack_into(state.numpy(), _SPARE_OFFSET, z[-1] if is_left else 0, is_left)
    generator.set_state(state)
    return z[:count]


@follows(aten.normal_.default)
def normal_(x: Tensor, mean: float = 0, std: float = 1, *, generator: Any = None) -> Tensor:
    require(std >= 0, "a standard deviation must be at least 0")
    if (count := math.prod(float_shape(x))) >= _BLOCK and x.is_contiguous():
        be, z = backend_for(x.dtype), _normals_in_blocks(count, x.dtype, generator)
    else:
        be, z = backend_for(_WIDE), _normals_in_pairs(count, generator)
    return _in_memory_order(x, be.map(fma, z, std, mean))


@follows(aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor)
def normal(mean: Any, std: Any = 1, *, generator: Any = None) -> Tensor:
    tensors = [x for x in (mean, std) if isinstance(x, Tensor)]
    require(torch.as_tensor(std >= 0).all(), "a standard deviation must be at least 0")
    y = tensors[0].new_empty(np.broadcast_shapes(*map(float_shape, tensors)))
    be = backend_for(y.dtype)
    z, mean, std = as_argument(be, (normal_(y, generator=generator), mean, std), [])
    return filled(y, be.map(lambda z, mean, std: z * std + mean, z, mean, std))


@follows(aten.log_normal_.default)
def log_normal_(x: Tensor, mean: float = 1, std: float = 2, *, generator: Any = None) -> Tensor:
    require(std > 0, "it needs a deviation above 0")
    z = _normals_in_pairs(math.prod(float_shape(x)), generator)
    return _in_memory_order(
        x, backend_for(_WIDE).map(lambda z, a, b: exp(fma(z, a, b)), z, std, mean)
    )


def _by_inversion(x: Tensor, generator: Any, formula: Any, *parameters: float) -> Tensor:
    u = _fractions(x.numel(), _WIDE, generator)
    return _in_memory_order(x, backend_for(_WIDE).map(formula, u, *parameters))


@follows(aten.exponential_.default)
def exponential_(x: Tensor, rate: float = 1, *, generator: Any = None) -> Tensor:
    float_shape(x)
    require(rate > 0, "the rate must be above 0")
    return _by_inversion(x, generator, lambda u, rate: (-1 / rate) * log(1 - u), rate)


@follows(aten.cauchy_.default)
def cauchy_(x: Tensor, median: float = 0, scale: float = 1, *, generator: Any = None) -> Tensor:
    float_shape(x)
    require(scale > 0, "it needs a scale above 0")
    return _by_inversion(x, generator, distributions.cauchy, median, scale)


@follows(aten.geometric_.default)
def geometric_(x: Tensor, p: float, *, generator: Any = None) -> Tensor:
    require(0 < p < 1 and not x.is_complex(), "it needs reals, and a probability between 0 and 1")
    return _by_inversion(x, generator, distributions.geometric, p)


@follows(aten.bernoulli_.float, aten.bernoulli_.Tensor)
def bernoulli_(x: Tensor, p: Any = 0.5, *, generator: Any = None) -> Tensor:
    p = p if isinstance(p, Tensor) else torch.tensor(p, dtype=_WIDE)
    float_shape(p)
    p = converted(p, COMPUTED_IN[p.dtype])
    require(((p >= 0) & (p <= 1)).all(), "a probability must be between 0 and 1")
    check_own_overlap(x)
    u = torch.empty_like(x, dtype=p.dtype)
    return x.copy_(u.uniform_(generator=generator) < p.expand_as(x))


@follows(aten.bernoulli.default, aten.bernoulli.p)
def bernoulli(x: Tensor, p: float | None = None, *, generator: Any = None) -> Tensor:
    return bernoulli_(x.new_empty(x.shape), x if p is None else p, generator=generator)


@follows(aten.native_dropout.default)
def native_dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    return sampling.native_dropout(x, p, train, bernoulli_)


@follows(aten.multinomial.default)
def multinomial(
    weights: Tensor, count: int, replacement: bool = False, *, generator: Any = None
) -> Tensor:
    sampling.check_multinomial(weights, count, replacement)
    if replacement and count > 1:
        return as_tensor(_with_replacement(values_of(weights), count, generator), [])
    be, times = backend_for(weights.dtype), torch.empty_like(weights)
    operands = as_argument(be, (weights, exponential_(times, generator=generator)), [])
    speeds = filled(times, be.map(lambda weight, time: weight / time, *operands))
    return sampling.winners(be, as_argument(be, speeds, []), count)


def _with_replacement(weights: Array, count: int, generator: Any) -> Array:
    with np.errstate(over="ignore"):
        totals = np.add.accumulate(np.atleast_2d(weights), axis=-1)
    require(np.isfinite(totals).all(), "the weights' total overflows")
    shares = (totals / totals[:, -1:]).astype(np.float64)
    u = _fractions(len(shares) * count, _WIDE, generator).reshape(-1, count)
    picks = [np.searchsorted(row, points) for row, points in zip(shares, u, strict=True)]
    return np.array(picks, np.int64).reshape(*weights.shape[:-1], count)


random_ = follows(aten.random_.default, aten.random_.to, getattr(aten.random_, "from"))(
    Tensor.random_
)
follows(aten.randperm.default, aten.randperm.generator)(torch.randperm)
sampling.declare_factories(follows, uniform_, normal_, random_)
