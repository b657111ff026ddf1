"""One binary32 number or operation as a person types it, and the roundings that lead to it."""

import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

from exactgrad import softfloat as sf
from exactgrad.errors import ArgumentError
from exactgrad.softfloat.formats import BINARY32, INFINITY, MAGNITUDE, SIGN, unpack
from exactgrad.softfloat.text import BYTE_ORDER_MARK, DECIMAL, HEXADECIMAL
from exactgrad.teach.rounding import (
    FAR,
    ROUNDED_OPERATIONS,
    SYMBOLS,
    Exact,
    Rounding,
    cut_short,
    describe_error,
    digits_of,
    exact_result,
    high_precision,
    is_finite,
)

_BIAS = 127

_Report: TypeAlias = dict[str, Any]
_Rows: TypeAlias = Iterator[tuple[str, str]]
_TIES = {"nearest_even": "a tie, which goes to the even one", "nearest_away": "a tie, away from 0"}

MAX_LENGTH = 2000
MAX_EXPONENT_DIGITS = 30
_ARITY = dict.fromkeys(sorted(ROUNDED_OPERATIONS - {"sum"}), 1)
_INFIX = {symbol: name for name, symbol in SYMBOLS.items()} | {"**": "pow", "^": "pow", "x": "mul"}
_PLAIN = str.maketrans(
    dict.fromkeys("\u2212\u2013\u2010\u2011", "-")
    | dict.fromkeys("\u00d7\u00b7", "*")
    | {"\u00f7": " / ", "\u221e": "inf", BYTE_ORDER_MARK: ""}
)
_FRACTION = r"([+-]?[0-9]+)/(0*[1-9][0-9]*)"
_BINARY = r"0b[01 ]+|[01]{32}|[01] [01]{8} [01]{23}"
_PATTERN = rf"0x[0-9a-f]+|[0-9a-f]{{8}}|{_BINARY}"
_NUMBER = re.compile(rf"[+-]?(?:{_PATTERN}|{DECIMAL}|{HEXADECIMAL}|inf|infinity|nan)|{_FRACTION}")


class _Number(NamedTuple):
    """A number as it was read. It has no `exact` value to round if it is a pattern, ±∞ or NaN."""

    text: str
    kind: str
    bits: int
    exact: Exact | None = None
    flags: sf.Flags = sf.Flags(0)
    note: str | None = None  # says how an ambiguous text was read


def bits_report(text: str, mode: str = "nearest_even") -> _Report:
    """For JSON. `mode` rounds the operands as well as the result."""
    ctx = sf.Context(mode)
    operation, numbers = _read_expression(text, mode)
    bits, computed = numbers[0].bits, None
    if operation is not None:
        operands = tuple(number.bits for number in numbers)
        bits = getattr(sf, operation)(*operands, ctx)
        computed = {
            "name": operation,
            "expression": Rounding(operation, operands, bits).expression,
            **_rounding_report(exact_result(operation, operands), bits, ctx.flags),
        }
    return {
        "rounding": mode,
        "inputs": [_input_report(number) for number in numbers],
        "operation": computed,
        "result": _number_report(bits) | _fields(bits) | _neighbours(bits),
    }


def _input_report(number: _Number) -> _Report:
    reading = {"text": number.text, "read_as": number.kind, "note": number.note}
    return reading | _rounding_report(number.exact, number.bits, number.flags)


def _rounding_report(exact: Exact | None, bits: int, flags: sf.Flags) -> _Report:
    report: _Report = {
        "exact": exact and exact.as_json(),
        "rounded": _number_report(bits),
        "between": None,
        "direction": None,
        "tie": False,
        "error_ulp": None,
        "error": None,
        "flags": [str(flag.name).lower() for flag in sf.Flags if flag in flags],
    }
    if exact is None:
        return report
    if (error := exact.error_of(bits)) is not None:
        report |= {"error_ulp": float(error), "error": describe_error(error)}
    below, above = (sf.from_number(exact.value, sf.Context(way)) for way in ("down", "up"))
    if below != above:
        places = exact.error_of(0)  # the value itself, in last places
        report["between"] = [_number_report(below), _number_report(above)]
        report["direction"] = "up" if bits == above else "down"
        report["tie"] = places is not None and places % 1 == Fraction(1, 2)
    return report


def _number_report(bits: int) -> _Report:
    return {"bits": f"{bits:08X}", "decimal": sf.to_decimal(bits), "value": digits_of(bits)}


