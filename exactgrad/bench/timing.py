"""What a benchmark reports, and how two sides are timed fairly."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from statistics import median
from time import perf_counter, process_time, sleep

Work = Callable[[], object]

# After a call the libraries' threads spin for up to 0.1 s, which would slow the next side.
_THREADS_SETTLE = 0.12
_TURN_SECONDS = 0.05


@dataclass(frozen=True)
class Result:
    """`goal` is the most that the ratio may be or, where there is no peer, our own figure."""

    work: str
    threads: int | None
    ours: float
    peer: str | None = None
    theirs: float | None = None
    goal: float | None = None
    unit: str = "s"

    @property
    def ratio(self) -> float | None:
        return None if self.theirs is None else self.ours / self.theirs

    @property
    def meets_goal(self) -> bool | None:
        figure = self.ours if self.ratio is None else self.ratio
        return None if self.goal is None else figure <= self.goal


def seconds(work: Work) -> float:
    start = perf_counter()
    work()
    return perf_counter() - start


def processor_seconds(work: Work) -> float:
    start = process_time()
    work()
    return process_time() - start


def in_turns(
    sides: Mapping[str, Work],
    rounds: int,
    threads: int = 1,
    within: Mapping[str, Callable[[], AbstractContextManager[object]]] | None = None,
) -> dict[str, float]:
    """Each side's seconds a call: the median, over the rounds, of its best call in a turn.

    A side that `within` names takes its turns in such a block.
    """
    blocks = dict.fromkeys(sides, nullcontext) | dict(within or {})
    for name, work in sides.items():
        with blocks[name]():
            work()  # compiles, and fills the caches
    turns: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, work in sides.items():
            if threads > 1:
                sleep(_THREADS_SETTLE)
            with blocks[name]():
                turns[name].append(_turn(work))
    return {name: median(times) for name, times in turns.items()}


def _turn(work: Work) -> float:
    end, best = perf_counter() + _TURN_SECONDS, seconds(work)
    while perf_counter() < end:
        best = min(best, seconds(work))
    return best
