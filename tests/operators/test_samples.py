"""PyTorch's own samples of every operator: enough are right, none is wrong, and none varies."""

import json
import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from exactgrad.torch.kernels.table import KERNELS, aten
from support.operator_samples import TOLERANCES, Result, check, documentation, documented, selected

LEAST_RIGHT = {"float32": 540, "bfloat16": 460, "float64": 480}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """On this CPU's own SIMD level; and on none, with the other fast backend and no oracle."""
    folder = tmp_path_factory.mktemp("samples")

    def start(name, *options, **settings):
        command = [sys.executable, "-m", "support.operator_samples", "--json", folder / name]
        # Some samples are made in the order of a set of strings.
        shared = {"PYTHONPATH": str(Path(__file__).parents[1]), "PYTHONHASHSEED": "0"}
        environment = os.environ | shared | settings
        return subprocess.Popen([*command, *options], env=environment, stdout=subprocess.DEVNULL)

    plainest = {"ATEN_CPU_CAPABILITY": "default", "EXACTGRAD_BACKEND": "numpy"}
    with start("own"), start("plainest", "--no-oracle", **plainest):
        pass
    return [
        [Result(*row) for row in json.loads((folder / name).read_bytes())]
        for name in ("own", "plainest")
    ]


def test_none_is_wrong_or_crashes(runs):
    assert [x for run in runs for x in run if x.status in ("wrong", "crashed")] == []


@pytest.mark.parametrize("type_name", LEAST_RIGHT)
def test_enough_are_right(runs, type_name):
    counts = Counter(x.status for x in runs[0] if x.type == type_name)
    assert counts["right"] >= LEAST_RIGHT[type_name], counts


def test_digests_are_the_same_without_simd(runs):
    pairs = zip(*runs, strict=True)
    assert [(a.operator, a.type) for a, b in pairs if a.digest != b.digest] == []


def test_the_docs_list_what_is_refused(runs):
    how = "PYTHONPATH=tests python -m support.operator_samples --write-docs"
    assert documented() == documentation(runs[0]), how


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("type_name", TOLERANCES)
@pytest.mark.parametrize(
    ("name", "operator", "part"),
    [("atan", aten.atan.default, "result"), ("sigmoid", aten.sigmoid_backward.default, "gradient")],
)
def test_a_planted_error_is_found(monkeypatch, type_name, name, operator, part):
    ((op, _),), kernel = selected([type_name], [name]), KERNELS[operator]
    assert check(op, type_name).status == "right"
    factor = 1 + 8 * TOLERANCES[type_name]

    def too_large(be, *operands):
        return be.map(lambda y: y * factor, kernel.function(be, *operands))

    monkeypatch.setitem(KERNELS, operator, replace(kernel, function=too_large))
    result = check(op, type_name)
    assert result.status == "wrong"
    assert f"{part} 0 differs" in result.detail
