"""The workers that a cluster has now, and the connection to each.

A worker is checked whenever it joins. Each exchange waits in a thread, and ends in an event.
"""

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from pkgutil import resolve_name
from queue import Empty, SimpleQueue
from threading import Thread
from time import monotonic
from typing import Any, NamedTuple
from uuid import uuid4

from exactgrad.cluster.admission import check_versions
from exactgrad.cluster.jobs import ClusterError, Job, Shared, WorkerInfo, pack


class Event(NamedTuple):
    connection: "Connection"
    answer: Any
    error: BaseException | None


class Connection:
    def __init__(self, client: Any, address: str, name: str, events: SimpleQueue[Event]) -> None:
        self.address, self.name = address, name
        self.member: WorkerInfo | None = None
        self.is_refused = False
        self.is_busy = False
        self._client, self._events = client, events
        self._session_id = uuid4().hex
        self._held: dict[str, Shared] = {}
        self._serve: Any = None
        self._waited_for: Any = None

    def check(self, backends: Sequence[str]) -> None:
        """The event's answer is a WorkerInfo."""
        self._in_background(lambda: self._checked(backends))

    def send(self, job: Job) -> int:
        """Gives the bytes sent. The event's answer is that of `worker.serve`."""
        new = {one.slot: one.packed for one in job.shared if self._held.get(one.slot) is not one}
        self._held.update({one.slot: one for one in job.shared})
        packed, slots = pack((job.function, job.args)), [one.slot for one in job.shared]
        self._in_background(lambda: self._result(self._request("work", packed, slots, new)))
        return len(packed) + sum(map(len, new.values()))

    def forget_shared(self) -> None:
        self._held.clear()

    def leave(self) -> Any:
        """Have the worker free what it holds. Gives the future."""
        return self._request("leave")

    def cancel(self) -> None:
        """Or the scheduler would keep the task for ever, for a worker that has gone."""
        with suppress(Exception):
            self._waited_for.cancel()

    def _checked(self, backends: Sequence[str]) -> WorkerInfo:
        # By name, so that a worker with another exactgrad, or none, unpickles nothing of ours.
        versions = self._submit(resolve_name, "exactgrad.cluster.admission:versions")
        try:
            check_versions(self._result(self._submit(operator.call, versions)))
        except (ImportError, AttributeError) as error:
            raise ClusterError(f"it cannot import exactgrad's cluster code: {error}") from None
        self._serve = self._submit(resolve_name, "exactgrad.cluster.worker:serve")
        answer = self._result(self._request("admit", list(backends)))
        if isinstance(answer, str):
            raise ClusterError(answer)
        return WorkerInfo(self.name, *answer)

    def _request(self, request: str, *args: Any) -> Any:
        return self._submit(operator.call, self._serve, request, self._session_id, *args)

    def _submit(self, function: Callable[..., Any], *args: Any) -> Any:
        key = f"exactgrad-{uuid4().hex}"
        return self._client.submit(function, *args, key=key, workers=[self.address])

    def _result(self, future: Any) -> Any:
        self._waited_for = future
        try:
            return future.result()
        finally:
            self._waited_for = None

    def _in_background(self, exchange: Callable[[], Any]) -> None:
        def run() -> None:
            try:
                self._events.put(Event(self, exchange(), None))
            except BaseException as error:  # Dask's cancellations are no Exception
                self._events.put(Event(self, None, error))

        self.is_busy = True
        Thread(target=run, daemon=True).start()


def reason_for(error: BaseException) -> str:
    kind = "" if isinstance(error, ClusterError) else f"{type(error).__name__}: "
    return f"{kind}{error}".partition("\n")[0]


_POLL_SECONDS = 0.25
_SECONDS_TO_LEAVE = 1


class WorkerRegistry:
    def __init__(
        self,
        client: Any,
        backends: Sequence[str],
        timeout: float,
        notify: Callable[[str], None],
        supervise: Callable[[], None],
    ) -> None:
        """`supervise` is called often, to replace a local worker that has died."""
        self.connections: dict[str, Connection] = {}
        self.refused: dict[str, str] = {}
        self.lost: list[str] = []
        self._client, self._backends, self._timeout = client, backends, timeout
        self._notify, self._supervise = notify, supervise
        self._events: SimpleQueue[Event] = SimpleQueue()
        self._next_poll = 0.0
        self._last_usable = monotonic()

    @property
    def members(self) -> list[Connection]:
        return [connection for connection in self.connections.values() if connection.member]

    def wait_for_workers(self, expected: int) -> None:
        """Wait for so many verdicts, and for those on all who are here; not long, if one passed."""
        deadline = monotonic() + self._timeout
        while True:
            self.next_event()
            verdicts = len(self.members) + len(self.refused)
            if verdicts >= max(expected, len(self.connections)):
                break
            if self.members and monotonic() > deadline:
                break
        if not self.members:
            raise ClusterError("every worker was refused")

    def next_event(self) -> Event | None:
        """The end of a member's job, if one comes soon."""
        if monotonic() >= self._next_poll:
            self._poll()
        try:
            event = self._events.get(timeout=_POLL_SECONDS)
        except Empty:
            return None
        connection = event.connection
        connection.is_busy = False
        if event.error is not None:
            self._poll()  # so that a worker which has only died is not refused
        if not self.has(connection):
            return None
        if connection.member:
            return event
        if event.error is None:
            connection.member = event.answer
            self.refused.pop(connection.name, None)
        else:
            connection.is_refused, self.refused[connection.name] = True, reason_for(event.error)
            self._notify(f"worker {connection.name} is refused: {self.refused[connection.name]}")
        return None

    def has(self, connection: Connection) -> bool:
        return self.connections.get(connection.address) is connection

    def drop(self, connection: Connection) -> None:
        """If it is still there, it will be checked afresh."""
        del self.connections[connection.address]
        connection.cancel()
        if connection.member:
            self.lost.append(connection.name)
            self._notify(
                f"worker {connection.name} was lost; what it had not finished is done again"
            )

    def release(self) -> None:
        with suppress(Exception):
            for future in [
                connection.leave() for connection in self.members if not connection.is_busy
            ]:
                future.result(_SECONDS_TO_LEAVE)

    def _poll(self) -> None:
        self._supervise()
        present = self._present()
        for connection in [
            connection
            for connection in self.connections.values()
            if connection.address not in present
        ]:
            self.drop(connection)
        for address in sorted(present.keys() - self.connections.keys()):
            self.connections[address] = Connection(
                self._client, address, present[address], self._events
            )
            self.connections[address].check(self._backends)
        now = monotonic()
        self._next_poll = now + _POLL_SECONDS
        if not all(connection.is_refused for connection in self.connections.values()):
            self._last_usable = now
        elif now > self._last_usable + self._timeout:
            which = "no worker that passes the checks" if self.refused else "no workers"
            raise ClusterError(f"the cluster has had {which} for {self._timeout:g} s")

    def _present(self) -> dict[str, str]:
        """Each worker's name, by address."""
        client = self._client
        try:
            if client.status != "running":
                raise ConnectionError
            addresses = client.sync(client.scheduler.ncores, callback_timeout=self._timeout)
            if addresses.keys() <= self.connections.keys():
                return {address: self.connections[address].name for address in addresses}
            facts = client.sync(client.scheduler.identity, callback_timeout=self._timeout)
        except (OSError, RuntimeError, AttributeError):
            raise ClusterError("the scheduler no longer answers") from None
        return {address: str(worker["name"]) for address, worker in facts["workers"].items()}
