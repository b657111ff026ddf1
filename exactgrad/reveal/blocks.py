"""A dot product that adds as tensor cores do: in blocks whose terms are aligned and cut.

Probes give the block, the kept bits and the format. The roundings are those that replay every
trial, and a chip matches if its definition does.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import product, takewhile
from math import isfinite
from typing import NamedTuple, TypeAlias

import numpy as np

from exactgrad import softfloat as sf
from exactgrad.backends.arrays import Array
from exactgrad.errors import ArgumentError
from exactgrad.reveal.blackbox import BlackBox
from exactgrad.scripts.script import ScriptError
from exactgrad.softfloat.context import ROUNDINGS
from exactgrad.softfloat.formats import BINARY16, BINARY32, NARROW_FORMATS, Format, unpack
from exactgrad.softfloat.rounding import drop_bits, round_to_format
from exactgrad.softfloat.tensor_cores import (
    CHIPS,
    RESULTS,
    WIDENED_ORDER,
    Core,
    Pairs,
    accumulate,
    block_terms,
    find_core,
)

# Exponents of a large term and of the least, which fp8 factors and a binary16 result all reach.
_HIGH, _LOW = 14, -18
_LONGEST_BLOCK = 256
_MOST_PRODUCTS = 256  # in one trial, so that a binary16 sum cannot overflow

# By index: a significand and an exponent.
_Terms: TypeAlias = dict[int, tuple[float, int]]


class Match(NamedTuple):
    chip: str
    format: str
    result: str


@dataclass(frozen=True)
class Blocks:
    """A confirmed model. Where a list has several entries, no trial told them apart."""

    core: Core
    fills_block: bool  # else the true block may be longer than all the terms
    term_roundings: list[str]
    sum_roundings: list[tuple[int, str]]  # significant bits, and the mode
    result_bits: int
    chips: list[Match]

    @property
    def orders(self) -> list[str]:
        return [f"mma:{chip}:{name}" for chip, name, result in self.chips if result == "binary32"]


class _Trial(NamedTuple):
    a: list[int]
    b: list[int]
    result: int


def find_blocks(box: BlackBox, count: int) -> Blocks | None:
    """None unless a model gives the function's bits on `count` random inputs."""
    # A function may refuse what its format cannot hold.
    with suppress(ScriptError):
        if box.is_dot and (core := _probe(box)):
            return _confirm(box, core, count)
    return None


