"""Derivatives of a function at a point. The function is called once, whatever is asked for.

`inputs` is a tensor or a tuple of tensors, and so is the function's result. Each answer has the
same nesting, and is off the tape.
"""

from collections.abc import Callable, Sequence
from typing import Any

from exactgrad import ops
from exactgrad.autograd.forward import run_again, unit_arrays
from exactgrad.autograd.reverse import refuse_nesting, reported, tensors_of, vectors_for
from exactgrad.backends.arrays import Array, Shape
from exactgrad.backends.dual import DualBackend, tangent_of
from exactgrad.backends.selection import current_backend
from exactgrad.errors import ArgumentError, ShapeError, TapeError
from exactgrad.ops.define import Application, applications
from exactgrad.scopes import setting
from exactgrad.shapes import checked_shape
from exactgrad.tape import (
    Node,
    Observer,
    enable_grad,
    nodes_between,
    observe,
    partial_sweep,
    refuse_graph,
)
from exactgrad.tensors import Tensor, array_of, as_tensor, node_of, wrap

__all__ = ["hessian", "hvp", "jacobian", "jvp", "vjp"]

Function = Callable[..., Any]
# One array for each input or output. None stands for zeros.
Vectors = Sequence[Array | None]


class _NoInnerSweep(Observer):
    def seeded(self, root: Node, gradient: Array) -> None:
        refuse_nesting()


class _Call:
    """One call of a function on fresh leaves, and the tape between them and its results."""

    def __init__(self, func: Function, inputs: Any, create_graph: bool, strict: bool) -> None:
        refuse_graph(create_graph)
        refuse_nesting()
        self.be, self._has_many_inputs = current_backend(), isinstance(inputs, tuple)
        given = tensors_of(map(as_tensor, inputs if self._has_many_inputs else [inputs]), "input")
        self.inputs = [x.detach().requires_grad_() for x in given]
        self._leaves = [node for x in self.inputs if (node := node_of(x))]
        self._applications: dict[Node, Application] = {}
        with enable_grad(), setting(applications, self._applications), observe(_NoInnerSweep()):
            returned = func(*self.inputs)
        self._has_many_outputs = not isinstance(returned, Tensor)
        self.outputs = tensors_of(returned, "output")
        self._roots = [node_of(y) for y in self.outputs]
        self._nodes = nodes_between(self._leaves, [root for root in self._roots if root])
        if strict:
            self._require_dependence()

    def _require_dependence(self) -> None:
        for i, root in enumerate(self._roots):
            for j, leaf in enumerate(self._leaves):
                if root is not leaf and not (root and nodes_between([leaf], [root])):
                    raise TapeError(f"output {i} does not depend on input {j}, and strict is set")

    def require_one_number(self, what: str) -> None:
        if self._has_many_outputs or self.outputs[0].numel() != 1:
            shapes = " and ".join(str(y.shape) for y in self.outputs)
            raise ShapeError(f"{what} needs a function that returns one number, not {shapes}")

    def pull_back(self, gradients: Vectors) -> Vectors:
        pairs = zip(self._roots, gradients, strict=True)
        seeds = [(root, g) for root, g in pairs if root and g is not None]
        return partial_sweep(seeds, self._leaves, self.be, retain_graph=True)

    def push_forward(self, tangents: Vectors) -> Vectors:
        found, _ = self._on_dual_numbers(tangents)
        return [found.get(root) for root in self._roots]

    def push_gradient_forward(self, tangents: Vectors) -> Vectors:
        """The tangent of the one result's gradient."""
        _, twins = self._on_dual_numbers(tangents)
        root = twins.get(self._roots[0])
        seeds = [(root, self.be.constant(1).reshape(root.shape))] if root else []
        gradients = partial_sweep(seeds, self._leaves, DualBackend(self.be), retain_graph=False)
        return [tangent_of(dx) for dx in gradients]

    def _on_dual_numbers(
        self, tangents: Vectors
    ) -> tuple[dict[Node | None, Array | None], dict[Node | None, Node]]:
        """Each node's tangent, and its twin on a tape whose rules take dual numbers."""
        found: dict[Node | None, Array | None] = dict(zip(self._leaves, tangents, strict=True))
        twins: dict[Node | None, Node] = {leaf: leaf for leaf in self._leaves}
        for node in self._nodes:
            if node not in self._applications or node.backend is None:
                raise TapeError(f"forward mode cannot follow a {node.op} from another thread")
            be, incoming = DualBackend(node.backend), [found.get(x) for x in node.operands]
            found[node], rule = run_again(node.op, self._applications[node], be, incoming)
            twins[node] = Node(node.op, node.shape, [twins.get(x) for x in node.operands], rule, be)
        return found, twins

    def arrays_for(self, tensors: Sequence[Tensor], v: Any) -> Vectors:
        return [array_of(vector, self.be) for vector in vectors_for(tensors, v, "v")]

    def like_inputs(self, parts: Sequence[Any]) -> Any:
        return tuple(parts) if self._has_many_inputs else parts[0]

    def like_outputs(self, parts: Sequence[Any]) -> Any:
        return tuple(parts) if self._has_many_outputs else parts[0]

    @property
    def result(self) -> Any:
        return self.like_outputs([y.detach() for y in self.outputs])

    def matrix(
        self,
        linear: Callable[[Vectors], Vectors],
        sources: Sequence[Tensor],
        targets: Sequence[Tensor],
    ) -> list[list[Tensor]]:
        """Block [i][j] is the map's target j for each unit array of source i, whose axes lead."""
        blocks = []
        for i, source in enumerate(sources):
            shapes = [checked_shape(source.shape + target.shape) for target in targets]
            rows = [
                _filled(linear([unit if k == i else None for k in range(len(sources))]), targets)
                for unit in unit_arrays(self.be, source.shape)
            ]
            blocks.append([_stacked([row[j] for row in rows], s) for j, s in enumerate(shapes)])
        return blocks


