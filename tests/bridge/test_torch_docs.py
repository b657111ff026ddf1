"""The Python examples of the pages that need PyTorch run as they are printed."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from support.goldens import exactgrad
from test_docs import run_examples

PAGES = sorted((Path(__file__).resolve().parents[2] / "docs").glob("torch*.md"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page)


def test_the_audit_goes_as_it_is_told(tmp_path, monkeypatch):
    text = (PAGES[0].parent / "torch-walkthrough.md").read_text(encoding="utf-8")
    (tmp_path / "author").mkdir()
    monkeypatch.chdir(tmp_path / "author")
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "author")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "author@example.org")
    for source, name in re.findall(r"(?s)```python\n(# (\S+)\n.*?)```", text):
        Path(name).write_text(source, encoding="utf-8")
    statuses = []
    for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ |```).*\n)*)", text):
        program, *args = shlex.split(command)
        if program == "exactgrad":
            result = exactgrad(*args)
            pattern = "(?s:.*)".join(map(re.escape, re.split("(?m)^…\n|…", shown)))
            assert re.fullmatch(pattern, result.output), result.output
            statuses.append(result.exit_code)
        elif program == "cd":
            monkeypatch.chdir(*args)
        else:
            subprocess.run(command, shell=True, check=True)
    assert statuses == [0, 0, 0, 1]
    assert "exactgrad: SAME" in Path("review.html").read_text(encoding="utf-8")
