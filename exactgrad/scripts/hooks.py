"""Stepping in front of another library's function, and finding out who called it."""

import os
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial, wraps
from traceback import walk_tb
from types import FrameType
from typing import Any

import exactgrad

PACKAGE = __name__.rpartition(".")[0]
# Whatever lies further out on the stack started the script, and is no part of it.
_STARTER = os.path.join(os.path.dirname(__file__), "script.py")
_LIBRARIES = tuple(
    os.path.join(folder, "") for folder in (*exactgrad.__path__, sysconfig.get_path("stdlib"))
)

# Looked up at each call: a package that imported a function during one run keeps it for the next.
_wrappers: dict[tuple[Any, str], list[Callable[..., Any]]] = {}
_listeners: dict[str, list[Callable[[str, tuple[Any, ...]], None]]] = {}


@contextmanager
def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """In every thread, `owner.name(...)` becomes `wrapper(original, ...)`."""
    original, wrappers = getattr(owner, name), _wrappers.setdefault((owner, name), [])

    @wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        call = original
        for outer in wrappers:
            call = partial(outer, call)
        return call(*args, **kwargs)

    with ExitStack() as undo:
        if not wrappers:
            if name in vars(owner):
                undo.callback(setattr, owner, name, original)
            else:
                undo.callback(delattr, owner, name)
            setattr(owner, name, replacement)
        wrappers.append(wrapper)
        undo.callback(wrappers.remove, wrapper)
        yield


@contextmanager
def listening(listener: Callable[[str, tuple[Any, ...]], None], *events: str) -> Iterator[None]:
    """To Python's audit events, which tell of imports and new programs however they are spelled."""
    _add_audit_hook()
    with ExitStack() as undo:
        for event in events:
            _listeners.setdefault(event, []).append(listener)
            undo.callback(_listeners[event].remove, listener)
        yield


@cache
def _add_audit_hook() -> None:
    """Once, because a hook cannot be removed."""

    def tell(event: str, args: tuple[Any, ...]) -> None:
        if event in _listeners:  # every `id()` is an event
            for listener in _listeners[event]:
                listener(event, args)

    sys.addaudithook(tell)


def frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    """From this one outwards; by default from the caller's."""
    frame = frame or sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def caller(*skipped: str) -> str:
    """The name of the innermost module on the stack, but for this package and those `skipped`."""
    for frame in frames():
        if not is_within(name := str(frame.f_globals.get("__name__")), PACKAGE, *skipped):
            return name
    return ""


@cache
def is_within(module: str, *packages: str) -> bool:
    return any(module == package or module.startswith(f"{package}.") for package in packages)


def user_line() -> str | None:
    """FILE:LINE of the innermost frame outside Python, installed packages and exactgrad."""
    frame = user_frame(sys._getframe(1))
    return frame and f"{frame.f_code.co_filename}:{frame.f_lineno}"


def user_frame(frame: FrameType | None) -> FrameType | None:
    while frame and (file := frame.f_code.co_filename) != _STARTER:  # `frames` is slower
        if is_users(file):
            return frame
        frame = frame.f_back
    return None


def line_of(error: BaseException) -> str | None:
    """Like `user_line`, where the error was raised."""
    places = [(frame.f_code.co_filename, line) for frame, line in walk_tb(error.__traceback__)]
    return next((f"{file}:{line}" for file, line in reversed(places) if is_users(file)), None)


@cache
def is_users(file: str) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
    pytorch = (os.path.join(path, "") for path in getattr(sys.modules.get("torch"), "__path__", ()))
    others = (*_LIBRARIES, *pytorch, "<frozen", "<eval_with_key")
    return not (is_installed or file.startswith(others))


def is_users_module(name: str) -> bool:
    return is_users(getattr(sys.modules.get(name), "__file__", None) or "<frozen>")


def short_line(line: str | None) -> str | None:
    """FILE:LINE, from the current folder if the file is in it."""
    return line and line.removeprefix(os.path.join(os.getcwd(), ""))
