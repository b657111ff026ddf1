"""A PyTorch script as a run: on our arithmetic, and each time as if in a fresh process."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch.nn.modules import module as modules
from torch.optim import optimizer as optimizers
from torch.utils import _python_dispatch as dispatch

import exactgrad.torch
from exactgrad.goldens.runs import OnStep
from exactgrad.torch.mode import observing
from exactgrad.torch_audit.steps import Steps


@contextmanager
def fresh_process() -> Iterator[None]:
    """Generators start from 0, so a script that never seeds them repeats. Settings are put back."""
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
            setting: Any = read()
            undo.callback(_put_back, read, write, setting)
        for owner in (modules, optimizers):
            for name, hooks in vars(owner).items():
                if name.startswith("_global_") and isinstance(hooks, dict):
                    undo.callback(hooks.update, dict(hooks))
                    undo.callback(hooks.clear)
        undo.enter_context(_interop_threads_set_at_will())
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)
        yield


def _put_back(read: Any, write: Any, setting: Any) -> None:
    # Some of PyTorch's setters import its compiler, which takes seconds.
    if not isinstance(setting, int | str) or read() != setting:
        write(setting)


@contextmanager
def modes_closed() -> Iterator[None]:
    """A script may enter `exact()`, or any other mode, and leave the exit to the process."""
    depth = len(dispatch._get_current_dispatch_mode_stack())
    try:
        yield
    finally:
        for mode in reversed(dispatch._get_current_dispatch_mode_stack()[depth:]):
            mode.__exit__(None, None, None)


@contextmanager
def _interop_threads_set_at_will() -> Iterator[None]:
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


@contextmanager
def reporting_steps(on_step: OnStep) -> Iterator[None]:
    with fresh_process(), Steps(on_step) as steps:
        with exactgrad.torch.exact(), observing(steps.operation), modes_closed():
            yield
        steps.report()
