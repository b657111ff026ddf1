"""Random numbers that are the same on every machine: Philox4x32-10, one block to a draw.

Draw i is the block of the counter (i, stream) under the key `seed`, and depends on nothing else.
"""

from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exactgrad import softfloat as sf
from exactgrad.backends.arrays import Indices
from exactgrad.backends.formula import Formula, Number, Scalar, cos, log, select, sqrt
from exactgrad.backends.philox import Words, blocks
from exactgrad.backends.selection import current_backend
from exactgrad.errors import ArgumentError
from exactgrad.hyperparameters import finite_bits, non_negative_bits
from exactgrad.shapes import ShapeLike, checked_shape, unpacked, whole_number
from exactgrad.softfloat.formats import INFINITY
from exactgrad.tensors import Tensor, TensorLike, as_tensor, wrap

__all__ = ["Generator", "default_generator", "manual_seed"]

_WORD = np.uint64(32)
# Draws at a time, so that the words stay in the cache.
_CHUNK = 1 << 18
_TWO_PI = "6.283185307179586"


def _fraction(steps: Scalar) -> Scalar:
    """A draw has as many bits as the format: 24, or 53 for PyTorch's float64."""
    return steps / (1 << steps.format.precision)


def uniform_draw(a: Scalar, low: Scalar, high: Scalar) -> Scalar:
    y = low + (high - low) * _fraction(a)
    return select(y < high, y, low)  # rounding can reach the excluded end


def normal_draw(a: Scalar, b: Scalar, c: Scalar, mean: Scalar, std: Scalar) -> Scalar:
    """Box and Muller's transform. The second word refines a small u, and with it the tails."""
    u = _fraction(a + _fraction(b + 1))
    return mean + std * (sqrt(-2 * log(u)) * cos(_fraction(c) * _TWO_PI))


def _remainders(words: list[Words], span: int) -> NDArray[Any]:
    """Each block, read as one 128-bit number, modulo `span`: too little bias to need rejection."""
    if span > 1 << 32:
        w0, w1, w2, w3 = (word.astype(object) for word in words)
        return np.asarray((w3 << 96 | w2 << 64 | w1 << 32 | w0) % span)
    rest = np.zeros_like(words[0])
    for word in reversed(words):
        rest = (rest << _WORD | word) % np.uint64(span)
    return rest.astype(np.int64)


def _unsigned_64(value: Any, what: str) -> int:
    number = whole_number(value, what, 0)
    if number >> 64:
        raise ArgumentError(f"{what} must be below 2**64")
    return number


class Generator:
    """A stream of draws. Each element takes one, in row-major order, and moves `position` on.

    The three numbers are its whole state: `Generator(g.seed, g.stream, g.position)` goes on as g.
    """

    def __init__(self, seed: int, stream: int = 0, position: int = 0) -> None:
        self.seed = _unsigned_64(seed, "the seed")
        self.stream = _unsigned_64(stream, "the stream")
        self.position = _unsigned_64(position, "the position")

    def __repr__(self) -> str:
        return f"Generator(seed={self.seed}, stream={self.stream}, position={self.position})"

    def normal(self, shape: ShapeLike = (), mean: Number = 0, std: Number = 1) -> Tensor:
        finite_bits(mean, "the mean")
        non_negative_bits(std, "the standard deviation")
        return self._sample(normal_draw, shape, 3, mean, std)

    def uniform(self, shape: ShapeLike = (), low: Number = 0, high: Number = 1) -> Tensor:
        """From `low` up to, but never, `high`."""
        width = sf.sub(finite_bits(high, "high"), finite_bits(low, "low"))
        if sf.lt(width, 0):
            raise ArgumentError(f"low must not be above high, as {low} is above {high}")
        if width == INFINITY:
            raise ArgumentError(f"{low} and {high} are too far apart for binary32")
        return self._sample(uniform_draw, shape, 1, low, high)

    def integers(self, low: int, high: int, shape: ShapeLike = ()) -> Indices:
        """An int64 array with values in low … high − 1."""
        low, high = whole_number(low, "low"), whole_number(high, "high")
        if not -(1 << 63) <= low < high <= 1 << 63:
            raise ArgumentError(f"integers needs low < high within int64, not {low} and {high}")
        sizes, span = checked_shape(shape), high - low
        result = np.empty(prod(sizes), np.int64)
        for part, words in blocks(self.seed, self.stream, self._advance(result.size), result.size):
            result[part] = _remainders(words, span) + low
        return result.reshape(sizes)

    def _sample(self, formula: Formula, shape: ShapeLike, used: int, *numbers: Number) -> Tensor:
        """The formula of the top 24 bits of each block's first `used` words, and the numbers."""
        be, sizes = current_backend(), checked_shape(shape)
        first, parts = self._advance(prod(sizes)), []
        for start in range(first, self.position, _CHUNK):
            count = min(_CHUNK, self.position - start)
            words = be.draws(self.seed, self.stream, start, count, used)
            parts.append(be.map(formula, *words, *numbers))
        whole = parts[0] if len(parts) == 1 else be.concat(parts, 0) if parts else be.zeros(sizes)
        return wrap(whole.reshape(sizes))

    def _advance(self, count: int) -> int:
        """Gives the first of the draws."""
        self.position = _unsigned_64(self.position + count, "the position")
        return self.position - count


# What layers draw from when they are given no generator. Every process starts it at seed 0.
default_generator = Generator(0)


def manual_seed(seed: int) -> Generator:
    """Start the default generator again from this seed."""
    vars(default_generator).update(vars(Generator(seed)))
    return default_generator


def rand(
    *size: ShapeLike, generator: Generator | None = None, requires_grad: bool = False
) -> Tensor:
    """Uniform from 0 up to, but never, 1."""
    return (generator or default_generator).uniform(unpacked(size)).requires_grad_(requires_grad)


def randn(
    *size: ShapeLike, generator: Generator | None = None, requires_grad: bool = False
) -> Tensor:
    """Standard normal."""
    return (generator or default_generator).normal(unpacked(size)).requires_grad_(requires_grad)


def rand_like(input: TensorLike, *, requires_grad: bool = False) -> Tensor:
    return rand(as_tensor(input).shape, requires_grad=requires_grad)


def randn_like(input: TensorLike, *, requires_grad: bool = False) -> Tensor:
    return randn(as_tensor(input).shape, requires_grad=requires_grad)


def randint(
    low: int = 0,
    high: int | ShapeLike | None = None,
    size: ShapeLike | None = None,
    *,
    generator: Generator | None = None,
) -> Indices:
    """`randint(high, size)` or `randint(low, high, size)`, as an int64 array."""
    if high is None or size is None:
        low, high, size = 0, low, high if size is None else size
    if not isinstance(size, list | tuple):
        raise ArgumentError("randint needs a size, as in randint(0, 10, (3,))")
    return (generator or default_generator).integers(low, whole_number(high, "high"), size)


def randperm(n: int, *, generator: Generator | None = None) -> Indices:
    """The order that sorts n draws of 63 bits."""
    keys = (generator or default_generator).integers(0, 1 << 63, whole_number(n, "n", 0))
    return np.argsort(keys, kind="stable").astype(np.int64)
