"""exactgrad bench"""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from exactgrad_cli.options import backend_option, chosen_backend, json_option
from exactgrad_cli.output import print_json, report_line

if TYPE_CHECKING:
    from exactgrad.bench.timing import Result

# Fixed widths, because each row is printed as soon as it is measured.
_ROW = "{:<34} {:>7} {:>9} {:>9} {:>6}  {:<18} {}"
_UNITS = {"s": ((1, "s"), (1e-3, "ms"), (1e-6, "µs")), "B": ((1e9, "GB"), (1e6, "MB"))}


@click.command()
@click.argument("names", nargs=-1, metavar="[BENCHMARK]...")
@click.option(
    "--threads",
    type=click.IntRange(1, 256),
    multiple=True,
    default=(1, 2),
    metavar="N",
    help="Limit every side to N threads; may be repeated.  [default: 1 and 2]",
)
@click.option(
    "--rounds",
    type=click.IntRange(1, 1000),
    default=7,
    show_default=True,
    metavar="N",
    help="Turns that each side gets.",
)
@backend_option
@json_option
def bench(
    names: tuple[str, ...], threads: tuple[int, ...], rounds: int, backend: str | None
) -> None:
    """Time exactgrad and its peers in turns, and print the ratios.

    A BENCHMARK is matmul, functions, step, smollm, bridge, small, memory, record, audit, trace,
    long-trace, softfloat, startup or cluster; with none, all of those that can run. billion, which
    needs 10 GB, runs only by name. smollm, bridge and memory download SmolLM2-135M, and take some
    minutes. A missed goal is marked, and does not change the exit status.
    """
    from exactgrad import use_backend
    from exactgrad.bench.suites import chosen_suites, describe_machine, run_suite
    from exactgrad.errors import MissingDependencyError

    suites, backend = chosen_suites(names), chosen_backend(backend)
    if backend == "reference":
        raise click.UsageError("the reference would take days; time a fast backend")
    rows, not_run = [], {}
    with use_backend(backend):
        machine = describe_machine()
        report_line(machine)
        report_line(_ROW.format("work", "threads", "ours", "peer's", "ratio", "peer", "goal"))
        for name in suites:
            try:
                for result in run_suite(name, threads, rounds):
                    report_line(_row(result).rstrip())
                    verdict = {"ratio": result.ratio, "meets_goal": result.meets_goal}
                    rows.append(asdict(result) | verdict)
            except MissingDependencyError as error:
                if names:
                    raise
                not_run[name] = str(error)
                report_line(f"{name} not run: {error}")
    print_json({"machine": machine, "backend": backend, "results": rows, "not_run": not_run})


def _row(result: Result) -> str:
    goal = "" if result.goal is None else f"{result.goal:g} {'×' if result.peer else result.unit}"
    return _ROW.format(
        result.work,
        result.threads or "",
        _amount(result.ours, result.unit),
        "" if result.theirs is None else _amount(result.theirs, result.unit),
        "" if result.ratio is None else f"{result.ratio:.2f}",
        result.peer or "",
        goal + (", missed" if result.meets_goal is False else ""),
    )


def _amount(value: float, unit: str) -> str:
    scales = _UNITS[unit]
    size, name = next((scale for scale in scales if value >= scale[0]), scales[-1])
    return f"{value / size:.3g} {name}"
