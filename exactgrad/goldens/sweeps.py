"""Watches code that is written in exactgrad: a step for each derivative, and its ending."""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exactgrad import tape
from exactgrad.backends.arrays import Array, Bits, Shape
from exactgrad.goldens.golden import GRADIENTS, LOSS, OUTPUTS
from exactgrad.goldens.runs import Computed, Named, OnStep
from exactgrad.nn import Module, Parameter
from exactgrad.observers import Observer, observe, observers
from exactgrad.optim import Optimizer
from exactgrad.scripts.hooks import caller, is_within, listening, wrapped
from exactgrad.scripts.values import HELD, READ, SAVED, Value, value_of
from exactgrad.scripts.watch import Watch, Watcher
from exactgrad.scripts.weights import held_values
from exactgrad.tape import Node
from exactgrad.tensors import Tensor

PYTORCH = "PyTorch's backward() runs, and is not pinned"
_EXPORTERS = tuple(
    f"exactgrad.{name}"
    for name in ("tape", "tensors", "shapes", "ops.reductions", "models.sampling")
)


def no_step(computed: Computed) -> None:
    """For a child process, which has none."""


class Sweeps(Watcher, Observer):
    def __init__(self, on_step: OnStep, is_test: bool = False) -> None:
        """A test has no ending, and may well ask PyTorch for a second opinion."""
        self._on_step, self._is_test = on_step, is_test
        self._shapes: set[Shape] = set()  # of the leaves
        self._lock = threading.Lock()

    @contextmanager
    def process(self, watch: Watch) -> Iterator[None]:
        self._watch = watch
        with ExitStack() as hooks:
            hooks.enter_context(observe(self))
            hooks.enter_context(wrapped(Tensor, "backward", self._backward))
            hooks.enter_context(wrapped(tape, "report_derivatives", self._backward))
            hooks.enter_context(wrapped(Tensor, "__init__", self._arriving))
            hooks.enter_context(wrapped(Tensor, "numpy", self._leaving))
            if not self._is_test:
                hooks.enter_context(wrapped(Tensor, "bits", self._read))
                hooks.enter_context(wrapped(Optimizer, "step", self._update))
            hooks.enter_context(_noticing_pytorch(self._on_pytorch))
            yield

    def for_child(self) -> Callable[[], Watcher]:
        return partial(Sweeps, no_step, self._is_test)

    def swept(self, value: Array, leaves: Sequence[tuple[Node, Array]]) -> None:
        is_loss = value.size == 1
        root = Named(LOSS, LOSS, value.reshape(())) if is_loss else Named(OUTPUTS, "root", value)
        names = (str(node.label or "") or f"leaf{age}" for age, (node, _) in enumerate(leaves))
        gradients = [
            Named(GRADIENTS, name, gradient)
            for name, (_, gradient) in zip(unique_names(names), leaves, strict=True)
        ]
        # By shape and then age, not by name: an edit that only renames things still passes.
        gradients.sort(key=lambda gradient: gradient.array.shape)
        if self._watch.step():
            with self._lock:
                self._shapes.update(node.shape for node, _ in leaves)
                self._on_step(Computed([root, *gradients]))

    def differentiated(self, derivatives: Sequence[Array]) -> None:
        named = [Named(OUTPUTS, f"autograd{i}", array) for i, array in enumerate(derivatives)]
        if named and self._watch.step():
            with self._lock:
                self._shapes.update(array.shape for array in derivatives if array.ndim)
                self._on_step(Computed(named))

    def finished(self, names: dict[str, Any]) -> None:
        objects = list(self._watch.ending.objects(names, lambda it: issubclass(type(it), Tensor)))
        modules = [
            (it, [*it._paths(), *it._buffer_paths()])
            for it in objects
            if issubclass(type(it), Module)
        ]
        tensors = (it for it in objects if issubclass(type(it), Tensor))
        held = [x for x in tensors if isinstance(x, Parameter) or x.shape in self._shapes]
        weights = (x for x in held if isinstance(x, Parameter) or (x.is_leaf and x.requires_grad))
        for pair in held_values(objects, modules, weights, held, _held, lambda x: id(x._array)):
            self._watch.ending.add(*pair)

    def _backward(self, backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self not in observers():
            self._watch.strayed()
        backward(*args, **kwargs)

    def _read(self, read: Callable[[Tensor], Bits], tensor: Tensor) -> Bits:
        bits, reader = read(tensor), caller(__name__, "exactgrad.tensors")
        is_saved = reader == "exactgrad.models.storage"
        is_scripts = is_saved or not is_within(reader, "exactgrad")
        if is_scripts and self._watch.is_running and self._watch.threads.is_after_last_step:
            self._add(SAVED if is_saved else READ, bits)
        return bits

    def exported(self, array: NDArray[Any]) -> None:
        """Such as the predicted classes, from which a script works out its accuracy in numpy."""
        is_due = not self._is_test and self._watch.threads.is_after_last_step
        if is_due and not is_within(caller(__name__, *_EXPORTERS), "exactgrad"):
            self._watch.ending.add(value_of(READ, array.dtype.name, array))

    def _update(self, step: Callable[[Optimizer], None], optimizer: Optimizer) -> None:
        step(optimizer)
        self._watch.ending.updated()

    def _add(self, kind: str, bits: Bits) -> None:
        self._watch.ending.add(value_of(kind, "float32", bits.view(np.float32)))

    def _leaving(self, numpy: Callable[[Tensor], Any], tensor: Tensor) -> Any:
        array = numpy(tensor)
        if not is_within(caller(__name__, "exactgrad.tensors"), "exactgrad"):
            self._watch.round_trips.leaving(array)
        return array

    def _arriving(self, make: Callable[..., None], it: Any, data: Any, *a: Any, **k: Any) -> None:
        make(it, data, *a, **k)
        if isinstance(data, np.ndarray | np.floating) and data.dtype.kind == "f":
            self._watch.round_trips.arriving(np.asarray(data))

    def _on_pytorch(self, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_test:
            self._watch.coverage.warn(PYTORCH)
        else:
            self._watch.coverage.gap(f"{PYTORCH}; for a PyTorch script, add --torch")
        return backward(*args, **kwargs)


def _held(tensor: Tensor) -> Value:
    return value_of(HELD, "float32", tensor.bits().view(np.float32))


@contextmanager
def _noticing_pytorch(wrapper: Callable[..., Any]) -> Iterator[None]:
    """Wraps its backward pass as soon as that exists: PyTorch goes on importing afterwards."""
    is_wrapped = False

    def look(*event: Any) -> None:
        nonlocal is_wrapped
        if not is_wrapped:
            autograd = sys.modules.get("torch.autograd")
            if is_wrapped := hasattr(autograd, "_engine_run_backward"):
                hooks.enter_context(wrapped(autograd, "_engine_run_backward", wrapper))

    with ExitStack() as hooks, listening(look, "import"):
        look()
        yield


def unique_names(names: Iterable[str]) -> Iterator[str]:
    uses: Counter[str] = Counter()
    for name in names:
        uses[name] += 1
        yield f"{name}#{uses[name]}" if uses[name] > 1 else name
