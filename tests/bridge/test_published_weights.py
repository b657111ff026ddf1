"""`verify --weights` on the files that PyTorch's users publish."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.goldens import exactgrad
from support.watched import Scripts

PRELUDE = """
    import copy, torch
    from safetensors.torch import save_file, save_model
    from torch import nn

    def build():
        net = nn.Sequential(*(nn.Linear(2, 2) for _ in range(4)), nn.BatchNorm1d(2))
        net[1].weight = net[0].weight
        net[2].requires_grad_(False)
        net.register_buffer("mask", torch.tensor([True, False]))
        net.register_buffer("cache", torch.ones(2), persistent=False)
        return net

    def train(net, steps=2):
        optimizer = torch.optim.Adam(p for p in net.parameters() if p.requires_grad)
        for _ in range(steps):
            optimizer.zero_grad()
            net(torch.randn(3, 2).to(next(net.parameters()).dtype)).sin().sum().backward()
            optimizer.step()
        return net

    def publish(net, path="w.safetensors"):
        save_file({name: x.clone() for name, x in net.state_dict().items()}, path)

    class Wrapper(nn.Module):
        def __init__(self, name, inner):
            super().__init__()
            self.add_module(name, inner)
"""


@pytest.fixture
def scripts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Scripts(PRELUDE, "--torch")


def check(*paths):
    options = (f"--weights={path}" for path in paths or ["w.safetensors"])
    result = exactgrad("verify", "s.json", *options, "--json")
    report = json.loads(result.stdout)
    return report | report.get("files", [{}])[0] | {"exit": result.exit_code}


def changed(tensors):
    save_file({name: x.clone() for name, x in tensors.items()}, "changed.safetensors")
    return check("changed.safetensors")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
def test_every_tensor_of_the_state_dict_is_compared(scripts, dtype):
    source = f"net = train(build()).to(torch.{dtype}); publish(net)"
    scripts.record(source + "; save_model(net, 'once.safetensors')")
    tensors = load_file("w.safetensors")
    assert (check()["exit"], sorted(check()["same"])) == (0, sorted(tensors))
    assert (check("once.safetensors")["exit"], len(load_file("once.safetensors"))) == (0, 13)
    for name, x in tensors.items():
        report = changed(tensors | {name: ~x if name == "mask" else x + 1})
        assert (report["exit"], list(report["different"])) == (1, [name])
        report = changed({other: x for other, x in tensors.items() if other != name})
        assert report["exit"] == (0 if name in ("0.weight", "1.weight") else 1)
    swapped = changed(tensors | {"2.bias": tensors["3.bias"], "3.bias": tensors["2.bias"]})
    assert list(swapped["different"]) == ["2.bias", "3.bias"]


@pytest.mark.parametrize(
    "source",
    [
        "net = train(build()); publish(Wrapper('module', Wrapper('_orig_mod', net)))",
        "net = train(build()); outer = Wrapper('module', Wrapper('_orig_mod', net)); publish(net)",
        "net = train(build()); net[3] = Wrapper('_orig_mod', net[3]); publish(net)",
        "net = train(build()); best, front = copy.deepcopy(net), net[:2]; publish(best)",
        "def main():\n net = train(build())\n publish(net)\nmain()",
    ],
)
def test_wrappers_and_copies_are_one_model(scripts, source):
    scripts.record(source)
    assert check()["exit"] == 0


def test_the_weights_are_those_at_the_end_and_not_at_the_last_step(scripts):
    scripts.record("net = train(build()); publish(net); net[3].bias.data += 1")
    assert list(check()["different"]) == ["3.bias"]


def test_each_model_needs_its_file(scripts):
    source = "student, teacher = train(build()), build(); publish(student); publish(teacher, 't')"
    scripts.record(source)
    report = check()
    assert (report["exit"], report["model"], report["different"]) == (2, "student", {})
    assert "the run's teacher" in report["uncompared"][0]
    assert check("t", "w.safetensors")["exit"] == 0
    mixed = load_file("w.safetensors") | {"3.bias": load_file("t")["3.bias"]}
    assert changed(mixed)["exit"] == 1


def test_a_stopped_run_knows_only_what_it_trained(scripts):
    scripts.record("net = train(nn.Linear(2, 2)); publish(net); train(net)", "--steps=2")
    assert (check()["exit"], check()["same"]) == (2, ["bias", "weight"])
    assert changed({name: -x for name, x in load_file("w.safetensors").items()})["exit"] == 1


def test_the_provenance_knows_the_weights_that_a_run_began_with(scripts):
    weights = {"weight": torch.ones(2, 2), "bias": torch.ones(2)}
    save_file(weights, "base.safetensors")
    scripts.record("""
        from safetensors.torch import load_file
        net = nn.Linear(2, 2)
        net.load_state_dict(load_file("base.safetensors"))
        train(net)
    """)
    save_file(weights | {"bias": torch.zeros(2)}, "base.safetensors")
    changes = scripts.verify()["provenance"]["changes"]
    assert [x["name"] for x in changes if x["section"] == "data"] == ["base.safetensors"]


def test_what_save_pretrained_writes_in_shards(scripts):
    source = """
        import transformers as hf
        sizes = dict(vocab_size=9, n_embd=4, n_head=1, n_layer=1, n_positions=4)
        model = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
        model = model.to(torch.bfloat16)
        ids = torch.tensor([[1, 2, 3]])
        model(ids, labels=ids).loss.backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        model.save_pretrained("out", max_shard_size=200)
    """
    assert scripts.record(source)["exit"] == 0
    shards = sorted(Path("out").glob("*.safetensors"))
    assert (len(shards) > 1, check("out")["exit"]) == (True, 0)
    shards[0].unlink()
    assert "is not in" in check("out")["error"]