def _fields(bits: int) -> _Report:
    field, fraction = (bits & INFINITY) >> BINARY32.fraction_bits, bits & BINARY32.fraction_mask
    return {
        "class": _class_of(bits),
        "hex_float": sf.to_hex(bits),
        "ratio": str(sf.to_fraction(bits)) if is_finite(bits) else None,
        "sign": bits >> 31,
        "exponent_field": field,
        "fraction_field": fraction,
        "exponent": max(field, 1) - _BIAS if is_finite(bits) else None,
        "ulp_exponent": unpack(bits)[2] if is_finite(bits) else None,
    }


def _class_of(bits: int) -> str:
    if sf.is_nan(bits):
        return "quiet NaN" if bits & BINARY32.quiet_bit else "signalling NaN"
    if not is_finite(bits):
        return "infinity"
    return "normal" if bits & INFINITY else "subnormal" if bits & MAGNITUDE else "zero"


def _neighbours(bits: int) -> _Report:
    def next_up(x: int) -> int | None:
        if sf.is_nan(x) or x == INFINITY:
            return None
        return 1 if x == SIGN else x - 1 if x & SIGN else x + 1

    above, mirrored = next_up(bits), next_up(bits ^ SIGN)
    return {
        "below": None if mirrored is None else _number_report(mirrored ^ SIGN),
        "above": None if above is None else _number_report(above),
    }


def bits_lines(report: _Report) -> Iterator[str]:
    """The result of `bits_report`, for people."""
    mode, operation, result = report["rounding"], report["operation"], report["result"]
    blocks = [(f"{x['text']} ({_reading(x)})", _input_rows(x, mode)) for x in report["inputs"]]
    if operation is not None:
        blocks.append((f"{operation['expression']} (in binary32)", _rounding_rows(operation, mode)))
    blocks.append((f"{result['decimal']} (the result: {result['class']})", _result_rows(result)))
    for index, (heading, rows) in enumerate(blocks):
        if index:
            yield ""
        yield heading
        yield from (f"  {label:<9} {text}" for label, text in rows)


def _reading(number: _Report) -> str:
    return "a special value" if number["read_as"] == "name" else f"a {number['read_as']}"


def _input_rows(number: _Report, mode: str) -> _Rows:
    if number["note"]:
        yield "note", number["note"]
    if number["exact"] is None:
        yield "is", _in_full(number["rounded"])
    else:
        yield from _rounding_rows(number, mode)


def _rounding_rows(step: _Report, mode: str) -> _Rows:
    if step["exact"] is None:
        yield "gives", f"{_in_full(step['rounded'])}, by IEEE-754's rule: nothing is rounded"
    elif step["between"] is None:
        yield "exact", f"{_in_full(step['rounded'])}, which needs no rounding"
    else:
        below, above = (
            _in_full(side) + ("  <-" if side == step["rounded"] else "") for side in step["between"]
        )
        yield "below", below
        yield "exact", f"{'':8}  {step['exact']['decimal']}"
        yield "above", above
        why = _TIES.get(mode, mode) if step["tie"] else mode
        error = "it overflows" if step["error"] is None else f"error {step['error']} ULP"
        yield "rounded", f"{step['direction']} ({why}); {error}"
    if step["flags"]:
        yield "flags", ", ".join(step["flags"])


def _in_full(number: _Report) -> str:
    return f"{number['bits']}  {number['value']}"


def _result_rows(result: _Report) -> _Rows:
    sign, field, fraction = result["sign"], result["exponent_field"], result["fraction_field"]
    yield "bits", f"{result['bits']}  {sign} {field:08b} {fraction:023b}"
    yield "sign", f"{sign}: {'negative' if sign else 'positive'}"
    if result["exponent"] is None:
        yield "exponent", f"{field}: all ones, for an infinity or a NaN"
        yield "fraction", f"{fraction}: {result['class']}"
    else:
        origin = f"{field} - 127" if field else "as for 1, with no hidden bit"
        yield "exponent", f"{field}: 2^{result['exponent']} ({origin})"
        yield "fraction", f"{fraction}: the significand is {int(field > 0)} + {fraction}/2^23"
        yield "value", result["value"]
        yield "", f"= {result['ratio']} = {result['hex_float']}"
        yield "ULP", f"2^{result['ulp_exponent']}"
    for label, side in (("previous", result["below"]), ("next", result["above"])):
        if side is not None:
            yield label, f"{side['bits']}  {side['decimal']}"


_ARITY |= dict.fromkeys([*SYMBOLS, "pow"], 2) | {"fma": 3}


