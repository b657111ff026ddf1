"""Scoring, generating and fine-tuning with a pretrained model, and the large tier of such runs.

The goldens of that tier ship without the weights.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from exactgrad import ops
from exactgrad.errors import ArgumentError
from exactgrad.models.causal import LanguageModel
from exactgrad.models.sampling import Sampler, continuation
from exactgrad.ops.losses import IGNORED_ID
from exactgrad.recipes.base import Large, ModelRecipe, Step
from exactgrad.recipes.datasets import Example, check_range, parse_ids
from exactgrad.recipes.settings import (
    MAX_CONTEXT,
    MAX_STEPS,
    require_at_most,
    require_context,
    require_decimals,
    require_types,
    require_within,
)
from exactgrad.recipes.training import MAX_ACTIVATIONS, Training, check_length, check_schedule
from exactgrad.tape import no_grad
from exactgrad.tensors import Tensor


@dataclass(frozen=True)
class ScoreSettings:
    context: int
    stride: int
    grads: bool = False
    ids: str = ""  # the examples, spelled out if they are few
    bridged: bool = False  # transformers' model ran, through the bridge

    def __post_init__(self) -> None:
        require_types(self)
        require_within(self, context=(2, MAX_CONTEXT), stride=(1, self.context - 1))


def count_targets(window: Example) -> int:
    return int(np.count_nonzero(window.labels[1:] != IGNORED_ID))


def windows_of(examples: Sequence[Example], settings: ScoreSettings) -> list[Example]:
    """Overlapping pieces that fit the context. Each target counts in the first that holds it."""
    windows = []
    for ids, labels in examples:
        start = covered = 0
        while covered < len(ids):
            end = start + settings.context
            window = Example(ids[start:end], labels[start:end].copy())
            window.labels[: covered - start] = IGNORED_ID
            if count_targets(window):
                windows.append(window)
            start, covered = start + settings.stride, end
    if not windows:
        raise ArgumentError(
            "there is nothing to score: that takes at least 2 tokens in a row, "
            f"the second not labelled {IGNORED_ID}"
        )
    return windows


def score(
    settings: ScoreSettings,
    model: LanguageModel,
    examples: Sequence[Example],
    progress: Callable[[int], None] = lambda done: None,
) -> Iterator[Step]:
    """One step. Each window's loss counts by its share of the targets; a lone one's is kept."""
    require_context(settings.context - 1, model.config.max_position_embeddings)
    windows = windows_of([check_range(x, model.config.vocab_size) for x in examples], settings)
    logits = (max(len(window.ids) for window in windows) - 1) * model.config.vocab_size
    require_at_most(logits, MAX_ACTIVATIONS, "logits a window (lower --context)")
    counts = [count_targets(window) for window in windows]
    shares, losses = Tensor(counts) / sum(counts), []
    model.zero_grad()
    for index, window in enumerate(windows):
        with nullcontext() if settings.grads else no_grad():
            loss = model.loss(*window)
        if settings.grads:
            loss.backward(shares[index])
        losses.append(loss.numpy())
        progress(index + 1)
    by_window = Tensor(np.stack(losses))
    gradients = {name: p.grad for name, p in model.named_parameters()} if settings.grads else {}
    yield Step(ops.sum(by_window * shares), outputs={"losses": by_window}, gradients=gradients)


SCORE = ModelRecipe("score", 1, ScoreSettings, score, count_steps=lambda settings: 1)


@dataclass(frozen=True)
class GenerateSettings:
    ids: str = ""  # the prompt
    stop: str = ""  # the end tokens
    max_new_tokens: int = 64
    temperature: str = "0"
    top_k: int = 0
    top_p: str = "1"
    seed: int = 0
    bridged: bool = False

    def __post_init__(self) -> None:
        require_types(self)
        require_within(self, max_new_tokens=(1, MAX_STEPS))
        require_decimals(self, temperature=1_000_000, top_p=1)
        self.sampler()

    def sampler(self) -> Sampler:
        return Sampler(self.temperature, self.top_k, self.top_p, self.seed)


def generate(
    settings: GenerateSettings,
    model: LanguageModel,
    examples: Sequence[Example],
    on_token: Callable[[int], None] = lambda token: None,
) -> Iterator[Step]:
    if len(examples) != 1:
        raise ArgumentError(f"there must be one prompt, not {len(examples):,}")
    tokens = continuation(model, examples[0].ids, settings.sampler(), parse_ids(settings.stop))
    for token, logits in islice(tokens, settings.max_new_tokens):
        on_token(token)
        yield Step(outputs={"logits": logits, "token": Tensor(token)})


GENERATE = ModelRecipe(
    "generate", 1, GenerateSettings, generate, count_steps=lambda settings: settings.max_new_tokens
)


@dataclass(frozen=True)
class FinetuneSettings:
    steps: int = 100
    seed: int = 0
    context: int = 128
    batch: int = 4
    lr: str = "0.0001"
    warmup: int = 10
    weight_decay: str = "0.1"
    clip: str = "1"  # 0 turns clipping off
    micro_batches: int = 1

    def __post_init__(self) -> None:
        check_schedule(self)


def finetuning(
    settings: FinetuneSettings, model: LanguageModel, examples: Sequence[Example]
) -> Training:
    """Its steps change the model."""
    (text,), config = examples, model.config
    require_context(settings.context, config.max_position_embeddings)
    check_length(len(text.ids), settings.context, "tokens")
    logits = settings.batch * settings.context * config.vocab_size
    require_at_most(logits, MAX_ACTIVATIONS, "logits a step")
    return Training(settings, model, check_range(text, config.vocab_size).ids)


def finetune(
    settings: FinetuneSettings, model: LanguageModel, examples: Sequence[Example]
) -> Iterator[Step]:
    return finetuning(settings, model, examples).steps()


FINETUNE = ModelRecipe(
    "finetune", 1, FinetuneSettings, finetune, count_steps=lambda settings: settings.steps
)


RECIPES: tuple[ModelRecipe[Any], ...] = (SCORE, GENERATE, FINETUNE)

_SMOLLM2, _DISTILGPT2 = "HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"
# "The quick brown fox jumps over the lazy dog.", for SmolLM2 between two special tokens.
_SMOLLM2_IDS = "1 504 2365 6354 16438 27003 690 260 23790 2767 30 2"
_DISTILGPT2_IDS = "464 2068 7586 21831 18045 625 262 16931 3290 13"

_GREEDY = GenerateSettings("504 2365 6354 16438", "0", 8)
_SAMPLED = GenerateSettings(
    "464 2068 7586 21831", "50256", 8, "0.8", top_k=400, top_p="0.9", seed=1
)
_SMOLLM2_SCORE = ScoreSettings(8192, 4096, True, _SMOLLM2_IDS)
_DISTILGPT2_SCORE = ScoreSettings(1024, 512, True, _DISTILGPT2_IDS)

LARGE = (
    Large("smollm2-score", _SMOLLM2, SCORE, _SMOLLM2_SCORE, numerics=1),
    Large("smollm2-generate", _SMOLLM2, GENERATE, _GREEDY, numerics=1),
    Large("distilgpt2-score", _DISTILGPT2, SCORE, _DISTILGPT2_SCORE, numerics=1),
    Large("distilgpt2-generate", _DISTILGPT2, GENERATE, _SAMPLED, numerics=1),
)
