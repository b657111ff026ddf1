"""A lesson for the terminal, for the page and for programs."""

import textwrap
from collections.abc import Iterator, Sequence
from html import escape
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from exactgrad import softfloat as sf
from exactgrad.io.text import table
from exactgrad.teach.lessons.example import Example, ulps, worked_example
from exactgrad.teach.lessons.lesson import Lesson
from exactgrad.teach.lessons.notation import as_mathml, as_text

WIDTH = 80


class _Table(NamedTuple):
    label: str
    rows: list[list[str]]


def _wrapped(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(
        text, WIDTH, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
    )


def contents_lines(lessons: Sequence[Lesson]) -> Iterator[str]:
    rows = zip(lessons, table((lesson.name, lesson.title) for lesson in lessons), strict=True)
    for group, members in groupby(rows, lambda row: row[0].group):
        yield from (group, *(f"  {line}" for _, line in members), "")
    yield f"Start with: exactgrad explain {lessons[0].name}"


def lesson_lines(lesson: Lesson, example: Example) -> Iterator[str]:
    yield f"{lesson.name}: {lesson.title}"
    yield ""
    yield from _wrapped(lesson.legend)
    for heading, formulas in _formulas(lesson).items():
        yield from ("", heading, *(f"  {as_text(formula)}" for formula in formulas))
    yield from ("", "Derivation")
    for paragraph in lesson.paragraphs:
        yield from (*_wrapped(paragraph, "  "), "")
    yield _example_heading(lesson)
    tables = list(_tables(example))
    margin = max(len(label) for label, _ in tables)
    for label, rows in tables:
        width = max(len(cell) for row in rows for cell in row)  # one for all columns, as in numpy
        for number, row in enumerate(rows):
            start = f"{label:>{margin}} =" if number == 0 else " " * (margin + 2)
            yield f"  {start} {'  '.join(cell.rjust(width) for cell in row)}"
    yield from ("", *_wrapped(example.verdict, "  "))


def lesson_html(lesson: Lesson) -> str:
    """An escaped fragment, without the lesson's heading."""
    example, parts = worked_example(lesson), [f"<p>{escape(lesson.legend)}</p>"]
    for heading, formulas in _formulas(lesson).items():
        parts += [_label(heading), *map(as_mathml, formulas)]
    parts += [_label("Derivation"), *(f"<p>{escape(text)}</p>" for text in lesson.paragraphs)]
    parts += [_label(_example_heading(lesson)), '<div class="example">']
    for label, rows in _tables(example):
        cells = ("".join(f"<td>{escape(cell)}</td>" for cell in row) for row in rows)
        body = "".join(f"<tr>{row}</tr>" for row in cells)
        parts.append(f"<table><caption>{escape(label)}</caption>{body}</table>")
    return "\n".join([*parts, "</div>", f"<p>{escape(example.verdict)}</p>"])


def lesson_json(lesson: Lesson, example: Example) -> dict[str, Any]:
    results = {name: _array_json(x.bits()) for name, x in example.results.items()}
    for name, bits in example.expected.items():
        results[name] |= {"formula": _array_json(bits), "ulp": ulps(example.results[name], bits)}
    return {
        "name": lesson.name,
        "title": lesson.title,
        "group": lesson.group,
        **{part: list(map(as_text, lines)) for part, lines in lesson.formulas.items()},
        "is_derivative": lesson.is_derivative,
        "derivation": lesson.paragraphs,
        "settings": {name: _spelled(value) for name, value in lesson.settings.items()},
        "inputs": {name: _array_json(x.bits()) for name, x in example.inputs.items()},
        "results": results,
        "verdict": example.verdict,
    }


def _formulas(lesson: Lesson) -> dict[str, list[str]]:
    backward = "Gradient" if lesson.is_derivative else "Backward rule (not the true derivative)"
    return dict(zip(("Forward", backward), lesson.formulas.values(), strict=True))


def _label(text: str) -> str:
    return f'<p class="label"><strong>{escape(text)}</strong></p>'


def _example_heading(lesson: Lesson) -> str:
    settings = "".join(f", {name}={_spelled(value)}" for name, value in lesson.settings.items())
    return f"Worked example{settings}"


def _spelled(setting: Any) -> str:
    """As it is typed on the command line."""
    if isinstance(setting, slice):
        ends = setting.start, setting.stop, setting.step
        return ":".join("" if end is None else str(end) for end in ends).removesuffix(":")
    if isinstance(setting, list | tuple):
        items = ",".join(map(_spelled, setting))
        return f"[{items}]" if isinstance(setting, list) else items
    return "..." if setting is ... else str(setting)


def _tables(example: Example) -> Iterator[_Table]:
    *operands, g = example.inputs.items()
    y, *gradients = example.results.items()
    for name, values in example.tables.items():
        yield from _matrices(name, np.asarray(values), str)
    for name, x in (*operands, y, g, *gradients):
        yield from _matrices(name, x.bits(), sf.to_decimal)
        if name in example.expected and ulps(x, example.expected[name]):
            yield from _matrices(f"formula's {name}", example.expected[name], sf.to_decimal)


def _matrices(name: str, array: Any, spell: Any) -> Iterator[_Table]:
    array = np.atleast_2d(array)
    for at in np.ndindex(array.shape[:-2]):
        label = f"{name}[{','.join(map(str, at))}]" if at else name
        yield _Table(label, [[spell(int(x)) for x in row] for row in array[at]])


def _array_json(bits: Any) -> dict[str, Any]:
    """Row-major, and as text, because JSON has no NaN or infinity."""
    patterns = [int(x) for x in bits.flat]
    return {
        "shape": list(bits.shape),
        "values": [sf.to_decimal(x) for x in patterns],
        "bits": [f"{x:08X}" for x in patterns],
    }
