"""The real CuPy, as an extra installs it, as far as it goes without a GPU."""

import subprocess
import sys
from operator import attrgetter

import cupy
import pytest

from exactgrad.backends.cuda import driver, nvrtc


def test_cupy_and_nvrtc_are_for_one_cuda():
    assert cupy.cuda.runtime.runtimeGetVersion() // 1000 == nvrtc.major()


def test_our_stream_is_the_one_that_all_threads_share():
    stream = cupy.cuda.Stream.from_external(driver._LegacyStream())
    assert stream.ptr == cupy.cuda.runtime.streamLegacy != cupy.cuda.Stream.null.ptr


@pytest.mark.parametrize(
    "path",
    [
        *("Device.synchronize", "MemoryPool.malloc", "MemoryPool.used_bytes", "Module.load"),
        *("Module.get_function", "Stream.use", "get_current_stream", "driver.CUDADriverError"),
        *("runtime.CUDARuntimeError", "runtime.getDeviceCount", "runtime.getDeviceProperties"),
        *("runtime.memcpy", "runtime.memcpyHostToDevice", "runtime.memcpyDeviceToHost"),
    ],
)
def test_what_the_shim_stands_in_for_is_there(path):
    assert attrgetter(path)(cupy.cuda) is not None


def test_without_a_device_the_command_refuses_in_one_line(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, "-m", "exactgrad", "verify", "ops-linear", "--backend", "cuda"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.stderr
    assert "NVIDIA driver" in done.stderr or "no CUDA device" in done.stderr
