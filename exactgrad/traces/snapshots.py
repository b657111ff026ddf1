"""What a trace knows of a step's tensors: a sketch of each, and how far noise moves it."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from exactgrad.scripts.values import READ, SAVED

PROJECTIONS = 16
EARLY_STEPS = 100  # in which modules' outputs are sketched, and which an envelope covers by default

# A tensor's norm, and then its products with fixed vectors of signs.
Sketch: TypeAlias = NDArray[np.float64]
# The numbers and words that a step's calls were given, named like "eps of layer_norm (forward)".
Arguments: TypeAlias = dict[str, list[float | str]]

# In the order in which a step makes them. An evaluation is a model's output without gradients,
# and the last two are whatever the script takes out of PyTorch, such as a metric or a checkpoint.
_OF_MODELS = ("initial weight", "output", "loss", "gradient", "weight", "buffer", "evaluation")
INITIAL, OUTPUT, LOSS, GRADIENT, WEIGHT, BUFFER, EVALUATION = _OF_MODELS
KINDS = (*_OF_MODELS, READ, SAVED)
INCIDENTAL = (OUTPUT, READ, SAVED)  # a refactoring may mean these to change


class Sketched(NamedTuple):
    kind: str
    name: str
    shape: tuple[int, ...]
    epsilon: float  # of its type


@dataclass
class Snapshot:
    step: int  # one more than the last, for what a script ends with
    updates: int = 0  # calls of an optimizer's step() so far
    sketches: dict[Sketched, Sketch] = field(default_factory=dict)
    arguments: Arguments = field(default_factory=dict)


@dataclass
class Envelope:
    """For each step and tensor, the farthest that any noisy run was from the plain one."""

    runs: int
    epsilon: float = 0.0  # of the narrowest type that was moved
    radii: dict[int, dict[Sketched, float]] = field(default_factory=dict)
    computed: set[str] = field(default_factory=set)  # the arguments that noise moves too

    @property
    def is_narrow(self) -> bool:
        return self.epsilon > 2**-23


def is_sketched(step: int) -> bool:
    """Early steps tell most. Later ones are thinned out, to keep the file small."""
    return step <= 20 or step % (10 if step <= 200 else 50) == 0


def distance(a: Sketch, b: Sketch) -> float:
    """An estimate of the norm of two tensors' difference; infinite if either is not finite."""
    with np.errstate(all="ignore"):
        length = math.hypot(*(a[1:] - b[1:]).tolist()) / math.sqrt(PROJECTIONS)
    return math.inf if math.isnan(length) else length
