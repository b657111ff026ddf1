"""What `trace` costs: time on a model of nanoGPT's size, and memory and file over a long run."""

import runpy
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from exactgrad.bench.pytorch import PEER, peer_module, torch_on
from exactgrad.bench.timing import Result, processor_seconds
from exactgrad.errors import MissingDependencyError
from exactgrad.scripts.script import ScriptError, as_main

_STEPS, _SLOW_ROUNDS, _TIME_GOAL = 100, 3, 1.2
_LONG, _MEMORY_GOAL, _FILE_GOAL = 10_000, 1.02, 1.05

# The sizes that nanoGPT trains on a CPU.
_GPT = """
import sys, torch
from torch import nn
from torch.nn import functional as F

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(128, bias=False), nn.Linear(128, 384, False)
        self.out, up, down = (nn.Linear(*n, False) for n in ((128, 128), (128, 512), (512, 128)))
        self.mlp = nn.Sequential(nn.LayerNorm(128, bias=False), up, nn.GELU(), down)

    def forward(self, x):
        parts = self.qkv(self.norm(x)).split(128, 2)
        q, k, v = (part.view(12, 64, 4, 32).transpose(1, 2) for part in parts)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(y.transpose(1, 2).reshape(x.shape))
        return x + self.mlp(x)

torch.manual_seed(0)
blocks, norm = (Block() for _ in range(4)), nn.LayerNorm(128, bias=False)
model = nn.Sequential(nn.Embedding(65, 128), *blocks, norm, nn.Linear(128, 65, False))
optimizer = torch.optim.AdamW(model.parameters())
for step in range(int(sys.argv[1])):
    ids = torch.randint(65, (12, 65))
    optimizer.zero_grad()
    F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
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
    """By processor time, and so on one thread: idle ones would count as they spin."""
    with torch_on(1), TemporaryDirectory() as folder:
        script, times = Path(folder, "gpt.py"), []
        script.write_text(_GPT, encoding="utf-8")
        sides = partial(_traced, script), partial(_plain, script)
        for steps in (2, *[_STEPS] * min(rounds, _SLOW_ROUNDS)):
            times.append([processor_seconds(partial(side, str(steps))) for side in sides])
    ours, theirs = map(median, zip(*times[1:], strict=True))
    yield Result(f"trace, {_STEPS} steps of nanoGPT", 1, ours, PEER, theirs, _TIME_GOAL)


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
