"""The first operation at which two traces differ, and the likely kind of cause."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from exactgrad.traces.format import FINISHED, INPUT_BITS, Site, Trace

DATA, RANDOM, SEQUENCE, RESULT = "data", "random", "sequence", "result"
_ROW = np.dtype([("step", np.int64), ("site", np.int64), ("number", np.int64), ("word", np.uint32)])


class Operation(NamedTuple):
    step: int
    site: Site
    first_seen: int  # the step at which the site first ran
    word: int


class Divergence(NamedTuple):
    cause: str
    agreeing: int  # operations of A before it
    a: Operation | None  # None if that run has ended
    b: Operation | None

    @property
    def operation(self) -> Operation:
        """Of two that are not alike, the one that is newer to its run: it was likely put in."""
        return max(filter(None, (self.a, self.b)), key=lambda operation: operation.first_seen)


def is_finished(trace: Trace) -> bool:
    return trace.end is not None and trace.end.ending == FINISHED


def find_divergence(a: Trace, b: Trace) -> Divergence | None:
    """Readings count last: one that a clock triggers would hide where the arithmetic parts."""
    return _first(a, b, with_readings=False) or _first(a, b, with_readings=True)


def _first(a: Trace, b: Trace, with_readings: bool) -> Divergence | None:
    """Only as far as both go, unless the shorter is of a script that ran to its end."""
    limits = [trace.steps for trace in (a, b) if trace.end and not is_finished(trace)]
    streams = [_rows(trace, min(limits, default=None), with_readings) for trace in (a, b)]
    x = y = nothing = np.zeros(0, _ROW)
    while True:
        x, y = (r if len(r) else next(s, nothing) for r, s in zip((x, y), streams, strict=True))
        if not (count := min(len(x), len(y))):
            break
        if (found := np.flatnonzero((x["word"][:count] ^ y["word"][:count]) >> INPUT_BITS)).size:
            ours, theirs = _operation(a, x[found[0] :]), _operation(b, y[found[0] :])
            return Divergence(_cause(ours, theirs), int(x["number"][found[0]]), ours, theirs)
        x, y = x[count:], y[count:]
    if (len(x) and is_finished(b)) or (len(y) and is_finished(a)):
        agreeing = int(x["number"][0]) if len(x) else a.operation_count
        return Divergence(SEQUENCE, agreeing, _operation(a, x), _operation(b, y))
    return None


def _rows(trace: Trace, last_step: int | None, with_readings: bool) -> Iterator[NDArray[Any]]:
    ahead = np.array([site.ahead for site in trace.sites], np.int64)
    is_wanted = np.array([with_readings or not site.is_reading for site in trace.sites], bool)
    start = 0
    for step, _, sites, words in trace.operations():
        rows = np.empty(len(words), _ROW)
        rows["step"], rows["site"], rows["word"] = step + ahead[sites], sites, words
        rows["number"], start = np.arange(start, start + len(rows)), start + len(rows)
        rows = rows[is_wanted[sites]]
        if len(rows := rows[rows["step"] <= last_step] if last_step else rows):
            yield rows


def _operation(trace: Trace, rows: NDArray[Any]) -> Operation | None:
    if not len(rows):
        return None
    step, site, _, word = rows[0].item()
    return Operation(step, trace.sites[site], trace.first_seen[site], word)


def _cause(a: Operation | None, b: Operation | None) -> str:
    if not (a and b and a.site.operation == b.site.operation and a.site.phase == b.site.phase):
        return SEQUENCE
    if not (a.word ^ b.word) % (1 << INPUT_BITS):
        return RESULT
    if a.first_seen != b.first_seen:
        return SEQUENCE
    return RANDOM if a.site.is_random else DATA
