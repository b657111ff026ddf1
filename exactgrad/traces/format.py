"""The trace file: a line that names the format, and then frames, each written as soon as it is due.

A frame is a letter, a length, a CRC-32 and its content, which is JSON or little-endian numbers.
Sites and tensors are described once, and known by their numbers from then on.
"""

import json
import struct
import zlib
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from exactgrad.errors import FileError
from exactgrad.io.documents import DamageError, Fields, parse_object, shown
from exactgrad.io.files import Output, reading
from exactgrad.traces.snapshots import KINDS, PROJECTIONS, Envelope, Sketched, Snapshot

TRACE = Output("trace", rb"exactgrad-trace \d")
_OPENING = b"exactgrad-trace 1\n"

# An operation's word holds a digest of its results above one of its inputs.
RESULT_BITS, INPUT_BITS = 16, 10
_WORD_BITS = RESULT_BITS + INPUT_BITS
MAX_OPERATIONS = 1 << 16  # in a frame
_MAX_FRAME_BYTES = 1 << 28

_FRAME = struct.Struct("<cII")
_OPERATIONS = struct.Struct("<IdI")  # step, loss and count; then words, then sites if they changed
# Most steps have the number after the last one's and the same sites, and need only their loss.
_NEXT_LOSS = struct.Struct("<f")  # then words
_SNAPSHOT = struct.Struct("<III")  # step, updates and count; then rows, then arguments
_WINDOW = 1 << 15  # zlib's; a snapshot is deflated with the end of the one before as its dictionary
_SKETCH_ROW = np.dtype([("tensor", "<u4"), ("values", "<f8", 1 + PROJECTIONS)])
_RADIUS_ROW = np.dtype([("tensor", "<u4"), ("values", "<f8")])
_HEADER, _SITES, _TENSORS, _WORDS, _NEXT, _SKETCHES, _RADII, _END = b"H S T W N K R E".split()

ENDINGS = ("finished", "stopped", "interrupted", "failed")
FINISHED, STOPPED, INTERRUPTED, FAILED = ENDINGS


class Site(NamedTuple):
    ahead: int  # of the frame's step: a forward pass may begin before the update is over
    phase: str
    module: str
    operation: str
    line: str
    is_random: bool

    @property
    def is_reading(self) -> bool:
        """The script takes a tensor's values, and computes nothing."""
        return self.operation in ("(read)", "(saved)", "_local_scalar_dense")


class Operations(NamedTuple):
    step: int
    loss: float  # NaN unless the step's backward() is among these, and began at one number
    sites: NDArray[np.int64]
    words: NDArray[np.uint32]


@dataclass
class End:
    ending: str
    steps: int
    digest: str  # 128 bits, of every result and of the last weights
    failure: str | None = None
    gaps: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    provenance: dict[str, dict[str, str]] = field(default_factory=dict)  # by section


class Writer:
    def __init__(self, file: BinaryIO, header: dict[str, Any]) -> None:
        self._file = file
        self._sites: dict[Any, int] = {}
        self._tensors: dict[Sketched, int] = {}
        self._new_sites: list[Site] = []
        self._numbers, self._words, self._last_numbers = array("I"), array("I"), array("I")
        self._last_step, self._last_snapshot = 0, b""
        self.operations = 0
        file.write(_OPENING)
        self._json(_HEADER, header)

    def operation(self, site: tuple[Any, ...], results: int, inputs: int) -> None:
        """`site` has a `Site`'s fields. Of the two digests, the low bits are kept."""
        if (number := self._sites.get(site)) is None:
            number = self._sites[site] = len(self._sites)
            self._new_sites.append(Site(*site))
        self._numbers.append(number)
        self._words.append(results % (1 << RESULT_BITS) << INPUT_BITS | inputs % (1 << INPUT_BITS))

    def flush(self, step: int, loss: float = np.nan) -> None:
        if self._new_sites:
            self._json(_SITES, {"sites": [site._asdict() for site in self._new_sites]})
        sites = b""
        if self._numbers != self._last_numbers:
            sites = zlib.compress(np.diff(self._numbers, prepend=0).astype("<i4").tobytes())
        words = _packed(self._words)
        if step == self._last_step + 1 and not sites and _is_binary32(loss):
            self._frame(_NEXT, _NEXT_LOSS.pack(loss) + words)
        else:
            self._frame(_WORDS, _OPERATIONS.pack(step, loss, len(self._words)) + words + sites)
        self.operations += len(self._words)
        self._last_step, self._last_numbers, self._new_sites = step, self._numbers, []
        self._numbers, self._words = array("I"), array("I")

    def snapshot(self, snapshot: Snapshot) -> None:
        head = _SNAPSHOT.pack(snapshot.step, snapshot.updates, len(snapshot.sketches))
        rows = self._rows(snapshot.sketches, _SKETCH_ROW)
        content = head + rows + json.dumps(snapshot.arguments).encode()
        deflater = zlib.compressobj(1, zdict=self._last_snapshot)
        self._frame(_SKETCHES, deflater.compress(content) + deflater.flush())
        self._last_snapshot = content[-_WINDOW:]

    def end(self, end: End, envelope: Envelope | None) -> None:
        for step, radii in envelope.radii.items() if envelope else ():
            rows = self._rows(radii, _RADIUS_ROW)
            self._frame(_RADII, _SNAPSHOT.pack(step, 0, len(radii)) + rows)
        noise = envelope and {
            "runs": envelope.runs,
            "epsilon": envelope.epsilon,
            "computed": sorted(envelope.computed),
        }
        self._json(_END, vars(end) | {"noise": noise})

    def _rows(self, values: dict[Sketched, Any], row: np.dtype[Any]) -> bytes:
        if new := [tensor for tensor in values if tensor not in self._tensors]:
            self._json(_TENSORS, {"tensors": [tensor._asdict() for tensor in new]})
            self._tensors |= {tensor: n for n, tensor in enumerate(new, len(self._tensors))}
        return np.array([(self._tensors[x], value) for x, value in values.items()], row).tobytes()

    def _json(self, kind: bytes, document: dict[str, Any]) -> None:
        self._frame(kind, _deflated(document))

    def _frame(self, kind: bytes, content: bytes) -> None:
        self._file.write(_FRAME.pack(kind, len(content), zlib.crc32(kind + content)) + content)
        self._file.flush()


