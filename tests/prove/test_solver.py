"""The solver proves the soft-float as it is, and never a soft-float with a fault planted in it."""

import inspect
import json
import operator
import sys

import pytest
import z3
from hypothesis import given, settings
from hypothesis import strategies as st

from exactgrad import softfloat as sf
from exactgrad.prove import runner
from exactgrad.prove.proof import DisprovedError, UndecidedError
from exactgrad.prove.solver import scope, search, symbols, theorems
from exactgrad.prove.solver.search import prove_piece
from exactgrad.softfloat import arithmetic, comparison, conversion, formats, nan, rounding
from support.goldens import assert_refused, exactgrad

SECONDS = 600


@pytest.fixture
def plant(monkeypatch, tmp_path):
    """Edits a function's source, wherever the soft-float names that function."""
    monkeypatch.chdir(tmp_path)

    def edit(function, old, new):
        source, edited = inspect.getsource(function), {}
        assert source.count(old) == 1
        exec(source.replace(old, new), function.__globals__, edited)
        for name, module in list(sys.modules.items()):
            if name.startswith(sf.__name__) and vars(module).get(function.__name__) is function:
                monkeypatch.setattr(module, function.__name__, edited[function.__name__])

    return edit


def first(function, line):
    """An edit that puts a line after the docstring."""
    return function, f'{function.__doc__}"""', f'"""\n    {line}'


@pytest.mark.parametrize(
    ("name", "piece"),
    [
        *((name, "cover") for name in ("add", "div", "fma", "round")),
        *(("add", piece) for piece in ("+normal,-normal", "-subnormal,+normal", "non-finite")),
        ("sub", "+subnormal,+subnormal"),
        ("mul", "mul"),
        ("div", "special"),
        ("div", "3"),
        ("fma", "+normal,+normal,-normal"),
        ("sqrt", "sqrt"),
        ("narrow", "to_bfloat16"),
        *(("round", piece) for piece in ("0", "1", "25", "427")),
    ],
)
def test_a_piece_of_each_kind_is_proved(name, piece):
    assert prove_piece(name, piece, SECONDS) > 0


PAIR = "if a == 0x3F812345 and b == 0x40054321"


@pytest.mark.parametrize(
    ("name", "piece", "edit", "case"),
    [
        ("add", "+normal,+normal", first(sf.add, f"{PAIR}: a += 4"), "3F812345 and 40054321"),
        ("sub", "+normal,+normal", first(sf.sub, f"{PAIR}: return 0"), "3F812345 and 40054321"),
        ("mul", "mul", first(sf.mul, f"{PAIR}: return 1 << 32"), "3F812345 and 40054321"),
        ("div", "normal", first(sf.div, f"{PAIR}: raise ValueError"), "3F812345 and 40054321"),
        (
            "fma",
            "+normal,+normal,+normal",
            first(sf.fma, f"{PAIR} and c == 0x3F800000: c += 8"),
            "3F812345 and 40054321 and 3F800000",
        ),
        ("sqrt", "sqrt", first(sf.sqrt, "if a == 0x40054321: a += 4"), "40054321"),
        # Only for plain integers, which symbols must pass for.
        (
            "minimum",
            "minimum",
            first(sf.minimum, f"{PAIR} and type(a) is int and isinstance(b, int): return b"),
            "3F812345 and 40054321",
        ),
        # With no branch of its own.
        (
            "maximum",
            "maximum",
            first(sf.maximum, "a ^= ((a ^ 0x3F812345 | b ^ 0x12345678) - 1) >> 32 & 1"),
            "3F812345 and 12345678",
        ),
        # Only in Python's integers, which are wider than any word.
        (
            "compare",
            "eq",
            first(sf.eq, "if (a << 600) + b == (0x3F812345 << 600) + 7: return True"),
            "3F812345 and 00000007",
        ),
        # On one value of a product, which the solver treats as an unknown.
        (
            "mul",
            "mul",
            (sf.mul, "0xFF, product,", "0xFF, product + (product == 0x800003 * 0xC00000),"),
            "",
        ),
        (
            "round",
            "30",
            first(
                rounding.round_to_format,
                "if significand == 0x2345678F and exponent == -7 and negative: negative = False",
            ),
            "-0x2345678f · 2**-7",
        ),
        ("round", "25", (rounding.round_to_format, "- 1 + odd)", "- 1 + 1)"), ""),
        ("round", "26", (rounding.drop_bits, "2 * half - 1", "2 * half"), "rounding"),
        ("round", "26", (rounding._overflow, "fmt.infinity - 1", "fmt.infinity"), "rounding"),
        ("div", "5", (rounding.round_ratio, " | (remainder != 0)", ""), ""),
        ("sqrt", "sqrt", (arithmetic._round_root, "(exponent & 1)", "0"), ""),
        ("add", "+normal,-normal", (arithmetic._round_sum, '"down"', '"up"'), "rounding"),
        ("add", "+normal,+normal", (sf.add, "150, ctx)", "150, None)"), "rounding"),
        ("add", "non-finite", (arithmetic._add_non_finite, "invalid(ctx, fmt)", "a"), "F800000"),
        ("mul", "mul", (nan.canonical_nan, "fmt.quiet_bit", "1"), ""),
        ("compare", "le", (sf.le, "<= 0", "< 0"), ""),
        ("minimum", "minimum", (comparison._rank, "fmt.magnitude_mask", "fmt.sign_bit"), "0000000"),
        ("narrow", "to_binary16", (conversion.convert, "sign(negative", "sign(False"), "FF800000"),
        ("add", "+subnormal,+normal", (formats.unpack, "fmt.min_quantum\n", "-150\n"), ""),
    ],
)
def test_a_planted_fault_is_refuted(plant, name, piece, edit, case):
    plant(*edit)
    with pytest.raises(DisprovedError, match=r"the soft-float gives .* SMT-LIB") as error:
        prove_piece(name, piece, SECONDS)
    assert case in error.value.counterexample.case


