"""The fixture `exactgrad_torch_golden`. PyTorch is imported only when a test asks for it."""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pytest

from exactgrad.goldens.pytest_plugin import TORCH_FIXTURE, pin

_SHARED: pytest.StashKey[set[Any]] = pytest.StashKey()


@pytest.fixture
def exactgrad_torch_golden(request: pytest.FixtureRequest) -> Iterator[Path]:
    """Makes PyTorch exact in the test and its fixtures, and pins it. Gives the golden's path."""
    import exactgrad.torch  # noqa: F401  (it says what to install)
    from exactgrad.torch_audit.pinned_test import PinnedTorchTest

    pinned = pin(request, PinnedTorchTest)
    with pinned.hooks:
        pinned.start()
        yield pinned.path


def _shared_fixtures(item: Any) -> dict[str, list[Any]]:
    """The definitions of those that outlive a pinned PyTorch test."""
    if TORCH_FIXTURE not in getattr(item, "fixturenames", ()):
        return {}
    found = item._fixtureinfo.name2fixturedefs.items()
    return {name: [one for one in each if one.scope != "function"] for name, each in found}


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: Any) -> None:
    """Ours comes after the shared fixtures, and before the test's own, which may compute."""
    if shared := _shared_fixtures(item):
        item.fixturenames.sort(key=lambda name: (not shared.get(name), name != TORCH_FIXTURE))


@pytest.hookimpl(hookwrapper=True)
def pytest_fixture_setup(fixturedef: Any, request: pytest.FixtureRequest) -> Iterator[None]:
    """A shared fixture must give the same bits, whichever test is the first to ask for it."""
    stash = request.session.stash
    if _SHARED not in stash:
        lists = (each for item in request.session.items for each in _shared_fixtures(item).values())
        stash[_SHARED] = {one for each in lists for one in each}
    if fixturedef in stash[_SHARED] and find_spec("torch"):
        from exactgrad.torch_audit.pinned_test import shared_fixture

        with shared_fixture(fixturedef.argname, request.addfinalizer):
            yield
    else:
        yield
