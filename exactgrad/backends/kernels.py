"""The seam: all that a backend has to implement. It knows nothing of gradients or models.

Arrays may have any strides (zero and negative too) and any rank, and may be empty. No kernel
writes to an argument, and NaN results may have any sign and payload. `Backend` has already
checked the shapes. `run` is the run length of the order `runs`, or None for one long loop.
A masked term is +0 and keeps its place, whatever its operands are.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from exactgrad.backends import tensor_cores
from exactgrad.backends.arrays import (
    FLOAT_TYPES,
    Array,
    Floats,
    Indices,
    Shape,
    broadcast_shapes,
    to_host,
)
from exactgrad.backends.axes import Walk
from exactgrad.backends.formula import Formula, Number, Scalar, fma, select
from exactgrad.backends.halves import Halves, round_to_halves, widen_halves
from exactgrad.backends.philox import blocks
from exactgrad.backends.rows import TracedRows
from exactgrad.backends.spans import Spans
from exactgrad.softfloat.formats import BINARY32, Format
from exactgrad.softfloat.tensor_cores import Core

# a, b, start, terms and wanted, as for `Kernels.matmul`.
Product: TypeAlias = tuple[Array, Array, Array | None, Spans | None, Spans | None]
# A function of rows, run by these kernels on these operands and spans, step by step.
StepByStep: TypeAlias = Callable[["Kernels", Sequence[Array], Spans | None], tuple[Array, ...]]


class Kernels(ABC):
    name: str
    format: Format = BINARY32
    fuses_rows = False

    def in_binary64(self) -> "Kernels | None":
        """The kernels that do the same in binary64, or None to leave that to the host's."""
        return None

    def describe(self) -> str:
        """What it computes with, for reports."""
        return self.name

    def synchronize(self) -> None:  # noqa: B027
        """Wait for the kernels that have been started, for a benchmark's sake."""

    @abstractmethod
    def adopt(self, array: Array) -> Array:
        """The same values as this backend's kind of array; no copy if they are already."""

    @abstractmethod
    def constant(self, number: Number) -> Array:
        """A Python number as an array of rank 0."""

    @abstractmethod
    def unit_roots(self, steps: Indices, n: int) -> tuple[Array, Array]:
        """cos and sin of 2π · steps / n, correctly rounded."""

    def draws(self, seed: int, stream: int, first: int, count: int, used: int) -> list[Array]:
        """The top 24 bits of the first `used` words of each of Philox's `blocks`, as floats."""
        floats = np.empty((used, count), FLOAT_TYPES[self.format])
        for part, words in blocks(seed, stream, first, count):
            floats[:, part] = [word >> np.uint64(8) for word in words[:used]]
        return [self.adopt(row) for row in floats]

    @abstractmethod
    def map(
        self, formula: Formula, operands: Sequence[Array], shape: Shape, spans: Spans | None
    ) -> tuple[Array, ...]:
        """Each of the formula's results over the operands, which broadcast to `shape`.

        Results outside `spans` are +0.
        """

    def scan(
        self, formula: Formula, operands: Sequence[Array], shape: Shape, reverse: bool
    ) -> Array:
        """y[t] = formula(y[t − 1], *operands[t]) along the last axis but one, from +0.

        With `reverse`, t descends and the carried value is y[t + 1]. This is the slow way,
        with one `map` a step, so each step's close calls are settled before the next.
        """
        step_shape = (*shape[:-2], 1, shape[-1])
        operands = [self.broadcast_to(operand, shape) for operand in operands]
        if shape[-2] == 0:
            return operands[0]
        steps = [self.broadcast_to(self.constant(0), step_shape)]
        for t in range(shape[-2])[:: -1 if reverse else 1]:
            inputs = [steps[-1], *(operand[..., t : t + 1, :] for operand in operands)]
            steps += self.map(formula, inputs, step_shape, None)
        return self.concat(steps[:0:-1] if reverse else steps[1:], len(shape) - 2)

    @abstractmethod
    def sum(
        self, a: Array, b: Array | None, start: Array | None, spans: Spans | None, run: int | None
    ) -> Array:
        """Σ[start] of a, or of a · b, along the last axis. a and b have one shape."""

    @abstractmethod
    def matmul(
        self,
        a: Array,
        b: Array,
        start: Array | None,
        terms: Spans | None,
        wanted: Spans | None,
        run: int | None,
    ) -> Array:
        """y[i, j] = Σ[start[i, j]] of a[i, k] · b[k, j]; the leading axes of a and b broadcast.

        `terms` masks the (i, k) of a. Results outside `wanted` are +0. `start` has y's shape.
        """

    def fused_dot(
        self, a: Array, b: Array, start: Array | None, spans: Spans | None, run: int
    ) -> Array:
        """`sum`, where each term enters its run by fused multiply-add.

        This is the slow way, with one `map` a term, and so is `fused_matmul`.
        """
        live = [] if spans is None else [spans.mask(a.shape[-1])]
        return _fused_runs(self, [a, b, *_as_operands(self, live)], start, run)

    def fused_matmul(self, product: Product, run: int) -> Array:
        a, b, start, terms, wanted = product
        live = [] if terms is None else [terms.mask(a.shape[-1])[:, None, :]]
        factors = [a[..., :, None, :], b.swapaxes(-1, -2)[..., None, :, :]]
        y = _fused_runs(self, [*factors, *_as_operands(self, live)], start, run)
        return y if wanted is None else self.map(lambda y: y, [y], y.shape, wanted)[0]

    def mma(self, a: Array, b: Array, live: Array | None, core: Core) -> Array:
        """a b by a tensor core's blocks, from +0 and into binary32. Its format holds a and b.

        `live`, on the host, masks the (i, k) of a, which is zero where it is masked.
        """
        return self.adopt(tensor_cores.multiply(to_host(a), to_host(b), live, core))

    @abstractmethod
    def max(self, x: Array, spans: Spans | None) -> Array:
        """The top of the last axis by the contract's ranking; −∞ where there is nothing."""

    def rows(
        self,
        traced: TracedRows,
        operands: Sequence[Array],
        shape: Shape,
        spans: Spans | None,
        run: int | None,
        is_fused: bool,
        step_by_step: StepByStep,
    ) -> tuple[Array, ...] | None:
        """The bits of `step_by_step` from one kernel, or None where that would be no quicker.

        It is asked only if `fuses_rows`. With `is_fused`, a dot product is a `fused_dot`.
        """
        return None

    def lacks_minus_zero(self, x: Array) -> bool:
        """For a backend on which a look is much cheaper than a pass that writes."""
        return False

    def any(self, flags: Array) -> bool:
        """Whether one of these ones and zeros is a one."""
        return bool(np.count_nonzero(to_host(flags)))

    @abstractmethod
    def argmax(self, x: Array) -> Indices:
        """The lowest index of the top of the last axis, which is not empty."""

    @abstractmethod
    def argsort(self, x: Array, descending: bool) -> Indices:
        """The last axis's indices by the contract's ranking; ties keep their order either way."""

    @abstractmethod
    def scatter_add(self, base: Array, ids: Indices, rows: Array) -> Array:
        """A copy of `base` after base[ids[t]] += rows[t], one t at a time. ids is 1-D, in range."""

    @abstractmethod
    def take(self, x: Array, ids: Indices) -> Array:
        """x[ids], for ids in range, of any shape."""

    @abstractmethod
    def put(self, base: Array, index: Any, values: Array) -> Array:
        """A copy of `base` after base[index] = values, for a basic index or distinct row ids."""

    @abstractmethod
    def concat(self, arrays: Sequence[Array], axis: int) -> Array: ...

    def windows(self, x: Array, axis: int, walk: Walk) -> Array:
        """y[j, ..., i, ...] = x[..., i · stride + j · dilation, ...]. The walk stays within x."""
        return self.take(x.swapaxes(0, axis), walk.line().T.copy()).swapaxes(1, axis + 1)

    def reshape(self, x: Array, shape: Shape) -> Array:
        """`x.reshape`, for a backend that has a quicker copy. No size is −1."""
        return x.reshape(shape)

    def widen(self, halves: Halves, fmt: Format) -> Floats:
        """Like `narrow`, on flat numpy arrays, for a backend that has a quicker conversion."""
        return widen_halves(halves, fmt)

    def narrow(self, floats: Floats, fmt: Format) -> Halves:
        return round_to_halves(floats, fmt)

    @abstractmethod
    def broadcast_to(self, x: Array, shape: Shape) -> Array: ...


