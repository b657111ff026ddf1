import json
import os
import sys

import pytest

from exactgrad.goldens.scripts import script_run
from exactgrad.goldens.sweeps import Sweeps
from exactgrad.scripts.script import Script
from support.goldens import SCRIPT, assert_refused, exactgrad, good_value, plant_fault


def record(*args):
    return exactgrad("record", "script.py", "--golden=s.json", "--backend=numpy", *args)


def verify(*args):
    return exactgrad("verify", "s.json", "--script=script.py", "--backend=numpy", *args)


def test_a_script_is_pinned_with_its_arguments(folder):
    result = record("--json", "--", 5)
    assert (json.loads(result.stdout)["steps"], result.stderr) == (5, "finished\n")
    # d = (1.2, 1.1), so the loss is (1.44 + 1.21) / 2.
    loss = json.loads((folder / "s.json").read_text())["results"][0]["loss"]
    assert float(loss) == pytest.approx(1.325)
    assert verify("--backend=all").exit_code == 0


@pytest.mark.parametrize(("steps", "said"), [(2, "ended after 2 steps of 3"), (4, "goes on")])
def test_another_number_of_steps_is_a_difference(steps, said):
    record()
    result = verify("--", steps)
    assert result.exit_code == 1
    assert said in result.output


def test_a_refactored_script_still_passes(folder):
    record()
    lines = SCRIPT.replace("+ b,", "+ b.reshape(2),").replace("loss", "cost").splitlines()
    lines[4:6] = lines[5], lines[4]
    (folder / "script.py").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert verify().exit_code == 0


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [("0.5", "0.5000001", "node 2, add forward"), ("0.01", "0.02", "first difference: step 2")],
)
def test_an_edit_that_moves_a_bit_is_found(folder, old, new, said):
    record()
    (folder / "script.py").write_text(SCRIPT.replace(old, new))
    result = verify()
    assert result.exit_code == 1
    for part in [said, "gradient leaf1: at [0] the golden has", "change in the program"]:
        assert part in result.output


def test_a_fault_in_a_later_step_of_a_script_is_traced(monkeypatch):
    record()
    run = script_run(Script("script.py"), Sweeps)
    _, wrong = plant_fault(monkeypatch, "matmul", good_value(run, 3, "matvec"))
    (result,) = json.loads(verify("--json").stdout)["results"]
    node = result["difference"]["node"]
    assert (result["difference"]["step"], node["op"]) == (3, "matvec")
    assert node["element"]["actual"] == f"{wrong:08X}"


def test_every_run_starts_afresh(folder):
    (folder / "sub").mkdir()
    (folder / "my_model.py").write_text("import exactgrad as eg\nnet = eg.nn.Linear(2, 2)\n")
    (folder / "script.py").write_text(
        "import os\nfrom my_model import net\nos.chdir('sub')\n"
        "net([1, 2]).backward([1, 1])\nnet.weight.copy_([[1, 2], [3, 4]])\nraise SystemExit(0)\n"
    )
    assert record().exit_code == 0
    assert os.path.samefile(os.getcwd(), folder)
    (step,) = json.loads((folder / "s.json").read_text())["results"]
    assert [pin["name"] for pin in step["outputs"] + step["gradients"]] == [
        "root",
        "bias",
        "weight",
    ]
    assert verify("--backend=all").exit_code == 0


def test_a_backend_that_the_script_chooses_is_reported(folder):
    forced = "import exactgrad as eg\nwith eg.use_backend('reference'):\n"
    (folder / "script.py").write_text(f"{forced}    (eg.tensor(2, True) * 3).backward()\n")
    record()
    assert "the script itself chose the backend reference" in verify().output


def test_a_scripts_data_can_be_pinned(folder):
    record("--data=text.txt")
    assert verify("--data=text.txt").exit_code == 0
    assert_refused(verify(), "use --data FILE")
    (folder / "text.txt").write_bytes(b"other")
    assert_refused(verify("--data=text.txt"), "has changed")


def test_a_golden_runs_no_script_by_itself():
    record()
    assert_refused(exactgrad("verify", "s.json"), "--script SCRIPT.py")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("x = 1", "backward() was never called"),
        ("x = 1\n1 / 0", "failed at line 2: ZeroDivisionError"),
        ("def (", "SyntaxError"),
        (SCRIPT.replace('print("finished")', "sys.exit(3)"), "exited with 3"),
    ],
    ids=["idle", "raises", "syntax", "exits"],
)
def test_a_failed_script_leaves_the_old_golden(folder, source, cause):
    old = (folder / "g.json").read_text()
    (folder / "s.json").write_text(old)
    (folder / "script.py").write_text(source)
    assert_refused(record(), cause)
    assert (folder / "s.json").read_text() == old


def test_the_script_is_never_overwritten():
    assert_refused(record("--golden=script.py"), "would overwrite")


def test_without_pytorch_the_extra_is_named(monkeypatch):
    for name in [
        n for n in sys.modules if n.startswith(("exactgrad.torch", "exactgrad.torch_audit"))
    ]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert_refused(record("--torch"), "pip install 'exactgrad[torch]'")


@pytest.mark.parametrize(
    "call", ["grad(f(x), x)", "jacobian(f, x)", "hessian(f, x)", "jvp(f, x, x)", "hvp(f, x, x)"]
)
def test_a_derivative_from_autograd_is_a_step(folder, call):
    script = f"""import exactgrad as eg
x, f = eg.tensor([1, 2], requires_grad=True), lambda x: (x**3).sum()
eg.autograd.{call}
x.sum().backward()
"""
    (folder / "script.py").write_text(script)
    assert json.loads(record("--json").stdout)["steps"] == 2
    assert verify().exit_code == 0
    (folder / "script.py").write_text(script.replace("**3", "**4"))
    assert verify().exit_code == 1
