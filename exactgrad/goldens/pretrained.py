"""How a golden pins a pretrained model's files and run, and the way back to that run."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from decimal import Context
from functools import cached_property
from pathlib import Path
from typing import Any

from exactgrad.backends.orders import DEFAULT_ORDER, find_order
from exactgrad.errors import ArgumentError, FileError
from exactgrad.goldens.data_files import describe, fingerprint, matching_data
from exactgrad.goldens.golden import DataFile, Header
from exactgrad.goldens.runs import Run, TrainingRun, run_of
from exactgrad.io.documents import MAX_DOCUMENT_BYTES
from exactgrad.io.files import PathLike, read_bytes
from exactgrad.io.packages import is_installed
from exactgrad.io.text import counted
from exactgrad.models.causal import Config, LanguageModel
from exactgrad.models.sources import Source, UnsupportedError, locate, read_config, read_end_tokens
from exactgrad.models.storage import build
from exactgrad.models.tokenizer import Tokenizer, load_tokenizer
from exactgrad.recipes.base import ModelRecipe
from exactgrad.recipes.datasets import Dataset, Example, example_of, packed, unspell
from exactgrad.recipes.pretrained import FINETUNE, finetuning
from exactgrad.recipes.settings import settings_to_json

ROLE_PREFIX = "model."
_CONFIG, _WEIGHTS = f"{ROLE_PREFIX}config", f"{ROLE_PREFIX}weights"
_INSTALL = "pip install 'exactgrad[transformers]'"


class PretrainedModel:
    """Nothing is looked for, fetched or read until it is needed."""

    def __init__(self, name: str, may_bridge: bool = True) -> None:
        self.name, self._may_bridge = name, may_bridge
        self._tokenizer: Tokenizer | None = None

    @cached_property
    def source(self) -> Source:
        return locate(self.name, self._read_config)

    @cached_property
    def config(self) -> Config:
        return self._read_config(self.source.config_path)

    def _read_config(self, path: Path) -> Config:
        try:
            return read_config(path)
        except UnsupportedError as refusal:
            if not self._may_bridge:
                raise
            if not (is_installed("transformers") and is_installed("torch")):
                raise FileError(f"{refusal}; to run transformers' model: {_INSTALL}") from None
        from exactgrad.torch import causal_model

        return causal_model.read_config(path)

    @cached_property
    def refusal(self) -> str | None:
        """Why our own loader leaves the model to transformers and the bridge, if it does."""
        path = self.source.config_path
        try:
            read_config(path)
        except UnsupportedError as error:
            return str(error).removeprefix(f"cannot use the config {path}: ")
        return None

    @cached_property
    def end_tokens(self) -> tuple[int, ...]:
        return read_end_tokens(self.source) or self.config.eos_token_ids

    @property
    def paths(self) -> list[PathLike]:
        others = (self.source.config_path, self.source.tokenizer_path)
        return [*self.source.weight_paths, *(path for path in others if path)]

    def load(self, bridged: bool = False) -> LanguageModel:
        """From the pinned files alone. The settings say whose model it is: their bits differ."""
        if not bridged:
            return build(read_config(self.source.config_path), self.source)
        from exactgrad.torch import causal_model

        config = causal_model.read_config(self.source.config_path)
        return causal_model.TransformersModel(config, self.source)

    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            self._tokenizer = load_tokenizer(self.source.tokenizer_path, self.config.vocab_size)
        return self._tokenizer

    def dataset(self, path: PathLike) -> Dataset:
        return Dataset(path, self.config.vocab_size, self.tokenizer)

    @cached_property
    def pins(self) -> dict[str, DataFile]:
        return {
            role: _config_pin(path) if role == _CONFIG else _weights_pin(path)
            for role, path in self._files().items()
        }

    def require_unchanged(self, data: Mapping[str, DataFile]) -> None:
        recorded = {role: pin for role, pin in data.items() if role.startswith(ROLE_PREFIX)}
        problem = f"the model {self.name} has changed, or is not the golden's"
        files = self._files()
        if set(recorded) != set(files):
            counts = f"{counted(len(files), 'file')}, and the golden's was in {len(recorded):,}"
            raise FileError(f"{problem}: it is in {counts}")
        for role, pin in self.pins.items():
            if (pin.size, pin.sha256) == (recorded[role].size, recorded[role].sha256):
                continue
            name = os.path.basename(files[role])
            if role == _CONFIG:
                raise FileError(f"{problem}: its {name} has other settings")
            raise FileError(
                f"{problem}: its {name} has {describe(pin)}; "
                f"the golden's had {describe(recorded[role])}"
            )

    def _files(self) -> dict[str, PathLike]:
        """By role. A lone .safetensors file may hold its own config."""
        config, weights = self.source.config_path, self.source.weight_paths
        files: dict[str, PathLike] = {} if config in weights else {_CONFIG: config}
        return files | {f"{_WEIGHTS}.{n}": path for n, path in enumerate(weights, 1)}


def _config_pin(path: PathLike) -> DataFile:
    """Of one spelling of the JSON, so that spacing, line ends and the keys' order do not count."""
    data = read_bytes(path, MAX_DOCUMENT_BYTES, "config")
    try:
        config = json.loads(data, parse_float=_exact_number)
        return fingerprint(json.dumps(config, sort_keys=True, separators=(",", ":")).encode())
    except (ValueError, ArithmeticError, RecursionError):
        raise FileError(f"the config {os.fspath(path)} is not JSON") from None


