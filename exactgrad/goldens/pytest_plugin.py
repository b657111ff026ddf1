"""A test that asks for the fixture `exactgrad_golden` has every `backward()` in it pinned.

pytest loads this in every project, so the library is imported only when such a test runs.
"""

from __future__ import annotations

from collections.abc import Callable, Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from exactgrad.goldens.pytest_files import Regeneration, golden_path

if TYPE_CHECKING:
    from exactgrad.goldens.pinned_test import PinnedTest

pytest_plugins = ["exactgrad.torch_audit.pytest_plugin"]

_FIXTURE, TORCH_FIXTURE, _OPTION = "exactgrad_golden", "exactgrad_torch_golden", "--regen-goldens"

_PINNED: pytest.StashKey[PinnedTest] = pytest.StashKey()
_IS_RUNNING: pytest.StashKey[bool] = pytest.StashKey()
_HAS_FAILED: pytest.StashKey[bool] = pytest.StashKey()
_REGENERATION: pytest.StashKey[Regeneration] = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("exactgrad").addoption(
        _OPTION,
        action="store_true",
        help=f"write the goldens of tests that use {_FIXTURE} or {TORCH_FIXTURE}",
    )


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption(_OPTION):
        config.stash[_REGENERATION] = Regeneration(config)
        config.pluginmanager.register(config.stash[_REGENERATION])


@pytest.fixture
def exactgrad_golden(request: pytest.FixtureRequest) -> Path:
    """Pins the loss and gradients of every backward() in the test. Gives the golden's path."""
    from exactgrad.goldens.pinned_test import PinnedTest

    pinned = pin(request, PinnedTest)
    if request.node.stash.get(_IS_RUNNING, False):  # its body has asked, by `getfixturevalue`
        pinned.start()
    return pinned.path


def pin(request: pytest.FixtureRequest, make: Callable[[Path, bool], PinnedTest]) -> PinnedTest:
    stash = request.node.stash
    if _PINNED in stash:
        pytest.fail(f"ask for {_FIXTURE} or for {TORCH_FIXTURE}, not for both", pytrace=False)
    pinned = make(golden_path(request.node), request.config.getoption(_OPTION))
    stash[_PINNED] = pinned
    request.addfinalizer(lambda: stash.__delitem__(_PINNED))
    return pinned


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    stash = item.stash
    stash[_IS_RUNNING], stash[_HAS_FAILED] = True, False
    if _PINNED in stash and not stash[_PINNED].has_started:
        stash[_PINNED].start()
    outcome = yield
    stash[_IS_RUNNING] = False
    if pinned := stash.get(_PINNED, None):
        pinned.stop()
    # pytest keeps the failures of a `unittest.TestCase` aside, and raises nothing.
    if outcome.excinfo or stash[_HAS_FAILED] or getattr(item, "_excinfo", None):
        return
    try:
        if pinned and (problem := pinned.finish(item.warn)):
            outcome.force_exception(pytest.fail.Exception(problem, pytrace=False))
        elif regeneration := item.config.stash.get(_REGENERATION, None):
            regeneration.passed(item, pinned.changes if pinned else None)
    except Warning as warning:  # which the project treats as an error
        outcome.force_exception(warning)


def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[Any]) -> None:
    """A subtest is reported while its test still runs."""
    if call.excinfo and not call.excinfo.errisinstance(pytest.skip.Exception):
        item.stash[_HAS_FAILED] = True
