"""Finding a model's files, on disk or on the Hugging Face Hub. Pickles are never among them."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from exactgrad.errors import ArgumentError, ArgumentTypeError, FileError
from exactgrad.io.documents import Fields, parse_object, shown
from exactgrad.io.files import PathLike, read_bytes
from exactgrad.io.packages import importing
from exactgrad.io.safetensors import read_header
from exactgrad.models.configs import config_from_json
from exactgrad.models.gpt2 import GPT2Config
from exactgrad.models.llama import LlamaConfig

CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"
MAX_JSON_BYTES = 64 << 20
_INDEX_FILE, _TOKENIZER_FILE = "model.safetensors.index.json", "tokenizer.json"
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle")
_HUB_ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@([\w./-]+))?", re.ASCII)
_SHARD = re.compile(r"[\w .+-]+\.safetensors")
_NO_PICKLES = "pickles such as pytorch_model.bin are never opened, because they can run code"


class Source(NamedTuple):
    config_path: Path  # for a lone file from `save`, that file: the config is in its metadata
    weight_paths: tuple[Path, ...]
    tokenizer_path: Path | None


def is_safetensors(path: PathLike) -> bool:
    return os.fspath(path).lower().endswith(".safetensors")


def locate(name: PathLike) -> Source:
    """A folder, a `.safetensors` file, or else `owner/model[@revision]` on the Hub."""
    if not isinstance(name, str | os.PathLike):
        raise ArgumentTypeError(f"a model is named by a path or an id, not {type(name).__name__}")
    text = os.fspath(name)
    if os.path.isdir(text):
        return _gather(text, lambda file: _if_there(Path(text, file)))
    if text.lower().endswith(_PICKLES) and os.path.exists(text):
        raise FileError(f"cannot load {text}: {_NO_PICKLES}")
    if is_safetensors(text) and os.path.exists(text):
        return _lone_file(Path(text))
    if os.path.exists(text):
        raise FileError(f"cannot load {text}: give the model's folder, or a .safetensors file")
    hub_id = _HUB_ID.fullmatch(text)
    if not hub_id or not isinstance(name, str) or is_safetensors(text):
        raise FileError(f"there is no model at {text!r}")
    return _gather(text, _Repository(hub_id[1], hub_id[2]).fetch)


def read_json(path: Path) -> dict[str, Any]:
    return parse_object(read_bytes(path, MAX_JSON_BYTES))


def _if_there(path: Path) -> Path | None:
    """A broken link counts, so that reading it gives the right error."""
    return path if os.path.lexists(path) else None


def _lone_file(path: Path) -> Source:
    from_save = "config" in read_header(path)[1]
    config = path if from_save else _if_there(path.with_name(CONFIG_FILE))
    if config is None:
        raise FileError(f"{path} has no config in its metadata, and no {CONFIG_FILE} beside it")
    tokenizer = None if from_save else _if_there(path.with_name(_TOKENIZER_FILE))
    return Source(config, (path,), tokenizer)


def _gather(name: str, find: Callable[[str], Path | None]) -> Source:
    def needed(file: str) -> Path:
        if (path := find(file)) is None:
            raise FileError(f"the model {name} has no {file}")
        return path

    config = needed(CONFIG_FILE)
    read_config(config)  # before gigabytes are downloaded for a model that we cannot run
    if whole := find(WEIGHTS_FILE):
        weights: tuple[Path, ...] = (whole,)
    elif index := find(_INDEX_FILE):
        weights = tuple(needed(shard) for shard in _shards(index))
    else:
        raise FileError(f"the model {name} has no {WEIGHTS_FILE} or {_INDEX_FILE}; {_NO_PICKLES}")
    return Source(config, weights, find(_TOKENIZER_FILE))


def read_config(path: Path) -> LlamaConfig | GPT2Config:
    try:
        if is_safetensors(path):
            text = Fields(read_header(path)[1]).take("config", str)
            return config_from_json(parse_object(text.encode(errors="replace")))
        return config_from_json(read_json(path))
    except (ArgumentError, ArgumentTypeError) as error:
        raise FileError(f"cannot use the config {path}: {error}") from None


def _shards(index: Path) -> list[str]:
    try:
        files = Fields(read_json(index)).take("weight_map", dict).values()
        for file in files:
            if not isinstance(file, str) or not _SHARD.fullmatch(file):
                raise ArgumentError(f"{shown(file)} is no safetensors file in the same folder")
    except ArgumentError as error:
        raise FileError(f"cannot use the index {index}: {error}") from None
    return sorted(set(files))


class _Repository:
    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self.revision = name, revision
        self._folder: Path | None = None

    def _can_do_without(self, file: str) -> bool:
        has_shards = self._folder is not None and (self._folder / _INDEX_FILE).exists()
        return file == _TOKENIZER_FILE or (file == WEIGHTS_FILE and has_shards)

    def fetch(self, file: str) -> Path | None:
        """From the cache if it is there: a model that has run once keeps its bits."""
        advice = f"{self.name} is no folder, and the Hub needs: pip install 'exactgrad[models]'"
        with importing("huggingface_hub", advice=advice):
            from huggingface_hub import hf_hub_download, try_to_load_from_cache
            from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
        try:
            cached = try_to_load_from_cache(self.name, file, revision=self.revision)
            if cached is not None and not isinstance(cached, str):  # known not to exist
                return None
            path = Path(cached or hf_hub_download(self.name, file, revision=self.revision))
        except Exception as error:  # the client lets those of its HTTP library through
            if isinstance(error, LocalEntryNotFoundError):  # offline
                if self._can_do_without(file):
                    return None
            elif isinstance(error, EntryNotFoundError):
                return None
            reason = " ".join(str(error).split())[:200] or type(error).__name__
            raise FileError(
                f"{self.name} is no folder, and its {file} cannot be had from the Hub: {reason}"
            ) from error
        # The folder is named after the commit, so all files come from the same one.
        self._folder, self.revision = path.parent, path.parent.name
        return path
