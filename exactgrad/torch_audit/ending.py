"""The tensors that a PyTorch script reads, saves or still holds after its last step."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from typing import Any

import torch

from exactgrad.scripts.hooks import caller, is_within, wrapped
from exactgrad.scripts.values import HELD, READ, SAVED, value_of
from exactgrad.scripts.watch import Watch
from exactgrad.torch_audit.script import host_values

# PyTorch calls these for its own ends too, as when an optimizer reads its count.
_READERS = (
    "item",
    "tolist",
    "numpy",
    "__float__",
    "__int__",
    "__index__",
    "__bool__",
    "__dlpack__",
)


@contextmanager
def noting_values(watch: Watch) -> Iterator[None]:
    def note(kind: str, tensor: Any) -> None:
        if watch.is_running and watch.threads.is_after_last_step and not watch.coverage.is_child:
            _add(watch, kind, tensor)

    def read(call: Callable[..., Any], tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_within(caller(__name__), "exactgrad", "torch", "safetensors"):
            note(READ, tensor)
        return call(tensor, *args, **kwargs)

    def always(kind: str, call: Callable[..., Any], tensor: Any, /, *a: Any, **k: Any) -> Any:
        note(kind, tensor)
        return call(tensor, *a, **k)

    def formatted(call: Callable[..., str], tensor: Any, spec: str) -> str:
        if not tensor.ndim:  # any other goes through `__repr__`
            note(READ, tensor)
        return call(tensor, spec)

    def saved(save: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        result = save(tensors, *args, **kwargs)
        for name in sorted(tensors):
            note(SAVED, tensors[name])
        return result

    wrappers: dict[str, Callable[..., Any]] = {
        **dict.fromkeys(_READERS, read),
        "__format__": formatted,
        "__repr__": partial(always, READ),
        "__array__": partial(always, READ),
        "__reduce_ex__": partial(always, SAVED),  # for `torch.save` and every other pickle
    }
    with ExitStack() as hooks:
        for name, wrapper in wrappers.items():
            hooks.enter_context(wrapped(torch.Tensor, name, wrapper))
        with suppress(ImportError):
            for name in ("save", "save_file"):
                hooks.enter_context(wrapped(import_module("safetensors.torch"), name, saved))
        yield


def note_held(watch: Watch, names: dict[str, Any], weights: Collection[torch.Size]) -> None:
    """Every module's tensors, and whatever has a weight's shape, as an average of weights has."""
    for it in watch.ending.objects(names, _is_opaque):
        kind = type(it)
        if issubclass(kind, torch.nn.Module):
            for name, buffer in it._buffers.items():
                if buffer is not None and name not in it._non_persistent_buffers_set:
                    _add(watch, HELD, buffer)
        elif issubclass(kind, torch.nn.Parameter) or (
            issubclass(kind, torch.Tensor) and not it.is_nested and it.shape in weights
        ):
            _add(watch, HELD, it)


def _is_opaque(it: Any) -> bool:
    """An optimizer's tensors are pinned with each step, and what a loader has fetched is luck."""
    kind = type(it)
    return is_within(str(kind.__module__), "torch") and not issubclass(kind, torch.nn.Module)


def _add(watch: Watch, kind: str, tensor: Any) -> None:
    if (array := host_values(tensor)) is not None:
        is_placed = kind == HELD and tensor.layout == torch.strided
        value = value_of(kind, str(tensor.dtype).removeprefix("torch."), array)
        watch.ending.add(value, tensor.data_ptr() if is_placed else 0)
