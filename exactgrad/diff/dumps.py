"""Compares two dumps, tensor by tensor."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from exactgrad.diff.distances import are_comparable
from exactgrad.diff.encodings import Float
from exactgrad.diff.statistics import Statistics, UlpTally
from exactgrad.diff.stored import Dump, StoredTensor, blocks
from exactgrad.errors import ArgumentError, FileError
from exactgrad.io.documents import shown

CHUNK = 1 << 18  # elements
SAME, WITHIN, DIFFERENT = "same", "within", "different"


class First(NamedTuple):
    """The first element that differs, in row-major order, and its two bit patterns."""

    at: tuple[int, ...]
    a: int
    b: int


@dataclass(frozen=True)
class Compared:
    name: str
    a: StoredTensor
    b: StoredTensor
    status: str
    statistics: Statistics | None = None  # None if the shapes or types do not allow any
    first: First | None = None


@dataclass(frozen=True)
class DumpDiff:
    tensors: list[Compared]
    only_in_a: list[str]
    only_in_b: list[str]
    max_ulp: int | None
    notes: list[str]

    @property
    def status(self) -> str:
        found = {tensor.status for tensor in self.tensors}
        if self.only_in_a or self.only_in_b or DIFFERENT in found:
            return DIFFERENT
        return WITHIN if WITHIN in found else SAME


def compare_dumps(
    a: Dump,
    b: Dump,
    max_ulp: int | None = None,
    only: Sequence[str] = (),
    progress: Callable[[str, int, int], None] = lambda name, done, total: None,
    chunk: int = CHUNK,
) -> DumpDiff:
    """`only` holds names or shell patterns. `progress` is told the elements done and in all."""
    left, right = _chosen(a, b, only)
    pairs = [(name, tensor, right[name]) for name, tensor in left.items() if name in right]
    done, total = 0, sum(x.size for _, x, y in pairs if _fit(x, y))

    def advance(name: str, elements: int) -> None:
        nonlocal done
        done += elements
        progress(name, done, total)

    tensors = [_compare(*pair, max_ulp, advance, chunk) for pair in pairs]
    missing = [n for n in left if n not in right], [n for n in right if n not in left]
    return DumpDiff(tensors, *missing, max_ulp, list(_notes(a, b, tensors)))


def _chosen(a: Dump, b: Dump, only: Sequence[str]) -> list[dict[str, StoredTensor]]:
    def matches(name: str, pattern: str) -> bool:
        return name == pattern or fnmatchcase(name, pattern)

    named = [dump for dump in (a, b) if dump.has_names]
    for dump in named:
        for name, reason in dump.refused.items():
            if not only or any(matches(name, pattern) for pattern in only):
                advice = "; --only can leave it out" if dump.tensors else ""
                raise FileError(f"cannot read {dump.path}: {reason}{advice}")
    for pattern in only:
        if not any(matches(name, pattern) for dump in named for name in dump.tensors):
            raise ArgumentError(f"--only {pattern} matches no tensor's name")
    sides = [
        {
            name: tensor
            for name, tensor in dump.tensors.items()
            if not (only and dump.has_names) or any(matches(name, pattern) for pattern in only)
        }
        for dump in (a, b)
    ]
    if len(named) == 2:
        return sides
    # A .npy file's array has no name, so it takes that of the other side's one tensor.
    names = list(sides[1] if b.has_names else sides[0])
    if len(names) > 1:
        raise ArgumentError(
            f"a .npy file holds one array, and {named[0].path} has {len(names):,}; "
            f"choose one with --only, such as {shown(names[0])}"
        )
    return [dict(zip(names, side.values(), strict=True)) for side in sides]


def _fit(a: StoredTensor, b: StoredTensor) -> bool:
    return a.shape == b.shape and are_comparable(a.encoding, b.encoding)


def _compare(
    name: str,
    a: StoredTensor,
    b: StoredTensor,
    max_ulp: int | None,
    advance: Callable[[str, int], None],
    chunk: int,
) -> Compared:
    if not _fit(a, b):
        return Compared(name, a, b, DIFFERENT)
    tally, first = UlpTally(a.encoding, b.encoding), None
    for block in blocks(a, b, chunk):
        if len(positions := tally.add(block.a, block.b)):
            index, position = block.earliest(positions)
            if first is None or index < first.at:
                first = First(index, int(block.a[position]), int(block.b[position]))
        advance(name, len(block.a))
    found = tally.statistics()
    # A neighbouring id or count is no rounding error, so integers get no allowance.
    is_unbounded = found.nan_and_number or found.out_of_range
    has_allowance = isinstance(a.encoding, Float) and not is_unbounded
    is_within = has_allowance and max_ulp is not None and found.largest_ulp <= max_ulp
    status = SAME if first is None else WITHIN if is_within else DIFFERENT
    return Compared(name, a, b, status, found, first)


def _notes(a: Dump, b: Dump, tensors: Sequence[Compared]) -> Iterator[str]:
    for key, value in a.metadata.items():
        if (other := b.metadata.get(key, value)) != value:
            yield f"the metadata {shown(key)} is {shown(value)} in A and {shown(other)} in B"
    encodings = {side.encoding for tensor in tensors for side in (tensor.a, tensor.b)}
    for encoding in encodings:
        if encoding.size == 16:
            yield f"long doubles were read as {encoding.name}; see --long-double"
