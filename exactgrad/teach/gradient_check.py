"""`gradcheck`: a gradient against numerical differentiation, and the check of the tape's own."""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from math import inf, isfinite
from random import Random
from typing import Any

import numpy as np

from exactgrad.backends.arrays import Floats, Shape, canonical_bits
from exactgrad.backends.precise import MAX_WORK, PreciseKernels
from exactgrad.backends.precise.reals import TWO, ZERO, Real, from_bits, mp, ulp
from exactgrad.backends.selection import current_backend
from exactgrad.errors import ArgumentError, ArgumentTypeError
from exactgrad.tape import Node
from exactgrad.teach.array_check import check_arrays, check_autograd
from exactgrad.teach.array_functions import is_pytorch, is_type_error, quietly, shapes_in
from exactgrad.teach.claims import with_autograd, with_gradient
from exactgrad.teach.mistakes import Evidence, Mistake, mistake_in
from exactgrad.teach.slopes import STEP, Function, Point, Slopes, agree, all_agree, seeds_for
from exactgrad.teach.user_functions import (
    MAX_ELEMENTS,
    MAX_REACH,
    in_binary32,
    one_tensor,
    parameter_names,
)
from exactgrad.teach.verdicts import (
    UNSHARED_TIE,
    Element,
    GradCheck,
    Verdict,
    holds_own_gradient,
    several_outputs,
    ties_in,
    with_doubt,
    worst_of,
)
from exactgrad.tensors import Tensor, node_of

# Far enough to break every tie by more than a step, and too near to meet another kink.
_ASIDE = TWO**-200
_STEEP = TWO**128
_BINARY32_ROUNDING = TWO**-24
_NUDGED_RUNS = 4
# Inputs are nudged by too little to meet a kink, and the effect is scaled up to a few roundings.
_INPUT_NUDGE, _INPUT_ROUNDING = TWO**-60, TWO**-22
_MAX_JACOBIAN = 1 << 18


def gradcheck(
    f: Callable[..., Any],
    *inputs: Any,
    gradient: Callable[..., Any] | None = None,
    progress: Callable[[int], None] | None = None,
) -> GradCheck:
    """Is the gradient of `f(*inputs)` its derivative? If not, what kind of mistake is it?

    The gradient is the tape's, PyTorch's if `f` computes with PyTorch, or `gradient(*inputs)`,
    which may take the output's gradient last, and returns a gradient or None for each input.
    Without `gradient`, if some inputs require a gradient then only those are checked, and the
    others reach `f` unchanged. `progress` gets the number of elements done.
    """
    if inspect.isclass(owner := inspect.unwrap(f)) and hasattr(owner, "apply"):
        f = owner.apply  # a torch.autograd.Function
    with quietly():
        if gradient is not None:
            return in_binary32(lambda: check_arrays(with_gradient(f, gradient, inputs), progress))
        if in_binary32(lambda: _needs_pytorch(f, inputs)):
            return check_autograd(*with_autograd(f, inputs), progress)
    return _check_the_tape(f, inputs, progress)


def _needs_pytorch(f: Callable[..., Any], inputs: tuple[Any, ...]) -> bool:
    """Given our tensors, a `torch.autograd.Function` would run, but never its `backward`."""
    if "torch" not in sys.modules:
        return False
    on_the_tape = _failure_of(lambda: one_tensor(_function_of(f, inputs)[0].call()))
    if in_pytorch := _failure_of(lambda: with_autograd(f, inputs)):
        # If it runs in neither, an error about a tensor's type is the less telling one.
        is_meant = any(map(is_pytorch, inputs)) or not is_type_error(in_pytorch)
        return on_the_tape is not None and is_type_error(on_the_tape) and is_meant
    claim, autograd = with_autograd(f, inputs)
    is_meant = on_the_tape is not None or any(map(is_pytorch, inputs))
    return is_meant or autograd.has_own_backward(claim.arguments)


def _failure_of(task: Callable[[], object]) -> Exception | None:
    try:
        task()
    except Exception as error:
        return error
    return None


