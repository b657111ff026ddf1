"""NVIDIA's tensor cores, whose sums are not IEEE's: they align, cut and add in blocks.

The measurements that this rule reproduces are Faizan A. Khattak's and Mantas Mikaitis's.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import NamedTuple, TypeAlias

from exactgrad.errors import ArgumentError, ArgumentTypeError
from exactgrad.softfloat.arithmetic import add, mul
from exactgrad.softfloat.conversion import from_binary16
from exactgrad.softfloat.formats import (
    BINARY16,
    BINARY32,
    INFINITY,
    MAGNITUDE,
    NARROW_FORMATS,
    NON_FINITE,
    Format,
    narrow_name,
    pattern,
    unpack,
)
from exactgrad.softfloat.rounding import loses_bits, round_to_format

RESULTS = ("binary32", "binary16")
Pairs: TypeAlias = Sequence[tuple[int, int]]


class Chip(NamedTuple):
    fraction_bits: int  # that a term keeps below the block's largest exponent
    floors: tuple[int | None, int]  # under that exponent, for each of RESULTS
    # The terms in a block, or 0 if the chip lacks the format.
    binary16: int
    bfloat16: int = 0
    tf32: int = 0
    fp8: int = 0
    widens_fp8_into: tuple[str, ...] = ()  # the results for which fp8 takes binary16's blocks


CHIPS = {
    "v100": Chip(23, (None, -19), 4),
    "a100": Chip(24, (-132, -20), 8, 8, 4),
    "a2": Chip(24, (-132, -20), 8, 8, 4),
    "ada": Chip(24, (-132, -20), 8, 8, 4, 16),
    "l40s": Chip(24, (-132, -20), 8, 8, 4, 16),
    "h100": Chip(25, (-133, -21), 16, 16, 8, 32, ("binary16",)),
    "h200": Chip(25, (-133, -21), 16, 16, 8, 32, ("binary16",)),
    "b200": Chip(25, (-133, -21), 16, 16, 8, 32, RESULTS),
}
_FP8_FRACTION_BITS = 13
# Of 32 widened fp8 terms, the first block takes 0, 1, 4, 5, 8 … and the second the others.
WIDENED_ORDER = tuple(sorted(range(32), key=lambda index: index & 2))


class Core(NamedTuple):
    """How one chip adds the products of one format into one type of result."""

    operands: Format
    length: int  # of a block
    fraction_bits: int
    floor: int | None = None
    result: Format = BINARY32
    result_bits: int = BINARY32.precision  # significant ones
    is_widened: bool = False  # groups of terms in WIDENED_ORDER start from zero, and c comes last


def mma(
    a: Sequence[int],
    b: Sequence[int],
    c: int,
    chip: str = "h100",
    format: str = "bfloat16",
    result: str = "binary32",
) -> int:
    """c + a · b as that chip's tensor cores add it. All are binary32 patterns.

    `format` must hold each element of a and b exactly, and `result` must hold c.
    """
    core, name = find_core(chip, format, result), narrow_name(format)
    if not (isinstance(a, Iterable) and isinstance(b, Iterable)):
        raise ArgumentTypeError("a and b must be sequences of binary32 bit patterns")
    a, b = ([_held(bits, NARROW_FORMATS[name], name) for bits in x] for x in (a, b))
    if len(a) != len(b):
        raise ArgumentError(f"a and b must have one length, not {len(a)} and {len(b)}")
    return accumulate(a, b, _held(c, core.result, "the result's format"), core)


def _add_block(pairs: Pairs, c: int, core: Core) -> int:
    non_finite = [mul(x, y) for x, y in pairs if max(x & MAGNITUDE, y & MAGNITUDE) >= INFINITY]
    if non_finite or c & MAGNITUDE >= INFINITY:
        return reduce(add, [*non_finite, c], 0)
    terms, unit = block_terms(pairs, c, core)
    total = sum(term.in_units(unit) for term in terms)
    if core.result is BINARY16:
        return _to_nearest_binary16(total < 0, abs(total), unit)
    cut = max(abs(total).bit_length() - core.result_bits, BINARY32.min_quantum - unit, 0)
    return round_to_format(total < 0, abs(total) >> cut, unit + cut, None)


def accumulate(
    a: Sequence[int],
    b: Sequence[int],
    c: int,
    core: Core,
    add_block: Callable[[Pairs, int, Core], int] = _add_block,
) -> int:
    def chain(pairs: Pairs, c: int) -> int:
        for first in range(0, len(pairs), core.length):
            c = add_block(pairs[first : first + core.length], c, core)
        return c

    pairs = list(zip(a, b, strict=True))
    if not core.is_widened:
        return chain(pairs, c)
    for first in range(0, len(pairs), size := len(WIDENED_ORDER)):
        group = pairs[first : first + size] + [(0, 0)] * size
        total = chain([group[index] for index in WIDENED_ORDER], 0)
        # binary32 has over twice binary16's bits, so rounding to it first does no harm.
        c = add(c, total)
        if core.result is BINARY16 and c & MAGNITUDE < INFINITY:
            c = _to_nearest_binary16(*unpack(c))
    return c


class Term(NamedTuple):
    """±significand · 2**quantum. `exponent` aligns it, and need not be its leading bit's."""

    negative: bool
    significand: int
    quantum: int
    exponent: int

    def in_units(self, unit: int) -> int:
        whole = self.significand << max(self.quantum - unit, 0) >> max(unit - self.quantum, 0)
        return -whole if self.negative else whole


