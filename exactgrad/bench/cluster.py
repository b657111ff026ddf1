"""A data-parallel step on local workers against the same step in one process, and its traffic."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib import import_module

from exactgrad.backends.selection import current_backend
from exactgrad.backends.threads import using_threads
from exactgrad.bench.timing import Result, in_turns
from exactgrad.cluster.local import shares_of_cores
from exactgrad.cluster.pool import Cluster, open_cluster
from exactgrad.cluster.train import contributions_from
from exactgrad.recipes.settings import MAX_STEPS
from exactgrad.recipes.training import TextTraining, TrainSettings

_TEXT = bytes(range(256)) * 16
_MOST_WORKERS, _COUNTED_STEPS = 4, 3
# The sizes of `train` as it comes, and a model whose batch outweighs its journey.
_SMALL = TrainSettings(steps=MAX_STEPS, micro_batches=4)
_LARGE = replace(_SMALL, width=128, hidden=448, layers=4, context=256, batch=32)


def data_parallel(rounds: int) -> Iterator[Result]:
    (cores,) = shares_of_cores(1)
    workers = min(max(cores, 2), _MOST_WORKERS)
    with open_cluster(workers, [current_backend().name]) as cluster:
        for size, settings in {"small": _SMALL, "large": _LARGE}.items():
            yield from _compared(cluster, settings, f"{size}, {workers} workers", cores, rounds)


def _compared(
    cluster: Cluster, settings: TrainSettings, work: str, cores: int, rounds: int
) -> Iterator[Result]:
    alone, spread = TextTraining(settings, _TEXT), TextTraining(settings, _TEXT)
    spread.spread = partial(contributions_from, cluster)
    step_alone, step = alone.steps().__next__, spread.steps().__next__
    step()  # the first is never spread
    sides = {str(count): partial(_with_threads, count, step_alone) for count in (1, cores)}
    times = in_turns({"cluster": step, **sides}, rounds, cores)
    for count in sides:
        yield Result(work, int(count), times["cluster"], "one process", times[count])

    weights = 4 * sum(parameter.numel() for parameter in spread.model.parameters())
    meters = {
        "payload": lambda: cluster.bytes_sent + cluster.bytes_received,
        "on loopback": _loopback_bytes,
    }
    before = {name: meter() for name, meter in meters.items()}
    for _ in range(_COUNTED_STEPS):
        step()
    for name, meter in meters.items():
        if moved := (meter() - before[name]) / _COUNTED_STEPS:
            yield Result(f"{work}, {name}", None, moved, "the weights", weights, unit="B")


def _with_threads(count: int, step: Callable[[], object]) -> None:
    with using_threads(count):
        step()


def _loopback_bytes() -> int:
    """The system's own count, of every program's traffic; 0 where it keeps none."""
    counters = import_module("psutil").net_io_counters(pernic=True)  # Dask depends on psutil
    return sum(counters[name].bytes_sent for name in ("lo", "lo0") if name in counters)
