"""A causal language model of transformers, run through the bridge, as one of `exactgrad.models`.

transformers gets a config and tensors that we have read, and never a path. So it can open no
pickle, no code and no file that a golden does not pin. It computes in float32.
"""

import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from exactgrad import nn
from exactgrad.backends.arrays import Array, checked_ids, to_host
from exactgrad.backends.backend import Backend
from exactgrad.errors import ExactGradError, FileError, ShapeError
from exactgrad.io.documents import shown
from exactgrad.io.packages import importing
from exactgrad.io.text import printable
from exactgrad.models.causal import LanguageModel, check_size
from exactgrad.models.configs import end_tokens_in
from exactgrad.models.sources import Source, config_fields, using
from exactgrad.models.storage import stored_tensors
from exactgrad.ops.define import Result, operation
from exactgrad.tape import Gradient, is_grad_enabled
from exactgrad.tensors import Tensor, wrap
from exactgrad.torch.mode import exact

with importing("transformers", advice="this model needs: pip install 'exactgrad[transformers]'"):
    import transformers

_DEFAULT_CONTEXT = 2048  # of a model whose positions have no end, such as Mamba
_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
# PyTorch's plain operations. A config could otherwise name a kernel on the Hub.
_EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}


@dataclass(frozen=True)
class TransformersConfig:
    vocab_size: int
    max_position_embeddings: int
    eos_token_ids: tuple[int, ...]
    model_class: Any
    inner: Any

    def count_parameters(self) -> int:
        with torch.device("meta"):
            return int(self.model_class(self.inner).num_parameters())


def read_config(path: Path) -> TransformersConfig:
    with using("config", path):
        fields = config_fields(path)
    kind = fields.get("model_type")
    if kind not in transformers.CONFIG_MAPPING:
        raise FileError(
            f"cannot use the config {path}: transformers {transformers.__version__} has no "
            f"model_type {shown(kind)}, and a model's own code is never run"
        )
    if fields.get("quantization_config"):
        raise FileError(f"cannot use the config {path}: quantization_config is not implemented")
    with _asking_transformers(f"use the config {path}"), using("config", path):
        inner = transformers.CONFIG_MAPPING[kind].from_dict(fields | _EAGER)
        model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(inner), None)
        if model_class is None or inner.is_encoder_decoder:
            raise FileError(f"{path} is of no causal language model: its type is {shown(kind)}")
        text = inner.get_text_config()
        contexts = (getattr(text, name, None) or 0 for name in _CONTEXT_NAMES)
        config = TransformersConfig(
            text.vocab_size,
            next((context for context in contexts if context > 0), _DEFAULT_CONTEXT),
            end_tokens_in(fields.get("eos_token_id", getattr(text, "eos_token_id", None))),
            model_class,
            text if model_class.config_class is type(text) else inner,
        )
        layers = getattr(text, "num_hidden_layers", 0)
        check_size(config, layers)
    return config


