"""`reveal` names each chip, and measures made-up ones that are restated here in fractions."""

import json
from fractions import Fraction
from math import floor, frexp, trunc

import numpy as np
import pytest

from exactgrad import softfloat as sf
from exactgrad.reveal import inference
from exactgrad.reveal.blackbox import BlackBox
from exactgrad.reveal.blocks import find_blocks
from exactgrad.reveal.inference import Unconfirmed, reveal
from exactgrad.reveal.report import report_json
from exactgrad.scripts.script import ScriptError
from exactgrad.softfloat.tensor_cores import CHIPS
from support.black_boxes import bfloat16, chain
from support.goldens import exactgrad

AMPERE, HOPPER = ["a100", "a2", "ada", "l40s"], ["h100", "h200", "b200"]


@pytest.fixture(autouse=True)
def few_trials(monkeypatch):
    monkeypatch.setattr(inference, "TRIALS", 10)


def chip(*names):
    """It refuses factors that its format cannot hold."""

    def dot(a, b):
        try:
            return sf.to_float(sf.mma(a.view("u4").tolist(), b.view("u4").tolist(), 0, *names))
        except ValueError as error:
            raise ScriptError(str(error)) from error

    return dot


def made_up(length, kept, cut_term=trunc, cut_sum=trunc):
    def exponent(x):
        return frexp(x)[1] - 1

    def dot(a, b):
        c, pairs = Fraction(0), [*zip(bfloat16(a).tolist(), bfloat16(b).tolist(), strict=True)]
        for first in range(0, len(pairs), length):
            block = [(x, y) for x, y in [*pairs[first : first + length], (c, 1)] if x * y]
            top = max((exponent(x) + exponent(y) for x, y in block), default=0)
            unit = Fraction(2) ** (top - kept)
            c = sum(cut_term(Fraction(x) * Fraction(y) / unit) for x, y in block) * unit
            place = Fraction(2) ** (exponent(c) - 23)
            c = cut_sum(c / place) * place
        return float(c)

    return dot


def revealed(dot, n=36):
    with np.errstate(all="ignore"):
        return reveal(BlackBox(dot, True, n))


@pytest.mark.parametrize(
    ("names", "length", "kept", "alike"),
    [
        (("v100", "binary16"), 4, 23, ["v100"]),
        (("a100", "bfloat16"), 8, 24, AMPERE),
        (("a2", "tf32"), 4, 24, AMPERE),
        (("ada", "fp8_e4m3"), 16, 13, ["ada", "l40s"]),
        (("l40s", "binary16", "binary16"), 8, 24, AMPERE),
        (("h100", "binary16"), 16, 25, HOPPER),
        (("h200", "fp8_e5m2"), 32, 13, ["h100", "h200"]),
        (("b200", "fp8_e4m3"), 16, 25, ["b200"]),
    ],
    ids=list(CHIPS),
)
def test_each_chip_is_named(names, length, kept, alike):
    found = revealed(chip(*names))
    assert (found.core.length, found.core.fraction_bits) == (length, kept)
    assert found.term_roundings == ["toward_zero"]
    assert found.chips == [(name, *[*names, "binary32"][1:3]) for name in alike]


@pytest.mark.parametrize(
    ("rule", "roundings"),
    [
        ((12, 21), ("toward_zero", "toward_zero")),
        ((16, 25, trunc, round), ("toward_zero", "nearest_even")),
        ((8, 24, floor), ("down", "toward_zero")),
    ],
)
def test_a_made_up_chip_is_measured_and_matches_none(rule, roundings):
    found = revealed(made_up(*rule))
    assert (found.core.length, found.core.fraction_bits) == rule[:2]
    assert (found.term_roundings, found.sum_roundings) == ([roundings[0]], [(24, roundings[1])])
    assert found.chips == found.orders == []


def test_a_library_that_rounds_its_result_is_named_too():
    found = revealed(lambda a, b: float(bfloat16(made_up(16, 25)(a, b))))
    assert (found.result_bits, [match.chip for match in found.chips]) == (8, HOPPER)


def test_a_split_of_the_summed_axis_is_not_confirmed():
    half = made_up(16, 25)

    def split(a, b):
        return float(np.float32(half(a[:16], b[:16])) + np.float32(half(a[16:], b[16:])))

    assert isinstance(revealed(split), Unconfirmed)


@pytest.mark.parametrize("n", [33, 36])
def test_a_narrow_result_hides_no_split_near_the_end(n):
    part = made_up(16, 25)

    def split(a, b):
        return float(bfloat16(np.float32(part(a[:32], b[:32])) + np.float32(part(a[32:], b[32:]))))

    found = find_blocks(BlackBox(split, True, n), 10)
    assert found is None or not found.chips


def test_a_tree_is_never_taken_for_a_block():
    def backwards(a, b):
        return float(chain((bfloat16(a) * bfloat16(b))[::-1]))

    assert find_blocks(BlackBox(backwards, True, 3), 0) is None


def test_too_few_terms_leave_the_length_and_the_chip_open():
    box = BlackBox(made_up(32, 25), True, 16)
    report = report_json("dot", box, find_blocks(box, 10))
    assert (report["kept_bits"], report["block_length"], report["chips"]) == (25, None, None)


def test_the_command_reports_the_chips(tmp_path):
    options = ["--order=mma:v100:fp16", "-n9", "--json", "--dot", tmp_path / "f.dot"]
    result = exactgrad("reveal", "exactgrad.matmul", *options)
    report = json.loads(result.stdout)
    assert (result.exit_code, report["block_length"], report["kept_bits"]) == (0, 4, 23)
    assert (report["chips"], report["orders"]) == (["v100"], ["mma:v100:binary16"])
    assert not (tmp_path / "f.dot").exists()
