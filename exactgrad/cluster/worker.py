"""The worker's side. Jobs and answers travel as bytes, so a scheduler needs no exactgrad."""

import pickle
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from exactgrad.backends.machine import machine_facts
from exactgrad.backends.selection import default_backend_name, use_backend
from exactgrad.cluster.admission import self_test
from exactgrad.cluster.jobs import pack
from exactgrad.errors import ExactGradError

# A command that is killed never says goodbye, so the oldest session is dropped for a new one.
_MAX_SESSIONS = 4


class _Session(NamedTuple):
    backend: str
    held: dict[str, Any]


_sessions: dict[str, _Session] = {}


def serve(request: str, session_id: str, *args: Any) -> Any:
    return _REQUESTS[request](session_id, *args)


def _admit(session_id: str, backends: Sequence[str]) -> tuple[str, dict[str, str]] | str:
    """The backend and the machine's facts, or the reason for a refusal."""
    try:
        backends = backends or [default_backend_name()]
        self_test(backends)
    except ExactGradError as error:
        return str(error)
    _sessions[session_id] = _Session(backends[0], {})
    for old in list(_sessions)[:-_MAX_SESSIONS]:
        _sessions.pop(old, None)
    return backends[0], machine_facts(backends)


def _work(session_id: str, job: Any, slots: Sequence[str], new: Mapping[str, Any]) -> Any:
    """None from a process that was never admitted, as after a restart at the same address."""
    if (session := _sessions.get(session_id)) is None:
        return None
    try:
        with use_backend(session.backend):
            for slot, packed in new.items():
                session.held.pop(slot, None)
                session.held[slot] = pickle.loads(packed)()
            function, args = pickle.loads(job)
            return pack(function(*(session.held[slot] for slot in slots), *args))
    except ExactGradError as error:
        return pack(error)


def _leave(session_id: str) -> None:
    _sessions.pop(session_id, None)


_REQUESTS: dict[str, Any] = {"admit": _admit, "work": _work, "leave": _leave}
