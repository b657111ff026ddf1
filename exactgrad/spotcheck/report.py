"""What spot checks found and covered: plain data, which pickles and merges."""

from dataclasses import asdict, dataclass, field
from typing import Any

from exactgrad.io.text import counted, table
from exactgrad.spotcheck.plan import SpotPlan

MAX_KEPT, _MAX_SHOWN = 100, 3
_NOT_COVERED = (
    "data movement (take, put, concat, reshapes, transposes), constants, "
    "and whatever is computed outside the primitives"
)


@dataclass(frozen=True)
class Mismatch:
    step: int
    primitive: str
    backend: str
    shape: tuple[int, ...]
    element: tuple[int, ...]
    got: str  # bits in hexadecimal, or an index
    expected: str
    output: int = 0  # which of a map's results
    part: str | None = None  # of a long sum
    phase: str | None = None
    op: str | None = None
    module: str | None = None

    def lines(self) -> list[str]:
        owner = " ".join(filter(None, [self.phase, self.op])) or "off the tape, as in an optimizer"
        module = f" in {self.module}" if self.module else ""
        output = f" of result {self.output + 1}" if self.output else ""
        part = f" ({self.part})" if self.part else ""
        return [
            f"step {self.step}, primitive {self.primitive}, {owner}{module}",
            f"  element {list(self.element)}{output} of shape {list(self.shape)}{part}: "
            f"{self.backend} gives {self.got}, the reference {self.expected}",
        ]


@dataclass
class Coverage:
    """Arithmetic counts a sum's terms, a ranking's entries and a formula's evaluations."""

    calls: int = 0
    calls_checked: int = 0  # in at least one whole element
    calls_in_part: int = 0  # sums too long for that, checked through partial totals
    calls_skipped: int = 0
    elements: int = 0
    elements_checked: int = 0
    arithmetic: int = 0
    arithmetic_checked: int = 0

    def __add__(self, other: "Coverage") -> "Coverage":
        return Coverage(*(count + getattr(other, name) for name, count in vars(self).items()))

    def cells(self) -> list[str]:
        return [
            _fraction(self.calls_checked, self.calls),
            _fraction(self.elements_checked, self.elements),
            _fraction(self.arithmetic_checked, self.arithmetic),
        ]


def _fraction(part: int, whole: int) -> str:
    if part == whole:
        return f"all {whole:,}"
    return f"{part:,} of {whole:,}" + (f" (1 in {whole // part:,})" if 0 < 2 * part < whole else "")


@dataclass
class SpotReport:
    plan: SpotPlan
    coverage: dict[str, Coverage] = field(default_factory=dict)  # by primitive
    mismatches: list[Mismatch] = field(default_factory=list)  # the first `MAX_KEPT`
    mismatch_count: int = 0

    @property
    def total(self) -> Coverage:
        """Of the reference's checks. A fused kernel is only compared with its own steps."""
        return sum((x for name, x in self.coverage.items() if name != "rows"), Coverage())

    def cover(self, primitive: str, coverage: Coverage) -> None:
        self.coverage[primitive] = self.coverage.get(primitive, Coverage()) + coverage

    def merge(self, other: "SpotReport") -> None:
        """Take in the report of other steps. The order of merging makes no difference."""
        for primitive, coverage in other.coverage.items():
            self.cover(primitive, coverage)
        both = self.mismatches + other.mismatches
        self.mismatches = sorted(both, key=lambda mismatch: mismatch.step)[:MAX_KEPT]
        self.mismatch_count += other.mismatch_count

    def as_json(self) -> dict[str, Any]:
        return {
            **asdict(self.plan),
            "mismatch_count": self.mismatch_count,
            "mismatches": [asdict(mismatch) for mismatch in self.mismatches],
            "total": asdict(self.total),
            "primitives": {name: asdict(self.coverage[name]) for name in sorted(self.coverage)},
            "not_covered": _NOT_COVERED,
        }

    def lines(self, golden_agrees: bool = False) -> list[str]:
        lines = [*self._findings(golden_agrees), *self._table()]
        if calls := self.total.calls_in_part:
            lines.append(
                f"in part: {counted(calls, 'call')} with very long sums, "
                "checked through samples of the backend's partial totals"
            )
        if calls := self.total.calls_skipped:
            lines.append(
                f"skipped: {counted(calls, 'call')} with rows too long, or at high precision"
            )
        return [*lines, f"not covered: {_NOT_COVERED}"]

    def _findings(self, golden_agrees: bool) -> list[str]:
        if not self.mismatches:
            return [f"the reference agrees on {counted(self.total.elements_checked, 'element')}"]
        lines = [f"the reference disagrees on {counted(self.mismatch_count, 'result')}:"]
        lines += [line for mismatch in self.mismatches[:_MAX_SHOWN] for line in mismatch.lines()]
        if self.mismatch_count > _MAX_SHOWN:
            lines.append(f"and {self.mismatch_count - _MAX_SHOWN:,} more")
        if golden_agrees:
            lines.append("the golden agrees with this run, so do not trust the golden either")
        return lines

    def _table(self) -> list[str]:
        rows = [
            ["checked", "calls", "elements", "arithmetic"],
            *([name, *self.coverage[name].cells()] for name in sorted(self.coverage)),
            ["total", *self.total.cells()],
        ]
        return table(rows)
