"""exactgrad score"""

from __future__ import annotations

from math import isfinite
from typing import TYPE_CHECKING, Any

import click

from exactgrad_cli.options import (
    backend_option,
    chosen_backend,
    golden_option,
    json_option,
    order_option,
    threads_option,
)
from exactgrad_cli.output import json_number, loss_report, note_bridge, print_json, report_line
from exactgrad_cli.progress import bar

if TYPE_CHECKING:
    from exactgrad.goldens.golden import Entry
    from exactgrad.recipes.accuracy import Errors


@click.command()
@click.argument("model_name", metavar="MODEL")
@click.option("--text", help="Score this text.")
@click.option("--file", "path", metavar="FILE", help="Score a file of text or JSON Lines.")
@click.option("--ids", metavar="1,2,3", help="Score these token ids.")
@click.option("--grads", is_flag=True, help="Also give each parameter's gradient digest.")
@click.option("--errors", is_flag=True, help="Also give the errors against a run in binary64.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", "jsonl"], case_sensitive=False),
    help="What the file holds.  [default: by its name and first line]",
)
@click.option(
    "--context", type=int, metavar="N", help="Tokens in a window.  [default: the model's]"
)
@click.option("--stride", type=int, metavar="N", help="Between windows.  [default: half of one]")
@golden_option
@backend_option
@order_option
@threads_option
@json_option
def score(
    model_name: str,
    text: str | None,
    path: str | None,
    ids: str | None,
    grads: bool,
    errors: bool,
    form: str | None,
    context: int | None,
    stride: int | None,
    golden_path: str | None,
    backend: str | None,
    order: str,
) -> None:
    """Give the mean next-token loss of MODEL, a path or a Hugging Face id.

    Check the run anywhere with: exactgrad verify FILE --model MODEL
    """
    from exactgrad.goldens.pretrained import PretrainedModel
    from exactgrad.io.text import counted
    from exactgrad.record import PinnedRun, ScoreJob, example_from

    if [text, path, ids].count(None) != 2:
        raise click.UsageError("give exactly one of --text, --file and --ids")
    if form and path is None:
        raise click.UsageError("--format needs --file")
    backend, model = chosen_backend(backend), PretrainedModel(model_name)
    run = PinnedRun(model, golden_path, backend, order, keep=[path] if path else [])
    examples = (
        [example_from(model, text, ids)] if path is None else model.dataset(path).examples(form)
    )
    job = ScoreJob(model, examples, context, stride, grads=grads, is_file=path is not None)
    tokens, targets, windows = job.tokens, job.targets, job.windows
    if errors and job.settings.bridged:
        raise click.UsageError(
            "--errors needs a model that exactgrad runs itself: transformers keeps parts in float32"
        )
    note_bridge(model.refusal)
    with bar(windows, wanted=windows > 1) as draw:
        golden = run.score(job, lambda done: draw("scoring", done, ""))
    pieces = f"{counted(len(examples), 'sequence')} and {counted(windows, 'window')}"
    report_line(f"scored {targets:,} of {counted(tokens, 'token')} in {pieces} with {backend}")
    results = _report(golden.entries[0])
    if golden_path is not None:
        report_line(
            f"wrote {golden_path}" + ("" if job.is_spelled else f"; verify needs --data {path}")
        )
    if errors:
        with bar(windows, wanted=windows > 1) as draw:
            results |= _report_errors(run.errors(job, lambda done: draw("in binary64", done, "")))
    sizes = {"sequences": len(examples), "windows": windows, "tokens": tokens}
    ran = {"backend": backend, "bridged": job.settings.bridged}
    print_json({**ran, **sizes, "targets": targets, **results, "golden": golden_path})


def _report(entry: Entry) -> dict[str, Any]:
    from exactgrad import softfloat as sf
    from exactgrad.goldens.chain import digest_of_group
    from exactgrad.goldens.golden import GRADIENTS, describe_bits

    assert entry.loss is not None
    perplexity = sf.exp(entry.loss)
    report: dict[str, Any] = {**loss_report(entry.loss), "perplexity": json_number(perplexity)}
    report_line(f"loss {describe_bits(entry.loss)}")
    report_line(f"perplexity {sf.to_decimal(perplexity)}")
    if gradients := {pin.name: pin.digest for pin in entry.pins if pin.kind == GRADIENTS}:
        together = digest_of_group(gradients.values())
        report_line(f"gradients {together}", [f"{d[:16]}  {name}" for name, d in gradients.items()])
        report |= {"gradients_digest": together, "gradients": gradients}
    report_line(f"digest {entry.digest}")
    return report | {"digest": entry.digest}


def _report_errors(errors: Errors) -> dict[str, Any]:
    report_line(f"binary64 loss {errors.binary64_loss:.10f}")
    report_line(f"loss error {errors.loss_error:.2e}")
    if errors.gradient_error is not None:
        report_line(f"gradient error {errors.gradient_error:.2e}, relative")
    return {key: x if x is None or isfinite(x) else None for key, x in errors._asdict().items()}
