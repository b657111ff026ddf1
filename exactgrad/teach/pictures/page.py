"""One HTML file with a tape to step through and the lessons. It loads nothing."""

from __future__ import annotations

import ast
import json
from collections.abc import Iterable, Mapping
from html import escape
from importlib.resources import files
from itertools import groupby
from typing import Any

from exactgrad import softfloat as sf
from exactgrad.io.files import PathLike, check_writable, write_atomically
from exactgrad.io.html import html_page
from exactgrad.observers import observe
from exactgrad.ops import matvec, mse, relu, tensor
from exactgrad.teach.lessons import LESSONS, Lesson, lesson_html
from exactgrad.teach.lessons.notation import nodes
from exactgrad.teach.pictures.recording import Entry, Recording, Sample, Step, shape_text
from exactgrad.teach.pictures.views import glance, html_table, svg_graph
from exactgrad.teach.rounding import HEADINGS, Roundings, table_row

_CONTROLS = """<div class="controls scripted">
<button id="back" type="button">← Back</button>
<input id="position" type="range" min="0" value="0" aria-label="Step" autocomplete="off">
<button id="next" type="button">Next →</button></div>
<div class="caption scripted"><p id="status" role="status" aria-live="polite"></p>
<a id="lesson" hidden></a></div>"""
_DETAILS = """<p class="legend"><span class="value">Values</span> flow forward and
<span class="gradient">gradients</span> backward; the graph rounds them for room.
A dashed box needs no gradient.
<span class="scripted">Step with ← and →. Choose a number below to see its bits.</span></p>
<div id="cards" class="scripted"></div>
<div id="bits" class="scripted" aria-live="polite"></div>"""

_ABOUT = (
    "A network with one hidden layer needs four identities: "
    "matrix times vector, addition, ReLU and mean squared error."
)


def write_page(path: PathLike, lessons: Iterable[Lesson] | Mapping[str, Lesson]) -> None:
    """The lessons, after the tape of a small MLP."""
    check_writable(path)
    chosen = list(lessons.values() if isinstance(lessons, Mapping) else lessons)
    write_atomically(path, course_html(chosen).encode())


def course_html(lessons: list[Lesson]) -> str:
    return page_html("Backpropagation, bit by bit", _ABOUT, _mlp_recording(), lessons)


def lessons_of(recording: Recording) -> list[Lesson]:
    used = {entry.op for entry in recording.entries}
    return [lesson for name, lesson in LESSONS.items() if name in used]


def page_html(
    title: str,
    about: str,
    recording: Recording | None,
    lessons: list[Lesson],
    form: str = "",
    made: Roundings | None = None,
) -> str:
    """`form` is markup that stands above the tape; `made` has the roundings of the whole tape."""
    assets = files("exactgrad.teach.pictures")
    style, script = ((assets / name).read_text("utf-8") for name in ("page.css", "page.js"))
    tape = ""
    if recording is not None:
        stepper = _stepper_html(recording, {lesson.name: lesson for lesson in lessons})
        rounded = "" if made is None else _roundings_html(made)
        tape = (
            f'<section id="tape" aria-label="The tape" tabindex="-1">{stepper}{rounded}</section>'
        )
    body = f"""<header><h1>{escape(title)}</h1>{'<a href="#lessons">Lessons</a>' if lessons else ""}
<p>{escape(about)}</p></header>
<main>{form}
{tape}
{_lessons_html(lessons) if lessons else ""}
</main>"""
    return html_page(title, body, style, tape and script, has_form=bool(form))


def _roundings_html(made: Roundings) -> str:
    """A body for each step, which page.js also shows beside that step."""
    parts = ["<thead><tr>", *(f"<th>{heading}</th>" for heading in HEADINGS), "</tr></thead>"]
    for (run, op, phase), members in groupby(made, lambda r: (r.run, r.op, r.phase)):
        parts.append(f'<tbody data-step="{run}"><tr><th colspan="5">{op}, {phase}</th></tr>')
        for cells in map(table_row, members):
            parts += ["<tr>", *(f"<td>{escape(cell)}</td>" for cell in cells), "</tr>"]
        parts.append("</tbody>")
    note = f"<p>Only the first {len(made):,} roundings are shown.</p>" if made.is_cut else ""
    return (
        f'{note}<details id="roundings"><summary>Every rounding</summary>'
        f'<div class="wide" tabindex="0"><table>{"".join(parts)}</table></div></details>'
    )


def _lessons_html(lessons: list[Lesson]) -> str:
    groups: dict[str, list[Lesson]] = {}
    for lesson in lessons:
        groups.setdefault(lesson.group, []).append(lesson)
    contents, articles = [], []
    for group, members in groups.items():
        names = [escape(lesson.name) for lesson in members]
        links = "".join(f'<a href="#lesson-{name}">{name}</a>' for name in names)
        contents.append(f"<p><b>{escape(group)}</b>{links}</p>")
        articles += [f"<h2>{escape(group)}</h2>", *map(_article, members)]
    return (
        '<div class="course"><nav id="lessons" aria-label="Lessons" tabindex="-1"><h2>Lessons</h2>'
        f"{''.join(contents)}</nav><div>{''.join(articles)}</div></div>"
    )


