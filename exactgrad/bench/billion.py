"""The gradients of a Llama of 1.1 billion random parameters, on each side in a fresh process."""

from collections.abc import Iterator
from functools import partial
from time import perf_counter
from typing import Any

from exactgrad import models
from exactgrad.backends.arrays import Indices
from exactgrad.backends.backend import observe_calls
from exactgrad.backends.selection import current_backend, use_backend
from exactgrad.backends.threads import using_threads
from exactgrad.bench.peaks import with_peak
from exactgrad.bench.pytorch import (
    MEMORY_GOAL,
    PEER,
    our_gradients,
    peer_module,
    their_gradients,
    torch_on,
)
from exactgrad.bench.timing import Result, Work, seconds
from exactgrad.errors import BackendError
from exactgrad.random import Generator
from exactgrad.spotcheck.checker import SpotChecker
from exactgrad.spotcheck.plan import SpotPlan

# TinyLlama's
_SIZES: dict[str, Any] = {
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
}
_TOKENS = 128
_CALLS = 3  # of which the first compiles, and takes pages from the system
_WORK = "1.1B Llama"


def billion(threads: int, rounds: int) -> Iterator[Result]:
    peer_module("transformers")
    backend, work = current_backend().name, f"{_WORK} gradients, {_TOKENS} tokens"
    ours, our_peak = with_peak(partial(_our_seconds, backend, threads))
    theirs, their_peak = with_peak(partial(_their_seconds, threads))
    yield Result(work, threads, ours, PEER, theirs)
    yield Result(work, threads, our_peak, PEER, their_peak, MEMORY_GOAL, unit="B")
    (checked, duration), _ = with_peak(partial(_spot_check, backend, threads))
    yield Result(f"{_WORK}, {checked:,} spots agree", threads, duration)


def _ids() -> Indices:
    return Generator(0).integers(0, _SIZES["vocab_size"], (1, _TOKENS))


def _our_work() -> Work:
    model = models.Llama(models.LlamaConfig(**_SIZES), generator=Generator(0))
    return partial(our_gradients, model, _ids())


def _best(work: Work) -> float:
    return min(seconds(work) for _ in range(_CALLS))


def _our_seconds(backend: str, threads: int) -> float:
    with use_backend(backend), using_threads(threads):
        return _best(_our_work())


def _their_seconds(threads: int) -> float:
    transformers = peer_module("transformers")
    with torch_on(threads):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_SIZES))
        return _best(partial(their_gradients, model, _ids()))


def _spot_check(backend: str, threads: int) -> tuple[int, float]:
    """The reference recomputes one element of each call: how many it did, and the seconds."""
    checker = SpotChecker(SpotPlan(1, 0))
    with use_backend(backend), using_threads(threads):
        work, start = _our_work(), perf_counter()
        with observe_calls(checker.check):
            work()
    if checker.report.mismatches:
        raise BackendError("\n".join(checker.report.lines()))
    return checker.report.total.elements_checked, perf_counter() - start
