import json

import pytest

from support.goldens import exactgrad

SCRIPT = """
import exactgrad as eg

@eg.operation
def cube(be, x):
    return be.map(lambda x: x * x * x, x), lambda g, dx: dx.add(lambda g, x: g * 2 * x * x, g, x)

@eg.operation
def broken(be, x):
    return x, lambda g, dx: 1 / 0

def layer(w, x):
    return eg.relu(w @ x)

def root(x):
    print("noise")
    return x.sqrt()
"""


@pytest.fixture(autouse=True)
def _script(tmp_path, monkeypatch):
    (tmp_path / "own.py").write_bytes(SCRIPT.replace("\n", "\r\n").encode("utf-8-sig"))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["gradcheck", "own.py:layer", "2x3", "(3)"], 0, "RIGHT"),
        (["gradcheck", "own.py:layer", "[[1, 1]]", "-1,1"], 0, "KINK"),
        (["gradcheck", "own.py:cube"], 1, "wrong at 4 of 4"),
        (["gradcheck", "own.py:cube", "-1.5"], 1, "derivative is 6.75, the tape gives 4.5"),
        (["gradcheck", "own.py:root"], 2, "--positive"),
        (["gradcheck", "own.py:root", "--positive"], 0, "RIGHT"),
        (["gradcheck", "own.py:broken"], 2, "ZeroDivisionError"),
        (["gradcheck", "own.py:cube", "[1,"], 2, "is not a number"),
        (["gradcheck", "own.py:cube", "999x999"], 2, "4,096"),
        (["gradcheck", "own.py:cube", "1", "2"], 2, "cannot take 2"),
        (["gradcheck", "own.py"], 2, "own.py:function"),
        (["identity"], 0, "associativity"),
        (["identity", "Reciprocal", "--trials", "20"], 1, "TRUE over the reals, but NOT"),
        (["identity", "-a * 2", "-(a + a)", "--within", "-1", "1", "--trials", "9"], 0, "SAME"),
        (["identity", "own.py:cube", "x * x * x", "--trials", "9"], 0, "SAME BITS"),
        (["identity", "own.py:cube", "x^3", "--gradient", "--trials", "9"], 1, "NOT TRUE"),
        (["identity", "nothing"], 2, "two formulas"),
    ],
)
def test_commands(arguments, status, text):
    result = exactgrad(*arguments)
    assert result.exit_code == status, result.output
    assert text in result.output
    assert "Traceback" not in result.output


def test_reports_for_programs():
    check = json.loads(exactgrad("gradcheck", "own.py:root", "[4,0]", "--json").stdout)
    assert [(e["verdict"], e["tape"]) for e in check["elements"]][1] == ("undefined", "inf")
    found = json.loads(exactgrad("identity", "a + 0", "a", "--trials", "5", "--json").stdout)
    assert found["counterexample"]["bits"] == ["00000000", "80000000"]


def test_a_gradient_of_ones_own(tmp_path):
    (tmp_path / "hw.py").write_text("""
import numpy as np

def pick(x, ids): return np.exp(x[ids]).sum()
def rounded(x, ids): return pick(x.astype("f2"), ids)
def right(x, ids): return np.exp(x) * np.bincount(ids, minlength=len(x))
def negated(x, ids): return -right(x, ids)
def broken(x, ids): return y
""")
    for f, df, status, text in [
        ("pick", "right", 0, '"method": "extrapolation"'),
        ("pick", "negated", 1, '"kind": "sign"'),
        ("rounded", "right", 2, '"status": "inconclusive"'),
        ("pick", "broken", 2, "line 8: NameError"),
    ]:
        options = ["--gradient", f"hw.py:{df}", "--json"]
        result = exactgrad("gradcheck", f"hw.py:{f}", "1,2,3", "0,2,2", *options)
        assert (result.exit_code, text in result.stdout) == (status, True), result.output