def _factors(terms: _Terms) -> tuple[dict[int, float], dict[int, float]]:
    """The two factors share each term's exponent."""
    return (
        {at: x * 2.0 ** (e - e // 2) for at, (x, e) in terms.items()},
        {at: 2.0 ** (e // 2) for at, (_, e) in terms.items()},
    )


def _beside_large(index: int, significand: float, exponent: int) -> _Terms:
    """Terms 0 and 1 set their block's exponent, and cancel."""
    return {0: (1, _HIGH), 1: (-1, _HIGH), index: (significand, exponent)}


def _probe(box: BlackBox) -> Core | None:
    def survives(index: int, exponent: int) -> bool:
        return box.sparse(*_factors(_beside_large(index, 1, exponent))) == 2.0**exponent

    reach = min(box.n, _LONGEST_BLOCK + 1)
    block = [0, 1, *(index for index in range(2, reach) if not survives(index, _LOW))]
    widened = [index for index in WIDENED_ORDER[: len(WIDENED_ORDER) // 2] if index < reach]
    is_plain = block == list(range(len(block)))
    if not 2 < len(block) <= _LONGEST_BLOCK or not (is_plain or block == widened):
        return None
    # Of any three terms a tree adds two first, so if those cancel, the third survives.
    for small, large in ((0, 1), (1, 0)):
        terms: _Terms = {small: (1, _LOW), large: (1, _HIGH), block[2]: (-1, _HIGH)}
        if box.sparse(*_factors(terms)) == 2.0**_LOW:
            return None
    kept = _count(lambda place: survives(block[2], _HIGH - place), _HIGH - _LOW)
    length = len(block) if is_plain else len(WIDENED_ORDER) // 2
    return Core(_format(box, kept), length, kept, is_widened=not is_plain) if kept else None


def _count(holds: Callable[[int], bool], most: int) -> int:
    return len(list(takewhile(holds, range(1, most + 1))))


def _format(box: BlackBox, kept: int) -> Format:
    def gives(result: float, terms: dict[int, float], factors: dict[int, float]) -> bool:
        with suppress(ScriptError):
            return box.sparse(terms, factors) == result
        return False

    most = min(kept, BINARY32.fraction_bits)
    fraction = _count(lambda place: gives(2.0**-place, {0: 1 + 2.0**-place, 1: -1}, {}), most)
    if fraction == BINARY16.fraction_bits and not gives(1, {0: 2.0**20}, {0: 2.0**-20}):
        return BINARY16
    named = [fmt for fmt in NARROW_FORMATS.values() if fmt.fraction_bits == fraction]
    unnamed = BINARY32 if fraction == most else Format(BINARY32.exponent_bits, fraction)
    return max(named, key=lambda fmt: fmt.exponent_bits, default=unnamed)


def _confirm(box: BlackBox, core: Core, count: int) -> Blocks | None:
    inputs = (*_cuts(box, core), *_carries(box, core), *_splits(box), *_random(box, core, count))
    results = [(a, b, box((a, b))) for a, b in inputs]
    if not all(isfinite(y) and sf.to_float(sf.from_number(y)) == y for _, _, y in results):
        return None
    trials = [
        _Trial(a.view(np.uint32).tolist(), b.view(np.uint32).tolist(), sf.from_number(y + 0))
        for a, b, y in results
    ]
    result_bits = max(_significant_bits(trial.result) for trial in trials)

    def replays(total: Callable[[list[int], list[int], int], int]) -> bool:
        return all(_narrowed(total(a, b, 0), result_bits) == y for a, b, y in trials)

    def fits(term_rounding: str, bits: int, sum_rounding: str) -> bool:
        own = core._replace(result_bits=bits)
        own = own._replace(result=BINARY16) if bits == BINARY16.precision else own
        adder = partial(_add_block, sf.Context(term_rounding), sf.Context(sum_rounding))
        return replays(partial(accumulate, core=own, add_block=adder))

    guesses = {result_bits, core.fraction_bits + 1, BINARY32.precision}
    widths = sorted(bits for bits in guesses if result_bits <= bits <= BINARY32.precision)
    found = [each for each in product(ROUNDINGS, widths, ROUNDINGS) if fits(*each)]
    if not found:
        return None

    @cache
    def matches(chip: Core) -> bool:
        length = chip.length if chip.is_widened else min(chip.length, box.n)
        measured = core.length, core.fraction_bits, core.is_widened
        is_alike = (length, chip.fraction_bits, chip.is_widened) == measured
        return is_alike and replays(partial(accumulate, core=chip))

    return Blocks(
        core,
        core.is_widened or core.length < box.n,
        [*dict.fromkeys(each[0] for each in found)],
        [*dict.fromkeys(each[1:] for each in found)],
        result_bits,
        [match for match, chip in _chips(core.operands) if matches(chip)],
    )


def _cuts(box: BlackBox, core: Core) -> Iterator[Array]:
    """Terms between two units, which tell the five roundings apart."""
    unit, index = _HIGH - core.fraction_bits, 4 if core.is_widened else 2
    for sign, (significand, shift) in product((1, -1), [(1.75, 0), (1.25, 0), (1, -1)]):
        yield _dense(box, _beside_large(index, sign * significand, unit + shift))


def _carries(box: BlackBox, core: Core) -> Iterator[Array]:
    """Large terms of one sign and one small term, whose sum needs every bit that it can have."""
    top = _HIGH - core.length.bit_length() + 1
    # In the last block that has room, as a later one may cut the sum again.
    start = (box.n - 3) // core.length * core.length
    places = (WIDENED_ORDER if core.is_widened else range(start, box.n))[: core.length]
    first, *others = (place for place in places if place < box.n)
    for sign, (significand, shift) in product((1, -1), product((1, 1.5), range(6))):
        small = sign * significand, max(top - core.fraction_bits + shift, _LOW + 2)
        yield _dense(box, {first: small, **dict.fromkeys(others, (sign * 1.75, top))})


def _splits(box: BlackBox) -> Iterator[Array]:
    """Even a narrow result shows here whether the last terms were added apart from the first."""
    last = box.n - 1
    yield _dense(box, {0: (1, _LOW), last - 1: (1, _HIGH), last: (-1, _HIGH)})
    for fmt in (BINARY16, NARROW_FORMATS["bfloat16"]):
        # A tie of that format, which the last term breaks only if it is added to nearest.
        tie: _Terms = {0: (1, _HIGH), 1: (1, _HIGH - fmt.precision)}
        yield _dense(box, {**tie, last: (1.5, _HIGH - BINARY32.precision)})


def _dense(box: BlackBox, terms: _Terms) -> Array:
    inputs = np.zeros((2, box.n), np.float32)
    for row, factors in zip(inputs, _factors(terms), strict=True):
        row[list(factors)] = list(factors.values())
    return inputs


def _random(box: BlackBox, core: Core, count: int) -> Iterator[Array]:
    """Normal numbers of the format, whose products are whole numbers of binary16's least."""
    random, fmt = np.random.RandomState(0), core.operands
    lowest = max(fmt.min_quantum + fmt.fraction_bits, min(fmt.fraction_bits - 12, -2))
    for trial in range(count):
        places = random.permutation(box.n)[: _MOST_PRODUCTS if trial % 3 else random.randint(3, 17)]
        shape = (2, len(places))
        significands = random.randint(fmt.hidden_bit, 2 * fmt.hidden_bit, shape)
        exponents = random.randint(lowest if trial % 5 else 2, 4, shape) - fmt.fraction_bits
        factors = significands * random.choice([-1, 1], shape) * 2.0**exponents
        if trial % 2:
            # The result is then mostly what was cut, which even a narrow result shows.
            pairs = (len(places) - 1) // 2
            factors[:, pairs : 2 * pairs] = factors[:, :pairs] * [[-1], [1]]
        inputs = np.zeros((2, box.n), np.float32)
        inputs[:, places] = factors
        yield inputs


def _add_block(for_terms: sf.Context, for_sum: sf.Context, pairs: Pairs, c: int, core: Core) -> int:
    terms, unit = block_terms([pair for pair in pairs if pair[0]], c, core)
    total = sum(
        drop_bits(negative, significand, unit - quantum, for_terms) * (-1 if negative else 1)
        for negative, significand, quantum, _ in terms
    )
    return _rounded(total < 0, abs(total), unit, core.result_bits, for_sum)


def _rounded(negative: bool, size: int, exponent: int, bits: int, ctx: sf.Context | None) -> int:
    cut = max(size.bit_length() - bits, 0)
    size = drop_bits(negative, size, cut, ctx)
    return round_to_format(negative and size > 0, size, exponent + cut, None)


def _narrowed(total: int, bits: int) -> int:
    """A library rounds its accumulator to the result's type, to nearest even."""
    return _rounded(*unpack(total), bits, None)


def _significant_bits(bits: int) -> int:
    return len(f"{unpack(bits)[1]:b}".strip("0"))


def _chips(operands: Format) -> Iterator[tuple[Match, Core]]:
    formats = [name for name, fmt in NARROW_FORMATS.items() if fmt is operands]
    for match in map(Match._make, product(CHIPS, formats, RESULTS)):
        with suppress(ArgumentError):  # not every chip has every pair
            yield match, find_core(*match)
