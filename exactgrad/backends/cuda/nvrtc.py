"""Compiles CUDA C. CuPy's own compiler will not do: it appends -ftz=true to any options."""

from collections.abc import Sequence
from functools import cache
from hashlib import sha256
from importlib import import_module
from typing import Any

from exactgrad.backends.cache import recall, remember
from exactgrad.errors import BackendError
from exactgrad.io.packages import is_installed

INSTALL = "pip install 'exactgrad[cuda]'"
INSTALL_HINT = f"{INSTALL}, or beside PyTorch 'exactgrad[cuda13]'"
OPTIONS = ("--std=c++17", "--ftz=false", "--fmad=false", "--prec-div=true", "--prec-sqrt=true")


@cache
def _library() -> Any:
    try:
        library = import_module("cuda.bindings.nvrtc")
        library.nvrtcVersion()  # the first call is what finds and loads libnvrtc
    except (ImportError, OSError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0]
        found = f" (it is installed, but: {cause})" if is_installed("cuda.bindings") else ""
        raise BackendError(f"the cuda backend needs NVRTC: {INSTALL_HINT}{found}") from error
    return library


def _call(name: str, *arguments: Any) -> Any:
    """Every call gives a status, and then its results."""
    status, *results = getattr(_library(), name)(*arguments)
    if status != 0:
        raise BackendError(f"{name} failed with {status.name}")
    return results


def version() -> str:
    return "{}.{}".format(*_call("nvrtcVersion"))


def major() -> int:
    return int(_call("nvrtcVersion")[0])


def targets() -> list[int]:
    """The compute capabilities that NVRTC compiles for, such as 75 for 7.5."""
    return sorted(_call("nvrtcGetSupportedArchs")[0])


def architecture_for(capability: int) -> str:
    """A device that NVRTC does not know gets PTX, which its driver translates."""
    known = [target for target in targets() if target <= capability]
    if not known:
        raise BackendError(f"the CUDA device (sm_{capability}) is too old for NVRTC {version()}")
    return f"sm_{capability}" if capability in known else f"compute_{known[-1]}"


def _output(program: Any, kind: str) -> bytes:
    (size,) = _call(f"nvrtcGet{kind}Size", program)
    output = bytearray(size)
    _call(f"nvrtcGet{kind}", program, output)
    return bytes(output)


def compile_source(
    source: str, architecture: str, options: Sequence[str] = OPTIONS
) -> tuple[bytes, bytes]:
    """The PTX, and the cubin, which is empty for a `compute_` architecture."""
    flags = [flag.encode() for flag in (*options, f"--gpu-architecture={architecture}")]
    (program,) = _call("nvrtcCreateProgram", source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = _library().nvrtcCompileProgram(program, len(flags), flags)
        if status != 0:
            log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            cause = next((line for line in log.splitlines() if "error" in line), status.name)
            raise BackendError(f"NVRTC cannot compile a kernel for {architecture}: {cause}")
        cubin = _output(program, "CUBIN") if architecture.startswith("sm_") else b""
        return _output(program, "PTX"), cubin
    finally:
        _call("nvrtcDestroyProgram", program)


def image(source: str, architecture: str) -> bytes:
    """What the driver loads, from the cache if it is there."""
    key = sha256("\n".join([version(), architecture, *OPTIONS, source]).encode()).hexdigest()
    code = recall(key)
    if code is None:
        ptx, cubin = compile_source(source, architecture)
        code = cubin or ptx
        remember(key, code)
    return code
