"""`train --checkpoint-every` and `--resume`."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import exactgrad as eg
from exactgrad.checkpoints.folder import CheckpointFolder
from exactgrad.errors import FileError
from exactgrad.goldens import record as recording
from exactgrad.recipes.training import Training
from support.goldens import assert_refused, exactgrad, second_opinion
from support.resumable import SAVING, TRAINING, contents, flip, saved, train
from support.tiny_models import save_tokenizer, tiny_model

HISTORY = Path("run.checkpoints/exactgrad-history.txt")

# Runs the command, and is killed as it syncs a file for the given time, with the file cut short.
DOOMED = """\
import os, signal, stat, sys
from exactgrad_cli.main import main

left = int(sys.argv[1])

def fsync(descriptor):
    global left
    status = os.fstat(descriptor)
    if stat.S_ISREG(status.st_mode) and not (left := left - 1):
        os.ftruncate(descriptor, status.st_size - 9)
        os.kill(os.getpid(), signal.SIGKILL)

os.fsync = fsync
main(sys.argv[2:])
"""


def resume(*args):
    result = train(*SAVING, "--resume", "--json", *args)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def assert_as_if_never_stopped(*args):
    assert train("--golden=plain.json", *args).exit_code == 0
    assert Path("run.json").read_bytes() == Path("plain.json").read_bytes()


def forget(*steps):
    for path in (Path("run.json"), *map(saved, steps)):
        path.unlink()


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_process_killed_again_and_again_ends_with_the_same_bytes():
    # A save syncs the history and then the snapshot. The golden and the model follow the last.
    moments = [(1, []), (2, []), (3, [2]), (2, [2]), (5, [2, 4, 6]), (2, [2, 4, 6])]
    command = [*TRAINING, *SAVING, "--out=m.safetensors"]
    for attempt, (syncs, steps) in enumerate(moments):
        flags = ["--resume"] if attempt else []
        doomed = subprocess.run([sys.executable, "-c", DOOMED, str(syncs), *command, *flags])
        assert doomed.returncode == -signal.SIGKILL
        assert CheckpointFolder("run.checkpoints").steps() == steps
    assert resume("--out=m.safetensors")["damaged_checkpoints"] == []
    assert_as_if_never_stopped("--out=plain.safetensors")
    assert Path("m.safetensors").read_bytes() == Path("plain.safetensors").read_bytes()
    train("--checkpoint-every=2", "--checkpoints=whole")
    assert contents("run.checkpoints") == contents("whole")


def test_another_backend_goes_on_and_saves_the_same_bytes():
    train(*SAVING, "--micro-batches=2")
    whole = contents("run.checkpoints")
    forget(6)
    assert resume("--micro-batches=2", f"--backend={second_opinion()}")["resumed_after"] == 4
    assert contents("run.checkpoints") == whole
    assert_as_if_never_stopped("--micro-batches=2")


def test_a_golden_with_strides_and_the_plot_are_as_if_never_stopped(monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(recording, "MAX_STRIDES", 3)
    train(*SAVING, "--steps=21", "--checkpoint-every=13")
    forget(21)
    assert resume("--steps=21", "--plot=a.svg")["resumed_after"] == 13
    assert_as_if_never_stopped("--steps=21", "--plot=b.svg")
    assert json.loads(Path("run.json").read_text())["stride"] == 10
    assert Path("a.svg").read_bytes() == Path("b.svg").read_bytes()
    assert len({saved(step).stat().st_size for step in (14, 20)}) == 1


def test_fine_tuning_resumes_but_not_from_another_model():
    eg.models.save(tiny_model(vocab_size=258), "base")
    save_tokenizer("base/tokenizer.json")
    tuning = ["train", "text.txt", "--from=base", "--steps=4", "--batch=1", "--micro-batches=2"]
    tuning += ["--sample=0", "--backend=numpy"]
    assert exactgrad(*tuning, "--golden=plain.json", "--out=plain").exit_code == 0
    assert exactgrad(*tuning, "--checkpoint-every=2", "--out=run").exit_code == 0
    saved(4).unlink()
    assert "after step 2" in exactgrad(*tuning, *SAVING, "--resume", "--out=again").output
    assert Path("run.json").read_bytes() == Path("plain.json").read_bytes()
    assert contents("again") == contents("plain")
    check = ["verify", "run.json", "--data=text.txt", "--model=base", "--backend=numpy"]
    assert "steps 3 to 4 of 4" in exactgrad(*check, "--steps=2:").output
    eg.models.save(tiny_model(seed=1, vocab_size=258), "base")
    assert_refused(exactgrad(*tuning, *SAVING, "--resume"), "another model")


def test_another_runs_checkpoints_are_neither_used_nor_touched():
    train(*SAVING)
    before = contents("run.checkpoints")
    assert_refused(train(*SAVING), "already holds checkpoints")
    for change, cause in [
        ("--lr=0.5", 'lr "0.01", not "0.5"'),
        (f"--out={saved(6)}", "that name is for the checkpoints"),
        ("--steps=8", "steps 6, not 8"),
        ("--micro-batches=2", "micro-batches 1, not 2"),
        ("--order=sequential", 'order "runs", not "sequential"'),
    ]:
        assert_refused(train(*SAVING, "--resume", change), cause)
    with CheckpointFolder("run.checkpoints").claimed():
        assert_refused(train(*SAVING, "--resume"), "another run is using")
    Path("text.txt").write_text("quite another text")
    assert_refused(train(*SAVING, "--resume"), "another text")
    assert contents("run.checkpoints") == before


@pytest.mark.parametrize(
    ("spoil", "start", "damaged"),
    [
        (lambda: flip(saved(6), -5), 4, 1),
        (lambda: saved(6).write_bytes(saved(2).read_bytes()), 4, 1),
        (lambda: flip(HISTORY, -5), 4, 1),
        (lambda: [saved(step).write_bytes(b"") for step in (2, 4, 6)], 0, 3),
    ],
)
def test_damage_is_reported_and_mended_from_an_earlier_checkpoint(spoil, start, damaged):
    train(*SAVING)
    whole, golden = contents("run.checkpoints"), Path("run.json").read_bytes()
    forget()
    spoil()
    report = resume()
    assert (report["resumed_after"], len(report["damaged_checkpoints"])) == (start, damaged)
    assert (contents("run.checkpoints"), Path("run.json").read_bytes()) == (whole, golden)


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", " \n\n").rstrip().encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    ],
)
def test_a_history_copied_as_text_reads_like_a_clean_one(respell, monkeypatch):
    train(*SAVING)
    whole, golden = contents("run.checkpoints"), Path("run.json").read_bytes()
    forget(6)
    HISTORY.write_bytes(respell(HISTORY.read_text()))
    intruders, sound = [], Training.batch

    def batch(self, number):
        with suppress(FileError), CheckpointFolder("run.checkpoints").claimed():
            intruders.append(number)
        return sound(self, number)

    monkeypatch.setattr(Training, "batch", batch)
    report = resume()
    assert (report["resumed_after"], report["damaged_checkpoints"], intruders) == (4, [], [])
    assert (contents("run.checkpoints"), Path("run.json").read_bytes()) == (whole, golden)


def test_a_history_that_was_left_behind_is_asked_for():
    train(*SAVING)
    HISTORY.unlink()
    assert_refused(train(*SAVING, "--resume"), "exactgrad-history.txt is missing")


def test_ctrl_c_saves_the_latest_step(monkeypatch):
    sound = Training.batch

    def batch(self, number):
        if number == 3:
            raise KeyboardInterrupt
        return sound(self, number)

    with monkeypatch.context() as patch:
        patch.setattr(Training, "batch", batch)
        result = train(*SAVING)
    assert result.exit_code == 130
    assert "step 3 is saved" in result.stderr
    assert resume()["resumed_after"] == 3
    assert_as_if_never_stopped()


def test_a_full_disk_leaves_the_earlier_checkpoints(monkeypatch):
    def fsync(descriptor):
        if saved(2).exists():
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        result = train(*SAVING)
    assert result.exit_code == 2
    assert "no space left on device; step 2 is saved" in result.stderr
    assert resume()["resumed_after"] == 2
    assert_as_if_never_stopped()


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--checkpoint-every=0"], "--checkpoint-every"),
        (["--checkpoints=here"], "--checkpoint-every or --resume"),
        (["--resume", "--checkpoints=text.txt"], "it is no folder"),
        (["--resume", "--checkpoints=x", "--golden=x"], "cannot also be"),
        (["--micro-batches=0"], "micro_batches must be from 1"),
    ],
)
def test_bad_options_are_refused(args, cause):
    assert_refused(train(*args), cause)
