"""Computes a bundled golden afresh, has other backends confirm it, and says what would change."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from exactgrad.backends.selection import BACKEND_NAMES, use_backend, use_numerics, why_unavailable
from exactgrad.errors import ArgumentError, FileError
from exactgrad.goldens import bundled
from exactgrad.goldens.differences import compare_endings, compare_entries, last_movement
from exactgrad.goldens.format import parse_golden, read_golden
from exactgrad.goldens.golden import Golden, Header, header_changes
from exactgrad.goldens.pretrained import PretrainedModel, model_header, model_run
from exactgrad.goldens.record import Progress, no_progress, record
from exactgrad.goldens.runs import Run
from exactgrad.goldens.verify import verify
from exactgrad.io.documents import MAX_DOCUMENT_BYTES
from exactgrad.io.files import check_writable, read_bytes, write_atomically
from exactgrad.io.text import counted
from exactgrad.recipes import BUNDLED, LARGE
from exactgrad.recipes.base import Bundled, Large
from exactgrad.recipes.datasets import unspell


@dataclass
class Proposal:
    """A golden's new bytes. They may be written only if no backend objects."""

    data: bytes
    writer: str
    changes: list[str]
    confirmed_by: list[str] = field(default_factory=list)
    unavailable: dict[str, str] = field(default_factory=dict)
    objections: list[str] = field(default_factory=list)


def select(
    names: Sequence[str], model: PretrainedModel | None, is_writing: bool
) -> list[Bundled | Large]:
    """The goldens named, or else the whole bundle. Refuses now what would fail later."""
    items = {item.name: item for item in map(bundled.find, names)} or BUNDLED
    large = [LARGE[name] for name in items if name in LARGE]
    if model and not large:
        raise ArgumentError(f"--model needs the name of a large golden: {', '.join(LARGE)}")
    for item in large:
        require_model(item, model)
    if is_writing:
        for name in items:
            check_writable(bundled.path_of(name))
    return list(items.values())


def apply(proposal: Proposal, name: str, is_writing: bool) -> str:
    """Write the bundled golden if it changes and may be written, and give its status."""
    if proposal.objections:
        return "refused"
    if not proposal.changes:
        return "unchanged"
    if not is_writing:
        return "stale"
    write_atomically(bundled.path_of(name), proposal.data)
    return "written"


def propose(
    item: Bundled | Large,
    progress_on: Callable[[str], Progress] | None = None,
    model: PretrainedModel | None = None,
) -> Proposal:
    """`progress_on` is called with each backend's name as its run starts."""
    progress_on = progress_on or (lambda backend: no_progress)
    header, run = _large(item, model) if isinstance(item, Large) else bundled.header_and_run(item)
    writer = bundled.TIERS[item.tier].writer
    with use_backend(writer):
        data = bundled.bytes_of(record(header, run, progress_on(writer)), item.name)
    golden = parse_golden(data, item.name)  # what is confirmed is what a reader will get
    proposal = Proposal(data, writer, changes_to(bundled.path_of(item.name), golden, data))
    for backend in BACKEND_NAMES:
        if backend == writer or not bundled.is_checked_on(item, backend):
            continue
        if reason := why_unavailable(backend):
            proposal.unavailable[backend] = reason
        elif difference := verify(golden, run, backend, progress_on(backend)).difference:
            proposal.objections += [f"{backend} disagrees with {writer}", *difference.lines()]
        else:
            proposal.confirmed_by.append(backend)
    return proposal


def require_model(item: Large, model: PretrainedModel | None) -> PretrainedModel:
    """Only the model that the golden already pins: a slip must not put another's bits in it."""
    if model is None:
        raise ArgumentError(f"{item.name} needs its model: --model {item.model}")
    pinned = None
    with suppress(FileError):  # a missing or damaged golden is written anew
        pinned = read_golden(bundled.path_of(item.name)).header.data
    if pinned:
        model.require_unchanged(pinned)
    return model


def _large(item: Large, model: PretrainedModel | None) -> tuple[Header, Run]:
    model, recipe, settings = require_model(item, model), item.recipe, item.settings
    with use_numerics(item.numerics):
        header = model_header(recipe, settings, model.pins)
    return header, model_run(recipe, settings, model, unspell(settings.ids))


def changes_to(path: Path, new: Golden, data: bytes) -> list[str]:
    """What would move if the golden, whose bytes are `data`, were written there."""
    if not path.exists():
        return [f"{path.name} is missing"]
    try:
        old_data = read_bytes(path, MAX_DOCUMENT_BYTES, "golden")
        old = parse_golden(old_data, path.name)
    except FileError as error:
        return [str(error)]
    if old_data == data:
        return []
    changes = [*_header_changes(old, new), *_result_changes(old, new)]
    if not changes and old.ending != new.ending:
        difference = compare_endings(old, new.ending)
        changes += difference.lines() if difference else ["the ending has more values or new names"]
    if old.nodes != new.nodes and not changes:
        changes.append("no result changes, only the nodes that are kept for diagnosis")
    return changes or ["no result changes, only the file's layout"]


def _header_changes(old: Golden, new: Golden) -> list[str]:
    lines = []
    for what, *values in header_changes(old.header, new.header, (old.steps, new.steps)):
        before, after = ("none" if value is None else value for value in values)
        lines.append(f"{what.replace('settings.', 'setting ')}: {before} -> {after}")
    return lines


def _result_changes(old: Golden, new: Golden) -> list[str]:
    earlier = {entry.step: entry for entry in old.entries}
    compared = (compare_entries(earlier[e.step], e, True) for e in new.entries if e.step in earlier)
    differences = [difference for difference in compared if difference]
    if not differences:
        return []
    # After the first change every chained digest moves, so count only steps whose tensors do.
    moved = [difference for difference in differences if difference.tensors]
    names = ", ".join(difference.name for difference in moved if difference.name)
    summary = f"tensors change in {counted(len(moved), 'step')}{f': {names}' if names else ''}"
    lines = differences[0].lines() + last_movement(old, new, differences[0].step)
    return [*lines, summary, f"digest: {old.digest} -> {new.digest}"]
