"""Runs a script under audit, to its end or not."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from exactgrad.goldens.scripts import ScriptError, script_run
from exactgrad.io.files import PathLike
from exactgrad.torch.places import Place, Places
from exactgrad.torch_audit.findings import Findings
from exactgrad.torch_audit.shadow import Shadow


class _Enough(BaseException):
    """Passes through a script's `except Exception`."""


class _FirstSteps(Places):
    """A step's update follows its backward(), so the script goes on until it begins the next."""

    def __init__(self, steps: int | None, on_call: Callable[[Place], None]) -> None:
        super().__init__()
        self._steps, self._on_call = steps, on_call

    def place(self) -> Place | None:
        place = self.here()
        if self._steps is not None and place.step > self._steps:
            return None
        self._on_call(place)
        return place

    def call(self, call: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._stop_if_done()
        return super().call(call, module, *args, **kwargs)

    def sweep(self, run: Callable[..., Any], roots: Sequence[Any], /, *args: Any, **kw: Any) -> Any:
        self._stop_if_done()
        return super().sweep(run, roots, *args, **kw)

    def _stop_if_done(self) -> None:
        if self.sweeps == self._steps and not self.depth:
            raise _Enough


def audit_script(
    path: PathLike,
    args: Sequence[str] = (),
    steps: int | None = None,
    on_call: Callable[[Place], None] = lambda place: None,
) -> Findings:
    """A script that fails or is interrupted raises nothing: see the findings' `ending`."""
    run, findings = script_run(path, args), Findings(os.fspath(path))
    places = _FirstSteps(steps, on_call)
    try:
        with places, Shadow(findings, places.place):
            run(lambda computed: None)
    except _Enough:
        findings.ending = "stopped"
    except KeyboardInterrupt:
        findings.ending = "interrupted"
    except ScriptError as error:
        findings.ending, findings.failure = "failed", str(error)
    findings.steps = places.sweeps
    findings.pytorch = {
        "version": str(torch.__version__),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
    }
    return findings
