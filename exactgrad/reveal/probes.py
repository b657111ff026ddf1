"""A function of which only the results are known, and the inputs to probe it with."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from exactgrad.backends.arrays import Array
from exactgrad.errors import ArgumentError

MIN_TERMS, MAX_TERMS = 3, 1 << 16
_ALIGNMENT = 64

# The terms of a sum, or the two factors of a dot product's terms.
Inputs: TypeAlias = tuple[Array, ...]


class UnexplainedError(Exception):
    """The function does something that no model here does. The message says what."""


def check_terms(n: int) -> None:
    if not MIN_TERMS <= n <= MAX_TERMS:
        raise ArgumentError(f"the number of terms must be from {MIN_TERMS} to {MAX_TERMS:,}")


class Box:
    def __init__(self, function: Callable[..., float], is_dot: bool, n: int) -> None:
        check_terms(n)
        self.is_dot, self.n, self.calls = is_dot, n, 0
        self._function = function
        self._ones = np.ones(n, np.float32)
        self._arguments = [_aligned(n) for _ in range(1 + is_dot)]

    def __call__(self, inputs: Inputs) -> float:
        # Copies, because the function may overwrite its arguments.
        for argument, values in zip(self._arguments, inputs, strict=True):
            argument[:] = values
        self.calls += 1
        return self._function(*self._arguments)

    def total(self, terms: Array) -> float:
        return self((terms, self._ones) if self.is_dot else (terms,))

    def sparse(self, terms: Mapping[int, float], factors: Mapping[int, float] = {}) -> float:
        """Every other term is 0, and every other factor 1."""
        a, b = np.zeros(self.n, np.float32), self._ones.copy()
        for array, values in ((a, terms), (b, factors)):
            for index, value in values.items():
                array[index] = value
        return self((a, b) if self.is_dot else (a,))


def _aligned(n: int) -> Array:
    """Some kernels add in another order when an array starts at another address."""
    room = np.zeros(n + _ALIGNMENT, np.float32)
    first = -room.ctypes.data % _ALIGNMENT // room.itemsize
    return room[first : first + n]


@dataclass(frozen=True)
class Scale:
    # Exponents: of a term that swallows small ones, and of a small one.
    high: int
    low: int
    # The largest exponent, up or down, of a random term.
    spread: int

    @property
    def huge(self) -> float:
        return 2.0**self.high

    @property
    def tiny(self) -> float:
        return 2.0**self.low


WIDE, BINARY16 = Scale(100, -100, 100), Scale(15, -24, 6)


def find_scale(box: Box) -> Scale:
    for index in (0, box.n // 2, box.n - 1):
        for term in (1.0, -3.0):
            if (result := box.sparse({index: term})) != term:
                raise UnexplainedError(
                    f"it is not a sum: with term {index} set to {term:g} and the rest to 0, "
                    f"it gives {result!r}"
                )
    for scale in (WIDE, BINARY16):
        pairs = ((0, box.n - 1), (box.n - 1, 0))
        if all(box.sparse({i: x, j: x}) == 2 * x for i, j in pairs for x in _probes(scale)):
            return scale
    raise UnexplainedError("it is not a floating-point sum: x + x is not 2x for large or small x")


def _probes(scale: Scale) -> tuple[float, float]:
    return scale.huge / 2, scale.tiny


TRIALS = 120


def trials(box: Box, scale: Scale) -> Iterator[Inputs]:
    """Every mix of: close or far magnitudes; plain or cancelling terms; all or a few of them."""
    random, count = np.random.RandomState(0), 1 + box.is_dot
    spreads = [min(spread, scale.spread) // count for spread in (2, 6, 16, 40, 100)]
    for trial in range(TRIALS):
        places = random.permutation(box.n)
        if trial % 3 == 2:
            places = places[: random.randint(3, 17)]
        factors = [_floats(random, len(places), spreads[trial % 5]) for _ in range(count)]
        if trial % 2:
            # The true sum is then next to nothing, and the result is the rounding errors alone.
            pairs = (len(places) - 1) // 2
            for sign, values in zip((-1, 1), factors, strict=False):
                values[pairs : 2 * pairs] = sign * values[:pairs]
        inputs = np.zeros((count, box.n), np.float32)
        inputs[:, places] = factors
        yield tuple(inputs)


def _floats(random: np.random.RandomState, count: int, spread: int) -> Array:
    significands = random.randint(1 << 23, 1 << 24, count) * random.choice([-1, 1], count)
    exponents = random.randint(-spread, spread, count, np.intc)
    values: Array = np.ldexp(significands.astype(np.float64), exponents - 23).astype(np.float32)
    return values
