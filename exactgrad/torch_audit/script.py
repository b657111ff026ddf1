"""How a PyTorch script is watched in this process, and leaves the process as it found it."""

import os
import random
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.modules import module as modules
from torch.optim import optimizer as optimizers
from torch.utils import _python_dispatch as dispatch

from exactgrad.scripts.hooks import caller, is_within, wrapped
from exactgrad.scripts.watch import Watch, Watcher
from exactgrad.torch.mode import reentered
from exactgrad.torch.places import Places

_READERS = "exactgrad.torch_audit.readers"  # whose hook may stand before ours
# PyTorch computes these, or their gradients, in another way under any mode.
MODE_SENSITIVE = ("prod", "cumprod", "_linalg_svd", "_linalg_eigh")


class TorchWatcher(Watcher, ABC):
    """A subclass's places follow the steps and modules, and its modes get every thread's calls."""

    @abstractmethod
    def make_places(self) -> Places: ...

    @abstractmethod
    def make_mode(self) -> Any: ...

    @contextmanager
    def process(self, watch: Watch) -> Iterator[None]:
        self.watch, self._thread = watch, threading.get_ident()
        self.places = self.make_places()
        with (
            _settings_restored(),
            _interop_threads_settable(),
            wrapped(torch.Tensor, "numpy", self._leaving),
            wrapped(torch.UntypedStorage, "from_file", _mapped),
            self.places,
            self.make_mode(),
            _modes_closed(),
        ):
            yield

    @contextmanager
    def thread(self) -> Iterator[None]:
        # Entering a mode would save and restore flags that belong to the whole process.
        with reentered(self.make_mode()), _modes_closed():
            yield

    def is_followed(self) -> bool:
        """For the places, which ask when a module is called and when a sweep begins."""
        if self.watch.threads.is_followed or threading.get_ident() == self._thread:
            return True
        self.watch.strayed()
        return False

    def lifted(self, tensor: Any) -> None:
        """For the mode. PyTorch's own constants, such as an optimizer's count, are no suspects."""
        round_trips = self.watch.round_trips
        if tensor.is_floating_point() and round_trips.suspects(tensor.numel()):
            maker = caller("exactgrad", "torch._tensor", "torch._dynamo", "torch._compile")
            if not is_within(maker, "torch") and (array := host_values(tensor)) is not None:
                round_trips.arriving(array)

    def _leaving(self, numpy: Callable[..., Any], tensor: Any, /, *args: Any, **kw: Any) -> Any:
        array = numpy(tensor, *args, **kw)
        if not is_within(caller(__name__, _READERS, "torch._tensor"), "exactgrad", "torch"):
            self.watch.round_trips.leaving(array)
        return array


def _mapped(from_file: Callable[..., Any], filename: str, *args: Any, **kwargs: Any) -> Any:
    """safetensors opens its files this way, in C, where the provenance would not hear of them."""
    sys.audit("open", filename, "r", os.O_RDONLY)
    return from_file(filename, *args, **kwargs)


def host_values(tensor: Any) -> NDArray[Any] | None:
    """Its values exactly, unseen by any mode or hook; None if it has none to give."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        try:
            tensor = tensor.detach().to_dense()
            if tensor.is_complex():
                tensor = torch.view_as_real(tensor.resolve_conj())
            if tensor.is_floating_point() and tensor.element_size() < 4:
                tensor = tensor.float()
            array: NDArray[Any] = torch._C.TensorBase.numpy(tensor, force=True)
        except (RuntimeError, TypeError, ValueError):  # as on the meta device
            return None
    return array


@contextmanager
def _settings_restored() -> Iterator[None]:
    with ExitStack() as undo:
        for read, write in (
            (random.getstate, random.setstate),
            (np.random.get_state, np.random.set_state),
            (torch.get_rng_state, torch.set_rng_state),
            (torch.get_default_dtype, torch.set_default_dtype),
            (torch.is_grad_enabled, torch.set_grad_enabled),
            (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
            (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
            (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
            (torch.get_num_threads, torch.set_num_threads),
        ):
            undo.callback(_put_back, read, write, read())
        for owner in (modules, optimizers):
            for name, hooks in vars(owner).items():
                if name.startswith("_global_") and isinstance(hooks, dict):
                    undo.callback(hooks.update, dict(hooks))
                    undo.callback(hooks.clear)
        yield


def _put_back(read: Any, write: Any, setting: Any) -> None:
    # Some of PyTorch's setters import its compiler, which takes seconds.
    if not isinstance(setting, int | str) or read() != setting:
        write(setting)


@contextmanager
def _modes_closed() -> Iterator[None]:
    """A script may enter `exact()`, or any other mode, and leave the exit to the process."""
    depth = len(dispatch._get_current_dispatch_mode_stack())
    try:
        yield
    finally:
        for mode in reversed(dispatch._get_current_dispatch_mode_stack()[depth:]):
            mode.__exit__(None, None, None)


@contextmanager
def _interop_threads_settable() -> Iterator[None]:
    """PyTorch allows it once in a process. The number changes no bit."""
    set_once = torch.set_num_interop_threads

    def set_again(count: int) -> None:
        with suppress(RuntimeError):
            set_once(count)

    torch.set_num_interop_threads = set_again
    try:
        yield
    finally:
        torch.set_num_interop_threads = set_once
