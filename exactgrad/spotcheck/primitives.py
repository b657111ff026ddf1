"""How the reference recomputes single elements of each primitive; `Kernels` names the arguments."""

from collections.abc import Callable, Sequence
from functools import cmp_to_key, partial
from itertools import groupby
from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from exactgrad import softfloat as sf
from exactgrad.backends.arrays import Array, Indices, Shape, canonical_bits, format_of, to_host
from exactgrad.backends.backend import Backend, Call
from exactgrad.backends.formula import Formula, select
from exactgrad.backends.kernels import Kernels
from exactgrad.backends.orders import Order, TensorCoreOrder, apply
from exactgrad.backends.reference import ZERO, ReferenceKernels, compare_ranks, evaluate, total
from exactgrad.backends.spans import Spans
from exactgrad.softfloat.nan import canonical_nan
from exactgrad.spotcheck.plan import Sampler
from exactgrad.spotcheck.report import Coverage

Index: TypeAlias = tuple[int, ...]

# A longer row, unless it can be checked in blocks, is skipped.
_LONGEST_ROW = 1 << 18

# Further back than this, a scan's own earlier result is taken as the start.
_LONGEST_SCAN = 1 << 10

_LONGEST_WHOLE_SUM = 1 << 16
_BLOCK = 1 << 10
_BY_STEPS = "against its steps"


class _Wrong(NamedTuple):
    element: Index
    got: str
    expected: str
    output: int = 0
    part: str | None = None


class Inspection:
    def __init__(self, backend: Backend, shape: Shape, count: int, sampler: Sampler) -> None:
        self.backend = backend
        self.format = backend.format
        self.reference = ReferenceKernels(backend.format)
        self.shape = shape
        self.count = count
        self.sampler = sampler
        self.coverage = Coverage(calls=1, elements=prod(shape))
        self.wrong: list[_Wrong] = []

    def chosen(self) -> list[Index]:
        numbers = self.sampler.sample(self.count, prod(self.shape))
        return [_index_of(number, self.shape) for number in numbers]

    def check(self, result: Array, element: Index, expected: int, output: int = 0) -> None:
        self.coverage.elements_checked += 1
        self.compare(element, _bits_at(result, element), expected, output=output)

    def check_index(self, result: Array, element: Index, expected: int) -> None:
        self.coverage.elements_checked += 1
        if (got := int(result[element])) != expected:
            self.wrong.append(_Wrong(element, f"index {got}", f"index {expected}"))

    def compare(
        self, element: Index, got: int, expected: int, output: int = 0, part: str | None = None
    ) -> None:
        expected = canonical_nan(self.format) if sf.is_nan(expected, self.format) else expected
        if got != expected:
            style = f"0{self.format.width // 4}X"
            self.wrong.append(
                _Wrong(element, f"{got:{style}}", f"{expected:{style}}", output, part)
            )


def inspect_call(call: Call, count: int, sampler: Sampler) -> Inspection:
    spot = Inspection(call.backend, shape_of(call), count, sampler)
    coverage = spot.coverage
    # A script may check its gradients at high precision, where the reference has nothing to say.
    if getattr(call.backend.zero, "dtype", None) in (np.float32, np.float64):
        _CHECKS[call.primitive](spot, call.result, *call.arguments)
    if not coverage.calls_in_part:
        coverage.calls_skipped = int(coverage.elements > 0 and not coverage.elements_checked)
        coverage.calls_checked = 1 - coverage.calls_skipped
    return spot


_WITH_SHAPE = ("map", "scan", "rows")


def name_of(call: Call) -> str:
    is_dot = call.primitive == "sum" and call.arguments[1] is not None
    return "dot" if is_dot else call.primitive


def shape_of(call: Call) -> Shape:
    shape: Shape = call.arguments[2] if call.primitive in _WITH_SHAPE else call.result.shape
    return shape


