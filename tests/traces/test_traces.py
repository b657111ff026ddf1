"""The trace file and the verdict, on traces that are written here without PyTorch."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from exactgrad.errors import FileError
from exactgrad.traces.comparison import compare_traces
from exactgrad.traces.format import End, Trace, Writer
from exactgrad.traces.report import report_json, report_lines
from exactgrad.traces.snapshots import PROJECTIONS, Envelope, Sketched, Snapshot, is_sketched
from exactgrad_cli.main import main

GRADIENT, WEIGHT = (Sketched(kind, "layer.w", (4,), 2**-23) for kind in ("gradient", "weight"))


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(
    path, steps=3, diverges=None, by=0.0, radius=None, operations=("mm",), eps=1e-5, updates=1
):
    """From step `diverges` on, its results differ and its tensors of norm 1 have moved `by`."""
    with open(path, "wb") as file:
        writer, radii = Writer(file, {}), {}
        for step in range(1, steps + 2):
            has_diverged = diverges is not None and step >= diverges
            if is_sketched(step) or step > steps:
                sketch = np.array([1.0, *[by if has_diverged else 0.0] * PROJECTIONS])
                sketches = dict.fromkeys([WEIGHT] if step > steps else [GRADIENT, WEIGHT], sketch)
                writer.snapshot(Snapshot(step, step // updates, sketches, {"eps of norm": [eps]}))
                radii[step] = dict.fromkeys(sketches, radius)
            for name in operations if step <= steps else ():
                writer.operation(
                    (0, "forward", "layer", name, "", False), 2 * step + has_diverged, 0
                )
            writer.flush(step, 1.0 if step <= steps else math.nan)
        end = End("finished", steps, f"{diverges or 0:032x}")
        writer.end(end, Envelope(3, 2**-23, radii) if radius else None)
    return Trace(path)


def verdict_of(radius=1e-6, steps=3, operations=("mm",), **other):
    a = written("a", steps, radius=radius, operations=operations)
    b = written("b", steps, operations=operations, **other)
    diffs = compare_traces(a, b), compare_traces(b, a)
    for diff in diffs:
        assert diff.verdict in list(report_lines(diff))[-1].lower()
        json.dumps(report_json(diff, False), allow_nan=False)
    (verdict,) = {diff.verdict for diff in diffs}
    return verdict


@pytest.mark.parametrize(
    ("case", "verdict"),
    [
        ({}, "same"),
        ({"diverges": 1, "by": 1e-6}, "rounding"),
        ({"diverges": 1, "by": 1e-6, "radius": None}, "different"),
        ({"diverges": 1, "by": 1e-5}, "different"),
        ({"diverges": 2, "by": 1e-4}, "changed"),
        ({"diverges": 2, "by": math.nan}, "changed"),
        ({"diverges": 1, "by": 0.0}, "different"),
        ({"diverges": 1, "by": 1e-6, "radius": 0.1}, "different"),
        ({"diverges": 1, "by": 1e-6, "radius": math.inf}, "different"),
        ({"diverges": 1, "by": 5e-3, "radius": 5e-3}, "different"),
        ({"diverges": 1, "by": 1e-6, "eps": 1e-6}, "different"),
        ({"diverges": 1, "by": 1e-5, "eps": 1e-6}, "changed"),
        ({"diverges": 1, "by": 1e-3, "updates": 2}, "different"),
        ({"diverges": 1, "by": 1e-3, "operations": ["relu"]}, "different"),
        ({"diverges": 1, "by": 0.1, "operations": ["relu"]}, "changed"),
        ({"diverges": 25, "by": 0.1, "operations": ["relu"], "steps": 30}, "different"),
    ],
    ids=str,
)
def test_verdicts(case, verdict):
    assert verdict_of(**case) == verdict


def test_a_cut_or_damaged_trace_is_never_the_same():
    whole = written("a", steps=1)
    data = Path("a").read_bytes()
    readable = 0
    for at in range(0, len(data), 7):
        for content in (data[:at], data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]):
            Path("b").write_bytes(content)
            try:
                assert compare_traces(whole, Trace("b")).status(True) == "error"
                readable += 1
            except FileError:
                pass
    assert readable


def test_a_killed_run_still_shows_where_it_diverged():
    written("b", steps=9, diverges=2)
    Path("b").write_bytes(Path("b").read_bytes()[:-400])
    diff = compare_traces(written("a", steps=9), Trace("b"))
    assert (diff.b.end, diff.divergence.operation.step, diff.status()) == (None, 2, "different")


def test_an_operation_takes_about_four_bytes():
    operations = written("a", steps=400, operations=list(map(str, range(100)))).operation_count
    assert Path("a").stat().st_size < 4 * operations == 160_000


def test_the_command():
    def diff(*arguments):
        return CliRunner().invoke(main, ["diff", *arguments])

    written("a", radius=1e-6), written("b", diverges=2, by=1e-6)
    result = diff("a", "b", "--plot", "growth.svg")
    assert result.exit_code == 1
    assert result.output.startswith("first difference: step 2, forward, mm in layer\n")
    assert "first difference: step 2" in Path("growth.svg").read_text(encoding="utf-8")
    assert diff("a", "b", "--allow-rounding").exit_code == 0
    assert diff("a", "a", "--plot", "growth.svg").exit_code == 0
    np.save("x.npy", np.ones(2))
    for wrong in ("a x.npy", "a b --max-ulp 1", "a b --plot c", "x.npy x.npy --allow-rounding"):
        assert diff(*wrong.split()).exit_code == 2, wrong
