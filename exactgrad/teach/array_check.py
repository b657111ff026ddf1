"""Checks a gradient that is not on the tape: a function of the user's, or PyTorch's autograd."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from math import isfinite, nan
from random import Random
from typing import Any

import numpy as np

from exactgrad.backends.arrays import Shape
from exactgrad.backends.precise.arrays import each
from exactgrad.backends.precise.reals import TWO, mp
from exactgrad.errors import ArgumentError
from exactgrad.teach.array_functions import (
    Autograd,
    is_real,
)
from exactgrad.teach.claims import Claim
from exactgrad.teach.differences import (
    EPSILON,
    Column,
    Doubles,
    Estimate,
    column,
    epsilon_of,
    noise_of,
    treads_of,
)
from exactgrad.teach.mistakes import Evidence, Mistake, mistake_in
from exactgrad.teach.slopes import STEP, seeds_for
from exactgrad.teach.user_functions import MAX_ELEMENTS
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

MAX_JACOBIAN = 1 << 24
# "Right" needs proof that the gradient is nearer than this, so an error of 0.01 % never passes.
RESOLUTION = 0.9e-4
_BINARY32_DIGITS = 2.0**-22  # all that a constant or a label needs
_NOISY = 2.0**-32  # far above binary64's rounding, and below binary32's
_NEGLIGIBLE = 1e-9
_BESIDE, _BLURRED = 2.0**-10, 2.0**-7


class _Point:
    """The function and its claimed gradient at x, and how far rounding may have moved each."""

    def __init__(self, claim: Claim, x: Doubles) -> None:
        self.claim, self.x = claim, x
        value = claim.f(claim.at(x))
        self.shape: Shape = value.shape
        self.y = value.astype(np.float64).ravel()
        self._epsilon = float(np.finfo(value.dtype).eps) if value.dtype.kind == "f" else EPSILON
        seeds = seeds_for(self.shape) if claim.takes_g else [np.ones(self.shape)]
        self.gs = [np.array(seed, np.float64) for seed in seeds]
        self.seeds = np.array([g.ravel() for g in self.gs])
        self.has_rounded_numbers = self.was_precise = False

    def value(self, x: Doubles) -> Doubles:
        try:
            y: Doubles = self.claim.f(self.claim.at(x)).astype(np.float64).reshape(self.y.shape)
        except Exception:  # outside the domain, or a mask picks another number of elements
            return np.full(self.y.shape, nan)
        return y

    @cached_property
    def rules(self) -> Doubles:
        """[seed, variable]"""
        return np.array([self.claim.rule(self.x, g) for g in self.gs])

    @cached_property
    def noise(self) -> Doubles:
        epsilon = np.maximum(self._epsilon, epsilon_of(self.value, self.x))
        noise: Doubles = np.maximum(noise_of(self.value, self.x), epsilon * abs(self.y) / 2)
        return noise

    @cached_property
    def _treads(self) -> Doubles:
        """For each seed, how far a coarse rounding inside the function may move a coarse slope."""
        treads: Doubles = (abs(self.seeds) * treads_of(self.value, self.x)).sum(1) / _BLURRED
        return treads

    @cached_property
    def is_noisy(self) -> bool:
        return bool(self.noise.max() > _NOISY * abs(self.y).max())

    @cached_property
    def rule_noise(self) -> Doubles:
        """[seed, variable]. The seeds after the second are multiples of it."""
        rules = [partial(_rule_or_nan, self.claim, g=g) for g in self.gs[:2]]
        found = [2 * noise_of(rule, self.x) for rule in rules]
        return np.array(found + [found[1] * abs(g[0] / self.seeds[1, 0]) for g in self.seeds[2:]])

    @cached_property
    def sway(self) -> Doubles:
        """How far the rule moves with binary32's last digits of the inputs, checked or not."""
        random = Random(3)

        def nudged(arguments: Sequence[Any], sizes: Sequence[Any], times: int) -> Doubles:
            moved = [
                np.asarray(x - times * size * np.clip(x, -1, 1)) if is_real(x) else x
                for x, size in zip(arguments, sizes, strict=True)
            ]
            claim = replace(self.claim, arguments=moved)
            return np.array([_rule_or_nan(claim, claim.variables, g) for g in self.gs])

        arguments, moves = self.claim.at(self.x), []
        for _ in range(3):
            sizes = [
                np.reshape([random.uniform(0, _BINARY32_DIGITS) for _ in x.flat], x.shape)
                if is_real(x)
                else 0
                for x in arguments
            ]
            # Between two points beside this one, so that a broken tie does not count.
            moves.append(abs(nudged(arguments, sizes, 2) - nudged(arguments, sizes, 1)))
        sway: Doubles = np.nan_to_num(np.max(moves, axis=0), posinf=0)
        return sway

    def column(self, i: int) -> Column:
        return column(self.value, self.x, self.y, self.noise, i)

    def slope(self, found: Column) -> Estimate:
        """For each seed, the best of the three estimates."""
        estimates = np.array([side.weighted(self.seeds) for side in found[:3]])
        best = np.argmin(np.nan_to_num(estimates[:, 1], nan=np.inf), axis=0)
        return Estimate(*estimates[best, :, np.arange(len(best))].T)

    def verdict(self, i: int, found: Column) -> Verdict:
        left, right = found.left.weighted(self.seeds), found.right.weighted(self.seeds)
        if not np.isfinite([left, right]).all():
            return "undefined"
        if found.jumps:
            return "jump"
        rule = self.rules[:, i]
        if np.any(abs(left.value - right.value) > left.error + right.error):
            return self._at_a_kink(i, found)
        if not np.isfinite(rule).all():
            return "wrong"
        slope, error = self.slope(found)
        gap, noise = abs(rule - slope), self.rule_noise[:, i]
        if np.any(gap > error + noise):
            allowed = noise + self.sway[:, i] + _BINARY32_DIGITS * abs(slope)
            is_off = np.all(
                [abs(rule - s.value) > s.error + allowed for s in (left, right)], axis=0
            )
            if is_off.any():
                return "inconclusive" if self._is_blurred(i, found, is_off) else "wrong"
            if np.any(gap > error + allowed):
                return "inconclusive"
            self.has_rounded_numbers, noise = True, allowed
        # A seed's terms can cancel by chance, so it is enough that one of them resolves the slope.
        if np.any(gap + error < RESOLUTION * abs(slope)):
            return "right"
        # No error is 0.01 % of zero. It must be small outright, or beside the other slopes.
        largest = np.nanmax(abs(self.rules), axis=1)
        excess = error - _NEGLIGIBLE * abs(self.seeds).sum(1)
        if np.any(excess > 0) and (settled := self.precise_verdict(i)):
            return settled[0]
        is_sharp = np.all(excess <= RESOLUTION * largest)
        return "right" if is_sharp and np.all(abs(rule) <= noise) else "inconclusive"

    def _at_a_kink(self, i: int, found: Column) -> Verdict:
        if not np.isfinite(rule := self.rules[:, i]).all():
            return "undefined"
        terms = [self.seeds * side.value for side in (found.left, found.right)]
        error = (abs(self.seeds) * (found.left.error + found.right.error)).sum(1)
        slack = error + self.rule_noise[:, i] + _BINARY32_DIGITS * abs(rule)
        low, high = np.min(terms, axis=0).sum(1), np.max(terms, axis=0).sum(1)
        # Outside, the rule may be wrong, or several kinks may meet here.
        return "kink" if np.all((low - slack <= rule) & (rule <= high + slack)) else "inconclusive"

    def is_shared_out(self, tie: Sequence[int]) -> bool:
        """Equal maxima rise as one, with one slope. Do their gradients add up to that?"""
        is_tied = np.isin(np.arange(self.x.size), tie)
        along = column(
            lambda x: self.value(np.where(is_tied, x, self.x)),
            self.x[tie[:1]],
            self.y,
            self.noise,
            0,
        )
        if not np.all(
            abs(along.left.value - along.right.value) <= along.left.error + along.right.error
        ):
            return True
        slope, error = self.slope(along)
        slack = self.rule_noise[:, tie] + _BINARY32_DIGITS * abs(self.rules[:, tie])
        return bool(np.all(abs(self.rules[:, tie].sum(1) - slope) <= error + slack.sum(1)))

    def _is_blurred(self, i: int, found: Column, is_off: Any) -> bool:
        """Could rounding inside the function, and no mistake, have opened the gap?"""
        rule, slope = self.rules[:, i], self.slope(found).value
        coarse = found.coarse.weighted(self.seeds).value
        # Short steps fall on one tread of a staircase, where long ones see its slope.
        is_blurred = abs(coarse - rule) < abs(coarse - slope) / 4
        is_blurred |= abs(coarse - rule) < self._treads
        if self.is_noisy:  # the steps are long, and may have crossed a kink
            for step in (sign * _BLURRED / 4**k for k in range(4) for sign in (-1, 1)):
                x = self.x.copy()
                x[i] += step * max(abs(x[i]), 1)
                near = np.array([_rule_or_nan(self.claim, x, g)[i] for g in self.gs])
                is_blurred |= abs(rule - slope) < 2 * abs(near - rule)
        return found.is_tread or bool(is_blurred[is_off].all())

    @cached_property
    def _precise(self) -> tuple[Any, Any, Any, Any] | None:
        """The point, seeds, value and rules at high precision, if the code runs there."""
        x, seeds = each(mp.mpf, self.x), each(mp.mpf, self.seeds)
        try:
            y = self.claim.f(self.claim.at(x)).ravel()
            gs = [seed.reshape(self.shape) for seed in seeds]
            dtypes = {y.dtype, *(dx.dtype for dx in self.claim.gradients(x, gs[0]))}
            rules = np.array([self.claim.rule(x, g) for g in gs])
        except Exception:
            return None
        return (x, seeds, y, rules) if dtypes == {np.dtype(object)} and not self.is_noisy else None

    def precise_verdict(self, i: int) -> tuple[Verdict, Estimate] | None:
        """For a slope that is lost in binary64's rounding, such as a saturated softmax's."""
        if self._precise is None:
            return None
        x, seeds, y, rules = self._precise
        sides = []
        for step in (-STEP, STEP):
            moved = x.copy()
            moved[i] += step
            try:
                rise = self.claim.f(self.claim.at(moved)).ravel() - y
            except Exception:
                return None
            sides.append((seeds * rise).sum(1) / step)
        floor = TWO**-300 * abs(seeds).sum(1)
        if not np.all(abs(sides[0] - sides[1]) <= floor + TWO**-100 * abs(sides[1])):
            return None
        gap, slope = (
            abs(rules[:, i] - sides[1]),
            Estimate(sides[1].astype(float), 0 * self.seeds[:, 0]),
        )
        allowed = floor + _BINARY32_DIGITS * abs(sides[1])
        is_right = np.all(gap <= allowed)
        if not is_right and np.all(gap <= allowed + self.sway[:, i]):
            return None
        self.was_precise = True
        return "right" if is_right else "wrong", slope

    @cached_property
    def beside(self) -> list["_Point"]:
        """A point on either side, at which nothing is tied."""
        random = Random(0)
        sizes = np.array([random.choice((-1, 1)) * (1 + random.random()) for _ in self.x])
        shift = sizes * (8 * _BLURRED if self.is_noisy else _BESIDE)
        sides = (self.x - shift, self.x + shift)
        return [_Point(self.claim, x) for x in sides if np.isfinite(self.value(x)).all()]


