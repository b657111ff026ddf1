"""A plot in a file, drawn with matplotlib."""

import io
import os
import textwrap
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any

from exactgrad.errors import ArgumentError
from exactgrad.io.files import Output, PathLike, write_atomically
from exactgrad.io.packages import importing

# As matplotlib begins each format.
PLOT = Output("plot", rb"(\x89PNG|<\?xml).*Matplotlib v|%PDF-1.\d\n%\xac\xdc \xab\xba")
# Each format, with the metadata to leave out so that one run always gives one file.
_FORMATS: dict[str, dict[str, None]] = {
    "png": {},
    "svg": {"Date": None},
    "pdf": {"CreationDate": None},
}
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "exactgrad", "text.parse_math": False}


class Plot:
    """Made before the work, so that a wrong ending or a missing matplotlib costs no time."""

    def __init__(self, path: PathLike) -> None:
        self._path = path
        _, dot, self._format = os.fspath(path).lower().rpartition(".")
        if not dot or self._format not in _FORMATS:
            raise ArgumentError(f"the plot {os.fspath(path)!r} must end in .png, .svg or .pdf")
        advice = "drawing a plot needs matplotlib: pip install 'exactgrad[plot]'"
        with importing("matplotlib", advice=advice):
            self._figures = import_module("matplotlib.figure")
            self._styles = import_module("matplotlib.style")

    def write(self, title: str, draw: Callable[[Any], None], **labels: str) -> None:
        """`draw` gets the axes."""
        picture = io.BytesIO()
        # From the default style, since a user's own might hand the title to TeX.
        with self._styles.context(["default", _STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing|.*does not support .* natively")
            figure = self._figures.Figure(figsize=(8, 4.5), dpi=150, layout="constrained")
            axes = figure.add_subplot(**labels)
            axes.set_title(textwrap.fill(title, 64, max_lines=3, placeholder=" ..."))
            draw(axes)
            figure.savefig(picture, format=self._format, metadata=_FORMATS[self._format])
        write_atomically(self._path, picture.getvalue())
