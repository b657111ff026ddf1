"""A number or a calculation in one format: the report of each rounding, and of the result."""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any, TypeAlias

from exactgrad import softfloat as sf
from exactgrad.teach.calculations import Calculation, Number, Operation
from exactgrad.teach.number_formats import NumberFormat, Rounded
from exactgrad.teach.rounding import Rounding, describe_error, digits_of, is_finite

_Report: TypeAlias = dict[str, Any]
_Rows: TypeAlias = Iterator[tuple[str, str]]
_TIES = {"nearest_even": "a tie, which goes to the even one", "nearest_away": "a tie, away from 0"}


def bits_report(text: str, mode: str = "nearest_even", format: str = "binary32") -> _Report:
    """For JSON. Each number and each operation's result is rounded to `format` in `mode`."""
    fmt = NumberFormat(format)
    calculation = Calculation(text, fmt, mode)
    operations = [_operation_report(operation, fmt) for operation in calculation.operations]
    bits = calculation.bits
    return {
        "rounding": mode,
        "format": fmt.name,
        "inputs": [_input_report(number, fmt) for number in calculation.numbers],
        "operations": operations,
        "operation": operations[-1] if operations else None,
        "result": _number_report(bits, fmt) | _fields(bits, fmt) | _neighbours(bits, fmt),
    }


def _input_report(number: Number, fmt: NumberFormat) -> _Report:
    reading = {"text": number.text, "read_as": number.kind, "note": number.note}
    return reading | _rounding_report(number.rounded, fmt)


def _operation_report(operation: Operation, fmt: NumberFormat) -> _Report:
    name, operands, rounded = operation
    wide = Rounding(name, tuple(map(fmt.widened, operands)), fmt.widened(rounded.bits))
    return {"name": name, "expression": wide.expression} | _rounding_report(rounded, fmt)


def _rounding_report(rounded: Rounded, fmt: NumberFormat) -> _Report:
    bits, exact, flags = rounded
    report: _Report = {
        "exact": exact and exact.as_json(),
        "rounded": _number_report(bits, fmt),
        "between": None,
        "direction": None,
        "tie": False,
        "error_ulp": None,
        "error": None,
        "flags": [str(flag.name).lower() for flag in sf.Flags if flag in flags],
    }
    if exact is None:
        return report
    if (error := exact.error_of(fmt.widened(bits), fmt.layout)) is not None:
        report |= {"error_ulp": float(error), "error": describe_error(error)}
    below, above = (fmt.rounded(exact, way).bits for way in ("down", "up"))
    if below != above:
        places = exact.error_of(0, fmt.layout)  # the value itself, in last places
        report["between"] = [_number_report(below, fmt), _number_report(above, fmt)]
        report["direction"] = "up" if bits == above else "down"
        report["tie"] = places is not None and places % 1 == Fraction(1, 2)
    return report


def _number_report(bits: int, fmt: NumberFormat) -> _Report:
    wide = fmt.widened(bits)
    return {"bits": fmt.hex(bits), "decimal": sf.to_decimal(wide), "value": digits_of(wide)}


def _fields(bits: int, fmt: NumberFormat) -> _Report:
    (sign, field, fraction), wide, place = fmt.fields(bits), fmt.widened(bits), fmt.last_place(bits)
    return {
        "class": fmt.kind(bits),
        "hex_float": sf.to_hex(wide),
        "ratio": str(sf.to_fraction(wide)) if is_finite(wide) else None,
        "sign": sign,
        "exponent_field": field,
        "fraction_field": fraction,
        "exponent": place + fmt.layout.fraction_bits if is_finite(wide) else None,
        "ulp_exponent": place if is_finite(wide) else None,
    }


def _neighbours(bits: int, fmt: NumberFormat) -> _Report:
    sign = fmt.layout.sign_bit

    def next_up(x: int) -> int | None:
        if sf.is_nan(fmt.widened(x)):
            return None
        above = 1 if x == sign else x - 1 if x & sign else x + 1
        return None if sf.is_nan(fmt.widened(above)) else above

    above, mirrored = next_up(bits), next_up(bits ^ sign)
    return {
        "below": None if mirrored is None else _number_report(mirrored ^ sign, fmt),
        "above": None if above is None else _number_report(above, fmt),
    }


def bits_lines(report: _Report) -> Iterator[str]:
    """The result of `bits_report`, for people."""
    mode, fmt, result = report["rounding"], NumberFormat(report["format"]), report["result"]
    blocks = [(f"{x['text']} ({_reading(x)})", _input_rows(x, mode)) for x in report["inputs"]]
    for operation in report["operations"]:
        heading = f"{operation['expression']} (in {fmt.name})"
        blocks.append((heading, _rounding_rows(operation, mode)))
    heading = f"{result['decimal']} (the result: {result['class']})"
    blocks.append((heading, _result_rows(result, fmt)))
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
        yield "exact", f"{'':{len(step['rounded']['bits'])}}  {step['exact']['decimal']}"
        yield "above", above
        why = _TIES.get(mode, mode) if step["tie"] else mode
        error = "it overflows" if step["error"] is None else f"error {step['error']} ULP"
        yield "rounded", f"{step['direction']} ({why}); {error}"
    if step["flags"]:
        yield "flags", ", ".join(step["flags"])


def _in_full(number: _Report) -> str:
    return f"{number['bits']}  {number['value']}"


def _result_rows(result: _Report, fmt: NumberFormat) -> _Rows:
    sign, field, fraction = result["sign"], result["exponent_field"], result["fraction_field"]
    exponent_bits, fraction_bits = fmt.layout.exponent_bits, fmt.layout.fraction_bits
    binary = f"{sign} {field:0{exponent_bits}b} {fraction:0{fraction_bits}b}"
    yield "bits", f"{result['bits']}  {binary}"
    yield "sign", f"{sign}: {'negative' if sign else 'positive'}"
    if result["exponent"] is None:
        yield "exponent", f"{field}: all ones, for an infinity or a NaN"
        yield "fraction", f"{fraction}: {result['class']}"
    else:
        bias = fmt.layout.one >> fraction_bits
        origin = f"{field} - {bias}" if field else "as for 1, with no hidden bit"
        yield "exponent", f"{field}: 2^{result['exponent']} ({origin})"
        significand = f"{int(field > 0)} + {fraction}/2^{fraction_bits}"
        yield "fraction", f"{fraction}: the significand is {significand}"
        yield "value", result["value"]
        yield "", f"= {result['ratio']} = {result['hex_float']}"
        yield "ULP", f"2^{result['ulp_exponent']}"
    for label, side in (("previous", result["below"]), ("next", result["above"])):
        if side is not None:
            yield label, f"{side['bits']}  {side['decimal']}"
