"""Every case of the outside test vectors: results, and flags where the source has them."""

from functools import partial

import pytest

from exactgrad import softfloat as sf
from support import vectors

pytestmark = vectors.needs_vectors

# The files of any other operation bear its own name.
RENAMED = {
    "bf16_to_f32": sf.from_bfloat16,
    "f16_to_f32": sf.from_binary16,
    "f64_to_f32": sf.from_binary64,
    "i32_to_f32": sf.from_int32,
    "f32_to_bf16": sf.to_bfloat16,
    "f32_to_f16": sf.to_binary16,
    "f32_to_f64": sf.to_binary64,
    "f32_to_i32": sf.to_int32,
    "roundToInt": sf.round_to_integer,
    "roundToIntExact": partial(sf.round_to_integer, exact=True),
    "ge": lambda a, b, ctx=None: sf.le(b, a, ctx),
    "gt": lambda a, b, ctx=None: sf.lt(b, a, ctx),
    "ne": lambda a, b, ctx=None: not sf.eq(a, b, ctx),
}


def test_no_file_is_passed_over():
    present = {path for path in vectors.VECTORS.rglob("*") if path.is_file()}
    assert vectors.files()
    others = present - {*vectors.files(), *vectors.tensor_core_files()}
    assert {path.name for path in others} <= {"README.md", "LICENSE.txt"}


@pytest.mark.parametrize("path", vectors.tensor_core_files(), ids=vectors.label)
def test_every_tenth_measurement_of_a_tensor_core(path):
    chip, format, result = path.name.split(".")[:3]
    cases = vectors.cases(path)[::10]
    assert cases
    for (*factors, c), measured, _ in cases:
        a, b = factors[: len(factors) // 2], factors[len(factors) // 2 :]
        assert sf.mma(a, b, c, chip, format, result) == measured, (a, b, c)


@pytest.mark.parametrize("path", vectors.files(), ids=[*map(vectors.label, vectors.files())])
def test_every_case(path):
    name = vectors.operation(path)
    function = RENAMED.get(name) or getattr(sf, name)
    ctx = sf.Context(vectors.rounding(path))
    is_default, no_flags = ctx.rounding == "nearest_even", ctx.flags
    cases = vectors.cases(path)
    assert cases
    for operands, result, flags in cases:
        ctx.flags = no_flags
        assert function(*operands, ctx) == result, operands
        assert flags is None or ctx.flags == flags, operands
        assert not is_default or function(*operands) == result, operands