def _check_the_tape(
    f: Callable[..., Any], inputs: tuple[Any, ...], progress: Callable[[int], None] | None
) -> GradCheck:
    function, names = _function_of(f, inputs)
    outputs = in_binary32(lambda: _output_shapes(function))
    if holds_own_gradient(outputs, [variable.shape for variable in function.variables]):
        return GradCheck("inconclusive", (), tuple(several_outputs(len(outputs))))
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
    ties = [tie for tie in ties_in(elements) if not _is_shared_out(point, tie)]
    elements = with_doubt(elements, ties)
    verdicts = {element.verdict for element in elements}
    if point.journal.roundings:
        verdicts.add("jump")
    notes = (*several_outputs(len(outputs)), *_notes(checker, elements, leaks))
    notes += (UNSHARED_TIE,) * bool(ties)
    mistakes = () if leaks else tuple(_mistakes(point, elements))
    return GradCheck(worst_of(verdicts), tuple(elements), notes, mistakes)


class _RuleChecker:
    """Whether the backward rules give the derivative along one variable, and if not, why not."""

    def __init__(self, point: Point) -> None:
        self.point = point
        self.has_rounded_constants = self.has_rounded_inputs = self.has_cancelled_kinks = False
        self._nudged_points: dict[Point, tuple[list[Point], list[Point]]] = {}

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
            if is_finite and self._is_due_to_rounding(self.point, i, slopes):
                return "right"
            # Two kinks can cancel in the function and not on the tape: relu(x) − relu(−x).
            self.has_cancelled_kinks |= slopes.flips > 1
            return "wrong"
        if kind == "kink" and is_finite and slopes.flips == 1 and not _between(slopes, rules):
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
        return all_agree(slopes.middle, point.rules(i)) or self._is_due_to_rounding(
            point, i, slopes
        )

    def _is_due_to_rounding(self, point: Point, i: int, slopes: Slopes) -> bool:
        """0.7071068 stands for √½, and rounded labels do not sum to 1. Could that open this gap?"""
        gaps = _gaps(point, i, slopes)
        bounds = [ZERO for _ in gaps]

        def is_covered_with(nudged_points: list[Point], scale: Real) -> bool:
            for nudged in nudged_points:
                for k, gap in enumerate(_gaps(nudged, i, nudged.slopes(i))):
                    bounds[k] += scale * abs(gap - gaps[k])
            return all(
                abs(gap) <= bound or agree(slope, slope + gap)
                for gap, bound, slope in zip(gaps, bounds, slopes.middle, strict=True)
            )

        constants, inputs = self._nudged(point)
        if is_covered_with(constants, 1):
            self.has_rounded_constants = True
        elif is_covered_with(inputs, _INPUT_ROUNDING / _INPUT_NUDGE):
            self.has_rounded_inputs = True
        else:
            return False
        return True

    def _nudged(self, point: Point) -> tuple[list[Point], list[Point]]:
        """The point with some of its constants changed a little, and with some of its inputs."""

        def nudges(numbers: list[Real], size: Real, runs: int) -> list[dict[Real, Real]]:
            groups = [numbers[k::runs] for k in range(runs)]
            return [{c: c * (1 + size) for c in group} for group in groups if group]

        if point not in self._nudged_points:
            constants = nudges(sorted(point.swept[1].constants), _BINARY32_ROUNDING, _NUDGED_RUNS)
            inputs = nudges(point.rounded_inputs(), _INPUT_NUDGE, 2)
            self._nudged_points[point] = (
                [point.nudged(constants=nudge) for nudge in constants],
                [point.nudged(inputs=nudge) for nudge in inputs],
            )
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


def _output_shapes(function: Function) -> list[Shape]:
    try:
        return shapes_in(function.call())
    except Exception as error:
        if is_type_error(error) and "ufunc" in str(error):
            raise ArgumentTypeError(
                "numpy is not on the tape: pass your gradient's function as gradient= (--gradient)"
            ) from error
        raise


