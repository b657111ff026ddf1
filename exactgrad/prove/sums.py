"""Sums and products in ragged shapes, in every memory layout and on one to four threads.

The reference computes all of a small result. Of a large one it computes the corners and a sample
of rows and columns, and the `numpy` backend's row-major result stands for the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from hashlib import sha256
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from exactgrad.backends.arrays import Array, Bits, Indices, Shape, canonical_bits, to_host
from exactgrad.backends.selection import current_backend, use_backend, use_order
from exactgrad.backends.spans import Spans
from exactgrad.backends.threads import using_threads
from exactgrad.prove.keys import ELEMENTARY, Key, kernels_key
from exactgrad.prove.proof import QUICK, Proof, Result, require_same
from exactgrad.recipes.case import Samples
from exactgrad.softfloat.tensor_cores import CHIPS, formats_of

# Either side of every vector width, tile, packed block and run.
_NARROW = (1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 12, 13, 15, 16, 17, 31, 32, 33, 47, 48, 49, 63, 64, 65)
EDGES = (*_NARROW, 127, 128, 129, 255, 256, 257, 511, 512, 513)
_LONG = (4096, 16383, 16385, 65535, 65536, 65537, 65793)
_ORDERS = ("runs", "runs", "sequential")
_TENSOR_CORES = tuple(f"mma:{chip}:{name}" for chip in CHIPS for name in formats_of(CHIPS[chip]))
# Each proof's primitive, the orders that it draws from, and what it calls them.
_KINDS = {
    **{name: (name, _ORDERS, "both orders") for name in ("sum", "dot", "matmul")},
    "dot:fma": ("dot", ("runs:fma",), "runs:fma"),
    "matmul:fma": ("matmul", ("runs:fma",), "runs:fma"),
    "matmul:mma": ("matmul", _TENSOR_CORES, "the tensor cores' orders"),
}
NAMES = ("sum", "dot", "matmul")
# numpy emulates these orders slowly, so they are checked only by name.
ON_REQUEST = tuple(name for name in _KINDS if name not in NAMES)
_THREADS = (1, 2, 3, 4)
ROUNDS = 16
_MOST_TERMS = {QUICK: 1 << 20, "": 1 << 23}
_EMULATION_COST = 16  # numpy's and the reference's, under the other orders
_TERMS_WORTH_THREADS = 1 << 19
_REFERENCE_TERMS = 1 << 12


class Sums(Proof):
    def __init__(self, name: str) -> None:
        self.name = name
        self._primitive, self._orders, orders = _KINDS[name]
        self._cost = 1 if name in NAMES else _EMULATION_COST
        self.method = (
            "ragged shapes in six layouts on one to four threads, with starts and masks, under "
            f"{orders}; the reference on small results and on a sample of large ones, numpy on "
            "the rest"
        )

    def pieces(self, exhaustive: bool) -> Sequence[str]:
        return super().pieces(exhaustive)[:ROUNDS]

    def key(self, backends: Sequence[str]) -> Key:
        return kernels_key(f"{__name__}:Sums.check", backends, ELEMENTARY)

    def check(self, piece: str, backends: Sequence[str]) -> Result:
        samples, hasher = Samples(0, f"{self.name} {piece}"), sha256()
        pairs = list(product(LAYOUTS, LAYOUTS))
        cases = by_reference = 0
        for number, shape in enumerate(self._shapes(samples, piece)):
            problem = self._problem(samples, shape)
            right = canonical_bits(problem.solved("numpy"))
            by_reference += _confirm(samples, problem, right)
            # The two common layouts each time, and the other pairs in turn.
            chosen = [pairs[0], pairs[1], *(pairs[(3 * number + i) % len(pairs)] for i in range(3))]
            for backend, (turn, layouts) in product(backends, enumerate(chosen)):
                with using_threads(threads := _THREADS[(number // 12 + number + turn) % 4]):
                    found = problem.solved(backend, layouts)
                case = f"{problem}, {' and '.join(layouts)}, on {threads} threads"
                require_same(case, backend, found, "row-major numpy", right)
            for backend in (name for name in backends if self._cost == 1 or name != "numpy"):
                _check_copies(problem, backend, _THREADS[1 + number % 3], right)
            hasher.update(right.astype("<u4").data)
            cases += right.size
        return Result(cases, by_reference, digest=hasher.hexdigest())

    def _shapes(self, samples: Samples, piece: str) -> Iterator[Shape]:
        """Each edge on each axis of (batch, m, n, k), with the other sizes drawn to fit."""
        free = (1, 2, 3) if self._primitive == "matmul" else (1, 3)
        fixed = [*product(free, EDGES), *product([3], _LONG)]
        if self._cost > 1:
            # A tensor core has no runs, and so nothing new happens in a very long sum.
            fixed = fixed[: -len(_LONG)] if self._orders is _TENSOR_CORES else fixed
            fixed = fixed[::-7] if piece == QUICK else fixed
        most = _MOST_TERMS.get(piece, _MOST_TERMS[""]) // self._cost
        for axis, size in fixed:
            shape = [1, 1, 1, 1]
            shape[axis] = size
            for other in (*(other for other in reversed(free) if other != axis), 0):
                room = most // prod(shape) // (4 - len(free))
                sizes = [size for size in (EDGES if other else (1, 1, 2, 3)) if size <= room]
                shape[other] = pick(samples, sizes or [1])
            yield tuple(shape)

    def _problem(self, samples: Samples, shape: Shape) -> _Problem:
        batch, m, n, k = shape

        def values(*sizes: int) -> Array:
            return mixed(samples, sizes).view(np.float32)

        others: dict[str, Callable[[], Array]] = {
            "sum": lambda: None,
            "dot": lambda: values(batch, m, k),
            "matmul": lambda: values(pick(samples, (1, batch)), k, n),
        }
        start = values(batch, m, n) if pick(samples, (0, 1)) else None
        first, stop = np.sort(np.clip(samples.integers(-k, 2 * k + 1, (2, m)), 0, k), axis=0)
        spans = Spans(first, stop, k) if pick(samples, (0, 0, 1)) else None
        name, order = self._primitive, self._orders[pick(samples, range(len(self._orders)))]
        return _Problem(name, order, values(batch, m, k), others[name](), start, spans)


class _Problem(NamedTuple):
    """Results [batch, m, n] of k terms each. A plain sum or dot has n = 1."""

    name: str
    order: str
    a: Array  # [batch, m, k]
    b: Array | None  # [batch or 1, k, n], or for a dot like a
    start: Array | None
    spans: Spans | None

    def __str__(self) -> str:
        shapes = " and ".join(str(x.shape) for x in (self.a, self.b) if x is not None)
        extras = ", with a start" * (self.start is not None) + ", masked" * (self.spans is not None)
        return f"{self.name} of {shapes} under {self.order}{extras}"

    def solved(self, backend: str, layouts: Sequence[str] = ("row-major",) * 2) -> Array:
        with use_backend(backend), use_order(self.order):
            be = current_backend()
            a, b, start = (
                None if x is None else be.kernels.adopt(LAYOUTS[layout](x))
                for x, layout in zip(self[2:5], (*layouts, layouts[0]), strict=True)
            )
            if self.name == "matmul":
                return to_host(be.matmul(a, b, start, self.spans))
            first = None if start is None else start[..., 0]
            totals = be.sum(a, first, self.spans) if b is None else be.dot(a, b, first, self.spans)
            return to_host(totals)[..., None]

    def part(self, rows: Indices, columns: Indices) -> _Problem:
        """These results of the last batch."""
        b, spans = self.b, self.spans
        if b is not None:
            b = b[-1:, :, columns] if self.name == "matmul" else b[-1:, rows]
        start = None if self.start is None else self.start[-1:, rows][..., columns]
        masks = spans and Spans(spans.first[rows], spans.stop[rows], spans.period)
        return _Problem(self.name, self.order, self.a[-1:, rows], b, start, masks)


def _confirm(samples: Samples, problem: _Problem, found: Bits) -> int:
    """Compare numpy's result with the reference, and count the elements compared."""
    k, (_, m, n) = problem.a.shape[-1], found.shape
    if found.size * k > _REFERENCE_TERMS:
        drawn = int(k <= EDGES[-1])
        rows, columns = (
            np.unique([0, size - 1, *samples.integers(0, size, (2,))][1 - drawn : 2 + 2 * drawn])
            for size in (m, n)
        )
        case, found = f"rows {rows} and columns {columns} of the {problem}", found[-1:, rows]
        problem, found = problem.part(rows, columns), found[..., columns]
    else:
        case = str(problem)
    right = canonical_bits(problem.solved("reference"))
    require_same(case, "numpy", found, "the reference", right)
    return right.size


