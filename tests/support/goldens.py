"""A tiny training run, faults to plant in it, and the command line, for the tests of goldens."""

import json
from dataclasses import asdict
from functools import cache

import numpy as np
from click.testing import CliRunner

from exactgrad.backends.numpy import NumpyKernels
from exactgrad.backends.selection import use_backend, why_unavailable
from exactgrad.goldens.format import golden_bytes
from exactgrad.goldens.record import record
from exactgrad.goldens.runs import recipe_header, run_of
from exactgrad.observers import Observer, current_module, observe
from exactgrad.recipes.training import TRAIN, TrainSettings
from exactgrad_cli.main import main

TEXT = b"the same bits\non every machine\n" * 3
TINY = TrainSettings(
    steps=4, width=4, layers=1, heads=2, kv_heads=1, hidden=3, context=4, batch=1, warmup=1
)
TINY_OPTIONS = [f"--{key.replace('_', '-')}={value}" for key, value in asdict(TINY).items()]
HEADER = recipe_header(TRAIN, TINY, {"text": TEXT})
RUN = run_of(lambda: TRAIN.run(TINY, {"text": TEXT}))

SCRIPT = """\
import sys
import exactgrad as eg

steps = int(sys.argv[1]) if sys.argv[1:] else 3
w = eg.tensor([[0.1, 0.2], [0.3, 0.4]], requires_grad=True)
b = eg.tensor([0.5, 0.6], requires_grad=True)
for step in range(steps):
    loss = eg.mse(eg.matvec(w, eg.tensor([1, 3])) + b, eg.tensor([0, 1]))
    loss.backward()
    with eg.no_grad():
        w -= 0.01 * w.grad
    w.grad = b.grad = None
print("finished")
"""


def second_opinion():
    """The backend that replays a step of numpy's."""
    return "reference" if why_unavailable("native") else "native"


@cache
def tiny_golden():
    with use_backend("numpy"):
        return record(HEADER, RUN)


def tiny_document():
    return json.loads(golden_bytes(tiny_golden()))


def exactgrad(*args):
    return CliRunner().invoke(main, [str(arg) for arg in args])


def assert_refused(result, cause):
    """Status 2, and one line that names the cause."""
    assert result.exit_code == 2, result.output
    assert result.output.count("\n") == 1, result.output
    assert cause in result.output


def good_value(run, step, op, module=""):
    """What the first such node of that step computes on a sound backend."""
    found, steps = [], []

    class Finder(Observer):
        def forward(self, name, operands, value, node):
            if (len(steps) + 1, name) == (step, op) and str(current_module()).endswith(module):
                found.append(value)

    with use_backend("numpy"), observe(Finder()):
        run(steps.append)
    return found[0]


def plant_fault(monkeypatch, kernel, good, flip=0x00100000):
    """Make a numpy kernel get its last element wrong whenever it should have computed `good`.

    Returns that element's right and wrong bits.
    """
    sound = getattr(NumpyKernels, kernel)

    def spoil(result):
        if result.tobytes() != good.tobytes():
            return result
        bits = result.copy().view(np.uint32)
        bits.flat[-1] ^= flip
        return bits.view(np.float32)

    def faulty(*args):
        result = sound(*args)
        return tuple(map(spoil, result)) if isinstance(result, tuple) else spoil(result)

    monkeypatch.setattr(NumpyKernels, kernel, faulty)
    right = int(good.view(np.uint32).flat[-1])
    return right, right ^ flip
