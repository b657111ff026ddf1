"""The provenance beside a golden, what `verify` makes of it, and the page for a review."""

import hashlib
import json
import platform
import subprocess
from pathlib import Path

import numpy as np
import pytest

from exactgrad.io.privacy import anonymous
from exactgrad.scripts import reads
from support.goldens import assert_refused, exactgrad

FIT = """\
import exactgrad as eg
from shape import RATE

with open("data/x.txt") as file:
    w = eg.tensor([float(x) for x in file.read().split()], requires_grad=True)
(w * w * RATE).sum().backward()
"""


@pytest.fixture(autouse=True)
def project(monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    Path("data").mkdir()
    Path("data/x.txt").write_text("1 2 3")
    Path("shape.py").write_text("RATE = 0.5\n")
    Path("fit.py").write_text(FIT)


def record(more="", *args):
    Path("fit.py").write_text(FIT + more)
    result = exactgrad("record", "fit.py", "--golden", "run.json", "--backend", "numpy", *args)
    assert result.exit_code == 0, result.output
    return json.loads(Path("run.provenance").read_text())


def verify(*args, status):
    result = exactgrad("verify", "run.json", "--script", "fit.py", "--backend", "numpy", *args)
    assert result.exit_code == status, result.output
    return result


def sha256(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def git(*args):
    command = ["git", "-c", "user.name=Zebedee", "-c", "user.email=zebedee@example.org", *args]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def test_it_holds_the_facts():
    git("init", "-b", "zebedees-branch")
    git("add", "shape.py")
    git("commit", "-m", "first")
    facts = record()
    assert facts["source"] == {"script": sha256("fit.py"), "git commit": git("rev-parse", "HEAD")}
    assert facts["modules"] == {"shape.py": sha256("shape.py")}
    assert facts["data"] == {"data/x.txt": sha256("data/x.txt")}
    assert facts["packages"]["numpy"] == np.__version__
    assert "ruff" not in facts["packages"]
    assert platform.python_version() in facts["machine"]["python"]
    assert "zebedee" not in json.dumps(facts).lower()
    golden = Path("run.json").read_bytes()
    Path("shape.py").write_text("RATE = 0.50\n")
    assert record()["source"]["git commit"].endswith(" with uncommitted changes")
    assert Path("run.json").read_bytes() == golden


@pytest.mark.parametrize(
    ("file", "text", "change"),
    [
        ("data/x.txt", "1 2 4", "data file data/x.txt"),
        ("shape.py", "RATE = 0.25\n", "module shape.py"),
        ("fit.py", FIT.replace("w * w", "w"), "script"),
    ],
)
def test_a_mismatch_names_just_what_changed(file, text, change):
    record()
    before = sha256(file)
    Path(file).write_text(text)
    _, _, changes = verify(status=1).output.partition("  changed since the recording:\n")
    assert changes == f"    {change}: {before[:12]} -> {sha256(file)[:12]}\n"


def test_versions_are_compared_but_a_moved_file_is_no_change_and_a_pass_says_nothing():
    facts = record()
    facts["packages"] |= {"numpy": "1.0", "gone": "2.0"}
    facts["data"] = {"elsewhere.txt": facts["data"]["data/x.txt"]}
    Path("run.provenance").write_text(json.dumps(facts), "utf-16")
    assert "changed" not in verify(status=0).output
    Path("shape.py").write_text("RATE = 2\n")
    (result,) = json.loads(verify("--json", status=1).stdout)["results"]
    changes = [tuple(change.values()) for change in result["provenance"]["changes"]]
    assert changes[1:] == [
        ("packages", "numpy", "1.0", np.__version__),
        ("packages", "gone", "2.0", None),
    ]


def test_a_file_counts_as_it_was_read_and_not_if_the_run_wrote_it():
    before = sha256("data/x.txt")
    facts = record(
        "for name in ('data/x.txt', 'out.txt'):\n"
        "    with open(name, 'w') as file: file.write('7')\n"
        "    with open(name) as file: file.read()\n"
    )
    assert facts["data"] == {"data/x.txt": before}


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_what_a_child_reads_counts(method):
    Path("shard.txt").write_text("shard")
    Path("fit.py").write_text(
        "import multiprocessing, pathlib\n"
        "if __name__ == '__main__':\n"
        f"    context = multiprocessing.get_context({method!r})\n"
        "    context.Process(target=pathlib.Path('shard.txt').read_bytes).start()\n"
        f"    exec({FIT!r})\n"
    )
    exactgrad("record", "fit.py", "--golden", "run.json", "--backend", "numpy")
    assert json.loads(Path("run.provenance").read_text())["data"]["shard.txt"] == sha256(
        "shard.txt"
    )


def test_the_limits_are_stated(monkeypatch):
    monkeypatch.setattr(reads, "MAX_DIGESTED_BYTES", 4)
    monkeypatch.setattr(reads, "_END_BYTES", 1)
    assert record()["data"]["data/x.txt"] == f"5 bytes, ends {hashlib.sha256(b'13').hexdigest()}"
    monkeypatch.setattr(reads, "MAX_FILES", 1)
    monkeypatch.setattr("exactgrad.provenance.MAX_FILES", 1)
    facts = record()
    assert (facts["source"]["files"], facts["data"]) == ("not all are listed", {})


@pytest.mark.parametrize("page", ["page.html", "page.md"])
def test_nothing_private_gets_in(page, monkeypatch, tmp_path_factory):
    home = tmp_path_factory.mktemp("homes") / "zebedee"
    files = [home / "hideout" / "a.txt", Path("by-Quentin.txt"), Path("hunter2.txt"), Path(".env")]
    files[0].parent.mkdir(parents=True)
    for file in files:
        file.write_text(file.name)
    for name, value in {"HOME": home, "LOGNAME": "quentin", "KEY": "hunter2"}.items():
        monkeypatch.setenv(name, str(value))
    more = "import sys\nfor name in sys.argv[1:5]:\n    with open(name) as file: pass\n"
    facts = record(more, "--", *files, "--key=hunter2", f"--out={home.parent}/vault/o", "<b>")
    assert set(facts["data"]) == {".../a.txt", "by-*.txt", "*.txt", "data/x.txt"}
    Path("shape.py").write_text("RATE = 2\n")
    exactgrad("verify", Path("run.json").resolve(), "--script", "fit.py", "--report", page)
    text = Path(page).read_text()
    assert "DIFFERENT" in text
    assert ("&lt;b&gt;" in text) == page.endswith("html")
    for secret in ("zebedee", "quentin", "hunter2", "vault", str(home.parent), str(Path.cwd())):
        assert secret.lower() not in (text + json.dumps(facts)).lower()


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("/srv/my files/x.py:3: a cause", ".../x.py:3: a cause"),
        ("--out=../../jo/x", "--out=.../x"),
        ("-o/srv/y", "-o.../y"),
        ("<s>x</s> </srv/y>", "<s>x</s> <.../y>"),
        ("~bo/z", ".../z"),
        (r"C:\Users\bo\x.txt", ".../x.txt"),
        ("data/x.txt, weight/exp_avg, 1 / 2", "data/x.txt, weight/exp_avg, 1 / 2"),
        ("al_1.txt also", "*_1.txt also"),
    ],
)
def test_paths_lose_their_folders(text, shown):
    assert anonymous(text, ["al"]) == shown


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda facts: "{", "truncated"),
        (lambda facts: json.dumps(facts | {"data": {"x": 1}}), "only strings"),
        (lambda facts: json.dumps(facts | {"golden_digest": "0" * 64}), "another golden"),
    ],
)
def test_a_bad_one_changes_no_verdict(spoil, cause):
    Path("run.provenance").write_text(spoil(record()))
    verify(status=0)
    Path("shape.py").write_text("RATE = 2\n")
    assert cause in verify(status=1).output


