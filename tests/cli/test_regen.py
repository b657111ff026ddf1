"""`regen`, and `verify` with no file, on a bundle of two tiny goldens."""

import json
from dataclasses import replace

import pytest

from exactgrad.goldens import bundled
from exactgrad.recipes import BUNDLED, Bundled
from exactgrad.recipes.training import TRAIN
from support.goldens import RUN, TINY, assert_refused, exactgrad, good_value, plant_fault


def tiny(name, tier, **changes):
    return Bundled(name, tier, TRAIN, replace(TINY, steps=1, **changes), data={"text": "text.txt"})


@pytest.fixture(autouse=True)
def bundle(folder, monkeypatch):
    (folder / "g.json").unlink()
    monkeypatch.setattr(bundled, "folder", lambda: folder)
    original = dict(BUNDLED)
    BUNDLED.clear()
    BUNDLED.update(little=tiny("little", "small"), middle=tiny("middle", "medium", seed=1))
    yield
    BUNDLED.clear()
    BUNDLED.update(original)


def statuses(*args):
    result = exactgrad(*args, "--json")
    return result.exit_code, [entry["status"] for entry in json.loads(result.stdout)["results"]]


def test_regen_writes_what_is_missing_and_then_changes_nothing(folder):
    assert_refused(exactgrad("verify"), "little.json")
    assert statuses("regen", "--check") == (1, ["stale", "stale"])
    assert not list(folder.glob("*.json"))
    assert statuses("regen") == (0, ["written", "written"])
    assert statuses("regen") == (0, ["unchanged", "unchanged"])
    assert statuses("verify", "--backend=reference") == (0, ["same", "skipped"])
    assert statuses("verify", "middle", "--backend=reference") == (0, ["same"])
    output = exactgrad("verify", "--backend=all").output
    assert "numpy: 2 same (tiers: small, medium)" in output
    assert "reference: 1 same, 1 skipped (tiers: small)" in output


def test_regen_shows_what_changes(folder):
    exactgrad("regen", "middle")
    before = (folder / "middle.json").read_bytes()
    BUNDLED["middle"] = tiny("middle", "medium", seed=2)
    result = exactgrad("regen", "middle.json", "--check")
    assert result.exit_code == 1
    for part in ["setting seed: 1 -> 2", "first difference: step 1", "loss: the golden has"]:
        assert part in result.output
    assert (folder / "middle.json").read_bytes() == before


def test_regen_refuses_when_a_backend_disagrees(folder, monkeypatch):
    (folder / "little.json").write_text("old")
    plant_fault(monkeypatch, "matmul", good_value(RUN, 1, "matmul_nt", "up_proj"))
    result = exactgrad("regen", "little")
    assert result.exit_code == 1
    assert "numpy disagrees with reference" in result.output
    assert (folder / "little.json").read_text() == "old"


def test_an_orphan_fails_and_is_kept(folder):
    (folder / "left-over.json").write_text("{}")
    result = exactgrad("regen")
    assert result.exit_code == 1
    assert "orphaned   left-over.json" in result.output
    assert_refused(exactgrad("verify"), "left-over.json is orphaned")


def test_an_unknown_name_is_refused():
    assert_refused(exactgrad("regen", "large"), "choose from little, middle")
