"""A run's loss against its steps, drawn with matplotlib."""

from array import array
from functools import partial
from typing import Any

import numpy as np

from exactgrad import softfloat as sf
from exactgrad.goldens.golden import Entry
from exactgrad.goldens.record import Progress
from exactgrad.io.files import PathLike
from exactgrad.io.plots import Plot

MAX_POINTS = 2000
_DIVERGED = 100  # times the first loss


class LossCurve:
    """Made before the run, so that a wrong ending or a missing matplotlib costs no time."""

    def __init__(self, path: PathLike) -> None:
        self.losses = array("f")
        self._plot = Plot(path)

    def noting(self, progress: Progress) -> Progress:
        """`progress`, with every loss noted first. A long run's golden keeps only some."""

        def note(entry: Entry) -> None:
            self.losses.append(np.nan if entry.loss is None else sf.to_float(entry.loss))
            progress(entry)

        return note

    def write(self, title: str, unit: str) -> None:
        draw = partial(draw_losses, losses=np.array(self.losses, np.float64))
        self._plot.write(title, draw, xlabel="step", ylabel=f"loss (nats per {unit})")


def draw_losses(axes: Any, losses: Any) -> None:
    """Many steps are drawn in groups, whose range keeps a spike of one step in sight."""
    count, finite = len(losses), np.isfinite(losses)
    group = -(-count // MAX_POINTS)
    firsts = np.arange(0, count, group)
    sizes = np.diff(firsts, append=count)
    steps, known = firsts + (sizes + 1) / 2, np.add.reduceat(finite, firsts, dtype=np.intp)
    means = np.add.reduceat(np.where(finite, losses, 0), firsts) / np.where(known, known, np.nan)
    label = "loss" if group == 1 else f"mean of {group:,} steps"
    dots = "." if np.count_nonzero(known) <= 50 else ""
    axes.plot(steps, means, marker=dots, linewidth=1.2, label=label)
    if group > 1:
        gapped = np.where(finite, losses, np.nan)
        low, high = np.fmin.reduceat(gapped, firsts), np.fmax.reduceat(gapped, firsts)
        axes.fill_between(steps, low, high, alpha=0.3, color="C0", label="their range")
    if not finite.all():
        lost = steps[known < sizes]
        label = f"NaN or infinite, first at step {np.argmin(finite) + 1:,}"
        top, along_the_top = np.full(len(lost), 0.98), axes.get_xaxis_transform()
        axes.plot(lost, top, "x", color="C3", transform=along_the_top, label=label)
    if group > 1 or not finite.all():
        axes.figure.legend(loc="outside lower center", ncols=3, frameon=False)
    values = losses[finite]
    if values.size and values.min() > 0 and values.max() > _DIVERGED * values[0]:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")  # the usual labels are mathtext
        axes.yaxis.set_minor_formatter("")
    axes.set_xlim(0, count + max(1, count / 50))
    axes.locator_params(axis="x", integer=True, nbins=8, steps=[1, 2, 5, 10])
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(alpha=0.3)