def _as_operands(kernels: Kernels, masks: Sequence[Array]) -> list[Array]:
    return [kernels.adopt(mask.astype(np.float32)) for mask in masks]


def _fused_runs(kernels: Kernels, factors: list[Array], start: Array | None, run: int) -> Array:
    """Σ[start] along the last axis of a, b and perhaps a mask, which broadcast."""
    n = factors[0].shape[-1]
    if n <= run:
        return _fused_chain(kernels, factors, start)
    whole = n // run
    middle = [x[..., run : whole * run].reshape(*x.shape[:-1], whole - 1, run) for x in factors]
    totals = [_fused_chain(kernels, [x[..., :run] for x in factors], start)[..., None]]
    if whole > 1:
        totals.append(_fused_chain(kernels, middle, None))
    if n % run:
        totals.append(_fused_chain(kernels, [x[..., None, whole * run :] for x in factors], None))
    return kernels.sum(kernels.concat(totals, totals[0].ndim - 1), None, None, None, run)


def _fused_chain(kernels: Kernels, factors: list[Array], start: Array | None) -> Array:
    shape = broadcast_shapes(*[x.shape[:-1] for x in factors])
    total = kernels.broadcast_to(kernels.constant(0), shape) if start is None else start
    for k in range(factors[0].shape[-1]):
        total = kernels.map(_fused_step, [total, *(x[..., k] for x in factors)], shape, None)[0]
    return total


def _fused_step(total: Scalar, a: Scalar, b: Scalar, live: Scalar | None = None) -> Scalar:
    if live is not None:
        a, b = select(live == 0, 0, a), select(live == 0, 0, b)
    return fma(a, b, total)


def product_in_parts(
    kernels: Kernels, multiply: Callable[..., Array], product: Product, run: int | None
) -> Array:
    """A product of any depth, from a `multiply` that adds its runs' totals one by one.

    It is called for each run of runs, with the index of the first term; the results are summed.
    """
    a, b, start, terms, wanted = product
    if run is None or a.shape[-1] <= run * run:
        return multiply(*product, run, 0)
    totals = []
    for first in range(0, a.shape[-1], run * run):
        part = slice(first, first + run * run)
        operands = (a[..., part], b[..., part, :], None if first else start)
        totals.append(multiply(*operands, terms, wanted, run, first))
    stacked = kernels.concat([total.reshape(1, total.size) for total in totals], 0)
    return kernels.sum(stacked.swapaxes(0, 1), None, None, None, run).reshape(totals[0].shape)
