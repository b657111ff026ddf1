"""A byte-level language model, trained on any file."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exactgrad import ops
from exactgrad import softfloat as sf
from exactgrad.backends.arrays import Indices
from exactgrad.backends.selection import current_backend
from exactgrad.errors import ArgumentError, ArgumentTypeError
from exactgrad.models import Llama, LlamaConfig
from exactgrad.models.causal import LanguageModel
from exactgrad.optim import AdamW, WarmupCosine
from exactgrad.random import Generator
from exactgrad.recipes.base import Recipe, Step
from exactgrad.recipes.settings import (
    MAX_SEED,
    MAX_STEPS,
    require_at_most,
    require_decimals,
    require_types,
    require_within,
)
from exactgrad.recipes.steps import MAX_MICRO_BATCHES, Spread, mean_of, one_by_one, update
from exactgrad.shapes import whole_number
from exactgrad.tape import no_grad
from exactgrad.tensors import Tensor, array_of

MAX_TEXT_BYTES = 2**30
MAX_SAMPLE_BYTES = 100_000
# Each is about 4 GiB: a parameter comes with a gradient and two moments.
MAX_PARAMETERS = 2**28
MAX_ACTIVATIONS = 2**30
MAX_STEP_TOKENS = 2**27

_VOCABULARY = 256
_BETAS = ("0.9", "0.95")
_MOMENTS = ("exp_avg", "exp_avg_sq")
_FINAL_LR_RATIO = "0.1"
_WEIGHT_STREAM, _BATCH_STREAM, _SAMPLE_STREAM = range(3)


def check_schedule(settings: Any) -> None:
    """The settings that every training run has, whatever its model."""
    require_types(settings)
    require_within(
        settings,
        steps=(1, MAX_STEPS),
        seed=(0, MAX_SEED),
        context=(1, 65_536),
        batch=(1, 65_536),
        warmup=(0, MAX_STEPS),
        micro_batches=(1, MAX_MICRO_BATCHES),
    )
    tokens = settings.micro_batches * settings.batch * settings.context
    if settings.micro_batches > 1:  # one batch has its own, lower limit
        require_at_most(tokens, MAX_STEP_TOKENS, "tokens a step")
    require_decimals(settings, lr=10, weight_decay=10, clip=1_000_000)


@dataclass(frozen=True)
class TrainSettings:
    steps: int = 200
    seed: int = 0
    mixer: str = "attention"
    width: int = 64
    layers: int = 2
    heads: int = 4
    kv_heads: int = 2
    hidden: int = 128
    context: int = 64
    batch: int = 12
    lr: str = "0.01"
    warmup: int = 20
    weight_decay: str = "0.1"
    clip: str = "1"  # 0 turns clipping off
    micro_batches: int = 1

    def __post_init__(self) -> None:
        check_schedule(self)
        require_within(
            self,
            width=(1, 16_384),
            layers=(1, 256),
            heads=(1, 256),
            kv_heads=(1, 256),
            hidden=(1, 65_536),
        )
        require_at_most(self._count_activations(), MAX_ACTIVATIONS, "activations a step")
        require_at_most(self.model_config().count_parameters(), MAX_PARAMETERS, "parameters")

    def model_config(self) -> LlamaConfig:
        return LlamaConfig(
            vocab_size=_VOCABULARY,
            hidden_size=self.width,
            intermediate_size=self.hidden,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            max_position_embeddings=self.context,
            tie_word_embeddings=True,
            mixer=self.mixer,
        )

    def _count_activations(self) -> int:
        """Roughly the most values alive at once: the tape's, and one layer's attention scores."""
        scores = 4 * self.heads * self.context if self.mixer == "attention" else 0
        taped = self.layers * (12 * self.width + 4 * self.hidden) + 3 * _VOCABULARY
        return self.batch * self.context * (taped + scores)


class Training:
    """AdamW on random windows of `tokens`, with a warm-up and a cosine decay."""

    def __init__(self, settings: Any, model: LanguageModel, tokens: NDArray[Any]) -> None:
        """`settings` are any that pass `check_schedule`."""
        self.settings = settings
        self.model = model
        self.spread: Spread = one_by_one
        self._text = tokens
        parameters = list(self.model.parameters())
        groups = [
            {"params": [p for p in parameters if p.ndim > 1]},
            {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0},
        ]
        self.optimizer = AdamW(groups, settings.lr, _BETAS, weight_decay=settings.weight_decay)
        self.schedule = WarmupCosine(
            self.optimizer, settings.warmup, settings.steps, _FINAL_LR_RATIO
        )

    def batch(self, number: int) -> Indices:
        """Windows [batch, context + 1] of the text, placed by the seed and `number` alone."""
        size, context = self.settings.batch, self.settings.context
        places = Generator(self.settings.seed, _BATCH_STREAM, position=number * size)
        starts = places.integers(0, len(self._text) - context, (size, 1))
        return np.asarray(self._text[starts + np.arange(context + 1)], np.int64)

    def steps(self) -> Iterator[Step]:
        """Take the steps that are left, one at a time."""
        clip = None if sf.eq(sf.parse(self.settings.clip), 0) else self.settings.clip
        while self.schedule.steps_taken < self.settings.steps:
            step = update(self.model, self.optimizer, self._set_gradients(), clip)
            self.schedule.step()
            yield step

    def restore(self, steps_taken: int, state: Mapping[str, Tensor]) -> None:
        """Go on from a step's `state`. The count of steps also places the batches and the rate."""
        parameters = dict(self.model.named_parameters())
        endings = ("", *(f".{key}" for key in _MOMENTS))
        shapes = {name + ending: p.shape for name, p in parameters.items() for ending in endings}
        for name in sorted(shapes.keys() | state.keys()):
            if name not in state or shapes.get(name) != state[name].shape:
                raise ArgumentError(f"the checkpoint does not fit the model at {name}")
        for name, parameter in parameters.items():
            parameter.copy_(state[name])
            moments = {key: state[f"{name}.{key}"] for key in _MOMENTS}
            self.optimizer.state[parameter] = {"step": steps_taken, **moments}
        self.schedule.load_state_dict({"steps_taken": steps_taken})

    def _set_gradients(self) -> Tensor:
        """For the coming step. Returns its loss."""
        taken, count = self.schedule.steps_taken, self.settings.micro_batches
        batches = [self.batch(taken * count + number) for number in range(count)]
        # A golden lists the nodes of step 1, so that step is always computed where it is watched.
        spread = self.spread if taken else one_by_one
        loss, gradients = mean_of(spread(self.model, batches))
        for name, parameter in self.model.named_parameters():
            parameter.grad = gradients[name]
        return loss


