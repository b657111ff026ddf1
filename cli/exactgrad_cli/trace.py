"""exactgrad trace"""

import click

from exactgrad.io.text import counted
from exactgrad_cli.errors import COULD_NOT_CHECK, INTERRUPTED, SAME
from exactgrad_cli.options import ScriptCommand, json_option, script_args, script_output
from exactgrad_cli.output import echo, print_json, report_line

_STEP = click.IntRange(1, 10**9)


@click.command(cls=ScriptCommand)
@click.argument("script", metavar="SCRIPT.py")
@click.option("--out", required=True, metavar="FILE", help="The trace to write.")
@click.option(
    "--steps",
    type=_STEP,
    metavar="N",
    help="Stop after N calls of backward(), and the update that follows.",
)
@click.option(
    "--noise",
    type=click.IntRange(0, 100),
    default=0,
    metavar="K",
    help="Run the first steps K more times with noise, to tell rounding from a change; 3 will do.",
)
@click.option(
    "--noise-steps",
    type=_STEP,
    default=100,
    show_default=True,
    metavar="N",
    help="How many steps the runs with noise take.",
)
@click.option("--dump-step", type=_STEP, metavar="N", help="Also save the tensors of step N.")
@json_option
def trace(
    script: str, out: str, steps: int | None, noise: int, noise_steps: int, dump_step: int | None
) -> int:
    """Run a PyTorch script with ARGS on PyTorch's own kernels, and keep a digest of each operation.

    `exactgrad diff` says where two traces diverge, and whether by rounding or a change.
    """
    import exactgrad.torch  # noqa: F401  (first, to name the extra if PyTorch is missing)
    from exactgrad.torch_audit.trace import trace_script

    with script_output():
        traced = trace_script(
            script, out, script_args() or [], steps, noise, noise_steps, dump_step
        )
    end, envelope, problem = traced.end, traced.envelope, traced.problem
    covered = min(max(envelope.radii, default=0), end.steps) if envelope else 0
    for warning in end.warnings:
        echo(f"warning: {warning}", err=True)
    extent = f"{counted(traced.operations, 'operation')} in {counted(end.steps, 'step')}"
    report_line(f"wrote {out}: {extent}" + ("" if end.ending == "finished" else f", {end.ending}"))
    if envelope:
        report_line(f"its envelope is of {counted(noise, 'run')} of {counted(covered, 'step')}")
    if traced.dump:
        report_line(f"wrote {traced.dump}")
    print_json(
        {
            "status": "error" if problem else "traced",
            "error": problem,
            "out": out,
            "ending": end.ending,
            "steps": end.steps,
            "operations": traced.operations,
            "noise": envelope and {"runs": noise, "steps": covered},
            "dump": traced.dump,
            "gaps": end.gaps,
            "warnings": end.warnings,
        }
    )
    if problem:
        echo(f"error: {problem}", err=True)
    return INTERRUPTED if end.ending == "interrupted" else COULD_NOT_CHECK if problem else SAME
