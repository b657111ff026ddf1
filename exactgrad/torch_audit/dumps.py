"""One step of a traced run as a safetensors file, under names that sort as they were made."""

import os
from collections.abc import Iterable
from typing import Any

import torch
from safetensors.torch import save

from exactgrad.goldens.dumps import DUMP
from exactgrad.io.files import PathLike, write_atomically
from exactgrad.torch.places import Place
from exactgrad.torch.schemas import tensors_in
from exactgrad.torch_audit.digests import is_unwritten, origin_of
from exactgrad.torch_audit.plain import unwatched


class StepDump:
    def __init__(self, trace: PathLike, step: int) -> None:
        self.step, self.is_written = step, False
        self.path = f"{os.fspath(trace).removesuffix('.trace')}.step{step}.safetensors"
        DUMP.check_destination(self.path)
        self._destination = os.path.abspath(self.path)
        self._tensors: dict[str, Any] = {}
        self._origins: set[int | None] = set()
        self._node, self._nodes = "", 0

    def add_inputs(self, place: Place, operation: str, values: Iterable[Any]) -> None:
        """Only those that no earlier operation of the step has made."""
        self._nodes += 1
        parts = "nodes", f"{self._nodes:06}", place.phase, place.module, operation
        self._node = "/".join(filter(None, parts))
        for number, x in enumerate(tensors_in(values)):
            if not is_unwritten(x) and (origin_of(x) is None or origin_of(x) not in self._origins):
                self.add(f"{self._node}/input{number}", x)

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
            with unwatched():
                write_atomically(self._destination, save(self._tensors, {"step": str(self.step)}))
            self._tensors, self.is_written = {}, True
