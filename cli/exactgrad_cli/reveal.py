"""exactgrad reveal"""

import sys

import click

from exactgrad_cli.errors import COULD_NOT_CHECK, SAME
from exactgrad_cli.options import json_option, script_output
from exactgrad_cli.output import print_json, report_line
from exactgrad_cli.progress import bar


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

    Of a tensor core, find the block's length, the kept bits, the roundings and the chip.

    FUNCTION is a dotted name, such as numpy.sum or torch.dot, or file.py:function. It takes one
    binary32 array (a sum) or two (a dot product). Exit status: 0 confirmed, 2 not.
    """
    from exactgrad.goldens.scripts import script_of
    from exactgrad.io.files import write_atomically
    from exactgrad.reveal import blackbox, inference, report

    if dot_path is not None:
        report.DOT.check_destination(dot_path, filter(None, [script_of(target)]))
    with script_output(), blackbox.opened(target, n, order) as box, bar(n) as draw:
        found = inference.reveal(box, lambda title, done: draw(title, done, ""))
    subject = f"a {box.kind} of {n:,} terms"
    if isinstance(found, inference.Confirmed) and dot_path is not None:
        write_atomically(dot_path, report.as_dot(found.model).encode())
    if isinstance(found, inference.Unconfirmed):
        report_line(f"NOT CONFIRMED: {target}, as {subject}", [found.reason])
    else:
        lines = report.report_lines(found, ascii_only or not _can_draw())
        for line in (f"{target}, {subject}", "", *lines):
            report_line(line)
    if not isinstance(found, inference.Confirmed) and dot_path is not None:
        report_line(f"There is no tree to write to {dot_path}.")
    print_json(report.report_json(target, box, found))
    return COULD_NOT_CHECK if isinstance(found, inference.Unconfirmed) else SAME


def _can_draw() -> bool:
    try:
        "├└│─…".encode(getattr(sys.stdout, "encoding", None) or "ascii")
    except UnicodeError:
        return False
    return True
