"""The goldens that ship with exactgrad: where they lie, and which backends each tier is for."""

from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from exactgrad.backends.selection import use_numerics
from exactgrad.errors import ArgumentError, FileError
from exactgrad.goldens.data_files import read_data
from exactgrad.goldens.format import golden_bytes
from exactgrad.goldens.golden import Golden, Header
from exactgrad.goldens.runs import Run, recipe_header, run_of
from exactgrad.io.documents import MAX_DOCUMENT_BYTES
from exactgrad.io.files import read_bytes
from exactgrad.recipes import BUNDLED, LARGE
from exactgrad.recipes.base import Bundled, Large


class Tier(NamedTuple):
    writer: str
    excluded: tuple[str, ...] = ()  # too slow


TIERS = {
    "small": Tier("reference"),
    "medium": Tier("numpy", excluded=("reference",)),
    "large": Tier("native", excluded=("reference",)),
}


def every() -> dict[str, Bundled | Large]:
    return {**BUNDLED, **LARGE}


def folder() -> Path:
    return Path(import_module("exactgrad_golden").__path__[0])


def path_of(name: str) -> Path:
    return folder() / ("large" if name in LARGE else "") / f"{name}.json"


def find(name: str) -> Bundled | Large:
    """By name, or by the name of its file."""
    bundled = every().get(Path(name).name.lower().removesuffix(".json"))
    if bundled is None:
        raise ArgumentError(f"no bundled golden is called {name}; choose from {', '.join(every())}")
    return bundled


def is_checked_on(bundled: Bundled | Large, backend: str) -> bool:
    return backend not in TIERS[bundled.tier].excluded


def bytes_of(golden: Golden, name: str) -> bytes:
    """A bundled golden is not written again merely to give it sketches."""
    path, bare = path_of(name), golden_bytes(golden.without_sketches())
    with suppress(FileError):
        if read_bytes(path, MAX_DOCUMENT_BYTES) == bare:
            return bare
    return golden_bytes(golden)


def orphans() -> list[Path]:
    """The files that no recipe would write or check."""
    found = {*folder().glob("*.json"), *folder().glob("large/*.json")}
    return sorted(found - set(map(path_of, every())))


def data_path(file: str | None) -> Path | None:
    """Only a name from our own list, so that a golden cannot have any other file opened."""
    is_ours = any(file in bundled.data.values() for bundled in BUNDLED.values())
    return folder() / file if file and is_ours else None


def header_and_run(bundled: Bundled) -> tuple[Header, Run]:
    recipe, settings = bundled.recipe, bundled.settings
    inputs = {role: read_data(folder() / file) for role, file in bundled.data.items()}
    with use_numerics(bundled.numerics):
        header = recipe_header(recipe, settings, inputs, bundled.order, bundled.data)
    return header, run_of(lambda: recipe.run(settings, inputs))
