"""exactgrad audit"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

import click

from exactgrad_cli.errors import INTERRUPTED, STATUSES
from exactgrad_cli.options import (
    ScriptCommand,
    backend_option,
    chosen_backend,
    json_option,
    script_args,
    script_output,
    threads_option,
)
from exactgrad_cli.output import echo, print_json, report_line


@click.command(cls=ScriptCommand)
@click.argument("script", metavar="SCRIPT.py")
@click.option(
    "--steps",
    type=click.IntRange(min=1),
    metavar="N",
    help="Stop after N calls of backward(), and the update that follows.",
)
@click.option(
    "--all", "every_row", is_flag=True, help="List each layer, and the rows that agree too."
)
@click.option("--html", metavar="FILE", help="Also write the report as one page.")
@backend_option
@threads_option
@json_option
def audit(
    script: str, steps: int | None, every_row: bool, html: str | None, backend: str | None
) -> int:
    """Run a PyTorch script with ARGS, and show where PyTorch's kernels depart from ours.

    The script gets PyTorch's own results. Our kernels run beside them on the same inputs, so each
    difference is that operation's own, and none is inherited.
    """
    import exactgrad.torch  # noqa: F401  (first, to name the extra if PyTorch is missing)
    from exactgrad.backends.selection import use_backend
    from exactgrad.io.files import write_atomically
    from exactgrad.io.html import PAGE
    from exactgrad.torch_audit.audit import audit_script
    from exactgrad.torch_audit.page import page_html
    from exactgrad.torch_audit.report import report_json, report_lines

    if html is not None:
        PAGE.check_destination(html, keep=[script])
    with use_backend(chosen_backend(backend)), script_output(), _status_line() as show:
        findings = audit_script(script, script_args() or [], steps, show)
    if html is not None:
        write_atomically(html, page_html(findings).encode())
    for line in report_lines(findings, every_row):
        report_line(line)
    if html is not None:
        report_line(f"wrote {html}")
    report = report_json(findings)
    print_json(report)
    if report["error"]:
        echo(f"error: {report['error']}", err=True)
    return INTERRUPTED if findings.ending == "interrupted" else STATUSES[findings.status]


@contextmanager
def _status_line() -> Iterator[Callable[[Any], None]]:
    """No bar, as a script's length is unknown. It is at the right, clear of what it prints."""
    terminal, due = sys.stderr, monotonic() + 1
    is_shown = terminal.isatty()

    def draw(text: str) -> None:
        # Save the cursor, go to the right edge and back by the text's length, write, and return.
        print(f"\0337\033[999C\033[30D{text:>30}\0338", end="", file=terminal, flush=True)

    def show(place: Any) -> None:
        nonlocal due
        if is_shown and monotonic() > due:
            due = monotonic() + 0.25
            draw(f"audit: step {place.step:,}, {place.phase}")

    try:
        yield show
    finally:
        if is_shown:
            draw("")
