"""A script's ending: the tensors that it reads, saves or still holds after its last step."""

import gc
import hashlib
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import product
from types import CellType, FrameType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from exactgrad.scripts.coverage import Coverage
from exactgrad.scripts.hooks import PACKAGE, frames, is_users, is_users_module, user_line

# All but the held count in their order. Only the main thread's have one.
RETURNED, READ, SAVED, HELD = "returned", "read", "saved", "held"
EVALUATED = "evaluated"  # read in an evaluation that a step follows
VALUE_KINDS = (EVALUATED, RETURNED, READ, SAVED, HELD)
MAX_VALUES = 10_000  # of each kind; the rest share one digest
_MAX_EXPORTS = 1000

_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})
_HOLDERS = (SimpleNamespace, CellType, MethodType, partial)  # of Python's own types


class Value(NamedTuple):
    kind: str
    dtype: str
    shape: tuple[int, ...]
    digest: str
    number: str = ""  # if it has one element; only for messages, like the line
    line: str | None = None
    model: str = ""  # of a weight that is held, like its names; a tied one has several
    names: tuple[str, ...] = ()
    rank: int | None = None

    def describe(self) -> str:
        what = self.number or f"a {self.dtype} tensor of shape {self.shape}"
        what = f"{what} as {self.names[0]}" if self.names else what
        return what if self.rank is None else f"{what} on rank {self.rank}"


def value_of(kind: str, dtype: str, array: NDArray[Any]) -> Value:
    """`array` holds the tensor's values exactly, perhaps in a wider type."""
    if array.dtype.kind == "f" and (nans := np.isnan(array)).any():
        array = np.where(nans, array.dtype.type("nan"), array)
    hasher = hashlib.sha256(f"{dtype} {list(array.shape)}\n".encode())
    hasher.update(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).data)
    number = repr(array.item()) if array.size == 1 else ""
    return Value(kind, dtype, array.shape, hasher.hexdigest(), number)


class Ending:
    """It begins at the last step that an optimizer's update follows; with none, at the last step.

    So a gradient that is only looked at, as for a saliency map, does not hide what came before it.
    """

    def __init__(self) -> None:
        self._earlier, self._latest = _Stretch(), _Stretch()  # before the latest step, and since
        self._has_updates = False
        self.is_evaluating = False
        # No later step forgets these:
        self._of_ranks: list[Value] = []
        self._evaluated = _Capped()
        self._thread = threading.get_ident()
        # The modules that call the user's code.
        self.starters = {f"{PACKAGE}.{name}" for name in ("script", "threads", "ranks")}

    def restart(self) -> None:
        self.is_evaluating = False
        for value in self._latest.evaluated.values:
            self._evaluated.add(value)
        if self._has_updates:
            self._earlier.extend(self._latest)
        self._latest = _Stretch()
        # A frame that is held keeps its variables when its function returns.
        stacks = [*frames(), *frames(sys._current_frames().get(self._thread))]
        self._latest.frames = [frame for frame in stacks if _is_scripts(frame, self.starters)]

    def updated(self) -> None:
        self._earlier, self._has_updates = _Stretch(), True

    def add(self, value: Value, address: int = 0) -> None:
        """Held at two addresses, it counts twice: a copy of the weights may stop being one."""
        if value.kind == HELD or threading.get_ident() != self._thread:
            self._latest.held.add((value._replace(kind=HELD), address))
        else:
            self._latest.ordered[value.kind].add(value := value._replace(line=user_line()))
            if self.is_evaluating and value.kind == READ:
                self._latest.evaluated.add(value._replace(kind=EVALUATED))

    def add_ranks(self, values: list[Value]) -> None:
        """Only the latest ranks' weights are those that the run ends with, and keep their names."""
        if values:
            self._of_ranks = [x._replace(model="", names=()) for x in self._of_ranks] + values

    def values(self) -> list[Value]:
        whole, held = _Stretch(), _Capped()
        whole.extend(self._earlier)
        whole.extend(self._latest)
        for value, _ in sorted(whole.held):
            held.add(value)
        own = (value for kind in (*whole.ordered.values(), held) for value in kind.values)
        return [*self._of_ranks, *self._evaluated.values, *own]

    def objects(self, names: dict[str, Any], is_opaque: Callable[[Any], bool]) -> Iterator[Any]:
        """Whatever the script's variables lead to, and those of the functions that took a step."""
        stacks = [*self._earlier.frames, *self._latest.frames]
        waiting: list[Any] = [names, *(dict(frame.f_locals) for frame in stacks)]
        self._earlier.frames, self._latest.frames, seen = [], [], {}
        while waiting:
            if id(it := waiting.pop()) not in seen:
                seen[id(it)] = it
                yield it
                if not is_opaque(it):
                    waiting += [part for part in _parts(it) if type(part) not in _PLAIN]


