"""How the reference recomputes single elements of each primitive; `Kernels` names the arguments."""

from collections.abc import Callable, Sequence
from functools import cmp_to_key
from itertools import groupby
from math import prod
from typing import NamedTuple, TypeAlias

import numpy as np

from exactgrad import softfloat as sf
from exactgrad.backends.arrays import CANONICAL_NAN, Array, Indices, Shape, canonical_bits, to_host
from exactgrad.backends.backend import Backend, Call
from exactgrad.backends.formula import Formula, select
from exactgrad.backends.kernels import Kernels
from exactgrad.backends.orders import Order, apply
from exactgrad.backends.reference import ZERO, ReferenceKernels, compare_ranks, evaluate, total
from exactgrad.backends.spans import Spans
from exactgrad.spotcheck.plan import Dice
from exactgrad.spotcheck.report import Coverage

Index: TypeAlias = tuple[int, ...]


def index_of(number: int, shape: Shape) -> Index:
    """Where the element of that number is, in row-major order."""
    index = []
    for size in reversed(shape):
        number, place = divmod(number, size)
        index.append(place)
    return tuple(reversed(index))


def part_at(x: Array, index: Index, free_axes: int = 0) -> Array:
    """A view of `x`, which broadcasts to the shape that `index` is for, plus the free last axes."""
    own = x.shape[: x.ndim - free_axes]
    places = zip(index[len(index) - len(own) :], own, strict=True)
    return x[(*(place if size > 1 else 0 for place, size in places), ...)]


def bits_at(x: Array, index: Index) -> int:
    return int(canonical_bits(part_at(x, index)))


def bits_of(row: Array) -> list[int]:
    bits: list[int] = canonical_bits(row).tolist()
    return bits


def is_live(spans: Spans | None, index: Index) -> bool:
    return spans is None or bool(spans.first[index[-2]] <= index[-1] < spans.stop[index[-2]])


def live_in_row(spans: Spans | None, row: Index, columns: int) -> Array | None:
    if spans is None:
        return None
    only = slice(row[-1], row[-1] + 1)
    return Spans(spans.first[only], spans.stop[only], spans.period).mask(columns)[0]


REFERENCE = ReferenceKernels()
# A longer row, unless it can be checked in stretches, is skipped.
LONGEST_ROW = 1 << 18


class Wrong(NamedTuple):
    element: Index
    got: str
    expected: str
    output: int = 0
    part: str | None = None


class Inspection:
    def __init__(self, backend: Backend, shape: Shape, count: int, dice: Dice) -> None:
        self.backend = backend
        self.shape = shape
        self.count = count
        self.dice = dice
        self.coverage = Coverage(calls=1, elements=prod(shape))
        self.wrong: list[Wrong] = []

    def chosen(self) -> list[Index]:
        numbers = self.dice.sample(self.count, prod(self.shape))
        return [index_of(number, self.shape) for number in numbers]

    def check(self, result: Array, element: Index, expected: int, output: int = 0) -> None:
        self.coverage.elements_checked += 1
        self.compare(element, bits_at(result, element), expected, output=output)

    def check_index(self, result: Array, element: Index, expected: int) -> None:
        self.coverage.elements_checked += 1
        if (got := int(result[element])) != expected:
            self.wrong.append(Wrong(element, f"index {got}", f"index {expected}"))

    def compare(
        self, element: Index, got: int, expected: int, output: int = 0, part: str | None = None
    ) -> None:
        expected = CANONICAL_NAN if sf.is_nan(expected) else expected
        if got != expected:
            self.wrong.append(Wrong(element, f"{got:08X}", f"{expected:08X}", output, part))


# Further back than this, a scan's own earlier result is taken as the start.
LONGEST_SCAN = 1 << 10


