"""exactgrad verify"""

import os

import click

from exactgrad_cli.clusters import cluster_options, wants_cluster
from exactgrad_cli.options import (
    ScriptCommand,
    json_option,
    model_option,
    script_args,
    threads_option,
)


@click.command(cls=ScriptCommand)
@click.argument("goldens", nargs=-1, metavar="[GOLDEN]...")
@click.option(
    "--backend",
    metavar="NAME|all",
    help="reference, numpy, native, cuda or all.  [default: native, else numpy]",
)
@click.option("--data", multiple=True, metavar="FILE", help="A file that the run was made from.")
@click.option("--script", metavar="SCRIPT.py", help="The script to run for a recorded golden.")
@model_option
@click.option("--steps", metavar="A:B", help="Replay only steps A + 1 to B, from a checkpoint.")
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
@cluster_options
@threads_option
@json_option
def verify(
    goldens: tuple[str, ...],
    backend: str | None,
    data: tuple[str, ...],
    script: str | None,
    model: str | None,
    steps: str | None,
    folder: str | None,
    dump: str | None,
    dump_step: int | None,
    spot_check: int | None,
    seed: int | None,
) -> int:
    """Compute each GOLDEN's run again and compare the bits.

    A GOLDEN is a file or a bundled golden's name; with none, all that need no model are checked.
    On a mismatch the first step, tensor and node that differ are named.
    A script gets the arguments that it was recorded with, unless ARGS are given.
    """
    from exactgrad.checkpoints.folder import CheckpointFolder, folder_beside
    from exactgrad.goldens.pretrained import PretrainedModel
    from exactgrad.goldens.subjects import RunInputs, load_subjects
    from exactgrad.spotcheck.plan import SpotPlan, fresh_seed
    from exactgrad_cli.excerpting import Excerpt
    from exactgrad_cli.verification import Verification

    spots = None
    if spot_check is not None:
        spots = SpotPlan(spot_check, fresh_seed() if seed is None else seed)
    elif seed is not None:
        raise click.UsageError("--seed needs --spot-check N")
    args = script_args()
    if args is not None and script is None:
        goldens, args = (*goldens, *args), None
    checkpoint = None if model is None else PretrainedModel(model)
    given = RunInputs(data, script, args, checkpoint)
    subjects = load_subjects(goldens, given)
    if folder is not None and steps is None and not wants_cluster():
        raise click.UsageError("--checkpoints needs --steps A:B, --workers or --scheduler")
    if folder is not None and steps is None and not (len(subjects) == 1 and os.path.isdir(folder)):
        raise click.UsageError("--checkpoints needs a folder that exists, and exactly one golden")
    excerpt = None if steps is None else Excerpt(subjects, steps, folder)
    verification = Verification(subjects, backend, not goldens, spots, excerpt)
    if dump is not None:
        inputs = [*data, *([script] if script else []), *(subject.path for subject in subjects)]
        for subject in subjects:
            CheckpointFolder(folder or folder_beside(subject.path)).require_spared(dump)
        inputs += [excerpt.path] if excerpt and excerpt.path else []
        verification.plan_dump(
            dump, dump_step, keep=[*inputs, *(checkpoint.paths if checkpoint else [])]
        )
    elif dump_step:
        raise click.UsageError("--dump-step needs --dump FILE")
    return verification.run(given, folder)
