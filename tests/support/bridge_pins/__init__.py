"""Calls that reach every kernel of the PyTorch bridge, and the digests that pin their bits.

`digests(CASES[name])` must equal `read_pins()[name]`. To pin a case that has none yet, run
`PYTHONPATH=tests python -m support.bridge_pins`. A pinned case is never edited: add another.
"""

import json
from pathlib import Path

from support.bridge_pins import elementwise, layers, narrow, optimizers, reductions, sampling
from support.bridge_pins.case import digests

PINS_FILE = Path(__file__).parents[2] / "data" / "bridge-pins.json"

_ALL = [
    case
    for family in (elementwise, reductions, layers, optimizers, sampling, narrow)
    for case in family.cases
]
CASES = {case.name: case for case in _ALL}
assert len(CASES) == len(_ALL), [case.name for case in _ALL if CASES[case.name] is not case]


def read_pins(path=PINS_FILE):
    return json.loads(path.read_bytes())


def add_missing_pins(cases, path=PINS_FILE):
    """Pin the cases that have no pin, and return their names. Every other pin stays as it is."""
    pins = read_pins(path)
    added = {case.name: digests(case) for case in cases if case.name not in pins}
    lines = [f"{json.dumps(name)}: {json.dumps(pin)}" for name, pin in (pins | added).items()]
    path.write_bytes(("{\n" + ",\n".join(sorted(lines)) + "\n}\n").encode())
    return list(added)
