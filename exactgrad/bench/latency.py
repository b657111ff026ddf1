"""The benchmarks that have no peer, and give a plain time."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib.resources import files
from statistics import median
from tempfile import TemporaryDirectory

from exactgrad import softfloat as sf
from exactgrad.backends.selection import current_backend
from exactgrad.bench.timing import Result, in_turns, seconds
from exactgrad.errors import BackendError
from exactgrad.random import Generator

_CALLS = 2000


def _call_on_each(function: Callable[..., int], operands: list[list[int]]) -> list[int]:
    return list(map(function, *operands))


def scalars(rounds: int) -> Iterator[Result]:
    """The soft-float, in seconds a call."""
    pairs = Generator(0).normal((2, _CALLS)).bits().tolist()
    cases = {"add": pairs, "mul": pairs, "div": pairs, "exp": pairs[:1], "sin": pairs[:1]}
    sides = {name: partial(_call_on_each, getattr(sf, name), cases[name]) for name in cases}
    for name, time in in_turns(sides, rounds).items():
        yield Result(f"softfloat.{name}", None, time / _CALLS)


def _command(cache: str, *arguments: str) -> None:
    settings = {"EXACTGRAD_CACHE_DIR": cache, "EXACTGRAD_BACKEND": current_backend().name}
    command = [sys.executable, "-m", "exactgrad", *arguments]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, check=False)
    if done.returncode:
        reason = (done.stderr or done.stdout).decode(errors="replace").strip().splitlines()[-1:]
        raise BackendError(f"exactgrad {arguments[0]} failed: {''.join(reason)}")


def startup(rounds: int) -> Iterator[Result]:
    """How long a command takes from the shell, with and without compiled kernels."""
    one_step = ("train", str(files("exactgrad_golden") / "corpus.txt"), "--steps", "1")
    with TemporaryDirectory() as cache:
        cold = seconds(partial(_command, cache, "verify"))
        yield Result("verify, nothing compiled", None, cold, goal=45)
        yield Result("verify, again", None, seconds(partial(_command, cache, "verify")))
        for work, arguments, goal in (
            ("train, one step", one_step, 2),
            ("--help", ["--help"], 0.3),
        ):
            times = [seconds(partial(_command, cache, *arguments)) for _ in range(rounds)]
            yield Result(work, None, median(times), goal=goal)