class Trace:
    """Opening checks the whole file, but keeps only its tables: the rest is read on demand."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.header: dict[str, Any] = {}
        self.sites: list[Site] = []
        self.first_seen: list[int] = []  # the step of each site
        self.end: End | None = None  # None if the run was killed, or the file cut short
        self.envelope: Envelope | None = None
        self.steps = self.operation_count = 0
        self._tensors: list[Sketched] = []
        self._radii: dict[int, dict[Sketched, float]] = {}
        self._frames_read = self._count = 0
        with self._damage_named():
            for kind, content in self._frames():
                self._take(kind, content)
                self._frames_read += 1

    def operations(self) -> Iterator[Operations]:
        sites, step = np.zeros(0, np.int64), 0
        with self._damage_named():
            for kind, content in self._contents(_WORDS, _NEXT):
                step, loss, count, start = _head(kind, content, step, len(sites))
                end = start - count * _WORD_BITS // -8
                if packed := content[end:]:
                    sites = np.cumsum(np.frombuffer(_inflated(packed), "<i4"), dtype=np.int64)
                if len(sites) != count or ((sites < 0) | (sites >= len(self.sites))).any():
                    raise DamageError(f"the operations of step {step:,} do not fit their sites")
                yield Operations(step, loss, sites, _unpacked(content[start:end], count))

    def snapshots(self) -> Iterator[Snapshot]:
        content = b""
        with self._damage_named():
            for _, packed in self._contents(_SKETCHES):
                content = _inflated(packed, content[-_WINDOW:])
                step, updates, count = _SNAPSHOT.unpack_from(content)
                rest = content[_SNAPSHOT.size + count * _SKETCH_ROW.itemsize :]
                fields = Fields(parse_object(rest))
                arguments = {name: _list(fields, name, float, str) for name in [*fields.unread]}
                yield Snapshot(step, updates, self._rows(content, _SKETCH_ROW), arguments)

    def _take(self, kind: bytes, content: bytes) -> None:
        if self.end or (kind == _HEADER) != (not self._frames_read):
            raise DamageError("its frames are out of order")
        if kind == _HEADER:
            self.header = _document(content).unread
        elif kind == _SITES:
            self.sites += map(_site, _document(content).each("sites"))
        elif kind == _TENSORS:
            self._tensors += map(_sketched, _document(content).each("tensors"))
        elif kind in (_WORDS, _NEXT):
            self.steps, _, self._count, _ = _head(kind, content, self.steps, self._count)
            self.operation_count += self._count
            self.first_seen += [self.steps] * (len(self.sites) - len(self.first_seen))
        elif kind == _RADII:
            radii = self._rows(content, _RADIUS_ROW)
            self._radii[_SNAPSHOT.unpack_from(content)[0]] = {x: float(radii[x]) for x in radii}
        elif kind == _END:
            self._take_end(_document(content))
        elif kind != _SKETCHES:
            raise DamageError("it has a frame of an unknown kind")

    def _take_end(self, fields: Fields) -> None:
        ending, self.steps = _one_of(fields, "ending", ENDINGS), fields.count("steps", 0)
        self.end = End(ending, self.steps, fields.hex("digest", 32))
        self.end.gaps, self.end.warnings = (_list(fields, key, str) for key in ("gaps", "warnings"))
        self.end.failure = fields.take("failure", str, None)
        sections = Fields(fields.take("provenance", dict), "provenance")
        for section in [*sections.unread]:
            facts = Fields(sections.take(section, dict), section)
            self.end.provenance[section] = {name: facts.take(name, str) for name in [*facts.unread]}
        if noise := fields.take("noise", dict, None):
            noise = Fields(noise, "noise")
            self.envelope = Envelope(noise.count("runs"), noise.take("epsilon", float), self._radii)
            self.envelope.computed = set(_list(noise, "computed", str))

    def _rows(self, content: bytes, row: np.dtype[Any]) -> dict[Sketched, Any]:
        rows = np.frombuffer(content, row, _SNAPSHOT.unpack_from(content)[2], _SNAPSHOT.size)
        return {self._tensors[n]: x for n, x in zip(rows["tensor"], rows["values"], strict=True)}

    def _contents(self, *wanted: bytes) -> Iterator[tuple[bytes, bytes]]:
        """No further than when it was opened, as the run may still be going."""
        frames = zip(range(self._frames_read), self._frames(), strict=False)
        return (frame for _, frame in frames if frame[0] in wanted)

    def _frames(self) -> Iterator[tuple[bytes, bytes]]:
        with reading(self.path, "trace") as file:
            if file.read(len(_OPENING)) != _OPENING:
                raise FileError(f"{self.path} is no trace, or one from a newer exactgrad")
            while len(head := file.read(_FRAME.size)) == _FRAME.size:
                kind, length, check = _FRAME.unpack(head)
                if length <= _MAX_FRAME_BYTES and len(content := file.read(length)) < length:
                    break
                if length > _MAX_FRAME_BYTES or zlib.crc32(kind + content) != check:
                    raise self._damage(f"a checksum fails before byte {file.tell():,}")
                yield kind, content

    @contextmanager
    def _damage_named(self) -> Iterator[None]:
        try:
            yield
        except FileError:
            raise
        except DamageError as error:
            raise self._damage(str(error)) from None
        except (struct.error, zlib.error, ValueError, IndexError):
            raise self._damage("a frame does not have the form of its kind") from None

    def _damage(self, problem: str) -> FileError:
        return FileError(f"the trace {self.path} is damaged: {problem}")


def _head(kind: bytes, content: bytes, last_step: int, count: int) -> tuple[int, float, int, int]:
    """A frame's step, loss and count, and where its words start."""
    if kind == _NEXT:
        return last_step + 1, _NEXT_LOSS.unpack_from(content)[0], count, _NEXT_LOSS.size
    step, loss, count = _OPERATIONS.unpack_from(content)
    return step, loss, count, _OPERATIONS.size


