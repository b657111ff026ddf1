"""A sum or a product from a step's dump, called again in its own shapes, for `reveal` to probe."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from exactgrad.backends.arrays import Array
from exactgrad.errors import ArgumentError, FileError
from exactgrad.io.documents import shown
from exactgrad.io.files import reading
from exactgrad.reveal.blackbox import BlackBox
from exactgrad.torch_audit import digests
from exactgrad.torch_audit.dumps import SUMS


@contextmanager
def opened(path: str, node: str, at: str | None) -> Iterator[BlackBox]:
    """`node` is an operation's number or one of its tensors, and `at` an index of its result."""
    threads = torch.get_num_threads()
    try:
        yield _DumpedSum(path, node).box(at)
    finally:
        torch.set_num_threads(threads)


class _DumpedSum:
    def __init__(self, path: str, node: str) -> None:
        if not (number := re.match(r"(?:nodes/)?([0-9]{1,9})(?:/|$)", node)):
            raise ArgumentError(f"after {path}: give an operation's number, or a name from diff")
        with reading(path, "dump"):
            pass  # for its errors
        try:
            with safe_open(path, "pt") as file:
                self._load(file, f"nodes/{int(number[1]):06}/")
            result = self._operator(*self._args, **self._kwargs)
        except ArgumentError:
            raise
        except (SafetensorError, LookupError, TypeError, ValueError, RuntimeError) as error:
            problem = shown(str(error).partition("\n")[0])
            raise FileError(f"{path} is no usable dump of trace --dump-step: {problem}") from None
        if digests.digest_of(result) != digests.digest_of(self._result):
            raise ArgumentError(
                f"PyTorch here gives other bits for {self._name} than the dump holds; "
                "run reveal on the machine, and with the settings, that wrote it"
            )

    def _load(self, file: Any, prefix: str) -> None:
        metadata, names = file.metadata(), file.keys()
        calls = json.loads(metadata["sums"])
        if not (name := next((x for x in names if x.startswith(prefix)), None)):
            raise ArgumentError(f"the dump has no {prefix[:-1]}")
        self._name = name.rpartition("/")[0]
        if (call := calls.get(self._name)) is None:
            known = ", ".join(dict.fromkeys(x.partition(".")[0] for x in SUMS))
            raise ArgumentError(f"{self._name} is no sum of floats; reveal knows {known}")
        self._operator, self._kwargs = SUMS[call["operator"]], call["kwargs"]
        self._result = file.get_tensor(f"{self._name}/result0")
        self._args = [
            _laid_out(file.get_tensor(f"{self._name}/input{n}"), **layout)
            for n, layout in enumerate(call["layouts"])
        ] + call["others"]
        if call["operator"].startswith("sum."):
            self._kwargs["dtype"] = self._result.dtype
        self._count = len(call["layouts"])
        torch.set_num_threads(int(metadata["threads"]))

    def box(self, at: str | None) -> BlackBox:
        index = self._index(at)
        if self._count == 3:
            self._args[0].zero_()  # the bias
        slots = self._terms(index) if self._count == 1 else self._factors(index)

        def call(*arrays: Array) -> float:
            for slot, array in zip(slots, arrays, strict=True):
                slot.copy_(torch.from_numpy(array).view(slot.shape))
            return float(self._operator(*self._args, **self._kwargs)[index])

        return BlackBox(call, len(slots) == 2, slots[0].numel())

    def _index(self, at: str | None) -> tuple[int, ...]:
        shape = self._result.shape
        words = ["0"] * len(shape) if at is None else at.strip("[] ").replace(",", " ").split()
        index = tuple(int(x) if re.fullmatch("[0-9]{1,18}", x) else math.inf for x in words)
        if len(index) != len(shape) or any(i >= n for i, n in zip(index, shape, strict=True)):
            raise ArgumentError(f"--at must be an index of the result, whose shape is {[*shape]}")
        return tuple(map(int, index))

    def _terms(self, index: tuple[int, ...]) -> list[Any]:
        """In row-major order."""
        x, axes = self._args[0], self._args[1] if self._args[1:] else None
        summed = {axis % max(x.ndim, 1) for axis in axes or range(x.ndim)}
        if len(index) == x.ndim:  # `keepdim`
            index = tuple(i for axis, i in enumerate(index) if axis not in summed)
        kept = iter(index)
        return [x[tuple(slice(None) if axis in summed else next(kept) for axis in range(x.ndim))]]

    def _factors(self, index: tuple[int, ...]) -> list[Any]:
        a, b = self._args[self._count - 2 : self._count]
        return [a[index[: a.ndim - 1]], b if b.ndim == 1 else b.mT[(*index[:-2], index[-1])]]


def _laid_out(values: Any, strides: list[int], offset: int, device: str) -> Any:
    """As it was, since a kernel is chosen by the layout, and may go by the address too."""
    span = 1 + sum((n - 1) * stride for n, stride in zip(values.shape, strides, strict=True))
    room = torch.zeros(offset + span, dtype=values.dtype, device=device)
    return room.as_strided(values.shape, strides, offset).copy_(values)
