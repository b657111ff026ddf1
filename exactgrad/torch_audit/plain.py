"""A dispatch mode that leaves the arithmetic to PyTorch's own kernels, and what it can tell."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from exactgrad.torch.coverage import only_moves, plain_name
from exactgrad.torch.kernels.table import Operator
from exactgrad.torch.mode import LIFT
from exactgrad.torch.schemas import Args, Kwargs, name_of, tensors_in, written, written_names

_ALLOCATING = "empty empty_like empty_strided empty_permuted new_empty new_empty_strided resize"
# Of these, the later results are scratch space with unwritten parts.
_RESULTS_KEPT = {"mkldnn_rnn_layer": 3, "_cudnn_rnn": 3, "cudnn_batch_norm": 3, "_ctc_loss": 1}
_RESULTS_KEPT |= {"_embedding_bag": 1, "_embedding_bag_forward_only": 1}
_SETTING_TYPES = ("float", "number", "str", "Tensor")  # a number may stand for a tensor
_NO_HANDLER = torch.Tensor.__torch_dispatch__


@dataclass(frozen=True, slots=True, eq=False)
class Traits:
    name: str
    is_view: bool  # it makes no values
    allocates: bool
    copies: bool
    moves: bool  # it only makes, moves or compares values
    is_seeded: bool
    written: tuple[str, ...]
    returns_all: bool  # if it returns one tensor, it writes to no other
    results: int | None
    # The index, name and default of each argument that may be a constant of the arithmetic.
    settings: tuple[tuple[int, str, Any], ...]


def traits_of(operator: Operator) -> Traits:
    """Kept on the operator, as its hash is a call of Python."""
    try:
        traits: Traits = operator.exactgrad_traits
    except AttributeError:
        traits = operator.exactgrad_traits = _find_traits(operator)
    return traits


def _find_traits(operator: Operator) -> Traits:
    plain, moves = plain_name(operator), only_moves(operator)
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags or plain == "_unsafe_view"
    settings = (
        (index, x.name, x.default_value)
        for index, x in enumerate(operator._schema.arguments)
        if str(x.type).rpartition("[")[2].rstrip("]") in _SETTING_TYPES
        if x.name != "self" or str(x.type) == "number"
    )
    return Traits(
        name=name_of(operator) if plain else str(operator.overloadpacket),
        is_view=(is_view and operator is not LIFT) or operator.namespace == "profiler",
        allocates=plain in _ALLOCATING.split(),
        copies=plain in ("clone", "_to_copy"),
        moves=moves,
        is_seeded=torch.Tag.nondeterministic_seeded in operator.tags,
        written=written_names(operator),
        returns_all=written_names(operator) in ((), ("self",)),
        results=_RESULTS_KEPT.get(plain),
        settings=() if moves else tuple(settings),
    )


def results_of(operator: Operator, args: Args, kwargs: Kwargs, returned: Any) -> list[Any]:
    """What it returns, and what it only writes to, as the optimizers' fused forms do."""
    traits = traits_of(operator)
    if isinstance(returned, torch.Tensor):
        if traits.returns_all:
            return [returned]
    elif isinstance(returned, bool | int | float | complex):
        return [returned]
    found = list(tensors_in([returned]))[: traits.results]
    return list({id(x): x for x in (*found, *written(operator, args, kwargs))}.values())


def has_values(x: Any) -> bool:
    """Of its own: a subclass or a transform may stand for other tensors."""
    is_plain = isinstance(x, torch.Tensor) and type(x).__torch_dispatch__ is _NO_HANDLER
    return is_plain and not (x.is_meta or torch._C._functorch.is_functorch_wrapped_tensor(x))


class PlainMode(TorchDispatchMode):  # type: ignore[misc]
    """Hands each call that makes values to `run`, which is to carry it out."""

    def __init__(self, run: Callable[[Operator, Args, Kwargs], Any]) -> None:
        super().__init__()
        self._run = run

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or every call would pay for a wrapper

    def __torch_dispatch__(
        self, operator: Operator, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if types and any(kind.__torch_dispatch__ is not _NO_HANDLER for kind in types):
            return NotImplemented  # a subclass's own calls come back here
        if traits_of(operator).is_view:
            return operator._op(*args, **kwargs or {})
        with torch._C.DisableTorchFunction():
            return self._run(operator, args, kwargs or {})


@contextmanager
def unwatched() -> Iterator[None]:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.no_grad():
        yield
