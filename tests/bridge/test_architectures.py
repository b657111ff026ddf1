"""Today's models and ways to train record unedited, and verify on other vectors and backends."""

import json
import os
import subprocess
import sys
from pathlib import Path

from exactgrad.goldens.format import read_golden
from exactgrad.goldens.golden import GRADIENTS

SCRIPT = Path(__file__).parent / "scripts" / "architectures.py"


def command(*args, **environment):
    done = subprocess.run(
        [sys.executable, "-m", "exactgrad", *map(str, args)],
        env=os.environ | {"OMP_WAIT_POLICY": "passive"} | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_architectures_record_and_verify_elsewhere(tmp_path):
    golden = tmp_path / "run.json"
    printed = command("record", "--torch", SCRIPT, "--golden", golden, "--backend=native")
    steps = [x.split() for x in printed.splitlines() if x.startswith(("architecture ", "way "))]
    trained = {"float32": set(), "bfloat16": set()}
    for (kind, name, dtype), entry in zip(steps, read_golden(golden).entries, strict=True):
        dtype = dtype.removeprefix("torch.")
        if kind == "architecture":
            assert dtype in {pin.dtype for pin in entry.pins if pin.kind == GRADIENTS}, name
            trained[dtype].add(name)
    assert trained["float32"] == trained["bfloat16"]
    assert len(trained["bfloat16"]) >= 25

    for backend in ("native", "numpy"):
        options = ["--script", SCRIPT, "--backend", backend, "--json"]
        report = json.loads(command("verify", golden, *options, ATEN_CPU_CAPABILITY="default"))
        assert [(x["backend"], x["status"]) for x in report["results"]] == [(backend, "same")]
