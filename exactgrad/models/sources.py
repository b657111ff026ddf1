"""Finding a model's files, on disk or on the Hugging Face Hub. Pickles are never among them."""

import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from exactgrad.errors import ArgumentError, ArgumentTypeError, FileError
from exactgrad.io.documents import Fields, parse_object, shown
from exactgrad.io.files import PathLike, read_bytes
from exactgrad.io.packages import importing
from exactgrad.io.safetensors import read_header
from exactgrad.models.configs import UnimplementedError, config_from_json, end_tokens_in
from exactgrad.models.gpt2 import GPT2Config
from exactgrad.models.llama import LlamaConfig

CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"
MAX_JSON_BYTES = 64 << 20
TOKENIZER_FILE, TOKENIZER_CONFIG_FILE = "tokenizer.json", "tokenizer_config.json"
SPECIAL_TOKENS_FILE, TEMPLATE_FILE = "special_tokens_map.json", "chat_template.jinja"
INDEX_FILE, _GENERATION_FILE = "model.safetensors.index.json", "generation_config.json"
# The tokenizer's and generation files, which stay true of a model when it is fine-tuned.
COMPANION_FILES = (
    *(TOKENIZER_FILE, TOKENIZER_CONFIG_FILE, SPECIAL_TOKENS_FILE, TEMPLATE_FILE, _GENERATION_FILE),
    *("added_tokens.json", "chat_template.json", "vocab.json", "vocab.txt", "merges.txt"),
    *("tokenizer.model", "tokenizer.model.v3", "spiece.model", "tekken.json"),
)
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle")
_HUB_ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@([\w./-]+))?", re.ASCII)
_SHARD = re.compile(r"[\w .+-]+\.safetensors")
_NO_PICKLES = "pickles such as pytorch_model.bin are never opened, because they can run code"


_Find: TypeAlias = Callable[[str], Path | None]


class UnsupportedError(FileError):
    """Our own loader refuses a model that may well be sound."""


class _OfflineError(FileError):
    """The cache lacks a file, and the Hub cannot be asked whether there is one."""


class Source(NamedTuple):
    config_path: Path  # for a lone file from `save`, that file: the config is in its metadata
    weight_paths: tuple[Path, ...]
    tokenizer_path: Path | None
    fetch: _Find = lambda file: None

    def find(self, file: str) -> Path | None:
        """Another of the model's files, if it has one of that name."""
        try:
            return self.fetch(file)
        except _OfflineError:
            problem = f"going on without {file}: it is not in the cache, and the Hub is offline"
            warnings.warn(problem, stacklevel=2)
            return None


def is_safetensors(path: PathLike) -> bool:
    return os.fspath(path).lower().endswith(".safetensors")


def locate(name: PathLike, check: Callable[[Path], object] | None = None) -> Source:
    """A folder, a `.safetensors` file, or else `owner/model[@revision]` on the Hub.

    `check` may refuse the config before the weights are fetched. By default our own loader does.
    """
    check = check or read_config
    if not isinstance(name, str | os.PathLike):
        raise ArgumentTypeError(f"a model is named by a path or an id, not {type(name).__name__}")
    text = os.fspath(name)
    if os.path.isdir(text):
        return _gather(text, lambda file: _if_there(Path(text, file)), check)
    if text.lower().endswith(_PICKLES) and os.path.exists(text):
        raise FileError(f"cannot load {text}: {_NO_PICKLES}")
    if is_safetensors(text) and os.path.exists(text):
        return _lone_file(Path(text))
    if os.path.exists(text):
        raise FileError(f"cannot load {text}: give the model's folder, or a .safetensors file")
    hub_id = _HUB_ID.fullmatch(text)
    if not hub_id or not isinstance(name, str) or is_safetensors(text):
        raise FileError(f"there is no model at {text!r}")
    return _gather(text, _Repository(hub_id[1], hub_id[2]).fetch, check)


def read_json(path: Path) -> dict[str, Any]:
    return parse_object(read_bytes(path, MAX_JSON_BYTES))


def _if_there(path: Path) -> Path | None:
    """A broken link counts, so that reading it gives the right error."""
    return path if os.path.lexists(path) else None


