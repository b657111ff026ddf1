"""`record --steps N` ends any script after N steps, and `verify` does the same."""

import json
import sys
from pathlib import Path

import pytest

from support.watched import Scripts

PRELUDE = """
    import threading
    import exactgrad as eg

    w = eg.tensor([1, 2], requires_grad=True)

    def step(factor=2):
        eg.sum(w * factor).backward()

    def endless():
        while True:
            step()

    def stubborn():
        while True:
            try:
                while True:
                    try:
                        step()
                    except BaseException:
                        continue
            except:
                pass
"""


@pytest.fixture
def scripts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Scripts(PRELUDE)


@pytest.mark.parametrize(
    "source",
    [
        "endless()",
        "stubborn()",
        "threading.Thread(target=endless).start()",
        "threading.Thread(target=stubborn).start()",
        "try: endless()\nexcept BaseException: raise SystemExit(3)",
        "try: endless()\nexcept BaseException: print(w)",
    ],
)
def test_any_script_stops(scripts, source):
    tracer = sys.gettrace()
    scripts.record("for _ in range(3): step()", "--steps=3")
    plain = Path("s.json").read_bytes()
    report = scripts.record(source, "--steps=3")
    assert (report["exit"], report["steps"], report["stopped"]) == (0, 3, True)
    assert Path("s.json").read_bytes() == plain
    assert json.loads(plain)["format_version"] == 2
    report = scripts.verify()
    assert (report["exit"], report["stopped"]) == (0, True)
    assert scripts.verify(f"step(); step(3)\n{source}")["difference"]["step"] == 2
    assert sys.gettrace() is tracer


def test_only_the_first_steps_count(scripts):
    scripts.record("endless()", "--steps=2")
    assert scripts.verify("step(); step(); step(3)")["exit"] == 0
    assert scripts.verify("step(); step(3); endless()")["exit"] == 1
    assert scripts.verify("step()")["exit"] == 1


def test_a_script_that_ends_sooner_is_pinned_whole(scripts):
    assert scripts.record("step(); print(w)", "--steps=2")["stopped"] is False
    assert scripts.verify("step(); step(); print(w)")["exit"] == 1
    assert scripts.record("step()", "--steps=0")["exit"] == 2
