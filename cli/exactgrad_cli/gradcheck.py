"""exactgrad gradcheck"""

from math import isfinite
from typing import Any

import click

from exactgrad_cli.errors import COULD_NOT_CHECK, DIFFERENT, SAME
from exactgrad_cli.options import json_option, order_option, script_output
from exactgrad_cli.output import print_json, report_line
from exactgrad_cli.progress import bar


class SignedCommand(click.Command):
    """Takes `-1` and `-a * b` for arguments, though they start like options."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        def is_signed(arg: str) -> bool:
            return arg.startswith("-") and not arg.startswith("--") and arg != "-h"

        return super().parse_args(ctx, [f" {arg}" if is_signed(arg) else arg for arg in args])


def for_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become text."""
    if isinstance(value, dict):
        return {key: for_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [for_json(item) for item in value]
    return str(value) if isinstance(value, float) and not isfinite(value) else value


@click.command(cls=SignedCommand)
@click.argument("target", metavar="FILE.py:FUNCTION")
@click.argument("typed", metavar="[INPUT]...", nargs=-1)
@click.option("--positive", is_flag=True, help="Draw only positive random numbers.")
@click.option("--seed", default=0, show_default=True, help="The seed of the random numbers.")
@order_option
@json_option
def gradcheck(target: str, typed: tuple[str, ...], positive: bool, seed: int, order: str) -> int:
    """Check FUNCTION's backward rules at high precision, and give the tape's error in ULP.

    An INPUT is a number, a list such as [[1,2],[3,4]], or a shape such as 2x3 or (5) to fill with
    random numbers. With none, each argument is 4 random numbers.
    Exit status: 0 right, 1 wrong, 2 could not check.
    """
    from dataclasses import asdict
    from random import Random

    import exactgrad as eg
    from exactgrad.goldens.scripts import guarded_function
    from exactgrad.teach.expressions import DEFAULT_SHAPE, parse_input, random_input
    from exactgrad.teach.user_functions import parameter_names

    random = Random(seed)
    inputs = [parse_input(text, random, positive) for text in typed]
    # The sizes are small, so compiling would take longer than computing.
    with (
        script_output(),
        eg.use_backend("numpy"),
        eg.use_order(order),
        guarded_function(target) as f,
    ):
        inputs = inputs or [
            random_input(DEFAULT_SHAPE, random, positive) for _ in parameter_names(f)
        ]
        names = parameter_names(f, len(inputs))
        with bar(sum(x.numel() for x in inputs)) as draw:
            check = eg.gradcheck(f, *inputs, progress=lambda done: draw("elements", done, ""))
    report_line(f"{target} at", [f"{n} = {_shown(x)}" for n, x in zip(names, inputs, strict=True)])
    for line in str(check).splitlines():
        report_line(line)
    if check.verdict == "undefined" and not (typed or positive):
        report_line("Give inputs of your own, or try --positive.")
    report = {"status": check.verdict, "function": target, "ok": check.ok, "max_ulp": check.max_ulp}
    elements = [asdict(element) for element in check.elements]
    print_json(for_json({**report, "notes": check.notes, "elements": elements}))
    return {"wrong": DIFFERENT, "undefined": COULD_NOT_CHECK}.get(check.verdict, SAME)


def _shown(x: Any) -> str:
    from exactgrad.teach.user_functions import elements_text

    return elements_text(x) if x.numel() <= 8 else f"numbers of shape {x.shape}"
