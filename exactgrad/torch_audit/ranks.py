"""The ranks of a PyTorch script: those that it spawns, and those that `--nproc` starts."""

import multiprocessing
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from exactgrad.backends.threads import get_num_threads, set_num_threads
from exactgrad.goldens.chain import ChainObserver, Seen
from exactgrad.goldens.golden import KINDS, LOSS, OUTPUTS
from exactgrad.goldens.runs import Computed, Named, OnStep
from exactgrad.observers import observers
from exactgrad.scripts.hooks import wrapped
from exactgrad.scripts.ranks import Failure, Link, Ranks
from exactgrad.scripts.script import Script
from exactgrad.scripts.watch import Watch

_spawn = import_module("torch.multiprocessing.spawn")  # the package has a function of that name

_LOOPBACK = "127.0.0.1"
_OWN, _ERRORS, _NOWHERE = "own", "errors", "nowhere"
# Called on a backend and not on a group, these pass the dispatcher by.
_UNSEEN = """
    allreduce allreduce_coalesced reduce reduce_scatter _reduce_scatter_base recv_anysource
"""


class _Settings(NamedTuple):
    """What a rank takes from its parent."""

    ranks: int
    keeps_events: bool
    threads: int
    outputs: tuple[str, str]  # where the parent's `sys.stdout` and `sys.stderr` lead


class _Starting(threading.local):
    rank = 0


