"""What `score` and `generate` share: running a checkpoint, and pinning that if asked."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from exactgrad.backends.selection import use_backend, use_order
from exactgrad.goldens.format import write_golden
from exactgrad.goldens.golden import GOLDEN, DataFile, Golden
from exactgrad.goldens.pretrained import PretrainedModel, model_header
from exactgrad.goldens.record import record
from exactgrad.goldens.runs import run_of
from exactgrad.models import LanguageModel
from exactgrad.recipes.base import ModelRecipe, Step
from exactgrad.recipes.datasets import Example, check_range, example_of, parse_ids


def example_from(model: PretrainedModel, text: str | None, ids: str | None) -> Example:
    """Of whichever the command line gave."""
    tokens = model.tokenizer().encode(os.fsencode(text or "")) if ids is None else parse_ids(ids)
    return check_range(example_of(tokens), model.config.vocab_size)


class PinnedRun:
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

    def compute(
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
            run = run_of(lambda: steps(self._model.load()))
            golden = record(header, run, with_nodes=self._path is not None)
        if self._path is not None:
            write_golden(golden, self._path)
        return golden