def _filled(arrays: Vectors, like: Sequence[Tensor]) -> list[Tensor]:
    """Adding +0 leaves no −0, as in any gradient."""
    pairs = zip(arrays, like, strict=True)
    return [ops.zeros_like(x) if array is None else wrap(array) + 0 for array, x in pairs]


def _stacked(rows: Sequence[Tensor], shape: Shape) -> Tensor:
    return ops.stack(rows).reshape(shape) if rows else ops.zeros(shape)


def _swapped(block: Tensor, leading: int) -> Tensor:
    return block.permute([*range(leading, block.ndim), *range(leading)])


def vjp(
    func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> tuple[Any, Any]:
    """The result, and v times the Jacobian: one backward sweep."""
    call = _Call(func, inputs, create_graph, strict)
    gradients = call.pull_back(call.arrays_for(call.outputs, v))
    return reported((call.result, call.like_inputs(_filled(gradients, call.inputs))))


def jvp(
    func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> tuple[Any, Any]:
    """The result, and the Jacobian times v: one forward pass on dual numbers."""
    call = _Call(func, inputs, create_graph, strict)
    tangents = call.push_forward(call.arrays_for(call.inputs, v))
    return reported((call.result, call.like_outputs(_filled(tangents, call.outputs))))


def hvp(
    func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> tuple[Any, Any]:
    """The result, and the Hessian times v: a forward pass and a sweep, both on dual numbers."""
    call = _Call(func, inputs, create_graph, strict)
    call.require_one_number("hvp")
    tangents = call.push_gradient_forward(call.arrays_for(call.inputs, v))
    return reported((call.result, call.like_inputs(_filled(tangents, call.inputs))))


def jacobian(
    func: Function,
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    strategy: str = "reverse-mode",
) -> Any:
    """Of shape output.shape + input.shape, for each output and input. `vectorize` has no effect."""
    if strategy not in ("reverse-mode", "forward-mode"):
        raise ArgumentError(
            f"the strategy is 'reverse-mode' or 'forward-mode', not {strategy!r:.40}"
        )
    call = _Call(func, inputs, create_graph, strict)
    if strategy == "reverse-mode":
        blocks = call.matrix(call.pull_back, call.outputs, call.inputs)
    else:
        blocks = _transposed(call.matrix(call.push_forward, call.inputs, call.outputs), call.inputs)
    return reported(call.like_outputs([call.like_inputs(row) for row in blocks]))


def hessian(
    func: Function,
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
) -> Any:
    """The Jacobian of the gradient, column by column. `vectorize` has no effect."""
    call = _Call(func, inputs, create_graph, strict)
    call.require_one_number("hessian")
    columns = call.matrix(call.push_gradient_forward, call.inputs, call.inputs)
    return reported(
        call.like_inputs([call.like_inputs(row) for row in _transposed(columns, call.inputs)])
    )


def _transposed(blocks: list[list[Tensor]], sources: Sequence[Tensor]) -> list[list[Tensor]]:
    return [
        [_swapped(block, x.ndim) for block, x in zip(row, sources, strict=True)]
        for row in zip(*blocks, strict=True)
    ]
