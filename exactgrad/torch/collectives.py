"""`torch.distributed`: PyTorch moves the tensors, and we add them, from the lowest rank up.

Each element is reduced on its own, so it does not matter how tensors are packed into buckets.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist

from exactgrad.errors import NotCoveredError
from exactgrad.torch.arrays import overwrite
from exactgrad.torch.kernels.table import Operator
from exactgrad.torch.schemas import Args, Kwargs, by_name, name_of, tensors_in

_POINT_TO_POINT = frozenset({"send", "recv_", "monitored_barrier_"})
_MOVING = """
    broadcast_ allgather_ _allgather_base_ allgather_coalesced_ allgather_into_tensor_coalesced_
    gather_ scatter_ alltoall_ alltoall_base_ barrier
"""
_MOVING_NAMES = frozenset(_MOVING.split())
_COMBINERS = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def group_of(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """The process group of a collective; None for any other call."""
    if operator.namespace != "c10d":
        return None
    boxed = by_name(operator, args, kwargs).get("process_group")
    return None if boxed is None else dist.ProcessGroup.unbox(boxed)


def run_collective(
    operator: Operator,
    args: Args,
    kwargs: Kwargs,
    inside: Callable[[], AbstractContextManager[Any]],
) -> Any:
    """It is over when this returns, so its callbacks run in this thread, and under the mode."""
    name, named = name_of(operator), by_name(operator, args, kwargs)
    if not all(x.is_cpu and x.layout is torch.strided for x in tensors_in(named.values())):
        raise NotCoveredError("only dense tensors on the CPU are covered")
    if name in _POINT_TO_POINT:
        return operator(*args, **kwargs)
    if name in _MOVING_NAMES:
        result = operator(*args, **kwargs)
        if (work := result[-1] if isinstance(result, tuple) else result) is not None:
            dist.Work.unbox(work).wait()
        return result
    if name == "recv_any_source_":
        raise NotCoveredError("timing decides which rank is heard; name the source")
    if "reduce_op" not in named:
        raise NotCoveredError("this collective is not known")
    reduction = _Reduction(group_of(operator, args, kwargs), named["reduce_op"], inside)
    work = reduction.run(name, named).boxed()
    return (args[0], work) if len(operator._schema.returns) == 2 else work


class _Reduction:
    def __init__(
        self, group: Any, boxed_op: Any, inside: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        self._group, self._inside = group, inside
        self._op = dist.ReduceOp.RedOpType(boxed_op.op()).name
        if self._op not in _COMBINERS:
            raise NotCoveredError(f"the reduction {self._op} is not covered")

    def run(self, name: str, named: Kwargs) -> Any:
        """Gives the last piece of work, for the caller to wait for."""
        call: list[Any] = [name, *named.values()]
        match call:
            case "allreduce_", [x], *_:
                return self._to_all(x)
            case "allreduce_coalesced_", tensors, *_:
                for x in tensors:
                    self._to_all(x)
                return _finished(tensors)
            case "reduce_", [x], *_:
                return self._to_one(named["root_rank"], x, x)
            case "reduce_scatter_", [out], [parts], *_:
                return self._to_each(parts, out)
            case "_reduce_scatter_base_", out, whole, *_:
                return self._to_each(self._cut(whole), out)
            case "reduce_scatter_tensor_coalesced_", outs, wholes, *_:
                for out, whole in zip(outs, wholes, strict=True):
                    self._to_each(self._cut(whole), out)
                return _finished(outs)
        raise NotCoveredError("this form of reduction is not covered")

    def _to_all(self, x: torch.Tensor) -> Any:
        dense = x.contiguous()
        self._to_one(0, dense, dense)
        (work := self._group.broadcast(dense, 0)).wait()
        if dense is not x:
            overwrite(x, dense)
        return work

    def _to_each(self, parts: list[torch.Tensor], out: torch.Tensor) -> Any:
        if len(parts) != self._group.size() or parts[self._group.rank()].numel() != out.numel():
            raise RuntimeError("reduce_scatter needs a part for each rank, of its output's size")
        total = torch.empty_like(out)  # since `out` may lie in another rank's part
        for root, part in enumerate(parts):
            self._to_one(root, part, total)
        overwrite(out, total)
        return _finished([out])

    def _cut(self, whole: torch.Tensor) -> list[torch.Tensor]:
        return list(whole.reshape(self._group.size(), -1))

    def _to_one(self, root: int, x: torch.Tensor, out: torch.Tensor) -> Any:
        if self._op == "AVG" and not x.is_floating_point():
            raise NotCoveredError("an average of integers is not covered")
        is_root, options = self._group.rank() == root, dist.GatherOptions()
        options.rootRank = root
        terms = [x.new_empty(x.shape) for _ in range(self._group.size() if is_root else 0)]
        (work := self._group.gather([terms] if is_root else [], [x.contiguous()], options)).wait()
        if is_root:
            overwrite(out, self._total(terms).reshape(out.shape))
        return work

    def _total(self, terms: list[torch.Tensor]) -> torch.Tensor:
        """Narrow floats are widened, and `overwrite` rounds once."""
        is_narrow = terms[0].is_floating_point() and terms[0].itemsize < 4
        with self._inside():
            total = reduce(_COMBINERS[self._op], (x.float() if is_narrow else x for x in terms))
            return total / len(terms) if self._op == "AVG" else total


def _finished(tensors: list[torch.Tensor]) -> Any:
    future = torch.futures.Future()
    future.set_result(tensors)
    return torch._C._distributed_c10d._create_work_from_future(future)
