"""`verify --weights` on the files of `train --out`, and on a script that uses exactgrad."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from exactgrad.scripts import values
from support.goldens import TEXT, TINY_OPTIONS, assert_refused, exactgrad
from support.watched import Scripts

GATE, UP = (f"model.layers.0.mlp.{name}_proj.weight" for name in ("gate", "up"))


def check(*paths, golden="run.json"):
    result = exactgrad("verify", golden, *(f"--weights={path}" for path in paths), "--json")
    return result.exit_code, json.loads(result.stdout)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    (folder / "text").write_bytes(TEXT)
    outputs = [f"--golden={folder / 'run.json'}", f"--out={folder / 'out'}"]
    result = exactgrad("train", str(folder / "text"), *TINY_OPTIONS, *outputs, "--backend=numpy")
    assert result.exit_code == 0, result.output
    return folder


@pytest.fixture
def weights(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run.json").write_bytes((trained / "run.json").read_bytes())
    return load_file(trained / "out/model.safetensors")


def test_what_train_wrote_is_the_same(trained, weights):
    for path in (trained / "out", trained / "out/model.safetensors"):
        status, report = check(path)
        assert (status, sorted(report["files"][0]["same"])) == (0, sorted(weights))
    assert "not repeated" in exactgrad("verify", "run.json", f"--weights={path}").stdout


def flipped(x):
    x = x.copy()
    x.view(np.uint32)[-1, -1] ^= 1
    return x


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        (lambda w: {f"module._orig_mod.{name}": x for name, x in w.items()}, 0, "same"),
        (lambda w: w | {UP: flipped(w[UP])}, 1, f"{UP}: its bits differ"),
        (lambda w: w | {UP: w[GATE], GATE: w[UP]}, 1, f"{UP}: it has the bits of the run's {GATE}"),
        (lambda w: w | {UP: w[UP].reshape(4, 3)}, 1, "its shape is (4, 3)"),
        (lambda w: w | {UP: w[UP].astype(np.float64)}, 1, "it is float64"),
        (lambda w: w | {UP: w[UP].view(np.int32)}, 1, "it is int32"),
        (lambda w: {n: x for n, x in w.items() if n != UP}, 1, f"only in the run: {UP}"),
        (lambda w: w | {"more\n": w[UP]}, 2, "only in the file: more\\n"),
        (lambda w: w | {f"_orig_mod.{UP}": flipped(w[UP])}, 2, "only in the file: _orig_mod."),
        (lambda w: w | {f"module.{UP}": flipped(w[UP])}, 2, "only in the file: module."),
        (lambda w: w | {UP: w[UP].astype(np.complex64)}, 2, "not compared"),
        (lambda w: {f"other.{name}": x for name, x in w.items()}, 2, "0 of its"),
    ],
)
def test_each_change_is_named(weights, change, status, words):
    save_file(change(weights), "w.safetensors")
    result = exactgrad("verify", "run.json", "--weights=w.safetensors")
    assert (result.exit_code, words in result.stdout) == (status, True), result.output


def test_every_file_of_a_folder_counts(weights):
    index, rest = Path("model.safetensors.index.json"), weights.keys() - {UP}
    save_file({UP: weights[UP]}, "a.safetensors")
    save_file({name: weights[name] for name in rest}, "b.safetensors")
    listed = dict.fromkeys(rest, "b.safetensors")
    index.write_text(json.dumps({"weight_map": listed | {UP: "a.safetensors"}}))
    assert check(".")[0] == 0
    assert check("b.safetensors")[0] == 1
    for wrong, cause in [({}, "does not list"), ({UP: "c.safetensors"}, "is not in")]:
        index.write_text(json.dumps({"weight_map": listed | wrong}))
        assert cause in check(".")[1]["error"]
    index.unlink()
    save_file({"lora": weights[UP]}, "adapter.safetensors")
    assert check(".")[1]["files"][0]["only_in_file"] == ["lora"]
    save_file({UP: flipped(weights[UP])}, "adapter.safetensors")
    assert "is in both" in check(".")[1]["error"]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["run.json", "--weights=absent"], "absent"),
        (["run.json", "--weights=."], "holds no tensor"),
        (["run.json", "--weights=run.json"], "not a safetensors file"),
        (["run.json", "--weights=.", "--script=a.py"], "takes no --script"),
        (["--weights=."], "exactly one golden"),
        (["distilgpt2-score", "--weights=."], "--model checks"),
    ],
)
def test_what_cannot_be_checked_is_refused(weights, args, cause):
    save_file({}, "empty.safetensors")
    assert_refused(exactgrad("verify", *args), cause)


PRELUDE = """
    import exactgrad as eg
    from safetensors.numpy import save_file

    def build(first, second):
        net = eg.nn.Module()
        for name in (first, second):
            setattr(net, name, eg.nn.Linear(2, 2, bias=False))
        eg.sum(getattr(net, second)(getattr(net, first)([1, 2]))).backward()
        save_file({name: x.numpy() for name, x in net.state_dict().items()}, "net.safetensors")
        return net
