"""exactgrad diff"""

from functools import partial
from typing import TYPE_CHECKING, Any

import click

from exactgrad.io.text import printable
from exactgrad_cli.errors import SAME, STATUSES
from exactgrad_cli.options import json_option
from exactgrad_cli.output import echo, print_json, report_line
from exactgrad_cli.progress import bar

if TYPE_CHECKING:
    from exactgrad.traces.format import Trace

_LISTED = 10


@click.command()
@click.argument("a")
@click.argument("b")
@click.option(
    "--max-ulp",
    type=click.IntRange(min=0),
    metavar="N",
    help="Let floats be up to N ULP apart; 0 allows only signs of zero, NaN bits and rounding.",
)
@click.option("--only", multiple=True, metavar="NAME", help="Compare these tensors; * matches any.")
@click.option(
    "--all", "list_all", is_flag=True, help=f"List every tensor, not the first {_LISTED}."
)
@click.option(
    "--long-double",
    type=click.Choice(["x87", "binary128"], case_sensitive=False),
    help="What numpy's float128 was where it was saved.  [default: as on this machine]",
)
@click.option("--allow-rounding", is_flag=True, help="Let two traces differ by rounding.")
@click.option(
    "--plot", metavar="FILE", help="Draw two traces' distance: a .png, .svg or .pdf file."
)
@json_option
def diff(
    a: str,
    b: str,
    max_ulp: int | None,
    only: tuple[str, ...],
    list_all: bool,
    long_double: str | None,
    allow_rounding: bool,
    plot: str | None,
) -> int:
    """Compare two goldens, two tensor dumps or two traces, bit by bit.

    A golden is a file or a bundled golden's name. A dump is a .npy, .npz or safetensors file of any
    size. Between floats of two widths, ULPs are those of the narrower.
    """
    from exactgrad.diff.dumps import compare_dumps
    from exactgrad.diff.goldens import compare_goldens
    from exactgrad.diff.readers import opened
    from exactgrad.diff.report import report_json, report_lines
    from exactgrad.diff.stored import Dump
    from exactgrad.goldens.golden import Golden
    from exactgrad.traces.format import Trace

    with opened(a, long_double) as left, opened(b, long_double) as right:
        if isinstance(left, Trace) and isinstance(right, Trace):
            if max_ulp is not None or only:
                raise click.UsageError("--max-ulp and --only are for dumps: traces hold digests")
            lines, report = _of_traces(left, right, allow_rounding, plot)
        elif isinstance(left, Trace) or isinstance(right, Trace):
            trace, other = (a, b) if isinstance(left, Trace) else (b, a)
            raise click.UsageError(f"{trace} is a trace, and {other} is not")
        elif allow_rounding or plot is not None:
            raise click.UsageError("--allow-rounding and --plot are for traces")
        elif isinstance(left, Dump) and isinstance(right, Dump):
            with bar(100) as draw:

                def progress(name: str, done: int, total: int) -> None:
                    draw(printable(name[-40:]), 100 * done // total, "")

                dumps = compare_dumps(left, right, max_ulp, only, progress)
            lines = list(report_lines(dumps, None if list_all else _LISTED))
            report = report_json(dumps)
        elif isinstance(left, Golden) and isinstance(right, Golden):
            if max_ulp is not None or only:
                raise click.UsageError("--max-ulp and --only are for dumps: goldens hold digests")
            goldens = compare_goldens(left, right)
            lines, report = goldens.lines(), goldens.as_json()
        else:
            golden, dump = (a, b) if isinstance(left, Golden) else (b, a)
            raise click.UsageError(
                f"{golden} is a golden and {dump} a dump; `exactgrad verify --dump` makes a dump"
            )
    for line in lines:
        report_line(line)
    print_json({"status": report["status"], "a": a, "b": b} | report)
    if report["status"] == "error":
        echo(f"error: {report['error']}", err=True)
    return STATUSES.get(report["status"], SAME)


def _of_traces(
    a: "Trace", b: "Trace", allow_rounding: bool, plot: str | None
) -> tuple[list[str], dict[str, Any]]:
    from exactgrad.io.plots import PLOT, Plot
    from exactgrad.traces.comparison import compare_traces
    from exactgrad.traces.report import draw_growth, report_json, report_lines

    found = compare_traces(a, b)
    lines = list(report_lines(found))
    if plot is not None:
        PLOT.check_destination(plot, keep=[a.path, b.path])
        title, draw = f"{a.path} and {b.path}: {found.verdict}", partial(draw_growth, diff=found)
        Plot(plot).write(title, draw, xlabel="step", ylabel="distance / norm")
        lines.insert(-1, f"wrote {plot}")
    return lines, report_json(found, allow_rounding)
