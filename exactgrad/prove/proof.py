"""A proof is a list of independent pieces, so that it can be stopped, resumed and shared out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from exactgrad.backends.arrays import Array, Bits, canonical_bits, to_host
from exactgrad.backends.selection import current_backend, use_backend
from exactgrad.errors import ExactGradError
from exactgrad.goldens.chain import digest_of_group
from exactgrad.goldens.golden import describe_bits
from exactgrad.prove.keys import Key
from exactgrad.tensors import Tensor, array_of, wrap

QUICK = "quick"
# An exhaustive proof's pieces: an input's first byte, or a first operand's exponent field.
SLICES = tuple(f"{number:02X}" for number in range(256))


class Counterexample(NamedTuple):
    case: str
    culprit: str
    found: str
    judge: str
    expected: str

    def __str__(self) -> str:
        return f"{self.case}: {self.culprit} gives {self.found}, {self.judge} {self.expected}"


class DisprovedError(Exception):
    def __init__(self, counterexample: Counterexample) -> None:
        super().__init__(counterexample)
        self.counterexample = counterexample


class UndecidedError(ExactGradError):
    """A piece that is neither proved nor disproved."""


@dataclass(frozen=True)
class Result:
    """What some pieces covered. The digest is of the right results, so it is the same anywhere."""

    cases: int
    by_reference: int
    close_calls: int = 0
    digest: str = field(kw_only=True)

    @classmethod
    def of(cls, parts: Sequence[Self]) -> Self:
        return cls(
            sum(part.cases for part in parts),
            sum(part.by_reference for part in parts),
            sum(part.close_calls for part in parts),
            digest=digest_of_group(part.digest for part in parts),
        )


class Proof(ABC):
    name: str
    method: str

    def pieces(self, exhaustive: bool) -> Sequence[str]:
        return SLICES if exhaustive else (QUICK,)

    @abstractmethod
    def key(self, backends: Sequence[str]) -> Key: ...

    @abstractmethod
    def check(self, piece: str, backends: Sequence[str]) -> Result:
        """Raises DisprovedError at the first difference; a solver may raise UndecidedError."""


def check_elementwise(
    name: str,
    operation: Callable[..., Tensor],
    operands: Sequence[Bits],
    backends: Sequence[str],
    judge: str,
    expected: Bits,
) -> None:
    for backend in backends:
        with use_backend(backend):
            result = operation(*(wrap(bits.view(np.float32)) for bits in operands))
            found = to_host(array_of(result, current_backend()))
        require_same(name, backend, found, judge, expected, np.broadcast_arrays(*operands))


def require_same(
    case: str, culprit: str, found: Array, judge: str, expected: Bits, operands: Sequence[Bits] = ()
) -> None:
    """The first element that differs is named by its operands if it has any, or else its index."""
    if np.array_equal(found.view(np.uint32), expected):
        return
    bits = canonical_bits(found)
    if (differs := bits != expected).any():
        at = tuple(int(i) for i in np.unravel_index(differs.argmax(), differs.shape))
        ours, theirs, *inputs = (describe_bits(int(x[at])) for x in (bits, expected, *operands))
        case += f" of {' and '.join(inputs)}" if inputs else f", at {list(at)}"
        raise DisprovedError(Counterexample(case, culprit, ours, judge, theirs))
