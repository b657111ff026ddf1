"""Every scalar rounding of a block of code.

A fast backend's roundings cannot be seen, so each of its calls is made again by the reference,
which must give the same bits.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from inspect import isfunction
from typing import Any

import numpy as np

from exactgrad.arith.hard_rows import UNTESTED
from exactgrad.backends.arrays import Array, canonical_bits, to_host
from exactgrad.backends.backend import Call, observe_calls
from exactgrad.backends.kernels import Kernels
from exactgrad.backends.orders import Order, TermOrder, exact, rounded_terms
from exactgrad.backends.reference import ReferenceKernels, observe_scalars
from exactgrad.errors import ArgumentError, BackendError
from exactgrad.observers import Observer, observe
from exactgrad.tape import Node
from exactgrad.teach.rounding import ROUNDED_OPERATIONS, Rounding, Roundings

MAX_ROUNDINGS = 10_000
_ROUNDING_PRIMITIVES = ("map", "scan", "sum", "matmul", "scatter_add")


@contextmanager
def roundings(limit: int = MAX_ROUNDINGS) -> Iterator[Roundings]:
    """A list that fills with the first `limit` roundings of the block, on any backend.

    Exact steps, such as 0 + x, are listed too. Constants are rounded beforehand, and are not.
    """
    if type(limit) is not int or limit < 1:
        raise ArgumentError(f"the limit on roundings must be a positive integer, not {limit!r}")
    collector = _Collector(limit)
    with observe(collector), observe_calls(collector.repeat):
        yield collector.made


class _FullError(Exception):
    """Ends a call that has more roundings than there is room for."""


class _Collector(Observer):
    def __init__(self, limit: int) -> None:
        self.made = Roundings()
        self._limit = limit
        self._assigned = self._runs = 0

    def starting(self) -> None:
        self._assigned = len(self.made)  # what came before, such as an optimizer's, has no owner

    def forward(self, op: str, operands: Sequence[Array], value: Array, node: Node | None) -> None:
        self._assign(op, "forward")

    def seeded(self, root: Node, gradient: Array) -> None:
        self._assign("starting from g", "backward")

    def backward(self, node: Node, gradients: Sequence[Array]) -> None:
        self._assign(node.op, "backward")

    def swept(self, value: Array, leaves: Sequence[tuple[Node, Array]]) -> None:
        self._assign("adding to .grad", "backward")

    def repeat(self, call: Call) -> None:
        if self.made.is_cut or call.primitive not in _ROUNDING_PRIMITIVES:
            return
        if call.backend.zero.dtype != np.float32:  # gradcheck's high precision
            return
        formula, *operands = call.arguments
        if isfunction(formula) and formula in UNTESTED:
            call = call._replace(arguments=(UNTESTED[formula], *operands))
        with suppress(_FullError), observe_scalars(self._note):
            _check_same(call, _on_reference(call, self._observable(call.backend.order)))

    def _note(self, name: str, operands: tuple[int, ...], bits: int) -> None:
        if name not in ROUNDED_OPERATIONS:
            return
        if len(self.made) >= self._limit:
            self.made.is_cut = True
            raise _FullError
        self.made.append(Rounding(name, operands, bits))

    def _assign(self, op: str, phase: str) -> None:
        """The tape reports an operation only once it is done."""
        self._runs += 1
        fresh = slice(self._assigned, None)
        self.made[fresh] = [
            replace(r, op=op, phase=phase, run=self._runs) for r in self.made[fresh]
        ]
        self._assigned = len(self.made)

    def _observable(self, order: Order) -> Order:
        is_exact = isinstance(order, TermOrder) and order.total is exact
        return TermOrder(order.name, None, self._exact_sums) if is_exact else order

    def _exact_sums(self, kernels: Kernels, factors: Sequence[Array]) -> Array:
        """This order rounds a whole sum at once, with no scalar operation."""
        terms = rounded_terms(kernels, factors)
        totals = exact(kernels, [terms])
        columns = canonical_bits(terms).reshape(len(terms), -1).T
        for column, bits in zip(columns, canonical_bits(totals).flat, strict=True):
            self._note("sum", tuple(column.tolist()), int(bits))
        return totals


def _check_same(call: Call, result: Any) -> None:
    ours, theirs = (result, call.result) if call.primitive == "map" else ([result], [call.result])
    if not all(map(np.array_equal, map(canonical_bits, ours), map(canonical_bits, theirs))):
        name = call.backend.name
        raise BackendError(f"the {name} backend's {call.primitive} differs from the reference's")


def _on_reference(call: Call, order: Order) -> Any:
    def on_host(argument: Any) -> Any:
        if isinstance(argument, list):
            return [on_host(array) for array in argument]
        is_elsewhere = hasattr(argument, "dtype") and not isinstance(argument, np.ndarray)
        return to_host(argument) if is_elsewhere else argument

    kernels, arguments = ReferenceKernels(), map(on_host, call.arguments)
    if call.primitive in ("sum", "matmul"):
        return getattr(order, call.primitive)(kernels, *arguments)
    return getattr(kernels, call.primitive)(*arguments)
