"""A confirmed model in words, as data, as a drawing in text, and as DOT."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import Any

from exactgrad.io.files import Output
from exactgrad.io.text import table
from exactgrad.reveal.blackbox import BlackBox
from exactgrad.reveal.blocks import Blocks
from exactgrad.reveal.inference import TRIALS, Confirmed, Finding, Unconfirmed
from exactgrad.reveal.model import (
    DOUBLE,
    EXACT,
    SINGLE,
    Model,
    first_terms,
    term_counts,
    width_name,
)
from exactgrad.softfloat.formats import NARROW_FORMATS

_FUSED, _WIDENED, _STARTS_LANE = "fused", "not rounded", "starts a fused chain"

MAX_LINES, _RUNS_ON_A_LINE = 120, 4
_TO_ASCII = str.maketrans({"├": "|", "└": "`", "│": "|", "─": "-", "…": "..."})


_CONFIRMED = f"this model gives the same bits on all {TRIALS} random inputs"


def report_lines(found: Confirmed | Blocks, ascii_only: bool) -> list[str]:
    if isinstance(found, Blocks):
        return table(_blocks_summary(found).items())
    facts = summary(found.model)
    facts["confirmed"] = _CONFIRMED
    facts["our order"] = _orders(found)
    return [*draw(found.model, ascii_only), "", *table(facts.items())]


def report_json(target: str, box: BlackBox, found: Finding) -> dict[str, Any]:
    report = {"function": target, "kind": box.kind, "terms": box.n, "calls": box.calls}
    if isinstance(found, Unconfirmed):
        return {"status": "unconfirmed", **report, "reason": found.reason}
    data = _blocks_data(found) if isinstance(found, Blocks) else as_data(found.model)
    report |= {"trials": TRIALS, "orders": found.orders, **data}
    return {"status": "confirmed", **report}


def _blocks_data(found: Blocks) -> dict[str, Any]:
    core = found.core
    named = (name for name, fmt in NARROW_FORMATS.items() if fmt is core.operands)
    chips = [*dict.fromkeys(match.chip for match in found.chips)]
    return {
        "factors": next(named, width_name(core.operands.precision)),
        "result": width_name(found.result_bits),
        "block_length": core.length if found.fills_block else None,
        "widened": core.is_widened,
        "kept_bits": core.fraction_bits,
        "term_roundings": found.term_roundings,
        "sum_roundings": [{"bits": bits, "rounding": mode} for bits, mode in found.sum_roundings],
        "chips": chips if found.fills_block else None,
    }


def _blocks_summary(found: Blocks) -> dict[str, str]:
    data, core = _blocks_data(found), found.core
    blocks = f"{core.length} products and the total so far, in one step"
    chips = ", ".join(data["chips"] or []) or "none gives these bits"
    if core.is_widened:
        blocks = "of 32 products, first 0, 1, 4, 5, 8 and so on, then the rest; the total last"
    elif not found.fills_block:
        blocks = f"all {core.length} products in one step; a larger -n finds the length"
        chips = "not determined without the length"
    sums = " or ".join(f"{mode} to {bits} significant bits" for bits, mode in found.sum_roundings)
    if len(found.sum_roundings) > 2:
        sums = "not determined by these inputs"
    orders = ", ".join(found.orders)
    if orders and found.result_bits < found.sum_roundings[0][0]:
        orders += f", once the result is rounded to {data['result']}"
    return {
        "blocks": blocks,
        "factors": data["factors"],
        "kept bits": f"{core.fraction_bits} below a block's largest exponent",
        "each term": " or ".join(found.term_roundings).replace("_", " "),
        "each sum": sums.replace("_", " "),
        "result": data["result"],
        "confirmed": _CONFIRMED,
        "chips": chips,
        "our order": orders or "none gives these bits",
    }


def summary(model: Model) -> dict[str, str]:
    kinds = _term_kinds(model)
    lines = {}
    if model.factor_width is None:
        lines["terms"] = _breakdown(Counter(kinds), "terms")
    else:
        lines["factors"] = width_name(model.factor_width)
        lines["products"] = _breakdown(Counter(map(_product_words, kinds)), "products")
    lines["accumulator"] = _breakdown(accumulators(model), "additions")
    if model.is_exact and model.exact_width == DOUBLE:
        lines["accumulator"] = "exact, then rounded to binary64"
    lines["result"] = width_name(model.widths[-1])
    return lines


def as_data(model: Model) -> dict[str, Any]:
    kinds = _term_kinds(model)
    nodes = enumerate(model.additions, model.n)
    return {
        "accumulators": ["exact"] if model.is_exact else list(accumulators(model)),
        "result": width_name(model.widths[-1]),
        "factors": model.factor_width and width_name(model.factor_width),
        "fused": [term for term, kind in enumerate(kinds) if kind == _FUSED],
        "term_bits": _bits(model.widths[: model.n]),
        "additions": [
            {
                "node": node,
                "operands": sorted(operands),
                "bits": _bits([model.accumulator(node), model.widths[node]]),
            }
            for node, operands in nodes
        ],
    }


def draw(model: Model, ascii_only: bool = False) -> list[str]:
    lines = list(islice(_Drawing(model).lines(), MAX_LINES + 1))
    if len(lines) > MAX_LINES:
        lines[-2:] = ["… and more; --dot and --json give it all"]
    return [line.translate(_TO_ASCII) for line in lines] if ascii_only else lines


DOT = Output("tree from `reveal`", rb"digraph sum \{")


def as_dot(model: Model) -> str:
    drawing = _Drawing(model)
    lines = ["digraph sum {", "  rankdir=BT;", "  node [shape=box];"]
    for term in range(model.n):
        lines.append(f'  n{term} [label="{drawing.letter}{term}{drawing.notes[term]}"];')
    for node, operands in enumerate(model.additions, model.n):
        lines.append(f'  n{node} [label="+{drawing.notes[node]}", shape=ellipse];')
        lines += [f"  n{operand} -> n{node};" for operand in sorted(operands)]
    return "\n".join([*lines, "}", ""])


def accumulators(model: Model) -> Counter[str]:
    nodes = range(model.n, model.root + 1)
    return Counter(width_name(model.accumulator(node)) for node in nodes)


def _term_kinds(model: Model) -> list[str]:
    """What happens to each term, or product, before it is added."""
    kinds = [width_name(width) for width in model.widths[: model.n]]
    for node, operands in enumerate(model.additions, model.n):
        for term in operands:
            if term < model.n and model.widths[term] == EXACT:
                # Where a product fits the accumulator, fusing it changes no bit.
                fits = 2 * (model.factor_width or SINGLE) <= model.accumulator(node)
                kinds[term] = _WIDENED if fits else _FUSED
        if len(operands) == 2 and max(operands) < model.n:
            for term, other in (operands, operands[::-1]):
                if kinds[other] == _FUSED and kinds[term] != _FUSED:
                    kinds[term] = _STARTS_LANE
    return kinds


def _bits(widths: Iterable[int]) -> list[int | None]:
    return [None if width == EXACT else width for width in widths]


def _product_words(kind: str) -> str:
    if kind in (_FUSED, _STARTS_LANE):
        return "fused multiply-add"
    return kind if kind == _WIDENED else f"rounded to {kind}"


def _breakdown(counts: Counter[str], things: str) -> str:
    if len(counts) == 1:
        return next(iter(counts))
    (name, count), *others = counts.most_common()
    return ", ".join([f"{name} for {count:,} {things}", *(f"{k} for {v:,}" for k, v in others)])


class _Drawing:
    def __init__(self, model: Model) -> None:
        self.model, self.letter = model, "p" if model.factor_width else "x"
        self.first = first_terms(model.n, model.additions)
        self.sizes = term_counts(model.n, model.additions)
        kinds = _term_kinds(model)
        plain = kinds[:1] if len(set(kinds)) == 1 else (width_name(SINGLE), _STARTS_LANE)
        self.notes = ["" if kind in plain else f" [{kind}]" for kind in kinds]
        is_mixed = len(accumulators(model)) > 1
        # Equal for subtrees that differ only by a shift of all indices.
        self.shapes: list[object] = list(self.notes)
        known: dict[object, int] = {}
        for node, operands in enumerate(model.additions, model.n):
            self.notes.append(self._note(node, is_mixed))
            parts = frozenset((self.first[x] - self.first[node], self.shapes[x]) for x in operands)
            self.shapes.append(known.setdefault((parts, self.notes[node]), len(known)))

    def _note(self, node: int, is_mixed: bool) -> str:
        accumulator, width = self.model.accumulator(node), self.model.widths[node]
        if self.model.is_exact:
            return f" [exact, then to {width_name(width)}]"
        if accumulator != width:
            return f" [in {width_name(accumulator)}, then to {width_name(width)}]"
        return f" [in {width_name(width)}]" if is_mixed and width != SINGLE else ""

    def lines(self) -> Iterator[str]:
        pending: list[tuple[int | str, str, str]] = [(self.model.root, "", "")]
        while pending:
            item, lead, indent = pending.pop()
            if isinstance(item, str):
                yield lead + item
                continue
            chain = self._chain(item)
            rows = list(self._rows(chain))
            if len(rows) == 1:
                yield f"{lead}{rows[0]}{self.notes[item]}"
                continue
            yield f"{lead}sum of {self.sizes[item]:,}{self.notes[item]}"
            pending.append((rows.pop(), indent + "└─ ", indent + "   "))
            pending += [(row, indent + "├─ ", indent + "│  ") for row in reversed(rows)]

    def _chain(self, node: int) -> list[int]:
        """Operands that are added one by one, in that order."""
        if self.model.is_exact:
            return list(range(self.model.n))
        width, chain = self.model.accumulator(node), []
        while True:
            node, other = self._larger_first(node)
            chain.append(other)
            if node < self.model.n or not self._goes_on(node, other, width):
                break
        if min(node, other) >= self.model.n:  # the first two may swap: a + b is b + a
            node, chain[-1] = sorted((node, other), key=self.first.__getitem__)
        return [node, *reversed(chain)]

    def _larger_first(self, node: int) -> list[int]:
        def rank(x: int) -> tuple[int, bool, int]:
            return -self.sizes[x], _FUSED in self.notes[x], self.first[x]

        return sorted(self.model.operands(node), key=rank)

    def _goes_on(self, node: int, other: int, width: int) -> bool:
        """Either answer draws the same tree; this one keeps lanes and halves whole."""
        if not self.model.widths[node] == self.model.accumulator(node) == width:
            return False
        ends_in_term = self._larger_first(node)[1] < self.model.n
        is_longer = 2 * self.sizes[node] > 3 * self.sizes[other]
        return other < self.model.n or (is_longer and not ends_in_term)

    def _rows(self, chain: list[int]) -> Iterator[int | str]:
        """Text, or a node to draw in that place."""
        for are_terms, group in groupby(chain, lambda node: node < self.model.n):
            runs = list(self._runs(list(group)))
            if are_terms:
                texts = [self._terms(run) for run in runs]
                # Further down a chain, a + would read as a subtotal.
                for at in range(0, len(texts), _RUNS_ON_A_LINE):
                    text = ", ".join(texts[at : at + _RUNS_ON_A_LINE])
                    opens = at == 0 and runs[0][0] == chain[0]
                    yield text.replace(", ", " + ") if opens else f"then {text}"
                continue
            for head, *copies in runs:
                yield head
                if copies:
                    shifts = _elided([f"{self.first[x] - self.first[head]:+}" for x in copies])
                    count = f"{len(copies)} more" if copies[1:] else "one more"
                    yield f"{count} like it, at indices {shifts}"

    def _runs(self, nodes: Sequence[int]) -> Iterator[list[int]]:
        """Of one shape, and evenly spaced."""
        first, run = self.first, [nodes[0]]
        for node in nodes[1:]:
            in_step = len(run) < 2 or first[node] - first[run[-1]] == first[run[1]] - first[run[0]]
            if not (in_step and self.shapes[node] == self.shapes[run[0]]):
                yield run
                run = []
            run.append(node)
        yield run

    def _terms(self, run: list[int]) -> str:
        return _elided([f"{self.letter}{term}{self.notes[term]}" for term in run])


def _elided(items: list[str]) -> str:
    return ", ".join(items if len(items) <= 4 else [*items[:2], "…", items[-1]])


def _orders(found: Confirmed) -> str:
    if not found.orders:
        return "none gives these bits"
    text = ", ".join(found.orders) + (" (alike at this length)" if found.orders[1:] else "")
    is_wider = found.model.widths[-1] > SINGLE
    return f"{text}, once the result is rounded to binary32" if is_wider else text