def _rule_or_nan(claim: Claim, x: Doubles, g: Doubles) -> Any:
    try:
        return claim.rule(x, g)
    except Exception:  # outside the domain
        return np.full_like(x, nan)


def check_arrays(claim: Claim, progress: Callable[[int], None] | None) -> GradCheck:
    count = sum(claim.arguments[i].size for i in claim.places)
    if not 0 < count <= MAX_ELEMENTS:
        raise ArgumentError(f"gradcheck takes 1 to {MAX_ELEMENTS:,} input elements, not {count:,}")
    point = _Point(claim, claim.variables)
    if not 0 < count * point.y.size <= MAX_JACOBIAN:
        raise ArgumentError(f"a Jacobian has 1 to {MAX_JACOBIAN:,} elements: check a smaller case")
    if not np.isfinite(point.y).all():
        note = "the result is not finite: the point is outside the domain, or a value overflows"
        return GradCheck("undefined", (), (note,), method="extrapolation")
    _require_repeatable(point)
    elements: list[Element] = []
    mistakes: list[Mistake] = []
    notes = list(claim.notes)
    for place in claim.places:
        found, mistake = _check_input(point, place, progress)
        if not any(element.right for element in found) and _is_unused(point, place):
            found, mistake = [replace(e, verdict="inconclusive") for e in found], None
            notes.append(f"the function does not use its argument {claim.names[place]}")
        elements += found
        mistakes += [mistake] if mistake else []
    if ties := [tie for tie in ties_in(elements) if not point.is_shared_out(tie)]:
        elements = with_doubt(elements, ties)
        notes.append(UNSHARED_TIE)
    verdict = worst_of(element.verdict for element in elements)
    if verdict == "right" and _has_a_constant_sum(point, elements):
        notes.append("the outputs' sum never changes, so it tests nothing: take g last")
        return GradCheck("inconclusive", (), tuple(notes), method="extrapolation")
    notes += _notes(point, elements, verdict)
    return GradCheck(verdict, tuple(elements), tuple(notes), tuple(mistakes), "extrapolation")


