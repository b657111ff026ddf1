"""An audit's findings as one HTML file, which loads nothing and runs nothing."""

from collections.abc import Iterable, Iterator
from html import escape

from exactgrad.io.html import html_page
from exactgrad.io.text import counted, printable
from exactgrad.scripts.hooks import short_line
from exactgrad.torch_audit import report
from exactgrad.torch_audit.findings import Findings, Row, Site

_STYLE = """
:root { color-scheme: light dark; font: 100%/1.5 system-ui, sans-serif;
  --page: #f6f7fa; --paper: #fff; --ink: #182033; --faint: #566074; --line: #c9cfdb;
  --bad: #a84300; --good: #1552b8; --mono: ui-monospace, Menlo, "DejaVu Sans Mono", monospace; }
@media (prefers-color-scheme: dark) { :root { --page: #11151d; --paper: #1b212d; --ink: #e8ecf4;
  --faint: #a3adc0; --line: #414b5f; --bad: #ffb26e; --good: #8db8ff; } }
body { max-width: 68rem; margin: auto; padding: 1rem; background: var(--page); color: var(--ink); }
h1, h2, p, dd { overflow-wrap: anywhere; }
h1 { margin: 0; font-size: 1.6rem; }
h2 { margin: 0.5rem 0; font-size: 1.15rem; }
section { margin: 1rem 0; padding: 0.5rem 1rem; border: 1px solid var(--line);
  border-radius: 0.75rem; background: var(--paper); overflow-x: auto; }
dl { display: grid; grid-template-columns: auto 1fr; gap: 0.1rem 1rem; }
dd { margin: 0; }
dd, code, td, th[scope=row] { font: 0.875rem/1.7 var(--mono); }
dt, small, thead, .faint { color: var(--faint); }
table { width: 100%; border-collapse: collapse; }
th, td { padding: 0.05rem 0.5rem; text-align: right; white-space: nowrap; }
th:first-child, .text { text-align: left; white-space: normal; }
th[scope=row] { padding-left: 1.5rem; width: 50%; }
th[scope=rowgroup] { padding-top: 0.4rem; border-top: 1px solid var(--line); font-weight: normal; }
th code { font-weight: bold; }
progress { width: 4rem; margin-left: 0.5rem; accent-color: var(--bad); }
summary { padding: 0.65rem 0; cursor: pointer; }
.different, .error { color: var(--bad); }
.same { color: var(--good); }
"""


def page_html(findings: Findings) -> str:
    title = printable(f"Audit of {findings.script}")
    return html_page(title, "\n".join([f"<h1>{escape(title)}</h1>", *_body(findings)]), _STYLE)


def _text(text: str) -> str:
    return escape(printable(text))


def _body(findings: Findings) -> Iterator[str]:
    about = "PyTorch's kernels and exactgrad's ran on the same inputs, call by call."
    yield f'<p class="faint">{_text(report.setting(findings))}. {about}</p>'
    yield f'<p class="{findings.status}"><b>{_text(report.verdict(findings))}</b></p>'
    if ending := report.ending(findings):
        yield f"<p>{_text(ending)}</p>"
    yield from (f"<p>{_text(note)}</p>" for note in report.notes(findings))
    if first := findings.first:
        facts = (f"<dt>{k}</dt><dd>{_text(v)}</dd>" for k, v in report.first_facts(first))
        yield _section(f"First difference: {report.first_title(first)}", ["<dl>", *facts, "</dl>"])
        yield f"<p><small>{'<br>'.join(report.LEGEND)}</small></p>"
    yield from _tables(findings.differing_rows())
    if agreeing := report.agreeing_operations(findings):
        names = ", ".join(f"<code>{_text(name)}</code>" for name in agreeing)
        yield _section("The same bits in every call", [f"<p>{names}</p>"])
    if findings.skipped:
        yield _section("Not compared", ["<table>", *_skipped(findings), "</table>"])
    if findings.rows:
        yield f"<details><summary>Layer by layer: {counted(len(findings.rows), 'row')}</summary>"
        yield from (*_tables(findings.rows), "</details>")


def _section(title: str, parts: Iterable[str]) -> str:
    return "\n".join([f"<section><h2>{_text(title)}</h2>", *parts, "</section>"])


def _tables(rows: dict[Site, Row]) -> Iterator[str]:
    columns = "".join(f"<th>{name}</th>" for name in ("operation and module", *report.COLUMNS))
    for phase, groups in report.grouped(rows).items():
        parts = [f"<table><thead><tr>{columns}</tr></thead>"]
        for (operation, cause), members in groups.items():
            heading = f"<code>{_text(operation)}</code>: {_text(cause)}"
            parts.append(f'<tbody><tr><th scope="rowgroup" colspan="6">{heading}</th></tr>')
            parts += [*(_row(module, row) for module, row in members), "</tbody>"]
        yield _section(phase.capitalize(), [*parts, "</table>"])


def _row(module: str, row: Row) -> str:
    cells = [escape(cell) for cell in report.cells(row)]
    cells[1] += f'<progress value="{row.deviation.share:.3f}" aria-hidden="true"></progress>'
    return f'<tr><th scope="row">{_text(module)}</th><td>{"</td><td>".join(cells)}</td></tr>'


def _skipped(findings: Findings) -> Iterator[str]:
    for skipped, calls in sorted(findings.skipped.items()):
        line = short_line(findings.skipped_at[skipped]) or ""
        reason = f"{skipped.kind}; {skipped.reason}"
        cells = (skipped.operation, counted(calls, "call"), line, reason)
        yield "<tr>" + "".join(f'<td class="text">{_text(cell)}</td>' for cell in cells) + "</tr>"
