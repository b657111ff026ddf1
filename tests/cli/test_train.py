import json
import os
from dataclasses import asdict

import pytest
from safetensors.numpy import load_file

from exactgrad.goldens.chain import digest_of
from exactgrad.recipes.training import TextTraining, TrainSettings
from exactgrad_cli.train import train as command
from support.goldens import TINY_OPTIONS, assert_refused, exactgrad, tiny_golden


def train(*args, text="text.txt"):
    return exactgrad("train", text, *TINY_OPTIONS, "--sample=5", "--backend=numpy", *args)


def test_the_options_are_the_settings():
    defaults = {parameter.name: parameter.default for parameter in command.params}
    assert asdict(TrainSettings()).items() <= defaults.items()


@pytest.mark.parametrize(
    ("out", "weights"), [("m.safetensors", "m.safetensors"), ("a/b", "a/b/model.safetensors")]
)
def test_training_writes_the_recipes_golden_and_the_pinned_weights(folder, out, weights):
    result = train("--golden", "new.json", "--out", out, "--json")
    assert (result.exit_code, result.stderr) == (0, "")
    assert json.loads(result.stdout)["digest"] == tiny_golden().digest
    assert (folder / "new.json").read_bytes() == (folder / "g.json").read_bytes()
    pinned = {(pin.name, pin.digest) for pin in tiny_golden().entries[-1].pins}
    assert set() < {(name, digest_of(x)) for name, x in load_file(weights).items()} < pinned


def test_the_order_is_pinned_and_used_again():
    long_sums = ["--steps=1", "--batch=70", "--json"]
    runs = json.loads(train(*long_sums).stdout)
    sequential = json.loads(train(*long_sums, "--order=sequential", "--golden=s.json").stdout)
    assert runs["digest"] != sequential["digest"]
    assert exactgrad("verify", "s.json", "--data=text.txt", "--backend=numpy").exit_code == 0


def test_the_sample_cannot_drive_the_terminal(monkeypatch):
    monkeypatch.setattr(TextTraining, "sample", lambda *_: b"\x1b[2J\xff\r[red]\xc2\x9b\nok")
    assert train().output.endswith("sample:\n\\x1b[2J\\xff\\r[red]\\x9b\nok\n")


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--golden", "text.txt"], "would overwrite"),
        (["--golden", "no/g.json"], "no folder"),
        (["--golden", "x.safetensors", "--out", "x.safetensors"], "would overwrite"),
        (["--out", "text.txt"], "no folder"),
        (["--steps", 0], "steps must be from 1"),
        (["--sample", -1], "--sample"),
        (["--lr", "fast"], "lr"),
        (["--context", 1000], "too short"),
    ],
)
def test_bad_arguments_are_refused_before_training(args, cause):
    assert_refused(train(*args), cause)


def test_an_empty_or_missing_text_is_refused(folder):
    assert_refused(train(text="none.txt"), "cannot read the text none.txt")
    (folder / "text.txt").write_bytes(b"")
    assert_refused(train(), "empty")


@pytest.mark.parametrize(
    ("fault", "status"), [(KeyboardInterrupt(), 130), (OSError(28, "No space left"), 2)]
)
def test_ctrl_c_or_a_full_disk_leaves_the_old_golden(folder, monkeypatch, fault, status):
    def fail(_):
        raise fault

    before = {path: path.read_bytes() for path in folder.iterdir()}
    monkeypatch.setattr(os, "fsync", fail)
    assert train("--seed=9", "--golden=g.json").exit_code == status
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_file_that_is_no_golden_is_not_replaced(folder):
    (folder / "notes.txt").write_text("keep me")
    assert_refused(train("--golden", "notes.txt"), "it exists and is no golden")
    assert (folder / "notes.txt").read_text() == "keep me"
    (folder / "g.json").write_text((folder / "g.json").read_text()[:200], encoding="utf-16")
    assert train("--golden", "g.json").exit_code == 0
