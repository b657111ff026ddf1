"""The part of tests/release that needs PyTorch."""

from release.stored import change_digest, enter_copy, read, run
from release.surface import name_breaks, section

VERIFY = "verify torch-script.json --script fit_torch.py"


def test_every_documented_name_takes_what_it_took():
    lines = section("names that need PyTorch")
    assert lines
    assert {line: breaks for line in lines if (breaks := name_breaks(line))} == {}


def test_a_scripts_golden_verifies(tmp_path, monkeypatch):
    enter_copy(tmp_path, monkeypatch)
    (result,) = run(VERIFY)["results"]
    digest = read("torch-script.json")["results"][-1]["digest"]
    assert (result["status"], result["digest"]) == ("same", digest)


def test_a_changed_golden_differs(tmp_path, monkeypatch):
    enter_copy(tmp_path, monkeypatch)
    step = change_digest("torch-script.json")
    (result,) = run(VERIFY, status=1)["results"]
    assert result["difference"]["step"] == step
