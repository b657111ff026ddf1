"""exactgrad gradcheck"""

import re
from itertools import zip_longest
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
@click.option("--gradient", metavar="FILE.py:FUNCTION", help="Check this gradient of your own.")
@click.option("--positive", is_flag=True, help="Draw only positive random numbers.")
@click.option("--seed", default=0, show_default=True, help="The seed of the random numbers.")
@order_option
@json_option
def gradcheck(
    target: str, typed: tuple[str, ...], gradient: str | None, positive: bool, seed: int, order: str
) -> int:
    """Check FUNCTION's gradient: the tape's, PyTorch's, or one that you wrote with numpy.

    An INPUT is a number, a list such as [[1,2],[3,4]], or a shape such as 2x3 or (5) to fill with
    random numbers. With none, each argument is 4 random numbers.
    Exit status: 0 right, 1 wrong, 2 could not check.
    """
    from contextlib import nullcontext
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
        guarded_function(gradient) if gradient else nullcontext() as df,
    ):
        inputs = inputs or [
            random_input(DEFAULT_SHAPE, random, positive) for _ in parameter_names(f)
        ]
        names = parameter_names(f, len(inputs))
        with bar(sum(x.numel() for x in inputs)) as draw:
            arrays = [_array(x, text) for x, text in zip_longest(inputs, typed, fillvalue="")]
            check = eg.gradcheck(
                f, *arrays, gradient=df, progress=lambda done: draw("elements", done, "")
            )
    report_line(f"{target} at", [f"{n} = {_shown(x)}" for n, x in zip(names, inputs, strict=True)])
    for line in str(check).splitlines():
        report_line(line)
    if check.verdict == "undefined" and not (typed or positive):
        report_line("Give inputs of your own, or try --positive.")
    print_json({"function": target, **check_report(check)})
    return SAME if check else DIFFERENT if check.verdict == "wrong" else COULD_NOT_CHECK


def check_report(check: Any) -> dict[str, Any]:
    from dataclasses import asdict

    fields = asdict(check)
    report = {"status": fields.pop("verdict"), "ok": check.ok, "max_ulp": check.max_ulp, **fields}
    return dict(for_json(report))


def _array(x: Any, text: str) -> Any:
    """Small whole numbers stay integers, since they may be ids."""
    are_whole = re.fullmatch(r"[\d\s,\[\]]+", text) and (x.numpy() < 2**24).all()
    return x.numpy().astype(int) if are_whole else x.numpy()


def _shown(x: Any) -> str:
    from exactgrad.teach.user_functions import elements_text

    return elements_text(x) if x.numel() <= 8 else f"numbers of shape {x.shape}"
