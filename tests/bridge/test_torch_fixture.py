"""`exactgrad_torch_golden`, in a project of its own."""

import json
import os
import subprocess
import sys

TESTS = """\
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as modes

@pytest.fixture(scope="module")
def data():
    return torch.randn(40, 3).exp()

class Mode(torch.utils._python_dispatch.TorchDispatchMode):
    _should_skip_dynamo = classmethod(lambda cls: False)  # which would import the compiler

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **kwargs or {})

@pytest.fixture(autouse=True)
def model():
    with Mode():
        yield nn.Sequential(nn.Linear(3, 2), nn.Tanh())

@pytest.fixture(scope="module")
def unrelated():
    return nn.Linear(1, 1)

def test_plain(data, unrelated):
    assert len(modes()) == 1
    torch.rand(5)

def test_update(model, data, exactgrad_torch_golden):
    model(data).sum().backward()
    with torch.no_grad():
        model[0].weight -= UPDATE * model[0].weight.grad

def test_evaluation(model, data, exactgrad_torch_golden):
    model(data).sum().backward()
    assert model(data * EVALUATION).mean().item() < 1

def test_inference(model, data, exactgrad_torch_golden):
    model(data * EVALUATION)

def test_average(model, data, exactgrad_torch_golden):
    model(data).sum().backward()
    average = model[0].weight.detach() * UPDATE

@pytest.mark.parametrize("size", [1, 2])
def test_steady(data, model, size, request, exactgrad_torch_golden):
    model(data[:size]).sum().backward()

def test_nothing(exactgrad_torch_golden):
    pass

def test_both(exactgrad_torch_golden, exactgrad_golden):
    pass

def test_plain_again():
    assert len(modes()) == 1
    assert not hasattr(nn.Module._call_impl, "__wrapped__")
"""


def run_pytest(folder, value, *options, **env):
    constants = f"UPDATE = EVALUATION = {value}\n"
    (folder / "test_net.py").write_text(TESTS + constants)
    plugins = ["-p", "exactgrad.goldens.pytest_plugin", "-p", "xdist.plugin"]
    env = os.environ | {"EXACTGRAD_BACKEND": "numpy", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **env}
    command = [sys.executable, "-m", "pytest", "-rA", "--assert=plain", *plugins, *options]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True).stdout


def test_a_test_is_exact_and_pinned_whatever_ran_before_and_wherever(tmp_path):
    output = run_pytest(tmp_path, 0.5, "--regen-goldens")
    assert "1 failed, 8 passed, 1 error" in output, output
    assert "6 written, 0 unchanged, 0 orphaned" in output
    assert "nothing to pin" in output
    assert "not for both" in output
    golden = json.loads((tmp_path / "goldens/test_net/test_update.json").read_text())
    assert golden["recipe"] == "torch-script"

    elsewhere = ["-n1", "-k", "not plain and not nothing and not both"]
    output = run_pytest(tmp_path, 0.25, *elsewhere, ATEN_CPU_CAPABILITY="default")
    assert "4 failed, 2 passed" in output, output
    assert "PASSED test_net.py::test_steady[2]" in output
    assert "state tensor 0.weight" in output
    assert "after the last step" in output
