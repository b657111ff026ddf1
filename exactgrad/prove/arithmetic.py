"""Operations of two and three arguments, on hard operands, case by case against the soft-float."""

from collections.abc import Callable, Sequence
from functools import partial
from hashlib import sha256
from itertools import product
from typing import NamedTuple, TypeAlias

import numpy as np

from exactgrad import ops
from exactgrad import softfloat as sf
from exactgrad.backends.arrays import Bits, Indices, canonical_bits
from exactgrad.backends.formula import Formula, Scalar, fma, select
from exactgrad.backends.reference import power_of
from exactgrad.backends.selection import current_backend
from exactgrad.prove.keys import Key, elementwise_key
from exactgrad.prove.proof import QUICK, Proof, Result, check_elementwise
from exactgrad.recipes.case import EDGES, Samples
from exactgrad.tensors import Tensor, array_of, wrap

_ONE = 1 << 23  # the hidden bit
_FRACTION = _ONE - 1
_FIELDS = 256
_BOUNDARIES = np.array(
    [
        *(0, 1, 2, 3, _FRACTION, _FRACTION - 1, _FRACTION - 2),
        *(0x400000, 0x400001, 0x3FFFFF, 0x200000, 0x600000, 0x555555, 0x2AAAAA),
        *(0x3504F3, 0x3504F4),  # either side of √2
    ]
)

# Gets random fractions for a and b, the gap between their exponents, and a number from 0 to 255.
_Family: TypeAlias = Callable[[Indices, Indices, Indices, Indices], tuple[Indices, Indices]]

_LONE_STRIDE = 1021
_LESS, _EQUAL, _GREATER, _UNORDERED = 1, 2, 3, 4
_CODES = {code: sf.from_number(code) for code in (_LESS, _EQUAL, _GREATER, _UNORDERED)}


class Arithmetic(Proof):
    method = (
        "every pair of exponents, with boundary significands, cancellations, ties and results at "
        "the ends of the range, against the reference"
    )

    def __init__(self, name: str) -> None:
        self.name = name

    def key(self, backends: Sequence[str]) -> Key:
        operation, definition, arity, _ = CASES[self.name]
        judge = f"{definition.__module__}:{definition.__name__}"
        return elementwise_key(operation, arity, backends, [judge])

    def check(self, piece: str, backends: Sequence[str]) -> Result:
        inputs = self._inputs(piece)
        right = self._compare(inputs, backends)
        if piece == QUICK:  # an operand that is one number takes another path through a kernel
            rows = [bits[::_LONE_STRIDE] for bits in inputs]
            for which, lone in product(range(len(rows)), (*EDGES, sf.from_number(2))):
                given = [*rows[:which], np.array(lone, np.uint32), *rows[which + 1 :]]
                self._compare(given, backends)
        return Result(len(right), len(right), digest=sha256(right.astype("<u4").data).hexdigest())

    def _compare(self, inputs: Sequence[Bits], backends: Sequence[str]) -> Bits:
        case, columns = CASES[self.name], (bits.tolist() for bits in np.broadcast_arrays(*inputs))
        right = canonical_bits(np.array(list(map(case.definition, *columns)), np.uint32))
        check_elementwise(self.name, case.operation, inputs, backends, "the reference", right)
        return right

    def _inputs(self, piece: str) -> tuple[Bits, ...]:
        case, samples = CASES[self.name], Samples(0, f"{self.name} {piece}")
        if piece == QUICK:
            every = pairs(samples, np.arange(256), [1] * FAMILIES)
            # Half of the families for each pair of exponents, like a chequerboard.
            kept = np.indices((FAMILIES, 256, 256)).sum(axis=0).ravel() % 2 == 0
            a, b = (bits[kept] for bits in every)
        else:
            counts = [BOUNDARY_PAIRS, *[case.each] * (FAMILIES - 1)]
            a, b = pairs(samples, np.array([int(piece, 16)]), counts)
        if self.name == "pow":
            return with_moderate_powers(samples, a, b)
        return (a, b) if case.arity == 2 else (a, b, addends(samples, a, b))


class _Case(NamedTuple):
    operation: Callable[..., Tensor]
    definition: Callable[..., int]
    arity: int = 2
    # Cases of each family but the first, for each pair of exponents: just over 10⁸ in all.
    each: int = 182


def _mapped(formula: Formula, *tensors: Tensor) -> Tensor:
    be = current_backend()
    return wrap(be.map(formula, *(array_of(tensor, be) for tensor in tensors)))


def _relation(a: Scalar, b: Scalar) -> Scalar:
    """Each of <, ≤ and = decides a part of the answer."""
    at_most = select(a < b, _LESS, select(a == b, _EQUAL, 0))
    return select(a <= b, at_most, select(a > b, _GREATER, select(a == b, 0, _UNORDERED)))


def _soft_relation(a: int, b: int) -> int:
    if sf.le(a, b):
        return _CODES[_LESS if sf.lt(a, b) else _EQUAL]
    return _CODES[_GREATER if sf.lt(b, a) else _UNORDERED]


def _soft_unfused(a: int, b: int, c: int) -> int:
    return sf.add(sf.mul(a, b), c)


CASES = {
    **{name: _Case(getattr(ops, name), getattr(sf, name)) for name in ("add", "sub", "mul", "div")},
    "pow": _Case(ops.pow, power_of, each=158),
    "maximum": _Case(ops.maximum, sf.maximum),
    "minimum": _Case(ops.minimum, sf.minimum),
    "compare": _Case(partial(_mapped, _relation), _soft_relation),
    "fma": _Case(partial(_mapped, fma), sf.fma, 3, each=16),
    "unfused": _Case(partial(_mapped, lambda a, b, c: a * b + c), _soft_unfused, 3, each=16),
}


