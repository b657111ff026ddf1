"""An audit's findings as sentences, as lines for a terminal, and as JSON."""

import math
import textwrap
from collections.abc import Iterator
from typing import Any

from exactgrad.io.text import counted, table
from exactgrad.scripts.coverage import GapError
from exactgrad.scripts.hooks import short_line
from exactgrad.torch_audit.deviation import KINDS, Deviation
from exactgrad.torch_audit.findings import Findings, FirstDifference, Row, Site

COLUMNS = ("calls", "differ", "median", "largest", "scaled")
LEGEND = (
    "differ: the share of elements. median, largest: ULP among those; the largest is huge near 0.",
    "scaled: the largest error over the largest magnitude in its tensor; float32's ULP is ~1e-7.",
)
_TOP_LEVEL = "(top level)"

_WIDTH = 100


def report_lines(findings: Findings, every_row: bool = False) -> Iterator[str]:
    yield f"audit of {findings.script} on {setting(findings)}"
    if findings.first:
        yield from ("", f"first difference: {first_title(findings.first)}")
        yield from (f"  {line}" for line in table(first_facts(findings.first)))
    if rows := findings.rows if every_row else findings.differing_rows():
        yield from _table(rows)
        yield from ("", *LEGEND)
    if agreeing := agreeing_operations(findings):
        yield ""
        text = f"the same bits in every call: {', '.join(agreeing)}"
        yield from textwrap.wrap(text, _WIDTH, subsequent_indent="  ")
    if findings.skipped:
        yield from ("", "not compared")
        yield from _skipped(findings)
    yield ""
    yield from notes(findings)
    yield from filter(None, (ending(findings), verdict(findings)))


def _table(rows: dict[Site, Row]) -> list[str]:
    """The headings of the groups stand between rows that are aligned throughout."""
    lines: list[str | list[str]] = []
    for phase, groups in grouped(rows).items():
        lines += ["", [phase, *COLUMNS]]
        for (operation, cause), members in groups.items():
            lines.append(f"  {operation}: {cause}")
            lines += [[f"    {module}", *cells(row)] for module, row in members]
    aligned = iter(table((x for x in lines if isinstance(x, list)), "<>>>>>", widest=60))
    return [x if isinstance(x, str) else next(aligned) for x in lines]


def _skipped(findings: Findings) -> Iterator[str]:
    for skipped, calls in sorted(findings.skipped.items()):
        line = short_line(findings.skipped_at[skipped])
        where = f"{counted(calls, 'call')}{f' from {line}' if line else ''}"
        yield f"  {skipped.operation}, {where}: {skipped.kind}; {skipped.reason}"


def report_json(findings: Findings) -> dict[str, Any]:
    error = _problem(findings) if findings.status == "error" else findings.failure
    return {
        "status": findings.status,
        "script": findings.script,
        "pytorch": findings.pytorch,
        "ending": findings.ending,
        "error": error,
        "steps": findings.steps,
        "calls": findings.calls,
        "first": findings.first and _first_json(findings.first),
        "rows": [site._asdict() | _row_json(row) for site, row in findings.rows.items()],
        "gaps": [gap.as_json() for gap in findings.gaps],
        "warnings": [warning.as_json() for warning in findings.coverage.warnings],
        "not_compared": [
            skipped._asdict() | {"calls": calls, "line": short_line(findings.skipped_at[skipped])}
            for skipped, calls in sorted(findings.skipped.items())
        ],
    }


def _first_json(first: FirstDifference) -> dict[str, Any]:
    return first.place._asdict() | {
        "operation": first.operation,
        "line": short_line(first.line),
        "result": first.output,
        "shape": list(first.shape),
        "element": list(first.element),
        "pytorch_bits": first.encoding.hex(first.theirs),
        "exactgrad_bits": first.encoding.hex(first.ours),
        "cause": first.cause._asdict(),
    }


def _row_json(row: Row) -> dict[str, Any]:
    found = row.deviation
    return {
        "calls": row.calls,
        "elements": found.elements,
        "differing": found.differing,
        "share": found.share,
        "median_ulp": found.median_ulp,
        "largest_ulp": found.largest_ulp,
        "scaled_error": found.scaled_error if found.scaled_error < math.inf else None,
        **{kind: found.kinds[kind] for kind in KINDS},
        "causes": [cause._asdict() | {"elements": count} for cause, count in row.causes()],
    }


