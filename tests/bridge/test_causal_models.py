"""`score` and `generate` on models that our own loader refuses, against plain transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import exactgrad as eg
from exactgrad.goldens.pretrained import PretrainedModel
from support.goldens import assert_refused, exactgrad

IDS = [5, 9, 30, 2, 17, 8]
SPELLED = f"--ids={','.join(map(str, IDS))}"
SIZES = {"vocab_size": 31, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"pad_token_id": None, "bos_token_id": 0, "eos_token_id": None}
LLAMA = {"intermediate_size": 12, "num_key_value_heads": 1, "head_dim": 8}
ARCHITECTURES = {
    "bloom": {},
    "falcon": {},
    "gemma": LLAMA,
    "gemma2": LLAMA | {"sliding_window": 3},
    "gemma3_text": LLAMA | {"sliding_window": 3},
    "gpt_bigcode": {},
    "gpt_neo": {"attention_types": [[["local"], 1]], "window_size": 3},
    "gpt_neox": {"intermediate_size": 12},
    "gptj": {"rotary_dim": 4, "n_positions": 16},
    "llama": LLAMA | {"rope_parameters": {"rope_type": "yarn", "factor": 2.0}},
    "mamba": {"state_size": 4},
    "mistral": LLAMA | {"sliding_window": 3},
    "mixtral": LLAMA | {"num_local_experts": 3},
    "olmo2": LLAMA,
    "opt": {"ffn_dim": 12, "word_embed_proj_dim": 16},
    "phi": {"intermediate_size": 12},
    "phi3": LLAMA,
    "qwen3": LLAMA,
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with eg.use_backend("numpy"):
        yield


def saved(kind="qwen3", dtype=torch.float32, **options):
    """Weights large enough to matter, in the folder `model`."""
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(kind, **SIZES | ARCHITECTURES.get(kind, {}) | options)
    model = hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for weight in model.parameters():
        weight.data = (weight.data + 0.3 * torch.randn_like(weight)).to(dtype)
    model.save_pretrained("model")
    return model.float()


def report(*args):
    result = exactgrad(*args, "--json", "--backend=numpy")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def change_config(**options):
    path = Path("model/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | options))


def change_weights(change):
    path = "model/model.safetensors"
    save_file(change({name: x.clone() for name, x in load_file(path).items()}), path)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_loss_gradients_and_tokens_are_transformers(kind):
    plain, ids = saved(kind), torch.tensor([IDS])
    expected = plain(ids, labels=ids).loss
    expected.backward()
    ours = PretrainedModel("model").load(bridged=True)
    loss = ours.loss(IDS)
    loss.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    for name, weight in ours.named_parameters():
        gradient = plain.get_parameter(name).grad
        np.testing.assert_allclose(weight.grad.numpy(), gradient, atol=2e-5, rtol=1e-3)
    for _ in range(4):
        ids = torch.cat([ids, plain(ids).logits[:, -1:].argmax(-1)], 1)
    found = report("generate", "model", SPELLED, "-n4")
    assert (found["bridged"], found["ids"]) == (True, ids[0, -4:].tolist())


@pytest.mark.parametrize("command", [["score", "--grads", "--context=4"], ["generate", "--seed=1"]])
def test_the_run_is_announced_pinned_and_verified(command):
    saved(dtype=torch.bfloat16, max_position_embeddings=8)
    command = [*command, "model", SPELLED, *["-n5"] * (command[0] == "generate")]
    result = exactgrad(*command, "--golden=first.json", "--backend=native")
    assert 'through the bridge, since model_type "qwen3"' in result.stderr
    digest = report(*command, "--golden=run.json")["digest"]
    golden = Path("run.json").read_text()
    assert golden == Path("first.json").read_text()
    assert json.loads(golden)["settings"]["bridged"] is True
    assert exactgrad("verify", "run.json", "--model=model").exit_code == 0
    Path("run.json").write_text(golden.replace(digest, digest[::-1]))
    assert exactgrad("verify", "run.json", "--model=model").exit_code == 1
    change_config(rms_norm_eps=0.1)
    assert_refused(exactgrad("verify", "first.json", "--model=model"), "other settings")


def test_a_model_without_a_cache_sees_the_whole_window_again(monkeypatch):
    saved()
    ids = report("generate", "model", SPELLED, "-n4")["ids"]
    monkeypatch.setattr("exactgrad.torch.causal_model._CACHE_NAMES", ())
    assert report("generate", "model", SPELLED, "-n4")["ids"] == ids


def test_our_own_linear_scaling_is_transformers():
    plain = saved("llama", rope_parameters={"rope_type": "linear", "factor": 3.0})
    found, ids = report("score", "model", SPELLED), torch.tensor([IDS])
    assert not found["bridged"]
    assert found["loss"] == pytest.approx(plain(ids, labels=ids).loss.item(), rel=1e-6)


def test_compiled_names_and_a_models_own_code_change_nothing():
    saved()
    digest = report("score", "model", SPELLED)["digest"]
    change_weights(lambda tensors: {f"_orig_mod.{name}": x for name, x in tensors.items()})
    Path("model/own.py").write_text("open('ran', 'w')")
    change_config(auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    change_config(attn_implementation="flash_attention_2", _attn_implementation="sdpa")
    assert report("score", "model", SPELLED)["digest"] == digest
    change_config(model_type="own")
    assert_refused(exactgrad("score", "model", SPELLED), "own code is never run")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda: change_config(num_hidden_layers=2, layer_types=None), "lack model.layers.1"),
        (lambda: change_config(intermediate_size=13), "but the config calls for"),
        (lambda: change_config(hidden_size="wide"), "hidden_size"),
        (lambda: change_config(vocab_size=10**10), "past the limit"),
        (lambda: change_config(quantization_config={"bits": 4}), "quantization_config"),
        (lambda: change_config(model_type="t5"), "no causal language model"),
        (lambda: saved("bert", intermediate_size=8), "a token sees the next one"),
        (lambda: change_weights(lambda t: t | {"more": torch.ones(1)}), "no use for"),
        (lambda: Path("model/model.safetensors").write_bytes(b"\1" * 99), "not a safetensors"),
        (lambda: Path("model/model.safetensors").rename("model/pytorch_model.bin"), "never opened"),
    ],
)
def test_what_transformers_would_pass_over_is_refused(damage, cause):
    saved()
    damage()
    result = exactgrad("score", "model", SPELLED, "--backend=numpy")
    assert (result.exit_code, cause in result.stderr) == (2, True), result.output


@pytest.mark.parametrize("options", [{"rms_norm_eps": -1}, {"num_hidden_layers": 2}])
def test_a_damaged_model_of_our_own_kind_is_not_handed_on(options):
    saved("llama", rope_parameters=None)
    change_config(**options)
    result = exactgrad("score", "model", SPELLED)
    assert (result.exit_code, "bridge" in result.stderr) == (2, False)
