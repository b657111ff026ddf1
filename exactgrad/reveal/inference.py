"""Infers a summation tree and its widths, and believes it only if it predicts every bit.

The tree is found by the method of FPRev (Xie et al.).
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from random import Random
from typing import TypeAlias

import numpy as np

import exactgrad as eg
from exactgrad.backends.arrays import Array
from exactgrad.reveal.blackbox import BlackBox, Inputs
from exactgrad.reveal.blocks import Blocks, find_blocks
from exactgrad.reveal.model import DOUBLE, EXACT, SINGLE, Additions, Model, first_terms, term_counts

_NO_TREE = (
    "no fixed tree of additions loses small terms as it does; "
    "it may be compensated, or its order may depend on the data"
)

_PRODUCT_WIDTHS = (SINGLE, 11, 8)

# Called with a stage's title and how far it is, out of the number of terms.
Progress: TypeAlias = Callable[[str, int], None]

_REPEATED_TRIALS, _REPEATS = 10, 4

TRIALS = 120


@dataclass(frozen=True)
class Confirmed:
    model: Model
    orders: list[str]


@dataclass(frozen=True)
class Unconfirmed:
    reason: str


Finding: TypeAlias = Confirmed | Blocks | Unconfirmed


def reveal(box: BlackBox, progress: Progress = lambda title, done: None) -> Finding:
    if blocks := find_blocks(box, TRIALS):
        return blocks
    try:
        for inputs in islice(_trials(box, _BINARY16), _REPEATED_TRIALS):
            _check_repeatable(box, inputs, box(inputs))
        scale = _find_scale(box)
        model, results = _confirmed_model(box, scale, progress)
    except _UnexplainedError as finding:
        return Unconfirmed(str(finding))
    progress("trying our orders", box.n)
    return Confirmed(model, _matching_orders(box, scale, model, results))


class _UnexplainedError(Exception):
    """The function does something that no model here does. The message says what."""


def _check_repeatable(box: BlackBox, inputs: Inputs, result: float) -> None:
    for _ in range(_REPEATS):
        if (again := box(inputs)).hex() != result.hex():
            raise _UnexplainedError(
                f"it is not deterministic: the same input gave {result!r} and then {again!r}"
            )


@dataclass(frozen=True)
class _Scale:
    # Exponents: of a term that swallows small ones, and of a small one.
    high: int
    low: int
    # The largest exponent, up or down, of a random term.
    spread: int

    @property
    def huge(self) -> float:
        return 2.0**self.high

    @property
    def tiny(self) -> float:
        return 2.0**self.low


_WIDE, _BINARY16 = _Scale(100, -100, 100), _Scale(15, -24, 6)


def _confirmed_model(box: BlackBox, scale: _Scale, progress: Progress) -> tuple[Model, list[float]]:
    probe = _WidthProbe(box, scale, _find_shape(box, scale, partial(progress, "finding the tree")))
    results = [box(inputs) for inputs in _trials(box, scale)]
    misses = []
    for factor_width in probe.factor_widths():
        model = probe.model(factor_width, partial(progress, "measuring widths"))
        misses.append(0)
        for trial, inputs in enumerate(_trials(box, scale)):
            progress("replaying", trial * box.n // TRIALS)
            if model.replay(inputs) != results[trial]:
                _check_repeatable(box, inputs, results[trial])
                misses[-1] += 1
        if not misses[-1]:
            return model, results
    guess = "an exact sum" if model.is_exact else "a tree"
    raise _UnexplainedError(
        f"the probes suggest {guess}, but that gives other bits on {min(misses)} of {TRIALS} "
        "random inputs; it may be compensated, round in another way, or depend on the data"
    )


def _find_scale(box: BlackBox) -> _Scale:
    for index in (0, box.n // 2, box.n - 1):
        for term in (1.0, -3.0):
            if (result := box.sparse({index: term})) != term:
                raise _UnexplainedError(
                    f"it is not a sum: with term {index} set to {term:g} and the rest to 0, "
                    f"it gives {result!r}"
                )
    for scale in (_WIDE, _BINARY16):
        pairs = ((0, box.n - 1), (box.n - 1, 0))
        if all(box.sparse({i: x, j: x}) == 2 * x for i, j in pairs for x in _probes(scale)):
            return scale
    raise _UnexplainedError("it is not a floating-point sum: x + x is not 2x for large or small x")


def _probes(scale: _Scale) -> tuple[float, float]:
    return scale.huge / 2, scale.tiny


def _trials(box: BlackBox, scale: _Scale) -> Iterator[Inputs]:
    """Every mix of: close or far magnitudes; plain or cancelling terms; all or a few of them."""
    random, count = np.random.RandomState(0), 1 + box.is_dot
    spreads = [min(spread, scale.spread) // count for spread in (2, 6, 16, 40, 100)]
    for trial in range(TRIALS):
        places = random.permutation(box.n)
        if trial % 3 == 2:
            places = places[: random.randint(3, 17)]
        factors = [_floats(random, len(places), spreads[trial % 5]) for _ in range(count)]
        if trial % 2:
            # The true sum is then next to nothing, and the result is the rounding errors alone.
            pairs = (len(places) - 1) // 2
            for sign, values in zip((-1, 1), factors, strict=False):
                values[pairs : 2 * pairs] = sign * values[:pairs]
        inputs = np.zeros((count, box.n), np.float32)
        inputs[:, places] = factors
        yield tuple(inputs)


def _floats(random: np.random.RandomState, count: int, spread: int) -> Array:
    significands = random.randint(1 << 23, 1 << 24, count) * random.choice([-1, 1], count)
    exponents = random.randint(-spread, spread, count, np.intc)
    values: Array = np.ldexp(significands.astype(np.float64), exponents - 23).astype(np.float32)
    return values


def _find_shape(box: BlackBox, scale: _Scale, advance: Callable[[int], None]) -> Additions:
    """Which terms meet where. An exact sum is one addition of all terms.

    One term is huge, another its negative, and the rest tiny. Those added before the two cancel are
    swallowed, so the result counts the terms outside the smallest subtree that holds both.
    `advance` gets the number of terms placed.
    """
    countable, random = _countable(box, scale), Random(0)
    # From the root down, so an addition's number is known before those of its operands.
    found: list[list[int]] = []
    pending: list[tuple[list[int], list[int]]] = [(list(range(box.n)), [])]
    while pending:
        terms, parent = pending.pop()
        if len(terms) == 1:
            parent += terms
            continue
        # A random pivot halves a chain, from whichever end it is added.
        pivot = random.choice(terms)
        groups = _by_terms_outside(box, scale, terms, pivot, countable)
        if not found and list(groups) == [min(box.n - 2, countable)]:
            return [tuple(terms)]
        outside = 0
        for count in sorted(groups.keys() - {countable}):
            if count != outside:
                raise _UnexplainedError(_NO_TREE)
            parent.append(2 * box.n - 2 - len(found))
            found.append(parent := [])
            pending.append((groups[count], parent))
            outside += len(groups[count])
        if not outside:
            raise _UnexplainedError(_NO_TREE)
        pending.append(([pivot, *groups[countable]], parent))
        advance(len(found))
    return [tuple(operands) for operands in reversed(found)]


def _has_shape(box: BlackBox, scale: _Scale, additions: Additions) -> bool:
    """One probe for each addition, of a function that can count all its terms."""
    first, counts = first_terms(box.n, additions), term_counts(box.n, additions)
    for node, (left, right) in enumerate(additions, box.n):
        probe = np.full(box.n, scale.tiny, np.float32)
        probe[first[left]], probe[first[right]] = scale.huge, -scale.huge
        if box.total(probe) != (box.n - counts[node]) * scale.tiny:
            return False
    return True


def _countable(box: BlackBox, scale: _Scale) -> int:
    """A narrow accumulator cannot count far: in bfloat16, 256 + 1 is 256."""
    terms, count = np.zeros(box.n, np.float32), box.n - 1 | 1
    terms[:count] = scale.tiny
    keeps_bits = box.sparse({0: 1, box.n - 1: 2.0**-16}) != 1
    return box.n if keeps_bits and box.total(terms) == count * scale.tiny else 256


def _by_terms_outside(
    box: BlackBox, scale: _Scale, terms: list[int], pivot: int, countable: int
) -> defaultdict[int, list[int]]:
    probe = np.zeros(box.n, np.float32)
    probe[terms], probe[pivot] = scale.tiny, scale.huge
    groups = defaultdict(list)
    for other in terms:
        if other != pivot:
            probe[other] = -scale.huge
            count = box.total(probe) / scale.tiny
            probe[other] = scale.tiny
            if not count.is_integer():
                raise _UnexplainedError(_NO_TREE)
            groups[min(int(count), countable)].append(other)
    return groups


class _WidthProbe:
    """How many bits each value keeps on its way into the next addition.

    A node is made to hold 1 + ε and its sibling −1, all else being 0. The result is ε if kept.
    """

    def __init__(self, box: BlackBox, scale: _Scale, additions: Additions) -> None:
        self._box, self._scale, self._additions = box, scale, additions
        self._one = scale.huge / 2
        self._first = first_terms(box.n, additions)
        # For each node but the root, a term under its sibling.
        self._opposite = {
            node: self._first[operands[node == operands[0]]]
            for operands in additions
            for node in operands
        }
        self._last_width = SINGLE

    def factor_widths(self) -> list[int | None]:
        """A narrow product looks like narrow factors, so both are worth a replay."""
        return [*dict.fromkeys([self._term(0), SINGLE])] if self._box.is_dot else [None]

    def model(self, factor_width: int | None, advance: Callable[[int], None]) -> Model:
        n, widths = self._box.n, []
        for node in range(len(self._first)):
            if node >= n:
                widths.append(self._addition(node))
            else:
                widths.append(
                    self._product(node, factor_width) if factor_width else self._term(node)
                )
            advance(node * n // len(self._first))
        rounds_twice = len(self._additions) == 1 and self._rounds_twice(widths[-1])
        return Model(n, self._additions, widths, factor_width, DOUBLE if rounds_twice else EXACT)

    def _term(self, node: int) -> int:
        def keeps(epsilon: float) -> bool:
            probe = {node: self._one + epsilon, self._opposite[node]: -self._one}
            return self._box.sparse(probe) == epsilon

        return self._width(keeps, SINGLE)

    def _addition(self, node: int) -> int:
        limit = self._scale.high - self._scale.low
        width = self._width(partial(self._addition_keeps, node), limit)
        return EXACT if width == limit else width

    def _addition_keeps(self, node: int, epsilon: float) -> bool:
        left, right = (self._first[x] for x in self._additions[node - self._box.n][:2])
        probe = {left: self._one, right: epsilon}
        if node not in self._opposite:
            return self._box.sparse(probe) - self._one == epsilon
        return self._box.sparse({**probe, self._opposite[node]: -self._one}) == epsilon

    def _width(self, keeps: Callable[[float], bool], limit: int) -> int:
        def loses(place: int) -> bool:
            return place >= limit or not keeps(self._one * 2.0**-place)

        # Most nodes are as wide as the one before.
        if not loses(self._last_width) or loses(self._last_width - 1):
            self._last_width = bisect_left(range(limit), True, 1, key=loses)
        return self._last_width

    def _product(self, node: int, factor_width: int) -> int:
        def keeps(place: int) -> bool:
            """(1 + δ)(1 − δ) is 1 − δ², which needs twice as many bits as δ has places."""
            delta = 2.0**-place
            probe = {node: self._one * (1 + delta), self._opposite[node]: -self._one}
            return self._box.sparse(probe, {node: 1 - delta}) == -self._one * delta * delta

        if keeps(factor_width - 1):
            return EXACT
        return next((w for w in _PRODUCT_WIDTHS if keeps(w // 2)), _PRODUCT_WIDTHS[-1])

    def _rounds_twice(self, width: int) -> bool:
        """A sum just over a tie, which binary64 takes for the tie itself."""
        one, nudge = self._one, self._one * 2.0 ** -(DOUBLE + 8)
        probe = {0: one, 1: one * 2.0**-width, 2: nudge}
        return width < DOUBLE and nudge >= self._scale.tiny and self._box.sparse(probe) == one


def _matching_orders(
    box: BlackBox, scale: _Scale, model: Model, results: Sequence[float]
) -> list[str]:
    """Runs each. A result wider than binary32 is rounded to it first."""
    total: Callable[..., eg.Tensor] = eg.matmul if box.is_dot else eg.sum
    ours = BlackBox(lambda *arrays: total(*map(eg.tensor, arrays)).item(), box.is_dot, box.n)

    def agrees(order: str) -> bool:
        with eg.use_order(order):
            pairs = zip(_trials(box, scale), results, strict=True)
            if any(ours(inputs) != float(np.float32(result)) for inputs, result in pairs):
                return False
            # Random inputs can miss one odd addition at the start of a long chain.
            if not model.is_exact and not _has_shape(ours, scale, model.additions):
                return False
            measured = _WidthProbe(ours, scale, model.additions).model(
                model.factor_width, lambda _: None
            )
            return measured.widths[:-1] == model.widths[:-1]

    return list(filter(agrees, _candidates(model)))


def _candidates(model: Model) -> Iterator[str]:
    """Without the widths, too small or too large, that are only another order by another name."""
    yield from ("runs", "sequential", "pairwise", "exact")
    if model.factor_width:
        yield "runs:fma"
    n = model.n
    for width in (1 << power for power in range((n - 1).bit_length() + 1)):
        if 1 < width <= n:
            yield f"lanes:{width}"
        if model.factor_width and width <= n:
            yield f"lanes:{width}:fma"
        if width > 1:
            yield f"warp:{width}"
    # Under strided:T, term 0 first meets term T.
    first = first_terms(n, model.additions)
    stride = next(max(first[x] for x in pair) for pair in model.additions if 0 in pair)
    if stride > 1 and not model.is_exact:
        yield f"strided:{stride}"
