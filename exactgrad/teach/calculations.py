"""A calculation as a person types it, such as `(0.1 + 0.2) - 0.3`, read and rounded step by step.

Python's parser cannot read it, because a number may be a bit pattern or a fraction.
"""

import re
from fractions import Fraction
from typing import NamedTuple, NoReturn

from exactgrad import softfloat as sf
from exactgrad.errors import ArgumentError
from exactgrad.softfloat.text import BYTE_ORDER_MARK, DECIMAL, HEXADECIMAL
from exactgrad.teach.number_formats import NumberFormat, Rounded
from exactgrad.teach.rounding import (
    FAR,
    ROUNDED_OPERATIONS,
    SYMBOLS,
    Exact,
    cut_short,
    high_precision,
)

MAX_LENGTH = 2000
MAX_DEPTH = 100
MAX_EXPONENT_DIGITS = 30
_ARITY = dict.fromkeys(sorted(ROUNDED_OPERATIONS - {"sum"}), 1)
_ARITY |= dict.fromkeys([*SYMBOLS, "pow"], 2) | {"fma": 3}
_INFIX = {symbol: name for name, symbol in SYMBOLS.items()} | {"x": "mul"}
_PLAIN = str.maketrans(
    dict.fromkeys("\u2212\u2013\u2010\u2011", "-")
    | dict.fromkeys("\u00d7\u00b7", "*")
    | {"\u00f7": " / ", "\u221e": "inf", "\u03c0": "pi", BYTE_ORDER_MARK: ""}
)
_FRACTION = r"([+-]?[0-9]+)/(0*[1-9][0-9]*)"
# One that touches an operator, as in 1/2^3 or 6/2/3, is a division, with that one's precedence.
_LONE_FRACTION = rf"(?<![*/^])(?<![*/^][+-]){_FRACTION}(?![*/^])"
_POWER = r"\*\*|\^"


class Number(NamedTuple):
    text: str
    kind: str
    rounded: Rounded
    note: str | None = None  # says how an ambiguous text was read


class Operation(NamedTuple):
    name: str
    operands: list[int]
    rounded: Rounded


class Calculation:
    """Its `numbers` and `operations` are in the order of evaluation, and `bits` is its result."""

    def __init__(self, text: str, fmt: NumberFormat, mode: str) -> None:
        if len(text) > MAX_LENGTH:
            raise ArgumentError(f"the value is over the limit of {MAX_LENGTH:,} characters")
        self._text = re.sub(r"(?<=\w)_(?=\w)", "", " ".join(text.translate(_PLAIN).split()))
        self._at, self._format, self._mode = 0, fmt, sf.Context(mode).rounding
        self._reader = _NumberReader(fmt, mode)
        self.numbers: list[Number] = []
        self.operations: list[Operation] = []
        self.bits = self._sum(0)
        self._expect("$", "an operator")

    def _sum(self, depth: int) -> int:
        total = self._product(depth)
        while sign := self._take("[-+]"):
            total = self._apply(_INFIX[sign[0]], total, self._product(depth))
        return total

    def _product(self, depth: int) -> int:
        product = self._power(depth)
        while sign := self._take("[*/]|(?<= )x(?= )"):
            product = self._apply(_INFIX[sign[0]], product, self._power(depth))
        return product

    def _power(self, depth: int) -> int:
        if depth > MAX_DEPTH:
            raise ArgumentError(f"the value is nested past the limit of {MAX_DEPTH} levels")
        base = self._operand(depth + 1)
        return self._apply("pow", base, self._power(depth + 1)) if self._take(_POWER) else base

    def _operand(self, depth: int) -> int:
        self._take("")
        if text := self._reader.longest(self._text, self._at):
            self._at += len(text)
            number = self._reader.read(text)
            if text.startswith("-") and re.match(f" ?({_POWER})", self._text[self._at :]):
                note = f"the sign is raised to the power too; if not, write -({text[1:]})"
                number = number._replace(note=note)
            self.numbers.append(number)
            return number.rounded.bits
        if sign := self._take("[-+]"):
            operand = self._power(depth)
            return self._apply("neg", operand) if sign[0] == "-" else operand
        name = self._expect(r"([A-Za-z]\w*)? ?\(", "a number")[1]
        arguments = [self._sum(depth)]
        while name and self._take(","):
            arguments.append(self._sum(depth))
        self._expect(r"\)", "a closing parenthesis")
        return self._call(name.lower(), arguments) if name else arguments[0]

    def _call(self, name: str, arguments: list[int]) -> int:
        if name not in _ARITY:
            raise ArgumentError(f"unknown function {name[:40]!r}; choose from {', '.join(_ARITY)}")
        if len(arguments) != _ARITY[name]:
            wanted = ("one number", "two numbers", "three numbers")[_ARITY[name] - 1]
            raise ArgumentError(f"{name} takes {wanted}, not {len(arguments)}")
        return self._apply(name, *arguments)

    def _apply(self, name: str, *operands: int) -> int:
        rounded = self._format.computed(name, list(operands), self._mode)
        self.operations.append(Operation(name, list(operands), rounded))
        return rounded.bits

    def _take(self, pattern: str) -> re.Match[str] | None:
        self._at += self._text.startswith(" ", self._at)
        if match := re.compile(pattern).match(self._text, self._at):
            self._at = match.end()
        return match

    def _expect(self, pattern: str, what: str) -> re.Match[str]:
        return self._take(pattern) or self._refuse(what)

    def _refuse(self, wanted: str) -> NoReturn:
        shown = self._text if len(self._text) <= 40 else self._text[:40] + "..."
        rest = self._text[self._at :]
        raise ArgumentError(
            f"{shown!r} is not a number, a bit pattern or an expression: {wanted} is missing "
            f"{f'at {rest[:20]!r}' if rest else 'at the end'}; "
            f"try 0.1, 0x{self._format.hex(self._format.layout.one)} or '1/3 + sqrt(2) * 3', "
            "with the quotes"
        )


