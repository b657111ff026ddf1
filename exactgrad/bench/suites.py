"""The benchmarks by name, and the machine that they run on."""

import os
from collections.abc import Callable, Iterator, Sequence

from threadpoolctl import threadpool_limits

from exactgrad.backends.machine import processor_name
from exactgrad.backends.selection import current_backend
from exactgrad.backends.threads import using_threads
from exactgrad.bench.billion import billion
from exactgrad.bench.cluster import data_parallel
from exactgrad.bench.latency import scalars, startup
from exactgrad.bench.products import device_products, products
from exactgrad.bench.pytorch import bridge, functions, memory, small_models, smollm, training_step
from exactgrad.bench.scripts import auditing, long_trace, recording, tracing
from exactgrad.bench.timing import Result
from exactgrad.errors import ArgumentError

_THREADED: dict[str, Callable[[int, int], Iterator[Result]]] = {
    "matmul": products,
    "functions": functions,
    "step": training_step,
    "smollm": smollm,
    "bridge": bridge,
    "small": small_models,
    "billion": billion,
}
_UNTHREADED: dict[str, Callable[[int], Iterator[Result]]] = {
    "memory": memory,
    "record": recording,
    "audit": auditing,
    "trace": tracing,
    "long-trace": long_trace,
    "softfloat": scalars,
    "startup": startup,
    "cluster": data_parallel,
}
SUITES = (*_THREADED, *_UNTHREADED)


def chosen_suites(names: Sequence[str]) -> Sequence[str]:
    """With no name, all but the one that needs 10 GB."""
    chosen = [name.lower() for name in names] or [name for name in SUITES if name != "billion"]
    for name in chosen:
        if name not in SUITES:
            raise ArgumentError(f"unknown benchmark {name!r}; choose from {', '.join(SUITES)}")
    return chosen


def run_suite(name: str, threads: Sequence[int], rounds: int) -> Iterator[Result]:
    """On the backend in force."""
    if name == "matmul" and current_backend().name == "cuda":
        yield from device_products(rounds)
    elif name in _UNTHREADED:
        yield from _UNTHREADED[name](rounds)
    else:
        for count in threads:
            with using_threads(count), threadpool_limits(count):
                yield from _THREADED[name](count, rounds)


def describe_machine() -> str:
    return f"{current_backend().kernels.describe()}, on {processor_name()}, {os.cpu_count()} cores"
