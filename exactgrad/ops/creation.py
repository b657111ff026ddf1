"""Ways to make a tensor from nothing on the tape."""

from typing import Any

import numpy as np

from exactgrad.arith import ranges
from exactgrad.backends import fpstate
from exactgrad.backends.arrays import as_ids, nearest_float, round_to_binary32
from exactgrad.backends.formula import Number
from exactgrad.errors import ArgumentError, FloatingPointStateError
from exactgrad.shapes import ShapeLike, checked_shape, plain_number, unpacked, whole_number
from exactgrad.tensors import Tensor, TensorLike, as_tensor, wrap

_PATTERN = round_to_binary32([f"{eighths * 125}e-3" for eighths in range(-5, 6)])


def tensor(data: TensorLike, requires_grad: bool = False) -> Tensor:
    """A copy of `data`, each number rounded to binary32 once from its exact value."""
    return Tensor(data, requires_grad)


def from_bits(bits: Any, requires_grad: bool = False) -> Tensor:
    """The tensor with these 32-bit patterns."""
    patterns = as_ids(bits, "bit patterns")
    outside = (patterns < 0) | (patterns > 0xFFFFFFFF)
    if outside.any():
        raise ArgumentError(f"{patterns[outside].flat[0]} is not a 32-bit pattern")
    return wrap(patterns.astype(np.uint32).view(np.float32)).requires_grad_(requires_grad)


def full(shape: ShapeLike, value: Number, requires_grad: bool = False) -> Tensor:
    filler = round_to_binary32(plain_number(value, "the value of full"))
    return Tensor(np.broadcast_to(filler, checked_shape(shape)), requires_grad)


def zeros(*shape: ShapeLike, requires_grad: bool = False) -> Tensor:
    return full(unpacked(shape), 0, requires_grad)


def ones(*shape: ShapeLike, requires_grad: bool = False) -> Tensor:
    return full(unpacked(shape), 1, requires_grad)


def full_like(input: TensorLike, fill_value: Number, *, requires_grad: bool = False) -> Tensor:
    return full(as_tensor(input).shape, fill_value, requires_grad)


def zeros_like(input: TensorLike, *, requires_grad: bool = False) -> Tensor:
    return full_like(input, 0, requires_grad=requires_grad)


def ones_like(input: TensorLike, *, requires_grad: bool = False) -> Tensor:
    return full_like(input, 1, requires_grad=requires_grad)


def eye(n: int, m: int | None = None, *, requires_grad: bool = False) -> Tensor:
    rows, columns = checked_shape((n, n if m is None else m))
    return Tensor(np.eye(rows, columns, dtype=np.float32), requires_grad)


def arange(
    start: Number = 0, end: Number | None = None, step: Number = 1, *, requires_grad: bool = False
) -> Tensor:
    """From `start` up to, but never, `end`. One number alone is the end."""
    numbers = _in_binary64("arange", *((0, start) if end is None else (start, end)), step)
    checked_shape(ranges.count_steps(*numbers))
    return Tensor(ranges.arange(*numbers), requires_grad)


def linspace(start: Number, end: Number, steps: int, *, requires_grad: bool = False) -> Tensor:
    """So many points, with both ends among them."""
    (count,) = checked_shape(whole_number(steps, "steps", 0))
    first, last = _in_binary64("linspace", start, end)
    return Tensor(ranges.linspace(first, last, count), requires_grad)


def _in_binary64(op: str, *numbers: Number) -> list[float]:
    if problem := fpstate.fault():  # the host computes with them, whatever the backend
        raise FloatingPointStateError(f"{op} cannot be exact: {problem}")
    return [nearest_float(plain_number(x, f"an argument of {op}")) for x in numbers]


def pattern_init(n: ShapeLike, seed: int, requires_grad: bool = False) -> Tensor:
    """Element i, in row-major order, is (((i · seed + 1) mod 11) − 5) / 8."""
    step = whole_number(seed, "the seed") % 11
    period = _PATTERN[(np.arange(11) * step + 1) % 11]
    return Tensor(np.resize(period, checked_shape(n)), requires_grad)
