"""What two traces' comparison found, as lines of text, as JSON and as a plot."""

import math
from collections.abc import Iterator
from typing import Any

from exactgrad.io.text import counted, table
from exactgrad.provenance import brief
from exactgrad.traces.comparison import Growth, TraceDiff
from exactgrad.traces.divergence import DATA, RANDOM, RESULT, SEQUENCE, Operation, is_finished
from exactgrad.traces.judge import CHANGED, ROUNDING, SAME, Excess
from exactgrad.traces.snapshots import GRADIENT, INITIAL, LOSS, WEIGHT

_CAUSES = {
    DATA: "other input data, or another argument such as a learning rate",
    RANDOM: "other random draws: another seed, or none",
    SEQUENCE: "another sequence of operations",
    RESULT: "the same inputs and another result: another kernel, or one that does not repeat",
}
_MAX_ROWS = 10
_TYPES = {2**-52: "float64", 2**-23: "float32", 2**-10: "float16", 2**-7: "bfloat16"}


def report_lines(diff: TraceDiff) -> Iterator[str]:
    if divergence := diff.divergence:
        yield f"first difference: {_place(divergence.operation)}"
        if divergence.cause == SEQUENCE:
            for side, operation in zip("AB", (divergence.a, divergence.b), strict=True):
                yield f"  {side}  {_place(operation) if operation else 'has ended'}"
        yield f"  likely cause: {_CAUSES[divergence.cause]}"
        yield f"  the same before it: {counted(divergence.agreeing, 'operation')}"
    elif diff.differs:
        yield "the operations agree, but the runs end with other weights or after other steps"
    if diff.first_loss:
        yield f"  the loss first differs at step {diff.first_loss:,}"
    if diff.differs:
        yield from (f"  {argument}" for argument in diff.arguments[:_MAX_ROWS])
        yield from _growth_lines(diff)
        for key, (a, b) in [*diff.settings().items()][: 2 * _MAX_ROWS]:
            yield f"{key}: {brief(a or 'none')} in A, {brief(b or 'none')} in B"
    yield from (f"warning: {warning}" for warning in _warnings(diff))
    yield from (f"note: {text}" for text in diff.shortfalls if text != diff.judgement.reason)
    yield from _verdict(diff)


def report_json(diff: TraceDiff, allow_rounding: bool) -> dict[str, Any]:
    divergence, found, status = diff.divergence, diff.judgement, diff.status(allow_rounding)
    first = divergence and _operation_json(divergence.operation) | {
        "cause": divergence.cause,
        "a": divergence.a and _operation_json(divergence.a),
        "b": divergence.b and _operation_json(divergence.b),
    }
    return {
        "status": status,
        "kind": "traces",
        "verdict": diff.verdict,
        "reason": found.reason or None,
        "error": found.reason if status == "error" else None,
        "first": first,
        "first_loss_step": diff.first_loss,
        "arguments": [it._asdict() | {"a": str(it.a), "b": str(it.b)} for it in diff.arguments],
        "outside": found.outside and _excess_json(found.outside),
        "rounding_until": min(found.inside_until, diff.a.steps),
        "largest_factor": found.largest,
        "steps": {"a": diff.a.steps, "b": diff.b.steps},
        "distances": [{k: _finite(x) for k, x in row._asdict().items()} for row in diff.growth],
        "provenance": {key: [*pair] for key, pair in diff.settings().items()},
        "gaps": diff.shortfalls,
        "warnings": _warnings(diff),
    }


def draw_growth(axes: Any, diff: TraceDiff) -> None:
    """A distance of zero has no place on the scale, and is left out."""
    for index, name in enumerate(("gradients", "weights", "loss")):
        for column, style in ((name, ".-"), (f"{name}_envelope", "--")):
            values = ((row.step, _finite(getattr(row, column, None))) for row in diff.growth)
            if points := [(step, value) for step, value in values if value]:
                label = column.replace("_", ": ")
                axes.plot(*zip(*points, strict=True), style, color=f"C{index}", label=label)
    if diff.divergence:
        step = diff.divergence.operation.step
        axes.axvline(step, color="C3", linewidth=1, label=f"first difference: step {step:,}")
    if axes.lines:
        axes.figure.legend(loc="outside lower center", ncols=3, frameon=False)
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:g}")  # the usual labels are mathtext
    axes.yaxis.set_minor_formatter("")
    axes.locator_params(axis="x", integer=True)
    axes.grid(alpha=0.3)


