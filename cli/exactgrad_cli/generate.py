"""exactgrad generate"""

from __future__ import annotations

from collections.abc import Sequence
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
from exactgrad_cli.output import (
    PART_OF_PROSE,
    echo,
    note_bridge,
    print_json,
    unsaved_work,
    wants_json,
)

if TYPE_CHECKING:
    from exactgrad.goldens.pretrained import PretrainedModel


@click.command()
@click.argument("model_name", metavar="MODEL")
@click.argument("prompt", required=False)
@click.option("--ids", metavar="1,2,3", help="Instead of PROMPT; ids are then printed too.")
@click.option("--chat", is_flag=True, help="Answer PROMPT, by the tokenizer's chat template.")
@click.option("--system", metavar="TEXT", help="With --chat, a system message.")
@click.option("--max-new-tokens", "-n", default=64, show_default=True, metavar="N", help="At most.")
@click.option(
    "--temperature", metavar="X", help="0 is greedy.  [default: 0; 1 with the next three]"
)
@click.option("--top-k", type=int, metavar="N", help="Draw from the N likeliest tokens.")
@click.option("--top-p", metavar="X", help="Draw from the fewest whose probabilities reach X.")
@click.option("--seed", type=int, metavar="N", help="Seeds the draws.  [default: 0]")
@golden_option
@backend_option
@order_option
@threads_option
@json_option
def generate(
    model_name: str,
    prompt: str | None,
    ids: str | None,
    chat: bool,
    system: str | None,
    max_new_tokens: int,
    golden_path: str | None,
    backend: str | None,
    order: str,
    **sampling: Any,
) -> None:
    """Continue PROMPT with MODEL, a path or a Hugging Face id.

    Check the run anywhere with: exactgrad verify FILE --model MODEL
    """
    from exactgrad.goldens.pretrained import PretrainedModel
    from exactgrad.record import PinnedRun, chat_example, example_from, generation_of

    if (prompt is None) == (ids is None):
        raise click.UsageError("give either PROMPT or --ids")
    if chat and prompt is None:
        raise click.UsageError("--chat needs PROMPT, not --ids")
    if system is not None and not chat:
        raise click.UsageError("--system needs --chat")
    backend, model = chosen_backend(backend), PretrainedModel(model_name)
    run = PinnedRun(model, golden_path, backend, order)
    stop, context = model.end_tokens, model.config.max_position_embeddings
    given = chat_example(model, prompt or "", system) if chat else example_from(model, prompt, ids)
    settings, lead = generation_of(model, given, max_new_tokens, sampling)
    printer = _Printer(model, "" if chat else prompt, lead)
    note_bridge(model.refusal)
    with unsaved_work(golden_path is not None):
        if len(lead) > context:
            echo(f"note: the model sees the last {context:,} of {len(lead):,} tokens", err=True)
        try:
            golden = run.generate(settings, lead, printer.add)
        finally:
            printer.finish()
    if golden_path is not None and not wants_json():
        echo(f"wrote {golden_path}", err=True)
    print_json(
        {
            "backend": backend,
            "bridged": settings.bridged,
            "prompt_ids": lead,
            "ids": printer.ids,
            "text": None if prompt is None else "".join(printer.pieces),
            "stopped": "end_token" if printer.ids[-1] in stop else "length",
            "digest": golden.digest,
            "golden": golden_path,
        }
    )


class _Printer:
    """Shows the prompt with the first token, so that an error before it stands alone."""

    def __init__(self, model: PretrainedModel, prompt: str | None, lead: Sequence[int]) -> None:
        from exactgrad.models.tokenizer import TextStream

        self.ids: list[int] = []
        self.pieces: list[str] = []
        self._stop = model.end_tokens
        self._prompt = ",".join(map(str, lead)) if prompt is None else prompt
        self._stream = None if prompt is None else TextStream(model.tokenizer(), lead)

    def add(self, token: int) -> None:
        if not self.ids:
            self._show(self._prompt)
        self.ids.append(token)
        if self._stream is None:
            self._show(f",{token}")
        elif token not in self._stop:
            self._write(self._stream.add(token))

    def finish(self) -> None:
        if self.ids:
            self._write(self._stream.flush() if self._stream else "")
            self._show("\n")

    def _write(self, piece: str) -> None:
        self.pieces.append(piece)
        self._show(piece)

    def _show(self, text: str) -> None:
        if not wants_json():
            echo(text.replace("\r\n", "\n"), keep=PART_OF_PROSE, end="")
