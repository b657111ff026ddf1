import json
import random
import re
import shlex
from fractions import Fraction

import gmpy2
import numpy as np
import pytest

from exactgrad.teach.bits import bits_lines, bits_report
from support.goldens import assert_refused, exactgrad
from support.softfloat_oracles import EDGES, ROUNDINGS, bits_of, mpfr_outcome, value_of


def report(*args):
    result = exactgrad("bits", "--json", *args)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("bits", "spellings"),
    [
        ("3DCCCCCD", ["0.1", ".1", "1/10", "0X1.99999AP-4", "0x3dcc_cccd", "3DCCCCCD"]),
        ("3DCCCCCD", [f"0b{0x3DCCCCCD:b}", "0 01111011 10011001100110011001101", "'\ufeff.1\r\n'"]),
        ("BDCCCCCD", ["-0.1", "\u22120.1", "-1e-1", "-1/10", "-- -0.1", "-0x1.99999ap-4"]),
        ("FF800000", ["-inf", "-Infinity", "-\u221e", "log(0)", "-1/0", "-1e99999999999999999999"]),
        ("3F800000", ["-1 - -2", "'-1 - -2'", "-1--2", "-1 - (-2)", "1/3 + 2/3", "3F800000*1"]),
        ("3E99999A", ["0.1 + 0.2", "1e-1+2e-1", "0.1 x 3", "0.1\u00d73", "add(0.1, 0.2)"]),
        ("3FB504F3", ["sqrt(2)", "SQRT (2)", "2^0.5", "2 ** 1/2", "pow(2, 1/2)"]),
        ("7FC00000", ["NaN", "0/0", "sqrt(-1)", "inf - inf"]),
        ("80000000", ["-0", "-0e999999999", "-1e-999999999", "-0x1p-99999999999"]),
        ("32800000", ["fma(0.1, 10, -1)"]),
    ],
)
def test_every_spelling_is_read(bits, spellings):
    found = {text: report(*shlex.split(text))["result"]["bits"] for text in spellings}
    assert found == dict.fromkeys(spellings, bits)


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        *((text, "decimal") for text in ("40000000", "1e100000")),
        *((text, "bit pattern") for text in ("1E100000", "00000001", "0x10", "0B000001", "1" * 32)),
    ],
)
def test_an_ambiguous_value_says_how_it_was_read_and_how_to_get_the_other(text, kind):
    (read,) = report(text)["inputs"]
    (other,) = report(read["note"].split()[-1])["inputs"]
    assert (read["read_as"], other["note"]) == (kind, None)
    assert other["rounded"] != read["rounded"]
    assert read["note"] in exactgrad("bits", text).output


@pytest.mark.parametrize("mode", ROUNDINGS)
def test_a_decimal_is_rounded_as_by_mpfr(mode):
    rng = random.Random(mode)
    texts = [f"{rng.randint(-(10**9), 10**9)}e{rng.randint(-58, 32)}" for _ in range(150)]
    for text in [*texts, "+16777217", "-16777219", "0.5", str(2**128 - 2**103)]:
        whole, value = bits_report(text, mode), Fraction(text)
        (read,) = whole["inputs"]
        bits, flags = mpfr_outcome(lambda value=value: gmpy2.mpfr(gmpy2.mpq(value)), mode)
        assert read["rounded"]["bits"] == f"{bits:08X}"
        names = ("inexact", "underflow", "overflow")
        assert read["flags"] == [name for i, name in enumerate(names) if flags >> i & 1]
        assert Fraction(read["exact"]["decimal"]) == Fraction(read["exact"]["fraction"]) == value
        rounded = value_of(bits)
        assert read["direction"] == ("up" if rounded > value else "down" if flags & 1 else None)
        if flags & 1 and abs(value) < value_of(0x7F7FFFFF):
            below, above = (Fraction(side["value"]) for side in read["between"])
            assert read["error_ulp"] == float((Fraction(rounded) - value) / (above - below))
            assert read["tie"] == (below + above == 2 * value)
        assert sum(line.endswith("<-") for line in bits_lines(whole)) == flags & 1


