import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from exactgrad import verify as verification
from support.goldens import (
    RUN,
    TEXT,
    assert_refused,
    exactgrad,
    good_value,
    plant_fault,
    tiny_document,
    tiny_golden,
)


def verify(*args):
    return exactgrad("verify", "g.json", "--data", "text.txt", "--backend", "numpy", *args)


def test_a_sound_run_passes():
    result = verify()
    assert result.exit_code == 0
    assert result.output.split()[:3] == ["same", "g.json", "numpy"]
    assert tiny_golden().digest[:16] in result.output


def test_a_fault_is_reported_with_both_bit_patterns(monkeypatch):
    right, wrong = plant_fault(monkeypatch, "matmul", good_value(RUN, 3, "matmul_nt", "up_proj"))
    result = verify()
    assert result.exit_code == 1
    for part in ["step 3", "gradient model.", "mlp.up_proj", f"{right:08X}", f"{wrong:08X}"]:
        assert part in result.output
    result = verify("--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["status"]) == (1, "different")
    assert report["results"][0]["difference"]["node"]["element"]["actual"] == f"{wrong:08X}"


def test_dumps_of_a_sound_and_a_faulty_machine_part_at_the_fault(monkeypatch, folder):
    assert verify("--dump", "good", "--dump-step", 3).exit_code == 0
    assert verify("--dump", "same", "--dump-step", 3, "--backend", "reference").exit_code == 0
    assert (folder / "good").read_bytes() == (folder / "same").read_bytes()
    _, wrong = plant_fault(monkeypatch, "matmul", good_value(RUN, 3, "matmul_nt", "up_proj"))
    assert "--dump-step 3" in verify("--dump", "bad").output
    good, bad = load_file("good"), load_file("bad")
    assert good.keys() == bad.keys() >= {"loss", "gradients/model.norm.weight"}
    nodes = sorted(name for name in good if name.startswith("nodes/"))
    first = next(name for name in nodes if good[name].tobytes() != bad[name].tobytes())
    assert first.endswith("/forward/model.layers.0.mlp.up_proj/matmul_nt")
    assert bad[first].view(np.uint32).flat[-1] == wrong


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TEXT + b"!", "text.txt has changed: it has 94 bytes"),
        (TEXT.replace(b"\n", b"\r\n"), "line ends only (now CRLF"),
        (b"\xef\xbb\xbf" + TEXT, "byte order mark only"),
        (b"\xef\xbb\xbf" + TEXT.replace(b"\n", b"\r\n"), "byte order mark and line ends only"),
    ],
    ids=["edited", "crlf", "bom", "both"],
)
def test_changed_data_is_no_arithmetic_fault(folder, text, cause):
    (folder / "text.txt").write_bytes(text)
    assert_refused(verify(), cause)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda g: g["settings"].update(width=10**12), "width must be from 1 to 16,384"),
        (lambda g: g["settings"].update(steps=3), "settings make 3 steps, not 4"),
        (lambda g: g["settings"].pop("lr"), "'lr' is missing"),
        (lambda g: g.update(recipe="os.system"), "is unknown"),
        (lambda g: g.update(recipe_version=2), "newer exactgrad"),
        (lambda g: g.update(order="random"), "unknown order"),
        (lambda g: g.update(data={}), "data must be text"),
    ],
)
def test_a_golden_that_cannot_be_run_is_refused(folder, edit, cause):
    document = tiny_document()
    edit(document)
    (folder / "g.json").write_text(json.dumps(document))
    assert_refused(verify(), cause)


def test_a_golden_cannot_have_a_file_opened(folder):
    for name in ["text.txt", str(folder / "text.txt")]:
        document = tiny_document()
        document["data"]["text"]["file"] = name
        (folder / "g.json").write_text(json.dumps(document))
        assert_refused(exactgrad("verify", "g.json"), "use --data FILE")


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["missing.json"], "no such file"),
        (["--backend", "abacus"], "unknown backend"),
        (["--script", "script.py"], "--script needs"),
        (["--dump", "text.txt"], "would overwrite"),
        (["--dump", "g.json"], "would overwrite"),
        (["--dump", "d", "--dump-step", 5], "has 4 steps"),
        (["--dump-step", 1], "needs --dump"),
    ],
)
def test_bad_arguments_are_refused_before_any_run(args, cause):
    assert_refused(verify(*args), cause)


def test_all_backends_spares_the_reference_a_large_run_and_says_so(monkeypatch):
    monkeypatch.setattr(verification, "REFERENCE_BUDGET", 1000)
    results = json.loads(verify("--backend", "all", "--json").stdout)["results"]
    assert [(r["backend"], r["status"]) for r in results[-2:]] == [
        ("numpy", "same"),
        ("reference", "skipped"),
    ]
