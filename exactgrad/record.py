"""Pins a user's run in a golden: a script's, or a pretrained model's."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from exactgrad.backends.selection import current_backend, use_backend, use_order
from exactgrad.errors import ArgumentError, FileError
from exactgrad.goldens.data_files import read_data
from exactgrad.goldens.format import write_golden
from exactgrad.goldens.golden import GOLDEN, DataFile, Golden
from exactgrad.goldens.pretrained import (
    MAX_SPELLED_IDS,
    TOKENS,
    PretrainedModel,
    model_header,
    tokens_pin,
)
from exactgrad.goldens.record import Recorder, record
from exactgrad.goldens.runs import OnStep, Outcome, Run, run_of
from exactgrad.goldens.scripts import (
    RANDOM,
    SCRIPT,
    TORCH_SCRIPT,
    recorded_nproc,
    script_header,
    script_run,
)
from exactgrad.goldens.sidecar import facts_of, write_provenance
from exactgrad.goldens.sweeps import Sweeps
from exactgrad.models import LanguageModel
from exactgrad.models.chat import chat_prompt
from exactgrad.models.sampling import default_temperature
from exactgrad.provenance import Witness
from exactgrad.recipes.accuracy import Errors, errors_of
from exactgrad.recipes.base import ModelRecipe, Step
from exactgrad.recipes.datasets import Example, check_range, example_of, parse_ids, spell, spell_ids
from exactgrad.recipes.pretrained import (
    GENERATE,
    SCORE,
    GenerateSettings,
    ScoreSettings,
    count_targets,
    generate,
    score,
    windows_of,
)
from exactgrad.scripts.coverage import GapError, Note
from exactgrad.scripts.ranks import MAX_RANKS
from exactgrad.scripts.script import Script
from exactgrad.scripts.watch import Watcher


def watcher_of(recipe: str, random: str | None = None) -> Callable[[OnStep], Watcher]:
    if recipe != TORCH_SCRIPT:
        return Sweeps
    import exactgrad.torch  # noqa: F401  (it says what to install)
    from exactgrad.torch_audit.record import Recording

    return partial(Recording, random=random)


def _launched(script: Script, nproc: int | None) -> Script:
    if nproc is None:
        return script
    import exactgrad.torch  # noqa: F401
    from exactgrad.torch_audit.ranks import Launched

    return Launched(script, nproc)


def watched_script(script: Script, golden: Golden) -> Run:
    """The script's run, as the golden's recipe saw it."""
    header, steps = golden.header, golden.steps if golden.is_stopped else None
    watcher = watcher_of(header.recipe, header.settings.get(RANDOM))
    script = _launched(script, recorded_nproc(header))
    return script_run(script, watcher, header.recipe_version, golden.partial, steps)


def record_script(
    script: str,
    args: Sequence[str],
    path: str,
    *,
    data: Sequence[str],
    is_torch: bool,
    order: str,
    allow_partial: bool = False,
    steps: int | None = None,
    nproc: int | None = None,
    random: str | None = None,
) -> tuple[Golden, Outcome]:
    """Run the script on the backend in force, and write its golden and its provenance."""
    if nproc is not None and not (is_torch and 1 <= nproc <= MAX_RANKS):
        raise ArgumentError(f"--nproc needs --torch, and a number from 1 to {MAX_RANKS}")
    recipe = TORCH_SCRIPT if is_torch else SCRIPT
    watcher, allowed = watcher_of(recipe, random), None if allow_partial else ()
    run = script_run(_launched(Script(script, args), nproc), watcher, allowed=allowed, steps=steps)
    header = script_header(args, order, map(read_data, data), recipe, random, nproc)
    GOLDEN.check_destination(path, keep=[script, *data])
    recorder, witness = Recorder(header), Witness(script)
    try:
        with witness.watching():
            recorder.observer.follow(run, header)
    except GapError as error:
        raise GapError(error.gaps, "; --allow-partial pins the rest") from None
    golden, outcome = recorder.golden(), recorder.observer.outcome
    assert outcome is not None
    GOLDEN.check_destination(path)  # again: the script may have written its own results there
    write_golden(golden, path)
    try:
        written = write_provenance(facts_of(witness, current_backend().name), golden, path)
    except FileError as error:
        return golden, outcome._replace(warnings=[*outcome.warnings, Note(str(error))])
    return golden, outcome._replace(provenance=written)


def example_from(model: PretrainedModel, text: str | None, ids: str | None) -> Example:
    """From the ids if there are any, or else from the text."""
    tokens = model.tokenizer().encode(os.fsencode(text or "")) if ids is None else parse_ids(ids)
    return check_range(example_of(tokens), model.config.vocab_size)


def chat_example(model: PretrainedModel, prompt: str, system: str | None) -> Example:
    turns = {"system": system, "user": prompt}
    messages = [{"role": role, "content": text} for role, text in turns.items() if text is not None]
    text = chat_prompt(model.source, messages).encode(errors="surrogatepass")
    tokens = model.tokenizer().encode(text, bare=True)
    return check_range(example_of(tokens), model.config.vocab_size)


def generation_of(
    model: PretrainedModel, prompt: Example, max_new_tokens: int, sampling: Mapping[str, Any]
) -> tuple[GenerateSettings, list[int]]:
    """The settings, and the tokens to continue. In `sampling`, None stands for the default."""
    stop = model.end_tokens
    # With no prompt, write as after the end of another text.
    lead = prompt.ids.tolist() or [*model.config.eos_token_ids, *stop][:1]
    if not lead:
        raise ArgumentError("the prompt is empty, and the model has no token to start from")
    chosen = {name: value for name, value in sampling.items() if value is not None}
    chosen.setdefault("temperature", str(default_temperature(*sampling.values())))
    chosen["bridged"] = model.refusal is not None
    return GenerateSettings(spell_ids(lead), spell_ids(stop), max_new_tokens, **chosen), lead


class ScoreJob:
    """What is scored, in which windows. The golden spells the tokens out, but for a long file's."""

    def __init__(
        self,
        model: PretrainedModel,
        examples: Sequence[Example],
        context: int | None,
        stride: int | None,
        *,
        grads: bool,
        is_file: bool,
    ) -> None:
        self.examples = examples
        self.tokens = sum(len(example.ids) for example in examples)
        self.is_spelled = not is_file or self.tokens <= MAX_SPELLED_IDS
        if context is None:
            context = max(2, model.config.max_position_embeddings)
        stride = context // 2 if stride is None else stride
        ids = spell(examples) if self.is_spelled else ""
        self.settings = ScoreSettings(context, stride, grads, ids, model.refusal is not None)
        windows = windows_of(examples, self.settings)
        self.windows, self.targets = len(windows), sum(map(count_targets, windows))


