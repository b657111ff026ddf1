"""Loading and saving a model in Hugging Face's formats.

Every stored tensor is used, or the load is refused. The same weights give the same bytes anywhere.
"""

import json
import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from exactgrad.backends.formula import Formula, Number
from exactgrad.errors import ArgumentTypeError, FileError
from exactgrad.io.documents import shown
from exactgrad.io.files import Output, PathLike, check_writable, write_atomically
from exactgrad.io.safetensors import Stored, read_header, serialize
from exactgrad.models.causal import LanguageModel
from exactgrad.models.configs import config_to_json
from exactgrad.models.gpt2 import GPT2, GPT2Config
from exactgrad.models.llama import Llama, LlamaConfig
from exactgrad.models.sources import (
    CONFIG_FILE,
    WEIGHTS_FILE,
    Source,
    is_safetensors,
    locate,
    read_config,
    read_end_tokens,
)
from exactgrad.nn import Parameter
from exactgrad.random import Generator
from exactgrad.shapes import ShapeLike, checked_shape
from exactgrad.tensors import Tensor, wrap

# Older model files also store causal masks and RoPE's frequencies, which follow from the config.
_BUFFER = re.compile(r".*\.((attn|attention)\.(masked_)?bias|rotary_emb\.inv_freq)")
# torch.compile wraps a module, be it the model or a layer, in one that holds it under this name.
COMPILED = re.compile(r"(?<![^.])_orig_mod\.")


class _Undrawn(Generator):
    """Gives layers stand-ins that take no time or memory."""

    def _sample(self, formula: Formula, shape: ShapeLike, used: int, *numbers: Number) -> Tensor:
        return wrap(np.broadcast_to(np.float32(0), checked_shape(shape)))


def load(name: PathLike | Source) -> Llama | GPT2:
    """The model in a folder, in a `.safetensors` file from `save`, or on the Hugging Face Hub."""
    source = name if isinstance(name, Source) else locate(name)
    config = read_config(source.config_path)
    ends = read_end_tokens(source) or config.eos_token_ids
    return build(replace(config, eos_token_ids=ends), source)


def build(config: LlamaConfig | GPT2Config, source: Source) -> Llama | GPT2:
    stored = stored_tensors(source)
    model: Llama | GPT2
    if isinstance(config, GPT2Config):
        model = GPT2(config, generator=_Undrawn(0))
    else:
        model = Llama(config, generator=_Undrawn(0))
    for parameter, (first, *copies) in _match(model, stored, source).items():
        values = first.read()
        for copy in copies:
            if not np.array_equal(copy.read().view(np.uint32), values.view(np.uint32)):
                raise FileError(
                    f"tie_word_embeddings is true in {source.config_path}, "
                    f"but {copy.name} and {first.name} differ"
                )
        parameter.copy_(wrap(values))
    return model


def stored_tensors(source: Source) -> dict[str, Stored]:
    stored: dict[str, Stored] = {}
    for path in source.weight_paths:
        for tensor in read_header(path)[0].values():
            name = COMPILED.sub("", tensor.name)
            if name in stored:
                raise FileError(f"{shown(name)} is in both {stored[name].path} and {path}")
            stored[name] = tensor._replace(name=name)
    return {name: tensor for name, tensor in stored.items() if not _BUFFER.fullmatch(name)}


def _match(
    model: LanguageModel, stored: dict[str, Stored], source: Source
) -> dict[Parameter, list[Stored]]:
    """Each parameter's tensors, of which a tied one may have two. It takes on their names."""
    paths, unused, prefix = dict(model._paths()), dict(stored), f"{model._decoder_name}."
    found: dict[Parameter, list[Stored]] = {parameter: [] for parameter in paths.values()}
    names = {}
    for name, parameter in paths.items():
        if tensor := unused.pop(name, None) or unused.pop(name.removeprefix(prefix), None):
            if tensor.shape != parameter.shape:
                raise FileError(
                    f"{tensor.name} in {tensor.path} has shape {tensor.shape}, "
                    f"but the config calls for {parameter.shape}"
                )
            found[parameter].append(tensor)
            names[name] = tensor.name
    for name, parameter in model.named_parameters():
        if not found[parameter]:
            raise FileError(f"the weights lack {name}, which {source.config_path} calls for")
        names[name] = found[parameter][0].name
    for tensor in unused.values():
        raise FileError(
            f"{tensor.path} holds {shown(tensor.name)}, which the config has no use for"
        )
    model._stored_names = names
    return found


MODEL_FILE = Output("saved model", rb'.{8}\{"__metadata__":\{"config":')


def save(model: Llama | GPT2, path: PathLike) -> None:
    """Write one `.safetensors` file with the config in its metadata, or else a folder of both."""
    if not isinstance(model, Llama | GPT2):
        raise ArgumentTypeError(
            f"save needs a model of exactgrad.models, not {type(model).__name__}"
        )
    config = json.dumps(config_to_json(model.config), indent=2, sort_keys=True) + "\n"
    tensors = {name: parameter.numpy() for name, parameter in model.named_parameters()}
    if is_safetensors(path):
        write_atomically(path, serialize(tensors, {"config": config}))
        return
    weights = serialize(tensors, {"format": "pt"})
    folder = _made_folder(path)
    check_writable(folder / CONFIG_FILE)  # or new weights might stand beside an old config
    write_atomically(folder / WEIGHTS_FILE, weights)
    write_atomically(folder / CONFIG_FILE, config.encode())


def _made_folder(path: PathLike) -> Path:
    if not os.fspath(path):
        raise FileError("cannot save the model: the path is empty")
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        reason = (getattr(error, "strerror", None) or str(error)).lower()
        raise FileError(f"cannot make the folder {os.fspath(path)}: {reason}") from error
    return Path(path)
