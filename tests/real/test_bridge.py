"""SmolLM2 as `from_pretrained` loads it, in bfloat16, records and then verifies elsewhere."""

import os
import subprocess
import sys

import pytest

from exactgrad.goldens.format import read_golden
from exactgrad.goldens.golden import GRADIENTS
from exactgrad.softfloat import to_float
from support.goldens import exactgrad

SCRIPT = """\
import torch
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M")
ids = torch.tensor([[504, 3575, 282, 4649]])
loss = model(ids, labels=ids).loss
loss.backward()
"""


def test_smollm_records_in_bfloat16_and_verifies_on_numpy_without_vectors(tmp_path):
    script, golden = tmp_path / "script.py", tmp_path / "run.json"
    script.write_text(SCRIPT)
    result = exactgrad("record", "--torch", script, "--golden", golden)
    assert result.exit_code == 0, result.output
    (step,) = read_golden(golden).entries
    assert {pin.dtype for pin in step.pins if pin.kind == GRADIENTS} == {"bfloat16"}
    exec(SCRIPT.removesuffix("loss.backward()\n"), plain := {})
    assert to_float(step.loss) == pytest.approx(plain["loss"].item(), rel=0.02)

    verify = ["verify", golden, "--script", script, "--backend=numpy"]
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "default"}
    subprocess.run([sys.executable, "-m", "exactgrad", *verify], env=environment, check=True)
