"""Fast digests of any operation's inputs and results, on any device, that change no tensor."""

import ctypes
import sys
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import torch

from exactgrad.io.packages import importing
from exactgrad.torch.kernels.table import Operator
from exactgrad.torch.schemas import Args, Kwargs, by_name, tensors_in
from exactgrad.torch_audit.plain import traits_of

with importing("xxhash", advice="tracing needs xxhash: pip install xxhash"):
    from xxhash import xxh3_64_intdigest, xxh3_128

new_hash = xxh3_128
# All of it, from address 1. Not through numpy, after which PyTorch would refuse to resize a tensor.
_MEMORY = memoryview((ctypes.c_char * (sys.maxsize >> 1)).from_address(1))
_ORIGIN, _UNWRITTEN = "exactgrad_origin", 0  # an attribute of a storage
_NUMBERS, _LISTS, _WORDS = (int, float, complex), (list, tuple), (str, torch.dtype)
_Tensor, _STRIDED = torch.Tensor, torch.strided


def draws(operator: Operator, args: Args, kwargs: Kwargs) -> bool:
    """Attention is tagged as random even without dropout."""
    return traits_of(operator).is_seeded and by_name(operator, args, kwargs).get("dropout_p") != 0


def generator_digest(args: Args, kwargs: Kwargs) -> int:
    if generator := kwargs.get("generator"):
        return digest_of(generator.get_state())
    device = torch.device(kwargs.get("device") or next((x.device for x in tensors_in(args)), "cpu"))
    if device.type == "cpu":
        return digest_of(torch.get_rng_state())
    module: Any = getattr(torch, device.type, None)
    return digest_of(module.get_rng_state(device)) if hasattr(module, "get_rng_state") else 0


def inputs_digest(values: Any, writes: bool, known_by: str = _ORIGIN) -> int:
    """A tensor that an operation made is known by that result's digest, and is not read again."""
    tokens: list[Any] = []
    for x in values:
        if isinstance(x, _Tensor):
            # A custom kernel may have filled what no operation has.
            if (origin := origin_of(x, known_by)) or (origin == _UNWRITTEN and writes):
                tokens.append((origin, x.storage_offset(), x.shape, x.stride()))
            else:
                tokens.append(digest_of(x))
        elif isinstance(x, _NUMBERS):
            tokens.append(x if x == x else 0)
        elif isinstance(x, _LISTS):
            tokens.append(inputs_digest(x, writes, known_by))
        elif isinstance(x, _WORDS):
            tokens.append(_digest_of_text(x))
    return hash(tuple(tokens))  # of numbers, which is the same in every process


def origin_of(tensor: Any, known_by: str = _ORIGIN) -> int | None:
    """None for memory that numpy or a file shares, which may change without an operation."""
    if tensor.layout is not _STRIDED or tensor.is_nested:
        return None
    storage = tensor.untyped_storage()
    return getattr(storage, known_by, None) if storage.resizable() else None


def is_unwritten(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and origin_of(value) == _UNWRITTEN


def set_origin(tensor: Any, digest: int | None = _UNWRITTEN, known_by: str = _ORIGIN) -> None:
    if isinstance(tensor, _Tensor) and tensor.layout is _STRIDED and not tensor.is_nested:
        setattr(tensor.untyped_storage(), known_by, digest)


def results_digest(name: str, results: list[Any]) -> int:
    digest = _digest_of_text(name)
    for x in results:
        is_tensor = isinstance(x, _Tensor)
        digest = digest_of(x, digest) if is_tensor else xxh3_64_intdigest(repr(x).encode(), digest)
    for x in results:
        set_origin(x, digest)
    return digest


def digest_of(tensor: Any, digest: int = 0) -> int:
    """Of its type, its shape and its values in row-major order, after an earlier `digest`."""
    if tensor.layout is not _STRIDED or tensor.is_nested or tensor.is_quantized:
        for part in _dense_parts(tensor):
            digest = digest_of(part, digest)
        return digest
    digest ^= _digest_of_type(tensor.dtype, tensor.shape)
    if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
        if tensor.is_meta:
            return digest
        tensor = tensor.cpu().resolve_conj().resolve_neg().contiguous()
    if address := tensor.data_ptr():
        digest = xxh3_64_intdigest(_MEMORY[address - 1 : address - 1 + tensor.nbytes], digest)
    return digest


@lru_cache(4096)
def _digest_of_type(dtype: torch.dtype, shape: torch.Size) -> int:
    return _digest_of_text(f"{dtype}{[*shape]}")


@lru_cache(4096)
def _digest_of_text(text: Any) -> int:
    return int(xxh3_64_intdigest(str(text).encode()))


def _dense_parts(tensor: Any) -> Iterator[Any]:
    if tensor.is_nested:
        yield from tensor.unbind()
    elif tensor.is_sparse:
        yield from (tensor._indices(), tensor._values())
    else:
        yield tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
