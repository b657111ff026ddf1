"""The training runs whose goldens ship with exactgrad, and the two toy tasks among them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from exactgrad import nn, ops
from exactgrad.backends.arrays import Indices
from exactgrad.optim import SGD, AdamW
from exactgrad.random import Generator
from exactgrad.recipes.base import Bundled, Recipe, Step
from exactgrad.recipes.settings import (
    MAX_SEED,
    MAX_STEPS,
    require_decimals,
    require_types,
    require_within,
)
from exactgrad.recipes.steps import descend
from exactgrad.recipes.training import TRAIN, TrainSettings
from exactgrad.tensors import Tensor

MATRIX = (("2", "-1", "0.5"), ("-0.75", "0.25", "1.5"))
OFFSET = ("0.5", "-1")


@dataclass(frozen=True)
class AffineSettings:
    steps: int = 200
    seed: int = 0
    hidden: int = 8
    batch: int = 16
    lr: str = "0.1"
    momentum: str = "0.9"
    weight_decay: str = "0.0001"

    def __post_init__(self) -> None:
        require_types(self)
        sizes = dict.fromkeys(("hidden", "batch"), (1, 4096))
        require_within(self, steps=(1, MAX_STEPS), seed=(0, MAX_SEED), **sizes)
        require_decimals(self, lr=10, momentum=1, weight_decay=10)


def perceptron(settings: AffineSettings) -> nn.Module:
    """Two layers, which are to recover the affine map of MATRIX and OFFSET from examples."""
    weights = Generator(settings.seed)
    return nn.Sequential(
        nn.Linear(len(MATRIX[0]), settings.hidden, generator=weights),
        nn.ReLU(),
        nn.Linear(settings.hidden, len(MATRIX), generator=weights),
    )


def fit_affine(model: nn.Module, settings: AffineSettings) -> Iterator[Step]:
    optimizer = SGD(
        model.parameters(), settings.lr, settings.momentum, weight_decay=settings.weight_decay
    )
    examples = Generator(settings.seed, stream=1)
    for _ in range(settings.steps):
        x = examples.uniform((settings.batch, len(MATRIX[0])), -1, 1)
        y = ops.matmul_nt(x, MATRIX) + OFFSET
        yield descend(model, optimizer, ops.mse(model(x), y))


AFFINE = Recipe(
    name="affine",
    version=1,
    settings=AffineSettings,
    run=lambda settings, inputs: fit_affine(perceptron(settings), settings),
    count_steps=lambda settings: settings.steps,
)


_MARKER, _VOCABULARY = 0, 3


@dataclass(frozen=True)
class ClassifierSettings:
    steps: int = 60
    seed: int = 0
    length: int = 5
    width: int = 6
    batch: int = 6
    lr: str = "0.05"

    def __post_init__(self) -> None:
        require_types(self)
        sizes = {"length": (2, 256), "width": (1, 256), "batch": (1, 256)}
        require_within(self, steps=(1, MAX_STEPS), seed=(0, MAX_SEED), **sizes)
        require_decimals(self, lr=10)

    @property
    def classes(self) -> int:
        return self.length // 2 + 1


class Classifier(nn.Module):
    """An FNet that tells how far round a ring of tokens a marker is from the first one.

    It has no position embedding and averages over the positions, so only the Fourier transform
    can tell it where a token stands. Its real part cannot tell left from right.
    """

    def __init__(self, settings: ClassifierSettings) -> None:
        width, weights = settings.width, Generator(settings.seed)
        self.embed = nn.Embedding(_VOCABULARY, width, generator=weights)
        self.norm = nn.RMSNorm(width)
        self.hidden = nn.Linear(width, width, generator=weights)
        self.head = nn.Linear(width, settings.classes, generator=weights)

    def forward(self, ids: Indices) -> Tensor:
        x = self.embed(ids)
        x = self.norm(x + ops.fnet(x))
        return self.head(ops.relu(self.hidden(x)).mean(-2))


def ring_examples(generator: Generator, count: int, length: int) -> tuple[Indices, Indices]:
    """Sequences of filler tokens with one marker each, and their classes."""
    ids = generator.integers(_MARKER + 1, _VOCABULARY, (count, length))
    places = generator.integers(0, length, count)
    ids[np.arange(count), places] = _MARKER
    return ids, np.minimum(places, length - places)


def fit_classifier(model: Classifier, settings: ClassifierSettings) -> Iterator[Step]:
    optimizer = AdamW(model.parameters(), settings.lr)
    source = Generator(settings.seed, stream=1)
    for _ in range(settings.steps):
        ids, classes = ring_examples(source, settings.batch, settings.length)
        one_hot = classes[:, None] == np.arange(settings.classes)
        yield descend(model, optimizer, ops.soft_cross_entropy(model(ids), one_hot))


CLASSIFIER = Recipe(
    name="fnet-classifier",
    version=1,
    settings=ClassifierSettings,
    run=lambda settings, inputs: fit_classifier(Classifier(settings), settings),
    count_steps=lambda settings: settings.steps,
)


RECIPES = (AFFINE, CLASSIFIER, TRAIN)

_CORPUS = {"text": "corpus.txt"}
_TINY = TrainSettings(
    steps=100, width=8, layers=1, heads=2, kv_heads=1, hidden=6, context=6, batch=1, lr="0.02"
)
_TINY_SSM = replace(
    _TINY, mixer="ssm", steps=24, seed=1, width=6, context=5, batch=2, warmup=2, lr="0.05"
)
# No size is a multiple of a vector, tile or run, and the positions fill more than one run.
_RAGGED = TrainSettings(
    steps=2, seed=2, width=78, heads=3, kv_heads=1, hidden=261, context=263, batch=2, warmup=1
)
_RAGGED_SSM = replace(_RAGGED, mixer="ssm", seed=3, width=67, hidden=93, context=301, batch=3)

BUNDLED = (
    Bundled("mlp-affine", "small", AFFINE, AffineSettings()),
    # Over 256 examples a batch, or the two orders would agree.
    Bundled("mlp-sequential", "small", AFFINE, AffineSettings(steps=20, batch=300), "sequential"),
    Bundled("fnet-classifier", "small", CLASSIFIER, ClassifierSettings()),
    Bundled("ssm-tiny", "small", TRAIN, _TINY_SSM, data=_CORPUS),
    Bundled("transformer-tiny", "small", TRAIN, _TINY, data=_CORPUS),
    Bundled("ssm-ragged", "medium", TRAIN, _RAGGED_SSM, data=_CORPUS),
    Bundled("transformer-ragged", "medium", TRAIN, _RAGGED, data=_CORPUS),
)
