"""Nodes, the reverse sweep and their observers. The tape knows no operation by name."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from math import prod
from typing import Any, TypeAlias

from numpy.typing import NDArray

from exactgrad.arith import Term
from exactgrad.arith.indexing import Pick, add_picks
from exactgrad.backends.arrays import Array, Indices, Shape, broadcast_shapes, gather_axes
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Accumulating, Number, Scalar
from exactgrad.backends.spans import Spans
from exactgrad.errors import ShapeError, TapeError
from exactgrad.scopes import setting

# Called with the output's gradient, then one `Gradient` for each operand.
Rule: TypeAlias = Callable[..., None]

_serials = itertools.count()
_recording: ContextVar[bool] = ContextVar("recording", default=True)
_observers: ContextVar[tuple[Observer, ...]] = ContextVar("observers", default=())
_module: ContextVar[Label | None] = ContextVar("module", default=None)
is_grad_enabled = _recording.get
observers = _observers.get
current_module = _module.get


@contextmanager
def no_grad() -> Iterator[None]:
    """Compute without appending to the tape; also a decorator, as `@no_grad()`."""
    with setting(_recording, False):
        yield


@contextmanager
def enable_grad() -> Iterator[None]:
    with setting(_recording, True):
        yield


class Label:
    """A module's or parameter's name. Its parent may be attached to a larger model later."""

    __slots__ = ("name", "parent")

    def __init__(self, name: str = "", parent: Label | None = None) -> None:
        self.name = name
        self.parent = parent

    def __str__(self) -> str:
        return ".".join(part for part in (str(self.parent or ""), self.name) if part)


def inside_module(label: Label) -> AbstractContextManager[None]:
    return setting(_module, label)


class Node:
    """One operation's place on the tape, or, with no operands, a leaf's.

    A node points only at earlier nodes and at arrays, so a dropped graph is freed at once.
    """

    __slots__ = (
        "backend",
        "grad",
        "keeps_grad",
        "label",
        "op",
        "operands",
        "rule",
        "serial",
        "shape",
    )

    def __init__(
        self,
        op: str,
        shape: Shape,
        operands: Sequence[Node | None] = (),
        rule: Rule | None = None,
        backend: Backend | None = None,
    ) -> None:
        self.op = op
        self.shape = shape
        self.operands = operands  # None where an operand needs no gradient
        self.rule = rule
        self.backend = backend
        self.serial = next(_serials)
        # An operation's label is the module that ran it; a leaf's is its own name.
        self.label: Label | None = current_module() if operands else None
        self.keeps_grad = not operands
        self.grad: Array | None = None


class Observer:
    """Override what you need. The arrays are a backend's own: read them, never write."""

    def starting(self) -> None:
        """An operation, a sweep or a rule is about to compute. A hook below reports the result."""

    def forward(self, op: str, operands: Sequence[Array], value: Array, node: Node | None) -> None:
        """An operation ran. It has no node if no gradient is wanted; see `current_module`."""

    def seeded(self, root: Node, gradient: Array) -> None:
        """A sweep begins, with this gradient of its root."""

    def backward(self, node: Node, gradients: Sequence[Array]) -> None:
        """A node's rule ran. These are the running totals of the operands that want one."""

    def swept(self, value: Array, leaves: Sequence[tuple[Node, Array]]) -> None:
        """A sweep ended: the root's value, and this sweep's gradient of each leaf, oldest first."""

    def differentiated(self, derivatives: Sequence[Array]) -> None:
        """A function of `autograd` is about to return these."""

    def exported(self, array: NDArray[Any]) -> None:
        """A mask or indices left the tape, as a numpy array that was computed from tensors."""


def report_derivatives(derivatives: Sequence[Array]) -> None:
    for observer in observers():
        observer.differentiated(derivatives)


def export(array: NDArray[Any]) -> NDArray[Any]:
    for observer in observers():
        observer.exported(array)
    return array


def observe(observer: Observer) -> AbstractContextManager[None]:
    return setting(_observers, (*observers(), observer))


@dataclass(frozen=True)
class _AccumulatingRows:
    rule: Callable[..., Term]

    def __call__(self, be: Backend, total: Array, *operands: Array, **spans: Spans) -> Array:
        term, *others = self.rule(be, *operands, **spans)
        return be.map(Accumulating(term), total, *others, **spans)


