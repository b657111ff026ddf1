"""Starts or joins a cluster, hands jobs to free workers, and gives the results in order."""

import logging
import pickle
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from tempfile import TemporaryDirectory
from threading import Thread
from typing import Any

from exactgrad.cluster.jobs import ClusterError, Job, JobResult
from exactgrad.cluster.local import LOOPBACK, NO_PAGES, LocalWorkers, shares_of_cores
from exactgrad.cluster.registry import Connection, Event, WorkerRegistry, reason_for
from exactgrad.errors import ArgumentError, ExactGradError
from exactgrad.io.packages import importing

_SECONDS_TO_CLOSE = 2


@contextmanager
def open_cluster(
    where: int | str,
    backends: Sequence[str] = (),
    *,
    threads: int | None = None,
    timeout: float = 30,
    notify: Callable[[str], None] = lambda line: None,
) -> Iterator["Cluster"]:
    """`where` is a number of local workers, each with `threads`, or a scheduler's address.

    Every worker must pass on all of `backends`, and works on the first; with none, on its own.
    """
    with ExitStack() as stack:
        stack.enter_context(_quiet_dask(timeout))
        if isinstance(where, str):
            client = _joined(stack, where, timeout)
            registry = WorkerRegistry(client, backends, timeout, notify, supervise=lambda: None)
            stack.callback(registry.release)
            registry.wait_for_workers(expected=1)
        else:
            scheduler, folder = _local_scheduler(stack)
            client = _joined(stack, scheduler, timeout)
            workers = LocalWorkers(scheduler, folder)
            stack.callback(workers.stop)
            workers.start([threads] * where if threads else shares_of_cores(where))
            registry = WorkerRegistry(client, backends, timeout, notify, workers.supervise)
            registry.wait_for_workers(expected=where)
        yield Cluster(registry)


@contextmanager
def _quiet_dask(timeout: float) -> Iterator[None]:
    advice = "a cluster needs: pip install 'exactgrad[cluster]'"
    with importing("dask", "distributed", advice=advice):
        import dask
        import distributed  # noqa: F401
    settings = {
        "distributed.comm.timeouts.connect": timeout,
        "distributed.worker.profile.enabled": False,
    }
    before = logging.root.manager.disable
    logging.disable()
    try:
        with dask.config.set(settings), warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="distributed|dask|tornado|contextlib")
            yield
    finally:
        logging.disable(before)


def _local_scheduler(stack: ExitStack) -> tuple[str, str]:
    """Its address, and the scratch folder."""
    import dask
    from distributed import LocalCluster

    folder = stack.enter_context(TemporaryDirectory(prefix="exactgrad-cluster-"))
    stack.enter_context(dask.config.set(NO_PAGES | {"temporary-directory": folder}))
    cluster = LocalCluster(
        n_workers=0,
        host=LOOPBACK,
        protocol="tcp",
        dashboard_address=f"{LOOPBACK}:0",
        scheduler_kwargs={"dashboard": False},
    )
    stack.callback(_close, cluster)
    return cluster.scheduler_address, folder


def _joined(stack: ExitStack, address: str, timeout: float) -> Any:
    from distributed import Client

    full_address, connected = _checked(address), Future[Any]()

    def connect() -> None:
        try:
            connected.set_result(Client(full_address, timeout=timeout, set_as_default=False))
        except Exception as error:
            connected.set_exception(error)

    # Dask's timeout leaves out the handshake, in which a silent listener would hold it for ever.
    Thread(target=connect, daemon=True).start()
    try:
        client = connected.result(timeout)
    except OSError:
        raise ClusterError(f"no Dask scheduler answered at {address} in {timeout:g} s") from None
    except Exception as error:  # from whatever else listens there, or from settings for TLS
        reason = str(error).partition("\n")[0]
        raise ClusterError(f"cannot join the scheduler at {address}: {reason}") from None
    stack.callback(_close, client)
    return client


