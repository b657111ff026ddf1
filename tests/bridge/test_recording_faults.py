"""A fault that is planted in a backend is traced to its step, phase, module and operation."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from support.goldens import exactgrad, plant_fault
from support.spots import spoil

SCRIPT = """\
import sys
import torch
from torch import nn

model = nn.Sequential(nn.Linear(3, 4), nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 2)))
optimizer = torch.optim.Adam(model.parameters(), foreach="foreach" in sys.argv)
for _ in range(12):
    loss = model(torch.randn(5, 3)).square().mean()
    optimizer.zero_grad(set_to_none=False)
    loss.backward()
    logged = loss * 2
    optimizer.step()
"""
RUN = ["run.json", "--script", "script.py", "--backend", "numpy"]


@pytest.mark.parametrize("step", [1, 2, 12])
@pytest.mark.parametrize(
    ("kernel", "phase", "module", "op"),
    [
        ("map", "forward", "1.1", "addmm"),
        ("matmul", "backward", "1.1", "mm"),
        ("map", "optimizer", "1.1.weight", "sqrt"),
        ("map", "optimizer", "0.weight", "_foreach_sqrt"),
    ],
)
def test_a_fault_is_traced(tmp_path, monkeypatch, step, kernel, phase, module, op):
    monkeypatch.chdir(tmp_path)
    Path("script.py").write_text(SCRIPT)
    form = "foreach" if "foreach" in op else "plain"
    assert (
        exactgrad("record", "--torch", "script.py", "--golden=run.json", "--", form).exit_code == 0
    )
    assert exactgrad("verify", *RUN, "--dump", "good", "--dump-step", step).exit_code == 0
    nodes = sorted(load_file("good").items(), reverse=True)
    name, good = next(node for node in nodes if f"/{phase}/{module}/{op}" in node[0])
    right, wrong = plant_fault(monkeypatch, kernel, good)

    result = exactgrad("verify", *RUN, "--json", "--dump", "bad")

    assert result.exit_code == 1, result.output
    difference = json.loads(result.stdout)["results"][0]["difference"]
    node, element = difference["node"], difference["node"]["element"]
    assert (difference["step"], node["phase"], node["module"], node["op"]) == (
        step,
        phase,
        module,
        op,
    )
    assert (element["expected"], element["actual"]) == (f"{right:08X}", f"{wrong:08X}")
    assert difference["notes"][-1].endswith("the fault is in numpy")
    assert load_file("bad")[name].view(np.uint32).flat[-1] == wrong


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [("matmul", {"op": "addmm", "phase": "forward", "module": "0"}), ("argmax", {"op": "argmax"})],
)
def test_a_spot_check_names_the_operation(tmp_path, monkeypatch, kernel, expected):
    monkeypatch.chdir(tmp_path)
    Path("script.py").write_text(SCRIPT.replace("loss * 2", "torch.ones(4).argmax()"))
    spoil(monkeypatch, kernel)
    record = ["record", "--torch", "script.py", "--golden=run.json", "--backend=numpy"]
    assert exactgrad(*record).exit_code == 0

    result = exactgrad("verify", *RUN, "--spot-check", 1, "--json")

    assert result.exit_code == 1, result.output
    first = json.loads(result.stdout)["results"][0]["spot_check"]["mismatches"][0]
    assert first.items() >= expected.items()
