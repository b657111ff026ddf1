"""What a script's outermost model calls return, and the step in which each is pinned.

A call that a backward() reaches is part of training, and its loss and gradients stand for it. Any
other goes with the next backward(), or is a step of its own in a script that does not train.
"""

import sys
from collections import deque
from collections.abc import Iterator, Mapping, Set, ValuesView
from dataclasses import dataclass, fields, is_dataclass
from itertools import count
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.checkpoint import CheckpointFunction

from exactgrad.backends.arrays import Array
from exactgrad.backends.elements import ELEMENT_TYPES
from exactgrad.errors import ArgumentTypeError
from exactgrad.goldens.chain import digest_of, digest_of_group
from exactgrad.goldens.golden import OUTPUTS
from exactgrad.goldens.runs import Named
from exactgrad.scripts.hooks import frames, is_within
from exactgrad.torch.arrays import host_view
from exactgrad.torch_audit.script import host_values

# Of the calls that wait. The others are kept as digests.
_MOST_WHOLE, _MOST_ELEMENTS = 32, 1 << 26
_PATIENCE = 1000  # calls after which an optimizer no longer promises a backward()


@dataclass
class _Call:
    outputs: list[Named]
    digest: str = ""  # instead of them
    is_reached: bool = False

    def reach(self, gradients: Any) -> None:
        self.is_reached = True


class Calls:
    def __init__(self) -> None:
        self.has_optimizer = self.has_swept = False
        self._waiting: list[_Call] = []
        self._elements = 0
        self._have_graphs = False
        self.is_evaluating = False  # no call since the last step could lead to a backward()

    def add(self, outputs: list[tuple[str, Any]]) -> bool:
        """Tells whether no backward() is to be expected, so that `steps` are due."""
        call = _Call([Named(OUTPUTS, name, _array_of(x)) for name, x in outputs])
        for node in filter(None, [*(x.grad_fn for _, x in outputs), *_checkpoints()]):
            node.register_prehook(call.reach)
            self._have_graphs = True
        self.is_evaluating = not self._have_graphs
        if self._is_full:
            call.outputs, call.digest = (
                [],
                digest_of_group(digest_of(x.array) for x in call.outputs),
            )
        self._waiting.append(call)
        self._elements += sum(x.array.size for x in call.outputs)
        if self.has_swept or self.has_optimizer:
            return not self.has_swept and len(self._waiting) >= _PATIENCE
        return self._is_full or not self._have_graphs

    def steps(self) -> list[list[Named]]:
        """Takes the calls that wait, but for those that a backward() has reached."""
        calls = [call for call in self._waiting if not call.is_reached]
        self._waiting, self._elements, self._have_graphs = [], 0, False
        steps = [call.outputs for call in calls if call.outputs]
        if digests := [call.digest for call in calls if call.digest]:
            digest = np.frombuffer(bytes.fromhex(digest_of_group(digests)), np.uint8)
            steps.append([Named(OUTPUTS, "later calls", digest.astype(np.float32))])
        return steps

    @property
    def _is_full(self) -> bool:
        return len(self._waiting) >= _MOST_WHOLE or self._elements > _MOST_ELEMENTS


def _checkpoints() -> list[Any]:
    """Reentrant activation checkpointing calls a module with no graph, and is itself the node."""
    forward = CheckpointFunction.forward.__code__
    return [frame.f_locals["ctx"] for frame in frames() if frame.f_code is forward]


def is_loading_data() -> bool:
    """A dataset's transforms are no model, and a loader may as well run them in a worker."""
    return any(is_within(str(it.f_globals.get("__name__")), "torch.utils.data") for it in frames())


def outputs_in(result: Any, name: str, around: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Every number in a call's result, in named tensors."""
    if isinstance(result, torch.Tensor):
        if not result.is_meta:
            yield name, torch.func.debug_unwrap(result)
    elif (array := _numbers_of(result)) is not None:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            tensor = torch.from_numpy(array)
        yield name, tensor
    elif id(result) not in around:
        around = (*around, id(result))
        if isinstance(result, Set):  # whose order is luck
            result = sorted(result, key=lambda part: _digests(outputs_in(part, name, around)))
        for key, part in _parts(result):
            yield from outputs_in(part, f"{name}.{key}", around)


def _numbers_of(result: Any) -> Array | None:
    if isinstance(result, int) and not -(2**63) <= result < 2**64:
        result = hex(result)
    if isinstance(result, str):
        result = result.encode(errors="surrogatepass")
    if isinstance(result, bytes | bytearray):
        return np.array(list(result))
    if isinstance(result, int | float | complex | np.generic | np.ndarray):
        return array if (array := np.array(result)).dtype.kind in "biufc" else None
    return None


def _digests(outputs: Iterator[tuple[str, Any]]) -> list[str]:
    return [digest_of(_array_of(x)) for _, x in outputs]


def _parts(result: Any) -> list[tuple[Any, Any]]:
    if isinstance(result, Mapping):
        return list(result.items())
    if isinstance(result, np.ndarray):  # of objects or text
        return list(enumerate(result.ravel().tolist()))
    if isinstance(result, list | tuple | deque | range | ValuesView):
        return list(zip(getattr(result, "_fields", count()), result, strict=False))
    # A cache of keys and values grows with each token, and shows in the next call's logits.
    is_cache = is_within(str(type(result).__module__), "transformers.cache_utils")
    if is_cache or isinstance(result, torch.nn.Module | type | FunctionType | ModuleType):
        return []
    if is_dataclass(result):
        return [(field.name, getattr(result, field.name, None)) for field in fields(result)]
    slots = [
        (name, getattr(result, name, None))
        for kind in reversed(type(result).__mro__)
        # Python's own, such as a path's, hold caches and what belongs to the machine.
        if "__slots__" in vars(kind) and not is_within(kind.__module__, *sys.stdlib_module_names)
        for name, member in vars(kind).items()
        if isinstance(member, MemberDescriptorType)
    ]
    return [*slots, *getattr(result, "__dict__", {}).items()]


def _array_of(tensor: Any) -> Array:
    """A copy, in its own type if a golden has that, and otherwise exactly in float64."""
    if (array := host_values(tensor)) is None:
        raise ArgumentTypeError("a model returns a tensor whose values cannot be read")
    if str(tensor.dtype).removeprefix("torch.") in ELEMENT_TYPES:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            return np.array(host_view(tensor.detach().to_dense()), order="C")
    if array.dtype.kind in "iu" and ((array > 2**53) | (array < -(2**53))).any():
        array = np.stack(np.divmod(array, 2**32), axis=-1)
    return array.astype(np.float64)
