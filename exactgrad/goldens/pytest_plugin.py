"""A test that asks for the fixture `exactgrad_golden` has every `backward()` in it pinned.

pytest loads this in every project, so the library is imported only when such a test runs.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from exactgrad.goldens.pinned_test import PinnedTest


_FIXTURE, _OPTION = "exactgrad_golden", "--regen-goldens"
_PORTABLE_NAME = re.compile(r"[a-z0-9_.\-\[\]]{1,100}")

_PINNED: pytest.StashKey[PinnedTest] = pytest.StashKey()
_IS_RUNNING: pytest.StashKey[bool] = pytest.StashKey()
_HAS_FAILED: pytest.StashKey[bool] = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("exactgrad").addoption(
        _OPTION, action="store_true", help=f"write the goldens of tests that use {_FIXTURE}"
    )


@pytest.fixture
def exactgrad_golden(request: pytest.FixtureRequest) -> Path:
    """Pins the loss and gradients of every backward() in the test. Gives the golden's path."""
    from exactgrad.goldens.pinned_test import PinnedTest

    _, _, name = request.node.nodeid.partition("::")
    path = request.path.parent / "goldens" / request.path.stem / f"{_file_stem(name)}.json"
    pinned = request.node.stash[_PINNED] = PinnedTest(path, request.config.getoption(_OPTION))
    if request.node.stash.get(_IS_RUNNING, False):  # its body has asked, by `getfixturevalue`
        pinned.start()
    return path


def _file_stem(name: str) -> str:
    """Different tests get different names, also where the file system ignores case."""
    if _PORTABLE_NAME.fullmatch(name):
        return name
    readable = re.sub(r"[^A-Za-z0-9_.\-\[\]]+", "_", name)[:90]
    return f"{readable}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    stash = item.stash
    stash[_IS_RUNNING], stash[_HAS_FAILED] = True, False
    if _PINNED in stash:
        stash[_PINNED].start()
    outcome = yield
    stash[_IS_RUNNING] = False
    if _PINNED not in stash:
        return
    pinned = stash[_PINNED]
    del stash[_PINNED]
    pinned.stop()
    # pytest keeps the failures of a `unittest.TestCase` aside, and raises nothing.
    if outcome.excinfo or stash[_HAS_FAILED] or getattr(item, "_excinfo", None):
        return
    try:
        if problem := pinned.finish(item.warn):
            outcome.force_exception(pytest.fail.Exception(problem, pytrace=False))
    except Warning as warning:  # which the project treats as an error
        outcome.force_exception(warning)


def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[Any]) -> None:
    """A subtest is reported while its test still runs."""
    if call.excinfo and not call.excinfo.errisinstance(pytest.skip.Exception):
        item.stash[_HAS_FAILED] = True
