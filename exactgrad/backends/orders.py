"""Orders of summation by name. Each says how a backend's sums and products are put together.

Kernels carry out the contract's own order themselves. The others, in which other projects' kernels
add, are functions of the terms. The terms' axis comes first, so that every step works on many sums
at once, and −0 stands in for an absent term: x + −0 is always x.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from math import prod
from typing import ClassVar, TypeAlias

import numpy as np

from exactgrad.backends.arrays import (
    Array,
    Bits,
    broadcast_shapes,
    canonical_bits,
    floats_from_bits,
    nan_mask,
)
from exactgrad.backends.formula import Formula, fma, select
from exactgrad.backends.kernels import Kernels
from exactgrad.backends.narrowing import limits, rounded
from exactgrad.backends.spans import Spans
from exactgrad.errors import ArgumentError
from exactgrad.softfloat.formats import (
    BINARY32,
    MAGNITUDE,
    NARROW_FORMATS,
    NON_FINITE,
    SIGN,
    Format,
    narrow_name,
    unpack,
    with_sign,
)
from exactgrad.softfloat.nan import canonical_nan
from exactgrad.softfloat.rounding import round_to_format
from exactgrad.softfloat.tensor_cores import CHIPS, WIDENED_ORDER, Core, find_core, known_pairs

RUN_LENGTH = 256

# Gets the terms, or their two factors: arrays of one shape, with at least one term and one sum.
Total: TypeAlias = Callable[[Kernels, Sequence[Array]], Array]
_TERMS_AT_ONCE = 1 << 21


# A binary32 sum is Σ digit[i] · 2^(8i − 149). A term adds under 2³¹ to a digit, so 2³² fit.
_DIGIT_BITS, _DIGITS = 8, 32
_SUMS_AT_ONCE = 1 << 12

DEFAULT_ORDER = "runs"
MAX_WIDTH = 1 << 20
_WITH_WIDTH = re.compile(r"(lanes|warp|strided):([0-9]{1,20})(:fma)?")


@dataclass(frozen=True)
class Order:
    """Terms are added one by one, in runs of `run` if that is given."""

    # From +0 and by ascending index, so that a start of +0 changes nothing.
    is_chain: ClassVar[bool] = True
    # Nor do masked terms at the end, so a product may be cut up and they may be left out.
    may_split: ClassVar[bool] = True

    name: str
    run: int | None

    def sum(
        self, kernels: Kernels, a: Array, b: Array | None, start: Array | None, spans: Spans | None
    ) -> Array:
        return kernels.sum(a, b, start, spans, self.run)

    def matmul(
        self,
        kernels: Kernels,
        a: Array,
        b: Array,
        start: Array | None,
        terms: Spans | None,
        wanted: Spans | None,
    ) -> Array:
        return kernels.matmul(a, b, start, terms, wanted, self.run)


@dataclass(frozen=True)
class FusedOrder(Order):
    """Each product enters its run by fused multiply-add."""

    # A product that underflows can leave a total of −0, which a masked term turns into +0.
    may_split: ClassVar[bool] = False

    run: int

    def sum(
        self, kernels: Kernels, a: Array, b: Array | None, start: Array | None, spans: Spans | None
    ) -> Array:
        if b is None:
            return super().sum(kernels, a, b, start, spans)
        return kernels.fused_dot(a, b, start, spans, self.run)

    def matmul(
        self,
        kernels: Kernels,
        a: Array,
        b: Array,
        start: Array | None,
        terms: Spans | None,
        wanted: Spans | None,
    ) -> Array:
        return kernels.fused_matmul((a, b, start, terms, wanted), self.run)


def apply(kernels: Kernels, formula: Formula, *arrays: Array, spans: Spans | None = None) -> Array:
    shape = broadcast_shapes(*[x.shape for x in arrays])
    return kernels.map(formula, arrays, shape, spans)[0]


def plus(kernels: Kernels, a: Array, b: Array) -> Array:
    return apply(kernels, lambda a, b: a + b, a, b)


def rounded_terms(kernels: Kernels, factors: Sequence[Array]) -> Array:
    return factors[0] if len(factors) == 1 else apply(kernels, lambda a, b: a * b, *factors)


@dataclass(frozen=True)
class TensorCoreOrder(Order):
    """Binary32 matrix products are a chip's. Every other sum is under `runs`."""

    is_chain: ClassVar[bool] = False
    may_split: ClassVar[bool] = False

    chip: str
    format: str | None  # the bridge takes a missing one from each product's own dtype

    def matmul(
        self,
        kernels: Kernels,
        a: Array,
        b: Array,
        start: Array | None,
        terms: Spans | None,
        wanted: Spans | None,
    ) -> Array:
        if kernels.format is not BINARY32:
            return super().matmul(kernels, a, b, start, terms, wanted)
        if self.format is None:
            raise ArgumentError(
                f"outside the PyTorch bridge the order {self.name} needs a format, as in "
                f"{self.name}:binary16; there are {known_pairs()}"
            )
        core = find_core(self.chip, self.format)
        bounds = [kernels.constant(bound) for bound in limits(NARROW_FORMATS[self.format])]
        a, b = (apply(kernels, rounded, x, *bounds) for x in (a, b))
        live = None if terms is None else terms.mask(a.shape[-1])
        if live is not None:
            [a] = _masked(kernels, kernels.adopt(live.astype(np.float32)), a)
        multiply = partial(_in_groups, kernels) if core.is_widened else kernels.mma
        y = multiply(a, b, live, core)
        y = y if start is None else plus(kernels, start, y)
        return y if wanted is None else apply(kernels, lambda y: y, y, spans=wanted)


