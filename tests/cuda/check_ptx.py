"""Compiles each source that the shim left in CUDA_SHIM_SOURCES, and reads the PTX.

It needs NVRTC and no GPU. `make check-cuda` runs it with NVRTC 12 and with 13; its name keeps it
out of `make test`.
"""

import os
import re
from importlib.resources import files
from itertools import product
from operator import ge, gt, le, lt
from pathlib import Path

import pytest

from exactgrad.backends.cuda import nvrtc
from exactgrad.backends.cuda.formulas import definition_of
from exactgrad.backends.formula import select
from exactgrad.backends.program import from_bits, narrow, to_bits, widen
from exactgrad.backends.trace import trace
from exactgrad.errors import BackendError

SOURCES = sorted(Path(os.environ["CUDA_SHIM_SOURCES"]).glob("*.cu"))
# `make check-cuda` runs this under each NVRTC, and they share the older targets.
TARGETS = [f"sm_{target}" for target in ({12: 75, 13: 90}[nvrtc.major()], nvrtc.targets()[-1])]
# What CuPy gives NVRTC for a RawKernel or RawModule, whatever the caller asks.
CUPY_OPTIONS = ["--std=c++17", "-ftz=true"]

# Each instruction must match one of these. Those on floats are the IEEE operations that we write.
ALLOWED = [
    r"(add|sub|mul|div|rcp|sqrt)\.rn\.f(32|64)",  # without .rn, the assembler is free to fuse
    r"(abs|neg|mov|selp)\.f(32|64)",
    r"setp\.((eq|ne|lt|le|gt|ge)u?|num|nan)\.f(32|64)",
    r"cvt\.(f64\.f32|rn\.f32\.f64)",
    r"(ld|st)(\.(param|global|shared|local|nc|v2|v4))*\.[bsuf](8|16|32|64)",
    r"(add|sub|mul|mad|div|rem|abs|neg|min|max)(\.(lo|hi|wide))?\.[su](16|32|64)",
    r"(mov|selp|and|or|xor|not|shl|shr|clz|bfe|bfi|setp\.\w\w)\.([bsu](16|32|64)|pred)",
    r"(shf\.[lr]\.(wrap|clamp)|prmt|lop3)\.b32",
    r"cvt(\.[su](8|16|32|64)){2}",
    r"cvta(\.to)?\.(global|shared|local)\.u64",
    r"atom(\.relaxed\.gpu)?\.global\.add\.u64",  # counts the close calls
    r"bra|bra\.uni|ret|bar\.sync",
]


def instructions(ptx):
    """The first word of each statement, after its label and guard, that is no directive."""
    text = re.sub(r"//.*", "", ptx.decode()).rstrip("\0")
    text = re.sub(r"\{[^{};]*\}", "", text)  # a table's values, or a vector's registers
    opening = r"(?:^|[;{}])\s*(?:\$\w+:\s*)*(?:@!?%?\w+\s+)?([a-z][\w.:]*)"
    return set(re.findall(opening, text))


def unlisted(ptx):
    found = instructions(ptx)
    assert "ret" in found
    return {each for each in found if not re.fullmatch("|".join(ALLOWED), each)}


def test_an_instruction_is_found_wherever_it_stands():
    ptx = b"""{ .reg .b32 tmp; mov.b64 {tmp, %r1}, %rd1; }  // add.f32
        $L__BB0_1: @!%p1 min.f32 %f1, %f2, %f3; { max.f32 %f1, %f2, %f3; } ret;"""
    assert instructions(ptx) == {"mov.b64", "min.f32", "max.f32", "ret"}


def kernel_of(statement):
    return f'extern "C" __global__ void kernel(float* x) {{ {statement}; }}'


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.stem)
def test_a_kernel_has_only_listed_instructions(path, target):
    source = path.read_text("utf-8")
    ptx, cubin = nvrtc.compile_source(source, target)
    assert unlisted(ptx) == ({"fma.rn.f32"} if "FUSED = 1" in source else set())
    assert cubin.startswith(b"\x7fELF")


def test_every_file_of_the_backend_is_among_the_sources():
    loaded = [path.read_text("utf-8") for path in SOURCES]
    own = [file for file in files("exactgrad.backends.cuda").iterdir() if file.suffix == ".cu"]
    assert own
    for file in own:
        text = file.read_text("utf-8")
        assert any(text in source for source in loaded), f"no test loaded {file.name}"


def test_cupys_own_options_fail_on_our_matrix_product():
    matmul = (files("exactgrad.backends.cuda") / "matmul.cu").read_text("utf-8")
    sources = [text for path in SOURCES if matmul in (text := path.read_text("utf-8"))]
    found = [unlisted(nvrtc.compile_source(x, "compute_75", CUPY_OPTIONS)[0]) for x in sources]
    assert all(".ftz." in " ".join(each) for each in found)
    assert any("fma.rn.ftz.f32" in each for each in found)  # a mask keeps the others from fusing


