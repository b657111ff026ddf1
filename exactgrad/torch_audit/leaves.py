"""The tensors that a backward() gives gradients to, and their names."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any

import torch

from exactgrad.goldens.sweeps import unique_names
from exactgrad.torch.places import Names

_ACCUMULATING = torch._C._functions.AccumulateGrad


def leaves_under(roots: Sequence[Any]) -> Iterator[Any]:
    """Depth first, and an operation's first operand first."""
    seen = set()
    waiting = [_node_of(root) for root in reversed(roots)]
    yield from (root for root in roots if _node_of(root) is None)
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if not (operands := node.next_functions) and isinstance(node, _ACCUMULATING):
                yield node.variable
            for operand, _ in operands[::-1]:
                waiting.append(operand)


def _node_of(root: Any) -> Any:
    return root.grad_fn if isinstance(root, torch.Tensor) else root.node


def by_name(tensors: Iterable[Any], names: Names) -> dict[str, Any]:
    """Each once: the modules' parameters in their own order, and then the rest as given."""
    rest, numbers = {id(tensor): tensor for tensor in tensors}, count()
    pairs = [(str(label), rest.pop(id(p))) for label, p in names.parameters() if id(p) in rest]
    pairs += [(f"leaf{next(numbers)}", tensor) for tensor in rest.values()]
    return dict(zip(unique_names(name for name, _ in pairs), (t for _, t in pairs), strict=True))