def pairs(samples: Samples, first_fields: Indices, counts: Sequence[int]) -> tuple[Bits, Bits]:
    """So many cases of each family, for these exponent fields of a and all of b."""
    a_field, b_field = first_fields[:, None, None], np.arange(_FIELDS)[:, None]
    lefts, rights = [], []
    for family, count in zip(_FAMILIES, counts, strict=True):
        shape = (len(first_fields), _FIELDS, count)
        choice = (samples.integers(0, 256, (*shape[:2], 1)) + np.arange(count)) % 256
        a, b = samples.integers(0, 2 * _ONE, (2, *shape))  # the top bit will be the sign
        left, right = family(a & _FRACTION, b & _FRACTION, a_field - b_field, choice)
        lefts.append(_packed(a >> 23, a_field, left))
        rights.append(_packed(b >> 23, b_field, right))
    return np.concatenate(lefts), np.concatenate(rights)


def addends(samples: Samples, a: Bits, b: Bits) -> Bits:
    """For a · b + c: half nearly cancel the product, the rest lie up to 2⁵⁰ times from it."""
    left, right = a.astype(np.int64), b.astype(np.int64)
    product = (_ONE | left & _FRACTION) * (_ONE | right & _FRACTION) >> 23
    carry = product >> 24
    field = (left >> 23 & 255) + (right >> 23 & 255) - 127 + carry
    choice, noise = samples.integers(0, 200, a.shape), samples.integers(0, 2 * _ONE, a.shape)
    cancels = choice >= 100
    return _packed(
        np.where(cancels, 1 ^ (left ^ right) >> 31, noise >> 23),
        np.clip(np.where(cancels, field, field + choice - 50), 0, 255),
        np.where(cancels, (product >> carry) + _nudge(choice), noise),
    )


def with_moderate_powers(samples: Samples, a: Bits, b: Bits) -> tuple[Bits, Bits]:
    """One more case in eight, in which a is positive and aᵇ is mostly neither 0, 1 nor ∞."""
    base = a[::8].astype(np.int64) & 0x7FFFFFFF
    distance = abs(base - 0x3F800000)  # about 2²³ · |log₂ a|
    places = np.searchsorted(1 << np.arange(31, dtype=np.int64), distance)
    power = b[::8].astype(np.int64)
    field = 127 + 30 - places - samples.integers(0, 12, base.shape)
    return np.append(a, base.astype(np.uint32)), np.append(b, _packed(power >> 31, field, power))


def _packed(sign: Indices, field: Indices, fraction: Indices) -> Bits:
    return (sign << 31 | field << 23 | fraction & _FRACTION).astype(np.uint32).ravel()


def _nudge(choice: Indices) -> Indices:
    return choice % 5 - 2


def _boundaries(a: Indices, b: Indices, gap: Indices, choice: Indices) -> tuple[Indices, Indices]:
    return _BOUNDARIES[choice // 16], _BOUNDARIES[choice % 16]


def _cancelling(a: Indices, b: Indices, gap: Indices, choice: Indices) -> tuple[Indices, Indices]:
    """Nearly equal numbers, also across the edge of a binade."""
    small = b >> (choice % 24)
    left = np.where(gap == 0, a, np.where(gap > 0, choice % 4, _FRACTION - small))
    return left, np.where(gap == 0, a ^ small, np.where(gap > 0, _FRACTION - small, choice % 4))


def _tied_sum(a: Indices, b: Indices, gap: Indices, choice: Indices) -> tuple[Indices, Indices]:
    """What the smaller operand has below the sum's last place is a half, or nearly."""
    lost = np.clip(abs(gap) + choice % 3 - 1, 1, 24)
    smaller = ((b >> lost << lost) | (1 << (lost - 1))) + _nudge(choice) // 2
    return np.where(gap < 0, smaller, a), np.where(gap < 0, a, smaller)


def _tied_product(a: Indices, b: Indices, gap: Indices, choice: Indices) -> tuple[Indices, Indices]:
    """Odd significands of 25 or 26 bits together: the product has one bit too many, or two."""
    cut = choice % 22 + 1
    other_cut = 22 + choice // 128 - cut
    return (a >> cut | 1) << cut, (b >> other_cut | 1) << other_cut


def _short(a: Indices, b: Indices, gap: Indices, choice: Indices) -> tuple[Indices, Indices]:
    """Exact products and quotients, which become ties among the subnormals; and whole powers."""
    cut, other_cut = choice % 16 + 8, choice // 16 + 8
    return a >> cut << cut, b >> other_cut << other_cut


def _reciprocal(a: Indices, b: Indices, gap: Indices, choice: Indices) -> tuple[Indices, Indices]:
    """A product next to a power of two: at the ends of the range, overflow or tininess."""
    return a, 2 * _ONE * _ONE // (_ONE + a) + _nudge(choice)


def _near_quotient(
    a: Indices, b: Indices, gap: Indices, choice: Indices
) -> tuple[Indices, Indices]:
    """a is about b times the midpoint of two neighbouring numbers."""
    product = (_ONE + b) * (2 * (_ONE + a) + 1) >> 23
    return np.where(product >= 4 * _ONE, (product + 2) >> 2, (product + 1) >> 1), b


def _any(a: Indices, b: Indices, gap: Indices, choice: Indices) -> tuple[Indices, Indices]:
    return a, b


_FAMILIES: tuple[_Family, ...] = (
    _boundaries,
    _cancelling,
    _tied_sum,
    _tied_product,
    _short,
    _reciprocal,
    _near_quotient,
    _any,
)
FAMILIES = len(_FAMILIES)
BOUNDARY_PAIRS = len(_BOUNDARIES) ** 2  # the first family's
