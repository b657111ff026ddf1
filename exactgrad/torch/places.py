"""Where a PyTorch program is: `with Places() as places:`, then `places.here()` at any operation.

A backward operation belongs to the module that was running when its autograd node was made. Nodes
are numbered as they are made, so it is enough to note the number at each module's entry and exit.
"""

import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

import torch
from torch.nn.modules import module as modules
from torch.optim import optimizer as optimizers

from exactgrad.observers import Label
from exactgrad.scripts.hooks import wrapped

FORWARD, BACKWARD, OPTIMIZER = "forward", "backward", "optimizer"
_MAX_SPANS, _MAX_SPELLED = 1 << 18, 1 << 14
_ACCUMULATING = torch._C._functions.AccumulateGrad


class Place(NamedTuple):
    step: int  # from 1: the backward() that a forward pass leads to, or that an update follows
    phase: str
    module: str  # empty in the outermost module, and outside all


_place = partial(tuple.__new__, Place)  # without a call of Python, as every operation asks


class _Here(threading.local):
    """Where one thread is."""

    def __init__(self) -> None:
        self.depth = 0
        self.running: list[Label] = []
        self.span_starts: list[int] = []
        self.span_labels: list[Label | None] = []
        self.may_be_updating = False
        self.owners: dict[int, Label | None] = {}  # of the parameters, during a sweep

    def begin_span(self) -> None:
        starts, labels, running = self.span_starts, self.span_labels, self.running
        number = torch.autograd._get_sequence_nr()
        if starts and starts[-1] == number:
            del starts[-1], labels[-1]
        elif len(starts) == _MAX_SPANS:
            del starts[: _MAX_SPANS // 2], labels[: _MAX_SPANS // 2]
        starts.append(number)
        labels.append(running[-1] if running else None)


class Places:
    """A subclass may extend the four methods that hooks call."""

    def __init__(self, is_followed: Callable[[], bool] | None = None) -> None:
        """`is_followed` tells whether to follow the thread that asks; by default, only this one."""
        self.names = Names()
        self.sweeps = 0  # begun; activation checkpointing's nested ones do not count
        thread = threading.get_ident()
        self._is_followed = is_followed or (lambda: threading.get_ident() == thread)
        self._here = _Here()
        self._hooks = ExitStack()

    @property
    def depth(self) -> int:
        """Of this thread's sweeps in progress."""
        return self._here.depth

    def __enter__(self) -> Self:
        for handle in (
            modules.register_module_module_registration_hook(self.names.adopt),
            modules.register_module_parameter_registration_hook(self._registered),
            optimizers.register_optimizer_step_pre_hook(lambda it, *_: self.updating(it)),
            optimizers.register_optimizer_step_post_hook(lambda it, *_: self.updated(it)),
        ):
            self._hooks.enter_context(handle)
        self._hooks.enter_context(self._wrapped(torch.nn.Module, "_call_impl", self.call))
        # Tensor.backward, autograd.backward and autograd.grad all end here, however imported.
        self._hooks.enter_context(self._wrapped(torch.autograd, "_engine_run_backward", self.sweep))
        return self

    def __exit__(self, *error: object) -> None:
        self._hooks.close()

    def here(self) -> Place:
        here, spelled = self._here, self.names.spelled
        label = here.running[-1] if here.running else None
        if here.depth:
            return _place((self.sweeps, BACKWARD, spelled[label or self._maker_of_node(here)]))
        # Clipping and a hand-written update count too; an optimizer's closure does not.
        if here.may_be_updating and label is None and not torch.is_grad_enabled():
            return _place((self.sweeps or 1, OPTIMIZER, ""))
        return _place((self.sweeps + 1, FORWARD, spelled[label]))

    def call(self, call: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        here, label = self._here, self.names.explore(module)
        # One that nobody owns, such as a loss made on the spot, is part of its caller.
        here.running.append(here.running[-1] if here.running and not label.parent else label)
        here.may_be_updating = False
        here.begin_span()
        try:
            return call(module, *args, **kwargs)
        finally:
            here.running.pop()
            here.begin_span()

    def sweep(self, run: Callable[..., Any], roots: Sequence[Any], /, *args: Any, **kw: Any) -> Any:
        self.sweeps += not self._here.depth
        self._here.depth += 1
        callers, self._here.running, self._here.owners = self._here.running, [], {}
        try:
            return run(roots, *args, **kw)
        finally:
            self._here.depth -= 1
            self._here.running, self._here.may_be_updating = callers, True

    def updating(self, optimizer: Any) -> None:
        self._here.may_be_updating = True

    def updated(self, optimizer: Any) -> None:
        """An optimizer's step() has ended."""

    def _wrapped(
        self, owner: Any, name: str, method: Callable[..., Any]
    ) -> AbstractContextManager[None]:
        def wrapper(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if self._is_followed():
                return method(original, *args, **kwargs)
            return original(*args, **kwargs)

        return wrapped(owner, name, wrapper)

    def _registered(self, module: Any, name: str, parameter: Any) -> None:
        self.names.label(module)

    def _maker_of_node(self, here: _Here) -> Label | None:
        node = torch._C._current_autograd_node()
        if node is None:
            return None
        if type(node) is _ACCUMULATING:  # which has no number
            if not here.owners:
                here.owners = {id(p): name.parent for name, p in self.names.parameters()}
            return here.owners.get(id(node.variable))
        index = bisect_right(here.span_starts, node._sequence_nr())
        return here.span_labels[index - 1] if index else None


class _Spelled(dict[Label | None, str]):
    def __missing__(self, label: Label | None) -> str:
        if len(self) == _MAX_SPELLED:
            self.clear()
        return self.setdefault(label, str(label or ""))


class Names:
    """Dotted names for PyTorch's modules and parameters, which do not know their own.

    A module is named by the first parent that it gets, whether or not that is ever called.
    """

    def __init__(self) -> None:
        self._labels: WeakKeyDictionary[Any, Label] = WeakKeyDictionary()
        self._explored: WeakKeyDictionary[Any, Label] = WeakKeyDictionary()
        self.spelled = _Spelled()  # each label's dotted name

    def label(self, module: Any) -> Label:
        return self._labels.setdefault(module, Label())

    def adopt(self, parent: Any, name: str, child: Any) -> None:
        if child is None:
            return
        above, label = self.label(parent), self.label(child)
        self.spelled.clear()
        if label.parent is above:
            # `ModuleList.insert` renumbers its children without telling any hook.
            label.name = label.name if parent._modules.get(label.name) is child else name
        elif label.parent is None and not _lies_within(above, label):
            label.name, label.parent = name, above

    def explore(self, root: Any) -> Label:
        """Finds the children that no hook announced: those of a copied or unpickled model."""
        if (label := self._explored.get(root)) is None:
            label = self._explored[root] = self.label(root)
            for name, child in root.named_children():
                self.adopt(root, name, child)
                self.explore(child)
        return label

    def modules(self) -> list[tuple[Any, Label]]:
        """Oldest first."""
        return list(self._labels.items())

    def owners_of(self, parameters: Iterable[Any]) -> list[Any]:
        wanted = set(map(id, parameters))
        return [
            m for m in list(self._labels) if wanted.intersection(map(id, m._parameters.values()))
        ]

    def parameters(self) -> Iterator[tuple[Label, Any]]:
        """Oldest module first. A tied weight comes once, under its first name."""
        seen = set()
        for module, label in list(self._labels.items()):
            for name, parameter in module._parameters.items():
                if parameter is not None and id(parameter) not in seen:
                    seen.add(id(parameter))
                    yield Label(name, label), parameter


def _lies_within(label: Label | None, ancestor: Label) -> bool:
    while label is not None and label is not ancestor:
        label = label.parent
    return label is ancestor
