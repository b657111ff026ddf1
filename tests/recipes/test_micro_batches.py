from dataclasses import replace

import numpy as np
import pytest

import exactgrad as eg
from exactgrad.goldens.format import golden_bytes
from exactgrad.goldens.record import record
from exactgrad.goldens.runs import recipe_header, run_of
from exactgrad.recipes.steps import contribution
from exactgrad.recipes.training import TRAIN, TextTraining
from support.goldens import HEADER, TEXT, TINY

SETTINGS = replace(TINY, steps=2, batch=2, micro_batches=3)


@pytest.mark.parametrize("order", ["runs", "exact"])
def test_steps_are_the_manuals_arithmetic_in_plain_float32(order):
    text, three = np.frombuffer(TEXT, np.uint8), np.float32(3)
    starts = eg.random.Generator(0, 1).integers(0, len(TEXT) - 4, (2, 3, 2))
    with eg.use_backend("numpy"), eg.use_order(order):
        run = TextTraining(SETTINGS, TEXT)
        weights = run.model.state_dict()
        for step, batches in zip(run.steps(), starts, strict=True):
            parts = []
            for batch in batches:
                model = eg.models.Llama(SETTINGS.model_config(), generator=eg.random.Generator(9))
                model.load_state_dict(weights)
                loss = model.loss([text[start : start + 5].tolist() for start in batch])
                loss.backward()
                parts.append({"loss": loss} | {k: p.grad for k, p in model.named_parameters()})
            for name, found in {"loss": step.loss, **step.gradients}.items():
                a, b, c = (part[name].numpy() for part in parts)
                assert found.numpy().tobytes() == (((a + b) + c) / three).tobytes(), name
            weights = run.model.state_dict()


def test_a_hook_that_works_backwards_on_a_copy_changes_no_byte():
    calls = []

    def spread(model, batches):
        calls.append(len(batches))
        twin = eg.models.Llama(SETTINGS.model_config(), generator=eg.random.Generator(9))
        twin.load_state_dict(model.state_dict())
        return reversed([contribution(twin, batch) for batch in reversed(batches)])

    with eg.use_backend("numpy"):
        plain, hooked = TextTraining(SETTINGS, TEXT), TextTraining(SETTINGS, TEXT)
        hooked.spread = spread
        header = recipe_header(TRAIN, SETTINGS, {"text": TEXT})
        goldens = {golden_bytes(record(header, run_of(run.steps))) for run in (plain, hooked)}
    assert (len(goldens), calls) == (1, [3])
    assert header.settings["micro_batches"] == 3
    assert "micro_batches" not in HEADER.settings
