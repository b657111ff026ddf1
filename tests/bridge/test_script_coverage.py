"""A verdict on a PyTorch script covers all that it did, or says what escaped."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import Queue
from threading import Thread

import pytest
import torch

from exactgrad.goldens.pinned_test import PinnedTest
from exactgrad.scripts import threads
from support.watched import Scripts, as_first_version, lines_of

PRELUDE = """
    import asyncio, copy, os, pickle, threading
    from concurrent.futures import ThreadPoolExecutor
    import numpy as np
    import torch
    from torch import nn

    model = nn.Sequential(nn.Linear(3, 2), nn.Tanh())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    x = torch.randn(4, 3)

    def step():
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    def steps():
        for _ in range(5):
            step()

    def started(target):
        thread = threading.Thread(target=target)
        thread.start()
        return thread

    # No version of the bridge has a kernel for an operator that a library adds.
    def refused():
        torch.ops.watched.unknown(x)
"""


@pytest.fixture(scope="module", autouse=True)
def _unknown_operator():
    library = torch.library.Library("watched", "DEF")
    library.define("unknown(Tensor x) -> Tensor")
    library.impl("unknown", torch.clone, "CPU")
    yield
    library._destroy()


@pytest.fixture
def scripts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("threading.excepthook", id)
    return Scripts(PRELUDE, "--torch")


QUIETLY = "def quietly():\n try: refused()\n except RuntimeError: pass\n"
LOADER = "list(torch.utils.data.DataLoader([1], num_workers=1, collate_fn=lambda _: {}))"


@pytest.mark.parametrize(
    "source",
    [
        f"{QUIETLY}quietly()",
        "started(refused).join()",
        "ThreadPoolExecutor(1).submit(refused)",
        QUIETLY + LOADER.format("quietly()"),
    ],
)
def test_a_refusal_counts_however_it_was_caught(scripts, source):
    scripts.record("step()")
    for report in (scripts.record(f"step()\n{source}"), scripts.verify()):
        assert report["exit"] == 2
        assert "prelude.py:28: a refusal was caught: watched.unknown" in report["error"]
    (cause,) = scripts.record(f"step()\n{source}", "--allow-partial")["partial"]
    assert os.getcwd() not in cause
    assert scripts.verify()["exit"] == 0


def test_a_golden_of_the_first_version_only_warns_of_a_caught_refusal(scripts):
    scripts.record("step()")
    as_first_version()
    report = scripts.verify(f"step()\n{QUIETLY}quietly()\nstarted(lambda: model(x)).join()")
    assert report["exit"] == 0
    assert "a refusal was caught" in report["warnings"][0]["cause"]


@pytest.mark.parametrize(
    "elsewhere",
    [
        "started(steps).join()",
        "ThreadPoolExecutor(2).submit(steps).result()",
        "asyncio.run(asyncio.to_thread(steps))",
    ],
)
def test_steps_in_threads_are_exact_and_pinned(scripts, elsewhere):
    scripts.record("step()\nsteps()")
    plain = Path("s.json").read_bytes()
    assert scripts.record(f"step()\n{elsewhere}")["steps"] == 6
    assert Path("s.json").read_bytes() == plain
    report = scripts.verify(None, "--backend=reference")
    assert (report["exit"], report["computed_by"]) == (0, ["reference"])


def test_steps_that_race_are_refused(scripts, monkeypatch):
    monkeypatch.setattr(threads, "_GRACE_SECONDS", 60)  # so that none runs on into the next test
    report = scripts.record("for t in [started(steps), started(steps)]: t.join()")
    assert (report["exit"], "steps race" in report["error"]) == (2, True)


def test_a_pool_that_is_older_than_the_script_is_followed_and_a_thread_is_noticed(
    scripts, monkeypatch
):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        monkeypatch.setattr(os, "old_pool", pool, raising=False)
        report = scripts.record("os.old_pool.submit(steps).result()")
        assert report.get("steps") == 5, report
    jobs = Queue()
    monkeypatch.setattr(os, "jobs", jobs, raising=False)
    Thread(target=lambda: (jobs.get()(), jobs.task_done()), daemon=True).start()
    assert "did not start" in scripts.record("step()\nos.jobs.put(step)\nos.jobs.join()")["error"]


WORKERS = """\
import sys, torch

TABLE = torch.linspace(-3, 3, 64).tanh()

class Items(torch.utils.data.Dataset):
    def __len__(self):
        return 2
    def __getitem__(self, index):
        return torch.randn(64).sigmoid() + TABLE

if __name__ == "__main__":
    w = torch.ones(64, requires_grad=True)
    way = sys.argv[1]
    for x in torch.utils.data.DataLoader(Items(), num_workers=1, multiprocessing_context=way):
        (w * x).sum().backward()
"""


def test_workers_are_exact_under_every_start_method(scripts):
    """A fork keeps the mode. PyTorch's own draws are other numbers, so no miss goes unseen."""
    Path("script.py").write_text(WORKERS)
    driver = (
        "from exactgrad_cli.record import record\n"
        "for way in ('fork', 'spawn', 'forkserver'):\n"
        " options = ['--torch', '--backend=numpy', f'--golden={way}.json']\n"
        " record(['script.py', *options, '--', way], standalone_mode=False)"
    )
    done = subprocess.run([sys.executable, "-c", driver], capture_output=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, b"")
    fork, *others = (
        json.loads(Path(f"{way}.json").read_text())["results"]
        for way in ("fork", "spawn", "forkserver")
    )
    assert others == [fork, fork]


