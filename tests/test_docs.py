"""The README and the manual: examples run as printed, links resolve, and no name is left out."""

import importlib
import re
import shlex
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

import exactgrad as eg
from exactgrad.goldens import bundled
from exactgrad.ops.define import OPERATIONS
from exactgrad_cli.main import main

ROOT = Path(__file__).resolve().parents[1]
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# tests/bridge runs the pages that need PyTorch.
PAGES = [page for page in MANUAL if not page.name.startswith("torch")]
WITH_COMMANDS = {"README.md", "differences.md", "teaching.md", "tutorial.md"}
# Its output depends on the processor and on numpy's BLAS.
MACHINE_DEPENDENT = "reveal numpy.dot"
_FENCED = re.compile(r"^ *```.*?^ *```$", re.MULTILINE | re.DOTALL)
_BLOCK = re.compile(r"^ *```python\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
_COMMAND = re.compile(r"^\$ exactgrad (.*)\n((?:(?!\$ |```).*\n)*)", re.MULTILINE)
_TIME = re.compile(r"\d+\.\d s$", re.MULTILINE)


def run_examples(page):
    """In one namespace, so that a block may continue the one before.

    A block that begins with `# NAME.py` is also saved as that file, for the page's commands.
    """
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in _BLOCK.finditer(text):
        if named := re.match(r"# (\w+\.py)\n", block[1]):
            Path(named[1]).write_text(block[1], encoding="utf-8")
            importlib.invalidate_caches()
        lines_above = "\n" * text.count("\n", 0, block.start(1))  # for tracebacks
        exec(compile(lines_above + textwrap.dedent(block[1]), str(page), "exec"), namespace)


@pytest.mark.parametrize("numerics", [1, 2])
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_commands_print_what_is_shown(page, numerics, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    threads = eg.get_num_threads()
    try:
        with eg.use_numerics(numerics):
            run_examples(page)
            check_commands(page)
    finally:
        eg.set_num_threads(threads)


def test_the_lab_runs_as_a_student_saves_it(tmp_path):
    """Its files are only saved, so the other blocks must import what they use."""
    for block in _BLOCK.findall((ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")):
        named = re.match(r"# (\w+\.py)\n", block)
        with (tmp_path / (named[1] if named else "lab.py")).open("a", encoding="utf-8") as file:
            file.write(block)
    subprocess.run([sys.executable, "lab.py"], cwd=tmp_path, check=True)


def test_a_broken_example_fails_at_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 0\n```\n\n- item\n  ```python\n  1 / x\n  ```\n")
    with pytest.raises(ZeroDivisionError) as caught:
        run_examples(page)
    assert caught.traceback[-1].lineno + 1 == 7


@pytest.mark.parametrize(
    ("page", "names"), [("api.md", eg.__all__), ("numerics.md", set(OPERATIONS) - {"index"})]
)
def test_no_name_is_left_out(page, names):
    spans = re.findall(r"`([^`\n]+)`", (ROOT / "docs" / page).read_text(encoding="utf-8"))
    assert set(names) - set(re.findall(r"\w+", " ".join(spans))) == set()


def prose(page):
    return _FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    without_code = re.sub(r"`[^`]*`", "", prose(page))
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", without_code):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_links_resolve(page):
    assert list(broken_links(page)) == []


def test_a_broken_link_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# It's `so`\n```sh\n# comment\n```\n[a](#its-so) [`b`](page.md#comment) [c](gone.md)\n"
        "[d](https://example.org) `f[0](x)`\n"
    )
    assert list(broken_links(page)) == ["page.md#comment", "gone.md"]


def test_every_command_and_option_is_named():
    manual = " ".join(page.read_text(encoding="utf-8") for page in MANUAL)
    named = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", manual))
    context = click.Context(main)
    for name in main.list_commands(context):
        assert f"| [`{name}`](" in prose(ROOT / "docs" / "cli.md")
        options = [p for p in main.get_command(context, name).params if isinstance(p, click.Option)]
        assert {flag for p in options for flag in (*p.opts, *p.secondary_opts)} <= named, name


def test_every_golden_extra_and_make_target_is_listed():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    targets = re.search(r"\.PHONY:(.*)", (ROOT / "Makefile").read_text(encoding="utf-8"))[1]
    for page, spans in {
        "goldens.md": [f"`{name}`" for name in bundled.every()],
        "cli.md": [f"| `{extra}` |" for extra in project["optional-dependencies"]],
        "architecture.md": [f"| `make {target}` |" for target in targets.split()],
    }.items():
        text = prose(ROOT / "docs" / page)
        assert [span for span in spans if span not in text] == [], page


def check_commands(page):
    """Each prints what the page shows. A line `…` stands for any lines, and times may differ."""
    shown = _COMMAND.findall(page.read_text(encoding="utf-8"))
    assert bool(shown) == (page.name in WITH_COMMANDS)
    for command, output in shown:
        if command == MACHINE_DEPENDENT:
            continue
        pattern = "(?:.*\n)*".join(map(re.escape, _TIME.sub("TIME", output).split("…\n")))
        printed = CliRunner().invoke(main, shlex.split(command)).output
        assert re.fullmatch(pattern, _TIME.sub("TIME", printed)), printed


def test_other_output_than_is_shown_fails(tmp_path):
    page = tmp_path / "README.md"
    readme = (ROOT / page.name).read_text(encoding="utf-8")
    page.write_text(readme.replace("100 steps", "101 steps"), encoding="utf-8")
    with pytest.raises(AssertionError, match="100 steps"):
        check_commands(page)


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\|.*?\| \[.*?\]\(docs/(\S+)\) \|", prose(MANUAL[0]), re.MULTILINE)
    assert sorted(listed) == [page.name for page in MANUAL[1:]]