class Spawns:
    """One for each process. `divert` sends its steps elsewhere, and `flush` reports those due."""

    def __init__(
        self,
        watch: Watch,
        on_step: OnStep,
        flush: Callable[[], None],
        divert: Callable[[OnStep, ChainObserver], None],
    ) -> None:
        self.starting = _Starting()
        self.watch, self._on_step, self._flush, self._divert = watch, on_step, flush, divert
        self._observers = [it for it in observers() if isinstance(it, ChainObserver)]
        self._spawned: dict[Any, Ranks] = {}  # by PyTorch's context
        self._count = 1  # of the ranks that this process is among
        self._closing = ExitStack()

    @contextmanager
    def following(self) -> Iterator[None]:
        with ExitStack() as hooks:
            _following.append(self)
            hooks.callback(_following.pop)
            hooks.enter_context(self._closing)
            for owner in (_spawn, torch.multiprocessing) if self.watch.follows else ():
                hooks.enter_context(wrapped(owner, "start_processes", self._start_all))
            hooks.enter_context(wrapped(_spawn.ProcessContext, "join", self._join))
            for name in _UNSEEN.split() if dist.is_available() else ():
                hooks.enter_context(wrapped(dist.ProcessGroupGloo, name, self._unseen))
            try:
                yield
            except Failure as failure:
                raise failure.error from None

    def finish(self) -> None:
        if not all(ranks.join(0) for ranks in self._spawned.values()):
            self.watch.coverage.gap("the script ends without waiting for its ranks", "")

    def communicating(self, group: Any) -> None:
        if max(group.size(), dist.get_world_size() if dist.is_initialized() else 0) > self._count:
            self.watch.coverage.gap(
                "some ranks are not pinned: torch.multiprocessing.spawn or --nproc must start all"
            )

    def serve(self, link: Link, settings: _Settings, main: Callable[[], dict[str, Any]]) -> None:
        """Makes this process a rank."""
        observer = ChainObserver(lambda record: True, settings.keeps_events)
        self._divert(lambda step: link.step((step.tensors, observer.export(step))), observer)
        self._count, self._spawned = settings.ranks, {}
        set_num_threads(settings.threads)
        torch.set_num_threads(1)  # a fork would wait for ever for its parent's OpenMP threads
        for descriptor, name in enumerate(settings.outputs, 1):
            if name != _OWN:
                os.dup2(2 if name == _ERRORS else os.open(os.devnull, os.O_WRONLY), descriptor)
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
        link.serve(self.watch, main)

    def _start_all(
        self,
        start_processes: Callable[..., Any],
        fn: Any,
        args: Any = (),
        nprocs: int = 1,
        join: bool = True,
        daemon: bool = False,
        start_method: str = "spawn",
    ) -> Any:
        if self.watch.coverage.is_child:
            return start_processes(fn, args, nprocs, join, daemon, start_method)
        self._flush()
        ranks = Ranks(self.watch, self._merge)
        self._closing.callback(ranks.close)
        keeps_events = any(observer.keeps_events for observer in self._observers)
        settings = _Settings(nprocs, keeps_events, max(get_num_threads() // nprocs, 1), _outputs())

        def start_one(start: Callable[..., None], process: Any) -> None:
            if getattr(process, "_target", None) is not _spawn._wrap or process._args[0] is not fn:
                return start(process)
            _, self.starting.rank, *rest = process._args
            with ranks.starting(self.starting.rank, process) as link:
                process._args = partial(_run_rank, link, settings, fn), self.starting.rank, *rest
                start(process)
            self.starting.rank = 0
            return None

        with wrapped(BaseProcess, "start", start_one):
            context = start_processes(fn, args, nprocs, False, daemon, start_method)
        self._spawned[context] = ranks
        ranks.listen(daemon)
        while join and not context.join():
            pass
        return None if join else context

    def _join(
        self, join: Callable[..., bool], context: Any, timeout: Any = None, *args: Any, **kw: Any
    ) -> bool:
        if (ranks := self._spawned.get(context)) and not ranks.join(timeout):
            return False
        return join(context, timeout, *args, **kw)

    def _merge(self, reports: dict[int, tuple[list[Named], Seen]]) -> None:
        """Rank 0's tensors keep their names, and its loss is the step's."""
        merged: list[Named] = []
        for rank, (tensors, seen) in reports.items():
            prefix = f"rank{rank}/" if rank else ""
            for kind, name, array in tensors:
                merged.append(
                    Named(OUTPUTS if rank and kind == LOSS else kind, prefix + name, array)
                )
            for observer in self._observers:
                observer.absorb(seen, prefix)
        merged.sort(key=lambda tensor: KINDS.index(tensor.kind))
        self._on_step(Computed(merged, is_late=True))
        for observer in self._observers:
            observer.unwind_if_stopped()

    def _unseen(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.watch.coverage.gap("a collective is called on gloo itself, where it is not exact")
        return call(*args, **kwargs)


_following: list[Spawns] = []


def _outputs() -> tuple[str, str]:
    """A replay is silent, and under `--json` a script prints to the standard error."""
    name = getattr(sys.stdout, "name", "")
    if name == os.devnull:
        return _NOWHERE, _NOWHERE
    return _ERRORS if name == "<stderr>" else _OWN, _OWN


def _run_rank(link: Link, settings: _Settings, fn: Any, rank: int, *args: Any) -> None:
    def main() -> dict[str, Any]:
        names = None
        try:
            names = fn(rank, *args)
        except SystemExit as end:
            if end.code:
                raise
        return names if fn is _run_script and names else vars(sys.modules["__main__"])

    _following[-1].serve(link, settings, main)


class Launched(Script):
    """A script that runs as `torchrun --standalone --nproc-per-node N` would run it."""

    def __init__(self, script: Script, count: int) -> None:
        vars(self).update(vars(script))
        self._script, self._count = script, count

    def execute(self, names: dict[str, Any]) -> None:
        del names["__file__"]  # or each rank would first import the script
        # Given only a port, the store would listen on every interface.
        listener = socket.create_server((_LOOPBACK, 0))
        port = listener.getsockname()[1]
        store = dist.TCPStore(_LOOPBACK, port, is_master=True, master_listen_fd=listener.detach())
        torch.multiprocessing.spawn(_run_script, (self._script, self._count, port), self._count)
        del store


def _run_script(rank: int, script: Script, count: int, port: int) -> dict[str, Any]:
    variables = {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), count),
        "GROUP_RANK": 0,
        "GROUP_WORLD_SIZE": 1,
        "ROLE_NAME": "default",
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
    }
    os.environ.update({name: str(value) for name, value in variables.items()})
    multiprocessing.set_start_method(None, force=True)  # as in a new interpreter
    return script.run_in_rank(_following[-1].watch)
