"""A tape as a table, as SVG and as Graphviz source. The SVG needs no style sheet."""

from collections import Counter
from collections.abc import Sequence
from html import escape
from typing import TypeAlias

from exactgrad.io.text import table
from exactgrad.teach.pictures.recording import Entry, Recording, Sample, shape_text, short_name

_HEADINGS = ("name", "operation", "module", "shape", "value", "gradient")
_EMPTY = "An empty tape: no operation ran inside its with block."

_Pair: TypeAlias = tuple[int, int]
_WIDTH, _HEIGHT, _GAP, _MARGIN = 148, 76, 26, 16
_LINE_LENGTH = 19

# Graphviz reads backslashes and HTML entities even inside a quoted string.
_DOT_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def _cells(entry: Entry) -> tuple[str, ...]:
    gradient = entry.gradient.text() if entry.gradient else ""
    shape = shape_text(entry.value.shape)
    return entry.name, entry.call, entry.module, shape, entry.value.text(), gradient


def _rows(recording: Recording) -> list[tuple[str, ...]]:
    """The headings first, and without the columns that are blank."""
    columns = zip(_HEADINGS, *map(_cells, recording.entries), strict=True)
    return list(zip(*(column for column in columns if any(column[1:])), strict=True))


def text_table(recording: Recording) -> str:
    # One call with many operands should not push every row to the right.
    lines = table(_rows(recording), widest=64)
    return "\n".join(filter(None, [*lines, recording.note])) or _EMPTY


def html_table(recording: Recording) -> str:
    rows = []
    for number, row in enumerate(_rows(recording)):
        tag = "td" if number else "th"
        rows.append("".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row))
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    note = recording.note or ("" if rows else _EMPTY)
    return (body and f"<table>{body}</table>") + (note and f"<p>{note}</p>")


def _places(entries: Sequence[Entry]) -> dict[Entry, _Pair]:
    """Each tensor's layer and lane. An input stands just before its first use."""
    layers: dict[Entry, int] = {}
    for entry in entries:
        layers[entry] = max((layers[operand] + 1 for operand in entry.operands), default=0)
    for entry in sorted(entries, key=layers.__getitem__, reverse=True):
        layers.update({x: layers[entry] - 1 for x in entry.operands if not x.operands})
    taken: Counter[int] = Counter()
    places = {}
    for entry in sorted(entries, key=lambda entry: not entry.operands):
        places[entry] = layers[entry], taken[layers[entry]]
        taken[layers[entry]] += 1
    return places


def svg_graph(entries: Sequence[Entry], *, across: bool) -> str:
    """In layers: left to right if `across`, else top to bottom."""
    length, breadth = (_WIDTH, _HEIGHT) if across else (_HEIGHT, _WIDTH)

    def point(along: int, aside: int) -> str:
        return f"{along} {aside}" if across else f"{aside} {along}"

    def bend(start: int, aside: int, to: int) -> str:
        middle = start + _GAP // 2
        return f"C{point(middle, aside)} {point(middle, to)} {point(start + _GAP, to)}"

    corners = {
        entry: (_MARGIN + layer * (length + _GAP), _MARGIN + lane * (breadth + _GAP))
        for entry, (layer, lane) in _places(entries).items()
    }
    edges, boxes = [], []
    for entry in entries:
        end, side = corners[entry]
        boxes.append(_box(entry, point(end, side)))
        operands = sorted(dict.fromkeys(entry.operands), key=lambda x: corners[x][::-1])
        for number, operand in enumerate(operands, 1):
            start, lane = corners[operand][0] + length, corners[operand][1]
            aside, to = lane + breadth // 2, side + breadth * number // (len(operands) + 1)
            path = f"M{point(start, aside)}"
            if end - start > _GAP:  # pass the layers between in the gap beside the lane
                gap = lane + breadth + _GAP // 2
                path, aside = f"{path}{bend(start, aside, gap)}L{point(end - _GAP, gap)}", gap
            path += bend(end - _GAP, aside, to)
            edges.append(f'<path data-from="{operand.index}" data-to="{entry.index}" d="{path}"/>')
    size = point(
        max((along for along, _ in corners.values()), default=0) + length + _MARGIN,
        max((aside for _, aside in corners.values()), default=0) + breadth + _MARGIN,
    )
    width, height = size.split()
    return (
        f'<svg class="{"across" if across else "down"}" viewBox="0 0 {size}" width="{width}" '
        f'height="{height}" role="img" aria-label="The graph of the tape" font-size="12" '
        f'font-family="monospace"><g fill="none" stroke="#7c8698" stroke-width="1.5">'
        f"{''.join(edges)}</g>{''.join(boxes)}</svg>"
    )


def glance(sample: Sample) -> str:
    """As many rough elements as fit into a box."""
    texts = (sample.text(count, 3 if sample.shape else 7) for count in (4, 3, 2, 1))
    short = (text.replace(" ...", " …") for text in texts)
    return next((text for text in short if len(text) <= _LINE_LENGTH), "[…]")


def _box(entry: Entry, corner: str) -> str:
    shape = entry.value.shape
    lines = [
        ("name", "#182033", short_name(entry.name, _LINE_LENGTH - 3)),
        ("op", "#566074", f"{entry.op} · {shape_text(shape)}" if shape else entry.op),
        ("value", "#1552b8", glance(entry.value)),
        ("gradient", "#a84300", glance(entry.gradient) if entry.gradient else ""),
    ]
    texts = "".join(
        f'<text class="{kind}" x="6" y="{19 + 16 * row}" fill="{colour}">'
        f"{escape(text if len(text) <= _LINE_LENGTH else text[: _LINE_LENGTH - 1] + '…')}</text>"
        for row, (kind, colour, text) in enumerate(lines)
    )
    dashes = ' stroke-dasharray="4 3"' if entry.serial is None else ""
    return (
        f'<g data-entry="{entry.index}" transform="translate({corner})">'
        f"<title>{escape(entry.name)} = {escape(entry.call)}</title>"
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" rx="{12 if entry.operands else 2}" '
        f'fill="#fff" stroke="#7c8698"{dashes}/>{texts}</g>'
    )


def dot_source(recording: Recording) -> str:
    lines = ['node [shape=box, fontname="Helvetica", fontsize=11, margin="0.15,0.08"]']
    if recording.note:
        lines.append(f"label={_quoted([recording.note])}")
    for entry in recording.entries:
        lines.append(f"n{entry.index} [label={_quoted(_dot_label(entry))}, {_dot_style(entry)}]")
        for operand in entry.operands:
            flows = entry.serial is not None and operand.serial is not None
            lines.append(f"n{operand.index} -> n{entry.index}{'' if flows else ' [style=dashed]'}")
    return "digraph tape {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"


def _dot_label(entry: Entry) -> list[str]:
    lines = [entry.name, f"{entry.origin}, {shape_text(entry.value.shape)}"]
    lines.append(f"value {entry.value.text()}")
    return [*lines, f"gradient {entry.gradient.text()}"] if entry.gradient else lines


def _dot_style(entry: Entry) -> str:
    if entry.operands:
        return 'style="rounded,filled", fillcolor="#e3edff"'
    return "style=dashed" if entry.serial is None else 'style=filled, fillcolor="#fff0dc"'


def _quoted(lines: list[str]) -> str:
    return '"' + "\\n".join(line.translate(_DOT_ESCAPES) for line in lines) + '"'
