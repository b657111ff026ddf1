"""One step of a traced run as a safetensors file, under names that sort as they were made."""

import json
import os
from collections.abc import Iterable
from typing import Any

import torch
from safetensors.torch import save

from exactgrad.io.files import Output, PathLike, write_atomically
from exactgrad.torch.kernels.table import Operator, aten
from exactgrad.torch.places import Place
from exactgrad.torch.schemas import Args, Kwargs, tensors_in
from exactgrad.torch_audit.digests import is_unwritten, origin_of
from exactgrad.torch_audit.plain import unwatched

DUMP = Output("dump of a trace", rb'.{8}\{"__metadata__":\{"(?:step":"\d+",|threads":"|sums":")')
_PRODUCTS = aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv, aten.dot
# The calls that a dump describes fully, so that `reveal` can make them again.
SUMS = {x.__name__: x for x in (aten.sum.default, aten.sum.dim_IntList)}
SUMS |= {x.default.__name__: x.default for x in _PRODUCTS}
_ALIGNMENT = 64


class StepDump:
    def __init__(self, trace: PathLike, step: int) -> None:
        self.step, self.is_written = step, False
        self.path = f"{os.fspath(trace).removesuffix('.trace')}.step{step}.safetensors"
        DUMP.check_destination(self.path)
        self._destination = os.path.abspath(self.path)
        self._tensors: dict[str, Any] = {}
        self._origins: set[int | None] = set()
        self._node, self._nodes = "", 0
        self._sums: dict[str, Any] = {}
        self._threads = 1

    def add_inputs(self, place: Place, operation: str, values: Iterable[Any]) -> None:
        """Only those that no earlier operation of the step has made."""
        self._nodes += 1
        parts = "nodes", f"{self._nodes:06}", place.phase, place.module, operation
        self._node = "/".join(filter(None, parts))
        for number, x in enumerate(tensors_in(values)):
            if not is_unwritten(x) and (origin_of(x) is None or origin_of(x) not in self._origins):
                self.add(f"{self._node}/input{number}", x)

    def describe(self, operator: Operator, args: Args, kwargs: Kwargs) -> None:
        """After `add_inputs`. Of a sum or a product it keeps all the inputs, and their layouts."""
        tensors = list(tensors_in(args))
        if operator in SUMS.values() and all(map(_is_dense_float, tensors)):
            for number, x in enumerate(tensors):
                self.add(f"{self._node}/input{number}", x)
            self._threads = torch.get_num_threads()
            self._sums[self._node] = {
                "operator": operator.__name__,
                "layouts": [*map(_layout_of, tensors)],
                "others": args[len(tensors) :],
                "kwargs": {name: x for name, x in kwargs.items() if type(x) in (int, float)},
            }

    def add_results(self, results: list[Any]) -> None:
        for number, x in enumerate(tensors_in(results)):
            self._origins.add(origin_of(x))
            self.add(f"{self._node}/result{number}", x)

    def add(self, name: str, x: Any) -> None:
        if not (x.is_meta or x.is_nested or x.is_quantized):
            x = x.detach().to_dense().resolve_conj().resolve_neg()
            x = torch.view_as_real(x) if x.is_complex() else x
            self._tensors[name] = x.to("cpu", memory_format=torch.contiguous_format, copy=True)

    def write(self) -> None:
        if self._tensors:
            facts = {"step": self.step, "threads": self._threads, "sums": self._sums}
            metadata = {name: json.dumps(fact) for name, fact in facts.items()}
            with unwatched():
                write_atomically(self._destination, save(self._tensors, metadata))
            self._tensors, self.is_written = {}, True


def _is_dense_float(x: Any) -> bool:
    return x.is_floating_point() and x.layout is torch.strided and not (x.is_nested or x.is_meta)


def _layout_of(x: Any) -> dict[str, Any]:
    """Elements that share their memory get their own, or they could not be set one by one."""
    like = x if torch._debug_has_internal_overlap(x) != 1 else x.contiguous()
    offset = like.storage_offset() % _ALIGNMENT
    return {"strides": like.stride(), "offset": offset, "device": x.device.type}
