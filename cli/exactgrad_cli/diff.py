"""exactgrad diff"""

import click

from exactgrad.io.text import printable
from exactgrad_cli.errors import DIFFERENT, SAME
from exactgrad_cli.options import json_option
from exactgrad_cli.output import print_json, report_line
from exactgrad_cli.progress import bar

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
@json_option
def diff(
    a: str,
    b: str,
    max_ulp: int | None,
    only: tuple[str, ...],
    list_all: bool,
    long_double: str | None,
) -> int:
    """Compare two goldens, or two tensor dumps, bit by bit.

    A golden is a file or a bundled golden's name. A dump is a .npy, .npz or safetensors file of any
    size. Between floats of two widths, ULPs are those of the narrower.
    """
    from exactgrad.diff.dumps import compare_dumps
    from exactgrad.diff.goldens import compare_goldens
    from exactgrad.diff.readers import opened
    from exactgrad.diff.report import report_json, report_lines
    from exactgrad.diff.stored import Dump
    from exactgrad.goldens.golden import Golden

    with opened(a, long_double) as left, opened(b, long_double) as right:
        if isinstance(left, Dump) and isinstance(right, Dump):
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
    return DIFFERENT if report["status"] == "different" else SAME