def _lone_file(path: Path) -> Source:
    def beside(file: str) -> Path | None:
        return _if_there(path.with_name(file))

    if "config" in read_header(path)[1]:
        return Source(path, (path,), None)
    if (config := beside(CONFIG_FILE)) is None:
        raise FileError(f"{path} has no config in its metadata, and no {CONFIG_FILE} beside it")
    return Source(config, (path,), beside(TOKENIZER_FILE), beside)


def _gather(name: str, find: _Find, check: Callable[[Path], object]) -> Source:
    def needed(file: str) -> Path:
        if (path := find(file)) is None:
            raise FileError(f"the model {name} has no {file}")
        return path

    config = needed(CONFIG_FILE)
    check(config)  # before gigabytes are downloaded for a model that we cannot run
    if whole := find(WEIGHTS_FILE):
        weights: tuple[Path, ...] = (whole,)
    elif index := find(INDEX_FILE):
        weights = tuple(needed(shard) for shard in _shards(index))
    else:
        raise FileError(f"the model {name} has no {WEIGHTS_FILE} or {INDEX_FILE}; {_NO_PICKLES}")
    tokenizer = None
    with suppress(_OfflineError):  # a run on ids needs none
        tokenizer = find(TOKENIZER_FILE)
    return Source(config, weights, tokenizer, find)


@contextmanager
def using(what: str, path: PathLike) -> Iterator[None]:
    """Adds the file's name to an error about its contents."""
    try:
        yield
    except (ArgumentError, ArgumentTypeError) as error:
        kind = UnsupportedError if isinstance(error, UnimplementedError) else FileError
        raise kind(f"cannot use the {what} {path}: {error}") from None


def config_fields(path: Path) -> dict[str, Any]:
    if not is_safetensors(path):
        return read_json(path)
    text = Fields(read_header(path)[1]).take("config", str)
    return parse_object(text.encode(errors="replace"))


def read_config(path: Path) -> LlamaConfig | GPT2Config:
    with using("config", path):
        return config_from_json(config_fields(path))


def read_end_tokens(source: Source) -> tuple[int, ...]:
    """Those of generation_config.json. If there are any, they replace the config's."""
    if (path := source.find(_GENERATION_FILE)) is None:
        return ()
    with using("generation config", path):
        return end_tokens_in(read_json(path).get("eos_token_id"))


def _shards(index: Path) -> list[str]:
    with using("index", index):
        files = Fields(read_json(index)).take("weight_map", dict).values()
        for file in files:
            if not isinstance(file, str) or not _SHARD.fullmatch(file):
                raise ArgumentError(f"{shown(file)} is no safetensors file in the same folder")
    return sorted(set(files))


class _Repository:
    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self.revision = name, revision
        self._folder: Path | None = None

    def _has_shards(self) -> bool:
        return self._folder is not None and (self._folder / INDEX_FILE).exists()

    def fetch(self, file: str) -> Path | None:
        """From the cache if it is there. None only if the commit is known to have no such file."""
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
            # The client says "not found locally" also after a 403, a 500 or a timeout.
            is_local = isinstance(error, LocalEntryNotFoundError)
            if isinstance(error, EntryNotFoundError) and not is_local:
                return None
            cause = (is_local and error.__cause__) or error
            if self._folder and _is_bare_404(cause):
                return None
            is_offline = is_local and (cause is error or _is_no_connection(cause))
            if is_offline and file == WEIGHTS_FILE and self._has_shards():
                return None
            reason = " ".join(str(cause).split())[:200] or type(cause).__name__
            raise (_OfflineError if is_offline else FileError)(
                f"{self.name} is no folder, and its {file} cannot be had from the Hub: {reason}"
            ) from error
        # The folder is named after the commit, so all files come from the same one.
        self._folder, self.revision = path.parent, path.parent.name
        return path


def _is_no_connection(error: BaseException) -> bool:
    """By name, since the client's versions use several HTTP libraries. Offline mode counts."""
    return any(kind.__name__ in ("ConnectionError", "ConnectError") for kind in type(error).mro())


def _is_bare_404(error: BaseException) -> bool:
    """A mirror's word for a missing file. The Hub's own says what it is that was not found."""
    response: Any = getattr(error, "response", None)
    return getattr(response, "status_code", None) == 404 and "X-Error-Code" not in response.headers
