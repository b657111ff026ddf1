"""Reverse mode: the sweep of `backward()`, but to any tensors, and with the gradients returned."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from exactgrad import ops, tape
from exactgrad.backends.arrays import Array
from exactgrad.backends.selection import current_backend
from exactgrad.errors import ArgumentError, ArgumentTypeError, ShapeError, TapeError
from exactgrad.ops.define import applications
from exactgrad.tape import Node, nodes_between, partial_sweep, refuse_graph
from exactgrad.tensors import Tensor, array_of, as_tensor, node_of, wrap

_Answer = TypeVar("_Answer")


def grad(
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor],
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    allow_unused: bool = False,
    materialize_grads: bool = False,
) -> tuple[Tensor | None, ...]:
    """The gradient of each input, summed over the outputs. No `.grad` changes."""
    refuse_graph(create_graph)
    refuse_nesting()
    ys, xs = tensors_of(outputs, "output"), tensors_of(inputs, "input")
    roots, sources = _nodes(ys, "output"), _nodes(xs, "input")
    be = roots[0].backend or current_backend()
    seeds = [array_of(g, be) for g in vectors_for(ys, grad_outputs, "grad_outputs")]
    if not (allow_unused or materialize_grads):
        _require_used(sources, roots)
    found = partial_sweep(list(zip(roots, seeds, strict=True)), sources, be, bool(retain_graph))
    gradients = tuple(
        wrap(dx) if dx is not None else ops.zeros_like(x) if materialize_grads else None
        for x, dx in zip(xs, found, strict=True)
    )
    return reported(gradients)


def reported(answer: _Answer) -> _Answer:
    """Shown to the observers first, so that a golden pins it."""
    tape.report_derivatives(list(_arrays_in(answer)))
    return answer


def _arrays_in(answer: Any) -> Iterator[Array]:
    if isinstance(answer, tuple):
        for part in answer:
            yield from _arrays_in(part)
    elif answer is not None:
        yield array_of(answer, current_backend())


def _require_used(sources: Sequence[Node], roots: Sequence[Node]) -> None:
    used = {*roots, *(x for node in nodes_between(sources, roots) for x in node.operands)}
    for number, source in enumerate(sources):
        if source not in used:
            raise TapeError(f"no output depends on input {number}: pass allow_unused=True")


def refuse_nesting() -> None:
    """A gradient is off the tape, so an outer derivative would take it for a constant."""
    if applications.get() is not None:
        raise TapeError(
            "a function that is being differentiated cannot take gradients itself: "
            "for second derivatives use eg.autograd.hessian or hvp"
        )


def tensors_of(given: Any, what: str) -> tuple[Tensor, ...]:
    tensors = (
        tuple(given) if isinstance(given, Iterable) and not hasattr(given, "shape") else (given,)
    )
    if not tensors:
        raise ArgumentError(f"there is no {what}")
    for x in tensors:
        if not isinstance(x, Tensor):
            raise ArgumentTypeError(f"an {what} must be a tensor, not a {type(x).__name__}")
    return tensors


def _nodes(tensors: Sequence[Tensor], what: str) -> list[Node]:
    for number, x in enumerate(tensors):
        if not x.requires_grad:
            raise TapeError(
                f"{what} {number} does not require a gradient. "
                "Nor does a gradient: for second derivatives use eg.autograd.hessian or hvp"
            )
    return [node for x in tensors if (node := node_of(x))]


def vectors_for(tensors: Sequence[Tensor], given: Any, what: str) -> list[Tensor]:
    """One of each tensor's shape. It may be left out for a tensor that is one number."""
    if given is None:
        given = [None] * len(tensors)
    is_many = isinstance(given, tuple) or (
        isinstance(given, list) and all(v is None or isinstance(v, Tensor) for v in given)
    )
    vectors = list(given) if is_many else [given]
    if len(vectors) != len(tensors):
        raise ArgumentError(f"{what} needs {len(tensors)} tensors, not {len(vectors)}")
    return [_vector_for(x, v, what) for x, v in zip(tensors, vectors, strict=True)]


def _vector_for(x: Tensor, given: Any, what: str) -> Tensor:
    if given is None and x.numel() != 1:
        raise ShapeError(f"shape {x.shape} is not one number, so it needs {what} of that shape")
    vector = ops.ones_like(x) if given is None else as_tensor(given)
    if vector.shape != x.shape:
        raise ShapeError(f"{what} of shape {vector.shape} does not fit shape {x.shape}")
    return vector
