"""A training run's state after a step, as a file. The format is frozen: docs/training.md."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np

from exactgrad.backends.arrays import Array, Shape, canonical_bits
from exactgrad.errors import FileError
from exactgrad.goldens.chain import ChainState, StepRecord, digest_of_group, digests_of
from exactgrad.goldens.format import header_fields, take_header, take_shape
from exactgrad.goldens.golden import GRADIENTS, LOSS, OUTPUTS, STATE, Header
from exactgrad.io.documents import Fields, Format
from exactgrad.io.files import PathLike, read_bytes
from exactgrad.io.safetensors import header_bytes, metadata_of, serialize

CHECKPOINT = Format("checkpoint", version=1)
MAX_CHECKPOINT_BYTES = 1 << 38

_LEAD = ("previous", LOSS, OUTPUTS, GRADIENTS)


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
    def link(self) -> ChainState:
        """From the tensors themselves: so a golden that has this digest vouches for them."""
        state = digest_of_group(self.digests.values())
        return ChainState(self.step, digest_of_group([*self.lead, state]))


def checkpoint_of(header: Header, record: StepRecord, history: Prefix) -> Checkpoint:
    state = {name: array for kind, name, array in record.tensors if kind == STATE}
    return Checkpoint(header, record.entry.step, record.chained[:-1], state, history)


def checkpoint_bytes(checkpoint: Checkpoint) -> bytes:
    shapes = {name: array.shape for name, array in checkpoint.state.items()}
    description = {
        **CHECKPOINT.heading(checkpoint.header.numerics),
        **header_fields(checkpoint.header),
        "step": checkpoint.step,
        **dict(zip(_LEAD, checkpoint.lead, strict=True)),
        "digest": checkpoint.link.digest,
        "history_bytes": checkpoint.history.size,
        "history_sha256": checkpoint.history.sha256,
        STATE: [{"name": name, "shape": list(shape)} for name, shape in shapes.items()],
    }
    return serialize(checkpoint.state, _metadata(compact_json(description)), canonical_bits)


def read_checkpoint(path: PathLike) -> Checkpoint:
    return parse_checkpoint(read_bytes(path, MAX_CHECKPOINT_BYTES, "checkpoint"), os.fspath(path))


def parse_checkpoint(data: bytes, name: str) -> Checkpoint:
    def damage(problem: str) -> DamagedCheckpointError:
        return DamagedCheckpointError(f"the checkpoint {name} is damaged: {problem}")

    description = _description(data)
    if description is None:
        raise damage("its description is cut short or changed")
    checkpoint, shapes, digest = CHECKPOINT.parse(
        description.encode(errors="replace"), name, _described
    )
    index = header_bytes(shapes, _metadata(description))
    if not data.startswith(index):
        raise damage("its list of tensors has changed")
    if len(data) != (size := len(index) + 4 * sum(map(prod, shapes.values()))):
        raise damage(f"it has {len(data):,} bytes instead of {size:,}")
    state, offset = {}, len(index)
    for key, shape in shapes.items():
        bits = np.frombuffer(data, "<u4", prod(shape), offset)
        state[key] = bits.astype(np.uint32).view(np.float32).reshape(shape)
        offset += bits.nbytes
    checkpoint = replace(checkpoint, state=state)
    if checkpoint.link.digest != digest:
        raise damage("its tensors contradict its digest")
    return checkpoint


def compact_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _metadata(description: str) -> dict[str, str]:
    digest = hashlib.sha256(description.encode(errors="replace")).hexdigest()
    return {"exactgrad": description, "sha256": digest}


def _description(data: bytes) -> str | None:
    match metadata_of(data):
        case {"exactgrad": str(text), "sha256": digest} if digest == _metadata(text)["sha256"]:
            return text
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
