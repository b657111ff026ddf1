"""A golden with the contents of the files that it needs, for a worker that has none of them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from exactgrad.cluster.jobs import Shared
from exactgrad.goldens.data_files import read_data
from exactgrad.goldens.golden import Golden
from exactgrad.goldens.pretrained import PretrainedModel
from exactgrad.goldens.subjects import RunInputs, Subject, subject_of
from exactgrad.io.files import read_bytes
from exactgrad.models.sources import Source
from exactgrad.recipes import MODEL_RECIPES

_MAX_MODEL_FILE_BYTES = 1 << 38


class Unpacked(NamedTuple):
    subject: Subject
    folder: TemporaryDirectory[str]  # removed when the worker lets go of this


class _Model(NamedTuple):
    """Files are known by their names alone, which within one model differ."""

    name: str
    config: str
    weights: Sequence[str]
    tokenizer: str | None
    contents: Mapping[str, bytes]


def parcel_of(subject: Subject, given: RunInputs) -> Shared:
    """The worker holds the files against the golden's digests again."""
    header = subject.golden.header
    data = [read_data(path) for path in given.data] if header.data else []
    model = _packed(given.model) if given.model and header.recipe in MODEL_RECIPES else None
    return Shared("subject", _unpacked, subject.name, subject.golden, data, model)


def _packed(model: PretrainedModel) -> _Model:
    config, weights, tokenizer = model.source
    contents = {
        Path(path).name: read_bytes(path, _MAX_MODEL_FILE_BYTES, "model")
        for path in dict.fromkeys(model.paths)
    }
    names = [path.name for path in weights]
    return _Model(model.name, config.name, names, tokenizer.name if tokenizer else None, contents)


def _unpacked(name: str, golden: Golden, data: Sequence[bytes], model: _Model | None) -> Unpacked:
    folder = TemporaryDirectory(prefix="exactgrad-parcel-")
    root, checkpoint = Path(folder.name), None
    files = {f"data-{number}": contents for number, contents in enumerate(data)}
    given_data = [root / file for file in files]
    if model:
        files |= model.contents
        checkpoint = PretrainedModel(model.name)
        checkpoint.source = Source(
            root / model.config,
            tuple(root / file for file in model.weights),
            root / model.tokenizer if model.tokenizer else None,
        )
    for file, contents in files.items():
        (root / file).write_bytes(contents)
    return Unpacked(subject_of(golden, name, RunInputs(given_data, model=checkpoint)), folder)
