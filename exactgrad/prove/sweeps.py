"""One-argument operations on all 2³² inputs or a sample, and their results' pinned digests."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from hashlib import sha256
from pathlib import Path

import numpy as np

from exactgrad import ops
from exactgrad.backends.arrays import Bits
from exactgrad.goldens import bundled
from exactgrad.goldens.chain import digest_of_group
from exactgrad.io.documents import Fields, Format
from exactgrad.io.files import write_atomically
from exactgrad.prove.keys import Key, elementwise_key
from exactgrad.prove.oracle import right_results
from exactgrad.prove.proof import (
    QUICK,
    SLICES,
    Counterexample,
    DisprovedError,
    Proof,
    Result,
    check_elementwise,
)
from exactgrad.tensors import Tensor

_SWEEP = Format("sweep", version=1)

_SLICE_BITS = 24
_CHUNK = 1 << 20
# Primes, so that the inputs that they pick have all kinds of last bits.
_SAMPLE_STRIDE = 4093
_REFERENCE_STRIDE = 4099
_QUICK_REFERENCE_STRIDE = 257
_NEIGHBOURS = 8
_VARIANTS = {"gelu_tanh": partial(ops.gelu, approximate="tanh")}


class Sweep(Proof):
    method = (
        "inputs against an oracle (the platform's float64 result, or mpmath's on a close call); "
        "the reference on every close call and a sample; whole slices against their pinned digests"
    )

    def __init__(self, name: str, is_pinned: bool = True) -> None:
        self.name = name
        self._is_pinned = is_pinned
        self._operation: Callable[..., Tensor] = _VARIANTS.get(name) or getattr(ops, name)

    def key(self, backends: Sequence[str]) -> Key:
        return elementwise_key(self._operation, 1, backends)

    def check(self, piece: str, backends: Sequence[str]) -> Result:
        pinned = read_pins(self.name)[piece] if self._is_pinned and piece != QUICK else None
        compare, hasher = partial(check_elementwise, self.name, self._operation), sha256()
        stride = _QUICK_REFERENCE_STRIDE if piece == QUICK else _REFERENCE_STRIDE
        cases = by_reference = close_calls = 0
        for inputs in _inputs(piece):
            right, is_close = right_results(self.name, inputs)
            compare([inputs], backends, "the oracle", right)
            chosen = np.union1d(np.flatnonzero(is_close), np.arange(0, len(inputs), stride))
            compare([inputs[chosen]], ["reference"], "the oracle", right[chosen])
            hasher.update(right.astype("<u4", copy=False).data)
            cases, by_reference = cases + len(inputs), by_reference + len(chosen)
            close_calls += int(np.count_nonzero(is_close))
        digest = hasher.hexdigest()
        if pinned is not None and pinned != digest:
            case = f"the digest of {self.name} over slice {piece}"
            raise DisprovedError(Counterexample(case, "this machine", digest, "the pin", pinned))
        return Result(cases, by_reference, close_calls, digest=digest)


def _inputs(piece: str) -> Iterator[Bits]:
    if piece == QUICK:
        binades = np.arange(1 << 9, dtype=np.int64) << 23
        yield (binades[:, None] + np.arange(-_NEIGHBOURS, _NEIGHBOURS)).ravel().astype(np.uint32)
        yield np.arange(0, 1 << 32, _SAMPLE_STRIDE, dtype=np.int64).astype(np.uint32)
        return
    first, offsets = int(piece, 16) << _SLICE_BITS, np.arange(_CHUNK, dtype=np.uint32)
    for start in range(first, first + (1 << _SLICE_BITS), _CHUNK):
        yield offsets + np.uint32(start)


def path_of(name: str) -> Path:
    return bundled.folder() / "sweeps" / f"{name}.json"


def read_pins(name: str) -> dict[str, str]:
    return _SWEEP.read(path_of(name), partial(_pins, name))


def _pins(name: str, fields: Fields) -> dict[str, str]:
    if fields.take("operation", str) != name:
        raise fields.damage("operation", f"must be {name}")
    slices = Fields(fields.take("slices", dict), "slices")
    pins = {piece: slices.hex(piece, 64) for piece in SLICES}
    if fields.hex("digest", 64) != digest_of_group(pins.values()):
        raise fields.damage("digest", "is not that of the slices")
    slices.finish()
    fields.finish()
    return pins


def write_pins(name: str, digests: Mapping[str, str]) -> None:
    slices = {piece: digests[piece] for piece in SLICES}
    whole = {"operation": name, "digest": digest_of_group(slices.values()), "slices": slices}
    write_atomically(path_of(name), f"{json.dumps(_SWEEP.heading() | whole, indent=2)}\n".encode())
