"""Checks the goldens on each platform named, or on all, and prints one table."""

import argparse
import re
import sys
import time
import tomllib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import round_trip
from workspace import HERE, ROOT, Command, Failure, Workspace, require

from exactgrad.backends.native.target import supported_targets

AT_ONCE = 2
OUT = ROOT / "build" / "platforms"
NEWEST_PYTHON = "3.15"
PORTABLE, ALL_BACKENDS = "numpy reference", "numpy reference native"


class NotOnThisHost(Exception):
    """No emulator has AVX-512, so a host without it is excused."""


def emulator(architecture: str) -> Command:
    require("apt-get", "dpkg-deb", "flock")
    return [HERE / "foreign-python", architecture]


def emulated(architecture: str, claims: str, space: Workspace) -> None:
    space.check(emulator(architecture), claims, PORTABLE)


def aarch64(space: Workspace) -> None:
    python = emulator("aarch64")
    space.install(python, "aarch64", "numpy", "llvmlite")
    space.check(python, "machine=aarch64 bits=64 numpy=2.* vector=neon", ALL_BACKENDS)


def wasm(space: Workspace) -> None:
    require("node", "npm", "flock")
    space.check([HERE / "wasm-python"], "machine=wasm32 bits=32", PORTABLE)


def wine(space: Workspace) -> None:
    require("micromamba", "flock")
    python = [HERE / "wine-python"]
    space.install(python, "amd64", "numpy", "llvmlite", "rich", "threadpoolctl", "xxhash")
    space.check(python, "system=Windows wine=?* machine=AMD64 bits=64", ALL_BACKENDS)
    round_trip.check(space, python)


def x86_claims(level: str) -> str:
    return f"machine=x86_64 vector={level} numpy_vector={level}"


def avx512(space: Workspace) -> None:
    """`make test` has run the backends' tests at the host's own level."""
    if "avx512" not in [target.name for target in supported_targets()]:
        raise NotOnThisHost("the host has no AVX-512")
    space.check([sys.executable], x86_claims("avx512"), ALL_BACKENDS)


def held_down(level: str, numpy_level: str, cpu: str, space: Workspace) -> None:
    limits = {"EXACTGRAD_VECTOR": level, "NPY_ENABLE_CPU_FEATURES": numpy_level}
    space.check([sys.executable], x86_claims(level), ALL_BACKENDS, **limits)
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    space.run([*pytest, "tests/backends", "-k", "not reference"], CI="true", **limits)
    space.passed.append("tests/backends")
    # The same kernels, from the cache, on a processor that would trap a wider instruction.
    # Nothing is held down here: both libraries have to find the level by themselves.
    python = emulator("x86_64")
    # With Debian's numpy: the OpenBLAS in PyPI's would obey the host's OPENBLAS_CORETYPE, and trap.
    space.install(python, "x86_64", "llvmlite")
    space.check(python, x86_claims(level), "native", "ops-*", proofs=(), QEMU_CPU=cpu)


def oldest(space: Workspace) -> None:
    """The lower bounds in pyproject.toml."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    bounds = dict(re.findall(r"^(\w+)>=([\d.]+)", "\n".join(project["dependencies"]), re.MULTILINE))
    version = project["requires-python"].removeprefix(">=")
    python = space.conda_python(version)
    pins = [f"{name}=={bounds[name]}" for name in ("numpy", "llvmlite", "mpmath", "click")]
    space.install(python, "x86_64", *pins)
    claims = f"python={version}.* numpy={bounds['numpy']}.* llvmlite={bounds['llvmlite']}.*"
    space.check(python, claims, ALL_BACKENDS)


def newest(space: Workspace) -> None:
    python = space.conda_python(NEWEST_PYTHON)
    space.install(python, "x86_64", "numpy", "llvmlite", "mpmath", "click")
    space.check(python, f"python={NEWEST_PYTHON}.* numpy=2.*", ALL_BACKENDS)


# The slowest first, so that the workers finish together.
PLATFORMS: dict[str, Callable[[Workspace], None]] = {
    "aarch64": aarch64,
    "s390x": partial(emulated, "s390x", "machine=s390x bits=64 endian=big"),
    "ppc64le": partial(emulated, "ppc64le", "machine=ppc64le bits=64 endian=little"),
    "i386": partial(emulated, "i386", "machine=i686 bits=32 float64_roundings=2"),
    "armhf": partial(emulated, "armhf", "machine=armv[78]l bits=32"),
    "wine": wine,
    "sse": partial(held_down, "sse", "X86_V2", "Nehalem"),
    "avx2": partial(held_down, "avx2", "X86_V3", "Haswell"),
    "wasm": wasm,
    "oldest": oldest,
    "newest": newest,
    "avx512": avx512,
}


class Row(NamedTuple):
    platform: str
    result: str
    seconds: str
    machine: str
    python: str
    numpy: str
    native: str
    proof: str
    checked: str


def attempt(name: str) -> Row:
    start, space = time.monotonic(), Workspace(OUT / name)
    try:
        PLATFORMS[name](space)
        result, notes = "same", space.passed
    except NotOnThisHost as reason:
        result, notes = "not run", [str(reason)]
    except (Failure, OSError) as reason:
        result, notes = "FAILED", [f"{reason}; see {space.log}"]
        print(*space.log.read_text("utf-8", "replace").splitlines()[-40:], sep="\n")
    print(f"{name}: {result}", flush=True)

    def facts(*keys: str) -> str:
        return " ".join(space.facts[key] for key in keys if key in space.facts) or "-"

    machine = facts("machine", "bits", "endian")
    if "wine" in space.facts:
        machine += f", {facts('system')} under Wine {facts('wine')}"
    versions = facts("python"), facts("numpy", "numpy_vector"), facts("llvmlite", "vector")
    seconds = f"{time.monotonic() - start:.0f}"
    return Row(name, result, seconds, machine, *versions, facts("proof"), "; ".join(notes))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="PLATFORM", help=", ".join(PLATFORMS))
    words = " ".join(parser.parse_args(argv).names).lower().replace(",", " ").split()
    names = dict.fromkeys(words) or PLATFORMS
    if unknown := [name for name in names if name not in PLATFORMS]:
        parser.error(f"unknown platform {unknown[0]!r}; choose from {', '.join(PLATFORMS)}")

    with ThreadPoolExecutor(AT_ONCE) as workers:
        rows = list(workers.map(attempt, names))
    table = [Row._fields, *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    print()
    for line in table:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
    if len({row.proof for row in rows if row.result == "same"}) > 1:
        print("FAILED: the proofs' digests differ between platforms")
        return 1
    return 1 if any(row.result == "FAILED" for row in rows) else 0


if __name__ == "__main__":
    sys.exit(main())