def _check_copies(problem: _Problem, backend: str, threads: int, right: Bits) -> None:
    """Repeated with a stride of zero, until the work is worth cutting up between threads."""
    copies = max(2, _TERMS_WORTH_THREADS // (right.size * problem.a.shape[-1] + 64))
    a, b = (x if x is None else np.broadcast_to(x, (copies, *x.shape)) for x in problem[2:4])
    with using_threads(threads):
        found = problem._replace(a=a, b=b).solved(backend, ("row-major",) * 2)
    case = f"{copies} copies of the {problem}, on {threads} threads"
    require_same(case, backend, found, "row-major numpy", np.broadcast_to(right, found.shape))


def pick(samples: Samples, choices: Sequence[int]) -> int:
    return choices[int(samples.integers(0, len(choices), ()))]


def mixed(samples: Samples, shape: Shape) -> Bits:
    """Mostly ordinary numbers, so that the order shows; one array in eight is awkward."""
    kind = pick(samples, range(16))
    if kind > 1:
        return samples.ordinary(shape)
    return samples.awkward(shape, "subnormal" if kind else "non-finite")


def _copied_into(x: Array, place: Array) -> Array:
    place.view(np.uint32)[...] = x.view(np.uint32)
    return place


def _column_major(x: Array) -> Array:
    return x.swapaxes(-1, -2).copy().swapaxes(-1, -2) if x.ndim > 1 else x


def _window(x: Array, step: int) -> Array:
    """Inside a larger array of NaN, which spoils any result that reads past an edge."""
    parts = [slice(1, 1 + size * step, step) for size in x.shape]
    larger: Array = np.full([part.stop + 1 for part in parts], np.nan, np.float32)
    return _copied_into(x, larger[*parts, ...])


def _unaligned(x: Array) -> Array:
    return _copied_into(x, np.ndarray(x.shape, np.float32, np.zeros(x.nbytes + 1, np.uint8), 1))


LAYOUTS: dict[str, Callable[[Array], Array]] = {
    "row-major": lambda x: x,
    "column-major": _column_major,
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "padded": lambda x: _window(x, 1),
    "strided": lambda x: _window(x, 2),
    "unaligned": _unaligned,
}
