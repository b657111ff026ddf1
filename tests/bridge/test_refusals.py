"""A refusal says where to look, and one audit finds them all."""

import json
import runpy
from pathlib import Path

import pytest
import torch

import exactgrad as eg
from exactgrad.torch import exact
from support.goldens import exactgrad

LIBRARY = """\
import torch

def inner(x):
    return torch.nn.functional.softsign(x)

def outer(x):
    return inner(x)
"""
SCRIPT = """\
import torch
x = torch.ones(3, requires_grad=True)
torch.special.airy_ai(x.detach())
torch.special.spherical_bessel_j0(x.detach())
(x * x).sum().backward()
torch.ones(3).to_sparse() * 2
torch.randn(3, dtype=torch.complex64)
"""
SPARSE = torch.ones(2).to_sparse()


def test_a_refusal_names_the_librarys_line_and_the_scripts(tmp_path):
    file = tmp_path / "site-packages" / "shelf" / "layers.py"
    file.parent.mkdir(parents=True)
    file.write_text(LIBRARY)
    outer = runpy.run_path(str(file))["outer"]
    with exact(), pytest.raises(eg.NotCoveredError) as raised:
        outer(SPARSE)
    here = f"{__file__}:{raised.tb.tb_lineno}"
    assert f" at {here} via shelf/layers.py:4 cannot be exact: sparse" in str(raised.value)


@pytest.mark.parametrize(
    ("function", "via"),
    [(torch.nn.Softsign(), r" via torch/nn/functional\.py:\d+"), (torch.abs, "")],
)
def test_pytorchs_own_line_is_named_if_no_other_library_is_between(function, via):
    with exact(), pytest.raises(eg.NotCoveredError, match=rf"refusals\.py:\d+{via} cannot be"):
        function(SPARSE)


def test_one_audit_lists_every_line_that_exact_would_refuse(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("script.py").write_text(SCRIPT)
    refused, names = set(), {}
    for number, line in enumerate(SCRIPT.splitlines(), 1):
        try:
            with exact():
                exec(line, names)
        except eg.NotCoveredError:
            refused.add(f"script.py:{number}")
    report = json.loads(exactgrad("audit", "script.py", "--json").stdout)
    assert (report["ending"], len(refused)) == ("finished", 4)
    assert {x["line"] for x in report["not_compared"] if x["kind"] == "not covered"} == refused
