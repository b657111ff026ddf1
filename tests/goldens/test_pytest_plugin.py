import json
import os
import re
import subprocess
import sys

TESTS = """\
import pytest
import exactgrad as eg

def step(factor):
    w = eg.tensor([1, 2], requires_grad=True)
    eg.sum(w * factor).backward()

@pytest.mark.parametrize("case", ["a/b", "A:B"])
def test_steady(exactgrad_golden, case):
    step(len(case) + case.islower())

def test_edited(exactgrad_golden):
    step(FACTOR)
    step(1)

def test_no_backward(exactgrad_golden):
    pass

def test_broken(exactgrad_golden):
    step(1)
    raise KeyError("its own fault")

def test_without_the_fixture():
    step(1)
"""


def run_pytest(folder, factor, *options, tests=TESTS):
    (folder / "test_model.py").write_text(tests.replace("FACTOR", factor))
    command = [
        sys.executable,
        "-B",
        "-m",
        "pytest",
        "-p",
        "exactgrad.goldens.pytest_plugin",
        *options,
    ]
    env = os.environ | {"EXACTGRAD_BACKEND": "numpy", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True).stdout


def test_the_fixture_writes_only_when_asked_and_then_checks(tmp_path):
    output = run_pytest(tmp_path, "3", "--regen-goldens")
    assert "2 failed, 4 passed" in output
    assert "nothing to pin" in output
    files = sorted((tmp_path / "goldens" / "test_model").iterdir())
    assert len(files) == 3
    assert files[0].name == "test_edited.json"
    before = files[0].read_bytes()
    assert json.loads(before)["results"][0]["loss"] == "9.0"

    output = run_pytest(tmp_path, "4")
    assert "3 failed, 3 passed" in output
    assert "the golden has 41100000 (9.0), this run 41400000 (12.0)" in output
    assert "first at node 1, mul forward" in output
    assert "run pytest --regen-goldens to write it" in output
    assert "its own fault" in output
    assert files[0].read_bytes() == before


def test_a_golden_is_checked_under_its_numerics_version(tmp_path, monkeypatch):
    hard, golden = "eg.rmsnorm([1e20, 2e20])", tmp_path / "goldens/test_model/test_edited.json"
    monkeypatch.setenv("EXACTGRAD_NUMERICS", "1")
    assert "1 passed" in run_pytest(tmp_path, hard, "-k", "edited", "--regen-goldens")
    assert json.loads(golden.read_bytes())["results"][0]["loss"] == "0.0"
    monkeypatch.setenv("EXACTGRAD_NUMERICS", "2")
    assert "1 passed" in run_pytest(tmp_path, hard, "-k", "edited")


def test_the_plugin_is_installed_and_light(pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("exactgrad")
    program = "import sys, exactgrad.goldens.pytest_plugin; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


UNUSUAL = """\
import threading, unittest
import pytest
import exactgrad as eg

def step():
    eg.sum(eg.tensor([1, 2], requires_grad=True) * FACTOR).backward()

def test_asks_late(request):
    request.getfixturevalue("exactgrad_golden")
    step()

@pytest.fixture
def asking(request):
    request.getfixturevalue("exactgrad_golden")

def test_asks_through_another(asking):
    step()

def test_thread(exactgrad_golden):
    thread = threading.Thread(target=step)
    thread.start()
    thread.join()

def test_race(exactgrad_golden):
    thread = threading.Thread(target=step)
    thread.start()
    step()
    thread.join()

@pytest.mark.usefixtures("exactgrad_golden")
class Case(unittest.TestCase):
    def test_fails(self):
        step()
        self.fail()

    def test_subtest_fails(self):
        step()
        with self.subTest():
            self.fail()

    def test_skips(self):
        step()
        self.skipTest("no")
"""


def test_the_fixture_pins_however_it_is_asked_for_and_only_what_passes(tmp_path):
    output = run_pytest(tmp_path, "3", "--regen-goldens", tests=UNUSUAL)
    assert "steps race" in output
    written = sorted(file.stem for file in (tmp_path / "goldens" / "test_model").iterdir())
    assert written == ["test_asks_late", "test_asks_through_another", "test_thread"]
    assert "3 failed" in run_pytest(tmp_path, "4", "-k", "asks or thread", tests=UNUSUAL)


ORPHANS = """\
import pytest
import exactgrad as eg

def step(factor):
    eg.sum(eg.tensor([1, 2], requires_grad=True) * factor).backward()

def test_moves(exactgrad_golden):
    step(FACTOR)

def test_stays(exactgrad_golden):
    step(1)

@pytest.mark.skip
def test_skipped(exactgrad_golden):
    step(1)

def test_deselected(exactgrad_golden):
    step(1)

def test_asks_no_more():
    step(1)
"""


def test_regenerating_shows_what_moved_and_what_is_orphaned(tmp_path):
    run_pytest(tmp_path, "3", "--regen-goldens", tests=ORPHANS)
    golden = (tmp_path / "goldens/test_model/test_stays.json").read_bytes()
    orphans = ["test_gone/test_a", "test_model/test_asks_no_more", "test_model/test_removed"]
    for name in [*orphans, "test_model/test_skipped", "test_needy/test_a"]:
        (path := tmp_path / f"goldens/{name}.json").parent.mkdir(exist_ok=True)
        path.write_bytes(golden)
    (tmp_path / "goldens/test_model/data.json").write_text("{}")
    (tmp_path / "test_needy.py").write_text("import pytest; pytest.importorskip('absent')")
    files = sorted(tmp_path.glob("goldens/*/*"))

    def listed(output):
        return re.findall(r"orphaned  goldens/(.*)\.json", output)

    workers = ["-p", "xdist.plugin", "-n2", "-k", "not deselected"]
    output = run_pytest(tmp_path, "4", "--regen-goldens", *workers, tests=ORPHANS)
    assert "written   goldens/test_model/test_moves.json\n  first difference: step 1" in output
    assert "the golden has 41100000 (9.0), this run 41400000 (12.0)" in output
    assert "1 written, 1 unchanged, 3 orphaned" in output
    assert listed(output) == orphans
    one = "test_model.py::test_stays"
    assert listed(run_pytest(tmp_path, "4", "--regen-goldens", one, tests=ORPHANS)) == orphans[:1]
    assert sorted(tmp_path.glob("goldens/*/*")) == files