class _NumberReader:
    def __init__(self, fmt: NumberFormat, mode: str) -> None:
        self._format, self._mode, layout = fmt, mode, fmt.layout
        self._all_hex = f"[0-9a-f]{{{fmt.hex_digits}}}"
        self._all_bits = f"[01]{{{layout.width}}}"
        fields = f"[01] [01]{{{layout.exponent_bits}}} [01]{{{layout.fraction_bits}}}"
        self._binary = f"0b[01 ]*[01]|{self._all_bits}|{fields}"
        self._patterns = ["0x[0-9a-f]+", self._all_hex, self._binary]

    def longest(self, text: str, at: int) -> str:
        """The number that starts here, if there is one."""
        forms = [*self._patterns, DECIMAL, HEXADECIMAL, "inf|infinity|nan|pi"]
        found = (
            re.compile(rf"{form}(?![\w.])", re.IGNORECASE | re.ASCII).match(text, at)
            for form in (*(f"[+-]?(?:{form})" for form in forms), _LONE_FRACTION)
        )
        return max((match[0] for match in found if match), key=len, default="")

    def read(self, text: str) -> Number:
        fmt, lower = self._format, text.lower()
        body, is_negative, note = lower.lstrip("+-"), text.startswith("-"), None
        if fraction := re.fullmatch(_FRACTION, text):
            exact = Exact(Fraction(int(fraction[1]), int(fraction[2])))
            return Number(text, "fraction", fmt.rounded(exact, self._mode))
        if body == "pi":
            exact = cut_short(high_precision().pi * (-1 if is_negative else 1))
            return Number(text, "constant", fmt.rounded(exact, self._mode))
        decimal = re.fullmatch(DECIMAL, body)
        if decimal and self._is_whole_pattern(lower):
            # 16777217 is most likely a number; 3E800000 and 00000001 come from a report.
            if "E" in text or text.startswith("0"):
                other = f"for the decimal, write +{text}"
                return self._pattern(text, f"also a decimal, but read as a bit pattern; {other}")
            value = sf.to_decimal(fmt.widened(int(text, 16)))
            other = f"for the bit pattern ({value}), write 0x{text}"
            note = f"also a bit pattern, but read as a decimal; {other}"
        elif decimal and re.fullmatch(self._all_bits, lower):
            note = f"read as {fmt.layout.width} bits; for the decimal, write +{text}"
            return self._pattern(text, note)
        elif not decimal and re.fullmatch("|".join(self._patterns), body):
            if body != lower:
                raise ArgumentError(f"a bit pattern takes no sign but its first bit: {text[:40]}")
            return self._pattern(text)
        match = decimal or re.fullmatch(HEXADECIMAL, body)
        if match is None:
            return Number(text, "name", Rounded(fmt.special(sf.parse(text))))
        exact = _exact(is_negative, match, is_hex=decimal is None)
        rounded = fmt.rounded(exact, self._mode)
        if not exact.value:  # a fraction has no −0
            rounded = rounded._replace(bits=fmt.special(sf.parse(text)))
        return Number(text, "decimal" if decimal else "hex float", rounded, note)

    def _is_whole_pattern(self, digits: str) -> bool:
        is_hex = re.fullmatch(self._all_hex, digits) is not None
        return is_hex and int(digits, 16) < self._format.layout.pattern_count

    def _pattern(self, text: str, note: str | None = None) -> Number:
        fmt, lower = self._format, text.lower().replace(" ", "")
        if re.fullmatch(self._all_hex, lower):
            digits, is_hex = lower, True
            if note is None and re.fullmatch(self._binary, lower):
                other = f"for binary, write 0b0{lower[2:]}"
                note = f"also binary, but read as {fmt.hex_digits} hex digits; {other}"
        else:
            digits, is_hex = re.sub("^0[xb]", "", lower), lower.startswith("0x")
        bits, width = int(digits, 16 if is_hex else 2), fmt.layout.width
        if len(digits) > (fmt.hex_digits if is_hex else width) or bits >> width:
            size = len(digits) * (4 if is_hex else 1)
            raise ArgumentError(f"a {fmt.name} pattern has {width} bits, not {size}: {text[:40]}")
        if is_hex and len(digits) < fmt.hex_digits:
            note = f"read as a bit pattern; for the whole number, write {text}p0"
        return Number(text, "bit pattern", Rounded(bits), note)


def _exact(negative: bool, match: re.Match[str], is_hex: bool) -> Exact:
    whole, fraction, exponent = match.groups("")
    if len(exponent.lstrip("+-0")) > MAX_EXPONENT_DIGITS:
        raise ArgumentError(f"an exponent is over the limit of {MAX_EXPONENT_DIGITS} digits")
    radix, base, per_digit = (16, 2, 4) if is_hex else (10, 10, 1)
    digits = int(whole + fraction, radix) * (-1 if negative else 1)
    power = int(exponent or 0) - per_digit * len(fraction) if digits else 0
    if abs(power) <= FAR * per_digit:
        return Exact(digits * Fraction(base) ** power)
    return cut_short(digits * high_precision().power(base, power))
