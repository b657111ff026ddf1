"""Writes the bundled goldens on the Python that runs it, and compares the bytes with the bundle's.

Then it checks binary64, and a few quick proofs may follow. All in one process, because an emulated
Python cannot start another.
"""

import argparse
import json
import platform
import struct
import sys
import time
from collections.abc import Iterator
from fnmatch import fnmatch
from importlib import import_module
from pathlib import Path

import binary64_work
import numpy as np

from exactgrad.backends.numpy.binary64 import rounds_twice
from exactgrad.backends.selection import available_backends, use_backend
from exactgrad.goldens import bundled
from exactgrad.goldens.format import read_golden
from exactgrad.goldens.record import Recorder
from exactgrad.goldens.verify import verify
from exactgrad.prove import runner
from exactgrad.recipes import BUNDLED
from exactgrad.recipes.base import Bundled

TIERS = ("small", "medium")
# The reference is slow, and an emulator makes it ten times slower.
ON_REFERENCE = ("ops-elementwise", "ops-linear", "ops-rows")


def facts() -> dict[str, str]:
    """What this process finds itself running on."""
    found = {
        "system": platform.system(),
        "machine": platform.machine(),
        "bits": str(8 * struct.calcsize("P")),
        "endian": sys.byteorder,
        "python": platform.python_version(),
        "numpy": np.__version__,
        "float64_roundings": "2" if rounds_twice() else "1",
    }
    if version := _wine_version():
        found["wine"] = version
    if found["machine"].lower() in ("x86_64", "amd64"):
        found["numpy_vector"] = _numpy_x86_level()
    if "native" in available_backends():
        found["llvmlite"] = import_module("llvmlite").__version__
        found["vector"] = import_module("exactgrad.backends.native.target").target().name
    return found


def _wine_version() -> str | None:
    if sys.platform != "win32":
        return None
    import ctypes

    if version := getattr(ctypes.cdll.ntdll, "wine_get_version", None):
        version.restype = ctypes.c_char_p
    return version and version().decode()


def _numpy_x86_level() -> str:
    core = "core" if np.__version__.startswith("1.") else "_core"
    module = import_module(f"numpy.{core}._multiarray_umath")
    built = [*module.__cpu_baseline__, *module.__cpu_dispatch__]
    in_use = {name for name in built if module.__cpu_features__[name]}
    if in_use & {"X86_V4", "AVX512F"}:
        return "avx512"
    return "avx2" if in_use & {"X86_V3", "AVX2"} else "sse"


def false_claims(claims: list[str], found: dict[str, str]) -> Iterator[str]:
    for claim in claims:
        key, _, pattern = claim.partition("=")
        if key not in found or not fnmatch(found[key], pattern):
            yield f"{key} is {found.get(key, 'absent')}, not {pattern}"


def goldens_for(backend: str, pattern: str) -> list[Bundled]:
    items = map(BUNDLED.__getitem__, ON_REFERENCE if backend == "reference" else BUNDLED)
    return [item for item in items if item.tier in TIERS and fnmatch(item.name, pattern)]


def rewrite(item: Bundled, backend: str, out: Path) -> str | None:
    """Keeps the golden that this platform writes, and says what is wrong with it."""
    header, run = bundled.header_and_run(item)
    recorder = Recorder(header)
    with use_backend(backend):
        recorder.observer.follow(run, header)
    written = bundled.bytes_of(recorder.golden(), item.name)
    committed = bundled.path_of(item.name)
    (out / f"{item.name}.{backend}.json").write_bytes(written)
    if recorder.observer.backends != {backend}:
        return f"computed by {sorted(recorder.observer.backends)}"
    if written == committed.read_bytes():
        return None
    difference = verify(read_golden(committed), run, backend).difference
    return "\n  ".join(difference.lines()) if difference else "the same results in other bytes"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a folder for the goldens and report.json")
    parser.add_argument("--backends", nargs="+", default=["numpy", "reference", "native"])
    parser.add_argument("--goldens", default="*", metavar="PATTERN")
    parser.add_argument("--prove", nargs="*", default=[], metavar="OP")
    parser.add_argument("--claims", nargs="*", default=[], metavar="FACT=PATTERN")
    options = parser.parse_args(argv)
    options.out.mkdir(parents=True, exist_ok=True)

    found = facts()
    print(found, flush=True)
    faults = list(false_claims(options.claims, found))
    same = dict.fromkeys([] if faults else options.backends, 0)
    for backend in same:
        items = goldens_for(backend, options.goldens)
        if not items:
            faults.append(f"no golden for {backend} matches {options.goldens}")
        for item in items:
            start = time.monotonic()
            if fault := rewrite(item, backend, options.out):
                faults.append(f"{item.name} on {backend}: {fault}")
            else:
                same[backend] += 1
            print(f"{time.monotonic() - start:5.1f} s  {item.name} on {backend}", flush=True)
        if (digest := binary64_work.digest(backend)) != binary64_work.DIGEST:
            faults.append(f"binary64 on {backend}: {digest}, not {binary64_work.DIGEST}")

    if options.prove and not faults:
        certificate = runner.plan(options.prove, [b for b in same if b != "reference"], None)
        runner.prove(certificate, options.out / "certificate.json", lambda op: print("proof", op))
        if certificate.counterexample:
            faults.append(str(certificate.counterexample))
        else:
            found["proof"] = certificate.digest[:12]

    print("\n".join(faults) or "Every golden is the same, byte for byte.")
    (options.out / "report.json").write_text(json.dumps({"facts": found, "same": same}))
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
