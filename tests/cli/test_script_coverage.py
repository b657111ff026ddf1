"""A verdict on a script covers all that it did, or says what escaped."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from exactgrad.scripts import threads, values
from support.goldens import exactgrad
from support.watched import Scripts, as_first_version, lines_of

PRELUDE = """
    import asyncio, atexit, multiprocessing, os, queue, subprocess, sys, threading
    from concurrent.futures import ThreadPoolExecutor
    import numpy as np
    import exactgrad as eg

    w = eg.tensor([1, 2], requires_grad=True)

    def step(factor=3):
        eg.sum(w * w * factor).backward()

    def steps():
        for factor in range(5):
            step(factor)

    def started(target, *args, **options):
        thread = threading.Thread(target=target, args=args, **options)
        thread.start()
        return thread
"""


@pytest.fixture
def scripts(folder, monkeypatch):
    monkeypatch.setattr(threads, "_GRACE_SECONDS", 0.2)
    return Scripts(PRELUDE)


@pytest.mark.parametrize(
    "elsewhere",
    [
        "started(steps).join()",
        "started(steps)",
        "started(lambda: started(steps).join()).join()",
        "threading.Timer(0.01, steps).start()",
        "ThreadPoolExecutor(3).submit(steps).result()",
        "ThreadPoolExecutor(3).submit(steps)",
        "with ThreadPoolExecutor(1) as pool: list(pool.map(step, range(5)))",
        "pool = ThreadPoolExecutor(3)\nfor n in range(5): pool.submit(step, n).result()",
        "async def main():\n for n in range(5): await asyncio.to_thread(step, n)\n"
        "asyncio.run(main())",
        "import _thread\ndone = threading.Event()\n"
        "_thread.start_new_thread(lambda: (steps(), done.set()), ())\ndone.wait()",
        "jobs = queue.Queue()\ndef work():\n while True: step(jobs.get()); jobs.task_done()\n"
        "started(work, daemon=True)\nfor n in range(5): jobs.put(n)\njobs.join()",
        "atexit.register(steps)",
    ],
)
def test_steps_are_pinned_wherever_they_run(scripts, elsewhere):
    plain = scripts.record("step()\nsteps()")
    report = scripts.record(f"step()\n{elsewhere}")
    assert (report["exit"], report.get("steps")) == (0, 6), report
    assert (report["digest"], report["warnings"]) == (plain["digest"], [])
    assert scripts.verify()["exit"] == 0
    report = scripts.verify(f"step()\nw.copy_([1, 3])\n{elsewhere}")
    assert (report["exit"], report["difference"]["step"]) == (1, 3)


def test_a_thread_gets_the_backend_and_the_order(scripts):
    source = """
        from exactgrad.backends.selection import current_backend
        def work():
            step()
            print(current_backend().name, current_backend().order.name)
        started(work).join()
    """
    assert "numpy pairwise" in scripts.record(source, "--order=pairwise")["stderr"]
    report = scripts.verify(None, "--backend=reference")
    assert "reference pairwise" in report["stderr"]
    assert (report["exit"], report["computed_by"]) == (0, ["reference"])


def test_a_thread_that_only_prepares_data_changes_no_byte(scripts):
    scripts.record("step()")
    alone = Path("s.json").read_bytes()
    scripts.record("started(lambda: eg.exp([1, 2, 3])).join()\nstep()")
    assert Path("s.json").read_bytes() == alone


def test_a_stopped_script_leaves_no_thread_that_would_block_the_exit(scripts):
    source = "jobs = queue.Queue()\nstarted(jobs.get)\nstep({})\njobs.put(None)"
    scripts.record(source.format(1))
    Path("script.py").write_text("from prelude import *\n" + source.format(2))
    assert command("verify", "s.json", "--script=script.py").returncode == 1


FORK = "multiprocessing.get_context('fork')"
GAPS = {
    "threads": ("for t in [started(step), started(step)]: t.join()", "steps race"),
    "pool": ("list(ThreadPoolExecutor(2).map(step, [3, 3]))", "steps race"),
    "unjoined": ("started(step); step()", "steps race"),
    "daemon": (
        "lock = threading.Lock(); lock.acquire(); step()\n"
        "started(lambda: (step(), lock.release(), threading.Event().wait()), daemon=True)\n"
        "lock.acquire()",
        "without waiting",
    ),
    "fork": (f"{FORK}.Process(target=step).start()", "another process"),
    "bare fork": ("if pid := os.fork(): os.waitpid(pid, 0)\nelse: step()", "another process"),
    "spawn": (
        "if __name__ == '__main__':\n"
        " multiprocessing.get_context('spawn').Process(target=step).start()",
        "another process",
    ),
    "subprocess": ("subprocess.run([sys.executable, '-c', 'import exactgrad'])", "Python program"),
    "context": ("import contextvars; contextvars.Context().run(step)", "unwatched"),
    "_exit": ("os._exit(0)", "os._exit"),
    "caught _exit": ("try: os._exit(0)\nexcept BaseException: pass", "os._exit"),
    "_exit in a thread": ("started(os._exit, 0); threading.Event().wait(20)", "os._exit"),
    "exec": ("os.execv(sys.executable, [sys.executable, '-c', ''])", "os.exec"),
    "execlp": ("os.execlp('true', 'true')", "os.exec"),
}


@pytest.mark.parametrize(("escape", "cause"), GAPS.values(), ids=GAPS)
def test_what_escapes_is_status_2_unless_it_is_allowed(scripts, escape, cause):
    source = f"if __name__ == '__main__': step()\n{escape}"
    report = scripts.record(source)
    assert report["exit"] == 2
    assert cause in report["error"]
    assert not Path("s.json").exists()

    (allowed,) = scripts.record(source, "--allow-partial")["partial"]
    assert cause in allowed
    assert json.loads(Path("s.json").read_text())["partial"] == [allowed]
    report = scripts.verify()
    assert (report["exit"], report["partial"]) == (0, [allowed])


@pytest.mark.parametrize("first_version", [False, True])
@pytest.mark.parametrize("end", ["os._exit(0)", "os.execlp('true', 'true')", "os.abort()"])
def test_a_script_cannot_end_verify(scripts, end, first_version):
    scripts.record("step()")
    if first_version:
        as_first_version()
    assert scripts.verify(f"{end}\nstep()")["exit"] == 2


def test_a_gap_has_its_line_and_a_partial_golden_allows_no_other(scripts):
    assert "script.py:3: the script ends" in scripts.record("step()\nos._exit(0)")["error"]
    scripts.record("step()\nos._exit(0)", "--allow-partial")
    output = exactgrad("verify", "s.json", "--script=script.py").stdout
    assert "partial golden: the script ends the process with os._exit" in output
    assert scripts.verify("step()\nos.execlp('true', 'true')")["exit"] == 2


def test_a_golden_of_the_first_version_replays_as_it_did(scripts):
    scripts.record("step()")
    as_first_version()
    report = scripts.verify("step()\nstarted(steps).join()\nprint(w * 2)")
    assert (report["exit"], report["steps"]) == (0, 1)
    assert "too old" in report["warnings"][0]["cause"]


ENDING = """
    def main():
        global w
        average = w.detach() * 1
        for _ in range(2):
            step()
            with eg.no_grad():
                w -= 0.01 * w.grad
                average = 0.9 * average + 0.1 * w
        print(f"{eg.sum(w * 5):.3f}", (w * 6).tolist())
        np.save("out.npy", (w[0] * 7).numpy())
    main()