@pytest.mark.parametrize(
    "line",
    [
        "if str(a) == '1065427781': return 0",
        "if hasattr(a, 'to_bytes') and a == 0x3F812345: return 0",
        "if float(a) == 1065427781.0 or a == 1065427782.0: return 0",
        "try: return {0x3F812345: 0}[a]\n    except Exception: pass",
        "if ctx and ctx.flags and a == 0x3F812345: return 0",
    ],
)
def test_code_that_cannot_be_followed_is_not_proved(plant, line):
    plant(*first(sf.minimum, line))
    with pytest.raises(UndecidedError, match="cannot be followed"):
        prove_piece("minimum", "minimum", SECONDS)


def test_a_fault_that_never_shows_in_a_result_is_neither_proved_nor_refuted(plant, monkeypatch):
    """The rounder gets a significand longer than those for which `prove mul` proves it."""
    monkeypatch.setattr(search, "_MOST_GUESSES", 0)
    plant(sf.mul, "product, a_field + b_field - 300", "product << 2, a_field + b_field - 302")
    with pytest.raises(UndecidedError, match="the exact result"):
        prove_piece("mul", "mul", SECONDS)


def test_cases_that_leave_out_an_input_are_not_proved(monkeypatch):
    kinds = theorems._kinds

    def with_a_gap(bits):
        return {kind: z3.And(it, bits != 0x12345678) for kind, it in kinds(bits).items()}

    monkeypatch.setattr(theorems, "_kinds", with_a_gap)
    with pytest.raises(UndecidedError, match="lemma is false"):
        prove_piece("add", "cover", SECONDS)


def test_too_few_bits_may_not_be_jammed(monkeypatch):
    monkeypatch.setattr(theorems, "_JAMMED", range(25, 26))
    assert prove_piece("round", "jam", SECONDS) == 1
    monkeypatch.setattr(theorems, "_JAMMED", range(24, 25))
    with pytest.raises(UndecidedError, match="lemma is false"):
        prove_piece("round", "jam", SECONDS)


