"""Scaled dot-product attention, a block of queries at a time, so that no T × T matrix is whole.

The R query heads of a group are stacked into one matrix of R · Tq rows, so dk and dv sum over
(head in the group, query) as they stand. A block stops at the last key that it can see: the masked
terms after that are +0, and neither these sums nor a gradient can be −0. Under an order that
is no chain, the number of terms shapes the sum, so there is one block.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from exactgrad.arith import fused
from exactgrad.arith.elementary import rsqrt
from exactgrad.arith.softmax import logit_gradient, safe_softmax, unless_row_is_dead
from exactgrad.backends.arrays import Array, Indices, Shape
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Number, Scalar, exp, log
from exactgrad.backends.orders import RUN_LENGTH
from exactgrad.backends.spans import Spans, causal_columns, causal_rows

# The gradients that are wanted, as "q", "k" or "v", each with the start of its Σ.
Starts: TypeAlias = dict[str, Array | None]
Backward: TypeAlias = Callable[[Array, Starts], dict[str, Array]]


class Block(NamedTuple):
    rows: slice  # of the stacked queries
    keys: int  # how many of them its last query sees
    by_query: Spans | None
    by_key: Spans | None


@lru_cache(maxsize=64)
def _blocks(repeats: int, queries: int, keys: int, causal: bool, may_split: bool) -> list[Block]:
    def block(first: int, height: int, copies: int, seen: int) -> Block:
        rows = slice(first, first + height * copies)
        if not causal or height == 1:
            return Block(rows, seen, None, None)
        return Block(rows, seen, causal_rows(height, seen, copies), causal_columns(height, seen))

    if queries <= RUN_LENGTH or repeats == 0 or not may_split:
        return [block(0, queries, repeats, keys)]
    # A block lies within one head, for the mask's sake, and within one run of dk's and dv's sums.
    rows = repeats * queries
    edges = sorted({*range(0, rows, RUN_LENGTH), *range(0, rows + 1, queries)})
    return [
        block(first, stop - first, 1, max(keys - (-stop % queries if causal else 0), 0))
        for first, stop in pairwise(edges)
    ]


@lru_cache(maxsize=64)
def pytorch_block(repeats: int, queries: int, keys: int, causal: bool) -> Block:
    """PyTorch's causal mask aligns the first query with the first key, and ours the last ones."""
    if not causal:
        return Block(slice(0, None), keys, None, None)
    stop = np.tile(np.minimum(np.arange(1, queries + 1, dtype=np.int64), keys), repeats)
    first = np.minimum(np.arange(keys, dtype=np.int64), queries)
    by_key = Spans(first, np.full_like(first, queries), queries)
    return Block(slice(0, None), keys, Spans(np.zeros_like(stop), stop, keys), by_key)


def score_scale(be: Backend, depth: int, scale: Number | None) -> Array:
    return be.map(rsqrt, depth) if scale is None else be.constant(scale)


