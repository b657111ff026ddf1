"""Tells what a file is by its content, and opens it as a golden, a dump or a trace."""

import io
import os
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from exactgrad.diff.encodings import (
    LONG_DOUBLES,
    NUMPY_TYPES,
    SAFETENSORS_TYPES,
    Encoding,
    native_long_double,
)
from exactgrad.diff.stored import (
    Dump,
    StoredTensor,
    UncomparedTypeError,
    check_fit,
    naming_file,
)
from exactgrad.errors import ArgumentError
from exactgrad.goldens import bundled
from exactgrad.goldens.format import parse_golden, read_golden
from exactgrad.goldens.golden import Golden
from exactgrad.io.documents import MAX_DOCUMENT_BYTES, shown
from exactgrad.io.files import read_bytes, reading
from exactgrad.io.safetensors import read_header
from exactgrad.traces.format import TRACE, Trace

MAGIC = b"\x93NUMPY"
NO_PICKLES = "which could run code and is never loaded; save the tensors as safetensors or .npz"
_NPY_OPENING_BYTES = 12 + 10_000  # numpy's limit on a header
# Version 3 differs from 2 only in the encoding of a structured array's names.
_NPY_HEADER_READERS: dict[int, Any] = {
    1: npy.read_array_header_1_0,
    2: npy.read_array_header_2_0,
    3: npy.read_array_header_2_0,
}
# Another machine's long doubles, and FP8: numpy may know no such float, so it is shown raw bytes.
_FOREIGN_FLOAT = re.compile(rb"""(?s).{10}[^}]*?descr['"]\s*:\s*['"]([<>|]?)(?=f1[26]?['"])""")
_ENCRYPTED = 1


def read_npy(path: str, long_double: str | None) -> Dump:
    tensor = _tensor(path, None, partial(reading, path, "dump"), os.path.getsize(path), long_double)
    return Dump(path, {Path(path).stem: tensor}, has_names=False)


def read_npz(path: str, archive: zipfile.ZipFile, long_double: str | None) -> Dump:
    """The tensors come in the order in which they were saved."""
    if any(name.endswith(".pkl") for name in archive.namelist()):
        raise ArgumentError(f"it holds a pickle, as from torch.save, {NO_PICKLES}")
    tensors, refused = {}, {}
    for member in archive.infolist():
        name = member.filename.removesuffix(".npy")
        if (member.filename.endswith("/") and not member.file_size) or name.startswith("__MACOSX/"):
            continue
        if name in tensors or name in refused:
            raise ArgumentError(f"it holds {shown(name)} twice")
        if member.flag_bits & _ENCRYPTED:
            raise ArgumentError(f"{shown(name)} is encrypted")
        # zipfile puts no bound on how much of the other methods it unpacks at once.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ArgumentError(f"{shown(name)} is compressed by a method other than deflate")
        opener = partial(archive.open, member)
        try:
            tensors[name] = _tensor(path, name, opener, member.file_size, long_double)
        except UncomparedTypeError as error:
            refused[name] = str(error)
    return Dump(path, tensors, refused=refused)


def _tensor(
    path: str,
    member: str | None,
    opener: Callable[[], AbstractContextManager[IO[bytes]]],
    length: int,
    long_double: str | None,
) -> StoredTensor:
    what = "it" if member is None else shown(member)
    with opener() as file:
        opening = file.read(_NPY_OPENING_BYTES)  # numpy would read any length that the file claims
    if not opening.startswith(MAGIC):
        raise ArgumentError(f"{what} is not a numpy array")
    if foreign := _FOREIGN_FLOAT.match(opening):
        opening = foreign[0] + b"V" + opening[foreign.end() + 1 :]
    file = io.BytesIO(opening)
    shape, is_fortran, dtype = _npy_header(file, what)
    descr = f"{(foreign[1] or b'<').decode()}f{dtype.itemsize}" if foreign else dtype.str
    if dtype.hasobject:
        raise UncomparedTypeError(f"{what} is an object array, and so a pickle, {NO_PICKLES}")
    if dtype.names is not None:
        raise UncomparedTypeError(f"{what} is a structured array; save each field as an array")
    encoding, start = _encoding(descr, what, long_double), file.tell()
    check_fit(what, shape, encoding, length - start)
    order = ">" if descr.startswith(">") else "<"
    return StoredTensor(path, encoding, shape, opener, start, order, is_fortran, member is not None)


