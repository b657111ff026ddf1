"""Streams that fail, outputs that would replace other files, and inputs that are too large."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import click
import pytest

import exactgrad as eg
from exactgrad.errors import FileError, MissingDependencyError
from exactgrad.io.packages import importing
from support.goldens import TINY_OPTIONS, assert_refused, exactgrad
from support.tiny_models import tiny_model

TRAIN = ["train", "text.txt", *TINY_OPTIONS, "--sample=2", "--backend=numpy"]
VERIFY = ["verify", "g.json", "--data", "text.txt", "--backend=numpy"]


@contextmanager
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    try:
        yield writer
    finally:
        os.close(writer)


def status_of(*args, **streams):
    return subprocess.run([sys.executable, "-m", "exactgrad", *args], **streams).returncode


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("args", [VERIFY, ["verify", "--json", "--bogus"], ["--help"]], ids=str)
def test_a_full_disk_under_both_streams_is_no_verdict(args):
    with open("/dev/full", "wb") as full:
        assert status_of(*args, stdout=full, stderr=full) == 2


@pytest.mark.skipif(os.name != "posix", reason="closes descriptors")
def test_closed_streams_are_no_verdict():
    with closed_pipe() as pipe:
        assert status_of("--version", stdout=pipe) == 2
    assert status_of("verify", "--bogus", preexec_fn=lambda: os.closerange(1, 3)) == 2
    assert status_of(*VERIFY, preexec_fn=lambda: os.closerange(1, 3)) == 0


def test_training_into_a_closed_pipe_is_saved():
    with closed_pipe() as pipe:
        assert status_of(*TRAIN, "--golden=new.json", "--out=model", stdout=pipe) == 2
    assert Path("new.json").read_bytes() == Path("g.json").read_bytes()
    assert eg.models.load("model").config.hidden_size == 4


@pytest.mark.parametrize(
    "args",
    [
        ["generate", "model", "a", "-n", "3", "--backend=numpy", "--golden"],
        ["score", "model", "--text", "abc", "--backend=numpy", "--golden"],
        ["record", "script.py", "--backend=numpy", "--golden"],
        ["prove", "neg", "--backend=numpy", "--out"],
        [*VERIFY, "--spot-check", "1", "--dump-step", "1", "--dump"],
        ["reveal", "numpy.sum", "-n", "4", "--dot"],
        ["explain", "add", "--html"],
    ],
    ids=lambda args: args[0],
)
def test_an_output_is_saved_though_nothing_prints_and_replaces_only_its_kind(args, monkeypatch):
    def fail(*args, **settings):
        raise BrokenPipeError

    eg.models.save(tiny_model(), "model")
    with monkeypatch.context() as patch:
        patch.setattr(click, "echo", fail)
        Path("made").touch()
        assert exactgrad(*args, "made").exit_code == 2
    assert Path("made").stat().st_size > 100
    assert exactgrad(*args, "made").exit_code == 0
    notes = 'Look for "format": "exactgrad-golden", or "format": "exactgrad-certificate".'
    Path("notes").write_text(notes)
    assert_refused(exactgrad(*args, "notes"), "it exists and is no")
    assert Path("notes").read_text() == notes


def test_a_dump_replaces_neither_a_golden_nor_a_model():
    Path("other.json").write_bytes(Path("g.json").read_bytes())
    eg.models.save(tiny_model(), "model.safetensors")
    for name in ("other.json", "model.safetensors"):
        assert_refused(exactgrad(*VERIFY, "--dump-step=1", "--dump", name), "is no dump")


def test_a_model_replaces_only_one_that_exactgrad_saved():
    exactgrad(*VERIFY, "--dump-step=1", "--dump=dump.safetensors")
    assert_refused(exactgrad(*TRAIN, "--out=dump.safetensors"), "is no saved model")
    os.rename("dump.safetensors", "model.safetensors")
    assert_refused(exactgrad(*TRAIN, "--out=."), "is no saved model")
    os.remove("model.safetensors")
    for out in ("model.safetensors", "model") * 2:
        assert exactgrad(*TRAIN, "--out", out).exit_code == 0
    Path("model/config.json").write_text('{"transformers_version": "4.0"}')
    assert_refused(exactgrad(*TRAIN, "--out=model"), "transformers saved")


def test_an_output_that_fails_does_not_cost_the_others(monkeypatch):
    def fail(golden, path):
        raise FileError("the disk is full")

    monkeypatch.setattr("exactgrad.train.write_golden", fail)
    result = exactgrad(*TRAIN, "--golden=new.json", "--out=model")
    assert (result.exit_code, result.stderr) == (2, "error: the disk is full; wrote model\n")
    assert eg.models.load("model").config.hidden_size == 4


@pytest.mark.parametrize(
    "args",
    [
        ["verify", "huge"],
        ["verify", "g.json", "--data", "huge"],
        ["train", "huge"],
        ["score", "model", "--file", "huge"],
        ["record", "huge", "--golden", "new.json"],
        ["record", "script.py", "--data", "huge", "--golden", "new.json"],
        ["prove", "--show", "huge"],
        ["diff", "huge", "g.json"],
    ],
    ids=" ".join,
)
def test_an_oversized_input_is_refused_by_its_size(args):
    eg.models.save(tiny_model(), "model")
    with open("huge", "wb") as file:
        file.write(b"{")
        file.truncate(1 << 36)
    result = exactgrad(*args)
    os.remove("huge")
    assert_refused(result, "over the limit")


@pytest.mark.parametrize(
    "fault", ["import absent_dependency", "raise OSError('absent_dependency.so')"]
)
def test_a_broken_package_is_not_called_missing(fault, folder, monkeypatch):
    Path("tokenizers.py").write_text(fault)
    eg.models.save(tiny_model(), "model")
    Path("model/tokenizer.json").write_text("{}")
    monkeypatch.delitem(sys.modules, "tokenizers")
    monkeypatch.syspath_prepend(folder)
    result = exactgrad("score", "model", "--text", "abc")
    assert_refused(result, "tokenizers is installed, but importing it fails")
    assert "absent_dependency" in result.output


def test_a_missing_package_gets_the_advice():
    with pytest.raises(MissingDependencyError, match=r"^get it$"), importing("no", advice="get it"):
        __import__("no")
