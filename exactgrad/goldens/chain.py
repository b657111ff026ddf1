"""SHA-256 digests of a run's tensors and nodes, and the chain that links its steps."""

import hashlib
import struct
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from exactgrad.backends.arrays import Array
from exactgrad.backends.elements import FLOAT32, ElementType, type_of
from exactgrad.backends.selection import current_backend, use_numerics, use_order
from exactgrad.backends.threads import get_num_threads
from exactgrad.goldens.golden import KINDS, LOSS, NODE_DIGITS, STATE, Entry, Header, NodePin, Pin
from exactgrad.goldens.runs import Computed, Named, Outcome, Run
from exactgrad.goldens.sketches import sketch_of
from exactgrad.observers import Label, Observer, current_module, observe
from exactgrad.scripts.threads import Stop
from exactgrad.tape import Node

CHAIN_START = "0" * 64

_ELEMENTS_WORTH_THREADS = 1 << 20
_ELEMENTS_WORTH_A_THREAD = 1 << 17


def digest_of(array: Array) -> str:
    """Of the rank and the sizes as 64-bit integers, then the bits; all little-endian.

    Any type but float32 puts its name first.
    """
    element = type_of(array)
    hasher = hashlib.sha256(b"" if element is FLOAT32 else element.name.encode())
    hasher.update(struct.pack(f"<{array.ndim + 1}Q", array.ndim, *array.shape))
    if array.size:
        bits = element.words(array)
        if _has_nan(bits, element):
            bits = element.canonical_bits(array)
        hasher.update(np.ascontiguousarray(bits, element.word.newbyteorder("<")).data)
    return hasher.hexdigest()


def digests_of(arrays: Sequence[Array]) -> list[str]:
    threads = get_num_threads()
    if threads == 1 or sum(array.size for array in arrays) < _ELEMENTS_WORTH_THREADS:
        return [digest_of(array) for array in arrays]
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(digest_of, arrays))


class _HashedAhead:
    """Digests that a thread works out while the run goes on. SHA-256 lets go of the GIL."""

    def __init__(self) -> None:
        self._batches: dict[str, tuple[Sequence[Array], Future[list[str]]]] = {}

    def begin(self, batch: str, arrays: Sequence[Array]) -> None:
        if earlier := self._batches.pop(batch, None):
            earlier[1].result()  # or unfinished ones could pile up
        if sum(array.size for array in arrays) >= _ELEMENTS_WORTH_A_THREAD:
            pool = ThreadPoolExecutor(1)  # a lasting one would be dead in a forked process
            self._batches[batch] = arrays, pool.submit(list, map(digest_of, arrays))
            pool.shutdown(wait=False)

    def take(self, arrays: Sequence[Array]) -> list[str]:
        """Of these very arrays; those that no thread has had are hashed now."""
        batches, self._batches = self._batches.values(), {}
        ahead = {id(array) for held, _ in batches for array in held}
        rest = [array for array in arrays if id(array) not in ahead]
        known = dict(zip(map(id, rest), digests_of(rest), strict=True))
        for held, digests in batches:
            known.update(zip(map(id, held), digests.result(), strict=True))
        return [known[id(array)] for array in arrays]


def digest_of_group(digests: Iterable[str]) -> str:
    return hashlib.sha256(bytes.fromhex("".join(digests))).hexdigest()


def _has_nan(bits: Array, element: ElementType) -> bool:
    """Two integer passes with no temporary, so that the usual tensor is hashed where it lies."""
    fmt, signed = element.format, bits.view(f"i{bits.itemsize}")
    return int(signed.max()) > fmt.infinity or int(bits.max()) > fmt.sign_bit | fmt.infinity


MAX_VALUES = 64
MAX_NODES = 10_000
_MAX_KEPT_ELEMENTS = 1 << 27


class Event(NamedTuple):
    """A node's value, or after its rule the running totals of its operands' gradients."""

    phase: str
    label: Label | None
    op: str
    arrays: Sequence[Array]

    @property
    def module(self) -> str:
        return str(self.label or "")


class ChainState(NamedTuple):
    """The chain's digest after a step."""

    step: int = 0
    digest: str = CHAIN_START


BEGINNING = ChainState()


class StepRecord(NamedTuple):
    """One finished step."""

    entry: Entry
    tensors: Sequence[Named]
    events: Sequence[Event]  # if they were asked for
    has_all_events: bool
    chained: Sequence[str] = ()  # what the entry's digest is of: the chain before, and each group

    def sketched_entry(self) -> Entry:
        """With a sketch of each tensor whose values it does not hold."""
        arrays = (array for kind, _, array in self.tensors if kind != LOSS)
        pins = [
            pin._replace(sketch=sketch_of(array)) if array.size and not pin.values else pin
            for pin, array in zip(self.entry.pins, arrays, strict=True)
        ]
        return replace(self.entry, pins=pins)


class Seen(NamedTuple):
    """What a rank's observer saw of one step."""

    events: Sequence[Event]
    has_all_events: bool
    first_events: Sequence[tuple[Event, str]]
    backends: set[str]


# Returns whether the run should go on.
OnRecord: TypeAlias = Callable[[StepRecord], bool]


class _Stop(Stop):
    """Unwinds a run, also through a script's `except Exception`."""


