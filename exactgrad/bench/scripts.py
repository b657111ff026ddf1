"""What `trace`, `record --torch` and `audit` cost a PyTorch script, beside its plain run."""

import runpy
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from exactgrad.backends.orders import DEFAULT_ORDER
from exactgrad.backends.threads import using_threads
from exactgrad.bench.pytorch import PEER, peer_module, torch_on
from exactgrad.bench.timing import Result, processor_seconds
from exactgrad.errors import MissingDependencyError
from exactgrad.record import record_script
from exactgrad.scripts.script import ScriptError, as_main

_MODELS = {"nanoGPT": "nano_gpt", "an LSTM": "lstm"}
_WARM_UP, _STEPS, _SLOW_ROUNDS = 3, 100, 3
_LONG, _MEMORY_GOAL, _FILE_GOAL = 10_000, 1.02, 1.05

_TRAINING = """
import sys, torch
from exactgrad.bench import small_models

torch.manual_seed(0)
model, loss = getattr(small_models, sys.argv[1])()
optimizer = torch.optim.AdamW(model.parameters())
for step in range(int(sys.argv[2])):
    optimizer.zero_grad()
    loss().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
"""
_MLP = """
import mmap, pathlib, sys, torch
from torch import nn

model = nn.Sequential(nn.Linear(8, 8, False), nn.Tanh(), nn.Linear(8, 1, False))
optimizer, steps = torch.optim.AdamW(model.parameters()), int(sys.argv[1])
for step in range(1, steps + 1):
    x = torch.randn(16, 8)
    optimizer.zero_grad()
    (model(x) - x[:, :1].sin()).square().mean().backward()
    optimizer.step()
    if step in (steps // 10, steps):
        pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
        with open(sys.argv[2], "a") as sizes:
            print(pages * mmap.PAGESIZE, file=sizes)
"""


def tracing(rounds: int) -> Iterator[Result]:
    yield _beside_plain("trace", _traced, "nanoGPT", 1.2, rounds)


def recording(rounds: int) -> Iterator[Result]:
    yield _beside_plain("record --torch", _recorded, "nanoGPT", 1.2, rounds)
    yield _beside_plain("record --torch", _recorded, "an LSTM", 3.5, rounds)


def auditing(rounds: int) -> Iterator[Result]:
    yield _beside_plain("audit", _audited, "nanoGPT", 4, rounds)


def _beside_plain(
    command: str, run: Callable[..., object], model: str, goal: float, rounds: int
) -> Result:
    """Whole runs, after a short one that compiles the kernels.

    By processor time, and so on one thread: idle ones would count as they spin.
    """
    with torch_on(1), using_threads(1), TemporaryDirectory() as folder:
        script, times = Path(folder, "train.py"), []
        script.write_text(_TRAINING, encoding="utf-8")
        for steps in (_WARM_UP, *[_STEPS] * min(rounds, _SLOW_ROUNDS)):
            args = script, _MODELS[model], str(steps)
            times.append([processor_seconds(partial(side, *args)) for side in (run, _plain)])
    ours, theirs = map(median, zip(*times[1:], strict=True))
    return Result(f"{command}, {_STEPS} steps of {model}", 1, ours, PEER, theirs, goal)


def long_trace(rounds: int) -> Iterator[Result]:
    peer_module("torch")
    if sys.platform != "linux":
        raise MissingDependencyError("this benchmark reads the resident size from Linux's /proc")
    with torch_on(1), TemporaryDirectory() as folder:
        script, sizes = Path(folder, "mlp.py"), Path(folder, "sizes")
        script.write_text(_MLP, encoding="utf-8")
        operations = _traced(script, str(_LONG), str(sizes))
        early, late = map(int, sizes.read_text().split())
        length = script.with_suffix(".trace").stat().st_size
    work = f"trace, {_LONG:,} steps"
    yield Result(f"{work}: memory", None, late, f"{_LONG // 10:,} steps", early, _MEMORY_GOAL, "B")
    yield Result(f"{work}: file", None, length, "4 B an operation", 4 * operations, _FILE_GOAL, "B")


def _plain(script: Path, *args: str) -> None:
    with as_main(script, [str(script), *args]):
        runpy.run_path(str(script))


def _traced(script: Path, *args: str) -> int:
    from exactgrad.torch_audit.trace import trace_script

    traced = trace_script(script, script.with_suffix(".trace"), args)
    if traced.problem:
        raise ScriptError(traced.problem)
    return traced.operations


def _recorded(script: Path, *args: str) -> None:
    golden = str(script.with_suffix(".json"))
    record_script(str(script), args, golden, data=(), is_torch=True, order=DEFAULT_ORDER)


def _audited(script: Path, *args: str) -> None:
    from exactgrad.torch_audit.audit import audit_script

    if failure := audit_script(script, args).failure:
        raise ScriptError(failure)