def _on_the_tape(function: Function, x: Floats) -> tuple[list[Floats], list[Real]]:
    point = current_backend().kernels.adopt(x)
    y = canonical_bits(function.run(point)[0])
    if not np.array_equal(y, canonical_bits(function.run(point)[0])):
        raise ArgumentError("the function gives another result each time: fix its random numbers")
    if not 0 < y.size <= MAX_WORK // 100:
        raise ArgumentError(f"gradcheck takes 1 to {MAX_WORK // 100:,} outputs, not {y.size:,}")
    seeds = seeds_for(y.shape)
    gradient = canonical_bits(function.run(point, seeds[:1])[1][0])
    return seeds, [from_bits(bits) for bits in gradient.tolist()]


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


def _mistakes(point: Point, elements: list[Element]) -> Iterator[Mistake]:
    shapes, start = [variable.shape for variable in point.function.variables], 0
    seeds = np.array(point.seeds, np.float64).reshape(len(point.seeds), -1)
    for variable in point.function.variables:
        span = range(start, start := start + variable.numel())
        verdicts = {elements[i].verdict for i in span}
        if "wrong" not in verdicts or len(span) * point.value.size > _MAX_JACOBIAN:
            continue
        jacobian = np.array([point.column(i) for i in span])
        claimed = np.array([point.rules(i) for i in span], np.float64).T
        with quietly():
            terms = seeds[:, None] * jacobian
            arrays = (claimed, terms.sum(-1), 2.0**-40 * abs(terms).sum(-1))
        claimed, true, error = (a.reshape(len(seeds), *variable.shape) for a in arrays)
        name = elements[span[0]].input
        evidence = Evidence(name, variable.shape, seeds, claimed, true, error, jacobian)
        if mistake := mistake_in(evidence, [*shapes, point.value.shape]):
            yield mistake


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
    if checker.has_rounded_inputs:
        yield "the inputs' own rounding explains the gap, as when rounded labels do not sum to 1"
    if checker.has_cancelled_kinks:
        yield "kinks cancel here: there is one slope, but the rules' choices do not add up to it"
    if point.journal.reach > MAX_REACH:
        yield f"a value on the way is past 2^{MAX_REACH}, which may drown a numerical derivative"
    if any(not isfinite(element.rule) for element in elements):
        yield "the rules meet 0 / 0, 0 * inf or a NaN, perhaps in a branch that is not taken"
    elif any(not isfinite(element.tape) for element in elements):
        yield "binary32 overflows or underflows on the way, so the tape's gradient is not finite"
    if wrong and all(e.ulp is not None and e.rule == e.right for e in wrong):
        yield "a rule fails only for another incoming gradient g than the one shown"
    elif wrong and not checker.has_cancelled_kinks and all(e.rule == 0 for e in wrong):
        yield "no gradient arrives: does a rule skip an operand, or detach() or no_grad cut it off?"
        yield "a rule passes its gradient to dx.add(...); what it returns is ignored"


def _is_shared_out(point: Point, tie: list[int]) -> bool:
    """Equal maxima rise as one, with one slope. Do their gradients add up to that?"""
    slopes = point.slopes(tie)
    totals = [mp.fsum(rules) for rules in zip(*map(point.rules, tie), strict=True)]
    return not all_agree(slopes.left, slopes.right) or _between(slopes, totals)


def _gaps(point: Point, i: int, slopes: Slopes) -> list[Real]:
    return [rule - slope for rule, slope in zip(point.rules(i), slopes.middle, strict=True)]


def _between(slopes: Slopes, rules: Sequence[Real]) -> bool:
    """To within binary32's rounding, for the sake of constants."""
    return all(
        min(a, b) - slack <= rule <= max(a, b) + slack or agree(a, rule)
        for a, b, rule in zip(slopes.left, slopes.right, rules, strict=True)
        for slack in [_BINARY32_ROUNDING * (abs(a) + abs(b))]
    )