@pytest.mark.parametrize("bits", EDGES, ids="{:08X}".format)
def test_the_fields_and_neighbours_are_numpys(bits):
    whole = bits_report(f"0x{bits:08X}")
    result, x = whole["result"], np.float32(value_of(bits))
    assert result["sign"] << 31 | result["exponent_field"] << 23 | result["fraction_field"] == bits
    assert f"{bits & 0x7FFFFF:023b}" in "".join(bits_lines(whole))
    if np.isfinite(x):
        assert Fraction(result["value"]) == Fraction(result["ratio"]) == Fraction(float(x))
    for side, end in (("below", -np.inf), ("above", np.inf)):
        with np.errstate(all="ignore"):
            beside = f"{bits_of(float(np.nextafter(x, np.float32(end)))):08X}"
        assert (result[side] or {}).get("bits") == (None if np.isnan(x) or x == end else beside)


@pytest.mark.parametrize(
    "text",
    [
        "(0.1 + 0.2) - 0.3",
        "1e8 + 1 - 1e8",
        "1 - 0.1 - 0.2 * 0.3 / 0.7",
        "0.7/3/7*0.1",
        "1/2**3 + 2**-1/4",
        "2**3**2 - -(3)**2",
        "- sqrt(2) * sqrt(0.1 + 2 * (3 - 0.7))",
    ],
)
@pytest.mark.parametrize("kind", [np.float32, np.float16])
def test_an_expression_is_rounded_at_each_step_as_by_numpy(text, kind):
    text = text.replace("1e8", "1e8" if kind is np.float32 else "4096")
    typed = re.sub(r"[\d.]+(e\d)?", r"kind(\g<0>)", text)
    expected = eval(typed, {"kind": kind, "sqrt": np.sqrt})
    whole = report(text, "--format", kind.__name__)
    assert whole["result"]["bits"] == expected.tobytes()[::-1].hex().upper()
    assert whole["operation"] == whole["operations"][-1]


def test_each_operation_is_shown_in_order():
    names = [operation["name"] for operation in report("1 + 2 * -exp(pi)")["operations"]]
    assert names == ["exp", "neg", "mul", "add"]
    assert report("pi")["result"]["bits"] == "40490FDB"
    assert "-(2)" in report("exp(-2^2)")["inputs"][0]["note"]


# The significant bits, and MPFR's least and greatest exponents.
NARROW = {
    "bfloat16": (8, -132, 128),
    "binary16": (11, -23, 16),
    "tf32": (11, -135, 128),
    "fp8_e5m2": (3, -15, 16),
    "fp8_e4m3": (4, -8, 9),
}


@pytest.mark.parametrize("name", NARROW)
def test_a_narrow_format_rounds_once_as_mpfr_does(name):
    precision, emin, emax = NARROW[name]
    functions = {"exp": gmpy2.exp, "tanh": gmpy2.tanh, "mul": gmpy2.mul, "sub": gmpy2.sub}
    modes = {"nearest_even": gmpy2.RoundToNearest, "down": gmpy2.RoundDown, "up": gmpy2.RoundUp}
    rng = random.Random(name)
    for function, mode in [(f, mode) for f in functions for mode in modes] * 5:
        count = 2 if function in ("mul", "sub") else 1
        powers = [rng.choice([0, rng.randint(emin - 2, emax - 2)]) for _ in range(count)]
        texts = [f"{rng.uniform(-2, 2) * 2.0**power:.5e}" for power in powers]
        whole = bits_report(f"{function}({', '.join(texts)})", mode, name)
        limits = {"emin": emin, "emax": emax, "subnormalize": True}
        with gmpy2.context(precision=precision, round=modes[mode], **limits):
            expected = float(functions[function](*map(gmpy2.mpfr, texts)))
        if name == "fp8_e4m3" and abs(expected) > 448:
            continue  # MPFR's top binade is whole, and it has an infinity
        assert float(whole["result"]["value"]).hex() == expected.hex(), whole["operation"]
        assert abs(whole["operation"]["error_ulp"] or 0) <= (0.5 if "near" in mode else 1)
        again = bits_report(f"0x{whole['result']['bits']}", format=name)
        assert again["result"] == whole["result"]