def check_map(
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
        if is_live(spans, element):
            expected = evaluate(formula, [bits_at(x, element) for x in operands])
        for output, (result, bits) in enumerate(zip(results, expected, strict=True)):
            spot.check(result, element, bits, output)


def check_scan(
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
        if stop - done > LONGEST_SCAN:
            done = stop - LONGEST_SCAN
            carried = bits_at(result, (*batch, times[done - 1], channel))
        for t in times[done:stop]:
            inputs = [bits_at(x, (*batch, t, channel)) for x in operands]
            carried = evaluate(formula, [carried, *inputs])[0]
        reached[*batch, channel] = stop, carried
        spot.coverage.arithmetic_checked += stop - done
        spot.check(result, element, carried)


def _chosen_in_rows(spot: Inspection, x: Array) -> list[Index]:
    spot.coverage.arithmetic = prod(x.shape)
    return spot.chosen() if x.shape[-1] <= LONGEST_ROW else []


def _row(spot: Inspection, x: Array, row: Index) -> Array:
    spot.coverage.arithmetic_checked += x.shape[-1]
    return to_host(x[*row, ...])


def check_max(spot: Inspection, result: Array, x: Array, spans: Spans | None) -> None:
    for element in _chosen_in_rows(spot, x):
        row, live = _row(spot, x, element), live_in_row(spans, element, x.shape[-1])
        top = REFERENCE.max(row if live is None else row[live], None)
        spot.check(result, element, bits_at(top, ()))


def check_argmax(spot: Inspection, result: Indices, x: Array) -> None:
    for element in _chosen_in_rows(spot, x):
        ranks = list(map(cmp_to_key(compare_ranks), bits_of(_row(spot, x, element))))
        spot.check_index(result, element, max(range(len(ranks)), key=ranks.__getitem__))


def check_argsort(spot: Inspection, result: Indices, x: Array, descending: bool) -> None:
    for row, elements in groupby(_chosen_in_rows(spot, x), lambda element: element[:-1]):
        order = REFERENCE.argsort(_row(spot, x, row), descending)
        for element in elements:
            spot.check_index(result, element, int(order[element[-1]]))


LONGEST_WHOLE_SUM = 1 << 16
STRETCH = 1 << 10


class Terms(NamedTuple):
    """Σ[start] of a, or of a · b, on the backend. A masked term is +0."""

    a: Array
    b: Array | None
    start: Array | None = None
    live: Array | None = None

    def stretch(self, first: int, stop: int, start: Array | None) -> "Terms":
        b, live = (None if x is None else x[first:stop] for x in (self.b, self.live))
        return Terms(self.a[first:stop], b, start, live)

    def by_reference(self, order: Order) -> int:
        a, b = (None if x is None else self._on_host(x) for x in (self.a, self.b))
        start = None if self.start is None else to_host(self.start)
        return bits_at(order.sum(REFERENCE, a, b, start, None), ())

    def by_backend(self, kernels: Kernels, rows: int = 1) -> Array:
        """Cut into equal rows, each of which is added up one term at a time."""
        a, b = (None if x is None else self._in_rows(kernels, x, rows) for x in (self.a, self.b))
        start = None if self.start is None else kernels.broadcast_to(self.start, (rows,))
        return kernels.sum(a, b, start, None, None)

    def _on_host(self, factor: Array) -> Array:
        bits = canonical_bits(factor)
        if self.live is not None:
            bits[~self.live] = 0
        return bits.view(np.float32)

    def _in_rows(self, kernels: Kernels, factor: Array, rows: int) -> Array:
        if self.live is not None:
            live = kernels.adopt(self.live.astype(np.float32))
            factor = apply(kernels, lambda live, x: select(live == 0, 0, x), live, factor)
        return factor.reshape(rows, len(factor) // rows)


def check_total(spot: Inspection, result: Array, element: Index, terms: Terms) -> None:
    """One total of a sum, a dot product or a matrix product.

    Millions of terms are too many for pure Python. Under the contract's two orders such a total is
    made of shorter ones, so the backend gives those, the reference checks some of them, and they
    must add up to the call's own result.
    """
    order, length = spot.backend.order, len(terms.a)
    if length > LONGEST_WHOLE_SUM and order.is_chain:
        spot.coverage.calls_in_part = 1
        in_parts = _in_runs if order.run else _in_stretches
        expected = in_parts(spot, element, terms)
        spot.compare(element, bits_at(result, element), expected, part="from partial totals")
    elif length <= LONGEST_ROW:
        spot.coverage.arithmetic_checked += length
        spot.check(result, element, terms.by_reference(order))


def _in_runs(spot: Inspection, element: Index, terms: Terms, level: int = 1) -> int:
    kernels, order, length = spot.backend.kernels, spot.backend.order, len(terms.a)
    if length <= LONGEST_WHOLE_SUM:
        return terms.by_reference(order)
    assert order.run is not None
    run, whole = order.run, length - length % order.run
    pieces = [
        terms.stretch(0, run, terms.start).by_backend(kernels),
        terms.stretch(run, whole, None).by_backend(kernels, whole // run - 1),
        *([terms.stretch(whole, length, None).by_backend(kernels)] if whole < length else []),
    ]
    totals = kernels.concat(pieces, 0)
    for number in spot.dice.sample(spot.count, len(totals)):
        part = terms.stretch(number * run, (number + 1) * run, None if number else terms.start)
        spot.coverage.arithmetic_checked += len(part.a) if level == 1 else 0
        name = f"run {number} of level {level}"
        spot.compare(element, bits_at(totals, (number,)), part.by_reference(order), part=name)
    return _in_runs(spot, element, Terms(totals, None), level + 1)


def _in_stretches(spot: Inspection, element: Index, terms: Terms) -> int:
    firsts, carried = range(0, len(terms.a), STRETCH), terms.start
    chosen = set(spot.dice.sample(spot.count, len(firsts)))
    for number, first in enumerate(firsts):
        part = terms.stretch(first, first + STRETCH, carried)
        carried = part.by_backend(spot.backend.kernels)[0, ...]
        if number in chosen:
            spot.coverage.arithmetic_checked += len(part.a)
            expected = part.by_reference(spot.backend.order)
            name = f"terms {first}:{first + len(part.a)}"
            spot.compare(element, bits_at(carried, ()), expected, part=name)
    return bits_at(carried, ())


def name_of(call: Call) -> str:
    is_dot = call.primitive == "sum" and call.arguments[1] is not None
    return "dot" if is_dot else call.primitive


def shape_of(call: Call) -> Shape:
    shape: Shape = call.arguments[2] if call.primitive in ("map", "scan") else call.result.shape
    return shape


def inspect_call(call: Call, count: int, dice: Dice) -> Inspection:
    spot = Inspection(call.backend, shape_of(call), count, dice)
    coverage = spot.coverage
    # A script may check its gradients in binary64, about which the reference has nothing to say.
    if getattr(call.backend.zero, "dtype", None) == np.float32:
        _CHECKS[call.primitive](spot, call.result, *call.arguments)
    if not coverage.calls_in_part:
        coverage.calls_skipped = int(coverage.elements > 0 and not coverage.elements_checked)
        coverage.calls_checked = 1 - coverage.calls_skipped
    return spot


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
        live = live_in_row(spans, element, a.shape[-1])
        check_total(spot, result, element, Terms(a_row, b_row, first, live))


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
        if not is_live(wanted, element):
            spot.coverage.arithmetic_checked += length
            spot.check(result, element, ZERO)
            continue
        row, column = element[:-1], (*element[:-2], element[-1])
        factors = part_at(a, row, free_axes=1), part_at(columns, column, free_axes=1)
        first = None if start is None else start[*element, ...]
        check_total(spot, result, element, Terms(*factors, first, live_in_row(terms, row, length)))


def _scatter_add(spot: Inspection, result: Array, base: Array, ids: Indices, rows: Array) -> None:
    """Half the elements come from the rows that are added to, which are often a tiny share."""
    spot.coverage.arithmetic = prod(rows.shape)
    touched = np.unique(ids)
    others, width = np.setdiff1d(np.arange(len(base)), touched), prod(base.shape[1:])
    wanted = max(spot.count - spot.count // 2, spot.count - len(others) * width)
    in_touched = min(wanted, len(touched) * width)
    for group, count in ((touched, in_touched), (others, spot.count - in_touched)):
        for number in spot.dice.sample(count, len(group) * width):
            place, *column = index_of(number, (len(group), *base.shape[1:]))
            element = (int(group[place]), *column)
            added = np.flatnonzero(ids == element[0]).tolist()
            if len(added) <= LONGEST_ROW:
                terms = [bits_at(rows, (t, *column)) for t in added]
                spot.coverage.arithmetic_checked += len(terms)
                spot.check(result, element, total(terms, bits_at(base, element), None))


_CHECKS: dict[str, Callable[..., None]] = {
    "map": check_map,
    "scan": check_scan,
    "sum": _sum,
    "matmul": _matmul,
    "max": check_max,
    "argmax": check_argmax,
    "argsort": check_argsort,
    "scatter_add": _scatter_add,
}
