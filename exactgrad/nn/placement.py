"""Where one call's tokens stand: after those in a cache, and between padding."""

from collections.abc import Callable, Hashable
from typing import Any, Self

import numpy as np

from exactgrad import ops
from exactgrad.backends.arrays import Indices, Shape
from exactgrad.backends.formula import Number
from exactgrad.errors import ArgumentError, ArgumentTypeError, ShapeError
from exactgrad.nn.module import Module
from exactgrad.ops.mixers import checked_mask
from exactgrad.tensors import Mask, Tensor


class KVCache:
    """What a model has seen. Pass the same one to each call, with only the new ids.

    It holds values, not graphs: no gradient reaches an earlier call.
    """

    def __init__(self) -> None:
        self._is_real: Mask | None = None
        self._states: dict[Module, tuple[Tensor, ...]] = {}

    def __len__(self) -> int:
        """The positions so far, padding included."""
        return 0 if self._is_real is None else self._is_real.shape[-1]


class Placement:
    """Made once for a forward pass. The cache grows only if its `with` block ends well.

    The mask covers the new ids, or, as in transformers, the cached positions too.
    """

    def __init__(
        self, shape: Shape, attention_mask: Any = None, cache: KVCache | None = None
    ) -> None:
        if cache is not None and not isinstance(cache, KVCache):
            raise ArgumentTypeError(f"the cache must be a KVCache, not a {type(cache).__name__}")
        self._cache = cache
        self._states: dict[Module, tuple[Tensor, ...]] = {}
        self._shared: dict[Hashable, Any] = {}
        earlier = None if cache is None else cache._is_real
        self._is_real = _all_positions(shape, attention_mask, earlier)
        total, self._is_padded = self._is_real.shape[-1], not self._is_real.all()
        first = total - shape[-1]
        self.positions: Indices = np.arange(first, total, dtype=np.int64)
        self.is_token: Mask | None = None  # of the new positions, if there is padding anywhere
        if self._is_padded:
            counts = np.add.accumulate(self._is_real, axis=-1, dtype=np.int64)
            self.positions = (counts[..., first:] - 1).clip(0)
            self.is_token = self._is_real[..., first:]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None and self._cache is not None:
            self._cache._is_real, self._cache._states = self._is_real, self._states

    def shared(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        """For what every layer would compute alike."""
        if key not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]

    def recall(self, layer: Module) -> tuple[Tensor, ...]:
        """What the layer kept at the last call; nothing at the first."""
        if self._cache is None or len(self._cache) == 0:
            return ()
        if layer not in self._cache._states:
            raise ArgumentError("this cache was filled by another model")
        return self._cache._states[layer]

    def keep(self, layer: Module, *state: Tensor) -> None:
        if self._cache is not None:
            self._states[layer] = tuple(tensor.detach() for tensor in state)

    def attend(
        self, layer: Module, q: Tensor, k: Tensor, v: Tensor, scale: Number | None = None
    ) -> Tensor:
        if earlier := self.recall(layer):
            k, v = (ops.concat(pair, -2) for pair in zip(earlier, (k, v), strict=True))
        self.keep(layer, k, v)
        return ops.attention(q, k, v, scale=scale, mask=self._is_real if self._is_padded else None)


def _all_positions(shape: Shape, mask: Any, earlier: Mask | None) -> Mask:
    if earlier is None:
        earlier = np.zeros((*shape[:-1], 0), bool)
    if earlier.shape[:-1] != shape[:-1]:
        raise ShapeError(f"ids of shape {shape} do not follow a cache of shape {earlier.shape}")
    cached = earlier.shape[-1]
    if mask is None:
        return np.concatenate([earlier, np.ones(shape, bool)], axis=-1)
    whole = (*shape[:-1], cached + shape[-1])
    if cached == 0 or np.asarray(mask, object).shape != whole:
        return np.concatenate([earlier, checked_mask(mask, shape)], axis=-1)
    is_real: Mask = checked_mask(mask, whole)
    if not np.array_equal(is_real[..., :cached], earlier):
        raise ArgumentError("the attention mask disagrees with that of the cached positions")
    return is_real
