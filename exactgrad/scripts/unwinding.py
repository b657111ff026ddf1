"""Ending a script that catches every exception."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from types import FrameType
from typing import Any, NoReturn

from exactgrad.scripts.hooks import PACKAGE, frames, is_users

_STARTERS = {f"{PACKAGE}.script", f"{PACKAGE}.threads"}


def insist(stop: BaseException) -> NoReturn:
    """Raises `stop` here, and again at each line that the script's running functions come to."""
    sys.settrace(lambda *_: None)
    for frame in takewhile(lambda it: it.f_globals.get("__name__") not in _STARTERS, frames()):
        if is_users(frame.f_code.co_filename):
            frame.f_trace = _Tripwire(frame, stop)
    raise stop


@contextmanager
def tracer_restored() -> Iterator[None]:
    tracer = sys.gettrace()
    try:
        yield
    finally:
        if sys.gettrace() is not tracer:
            sys.settrace(tracer)


class _Tripwire:
    """Python turns tracing off and drops a trace function that raises, so this sets the next."""

    def __init__(self, frame: FrameType, stop: BaseException) -> None:
        self._frame, self._stop, self._has_raised = frame, stop, False

    def __call__(self, frame: FrameType, event: str, arg: Any) -> None:
        if event == "line":
            stop, self._has_raised = self._stop, True
            del self  # or the traceback would keep it
            raise stop

    def __del__(self) -> None:
        if self._has_raised:
            sys.settrace(lambda *_: None)
            self._frame.f_trace = _Tripwire(self._frame, self._stop)
