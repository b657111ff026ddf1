"""One HTML file with a tape to step through and the lessons. It loads nothing."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterable, Mapping
from html import escape
from importlib.resources import files

from exactgrad.io.files import PathLike, check_writable, write_atomically
from exactgrad.teach.lessons import Lesson, lesson_html
from exactgrad.teach.pictures.example import ABOUT, mlp_recording
from exactgrad.teach.pictures.recording import Recording
from exactgrad.teach.pictures.stepper import stepper_html


def write_page(path: PathLike, lessons: Iterable[Lesson] | Mapping[str, Lesson]) -> None:
    """The lessons, after the tape of a small MLP."""
    check_writable(path)
    chosen = list(lessons.values() if isinstance(lessons, Mapping) else lessons)
    page = page_html("Backpropagation, bit by bit", ABOUT, mlp_recording(), chosen)
    write_atomically(path, page.encode())


def page_html(title: str, about: str, recording: Recording, lessons: list[Lesson]) -> str:
    assets = files("exactgrad.teach.pictures")
    style, script = ((assets / name).read_text("utf-8") for name in ("page.css", "page.js"))
    policy = (
        f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; "
        "base-uri 'none'; form-action 'none'"
    )
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(title)}</title>
<style>{style}</style>
</head>
<body>
<header><h1>{escape(title)}</h1>{'<a href="#lessons">Lessons</a>' if lessons else ""}
<p>{escape(about)}</p></header>
<main>
<section id="tape" aria-label="The tape" tabindex="-1">
{stepper_html(recording, {lesson.name for lesson in lessons})}
</section>
{_lessons_html(lessons) if lessons else ""}
</main>
<script>{script}</script>
</body>
</html>
"""


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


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
