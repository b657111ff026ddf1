"""Where a script ran and what it read: the facts that a golden leaves out, and how they changed."""

import os
import re
import subprocess
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import Distribution, distributions
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from exactgrad.backends.machine import machine_facts
from exactgrad.io.documents import Fields, Format
from exactgrad.io.files import PathLike
from exactgrad.io.privacy import masked, secrets, user_names
from exactgrad.scripts.reads import DATA, MAX_FILES, MODULE, PACKAGE, Reads, file_digest

PROVENANCE = Format("provenance", version=1)
# By section, and within it by name. The likeliest causes of a mismatch come first.
Facts: TypeAlias = dict[str, dict[str, str]]
SECTIONS = ("source", "modules", "data", "packages", "machine")

_DIGESTS = re.compile(r"\b([0-9a-f]{12})[0-9a-f]{28,}\b")
_NOUNS = {"modules": "module ", "data": "data file ", "packages": "package "}
_FILES = ("modules", "data")
_GIT_SECONDS = 10


class Witness:
    """Make it before the run, surround that with `watching()`, and then ask for the `facts`."""

    def __init__(self, script: PathLike, workdir: PathLike | None = None) -> None:
        self._script, self._reads, self._secrets = Path(script).resolve(), Reads(), secrets()
        self._roots = [Path(workdir or os.curdir).resolve(), self._script.parent]
        # A pipe can be read only once.
        digest = {"script": file_digest(str(self._script))} if self._script.is_file() else {}
        self._source = digest | _git(self._script.parent)
        self._modules = [*sys.modules]

    @contextmanager
    def watching(self) -> Iterator[None]:
        try:
            with self._reads.collecting():
                yield
        finally:
            self._modules = [*sys.modules]  # before a replay imports another backend

    def facts(self, packages: Collection[str] = ()) -> Facts:
        """The `packages` that are installed are listed even if the run did not import them."""
        found = self._reads.found
        imported = {*found[PACKAGE], *(name.partition(".")[0] for name in self._modules)}
        are_many = len(found[MODULE]) + len(found[DATA]) > MAX_FILES
        return {
            "source": self._source | ({"files": "not all are listed"} if are_many else {}),
            "modules": self._named(found[MODULE], self._roots[::-1]),
            "data": self._named(found[DATA], self._roots),
            "packages": _versions(imported, packages),
            "machine": machine(),
        }

    def _named(self, digests: Mapping[str, str], roots: Iterable[Path]) -> dict[str, str]:
        hidden, named = self._secrets | secrets(), dict[str, str]()
        for file, digest in sorted(digests.items()):
            if Path(file).resolve() != self._script:
                name = masked(_short_name(Path(file), roots), hidden)
                numbered = (f"{name} ({n})" for n in range(2, len(named) + 2))
                unique = next(x for x in numbered if x not in named) if name in named else name
                named[unique] = digest
        return dict(sorted(named.items()))


def provenance(script: PathLike) -> Facts:
    """What is known before the script runs. A `Witness` also knows what it has read."""
    return Witness(script).facts()


def machine() -> dict[str, str]:
    facts = machine_facts([])
    ours = f"{facts['exactgrad'].removeprefix('exactgrad ')} (source {facts['source']})"
    return {"exactgrad": ours, **{key: facts[key] for key in ("python", "system", "processor")}}


def _short_name(file: Path, roots: Iterable[Path]) -> str:
    """From the first root that holds it. One above the home folder would spell the way there."""
    home = Path(os.path.expanduser("~"))
    for root in roots:
        if file.is_relative_to(root) and root not in home.parents and root != root.parent:
            return file.relative_to(root).as_posix()
    return f".../{file.name}"


def _git(folder: Path) -> dict[str, str]:
    """No branch, remote or author: they name people."""
    options = ["--no-optional-locks", "-c", "core.fsmonitor=false"]
    command = ["git", *options, "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    with suppress(OSError, subprocess.TimeoutExpired):
        status = subprocess.run(
            command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=_GIT_SECONDS
        ).stdout
        if commit := re.search(rb"(?m)^# branch\.oid ([0-9a-f]+)$", status):
            edits = " with uncommitted changes" if re.search(rb"(?m)^[^#\n]", status) else ""
            return {"git commit": commit[1].decode() + edits}
    return {}


def _versions(imported: set[str], also: Collection[str]) -> dict[str, str]:
    versions, hidden = dict[str, str](), user_names()
    for name, version, modules in _installed(tuple(sys.path)):
        if (name := masked(name, hidden)) in also or modules & imported:
            versions.setdefault(name, masked(version, hidden))
    versions.pop("exactgrad", None)
    return dict(sorted(versions.items()))


@cache
def _installed(path: tuple[str, ...]) -> list[tuple[str, str, set[str]]]:
    """`packages_distributions` and `Distribution.version` would take a second beside PyTorch."""
    return [found for found in map(_described, distributions(path=list(path))) if found]


def _described(package: Distribution) -> tuple[str, str, set[str]] | None:
    with suppress(OSError, ValueError):
        about = package.read_text("METADATA") or package.read_text("PKG-INFO") or ""
        name, version = (re.search(rf"(?m)^{key}: (\S+)", about) for key in ("Name", "Version"))
        files = f"\n{package.read_text('top_level.txt') or package.read_text('RECORD') or ''}"
        if name and version:
            modules = set(re.findall(r"\n(\w+)", files)) - {"__pycache__"}
            return re.sub(r"[-_.]+", "-", name[1]).lower(), version[1], modules
    return None


class Change(NamedTuple):
    """None stands for a fact that a run lacks."""

    section: str
    name: str
    recorded: str | None
    now: str | None

    def __str__(self) -> str:
        is_file = self.section in _FILES
        before = self.recorded or ("not read" if is_file else "none")
        after = self.now or ("not read before this run ended" if is_file else "none")
        return f"{_NOUNS.get(self.section, '')}{self.name}: {brief(before)} -> {brief(after)}"


def brief(value: str) -> str:
    return _DIGESTS.sub(r"\1", value)


def changes(recorded: Facts, now: Facts) -> list[Change]:
    return [change for name in SECTIONS for change in _changes(name, recorded[name], now[name])]


def _changes(section: str, old: dict[str, str], new: dict[str, str]) -> Iterator[Change]:
    # A file that has only moved is no change.
    moved = {old[x] for x in old.keys() - new} & {new[x] for x in new.keys() - old}
    yield from (Change(section, x, old[x], new[x]) for x in old if new.get(x, old[x]) != old[x])
    for name, value in (old | new).items():
        if (name in old) != (name in new) and not (section in _FILES and value in moved):
            yield Change(section, name, old.get(name), new.get(name))


def take_facts(fields: Fields) -> Facts:
    facts: dict[str, dict[str, Any]] = {section: fields.take(section, dict) for section in SECTIONS}
    for section, values in facts.items():
        if not all(type(value) is str for value in values.values()):
            raise fields.damage(section, "must hold only strings")
    return facts
