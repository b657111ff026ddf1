"""Operand checks, contexts, known faults of other libraries, and independence from floats."""

import ast
import inspect
import sys
from pathlib import Path

import numpy as np
import pytest

from exactgrad import softfloat as sf
from exactgrad.errors import ArgumentError, ArgumentTypeError
from support.softfloat_oracles import INFINITY, NAN

ONE, THREE, B = 0x3F800000, 0x40400000, 0x4B800000
INTEGERS = (int, np.uint32, np.int64, np.uint64)
TAKES_PATTERNS = sorted(set(sf.__all__) - {"Context", "Flags", "parse", "from_number"})


def mma_of_one_term(a, b, c):
    """Integers are cut to bfloat16's bits, as it takes no others."""
    a, b = (type(x)(int(x) & ~0xFFFF) if type(x) in INTEGERS else x for x in (a, b))
    return sf.mma([a], [b], c)


def function_named(name):
    return mma_of_one_term if name == "mma" else getattr(sf, name)


def operand_count(function):
    return sum(p.default is p.empty for p in inspect.signature(function).parameters.values())


@pytest.mark.parametrize("name", TAKES_PATTERNS)
@pytest.mark.parametrize("other", [0, ONE, INFINITY, NAN])
def test_anything_but_a_pattern_is_refused(name, other):
    function = function_named(name)
    too_wide = 1 << {"from_binary16": 16, "from_bfloat16": 16, "from_binary64": 64}.get(name, 32)
    bad = [(value, ArgumentTypeError) for value in (1.0, np.float32(0), "1", None, True, np.True_)]
    bad += [(value, ArgumentError) for value in (-1, np.int32(-1), too_wide, 10**5000)]
    for position in range(operand_count(function)):
        for value, error in bad:
            operands = [other] * operand_count(function)
            operands[position] = value
            with pytest.raises(error, match="pattern"):
                function(*operands)


@pytest.mark.parametrize("name", sorted(set(TAKES_PATTERNS) - {"to_fraction"}))
@pytest.mark.parametrize("a", [0, 0xC0490FDB, 0x7F7FFFFF, INFINITY, 0xFF800001])
def test_numpy_integers_act_as_ints(name, a):
    function = function_named(name)
    operands = [a >> 16 if name.startswith("from") and "16" in name else a] * operand_count(
        function
    )
    for kind in (np.uint32, np.int64, np.uint64):
        assert repr(function(*map(kind, operands))) == repr(function(*operands))


def test_flags_accumulate_in_their_own_context():
    ctx, other = sf.Context(rounding="toward_zero"), sf.Context()
    assert sf.div(ONE, THREE, ctx) == 0x3EAAAAAA
    assert sf.div(ONE, 0, ctx) == INFINITY
    assert ctx.flags is sf.Flags.INEXACT | sf.Flags.DIVIDE_BY_ZERO
    assert not other.flags
    assert sf.div(ONE, THREE) == sf.div(ONE, THREE, other) == 0x3EAAAAAB


def test_bad_contexts_are_refused():
    with pytest.raises(ArgumentError, match=r"'nearest'.*nearest_even"):
        sf.Context("nearest")
    with pytest.raises(ArgumentError, match="sideways"):
        sf.Context().rounding = "sideways"
    with pytest.raises(ArgumentTypeError, match="Context"):
        sf.div(ONE, THREE, "up")


def test_exp_and_log_that_simd_and_narrowed_doubles_miss():
    assert sf.exp(ONE) == 0x402DF854
    assert sf.log(sf.from_number(7)) == 0x3FF91395
    assert sf.log(0x41178FEB) == 0x400FE5E7


def test_subnormals_are_not_flushed():
    assert sf.sub(0x00C00000, 0x00800000) == 0x00400000
    assert sf.mul(3, B) == 0x01C00000


def test_only_fma_is_fused():
    a, c = 0x3F800800, 0xBF801000
    assert sf.add(sf.mul(a, a), c) == 0
    assert sf.fma(a, a, c) == 0x33800000


def test_nothing_is_rounded_through_a_double():
    assert sf.parse("16777217.0000000001") == 0x4B800001
    assert sf.from_number(2**60 + 2**36 + 1) == 0x5D800001


def test_the_nan_is_positive():
    assert sf.sub(INFINITY, INFINITY) == NAN


def violations(source):
    """Each place where the source could compute with floats or needs another package."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Div() | ast.Constant(value=float() | complex()):
                yield node
            case ast.Call(func=ast.Name(id="float" | "complex")):
                yield node
            case ast.Import(names=names) if not all(may_import(name.name) for name in names):
                yield node
            case ast.ImportFrom(module="math", names=[ast.alias(name="isqrt")]):
                pass
            case ast.ImportFrom(module=module) if not may_import(module):
                yield node


def may_import(module):
    if module.startswith(("exactgrad.softfloat.", "exactgrad.errors")):
        return True
    return module.partition(".")[0] in sys.stdlib_module_names - {"math", "cmath"}


def test_the_source_has_no_float_arithmetic_and_no_outside_import():
    paths = list(Path(sf.__file__).parent.glob("*.py"))
    assert len(paths) > 10
    assert [path.name for path in paths if any(violations(path.read_text("utf-8")))] == []


@pytest.mark.parametrize(
    "source", ["a / b", "a /= b", "0.5", "float(a)", "import numpy", "from math import isqrt, log"]
)
def test_the_source_check_can_fail(source):
    assert any(violations(source))


def test_no_float_turns_up_while_running():
    """The source check cannot see a float that comes from `**` with a negative exponent."""
    kinds = set()

    def watch(frame, event, value):
        if event == "return" and frame.f_globals["__name__"].startswith(sf.__name__):
            kinds.update(map(type, (value, *frame.f_locals.values())))

    functions = [function_named(name) for name in TAKES_PATTERNS if name != "to_float"]
    calls = [(function, operand_count(function)) for function in functions]
    previous = sys.getprofile()
    sys.setprofile(watch)
    try:
        for text in ("1e-42", "0.3", "3", "-3", "1e30"):
            for function, count in calls:
                shift = 16 if function in (sf.from_binary16, sf.from_bfloat16) else 0
                function(*[sf.parse(text) >> shift] * count)
    finally:
        sys.setprofile(previous)
    assert int in kinds
    assert float not in kinds
