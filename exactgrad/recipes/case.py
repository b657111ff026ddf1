"""One call of an operation, forward and backward, as one step of a golden.

Its operands are put together from bit fields, with no float arithmetic.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from hashlib import shake_128
from itertools import count, product
from math import prod
from typing import Literal, TypeAlias

import numpy as np

from exactgrad.backends.arrays import CANONICAL_NAN, Bits, Indices, Shape
from exactgrad.ops import from_bits
from exactgrad.recipes.base import Step
from exactgrad.tensors import Tensor

Flavour: TypeAlias = Literal["ordinary", "subnormal", "non-finite"]

SIGN = 0x80000000
INFINITY = 0x7F800000
_BIAS = 127
# Zero, the ends of the subnormal range, 1/2, 1, 3, the largest number and ∞.
_EDGE_MAGNITUDES = (0, 1, 0x007FFFFF, 0x3F000000, 0x3F800000, 0x40400000, 0x7F7FFFFF, INFINITY)
EDGES = (*(sign | bits for bits, sign in product(_EDGE_MAGNITUDES, (0, SIGN))), CANONICAL_NAN)


class Samples:
    """Draws that depend on the seed and the label alone, so no case disturbs another.

    They come from a hash, so a fault in `exactgrad.random` is not taken for one in an operation.
    """

    def __init__(self, seed: int, label: str) -> None:
        self._keys = (f"{seed} {label} {draw}".encode() for draw in count())

    def integers(self, low: int, high: int, shape: Shape) -> Indices:
        words = np.frombuffer(shake_128(next(self._keys)).digest(4 * prod(shape)), "<u4")
        return (words.astype(np.int64) % (high - low) + low).reshape(shape)

    def ordinary(self, shape: Shape, binades: tuple[int, int] = (-3, 2)) -> Bits:
        """Either sign and mixed sizes, from 2**low up to 2**high, so that order matters."""
        low, high = ((binade + _BIAS) << 23 for binade in binades)
        magnitudes, signs = self.integers(low, high, shape), self.integers(0, 2, shape)
        return np.asarray(signs * SIGN + magnitudes).astype(np.uint32)

    def with_zeros(self, bits: Bits) -> Bits:
        """About a quarter of the elements become zeros and keep their signs."""
        chosen = self.integers(0, 4, bits.shape) == 0
        return np.where(chosen, bits & np.uint32(SIGN), bits)

    def awkward(self, shape: Shape, flavour: Flavour) -> Bits:
        if flavour == "ordinary":
            return self.ordinary(shape)
        if flavour == "subnormal":
            return self.with_zeros(self.ordinary(shape, (-_BIAS, 2 - _BIAS)))
        # Only three, far apart and none in the last quarter, so that most rows stay finite.
        bits = self.ordinary(shape)
        for quarter, special in enumerate((SIGN | INFINITY, CANONICAL_NAN, INFINITY)):
            bits.flat[bits.size * quarter // 4] = special
        return bits


Draw = Callable[[Samples], Bits]


@dataclass(frozen=True)
class Case:
    """`function` gets the operands in order. Each is a shape to fill, or a way to draw it."""

    name: str
    function: Callable[..., Tensor]
    operands: Mapping[str, Shape | Draw]
    flavour: Flavour = "ordinary"  # of the operand `awkward`; the others stay of ordinary size
    awkward: str = ""

    def run(self, seed: int) -> Step:
        samples = Samples(seed, self.name)
        leaves = {name: from_bits(self._draw(samples, name), True) for name in self.operands}
        y = self.function(*leaves.values())
        y.backward(from_bits(self._draw_shape(samples, "g", y.shape)))
        gradients = {name: leaf.grad for name, leaf in leaves.items()}
        return Step(name=self.name, outputs={"y": y.detach()}, gradients=gradients)

    def _draw(self, samples: Samples, name: str) -> Bits:
        source = self.operands[name]
        return source(samples) if callable(source) else self._draw_shape(samples, name, source)

    def _draw_shape(self, samples: Samples, name: str, shape: Shape) -> Bits:
        if name == self.awkward:
            return samples.awkward(shape, self.flavour)
        bits = samples.ordinary(shape)
        return samples.with_zeros(bits) if self.flavour == "subnormal" and shape else bits


def case(name: str, function: Callable[..., Tensor], /, **operands: Shape | Draw) -> list[Case]:
    return [Case(name, function, operands)]


def in_all_flavours(
    name: str, function: Callable[..., Tensor], /, **operands: Shape | Draw
) -> list[Case]:
    """On ordinary values, then with awkward ones in each operand in turn and in the gradient g."""
    flavours: tuple[Flavour, ...] = ("subnormal", "non-finite")
    shapes = [operand for operand, source in operands.items() if not callable(source)]
    return case(name, function, **operands) + [
        Case(f"{name}, {flavour} {operand}", function, operands, flavour, operand)
        for flavour in flavours
        for operand in (*shapes, "g")
    ]


def sized(shape: Shape, low: int, high: int) -> Draw:
    """Magnitudes from 2**low up to 2**high."""
    return lambda samples: samples.ordinary(shape, (low, high))


def positive(shape: Shape, low: int = -3, high: int = 2) -> Draw:
    return lambda samples: samples.ordinary(shape, (low, high)) & np.uint32(SIGN - 1)


def given(values: Tensor) -> Draw:
    return lambda samples: values.bits()


def edges_down(samples: Samples) -> Bits:
    """A square whose row i is edge value i. With `edges_across` it makes every pair."""
    return edges_across(samples).T


def edges_across(samples: Samples) -> Bits:
    return np.tile(np.array(EDGES, np.uint32), (len(EDGES), 1))


def edges(samples: Samples) -> Bits:
    return np.array([EDGES], np.uint32)
