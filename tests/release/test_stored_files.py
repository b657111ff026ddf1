"""What the release stored still opens and verifies, and fails once it is changed."""

import hashlib
import shutil
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest

import exactgrad as eg
from release.stored import STORED, change_digest, enter_copy, flip_bit, read, run

# Each golden, and what `verify` needs beside it.
GOLDENS = {
    "train.json": "--data text.txt",
    "ssm.json": "--data text.txt",
    "micro-batches.json": "--data text.txt",
    "pairwise.json": "--data text.txt",
    "finetune.json": "--data text.txt --model gpt2",
    "score.json": "--model gpt2",
    "score-labels.json": "--model llama",
    "score-long.json": "--model llama --data long.jsonl",
    "generate.json": "--model gpt2",
    "greedy.json": "--model ssm.safetensors",
    "script.json": "--script fit.py --data text.txt",
    "long-script.json": "--script fit.py --data text.txt",
}
SMALL = "--width 4 --layers 1 --heads 2 --kv-heads 1 --hidden 3 --context 4 --batch 1"
# Each run that has checkpoints: its options, the step of its first checkpoint, and its last step.
RUNS = {
    "train": (SMALL, 2, 4),
    "long": (SMALL, 995, 1005),
    "finetune": ("--from gpt2 --batch 1 --context 4", 1, 2),
}


def digests(name):
    lines = (STORED / name).read_text("utf-8").splitlines()
    return {path: digest for digest, path in map(str.split, lines)}


BUNDLED, LOGITS = digests("bundled.sha256"), digests("logits.txt")


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    enter_copy(tmp_path, monkeypatch)


def checkpoint(name, step):
    return Path(f"{name}.checkpoints/step-{step:08}.safetensors")


def test_no_bundled_file_has_changed():
    folder = files("exactgrad_golden")
    assert len(BUNDLED) == 38
    assert {n: hashlib.sha256((folder / n).read_bytes()).hexdigest() for n in BUNDLED} == BUNDLED


@pytest.mark.parametrize("name", [n for n in BUNDLED if n.endswith(".json") and "/" not in n])
def test_a_copy_of_a_bundled_golden_verifies(name):
    for file in (name, "corpus.txt"):
        Path(file).write_bytes((files("exactgrad_golden") / file).read_bytes())
    assert [result["status"] for result in run(f"verify ./{name}")["results"]] == ["same"]


@pytest.mark.parametrize("name", GOLDENS)
def test_a_golden_verifies(name):
    (result,) = run(f"verify {name} {GOLDENS[name]}")["results"]
    assert (result["status"], result["digest"]) == ("same", read(name)["results"][-1]["digest"])


@pytest.mark.parametrize("name", GOLDENS)
def test_a_changed_golden_differs(name):
    shutil.copy(name, "unchanged.json")
    step = change_digest(name, entry=1 if name == "long-script.json" else -1)
    (result,) = run(f"verify {name} {GOLDENS[name]}", status=1)["results"]
    assert result["difference"]["step"] == step
    run(f"diff unchanged.json {name}", status=1)


@pytest.mark.parametrize(
    ("name", "changed"),
    [
        ("train.json", "text.txt"),
        ("script.json", "text.txt"),
        ("finetune.json", "gpt2/model.safetensors"),
        ("score.json", "gpt2/model.safetensors"),
        ("greedy.json", "ssm.safetensors"),
    ],
)
def test_a_changed_input_is_refused(name, changed):
    flip_bit(changed)
    assert Path(changed).name in run(f"verify {name} {GOLDENS[name]}", status=2)["error"]


def test_the_fixture_checks_its_goldens():
    def summary():
        command = [sys.executable, "-m", "pytest", "-q", "pinned.py"]
        return subprocess.run(command, capture_output=True, text=True).stdout

    assert "2 passed" in summary()
    change_digest("goldens/pinned/test_gradients[plain].json")
    report = summary()
    assert "1 failed, 1 passed" in report
    assert "the bits differ" in report


def verify_from_checkpoint(name, status):
    _, first, last = RUNS[name]
    inputs = GOLDENS.get(f"{name}.json", "--data text.txt")
    return run(f"verify {name}.json {inputs} --steps {first}:{last}", status)


@pytest.mark.parametrize("name", RUNS)
def test_a_step_range_verifies_from_a_checkpoint(name):
    _, first, last = RUNS[name]
    (result,) = verify_from_checkpoint(name, status=0)["results"]
    assert (result["stretch"]["first_step"], result["stretch"]["last_step"]) == (first + 1, last)
    change_digest(f"{name}.json")
    verify_from_checkpoint(name, status=1)


@pytest.mark.parametrize("name", RUNS)
def test_a_changed_checkpoint_is_refused(name):
    path = checkpoint(name, RUNS[name][1])
    flip_bit(path)
    assert path.name in verify_from_checkpoint(name, status=2)["error"]


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_to_the_same_bytes(name):
    options, first, last = RUNS[name]
    Path(f"{name}.json").unlink()
    checkpoint(name, last).unlink()
    report = run(
        f"train text.txt {options} --steps {last} --sample 0 --golden {name}.json "
        f"--checkpoint-every {first} --resume"
    )
    assert report["resumed_after"] == first
    for path in (f"{name}.json", checkpoint(name, last)):
        assert Path(path).read_bytes() == (STORED / path).read_bytes()


def logits_digest(name):
    logits = eg.models.load(name)([5, 6, 7])
    return hashlib.sha256(logits.bits().astype("<u4").tobytes()).hexdigest()


@pytest.mark.parametrize("name", LOGITS)
def test_a_saved_model_gives_the_same_logits(name):
    assert logits_digest(name) == LOGITS[name]
    weights = Path(name, "model.safetensors") if Path(name).is_dir() else Path(name)
    content = weights.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    weights.write_bytes(content[:start] + content[start + 4 :] + content[start : start + 4])
    assert logits_digest(name) != LOGITS[name]


def test_a_dump_is_written_again_with_the_same_bytes_and_opens():
    run("verify ssm.json --data text.txt --dump again.safetensors --dump-step 2")
    assert Path("again.safetensors").read_bytes() == Path("dump.safetensors").read_bytes()
    run("diff dump.safetensors again.safetensors")
    flip_bit("dump.safetensors")
    run("diff dump.safetensors again.safetensors", status=1)


@pytest.mark.parametrize(("name", "status"), [("certificate.json", 0), ("unfinished.json", 2)])
def test_a_certificate_opens_whole(name, status):
    stored, shown = read(name), run(f"prove --show {name}", status)
    for operation in (*stored["operations"], *shown["operations"]):
        del operation["method"]  # prose
        operation.pop("pieces", None)  # not shown, but the digests cover them
    assert {key: shown[key] for key in stored} == stored


@pytest.mark.parametrize("name", ["certificate.json", "unfinished.json"])
def test_a_changed_certificate_is_refused(name):
    piece = next(iter(read(name)["operations"][0]["pieces"].values()))
    changed = f"{piece[:-1]}{int(piece[-1], 16) ^ 1:x}"
    Path(name).write_bytes(Path(name).read_bytes().replace(piece.encode(), changed.encode()))
    assert name in run(f"prove --show {name}", status=2)["error"]


def test_a_certificates_request_has_the_same_digest():
    run("prove neg maximum --backend numpy --out again.json")
    assert read("again.json")["digest"] == read("certificate.json")["digest"]
