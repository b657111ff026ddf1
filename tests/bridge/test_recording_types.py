"""Goldens, mismatches and dumps keep each tensor's own type, and count ULP in it."""

import hashlib
import json
import struct
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from support.goldens import assert_refused, exactgrad

SCRIPT = """\
import torch
dtype = torch.{dtype}
model = torch.nn.Identity()
model.register_buffer("seen", torch.ones(70, dtype=dtype))
w = torch.tensor([1.0, 2.0], dtype=dtype, requires_grad=True)
seed = torch.tensor([0.5, 1.0], dtype=dtype)
optimizer = torch.optim.SGD([w], lr=0.5, momentum=0.5)
{edit}
(model(w) * seed).sum().backward()
optimizer.step()
"""
VERIFY = ["verify", "run.json", "--script=script.py", "--backend=numpy"]
each_type = pytest.mark.parametrize(
    ("dtype", "half", "one"), [("bfloat16", 0x3F00, 0x3F80), ("float16", 0x3800, 0x3C00)]
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(dtype, edit=""):
    Path("script.py").write_text(SCRIPT.format(dtype=dtype, edit=edit))


def record(dtype):
    write(dtype)
    result = exactgrad("record", "--torch", "script.py", "--golden=run.json", "--backend=numpy")
    assert result.exit_code == 0, result.output
    return json.loads(Path("run.json").read_text())


@each_type
def test_a_golden_names_the_type_and_holds_its_bits(dtype, half, one):
    golden = record(dtype)
    assert golden["format_version"] == 2
    step = golden["results"][0]
    assert step["gradients"] == [
        {
            "name": "leaf0",
            "shape": [2],
            "dtype": dtype,
            "digest": hashlib.sha256(
                dtype.encode() + struct.pack("<2Q2H", 1, 2, half, one)
            ).hexdigest(),
            "values": f"{half:04X} {one:04X}",
        }
    ]
    assert {pin["name"]: pin["dtype"] for pin in step["outputs"] + step["state"]} == dict.fromkeys(
        ["loss", "Identity", "seen", "leaf0", "leaf0/momentum_buffer"], dtype
    )
    assert exactgrad(*VERIFY).exit_code == 0


@each_type
def test_a_mismatch_and_a_diff_of_dumps_count_the_types_own_ulp(dtype, half, one):
    record(dtype)
    assert exactgrad(*VERIFY, "--dump=good.safetensors", "--dump-step=1").exit_code == 0
    write(dtype, "seed.view(torch.int16)[1] += 3")
    result = exactgrad(*VERIFY, "--dump=bad.safetensors")
    assert result.exit_code == 1
    assert f"at [1] the golden has {one:04X} ({dtype} 1.0), this run {one + 3:04X}" in result.output
    assert "3 ULP apart; 1 of 2 differ" in result.output

    dumped = load_file("bad.safetensors")
    assert {x.dtype for x in dumped.values()} == {getattr(torch, dtype)}
    assert dumped["gradients/leaf0"].view(torch.int16).tolist() == [half, one + 3]
    dumps = ["diff", "good.safetensors", "bad.safetensors"]
    assert [exactgrad(*dumps, f"--max-ulp={n}").exit_code for n in (2, 8)] == [1, 0]


@pytest.mark.parametrize("edit", ["model.seen[69] = 2", "optimizer.param_groups[0]['lr'] = 1"])
def test_narrow_state_is_pinned(edit):
    record("bfloat16")
    write("bfloat16", edit)
    result = exactgrad(*VERIFY)
    assert (result.exit_code, "state tensor" in result.output) == (1, True)


def test_the_same_numbers_in_another_type_are_different():
    record("bfloat16")
    write("float16")
    result = exactgrad(*VERIFY)
    assert result.exit_code == 1
    assert "gradient leaf0: it is float16, and bfloat16 in the golden" in result.output


@pytest.mark.parametrize(("dtype", "cause"), [("float16", "contradict"), ("int8", "dtype cannot")])
def test_an_edited_type_is_damage(dtype, cause):
    record("bfloat16")
    Path("run.json").write_text(Path("run.json").read_text().replace("bfloat16", dtype))
    assert_refused(exactgrad(*VERIFY), cause)