class Attention:
    """softmax((q kᵀ) · c + bias) v, for stacked q. A bias [..., R, Tq, Tk] needs one block."""

    def __init__(
        self,
        be: Backend,
        qkv: Sequence[Array],
        c: Array,
        blocks: list[Block],
        bias: Array | None = None,
    ) -> None:
        self.be, self.c, self.blocks, self.bias = be, c, blocks, bias
        self.q, self.k, self.v = qkv
        self.normalisers: list[tuple[Array, Array]] = []  # each block's m and s, after `forward`

    def _products(self, block: Block) -> Array:
        q, k = self.q[..., block.rows, :], self.k[..., : block.keys, :]
        return self.be.matmul(q, k.swapaxes(-1, -2), wanted=block.by_query)

    def _softmax(self, block: Block) -> tuple[Array, ...]:
        be, products, bias = self.be, self._products(block), self.bias
        if bias is None:
            return _scaled_softmax(be, products, self.c, spans=block.by_query)
        scores = be.map(lambda x, c, b: x * c + b, products.reshape(bias.shape), self.c, bias)
        return safe_softmax(be, scores.reshape(products.shape), spans=block.by_query)

    def _probabilities(self, number: int) -> tuple[Array, ...]:
        """A block's p and m again: in one pass if `forward` has run, with the same bits."""
        block = self.blocks[number]
        if not self.normalisers or self.bias is not None:
            return self._softmax(block)[:2]
        m, s = self.normalisers[number]
        return self.be.map(
            _probability, self._products(block), self.c, m, s, spans=block.by_query
        ), m

    def forward(self) -> Array:
        results = []
        for block in self.blocks:
            p, m, s = self._softmax(block)
            results.append(self.be.matmul(p, self.v[..., : block.keys, :], terms=block.by_query))
            self.normalisers.append((m, s))
        return _joined(self.be, results)

    def logsumexp(self) -> Array:
        """Of each row's scores after `forward`, as a column; +0 for a row that is all −∞."""
        m, s = (_joined(self.be, list(parts)) for parts in zip(*self.normalisers, strict=True))
        return self.be.map(lambda m, s: unless_row_is_dead(m, m + log(s)), m, s)

    def backward(self, g: Array, starts: Starts) -> dict[str, Array]:
        be, dq_start, dq_blocks = self.be, starts.get("q"), []
        dq_start = None if dq_start is None else dq_start.reshape(self.q.shape)
        shapes = {"k": self.k.shape, "v": self.v.shape}
        sums = {x: _SumOverQueries(be, shapes[x], starts[x]) for x in shapes if x in starts}
        for number, block in enumerate(self.blocks):
            rows, keys, spans, _ = block
            p, m = self._probabilities(number)
            own_g = g[..., rows, :]
            u = be.matmul(own_g, self.v[..., :keys, :].swapaxes(-1, -2), wanted=spans)
            dscores = _score_gradients(be, p, u, m, self.c, spans=spans)
            if "q" in starts:
                start = None if dq_start is None else dq_start[..., rows, :]
                dq_blocks.append(be.matmul(dscores, self.k[..., :keys, :], start, spans))
            if "k" in starts:
                sums["k"].add(block, dscores, self.q[..., rows, :])
            if "v" in starts:
                sums["v"].add(block, p, own_g)
        return {x: _joined(be, dq_blocks) if x == "q" else sums[x].total() for x in starts}


