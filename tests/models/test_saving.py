import json

import numpy as np
import pytest
from safetensors import safe_open

import exactgrad as eg
from exactgrad.models import Llama, LlamaConfig, load, save
from support.floats import assert_same_bits


def tiny(**settings):
    return Llama(LlamaConfig(np.int64(7), 8, 5, 1, 2, **settings))


def read(path):
    with safe_open(path, "numpy") as file:
        return {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118


def test_a_folder_holds_a_llama(tmp_path):
    model, folder = tiny(tie_word_embeddings=True), tmp_path / "new" / "model"
    save(model, folder)
    assert sorted(path.name for path in folder.iterdir()) == ["config.json", "model.safetensors"]
    config = json.loads((folder / "config.json").read_text())
    expected = {"model_type": "llama", "vocab_size": 7, "num_key_value_heads": 2}
    assert config.items() >= {**expected, "tie_word_embeddings": True, "rms_norm_eps": 1e-5}.items()
    weights, metadata = read(folder / "model.safetensors")
    assert metadata == {"format": "pt"}
    assert weights.keys() == model.state_dict().keys()
    for name, parameter in model.named_parameters():
        assert_same_bits(weights[name], parameter)


def test_one_file_is_enough_to_rebuild_the_model(tmp_path):
    model, path = tiny(mixer="ssm"), tmp_path / "model.SafeTensors"
    save(model, str(path))
    _, metadata = read(path)
    config = json.loads(metadata["config"])
    assert config["model_type"] == "exactgrad_ssm"
    rebuilt = load(path)
    assert_same_bits(rebuilt([1, 2, 3]), model([1, 2, 3]))
    first = path.read_bytes()
    save(rebuilt, path)
    assert path.read_bytes() == first


def test_a_bad_destination_loses_nothing(tmp_path):
    (tmp_path / "config.json").mkdir()
    old = tmp_path / "model.safetensors"
    old.write_bytes(b"old")
    for path in (tmp_path, old / "inside", tmp_path / "missing" / "model.safetensors", ""):
        with pytest.raises(eg.FileError, match="cannot"):
            save(tiny(), path)
    assert old.read_bytes() == b"old"


def test_what_cannot_be_saved_is_named(tmp_path):
    with pytest.raises(eg.ArgumentTypeError, match="not Linear"):
        save(eg.nn.Linear(1, 1), tmp_path / "out")
    assert not list(tmp_path.iterdir())
