"""The checkpoint's format. The stored one is version 1, and must never be written again."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
from safetensors import safe_open

from exactgrad import use_numerics
from exactgrad.checkpoints import format as snapshots
from exactgrad.checkpoints.format import DamagedCheckpointError, checkpoint_bytes, parse_checkpoint
from exactgrad.errors import FileError
from exactgrad.goldens.chain import digest_of
from support.goldens import exactgrad
from support.resumable import contents, saved, verify

STORED = Path(__file__).parents[1] / "data" / "checkpoint-v1"
DATA = (STORED / saved(2)).read_bytes()
GOLDEN = json.loads((STORED / "run.json").read_text())


def test_the_stored_checkpoint_is_verified_resumed_and_written_alike(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    assert verify("--steps=2:3").exit_code == 0
    options = [f"--{key.replace('_', '-')}={value}" for key, value in GOLDEN["settings"].items()]
    command = ["train", "text.txt", *options, "--sample=0", "--backend=numpy"]
    Path("run.json").unlink()
    assert "after step 2" in exactgrad(*command, "--golden=run.json", "--resume").output
    assert Path("run.json").read_bytes() == (STORED / "run.json").read_bytes()
    with use_numerics(1):
        exactgrad(*command, "--checkpoints=new", "--checkpoint-every=2")
    assert contents(STORED / "run.checkpoints").items() < contents("new").items()


def test_safetensors_reads_it_and_the_manuals_recipe_gives_the_goldens_digest():
    with safe_open(STORED / saved(2), "numpy") as file:
        description = json.loads(file.metadata()["exactgrad"])
        digests = [digest_of(file.get_tensor(name)) for name in sorted(file.keys())]
    state = hashlib.sha256(bytes.fromhex("".join(digests))).hexdigest()
    parts = [*(description[key] for key in ("previous", "loss", "outputs", "gradients")), state]
    chain = hashlib.sha256(bytes.fromhex("".join(parts))).hexdigest()
    assert chain == GOLDEN["results"][1]["digest"]


def test_a_flipped_bit_or_a_cut_anywhere_is_damage():
    for at in [*range(9), *range(9, len(DATA), 53)]:
        for data in (DATA[:at], DATA[:at] + bytes([DATA[at] ^ 1]) + DATA[at + 1 :]):
            with pytest.raises(DamagedCheckpointError):
                parse_checkpoint(data, "x")


def test_a_newer_version_is_refused_rather_than_taken_for_damage(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(snapshots, "CHECKPOINT", snapshots.CHECKPOINT._replace(version=2))
        newer = checkpoint_bytes(parse_checkpoint(DATA, "x"))
    with pytest.raises(FileError, match="from a newer exactgrad") as caught:
        parse_checkpoint(newer, "x")
    assert not isinstance(caught.value, DamagedCheckpointError)
