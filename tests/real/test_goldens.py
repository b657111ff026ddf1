"""The large tier, on the real checkpoints."""

import json

import pytest

from exactgrad.goldens import bundled
from exactgrad.recipes import LARGE
from support.goldens import exactgrad

# The same losses, computed in binary64.
LOSSES = {"smollm2-score": 5.7960416256, "distilgpt2-score": 6.3454544407}
PAIRS = [*((name, "native") for name in LARGE), ("smollm2-score", "numpy")]


@pytest.mark.parametrize(("name", "backend"), PAIRS, indirect=["backend"])
def test_golden(name, backend):
    result = exactgrad("verify", name, "--model", LARGE[name].model, "--backend", backend, "--json")
    assert result.exit_code == 0, result.output
    (found,) = json.loads(result.stdout)["results"]
    assert (found["status"], found["computed_by"]) == ("same", [backend])
    if name in LOSSES:
        assert found["loss"] == pytest.approx(LOSSES[name], abs=1e-5)


@pytest.mark.parametrize("name", LARGE)
def test_version_2_gives_the_same_results(name, tmp_path):
    golden = json.loads(bundled.path_of(name).read_bytes())
    assert golden["numerics_version"] == 1
    (path := tmp_path / "golden.json").write_text(json.dumps(golden | {"numerics_version": 2}))
    result = exactgrad("verify", str(path), "--model", LARGE[name].model)
    assert result.exit_code == 0, result.output


def test_text_goes_through_the_real_tokenizer():
    model = LARGE["smollm2-generate"].model
    result = exactgrad("generate", model, "The quick brown fox", "-n5")
    assert result.stdout == "The quick brown fox jumps over the lazy dog\n"
