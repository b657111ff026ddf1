"""What the auditor sees of a run, be it a recipe's or a script's: each step's arrays, in turn."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from exactgrad.backends.arrays import Array
from exactgrad.backends.orders import DEFAULT_ORDER, find_order
from exactgrad.backends.selection import current_backend
from exactgrad.goldens.data_files import fingerprint
from exactgrad.goldens.golden import GRADIENTS, LOSS, OUTPUTS, STATE, Header
from exactgrad.recipes.base import Recipe, Step
from exactgrad.recipes.settings import settings_to_json
from exactgrad.recipes.training import Training
from exactgrad.scripts.coverage import Note
from exactgrad.scripts.values import Value
from exactgrad.tensors import array_of, wrap


class Named(NamedTuple):
    kind: str
    name: str
    array: Array


class Computed(NamedTuple):
    """One step's tensors, in the order in which the chain covers them."""

    tensors: list[Named]
    name: str = ""
    is_late: bool = False  # the next step has begun; see `ChainObserver.settle`
    has_more: bool = False  # later steps ran before this was reported, and share its events


class Outcome(NamedTuple):
    """What a script's run leaves besides its steps."""

    ending: Sequence[Value]
    gaps: Sequence[Note]
    warnings: Sequence[Note]
    is_stopped: bool = False  # at the number of steps that was asked for
    provenance: str | None = None  # the file that `record` wrote beside the golden


OnStep: TypeAlias = Callable[[Computed], None]
# Computes from the start, on the backend and under the order in force, and reports every step.
Run: TypeAlias = Callable[[OnStep], None]


def run_of(steps: Callable[[], Iterable[Step]]) -> Run:
    def run(on_step: OnStep) -> None:
        for step in steps():
            on_step(_computed(step))

    return run


@dataclass(frozen=True)
class TrainingRun:
    """A `Run` that can also begin after some steps, from the state that they left."""

    begin: Callable[[], Training]
    steps_taken: int = 0
    state: Mapping[str, Array] = field(default_factory=dict)

    def __call__(self, on_step: OnStep) -> None:
        training = self.begin()
        if self.steps_taken:
            training.restore(self.steps_taken, {name: wrap(x) for name, x in self.state.items()})
        run_of(training.steps)(on_step)


def recipe_header(
    recipe: Recipe[Any],
    settings: Any,
    inputs: Mapping[str, bytes],
    order: str = DEFAULT_ORDER,
    bundled_files: Mapping[str, str] | None = None,
) -> Header:
    files = bundled_files or {}
    data = {role: fingerprint(content, files.get(role)) for role, content in inputs.items()}
    spelled = settings_to_json(settings)
    return Header(recipe.name, recipe.version, spelled, find_order(order).name, data)


def _computed(step: Step) -> Computed:
    be = current_backend()
    loss = {} if step.loss is None else {LOSS: step.loss}
    groups = {LOSS: loss, OUTPUTS: step.outputs, GRADIENTS: step.gradients, STATE: step.state}
    tensors = [
        Named(kind, name, array_of(group[name], be))
        for kind, group in groups.items()
        for name in sorted(group)
    ]
    return Computed(tensors, step.name)
