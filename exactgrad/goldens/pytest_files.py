"""Where tests keep their goldens, and what `pytest --regen-goldens` says about those files."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

_FOLDER = "goldens"
_PORTABLE_NAME = re.compile(r"[a-z0-9_.\-\[\]]{1,100}")
_OUTPUT = "exactgrad"  # the key of what an xdist worker sends home


def golden_path(item: pytest.Item) -> Path:
    _, _, name = item.nodeid.partition("::")
    return item.path.parent / _FOLDER / item.path.stem / f"{_file_stem(name)}.json"


def _file_stem(name: str) -> str:
    """Different tests get different names, also where the file system ignores case."""
    if _PORTABLE_NAME.fullmatch(name):
        return name
    readable = re.sub(r"[^A-Za-z0-9_.\-\[\]]+", "_", name)[:90]
    return f"{readable}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"


class Regeneration:
    """A plugin. A file is orphaned only if this run shows that no test would write it."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._changes: dict[str, list[str]] = {}  # by golden
        self._orphans: set[str] = set()
        self._collectors: dict[str, Path] = {}
        self._broken: set[str] = set()  # collectors that failed or were skipped
        self._items: list[pytest.Item] = []  # also those that are deselected later
        self._unpinned: set[pytest.Item] = set()

    def passed(self, item: pytest.Item, changes: list[str] | None) -> None:
        """None if the test has no golden."""
        if changes is None:
            self._unpinned.add(item)
        else:
            self._changes[os.fspath(golden_path(item))] = changes

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        self._collectors[collector.nodeid] = collector.path

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._broken.add(report.nodeid)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items.append(item)

    def pytest_sessionfinish(self) -> None:
        claimed = {golden_path(item) for item in self._items if item not in self._unpinned}
        claimed.update(map(Path, self._changes))
        files = (file for folder in self._known_folders() for file in folder.glob("*.json"))
        self._orphans |= {os.fspath(x) for x in files if x not in claimed and _is_golden(x)}
        if (output := getattr(self._config, "workeroutput", None)) is not None:
            output[_OUTPUT] = self._changes, sorted(self._orphans)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        changes, orphans = getattr(node, "workeroutput", {}).get(_OUTPUT, ({}, []))
        self._changes |= changes
        self._orphans.update(orphans)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        from exactgrad.io.text import printable

        terminalreporter.section("goldens")
        for line in self._lines():
            terminalreporter.line(printable(line))

    def _lines(self) -> Iterator[str]:
        here = os.path.join(self._config.invocation_params.dir, "")
        written = {path: changes for path, changes in self._changes.items() if changes}
        for path, changes in sorted(written.items()):
            yield f"written   {path.removeprefix(here)}"
            yield from (f"  {line}" for line in changes)
        yield from (f"orphaned  {path.removeprefix(here)}" for path in sorted(self._orphans))
        unchanged = len(self._changes) - len(written)
        yield f"{len(written)} written, {unchanged} unchanged, {len(self._orphans)} orphaned"

    def _known_folders(self) -> Iterator[Path]:
        """Those of the test files that were collected whole, and of those that are gone."""
        config, paths = self._config, set(self._collectors.values())
        picked = (arg.partition("::")[0] for arg in config.args if "::" in arg)
        in_part = {Path(os.path.abspath(config.invocation_params.dir / arg)) for arg in picked}
        in_part |= {self._collectors[key] for key in self._broken & self._collectors.keys()}
        may_be_whole = not config.getoption("lf", False) and not (
            in_part and config.getoption("pyargs")
        )
        for path in paths - in_part:
            if may_be_whole and path.is_file():
                yield path.parent / _FOLDER / path.stem
        for parent in {path if path.is_dir() else path.parent for path in paths}:
            if folders := [x for x in parent.glob(f"{_FOLDER}/*") if x.is_dir()]:
                stems = {file.stem for file in parent.iterdir()}
                yield from (folder for folder in folders if folder.name not in stems)


def _is_golden(path: Path) -> bool:
    """Other tools keep files in folders of that name too."""
    from exactgrad.errors import FileError
    from exactgrad.goldens.format import read_golden
    from exactgrad.goldens.scripts import is_script

    try:
        return is_script(read_golden(path).header)
    except FileError:
        return False
