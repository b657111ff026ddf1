"""Every kernel keeps its bits, forward and backward. support/bridge_pins says how to add a pin."""

import json
from dataclasses import replace
from functools import cache, partial
from unittest.mock import patch

import pytest

from exactgrad import use_numerics
from exactgrad.torch.kernels.table import KERNELS
from exactgrad.torch.replacement import run_replacement
from support.bridge_pins import CASES, add_missing_pins, digests, read_pins
from support.cpu_modes import MODES, cpu_mode

PINS = read_pins()


@pytest.fixture(autouse=True)
def no_plans(monkeypatch):
    """test_plans.py has the same cases with them."""
    monkeypatch.setattr("exactgrad.torch.plans._CALLS_BEFORE_PLANNING", 0)


@cache
def observe(name):
    """The case's digests, and the operators whose kernels ran."""
    reached = set()

    def recording(operator, function, /, *args, **kwargs):
        result = function(*args, **kwargs)
        reached.add(operator)
        return result

    recorders = {
        operator: replace(kernel, function=partial(recording, operator, kernel.function))
        for operator, kernel in KERNELS.items()
    }
    with patch.dict(KERNELS, recorders):
        return digests(CASES[name]), reached


@pytest.mark.parametrize("name", CASES)
def test_case_keeps_its_bits(name):
    assert name in PINS, "add its pin: PYTHONPATH=tests python -m support.bridge_pins"
    found, reached = observe(name)
    assert reached, "the case runs no kernel"
    assert found == PINS[name]


@pytest.mark.parametrize("mode", MODES)
def test_no_cpu_mode_changes_a_pin(mode, monkeypatch):
    """Each call runs in the mode. The operations that PyTorch runs itself refuse it instead."""

    def in_the_mode(*args):
        with cpu_mode(mode):
            return run_replacement(*args)

    monkeypatch.setattr("exactgrad.torch.mode.run_replacement", in_the_mode)
    assert [name for name, case in CASES.items() if digests(case) != PINS[name]] == []


def test_version_1_keeps_its_bits():
    with use_numerics(1):
        found = {name: digests(case) for name, case in CASES.items()}
    assert [name for name, pin in read_pins(numerics=1).items() if found[name] != pin] == []


def test_every_kernel_has_a_pin():
    reached = set().union(*(observe(name)[1] for name in CASES.keys() & PINS.keys()))
    missing = sorted(map(str, KERNELS.keys() - reached))
    assert not missing, f"no pinned case runs {', '.join(missing)}"


def test_every_pin_has_a_case():
    assert sorted(PINS.keys() - CASES.keys()) == []


def test_adding_pins_never_rewrites_one(tmp_path):
    path, stale = tmp_path / "pins.json", {"exp": {"forward": "0"}, "gone": {"forward": "1"}}
    path.write_text(json.dumps(stale))
    assert add_missing_pins([CASES["exp"], CASES["log"]], path) == ["log"]
    assert read_pins(path) == stale | {"log": PINS["log"]}
