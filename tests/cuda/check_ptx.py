"""Compiles each source that the shim left in CUDA_SHIM_SOURCES, and reads the PTX.

It needs NVRTC and no GPU. `make check-cuda` runs it; its name keeps it out of `make test`.
"""

import os
import re
from importlib.resources import files
from pathlib import Path

import pytest

from exactgrad.backends.cuda import nvrtc
from exactgrad.errors import BackendError

SOURCES = sorted(Path(os.environ["CUDA_SHIM_SOURCES"]).glob("*.cu"))
TARGETS = [f"sm_{target}" for target in (75, 90, nvrtc.targets()[-1])]
# What CuPy gives NVRTC for a RawKernel or RawModule, whatever the caller asks.
CUPY_OPTIONS = ["--std=c++17", "-ftz=true"]

INSTRUCTION = re.compile(r"(?:^|[{;])\s*(?:@!?%?\w+\s+)?([a-z]\w*(?:\.[\w:]+)+)", re.MULTILINE)
FLOAT_TYPE = re.compile(r"b?f(16|32|64)(x2)?")


def fault_of(instruction):
    name, *modifiers = instruction.split(".")
    if "ftz" in modifiers:
        return "flushes"
    if {"approx", "full"} & set(modifiers):
        return "approximates"
    if not any(FLOAT_TYPE.fullmatch(modifier) for modifier in modifiers):
        return None
    if name in ("fma", "mad"):
        return "fuses"
    if name in ("atom", "red"):
        return "adds in no fixed order"
    if name in ("add", "sub", "mul", "div", "sqrt", "rcp") and "rn" not in modifiers:
        return "may be fused later"  # without .rn, the assembler is free to
    return None


def faults(ptx):
    instructions = set(INSTRUCTION.findall(ptx.decode()))
    assert any(instruction.startswith("st.") for instruction in instructions)
    return {each: fault for each in instructions if (fault := fault_of(each))}


def kernel_of(statement):
    return f'extern "C" __global__ void kernel(float* x) {{ {statement}; }}'


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.stem)
def test_a_kernel_rounds_every_operation(path, target):
    source = path.read_text("utf-8")
    ptx, cubin = nvrtc.compile_source(source, target)
    assert faults(ptx) == ({"fma.rn.f32": "fuses"} if "FUSED = 1" in source else {})
    assert cubin.startswith(b"\x7fELF")


def test_every_file_of_the_backend_is_among_the_sources():
    loaded = [path.read_text("utf-8") for path in SOURCES]
    own = [file for file in files("exactgrad.backends.cuda").iterdir() if file.suffix == ".cu"]
    assert own
    for file in own:
        text = file.read_text("utf-8")
        assert any(text in source for source in loaded), f"no test loaded {file.name}"


def test_cupys_own_options_fail_on_our_matrix_product():
    product = (files("exactgrad.backends.cuda") / "matmul.cu").read_text("utf-8")
    sources = [text for path in SOURCES if product in (text := path.read_text("utf-8"))]
    found = [faults(nvrtc.compile_source(text, "compute_75", CUPY_OPTIONS)[0]) for text in sources]
    assert all("flushes" in each.values() for each in found)
    assert any("fma.rn.ftz.f32" in each for each in found)  # a mask keeps the others from fusing


@pytest.mark.parametrize(
    ("statement", "options", "fault"),
    [
        ("x[0] = x[1] * x[2]", ["--ftz=true", "--fmad=false"], "flushes"),
        ("x[0] = x[1] * x[2] + x[3]", [], "fuses"),
        ("x[0] = (double)x[1] * x[2] + x[3]", [], "fuses"),
        ("x[0] = x[1] + x[2]", [], "may be fused later"),
        ("x[0] = x[1] / x[2]", ["--prec-div=false"], "approximates"),
        ("x[0] = sqrtf(x[1])", ["--prec-sqrt=false"], "approximates"),
        ("x[0] = __expf(x[1])", nvrtc.OPTIONS, "approximates"),
        ("x[0] = fmaf(x[1], x[2], x[3])", nvrtc.OPTIONS, "fuses"),
        ("x[0] = atomicAdd(x + 1, x[2])", nvrtc.OPTIONS, "adds in no fixed order"),
    ],
)
def test_each_fault_is_found(statement, options, fault):
    ptx, _ = nvrtc.compile_source(kernel_of(statement), "compute_75", options)
    assert fault in faults(ptx).values()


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
