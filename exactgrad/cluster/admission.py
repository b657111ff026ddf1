"""What a worker must show before it gets any work: the same code, and sound arithmetic."""

import os
from collections.abc import Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any

import exactgrad
from exactgrad.backends.selection import use_backend
from exactgrad.cluster.jobs import ClusterError
from exactgrad.goldens import bundled
from exactgrad.goldens.targets import RunInputs, load_targets
from exactgrad.goldens.verify import Checker

_GOLDENS = ("ops-elementwise", "ops-linear", "ops-rows")
_LONG_SUMS = "ops-long-sums"  # seconds of the reference, whose sums have no special long form


def _code_digest() -> str:
    root, hasher = Path(exactgrad.__file__).parent, sha256()
    for path in sorted([*root.rglob("*.py"), *root.rglob("*.cu")], key=lambda path: path.parts):
        hasher.update(sha256(path.read_bytes().replace(b"\r\n", b"\n")).digest())
    return hasher.hexdigest()[:16]


# Taken at import, because a worker goes on with its old code when the files are upgraded.
_CODE = _code_digest()


def versions() -> dict[str, Any]:
    """Every release must keep this function's name, and answer in plain data."""
    return {
        "numerics version": exactgrad.NUMERICS_VERSION,
        "exactgrad version": exactgrad.__version__,
        "code digest": _CODE,
    }


def check_versions(theirs: Mapping[str, Any]) -> None:
    for what, ours in versions().items():
        if theirs.get(what) != ours:
            raise ClusterError(f"its {what} is {theirs.get(what)}, and this one's is {ours}")


def self_test(backends: Sequence[str]) -> None:
    for backend in backends:
        names = _GOLDENS if backend == "reference" else (*_GOLDENS, _LONG_SUMS)
        for name in names:
            (target,) = load_targets([os.fspath(bundled.path_of(name))], RunInputs())
            checker = Checker(target.golden)
            with use_backend(backend):
                checker.observer.follow(target.run, target.golden.header)
            if difference := checker.difference():
                case = difference.name or f"step {difference.step}"
                raise ClusterError(f"it fails the self-test: {backend} gets {case} of {name} wrong")
