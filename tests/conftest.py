"""Settings and fixtures for the whole suite."""

import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from exactgrad.backends.selection import BACKEND_NAMES, use_backend, why_unavailable

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    # The backend fixtures hold no state, so examples may share them.
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--cuda",
        choices=["shim", "gpu"],
        help="test the cuda backend too: on the host through tests/support/cuda_shim, or on a GPU",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: runs only with --cuda")
    if config.getoption("cuda") == "shim":
        shim = str(Path(__file__).parent / "support" / "cuda_shim")
        sys.path.insert(0, shim)
        paths = filter(None, [shim, os.environ.get("PYTHONPATH")])
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Mark the tests that have the cuda backend in force, and leave them out unless asked."""
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        if "cuda" in (params.get("backend"), params.get("fast_backend")):
            item.add_marker("cuda")
    if not config.getoption("cuda"):
        items[:] = [item for item in items if not item.get_closest_marker("cuda")]


@pytest.fixture(autouse=True)
def no_earlier_plans():
    """A call that an earlier test planned would pass by the kernels that this one patches."""
    if plans := sys.modules.get("exactgrad.torch.plans"):
        plans.forget_plans()


def _in_force(name):
    if reason := why_unavailable(name):
        is_required = name == "cuda" or os.environ.get("CI", "").lower() == "true"
        (pytest.fail if is_required else pytest.skip)(reason)
    with use_backend(name):
        yield name


@pytest.fixture(params=BACKEND_NAMES)
def backend(request):
    """Runs the test under each backend in turn, and gives its name."""
    yield from _in_force(request.param)


@pytest.fixture(params=[name for name in BACKEND_NAMES if name != "reference"])
def fast_backend(request):
    """The same without the reference."""
    yield from _in_force(request.param)