def check_autograd(
    claim: Claim, autograd: Autograd, progress: Callable[[int], None] | None
) -> GradCheck:
    shapes = autograd.shapes(claim.arguments)
    notes = tuple(several_outputs(len(shapes)))
    if holds_own_gradient(shapes, [claim.arguments[i].shape for i in claim.places]):
        return GradCheck("inconclusive", (), notes, method="extrapolation")
    if autograd.has_other_leaves(claim.arguments):
        notes += ("not checked, as they are no arguments: the parameters that the function uses",)
    try:
        return check_arrays(replace(claim, notes=notes), progress)
    except RuntimeError as error:
        if "returned an invalid gradient" not in str(error):
            raise
        note = f"a gradient has the wrong shape: {error}"
        return GradCheck("wrong", (), (note,), method="extrapolation")


def _require_repeatable(point: _Point) -> None:
    """Many times, since a small dropout mask often comes up twice."""
    for _ in range(16):
        if not np.array_equal(point.value(point.x), point.y):
            raise ArgumentError(
                "the function gives another result each time: fix its random numbers"
            )
        if not np.array_equal(
            point.claim.rule(point.x, point.gs[0]), point.rules[0], equal_nan=True
        ):
            raise ArgumentError("the gradient is another each time: fix its random numbers")