class PinnedRun:
    """A pretrained model's run, whose golden is written if there is a `path`."""

    def __init__(
        self,
        model: PretrainedModel,
        path: str | None,
        backend: str,
        order: str,
        keep: Sequence[str] = (),
    ) -> None:
        if path is not None:
            GOLDEN.check_destination(path, keep=[*keep, *model.paths])
        self._model, self._path, self._backend, self._order = model, path, backend, order

    def score(self, job: ScoreJob, on_window: Callable[[int], None]) -> Golden:
        settings, examples = job.settings, job.examples
        data = {} if job.is_spelled else {TOKENS: tokens_pin(examples)}
        return self._compute(
            SCORE,
            settings,
            lambda net: score(settings, net, examples, on_window),
            data,
        )

    def errors(self, job: ScoreJob, on_window: Callable[[int], None]) -> Errors:
        with use_backend(self._backend), use_order(self._order):
            return errors_of(job.settings, self._model.load(), job.examples, on_window)

    def generate(
        self, settings: GenerateSettings, lead: Sequence[int], on_token: Callable[[int], None]
    ) -> Golden:
        return self._compute(
            GENERATE, settings, lambda net: generate(settings, net, [example_of(lead)], on_token)
        )

    def _compute(
        self,
        recipe: ModelRecipe[Any],
        settings: Any,
        steps: Callable[[LanguageModel], Iterable[Step]],
        data: Mapping[str, DataFile] | None = None,
    ) -> Golden:
        """Only a golden that is written pays for digests of the model's files and of the nodes."""
        pins = {} if self._path is None else {**self._model.pins, **(data or {})}
        header = model_header(recipe, settings, pins, self._order)
        with use_backend(self._backend), use_order(self._order):
            run = run_of(lambda: steps(self._model.load(settings.bridged)))
            golden = record(header, run, with_nodes=self._path is not None)
        if self._path is not None:
            write_golden(golden, self._path)
        return golden
