"""GPT-2, under Hugging Face's names for its settings and parameters."""

from dataclasses import dataclass
from typing import Literal

from exactgrad import nn, ops
from exactgrad.backends.arrays import Indices
from exactgrad.errors import ArgumentError, OutOfRangeError
from exactgrad.hyperparameters import non_negative_bits
from exactgrad.models.causal import INITIAL_STD, NORM_EPS, LanguageModel, check_size, head_for
from exactgrad.nn.mixers import join_heads, split_heads
from exactgrad.nn.placement import Placement
from exactgrad.random import Generator, default_generator
from exactgrad.shapes import whole_number
from exactgrad.tensors import Tensor

GELUS: dict[str, Literal["none", "tanh"]] = {
    "gelu": "none",
    "gelu_new": "tanh",
    "gelu_fast": "tanh",
    "gelu_pytorch_tanh": "tanh",
}


@dataclass(frozen=True)
class GPT2Config:
    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None  # None: 4 · n_embd
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = NORM_EPS
    tie_word_embeddings: bool = True
    bos_token_id: int | None = None
    eos_token_ids: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        for name in ("vocab_size", "n_positions", "n_embd", "n_layer", "n_head"):
            whole_number(getattr(self, name), name, 1)
        whole_number(self.inner_width, "n_inner", 1)
        non_negative_bits(self.layer_norm_epsilon, "layer_norm_epsilon")
        if self.n_embd % self.n_head:
            raise ArgumentError(f"n_embd {self.n_embd} is no multiple of n_head {self.n_head}")
        if self.activation_function not in GELUS:
            raise ArgumentError(
                f"activation_function {self.activation_function!r:.40} is not implemented, "
                f"only {', '.join(GELUS)}"
            )
        check_size(self, self.n_layer)

    @property
    def max_position_embeddings(self) -> int:
        return self.n_positions

    @property
    def inner_width(self) -> int:
        return 4 * self.n_embd if self.n_inner is None else self.n_inner

    def count_parameters(self) -> int:
        width, inner = self.n_embd, self.inner_width
        layer = 4 * width * (width + 1) + 2 * width * inner + inner + 5 * width
        rows = (1 if self.tie_word_embeddings else 2) * self.vocab_size + self.n_positions
        return rows * width + self.n_layer * layer + 2 * width


class _Projection(nn.Module):
    """x W + b. GPT-2 stores W as [in, out]."""

    def __init__(self, inputs: int, outputs: int, generator: Generator | None) -> None:
        draw = (generator or default_generator).normal
        self.weight = nn.Parameter(draw((inputs, outputs), std=INITIAL_STD))
        self.bias = nn.Parameter(ops.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return ops.add(ops.matmul(x, self.weight), self.bias)


class _Attention(nn.Module):
    def __init__(self, config: GPT2Config, generator: Generator | None) -> None:
        self.heads = config.n_head
        self.c_attn = _Projection(config.n_embd, 3 * config.n_embd, generator)
        self.c_proj = _Projection(config.n_embd, config.n_embd, generator)

    def forward(self, x: Tensor, placement: Placement) -> Tensor:
        n = self.heads
        all_heads = split_heads(self.c_attn(x), 3 * n)
        q, k, v = (all_heads[..., first : first + n, :, :] for first in (0, n, 2 * n))
        return self.c_proj(join_heads(placement.attend(self, q, k, v)))


class _FeedForward(nn.Module):
    def __init__(self, config: GPT2Config, generator: Generator | None) -> None:
        self.approximate = GELUS[config.activation_function]
        self.c_fc = _Projection(config.n_embd, config.inner_width, generator)
        self.c_proj = _Projection(config.inner_width, config.n_embd, generator)

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(ops.gelu(self.c_fc(x), self.approximate))


class _Layer(nn.Module):
    def __init__(self, config: GPT2Config, generator: Generator | None) -> None:
        self.ln_1 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.attn = _Attention(config, generator)
        self.ln_2 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.mlp = _FeedForward(config, generator)

    def forward(self, x: Tensor, placement: Placement) -> Tensor:
        x = x + self.attn(self.ln_1(x), placement)
        return x + self.mlp(self.ln_2(x))


class _Decoder(nn.Module):
    def __init__(self, config: GPT2Config, generator: Generator | None) -> None:
        width = config.n_embd
        self.wte = nn.Embedding(config.vocab_size, width, std=INITIAL_STD, generator=generator)
        self.wpe = nn.Embedding(config.n_positions, width, std=INITIAL_STD, generator=generator)
        self.h = nn.ModuleList(_Layer(config, generator) for _ in range(config.n_layer))
        self.ln_f = nn.LayerNorm(width, config.layer_norm_epsilon)

    def forward(self, ids: Indices, placement: Placement) -> Tensor:
        length, limit = int(placement.positions.max()) + 1, self.wpe.num_embeddings
        if length > limit:
            raise OutOfRangeError(f"{length:,} tokens are past this model's {limit:,} positions")
        x = self.wte(ids) + self.wpe(placement.positions)
        for layer in self.h:
            x = layer(x, placement)
        return self.ln_f(x)


class GPT2(LanguageModel):
    """Learned positions, then pre-norm layers of attention and a GELU network. No dropout."""

    config: GPT2Config
    _decoder_name = "transformer"

    def __init__(self, config: GPT2Config, *, generator: Generator | None = None) -> None:
        self.config = config
        self.transformer = _Decoder(config, generator)
        self.lm_head = head_for(self.transformer.wte, config.tie_word_embeddings, generator)
