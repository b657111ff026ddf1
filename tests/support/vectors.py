"""Reads the outside test vectors, which lie beside the repository where they exist at all.

A file is SOURCE/OPERATION.ROUNDING.txt.gz with one case a line, in hex: the operands, the result
and, for the source `testfloat`, the flags. A line of `parse` holds the result, then the text.
A file of `tensorcore` is CHIP.FORMAT.RESULT.txt.gz, and its operands are a, b and c.
"""

import gzip
from pathlib import Path
from typing import NamedTuple

import pytest

VECTORS = Path(__file__).resolve().parents[2].parent / "shared" / "vectors"

ROUNDINGS = {
    "near_even": "nearest_even",
    "near_maxMag": "nearest_away",
    "minMag": "toward_zero",
    "min": "down",
    "max": "up",
}

needs_vectors = pytest.mark.skipif(not VECTORS.is_dir(), reason="the test vectors are not here")


class Case(NamedTuple):
    operands: tuple  # bit patterns, or one string for `parse`
    result: int
    flags: int | None  # None where the source has none


def files(pattern="*"):
    """The vector files whose name matches, such as "exp.near_even"; none without the folder."""
    return sorted(set(VECTORS.glob(f"**/{pattern}.txt.gz")) - set(tensor_core_files()))


def tensor_core_files():
    return sorted(VECTORS.glob("tensorcore/*.txt.gz"))


def label(path):
    return f"{path.parent.name}/{path.name.removesuffix('.txt.gz')}"


def operation(path):
    return path.name.split(".")[0]


def rounding(path):
    """The file's rounding mode, as `Context` names it."""
    return ROUNDINGS[path.name.split(".")[1]]


def cases(path):
    """Every case of one file, as a list."""
    with gzip.open(path, "rt", encoding="ascii") as file:
        rows = [line.split() for line in file]
    if operation(path) == "parse":
        return [Case((text,), int(result, 16), None) for result, text in rows]
    rows = [tuple([int(field, 16) for field in row]) for row in rows]
    if path.parent.name == "testfloat":
        return [Case(row[:-2], row[-2], row[-1]) for row in rows]
    return [Case(row[:-1], row[-1], None) for row in rows]