def _in_groups(kernels: Kernels, a: Array, b: Array, live: Array | None, core: Core) -> Array:
    """Each group of terms is a product of its own, and IEEE's addition joins them."""
    core, depth, size = core._replace(is_widened=False), a.shape[-1], len(WIDENED_ORDER)
    total = kernels.mma(a[..., :0], b[..., :0, :], None, core)
    terms = [x.swapaxes(0, axis) for x, axis in ((a, -1), (b, -2))]
    zeros = [kernels.broadcast_to(kernels.constant(0), (1, *x.shape[1:])) for x in terms]
    a, b = (kernels.concat(both, 0) for both in zip(terms, zeros, strict=True))
    for first in range(0, depth, size):
        ids = np.minimum(first + np.array(WIDENED_ORDER, np.int64), depth)
        factors = kernels.take(a, ids).swapaxes(0, -1), kernels.take(b, ids).swapaxes(0, -2)
        mask = None if live is None else live[:, np.minimum(ids, depth - 1)]
        total = plus(kernels, total, kernels.mma(*factors, mask, core))
    return total


@dataclass(frozen=True)
class TermOrder(Order):
    """An order that is no single chain, but one function of all the terms."""

    is_chain: ClassVar[bool] = False
    may_split: ClassVar[bool] = False

    total: Total

    def sum(
        self, kernels: Kernels, a: Array, b: Array | None, start: Array | None, spans: Spans | None
    ) -> Array:
        live = None if spans is None else spans.mask(a.shape[-1])
        return self._from(kernels, start, [a] if b is None else [a, b], live)

    def matmul(
        self,
        kernels: Kernels,
        a: Array,
        b: Array,
        start: Array | None,
        terms: Spans | None,
        wanted: Spans | None,
    ) -> Array:
        live = None if terms is None else terms.mask(a.shape[-1])[:, None, :]
        factors = [a[..., :, None, :], b.swapaxes(-1, -2)[..., None, :, :]]
        y = self._from(kernels, start, factors, live)
        return y if wanted is None else apply(kernels, lambda y: y, y, spans=wanted)

    def _from(
        self, kernels: Kernels, start: Array | None, factors: list[Array], live: Array | None
    ) -> Array:
        """start + Σ along the last axis."""
        shape = broadcast_shapes(*[x.shape for x in factors])
        if 0 in shape:
            total = kernels.broadcast_to(kernels.constant(0), shape[:-1])
        else:
            mask = [] if live is None else [kernels.adopt(live.astype(np.float32))]
            last_first = (len(shape) - 1, *range(len(shape) - 1))
            arrays = [kernels.broadcast_to(x, shape).transpose(last_first) for x in mask + factors]
            total = self._in_pieces(kernels, arrays, bool(mask))
        return total if start is None else plus(kernels, start, total)

    def _in_pieces(self, kernels: Kernels, arrays: list[Array], first_is_mask: bool) -> Array:
        """A product has far more terms than memory holds."""
        shape = arrays[0].shape
        axis = next((axis for axis in range(1, len(shape)) if shape[axis] > 1), None)
        if axis is None or prod(shape) <= _TERMS_AT_ONCE:
            return self.total(kernels, _masked(kernels, *arrays) if first_is_mask else arrays)
        middle, before = shape[axis] // 2, (slice(None),) * axis
        halves = [
            self._in_pieces(kernels, [x[(*before, half)] for x in arrays], first_is_mask)
            for half in (slice(middle), slice(middle, None))
        ]
        return kernels.concat(halves, axis - 1)