def _read_expression(text: str, mode: str) -> tuple[str | None, list[_Number]]:
    """The operation, if there is one, and the numbers, each rounded in this mode."""
    if len(text) > MAX_LENGTH:
        raise ArgumentError(f"the value is over the limit of {MAX_LENGTH:,} characters")
    clean = re.sub(r"(?<=\w)_(?=\w)", "", " ".join(text.translate(_PLAIN).split()))
    operation, parts = _split(clean)
    return operation, [_read(_bare(part), mode) for part in parts]


def _bare(text: str) -> str:
    text = text.strip()
    return text[1:-1].strip() if text.startswith("(") and text.endswith(")") else text


def _is_number(text: str) -> bool:
    return _NUMBER.fullmatch(_bare(text).lower()) is not None


def _split(text: str) -> tuple[str | None, list[str]]:
    if _is_number(text):
        return None, [text]
    call = re.fullmatch(r"([A-Za-z]\w*) ?\(([^()]*)\)", text)
    if call and all(map(_is_number, parts := call[2].split(","))):
        name = call[1].lower()
        if name not in _ARITY:
            raise ArgumentError(f"unknown function {name[:40]!r}; choose from {', '.join(_ARITY)}")
        if len(parts) != _ARITY[name]:
            wanted = ("one number", "two numbers", "three numbers")[_ARITY[name] - 1]
            raise ArgumentError(f"{name} takes {wanted}, not {len(parts)}")
        return name, parts
    for symbol in re.finditer(r"\*\*|[-+*/^]|(?<= )x(?= )", text):
        parts = [text[: symbol.start()], text[symbol.end() :]]
        # 1/2^3 and 6/2/3 are two operations; in 1/3 + 1/3, the spaces show that there is one.
        is_clear = parts[0].endswith((" ", ")")) or not any("/" in part for part in parts)
        if is_clear and all(map(_is_number, parts)):
            return _INFIX[symbol[0]], parts
    shown = text if len(text) <= 40 else text[:40] + "..."
    raise ArgumentError(
        f"{shown!r} is not a number, a bit pattern or one operation; "
        "try 0.1, 0x3DCCCCCD, 1/3, '0.1 * 3' or 'sqrt(2)', with the quotes"
    )


def _read(text: str, mode: str) -> _Number:
    lower, ctx = text.lower(), sf.Context(mode)
    body, note = lower.lstrip("+-"), None
    if fraction := re.fullmatch(_FRACTION, text):
        value = Fraction(int(fraction[1]), int(fraction[2]))
        return _Number(text, "fraction", sf.from_number(value, ctx), Exact(value), ctx.flags)
    decimal = re.fullmatch(DECIMAL, body)
    if decimal and re.fullmatch("[0-9a-f]{8}", lower):
        # 16777217 is most likely a number; 3E800000 and 00000001 come from a report.
        if "E" in text or text.startswith("0"):
            as_decimal = f"for the decimal, write +{text}"
            return _pattern(text, f"also a decimal, but read as a bit pattern; {as_decimal}")
        as_pattern = f"for the bit pattern ({sf.to_decimal(int(text, 16))}), write 0x{text}"
        note = f"also a bit pattern, but read as a decimal; {as_pattern}"
    elif decimal and re.fullmatch("[01]{32}", lower):
        return _pattern(text, f"read as 32 bits; for the decimal, write +{text}")
    elif not decimal and re.fullmatch(_PATTERN, body):
        if body != lower:
            raise ArgumentError(f"a bit pattern takes no sign but its first bit: {text[:40]}")
        return _pattern(text)
    bits = sf.parse(text, ctx)
    match = decimal or re.fullmatch(HEXADECIMAL, body)
    if match is None:
        return _Number(text, "name", bits)
    exact = _exact(lower.startswith("-"), match, is_hex=decimal is None)
    return _Number(text, "decimal" if decimal else "hex float", bits, exact, ctx.flags, note)


def _pattern(text: str, note: str | None = None) -> _Number:
    lower = text.lower().replace(" ", "")
    if re.fullmatch("[0-9a-f]{8}", lower):
        if note is None and re.fullmatch(_BINARY, lower):
            note = f"also binary, but read as 8 hex digits; for binary, write 0b0{lower[2:]}"
        return _Number(text, "bit pattern", int(lower, 16), note=note)
    is_hex = lower.startswith("0x")
    digits = lower[2:] if lower.startswith(("0x", "0b")) else lower
    if len(digits) > (8 if is_hex else 32):
        size = len(digits) * (4 if is_hex else 1)
        raise ArgumentError(f"a binary32 pattern has 32 bits, not {size}: {text[:40]}")
    if is_hex and len(digits) < 8:
        note = f"read as a bit pattern; for the whole number, write {text}p0"
    return _Number(text, "bit pattern", int(digits, 16 if is_hex else 2), note=note)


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
