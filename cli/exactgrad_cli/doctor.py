"""exactgrad doctor"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import click

from exactgrad_cli.errors import STATUSES
from exactgrad_cli.options import json_option, threads_option
from exactgrad_cli.output import echo, print_json, report_line
from exactgrad_cli.progress import bar

if TYPE_CHECKING:
    from exactgrad.doctor import Finding

_VERDICTS = {
    "same": "These goldens hold here; `exactgrad verify --backend all` checks them all.",
    "different": "DIFFERENT: this machine does not compute the pinned bits.",
    "error": "Not everything could be checked.",
}


@click.command()
@threads_option
@json_option
def doctor() -> int:
    """Report on this machine, and check a few goldens on every backend that runs here.

    For contrast it also measures how far numpy and PyTorch are from correct rounding.
    """
    from exactgrad.doctor import SLOW_STEPS, examine
    from exactgrad.io.text import table

    with bar(SLOW_STEPS) as draw:
        report = examine(lambda title, done: draw(title, done, ""))
    rows = [
        ("" if index else label, line)
        for label, lines in _sections(report)
        for index, line in enumerate(lines)
    ]
    for line in (*table(rows), "", *_contrast(report["contrast"]), "", _VERDICTS[report["status"]]):
        report_line(line)
    print_json(report)
    if "error" in report:
        echo(f"error: {report['error']}", err=True)
    return STATUSES[report["status"]]


def _sections(report: Finding) -> Iterator[tuple[str, Sequence[str]]]:
    machine, packages = report["machine"], report["packages"]
    yield "version", ["{exactgrad}, numerics {numerics}, source {source}".format_map(machine)]
    yield "machine", ["{system}, {processor}".format_map(machine)]
    present = [f"{name} {version}" for name, version in packages.items() if version]
    yield "python", [f"{machine['python']}, {machine['numpy']}", ", ".join(present)]
    yield "settings", [f"{name}={value}" for name, value in report["settings"].items()]
    yield "backends", [b.get("error") or b["description"] for b in report["backends"].values()]
    yield "default", _described(report["default_backend"], "{name}".format_map)
    yield "vector level", _described(report["vector"], _vector_level)
    yield "threads", _described(report["threads"], "{count}, on {cores} cores".format_map)
    yield "kernel cache", _described(report["cache"], _cache)
    yield "floating point", _described(report["floating_point"], lambda _: "IEEE's default state")
    yield "goldens", [line for item in report["goldens"].items() for line in _goldens(*item)]


def _described(finding: Finding | None, describe: Callable[[Finding], str]) -> list[str]:
    if finding is None:
        return []
    return [f"PROBLEM: {finding['error']}" if "error" in finding else describe(finding)]


def _vector_level(vector: Finding) -> str:
    return f"{vector['level']}; this processor offers {', '.join(vector['supported'])}"


def _cache(cache: Finding) -> str:
    text = "{folder}: {entries:,} entries, {damaged:,} damaged".format_map(cache)
    if reason := cache["unwritable"]:
        text += f"; cannot be written ({reason}), which costs only time"
    return text


def _goldens(backend: str, results: Sequence[Finding]) -> Iterator[str]:
    same = [result for result in results if result["status"] == "same"]
    yield f"{backend}: {len(same)} of {len(results)} the same"
    for error in dict.fromkeys(result["error"] for result in results if "error" in result):
        yield f"  PROBLEM: {error}"
    for result in results:
        if result["status"] == "different":
            yield f"  DIFFERENT {result['golden']}"
            yield from (f"    {line}" for line in result["details"])


def _contrast(peers: Finding) -> Iterator[str]:
    from exactgrad.io.text import table

    yield "For contrast: the share of results that are not the contract's, and the largest distance"
    measured = {peer: found for peer, found in peers.items() if "error" not in found}
    longest_first = sorted(measured.values(), key=len, reverse=True)
    names = dict.fromkeys(name for found in longest_first for name in found)
    rows = [[name, *(_cell(found.get(name)) for found in measured.values())] for name in names]
    yield from table([["", *measured], *rows], "<>>")
    yield "A function that differs is misrounded; a sum or product may only be in another order."
    for peer in peers.keys() - measured.keys():
        yield f"{peer} could not be measured: {peers[peer]['error']}"


def _cell(distance: Finding | None) -> str:
    if distance is None:
        return "-"
    return f"{distance['different'] / distance['results']:.2%} {distance['largest_ulps']:3} ULP"
