"""A PyTorch script on our arithmetic, cut into steps: a forward pass, its backward(), its update.

Only the next backward(), or the script's end, shows that an update is over. So a step is reported
late, and the observers are told meanwhile which operations are its own. A script that does not
train has a step for each model call.
"""

import random
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from exactgrad.backends.arrays import Array
from exactgrad.backends.elements import ELEMENT_TYPES
from exactgrad.backends.selection import current_backend
from exactgrad.errors import ArgumentTypeError, ExactGradError
from exactgrad.goldens.chain import ChainObserver, Event
from exactgrad.goldens.golden import GRADIENTS, LOSS, OUTPUTS, STATE
from exactgrad.goldens.runs import Computed, Named, OnStep
from exactgrad.goldens.sweeps import no_step, unique_names
from exactgrad.observers import Label, Observer, observe, observers
from exactgrad.scripts.hooks import user_line, wrapped
from exactgrad.scripts.values import RETURNED
from exactgrad.scripts.watch import Watch, Watcher
from exactgrad.torch.arrays import host_view
from exactgrad.torch.mode import ExactMode, exact, observing
from exactgrad.torch.mode import outputs as outputs_of
from exactgrad.torch.places import OPTIMIZER, Places
from exactgrad.torch.schemas import Args, Kwargs, name_of
from exactgrad.torch.streams import STREAMS
from exactgrad.torch_audit.calls import Calls, is_loading_data, outputs_in
from exactgrad.torch_audit.ending import note_held, note_value, noting_values
from exactgrad.torch_audit.leaves import by_name, leaves_under
from exactgrad.torch_audit.ranks import Spawns
from exactgrad.torch_audit.script import TorchWatcher

_FLOATS = frozenset(getattr(torch, name) for name in ELEMENT_TYPES)


def seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


class Recording(TorchWatcher, Observer):
    def __init__(self, on_step: OnStep, random: str | None = None, seed: int = 0) -> None:
        self._on_step, self._random, self._seed = on_step, random or STREAMS[0], seed

    def make_places(self) -> Places:
        self._steps = _Steps(self._on_step, self.watch, self.is_followed)
        self.spawns = Spawns(self.watch, self._on_step, self._steps.flush, self._steps.divert)
        return self._steps

    def make_mode(self) -> ExactMode:
        return _WatchedMode(self)

    @contextmanager
    def process(self, watch: Watch) -> Iterator[None]:
        """Generators start from 0, or from the rank, so a script that never seeds them repeats."""
        with (
            super().process(watch),
            exact(self._random),
            observing(self._steps.operation),
            observe(self),
            noting_values(watch),
            self.spawns.following(),
            wrapped(torch.optim.Optimizer, "__init__", self._steps.making_optimizer),
        ):
            seed_generators(self._seed)
            yield

    def for_child(self) -> Callable[[], Watcher]:
        return partial(Recording, no_step, self._random, self.spawns.starting.rank)

    def swept(self, value: Array, leaves: Sequence[Any]) -> None:
        self.watch.coverage.gap(
            "exactgrad's backward() runs, and is not pinned; for such a script, leave out --torch"
        )

    def finished(self, names: dict[str, Any]) -> None:
        self.spawns.finish()
        self._steps.finish()
        note_held(self.watch, names | {"": self._steps.trained()}, self._steps.shapes)


class _WatchedMode(ExactMode):
    def __init__(self, watcher: Recording) -> None:
        super().__init__()
        self._watcher = watcher

    def refused(self, error: ExactGradError) -> None:
        """If the script goes on, it does so on a path that plain PyTorch never takes."""
        refusal = str(error).replace(f" at {user_line()}", "")
        self._watcher.watch.coverage.gap(f"a refusal was caught: {refusal}")

    def lifted(self, tensor: torch.Tensor) -> None:
        self._watcher.lifted(tensor)

    def communicating(self, group: Any) -> None:
        self._watcher.spawns.communicating(group)


class _Called(threading.local):
    """The modules that a thread has called since its last backward(), in order."""

    def __init__(self) -> None:
        self.modules: dict[Any, None] = {}


