"""The `numpy` backend: only those numpy calls that give the same bits on every platform."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from exactgrad.backends import fpstate
from exactgrad.backends.arrays import Array, Indices, Shape
from exactgrad.backends.formula import Formula
from exactgrad.backends.host import HostKernels, flip_negatives, ranks
from exactgrad.backends.numpy import formulas, sums
from exactgrad.backends.spans import Spans


@contextmanager
def _ieee_arithmetic() -> Iterator[None]:
    fpstate.require_default("numpy")
    with np.errstate(all="ignore"):
        yield


def masked(x: Array, spans: Spans | None) -> Array:
    return x if spans is None else np.where(spans.mask(x.shape[-1]), x, x.dtype.type(0))


class NumpyKernels(HostKernels):
    name = "numpy"

    def describe(self) -> str:
        return f"numpy {np.__version__}"

    def map(
        self, formula: Formula, operands: Sequence[Array], shape: Shape, spans: Spans | None
    ) -> tuple[Array, ...]:
        with _ieee_arithmetic():
            results = formulas.evaluate(formula, operands, shape)
        return tuple(masked(result, spans) for result in results)

    def sum(
        self, a: Array, b: Array | None, start: Array | None, spans: Spans | None, run: int | None
    ) -> Array:
        with _ieee_arithmetic():
            return sums.total(masked(a if b is None else a * b, spans), start, run)

    def matmul(
        self,
        a: Array,
        b: Array,
        start: Array | None,
        terms: Spans | None,
        wanted: Spans | None,
        run: int | None,
    ) -> Array:
        live = None if terms is None else terms.mask(a.shape[-1])
        with _ieee_arithmetic():
            return masked(sums.matmul(a, b, start, live, run), wanted)

    def max(self, x: Array, spans: Spans | None) -> Array:
        live = True if spans is None else spans.mask(x.shape[-1])
        top = ranks(x).max(axis=-1, initial=~self.format.infinity, where=live)  # the rank of −∞
        return flip_negatives(top).view(x.dtype)

    def scatter_add(self, base: Array, ids: Indices, rows: Array) -> Array:
        result = base.copy()
        with _ieee_arithmetic():
            np.add.at(result, ids.astype(np.intp), rows)
        return result
