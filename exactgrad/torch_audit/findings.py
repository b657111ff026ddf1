"""What an audit has found so far."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from exactgrad.diff.encodings import Encoding
from exactgrad.scripts.coverage import Coverage, Note
from exactgrad.torch.coverage import Kind
from exactgrad.torch.places import Place
from exactgrad.torch_audit.causes import Cause, CauseSearch
from exactgrad.torch_audit.deviation import Deviation

_LAYER_NUMBER = re.compile(r"(?<![^.])[0-9]+(?![^.])")


class Site(NamedTuple):
    phase: str
    operation: str
    module: str


class FirstDifference(NamedTuple):
    place: Place
    operation: str
    line: str | None
    output: int  # which of the call's results, from 0
    shape: tuple[int, ...]
    element: tuple[int, ...]
    encoding: Encoding
    theirs: int
    ours: int
    search: CauseSearch
    deviation: Deviation  # of that call alone

    @property
    def cause(self) -> Cause:
        return self.search.cause(self.deviation)


@dataclass
class Row:
    calls: int = 0
    deviation: Deviation = field(default_factory=Deviation)
    # Calls of other shapes may differ for other reasons.
    by_search: dict[CauseSearch, Deviation] = field(default_factory=dict)

    def add(self, calls: int, searches: Iterable[tuple[CauseSearch, Deviation]]) -> None:
        self.calls += calls
        for search, deviation in searches:
            self.by_search.setdefault(search, Deviation()).merge(deviation)
            self.deviation.merge(deviation)

    def causes(self) -> list[tuple[Cause, int]]:
        """With the differing elements that each stands for, most first."""
        elements: Counter[Cause] = Counter()
        for search, deviation in self.by_search.items():
            if deviation.differing:
                elements[search.cause(deviation)] += deviation.differing
        return elements.most_common()


class Skipped(NamedTuple):
    kind: str
    operation: str
    reason: str


@dataclass
class Findings:
    script: str
    pytorch: dict[str, str | int] = field(default_factory=dict)  # what its bits depend on
    rows: dict[Site, Row] = field(default_factory=dict)  # in the order of their first calls
    first: FirstDifference | None = None
    skipped: Counter[Skipped] = field(default_factory=Counter)
    skipped_at: dict[Skipped, str | None] = field(default_factory=dict)
    steps: int = 0
    ending: str = "finished"  # or stopped, failed, interrupted
    failure: str | None = None
    coverage: Coverage = field(default_factory=Coverage)

    @property
    def gaps(self) -> list[Note]:
        """All that went uncompared, random draws aside."""
        uncompared = [
            Note(f"{skipped.operation} was not compared: {skipped.reason}", line)
            for skipped, line in self.skipped_at.items()
            if skipped.kind != Kind.RANDOM.value
        ]
        return uncompared + self.coverage.gaps

    @property
    def calls(self) -> int:
        return sum(row.calls for row in self.rows.values())

    @property
    def status(self) -> str:
        """A run that broke off, or has a gap, proves no agreement."""
        if self.first:
            return "different"
        is_whole = self.ending in ("finished", "stopped") and not self.gaps
        return "same" if self.rows and is_whole else "error"

    def differing_rows(self) -> dict[Site, Row]:
        """Folded: `layers.0.2` and `layers.1.2` become `layers.*.2`; a shared number stays."""
        groups: dict[Site, list[Site]] = {}
        for site in self.rows:
            pattern = site._replace(module=_LAYER_NUMBER.sub("*", site.module))
            groups.setdefault(pattern, []).append(site)
        folded = {}
        for sites in groups.values():
            parts = zip(*(site.module.split(".") for site in sites), strict=True)
            module = ".".join(names[0] if len(set(names)) == 1 else "*" for names in parts)
            row = folded[sites[0]._replace(module=module)] = Row()
            for site in sites:
                row.add(self.rows[site].calls, self.rows[site].by_search.items())
        return {site: row for site, row in folded.items() if row.deviation.differing}
