"""Calls that reach every kernel of the PyTorch bridge, and the digests that pin their bits.

`digests(CASES[name])` must equal `read_pins()[name]`. To pin a case that has none yet, run
`PYTHONPATH=tests python -m support.bridge_pins`. A pinned case is never edited: add another.
"""

import json
from pathlib import Path

from exactgrad import use_numerics
from support.bridge_pins import (
    decompositions,
    elementwise,
    factorisations,
    functions,
    gathering,
    layers,
    narrow,
    optimizers,
    reductions,
    sampling,
    signals,
    wide,
)
from support.bridge_pins.case import digests

PINS_FILE = Path(__file__).parents[2] / "data" / "bridge-pins.json"

_ALL = [
    case
    for family in (
        decompositions,
        elementwise,
        factorisations,
        functions,
        gathering,
        layers,
        narrow,
        optimizers,
        reductions,
        sampling,
        signals,
        wide,
    )
    for case in family.cases
]
CASES = {case.name: case for case in _ALL}
assert len(CASES) == len(_ALL), [case.name for case in _ALL if CASES[case.name] is not case]


def _hard_file(path):
    return path.with_stem(f"{path.stem}-numerics-2")


def _read(path):
    return json.loads(path.read_bytes()) if path.exists() else {}


def _write(path, pins):
    lines = [f"{json.dumps(name)}: {json.dumps(pin)}" for name, pin in pins.items()]
    path.write_bytes(("{\n" + ",\n".join(sorted(lines)) + "\n}\n").encode())


def read_pins(path=PINS_FILE, numerics=2):
    """The file has version 1's. A hard case, which version 2 corrects, has a second pin."""
    return _read(path) | (_read(_hard_file(path)) if numerics == 2 else {})


def add_missing_pins(cases, path=PINS_FILE):
    """Pin the cases that have no pin, and return their names. Every other pin stays as it is."""
    pins, hard = _read(path), _read(_hard_file(path))
    missing = [case for case in cases if case.name not in pins]
    for case in missing:
        with use_numerics(1):
            pins[case.name] = digests(case)
        with use_numerics(2):
            if (second := digests(case)) != pins[case.name]:
                hard[case.name] = second
    _write(path, pins)
    _write(_hard_file(path), hard)
    return [case.name for case in missing]
