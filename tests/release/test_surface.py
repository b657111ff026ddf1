"""A program written against the release keeps working: all that surface.txt lists is there."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import click
import pytest

import exactgrad as eg
from release.surface import (
    command_breaks,
    name_breaks,
    parameter_breaks,
    parse_parameters,
    section,
)

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))


def python(*arguments, folder=None, **environment):
    command = [sys.executable, *arguments]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | environment, capture_output=True, text=True
    )
    return done.stdout + done.stderr


def test_every_documented_name_takes_what_it_took():
    lines = section("names")
    assert len(lines) > 500
    assert {line: breaks for line in lines if (breaks := name_breaks(line))} == {}


@pytest.mark.parametrize("name", ["sum", "mean", "max", "argmax"])
def test_reductions_take_numpys_keywords_which_no_signature_shows(name):
    x = eg.ones(2, 3)
    assert getattr(eg, name)(x, axis=1, keepdims=True).shape == (2, 1)
    assert getattr(x, name)(axis=0, keepdims=True).shape == (1, 3)


def test_other_operations_take_axis_for_dim():
    x, column = eg.ones(2, 3), eg.ones(2, 1)
    assert eg.softmax(x, axis=0)[0, 0].item() == 0.5
    assert eg.topk(x, 1, axis=0).values.shape == x.topk(1, axis=0).values.shape == (1, 3)
    assert eg.concat([x, x], axis=1).shape == (2, 6)
    assert eg.stack([x, x], axis=2).shape == (2, 3, 2)
    last = {"axis": 1, "index": [2], "source": -column}
    assert eg.index_add(x, **last)[0, 2].item() == x.index_add(**last)[0, 2].item() == 0
    assert eg.index_copy(x, **last)[0, 2].item() == x.index_copy(**last)[0, 2].item() == -1


def test_every_command_takes_what_it_took():
    lines = section("commands")
    assert len(lines) > 150
    assert list(command_breaks(lines)) == []


def test_every_extra_is_offered():
    assert set(section("extras")) <= set(PROJECT["project"]["optional-dependencies"])


def test_the_command_is_installed_and_runs_as_a_module():
    assert "exactgrad" in PROJECT["project"]["scripts"]
    assert python("-m", "exactgrad", "--version").startswith(f"exactgrad {eg.__version__} ")


def test_pytest_finds_the_fixture_and_its_option(tmp_path):
    fixture, option = section("pytest")
    assert f"\n{fixture} -- " in python("-m", "pytest", "--fixtures", option, folder=tmp_path)


@pytest.mark.parametrize("variable", section("environment"))
def test_every_environment_variable_is_read(variable, tmp_path):
    if variable != "EXACTGRAD_BACKEND" and "native" not in eg.available_backends():
        pytest.skip("it is a setting of the native backend")
    program = "import exactgrad as eg; eg.get_num_threads(); print(eg.exp([1]).bits())"
    value = str(tmp_path / "unheard-of")
    said = python("-c", program, **{"EXACTGRAD_BACKEND": "native", variable: value})
    if variable == "EXACTGRAD_CACHE_DIR":
        assert said.strip() == f"[{0x402DF854}]"
        assert any(Path(value).iterdir())
    else:
        assert variable in said.splitlines()[-1]


@pytest.mark.parametrize(
    ("released", "current", "is_break"),
    [
        ("(a, b=1, *, c=2)", "(a, b=1, d=0, *, e=0, c=2, **rest)", False),
        ("(a, b=1, *, c=2)", "(a=0, b=1, c=2)", False),
        ("(a, /)", "(renamed)", False),
        ("(*shape, c=2)", "(*sizes, c=2, d=3)", False),
        ("(a, b=1)", "(a)", True),
        ("(a, b=1)", "(a, renamed=1)", True),
        ("(a, b)", "(b, a)", True),
        ("(a, b=1)", "(a, d=0, b=1)", True),
        ("(a, b=1)", "(a, b=2)", True),
        ("(a, b=1)", "(a, b=True)", True),
        ("(a, b=1)", "(a, b)", True),
        ("(a, b=1)", "(a, *, b=1)", True),
        ("(a, b=1)", "(a, /, b=1)", True),
        ("(a, b=1)", "(a, b=1, *, d)", True),
        ("(a, b=1)", "(*args, **kwargs)", True),
        ("(*, c=2)", "(*, c=3)", True),
        ("(*shape)", "(shape)", True),
        ("(*shape)", "(first=0, *shape)", True),
        ("(**names)", "()", True),
    ],
)
def test_parameters_may_only_grow(released, current, is_break):
    breaks = list(parameter_breaks(parse_parameters(released), parse_parameters(current)))
    assert bool(breaks) == is_break


@pytest.mark.parametrize(
    "planted",
    [
        "exactgrad:unheard_of",
        "exactgrad.unheard_of:tensor",
        "exactgrad:Tensor.unheard_of",
        "exactgrad.nn:Module.__lt__",
        "exactgrad:rmsnorm(x, eps=1e-05)",
        "exactgrad:Tensor.backward(retain_graph=False, gradient=None)",
        "exactgrad:ShapeError extends builtins:KeyError",
        "exactgrad:TopK unpacks indices values",
        "exactgrad.softfloat:Flags.INEXACT = 2",
        "exactgrad.recipes:BUNDLED contains unheard-of",
        "exactgrad.backends.kernels:Kernels requires map",
        "<element>.unheard_of",
        "<be>.sum(values)",
    ],
)
def test_a_name_that_has_changed_is_noticed(planted):
    assert name_breaks(planted)


def option(*flags, **settings):
    return click.Option(flags, **settings)


RELEASED_COMMAND = [
    "exactgrad run #1 (values=1, required=True)",
    "exactgrad run --data (values=1, multiple=True)",
    "exactgrad run --kind (values=1, default='a', choices=['a', 'b'])",
    "exactgrad run --json (values=0)",
]


@pytest.mark.parametrize(
    ("change", "is_break"),
    [
        ({}, False),
        ({"added": option("--added")}, False),
        ({"added": click.Argument(["added"], required=False)}, False),
        ({"file": click.Argument(["renamed"], required=False)}, False),
        ({"kind": option("--kind", "-k", default="a", type=click.Choice(["a", "b", "c"]))}, False),
        ({"file": None}, True),
        ({"json": None}, True),
        ({"json": option("--as-json", is_flag=True)}, True),
        ({"json": option("--json")}, True),
        ({"data": option("--data")}, True),
        ({"data": option("--data", multiple=True, required=True)}, True),
        ({"data": option("--data", multiple=True, type=click.Choice(["a"]))}, True),
        ({"kind": option("--kind", default="b", type=click.Choice(["a", "b"]))}, True),
        ({"kind": option("--kind", default="a", type=click.Choice(["a"]))}, True),
        ({"added": option("--added", required=True)}, True),
        ({"added": click.Argument(["added"])}, True),
    ],
)
def test_a_command_may_only_grow(change, is_break):
    inputs = {
        "file": click.Argument(["file"]),
        "data": option("--data", multiple=True),
        "kind": option("--kind", default="a", type=click.Choice(["a", "b"])),
        "json": option("--json", is_flag=True),
    }
    command = click.Command("run", params=[*filter(None, (inputs | change).values())])
    breaks = list(command_breaks(RELEASED_COMMAND, click.Group(commands=[command])))
    assert bool(breaks) == is_break


def test_a_command_that_is_gone_is_noticed():
    assert list(command_breaks(RELEASED_COMMAND, click.Group())) == ["exactgrad run is gone"]
