import json
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import exactgrad as eg
from exactgrad import softfloat as sf
from exactgrad.goldens import record as recording
from exactgrad.io.plots import PLOT
from exactgrad.teach import loss_curve
from support.goldens import TEXT, TINY_OPTIONS, assert_refused, exactgrad, tiny_golden
from support.tiny_models import tiny_model

figures = pytest.importorskip("matplotlib.figure")


def train(*args, text="text.txt"):
    return exactgrad("train", text, *TINY_OPTIONS, "--sample=0", "--backend=numpy", *args)


def words_in(svg):
    return " ".join(ElementTree.parse(svg).getroot().itertext())


def drawn(losses):
    axes = figures.Figure(layout="constrained").add_subplot()
    loss_curve.draw_losses(axes, np.array(losses, np.float64))
    return axes


@pytest.mark.parametrize(("name", "start"), [("a.PNG", b"\x89PNG"), ("a.pdf", b"%PDF")])
def test_the_ending_chooses_the_format_and_no_bit_changes(folder, name, start):
    report = json.loads(train("--plot", name, "--json").stdout)
    assert (report["plot"], report["digest"]) == (name, tiny_golden().digest)
    assert (folder / name).read_bytes().startswith(start)


@pytest.mark.parametrize("name", ["a.png", "a.svg", "a.pdf"])
def test_a_plot_replaces_only_a_plot(folder, name):
    for other in (b"%PDF-1.5\n a paper", b"\x89PNG a photo", (folder / "g.json").read_bytes()):
        (folder / name).write_bytes(other)
        assert_refused(train("--plot", name), "is no plot")
        assert (folder / name).read_bytes() == other
    (folder / name).unlink()
    assert train("--plot", name).exit_code == 0
    PLOT.check_destination(name)


def test_every_step_is_drawn_though_the_golden_keeps_few(monkeypatch):
    expected, seen = [sf.to_float(entry.loss) for entry in tiny_golden().entries], []
    monkeypatch.setattr(recording, "MAX_STRIDES", 1)
    monkeypatch.setattr(loss_curve, "draw_losses", lambda axes, losses: seen.extend(losses))
    assert train("--plot=a.svg").exit_code == 0
    assert seen == expected


def test_a_file_name_stays_text(folder):
    name = "a$x_$ & \u65e5.txt"
    (folder / name).write_bytes(TEXT)
    result = train("--plot=a.svg", text=name)
    assert (result.exit_code, result.stderr) == (0, "")
    assert f"Training on {name}" in words_in("a.svg")


def test_fine_tuning_is_drawn():
    eg.models.save(tiny_model(), "m.safetensors")
    tuning = ["--from=m.safetensors", "--steps=2", "--batch=1", "--sample=0", "--backend=numpy"]
    assert exactgrad("train", "text.txt", *tuning, "--plot=a.svg").exit_code == 0
    assert "Fine-tuning m.safetensors on text.txt" in words_in("a.svg")


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        *((["--plot", name], "must end in") for name in ("a.jpg", "png", "")),
        (["--plot=nowhere/a.png"], "no folder"),
        (["--plot=text.svg"], "would overwrite"),
        (["--plot=a.png", "--golden=a.png"], "would overwrite"),
        (["--plot=a.png", "--out=a.png"], "would overwrite"),
    ],
)
def test_a_plot_that_cannot_be_written_is_refused_before_the_run(folder, args, cause):
    (folder / "text.svg").write_bytes(TEXT)
    assert_refused(train(*args, text="text.svg"), cause)
    assert (folder / "text.svg").read_bytes() == TEXT


def test_only_a_plot_needs_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert_refused(train("--plot=a.png"), "exactgrad[plot]")
    assert train().exit_code == 0


def test_a_long_run_keeps_a_spike_of_one_step():
    losses = np.ones(100_001)
    losses[54_321] = 9
    axes = drawn(losses)
    steps, means = axes.lines[0].get_data()
    assert len(steps) <= loss_curve.MAX_POINTS
    assert (steps[0], means[0], means[-1]) == (26, 1, 1)
    step, top = max(axes.collections[0].get_paths()[0].vertices, key=lambda point: point[1])
    assert (top, abs(step - 54_322) <= 26) == (9, True)


@pytest.mark.parametrize(("losses", "lost"), [([5, np.inf, 4, np.nan], [2, 4]), ([np.nan], [1])])
def test_steps_with_no_finite_loss_are_marked(losses, lost):
    curve, marks = drawn(losses).lines
    assert marks.get_xdata().tolist() == lost
    assert curve.get_xdata()[np.isnan(curve.get_ydata())].tolist() == lost
    assert marks.get_label().endswith(f"first at step {lost[0]}")
