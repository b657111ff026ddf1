"""A training run's state after a step, as a file. The format is frozen: docs/checkpoints.md.

Users call it a checkpoint. Here that word is taken by a pretrained model's files.
"""

import hashlib
import io
import json
import os
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np

from exactgrad.backends.arrays import Array, Shape, canonical_bits
from exactgrad.errors import FileError
from exactgrad.goldens.chain import Link, StepRecord, digest_of_group, digests_of
from exactgrad.goldens.format import header_fields, take_header, take_shape
from exactgrad.goldens.golden import GRADIENTS, LOSS, OUTPUTS, STATE, Header
from exactgrad.io.documents import Fields, Format
from exactgrad.io.files import PathLike, read_bytes

SNAPSHOT = Format("checkpoint", version=1)
MAX_SNAPSHOT_BYTES = 1 << 38

_LEAD = ("previous", LOSS, OUTPUTS, GRADIENTS)
_LENGTH = struct.Struct("<Q")
_MAX_INDEX_BYTES = 100_000_000  # safetensors' own limit


class DamagedCheckpointError(FileError):
    """Not the bytes that were written, as opposed to another run's or a newer version's."""


class Prefix(NamedTuple):
    """The part of the history's file that goes up to a step."""

    size: int
    sha256: str


@dataclass(frozen=True)
class Checkpoint:
    header: Header
    step: int
    lead: Sequence[str]  # the digests that the step's chain takes before that of the state
    state: Mapping[str, Array]  # sorted by name
    history: Prefix

    @cached_property
    def digests(self) -> dict[str, str]:
        return dict(zip(self.state, digests_of(list(self.state.values())), strict=True))

    @property
    def link(self) -> Link:
        """From the tensors themselves: so a golden that has this digest vouches for them."""
        state = digest_of_group(self.digests.values())
        return Link(self.step, digest_of_group([*self.lead, state]))


def checkpoint_of(header: Header, seen: StepRecord, history: Prefix) -> Checkpoint:
    state = {name: array for kind, name, array in seen.tensors if kind == STATE}
    return Checkpoint(header, seen.entry.step, seen.chained[:-1], state, history)


def checkpoint_bytes(snapshot: Checkpoint) -> bytes:
    """A safetensors file, laid out here so that no library's version can move a byte."""
    shapes = {name: array.shape for name, array in snapshot.state.items()}
    description = {
        **SNAPSHOT.heading(),
        **header_fields(snapshot.header),
        "step": snapshot.step,
        **dict(zip(_LEAD, snapshot.lead, strict=True)),
        "digest": snapshot.link.digest,
        "history_bytes": snapshot.history.size,
        "history_sha256": snapshot.history.sha256,
        STATE: [{"name": name, "shape": list(shape)} for name, shape in shapes.items()],
    }
    file = io.BytesIO()
    file.write(_index(compact_json(description), shapes))
    for array in snapshot.state.values():
        file.write(canonical_bits(array).astype("<u4", copy=False).tobytes())
    return file.getvalue()


def read_checkpoint(path: PathLike) -> Checkpoint:
    return parse_checkpoint(read_bytes(path, MAX_SNAPSHOT_BYTES, "checkpoint"), os.fspath(path))


def parse_checkpoint(data: bytes, name: str) -> Checkpoint:
    def damage(problem: str) -> DamagedCheckpointError:
        return DamagedCheckpointError(f"the checkpoint {name} is damaged: {problem}")

    description = _description(data)
    if description is None:
        raise damage("its description is cut short or changed")
    snapshot, shapes, digest = SNAPSHOT.parse(description.encode(), name, _described)
    index = _index(description, shapes)
    if not data.startswith(index):
        raise damage("its list of tensors has changed")
    if len(data) != (size := len(index) + 4 * sum(map(prod, shapes.values()))):
        raise damage(f"it has {len(data):,} bytes instead of {size:,}")
    state, offset = {}, len(index)
    for key, shape in shapes.items():
        bits = np.frombuffer(data, "<u4", prod(shape), offset)
        state[key] = bits.astype(np.uint32).view(np.float32).reshape(shape)
        offset += bits.nbytes
    snapshot = replace(snapshot, state=state)
    if snapshot.link.digest != digest:
        raise damage("its tensors contradict its digest")
    return snapshot


def compact_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _index(description: str, shapes: Mapping[str, Shape]) -> bytes:
    index: dict[str, Any] = {
        "__metadata__": {"exactgrad": description, "sha256": _sha256(description)}
    }
    offset = 0
    for name, shape in shapes.items():
        span = [offset, offset := offset + 4 * prod(shape)]
        index[name] = {"dtype": "F32", "shape": list(shape), "data_offsets": span}
    text = compact_json(index).encode()
    text += b" " * (-len(text) % 8)
    return _LENGTH.pack(len(text)) + text


def _description(data: bytes) -> str | None:
    try:
        length = min(_LENGTH.unpack_from(data)[0], _MAX_INDEX_BYTES)
        metadata = json.loads(data[_LENGTH.size : _LENGTH.size + length])["__metadata__"]
        description: str = metadata["exactgrad"]
        return description if _sha256(description) == metadata["sha256"] else None
    except (struct.error, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def _described(fields: Fields) -> tuple[Checkpoint, dict[str, Shape], str]:
    """All but the tensors' values; their shapes; and the digest that they must give."""
    header, step = take_header(fields), fields.count("step")
    lead, digest = [fields.hex(key, 64) for key in _LEAD], fields.hex("digest", 64)
    history = Prefix(fields.count("history_bytes"), fields.hex("history_sha256", 64))
    shapes = {tensor.take("name", str): take_shape(tensor) for tensor in fields.each(STATE)}
    # The chain covers no names, so only their order ties each to its tensor.
    if list(shapes) != sorted(shapes) or not all(map(prod, shapes.values())):
        raise fields.damage(STATE, "must be sorted by name, and have no empty tensor")
    fields.finish()
    return Checkpoint(header, step, lead, {}, history), shapes, digest


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
