"""exactgrad reveal"""

import sys
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import click

from exactgrad.errors import ArgumentError
from exactgrad_cli.errors import COULD_NOT_CHECK, SAME
from exactgrad_cli.options import json_option, script_output
from exactgrad_cli.output import print_json, report_line
from exactgrad_cli.progress import bar

if TYPE_CHECKING:
    from exactgrad.reveal.blackbox import BlackBox

_TERMS, _DUMP = 100, ".safetensors"


@click.command()
@click.argument("target", metavar="FUNCTION")
@click.option(
    "-n",
    "--terms",
    "n",
    default=_TERMS,
    show_default=True,
    help="The number of terms, 3 to 65,536.",
)
@click.option(
    "--at", metavar="I,J", help="Of a dump's operation, this element; by default the first."
)
@click.option("--order", metavar="NAME", help="The order of exactgrad's own sums in FUNCTION.")
@click.option("--dot", "dot_path", metavar="FILE", help="Write the whole tree for Graphviz.")
@click.option("--ascii", "ascii_only", is_flag=True, help="Draw with ASCII characters only.")
@json_option
def reveal(
    target: str, n: int, at: str | None, order: str | None, dot_path: str | None, ascii_only: bool
) -> int:
    """Find how FUNCTION adds: its tree, its accumulator's width and its fused multiply-adds.

    Of a tensor core, find the block's length, the kept bits, the roundings and the chip.

    FUNCTION is a dotted name, such as numpy.sum or torch.dot, or file.py:function. It takes one
    binary32 array (a sum) or two (a dot product). It may also be FILE.safetensors:N, the sum or
    product numbered N in a dump of trace --dump-step. Exit status: 0 confirmed, 2 not.
    """
    from exactgrad.goldens.scripts import script_of
    from exactgrad.io.files import write_atomically
    from exactgrad.reveal import inference, report

    if dot_path is not None:
        report.DOT.check_destination(dot_path, filter(None, [script_of(target)]))
    with script_output(), _opened(target, n, at, order) as box, bar(box.n) as draw:
        found = inference.reveal(box, lambda title, done: draw(title, done, ""))
    subject = f"a {box.kind} of {box.n:,} terms"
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


def _opened(
    target: str, n: int, at: str | None, order: str | None
) -> "AbstractContextManager[BlackBox]":
    from exactgrad.reveal import blackbox

    stem, is_dump, node = target.partition(f"{_DUMP}:")
    if not is_dump:
        if at is not None or target.endswith(_DUMP):
            raise ArgumentError(f"name an operation of a dump, as in run.step3{_DUMP}:12")
        return blackbox.opened(target, n, order)
    if n != _TERMS or order is not None:
        raise ArgumentError("a dump's operation has its own terms and order: no -n or --order")
    import exactgrad.torch  # noqa: F401  (first, to name the extra if PyTorch is missing)
    from exactgrad.torch_audit import dumped_sums

    return dumped_sums.opened(stem + _DUMP, node, at)


def _can_draw() -> bool:
    try:
        "├└│─…".encode(getattr(sys.stdout, "encoding", None) or "ascii")
    except UnicodeError:
        return False
    return True
