"""Writing with a language model. The same seed gives the same tokens on every backend."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from typing import Any

import numpy as np

from exactgrad import nn
from exactgrad import softfloat as sf
from exactgrad.backends.arrays import Array, canonical_bits, checked_ids
from exactgrad.backends.formula import Number, exp
from exactgrad.backends.selection import current_backend
from exactgrad.errors import ArgumentError, ShapeError
from exactgrad.hyperparameters import non_negative_bits, positive_bits
from exactgrad.models.causal import LanguageModel
from exactgrad.random import Generator
from exactgrad.shapes import whole_number
from exactgrad.softfloat.formats import INFINITY, ONE
from exactgrad.tape import export, no_grad
from exactgrad.tensors import Tensor, array_of


class Sampler:
    """Chooses a token from its logits. Each choice that is not greedy takes one draw."""

    def __init__(self, temperature: Number, top_k: int, top_p: Number, seed: int) -> None:
        self._is_greedy = sf.eq(non_negative_bits(temperature, "the temperature"), 0)
        self._temperature = temperature
        self._top_k = whole_number(top_k, "top_k", 0)
        self._top_p = positive_bits(top_p, "top_p")
        if self._top_p > ONE:
            raise ArgumentError(f"top_p must be at most 1, not {sf.to_decimal(self._top_p)}")
        self._generator = Generator(seed)

    def choose(self, logits: Tensor) -> int:
        be = current_backend()
        x = array_of(logits, be)
        best = int(be.argmax(x))
        largest = x[best : best + 1]
        if sf.abs(_bits(largest)) >= INFINITY:
            raise ArgumentError(f"the model's largest logit is {sf.to_decimal(_bits(largest))}")
        if self._is_greedy:
            return best
        ranked = be.argsort(x, descending=True)[: self._top_k or None]
        weights = be.map(
            lambda x, m, t: exp((x - m) / t), be.take(x, ranked), largest, self._temperature
        )

        def mass(count: int) -> int:
            """Bits of one sign sort as their numbers do. It never falls, but under `lanes`."""
            return _bits(be.sum(weights[:count]))

        kept = len(ranked)
        if self._top_p != ONE:
            kept = 1 + bisect_left(range(1, kept), sf.mul(self._top_p, mass(kept)), key=mass)
        point = sf.mul(_bits(array_of(self._generator.uniform(), be)), mass(kept))
        return int(ranked[bisect_right(range(1, kept), point, key=mass)])


def _bits(number: Array) -> int:
    return int(canonical_bits(number).item())


def default_temperature(*options: Any) -> int:
    """Greedy, unless one of sampling's other options was given."""
    return int(any(option is not None for option in options))


def continuation(
    model: LanguageModel, ids: Any, sampler: Sampler, stop: Collection[int]
) -> Iterator[tuple[int, Tensor]]:
    """Each next token with the logits that it was chosen from, up to and with one of `stop`."""
    prompt = checked_ids(ids, model.config.vocab_size)
    if prompt.ndim != 1 or prompt.size == 0:
        raise ShapeError(f"a prompt is one sequence of at least one id, not shape {prompt.shape}")
    context = model.config.max_position_embeddings
    window: list[int] = prompt[-context:].tolist()
    cache, unseen = nn.KVCache(), list(window)
    while True:
        with no_grad():
            logits = model.last_logits(unseen, cache=cache)
        token = sampler.choose(logits)
        export(np.array(token, np.int64))
        yield token, logits
        if token in stop:
            return
        window.append(token)
        unseen = [token]
        if len(window) > context:
            # Sliding by one would shift every position, and void the cache at each token.
            window = window[-((context + 1) // 2) :]
            cache, unseen = nn.KVCache(), list(window)


def generate(
    model: LanguageModel,
    ids: Any,
    max_new_tokens: int = 64,
    *,
    temperature: Number | None = None,
    top_k: int | None = None,
    top_p: Number | None = None,
    seed: int | None = None,
    on_token: Callable[[int], object] | None = None,
) -> list[int]:
    """The ids that follow `ids`, up to and with the model's end token. `on_token` streams them.

    Greedy by default, or at temperature 0. `top_k`, `top_p` or `seed` alone mean temperature 1.
    """
    if temperature is None:
        temperature = default_temperature(top_k, top_p, seed)
    sampler = Sampler(temperature, top_k or 0, 1 if top_p is None else top_p, seed or 0)
    count = whole_number(max_new_tokens, "max_new_tokens", 0)
    written = []
    for token, _ in islice(continuation(model, ids, sampler, model.config.eos_token_ids), count):
        written.append(token)
        if on_token:
            on_token(token)
    return written
