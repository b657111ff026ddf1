"""exactgrad verify"""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from exactgrad_cli.clusters import chosen_cluster, cluster_options, cluster_report, wants_cluster
from exactgrad_cli.errors import DIFFERENT, SAME
from exactgrad_cli.options import (
    ScriptCommand,
    chosen_backend,
    json_option,
    script_args,
    script_output,
    single_option,
    threads_option,
)
from exactgrad_cli.output import echo, loss_report, print_json, report_line, unsaved_work
from exactgrad_cli.progress import step_bar
from exactgrad_cli.weights import verify_weights

if TYPE_CHECKING:
    from exactgrad.goldens.record import Progress
    from exactgrad.goldens.targets import Target


@click.command(cls=ScriptCommand)
@click.argument("goldens", nargs=-1, metavar="[GOLDEN]...")
@click.option(
    "--backend",
    "backends",
    multiple=True,
    metavar="NAME|all",
    help="reference, numpy, native, cuda or all; may be repeated.  [default: native, else numpy]",
)
@click.option("--data", multiple=True, metavar="FILE", help="A file that the run was made from.")
@single_option("--script", metavar="SCRIPT.py", help="The script to run for a recorded golden.")
@click.option("--workdir", metavar="DIR", help="Run the script in this folder, so it writes there.")
@click.option(
    "--model",
    "models",
    multiple=True,
    metavar="MODEL",
    help="The model that the golden pins: a path or a Hugging Face id.",
)
@click.option(
    "--weights",
    multiple=True,
    metavar="FILE",
    help="Run nothing: does this safetensors file or folder hold the run's final weights?",
)
@single_option("--steps", metavar="A:B", help="Replay only steps A + 1 to B, from a checkpoint.")
@click.option(
    "--checkpoints",
    "folder",
    metavar="DIR",
    help="Their folder.  [default: NAME.checkpoints beside the golden]",
)
@click.option("--dump", metavar="FILE", help="Save the step that differs, as safetensors.")
@click.option("--dump-step", type=click.IntRange(min=1), metavar="N", help="Save step N instead.")
@click.option(
    "--spot-check",
    type=int,
    metavar="N",
    help="Have the reference recompute N random results of every primitive call.",
)
@click.option("--seed", type=int, metavar="S", help="Chooses those results.  [default: fresh]")
@click.option("--report", metavar="FILE", help="Write a page for a review: HTML, or FILE.md.")
@cluster_options
@threads_option
@json_option
def verify(
    goldens: tuple[str, ...],
    backends: tuple[str, ...],
    data: tuple[str, ...],
    script: str | None,
    workdir: str | None,
    models: tuple[str, ...],
    weights: tuple[str, ...],
    steps: str | None,
    folder: str | None,
    dump: str | None,
    dump_step: int | None,
    spot_check: int | None,
    seed: int | None,
    report: str | None,
) -> int:
    """Compute each GOLDEN's run again and compare the bits.

    A GOLDEN is a file or a bundled golden's name; with none, all that need no model are checked.
    On a mismatch the first step, tensor and node that differ are named.
    A script gets the arguments that it was recorded with, unless ARGS are given.
    """
    if weights:
        return verify_weights(goldens, weights)

    from exactgrad.goldens.pretrained import PretrainedModel
    from exactgrad.goldens.targets import RunInputs, Script, load_targets
    from exactgrad.record import watched_script
    from exactgrad.review import Review
    from exactgrad.spotcheck.plan import SpotPlan, fresh_seed
    from exactgrad.verify import ALL_BACKENDS, Verification

    spots = None
    if spot_check is not None:
        spots = SpotPlan(spot_check, fresh_seed() if seed is None else seed)
    elif seed is not None:
        raise click.UsageError("--seed needs --spot-check N")
    args = script_args()
    if args is not None and script is None:
        goldens, args = (*goldens, *args), None
    if folder is not None and steps is None and not wants_cluster():
        raise click.UsageError("--checkpoints needs --steps A:B, --workers or --scheduler")
    if workdir is not None and script is None:
        raise click.UsageError("--workdir needs --script SCRIPT.py")
    if dump_step and dump is None:
        raise click.UsageError("--dump-step needs --dump FILE")
    keep = [path for path in (*goldens, *data, script, dump) if path]
    review = None if report is None else Review(report, keep)
    inputs = RunInputs(
        data,
        None if script is None else Script(script, args, watched_script, workdir),
        PretrainedModel(models[-1]) if models else None,
    )
    for other in models[:-1]:  # the verdict covers it only if it has the pinned contents too
        load_targets(goldens, inputs._replace(model=PretrainedModel(other)))
    chosen = [
        ALL_BACKENDS if name.strip().lower() == ALL_BACKENDS else chosen_backend(name)
        for name in reversed(backends)  # the last is reported first: it may override a wrapper's
    ]
    verification = Verification(
        goldens,
        inputs,
        chosen or [chosen_backend(None)],
        is_imposed=bool(backends),
        spots=spots,
        steps=steps,
        folder=folder,
        dump=dump,
        dump_step=dump_step,
        is_reported=review is not None,
    )
    width, reports = max(len(target.name) for target in verification.targets), []
    at_stake = unsaved_work(dump is not None or review is not None)
    with at_stake, chosen_cluster(verification.imposed_backends) as cluster:
        if spots:
            report_line(f"spot checks: --spot-check {spots.count} --seed {spots.seed}")
        for result in verification.results(_monitor, cluster):
            found = result.report
            status = "DIFFERENT" if found["status"] == "different" else found["status"]
            line = f"{status:9}  {found['golden']:{width}}  {found['backend']:9}  {result.summary}"
            report_line(line, result.details)
            reports.append(found | loss_report(result.loss))
            if review:
                review.add(verification.targets, result)
        if review:
            review.write("SAME" if verification.is_same else "DIFFERENT", [*verification.summary()])
    for line in verification.summary():
        report_line(line)
    print_json(
        {
            "status": "same" if verification.is_same else "different",
            "results": reports,
            "unavailable": verification.unavailable,
            "dump": verification.dump and verification.dump.saved,
            **cluster_report(cluster, verification.imposed_backends),
        }
    )
    return SAME if verification.is_same else DIFFERENT


@contextmanager
def _monitor(target: Target, steps: int, title: str) -> Iterator[Progress]:
    if target.command:
        workdir = click.get_current_context().params["workdir"]
        where = f"in {workdir}" if workdir else "here; --workdir DIR runs it elsewhere"
        echo(f"running {shlex.join(target.command)}, which may overwrite files {where}", err=True)
    # A script draws on the terminal itself.
    with step_bar(steps, not target.command) as start, script_output():
        yield start(title)