def _joined(be: Backend, parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else be.concat(parts, parts[0].ndim - 2)


@fused
def _scaled_softmax(
    be: Backend, products: Array, c: Array, spans: Spans | None = None
) -> tuple[Array, ...]:
    return safe_softmax(be, be.map(lambda x, c: x * c, products, c, spans=spans), spans=spans)


@fused
def _score_gradients(
    be: Backend, p: Array, u: Array, m: Array, c: Array, spans: Spans | None = None
) -> Array:
    mean = be.dot(p, u, spans=spans)[..., None]
    return be.map(_score_gradient, p, u, mean, m, c, spans=spans)


def _probability(product: Scalar, c: Scalar, m: Scalar, s: Scalar) -> Scalar:
    return unless_row_is_dead(m, exp(product * c - m) / s)


def _score_gradient(p: Scalar, u: Scalar, mean: Scalar, m: Scalar, c: Scalar) -> Scalar:
    return unless_row_is_dead(m, logit_gradient(p, u, mean) * c)


class _SumOverQueries:
    """Σ[start] weightsᵀ factor, in the contract's order, from one block after another."""

    def __init__(self, be: Backend, shape: Shape, start: Array | None) -> None:
        self._be, self._shape = be, shape
        self._run = start  # the total of the run under way
        self._earlier: _RunTotals | None = None

    def add(self, block: Block, weights: Array, factor: Array) -> None:
        be, first, keys = self._be, block.rows.start, block.keys
        if first and be.order.run and first % be.order.run == 0:
            self._earlier = self._earlier or _RunTotals(be)
            self._earlier.add(self._run)
            self._run = None
        start = None if self._run is None else self._run[..., :keys, :]
        parts = [be.matmul(weights.swapaxes(-1, -2), factor, start, block.by_key)]
        if keys < self._shape[-2]:
            parts.append((be.zeros(self._shape) if self._run is None else self._run)[..., keys:, :])
        self._run = _joined(be, parts)

    def total(self) -> Array:
        if self._earlier is None:
            return self._run
        self._earlier.add(self._run)
        return self._earlier.total()


class _RunTotals:
    """Σ of arrays that come one at a time: in runs, whose totals are summed the same way."""

    def __init__(self, be: Backend) -> None:
        self._be = be
        self._sum: Array = be.zero
        self._count = 0
        self._above: _RunTotals | None = None

    def add(self, term: Array) -> None:
        if self._count == RUN_LENGTH:
            self._above = self._above or _RunTotals(self._be)
            self._above.add(self._sum)
            self._sum, self._count = self._be.zero, 0
        self._sum = self._be.map(lambda total, term: total + term, self._sum, term)
        self._count += 1

    def total(self) -> Array:
        if self._above is None:
            return self._sum
        self._above.add(self._sum)
        return self._above.total()


def attend(be: Backend, qkv: Sequence[Array], c: Array, causal: bool) -> tuple[Array, Backward]:
    """For q [..., H, Tq, D] and k, v [..., H / R, Tk, D]. dq comes back stacked."""
    q, k, v = qkv
    repeats = q.shape[-3] // k.shape[-3] if q.ndim > 2 else 1
    blocks = _blocks(repeats, q.shape[-2], k.shape[-2], causal, be.order.may_split)
    rows, depth = (*k.shape[:-2], repeats * q.shape[-2]), v.shape[-1]
    call = Attention(be, (q.reshape(*rows, q.shape[-1]), k, v), c, blocks)

    def backward(g: Array, starts: Starts) -> dict[str, Array]:
        return call.backward(be.reshape(g, (*rows, depth)), starts)

    return call.forward().reshape(*q.shape[:-1], depth), backward


class _Tokens(NamedTuple):
    """Some positions of one sequence of a batch."""

    be: Backend
    sequence: tuple[int, ...]
    positions: Indices

    def of(self, x: Array) -> Array:
        return self.be.take(x[self.sequence].swapaxes(0, -2), self.positions).swapaxes(0, -2)

    def into(self, x: Array, part: Array) -> Array:
        """The whole sequence of x, with `part`, stacked or not, at these positions."""
        whole = x[self.sequence]
        part = part.reshape(*whole.shape[:-2], len(self.positions), whole.shape[-1])
        rows = self.be.put(whole.swapaxes(0, -2), self.positions, part.swapaxes(0, -2))
        return rows.swapaxes(0, -2)[None]


def attend_without_padding(
    be: Backend, qkv: Sequence[Array], c: Array, causal: bool, is_real: Any
) -> tuple[Array, Backward]:
    """Each sequence by itself, so that its runs count from its first token."""
    shapes = {name: x.shape for name, x in zip("qkv", qkv, strict=True)}
    queries, keys = shapes["q"][-2], shapes["k"][-2]
    blank = be.zeros((*shapes["q"][:-1], shapes["v"][-1]))
    rules, results = [], []
    for sequence in np.ndindex(is_real.shape[:-1]):
        real = np.flatnonzero(is_real[sequence]).astype(np.int64)
        own = real + (queries - keys) if causal or queries == keys else np.arange(queries)
        tokens = [_Tokens(be, sequence, at[at >= 0]) for at in (own, real, real)]
        y, rule = attend(be, [at.of(x) for at, x in zip(tokens, qkv, strict=True)], c, causal)
        results.append(tokens[0].into(blank, y))
        rules.append((dict(zip("qkv", tokens, strict=True)), rule))

    def backward(g: Array, starts: Starts) -> dict[str, Array]:
        starts = {x: be.zeros(shapes[x]) if s is None else s for x, s in starts.items()}
        sequences: dict[str, list[Array]] = {x: [] for x in starts}
        for tokens, rule in rules:
            parts = rule(tokens["q"].of(g), {x: tokens[x].of(s) for x, s in starts.items()})
            for x, part in parts.items():
                sequences[x].append(tokens[x].into(starts[x], part))
        return {x: be.concat(done, 0) for x, done in sequences.items()}

    return be.concat(results, 0).reshape(blank.shape), backward
