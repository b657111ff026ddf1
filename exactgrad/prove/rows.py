"""Softmax and the norms, which a backend may fuse, in ragged shapes and every memory layout.

The `numpy` backend takes their steps one by one, and the reference confirms a row of its results.
"""

from collections.abc import Callable, Sequence
from hashlib import sha256
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from exactgrad.arith import norms, softmax
from exactgrad.backends.arrays import Array, Bits, canonical_bits, to_host
from exactgrad.backends.backend import Backend
from exactgrad.backends.rows import as_tuple
from exactgrad.backends.selection import current_backend, use_backend, use_order
from exactgrad.backends.spans import Spans
from exactgrad.backends.threads import using_threads
from exactgrad.prove.keys import ELEMENTARY, Key, kernels_key
from exactgrad.prove.proof import QUICK, Proof, Result, require_same
from exactgrad.prove.sums import EDGES, LAYOUTS, ROUNDS, mixed, pick
from exactgrad.recipes.case import Samples

NAME = "rows"
_ORDERS = ("runs", "runs", "sequential", "runs:fma")
_HEIGHTS = (1, 3, 7, 8, 9, 15, 16, 17, 33, 129)
_REFERENCE_LENGTH = 65


def _masked_softmax(be: Backend, x: Array, g: Array, spans: Spans | None = None) -> Any:
    y, m, s = softmax.safe_softmax(be, x, spans=spans)
    term, *operands = softmax.safe_softmax_backward(be, g, y, m, spans)
    return y, m, s, be.map(term, *operands, spans=spans)


def _affine_rows(be: Backend, x: Array, g: Array) -> Any:
    y, means, rstd = norms.affine_rows(be, x, 1e-5, g, g)
    return y, means, rstd, norms.standardised_backward(be, g, y, rstd, g)


# Each takes two arrays of rows. Between them they have every kind of step and of value.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "masked softmax": lambda be, x, g, spans: be.rows(_masked_softmax, x, g, spans=spans),
    "softmax": lambda be, x, g, _: softmax.softmax_backward(be, g, softmax.softmax(be, x)),
    "log_softmax": lambda be, x, g, _: softmax.log_softmax_backward(
        be, g, softmax.log_softmax(be, x)
    ),
    "logsumexp": lambda be, x, g, _: softmax.logsumexp(be, x),
    "RMS norm": lambda be, x, g, _: norms.rms_norm(be, x, be.constant(1e-5))[:3],
    "layer norm": lambda be, x, g, _: norms.layer_norm(be, x, be.constant(1e-5)),
    "affine layer norm": lambda be, x, g, _: _affine_rows(be, x, g),
}


class _Problem(NamedTuple):
    name: str
    order: str
    x: Array
    g: Array
    spans: Spans

    def __str__(self) -> str:
        return f"{self.name} of {self.x.shape} under {self.order}"

    def solved(self, backend: str, layouts: Sequence[str] = ("row-major",) * 2) -> Array:
        """Each row's results, side by side."""
        with use_backend(backend), use_order(self.order):
            be = current_backend()
            x, g = (
                be.kernels.adopt(LAYOUTS[layout](x))
                for x, layout in zip((self.x, self.g), layouts, strict=True)
            )
            results = as_tuple(FUNCTIONS[self.name](be, x, g, self.spans))
            return np.hstack([to_host(y).reshape(len(self.x), -1) for y in results])

    def last_row(self) -> "_Problem":
        spans = Spans(self.spans.first[-1:], self.spans.stop[-1:], self.spans.period)
        return self._replace(x=self.x[-1:], g=self.g[-1:], spans=spans)


class Rows(Proof):
    name = NAME
    method = (
        "softmax and the norms, forward and backward, in ragged shapes and six layouts on one to "
        "four threads, under three orders; the reference on one of each set of short rows, numpy "
        "on the rest"
    )

    def pieces(self, exhaustive: bool) -> Sequence[str]:
        return super().pieces(exhaustive)[:ROUNDS]

    def key(self, backends: Sequence[str]) -> Key:
        unused = [name for name in ELEMENTARY if name not in ("exp", "log")]
        return kernels_key(f"{__name__}:Rows.check", backends, unused)

    def check(self, piece: str, backends: Sequence[str]) -> Result:
        samples, hasher = Samples(0, f"{self.name} {piece}"), sha256()
        pairs, problems = list(product(LAYOUTS, LAYOUTS)), list(product(EDGES, FUNCTIONS))
        cases = by_reference = 0
        for number, (length, name) in enumerate(problems[:: 3 if piece == QUICK else 1]):
            problem = _problem(samples, name, length)
            right = canonical_bits(problem.solved("numpy"))
            by_reference += _confirm(problem, right) if length <= _REFERENCE_LENGTH else 0
            for backend, layouts in product(backends, (pairs[0], pairs[number % len(pairs)])):
                with using_threads(threads := 1 + pick(samples, range(4))):
                    found = problem.solved(backend, layouts)
                case = f"{problem}, {' and '.join(layouts)}, on {threads} threads"
                require_same(case, backend, found, "row-major numpy", right)
            hasher.update(right.astype("<u4").data)
            cases += right.size
        return Result(cases, by_reference, digest=hasher.hexdigest())


def _problem(samples: Samples, name: str, length: int) -> _Problem:
    shape = pick(samples, _HEIGHTS), length
    x, g = (mixed(samples, shape).view(np.float32) for _ in range(2))
    ends = np.clip(samples.integers(-length, 2 * length + 1, (2, shape[0])), 0, length)
    first, stop = np.sort(ends, axis=0)
    order = _ORDERS[pick(samples, range(len(_ORDERS)))]
    return _Problem(name, order, x, g, Spans(first, stop, length))


def _confirm(problem: _Problem, found: Bits) -> int:
    right = canonical_bits(problem.last_row().solved("reference"))
    require_same(f"the last row of the {problem}", "numpy", found[-1:], "the reference", right)
    return right.size
