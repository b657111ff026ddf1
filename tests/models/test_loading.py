import json
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import exactgrad as eg
from exactgrad.io import safetensors as weights
from exactgrad.models import load, save
from exactgrad.models.sources import locate
from support.checkpoints import CONFIGS, tiny_model
from support.floats import assert_same_bits

IDS = [1, 5, 2, 10, 0]
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 32,
}


def write(folder, kind="llama", tensors=None, **options):
    """A checkpoint, with options changed and its tensors passed through a function."""
    save(tiny_model(kind), folder)
    config, file = folder / "config.json", folder / "model.safetensors"
    config.write_text(json.dumps({**json.loads(config.read_text()), **options}))
    if tensors:
        save_file(tensors(load_file(file)), file)
    return folder


def shard(folder):
    tensors, places = load_file(folder / "model.safetensors"), {}
    (folder / "model.safetensors").unlink()
    for i in range(2):
        part = dict(list(tensors.items())[i::2])
        save_file(part, folder / f"model-{i}.safetensors")
        places.update(dict.fromkeys(part, f"model-{i}.safetensors"))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def assert_is(model, kind):
    assert_same_bits(model(IDS), tiny_model(kind)(IDS))


def assert_refused(name, message):
    with pytest.raises(eg.FileError, match=message) as caught:
        load(name)
    assert str(caught.value).isprintable()


@pytest.mark.parametrize("kind", CONFIGS)
@pytest.mark.parametrize("name", ["folder", "one.safetensors"])
def test_what_is_saved_loads(tmp_path, kind, name):
    save(tiny_model(kind), tmp_path / name)
    position = eg.random.default_generator.position
    model = load(locate(str(tmp_path / name)))
    assert eg.random.default_generator.position == position
    assert model.config == CONFIGS[kind]
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert_is(model, kind)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_half_precision_value_is_widened_exactly(tmp_path, dtype, monkeypatch):
    monkeypatch.setattr(weights, "_PIECE", 1000)
    values = np.arange(1 << 16, dtype=np.uint16).view(dtype).reshape(256, 256)
    save_file({"all": values}, tmp_path / "a.safetensors")
    read = weights.read_header(tmp_path / "a.safetensors")[0]["all"].read()
    assert_same_bits(eg.from_bits(read.view(np.uint32)), eg.tensor(values.astype(np.float32)))


def test_unaligned_shards_behind_links(tmp_path):
    blobs, folder = shard(write(tmp_path / "blobs")), tmp_path / "links"
    folder.mkdir()
    for path in blobs.iterdir():
        (folder / path.name).symlink_to(path)
    for path in blobs.glob("*.safetensors"):
        data = path.read_bytes()
        end = 8 + int.from_bytes(data[:8], "little")
        path.write_bytes((end - 7).to_bytes(8, "little") + data[8:end] + b" " + data[end:])
    assert_is(load(folder), "llama")


def test_parameters_keep_the_checkpoints_names(tmp_path):
    def bare(tensors):
        masks = {"h.0.attn.bias": np.ones((1, 1, 4, 4), bool)}
        return {name.removeprefix("transformer."): x for name, x in tensors.items()} | masks

    model = load(write(tmp_path, "gpt2", bare))
    assert_is(model, "gpt2")
    assert {*model.state_dict(), "h.0.attn.bias"} == set(load_file(tmp_path / "model.safetensors"))
    model.load_state_dict(model.state_dict())
    save(model, tmp_path / "again")
    assert_is(load(tmp_path / "again"), "gpt2")


@pytest.mark.parametrize("place", ["model.", "mlp."])
def test_the_names_that_torch_compile_leaves(tmp_path, place):
    def compiled(tensors):
        return {name.replace(place, f"_orig_mod.{place}"): x for name, x in tensors.items()}

    model = load(write(tmp_path, tensors=compiled))
    assert_is(model, "llama")
    assert list(model.state_dict()) == list(tiny_model("llama").state_dict())
    assert_refused(write(tmp_path, tensors=lambda t: t | compiled(t)), "is in both")


