"""Compares published weights with those that a golden's run ended with. Nothing is run."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import filterfalse
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from exactgrad.backends.elements import ELEMENT_TYPES
from exactgrad.diff.readers import read_safetensors
from exactgrad.diff.stored import StoredTensor, naming_file
from exactgrad.errors import FileError
from exactgrad.goldens.chain import digest_of
from exactgrad.goldens.golden import STATE, Golden
from exactgrad.goldens.scripts import is_script
from exactgrad.io.documents import Fields, shown
from exactgrad.io.text import counted
from exactgrad.models.sources import INDEX_FILE, is_safetensors, read_json, using
from exactgrad.scripts.values import HELD, Value, value_of
from exactgrad.scripts.weights import LOOSE, models_in, spellings

_MOST_SHOWN = 20
_Model: TypeAlias = Mapping[str, Value]  # a tied weight stands under each of its names


class _Ending(NamedTuple):
    models: Mapping[str, _Model]
    digest: Callable[[str, NDArray[Any]], str]  # of a type's name and an array, as in the golden
    doubt: str | None = None  # why the run may have had other weights too


@dataclass
class Match:
    """One file or folder, against the model that it resembles most."""

    path: str
    model: str
    same: list[str] = field(default_factory=list)
    different: dict[str, str] = field(default_factory=dict)
    only_in_file: list[str] = field(default_factory=list)
    only_in_run: list[str] = field(default_factory=list)
    unreadable: dict[str, str] = field(default_factory=dict)

    @property
    def is_same(self) -> bool:
        return not (self.different or self.only_in_file or self.only_in_run or self.unreadable)

    @property
    def is_different(self) -> bool:
        """If names are left on both sides, they may be the same weights, renamed."""
        return bool(self.different or (self.only_in_run and not self.only_in_file))

    def lines(self) -> list[str]:
        count = len(self.same) + len(self.different) + len(self.only_in_file) + len(self.unreadable)
        agreeing = f"{len(self.same):,} of its {counted(count, 'tensor')}"
        return [
            f"{self.path}: {agreeing} as in {_described(self.model)}",
            *_some([f"{name}: {problem}" for name, problem in self.different.items()]),
            *_some([f"only in the run: {name}" for name in self.only_in_run]),
            *_some([f"only in the file: {name}" for name in self.only_in_file]),
            *_some([f"not compared: {reason}" for reason in self.unreadable.values()]),
        ]


@dataclass
class WeightsReport:
    files: list[Match]
    uncompared: list[str]  # what else the run had, or may have had

    @property
    def status(self) -> str:
        if any(match.is_different for match in self.files):
            return "different"
        is_whole = all(match.is_same for match in self.files) and not self.uncompared
        return "same" if is_whole else "incomplete"

    def lines(self) -> list[str]:
        lines = [line for match in self.files for line in match.lines()]
        return lines + [f"not compared: {what}" for what in self.uncompared]

    def as_json(self) -> dict[str, Any]:
        return {"files": [vars(match) for match in self.files], "uncompared": self.uncompared}


def compare_weights(golden: Golden, paths: Sequence[str]) -> WeightsReport:
    """Each path holds one model. Only "same" if together they hold all that the run ended with."""
    ending = _ending_of(golden)
    files = [_Published(path, ending) for path in dict.fromkeys(paths)]
    matches, seen = [], set()
    for file in files:
        found = [match for label in ending.models for match in file.matches(label)]
        best = max(found, key=lambda it: (it.is_same, len(it.same), len(it.different)))
        matches.append(best)
        seen |= {best.model, *(match.model for match in found if match.is_same)}
    others = [
        f"{_described(label)}, with {', '.join(_some(sorted(model), 3, ''))}"
        for label, model in ending.models.items()
        if label not in seen
    ]
    return WeightsReport(matches, others + ([ending.doubt] if ending.doubt else []))


def _described(model: str) -> str:
    return "the run's tensors outside any module" if model == LOOSE else f"the run's {model}"


def _some(lines: list[str], most: int = _MOST_SHOWN, indent: str = "  ") -> list[str]:
    more = [f"and {len(lines) - most:,} more"] if lines[most:] else []
    return [indent + line for line in lines[:most] + more]


def _ending_of(golden: Golden) -> _Ending:
    if models := models_in(filterfalse(_is_replica, golden.ending)):
        is_cut = any(value.kind == HELD and not value.dtype for value in golden.ending)
        doubt = "the run ended with more tensors than a golden lists" if is_cut else None
        return _Ending(models, _held_digest, doubt)
    last, doubt = golden.entries[-1], None
    state = {pin.name: pin for pin in last.pins if pin.kind == STATE and not last.is_brief}
    # An optimizer's tensors are named after their weight.
    mark = "/" if is_script(golden.header) else "."
    weights = {
        name: Value(HELD, pin.dtype, pin.shape, pin.digest, names=(name,))
        for name, pin in state.items()
        if name.rpartition(mark)[0] not in state and not re.match(r"rank\d+/", name)
    }
    if is_script(golden.header):
        why = "stops its script early" if golden.is_stopped else "names no weights at the end"
        doubt = f"whatever step {golden.steps:,} did not train, since the golden {why}"
    if not weights:
        has_model = any(role.startswith("model.") for role in golden.header.data)
        advice = "; its run only reads a model, which --model checks" if has_model else ""
        raise FileError(f"the golden names no weights that its run ended with{advice}")
    return _Ending({"model": weights}, lambda dtype, array: digest_of(array), doubt)


def _is_replica(value: Value) -> bool:
    """Of a model under `DistributedDataParallel`, rank 0's copy counts: the buffers may differ."""
    return bool(value.rank and value.names) and value.names[0].startswith("module.")