def _masked(kernels: Kernels, live: Array, *factors: Array) -> list[Array]:
    """Both factors of a masked term become +0, so that it is +0 fused or not."""
    return [apply(kernels, lambda live, x: select(live == 0, 0, x), live, x) for x in factors]


def pairwise(kernels: Kernels, factors: Sequence[Array]) -> Array:
    terms = rounded_terms(kernels, factors)
    while len(terms) > 1:
        pairs = _in_rows(kernels, terms, 2)
        terms = plus(kernels, pairs[:, 0], pairs[:, 1])
    return terms[0, ...]


def lanes(width: int, is_fused: bool, kernels: Kernels, factors: Sequence[Array]) -> Array:
    steps, remaining = divmod(len(factors[0]), width)
    total = None
    if steps:
        rows = [_in_rows(kernels, x[: steps * width], width) for x in factors]
        if is_fused and len(factors) == 2:
            slots = kernels.constant(0)
            for step in range(steps):
                slots = apply(kernels, fma, rows[0][step], rows[1][step], slots)
        else:
            slots = _one_by_one(kernels, rows)
        total = _halving_tree(kernels, slots)
    return (
        _one_by_one(kernels, [x[steps * width :] for x in factors], total) if remaining else total
    )


def warp(width: int, kernels: Kernels, factors: Sequence[Array]) -> Array:
    terms = rounded_terms(kernels, factors)
    occupied = 1 << (len(terms) - 1).bit_length()
    rows = _in_rows(kernels, terms, min(width, occupied))
    return _halving_tree(kernels, _one_by_one(kernels, [rows[1:]], rows[0]))


def strided(stride: int, kernels: Kernels, factors: Sequence[Array]) -> Array:
    terms = rounded_terms(kernels, factors)
    slots = _one_by_one(kernels, [_in_rows(kernels, terms, min(stride, len(terms)))])
    return _one_by_one(kernels, [slots])


