"""One HTML file with a tape to step through and the lessons. It loads nothing."""

from __future__ import annotations

import json
from collections.abc import Container, Iterable, Mapping
from html import escape
from importlib.resources import files
from typing import Any

from exactgrad import softfloat as sf
from exactgrad.io.files import PathLike, check_writable, write_atomically
from exactgrad.io.html import html_page
from exactgrad.observers import observe
from exactgrad.ops import matvec, mse, relu, tensor
from exactgrad.teach.lessons import Lesson, lesson_html
from exactgrad.teach.pictures.recording import Entry, Recording, Sample, Step, shape_text
from exactgrad.teach.pictures.views import glance, html_table, svg_graph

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
    page = page_html("Backpropagation, bit by bit", _ABOUT, _mlp_recording(), chosen)
    write_atomically(path, page.encode())


def page_html(title: str, about: str, recording: Recording, lessons: list[Lesson]) -> str:
    assets = files("exactgrad.teach.pictures")
    style, script = ((assets / name).read_text("utf-8") for name in ("page.css", "page.js"))
    body = f"""<header><h1>{escape(title)}</h1>{'<a href="#lessons">Lessons</a>' if lessons else ""}
<p>{escape(about)}</p></header>
<main>
<section id="tape" aria-label="The tape" tabindex="-1">
{_stepper_html(recording, {lesson.name for lesson in lessons})}
</section>
{_lessons_html(lessons) if lessons else ""}
</main>"""
    return html_page(title, body, style, script)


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


def _stepper_html(recording: Recording, lessons: Container[str]) -> str:
    """The markup, and the data for page.js. `lessons` has the names that a step may link to."""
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


def _step(step: Step, lessons: Container[str]) -> dict[str, Any]:
    entry = step.entry
    has_lesson = entry and step.kind != "seed" and entry.op in lessons
    return {
        "kind": step.kind,
        "entry": entry and entry.index,
        "text": _sentence(step),
        "lesson": entry.op if entry and has_lesson else None,
        "totals": [[target.index, _sample(total)] for target, total in step.totals.items()],
    }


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
