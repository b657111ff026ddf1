"""The Llama family, under Hugging Face's names for its settings and parameters."""

from dataclasses import dataclass

from exactgrad import nn
from exactgrad import softfloat as sf
from exactgrad.backends.arrays import Indices
from exactgrad.backends.formula import Scalar, select
from exactgrad.backends.selection import current_backend
from exactgrad.errors import ArgumentError
from exactgrad.hyperparameters import non_negative_bits, positive_bits
from exactgrad.models.causal import INITIAL_STD, NORM_EPS, LanguageModel, check_size, head_for
from exactgrad.nn.mixers import head_width
from exactgrad.nn.placement import Placement
from exactgrad.ops.rotary import rope_frequencies
from exactgrad.random import Generator
from exactgrad.shapes import whole_number
from exactgrad.tensors import Tensor, wrap

MIXERS = ("attention", "ssm")
FAMILY = ("llama", "mistral", "qwen2")
_TWO_PI = "6.283185307179586"
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "max_position_embeddings",
)


def _slowed(f: Scalar, factor: Scalar, low: Scalar, high: Scalar, context: Scalar) -> Scalar:
    turns = (context * f) / _TWO_PI
    share = (turns - low) / (high - low)
    blend = (1 - share) * (f / factor) + share * f
    return select(turns < low, f / factor, select(turns > high, f, blend))


@dataclass(frozen=True)
class LinearScaling:
    """Every pair turns `factor` times slower."""

    factor: float

    def __post_init__(self) -> None:
        positive_bits(self.factor, "factor")

    def frequencies(self, head_width: int, base: float) -> Tensor:
        be = current_backend()
        plain = rope_frequencies(be, head_width // 2, base)
        return wrap(be.map(lambda f, factor: f / factor, plain, self.factor))


@dataclass(frozen=True)
class Llama3Scaling:
    """Pairs that turn only a few times within the original context turn `factor` times slower."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int

    def __post_init__(self) -> None:
        positive_bits(self.factor, "factor")
        whole_number(self.original_max_position_embeddings, "original_max_position_embeddings", 1)
        low = positive_bits(self.low_freq_factor, "low_freq_factor")
        if sf.le(positive_bits(self.high_freq_factor, "high_freq_factor"), low):
            raise ArgumentError("high_freq_factor must be above low_freq_factor")

    def frequencies(self, head_width: int, base: float) -> Tensor:
        be = current_backend()
        plain = rope_frequencies(be, head_width // 2, base)
        band = self.low_freq_factor, self.high_freq_factor
        return wrap(
            be.map(_slowed, plain, self.factor, *band, self.original_max_position_embeddings)
        )


@dataclass(frozen=True)
class LlamaConfig:
    vocab_size: int = 256
    hidden_size: int = 64
    intermediate_size: int = 192
    num_hidden_layers: int = 2
    num_attention_heads: int = 4
    num_key_value_heads: int | None = None  # None: as many as there are query heads
    max_position_embeddings: int = 2048  # the commands' window; the model runs any length
    rms_norm_eps: float = NORM_EPS
    rope_theta: float = 10000.0
    tie_word_embeddings: bool = False
    mixer: str = "attention"
    head_dim: int | None = None  # None: the query heads share out hidden_size
    rope_scaling: LinearScaling | Llama3Scaling | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    model_type: str = "llama"  # "qwen2" gives q, k and v a bias
    bos_token_id: int | None = None
    eos_token_ids: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.mixer not in MIXERS:
            raise ArgumentError(f"the mixer is 'attention' or 'ssm', not {self.mixer!r:.40}")
        if self.model_type not in FAMILY:
            raise ArgumentError(f"model_type is one of {FAMILY}, not {self.model_type!r:.40}")
        for name in ("attention_bias", "mlp_bias"):
            if getattr(self, name) and self.model_type != "llama":
                raise ArgumentError(f"{self.model_type} has no {name}")
        for name in _SIZES:
            whole_number(getattr(self, name), name, 1)
        non_negative_bits(self.rms_norm_eps, "rms_norm_eps")
        positive_bits(self.rope_theta, "rope_theta")
        check_size(self, self.num_hidden_layers)

    @property
    def kv_heads(self) -> int:
        given = self.num_key_value_heads
        return self.num_attention_heads if given is None else given

    @property
    def head_width(self) -> int:
        return head_width(self.hidden_size, self.num_attention_heads, self.kv_heads, self.head_dim)

    @property
    def qkv_bias(self) -> bool:
        return self.attention_bias or self.model_type == "qwen2"

    def count_parameters(self) -> int:
        width, hidden = self.hidden_size, self.intermediate_size
        if self.mixer == "attention":
            q, kv = self.head_width * self.num_attention_heads, self.head_width * self.kv_heads
            biases = self.qkv_bias * (q + 2 * kv) + self.attention_bias * width
            mixer = 2 * width * (q + kv) + biases
        else:
            mixer = width + 3 * width * width
        layer = mixer + 3 * width * hidden + self.mlp_bias * (2 * hidden + width) + 2 * width
        tables = 1 if self.tie_word_embeddings else 2
        return tables * self.vocab_size * width + self.num_hidden_layers * layer + width


class _Layer(nn.Module):
    def __init__(
        self, config: LlamaConfig, frequencies: Tensor | None, generator: Generator | None
    ) -> None:
        width = config.hidden_size
        self._attends = config.mixer == "attention"
        if self._attends:
            self.self_attn = nn.CausalSelfAttention(
                width,
                config.num_attention_heads,
                config.kv_heads,
                head_width=config.head_width,
                rope_base=config.rope_theta,
                frequencies=frequencies,
                qkv_bias=config.qkv_bias,
                out_bias=config.attention_bias,
                generator=generator,
            )
        else:
            self.ssm = nn.StateSpace(width, generator=generator)
        self.mlp = nn.SwiGLU(
            width, config.intermediate_size, bias=config.mlp_bias, generator=generator
        )
        self.input_layernorm = nn.RMSNorm(width, config.rms_norm_eps)
        self.post_attention_layernorm = nn.RMSNorm(width, config.rms_norm_eps)

    def forward(self, x: Tensor, placement: Placement) -> Tensor:
        mix = self.self_attn if self._attends else self.ssm
        x = x + mix(self.input_layernorm(x), placement)
        return x + self.mlp(self.post_attention_layernorm(x))


class _Decoder(nn.Module):
    def __init__(self, config: LlamaConfig, generator: Generator | None) -> None:
        self.embed_tokens = nn.Embedding(
            config.vocab_size, config.hidden_size, std=INITIAL_STD, generator=generator
        )
        scaling = config.rope_scaling
        frequencies = scaling.frequencies(config.head_width, config.rope_theta) if scaling else None
        self.layers = nn.ModuleList(
            _Layer(config, frequencies, generator) for _ in range(config.num_hidden_layers)
        )
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, ids: Indices, placement: Placement) -> Tensor:
        x = self.embed_tokens(ids)
        for layer in self.layers:
            x = layer(x, placement)
        return self.norm(x)


class Llama(LanguageModel):
    """Pre-norm layers of a token mixer and SwiGLU."""

    config: LlamaConfig
    _decoder_name = "model"

    def __init__(self, config: LlamaConfig, *, generator: Generator | None = None) -> None:
        self.config = config
        self.model = _Decoder(config, generator)
        self.lm_head = head_for(self.model.embed_tokens, config.tie_word_embeddings, generator)
