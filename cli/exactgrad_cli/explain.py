"""exactgrad explain"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING

import click

from exactgrad_cli.options import json_option
from exactgrad_cli.output import print_json, report_line

if TYPE_CHECKING:
    from exactgrad.teach.lessons import Lesson

_IN_ASCII = str.maketrans(
    {"−": "-", "·": "*", "×": "x", "²": "^2", "ᵀ": "^T", "′": "'", "∂": "d", "±": "+-"}
    | {"≤": "<=", "≥": ">=", "≠": "!=", "…": "...", "Σ": "sum", "π": "pi", "σ": "sigma"}
    | {"μ": "mu", "θ": "theta", "Φ": "Phi", "φ": "phi"}
)


# Unknown options are let through, because -1.5 looks like one.
@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("words", nargs=-1, metavar="[OP [[NAME=]VALUE]...]")
@click.option("--steps", is_flag=True, help="Show each rounding of the worked example.")
@click.option("--html", "html_path", metavar="FILE", help="Write a page that needs no network.")
@click.option("--serve", is_flag=True, help="Serve a page to play with, to this machine only.")
@click.option(
    "--port", type=click.IntRange(0, 65535), metavar="N", help="Of --serve; by default a free one."
)
@json_option
def explain(
    words: tuple[str, ...], steps: bool, html_path: str | None, serve: bool, port: int | None
) -> None:
    """Derive the gradient of the operation OP, and work an example. Without OP, list the lessons.

    VALUEs replace the example's operands in order. Name a setting, or g, the output's gradient.

    \b
      exactgrad explain relu -1 0 2.5
      exactgrad explain matvec "[[1,2],[3,4]]" -1,0.5 g=1,0
      exactgrad explain cross_entropy 2,1,0.1 ids=2 --steps
      exactgrad explain mma chip=a100
      exactgrad explain --serve
    """
    from exactgrad.teach.lessons import LESSONS, lesson_named, tensor_cores
    from exactgrad.teach.lessons.arguments import with_arguments
    from exactgrad.teach.lessons.views import contents_lines

    for word in words:
        if word.startswith("--"):
            raise click.NoSuchOption(word[:40])
    if port is not None and not serve:
        raise click.UsageError("--port needs --serve")
    if serve and html_path is not None:
        raise click.UsageError("choose --serve or --html")
    if steps and not (words or serve):
        raise click.UsageError("--steps needs an operation, as in: exactgrad explain add --steps")
    if words and tensor_cores.is_named(words[0]):
        if serve:
            raise click.UsageError("mma has no page to play with; --html writes its lesson")
        _explain_block(words[1:], html_path)
        return
    lessons = list(LESSONS.values())
    if words:
        lessons = [with_arguments(lesson_named(words[0]), words[1:])]
    if serve:
        _serve(port or 0, lessons[0] if words else None)
        return
    report: dict[str, object] = {}
    if html_path is not None:
        from exactgrad.io.html import PAGE
        from exactgrad.teach.pictures.page import write_page

        PAGE.check_destination(html_path)
        write_page(html_path, lessons)
        report["html"] = html_path
    if words:
        report |= _explain_lesson(lessons[0], steps, is_shown=steps or html_path is None)
    else:
        report["lessons"] = [{"name": x.name, "title": x.title, "group": x.group} for x in lessons]
        if html_path is None:
            _print_lines(contents_lines(lessons))
    if html_path is not None:
        report_line(f"Wrote {html_path}")
    print_json(report)


def _serve(port: int, lesson: Lesson | None) -> None:
    from exactgrad.teach.pictures.playground import sheet_of
    from exactgrad.teach.pictures.server import PageServer

    start = sheet_of(lesson) if lesson else None
    with PageServer(port, start) as server, suppress(KeyboardInterrupt):
        report_line(f"Open {server.url} in a browser. Ctrl-C stops the server.")
        print_json({"url": server.url})
        server.serve_forever()


def _explain_lesson(lesson: Lesson, steps: bool, is_shown: bool) -> dict[str, object]:
    from exactgrad.teach import roundings
    from exactgrad.teach.lessons.example import worked_example
    from exactgrad.teach.lessons.views import lesson_json, lesson_lines

    with roundings() if steps else nullcontext() as made:
        example = worked_example(lesson)
    report = lesson_json(lesson, example)
    if is_shown:
        _print_lines(lesson_lines(lesson, example))
    if made is not None:
        _print_lines(["", "Each rounding", *str(made).splitlines()])
        report |= {"steps": [rounding.as_json() for rounding in made], "steps_cut": made.is_cut}
    return report


def _explain_block(words: tuple[str, ...], html_path: str | None) -> None:
    from exactgrad.io.files import write_atomically
    from exactgrad.io.html import PAGE
    from exactgrad.teach.lessons.tensor_cores import block_lesson

    lesson = block_lesson(words)
    if html_path is None:
        _print_lines(lesson.lines())
    else:
        PAGE.check_destination(html_path)
        write_atomically(html_path, lesson.page().encode())
        report_line(f"Wrote {html_path}")
    print_json(lesson.as_json() | ({"html": html_path} if html_path else {}))


def _print_lines(lines: Iterable[str]) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "ascii"
    has_signs = b"?" not in "Σ−ᵀ".encode(encoding, "replace")
    for line in lines:
        report_line(line if has_signs else line.translate(_IN_ASCII))
