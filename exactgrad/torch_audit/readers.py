"""The ways in which a script reads a tensor's values or saves them, most with no operation."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from typing import Any

import torch

from exactgrad.scripts.hooks import caller, is_within, wrapped
from exactgrad.scripts.values import READ, SAVED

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
def hearing_readers(note: Callable[[str, Any], None]) -> Iterator[None]:
    """`note` gets READ or SAVED, and the tensor."""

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

    def exported(save: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        for tensor in module.state_dict().values():
            note(SAVED, tensor)
        return save(module, *args, **kwargs)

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
        for kind in (torch.jit.ScriptModule, torch.jit.RecursiveScriptModule):
            for name in ("save", "save_to_buffer"):  # TorchScript pickles in C++
                hooks.enter_context(wrapped(kind, name, exported))
        with suppress(ImportError):
            for name in ("save", "save_file"):
                hooks.enter_context(wrapped(import_module("safetensors.torch"), name, saved))
        yield
