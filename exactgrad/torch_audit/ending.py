"""The tensors that a PyTorch script reads, saves or still holds after its last step."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

import torch
from torch.nn import Parameter

from exactgrad.scripts.hooks import is_within
from exactgrad.scripts.values import HELD, Value, value_of
from exactgrad.scripts.watch import Watch
from exactgrad.scripts.weights import held_values
from exactgrad.torch_audit.readers import hearing_readers
from exactgrad.torch_audit.script import host_values


def noting_values(watch: Watch) -> AbstractContextManager[None]:
    def note(kind: str, tensor: Any) -> None:
        if watch.is_running and watch.threads.is_after_last_step and watch.is_pinned:
            note_value(watch, kind, tensor)

    return hearing_readers(note)


def note_held(watch: Watch, names: dict[str, Any], weights: Collection[torch.Size]) -> None:
    """Every module's tensors, and whatever has a weight's shape, as an average of weights has."""
    objects = list(watch.ending.objects(names, _is_opaque))
    modules = [(it, list(_paths(it))) for it in objects if issubclass(type(it), torch.nn.Module)]
    held = [
        it
        for it in objects
        if issubclass(type(it), torch.Tensor)
        if isinstance(it, Parameter) or (not it.is_nested and it.shape in weights)
    ]
    trainable = (x for x in held if isinstance(x, Parameter) or (x.is_leaf and x.requires_grad))
    for pair in held_values(objects, modules, trainable, held, partial(_value, HELD), _address):
        watch.ending.add(*pair)


def _address(tensor: Any) -> int:
    with suppress(RuntimeError, ValueError):  # a sparse or lazy one has none
        return int(tensor.data_ptr())
    return 0


def _paths(module: Any, around: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """As `state_dict` names them, but without running its hooks."""
    passing = module._non_persistent_buffers_set
    buffers = [(name, x) for name, x in module._buffers.items() if name not in passing]
    yield from (pair for pair in (*module._parameters.items(), *buffers) if pair[1] is not None)
    around = (*around, id(module))
    for prefix, child in module._modules.items():
        if child is not None and id(child) not in around:
            yield from ((f"{prefix}.{name}", x) for name, x in _paths(child, around))


def _is_opaque(it: Any) -> bool:
    """An optimizer's tensors are pinned with each step, and what a loader has fetched is luck.

    pytest's objects lead to the fixtures of other tests.
    """
    kind, others = type(it), ("torch", "_pytest", "pluggy")
    return is_within(str(kind.__module__), *others) and not issubclass(kind, torch.nn.Module)


def note_value(watch: Watch, kind: str, tensor: Any) -> None:
    if value := _value(kind, tensor):
        watch.ending.add(value)


def _value(kind: str, tensor: Any) -> Value | None:
    if (array := host_values(tensor)) is None:
        return None
    return value_of(kind, str(tensor.dtype).removeprefix("torch."), array)
