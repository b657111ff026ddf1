"""Printing. Names and text from users' files can neither drive the terminal nor forge a line."""

import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from exactgrad.io.text import printable

JSON_KEY = "exactgrad.json"
IGNORED_KEY = "exactgrad.ignored_options"
_FAILURES_KEY = "exactgrad.failed_writes"
# Unprintable to Python, but safe: wide and unbreakable spaces, and joiners as in emoji.
PART_OF_PROSE = "\n\t\u00a0\u202f\u3000\u200c\u200d"


def echo(text: str = "", *, err: bool = False, keep: str = "", end: str = "\n") -> None:
    """One line, unless `keep` lets line ends through."""
    encoding = getattr(sys.stderr if err else sys.stdout, "encoding", None) or "ascii"
    shown = printable(text, keep).encode(encoding, "backslashreplace").decode(encoding)
    try:
        click.echo(shown + end, err=err, nl=False)
    except OSError as error:
        ctx = click.get_current_context(silent=True)
        if ctx is None or _FAILURES_KEY not in ctx.meta:
            raise
        ctx.meta[_FAILURES_KEY] = error


@contextmanager
def unsaved_work(is_at_stake: bool = True) -> Iterator[None]:
    """A line that cannot be printed fails only at the end of this block, when the work is saved."""
    meta = click.get_current_context().meta
    if is_at_stake:
        meta[_FAILURES_KEY] = None
    try:
        yield
    finally:
        failure = meta.pop(_FAILURES_KEY, None)
    if failure:
        raise failure


def report_line(text: str = "", details: Iterable[str] = ()) -> None:
    """Part of the report for people, which --json replaces."""
    if not wants_json():
        echo(text)
        for line in details:
            echo(f"  {line}")


def wants_json() -> bool:
    ctx = click.get_current_context(silent=True)
    return bool(ctx and ctx.meta.get(JSON_KEY))


def print_json(report: dict[str, Any]) -> None:
    """The report for programs, if --json was given."""
    if wants_json():
        if ignored := click.get_current_context().meta.get(IGNORED_KEY):
            report = report | {"ignored_options": ignored}
        click.echo(json.dumps(report, indent=2, allow_nan=False))


def json_number(bits: int) -> float | None:
    """JSON has no NaN or infinity."""
    from exactgrad import softfloat as sf

    return float(sf.to_decimal(bits)) if bits & 0x7F800000 != 0x7F800000 else None


def loss_report(bits: int | None) -> dict[str, Any]:
    return {} if bits is None else {"loss_bits": f"{bits:08X}", "loss": json_number(bits)}


def note_bridge(refusal: str | None) -> None:
    if refusal:
        echo(f"note: running transformers' model through the bridge, since {refusal}", err=True)
