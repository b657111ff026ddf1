"""Which stream of random numbers is in force."""

from contextlib import AbstractContextManager
from contextvars import ContextVar

from exactgrad.errors import ArgumentError
from exactgrad.scopes import setting

STREAMS = ("exactgrad", "pytorch")

_stream = ContextVar("random stream", default=STREAMS[0])


def use_stream(name: str | None) -> AbstractContextManager[None]:
    """None keeps the one in force."""
    if name is not None and name not in STREAMS:
        raise ArgumentError(f"random is 'exactgrad' or 'pytorch', not {name!r:.40}")
    return setting(_stream, name or _stream.get())


def follows_pytorch() -> bool:
    return _stream.get() == "pytorch"