def _exact_number(text: str) -> int | str:
    """Not a float, whose parsing depends on the CPU's rounding mode."""
    context = Context(prec=len(text), Emin=-999, Emax=999)
    number = context.normalize(context.create_decimal(text))
    return int(number) if number == number.to_integral_value() else f"{number:f}"


def _weights_pin(path: PathLike) -> DataFile:
    """Read in pieces. Weights have no line ends, so both digests are of the bytes as they are."""
    try:
        with open(path, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            return DataFile(file.tell(), digest, digest)
    except OSError as error:
        raise FileError(f"cannot read the weights {os.fspath(path)}: {error.strerror}") from error


# Up to so many ids of a file are spelled out in the golden.
MAX_SPELLED_IDS = 4096
TOKENS, TEXT = "tokens", "text"


def tokens_pin(examples: Sequence[Example]) -> DataFile:
    return fingerprint(packed(examples))


def model_header(
    recipe: ModelRecipe[Any],
    settings: Any,
    data: Mapping[str, DataFile],
    order: str = DEFAULT_ORDER,
) -> Header:
    spelled = settings_to_json(settings)
    return Header(recipe.name, recipe.version, spelled, find_order(order).name, data)


def model_run(
    recipe: ModelRecipe[Any], settings: Any, model: PretrainedModel, examples: Sequence[Example]
) -> Run:
    """Each run loads the model anew: training changes it, and a replay is on another backend."""
    if recipe is FINETUNE:
        return TrainingRun(lambda: finetuning(settings, model.load(), examples))
    return run_of(lambda: recipe.run(settings, model.load(settings.bridged), examples))


def pinned_run(
    recipe: ModelRecipe[Any],
    settings: Any,
    header: Header,
    model: PretrainedModel,
    files: Sequence[PathLike],
) -> Run:
    spelled = getattr(settings, "ids", None)
    roles = {TEXT, TOKENS} if spelled is None else set() if spelled else {TOKENS}
    if {role for role in header.data if not role.startswith(ROLE_PREFIX)} != roles:
        raise FileError(f"it is damaged: its data must be {', '.join(['a model', *sorted(roles)])}")
    model.require_unchanged(header.data)
    if spelled:
        examples = unspell(spelled)
        if files:  # not needed, but whoever gives one takes it to be checked
            _matching_examples(tokens_pin(examples), model, files)
    elif TEXT in roles:
        text = matching_data(TEXT, header.data[TEXT], files)
        examples = [example_of(model.tokenizer().encode(text))]
        if tokens_pin(examples).sha256 != header.data[TOKENS].sha256:
            raise FileError(f"the tokenizer of {model.name} has changed: it gives other ids")
    else:
        examples = _matching_examples(header.data[TOKENS], model, files)
    return model_run(recipe, settings, model, examples)


def pins_tokens_of(header: Header, model: PretrainedModel, path: PathLike) -> bool:
    pin = header.data.get(TOKENS) or tokens_pin(unspell(str(header.settings["ids"])))
    return any(tokens_pin(one).sha256 == pin.sha256 for one in _readings(model.dataset(path)))


def _matching_examples(
    pin: DataFile, model: PretrainedModel, files: Sequence[PathLike]
) -> list[Example]:
    if not files:
        raise FileError("it needs the file that was scored; use --data FILE")
    for path in files:
        for examples in _readings(model.dataset(path)):
            if tokens_pin(examples).sha256 == pin.sha256:
                return examples
    names = " or ".join(os.fspath(path) for path in files)
    raise FileError(f"the data file {names} has changed, or the tokenizer has: the ids differ")


def _readings(dataset: Dataset) -> Iterator[list[Example]]:
    """A copy of the file may have another name, so both forms are tried."""
    for form in ("jsonl", "text"):
        try:
            examples = dataset.examples(form)
        except (FileError, ArgumentError):
            continue
        yield examples
