"""Writing a model in Hugging Face's formats. The same weights give the same bytes anywhere."""

import json
import os
from pathlib import Path

from exactgrad.errors import ArgumentTypeError, FileError, MissingDependencyError
from exactgrad.io.files import PathLike, check_writable, write_atomically
from exactgrad.models.configs import config_to_json
from exactgrad.models.gpt2 import GPT2
from exactgrad.models.llama import Llama
from exactgrad.models.sources import CONFIG_FILE, WEIGHTS_FILE, is_safetensors


def save(model: Llama | GPT2, path: PathLike) -> None:
    """Write one `.safetensors` file with the config in its metadata, or else a folder of both."""
    if not isinstance(model, Llama | GPT2):
        raise ArgumentTypeError(
            f"save needs a model of exactgrad.models, not {type(model).__name__}"
        )
    config = json.dumps(config_to_json(model.config), indent=2, sort_keys=True) + "\n"
    # One metadata entry only: safetensors writes several in a different order each time.
    if is_safetensors(path):
        write_atomically(path, _weights(model, {"config": config}))
        return
    weights = _weights(model, {"format": "pt"})
    folder = _made_folder(path)
    check_writable(folder / CONFIG_FILE)  # or new weights might stand beside an old config
    write_atomically(folder / WEIGHTS_FILE, weights)
    write_atomically(folder / CONFIG_FILE, config.encode())


def _weights(model: Llama | GPT2, metadata: dict[str, str]) -> bytes:
    try:
        from safetensors.numpy import save as serialize
    except ImportError as error:
        raise MissingDependencyError("saving a model needs: pip install safetensors") from error
    return serialize({name: p.numpy() for name, p in model.named_parameters()}, metadata)


def _made_folder(path: PathLike) -> Path:
    if not os.fspath(path):
        raise FileError("cannot save the model: the path is empty")
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        reason = (getattr(error, "strerror", None) or str(error)).lower()
        raise FileError(f"cannot make the folder {os.fspath(path)}: {reason}") from error
    return Path(path)
