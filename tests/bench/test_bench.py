"""The benchmarks' bookkeeping. No test here depends on how fast anything is."""

import json

import pytest
from click.testing import CliRunner

from exactgrad.bench import products, timing
from exactgrad.bench.timing import Result, in_turns
from exactgrad_cli.main import main


def test_the_sides_take_turns_and_an_outlier_does_not_count(monkeypatch):
    clock, calls = [0.0], []
    costs = {"ours": iter([99, 1, 50, 2]), "peer": iter([99, 4, 4, 4])}

    def work(name):
        calls.append(name)
        clock[0] += next(costs[name])

    monkeypatch.setattr(timing, "perf_counter", lambda: clock[0])
    times = in_turns({name: lambda name=name: work(name) for name in costs}, rounds=3)
    assert times == {"ours": 2, "peer": 4}
    assert calls == ["ours", "peer"] * 4


@pytest.mark.parametrize(
    ("result", "meets"),
    [
        (Result("w", 1, 3.0, "peer", 2.0, goal=1.25), False),
        (Result("w", 1, 3.0, "peer", 2.5, goal=1.25), True),
        (Result("w", None, 3.0, goal=2), False),
        (Result("w", None, 3.0), None),
    ],
)
def test_a_goal_bounds_the_ratio_or_else_the_time(result, meets):
    assert result.meets_goal is meets


def test_the_command_reports_ratios(monkeypatch):
    monkeypatch.setattr(products, "_SIZES", [(8, 9, 10)] * 2)
    arguments = ["bench", "MatMul", "softfloat", "--threads", "1", "--rounds", "1"]
    rows = json.loads(CliRunner().invoke(main, [*arguments, "--json"]).stdout)["results"]
    assert [rows[n]["work"] for n in (2, 8)] == ["a bᵀ, 8 × 9 × 10", "softfloat.add"]
    assert rows[0]["ratio"] == rows[0]["ours"] / rows[0]["theirs"]
    assert "aᵀ b, 8 × 9 × 10" in CliRunner().invoke(main, arguments).stdout


def test_an_unknown_benchmark_is_refused_before_any_runs():
    result = CliRunner().invoke(main, ["bench", "matmul", "sorting"])
    assert result.exit_code == 2
    assert result.output.startswith("error: unknown benchmark 'sorting'")