def _checked(address: str) -> str:
    scheme, _, place = address.strip().rstrip("/").rpartition("://")
    host, _, port = place.rpartition(":")
    is_port = port.isdecimal() and len(port) < 6 and 0 < int(port) < 65_536
    if scheme.lower() not in ("", "tcp", "tls") or not host or not is_port:
        raise ArgumentError(f"a scheduler's address is like tcp://HOST:8786, not {address!r}")
    return f"{scheme.lower() or 'tcp'}://{place}"


def _close(resource: Any) -> None:
    with suppress(Exception):  # the work is done, or has an error of its own to report
        resource.close(timeout=_SECONDS_TO_CLOSE)


_MAX_LOSSES = 3


class Cluster:
    def __init__(self, registry: WorkerRegistry) -> None:
        self.registry = registry
        self.bytes_sent = self.bytes_received = 0
        self._jobs_done: Counter[tuple[str, str]] = Counter()

    @property
    def backends(self) -> set[str]:
        return {
            connection.member.backend
            for connection in self.registry.connections.values()
            if connection.member
        }

    def map(self, jobs: Iterable[Job], ahead: int = 64) -> Iterator[JobResult]:
        """An error is raised in its job's turn. Each worker may be `ahead` jobs past that turn."""
        coming, turn = enumerate(jobs), 0
        unanswered: dict[int, Job] = {}
        answers: dict[int, JobResult] = {}
        running: dict[Connection, int] = {}
        losses: Counter[int] = Counter()
        while True:
            for connection in [
                connection for connection in running if not self.registry.has(connection)
            ]:
                losses[number := running.pop(connection)] += 1
                if losses[number] == _MAX_LOSSES:
                    raise ClusterError(
                        f"{_MAX_LOSSES} workers were lost on the same job; is memory short?"
                    )
            members = self.registry.members
            idle = [connection for connection in members if not connection.is_busy]
            while (
                len(unanswered) < len(running) + max(len(idle), 1)
                and len(unanswered) + len(answers) < ahead * max(len(members), 1)
                and (numbered := next(coming, None))
            ):
                unanswered[numbered[0]] = numbered[1]
            waiting = sorted(unanswered.keys() - running.values())
            for connection, number in zip(idle, waiting, strict=False):
                self.bytes_sent += connection.send(unanswered[number])
                running[connection] = number
            if turn in answers:
                yield self._delivered(answers.pop(turn))
                turn += 1
            elif not unanswered:
                return
            elif event := self.registry.next_event():
                done = self._read(event)
                # Else it is the answer to a call of `map` that was given up.
                if done and event.connection in running:
                    answers[number := running.pop(event.connection)] = done
                    del unanswered[number]

    def report(self) -> dict[str, Any]:
        """Who did the work, as plain data."""
        return {
            "workers": [
                {"name": name, "backend": backend, "jobs": count}
                for (name, backend), count in sorted(self._jobs_done.items())
            ],
            "refused": dict(self.registry.refused),
            "lost": list(self.registry.lost),
            "bytes_sent": self.bytes_sent,
            "bytes_received": self.bytes_received,
        }

    def _read(self, event: Event) -> JobResult | None:
        connection, answer, error = event
        assert connection.member is not None
        if error is None and answer is not None:
            self.bytes_received += len(answer)
            value = pickle.loads(answer)
        elif error is None or type(error).__name__ == "KilledWorker":
            self.registry.drop(connection)
            return None
        else:
            value = ClusterError(reason_for(error))
        if isinstance(value, ExactGradError):
            connection.forget_shared()
        return JobResult(value, connection.member)

    def _delivered(self, done: JobResult) -> JobResult:
        if isinstance(done.value, ExactGradError):
            raise ClusterError(f"on worker {done.worker.name}: {done.value}") from done.value
        self._jobs_done[done.worker.name, done.worker.backend] += 1
        return done
