"""How a PyTorch script is watched in this process, and leaves the process as it found it."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch.nn.modules import module as modules
from torch.optim import optimizer as optimizers
from torch.utils import _python_dispatch as dispatch

from exactgrad.torch.places import Places


@contextmanager
def watching(places: Places, mode: AbstractContextManager[Any]) -> Iterator[None]:
    """Run the script inside. `places` follows its steps and modules; `mode` gets its calls."""
    with _settings_restored(), _interop_threads_settable(), places, mode, _modes_closed():
        yield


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