def _map(
    spot: Inspection,
    results: Sequence[Array],
    formula: Formula,
    operands: Sequence[Array],
    shape: Shape,
    spans: Spans | None,
) -> None:
    spot.coverage.arithmetic = prod(shape)
    spot.coverage.elements *= len(results)
    for element in spot.chosen():
        spot.coverage.arithmetic_checked += 1
        expected = [ZERO] * len(results)
        if _is_live(spans, element):
            expected = evaluate(formula, [_bits_at(x, element) for x in operands], spot.format)
        for output, (result, bits) in enumerate(zip(results, expected, strict=True)):
            spot.check(result, element, bits, output)


def _scan(
    spot: Inspection,
    result: Array,
    formula: Formula,
    operands: Sequence[Array],
    shape: Shape,
    reverse: bool,
) -> None:
    spot.coverage.arithmetic = prod(shape)
    times = range(shape[-2])[:: -1 if reverse else 1]
    reached: dict[Index, tuple[int, int]] = {}  # a channel's steps so far, and its carried value
    for element in spot.chosen()[:: times.step]:
        *batch, time, channel = element
        done, carried = reached.get((*batch, channel), (0, ZERO))
        stop = times.index(time) + 1
        if stop - done > _LONGEST_SCAN:
            done = stop - _LONGEST_SCAN
            carried = _bits_at(result, (*batch, times[done - 1], channel))
        for t in times[done:stop]:
            inputs = [_bits_at(x, (*batch, t, channel)) for x in operands]
            carried = evaluate(formula, [carried, *inputs], spot.format)[0]
        reached[*batch, channel] = stop, carried
        spot.coverage.arithmetic_checked += stop - done
        spot.check(result, element, carried)


def _sum(
    spot: Inspection,
    result: Array,
    a: Array,
    b: Array | None,
    start: Array | None,
    spans: Spans | None,
) -> None:
    spot.coverage.arithmetic = prod(a.shape)
    for element in spot.chosen():
        a_row, b_row, first = (None if x is None else x[*element, ...] for x in (a, b, start))
        live = _live_in_row(spans, element, a.shape[-1])
        _check_total(spot, result, element, _Terms(a_row, b_row, first, live))


def _matmul(
    spot: Inspection,
    result: Array,
    a: Array,
    b: Array,
    start: Array | None,
    terms: Spans | None,
    wanted: Spans | None,
) -> None:
    length, columns = a.shape[-1], b.swapaxes(-1, -2)
    spot.coverage.arithmetic = prod(spot.shape) * length
    for element in spot.chosen():
        if not _is_live(wanted, element):
            spot.coverage.arithmetic_checked += length
            spot.check(result, element, ZERO)
            continue
        row, column = element[:-1], (*element[:-2], element[-1])
        factors = _part_at(a, row, free_axes=1), _part_at(columns, column, free_axes=1)
        first = None if start is None else start[*element, ...]
        own = _Terms(*factors, first, _live_in_row(terms, row, length))
        if not isinstance(spot.backend.order, TensorCoreOrder):
            _check_total(spot, result, element, own)
        elif length <= _LONGEST_ROW:
            spot.coverage.arithmetic_checked += length
            spot.check(result, element, own.as_matrix_product(spot.backend.order))


def _max(spot: Inspection, result: Array, x: Array, spans: Spans | None) -> None:
    for element in _chosen_in_rows(spot, x):
        row, live = _row(spot, x, element), _live_in_row(spans, element, x.shape[-1])
        top = spot.reference.max(row if live is None else row[live], None)
        spot.check(result, element, _bits_at(top, ()))


def _rows(spot: Inspection, results: Sequence[Array], *arguments: Any) -> None:
    """Every element, against the same steps run one by one, each of which has had its own check."""
    spot.coverage.elements = spot.coverage.elements_checked = sum(x.size for x in results)
    for output, both in enumerate(zip(results, arguments[-1], strict=True)):
        got, expected = map(canonical_bits, both)
        for element in map(tuple, np.argwhere(got != expected)[: spot.count].tolist()):
            spot.compare(element, int(got[element]), int(expected[element]), output, _BY_STEPS)


