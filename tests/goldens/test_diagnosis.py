"""Faults are planted in numpy's kernels, and the diagnosis must lead to each."""

import numpy as np
import pytest

import exactgrad as eg
from exactgrad.goldens import record as recording
from exactgrad.goldens import verify as verifying
from exactgrad.goldens.format import golden_bytes, parse_golden
from exactgrad.goldens.runs import run_of
from exactgrad.recipes import Step
from support.goldens import HEADER, RUN, good_value, plant_fault, second_opinion, tiny_golden


@pytest.fixture
def golden():
    return parse_golden(golden_bytes(tiny_golden()), "g")


def diagnosis(golden, run=RUN):
    return verifying.verify(golden, run, "numpy").difference


def tensor_at(step, kind, suffix):
    steps = []
    with eg.use_backend("numpy"):
        RUN(steps.append)
    tensors = steps[step - 1].tensors
    return next(t for t in tensors if t.kind == kind and t.name.endswith(suffix))


@pytest.mark.parametrize("step", [1, 3])
def test_a_wrong_product_is_traced_to_its_node(golden, monkeypatch, step):
    bits = plant_fault(monkeypatch, "matmul", good_value(RUN, step, "matmul_nt", "up_proj"))
    found = diagnosis(golden)
    assert (found.step, found.node.phase, found.node.op) == (step, "forward", "matmul_nt")
    assert found.node.module == "model.layers.0.mlp.up_proj"
    element = found.node.element
    assert (element.expected, element.actual) == bits
    assert (element.index, element.differing) == ((0, 3, 2), 1)
    assert found.notes == [f"{second_opinion()} agrees with the golden, so the fault is in numpy"]


def test_a_wrong_gradient_is_found_although_the_loss_agrees(golden, monkeypatch):
    gradient = tensor_at(2, "gradients", "down_proj.weight")
    bits = plant_fault(monkeypatch, "matmul", gradient.array, flip=1)
    found = diagnosis(golden)
    assert (found.step, found.node.phase) == (2, "backward")
    assert found.node.module.endswith("down_proj")
    (tensor,) = (tensor for tensor in found.tensors if tensor.kind in ("loss", "gradients"))
    assert (tensor.name, tensor.element.expected, tensor.element.actual) == (gradient.name, *bits)


def test_a_wrong_update_is_not_blamed_on_a_node(golden, monkeypatch):
    weight = tensor_at(2, "state", "up_proj.weight")
    plant_fault(monkeypatch, "map", weight.array, flip=1)
    found = diagnosis(golden)
    assert (found.step, found.node) == (2, None)
    assert [tensor.name for tensor in found.tensors] == [weight.name]
    assert "optimizer" in found.notes[0]


@pytest.mark.parametrize(("step", "names_node"), [(1, True), (3, False)])
def test_the_golden_alone_names_step_and_tensor(golden, monkeypatch, step, names_node):
    monkeypatch.setattr(verifying, "_SECOND_OPINIONS", ("reference",))
    monkeypatch.setattr(verifying, "REFERENCE_BUDGET", 1000)
    gradient = tensor_at(step, "gradients", "down_proj.weight")
    plant_fault(monkeypatch, "matmul", gradient.array, flip=1)
    found = diagnosis(golden)
    assert found.step == step
    assert [t.name for t in found.tensors if t.kind == "gradients"] == [gradient.name]
    assert (found.node is not None and found.node.module.endswith("down_proj")) == names_node
    assert found.notes == ["no other backend here is quick enough to replay this step"]


def growth(steps, wobble=lambda step: 0):
    def all_steps():
        x = eg.tensor([1, 2])
        for step in range(1, steps + 1):
            x = x * 1.001 + wobble(step)
            yield Step(state={"x": x})

    return run_of(all_steps)


@pytest.fixture
def strided(monkeypatch):
    monkeypatch.setattr(recording, "MAX_STRIDES", 5)
    with eg.use_backend("numpy"):
        return lambda steps: parse_golden(
            golden_bytes(recording.record(HEADER, growth(steps))), "g"
        )


@pytest.mark.parametrize(
    ("steps", "kept"),
    [
        (1, [1]),
        (5, [1, 2, 3, 4, 5]),
        (6, [1, 6]),
        (50, [1, 10, 20, 30, 40, 50]),
        (234, [1, 100, 200, 234]),
    ],
)
def test_a_long_run_is_pinned_by_strides(strided, steps, kept):
    golden = strided(steps)
    assert [entry.step for entry in golden.entries] == kept
    assert diagnosis(golden, growth(steps)) is None


def test_a_fault_inside_a_stride_is_found_exactly(strided, monkeypatch):
    golden, run = strided(45), growth(45)
    bits = plant_fault(monkeypatch, "map", good_value(run, 23, "mul"))
    found = diagnosis(golden, run)
    assert (found.step, found.since, found.node.op) == (23, 22, "mul")
    assert (found.node.element.expected, found.node.element.actual) == bits


def test_a_changed_program_is_not_blamed_on_the_backend(strided):
    found = diagnosis(strided(45), growth(45, wobble=lambda step: step == 23))
    assert found.lines()[0] == "first difference: after step 20, and by step 30"
    assert "suspect a change in the program" in found.notes[-1]


def test_a_run_that_does_not_repeat_is_called_that(strided):
    noise = np.random.default_rng(0)
    found = diagnosis(strided(3), growth(3, wobble=lambda step: noise.random()))
    assert "unseeded" in found.notes[-1]