@pytest.mark.parametrize(
    ("words", "bits", "value"),
    [
        ("0.1 --format bf16", "3DCD", "0.10009765625"),
        ("3DCD + 0 --format BFloat16", "3DCD", "0.10009765625"),
        ("0 01111011 1001101 --format bfloat16", "3DCD", "0.10009765625"),
        # Through binary32 this would be a tie, and round down.
        ("1.00390625000001 --format bfloat16", "3F81", "1.0078125"),
        ("65520 --format half", "7C00", "inf"),
        ("-1/0 --format half", "FC00", "-inf"),
        ("0/0 --format half", "7E00", "nan"),
        ("1 - 1 --format half --rounding down", "8000", "-0"),
        ("-0 --format tf32", "40000", "-0"),
        ("464 --format e4m3", "7E", "448"),
        ("465 --format e4m3", "7F", "nan"),
        ("1e9 --format e4m3 --rounding toward_zero", "7E", "448"),
        ("1/0 --format e4m3", "7F", "nan"),
        ("0x78 --format e4m3", "78", "256"),
        ("0x01 --format e5m2", "01", "1.52587890625e-05"),
    ],
)
def test_the_corners_of_the_narrow_formats(words, bits, value):
    result = report(*words.split())["result"]
    assert (result["bits"], result["value"]) == (bits, value)
    assert f"bits      {bits}  " in exactgrad("bits", *words.split()).output


def test_the_mode_rounds_the_operands_and_the_result():
    whole = report("exp(0.1)", "--rounding", "Toward-Zero")
    assert [part["direction"] for part in (*whole["inputs"], whole["operation"])] == ["down"] * 2
    assert whole["operation"]["exact"]["fraction"] is None
    assert whole["operation"]["exact"]["decimal"].endswith("...")


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        *(
            ([text], "not a number")
            for text in ("", "0,1", "1+", "(1", "1)", "(1,2)", "2pi", "\x1b[2J", "1 2")
        ),
        (["9" * 100_000], "2,000 characters"),
        (["1e" + "9" * 31], "30 digits"),
        (["0x3FB999999999999A"], "32 bits, not 64"),
        (["-0x3F800000"], "no sign"),
        (["tan(1)"], "unknown function 'tan'"),
        (["fma(1, 2)"], "three numbers"),
        (["1", "--rounding=odd"], "unknown rounding"),
        (["(" * 500 + "1"], "100 levels"),
        (["-" + " -" * 500 + " 1"], "100 levels"),
        (["2" + "^1" * 500], "100 levels"),
        (["1", "--format=int8"], "bfloat16, tf32, fp8_e4m3, fp8_e5m2 or binary32"),
        (["0x3DCCCCCD", "--format=bf16"], "16 bits, not 32"),
        (["0xFFFFF", "--format=tf32"], "19 bits, not 20"),
        (["1", "--jsno"], "--jsno"),
        ([], "VALUE"),
    ],
)
def test_bad_input_is_refused(args, cause):
    assert_refused(exactgrad("bits", *args), cause)


@pytest.mark.parametrize(
    "text", ["9" * 1990 + "e4096", "." + "7" * 1990 + "e-2100", "0x1p-16384", "pow(3e38, -3e38)"]
)
def test_extreme_values_are_reported(text):
    assert report(text)["result"]["class"] in ("zero", "infinity")