OPERATORS = [
    *(operator.add, operator.sub, operator.and_, operator.or_, operator.xor),
    lambda x, y: x << (y & 7),
    lambda x, y: x >> abs(y),
    lambda x, y: 3 << (x & 15),
    lambda x, y: -7 * x + ~y,
    lambda x, y: x // 4 - y % 8,
    lambda x, y: min(x, y) - max(x, 3) + (x >= y) + (x != -16) + (y == 5),
    lambda x, y: x + y.bit_length() + y,
    lambda x, y: (x if x else y) & -y,
]
SMALL = st.integers(-16, 15)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(OPERATORS), min_size=1, max_size=4), SMALL, SMALL)
def test_a_term_is_pythons_integer_for_every_input_on_its_path(steps, x, y):
    def computed(left, right):
        for step in steps:
            left, right = step(left, right), left
        return left

    def at(term, *values):
        pairs = [(bits, z3.BitVecVal(it, 5)) for bits, it in zip(inputs, values, strict=True)]
        return z3.simplify(z3.substitute(term, *pairs))

    inputs = z3.BitVecs("x y", 5)
    path = symbols.Path(search.model_of([inputs[0] == x, inputs[1] == y], SECONDS))
    result = computed(*map(path.signed, inputs))
    term, taken = symbols.term_of(result, symbols.width_of(result)), z3.And(path.conditions)
    assert z3.is_true(at(taken, x, y))
    for others in ((left, right) for left in (x, -16, -1, 0, 15) for right in (y, -16, 0, 7, 15)):
        if z3.is_true(at(taken, *others)):
            assert at(term, *others).as_signed_long() == computed(*others)


def test_the_bounds_of_the_unknowns_leave_out_no_true_value():
    x, y = z3.BitVecs("x y", 4)
    for left, right in ((left, right) for left in range(1, 16) for right in (1, 2, 7, 15)):
        path = symbols.Path(search.model_of([x == left, y == right], SECONDS))
        a, b = path.unsigned(x), path.unsigned(y)
        unknowns = [a * b, *divmod(a, b), path.isqrt(a), path.root[2]]
        root = max(n for n in range(4) if n * n <= left)
        truths = [left * right, *divmod(left, right), root, left - root * root]
        assert all(it.least <= true <= it.most for it, true in zip(unknowns, truths, strict=True))


def solve(*args):
    return exactgrad("prove", *args, "--solver", "--out=c.json")


def test_the_command_proves_and_then_refutes_with_the_pair_in_hex(plant):
    report = json.loads(solve("compare", "minimum", "maximum", "--json").stdout)
    assert (report["status"], report["current"]) == ("proved", True)
    assert json.loads(exactgrad("prove", "--show=c.json", "--json").stdout) == report
    plant(*first(sf.maximum, f"{PAIR}: return a"))
    result = solve("compare", "minimum", "maximum")
    assert result.exit_code == 1
    assert "COUNTEREXAMPLE maximum of 3F812345 and 40054321" in result.stdout
    assert "the soft-float gives 3F812345, SMT-LIB 40054321" in result.stdout


def test_a_timeout_is_not_proved_and_the_run_resumes(plant, monkeypatch):
    def impatient(name, piece, seconds):
        if piece != "lt":
            return prove_piece(name, piece, seconds)
        x, y = z3.BitVecs("x y", 256)  # a product of two primes
        factors = z3.ZeroExt(256, x) * z3.ZeroExt(256, y) == (2**127 - 1) * (2**89 - 1)
        return search.model_of([factors, z3.UGT(x, 1), z3.UGT(y, 1)], seconds)

    with monkeypatch.context() as patch:
        patch.setattr(search, "prove_piece", impatient)
        result = solve("compare", "--timeout=1")
    assert result.exit_code == 2
    assert "NOT PROVED compare, piece lt: the solver gave up" in result.stdout
    assert exactgrad("prove", "--show=c.json").exit_code == 2
    result = solve("compare")
    assert (result.exit_code, "5 of 6 pieces are done" in result.stdout) == (0, True)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div", "fma", "sqrt"])
def test_an_operation_is_not_proved_without_the_rounder_that_it_rests_on(name):
    pieces = runner.plan_for_solver([name]).claims["round"].pieces
    assert pieces == ["cover", "jam", *map(str, range(scope.LONGEST[name] + 1))]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["exp", "--solver"], "the solver has no proof of 'exp'"),
        (["add", "--solver", "--slices=00"], "no backends or slices"),
        (["add", "--solver", "--backend=numpy"], "no backends or slices"),
        (["add", "--timeout=5"], "is for --solver"),
        (["--show=c.json", "--solver"], "no other options"),
    ],
)
def test_bad_requests_are_refused(args, cause):
    assert_refused(exactgrad("prove", *args), cause)