class _Kept:
    """The first of some events: as many as there is room for."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.room = _MAX_KEPT_ELEMENTS

    def add(self, event: Event) -> None:
        if self.room >= 0:
            # An event costs about as much as a thousand elements.
            self.room -= 1000 + sum(array.size for array in event.arrays)
            self.events.append(event)

    def extend(self, later: "_Kept") -> None:
        for event in later.events:
            self.add(event)
        self.room = min(self.room, later.room)


class _Recent(threading.local):
    """A step gets only its own thread's events: how another's fall between them is luck."""

    def __init__(self) -> None:
        self.kept = _Kept()
        self.first_events: list[tuple[Event, str]] = []


class ChainObserver(Observer):
    def __init__(
        self,
        on_record: OnRecord,
        keep_events: bool = False,
        with_nodes: bool = True,
        start: ChainState = BEGINNING,
    ) -> None:
        self.steps = start.step
        self.backends: set[str] = set()  # those that really computed: a script may choose its own
        self.outcome: Outcome | None = None  # of a script
        self._on_record = on_record
        self.keeps_events = keep_events
        self.has_ranks = False
        self._most_nodes = MAX_NODES if with_nodes else 0
        self._chain = start.digest
        self._settled, self._recent = _Kept(), _Recent()
        self._first_events: list[tuple[Event, str]] = []
        self._thread = threading.get_ident()
        self._has_stopped = False
        self._ahead = _HashedAhead()

    @property
    def first_nodes(self) -> list[NodePin]:
        return [NodePin(e.phase, e.module, e.op, digest) for e, digest in self._first_events]

    @property
    def wants_events(self) -> bool:
        return self._wants_digests or (self.keeps_events and self._recent.kept.room >= 0)

    @property
    def follows_operations(self) -> bool:
        """If not, it wants no event of this step, and no call of `dispatched` or `settle`."""
        return self.keeps_events or not self.steps

    @property
    def _wants_digests(self) -> bool:
        count = len(self._first_events) + len(self._recent.first_events)
        return not self.steps and count < self._most_nodes

    def follow(self, run: Run, header: Header) -> None:
        with use_order(header.order), use_numerics(header.numerics), observe(self), suppress(_Stop):
            run(self.on_step)

    def forward(self, op: str, operands: Sequence[Array], value: Array, node: Node | None) -> None:
        self.backends.add(current_backend().name)
        self.note(Event("forward", current_module(), op, [value]))

    def backward(self, node: Node, gradients: Sequence[Array]) -> None:
        self.note(Event("backward", node.label, node.op, gradients))

    def hash_ahead(self, batch: str, tensors: Sequence[Named]) -> None:
        """Of the step to be reported next, and never to change. They replace that batch's last."""
        self._ahead.begin(batch, [tensor.array for tensor in tensors])

    def on_step(self, computed: Computed) -> None:
        if not self._has_stopped:
            if not computed.is_late:
                self.settle()
            self.steps += 1
            digests = self._ahead.take([tensor.array for tensor in computed.tensors])
            entry, chained = _entry(self.steps, computed, digests, self._chain)
            kept = self._settled
            step_record = StepRecord(entry, computed.tensors, kept.events, kept.room >= 0, chained)
            self._chain, self._settled = entry.digest, kept if computed.has_more else _Kept()
            self._has_stopped = not self._on_record(step_record)
        # Another thread runs on, since the first may be waiting for it.
        if self._has_stopped and threading.get_ident() == self._thread:
            raise _Stop

    def unwind_if_stopped(self) -> None:
        """For a thread whose end the script can bear."""
        if self._has_stopped:
            raise _Stop

    def export(self, computed: Computed) -> Seen:
        """In a rank, in place of `on_step`."""
        if not computed.is_late:
            self.settle()
        kept, first_events = self._settled, self._first_events
        self._settled, self._first_events = kept if computed.has_more else _Kept(), []
        self.steps += 1
        return Seen(kept.events, kept.room >= 0, first_events, self.backends)

    def absorb(self, seen: Seen, prefix: str) -> None:
        """A rank's events belong to the step that is reported next."""

        def renamed(event: Event) -> Event:
            return event._replace(label=Label((prefix + event.module).removesuffix("/")))

        self.has_ranks = True
        self.backends |= seen.backends
        for event in seen.events if self.keeps_events else ():
            self._settled.add(renamed(event))
        if not seen.has_all_events:
            self._settled.room = -1
        room = 0 if self.steps else max(self._most_nodes - len(self._first_events), 0)
        self._first_events += [(renamed(e), digest) for e, digest in seen.first_events[:room]]

    def dispatched(self, op: str) -> None:
        """A PyTorch script's operation has ended; its events, if it has any, come next."""

    def settle(self) -> None:
        """The events so far belong to the step that is reported next."""
        recent = self._recent
        self._settled.extend(recent.kept)
        if not self.steps:
            self._first_events += recent.first_events
        recent.kept, recent.first_events = _Kept(), []

    def note(self, event: Event) -> None:
        if self._wants_digests:
            digest = digest_of_group(map(digest_of, event.arrays))[:NODE_DIGITS]
            self._recent.first_events.append((event._replace(arrays=()), digest))
        if self.keeps_events:
            self._recent.kept.add(event)


def _entry(
    step: int, computed: Computed, digests: list[str], chain: str
) -> tuple[Entry, list[str]]:
    pins = [_pin(*pair) for pair in zip(computed.tensors, digests, strict=True)]
    groups = {k: digest_of_group(pin.digest for pin in pins if pin.kind == k) for k in KINDS}
    chained = [chain, *groups.values()]
    entry = Entry(
        step=step,
        digest=digest_of_group(chained),
        name=computed.name,
        loss=next((pin.values[0] for pin in pins if pin.kind == LOSS and pin.values), None),
        pins=[pin for pin in pins if pin.kind != LOSS],
        state_digest=groups[STATE],
    )
    return entry, chained


def _pin(tensor: Named, digest: str) -> Pin:
    kind, name, array = tensor
    has_values = kind != STATE and 0 < array.size <= MAX_VALUES
    element = type_of(array)
    values = tuple(element.canonical_bits(array).ravel().tolist()) if has_values else None
    return Pin(kind, name, array.shape, digest, values, element.name)
