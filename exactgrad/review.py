"""The page that `verify --report` writes for a reviewer: claim, verdict, coverage and place."""

import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from datetime import UTC, datetime
from html import escape
from shlex import join
from typing import NamedTuple

from exactgrad import softfloat as sf
from exactgrad.backends.selection import BACKEND_NAMES
from exactgrad.goldens.golden import GRADIENTS, OUTPUTS, STATE, hex_bits
from exactgrad.goldens.targets import Target
from exactgrad.io.files import Output, write_atomically
from exactgrad.io.html import PAGE, html_page
from exactgrad.io.privacy import anonymous, secrets
from exactgrad.io.text import counted, printable, table
from exactgrad.provenance import SECTIONS, Facts, brief, machine
from exactgrad.verify import Result

TITLE = "Verification by exactgrad"
_MARKDOWN = Output("report", f"# {TITLE}".encode())
_MOST_ROWS = 30  # of one section of the provenance
_NOUNS = {OUTPUTS: "output", GRADIENTS: "gradient", STATE: "state tensor"}
_STYLE = """
:root { color-scheme: light dark; font: 100%/1.5 system-ui, sans-serif; }
body { max-width: 60rem; margin: auto; padding: 1rem; }
h1 { font-size: 1.5rem; }
h2 { margin-top: 2rem; border-bottom: 1px solid; font-size: 1.25rem; overflow-wrap: anywhere; }
h3 { margin-bottom: 0; font-size: 1rem; }
pre { margin: 0.3rem 0; font-size: 0.85rem; white-space: pre-wrap; overflow-wrap: anywhere; }
"""


class Section(NamedTuple):
    level: int
    heading: str  # never a user's text
    lines: Sequence[str]


class Review:
    """HTML, or Markdown for a name that ends in .md or .txt."""

    def __init__(self, path: str, keep: Sequence[str] = ()) -> None:
        self._path, self._is_html = (
            os.path.abspath(path),
            not path.lower().endswith((".md", ".txt")),
        )
        (PAGE if self._is_html else _MARKDOWN).check_destination(path, keep)
        self._sections: list[Section] = []
        self._secrets = secrets()
        # An earlier run's "same" must not outlive this one, however it ends.
        if os.path.isfile(path) or not os.path.exists(path):
            self.write("COULD NOT CHECK", ["The run failed or was stopped before its verdict."])

    def add(self, targets: Sequence[Target], result: Result) -> None:
        report, hidden = result.report, self._hidden()
        target = next(target for target in targets if target.name == report["golden"])
        backend, origins = report["backend"], result.origins
        verdict = [f"{report['status'].upper()}: {result.summary.strip()}", *result.details]
        self._sections += [
            Section(2, f"{report['status'].capitalize()} on {backend}", ()),
            Section(3, "The claim", table(_claim(target, hidden))),
            Section(3, "The verdict", [anonymous(line, hidden) for line in verdict]),
        ]
        if report["status"] != "skipped":
            now = origins.now if origins else {"machine": machine() | {"backend": backend}}
            place = list(_place(origins.recorded if origins else None, now))
            place += ["The steps ran on the workers of a cluster."] if "workers" in report else []
            self._sections += [
                Section(3, "What was covered", list(_coverage(target, result))),
                Section(3, "Where it ran", place),
            ]

    def write(self, verdict: str, summary: Sequence[str] = ()) -> None:
        hidden, date = self._hidden(), f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"
        opening = [date, *(anonymous(line, hidden) for line in summary)]
        title = f"{TITLE}: {verdict}"
        sections = [Section(1, title, opening), *self._sections]
        if self._is_html:
            text = html_page(title, "\n".join(map(_html, sections)), _STYLE)
        else:
            text = "\n".join(map(_markdown, sections))
        write_atomically(self._path, text.encode())

    def _hidden(self) -> set[str]:
        """A backend's name is ours to tell, even if EXACTGRAD_BACKEND holds it too."""
        return (self._secrets | secrets()) - set(BACKEND_NAMES)


def _claim(target: Target, hidden: Collection[str]) -> Iterator[tuple[str, str]]:
    golden, header = target.golden, target.golden.header
    yield "golden", anonymous(target.name, hidden)
    if target.command:
        yield "script", join(anonymous(word, hidden) for word in target.command)
    yield "recipe", f"{header.recipe}, version {header.recipe_version}"
    for key, value in header.settings.items():
        words = value if isinstance(value, list) else [value]
        if text := " ".join(anonymous(str(word), hidden) for word in words):
            yield f"setting {key}", text
    yield "arithmetic", f"numerics version {header.numerics}, order {header.order}"
    for role, file in header.data.items():
        yield f"data {role}", f"{file.size:,} bytes, SHA-256 {file.sha256}"
    yield "steps", f"{golden.steps:,}"
    if (loss := golden.entries[-1].loss) is not None:
        yield "last loss", f"{sf.to_decimal(loss)} ({hex_bits(loss)})"
    yield "digest", golden.digest


def _coverage(target: Target, result: Result) -> Iterator[str]:
    golden, report = target.golden, result.report
    span = report["stretch"] or {"first_step": 1, "last_step": golden.steps}
    difference = report["difference"]
    last = min(difference["step"], golden.steps) if difference else span["last_step"]
    yield f"Steps {span['first_step']:,} to {last:,} of {golden.steps:,} were compared, bit by bit."
    kinds = Counter(pin.kind for pin in golden.entries[-1].pins)
    parts = ["the loss"] if golden.entries[-1].loss is not None else []
    parts += [counted(kinds[kind], noun) for kind, noun in _NOUNS.items() if kinds[kind]]
    yield f"The golden pins every step. In the last: {', '.join(parts)}."
    if golden.ending:
        values = counted(len(golden.ending), "tensor")
        yield f"It pins {values} that the script read, saved or held after that."
    if golden.is_stopped:
        yield f"Not covered: whatever the script does after step {golden.steps:,}."
    yield from (f"Not covered: {cause}." for cause in golden.partial)
    if target.command:
        yield "Not covered: printed text, and arithmetic in Python, numpy or C that no step uses."
    yield "Nothing is signed: a pass shows that two runs agree, not who made them."


def _place(recorded: Facts | None, now: Facts) -> Iterator[str]:
    runs = [now, recorded] if recorded else [now]
    rows = [("", "this run", "the recording")] if recorded else []
    for section in sorted(SECTIONS, key=lambda name: name != "machine"):
        names = list({name: None for run in runs for name in run.get(section, ())})
        for name in names[:_MOST_ROWS]:
            here, *there = (brief(run[section].get(name, "-")) for run in runs)
            other = "" if not there else "the same" if there == [here] else there[0]
            rows.append((name, here, other))
        if names[_MOST_ROWS:]:
            rows.append((f"and {len(names) - _MOST_ROWS:,} more {section}", "", ""))
    yield from table(rows)


def _html(section: Section) -> str:
    level, heading, lines = section
    text = "\n".join(escape(printable(line)) for line in lines)
    return f"<h{level}>{escape(heading)}</h{level}>" + (f"\n<pre>{text}</pre>" if lines else "")


def _markdown(section: Section) -> str:
    """Indented, so that no user's text is markup."""
    level, heading, lines = section
    block = "".join(f"    {printable(line)}\n" for line in lines)
    return f"{'#' * level} {heading}\n" + (f"\n{block}" if lines else "")