def _has_a_constant_sum(point: _Point, elements: Sequence[Element]) -> bool:
    """As softmax has: without g, any multiple of its gradient would pass."""
    if point.claim.takes_g or any(abs(e.right) > (e.error or 0) for e in elements):
        return False
    return any(
        np.any(abs(y.value) > y.error)
        for y in (point.column(i).central for i in range(point.x.size))
    )


def _is_unused(point: _Point, place: int) -> bool:
    """As in `lambda w: model(x)`, where our copy of w never reaches the model."""
    arguments = point.claim.at(point.x)
    x = arguments[place]
    for other in (x + nan, x + 1e9, x - 1e9, np.zeros((0,) * 8)):
        arguments[place] = np.asarray(other)
        try:
            if not np.array_equal(point.claim.f(arguments).ravel(), point.y):
                return False
        except Exception:
            return False
    return True


def _check_input(
    point: _Point, place: int, progress: Callable[[int], None] | None
) -> tuple[list[Element], Mistake | None]:
    claim, elements, slopes, jacobian = point.claim, [], [], []
    name, shape, span = claim.names[place], claim.arguments[place].shape, claim.spans[place]
    which = claim.places.index(place)
    claimed = np.array([claim.gradients(point.x, g)[which] for g in point.gs], np.float64)
    for i, index in enumerate(np.ndindex(shape), span.start):
        found = point.column(i)
        verdict, slope = (
            _verdict(point, i, found) if claimed.shape[1:] == shape else ("wrong", None)
        )
        sides = [side.weighted(point.seeds).value[0] for side in (found.left, found.right)]
        best = slope or point.slope(found)
        is_smooth = slope is not None or claimed.shape[1:] != shape
        left, right = [best.value[0]] * 2 if is_smooth else sides
        x, rule, left, right, doubt = map(
            float, (point.x[i], point.rules[0, i], left, right, best.error[0])
        )
        elements.append(Element(name, index, x, verdict, rule, rule, left, right, None, doubt))
        slopes.append(best)
        jacobian.append(
            np.where(found.left.error < found.right.error, found.left.value, found.right.value)
        )
        if progress is not None:
            progress(i + 1)
    if not any(element.verdict == "wrong" for element in elements):
        return elements, None
    true, error = np.moveaxis(np.array(slopes), 0, -1)
    error = 8 * error + point.rule_noise[:, span]
    true, error = (a.reshape(len(a), *shape) for a in (true, error))
    evidence = Evidence(name, shape, point.seeds, claimed, true, error, np.array(jacobian))
    shapes = [x.shape for x in claim.arguments if isinstance(x, np.ndarray)]
    return elements, mistake_in(evidence, [*shapes, point.shape])