def setting(findings: Findings) -> str:
    version, capability, threads = findings.pytorch.values()
    return f"PyTorch {version}, {capability}, {counted(int(threads), 'thread')}"


def first_title(first: FirstDifference) -> str:
    step, phase, module = first.place
    return f"step {step:,}, {phase}, {first.operation}{f' in module {module}' if module else ''}"


def first_facts(first: FirstDifference) -> list[tuple[str, str]]:
    def number(bits: int) -> str:
        return f"{first.encoding.hex(bits)} ({first.encoding.decimal(bits)})"

    result = f" of result {first.output}" if first.output else ""
    share = f"{first.deviation.differing:,} of the call's {first.deviation.elements:,} differ"
    return [
        *([("line", short_line(first.line) or "")] if first.line else []),
        ("element", f"{list(first.element)}{result}, in shape {list(first.shape)}; {share}"),
        ("PyTorch", number(first.theirs)),
        ("exactgrad", number(first.ours)),
        ("cause", str(first.cause)),
    ]


def cells(row: Row) -> list[str]:
    found = row.deviation
    if not found.largest_ulp:
        errors = ["-", "-", "inf" if found.scaled_error == math.inf else "-"]
    else:
        errors = [_ulps(found.median_ulp), _ulps(found.largest_ulp), f"{found.scaled_error:.1e}"]
    return [f"{row.calls:,}", _percent(found), *errors]


def _ulps(distance: int) -> str:
    return f"{distance:,}" if distance < 10**5 else f"{distance:.1e}"


def _percent(found: Deviation) -> str:
    """Never rounded to none or to all."""
    if found.differing in (0, found.elements):
        return "100%" if found.differing else "0%"
    return "<0.1%" if found.share < 0.001 else f"{min(found.share, 0.999):.1%}"


def _cause_of(row: Row) -> str:
    """The leading one; the JSON has them all."""
    if not (causes := row.causes()):
        return "the same bits"
    cause, elements = causes[0]
    return f"{'in part, ' if elements < 0.95 * row.deviation.differing else ''}{cause}"


def grouped(rows: dict[Site, Row]) -> dict[str, dict[tuple[str, str], list[tuple[str, Row]]]]:
    """Modules and their rows by phase, then by operation and cause, as each first appears."""
    phases: dict[str, dict[tuple[str, str], list[tuple[str, Row]]]] = {}
    for site, row in rows.items():
        group = phases.setdefault(site.phase, {}).setdefault((site.operation, _cause_of(row)), [])
        group.append((site.module or _TOP_LEVEL, row))
    return phases


def agreeing_operations(findings: Findings) -> list[str]:
    differing = {site.operation for site, row in findings.rows.items() if row.deviation.differing}
    return sorted({site.operation for site in findings.rows} - differing)


def notes(findings: Findings) -> Iterator[str]:
    yield from (f"not covered: {gap}" for gap in findings.coverage.gaps)
    yield from (f"warning: {warning}" for warning in findings.coverage.warnings)


def ending(findings: Findings) -> str | None:
    return {
        "stopped": f"stopped after {counted(findings.steps, 'step')}",
        "interrupted": "interrupted; this is the report so far",
        "failed": f"{findings.failure}; this is the report so far",
    }.get(findings.ending)


def _problem(findings: Findings) -> str:
    """Why there is no verdict."""
    if findings.ending == "interrupted":
        return "interrupted"
    if findings.gaps and not findings.failure:
        return str(GapError(findings.gaps))
    return (
        findings.failure or "the script ran no floating-point arithmetic on the CPU that we cover"
    )


def verdict(findings: Findings) -> str:
    operations = len({site.operation for site in findings.rows})
    extent = f"{counted(findings.calls, 'call')} in {counted(findings.steps, 'step')}"
    if skipped := findings.skipped.total():
        extent += f"; {counted(skipped, 'more call')} not compared"
    if findings.first:
        differing = operations - len(agreeing_operations(findings))
        return f"DIFFERENT: {differing} of {counted(operations, 'operation')}, over {extent}"
    if findings.status == "same":
        return f"SAME: {counted(operations, 'operation')}, over {extent}"
    return f"NO VERDICT: no difference in {extent}" if operations else "NOTHING COMPARED"
