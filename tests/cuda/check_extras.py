"""The CUDA extras resolve, for each system that has CUDA. uv reads only the wheels' metadata."""

import subprocess
import sys
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[2] / "pyproject.toml"
LINUX = "x86_64-manylinux_2_28"


def resolve(extras, system):
    command = [sys.executable, "-m", "uv", "pip", "compile", PROJECT, "--only-binary=:all:"]
    command += [f"--python-platform={system}", *(f"--extra={extra}" for extra in extras.split())]
    return subprocess.run([*command, "--no-cache", "--quiet"], capture_output=True, text=True)


@pytest.mark.parametrize("system", [LINUX, "aarch64-manylinux_2_28", "x86_64-pc-windows-msvc"])
@pytest.mark.parametrize(
    ("extras", "wanted"),
    [
        ("cuda", "cupy-cuda12x==14. cuda-bindings==12. nvidia-cuda-nvrtc-cu12==12."),
        ("cuda13", "cupy-cuda13x==14. cuda-bindings==13. nvidia-cuda-nvrtc==13."),
        ("cuda13 torch", "cupy-cuda13x==14. nvidia-cuda-nvrtc==13. torch=="),
    ],
)
def test_extras_resolve(extras, wanted, system):
    done = resolve(extras, system)
    assert done.returncode == 0, done.stderr
    assert not [pin for pin in wanted.split() if f"\n{pin}" not in done.stdout]


def test_cuda_does_not_resolve_beside_pytorch():
    done = resolve("cuda torch", LINUX)
    assert "No solution found" in done.stderr
    assert "cuda-bindings" in done.stderr