ENDING = """
    from safetensors.torch import save_file
    def main():
        twin = copy.deepcopy(model)
        average = {name: p.detach().clone() for name, p in model.named_parameters()}
        for _ in range(2):
            step()
        with torch.no_grad():
            for name, p in model.named_parameters():
                average[name] = 0.91 * average[name] + 0.1 * p
                twin.get_parameter(name).lerp_(p, 0.92)
            print(model(x * 0.93).sum().item(), f"{model(x * 0.94).sum():.2f}", model(x * 0.95))
            print((model(x) > 0.01).sum().tolist(), np.asarray(x * 0.96), (x * 0.97).numpy())
            torch.save({"x": x * 0.98}, "a.pt")
            save_file({"x": (x * 0.99).bfloat16()}, "a.safetensors")
    main()
"""


@pytest.mark.parametrize("number", ["0.01", *(f"0.9{n}" for n in range(1, 10))])
def test_a_changed_ending_is_a_difference(scripts, number):
    assert scripts.record(ENDING)["exit"] == 0
    report = scripts.verify(ENDING.replace(number, "-2.5"))
    assert (report["exit"], report["difference"]["is_ending"]) == (1, True)


@pytest.mark.parametrize(
    "end",
    [
        "average = model[0].weight * K",
        "print(['cat', 'dog'][(model(x)[0] * K).argmax()])",
        "print('good' if x.sum() * K > 0 else 'bad')",
        "print(np.from_dlpack(x * K))",
        "m = copy.deepcopy(model[0]); m.weight.data *= K\ntorch.jit.script(m).save('a.pt'); del m",
        "m = copy.deepcopy(model[0]); m.weight.data *= K\n"
        "torch.jit.save(torch.jit.trace(m, x, check_trace=False), 'a.pt'); del m",
        "torch.save(x * K, 'a.pt')\ntorch.autograd.grad(model(x).sum(), model[0].bias)",
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_an_ending_is_seen_however_it_is_spelled(scripts, end):
    assert scripts.record(f"step()\n{end.replace('K', '1')}")["exit"] == 0
    assert scripts.verify()["exit"] == 0
    report = scripts.verify(f"step()\n{end.replace('K', '-1')}")
    assert (report["exit"], report["difference"]["is_ending"]) == (1, True)


def test_a_step_that_cannot_be_pinned_is_a_gap_though_the_error_is_caught(scripts):
    source = """
        z = torch.ones(2, dtype=torch.complex64, requires_grad=True)
        step()
        try: z.abs().sum().backward()
        except Exception: pass
    """
    assert "a refusal was caught: cannot pin" in scripts.record(source)["error"]


def test_a_functional_gradient_is_a_step(scripts):
    source = "torch.func.grad(lambda w: (w * w * {}).sum())(x)"
    assert scripts.record(source.format(2))["steps"] == 1
    assert [scripts.verify(source.format(n))["exit"] for n in (2, 3)] == [0, 1]


def test_more_printing_passes(scripts):
    scripts.record(ENDING)
    source = ENDING.replace("step()", "step(); print(model[0].weight, x.norm().item())")
    assert scripts.verify(f"{source}    print(model(x).max(), 'done')")["exit"] == 0


@pytest.mark.parametrize(
    ("trip", "lines"),
    [
        ("x = torch.from_numpy(np.exp(x.numpy()))", ["script.py:2"]),
        ("a = np.exp(x.numpy())\nx = torch.tensor(a)", ["script.py:3"]),
        ("x = torch.as_tensor(np.exp(np.asarray(x)))", ["script.py:2"]),
        ("x = torch.from_numpy(x.numpy().copy())", []),
        ("print(np.exp(x.numpy()), x.sum().numpy())\nx = torch.tensor([[1.0, 2, 3]])", []),
    ],
)
def test_a_trip_through_numpy_is_a_warning(scripts, trip, lines):
    source = f"{trip}\nmodel(x).sum().backward()\ntorch.optim.Adam(model.parameters()).step()"
    for report in (scripts.record(source), scripts.verify(), scripts.audit(source)):
        assert lines_of(report["warnings"]) == lines


SUM = "torch.ones(2) + 1\n"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (
            "torch.ops.watched.unknown(torch.ones(2))",
            "script.py:3: watched.unknown was not compared",
        ),
        (LOADER.format("torch.ones(2) * 2"), "script.py:3: arithmetic runs in another process"),
        ("os._exit(0)", "os._exit"),
    ],
)
def test_an_audit_with_a_gap_has_no_verdict(scripts, source, cause):
    scripts = Scripts("import os, torch")
    assert scripts.audit(f"{SUM}torch.rand(2)\n{LOADER.format('torch.rand(2)')}")["exit"] == 0
    report = scripts.audit(SUM + source)
    assert (report["exit"], len(report["gaps"])) == (2, 1)
    assert cause in report["error"]


def test_an_audit_follows_threads_and_stops_them(scripts):
    assert scripts.audit("started(steps).join()")["calls"] == scripts.audit("steps()")["calls"]
    report = scripts.audit("started(steps)\nthreading.Event().wait(60)", "--steps=2")
    assert (report["ending"], report["steps"]) == ("stopped", 2)


def test_the_fixture_warns_of_pytorchs_backward(tmp_path):
    import exactgrad as eg

    pinned, warnings = PinnedTest(tmp_path / "g.json", is_recording=True), []
    pinned.start()
    (eg.tensor(1, requires_grad=True) * 2).backward()
    torch.ones(1, requires_grad=True).sum().backward()
    pinned.stop()
    assert pinned.finish(warnings.append) is None
    (warning,) = warnings
    assert "test_script_coverage.py" in str(warning)
    assert "PyTorch's backward()" in str(warning)
