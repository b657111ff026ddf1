"""A report on this machine. Whatever is broken becomes a finding, and the rest is still checked."""

import os
from collections.abc import Callable
from functools import cache
from importlib import import_module, metadata
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from exactgrad import NUMERICS_VERSION
from exactgrad import softfloat as sf
from exactgrad.backends import fpstate
from exactgrad.backends.arrays import Bits, Floats, Shape, canonical_bits
from exactgrad.backends.machine import describe_backend, machine_facts
from exactgrad.backends.selection import (
    BACKEND_NAMES,
    current_backend,
    use_backend,
    use_order,
    why_unavailable,
)
from exactgrad.backends.threads import get_num_threads
from exactgrad.diff.statistics import UlpTally
from exactgrad.errors import BackendError, ExactGradError
from exactgrad.goldens import bundled
from exactgrad.goldens.targets import RunInputs, load_targets
from exactgrad.goldens.verify import verify
from exactgrad.io.packages import is_installed
from exactgrad.random import Generator

# Plain data, as `exactgrad doctor --json` prints it. What could not be found out has an "error".
Finding: TypeAlias = dict[str, Any]

# A few seconds' worth: every family of operations, long sums, and one training run.
_REFERENCE_GOLDENS = ("ops-linear", "ops-rows")
_GOLDENS = (*_REFERENCE_GOLDENS, "ops-elementwise", "ops-mixers", "ops-long-sums", "ssm-tiny")
_PACKAGES = ("mpmath", "click", "llvmlite", "rich", "safetensors", "torch")

_PEERS = ("numpy", "torch")

SLOW_STEPS = len(BACKEND_NAMES) + 1


def examine(announce: Callable[[str, int], None] = lambda title, done: None) -> Finding:
    """`announce` hears of each slow step as it begins, and how many lie behind."""
    backends = {name: _attempt(_backend, name) for name in BACKEND_NAMES}
    usable = [name for name, finding in backends.items() if "error" not in finding]
    report: Finding = {
        "machine": machine_facts([]) | {"numerics": NUMERICS_VERSION},
        "packages": {name: _version(name) for name in _PACKAGES},
        "settings": {k: v for k, v in sorted(os.environ.items()) if k.startswith("EXACTGRAD_")},
        "backends": backends,
        "default_backend": _attempt(lambda: {"name": current_backend().name}),
        "threads": _attempt(lambda: {"count": get_num_threads(), "cores": os.cpu_count()}),
        "vector": _attempt(_vector_level) if is_installed("llvmlite") else None,
        "floating_point": {"error": fault} if (fault := fpstate.fault()) else {},
        "goldens": {},
    }
    for name in usable:
        announce(f"goldens on {name}", BACKEND_NAMES.index(name))
        report["goldens"][name] = _goldens(name)
    report["cache"] = _attempt(_kernel_cache) if "native" in usable else None
    # Last, because importing PyTorch may itself change the process.
    announce("numpy and PyTorch", len(BACKEND_NAMES))
    report["contrast"] = {peer: _attempt(_contrast, peer) for peer in _PEERS if is_installed(peer)}
    return _verdict(report) | report


def _verdict(report: Finding) -> Finding:
    """A backend that nobody asked for may be missing, and a cache that fails only costs time."""
    results = [result for results in report["goldens"].values() for result in results]
    needed = [report[key] for key in ("floating_point", "default_backend", "threads")]
    if report["settings"].get("EXACTGRAD_VECTOR", "").strip() and report["vector"]:
        needed.append(report["vector"])
    errors = [finding["error"] for finding in (*needed, *results) if "error" in finding]
    if any(result.get("status") == "different" for result in results):
        return {"status": "different"}
    return {"status": "error", "error": errors[0]} if errors else {"status": "same"}


def _attempt(find_out: Callable[..., Finding], *arguments: Any) -> Finding:
    try:
        return find_out(*arguments)
    except ExactGradError as error:
        return {"error": str(error)}
    except Exception as error:  # a broken installation can raise anything
        return {"error": f"{type(error).__name__}: {error}".partition("\n")[0]}


def _version(package: str) -> str | None:
    try:
        return metadata.version(package) if is_installed(package) else None
    except metadata.PackageNotFoundError:
        return "of unknown version"