def _verdict(point: _Point, i: int, found: Column) -> tuple[Verdict, Estimate | None]:
    """With the slope, if there is just one."""
    verdict = point.verdict(i, found)
    if verdict == "inconclusive" and (settled := point.precise_verdict(i)):
        return settled
    left, right = found.left.weighted(point.seeds), found.right.weighted(point.seeds)
    if np.all(abs(left.value - right.value) <= left.error + right.error) and not found.jumps:
        return verdict, point.slope(found)
    if verdict == "undefined":
        return verdict, None
    nearby = {near.verdict(i, near.column(i)) for near in point.beside}
    if "wrong" in nearby:
        return "wrong", None
    return verdict if nearby == {"right"} else "inconclusive", None


def _notes(point: _Point, elements: Sequence[Element], verdict: Verdict) -> Iterator[str]:
    if point.y.size > 1 and point.claim.takes_g:
        yield f"the gradient is that of a fixed weighted sum of the {point.y.size:,} outputs"
    elif point.y.size > 1:
        yield f"with no g to take, the gradient is that of the sum of the {point.y.size:,} outputs"
    errors = [e.error for e in elements if e.error is not None and isfinite(e.error)]
    yield (
        "the slopes are extrapolated differences in binary64, with an estimated error of at most "
        f"{max(errors, default=nan):.1g}"
    )
    if verdict == "right" and not any(element.right for element in elements):
        yield "every slope is 0 here, which a wrong rule can match too: try other inputs as well"
    if point.was_precise:
        yield "slopes that binary64 could not resolve were found at high precision"
    if point.has_rounded_numbers and verdict != "wrong":
        yield "the inputs' own rounding to binary32, or a constant's, explains the gap that is left"
    if verdict == "inconclusive":
        if point.is_noisy:
            yield "the function rounds to float32 or less on the way: remove the cast to check it"
        else:
            yield "try other inputs: of moderate size, and away from ties and kinks"
    wrong = [e for e in elements if e.verdict == "wrong"]
    if wrong and all(0 < abs(e.rule - e.right) < RESOLUTION * abs(e.right) for e in wrong):
        yield "the gap is small: is an epsilon in only one function, or a constant too short?"