class Gradient:
    """The running total `dx` of one operand's gradient, which starts at +0.

    A sum is −0 only if both its terms are, so a gradient never holds −0.
    """

    __slots__ = ("_picked", "_picks", "_total", "backend", "shape", "wanted")

    def __init__(self, backend: Backend, shape: Shape, wanted: bool = True) -> None:
        self.backend = backend
        self.shape = shape
        self.wanted = wanted
        self._total: Array | None = None
        self._picks: list[Pick] = []  # not yet added
        self._picked = 0  # their elements

    @property
    def total(self) -> Array | None:
        """None stands for +0 everywhere."""
        if self._picks:
            self._add_picks()
        return self._total

    @total.setter
    def total(self, total: Array | None) -> None:
        self._total, self._picks, self._picked = total, [], 0

    @property
    def array(self) -> Array:
        return self.backend.zeros(self.shape) if self.total is None else self.total

    @property
    def start(self) -> Array | None:
        """The s of dx = Σ[s]; None where +0 would change nothing."""
        return self.total if self.backend.order.is_chain else self.array

    def add(
        self, term: Callable[..., Scalar], *operands: Array | Number, spans: Spans | None = None
    ) -> None:
        """dx += term(*operands), summed over the positions that x was broadcast to."""
        if not self.wanted:
            return
        be = self.backend
        shape = broadcast_shapes(*[getattr(operand, "shape", ()) for operand in operands])
        if shape == self.shape and (spans is None or self.total is None):
            total = be.zero if self.total is None else self.total
            self.total = be.map(Accumulating(term), total, *operands, spans=spans)
        else:
            self.add_array(be.map(term, *operands, spans=spans))

    def add_rows(
        self, rule: Callable[..., Term], *operands: Array, spans: Spans | None = None
    ) -> None:
        """`add(*rule(be, *operands))` in one kernel, for a function of rows of dx's shape."""
        be = self.backend
        if self.wanted and (spans is None or self.total is None):
            total = be.zero if self.total is None else self.total
            self.total = be.rows(_AccumulatingRows(rule), total, *operands, spans=spans)
        elif self.wanted:
            self.add(*rule(be, *operands, spans=spans), spans=spans)

    def add_array(self, term: Array) -> None:
        """dx += term, summed over the positions that x was broadcast to."""
        if self.wanted:
            term = sum_to_shape(self.backend, term, self.shape)
            self.total = self.backend.map(lambda dx, term: dx + term, self.array, term)

    def add_gradient(self, g: Array) -> None:
        """`add_array` for a gradient or a view of one, where +0 + g is g and costs nothing."""
        if self.wanted and self.total is None and g.shape == self.shape:
            self.total = g
        else:
            self.add_array(g)

    def add_at(self, where: tuple[Any, ...] | Indices, g: Array) -> None:
        """dx[where] += g. It waits for others, or a loop over rows would copy dx for each row."""
        if self.wanted and g.size:
            self._picks.append(Pick(where, g))
            self._picked += g.size
            if self._picked >= prod(self.shape):
                self._add_picks()

    def _add_picks(self) -> None:
        start = self.backend.zeros(self.shape) if self._total is None else self._total
        self.total = add_picks(self.backend, start, self._picks)


def refuse_graph(create_graph: bool) -> None:
    if create_graph:
        raise TapeError(
            "create_graph=True is not supported, as rules record no nodes: "
            "for second derivatives use eg.autograd.hessian or hvp"
        )


def sum_to_shape(be: Backend, x: Array, shape: Shape) -> Array:
    """Undo a broadcast from `shape`: the added axes are summed as one, in row-major order."""
    if x.shape == shape:
        return x
    padded = (1,) * (x.ndim - len(shape)) + shape
    if len(padded) != x.ndim or any(
        n not in (1, size) for n, size in zip(padded, x.shape, strict=True)
    ):
        raise ShapeError(f"a gradient of shape {x.shape} does not fit an operand of shape {shape}")
    summed = [axis for axis, size in enumerate(x.shape) if size != padded[axis]]
    return (be.sum(gather_axes(x, summed)) if summed else x).reshape(shape)


