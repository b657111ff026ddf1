"""exactgrad record"""

import sys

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
from exactgrad_cli.output import loss_report, print_json, report_line


@click.command(cls=ScriptCommand)
@click.argument("script", metavar="SCRIPT.py")
@click.option("--golden", "path", required=True, metavar="FILE", help="The golden to write.")
@click.option("--data", multiple=True, metavar="FILE", help="Also pin a file that SCRIPT reads.")
@click.option("--torch", "is_torch", is_flag=True, help="SCRIPT is written in PyTorch.")
@backend_option
@order_option
@threads_option
@json_option
def record(
    script: str, path: str, data: tuple[str, ...], is_torch: bool, backend: str | None, order: str
) -> None:
    """Run SCRIPT.py with ARGS, and pin the loss and gradients of every backward() in it.

    With --torch a PyTorch script runs on exactgrad's arithmetic, and its updates are pinned too.
    Check it later with: exactgrad verify FILE --script SCRIPT.py
    """
    from exactgrad.backends.selection import use_backend
    from exactgrad.goldens import record as recording
    from exactgrad.goldens.data_files import read_data
    from exactgrad.goldens.format import write_golden
    from exactgrad.goldens.golden import GOLDEN
    from exactgrad.goldens.scripts import SCRIPT, TORCH_SCRIPT, script_header, script_run
    from exactgrad.io.text import counted

    args, backend = script_args() or [], chosen_backend(backend)
    recipe = TORCH_SCRIPT if is_torch else SCRIPT
    run = script_run(script, args, recipe)
    header = script_header(args, order, map(read_data, data), recipe)
    GOLDEN.check_destination(path, keep=[script, *data])
    with use_backend(backend), script_output():
        try:
            golden = recording.record(header, run)
        except recording.NothingToPinError as error:
            if is_torch:
                hint = "on a PyTorch tensor; for a script written in exactgrad, leave out --torch"
            elif "torch" in sys.modules:
                hint = "on an exactgrad tensor; for a PyTorch script, add --torch"
            else:
                raise
            raise recording.NothingToPinError(f"{error} {hint}") from error
    write_golden(golden, path)
    report_line(f"pinned {counted(golden.steps, 'call')} of backward() in {path}")
    report_line(f"digest {golden.digest}")
    last_loss = loss_report(golden.entries[-1].loss)
    print_json({"golden": path, "steps": golden.steps, **last_loss, "digest": golden.digest})