def test_the_end_tokens_of_the_generation_config_replace_the_configs(tmp_path):
    path = write(tmp_path) / "generation_config.json"
    for given, ends in [([7, 5], (7, 5)), (0, (0,)), (None, (3,)), ([], (3,))]:
        path.write_text(json.dumps({"eos_token_id": given, "top_k": 9}), "utf-8-sig")
        assert load(tmp_path).config.eos_token_ids == ends
        assert load(tmp_path / "model.safetensors").config.eos_token_ids == ends
    for damaged in ("{", '{"eos_token_id": "</s>"}'):
        path.write_text(damaged)
        assert_refused(tmp_path, "generation_config.json")


def test_a_tied_weight_may_be_stored_under_either_name_or_both(tmp_path):
    table, head = "model.embed_tokens.weight", "lm_head.weight"
    assert_is(load(write(tmp_path, "tied", lambda t: t | {head: t[table]})), "tied")
    model = load(write(tmp_path, "tied", lambda t: {head: t.pop(table), **t}))
    assert_is(model, "tied")
    assert next(model.named_parameters())[0] == head
    assert_refused(write(tmp_path, tie_word_embeddings=True), "lm_head.weight and .* differ")


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_scaling": None, "rope_theta": None, "rope_parameters": LLAMA3 | {"rope_theta": 50}},
        {"rope_scaling": LLAMA3 | {"type": "llama3"}, "rope_parameters": LLAMA3},
        {"hidden_size": 8.0, "_name_or_path": "x", "quantization_config": None, "use_cache": True},
        {"max_sequence_length": 4, "use_flash_attn": True, "suppress_tokens": [1]},
    ],
)
def test_other_spellings_of_a_config(tmp_path, spelling):
    assert load(write(tmp_path, "llama3", **spelling)).config == CONFIGS["llama3"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(tmp_path, encoding):
    path = write(tmp_path) / "config.json"
    path.write_bytes(path.read_text().replace(", ", ",\r\n\t").encode(encoding))
    assert load(tmp_path).config == CONFIGS["llama"]


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("llama", {"model_type": "gemma"}, 'model_type "gemma"'),
        ("llama", {"hidden_act": "relu"}, "hidden_act"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, 'scaling.type": "dynamic'),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 0}}, "factor"),
        ("llama3", {"rope_parameters": {"rope_type": "default"}}, "contradict"),
        # transformers 5 would read only rope_scaling, and so take the default base.
        ("llama3", {"rope_theta": None, "rope_parameters": LLAMA3 | {"rope_theta": 50}}, "contrad"),
        ("llama", {"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ("llama", {"rope_scaling": LLAMA3 | {"beta": 1}}, "rope_scaling.beta"),
        ("llama", {"rope_scaling": LLAMA3 | {"high_freq_factor": 1}}, "must be above low"),
        ("llama", {"rope_parameters": {"rope_theta": 7}}, "contradict"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ("llama", {"never\x1b[2Jseen": 1}, "never"),
        ("llama", {"hidden_size": None}, "hidden_size must be a whole number, not null"),
        ("llama", {"hidden_size": True}, "hidden_size must be a whole number"),
        ("llama", {"tie_word_embeddings": "false"}, "must be true or false"),
        ("llama", {"eos_token_id": [1, "2"]}, "eos_token_id must be"),
        ("llama", {"rms_norm_eps": float("nan")}, "rms_norm_eps must be finite"),
        ("llama", {"num_hidden_layers": 10**6}, "past the limit"),
        ("llama", {"num_hidden_layers": 3}, "lack model.layers.2"),
        ("llama", {"num_hidden_layers": 1}, "model.layers.1.* no use"),
        ("llama", {"vocab_size": 12}, r"shape \(11, 8\), but the config calls for \(12, 8\)"),
        ("mistral", {"sliding_window": 4096}, "sliding_window"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen2", {"layer_types": ["sliding_attention"]}, "layer_types"),
        ("qwen2", {"mlp_bias": True}, "mlp_bias"),
        ("gpt2", {"activation_function": "relu"}, "activation_function"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "inverse_layer_idx"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"hidden_size": 16}, "contradict"),
    ],
)
def test_an_option_is_refused_by_name(tmp_path, kind, options, message):
    assert_refused(write(tmp_path, kind, **options), message)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("config.json", lambda data: b"", "empty"),
        ("config.json", lambda data: data[:-9], "bad JSON at line 1"),
        ("config.json", lambda data: b"[]", "not a JSON object"),
        ("config.json", lambda data: b'{"vocab_size": 5, ' + data[1:], "two different values"),
        ("model.safetensors", lambda data: b"", "truncated"),
        ("model.safetensors", lambda data: data[:-1], "truncated"),
        ("model.safetensors", lambda data: data + b"\0", "damaged"),
        ("model.safetensors", lambda data: b"PK\3\4" * 9, "not a safetensors file"),
        ("model.safetensors", lambda data: b"version 1\noid sha256:0\n", "Git LFS"),
        ("model.safetensors", lambda data: data.replace(b"F32", b"I32"), '"I32"'),
        ("model.safetensors", lambda data: data.replace(b"F32", b"F16"), "does not fit"),
        ("model.safetensors", lambda data: data.replace(b"shape", b"SHAPE"), "not described"),
        ("model.safetensors", lambda data: data.replace(b"[0,", b"[4,"), "out of place"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, file, damage, message):
    path = write(tmp_path) / file
    path.write_bytes(damage(path.read_bytes()))
    assert_refused(tmp_path, message)
    assert_refused(tmp_path, file)


def test_pickles_and_other_folders_are_left_alone(tmp_path):
    index = shard(write(tmp_path)) / "model.safetensors.index.json"
    (tmp_path / "pytorch_model.bin").touch()
    assert_refused(tmp_path / "pytorch_model.bin", "never opened")
    (tmp_path / "model-1.safetensors").unlink()
    assert_refused(tmp_path, "has no model-1.safetensors")
    for name in ("pytorch_model.bin", "../model-0.safetensors"):
        index.write_text(json.dumps({"weight_map": {"x": name}}))
        assert_refused(tmp_path, "no safetensors file in the same folder")
    index.unlink()
    assert_refused(tmp_path, "never opened")


@pytest.mark.parametrize("name", ["", "./missing", "a/b/c", "missing.safetensors", "a\0"])
def test_a_missing_path_is_not_taken_for_a_hub_id(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert_refused(name, "there is no model")


def test_the_hub_needs_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(eg.MissingDependencyError, match=r"exactgrad\[models\]"):
        load("owner/model")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves the folder `commit` in the client's place, and lists what it is asked for."""
    from huggingface_hub.errors import EntryNotFoundError

    def download(name, file, revision):
        asked.append((file, revision))
        if not (path := tmp_path / "commit" / file).exists():
            raise EntryNotFoundError(file)
        return str(path)

    asked = []
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)
    return asked


def test_only_the_needed_files_of_one_commit_are_downloaded(tmp_path, hub):
    folder = shard(write(tmp_path / "commit"))
    shards = ["model-0.safetensors", "model-1.safetensors"]
    paths = (folder / "config.json", tuple(folder / name for name in shards), None)
    assert locate("owner/model@v1")[:3] == paths
    later = ["model.safetensors", "model.safetensors.index.json", *shards, "tokenizer.json"]
    assert hub == [("config.json", "v1"), *((file, "commit") for file in later)]


def test_a_refused_config_costs_no_download_of_weights(tmp_path, hub):
    write(tmp_path / "commit", hidden_act="relu")
    assert_refused("owner/model", "hidden_act")
    assert hub == [("config.json", None)]


def test_an_unreachable_hub_is_named(hub, monkeypatch):
    from huggingface_hub.errors import LocalEntryNotFoundError

    def download(*_, **__):
        raise LocalEntryNotFoundError("no\nconnection")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert_refused("owner/model", "cannot be had from the Hub: no connection")
