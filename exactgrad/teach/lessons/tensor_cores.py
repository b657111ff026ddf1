"""The lesson `mma`: one block of a tensor core, with each term aligned and cut, in binary."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from html import escape
from typing import Any

from exactgrad import ops
from exactgrad import softfloat as sf
from exactgrad.errors import ArgumentError
from exactgrad.io.html import html_page
from exactgrad.io.text import table
from exactgrad.softfloat.formats import INFINITY, MAGNITUDE, narrow_name
from exactgrad.softfloat.tensor_cores import CHIPS, Core, Term, block_terms, find_core, formats_of
from exactgrad.teach.lessons.arguments import numbers_in, texts_by_name
from exactgrad.teach.lessons.views import WIDTH
from exactgrad.tensors import Tensor

NAME, TITLE = "mma", "How a GPU's tensor cores add"
_NAMES = (NAME, "tensorcore", "tensorcores")
_EXAMPLE = {
    "a": "1.5, -1.25, 0.003, 0.0007",
    "b": "1.5, 1.75, 0.002, 0.0003",
    "c": "0.01",
    "chip": "h100",
    "format": "binary16",
}
_CUT_BITS_SHOWN = 12

_RULE = """A tensor core computes c + Σ a[k] · b[k] for a block of terms in one step. Each product
is exact, and its exponent is the sum of its factors' exponents, even if that leaves two digits
before the point. All terms are lined up under the largest exponent, E. The bits right of the bar
are cut off, not rounded. What is left is added exactly, and the sum is cut again to fit the
result."""
_ONWARD = """The result is the next block's c. Every cut is toward zero, so the errors do not
average out as those of rounding to nearest do. A product's gradients are two more products, da =
g bᵀ and db = aᵀ g, and the chip adds those in the same way."""


def is_named(name: str) -> bool:
    return "".join(filter(str.isalnum, name[:100].lower())) in _NAMES


@dataclass(frozen=True, repr=False)
class BlockLesson:
    a: list[int]
    b: list[int]
    c: int
    chip: str
    format: str

    @property
    def core(self) -> Core:
        return find_core(self.chip, self.format)

    def on(self, chip: str) -> int:
        return sf.mma(self.a, self.b, self.c, chip, self.format)

    def terms(self) -> tuple[list[Term], int]:
        return block_terms(list(zip(self.a, self.b, strict=True)), self.c, self.core)

    def lines(self) -> Iterator[str]:
        core = self.core
        facts = (
            f"With {self.format} factors, the {self.chip} takes {core.length} products in a block "
            f"and keeps {core.fraction_bits} bits below E. Here E = "
            f"{self.terms()[1] + core.fraction_bits}, and the digits are each term divided by 2^E."
        )
        yield f"{NAME}: {TITLE}"
        for paragraph in (_RULE, facts):
            yield from ("", *_wrapped(paragraph))
        yield from ("", "Terms", *(f"  {line}" for line in table(self._factors(), "<<>")))
        yield from ("", "Aligned and cut", *(f"  {line}" for line in table(self._digits())))
        yield from ("", "Results", *(f"  {line}" for line in table(self._results())))
        yield from ("", *_wrapped(_ONWARD))

    def as_json(self) -> dict[str, Any]:
        terms, unit = self.terms()
        bits = {"a": self.a, "b": self.b, "c": [self.c], "result": [self.on(self.chip)]}
        return {
            "name": NAME,
            "title": TITLE,
            "chip": self.chip,
            "format": self.format,
            **{name: [f"{x:08X}" for x in values] for name, values in bits.items()},
            "unit_exponent": unit,
            "units": [term.in_units(unit) for term in terms],
        }

    def __repr__(self) -> str:
        return "\n".join(self.lines())

    def page(self) -> str:
        return html_page(TITLE, f"<pre>{escape(repr(self))}</pre>", "pre { margin: 2em }")

    def _names(self) -> list[str]:
        return [*(f"p{k}" for k in range(len(self.a))), "c"]

    def _factors(self) -> Iterator[tuple[str, str, str]]:
        texts = [" · ".join(map(sf.to_decimal, pair)) for pair in zip(self.a, self.b, strict=True)]
        rows = zip(self._names(), [*texts, sf.to_decimal(self.c)], self.terms()[0], strict=True)
        yield "", f"factors in {self.format}", "exponent"
        for name, text, term in rows:
            yield name, text, str(term.exponent) if term.significand else "none"

    def _digits(self) -> Iterator[tuple[str, str]]:
        (terms, unit), kept = self.terms(), self.core.fraction_bits
        values = [_value(term) / Fraction(2) ** unit for term in terms]
        total = sum(term.in_units(unit) for term in terms)
        values += [Fraction(total), sf.to_fraction(self.on(self.chip)) / Fraction(2) ** unit]
        width = max(kept + 1, *(int(abs(x)).bit_length() for x in values))
        for name, x in zip([*self._names(), "sum", "result"], values, strict=True):
            whole = f"{int(abs(x)):0{width}b}"
            cut, rest = divmod(abs(x) % 1 * 2**_CUT_BITS_SHOWN, 1)
            lost = f"{cut:0{_CUT_BITS_SHOWN}b}"
            lost = f"{lost}…" if rest else lost.rstrip("0")
            yield name, f"{'−' if x < 0 else '+'}{whole[:-kept]}.{whole[-kept:]}|{lost}"

    def _results(self) -> Iterator[tuple[str, str, str]]:
        chips: dict[int, list[str]] = {}
        for name, chip in CHIPS.items():
            if self.format in formats_of(chip):
                chips.setdefault(self.on(name), []).append(name)
        rows = [(", ".join(names), bits) for bits, names in chips.items()]
        rows.append(("binary32, one by one", reduce(sf.add, map(sf.mul, self.a, self.b), self.c)))
        rows.append(("exact, rounded once", sf.from_number(sum(map(_value, self.terms()[0])))))
        return ((label, f"{bits:08X}", sf.to_decimal(bits)) for label, bits in rows)


def block_lesson(words: Sequence[str]) -> BlockLesson:
    """As for any lesson, values replace the example's. The factors are rounded to the format."""
    texts = _EXAMPLE | texts_by_name(NAME, list(_EXAMPLE), list(_EXAMPLE), words)
    core = find_core(texts["chip"], texts["format"])
    chip, format = texts["chip"].strip().lower(), narrow_name(texts["format"])
    a, b, c = (Tensor(numbers_in(name, texts[name])).reshape(-1) for name in "abc")
    if core.is_widened:
        raise ArgumentError(f"the {chip} widens {format} and adds it in blocks of binary16")
    if len(a) != len(b) or len(a) > core.length or len(c) != 1:
        raise ArgumentError(
            f"a block of the {chip} takes one c, and a and b of one length up to {core.length}; "
            f"here a has {len(a):,} numbers, b {len(b):,} and c {len(c):,}"
        )
    left, right = (ops.round_to(x, format).bits().tolist() for x in (a, b))
    lesson = BlockLesson(left, right, c.bits().item(), chip, format)
    if any(x & MAGNITUDE >= INFINITY for x in (*left, *right, lesson.c, lesson.on(chip))):
        raise ArgumentError(f"only finite numbers can be aligned: in {format}, and in the result")
    return lesson


def _value(term: Term) -> Fraction:
    return (-term.significand if term.negative else term.significand) * Fraction(2) ** term.quantum


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, WIDTH)
