"""What every language model offers: logits, the last position's logits, and the loss."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from exactgrad import nn, ops
from exactgrad.backends.arrays import Indices, as_ids, checked_ids, nearest_float
from exactgrad.errors import ArgumentError, ShapeError
from exactgrad.nn.placement import Placement
from exactgrad.observers import inside_module
from exactgrad.ops.mixers import checked_mask
from exactgrad.random import Generator
from exactgrad.tensors import Tensor

# 64 GiB of weights: a slip is refused, and not swapped in layer by layer.
MAX_PARAMETERS = 2**34
MAX_LAYERS = 4096
INITIAL_STD = "0.02"
# config.json shows all its bits, and a literal depends on the rounding mode that compiles it.
NORM_EPS = nearest_float("1e-5")
_NO_TARGET = -100


class Config(Protocol):
    @property
    def vocab_size(self) -> int: ...
    @property
    def max_position_embeddings(self) -> int: ...
    @property
    def eos_token_ids(self) -> tuple[int, ...]: ...
    def count_parameters(self) -> int: ...


def check_size(config: Config, layers: int) -> None:
    if layers > MAX_LAYERS:
        raise ArgumentError(f"{layers:,} layers are past the limit of {MAX_LAYERS:,}")
    if (count := config.count_parameters()) > MAX_PARAMETERS:
        raise ArgumentError(f"{count:,} parameters are past the limit of {MAX_PARAMETERS:,}")


class _TiedHead(nn.Module):
    def __init__(self, embedding: nn.Embedding) -> None:
        self.weight = embedding.weight

    def forward(self, x: Tensor) -> Tensor:
        return ops.matmul_nt(x, self.weight)


def head_for(embedding: nn.Embedding, tied: bool, generator: Generator | None) -> nn.Module:
    vocabulary, width = embedding.weight.shape
    return (
        _TiedHead(embedding) if tied else nn.Linear(width, vocabulary, False, generator=generator)
    )


class LanguageModel(nn.Module):
    """Ids are [T] or [..., T]. `attention_mask` has their shape: 1 for a token, 0 for padding."""

    config: Config
    lm_head: nn.Module
    _decoder_name: str  # of the module that turns (ids, placement) into the head's input
    _stored_names: Mapping[str, str] = {}  # where the files' names are not the usual ones

    def forward(
        self, ids: Any, attention_mask: Any = None, cache: nn.KVCache | None = None
    ) -> Tensor:
        """The logits [..., T, vocabulary] of each position's next token."""
        tokens = _sequences(ids)
        with Placement(tokens.shape, attention_mask, cache) as placement:
            return self.lm_head(getattr(self, self._decoder_name)(tokens, placement))

    def last_logits(
        self, ids: Any, attention_mask: Any = None, cache: nn.KVCache | None = None
    ) -> Tensor:
        """`model(...)[..., -1, :]`, without running the head on the other positions."""
        tokens = _sequences(ids)
        placement = Placement(tokens.shape, attention_mask, cache)
        with inside_module(self._label), placement:
            return self.lm_head(getattr(self, self._decoder_name)(tokens, placement)[..., -1, :])

    def loss(self, ids: Any, labels: Any = None, attention_mask: Any = None) -> Tensor:
        """The mean cross-entropy of each token but a sequence's first, given those before it.

        `labels` stand in for the ids as targets, position for position; −100 leaves one out.
        """
        tokens = checked_ids(ids, self.config.vocab_size)
        targets = tokens if labels is None else as_ids(labels, "labels")
        if tokens.ndim == 0 or tokens.shape[-1] < 2:
            raise ShapeError(f"a loss needs at least 2 ids in a row, not shape {tokens.shape}")
        if targets.shape != tokens.shape:
            raise ShapeError(f"labels of shape {targets.shape} do not fit ids {tokens.shape}")
        if attention_mask is None:
            return ops.cross_entropy(self(tokens[..., :-1]), targets[..., 1:])
        real = checked_mask(attention_mask, tokens.shape)
        targets = np.where(real[..., :-1] & real[..., 1:], targets[..., 1:], _NO_TARGET)
        return ops.cross_entropy(self(tokens[..., :-1], real[..., :-1]), targets)

    def _paths(self, prefix: str = "") -> Iterator[tuple[str, nn.Parameter]]:
        for name, parameter in super()._paths():
            yield prefix + self._stored_names.get(name, name), parameter


def _sequences(ids: Any) -> Indices:
    tokens = as_ids(ids)
    if tokens.ndim == 0 or tokens.size == 0:
        raise ShapeError(f"the model needs a sequence of ids, not shape {tokens.shape}")
    return tokens