def _argmax(spot: Inspection, result: Indices, x: Array) -> None:
    for element in _chosen_in_rows(spot, x):
        bits = canonical_bits(_row(spot, x, element)).tolist()
        ranks = list(map(cmp_to_key(partial(compare_ranks, fmt=spot.format)), bits))
        spot.check_index(result, element, max(range(len(ranks)), key=ranks.__getitem__))


def _argsort(spot: Inspection, result: Indices, x: Array, descending: bool) -> None:
    for row, elements in groupby(_chosen_in_rows(spot, x), lambda element: element[:-1]):
        order = spot.reference.argsort(_row(spot, x, row), descending)
        for element in elements:
            spot.check_index(result, element, int(order[element[-1]]))


def _scatter_add(spot: Inspection, result: Array, base: Array, ids: Indices, rows: Array) -> None:
    """Half the elements come from the rows that are added to, which are often a tiny share."""
    spot.coverage.arithmetic = prod(rows.shape)
    touched = np.unique(ids)
    others, width = np.setdiff1d(np.arange(len(base)), touched), prod(base.shape[1:])
    wanted = max(spot.count - spot.count // 2, spot.count - len(others) * width)
    in_touched = min(wanted, len(touched) * width)
    for group, count in ((touched, in_touched), (others, spot.count - in_touched)):
        for number in spot.sampler.sample(count, len(group) * width):
            place, *column = _index_of(number, (len(group), *base.shape[1:]))
            element = (int(group[place]), *column)
            added = np.flatnonzero(ids == element[0]).tolist()
            if len(added) <= _LONGEST_ROW:
                terms = [_bits_at(rows, (t, *column)) for t in added]
                spot.coverage.arithmetic_checked += len(terms)
                expected = total(terms, _bits_at(base, element), None, spot.format)
                spot.check(result, element, expected)


_CHECKS: dict[str, Callable[..., None]] = {
    "map": _map,
    "scan": _scan,
    "sum": _sum,
    "matmul": _matmul,
    "max": _max,
    "rows": _rows,
    "argmax": _argmax,
    "argsort": _argsort,
    "scatter_add": _scatter_add,
}


class _Terms(NamedTuple):
    """Σ[start] of a, or of a · b, on the backend. A masked term is +0."""

    a: Array
    b: Array | None
    start: Array | None = None
    live: Array | None = None

    def block(self, first: int, stop: int, start: Array | None) -> "_Terms":
        b, live = (None if x is None else x[first:stop] for x in (self.b, self.live))
        return _Terms(self.a[first:stop], b, start, live)

    def by_reference(self, order: Order) -> int:
        a, b = (None if x is None else self._on_host(x) for x in (self.a, self.b))
        start = None if self.start is None else to_host(self.start)
        return _bits_at(order.sum(ReferenceKernels(format_of(self.a)), a, b, start, None), ())

    def as_matrix_product(self, order: Order) -> int:
        """By the reference, for an order whose matrix products are not its dot products."""
        row, column = self._on_host(self.a)[None], self._on_host(self.b)[:, None]
        start = None if self.start is None else to_host(self.start).reshape(1, 1)
        y = order.matmul(ReferenceKernels(format_of(row)), row, column, start, None, None)
        return _bits_at(y, (0, 0))

    def by_backend(self, backend: Backend, rows: int = 1) -> Array:
        """Cut into equal rows, each of which is at most one run."""
        kernels = backend.kernels
        a, b = (None if x is None else self._in_rows(kernels, x, rows) for x in (self.a, self.b))
        start = None if self.start is None else kernels.broadcast_to(self.start, (rows,))
        return backend.order.sum(kernels, a, b, start, None)

    def _on_host(self, factor: Array) -> Array:
        bits = canonical_bits(factor)
        if self.live is not None:
            bits[~self.live] = 0
        return bits.view(factor.dtype)

    def _in_rows(self, kernels: Kernels, factor: Array, rows: int) -> Array:
        if self.live is not None:
            live = kernels.adopt(self.live.astype(factor.dtype))
            factor = apply(kernels, lambda live, x: select(live == 0, 0, x), live, factor)
        return factor.reshape(rows, len(factor) // rows)


def _check_total(spot: Inspection, result: Array, element: Index, terms: _Terms) -> None:
    """One total of a sum, a dot product or a matrix product.

    Millions of terms are too many for pure Python. Under the contract's own orders such a total is
    made of shorter ones, so the backend gives those, the reference checks some of them, and they
    must add up to the call's own result.
    """
    order, length = spot.backend.order, len(terms.a)
    if length > _LONGEST_WHOLE_SUM and (order.run or order.is_chain):
        spot.coverage.calls_in_part = 1
        in_parts = _in_runs if order.run else _in_blocks
        expected = in_parts(spot, element, terms)
        spot.compare(element, _bits_at(result, element), expected, part="from partial totals")
    elif length <= _LONGEST_ROW:
        spot.coverage.arithmetic_checked += length
        spot.check(result, element, terms.by_reference(order))


def _in_runs(spot: Inspection, element: Index, terms: _Terms, level: int = 1) -> int:
    be, order, length = spot.backend, spot.backend.order, len(terms.a)
    if length <= _LONGEST_WHOLE_SUM:
        return terms.by_reference(order)
    assert order.run is not None
    run, whole = order.run, length - length % order.run
    pieces = [
        terms.block(0, run, terms.start).by_backend(be),
        terms.block(run, whole, None).by_backend(be, whole // run - 1),
        *([terms.block(whole, length, None).by_backend(be)] if whole < length else []),
    ]
    totals = be.concat(pieces, 0)
    for number in spot.sampler.sample(spot.count, len(totals)):
        part = terms.block(number * run, (number + 1) * run, None if number else terms.start)
        spot.coverage.arithmetic_checked += len(part.a) if level == 1 else 0
        name = f"run {number} of level {level}"
        spot.compare(element, _bits_at(totals, (number,)), part.by_reference(order), part=name)
    return _in_runs(spot, element, _Terms(totals, None), level + 1)


def _in_blocks(spot: Inspection, element: Index, terms: _Terms) -> int:
    firsts, carried = range(0, len(terms.a), _BLOCK), terms.start
    chosen = set(spot.sampler.sample(spot.count, len(firsts)))
    for number, first in enumerate(firsts):
        part = terms.block(first, first + _BLOCK, carried)
        carried = part.by_backend(spot.backend)[0, ...]
        if number in chosen:
            spot.coverage.arithmetic_checked += len(part.a)
            expected = part.by_reference(spot.backend.order)
            name = f"terms {first}:{first + len(part.a)}"
            spot.compare(element, _bits_at(carried, ()), expected, part=name)
    return _bits_at(carried, ())


def _index_of(number: int, shape: Shape) -> Index:
    """Where the element of that number is, in row-major order."""
    index = []
    for size in reversed(shape):
        number, place = divmod(number, size)
        index.append(place)
    return tuple(reversed(index))


def _part_at(x: Array, index: Index, free_axes: int = 0) -> Array:
    """A view of `x`, which broadcasts to the shape that `index` is for, plus the free last axes."""
    own = x.shape[: x.ndim - free_axes]
    places = zip(index[len(index) - len(own) :], own, strict=True)
    return x[(*(place if size > 1 else 0 for place, size in places), ...)]


def _bits_at(x: Array, index: Index) -> int:
    return int(canonical_bits(_part_at(x, index)))


def _is_live(spans: Spans | None, index: Index) -> bool:
    return spans is None or bool(spans.first[index[-2]] <= index[-1] < spans.stop[index[-2]])


def _live_in_row(spans: Spans | None, row: Index, columns: int) -> Array | None:
    if spans is None:
        return None
    only = slice(row[-1], row[-1] + 1)
    return Spans(spans.first[only], spans.stop[only], spans.period).mask(columns)[0]


def _chosen_in_rows(spot: Inspection, x: Array) -> list[Index]:
    spot.coverage.arithmetic = prod(x.shape)
    return spot.chosen() if x.shape[-1] <= _LONGEST_ROW else []


def _row(spot: Inspection, x: Array, row: Index) -> Array:
    spot.coverage.arithmetic_checked += x.shape[-1]
    return to_host(x[*row, ...])
