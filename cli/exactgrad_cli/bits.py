"""exactgrad bits"""

import re

import click

from exactgrad_cli.options import json_option
from exactgrad_cli.output import print_json, report_line


# So that -0.1 and -inf are values.
@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("words", metavar="VALUE", nargs=-1, required=True)
@click.option(
    "--rounding",
    default="nearest_even",
    show_default=True,
    metavar="MODE",
    help="nearest_even, nearest_away, toward_zero, down or up.",
)
@click.option(
    "--format",
    default="binary32",
    show_default=True,
    metavar="NAME",
    help="binary32, bfloat16, binary16, tf32, fp8_e4m3 or fp8_e5m2.",
)
@json_option
def bits(words: tuple[str, ...], rounding: str, format: str) -> None:
    """Show a number's fields, exact value and neighbours, and how it was rounded.

    \b
    VALUE is one of:
      a number       0.1   -1e-45   1/3   0x1.8p-3   inf   nan
      a bit pattern  0x3DCCCCCD   3DCCCCCD   0b00111101110011001100110011001101
      an expression  0.1 + 0.2   '(1e8 + 1) - 1e8'   'sqrt(2)^2'   'fma(0.1, 10, -1)'
    """
    from exactgrad.teach.bits import bits_lines, bits_report

    for word in words:
        if re.match("--[A-Za-z]", word):
            raise click.NoSuchOption(word[:40])
    report = bits_report(" ".join(words), rounding.strip().lower().replace("-", "_"), format)
    for line in bits_lines(report):
        report_line(line)
    print_json(report)