class _Stretch:
    """What a script has read and saved since a step, and the functions that ran at that step."""

    def __init__(self) -> None:
        self.ordered = {kind: _Capped() for kind in (RETURNED, READ, SAVED)}
        self.evaluated = _Capped()
        self.held: set[tuple[Value, int]] = set()
        self.frames: list[FrameType] = []

    def extend(self, later: "_Stretch") -> None:
        for kind, capped in later.ordered.items():
            for value in capped.values:
                self.ordered[kind].add(value)
        self.held.update(later.held)
        self.frames = self.frames or later.frames


def _is_scripts(frame: FrameType, starters: set[str]) -> bool:
    """Not one of the program that started the script."""
    if not is_users(frame.f_code.co_filename):
        return False
    outer = {each.f_globals.get("__name__") for each in frames(frame)}
    return not outer.isdisjoint(starters)


def _parts(it: Any) -> Iterable[Any]:
    kind = type(it)
    if issubclass(kind, dict):
        return list(dict.values(it))
    if issubclass(kind, list | tuple | set | frozenset | deque):
        return list(it)
    if issubclass(kind, ModuleType):
        return [vars(it)] if is_users(vars(it).get("__file__") or "<frozen>") else []
    if issubclass(kind, type):
        return list(vars(it).values()) if is_users_module(str(it.__module__)) else []
    if kind is FunctionType:
        is_own = is_users(it.__code__.co_filename)
        return [it.__closure__, it.__defaults__, it.__kwdefaults__, vars(it)] if is_own else []
    is_pythons = str(kind.__module__).partition(".")[0] in sys.stdlib_module_names
    if is_pythons:  # any other, such as a queue, holds what it does by luck
        return gc.get_referents(it) if kind in _HOLDERS else []
    slots = gc.get_referents(it) if hasattr(kind, "__slots__") else []
    return [*slots, vars(it)] if kind.__dictoffset__ else slots


class _Capped:
    def __init__(self) -> None:
        self.values: list[Value] = []

    def add(self, value: Value) -> None:
        if len(self.values) > MAX_VALUES:
            both = bytes.fromhex(self.values.pop().digest + value.digest)
            digest = hashlib.sha256(both).hexdigest()
            value = Value(value.kind, "", (), digest, f"the values after the first {MAX_VALUES:,}")
        self.values.append(value)


def missing_values(expected: Sequence[Value], actual: Sequence[Value]) -> Iterator[Value]:
    """A run may have more than was pinned: adding a `print` changes no result."""
    for rank, kind in product(dict.fromkeys(value.rank for value in expected), VALUE_KINDS):
        digests = [value.digest for value in actual if (value.rank, value.kind) == (rank, kind)]
        start = 0
        for value in (value for value in expected if (value.rank, value.kind) == (rank, kind)):
            try:
                found = digests.index(value.digest, start)
            except ValueError:
                yield value
            else:
                del digests[found]
                start = 0 if kind == HELD else found


def further_calls(expected: Sequence[Value], actual: Sequence[Value]) -> list[Value]:
    """Those of an evaluation that ran longer. A line with no pinned call is an added `print`."""
    calls = [value for value in actual if value.kind == RETURNED]
    added = list(missing_values(calls, expected))
    pinned = Counter(value.line for value in calls) - Counter(value.line for value in added)
    return [value for value in added if value.line is None or value.line in pinned]


class RoundTrips:
    """Warns of values that seem to leave for numpy, and to come back changed."""

    def __init__(self, coverage: Coverage) -> None:
        self._coverage = coverage
        self._lines: dict[int, str | None] = {}  # by size, of the latest to leave
        self._digests: deque[int] = deque(maxlen=_MAX_EXPORTS)

    def leaving(self, array: NDArray[Any]) -> None:
        if array.dtype.kind == "f":
            self._lines[array.size] = user_line()
            self._digests.append(_checksum(array))

    def suspects(self, size: int) -> bool:
        return bool(self._lines) and (size in self._lines or user_line() in self._lines.values())

    def arriving(self, array: NDArray[Any]) -> None:
        if self.suspects(array.size) and _checksum(array) not in self._digests:
            self._coverage.warn(
                "values that left through numpy() seem to come back changed; "
                "what numpy computes may differ between machines"
            )


def _checksum(array: NDArray[Any]) -> int:
    """Values that were only moved about have the same."""
    with np.errstate(all="ignore"):
        return int(array.astype(np.float32).view(np.uint32).sum(dtype=np.uint64))
