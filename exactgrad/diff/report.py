"""What two dumps' comparison found, as lines of text and as JSON."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from exactgrad.diff.distances import coarser
from exactgrad.diff.dumps import DIFFERENT, SAME, WITHIN, Compared, DumpDiff
from exactgrad.diff.encodings import Float
from exactgrad.diff.statistics import Bucket, Statistics
from exactgrad.diff.stored import StoredTensor
from exactgrad.io.text import counted

_MAX_BARS, _BAR_WIDTH = 8, 30
_KINDS = {
    "zero_sign": "only in the sign of zero",
    "nan_bits": "only in NaN bits",
    "nan_and_number": "NaN on one side only",
    "rounding": "equal once rounded to the narrower format",
    "out_of_range": "too large for the narrower format, which no --max-ulp allows",
}


def report_lines(diff: DumpDiff, limit: int | None = None) -> Iterator[str]:
    """At most `limit` entries of each list. What fails --max-ulp comes before what passes."""
    ranked = [t for status in (DIFFERENT, WITHIN) for t in diff.tensors if t.status == status]
    if first := _first(diff):
        yield f"first difference: {first.name}{_place(first)}"
        yield from (f"  {side}  {text}" for side, text in zip("AB", _patterns(first), strict=True))
        yield ""
    retyped = [t for t in diff.tensors if t.status == SAME and _types(t)]
    for noun, entries in (
        ("that differ", [list(_tensor(t)) for t in ranked if t.statistics]),
        ("of another shape or type", [[_misfit(t)] for t in ranked if not t.statistics]),
        ("with the same values", [[f"{t.name}: the same values, {_types(t)}"] for t in retyped]),
        ("only in A", [[f"only in A: {name}"] for name in diff.only_in_a]),
        ("only in B", [[f"only in B: {name}"] for name in diff.only_in_b]),
    ):
        yield from (line for entry in entries[:limit] for line in entry)
        if limit is not None and len(entries) > limit:
            yield f"and {len(entries) - limit:,} more {noun}; --all lists them"
    yield from (f"note: {note}" for note in diff.notes)
    yield _verdict(diff)


def report_json(diff: DumpDiff) -> dict[str, Any]:
    first = _first(diff)
    return {
        "status": diff.status,
        "kind": "dumps",
        "first": first and {"name": first.name, **_first_json(first)},
        **vars(diff),
        "tensors": [_tensor_json(tensor) for tensor in diff.tensors],
    }


def _first(diff: DumpDiff) -> Compared | None:
    return next((tensor for tensor in diff.tensors if tensor.first), None)


def _place(tensor: Compared) -> str:
    return f" at {list(tensor.first.at)}" if tensor.first and tensor.first.at else ""


def _patterns(tensor: Compared) -> list[str]:
    found = _first_json(tensor)
    return [f"{found[f'{side}_bits']} ({found[side]})" for side in "ab"]


def _types(tensor: Compared) -> str:
    a, b = tensor.a.encoding.name, tensor.b.encoding.name
    return "" if a == b else f"{a} in A, {b} in B"


def _misfit(tensor: Compared) -> str:
    a, b = tensor.a.shape, tensor.b.shape
    return f"{tensor.name}: " + (f"shape {a} in A, {b} in B" if a != b else _types(tensor))


def _ulp_format(tensor: Compared) -> str | None:
    encoding = coarser(tensor.a.encoding, tensor.b.encoding)
    return encoding.name if isinstance(encoding, Float) else None


def _tensor(tensor: Compared) -> Iterator[str]:
    found, unit = tensor.statistics, _ulp_format(tensor)
    assert found is not None
    allowed = ", within --max-ulp" if tensor.status == WITHIN else ""
    yield f"{tensor.name}: {_types(tensor) or tensor.a.encoding.name}, shape {tensor.a.shape}"
    yield f"  {found.differing:,} of {found.size:,} differ ({_percent(found)}){allowed}"
    yield "  first{}: {} in A, {} in B".format(_place(tensor), *_patterns(tensor))
    yield from (f"  {n:,} {text}" for kind, text in _KINDS.items() if (n := getattr(found, kind)))
    if found.histogram:
        what = f"ULP of {unit}" if unit else "distance"
        yield f"  {what}: median {found.median_ulp:,}, largest {found.largest_ulp:,}"
        yield from _bars(found.histogram)


def _percent(found: Statistics) -> str:
    """Never rounded to none or to all."""
    text = f"{100 * found.share:.3g}%"
    if text == "100%" and found.differing < found.size:
        return "over 99.9%"
    return "under 0.001%" if found.share < 1e-5 else text


def _bars(histogram: Sequence[Bucket]) -> Iterator[str]:
    step = -(-len(histogram) // _MAX_BARS)
    rows = {}
    for start in range(0, len(histogram), step):
        group = histogram[start : start + step]
        label = "1" if group[-1].most == 1 else f"{group[0].least:,}-{group[-1].most:,}"
        rows[label] = sum(bucket.elements for bucket in group)
    width, top = max(map(len, rows)), max(rows.values())
    for label, count in rows.items():
        bar = "#" * -(-count * _BAR_WIDTH // top)
        yield f"    {label:>{width}}  {count:>{len(f'{top:,}')},}  {bar}".rstrip()


def _verdict(diff: DumpDiff) -> str:
    counts = Counter(tensor.status for tensor in diff.tensors)
    if diff.status == SAME:
        what = "values" if any(map(_types, diff.tensors)) else "bits"
        return f"same: the {what} of {counted(counts[SAME], 'tensor')}"
    parts = {
        "different" if diff.max_ulp is None else "beyond --max-ulp": counts[DIFFERENT],
        f"within {diff.max_ulp} ULP": counts[WITHIN],
        "the same": counts[SAME],
        "only in A": len(diff.only_in_a),
        "only in B": len(diff.only_in_b),
    }
    listed = ", ".join(f"{count:,} {text}" for text, count in parts.items() if count)
    word = "DIFFERENT" if diff.status == DIFFERENT else WITHIN
    return f"{word}: of {counted(sum(parts.values()), 'tensor')}, {listed}"


def _first_json(tensor: Compared) -> dict[str, Any]:
    assert tensor.first is not None
    (at, x, y), a, b = tensor.first, tensor.a.encoding, tensor.b.encoding
    values = {"a": a.decimal(x), "b": b.decimal(y)}
    return {"index": list(at), "a_bits": a.hex(x), "b_bits": b.hex(y), **values}


def _tensor_json(tensor: Compared) -> dict[str, Any]:
    def side(stored: StoredTensor) -> dict[str, Any]:
        return {"type": stored.encoding.name, "shape": list(stored.shape)}

    fields = {
        "name": tensor.name,
        "status": tensor.status,
        "a": side(tensor.a),
        "b": side(tensor.b),
    }
    if (found := tensor.statistics) is None:
        return fields
    return {
        **fields,
        "first": tensor.first and _first_json(tensor),
        "ulp_format": _ulp_format(tensor),
        "share": found.share,
        **found._asdict(),
        "histogram": [bucket._asdict() for bucket in found.histogram],
    }
