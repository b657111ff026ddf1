"""Safetensors files: a length, a JSON header, and the raw values.

The reader is ours to save memory: the safetensors package maps the whole file and copies each
tensor before it can be widened. The writer is ours because it decides bytes: the package writes
metadata in no fixed order, and a checkpoint's bytes may not depend on its version.
"""

import io
import json
import os
from collections.abc import Callable, Mapping
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from exactgrad.errors import ArgumentError, FileError
from exactgrad.io.documents import parse_object, shown
from exactgrad.io.files import reading

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_WORDS: dict[str, np.dtype[Any]] = {
    "F32": np.dtype("<u4"),
    "F16": np.dtype("<u2"),
    "BF16": np.dtype("<u2"),
}
_SIZES = {"F64": 8} | {code: word.itemsize for code, word in _WORDS.items()}
_PIECE = 1 << 18  # values
_CACHE_LINE = 64


class Stored(NamedTuple):
    """Where one tensor lies."""

    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int

    def read(self) -> NDArray[np.float32]:
        """The values as row-major binary32, which holds those of all three types exactly."""
        if self.dtype not in _WORDS:
            raise FileError(
                f"{shown(self.name)} in {self.path} has the type {shown(self.dtype)}; "
                f"only {', '.join(_WORDS)} are implemented"
            )
        word, count = _WORDS[self.dtype], prod(self.shape)
        if self.end - self.start != count * word.itemsize:
            raise FileError(f"{self.path} is damaged: {shown(self.name)} does not fit its shape")
        values = _aligned(count)
        with reading(self.path, "weights") as file:
            file.seek(self.start)
            for first in range(0, count, _PIECE):
                piece = values[first : first + _PIECE]
                words = np.frombuffer(file.read(len(piece) * word.itemsize), word, len(piece))
                if self.dtype == "F16":
                    piece[:] = words.view("<f2")
                else:
                    bits = piece.view(np.uint32)
                    bits[:] = words
                    bits <<= np.uint32(32 - 8 * word.itemsize)
        return values.reshape(self.shape)


def _aligned(count: int) -> NDArray[np.float32]:
    """No vector load then straddles two cache lines."""
    room = np.empty(count + _CACHE_LINE // 4, np.float32)
    first = -room.ctypes.data % _CACHE_LINE // 4
    return room[first : first + count]


def read_header(path: Path) -> tuple[dict[str, Stored], dict[str, Any]]:
    """The file's tensors by name, and its metadata."""
    with reading(path, "weights") as file:
        size, opening = os.fstat(file.fileno()).st_size, file.read(8)
        length = int.from_bytes(opening, "little")
        text = file.read(length) if length <= min(size - 8, MAX_HEADER_BYTES) else None
    if opening == b"version ":
        raise FileError(f"{path} is a Git LFS pointer, not the weights: run git lfs pull")
    if text is None:
        raise FileError(f"{path} is truncated, or not a safetensors file")
    try:
        entries = parse_object(text)
        metadata = entries.pop("__metadata__", None)
        tensors = {name: _stored(path, name, entry, 8 + length) for name, entry in entries.items()}
    except ArgumentError as error:
        raise FileError(f"the safetensors header of {path} is damaged: {error}") from None
    end = 8 + length
    for tensor in sorted(tensors.values(), key=lambda tensor: (tensor.start, tensor.end)):
        if tensor.start != end or tensor.end < end:
            raise FileError(f"{path} is damaged: {shown(tensor.name)} is out of place")
        end = tensor.end
    if end != size:
        fault = "truncated" if size < end else "damaged"
        raise FileError(f"{path} is {fault}: it has {size:,} bytes, and should have {end:,}")
    return tensors, metadata if isinstance(metadata, dict) else {}


def _stored(path: Path, name: str, entry: Any, base: int) -> Stored:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(start), int(end)]}:
            if all(type(size) is int and size >= 0 for size in shape):
                return Stored(path, name, dtype, tuple(shape), base + start, base + end)
    raise ArgumentError(f"{shown(name)} is not described as a tensor")


def metadata_of(data: bytes) -> Any:
    """Of a file in memory, whose tensors may be damaged. None if it cannot be read."""
    length = min(int.from_bytes(data[:8], "little"), MAX_HEADER_BYTES)
    try:
        return parse_object(data[8 : 8 + length]).get("__metadata__")
    except ArgumentError:
        return None


def serialize(
    tensors: Mapping[str, NDArray[Any]],
    metadata: Mapping[str, str],
    convert: Callable[[Any], NDArray[Any]] = np.asarray,
    codes: Mapping[str, str] | None = None,
) -> bytes:
    """Tensors, sorted by name. `convert` gives each one's values or bits in its turn.

    They are binary32, unless `codes` gives their types, such as "BF16".
    """
    names = sorted(tensors)
    file = io.BytesIO()
    file.write(header_bytes({name: tensors[name].shape for name in names}, metadata, codes))
    for name in names:
        values = convert(tensors[name])
        word = f"u{values.itemsize}"
        file.write(values.view(word).astype(f"<{word}", copy=False).tobytes())
    return file.getvalue()


def header_bytes(
    shapes: Mapping[str, tuple[int, ...]],
    metadata: Mapping[str, str],
    codes: Mapping[str, str] | None = None,
) -> bytes:
    """All that comes before the tensors' values."""
    header: dict[str, Any] = {"__metadata__": metadata}
    offset = 0
    for name, shape in shapes.items():
        code = codes[name] if codes else "F32"
        span = [offset, offset := offset + _SIZES[code] * prod(shape)]
        header[name] = {"dtype": code, "shape": list(shape), "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
