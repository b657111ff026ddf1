"""What a cluster is asked to do, and what it answers."""

import pickle
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from exactgrad.errors import ExactGradError


def pack(value: Any) -> Any:
    """A pickle, as an array of bytes: Dask copies those less often than `bytes`."""
    return np.frombuffer(pickle.dumps(value), np.uint8)


class ClusterError(ExactGradError, RuntimeError):
    """A cluster that cannot be reached, or has no worker fit for the work."""


class Shared:
    """An argument of many jobs. It goes to each worker once, and is `build(*args)` there.

    A worker holds one value a slot, so a step's weights take the place of the last step's.
    """

    def __init__(self, slot: str, build: Callable[..., Any], *args: Any) -> None:
        self.slot = slot
        self._call = partial(build, *args)

    @cached_property
    def packed(self) -> Any:
        return pack(self._call)


class Job(NamedTuple):
    """`function(*shared, *args)`, on the worker's backend. It may be run more than once."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    shared: tuple[Shared, ...] = ()


class WorkerInfo(NamedTuple):
    """A worker that has passed its checks."""

    name: str
    backend: str
    machine: Mapping[str, str]


class JobResult(NamedTuple):
    value: Any
    worker: WorkerInfo
