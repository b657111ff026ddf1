"""`verify --steps A:B`, and the stretches that cover a run."""

import json
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import pytest

from exactgrad.checkpoints.format import checkpoint_bytes, read_checkpoint
from exactgrad.checkpoints.step_ranges import StepRange, covering_segments
from exactgrad.goldens import record as recording
from exactgrad.goldens.format import read_golden
from exactgrad.goldens.runs import TrainingRun
from exactgrad.recipes.training import TextTraining, Training
from support.goldens import TEXT, TINY, assert_refused, exactgrad, good_value, plant_fault
from support.resumable import SAVING, flip, saved, train, verify

NORM = "model.norm.weight"


@pytest.fixture
def short():
    train(*SAVING)


@pytest.fixture
def strided(monkeypatch):
    """Entries at 1, 10, 20 and 22; checkpoints at 4, 8, 12, 16, 20 and 22."""
    monkeypatch.setattr(recording, "MAX_STRIDES", 3)
    train(*SAVING, "--steps=22", "--checkpoint-every=4")


def result_of(steps, *args, status=0):
    result = verify(f"--steps={steps}", "--json", *args)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)["results"][0]


def forge(step):
    """Change a weight, and mend every digest in the file."""
    snapshot = read_checkpoint(saved(step))
    state = {**snapshot.state, NORM: -snapshot.state[NORM]}
    saved(step).write_bytes(checkpoint_bytes(replace(snapshot, state=state)))


def test_only_the_steps_asked_for_are_computed(short, monkeypatch):
    batches, sound = [], Training.batch
    monkeypatch.setattr(Training, "batch", lambda self, n: batches.append(n) or sound(self, n))
    for steps, first, last in [
        ("2:4", 3, 4),
        ("3:5", 3, 5),
        (":1", 1, 1),
        ("4:", 5, 6),
        ("1:2", 1, 2),
    ]:
        batches.clear()
        result = result_of(steps)
        assert (result["stretch"]["first_step"], result["stretch"]["last_step"]) == (first, last)
        assert batches == list(range(first - 1, last))
        assert result["digest"] == read_golden("run.json").entries[last - 1].digest


def test_a_changed_checkpoint_is_caught_before_anything_is_replayed(short):
    forge(2)
    result = result_of("2:4", status=1)
    assert [tensor["name"] for tensor in result["difference"]["tensors"]] == [NORM]
    assert (result["computed_by"], result["stretch"]["checkpoint_confirmed_at"]) == ([], None)
    flip(saved(4), -1)
    assert_refused(verify("--steps=4:6"), "its tensors contradict its digest")


def test_between_strides_the_next_entry_vouches_for_the_checkpoint(strided):
    stretch = result_of("12:13")["stretch"]
    assert (stretch["last_step"], stretch["checkpoint_confirmed_at"]) == (20, 20)
    forge(16)
    result = verify("--steps=16:17")
    assert result.exit_code == 1
    assert "the checkpoint is not checked" in result.output
    assert "agrees with the golden at" not in result.output


def test_the_covering_stretches_miss_no_step_and_no_forgery(strided):
    golden, steps = read_golden("run.json"), [4, 8, 12, 16, 20, 22]
    stretches = covering_segments(golden, steps, StepRange(0, 22))
    assert stretches == [(0, 10), (8, 20), (20, 22)]
    assert covering_segments(golden, [21], StepRange(0, 22)) == [(0, 22)]
    for kept in combinations(steps, 3):
        for start, end in [(0, 1), (0, 10), (0, 20), (4, 20), (12, 22)]:
            parts = covering_segments(golden, kept, StepRange(start, end))
            assert {step for part in parts for step in range(*part)} == set(range(start, end))

    def failing():
        return [part for part in stretches if verify("--steps={}:{}".format(*part)).exit_code]

    assert failing() == []
    forge(8)
    forge(20)
    assert failing() == stretches[1:]


@pytest.mark.parametrize("step", [3, 4])
def test_a_faulty_kernel_is_traced_to_its_node(short, monkeypatch, step):
    run = TrainingRun(lambda: TextTraining(replace(TINY, steps=6), TEXT))
    plant_fault(monkeypatch, "matmul", good_value(run, step, "matmul_nt", "up_proj"))
    difference = result_of("2:6", status=1)["difference"]
    assert (difference["step"], difference["node"]["op"]) == (step, "matmul_nt")
    assert "the fault is in numpy" in difference["notes"][-1]
    assert result_of("4:6")["status"] == "same"


def test_a_script_that_outlasts_its_golden_differs_at_the_last_stretch():
    assert exactgrad("record", "script.py", "--golden=s.json").exit_code == 0
    golden = json.loads(Path("s.json").read_text())
    del golden["results"][-1]
    Path("s.json").write_text(json.dumps(golden | {"steps": golden["steps"] - 1}))
    result = exactgrad("verify", "s.json", "--script=script.py", "--steps=0:")
    assert (result.exit_code, "the run goes on" in result.output) == (1, True)


def test_what_cannot_be_checked_is_refused(short):
    train("--checkpoint-every=2", "--checkpoints=other", "--seed=1")
    for args, cause in [
        (["--steps=4"], "must be A:B"),
        (["--steps=4:4"], "is empty"),
        (["--steps=2:7"], "the golden has 6 steps"),
        (["--steps=2:4", "--checkpoints=none"], "there is no checkpoint in none"),
        (["--steps=2:4", "--checkpoints=other"], "it has seed 1, not 0"),
        (["--steps=2:4", "--dump=d", "--dump-step=2"], "only steps 3 to 4"),
        (["--steps=2:4", f"--dump={saved(6)}"], "that name is for the checkpoints"),
        (["--steps=2:4", "g.json"], "exactly one golden"),
    ]:
        assert_refused(verify(*args), cause)
    assert_refused(exactgrad("verify", "mlp-affine", "--steps=2:4"), "only a run of")
