"""A lesson for the terminal, for the page and for programs."""

import ast
import re
import textwrap
from collections.abc import Iterator, Sequence
from html import escape
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from exactgrad import softfloat as sf
from exactgrad.io.text import table
from exactgrad.teach.lessons.example import Example, steps_apart, worked_example
from exactgrad.teach.lessons.lesson import Lesson
from exactgrad.teach.lessons.notation import (
    as_mathml,
    as_text,
    elements,
    line_as_mathml,
    sides_as_text,
)
from exactgrad.tensors import Tensor

WIDTH = 80
_SHAPES = "Shapes, in the example"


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
    yield "How a GPU's tensor cores add: exactgrad explain mma"
    yield f"Start with: exactgrad explain {lessons[0].name}"


def lesson_lines(lesson: Lesson, example: Example) -> Iterator[str]:
    yield f"{lesson.name}: {lesson.title}"
    yield ""
    yield from _wrapped(lesson.legend)
    for heading, formulas in _formulas(lesson).items():
        yield from ("", heading, *(f"  {as_text(formula)}" for formula in formulas))
    shapes, remark = _shapes(lesson, example)
    yield from ("", _SHAPES, *(f"  {row}" for row in table(shapes)), *_wrapped(remark, "  "), "")
    for heading, passages in lesson.sections.items():
        yield heading
        for text, lines in passages:
            yield from [*_wrapped(text, "  "), ""] if text else []
            for number, line in lines.items():
                yield from _numbered(number, line)
            yield from [""] if lines else []
    yield _example_heading(lesson)
    tables = list(_tables(example))
    margin = max(len(label) for label, _ in tables)
    for label, rows in tables:
        width = max(len(cell) for row in rows for cell in row)  # one for all columns, as in numpy
        for number, row in enumerate(rows):
            start = f"{label:>{margin}} =" if number == 0 else " " * (margin + 2)
            yield f"  {start} {'  '.join(cell.rjust(width) for cell in row)}"
    yield from ("", *_wrapped(example.verdict, "  "))


def _numbered(number: int, line: str) -> Iterator[str]:
    """A chain has a row for each step, with the signs under each other if there is room."""
    first, *others = sides_as_text(line)
    start = f"{f'({number})':>7}  {first}"
    indent = len(start)
    if indent + 3 + max(map(len, others)) > WIDTH:
        indent = 10
        yield start
    else:
        yield f"{start} = {others.pop(0)}"
    yield from (f"{'':{indent}} = {side}" for side in others)


def _shapes(lesson: Lesson, example: Example) -> tuple[list[tuple[str, str]], str]:
    """A table of the example's shapes, and how to read the Jacobians'."""

    def sizes(x: Tensor) -> str:
        return " × ".join(map(str, x.shape)) or "scalar"

    def indexed(name: str, x: Tensor) -> str:
        uses = (at for known, at in elements(lesson.equations) if known == name)
        plain = ([i.id for i in at if isinstance(i, ast.Name)] for at in uses)
        indices = next((names for names in plain if len(names) == x.ndim), None)
        return f"{sizes(x)}  over {', '.join(indices)}" if indices else sizes(x)

    def axes(x: Tensor) -> str:
        return f"({sizes(x)})" if len(x.shape) > 1 else str(x.numel())

    y, operands = example.results["y"], {name: example.inputs[name] for name in lesson.operands}
    rows = [(f"{name}, d{name}", indexed(name, x)) for name, x in operands.items()]
    rows.append(("y, g", indexed("y", y)))
    rows += [(f"∂y/∂{name}", f"{axes(y)} × {axes(x)}") for name, x in operands.items()]
    remark = "A Jacobian has a row for each output and a column for each input."
    if not any(elements(lesson.equations)):
        remark += (
            " This operation works element by element, so without broadcasting its Jacobian is"
            " diagonal. The lines below are for one element."
        )
    return rows, remark


def lesson_html(lesson: Lesson) -> str:
    """An escaped fragment, without the lesson's heading."""
    example, parts = worked_example(lesson), [f"<p>{escape(lesson.legend)}</p>"]
    for heading, formulas in _formulas(lesson).items():
        parts += [_label(heading), *map(as_mathml, formulas)]
    shapes, remark = _shapes(lesson, example)
    body = "".join(f"<tr><th>{names}</th><td>{sizes}</td></tr>" for names, sizes in shapes)
    parts += [_label(_SHAPES), f'<table class="shapes">{body}</table>', _prose(remark)]
    for heading, passages in lesson.sections.items():
        parts.append(_label(heading))
        for text, lines in passages:
            parts += [_prose(text)] if text else []
            parts += [
                f'<p class="line"><span>({number})&#8195;</span>'
                f"<span>{line_as_mathml(line)}</span></p>"
                for number, line in lines.items()
            ]
    parts += [_label(_example_heading(lesson)), '<div class="example">']
    for label, rows in _tables(example):
        cells = ("".join(f"<td>{escape(cell)}</td>" for cell in row) for row in rows)
        body = "".join(f"<tr>{row}</tr>" for row in cells)
        parts.append(f"<table><caption>{escape(label)}</caption>{body}</table>")
    return "\n".join([*parts, "</div>", f"<p>{escape(example.verdict)}</p>"])


def lesson_json(lesson: Lesson, example: Example) -> dict[str, Any]:
    results = {name: _array_json(x.bits()) for name, x in example.results.items()}
    for name, bits in example.expected.items():
        results[name] |= {
            "formula": _array_json(bits),
            "ulp": steps_apart(example.results[name], bits),
            "error_ulp": example.errors[name],
        }
    return {
        "name": lesson.name,
        "title": lesson.title,
        "group": lesson.group,
        **{part: list(map(as_text, lines)) for part, lines in lesson.formulas.items()},
        "is_derivative": lesson.is_derivative,
        "derivation": [
            paragraph
            for text, lines in lesson.passages
            for paragraph in (text, *(f"({n}) {_chain(line)}" for n, line in lines.items()))
            if paragraph
        ],
        "lines": [
            {"number": number, "section": heading, "sides": sides_as_text(line)}
            for heading, passages in lesson.sections.items()
            for passage in passages
            for number, line in passage.lines.items()
        ],
        "settings": {name: _spelled(value) for name, value in lesson.settings.items()},
        "inputs": {name: _array_json(x.bits()) for name, x in example.inputs.items()},
        "results": results,
        "verdict": example.verdict,
    }


def _formulas(lesson: Lesson) -> dict[str, list[str]]:
    backward = "Gradient" if lesson.is_derivative else "Backward rule (not the true derivative)"
    return dict(zip(("Forward", backward), lesson.formulas.values(), strict=True))


def _chain(line: str) -> str:
    return " = ".join(sides_as_text(line))


def _prose(text: str) -> str:
    subscripted = re.sub(r"(?<=\w)\[([\w,]+)\]", r"<sub>\1</sub>", escape(text))
    return f"<p>{subscripted}</p>"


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
        if name in example.expected and steps_apart(x, example.expected[name]):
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