@pytest.mark.parametrize(
    ("statement", "options", "fault"),
    [
        ("x[0] = x[1] * x[2]", ["--ftz=true", "--fmad=false"], "mul.rn.ftz.f32"),
        ("x[0] = x[1] * x[2] + x[3]", [], "fma.rn.f32"),
        ("x[0] = (double)x[1] * x[2] + x[3]", [], "fma.rn.f64"),
        ("x[0] = x[1] + x[2]", [], "add.f32"),
        ("x[0] = x[1] / x[2]", ["--prec-div=false"], "div.full.f32"),
        ("x[0] = sqrtf(x[1])", ["--prec-sqrt=false"], "sqrt.approx.f32"),
        ("x[0] = __expf(x[1])", nvrtc.OPTIONS, "ex2.approx.f32"),
        ("x[0] = fmaf(x[1], x[2], x[3])", nvrtc.OPTIONS, "fma.rn.f32"),
        ("x[0] = __fadd_rz(x[1], x[2])", nvrtc.OPTIONS, "add.rz.f32"),
        ("x[0] = __saturatef(x[1])", nvrtc.OPTIONS, "cvt.sat.f32.f32"),
        ("x[0] = atomicAdd(x + 1, x[2])", nvrtc.OPTIONS, "atom.global.add.f32"),
        ("x[0] = x[1] < 0 ? x[1] : 0", nvrtc.OPTIONS, "min.f32"),
        ("x[0] = x[1] > 0 ? x[1] : 0", nvrtc.OPTIONS, "max.f32"),
        ("if (x[1] < 0) __trap()", nvrtc.OPTIONS, "trap"),
    ],
)
def test_each_fault_is_found(statement, options, fault):
    ptx, _ = nvrtc.compile_source(kernel_of(statement), "compute_75", options)
    assert fault in unlisted(ptx)


def choices(x, y):
    """Whatever resembles a minimum, a maximum, a clamp or an absolute value, in each type."""
    for a, b in (x, y), (widen(x), widen(y)):
        rounded = narrow if a is not x else lambda value: value
        for bound, holds in product([0, -0.0, 1, b], [lt, le, gt, ge]):
            yield rounded(select(holds(a, bound), a, bound))
            yield rounded(select(holds(a, bound), bound, a))
        yield rounded(select(a < 0, -a, a))
        yield rounded(select(a > 0, select(a < 1, a, 1), 0))
    yield narrow(from_bits(select(widen(x) < 0, to_bits(widen(x)), 0)))


@pytest.mark.parametrize("target", TARGETS)
def test_no_choice_becomes_another_operation(target):
    common = (files("exactgrad.backends.cuda") / "common.cu").read_text("utf-8")
    formula = definition_of(trace(lambda x, y: tuple(choices(x, y)), 2))
    source = f"constexpr int AXES = 1;\n{common}\n{formula}\n{kernel_of('formula(x, x + 2)')}"
    ptx, _ = nvrtc.compile_source(source, target)
    assert not unlisted(ptx)
    assert not {"abs.f32", "abs.f64"} & instructions(ptx)
    plain, _ = nvrtc.compile_source(source.replace("= opaque(", "= ("), target)
    assert {"min.f32", "max.f32"} <= unlisted(plain)


def test_a_device_that_nvrtc_does_not_know_gets_ptx(tmp_path, monkeypatch):
    monkeypatch.setenv("EXACTGRAD_CACHE_DIR", str(tmp_path))
    architecture = nvrtc.architecture_for(990)
    assert architecture == f"compute_{nvrtc.targets()[-1]}"
    image = nvrtc.image(kernel_of("x[0] = 1"), architecture)
    assert b".entry kernel" in image
    assert image.endswith(b"\0")
    with pytest.raises(BackendError, match="too old"):
        nvrtc.architecture_for(20)


def test_a_cubin_is_compiled_once_for_each_architecture(tmp_path, monkeypatch):
    monkeypatch.setenv("EXACTGRAD_CACHE_DIR", str(tmp_path))
    source, architectures = kernel_of("x[0] = 1"), [nvrtc.architecture_for(n) for n in (75, 90)]
    old, new = (nvrtc.image(source, architecture) for architecture in architectures)
    assert old[:4] == new[:4] == b"\x7fELF"
    assert old != new
    monkeypatch.delattr(nvrtc, "compile_source")
    assert [nvrtc.image(source, architecture) for architecture in architectures] == [old, new]


def test_a_source_that_does_not_compile_gets_one_line():
    with pytest.raises(BackendError, match=r'\A.*"y" is undefined\Z'):
        nvrtc.compile_source(kernel_of("x[0] = y"), "sm_75")
