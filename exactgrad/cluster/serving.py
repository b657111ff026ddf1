"""The worker's side. Jobs and answers travel as bytes, so a scheduler needs no exactgrad."""

import pickle
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from exactgrad.backends.machine import machine_facts
from exactgrad.backends.selection import default_backend_name, use_backend
from exactgrad.cluster.admission import self_test
from exactgrad.cluster.jobs import pack
from exactgrad.errors import ExactGradError

# A command that is killed never says goodbye, so the oldest seat is given up for a new one.
_MAX_SEATS = 4


class _Seat(NamedTuple):
    backend: str
    held: dict[str, Any]


_seats: dict[str, _Seat] = {}


def serve(request: str, ticket: str, *args: Any) -> Any:
    return _REQUESTS[request](ticket, *args)


def _admit(ticket: str, backends: Sequence[str]) -> tuple[str, dict[str, str]] | str:
    """The backend and the machine's facts, or the reason for a refusal."""
    try:
        backends = backends or [default_backend_name()]
        self_test(backends)
    except ExactGradError as error:
        return str(error)
    _seats[ticket] = _Seat(backends[0], {})
    for old in list(_seats)[:-_MAX_SEATS]:
        _seats.pop(old, None)
    return backends[0], machine_facts(backends)


def _work(ticket: str, job: Any, slots: Sequence[str], new: Mapping[str, Any]) -> Any:
    """None from a process that was never admitted, as after a restart at the same address."""
    if (seat := _seats.get(ticket)) is None:
        return None
    try:
        with use_backend(seat.backend):
            for slot, packed in new.items():
                seat.held.pop(slot, None)
                seat.held[slot] = pickle.loads(packed)()
            function, args = pickle.loads(job)
            return pack(function(*(seat.held[slot] for slot in slots), *args))
    except ExactGradError as error:
        return pack(error)


def _leave(ticket: str) -> None:
    _seats.pop(ticket, None)


_REQUESTS: dict[str, Any] = {"admit": _admit, "work": _work, "leave": _leave}
