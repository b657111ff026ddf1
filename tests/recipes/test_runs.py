"""Goldens show that the bundled runs repeat. These tests show that they learn."""

from dataclasses import replace
from importlib.resources import files

import numpy as np
import pytest

import exactgrad as eg
from exactgrad.random import Generator
from exactgrad.recipes import BUNDLED, runs
from support.floats import assert_same_bits


def steps_of(bundled):
    data = {
        role: (files("exactgrad_golden") / name).read_bytes() for role, name in bundled.data.items()
    }
    with eg.use_order(bundled.order):
        steps = list(bundled.recipe.run(bundled.settings, data))
    assert len(steps) == bundled.recipe.count_steps(bundled.settings)
    return steps


def test_the_perceptron_recovers_the_map():
    settings = BUNDLED["mlp-affine"].settings
    model = runs.perceptron(settings)
    list(runs.fit_affine(model, settings))
    x = Generator(99).uniform((200, 3), -1, 1).numpy()
    expected = x @ np.array(runs.MATRIX, float).T + np.array(runs.OFFSET, float)
    assert np.abs(model(x).numpy() - expected).mean() < 0.01


def test_the_classifier_finds_the_marker_but_only_with_fnet(monkeypatch):
    settings = BUNDLED["fnet-classifier"].settings
    ids, classes = runs.ring_examples(Generator(99), 200, settings.length)

    def accuracy():
        model = runs.Classifier(settings)
        list(runs.fit_classifier(model, settings))
        return np.mean(model(ids).numpy().argmax(-1) == classes)

    assert accuracy() == 1
    monkeypatch.setattr(eg.ops, "fnet", lambda x: x)
    assert accuracy() < 0.5


@pytest.mark.parametrize("bundled", [b for b in runs.BUNDLED if b.data], ids=lambda b: b.name)
def test_the_language_models_learn(bundled):
    if bundled.tier == "medium":  # its golden is kept short for the emulators' sake
        bundled = replace(bundled, settings=replace(bundled.settings, steps=4))
    steps = steps_of(bundled)
    last_quarter = [step.loss.item() for step in steps[-len(steps) // 4 :]]
    assert np.mean(last_quarter) < (0.6 if bundled.tier == "small" else 0.8) * steps[0].loss.item()
    if bundled.name == "transformer-tiny":  # the long run must pin clipping at work
        norms = [step.outputs["grad_norm"].item() for step in steps]
        assert len(norms) >= 100
        assert max(norms) > float(bundled.settings.clip) > 0


def test_the_sequential_run_learns_and_depends_on_its_order():
    bundled = BUNDLED["mlp-sequential"]
    steps, under_runs = steps_of(bundled), steps_of(replace(bundled, order="runs"))
    assert steps[-1].loss.item() < 0.25 * steps[0].loss.item()
    assert (steps[0].gradients["0.weight"] != under_runs[0].gradients["0.weight"]).any()


@pytest.mark.parametrize(
    "bundled", [b for b in runs.BUNDLED if b.tier == "small"], ids=lambda b: b.name
)
def test_backends_agree_on_the_first_steps(bundled):
    short = replace(bundled, settings=replace(bundled.settings, steps=2))
    states = []
    for name in eg.available_backends():
        with eg.use_backend(name):
            states.append(steps_of(short)[-1].state)
    for state in states[1:]:
        for name, value in state.items():
            assert_same_bits(value, states[0][name])
