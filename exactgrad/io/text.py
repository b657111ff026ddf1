"""Text: from a file's bytes, and for messages and reports."""

import json
from collections.abc import Iterable, Sequence


def decode(data: bytes, errors: str = "strict") -> str:
    """UTF-8, or what a byte order mark names. JSON needs none of this: `json.loads` takes bytes."""
    encoding = json.detect_encoding(data)
    # An explicit byte order means a guess from zero bytes, which would make text of binary files.
    return data.decode("utf-8" if encoding.endswith(("-le", "-be")) else encoding, errors)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def printable(text: str, keep: str = "") -> str:
    """Spell out what could drive a terminal or forge a line, as in a Python string."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def table(rows: Iterable[Sequence[str]], align: str = "", widest: int | None = None) -> list[str]:
    """Lines of aligned columns. `align` has a `<` or `>` for each; the rest are flush left.

    A cell longer than `widest` pushes only its own row to the right.
    """
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sides = align.ljust(len(widths), "<")
    specs = [f"{side}{min(n, widest or n)}" for side, n in zip(sides, widths, strict=False)]
    return ["  ".join(map(format, row, specs)).rstrip() for row in rows]
