"""Which backend, order and numerics version are in force. A backend is imported at first use."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module

from exactgrad import NUMERICS_VERSION
from exactgrad.backends.backend import Backend
from exactgrad.backends.kernels import Kernels
from exactgrad.backends.orders import DEFAULT_ORDER, find_order
from exactgrad.errors import ArgumentError, BackendError, ExactGradError
from exactgrad.scopes import setting

KERNEL_CLASSES = {
    "reference": "ReferenceKernels",
    "numpy": "NumpyKernels",
    "native": "NativeKernels",
    "cuda": "CudaKernels",
}
BACKEND_NAMES = tuple(KERNEL_CLASSES)

_backend_name: ContextVar[Callable[[], str] | None] = ContextVar("backend", default=None)
_order_name: ContextVar[str] = ContextVar("order", default=DEFAULT_ORDER)
_numerics: ContextVar[int | None] = ContextVar("numerics", default=None)
_imposed: ContextVar[Backend | None] = ContextVar("imposed", default=None)
_exact_numbers: ContextVar[bool] = ContextVar("exact numbers", default=False)
imposed_backend = _imposed.get
keeps_numbers_exact = _exact_numbers.get


class UnknownBackendError(ArgumentError, BackendError):
    """A name that no backend has."""


def _known_name(name: str, source: str = "") -> str:
    clean = str(name).strip().lower()
    if clean not in BACKEND_NAMES:
        choices = ", ".join(BACKEND_NAMES)
        raise UnknownBackendError(f"unknown backend {name!r}{source}; choose from {choices}")
    return clean


@cache
def _kernels(name: str) -> Kernels:
    try:
        module = import_module(f"exactgrad.backends.{name}")
        kernels: Kernels = getattr(module, KERNEL_CLASSES[name])()
    except ExactGradError:
        raise
    except Exception as error:  # a broken installation can raise anything
        reason = str(error).strip().partition("\n")[0]
        raise BackendError(f"the {name} backend cannot run here: {reason}") from error
    return kernels


def why_unavailable(name: str) -> str | None:
    """The reason that a backend cannot run on this machine, or None if it can."""
    known = _known_name(name)
    try:
        _kernels(known)
    except BackendError as error:
        return str(error)
    return None


def available_backends() -> list[str]:
    return [name for name in BACKEND_NAMES if why_unavailable(name) is None]


@cache
def default_backend_name() -> str:
    """EXACTGRAD_BACKEND as it is at first use; else `native` where it runs, else `numpy`."""
    if asked := os.environ.get("EXACTGRAD_BACKEND", "").strip():
        return _known_name(asked, " in EXACTGRAD_BACKEND")
    return "numpy" if why_unavailable("native") else "native"


def _known_numerics(version: int | str, source: str = "") -> int:
    known = [str(number) for number in range(1, NUMERICS_VERSION + 1)]
    if str(version).strip() not in known:
        raise ArgumentError(
            f"unknown numerics version {version!r:.40}{source}; choose from {', '.join(known)}"
        )
    return int(version)


@cache
def _default_numerics() -> int:
    """EXACTGRAD_NUMERICS as it is at first use; else the newest."""
    asked = os.environ.get("EXACTGRAD_NUMERICS", "").strip()
    return _known_numerics(asked or NUMERICS_VERSION, " in EXACTGRAD_NUMERICS")


def current_numerics() -> int:
    return _numerics.get() or _default_numerics()


@cache
def _backend(name: str, order: str, numerics: int) -> Backend:
    return Backend(_kernels(name), find_order(order), numerics)


def current_backend() -> Backend:
    if imposed := _imposed.get():
        return imposed
    name = (_backend_name.get() or default_backend_name)()
    return _backend(name, _order_name.get(), _numerics.get() or _default_numerics())


@contextmanager
def impose(backend: Backend, exact_numbers: bool = False) -> Iterator[None]:
    """Run the block on a backend that is not binary32, whatever the block itself chooses.

    With `exact_numbers`, the 0.1 of `x * 0.1` is that backend's constant, not a binary32 tensor.
    """
    with setting(_imposed, backend), setting(_exact_numbers, exact_numbers):
        yield


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run the block's operations, and later their backward rules, on this backend."""
    known = _kernels(_known_name(name)).name
    with changing_backend(lambda: known):
        yield


def changing_backend(name: Callable[[], str]) -> AbstractContextManager[None]:
    """Ask at each operation, so that a change reaches every thread that shares this setting."""
    return setting(_backend_name, name)


@contextmanager
def use_order(name: str) -> Iterator[None]:
    """Add up the block's sums, and later those of their backward rules, in this order."""
    with setting(_order_name, find_order(name).name):
        yield


@contextmanager
def use_numerics(version: int) -> Iterator[None]:
    """Run the block's operations, and later their backward rules, by this version's formulas."""
    with setting(_numerics, _known_numerics(version)):
        yield
