"""exactgrad verify --weights"""

import click
from click.core import ParameterSource

from exactgrad_cli.errors import COULD_NOT_CHECK, STATUSES
from exactgrad_cli.options import script_args
from exactgrad_cli.output import echo, print_json, report_line

_ALLOWED = ("goldens", "weights", "json", "threads")


def verify_weights(goldens: tuple[str, ...], weights: tuple[str, ...]) -> int:
    from exactgrad.diff.weights import compare_weights
    from exactgrad.goldens.targets import named_golden

    ctx = click.get_current_context()
    for param in ctx.command.params:
        is_given = ctx.get_parameter_source(param.name or "") is ParameterSource.COMMANDLINE
        if is_given and param.name not in _ALLOWED:
            raise click.UsageError(f"--weights runs nothing, so it takes no {param.opts[0]}")
    if len(goldens := (*goldens, *(script_args() or ()))) != 1:
        raise click.UsageError("--weights needs exactly one golden")
    golden = named_golden(goldens[0])
    report = compare_weights(golden, weights)
    word = report.status if report.status == "same" else report.status.upper()
    details = [*report.lines(), *(f"partial golden: {cause}" for cause in golden.partial)]
    report_line(f"{word:9}  {goldens[0]}  weights only; the run was not repeated", details)
    verdict = {"status": report.status}
    if report.status not in STATUSES:
        verdict = {"status": "error", "error": "not every weight could be compared"}
        echo(f"error: {verdict['error']}", err=True)
    about = {"golden": goldens[0], "digest": golden.digest, "partial": list(golden.partial)}
    print_json(verdict | about | report.as_json())
    return STATUSES.get(report.status, COULD_NOT_CHECK)