def _held_digest(dtype: str, array: NDArray[Any]) -> str:
    element = ELEMENT_TYPES.get(dtype)
    return value_of(HELD, dtype, element.values(array) if element else array).digest


class _Published:
    def __init__(self, path: str, ending: _Ending) -> None:
        self._path, self._ending = path, ending
        self._tensors = _read_folder(Path(path)) if os.path.isdir(path) else _read_file(path)
        self._digests: dict[str, str] = {}
        if not self._tensors:
            raise FileError(f"{path} holds no tensor, so there is nothing to compare")

    def matches(self, label: str) -> Iterator[Match]:
        """One for each way to spell both sides' names."""
        names = {name: name for name in self._tensors}
        for model in spellings(self._ending.models[label]):
            for spelled in spellings(names, r"module\."):
                yield self._match(label, model, spelled)

    def _match(self, label: str, model: _Model, names: Mapping[str, str]) -> Match:
        match = Match(self._path, label)
        for spelling, name in names.items():
            if (weight := model.get(spelling)) is None:
                match.only_in_file.append(name)
            elif isinstance(tensor := self._tensors[name], str):
                match.unreadable[name] = tensor
            elif problem := self._problem(name, tensor, weight, model):
                match.different[name] = problem
            else:
                match.same.append(name)
        found = {model[spelling] for spelling in names if spelling in model}
        match.only_in_run = sorted({x.names[0] for x in model.values() if x not in found})
        return match

    def _problem(self, name: str, tensor: StoredTensor, weight: Value, model: _Model) -> str | None:
        if tensor.shape != weight.shape:
            return f"its shape is {tensor.shape}, and {weight.shape} in the run"
        if (dtype := tensor.encoding.name) != weight.dtype:
            return f"it is {dtype}, and {weight.dtype} in the run"
        if name not in self._digests:
            self._digests[name] = self._ending.digest(dtype, _array_of(tensor))
        if (digest := self._digests[name]) == weight.digest:
            return None
        twin = next((other for other in model.values() if other.digest == digest), None)
        return f"it has the bits of the run's {twin.names[0]}" if twin else "its bits differ"


def _array_of(tensor: StoredTensor) -> NDArray[Any]:
    word = np.dtype(f"u{tensor.encoding.size}")
    data = b"".join(tensor.pieces(max(tensor.size, 1)))
    words = np.frombuffer(data, word.newbyteorder("<")).astype(word, copy=False)
    element = ELEMENT_TYPES.get(tensor.encoding.name)
    return words.view(element.dtype if element else tensor.encoding.name).reshape(tensor.shape)


def _read_file(path: str) -> dict[str, StoredTensor | str]:
    """Each tensor, or else the reason why its type cannot be compared."""
    with naming_file(path):
        dump = read_safetensors(path)
    tensors: dict[str, StoredTensor | str] = {**dump.tensors, **dump.refused}
    for name, tensor in dump.tensors.items():
        if tensor.encoding.name.startswith("float8"):
            tensors[name] = f"{shown(name)} has the type {tensor.encoding.name}"
    return tensors


def _read_folder(folder: Path) -> dict[str, StoredTensor | str]:
    """Every safetensors file counts, also one that an index does not list."""
    # macOS leaves a "._" file beside each that it copies to a foreign disk.
    paths = [x for x in sorted(folder.iterdir()) if is_safetensors(x) and x.name[:2] != "._"]
    if not paths:
        raise FileError(f"{folder} holds no .safetensors file; pickles are never opened")
    tensors: dict[str, StoredTensor | str] = {}
    files: dict[str, str] = {}
    for path in paths:
        for name, tensor in _read_file(os.fspath(path)).items():
            if name in files:
                both = f"{files[name]} and {path.name}"
                raise FileError(f"{shown(name)} is in both {both} in {folder}; name each model")
            tensors[name], files[name] = tensor, path.name
    if os.path.lexists(index := folder / INDEX_FILE):
        with using("index", index):
            listed = Fields(read_json(index)).take("weight_map", dict)
        for name in sorted(listed.keys() | files.keys()):
            if name not in listed:
                raise FileError(f"{index} does not list {shown(name)}, which {files[name]} holds")
            if listed[name] != files.get(name):
                raise FileError(f"{shown(name)} is not in {shown(listed[name])}, as {index} says")
    return tensors
