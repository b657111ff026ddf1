"""A test that asks for the fixture `exactgrad_golden` has every `backward()` in it pinned.

pytest loads this in every project, so the library is imported only when such a test runs.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from exactgrad.errors import ExactGradError, FileError

if TYPE_CHECKING:
    from exactgrad.goldens.golden import Golden


_FIXTURE, _OPTION = "exactgrad_golden", "--regen-goldens"
_PORTABLE_NAME = re.compile(r"[a-z0-9_.\-\[\]]{1,100}")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("exactgrad").addoption(
        _OPTION, action="store_true", help=f"write the goldens of tests that use {_FIXTURE}"
    )


@pytest.fixture
def exactgrad_golden(request: pytest.FixtureRequest) -> Path:
    """Pins the loss and gradients of every backward() in the test. Gives the golden's path."""
    _, _, name = request.node.nodeid.partition("::")
    return request.path.parent / "goldens" / request.path.stem / f"{_file_stem(name)}.json"


def _file_stem(name: str) -> str:
    """Different tests get different names, also where the file system ignores case."""
    if _PORTABLE_NAME.fullmatch(name):
        return name
    readable = re.sub(r"[^A-Za-z0-9_.\-\[\]]+", "_", name)[:90]
    return f"{readable}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    path = (getattr(item, "funcargs", None) or {}).get(_FIXTURE)
    if path is None:
        yield
        return
    pin = _recording if item.config.getoption(_OPTION) else _checking
    yield from pin(Path(path))


def _recording(path: Path) -> Generator[None, Any, None]:
    from exactgrad.goldens.format import write_golden
    from exactgrad.goldens.record import Recorder
    from exactgrad.goldens.scripts import reporting_sweeps, script_header
    from exactgrad.observers import observe

    recorder = Recorder(script_header())
    with observe(recorder.observer), reporting_sweeps(recorder.observer.on_step):
        outcome = yield
    if outcome.excinfo is None:
        try:
            golden = recorder.golden()
            path.parent.mkdir(parents=True, exist_ok=True)
            write_golden(golden, path)
        except (ExactGradError, OSError) as error:
            _fail(outcome, str(error))


def _checking(path: Path) -> Generator[None, Any, None]:
    from exactgrad.backends.selection import use_numerics
    from exactgrad.goldens.scripts import reporting_sweeps
    from exactgrad.goldens.verify import Checker
    from exactgrad.observers import observe

    try:
        checker = Checker(_read(path), may_stop=False)
    except FileError as error:
        outcome = yield
        if outcome.excinfo is None:
            _fail(outcome, f"{error}; run pytest {_OPTION} to write it")
        return
    numerics = use_numerics(checker.golden.header.numerics)
    with numerics, observe(checker.observer), reporting_sweeps(checker.observer.on_step):
        outcome = yield
    if outcome.excinfo is None and (difference := checker.difference()):
        advice = f"if the change is meant, run pytest {_OPTION}"
        _fail(outcome, "\n  ".join([f"the bits differ from {path}", *difference.lines(), advice]))


def _read(path: Path) -> Golden:
    from exactgrad.goldens.format import read_golden
    from exactgrad.goldens.scripts import script_header

    golden = read_golden(path)
    if golden.header != replace(script_header(), numerics=golden.header.numerics):
        raise FileError(f"the golden {path} was not written by this version of the fixture")
    return golden


def _fail(outcome: Any, message: str) -> None:
    outcome.force_exception(pytest.fail.Exception(message, pytrace=False))