def _place(operation: Operation) -> str:
    site = operation.site
    where = (f" in {site.module}" if site.module else "") + (site.line and f" ({site.line})")
    return f"step {operation.step:,}, {site.phase}, {site.operation}{where}"


def _growth_lines(diff: TraceDiff) -> Iterator[str]:
    rows = [row for row in diff.growth if row.loss or row.gradients or row.weights]
    if len(rows) > _MAX_ROWS:  # closer together at the start, where most happens
        places = {round(len(rows) ** (n / (_MAX_ROWS - 1))) - 1 for n in range(_MAX_ROWS)}
        rows = [rows[place] for place in sorted(places)]
    columns = len(Growth._fields) if any(row.weights_envelope for row in rows) else 4
    cells = [["step", "loss", "gradients", "weights", "gradients' envelope", "weights' envelope"]]
    for step, *values in rows:
        name = "end" if step > diff.a.steps else f"{step:,}"
        cells.append([name, *("" if x is None else f"{x:.1e}" if x else "0" for x in values)])
    if rows:
        yield from ("", "distance over the norm:")
        yield from (f"  {line}" for line in table((row[:columns] for row in cells), ">" * columns))
        yield ""


def _warnings(diff: TraceDiff) -> list[str]:
    ends = (trace.end for trace in (diff.a, diff.b))
    return list(dict.fromkeys(warning for end in ends if end for warning in end.warnings))


def _verdict(diff: TraceDiff) -> Iterator[str]:
    found, steps = diff.judgement, counted(diff.a.steps, "step")
    extent = steps if is_finished(diff.a) else f"the first {steps}"
    if found.verdict == SAME:
        yield f"same: the results of {counted(diff.a.operation_count, 'operation')} in {extent}"
    elif found.verdict == ROUNDING:
        epsilon = max(t.envelope.epsilon for t in (diff.a, diff.b) if t.envelope)
        yield (
            f"ROUNDING: in {extent}, losses, gradients and weights are at most "
            f"{found.largest:.2g} times as far apart "
            f"as noise of one {_TYPES.get(epsilon, 'float32')} ULP puts them"
        )
    elif found.verdict == CHANGED and found.outside:
        yield f"CHANGED: {_excess(found.outside)}"
    elif not diff.differs:
        yield "no operation differs as far as both traces go, which does not make them the same"
    else:
        if found.inside_until >= (diff.divergence.operation.step if diff.divergence else math.inf):
            yield f"up to step {min(found.inside_until, diff.a.steps):,} it is rounding"
        if found.outside:
            yield _excess(found.outside)
        yield f"DIFFERENT: {found.reason}"


def _excess(excess: Excess) -> str:
    step, kind, name, factor, module = excess
    what = "the loss" if kind == LOSS else f"the {kind} of {name or 'the model'}"
    size = (
        f"{factor:,.0f} times its envelope away" if factor < math.inf else "not finite in one run"
    )
    first = f"; the first module outside is {module}" if module else ""
    return f"at step {step:,}, {what} is {size}{first}"


def _excess_json(excess: Excess) -> dict[str, Any]:
    step, kind, name, factor, module = excess
    parameter = name if kind in (INITIAL, GRADIENT, WEIGHT) else None
    where = {"step": step, "module": module, "parameter": parameter}
    return where | {"kind": kind, "name": name, "factor": _finite(factor)}


def _operation_json(operation: Operation) -> dict[str, Any]:
    site = operation.site
    place = {"step": operation.step, "phase": site.phase, "module": site.module}
    return place | {"operation": site.operation, "line": site.line or None}


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
