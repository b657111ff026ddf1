"""Cuts a plain run into steps, and sketches its outputs, loss, gradients and weights."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from hashlib import shake_128
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from exactgrad.goldens.sweeps import unique_names
from exactgrad.observers import Label
from exactgrad.scripts.threads import Stop
from exactgrad.scripts.unwinding import insist
from exactgrad.scripts.watch import Watch
from exactgrad.torch.kernels.table import Operator
from exactgrad.torch.places import Place, Places
from exactgrad.torch.schemas import Args, Kwargs, tensors_in
from exactgrad.torch_audit import digests, leaves
from exactgrad.torch_audit.plain import PlainMode, Traits, has_values, unwatched
from exactgrad.torch_audit.readers import hearing_readers
from exactgrad.torch_audit.script import TorchWatcher
from exactgrad.traces.snapshots import (
    BUFFER,
    EARLY_STEPS,
    EVALUATION,
    GRADIENT,
    INITIAL,
    LOSS,
    OUTPUT,
    PROJECTIONS,
    WEIGHT,
    Arguments,
    Sketch,
    Sketched,
    Snapshot,
    is_sketched,
)

_WIDTH, _ROWS = 1021, 64  # of a block; a prime, so that no tensor's own rows line up with it
_OUTPUT_ELEMENTS, _OUTPUT_CALLS = 1 << 14, 4  # outputs only locate a change, so a part will do
_MAX_VALUES = 4096  # of one argument in a step
_ARGUMENT_TYPES = (int, float, str)
# Of an optimizer's group, these only name the weights or choose the kernels.
_NO_SETTINGS = ("params", "param_names", "name", "foreach", "fused", "capturable", "differentiable")


@lru_cache(4096)
def _signs(name: str, count: int) -> NDArray[np.float64]:
    """From a standard hash, since two traces may come from other versions of any generator."""
    data = np.frombuffer(shake_128(name.encode()).digest(count * PROJECTIONS), np.uint8)
    return 1.0 - 2.0 * (data & 1).reshape(count, PROJECTIONS)


_COLUMN_SIGNS = torch.from_numpy(_signs("columns", _WIDTH).T.copy())


def sketch_of(tensor: Any, limit: int | None = None) -> Sketch:
    """Each projection gives an element the sign of its row times that of its column."""
    values = tensor.detach().to_dense()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    values, sketch = values.reshape(-1), np.zeros(1 + PROJECTIONS)
    count = min(values.numel(), limit or values.numel())
    with np.errstate(all="ignore"):
        for start in range(0, count, _WIDTH * _ROWS):
            size = min(count - start, _WIDTH * _ROWS)
            block = torch.empty(size + -size % _WIDTH, dtype=torch.float64, device="cpu")
            block[:size], block[size:] = values[start : start + size], 0
            rows = torch._C.TensorBase.numpy(_COLUMN_SIGNS.mm(block.view(-1, _WIDTH).T)).T
            sketch[0] += block.dot(block).item()
            sketch[1:] += (rows * _signs(f"rows {start}", _ROWS)[: len(rows)]).sum(0)
    sketch[0] = math.sqrt(sketch[0])
    return sketch


class StepLimitReached(Stop):
    pass


class _Totals:
    """Sketches of one name are added up, so that a long loop takes no more room."""

    def __init__(self) -> None:
        self._totals: dict[Sketched, tuple[int, int, Sketch]] = {}

    def add(self, kind: str, name: str, tensor: Any, limit: int | None = None) -> None:
        key = Sketched(kind, name, (), _epsilon_of(tensor.dtype))
        calls, count, total = self._totals.get(key, (0, 0, np.zeros(1 + PROJECTIONS)))
        with np.errstate(all="ignore"):
            self._totals[key] = calls + 1, count + tensor.numel(), total + sketch_of(tensor, limit)

    def take(self) -> dict[Sketched, Sketch]:
        totals, self._totals = self._totals, {}
        return {key._replace(shape=(n, size)): x for key, (n, size, x) in totals.items()}


class SketchedSteps(Places):
    """A step is over when the next begins: at a module's call, or else at a backward()."""

    def __init__(self, watcher: "SketchingWatcher") -> None:
        super().__init__(watcher.is_followed)
        self.closed = 0  # steps
        self.loss = math.nan  # of the latest
        self.trainers = {threading.get_ident()}  # and the threads that have taken a step
        self._watcher = watcher
        self._weights: dict[str, Any] = {}
        self._modules: list[tuple[Any, Label]] = []  # kept alive for the script's end
        self._sketches: dict[Sketched, Sketch] = {}
        self._outputs: dict[Sketched, Any] = {}
        self._arguments: dict[int, Arguments] = {}
        self._totals = _Totals()
        self._unswept = _Totals()  # with gradients on; no backward() may follow the last
        self._calls: Counter[str] = Counter()
        self._updates = 0

    def call(self, call: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._here.depth or self._watcher.watch.coverage.is_child:
            return super().call(call, module, *args, **kwargs)
        self._begin_next()
        result = super().call(call, module, *args, **kwargs)
        has_grad, step = torch.is_grad_enabled(), self.sweeps + 1
        is_output = has_grad and step <= EARLY_STEPS and self._is_due(step)
        if is_output or not self._here.running:
            name = self.names.spelled[self.names.explore(module)]
            with unwatched():
                if (tensor := _main_tensor(result)) is None:
                    return result
                if is_output:
                    self._note_output(name, tensor)
                if has_grad and not self._here.running:
                    self._unswept.add(EVALUATION, name, tensor, _OUTPUT_ELEMENTS)
                elif not has_grad:
                    self._totals.add(EVALUATION, name, tensor)
        return result

    def sweep(self, run: Callable[..., Any], roots: Sequence[Any], /, *args: Any, **kw: Any) -> Any:
        if self.depth:
            return super().sweep(run, roots, *args, **kw)
        if not self._watcher.watch.step():
            return run(roots, *args, **kw)
        self._begin_next()
        self._unswept.take()
        self.trainers.add(threading.get_ident())
        # Or a GPU's backward pass would run in threads of PyTorch's, which know no place.
        with torch.autograd.set_multithreading_enabled(False):
            result = super().sweep(run, roots, *args, **kw)
        with unwatched():
            is_loss = len(roots) == 1 and _can_sketch(roots[0]) and roots[0].numel() == 1
            self.loss = roots[0].real.item() if is_loss else math.nan
            if self._is_due(self.sweeps):
                asked = args[3]
                given = {} if kw["accumulate_grad"] else zip(map(id, asked), result, strict=False)
                self._note_sweep(roots[0] if is_loss else None, asked or roots, dict(given))
        return result

    def updating(self, optimizer: Any) -> None:
        """Its settings are arguments too, once for each weight, whichever kernels it calls."""
        super().updating(optimizer)
        if self.sweeps > self.closed and self._is_due(self.sweeps):
            for group in optimizer.param_groups:
                for name in (name for name in group if name not in _NO_SETTINGS):
                    given = group[name] if type(group[name]) in (list, tuple) else [group[name]]
                    values = [str(x) if type(x) is bool else x for x in given]
                    self._note_argument(
                        self.sweeps, f"{name} of the optimizer", values * len(group["params"])
                    )

    def updated(self, optimizer: Any) -> None:
        self._updates += 1

    def note_arguments(self, place: Place, traits: Traits, args: Args, kwargs: Kwargs) -> None:
        if not traits.settings or place.step <= self.closed or not self._is_due(place.step):
            return
        for index, name, default in traits.settings:
            given = args[index] if index < len(args) else kwargs.get(name, default)
            if type(given) in _ARGUMENT_TYPES or type(given) is list:
                values = given if type(given) is list else (given,)
                self._note_argument(place.step, f"{name} of {traits.name} ({place.phase})", values)

    def note_value(self, kind: str, tensor: Any) -> None:
        """By size, so that one more print leaves the other values to be compared."""
        if not (tensor.is_nested or tensor.is_quantized):
            size = tensor.numel()
            self._totals.add(kind, "numbers" if size == 1 else f"tensors of size {size:,}", tensor)

    def finish(self) -> None:
        """After the script's last line."""
        self._close()
        if self.sweeps != self._watcher.limit:
            unswept, self._outputs = self._unswept.take().items(), {}
            self._sketches = {x._replace(name=f"{x.name}#with gradients"): y for x, y in unswept}
            self._report(self.sweeps + 1)

    def state(self) -> Iterator[tuple[str, str, Any]]:
        """The weights and the buffers, each with its kind and name."""
        buffers = [
            (str(Label(name, label)), buffer)
            for module, label in self._modules
            for name, buffer in module._buffers.items()
            if name not in module._non_persistent_buffers_set and _can_sketch(buffer)
        ]
        yield from ((WEIGHT, name, x) for name, x in self._weights.items() if _can_sketch(x))
        for name, (_, x) in zip(unique_names(n for n, _ in buffers), buffers, strict=True):
            yield BUFFER, name, x

    def _note_argument(self, step: int, name: str, given: Sequence[Any]) -> None:
        for x in given:
            if type(x) in _ARGUMENT_TYPES:
                values = self._arguments.setdefault(step, {}).setdefault(name, [])
                if len(values) < _MAX_VALUES:
                    values.append(x if type(x) is str else float(x))

    def _begin_next(self) -> None:
        watch = self._watcher.watch
        if watch.stopped:
            insist(watch.stopped)
        self._close()
        if self.sweeps == self._watcher.limit:
            watch.stop(StepLimitReached())

    def _close(self) -> None:
        if self.closed < self.sweeps:
            if self._is_due(self.sweeps):
                self._report(self.sweeps)
            self._watcher.step_closed(self.sweeps)
            self.closed = self.sweeps

    def _is_due(self, step: int) -> bool:
        return is_sketched(step) or step in (self._watcher.limit, self._watcher.extra_step)

    def _note(self, kind: str, name: str, tensor: Any) -> None:
        if _can_sketch(tensor):
            self._sketches[_key(kind, name, tensor)] = sketch_of(tensor)
            self._watcher.sketched(kind, name, tensor)

    def _note_output(self, name: str, tensor: Any) -> None:
        """Sketched later: between two kernels, all that it takes has left the caches."""
        self._calls[name] += 1
        if (calls := self._calls[name]) <= _OUTPUT_CALLS:
            key = _key(OUTPUT, f"{name}#{calls}" if calls > 1 else name, tensor)
            self._outputs[key] = tensor.to_dense().reshape(-1)[:_OUTPUT_ELEMENTS].clone()

    def _note_sweep(self, loss: Any, roots: Sequence[Any], given: dict[int, Any]) -> None:
        parameters = (parameter for _, parameter in self.names.parameters())
        others = (x for x in leaves.leaves_under(roots) if isinstance(x, torch.Tensor))
        self._weights = leaves.by_name([*parameters, *others], self.names)
        self._modules = self.names.modules()
        self._note(LOSS, LOSS, loss)
        for name, weight in self._weights.items():
            if self.sweeps == 1:
                self._note(INITIAL, name, weight)
            gradient = given.get(id(weight)) if given or not weight.is_leaf else weight.grad
            self._note(GRADIENT, name, gradient)

    def _report(self, step: int) -> None:
        with unwatched():
            for kind, name, tensor in self.state():
                self._note(kind, name, tensor)
            sketches = {key: sketch_of(head) for key, head in self._outputs.items()}
        sketches |= self._sketches | self._totals.take()
        self._sketches, self._outputs, self._calls = {}, {}, Counter()
        self._watcher.snapshot(
            Snapshot(step, self._updates, sketches, self._arguments.pop(step, {}))
        )


class SketchingWatcher(TorchWatcher):
    """Stops after `limit` steps. It also sketches the `extra_step`, whichever that is."""

    def __init__(self, limit: int | None = None, extra_step: int | None = None) -> None:
        self.limit, self.extra_step = limit, extra_step

    def make_places(self) -> Places:
        self.steps = SketchedSteps(self)
        return self.steps

    def make_mode(self) -> PlainMode:
        return PlainMode(self.operation)

    @contextmanager
    def process(self, watch: Watch) -> Iterator[None]:
        def hear(kind: str, tensor: Any) -> None:
            # How far a thread has fetched ahead is luck.
            is_ours = threading.get_ident() in self.steps.trainers and not watch.coverage.is_child
            if is_ours and watch.is_running and has_values(tensor):
                with unwatched():
                    if not digests.is_unwritten(tensor):
                        self.read(kind, tensor)

        with super().process(watch), hearing_readers(hear):
            yield

    def read(self, kind: str, tensor: Any) -> None:
        """The script reads its values, or saves them."""
        self.steps.note_value(kind, tensor)

    def finished(self, names: dict[str, Any]) -> None:
        self.steps.finish()

    def operation(self, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        """Carries out a call that makes values."""
        return operator(*args, **kwargs)

    def sketched(self, kind: str, name: str, tensor: Any) -> None: ...

    def snapshot(self, snapshot: Snapshot) -> None: ...

    def step_closed(self, step: int) -> None: ...


def _key(kind: str, name: str, tensor: Any) -> Sketched:
    return Sketched(kind, name, tuple(tensor.shape), _epsilon_of(tensor.dtype))


@cache
def _epsilon_of(dtype: torch.dtype) -> float:
    is_rounded = dtype.is_floating_point or dtype.is_complex
    return float(torch.finfo(dtype).eps) if is_rounded else 0.0


def _main_tensor(result: Any) -> Any:
    """The largest, as a model may give its loss, a cache or a state too."""
    values = result.values() if isinstance(result, dict) else [result]
    return max(filter(_can_sketch, tensors_in(values)), key=torch.numel, default=None)


def _can_sketch(x: Any) -> bool:
    return (
        type(x) in (torch.Tensor, torch.nn.Parameter)
        and (x.is_floating_point() or x.is_complex())
        and not (x.is_meta or x.is_nested or torch._C._functorch.is_functorch_wrapped_tensor(x))
    )
