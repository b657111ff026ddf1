"""exactgrad reveal"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import click

from exactgrad_cli.errors import COULD_NOT_CHECK, SAME
from exactgrad_cli.options import json_option, script_output
from exactgrad_cli.output import print_json, report_line
from exactgrad_cli.progress import bar

if TYPE_CHECKING:
    from exactgrad.reveal.inference import Confirmed


@click.command()
@click.argument("target", metavar="FUNCTION")
@click.option(
    "-n", "--terms", "n", default=100, show_default=True, help="The number of terms, 3 to 65,536."
)
@click.option("--order", metavar="NAME", help="The order of exactgrad's own sums in FUNCTION.")
@click.option("--dot", "dot_path", metavar="FILE", help="Write the whole tree for Graphviz.")
@click.option("--ascii", "ascii_only", is_flag=True, help="Draw with ASCII characters only.")
@json_option
def reveal(target: str, n: int, order: str | None, dot_path: str | None, ascii_only: bool) -> int:
    """Find how FUNCTION adds: its tree, its accumulator's width and its fused multiply-adds.

    FUNCTION is a dotted name, such as numpy.sum or torch.dot, or file.py:function. It takes one
    binary32 array (a sum) or two (a dot product). Exit status: 0 confirmed, 2 not.
    """
    from exactgrad.io.files import check_writable, write_atomically
    from exactgrad.reveal import inference as revealing
    from exactgrad.reveal import report as describing
    from exactgrad.reveal import report as drawing
    from exactgrad.reveal import targets
    from exactgrad.reveal.probes import TRIALS

    if dot_path is not None:
        check_writable(dot_path, filter(None, [targets.script_of(target)]))
    with script_output(), targets.opened(target, n, order) as box, bar(n) as draw:
        found = revealing.reveal(box, lambda title, done: draw(title, done, ""))
    kind = "dot product" if box.is_dot else "sum"
    report = {"function": target, "kind": kind, "terms": n, "calls": box.calls}
    if isinstance(found, revealing.Unconfirmed):
        report_line(f"NOT CONFIRMED: {target}, as a {kind} of {n:,} terms", [found.reason])
        if dot_path is not None:
            report_line(f"There is no tree to write to {dot_path}.")
        print_json({"status": "unconfirmed", **report, "reason": found.reason})
        return COULD_NOT_CHECK
    if dot_path is not None:
        write_atomically(dot_path, drawing.as_dot(found.model).encode())
    report_line(f"{target}, a {kind} of {n:,} terms")
    report_line()
    for line in drawing.draw(found.model, ascii_only or not _can_draw()):
        report_line(line)
    report_line()
    lines = describing.summary(found.model)
    lines["confirmed"] = f"this model gives the same bits on all {TRIALS} random inputs"
    lines["our order"] = _orders(found)
    for label, line in lines.items():
        report_line(f"{label:13}{line}")
    report |= {"trials": TRIALS, "orders": found.orders, **describing.as_data(found.model)}
    print_json({"status": "confirmed", **report})
    return SAME


def _can_draw() -> bool:
    try:
        "├└│─…".encode(getattr(sys.stdout, "encoding", None) or "ascii")
    except UnicodeError:
        return False
    return True


def _orders(found: Confirmed) -> str:
    from exactgrad.reveal.model import SINGLE

    if not found.orders:
        return "none gives these bits"
    text = ", ".join(found.orders) + (" (alike at this length)" if found.orders[1:] else "")
    is_wider = found.model.widths[-1] > SINGLE
    return f"{text}, once the result is rounded to binary32" if is_wider else text
