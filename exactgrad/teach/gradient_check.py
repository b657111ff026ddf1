"""`gradcheck`: the tape against numerical differentiation at high precision."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf, isfinite, isnan, prod
from random import Random
from typing import Any, Literal, TypeAlias

import numpy as np

from exactgrad import softfloat as sf
from exactgrad.backends.arrays import Floats, Shape, canonical_bits, round_to_binary32
from exactgrad.backends.precise import MAX_WORK, PreciseKernels
from exactgrad.backends.precise.reals import TWO, ZERO, Real, from_bits, mp, ulp
from exactgrad.backends.selection import current_backend
from exactgrad.errors import ArgumentError
from exactgrad.tape import Node
from exactgrad.teach.slopes import STEP, Function, Point, Slopes, agree, all_agree
from exactgrad.teach.user_functions import MAX_ELEMENTS, MAX_REACH, in_binary32, parameter_names
from exactgrad.tensors import Tensor, node_of

Verdict: TypeAlias = Literal["right", "kink", "jump", "undefined", "wrong"]

# From best to worst.
_HEADLINES: dict[Verdict, str] = {
    "right": "RIGHT: the backward rules give the derivative",
    "kink": "RIGHT, AT A KINK: the backward rules give the derivative on either side",
    "jump": "RIGHT, AT A JUMP: no backward rule is at fault, but the function is not continuous",
    "undefined": "UNDEFINED: there is no gradient to check at this point",
    "wrong": "WRONG: the backward rules do not give the derivative",
}
_SHOWN = 6
_COUNTLESS_ULP = 10**12

# Far enough to break every tie by more than a step, and too near to meet another kink.
_ASIDE = TWO**-200
_STEEP = TWO**128
_BINARY32_ROUNDING = TWO**-24
_NUDGED_RUNS = 4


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

    @property
    def name(self) -> str:
        return f"{self.input}{list(self.index) if self.index else ''}"

    def __str__(self) -> str:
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
        left, right = (
            "undefined" if isnan(x) else "infinite" if abs(x) > 1e45 else f"{x:.10g}"
            for x in (self.left, self.right)
        )
        slopes = f"the slope is {left} on the left and {right} on the right"
        return f"{start}: {slopes}; the tape gives {tape}"


@dataclass(frozen=True, repr=False)
class GradCheck:
    """True unless a rule is wrong or there is no gradient to check."""

    verdict: Verdict
    elements: tuple[Element, ...]
    notes: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return self.verdict not in ("wrong", "undefined")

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

    def __repr__(self) -> str:
        lines = []
        for verdict in ("wrong", "undefined", "jump", "kink"):
            if found := [element for element in self.elements if element.verdict == verdict]:
                lines.append(f"{verdict} at {len(found):,} of {len(self.elements):,} elements")
                lines += [f"  {element}" for element in found[:_SHOWN]]
                lines += [f"  and {len(found) - _SHOWN:,} more"] * (len(found) > _SHOWN)
        if self.worst is not None and self.max_ulp is not None:
            cause = "" if self.verdict == "wrong" or not self.max_ulp else ", from rounding alone"
            lines.append(f"the tape's largest error is {in_ulp(self.max_ulp)}{cause}")
            lines += [f"  {self.worst}"] * (self.worst.verdict != "wrong")
        return "\n  ".join([_HEADLINES[self.verdict], *lines, *self.notes])


def gradcheck(
    f: Callable[..., Any], *inputs: Any, progress: Callable[[int], None] | None = None
) -> GradCheck:
    """Is the tape's gradient of `f(*inputs)` its derivative, and how many ULP does rounding cost?

    If some inputs require a gradient, only those are checked, and the others reach `f` unchanged.
    Otherwise each becomes a tensor and is checked. `progress` gets the number of elements done.
    """
    function, names = _function_of(f, inputs)
    x = np.concatenate([variable.numpy().ravel() for variable in function.variables])
    seeds, tape = in_binary32(lambda: _on_the_tape(function, x))
    point = Point(function, PreciseKernels().adopt(x).values, seeds)
    if 2 * x.size * point.journal.work > MAX_WORK:
        raise ArgumentError(
            f"two runs of {point.journal.work:,} operations for each of {x.size:,} elements are "
            f"past the limit of {MAX_WORK:,}: check a smaller case"
        )
    if reason := _why_undefined(point):
        return GradCheck("undefined", (), (reason,))
    checker, leaks = _RuleChecker(point), False
    elements: list[Element] = []
    places = zip(names, function.variables, strict=True)
    for i, (name, index) in enumerate((n, k) for n, v in places for k in np.ndindex(v.shape)):
        slopes = point.slopes(i)
        verdict, leaks = checker.verdict(i, slopes), leaks or slopes.leaks
        is_smooth = verdict in ("right", "wrong") and all_agree(slopes.left, slopes.right)
        rule, left, right = (_tidy(s[0]) for s in (point.rules(i), slopes.left, slopes.right))
        error = _error(tape[i], right) if is_smooth and not slopes.leaks else None
        if slopes.leaks:
            left = right = mp.nan
        found = (float(tape[i]), float(rule), float(left), float(right))
        elements.append(Element(name, index, float(point.x[i]), verdict, *found, error))
        if progress is not None:
            progress(i + 1)
    verdicts = {element.verdict for element in elements}
    if point.journal.roundings:
        verdicts.add("jump")
    notes = tuple(_notes(checker, elements, leaks))
    return GradCheck(max(verdicts, key=list(_HEADLINES).index), tuple(elements), notes)


class _RuleChecker:
    """Whether the backward rules give the derivative along one variable, and if not, why not."""

    def __init__(self, point: Point) -> None:
        self.point = point
        self.has_rounded_constants = False
        self._nudged_points: dict[Point, list[Point]] = {}

    def verdict(self, i: int, slopes: Slopes) -> Verdict:
        if slopes.leaks:
            return "wrong"
        rules, kind = self.point.rules(i), self._kind(i, slopes)
        if kind == "undefined" or (kind == "right" and all_agree(slopes.middle, rules)):
            return kind
        if self.point.journal.reach > MAX_REACH:
            return "undefined"
        is_finite = all(map(mp.isfinite, rules))
        if kind == "right":
            if self._is_due_to_constants(self.point, i, slopes):
                return "right"
            # Two kinks can cancel in the function and not on the tape: relu(x) − relu(−x).
            if is_finite and slopes.flips < 2:
                return "wrong"
            kind = "kink"
        elif kind == "kink" and is_finite and slopes.flips == 1 and not _between(slopes, rules):
            return "wrong"
        if not all(self._is_right_at(point, i) for point in self._beside):
            return "wrong"
        return kind if is_finite else "undefined"

    def _kind(self, i: int, slopes: Slopes) -> Verdict:
        """What the function is like, whatever its rules say."""
        both = [*slopes.left, *slopes.right]
        if not all(map(mp.isfinite, both)):
            return "undefined"
        if max(map(abs, both)) > _STEEP:
            halved = self.point.slopes(i, STEP / 2)
            pairs = zip(both, [*halved.left, *halved.right], strict=True)
            if unsettled := [(a, b) for a, b in pairs if not agree(a, b)]:
                return "jump" if all(agree(2 * a, b) for a, b in unsettled) else "undefined"
        return "right" if all_agree(slopes.left, slopes.right) else "kink"

    @cached_property
    def _beside(self) -> list[Point]:
        """A point on either side, at which nothing is tied."""
        here, random = self.point, Random(0)
        sizes = [_ASIDE * random.choice((-1, 1)) * (1 + random.random()) for _ in here.x]
        shift = np.array(sizes, dtype=object)
        points = [
            Point(here.function, x, here.seeds, anchor=here.anchor)
            for x in (here.x - shift, here.x + shift)
            if Point(here.function, x, ()).value.shape == here.value.shape
        ]
        return [point for point in points if all(map(mp.isfinite, point.value.flat))]

    def _is_right_at(self, point: Point, i: int) -> bool:
        slopes = point.slopes(i)
        if not all_agree(slopes.left, slopes.right):
            return True
        return all_agree(slopes.middle, point.rules(i)) or self._is_due_to_constants(
            point, i, slopes
        )

    def _is_due_to_constants(self, point: Point, i: int, slopes: Slopes) -> bool:
        """0.7071068 stands for √½. Could rounding such numbers to binary32 open this gap?"""
        gaps = _gaps(point, i, slopes)
        bounds = [ZERO for _ in gaps]
        for nudged in self._nudged(point):
            moved = zip(bounds, gaps, _gaps(nudged, i, nudged.slopes(i)), strict=True)
            bounds = [bound + abs(new - old) for bound, old, new in moved]
        is_due = all(
            abs(gap) <= bound or agree(slope, slope + gap)
            for gap, bound, slope in zip(gaps, bounds, slopes.middle, strict=True)
        )
        self.has_rounded_constants |= is_due
        return is_due

    def _nudged(self, point: Point) -> list[Point]:
        if point not in self._nudged_points:
            constants = sorted(point.swept[1].constants)
            groups = [constants[k::_NUDGED_RUNS] for k in range(_NUDGED_RUNS)]
            nudges = [{c: c * (1 + _BINARY32_ROUNDING) for c in group} for group in groups if group]
            self._nudged_points[point] = [
                Point(point.function, point.x, point.seeds, nudge, point.anchor) for nudge in nudges
            ]
        return self._nudged_points[point]


def _function_of(f: Callable[..., Any], inputs: tuple[Any, ...]) -> tuple[Function, list[str]]:
    names, arguments = parameter_names(f, len(inputs)), list(inputs)
    places = [i for i, x in enumerate(inputs) if isinstance(x, Tensor) and x.requires_grad]
    places = places or list(range(len(inputs)))
    for i in places:
        x = inputs[i]
        if not isinstance(x, Tensor) or any(x is earlier for earlier in inputs[:i]):
            arguments[i] = Tensor(x)
        elif isinstance(node := node_of(x), Node) and x.is_leaf and node.label:
            names[i] = str(node.label) or names[i]
    variables = [arguments[i] for i in places]
    count = sum(variable.numel() for variable in variables)
    if not 0 < count <= MAX_ELEMENTS:
        raise ArgumentError(f"gradcheck takes 1 to {MAX_ELEMENTS:,} input elements, not {count:,}")
    return Function(lambda: f(*arguments), variables), [names[i] for i in places]


def _on_the_tape(function: Function, x: Floats) -> tuple[list[Floats], list[Real]]:
    point = current_backend().kernels.adopt(x)
    y = canonical_bits(function.run(point)[0])
    if not np.array_equal(y, canonical_bits(function.run(point)[0])):
        raise ArgumentError("the function gives another result each time: fix its random numbers")
    if not 0 < y.size <= MAX_WORK // 100:
        raise ArgumentError(f"gradcheck takes 1 to {MAX_WORK // 100:,} outputs, not {y.size:,}")
    seeds = _seeds(y.shape)
    gradient = canonical_bits(function.run(point, seeds[:1])[1][0])
    return seeds, [from_bits(bits) for bits in gradient.tolist()]


def _seeds(shape: Shape) -> list[Floats]:
    """The report is for the first. The second catches a rule that drops g, or its sign."""
    random, n = Random(1), prod(shape)
    first = [1.0] if n == 1 else [0.5 + random.random() for _ in range(n)]
    second = [(0.5 + random.random()) * (-1) ** (i + 1) for i in range(n)]
    return [round_to_binary32(weights).reshape(shape) for weights in (first, second)]


def _why_undefined(point: Point) -> str | None:
    for index in np.ndindex(point.value.shape):
        if not mp.isfinite(y := point.value[index]):
            name = f"output {list(index)}" if index else "the result"
            return f"{name} is {float(y)} even at high precision: the point is outside the domain"
    return None


def _tidy(slope: Real) -> Real:
    return ZERO if agree(slope, ZERO) else slope


def _error(tape: Real, exact: Real) -> float:
    if not mp.isfinite(tape):
        return inf
    return 0.0 if agree(exact, tape) else float(abs(tape - exact) / ulp(exact))


def _notes(checker: _RuleChecker, elements: list[Element], leaks: bool) -> Iterator[str]:
    point = checker.point
    wrong = [element for element in elements if element.verdict == "wrong"]
    if point.value.size > 1:
        yield f"the gradient is that of a fixed weighted sum of the {point.value.size:,} outputs"
    if point.journal.roundings:
        yield "round_to is flat between its jumps; it was checked as straight-through, with slope 1"
    if leaks:
        yield "the result depends on a value from item(), numpy() or tolist(), which leave the tape"
    if any(
        element.verdict == "right" and element.tape and not element.right for element in elements
    ):
        yield "where the derivative is 0, one ULP is 1.4e-45, so any residue counts as many"
    if checker.has_rounded_constants:
        yield "the rules are right to within the rounding of their constants to binary32"
    if point.journal.reach > MAX_REACH:
        yield f"a value on the way is past 2^{MAX_REACH}, which may drown a numerical derivative"
    if any(not isfinite(element.rule) for element in elements):
        yield "the rules meet 0 / 0, 0 * inf or a NaN, perhaps in a branch that is not taken"
    elif any(not isfinite(element.tape) for element in elements):
        yield "binary32 overflows or underflows on the way, so the tape's gradient is not finite"
    if wrong and all(e.ulp is not None and e.rule == e.right for e in wrong):
        yield "a rule fails only for another incoming gradient: does it multiply by g?"
    elif wrong and all(element.rule == 0 for element in wrong):
        yield "no gradient arrives: does a rule skip an operand, or detach() or no_grad cut it off?"
        yield "a rule passes its gradient to dx.add(...); what it returns is ignored"


def _gaps(point: Point, i: int, slopes: Slopes) -> list[Real]:
    return [rule - slope for rule, slope in zip(point.rules(i), slopes.middle, strict=True)]


def _between(slopes: Slopes, rules: Sequence[Real]) -> bool:
    """To within binary32's rounding, for the sake of constants."""
    return all(
        min(a, b) - slack <= rule <= max(a, b) + slack or agree(a, rule)
        for a, b, rule in zip(slopes.left, slopes.right, rules, strict=True)
        for slack in [_BINARY32_ROUNDING * (abs(a) + abs(b))]
    )