"""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("0.9", "0.8"),
        ("w * 5", "w * 4"),
        ("w * 6", "w * 4"),
        ("* 7", "* 8"),
        ("print(", "(lambda: "),
    ],
)
def test_a_changed_ending_is_a_difference(scripts, old, new):
    scripts.record(ENDING)
    os.rename("s.json", "old.json")
    scripts.record(ENDING.replace(old, new))
    assert exactgrad("diff", "old.json", "s.json").exit_code == 1
    for options in ([], ["--steps=0:2"]):
        report = scripts.verify(
            ENDING.replace("0.9", "0.7") if old == "print(" else ENDING, *options
        )
        assert (report["exit"], report["difference"]["is_ending"]) == (1, True)


@pytest.mark.parametrize(
    "end",
    [
        "w = w - K * w.grad",
        "print((w * K > 0).mean())",
        "print(['cat', 'dog'][(w * K).argmax()])",
        "print(eg.topk(w * K, 1).indices)",
        "from support.tiny_models import tiny_model\n"
        "print(eg.models.generate(tiny_model(), [2 + K], 3))",
        "class Average: w = w.detach() * K",
        "class Average: __slots__ = ['w']\naverage = Average(); average.w = w.detach() * K",
        "getter = (lambda average: lambda: average)(w.detach() * K)",
        "eg.optim.SGD([w], lr=0.1).step()\nprint(eg.sum(w * K))\nstep()",
    ],
)
def test_an_ending_is_seen_however_it_is_spelled(scripts, end):
    assert scripts.record(f"step()\n{end.replace('K', '1')}")["exit"] == 0
    assert scripts.verify()["exit"] == 0
    report = scripts.verify(f"step()\n{end.replace('K', '-1')}")
    assert (report["exit"], report["difference"]["is_ending"]) == (1, True)


def test_what_is_read_before_a_later_update_is_no_part_of_the_ending(scripts):
    source = "sgd = eg.optim.SGD([w], lr=0.1)\nfor _ in 'ab': {}; step(); sgd.step()"
    scripts.record(source.format("print(w * 5)"))
    assert scripts.verify(source.format("pass"))["exit"] == 0


def test_a_cancelled_script_has_failed(scripts):
    scripts.record("step()")
    report = scripts.verify("step()\nraise asyncio.CancelledError")
    assert (report["exit"], "line 3: CancelledError" in report["error"]) == (2, True)


def test_a_golden_does_not_replace_what_the_script_wrote(scripts):
    report = scripts.record("step()\nwith open('s.json', 'w') as file: file.write('[0.9]')")
    assert (report["exit"], Path("s.json").read_text()) == (2, "[0.9]")


def test_a_changed_metric_is_shown_with_its_line(scripts):
    scripts.record("step()\nprint(eg.sum(w).item())")
    notes = scripts.verify("step()\nprint(eg.mean(w).item())")["difference"]["notes"]
    assert notes == [
        "the golden read 3.0, and this run did not",
        "this run read 1.5 at script.py:3",
    ]


def test_more_printing_and_other_names_pass(scripts):
    scripts.record(ENDING)
    source = ENDING.replace("step()", "step(); print(w, eg.sum(w.grad).item(), os.times())")
    assert scripts.verify(source.replace("average", "mean") + "    print(w * 9)")["exit"] == 0


def test_values_past_the_limit_still_count(scripts, monkeypatch):
    monkeypatch.setattr(values, "MAX_VALUES", 3)
    source = "step()\nfor n in [1, 2, 3, 4, {}, 6]: (w[0] * n).item()"
    scripts.record(source.format(5))
    ending = json.loads(Path("s.json").read_text())["ending"]
    assert sum(value["kind"] == "read" for value in ending) == 4
    assert [scripts.verify(source.format(n))["exit"] for n in (5, 0)] == [0, 1]


@pytest.mark.parametrize(
    ("source", "cause", "line"),
    [
        ("a = np.exp(w.numpy())\neg.sum(w * eg.tensor(a)).backward()", "numpy", "script.py:3"),
        ("eg.sum(w * np.exp(np.asarray(w)).sum()).backward()", "numpy", "script.py:2"),
        ("step(float('nan'))", "every loss is NaN", None),
        ("step()\nos.system('true')", "another program", "script.py:3"),
        ("step()\nthreading.excepthook = id\nstarted(lambda: 1 / 0)", "ZeroDiv", "script.py:4"),
    ],
)
def test_suspicions_are_warnings(scripts, monkeypatch, source, cause, line):
    monkeypatch.setattr("threading.excepthook", id)
    recorded = scripts.record(source)
    assert cause in recorded["stderr"]
    for report in (recorded, scripts.verify()):
        assert (report["exit"], lines_of(report["warnings"])) == (0, [line])
        assert cause in report["warnings"][0]["cause"]


def test_harmless_uses_of_numpy_get_no_warning(scripts):
    source = """
        x = eg.tensor(np.arange(2.0))
        eg.sum(w * x * eg.tensor(w.numpy()[::-1])).backward()
        print(np.exp(w.grad.numpy()))
        step(float("nan"))
    """
    assert scripts.record(source)["warnings"] == []


def command(*args, **variables):
    return subprocess.run(
        [sys.executable, "-m", "exactgrad", *args[:1], "--backend=numpy", *args[1:]],
        env=os.environ | variables,
        capture_output=True,
        timeout=100,
    )


def test_a_script_may_close_its_output(scripts):
    source = "step({})\nprint('bye')\nsys.stdout.close()\nsys.__stderr__.close()\nos.close(1)"
    assert scripts.record(source.format(1))["exit"] == 0
    done = command("verify", "s.json", "--script=script.py")
    assert (done.returncode, done.stdout[:8]) == (0, b"bye\nsame")
    assert scripts.verify(source.format(2))["exit"] == 1


def test_arguments_are_the_same_bytes_under_another_locale(scripts):
    scripts.record("assert os.fsencode(sys.argv[1]) == b'\\xc3\\xa9'\nstep()", "--", "é")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command("record", "script.py", "--golden=c.json", "--", "é", **ascii_only)
    assert Path("c.json").read_bytes() == Path("s.json").read_bytes()
    assert command("verify", "s.json", "--script=script.py", **ascii_only).returncode == 0


def test_verify_says_that_the_script_writes_and_can_send_that_elsewhere(scripts):
    scripts.record("print('begun')\nstep()\nwith open('ckpt.pt', 'w') as file: file.write('new')")
    Path("ckpt.pt").write_text("audited")
    assert scripts.verify(None, "--workdir=scratch")["exit"] == 0
    assert [Path(p).read_text() for p in ("ckpt.pt", "scratch/ckpt.pt")] == ["audited", "new"]
    notice, begun = scripts.verify()["stderr"].splitlines()
    assert ("overwrite" in notice, "--workdir" in notice, begun) == (True, True, "begun")


def test_a_script_has_the_names_that_python_gives_it(scripts):
    assert scripts.record("step()\n__file__, __cached__, __spec__, __package__")["exit"] == 0