def _npy_header(file: IO[bytes], what: str) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    try:
        read = _NPY_HEADER_READERS[npy.read_magic(file)[0]]
        with warnings.catch_warnings(action="ignore"):  # about files from Python 2
            shape, is_fortran, dtype = read(file)
    except Exception:  # numpy lets through whatever Python's parser raises
        raise ArgumentError(f"{what} has a truncated or damaged header") from None
    if not all(type(size) is int and size >= 0 for size in shape):
        raise ArgumentError(f"{what} has a damaged header")
    return shape, is_fortran, dtype


def _encoding(descr: str, what: str, long_double: str | None) -> Encoding:
    code = descr[1:]
    if code == "f16":
        if long_double is None:
            raise ArgumentError(f"{what} holds long doubles; say which kind with --long-double")
        return LONG_DOUBLES[long_double]
    if code in NUMPY_TYPES:
        return NUMPY_TYPES[code]
    advice = "only real floats, integers and booleans are compared"
    if code in ("V1", "V2", "f1"):
        advice = ".npy cannot name bfloat16 or FP8, so save those as safetensors"
    raise UncomparedTypeError(f"{what} has the type {shown(descr)}; {advice}")


_OPENING_BYTES = 4096
# The first that matches counts: a safetensors file starts with a length, which may look like any.
_SIGNS = {
    "npy": re.escape(MAGIC),
    "safetensors": rb"....\0\0\0\0\s*\{",
    "trace": TRACE.opening,
    "npz": rb"PK(\x03\x04|\x05\x06)",
    "it is compressed: unpack it first": rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd",
    "it is a Git LFS pointer: run git lfs pull": rb"version https://git-lfs",
    f"it is a pickle, {NO_PICKLES}": rb"\x80[\x02-\x05]|(\(?[dl]p\d+|c[\w.]+\n\w+)\n|[}\]]q[\0\1]",
    "golden": rb"[\s\0\xef\xbb\xbf\xfe\xff]*[{<]",
    "it is empty": rb"\Z",
    "it is not a golden, nor a .npy, .npz or safetensors file": rb"",
}


@contextmanager
def opened(path: str, long_double: str | None = None) -> Iterator[Golden | Dump | Trace]:
    """`path` may also be a bundled golden's name, or a pipe with a golden in it."""
    with ExitStack() as stack:
        with naming_file(path):
            content = _open(path, long_double or native_long_double(), stack)
            if isinstance(content, Dump) and not (content.tensors or content.refused):
                raise ArgumentError("it holds no tensor, so there is nothing to compare")
        yield content


def _open(path: str, long_double: str | None, stack: ExitStack) -> Golden | Dump | Trace:
    if not os.path.exists(path) and path.lower() in bundled.every():
        return read_golden(bundled.path_of(path.lower()))
    if not os.path.isfile(path):
        data = read_bytes(path, MAX_DOCUMENT_BYTES)
        if (kind := _kind(data[:_OPENING_BYTES])) == "golden":
            return parse_golden(data, path)
        if kind == "trace":
            raise ArgumentError("a trace must be a file, not a pipe")
        is_dump = kind in ("npy", "npz", "safetensors")
        raise ArgumentError("a dump must be a file, not a pipe" if is_dump else kind)
    with reading(path, "file") as file:
        kind = _kind(file.read(_OPENING_BYTES))
    match kind:
        case "golden":
            return read_golden(path)
        case "trace":
            return Trace(path)
        case "npy":
            return read_npy(path, long_double)
        case "npz":
            return read_npz(path, stack.enter_context(zipfile.ZipFile(path)), long_double)
        case "safetensors":
            return read_safetensors(path)
    raise ArgumentError(kind)


def _kind(opening: bytes) -> str:
    """A format's name, or else the reason to refuse the file."""
    return next(kind for kind, sign in _SIGNS.items() if re.match(sign, opening, re.DOTALL))


def read_safetensors(path: str) -> Dump:
    entries, metadata = read_header(Path(path))
    tensors, refused, opener = {}, {}, partial(reading, path, "dump")
    for name in sorted(entries, key=_running_order):
        entry = entries[name]
        if (encoding := SAFETENSORS_TYPES.get(entry.dtype)) is None:
            refused[name] = (
                f"{shown(name)} has the type {shown(entry.dtype)}; "
                f"only {', '.join(SAFETENSORS_TYPES)} are compared"
            )
            continue
        check_fit(shown(name), entry.shape, encoding, entry.end - entry.start)
        tensors[name] = StoredTensor(path, encoding, entry.shape, opener, entry.start)
    return Dump(path, tensors, metadata=metadata, refused=refused)


def _running_order(name: str) -> tuple[bool, str, str]:
    """The format keeps no order. Our nodes come before their results, and layer 2 before 10."""
    padded = re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name)
    return not name.startswith("nodes/"), padded, name
