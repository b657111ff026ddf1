"""The provenance file beside a golden. It explains a mismatch, and never decides a verdict."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from exactgrad.errors import FileError
from exactgrad.goldens.golden import Golden
from exactgrad.goldens.runs import OnStep, Run
from exactgrad.io.documents import Fields
from exactgrad.io.files import PathLike, write_atomically
from exactgrad.provenance import PROVENANCE, Change, Facts, Witness, changes, take_facts

_MOST_LINES = 5  # of one section


def provenance_path(golden: PathLike) -> str:
    """Not `.json`, so that `*.json` still means the goldens."""
    name = os.fspath(golden)
    return f"{name[: -len('.json')] if name.endswith('.json') else name}.provenance"


def without_sidecars(names: Sequence[str]) -> list[str]:
    """As in `verify goldens/*`."""
    sidecars = set(map(provenance_path, names))
    return [name for name in names if not (name in sidecars and _is_provenance(name))]


def _is_provenance(path: str) -> bool:
    try:
        return PROVENANCE.read(path, lambda fields: True)
    except FileError:
        return False


def facts_of(witness: Witness, backend: str, recorded: Facts | None = None) -> Facts:
    facts = witness.facts(recorded["packages"] if recorded else ())
    return facts | {"machine": facts["machine"] | {"backend": backend}}


def write_provenance(facts: Facts, golden: Golden, golden_path: PathLike) -> str | None:
    """Gives its path. A golden that went to a device or a pipe has nothing beside it."""
    folder = Path(os.path.abspath(golden_path)).parent.as_posix()
    if not os.path.isfile(golden_path) or folder in ("/dev", "/dev/fd", "/proc/self/fd"):
        return None
    PROVENANCE.check_destination(path := provenance_path(golden_path))
    document = {**PROVENANCE.heading(), "golden_digest": golden.digest, **facts}
    write_atomically(path, f"{json.dumps(document, indent=2)}\n".encode())
    return path


def read_provenance(golden: Golden, golden_path: PathLike) -> Facts | None:
    def take(fields: Fields) -> Facts:
        if fields.hex("golden_digest", 64) != golden.digest:
            raise FileError(f"{path} was written with another golden")
        return take_facts(fields)

    path = provenance_path(golden_path)
    return PROVENANCE.read(path, take) if os.path.isfile(path) else None


class Origins(NamedTuple):
    """Where a golden was recorded, and where it has now been checked."""

    recorded: Facts | None
    now: Facts
    problem: str | None = None  # with the file

    @property
    def changes(self) -> list[Change]:
        return changes(self.recorded, self.now) if self.recorded else []

    def lines(self) -> Iterator[str]:
        if self.problem:
            yield f"no provenance to compare: {self.problem}"
        if self.recorded is None:
            return
        found, counts = self.changes, Counter[str]()
        totals = Counter(change.section for change in found)
        yield "changed since the recording:" if found else "nothing in the provenance has changed"
        for change in found:
            counts[change.section] += 1
            if counts[change.section] <= _MOST_LINES:
                yield f"  {change}"
            elif counts[change.section] == _MOST_LINES + 1:
                yield f"  and {totals[change.section] - _MOST_LINES:,} more in {change.section}"

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {"changes": [change._asdict() for change in self.changes]}


class WitnessedRun:
    """A script's `Run`. Only the first call is witnessed: the others are replays."""

    def __init__(self, run: Run, witness: Witness) -> None:
        self._run, self._witness, self._has_run = run, witness, False

    def __call__(self, on_step: OnStep) -> None:
        if self._has_run:
            return self._run(on_step)
        self._has_run = True
        with self._witness.watching():
            return self._run(on_step)

    def origins(self, golden: Golden, path: PathLike, backend: str) -> Origins:
        try:
            recorded = read_provenance(golden, path)
        except FileError as error:
            return Origins(None, facts_of(self._witness, backend), str(error))
        return Origins(recorded, facts_of(self._witness, backend, recorded))