def _backend(name: str) -> Finding:
    if reason := why_unavailable(name):
        raise BackendError(reason)
    return {"description": describe_backend(name)}


def _vector_level() -> Finding:
    from exactgrad.backends.native.target import supported_targets, target

    return {"level": target().name, "supported": [level.name for level in supported_targets()]}


def _kernel_cache() -> Finding:
    from exactgrad.backends.cache import survey

    return survey()


def _goldens(backend: str) -> list[Finding]:
    names = _REFERENCE_GOLDENS if backend == "reference" else _GOLDENS
    return [
        {"golden": name, "status": "error"} | _attempt(_golden, name, backend) for name in names
    ]


def _golden(name: str, backend: str) -> Finding:
    (subject,) = load_targets([os.fspath(bundled.path_of(name))], RunInputs())
    difference = verify(subject.golden, subject.run, backend).difference
    return (
        {"status": "different", "details": difference.lines()} if difference else {"status": "same"}
    )


def _contrast(peer: str) -> Finding:
    return {name: found._asdict() for name, found in contrast(peer).items()}


_SAMPLES = 2000
_TERMS = 1000
_STEPS = 1 << 24
# Each argument's range; its length is a power of two.
_FUNCTIONS = {
    "sqrt": [(0, 16)],
    "exp": [(-16, 16)],
    "log": [(0, 16)],
    "sin": [(-8, 8)],
    "cos": [(-8, 8)],
    "tanh": [(-4, 4)],
    "erf": [(-4, 4)],
    "pow": [(0, 16), (-4, 4)],
}


class Distance(NamedTuple):
    results: int
    different: int
    largest_ulps: int


def contrast(peer: str) -> dict[str, Distance]:
    """For each function that the peer has, and for sums and products under the order `runs`."""
    calls = _numpy_calls() if peer == "numpy" else _torch_calls()
    with np.errstate(all="ignore"):
        return {
            name: _distance(canonical_bits(np.asarray(calls[name](*arguments))), right)
            for name, (arguments, right) in _cases().items()
            if name in calls
        }


def _distance(found: Bits, right: Bits) -> Distance:
    tally = UlpTally()
    tally.add(found, right)
    statistics = tally.statistics()
    return Distance(statistics.size, statistics.differing, statistics.largest_ulp)


def _numpy_calls() -> dict[str, Callable[..., Any]]:
    calls = {name: getattr(np, name) for name in (*_FUNCTIONS, "matmul") if hasattr(np, name)}
    return calls | {"pow": np.power, "sum": lambda x: x.sum(-1)}


def _torch_calls() -> dict[str, Callable[..., Any]]:
    torch = import_module("torch")

    def on_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arrays: function(*map(torch.from_numpy, arrays)).numpy()

    calls = {name: on_arrays(getattr(torch, name)) for name in (*_FUNCTIONS, "matmul")}
    return calls | {"sum": on_arrays(lambda x: x.sum(-1))}


@cache
def _cases() -> dict[str, tuple[list[Floats], Bits]]:
    generator, cases = Generator(0), {}
    for name, ranges in _FUNCTIONS.items():
        arguments = [_spread(generator, low, high, (_SAMPLES,)) for low, high in ranges]
        right = map(getattr(sf, name), *(x.view(np.uint32).tolist() for x in arguments))
        cases[name] = arguments, np.array(list(right), np.uint32)
    # Positive terms, because after a cancellation a distance in ULP says little.
    a, b = _spread(generator, 0, 1, (64, _TERMS)), _spread(generator, 0, 1, (_TERMS, 8))
    with use_backend("reference"), use_order("runs"):
        be = current_backend()
        cases["sum"] = [a], canonical_bits(be.sum(a))
        cases["matmul"] = [a[:8], b], canonical_bits(be.matmul(a[:8], b))
    return cases


def _spread(generator: Generator, low: int, high: int, shape: Shape) -> Floats:
    """Evenly over (low, high). Nothing is rounded, so the CPU's modes cannot move an input."""
    per_unit = _STEPS // (high - low)
    steps = generator.integers(low * per_unit + 1, high * per_unit, shape)
    return steps.astype(np.float32) / np.float32(per_unit)
