"""What the command line says where the cuda backend cannot run. These need no compiler."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from exactgrad.goldens.format import write_golden
from support.goldens import TEXT, tiny_golden

SHIM = str(Path(__file__).parents[1] / "support" / "cuda_shim")
WITH_SHIM = f"sys.path.insert(0, {SHIM!r})"
# What the machine lacks, how to bring that about, and what the refusal says.
LACKS = {
    "cupy": ("sys.modules['cupy'] = None", "needs cupy: pip install 'exactgrad[cuda]'"),
    "NVRTC": (
        f"{WITH_SHIM}; import cupy, importlib; importlib.reload(cupy.nvrtc);"
        "sys.modules['cuda.bindings.nvrtc'] = None",
        "needs NVRTC: pip install 'exactgrad[cuda]'",
    ),
    "driver": (WITH_SHIM, "no NVIDIA driver"),
    "a driver for CuPy": (WITH_SHIM, "driver is for CUDA 12.9, but this CuPy needs 13"),
    "a driver for NVRTC": (WITH_SHIM, "driver is for CUDA 12.9, but this NVRTC needs 13"),
    "device": (WITH_SHIM, "no CUDA device"),
    "memory": (WITH_SHIM, "out of memory"),
}


@pytest.fixture
def verify(tmp_path):
    (tmp_path / "text.txt").write_bytes(TEXT)
    write_golden(tiny_golden(), tmp_path / "g.json")

    def run(lack, backend):
        program = f"import sys; {LACKS[lack][0]}; from exactgrad_cli.main import main; main()"
        arguments = ["verify", "g.json", "--data", "text.txt", "--backend", backend]
        command, env = [sys.executable, "-c", program], os.environ | {"CUDA_SHIM_LACKS": lack}
        return subprocess.run(
            [*command, *arguments], cwd=tmp_path, env=env, capture_output=True, text=True
        )

    return run


@pytest.mark.parametrize("lack", LACKS)
def test_a_refusal_is_one_line_and_status_2(verify, lack):
    done = verify(lack, "cuda")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.stderr
    assert LACKS[lack][1] in done.stderr


@pytest.mark.parametrize("lack", ["cupy", "memory"])
def test_all_backends_lists_cuda_as_not_run(verify, lack):
    done = verify(lack, "all")
    assert (done.returncode, done.stderr) == (0, "")
    (line,) = [line for line in done.stdout.splitlines() if line.startswith("cuda: not run")]
    assert LACKS[lack][1] in line
