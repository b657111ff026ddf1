"""The result of a gradient check, and its report."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import isnan, prod
from typing import Literal, TypeAlias

from exactgrad import softfloat as sf
from exactgrad.backends.arrays import Shape
from exactgrad.teach.mistakes import Mistake

Verdict: TypeAlias = Literal["right", "kink", "jump", "inconclusive", "undefined", "wrong"]

# From best to worst.
_HEADLINES: dict[Verdict, str] = {
    "right": "RIGHT: the backward rules give the derivative",
    "kink": "RIGHT, AT A KINK: the backward rules give the derivative on either side",
    "jump": "RIGHT, AT A JUMP: no backward rule is at fault, but the function is not continuous",
    "inconclusive": "CANNOT TELL: the check shows neither that the gradient is right nor wrong",
    "undefined": "UNDEFINED: there is no gradient to check at this point",
    "wrong": "WRONG: the backward rules do not give the derivative",
}
UNSHARED_TIE = (
    "tied elements have one slope when they move together, and their gradients do not add up to "
    "it: does each get all of g?"
)
_SHOWN = 6
_COUNTLESS_ULP = 10**12


def _decimal(x: float) -> str:
    return sf.to_decimal(sf.from_number(x))


def in_ulp(error: float) -> str:
    """Written out, as `identity`, `explain` and `diff` write their distances."""
    if error > _COUNTLESS_ULP:
        return f"over {_COUNTLESS_ULP:,} ULP"
    if 0 < error < 0.01:
        return "under 0.01 ULP"
    return f"{error:,.2f} ULP" if 0 < error < 1000 else f"{error:,.0f} ULP"


@dataclass(frozen=True)
class Element:
    """One element of one input."""

    input: str
    index: tuple[int, ...]
    value: float
    verdict: Verdict
    tape: float  # the gradient in binary32
    rule: float  # the same backward rules at high precision
    left: float  # the slope on either side, by differences
    right: float
    ulp: float | None  # the tape's error, where there is one slope
    error: float | None = None  # the estimated error of an extrapolated slope

    @property
    def name(self) -> str:
        return f"{self.input}{list(self.index) if self.index else ''}"

    def __str__(self) -> str:
        return self._on_the_tape() if self.error is None else self._extrapolated()

    def _extrapolated(self) -> str:
        start, given = f"{self.name} = {self.value:.8g}", f"the gradient given is {self.rule:.10g}"
        if self.verdict == "jump":
            return f"{start}: the function jumps; {given}"
        if self.left == self.right:
            return f"{start}: the derivative is {self.right:.10g} ± {self.error:.1g}, {given}"
        return f"{start}: {self._slopes()}; {given}"

    def _on_the_tape(self) -> str:
        start, tape = f"{self.name} = {_decimal(self.value)}", _decimal(self.tape)
        if self.ulp is not None:
            found = f"the derivative is {self.right:.10g}, the tape gives {tape}"
            is_wrong = self.verdict == "wrong" and self.right
            ratio = f" ({self.rule / self.right:.9g} times the derivative)" if is_wrong else ""
            return f"{start}: {found}{ratio}"
        if self.verdict == "wrong" and isnan(self.right):
            return f"{start}: the tape gives {tape}, and misses a part of the derivative"
        if self.verdict == "jump":
            return f"{start}: the function jumps; the tape gives {tape}"
        return f"{start}: {self._slopes()}; the tape gives {tape}"

    def _slopes(self) -> str:
        left, right = (
            "undefined" if isnan(x) else "infinite" if abs(x) > 1e45 else f"{x:.10g}"
            for x in (self.left, self.right)
        )
        return f"the slope is {left} on the left and {right} on the right"


@dataclass(frozen=True, repr=False)
class GradCheck:
    """True unless a rule is wrong, there is no gradient to check, or the check cannot tell."""

    verdict: Verdict
    elements: tuple[Element, ...]
    notes: tuple[str, ...]
    mistakes: tuple[Mistake, ...] = ()
    method: Literal["high precision", "extrapolation"] = "high precision"

    @property
    def ok(self) -> bool:
        return self.verdict in ("right", "kink", "jump")

    def __bool__(self) -> bool:
        return self.ok

    @property
    def worst(self) -> Element | None:
        """The element at which the tape is furthest from the derivative."""
        measured = (element for element in self.elements if element.ulp is not None)
        return max(measured, key=lambda element: element.ulp or 0, default=None)

    @property
    def max_ulp(self) -> float | None:
        return None if self.worst is None else self.worst.ulp

    def findings(self) -> list[str]:
        """The report's lines between its headline and its notes."""
        lines = [str(mistake) for mistake in self.mistakes]
        misshapen = {m.input for m in self.mistakes if m.text.startswith("has shape")}
        shown = [element for element in self.elements if element.input not in misshapen]
        for verdict in ("wrong", "undefined", "inconclusive", "jump", "kink"):
            if found := [element for element in shown if element.verdict == verdict]:
                lines.append(f"{verdict} at {len(found):,} of {len(self.elements):,} elements")
                lines += [f"  {element}" for element in found[:_SHOWN]]
                lines += [f"  and {len(found) - _SHOWN:,} more"] * (len(found) > _SHOWN)
        if self.worst is not None and self.max_ulp is not None:
            cause = "" if self.verdict == "wrong" or not self.max_ulp else ", from rounding alone"
            lines.append(f"the tape's largest error is {in_ulp(self.max_ulp)}{cause}")
            lines += [f"  {self.worst}"] * (self.worst.verdict != "wrong")
        return lines

    def __repr__(self) -> str:
        return "\n  ".join([_HEADLINES[self.verdict], *self.findings(), *self.notes])


def worst_of(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=list(_HEADLINES).index)


def holds_own_gradient(outputs: Sequence[Shape], inputs: Sequence[Shape]) -> bool:
    """Whether a result looks like `(loss, my_gradient)`, whose gradient nothing would check."""
    losses = [i for i, shape in enumerate(outputs) if prod(shape) == 1]
    sizes = {*map(prod, inputs)}  # not shapes: the gradient may be transposed or flat
    return any(prod(y) in sizes for loss in losses for i, y in enumerate(outputs) if i != loss)


def ties_in(elements: Sequence[Element]) -> list[list[int]]:
    """The places of elements that are at a kink and have one value."""
    places = defaultdict(list)
    for i, element in enumerate(elements):
        if element.verdict == "kink":
            places[element.value].append(i)
    return [tie for tie in places.values() if len(tie) > 1]


def with_doubt(elements: Sequence[Element], ties: Sequence[Sequence[int]]) -> list[Element]:
    doubted = set().union(*ties)
    return [
        replace(e, verdict="inconclusive") if i in doubted else e for i, e in enumerate(elements)
    ]


def several_outputs(count: int) -> Iterator[str]:
    if count > 1:
        yield (
            f"the function returned {'two' if count == 2 else count} outputs; a gradient of your "
            "own among them is not checked: pass its function as gradient= (--gradient)"
        )
