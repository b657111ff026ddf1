"""exactgrad record"""

import click

from exactgrad_cli.options import (
    ScriptCommand,
    backend_option,
    chosen_backend,
    json_option,
    order_option,
    script_args,
    script_output,
    threads_option,
)
from exactgrad_cli.output import echo, loss_report, print_json, report_line


@click.command(cls=ScriptCommand)
@click.argument("script", metavar="SCRIPT.py")
@click.option("--golden", "path", required=True, metavar="FILE", help="The golden to write.")
@click.option("--data", multiple=True, metavar="FILE", help="Also pin a file that SCRIPT reads.")
@click.option("--torch", "is_torch", is_flag=True, help="SCRIPT is written in PyTorch.")
@click.option(
    "--random",
    type=click.Choice(["exactgrad", "pytorch"], case_sensitive=False),
    help="With --torch: whose random numbers SCRIPT draws.  [default: exactgrad]",
)
@click.option("--steps", type=click.IntRange(min=1), metavar="N", help="Stop SCRIPT after N steps.")
@click.option("--nproc", type=int, metavar="N", help="Start N ranks of SCRIPT, as torchrun would.")
@click.option(
    "--allow-partial", is_flag=True, help="Pin the run even if part of it escapes, and say so."
)
@backend_option
@order_option
@threads_option
@json_option
def record(
    script: str,
    path: str,
    data: tuple[str, ...],
    is_torch: bool,
    random: str | None,
    steps: int | None,
    nproc: int | None,
    allow_partial: bool,
    backend: str | None,
    order: str,
) -> None:
    """Run SCRIPT.py with ARGS, and pin the loss and gradients of every backward() in it.

    With --torch a PyTorch script runs on exactgrad's arithmetic, and its updates are pinned too,
    as is what its models return in evaluation or inference.
    Check it later with: exactgrad verify FILE --script SCRIPT.py
    """
    from exactgrad.backends.selection import use_backend
    from exactgrad.goldens.golden import GRADIENTS
    from exactgrad.io.text import counted
    from exactgrad.record import record_script

    if random is not None and not is_torch:
        raise click.UsageError("--random needs --torch")
    args = script_args() or []
    with use_backend(chosen_backend(backend)), script_output():
        golden, outcome = record_script(
            script,
            args,
            path,
            data=data,
            is_torch=is_torch,
            order=order,
            allow_partial=allow_partial,
            steps=steps,
            nproc=nproc,
            random=random,
        )
    trains = any(pin.kind == GRADIENTS for pin in golden.entries[0].pins)
    calls = f"{counted(golden.steps, 'call')} of backward()"
    report_line(f"pinned {calls if trains else counted(golden.steps, 'step')} in {path}")
    if golden.is_stopped:
        report_line(f"stopped the script after step {golden.steps:,}; so will verify")
    report_line(f"digest {golden.digest}")
    if outcome.provenance:
        report_line(f"provenance in {outcome.provenance}")
    for gap in outcome.gaps:
        report_line(f"partial golden: {gap}")
    for warning in outcome.warnings:
        echo(f"warning: {warning}", err=True)
    print_json(
        {
            "golden": path,
            "steps": golden.steps,
            **loss_report(golden.entries[-1].loss),
            "digest": golden.digest,
            "provenance": outcome.provenance,
            "stopped": golden.is_stopped,
            "partial": list(golden.partial),
            "warnings": [warning.as_json() for warning in outcome.warnings],
        }
    )