def _in_rows(kernels: Kernels, terms: Array, width: int) -> Array:
    """Term j is in row ⌊j / width⌋ and slot j mod width."""
    if missing := -len(terms) % width:
        nothing = kernels.adopt(floats_from_bits(SIGN, ()))
        terms = kernels.concat(
            [terms, kernels.broadcast_to(nothing, (missing, *terms.shape[1:]))], 0
        )
    return terms.reshape(len(terms) // width, width, *terms.shape[1:])


def _one_by_one(kernels: Kernels, factors: Sequence[Array], start: Array | None = None) -> Array:
    if len(factors[0]) == 0:
        return start
    a, *b = (x.transpose((*range(1, x.ndim), 0)) for x in factors)
    return kernels.sum(a, b[0] if b else None, start, None, None)


def _halving_tree(kernels: Kernels, slots: Array) -> Array:
    while half := len(slots) // 2:
        slots = plus(kernels, slots[:half], slots[half:])
    return slots[0, ...]


def exact(kernels: Kernels, factors: Sequence[Array]) -> Array:
    """The true sum, rounded once: in integers on the host, as no chain of sums can hold it."""
    terms = canonical_bits(rounded_terms(kernels, factors))
    columns, fmt = terms.reshape(len(terms), -1), kernels.format
    totals: list[int] = []
    for first in range(0, columns.shape[1], _SUMS_AT_ONCE):
        totals += _totals(columns[:, first : first + _SUMS_AT_ONCE], fmt)
    return kernels.adopt(floats_from_bits(totals, terms.shape[1:], fmt))


def _totals(columns: Bits, fmt: Format) -> list[int]:
    word = columns.dtype.type
    has_nan = nan_mask(columns).any(axis=0)
    rises = has_nan | (columns == word(fmt.infinity)).any(axis=0)
    falls = has_nan | (columns == word(fmt.infinity | fmt.sign_bit)).any(axis=0)
    sums = _binary32_sums(columns) if fmt is BINARY32 else _sums(columns, fmt)
    return [
        _non_finite(up, down, fmt)
        if up or down
        else round_to_format(total < 0, abs(total), fmt.min_quantum, None, fmt)
        for total, up, down in zip(sums, rises, falls, strict=True)
    ]


def _sums(columns: Bits, fmt: Format) -> list[int]:
    """Of each column's finite terms, in units of the least subnormal."""
    return [
        sum(
            (-significand if negative else significand) << (exponent - fmt.min_quantum)
            for negative, significand, exponent in (unpack(bits, fmt) for bits in column)
            if exponent != NON_FINITE
        )
        for column in columns.T.tolist()
    ]


def _binary32_sums(columns: Bits) -> list[int]:
    """The same, sooner."""
    bits, count = columns.astype(np.int64), columns.shape[1]
    magnitude = bits & MAGNITUDE
    binade = np.maximum((magnitude >> BINARY32.fraction_bits) - 1, 0)
    shifted = (magnitude - (binade << BINARY32.fraction_bits)) << (binade % _DIGIT_BITS)
    places = (np.arange(count) * _DIGITS + binade // _DIGIT_BITS).astype(np.intp)
    digits = np.zeros(count * _DIGITS, np.int64)
    np.add.at(digits, places.ravel(), np.where(bits == magnitude, shifted, -shifted).ravel())
    return [
        sum(digit << (place * _DIGIT_BITS) for place, digit in enumerate(row) if digit)
        for row in digits.reshape(count, _DIGITS).tolist()
    ]


def _non_finite(rises: bool, falls: bool, fmt: Format) -> int:
    return canonical_nan(fmt) if rises and falls else with_sign(falls, fmt.infinity, fmt)


_PLAIN = {
    order.name: order
    for order in (
        Order("runs", RUN_LENGTH),
        FusedOrder("runs:fma", RUN_LENGTH),
        Order("sequential", None),
        TermOrder("pairwise", None, pairwise),
        TermOrder("exact", None, exact),
    )
}
_CHOICES = ", ".join([*_PLAIN, "lanes:W", "lanes:W:fma", "warp:W", "strided:T", "mma:CHIP:FORMAT"])


def find_order(name: str) -> Order:
    """Letter case and spaces make no difference; the order's own `name` is the proper spelling."""
    return _order(str(name))


@lru_cache(maxsize=256)
def _order(name: str) -> Order:
    clean = ":".join(part.strip() for part in name.lower().split(":"))
    if clean in _PLAIN:
        return _PLAIN[clean]
    if clean.partition(":")[0] == "mma":
        return _tensor_core_order(*clean.split(":", 2)[1:])
    match = _WITH_WIDTH.fullmatch(clean)
    if not match or (match[3] and match[1] != "lanes"):
        raise ArgumentError(f"unknown order {name!r}; choose from {_CHOICES}, as in lanes:16")
    kind, width, fused = match[1], int(match[2]), match[3] or ""
    if not 1 <= width <= MAX_WIDTH:
        raise ArgumentError(f"the number in the order {clean} must be from 1 to {MAX_WIDTH:,}")
    if kind != "strided" and width & (width - 1):
        raise ArgumentError(f"the order {kind} needs a width that is a power of two, not {width}")
    totals = {
        "lanes": partial(lanes, width, bool(fused)),
        "warp": partial(warp, width),
        "strided": partial(strided, width),
    }
    return TermOrder(f"{kind}:{width}{fused}", None, totals[kind])


def _tensor_core_order(chip: str = "", format: str | None = None) -> Order:
    if format is None:
        if chip not in CHIPS:
            raise ArgumentError(f"there is no chip {chip!r:.40}; there are {known_pairs()}")
        return TensorCoreOrder(f"mma:{chip}", RUN_LENGTH, chip, None)
    find_core(chip, format)
    return TensorCoreOrder(
        f"mma:{chip}:{narrow_name(format)}", RUN_LENGTH, chip, narrow_name(format)
    )