def test_another_file_of_that_name_is_spared_and_not_passed_over():
    Path("run.provenance").write_text("my notes")
    result = exactgrad("record", "fit.py", "--golden", "run.json")
    assert (result.exit_code, Path("run.provenance").read_text()) == (0, "my notes")
    assert "warning: cannot write run.provenance" in result.output
    assert "not a golden" in verify("run.provenance", status=2).output


def test_a_whole_folder_verifies():
    record()
    assert sorted(map(str, Path().glob("*.json"))) == ["g.json", "run.json"]
    assert verify("run.provenance", status=0).stdout.count("same") == 1


def test_the_page_has_the_claim_the_verdict_the_coverage_and_the_place():
    record("", "--steps", 1)
    verify("--report", "page.md", status=0)
    page = Path("page.md").read_text()
    assert page.startswith("# Verification by exactgrad: SAME\n")
    digest = json.loads(Path("run.json").read_text())["results"][-1]["digest"]
    for part in (digest, "Steps 1 to 1 of 1", "does after step 1.", platform.python_version()):
        assert part in page
    Path("shape.py").unlink()
    verify("--report", "page.md", status=2)
    assert Path("page.md").read_text().startswith("# Verification by exactgrad: COULD NOT CHECK")


def test_a_page_for_a_recipe_and_none_over_another_file():
    assert exactgrad("verify", "g.json", "--data", "text.txt", "--report", "p.html").exit_code == 0
    assert sha256("text.txt") in Path("p.html").read_text()
    assert_refused(exactgrad("verify", "g.json", "--report", "shape.py"), "it exists and is no")
    assert_refused(exactgrad("verify", "g.json", "--report", "g.json"), "would overwrite")