class TextTraining(Training):
    """One run. Its weights, batches and samples each have their own stream of the seed."""

    def __init__(self, settings: TrainSettings, text: bytes) -> None:
        check_length(len(text), settings.context, "bytes")
        model = Llama(settings.model_config(), generator=Generator(settings.seed, _WEIGHT_STREAM))
        super().__init__(settings, model, np.frombuffer(text, np.uint8))

    def sample(self, length: int, prompt: bytes = b"") -> bytes:
        """The `length` bytes that the model writes after `prompt`, or after the text's first."""
        if whole_number(length, "the sample's length", 0) > MAX_SAMPLE_BYTES:
            raise ArgumentError(
                f"a sample is limited to {MAX_SAMPLE_BYTES:,} bytes, not {length:,}"
            )
        if not isinstance(prompt, bytes | bytearray):
            raise ArgumentTypeError(f"the prompt must be bytes, not {type(prompt).__name__}")
        be, noise = current_backend(), Generator(self.settings.seed, _SAMPLE_STREAM)
        written = bytearray(prompt or self._text[:1].tobytes())
        with no_grad():
            for _ in range(length):
                logits = self.model(written[-self.settings.context :])[-1]
                # With Gumbel noise added, each logit is the largest with its softmax probability.
                scores = logits - ops.log(-ops.log(noise.uniform(_VOCABULARY)))
                written.append(int(be.argmax(array_of(scores, be))))
        return bytes(written[len(written) - length :])


def check_length(length: int, context: int, unit: str) -> None:
    if length == 0:
        raise ArgumentError("the text is empty")
    if length <= context:
        raise ArgumentError(
            f"the text is too short: a context of {context:,} needs {context + 1:,} {unit}, "
            f"and it has {length:,}"
        )
    if length > MAX_TEXT_BYTES:
        raise ArgumentError(
            f"the text's {length:,} {unit} are past the limit of {MAX_TEXT_BYTES:,}"
        )


TRAIN = Recipe(
    name="train",
    version=1,
    settings=TrainSettings,
    run=lambda settings, inputs: TextTraining(settings, inputs["text"]).steps(),
    count_steps=lambda settings: settings.steps,
    inputs=("text",),
)
