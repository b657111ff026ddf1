"""The command on another system trains as the host does, and resumes and verifies its run."""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

from workspace import ROOT, Command, Failure, Workspace

TEXT = ROOT / "golden" / "corpus.txt"
STEPS, HALF = 6, 3


def _files(folder: Path) -> dict[Path, bytes]:
    paths = filter(Path.is_file, folder.rglob("*"))
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def _require_same(expected: Path, found: Path) -> None:
    ours, theirs = _files(expected), _files(found)
    if differing := sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name)):
        raise Failure(f"{found / differing[0]} is not the host's, byte for byte")


def check(space: Workspace, python: Command) -> None:
    def exactgrad(on: Command, *arguments: str | Path) -> Any:
        command = [*on, "-m", "exactgrad", *arguments, "--json"]
        printed = space.run(command, PYTHONPATH=space.path if on is python else str(space.source))
        return json.JSONDecoder().raw_decode(printed, printed.index("{"))[0]

    def train(on: Command, folder: Path, *options: str) -> Any:
        folder.mkdir(exist_ok=True)
        settings = f"--steps={STEPS}", f"--checkpoint-every={HALF}", "--context=16", "--sample=0"
        outputs = "--golden", folder / "run.json", "--out", folder / "model"
        return exactgrad(on, "train", TEXT, *settings, *outputs, *options)

    host = [sys.executable]
    hosts, guests, resumed = (space.folder / name for name in ("host", "guest é", "resumed"))
    train(host, hosts)
    train(python, guests)
    _require_same(hosts, guests)

    # What a run that was killed during its last save leaves.
    unsaved = shutil.ignore_patterns("run.json", "model", f"step-*{STEPS}.safetensors")
    shutil.copytree(hosts, resumed, ignore=unsaved)
    if (step := train(python, resumed, "--resume", "--backend=numpy")["resumed_after"]) != HALF:
        raise Failure(f"the run resumed after step {step}, not {HALF}")
    _require_same(hosts, resumed)

    # No shell expands the `*`: the command does so for `verify`, and for no other.
    for options in [], [f"--steps={HALF}:"]:
        exactgrad(python, "verify", hosts / "r*.json", "--data", TEXT, *options)
    if exactgrad(python, "generate", guests / "model", "*", "-n1")["prompt_ids"] != [ord("*")]:
        raise Failure("the prompt * was expanded")
    space.passed.append("train, resume, verify")