class TransformersModel(LanguageModel):
    """The whole network is one operation on our tape, whose rule is PyTorch's backward pass.

    It takes one sequence at a time, and a cache only in `last_logits`.
    """

    config: TransformersConfig

    def __init__(self, config: TransformersConfig, source: Source) -> None:
        self.config, self._network = config, _load(config, source)
        self._accepts = frozenset(inspect.signature(self._network.forward).parameters)
        self._weights = {
            name: nn.Parameter(wrap(weight.detach().numpy()))
            for name, weight in self._network.named_parameters()
        }
        self._cache: nn.KVCache | None = None
        self._past: dict[str, Any] = {}
        self._seen = np.zeros(0, np.int64)
        self._require_causal(source)

    def forward(
        self, ids: Any, attention_mask: Any = None, cache: nn.KVCache | None = None
    ) -> Tensor:
        assert attention_mask is cache is None
        return _transformers(*self._weights.values(), model=self, ids=ids)

    def last_logits(
        self, ids: Any, attention_mask: Any = None, cache: nn.KVCache | None = None
    ) -> Tensor:
        """`cache` only names the sequence: the network has its own kind, or else sees all again."""
        assert attention_mask is None
        if cache is None or cache is not self._cache:
            self._cache, self._past, self._seen = cache, {}, self._seen[:0]
        self._seen = np.append(self._seen, ids)
        options: dict[str, Any] = {"logits_to_keep": 1} if "logits_to_keep" in self._accepts else {}
        output = self.run(ids if self._past else self._seen, False, **options, **self._past)
        names = (name for name in _CACHE_NAMES if name in self._accepts)
        caches = (x for x in output.values() if isinstance(x, transformers.Cache))
        self._past = dict(zip(names, caches, strict=False))
        return wrap(output.logits[0, -1].numpy())

    def run(self, ids: Any, with_graph: bool, use_cache: bool = True, **options: Any) -> Any:
        tokens = checked_ids(ids, self.config.vocab_size)
        if tokens.ndim != 1 or tokens.size == 0:
            raise ShapeError(f"the model needs one sequence of ids, not shape {tokens.shape}")
        with _asking_transformers("run the model"), exact(), torch.set_grad_enabled(with_graph):
            batch = torch.tensor(tokens[None], dtype=torch.int64)
            return self._network(input_ids=batch, use_cache=use_cache, return_dict=True, **options)

    def gradients(self, logits: torch.Tensor, of_logits: Array) -> tuple[Any, ...]:
        """One for each parameter; None if it was not used."""
        weights, seed = list(self._network.parameters()), torch.tensor(to_host(of_logits))
        with _asking_transformers("differentiate the model"), exact():
            return tuple(torch.autograd.grad(logits, weights, seed[None], allow_unused=True))

    def _paths(self, prefix: str = "") -> Iterator[tuple[str, nn.Parameter]]:
        return ((prefix + name, weight) for name, weight in self._weights.items())

    def _require_causal(self, source: Source) -> None:
        """transformers also offers BERT as a causal model. It would see what it is to predict."""
        last = self.config.vocab_size - 1
        runs = (self.run([last // 2, then], False, use_cache=False) for then in (last // 3, last))
        one, other = (output.logits[0, 0].numpy() for output in runs)
        if not np.array_equal(one, other, equal_nan=True):
            raise FileError(
                f"{source.config_path} is of no causal language model: a token sees the next one"
            )


@operation
def _transformers(be: Backend, *weights: Array, model: TransformersModel, ids: Any) -> Result:
    logits = model.run(ids, is_grad_enabled(), use_cache=False).logits

    def backward(g: Array, *totals: Gradient) -> None:
        for total, gradient in zip(totals, model.gradients(logits, g), strict=True):
            if gradient is not None:
                total.add(lambda g: g, be.kernels.adopt(gradient.numpy()))

    return be.kernels.adopt(logits.detach().numpy()[0]), backward


def _load(config: TransformersConfig, source: Source) -> Any:
    tensors = {name: torch.from_numpy(x.read()) for name, x in stored_tensors(source).items()}
    # Building a model computes too, as with RoPE's frequencies.
    with _asking_transformers("load the model"), exact(), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        network, report = config.model_class.from_pretrained(
            None,
            config=config.inner,
            state_dict=tensors,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **_EAGER,
        )
    # transformers would go on, with random weights in the gaps.
    for name in sorted(report["missing_keys"]):
        raise FileError(f"the weights lack {name}, which {source.config_path} calls for")
    for name, stored, wanted in sorted(report["mismatched_keys"]):
        raise FileError(f"{name} has shape {(*stored,)}, but the config calls for {(*wanted,)}")
    for name in sorted(report["unexpected_keys"]):
        raise FileError(f"the weights hold {shown(name)}, which the config has no use for")
    return network.eval().requires_grad_()


@contextmanager
def _asking_transformers(action: str) -> Iterator[None]:
    """It works in silence and fetches no kernel, and its errors become ours."""
    os.environ["USE_HUB_KERNELS"] = "0"
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    try:
        yield
    except (ExactGradError, MemoryError):
        raise
    except Exception as error:  # the package raises nothing narrower
        reason = printable(" ".join(f"{type(error).__name__}: {error}".split())[:300])
        raise FileError(f"transformers cannot {action}: {reason}") from error
