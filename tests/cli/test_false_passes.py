"""Status 0 never covers something that was asked for and not looked at."""

import json
from pathlib import Path

import numpy as np
import pytest

import exactgrad as eg
from support.goldens import TEXT, assert_refused, exactgrad
from support.tiny_models import tiny_model


@pytest.mark.parametrize(
    "making",
    [
        None,
        ["record", "script.py", "--data", "text.txt"],
        ["score", "model", "--file", "text.txt"],
        ["train", "text.txt", "--from", "model", "--steps=1", "--sample=0"],
    ],
    ids=str,
)
def test_every_data_file_is_checked(making):
    eg.models.save(tiny_model(), "model")
    Path("copy.txt").write_bytes(TEXT)
    Path("other.txt").write_text("other")
    verify = ["verify", "g.json", "--backend=numpy", "--data", "text.txt"]
    if making:
        assert exactgrad(*making, "--backend=numpy", "--golden=g.json").exit_code == 0
        verify += ["--model=model"] if "model" in making else ["--script=script.py"]
    assert exactgrad(*verify, "--data", "copy.txt").exit_code == 0
    assert_refused(exactgrad(*verify, "--data", "absent.txt"), "absent.txt")
    assert_refused(exactgrad(*verify, "--data", "other.txt"), "other.txt is not a file that")


@pytest.mark.parametrize("dropped", ["--script absent.py", "--steps 0:9"])
def test_a_pass_names_the_values_that_it_dropped(dropped):
    exactgrad("record", "script.py", "--backend=numpy", "--golden=g.json")
    last = ["--backend=numpy", "--script=script.py", "--steps=0:3", "--json"]
    result = exactgrad("verify", "g.json", *dropped.split(), *last)
    assert json.loads(result.stdout)["ignored_options"] == [dropped]
    assert f"warning: {dropped} was ignored" in result.stderr
    assert_refused(exactgrad("verify", "g.json", "--backend=bogus", *last[:-1]), "bogus")


def test_every_backend_that_is_named_is_verified():
    both = ["--backend=numpy", "--backend=reference", "--json"]
    report = json.loads(exactgrad("verify", "g.json", "--data=text.txt", *both).stdout)
    assert [result["computed_by"] for result in report["results"]] == [["reference"], ["numpy"]]


@pytest.mark.parametrize("name", ["cuda", "bogus", "reference"])
def test_all_backends_do_not_hide_one_that_is_named(name):
    if name == "cuda" and name in eg.available_backends():
        pytest.skip("there is a GPU")
    assert_refused(exactgrad("prove", "neg", "--backend", "all", "--backend", name), name)
    if name != "reference":
        assert_refused(exactgrad("verify", "--backend", name, "--backend", "all"), name)


def test_some_slices_are_not_exhaustive(monkeypatch):
    monkeypatch.setattr("exactgrad.prove.runner.prove", lambda *args: None)
    result = exactgrad(
        "prove", "neg", "--backend=numpy", "--exhaustive", "--slices=3F", "--slices=40"
    )
    assert "not exhaustive, as --slices names 2 of 256" in result.stderr


@pytest.mark.parametrize(
    ("narrow", "wide", "status"),
    [
        (np.inf, 1e5, 1),
        (-np.inf, -65520, 1),
        (65504, 1e30, 1),
        (65504, 65519, 0),
        (np.inf, np.inf, 0),
    ],
)
def test_an_overflow_is_within_no_tolerance(narrow, wide, status):
    np.save("a.npy", np.float16([narrow]))
    np.save("b.npy", np.float32([wide]))
    for args in (["a.npy", "b.npy", "--max-ulp=0"], ["b.npy", "a.npy", "--max-ulp=9"]):
        result = exactgrad("diff", *args, "--json")
        found = json.loads(result.stdout)["tensors"][0]
        assert (result.exit_code, found["out_of_range"]) == (status, status)


@pytest.mark.parametrize(
    ("args", "status", "headline"),
    [
        ("erf(x) tanh(x) --within 100 200", 1, "NOT TRUE over the reals, but the SAME BITS"),
        ("erf(x) tanh(x) --within 400 500", 2, "CANNOT TELL over the reals, but the SAME BITS"),
        ("log(x*x) 2*log(x)", 1, "EQUAL over the reals only where x > 0, but NOT the same bits"),
    ],
)
def test_the_headline_of_an_identity_claims_what_was_seen(args, status, headline):
    result = exactgrad("identity", *args.split(), "--trials=30")
    assert (result.exit_code, result.stdout.splitlines()[2]) == (status, headline)


def test_constants_have_no_gradient():
    assert_refused(exactgrad("identity", "1", "2", "--gradient"), "needs an input")


def test_accuracy_is_reported_as_json():
    report = json.loads(exactgrad("identity", "a/10", "a*0.1", "--trials=30", "--json").stdout)
    assert report["more_accurate"] == "left"
    assert report["accuracy"]["left"]["max_error"] <= 0.5 < report["accuracy"]["right"]["max_error"]


@pytest.mark.parametrize(
    "command", ["identity ends.py:f x", "gradcheck ends.py:f", "reveal ends.py:f"]
)
def test_a_function_that_ends_the_process_gives_no_verdict(command, monkeypatch):
    monkeypatch.setattr("os._exit", lambda status: pytest.fail("the process would have ended"))
    Path("ends.py").write_text("import os\ndef f(x):\n    os._exit(0)\n")
    assert_refused(exactgrad(*command.split()), "ends the process with os._exit")