"""


@pytest.fixture
def scripts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Scripts(PRELUDE)


def test_a_replay_bears_out_the_names(scripts):
    scripts.record("net = build('a', 'b')")
    assert check("net.safetensors", golden="s.json")[0] == 0
    assert scripts.verify("renamed = build('a', 'b')")["warnings"] == []
    renamed = scripts.verify("net = build('c', 'd')")
    assert (renamed["exit"], "new names" in str(renamed["warnings"])) == (0, True)
    swapped = scripts.verify("net = build('b', 'a')")
    assert (swapped["exit"], "a.weight, b.weight" in str(swapped["difference"])) == (1, True)
    assert check("net.safetensors", golden="s.json")[0] == 1


@pytest.mark.parametrize(
    "edit",
    [
        lambda name: {"names": [f"wrapper.{name}"]},
        lambda name: {"names": [name.replace(".", "._orig_mod.")]},
        lambda name: {"names": [name, f"alias_{name}"]},
        lambda name: {"names": [name], "model": ""},
    ],
)
def test_no_spelling_lets_swapped_weights_pass_both_checks(scripts, edit):
    scripts.record("net = build('a', 'b')")
    golden, other = json.loads(Path("s.json").read_text()), {"a": "b.weight", "b": "a.weight"}
    for value in golden["ending"]:
        value |= edit(other[value["names"][0][0]]) if "names" in value else {}
    Path("s.json").write_text(json.dumps(golden))
    save_file({other[k[0]]: x for k, x in load_file("net.safetensors").items()}, "swapped")
    assert check("swapped", golden="s.json")[0] == 0
    assert scripts.verify()["exit"] == 1


def test_a_replay_tells_of_a_model_that_the_golden_leaves_out(scripts):
    scripts.record("net = build('a', 'b')")
    report = scripts.verify("net = build('a', 'b'); teacher = eg.nn.Linear(3, 3)")
    assert (report["exit"], "leaves out weights of teacher" in str(report["warnings"])) == (0, True)


def test_a_weight_outside_any_module_counts(scripts):
    scripts.record("net, scale = build('a', 'b'), eg.nn.Parameter([3])")
    save_file({"scale": np.float32([3])}, "scale.safetensors")
    status, report = check("net.safetensors", golden="s.json")
    assert (status, "with scale" in report["uncompared"][0]) == (2, True)
    assert check("net.safetensors", "scale.safetensors", golden="s.json")[0] == 0


def test_a_list_that_was_cut_short_confirms_nothing(scripts, monkeypatch):
    monkeypatch.setattr(values, "MAX_VALUES", 1)
    scripts.record("net = build('a', 'b'); net.c = eg.nn.Parameter([1])")
    (kept,) = [x for x in json.loads(Path("s.json").read_text())["ending"] if "names" in x]
    tensors = load_file("net.safetensors") | {"c": np.float32([1])}
    save_file({name: tensors[name] for name in kept["names"]}, "part.safetensors")
    assert check("part.safetensors", golden="s.json")[0] == 2