def _article(lesson: Lesson) -> str:
    name = escape(lesson.name)
    return (
        f'<article id="lesson-{name}" tabindex="-1"><h3>{escape(lesson.title)} <code>{name}</code>'
        f"</h3>{lesson_html(lesson)}"
        '<footer><a href="#tape">Back to the tape</a><a href="#lessons">All lessons</a></footer>'
        "</article>\n"
    )


def _stepper_html(recording: Recording, lessons: Mapping[str, Lesson]) -> str:
    """The markup, and the data for page.js. `lessons` has those that a step may link to."""
    graphs = "".join(svg_graph(recording.entries, across=across) for across in (True, False))
    data = {
        "entries": [_entry(entry) for entry in recording.entries],
        "steps": [_step(step, lessons) for step in recording.steps],
    }
    # With no "<" left, no name can end the script element.
    encoded = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return (
        f'<div class="bar">{_CONTROLS}</div>'
        f'<div id="graph" tabindex="0" role="group" aria-label="Graph">{graphs}</div>{_DETAILS}'
        + (recording.note and f"<p>{recording.note}</p>")
        + '<details><summary>The whole tape as a table</summary><div class="wide" tabindex="0">'
        f"{html_table(recording)}</div></details>"
        f'<script id="tape-data" type="application/json">{encoded}</script>'
    )


def _sample(sample: Sample) -> dict[str, Any]:
    rows = [[[sf.to_decimal(bits), f"{bits:08X}"] for bits in row] for row in sample.rows]
    return {"rows": rows, "glance": glance(sample), "whole": sample.is_whole}


def _entry(entry: Entry) -> dict[str, Any]:
    return {
        "name": entry.name,
        "about": f"{entry.origin} · {shape_text(entry.value.shape)}",
        "rank": len(entry.value.shape),
        "operands": [operand.index for operand in entry.operands],
        "value": _sample(entry.value),
    }


def _step(step: Step, lessons: Mapping[str, Lesson]) -> dict[str, Any]:
    entry = step.entry
    lesson = lessons.get(entry.op) if entry and step.kind != "seed" else None
    return {
        "kind": step.kind,
        "entry": entry and entry.index,
        "text": _sentence(step),
        "lesson": lesson and lesson.name,
        "names": list(_names(lesson, entry).items()) if lesson and entry else [],
        "totals": [[target.index, _sample(total)] for target, total in step.totals.items()],
    }


def _names(lesson: Lesson, entry: Entry) -> dict[str, str]:
    """The graph's name for each of the lesson's. One that the graph has taken gets a prime."""
    tensors = {"y": entry.name}
    if len(lesson.operands) <= len(entry.operands):  # any more are optional, such as a bias
        tensors |= {name: x.name for name, x in zip(lesson.operands, entry.operands, strict=False)}
    names = tensors | {f"d{name}": f"d{own}" for name, own in tensors.items()}
    names["g"] = names.pop("dy")
    used = {node.id for node in nodes(lesson.equations) if isinstance(node, ast.Name)}
    return {name: f"{name}′" for name in sorted(used & set(names.values()))} | names


def _sentence(step: Step) -> str:
    entry = step.entry
    if entry is None:
        return "The rules of operations that were left out add to these gradients."
    if step.kind == "forward":
        return f"{entry.name} = {entry.call}"
    if step.kind == "seed":
        return f"The sweep starts with the gradient of {entry.name}: {step.totals[entry].text()}."
    *others, last = (target.name for target in step.totals)
    targets = f"{', '.join(others)} and {last}" if others else last
    return f"{entry.op} passes the gradient of {entry.name} back to {targets}."


def _mlp_recording() -> Recording:
    """The tape on the page of lessons."""
    # Easy to follow by hand, yet some results round, and ReLU shuts one hidden unit.
    x, target = tensor([1, 2]), tensor([1, 0])
    w1 = tensor([["0.5", "0.25"], ["-1", "0.25"], ["0.1", "0.2"]], requires_grad=True)
    b1 = tensor(["0.5", "0.25", "0.1"], requires_grad=True)
    w2 = tensor([["1", "-0.5", "0.5"], ["0.5", "2", "0.25"]], requires_grad=True)
    b2 = tensor(["0.2", "-0.4"], requires_grad=True)
    recording = Recording()
    with observe(recording):
        u = matvec(w1, x)
        z = u + b1
        h = relu(z)
        v = matvec(w2, h)
        y = v + b2
        loss = mse(y, target)
        loss.backward()
    recording.name(x=x, W1=w1, b1=b1, u=u, z=z, h=h)
    recording.name(W2=w2, b2=b2, v=v, y=y, target=target, loss=loss)
    return recording