def sweep(root: Node, value: Array, seed: Array, backend: Backend, retain_graph: bool) -> None:
    """Run each rule that the root depends on, newest first, then fill in each `.grad`."""
    nodes = _ancestors(root)
    gradients = {root: Gradient(backend, root.shape)}
    for observer in observers():
        observer.starting()
    if backend.lacks_minus_zero(seed):
        gradients[root].add_gradient(seed)
    else:
        gradients[root].add_array(seed)
    for observer in observers():
        observer.seeded(root, gradients[root].array)
    kept: list[tuple[Node, Gradient]] = []
    for node in nodes:
        gradient = gradients.pop(node)
        if node.keeps_grad:
            kept.append((node, gradient))
        if node.operands:
            _run_rule(node, gradient.array, gradients)
            if not retain_graph:
                node.rule = None  # frees the arrays that the rule kept
    for node, gradient in kept:
        node.grad = _plus(gradient.backend, node.grad, gradient.array)
    for observer in observers():
        leaves = [(node, dx.array) for node, dx in reversed(kept) if not node.operands]
        observer.swept(value, leaves)


def gradients_of(
    root: Node | None, seed: Array, leaves: Sequence[Node], be: Backend
) -> list[Array]:
    """These leaves' gradients, from a sweep that frees nothing and fills in no `.grad`."""
    gradients: dict[Node, Gradient] = {}
    since = min(leaf.serial for leaf in leaves)
    if root is not None and root.serial >= since:
        _gradient_of(root, be, gradients).add_array(be.kernels.adopt(seed))
        for node in _ancestors(root, since):
            if node.operands:
                _run_rule(node, gradients.pop(node).array, gradients)
    return [_gradient_of(leaf, be, gradients).array for leaf in leaves]


def nodes_between(sources: Sequence[Node], roots: Sequence[Node]) -> list[Node]:
    """The operations on a path from a source to a root, oldest first."""
    found, pending = set(roots), list(roots)
    while pending:
        for operand in pending.pop().operands:
            if operand is not None and operand not in found:
                found.add(operand)
                pending.append(operand)
    reached, between = set(sources), []
    for node in sorted(found, key=lambda node: node.serial):
        if not reached.isdisjoint(node.operands):
            reached.add(node)
            between.append(node)
    return between


def partial_sweep(
    seeds: Sequence[tuple[Node, Array]], sources: Sequence[Node], be: Backend, retain_graph: bool
) -> list[Array | None]:
    """The gradients of any nodes, or None if no root depends on one. It fills in no `.grad`."""
    nodes = nodes_between(sources, [root for root, _ in seeds])
    for node in nodes:
        _check_not_freed(node)
    kept, needed = set(sources), {*sources, *nodes}
    others = {x for node in nodes for x in node.operands if x is not None and x not in needed}
    gradients = {node: Gradient(be, node.shape, wanted=False) for node in others}
    for root, seed in seeds:
        _gradient_of(root, be, gradients).add_array(be.kernels.adopt(seed))
    for node in reversed(nodes):
        gradient = gradients[node] if node in kept else gradients.pop(node)
        _run_rule(node, gradient.array, gradients)
        if not retain_graph:
            node.rule = None
    return [gradients[node].array if node in gradients else None for node in sources]


def _check_not_freed(node: Node) -> None:
    if node.operands and node.rule is None:
        raise TapeError(
            f"backward() has already run through this {node.op} and freed it; "
            "pass retain_graph=True the first time, or compute the result again"
        )


def _ancestors(root: Node, since: int = 0) -> list[Node]:
    found, pending = {root}, [root]
    while pending:
        node = pending.pop()
        _check_not_freed(node)
        for operand in node.operands:
            if operand is not None and operand not in found and operand.serial >= since:
                found.add(operand)
                pending.append(operand)
    return sorted(found, key=lambda node: node.serial, reverse=True)


def _run_rule(node: Node, g: Array, gradients: dict[Node, Gradient]) -> None:
    be, rule = node.backend, node.rule
    assert be is not None
    assert rule is not None
    totals = [_gradient_of(operand, be, gradients) for operand in node.operands]
    for observer in observers():
        observer.starting()
    rule(be.kernels.adopt(g), *totals)
    for observer in observers():
        observer.backward(node, [dx.array for dx in totals if dx.wanted])


def _gradient_of(node: Node | None, be: Backend, gradients: dict[Node, Gradient]) -> Gradient:
    if node is None:
        return Gradient(be, (), wanted=False)
    gradient = gradients.get(node)
    if gradient is None:
        gradient = gradients[node] = Gradient(be, node.shape)
    elif gradient.backend is not be:
        total, gradient.backend = gradient.total, be
        if total is not None:
            gradient.total = be.kernels.adopt(total)
    return gradient


def _plus(be: Backend, earlier: Array | None, gradient: Array) -> Array:
    if earlier is None:
        return gradient
    return be.map(lambda earlier, dx: earlier + dx, be.kernels.adopt(earlier), gradient)
