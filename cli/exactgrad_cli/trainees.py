"""The two things that `train` trains: a new byte-level model, or a checkpoint."""

import os
from pathlib import Path
from typing import Any

import click

from exactgrad import models
from exactgrad.goldens.data_files import fingerprint
from exactgrad.goldens.golden import Header
from exactgrad.goldens.pretrained import TEXT, TOKENS, PretrainedModel, model_header, tokens_pin
from exactgrad.goldens.runs import recipe_header
from exactgrad.io.files import PathLike, read_bytes, write_atomically
from exactgrad.models.sources import is_safetensors
from exactgrad.models.tokenizer import MAX_TOKENIZER_BYTES, TextStream
from exactgrad.recipes.datasets import example_of
from exactgrad.recipes.pretrained import FINETUNE, FinetuneSettings, finetuning
from exactgrad.recipes.training import TRAIN, TextTraining, Training, TrainSettings

_TOKENIZER_FILE = "tokenizer.json"


class NewModel:
    def __init__(self, options: dict[str, Any], text: bytes) -> None:
        self.settings = TrainSettings(**options)
        self.size = f"{len(text):,} bytes"
        self.reads: list[PathLike] = []
        self.extra_files: list[str] = []
        self._text = text

    def header(self, order: str, is_pinned: bool) -> Header:
        return recipe_header(TRAIN, self.settings, {TEXT: self._text}, order)

    def start(self) -> Training:
        self._training = TextTraining(self.settings, self._text)
        self.model = self._training.model
        return self._training

    def save(self, out: str) -> None:
        assert isinstance(self.model, models.Llama)
        models.save(self.model, out)

    def sample(self, length: int, prompt: str) -> str:
        lead = os.fsencode(prompt)
        return (lead + self._training.sample(length, lead)).decode("utf-8", "backslashreplace")


class Finetuned:
    def __init__(self, options: dict[str, Any], text: bytes, name: str, out: str | None) -> None:
        for option in options.keys() - vars(FinetuneSettings()).keys():
            raise click.UsageError(f"--{option.replace('_', '-')} is set by the model of --from")
        self._checkpoint = source = PretrainedModel(name)
        self._tokenizer_path = source.source.tokenizer_path
        if self._tokenizer_path and out and is_safetensors(out):
            raise click.UsageError("--out must be a folder, so that it can hold the tokenizer")
        self._text, self._tokens = text, example_of(source.tokenizer().encode(text))
        count = len(self._tokens.ids)
        fitting = min(FinetuneSettings.context, source.config.max_position_embeddings, count - 1)
        self.settings = FinetuneSettings(**{"context": max(1, fitting), **options})
        self.size = f"{count:,} tokens"
        self.reads = source.paths
        self.extra_files = [_TOKENIZER_FILE] if self._tokenizer_path else []

    def header(self, order: str, is_pinned: bool) -> Header:
        data = {TEXT: fingerprint(self._text), TOKENS: tokens_pin([self._tokens])}
        pins = self._checkpoint.pins if is_pinned else {}
        return model_header(FINETUNE, self.settings, data | pins, order)

    def start(self) -> Training:
        self.model = self._checkpoint.load()
        return finetuning(self.settings, self.model, [self._tokens])

    def save(self, out: str) -> None:
        models.save(self.model, out)
        if self._tokenizer_path:
            tokenizer = read_bytes(self._tokenizer_path, MAX_TOKENIZER_BYTES, "tokenizer")
            write_atomically(Path(out, _TOKENIZER_FILE), tokenizer)

    def sample(self, length: int, prompt: str) -> str:
        tokenizer, stop = self._checkpoint.tokenizer(), self.model.config.eos_token_ids
        lead = list(tokenizer.encode(os.fsencode(prompt))) or self._tokens.ids[:1].tolist()
        stream = TextStream(tokenizer, lead)
        written = models.generate(self.model, lead, length, seed=self.settings.seed)
        pieces = [stream.add(token) for token in written if token not in stop]
        return "".join([prompt, *pieces, stream.flush()])
