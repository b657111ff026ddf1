"""What a recipe is: a named, versioned run whose steps a golden can pin."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, TypeVar

from exactgrad import NUMERICS_VERSION
from exactgrad.models.causal import LanguageModel
from exactgrad.recipes.datasets import Example
from exactgrad.tensors import Tensor

Settings = TypeVar("Settings")


@dataclass(frozen=True)
class Step:
    """One training step, or one named case. The tensors keep their values as the run goes on."""

    loss: Tensor | None = None
    name: str = ""
    outputs: Mapping[str, Tensor] = field(default_factory=dict)
    gradients: Mapping[str, Tensor] = field(default_factory=dict)
    state: Mapping[str, Tensor] = field(default_factory=dict)  # weights and optimizer, afterwards


@dataclass(frozen=True)
class Recipe(Generic[Settings]):
    """`run` computes lazily, step by step, on the backend and under the order in force.

    `settings` is a frozen dataclass of int, bool and str fields (real numbers are decimal strings,
    so that they are stored exactly) which refuses values past its limits when it is built.
    `inputs` names the roles of the files whose bytes `run` gets, such as "text".
    """

    name: str
    version: int
    settings: type[Settings]
    run: Callable[[Settings, Mapping[str, bytes]], Iterator[Step]]
    count_steps: Callable[[Settings], int]
    inputs: tuple[str, ...] = ()


@dataclass(frozen=True)
class Bundled:
    """How to write the golden `NAME.json` that ships with exactgrad."""

    name: str
    tier: Literal["small", "medium"]
    recipe: Recipe[Any]
    settings: Any
    order: str = "runs"
    data: Mapping[str, str] = field(default_factory=dict)  # role: a file beside the golden
    numerics: int = 1


@dataclass(frozen=True)
class ModelRecipe(Generic[Settings]):
    """A recipe that runs a pretrained model on examples. It may end before `count_steps`."""

    name: str
    version: int
    settings: type[Settings]
    run: Callable[[Settings, LanguageModel, Sequence[Example]], Iterator[Step]]
    count_steps: Callable[[Settings], int]


@dataclass(frozen=True)
class Large:
    """How to write the golden `large/NAME.json`. Its settings spell out the examples."""

    tier: ClassVar[str] = "large"

    name: str
    model: str  # only to tell the user: nothing is fetched unless the command line names it
    recipe: ModelRecipe[Any]
    settings: Any
    numerics: int = NUMERICS_VERSION  # as the commands write; one that has shipped names its own