def block_terms(pairs: Pairs, c: int, core: Core) -> tuple[list[Term], int]:
    """Each product and then c, all finite; and the exponent of the unit to which they are cut."""
    terms = [_product(_term(x, core.operands), _term(y, core.operands)) for x, y in pairs]
    terms.append(_term(c, core.result))
    exponents = [term.exponent for term in terms if term.significand]
    floor = [] if core.floor is None else [core.floor]
    return terms, max(exponents + floor, default=0) - core.fraction_bits


def _term(bits: int, fmt: Format) -> Term:
    negative, significand, quantum = unpack(bits)
    exponent = max(quantum + BINARY32.fraction_bits, fmt.min_quantum + fmt.fraction_bits)
    return Term(negative, significand, quantum, exponent)


def _product(x: Term, y: Term) -> Term:
    """Exact, and not normalised: 1.5 · 1.5 has the exponent 0."""
    significand, quantum = x.significand * y.significand, x.quantum + y.quantum
    return Term(x.negative != y.negative, significand, quantum, x.exponent + y.exponent)


def _to_nearest_binary16(negative: bool, significand: int, exponent: int) -> int:
    return from_binary16(round_to_format(negative, significand, exponent, None, BINARY16))


def _held(bits: int, fmt: Format, name: str) -> int:
    _, significand, quantum = unpack(bits := pattern(bits))
    if quantum == NON_FINITE:
        is_held = significand != 0 or not fmt.variant
    else:
        last_place = max(quantum + BINARY32.precision - fmt.precision, fmt.min_quantum)
        units = significand >> (last_place - quantum)
        magnitude = ((last_place - fmt.min_quantum) << fmt.fraction_bits) + units
        is_held = not loses_bits(significand, last_place - quantum) and magnitude < fmt.overflow
    if not is_held:
        raise ArgumentError(f"{name} cannot hold the binary32 number {bits:#010x}; round it first")
    return bits


def formats_of(chip: Chip) -> list[str]:
    return [name for name in NARROW_FORMATS if _block_length(chip, name)]


def _block_length(chip: Chip, format: str) -> int:
    length: int = getattr(chip, format.partition("_")[0])
    return length


def known_pairs() -> str:
    """Every chip with its formats, for a message."""
    chips: dict[str, list[str]] = {}
    for name, chip in CHIPS.items():
        chips.setdefault(", ".join(formats_of(chip)), []).append(name)
    return "; ".join(f"{', '.join(names)} with {formats}" for formats, names in chips.items())


def find_core(chip: str, format: str, result: str = "binary32") -> Core:
    """Names may have any letter case, and a format its other names."""
    row = CHIPS.get(str(chip).strip().lower())
    try:
        name = narrow_name(format)
    except ArgumentError:
        name = None
    if row is None or name not in formats_of(row):
        pair = f"the chip {chip!r:.40} with the format {format!r:.40}"
        raise ArgumentError(f"there is no tensor core for {pair}; there are {known_pairs()}")
    fmt, result = NARROW_FORMATS[name], str(result).strip().lower()
    results = RESULTS[:1] if fmt.exponent_bits > BINARY16.exponent_bits else RESULTS
    if result not in results:
        raise ArgumentError(f"the result for {name} is {' or '.join(results)}, not {result!r:.40}")
    floor, into = row.floors[RESULTS.index(result)], NARROW_FORMATS.get(result, BINARY32)
    core = Core(fmt, _block_length(row, name), row.fraction_bits, floor, into, into.precision)
    if fmt.width > 8:
        return core
    if result in row.widens_fp8_into:
        return core._replace(operands=BINARY16, length=row.binary16, is_widened=True)
    kept = min(core.result_bits, _FP8_FRACTION_BITS + 1)
    return core._replace(fraction_bits=_FP8_FRACTION_BITS, result_bits=kept)