class _Steps(Places):
    def __init__(self, on_step: OnStep, watch: Watch, is_followed: Callable[[], bool]) -> None:
        super().__init__(is_followed)
        self.shapes: set[torch.Size] = set()  # of the leaves, and of all of them in one vector
        self._watch, self._lock = watch, threading.Lock()
        self._on_step = on_step
        self._observers = [
            observer for observer in observers() if isinstance(observer, ChainObserver)
        ]
        self._called, self._calls = _Called(), Calls()
        self._inner_leaves: list[weakref.ref[Any]] = []
        self._optimizers: list[Any] = []  # of the latest update
        self._updated_modules: list[Any] = []  # kept alive as long as those, for the same names
        self._owners = _Owners({})
        self._state_types = _FLOATS if watch.follows else frozenset({torch.float32})
        # Of the step that is not yet reported:
        self._pinned: list[Named] = []
        self._leaves: list[Any] = []
        self._modules: dict[Any, None] = {}  # kept alive, or the leaves would lose their names
        self._state: list[Named] | None = None

    def call(self, call: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._called.modules[module] = None
        result = super().call(call, module, *args, **kwargs)
        if self._watch.follows and not (self.depth or self._here.running or is_loading_data()):
            self._returned(module, result)
        return result

    def _returned(self, module: Any, result: Any) -> None:
        outputs = list(outputs_in(result, str(self.names.label(module)) or type(module).__name__))
        if not (outputs and self._watch.call()):
            return
        with self._lock:
            for _, tensor in outputs if self._calls.has_swept else ():
                note_value(self._watch, RETURNED, tensor)  # in case no other step follows
            try:
                are_due = self._calls.add(outputs)
            except ArgumentTypeError as error:
                self._watch.coverage.gap(str(error))
            else:
                self._watch.ending.is_evaluating = self._calls.is_evaluating
                if are_due:
                    self._report_calls()

    def making_optimizer(self, make: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        self._calls.has_optimizer = True
        make(*args, **kwargs)

    def sweep(self, run: Callable[..., Any], roots: Sequence[Any], /, *args: Any, **kw: Any) -> Any:
        if self.depth:
            # Weakly, to lose the detached inputs in activation checkpointing.
            self._inner_leaves += map(weakref.ref, leaves_under(roots))
            return super().sweep(run, roots, *args, **kw)
        if not self._watch.step():
            return run(roots, *args, **kw)
        with self._lock, self._watch.refusals_noted(ArgumentTypeError):
            return self._step(run, roots, *args, **kw)

    def _step(self, run: Callable[..., Any], roots: Sequence[Any], /, *args: Any, **kw: Any) -> Any:
        self.report()
        asked = args[3]
        wanted = list(asked or leaves_under(roots))
        pinned = _pinned_roots(roots)
        try:
            result = super().sweep(run, roots, *args, **kw)
        except Exception:
            if self._watch.follows:  # the script may go on, and the ending has forgotten these
                self._report_calls()
            raise
        wanted += [leaf for inner in self._inner_leaves if (leaf := inner()) is not None]
        self._inner_leaves.clear()
        found = (getattr(x, "grad", None) for x in wanted) if kw["accumulate_grad"] else result
        self._swept(pinned, [p for p in zip(wanted, found, strict=False) if p[1] is not None])
        return result

    def updating(self, optimizer: Any) -> None:
        super().updating(optimizer)
        self._owners = _Owners(self._weights([optimizer]), [optimizer])

    def updated(self, optimizer: Any) -> None:
        if self._state is None:
            self._optimizers = []
        if not any(optimizer is other for other in self._optimizers):
            self._optimizers.append(optimizer)
        self._state = self._state_now()
        self._hash_ahead(STATE, self._state)
        if self._watch.follows:
            self._watch.ending.updated()
            self._updated_modules = self.names.owners_of(self._weights(self._optimizers).values())

    def operation(self, operator: Any, args: Args, kwargs: Kwargs, result: Any) -> None:
        is_followed = False
        for observer in self._observers:
            observer.backends.add(current_backend().name)
            is_followed |= observer.follows_operations
        if is_followed:
            self._follow(operator, args, outputs_of(operator, args, kwargs, result))

    def _follow(self, operator: Any, args: Args, results: list[Any]) -> None:
        for observer in self._observers:
            observer.dispatched(name_of(operator))
        _, phase, module = self.here()
        groups = [(module, results)]
        if phase == OPTIMIZER and any(observer.wants_events for observer in self._observers):
            owners = self._owners.of(args, results)
            groups = [(owner, [x]) for owner, x in zip(owners, results, strict=True)]
        for observer in self._observers:
            for name, group in groups if observer.wants_events else ():
                if arrays := [_copy_of(x) for x in group if _is_float(x)]:
                    observer.note(Event(phase, Label(name), name_of(operator), arrays))
            if phase == OPTIMIZER and self._pinned:
                observer.settle()

    def report(self) -> None:
        if self._pinned:
            pinned = self._pinned + (self._state_now() if self._state is None else self._state)
            self._pinned = []
            self._on_step(Computed(_distinct(pinned), is_late=True))

    def finish(self) -> None:
        self.report()
        if not self._calls.has_swept:
            self._report_calls()

    def flush(self) -> None:
        """Before ranks take their steps."""
        self.report()
        self._report_calls()

    def divert(self, on_step: OnStep, observer: ChainObserver) -> None:
        """In a rank."""
        self._on_step, self._observers, self._calls = on_step, [observer], Calls()

    def _report_calls(self) -> None:
        steps = self._calls.steps()
        self._called.modules = {}
        for number, outputs in enumerate(steps, 1):
            self._on_step(Computed(_distinct(outputs), has_more=number < len(steps)))

    def trained(self) -> list[Any]:
        """The last step's modules and weights, to which no variable may lead."""
        groups = (group for it in self._optimizers for group in it.param_groups)
        modules = [it for it in self._modules if next(it.parameters(), None) is not None]
        return [*modules, *(weight for group in groups for weight in group["params"])]

    def _swept(self, roots: list[Named], pairs: list[tuple[Any, Any]]) -> None:
        gradients = {id(leaf): gradient for leaf, gradient in pairs}
        # Goldens of float32 training in the first version leave out state of any other type.
        if any(gradient.dtype is not torch.float32 for gradient in gradients.values()):
            self._state_types = _FLOATS
        leaves = by_name((leaf for leaf, _ in pairs), self.names)
        self._pinned = [
            *roots,
            *(output for outputs in self._calls.steps() for output in outputs),
            *(_pinned_copy(GRADIENTS, name, gradients[id(x)]) for name, x in leaves.items()),
            *self._buffers(),
        ]
        self._hash_ahead(GRADIENTS, self._pinned)
        self._calls.has_swept = True
        self._leaves = [leaf for leaf in leaves.values() if isinstance(leaf, torch.Tensor)]
        if self._watch.rank_pid and any(map(_is_shared_weight, self._leaves)):
            self._watch.coverage.gap("a rank trains weights in shared memory, so steps may race")
        self._modules, self._called.modules, self._state = self._called.modules, {}, None
        self.shapes |= {leaf.shape for leaf in self._leaves}
        self.shapes.add(torch.Size([sum(leaf.numel() for leaf in self._leaves)]))
        self._owners = _Owners(self._weights([]))
        for observer in self._observers:
            observer.settle()

    def _hash_ahead(self, batch: str, tensors: list[Named]) -> None:
        """A rank's tensors are hashed in the first process."""
        for observer in () if self._watch.coverage.is_child else self._observers:
            observer.hash_ahead(batch, tensors)

    def _weights(self, optimizers: Sequence[Any]) -> dict[str, Any]:
        updated = (p for it in optimizers for group in it.param_groups for p in group["params"])
        return by_name([*self._leaves, *updated], self.names)

    def _state_now(self) -> list[Named]:
        state = []
        for name, weight in self._weights(self._optimizers).items():
            moments = _moments_of(weight, self._optimizers)
            state += [(name, weight), *((f"{name}/{key}", x) for key, x in moments)]
        return [_pinned_copy(STATE, name, x) for name, x in state if self._is_state(x)]

    def _is_state(self, value: Any) -> bool:
        return _is_float(value) and value.dtype in self._state_types

    def _buffers(self) -> list[Named]:
        """Those that `state_dict` would hold, such as batch norm's running statistics."""
        return [
            _pinned_copy(STATE, str(Label(name, self.names.label(module))), buffer)
            for module in self._called.modules
            for name, buffer in module._buffers.items()
            if self._is_state(buffer) and name not in module._non_persistent_buffers_set
        ]


class _Owners:
    """A parameter owns its gradient, its optimizer's tensors, and what is computed from them."""

    def __init__(self, weights: dict[str, Any], optimizers: Sequence[Any] = ()) -> None:
        self._names = WeakIdKeyDictionary()
        self._weights, self._optimizers = weights, optimizers
        self._stateful: list[int] | None = None

    def _refresh(self) -> None:
        """An optimizer makes its tensors in the course of its first step."""
        earlier, self._stateful = self._stateful, [len(it.state) for it in self._optimizers]
        for name, weight in self._weights.items() if earlier != self._stateful else ():
            moments = [moment for _, moment in _moments_of(weight, self._optimizers)]
            for tensor in (weight, weight.grad if weight.is_leaf else None, *moments):
                if tensor is not None:
                    self._names[tensor] = name

    def of(self, args: Sequence[Any], results: Sequence[Any]) -> Iterator[str]:
        """One for each result. The foreach and fused forms take lists, an item to a parameter."""
        self._refresh()
        for index, result in enumerate(results):
            row = (x[index % len(x)] if isinstance(x, list | tuple) and x else x for x in args)
            known = (self._names.get(x) for x in row if isinstance(x, torch.Tensor))
            name = self._names[result] = next(filter(None, known), "")
            yield name


def _distinct(tensors: list[Named]) -> list[Named]:
    """A dump needs distinct names."""
    names = unique_names(f"{kind}/{name}" for kind, name, _ in tensors)
    return [x._replace(name=name.partition("/")[2]) for x, name in zip(tensors, names, strict=True)]


def _pinned_roots(roots: Sequence[Any]) -> list[Named]:
    tensors = [root for root in roots if isinstance(root, torch.Tensor)]
    if len(tensors) == 1 and tensors[0].numel() == 1:
        kind = LOSS if tensors[0].dtype is torch.float32 else OUTPUTS  # which can name its type
        return [Named(kind, LOSS, _pinned_copy(kind, LOSS, tensors[0]).array.reshape(()))]
    names = unique_names(["root"] * len(tensors))
    return [_pinned_copy(OUTPUTS, *pair) for pair in zip(names, tensors, strict=True)]


def _moments_of(weight: Any, optimizers: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    for optimizer in optimizers:
        state = optimizer.state.get(weight, {})
        yield from ((key, value) for key, value in state.items() if _is_float(value))


def _pinned_copy(kind: str, name: str, tensor: Any) -> Named:
    if not _is_float(tensor) or tensor.layout != torch.strided:
        raise ArgumentTypeError(f"cannot pin {name}: it is not a dense tensor of floats on the CPU")
    return Named(kind, name, _copy_of(tensor))


def _copy_of(tensor: Any) -> Array:
    """Never a view, since PyTorch changes its tensors in place."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        while torch._C._functorch.is_gradtrackingtensor(tensor):  # as under `torch.func.grad`
            tensor = torch._C._functorch.get_unwrapped(tensor)
        with torch._C._DisableFuncTorch():
            return np.array(host_view(tensor.detach()), order="C")


def _is_shared_weight(leaf: Any) -> bool:
    return isinstance(leaf, torch.nn.Parameter) and leaf.is_shared()


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in _FLOATS and value.is_cpu
