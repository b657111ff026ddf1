"""exactgrad train"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import click
from click.core import ParameterSource

from exactgrad_cli.clusters import chosen_cluster, cluster_options, cluster_report, wants_cluster
from exactgrad_cli.options import (
    backend_option,
    chosen_backend,
    golden_option,
    json_option,
    order_option,
    threads_option,
)
from exactgrad_cli.output import (
    PART_OF_PROSE,
    echo,
    loss_report,
    print_json,
    report_line,
    unsaved_work,
    wants_json,
)
from exactgrad_cli.progress import step_bar

# The defaults are TrainSettings' own, as a test checks. Importing that would slow --help down.
_SETTINGS: dict[str, tuple[int | str, str]] = {
    "steps": (200, "AdamW steps."),
    "seed": (0, "Seeds the weights, the batches and the sample."),
    "mixer": ("attention", "The token mixer: attention or ssm."),
    "width": (64, "The size of a token's vector."),
    "layers": (2, "Blocks."),
    "heads": (4, "Query heads."),
    "kv_heads": (2, "Key/value heads; they must divide the query heads."),
    "hidden": (128, "The size of SwiGLU's hidden layer."),
    "context": (64, "Tokens in a sequence."),
    "batch": (12, "Sequences in a batch."),
    "micro_batches": (1, "Batches in a step; their gradients are averaged."),
    "lr": ("0.01", "The peak learning rate."),
    "warmup": (20, "Steps of warm-up before the cosine decay."),
    "weight_decay": ("0.1", "AdamW's decay of the matrices."),
    "clip": ("1", "The largest gradient norm; 0 for no clipping."),
}


def _setting_options(command: Callable[..., None]) -> Callable[..., None]:
    for name, (default, meaning) in reversed(_SETTINGS.items()):
        flag = f"--{name.replace('_', '-')}"
        metavar = "NAME" if name == "mixer" else "N" if isinstance(default, int) else "X"
        option = click.option(
            flag, default=default, show_default=True, metavar=metavar, help=meaning
        )
        command = option(command)
    return command


@click.command()
@click.argument("text_path", metavar="TEXT")
@click.option("--from", "base", metavar="MODEL", help="Fine-tune this path or Hugging Face id.")
@golden_option
@click.option("--out", metavar="PATH", help="Save the model: a .safetensors file, or a folder.")
@click.option("--plot", metavar="FILE", help="Draw the loss curve: a .png, .svg or .pdf file.")
@click.option(
    "--checkpoint-every",
    "every",
    type=click.IntRange(min=1),
    metavar="N",
    help="Save a checkpoint every N steps, at the end and on Ctrl-C.",
)
@click.option(
    "--checkpoints",
    "folder_path",
    metavar="DIR",
    help="Their folder.  [default: NAME.checkpoints beside the golden]",
)
@click.option("--resume", is_flag=True, help="Go on from the newest checkpoint.")
@_setting_options
@click.option("--sample", default=200, show_default=True, metavar="N", help="Tokens to write.")
@click.option("--prompt", default="", help="What the sample continues.")
@backend_option
@order_option
@cluster_options
@threads_option
@json_option
def train(
    text_path: str,
    base: str | None,
    golden_path: str | None,
    out: str | None,
    plot: str | None,
    every: int | None,
    folder_path: str | None,
    resume: bool,
    sample: int,
    prompt: str,
    backend: str | None,
    order: str,
    **options: Any,
) -> None:
    """Train a byte-level language model on the file TEXT, then write a sample.

    With --from, MODEL is fine-tuned instead. It sets the sizes, and the defaults become
    --steps 100 --context 128 --batch 4 --lr 0.0001 --warmup 10.

    Check the run anywhere with: exactgrad verify FILE --data TEXT [--model MODEL]
    """
    from exactgrad.backends.selection import use_backend
    from exactgrad.goldens.golden import describe_bits
    from exactgrad.recipes.training import MAX_SAMPLE_BYTES
    from exactgrad.train import TrainingJob

    imposed = [] if backend is None else [chosen_backend(backend)]
    backend, source_of = chosen_backend(backend), click.get_current_context().get_parameter_source
    chosen = {k: v for k, v in options.items() if source_of(k) != ParameterSource.DEFAULT}
    if not 0 <= sample <= MAX_SAMPLE_BYTES:
        raise click.UsageError(f"--sample must be from 0 to {MAX_SAMPLE_BYTES:,}, not {sample}")
    job = TrainingJob(
        text_path,
        base,
        chosen,
        order,
        golden_path=golden_path,
        out=out,
        plot=plot,
        every=every,
        resume=resume,
        folder=folder_path,
        notify=report_line,
        warn=partial(echo, err=True),
    )
    if wants_cluster() and job.source.settings.micro_batches == 1:
        raise click.UsageError("workers share out a step's batches: give --micro-batches 2 or more")
    with (
        unsaved_work(any([golden_path, out, plot, every, resume])),
        use_backend(backend),
        job.started() as parameters,
        chosen_cluster(imposed) as cluster,
    ):
        report_line(f"training {parameters:,} parameters on {job.source.size} with {backend}")
        start = time.perf_counter()
        with step_bar(job.source.settings.steps) as begin:
            golden = job.train(begin("training"), cluster)
        seconds, first, last = time.perf_counter() - start, golden.entries[0], golden.entries[-1]
        saved = job.save(golden)
        for entry in {first.step: first, last.step: last}.values():
            assert entry.loss is not None
            report_line(
                f"step {entry.step:<{len(str(last.step))}}  loss {describe_bits(entry.loss)}"
            )
        report_line(f"took {seconds:.1f} s")
        workers = cluster_report(cluster)
        report_line(f"digest {golden.digest}")
        for path in saved:
            report_line(f"wrote {path}")
        written = job.source.sample(sample, prompt)
    if sample and not wants_json():
        echo("sample:\n" + written.replace("\r\n", "\n"), keep=PART_OF_PROSE)
    print_json(
        {
            "backend": backend,
            "parameters": parameters,
            "steps": golden.steps,
            **{f"first_{key}": value for key, value in loss_report(first.loss).items()},
            **loss_report(last.loss),
            "digest": golden.digest,
            "seconds": round(seconds, 3),
            "sample": written,
            "golden": golden_path,
            "out": out,
            "plot": plot,
            **job.checkpoints.report(),
            **workers,
        }
    )