def _is_binary32(x: float) -> bool:
    return array("f", [x])[0] == x


def _packed(words: Sequence[int]) -> bytes:
    bits = np.unpackbits(np.array(words, ">u4").view(np.uint8)).reshape(-1, 32)
    return np.packbits(bits[:, -_WORD_BITS:]).tobytes()


def _unpacked(data: bytes, count: int) -> NDArray[np.uint32]:
    bits = np.unpackbits(np.frombuffer(data, np.uint8))[: count * _WORD_BITS]
    padded = np.pad(bits.reshape(count, _WORD_BITS), ((0, 0), (32 - _WORD_BITS, 0)))
    return np.packbits(padded).view(">u4").astype(np.uint32)


def _deflated(document: dict[str, Any]) -> bytes:
    return zlib.compress(json.dumps(document).encode())


def _inflated(packed: bytes, dictionary: bytes = b"") -> bytes:
    return zlib.decompressobj(zdict=dictionary).decompress(packed, _MAX_FRAME_BYTES)


def _document(content: bytes) -> Fields:
    return Fields(parse_object(_inflated(content)))


def _one_of(fields: Fields, key: str, choices: Sequence[str]) -> str:
    if (value := fields.take(key, str)) not in choices:
        raise fields.damage(key, f"must be one of {', '.join(choices)}")
    return value


def _list(fields: Fields, key: str, *kinds: type) -> list[Any]:
    items = fields.take(key, list)
    if not all(type(item) in kinds for item in items):
        raise fields.damage(shown(key), "holds a value of another kind")
    return items


def _site(fields: Fields) -> Site:
    phase, module, operation, line = (fields.take(key, str) for key in Site._fields[1:5])
    ahead = fields.count("ahead", -1)
    return Site(ahead, phase, module, operation, line, fields.take("is_random", bool))


def _sketched(fields: Fields) -> Sketched:
    kind, shape = _one_of(fields, "kind", KINDS), tuple(fields.take("shape", list))
    if not all(type(size) is int and 0 <= size < 2**63 for size in shape):
        raise fields.damage("shape", "must hold sizes")
    return Sketched(kind, fields.take("name", str), shape, fields.take("epsilon", float))
