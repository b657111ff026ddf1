"""What `record --torch` pins of a script, and that the script may be written in any usual way."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch

from exactgrad.goldens.chain import digest_of
from exactgrad.goldens.format import read_golden
from support.goldens import SCRIPT, assert_refused, exactgrad

MODEL = """\
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

model = nn.Sequential(nn.Linear(3, 4), nn.Sequential(nn.Tanh(), nn.Linear(4, 2)))
x = torch.randn(5, 3)
"""
NAMES = ["0.weight", "0.bias", "1.1.weight", "1.1.bias"]
SQUARE = "import torch\nw = torch.tensor([1.0, 2.0], requires_grad=True)\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def record(source, *options):
    Path("script.py").write_text(source)
    return exactgrad("record", "script.py", "--golden", "run.json", "--backend=numpy", *options)


def verify(*options):
    return exactgrad("verify", "run.json", "--script", "script.py", "--backend=numpy", *options)


def pinned(source):
    for result in (record(source, "--torch"), verify()):
        assert result.exit_code == 0, result.output
    return read_golden("run.json")


def pins(entry, kind):
    return {pin.name: pin.digest for pin in entry.pins if pin.kind == kind}


def digest(values):
    return digest_of(np.array(values, np.float32))


@pytest.mark.parametrize(
    "update",
    ["with torch.no_grad(): w -= 0.25 * w.grad", "w.data -= 0.25 * w.grad", "sgd.step()"],
)
def test_a_step_has_its_loss_its_gradients_and_the_update_that_follows(update):
    golden = pinned(
        f"{SQUARE}sgd = torch.optim.SGD([w], lr=0.25)\n"
        f"for _ in range(2):\n (w * w).sum().backward()\n {update}\n w.grad.zero_()\n"
    )
    assert golden.header.recipe == "torch-script"
    first, last = golden.entries
    assert np.array([first.loss, last.loss], np.uint32).view(np.float32).tolist() == [5, 1.25]
    assert [pins(e, "gradients")["leaf0"] for e in (first, last)] == [
        digest([2, 4]),
        digest([1, 2]),
    ]
    assert pins(first, "state") == {"leaf0": digest([0.5, 1])}
    assert pins(last, "state") == {"leaf0": digest([0.25, 0.5])}


def test_accumulated_gradients_are_pinned_as_they_stand():
    golden = pinned(SQUARE + "for _ in range(2): (w * w).sum().backward()")
    assert [pins(e, "gradients")["leaf0"] for e in golden.entries] == [
        digest([2, 4]),
        digest([4, 8]),
    ]


@pytest.mark.parametrize(
    "sweep",
    [
        "torch.autograd.backward([model(x).sum()])",
        "model(x).sum().backward(inputs=list(model.parameters()))",
        "from torch.autograd import grad; grad(model(x).sum(), list(model.parameters())[::-1])",
        "checkpoint(model[1], model[0](x), use_reentrant=True).sum().backward()",
        "checkpoint(model, x, use_reentrant=False).sum().backward()",
        "from exactgrad.torch import exact\nwith exact(): model(x).sum().backward()",
        "from exactgrad.torch import exact\nexact().__enter__(); model(x).sum().backward()",
        "import copy; copy.deepcopy(model)(x).sum().backward()",
        "model(x).sum().backward(); raise SystemExit(0)",
    ],
)
def test_every_way_to_the_same_gradients_pins_the_same_step(sweep):
    plain = pinned(MODEL + "model(x).sum().backward()")
    assert list(pins(plain.entries[0], "gradients")) == NAMES
    assert pinned(MODEL + sweep).entries == plain.entries


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_keeps_module_names_and_a_leaf_that_only_it_sees(reentrant):
    golden = pinned(
        f"{MODEL}w = torch.ones(2, requires_grad=True)\n"
        f"y = checkpoint(lambda h: model[1](h) * w, model[0](x), use_reentrant={reentrant})\n"
        "y.sum().backward()"
    )
    assert list(pins(golden.entries[0], "gradients")) == [*NAMES, "leaf0"]
    backward = {(node.module, node.op) for node in golden.nodes if node.phase == "backward"}
    assert backward >= {("1.0", "tanh"), ("1.0", "tanh_backward"), ("1.1", "mm"), ("0", "mm")}


def test_tied_weights_come_once_and_two_models_are_told_apart():
    golden = pinned(
        f"{MODEL}a, b = nn.Linear(3, 3, False), nn.Linear(3, 3, False)\n"
        "tied = nn.Sequential(a, b); b.weight = a.weight\n"
        "model(tied(x)).backward(torch.ones(5, 2))"
    )
    assert list(pins(golden.entries[0], "gradients")) == [*NAMES, "0.weight#2"]
    assert list(pins(golden.entries[0], "outputs")) == ["root"]


def test_the_state_has_buffers_and_every_optimizers_tensors():
    golden = pinned(
        f"{MODEL}norm = nn.BatchNorm1d(2, affine=False); model.append(norm)\n"
        "model(x).square().mean().backward()\n"
        "torch.optim.SGD([model[0].bias], momentum=0.5).step()\n"
        "torch.optim.Adam([model[0].weight]).step()\n"
    )
    moments = ["0.weight/step", "0.weight/exp_avg", "0.weight/exp_avg_sq", "0.bias/momentum_buffer"]
    expected = {*NAMES, *moments, "2.running_mean", "2.running_var"}
    assert set(pins(golden.entries[0], "state")) == expected


def test_each_run_starts_as_in_a_new_process():
    before = torch.get_rng_state(), random.getstate(), torch.nn.Module._call_impl
    pinned(
        f"{MODEL}import random, numpy\n"
        "torch.set_num_interop_threads(1)\n"
        "(model(x).sum() * random.random() * numpy.random.rand()).backward()\n"
        "nn.modules.module.register_module_forward_hook(lambda module, x, y: y * 2)\n"
        "torch.set_grad_enabled(False); torch.set_default_dtype(torch.float64)\n"
        "from exactgrad.torch.mode import ExactMode; ExactMode().__enter__()\n"
    )
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (random.getstate(), torch.nn.Module._call_impl) == before[1:]
    assert torch.ones(1, dtype=torch.float64).exp().item() > 2


def test_a_changed_last_update_is_a_difference():
    source = f"{MODEL}model(x).sum().backward()\ntorch.optim.SGD(model.parameters(), 0.1).step()\n"
    pinned(source)
    Path("script.py").write_text(source.replace("0.1)", "0.2)"))
    result = verify("--json")
    difference = json.loads(result.stdout)["results"][0]["difference"]
    assert result.exit_code == 1
    assert {tensor["kind"] for tensor in difference["tensors"]} == {"state"}
    assert (difference["node"]["phase"], difference["node"]["module"]) == ("optimizer", "0.weight")


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        (SQUARE + "w.sum().backward()", [], "for a PyTorch script, add --torch"),
        (SCRIPT.replace('print("finished")', ""), ["--torch"], "leave out --torch"),
        (SQUARE + "w.to(torch.float8_e5m2).exp()", ["--torch"], "failed at line 3: NotCovered"),
    ],
)
def test_what_cannot_be_recorded_is_refused(source, options, cause):
    assert_refused(record(source, *options), cause)
    assert not Path("run.json").exists()


def test_no_golden_depends_on_when_an_old_model_is_collected():
    source = (
        f"{SQUARE}model = torch.nn.Linear(2, 3)\nmodel(w.detach()).sum().backward()\n"
        "torch.optim.SGD(model.parameters()).step()\n{}\nfor _ in range(2): w.sum().backward()\n"
    )
    kept, dropped = (pinned(source.format(line)) for line in ("", "del model"))
    assert kept.entries == dropped.entries
