"""Rounding or bug: compares the distance of two runs with what noise of one ULP does.

A tensor's *factor* is its distance over its envelope. Small factors are rounding and large ones a
change. Between them, and wherever rounding itself can make a large one, there is no verdict.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from exactgrad.scripts.values import READ, SAVED
from exactgrad.traces.distances import Pair, Separation
from exactgrad.traces.format import Site
from exactgrad.traces.snapshots import (
    BUFFER,
    EVALUATION,
    GRADIENT,
    INCIDENTAL,
    INITIAL,
    KINDS,
    LOSS,
    OUTPUT,
    WEIGHT,
    Envelope,
)

SAME, ROUNDING, CHANGED, DIFFERENT = "same", "rounding", "changed", "different"

# Where an input near a threshold lets one ULP switch a gradient, or a value, on or off.
_KINKS = """
    relu leaky_relu _prelu_kernel threshold hardtanh hardswish hardsigmoid abs clamp clamp_min
    clamp_max max min amax amin maximum minimum max_pool2d_with_indices max_pool3d_with_indices
    adaptive_max_pool2d adaptive_max_pool3d multi_margin_loss softshrink median
"""
_JUMPS = "topk sort argmax argmin max min kthvalue round floor ceil trunc sign multinomial"
_RARE = 1000  # a switch of relative size s has a chance of about envelope / s²
_LARGEST_SWITCH = 0.5
_DRIFT = "by step {:,} the runs have drifted too far apart to judge"


class Limits(NamedTuple):
    rounding: float  # the largest factor that is rounding
    changed: float  # the smallest that is a change
    drift: float  # the widest envelope that says anything, over the norm
    apart: float  # the largest distance that is rounding, over the norm

    @classmethod
    def of(cls, envelope: Envelope) -> "Limits":
        """Few runs may all fall short by chance. Narrow types add up in a wider one."""
        chance = {1: 10, 2: 2}.get(envelope.runs, 1)
        if envelope.is_narrow:
            return cls(2, 6 * chance, 0.25, 0.05)
        return cls(5, 40 * chance, 0.01, 0.001)


class Excess(NamedTuple):
    step: int
    kind: str
    name: str
    factor: float
    module: str  # the first whose output is outside too, or else the tensor's own


class Judgement(NamedTuple):
    verdict: str
    reason: str
    outside: Excess | None = None
    inside_until: int = 0  # the last step up to which all is rounding
    largest: float = 0.0  # factor, in those steps


def judge(separations: Sequence[Separation], limits: Limits, sites: Sequence[Site]) -> Judgement:
    """The caller checks that these steps are all that there is to judge."""
    first = next((at for at in separations if any(at.have_updated)), None)
    if first and not all(first.have_updated):
        side = "AB"[first.have_updated.index(True)]
        reason = f"by step {first.step:,} only {side} has updated, so the steps do not line up"
        return Judgement(DIFFERENT, reason)
    doubt: Judgement | None = None
    until, largest, previous = 0, 0.0, 0
    has_other_arguments = False
    for at in separations:
        if obstacle := _obstacle(at, limits):
            return doubt or Judgement(DIFFERENT, obstacle, None, until, largest)
        is_after_gap, previous = at.step > previous + 1, at.step
        has_other_arguments |= bool(at.arguments)
        factors = _factors(at)
        judged = [(p, f) for p, f in factors if p.tensor.kind not in INCIDENTAL]
        outputs = [(p, f) for p, f in factors if p.tensor.kind == OUTPUT]
        outside = [(p, f) for p, f in judged if f > limits.rounding]
        # One module may be meant to give something else. Two at the end are not chance.
        last = [(p, f) for p, f in outputs if p.tensor.shape][-2:]
        if not outside and len(last) == 2 and all(f > limits.changed for _, f in last):
            outside = last
        if not outside:
            if not doubt and (hidden := _hidden(at, factors, limits)):
                doubt = Judgement(DIFFERENT, hidden, None, until, largest)
            if not doubt:
                until, largest = at.step, max([largest, *(f for _, f in judged)])
            continue
        moved = next((p.tensor.name for p, f in outputs if f > limits.rounding), None)
        far = limits.rounding if has_other_arguments else limits.changed
        is_far = [f > far and p.tensor.kind != OUTPUT for p, f in outside]
        excess = _excess(at.step, outside, is_far, moved)
        switch = _switch(at, outside[0][0].tensor.kind, moved is not None, is_after_gap, sites)
        if switch and not has_other_arguments:
            reason = f"rounding at a threshold of {switch} can do that, and so can a change"
            return doubt or Judgement(DIFFERENT, reason, excess, until, largest)
        if any(is_far):
            return Judgement(CHANGED, "rounding does not explain it", excess, until, largest)
        reason = "that is too far for rounding, and too near to prove a change"
        doubt = doubt or Judgement(DIFFERENT, reason, excess, until, largest)
    return doubt or Judgement(ROUNDING, "", None, until, largest)


def _obstacle(at: Separation, limits: Limits) -> str | None:
    if not at.has_envelope:
        return f"the envelope does not reach step {at.step:,}; raise --noise-steps, or cut --steps"
    if any(p.radius == math.inf and p.tensor.kind not in (*INCIDENTAL, BUFFER) for p in at.pairs):
        return f"at step {at.step:,} there is no envelope, as a tensor is not finite, or missing"
    if (width := _widest(at, of_envelope=True)) > limits.drift:
        effect = f"by {width:.2g} of their size" if width < math.inf else "beyond measure"
        return f"{_DRIFT.format(at.step)}: noise alone moves the tensors {effect}"
    return None


def _hidden(at: Separation, factors: list[tuple[Pair, float]], limits: Limits) -> str | None:
    """Why a step that lies inside the envelope is still no case of rounding."""
    if at.arguments:
        return "an operation gets another argument, though noise hides what that does"
    moved = (p.tensor for p, f in factors if p.tensor.kind in (READ, SAVED) and f > limits.rounding)
    for kind, name, *_ in (*at.unpaired, *moved):
        if kind in (READ, SAVED):
            return f"the {name} that the script has {kind} differ by more than rounding"
        owner = name.partition("#")[0] or "the model"
        return f"the {kind} of {owner} has no match in the other run"
    if (size := _widest(at)) > limits.apart:
        return f"{_DRIFT.format(at.step)}: the tensors differ by {size:.2g} of their size"
    return None


def _widest(at: Separation, of_envelope: bool = False) -> float:
    return max(at.relative(kind, of_envelope) or 0 for kind in (GRADIENT, WEIGHT, EVALUATION))


def _factors(at: Separation) -> list[tuple[Pair, float]]:
    """An envelope is at least one ULP wide, and a gradient's a little of one of the others'."""
    gradients = [p for p in at.pairs if p.tensor.kind == GRADIENT and math.isfinite(p.norm)]
    count = sum(math.prod(p.tensor.shape) for p in gradients)
    typical = math.hypot(*(p.norm for p in gradients)) / math.sqrt(count or 1)

    def factor(pair: Pair) -> float:
        kind, _, shape, epsilon = pair.tensor
        least = 0.1 * typical * math.sqrt(math.prod(shape)) if kind == GRADIENT else 0
        radius = max(pair.radius or 0, epsilon * max(pair.norm, least))
        is_finite = radius and math.isfinite(pair.distance)
        return pair.distance and (pair.distance / radius if is_finite else math.inf)

    # A mask of infinities has no distance.
    pairs = (p for p in at.pairs if p.radius != math.inf)
    return [(p, factor(p)) for p in sorted(pairs, key=lambda p: KINDS.index(p.tensor.kind))]


def _excess(
    step: int, outside: list[tuple[Pair, float]], is_far: list[bool], moved: str | None
) -> Excess:
    """A parameter's, if there is one. Among gradients the last is the first to be computed."""
    found = [it for it, far in zip(outside, is_far, strict=True) if far] or outside
    found = [it for it in found if it[0].tensor.kind != LOSS] or found
    kind = found[0][0].tensor.kind
    pair, factor = [it for it in found if it[0].tensor.kind == kind][-(kind == GRADIENT)]
    name = pair.tensor.name.partition("#")[0] if kind == EVALUATION else pair.tensor.name
    own = name if kind in (OUTPUT, EVALUATION) else name.rpartition(".")[0]
    module = own if moved is None or kind == INITIAL else moved
    return Excess(step, kind, name, factor, module.partition("#")[0])


def _switch(
    at: Separation, kind: str, has_moved: bool, is_after_gap: bool, sites: Sequence[Site]
) -> str | None:
    """The operation whose threshold may explain that tensors of this kind are the first outside.

    A switch in a step that has no snapshot has reached everything by the next that has one.
    """
    size, width = at.relative(GRADIENT) or 0, at.relative(GRADIENT, of_envelope=True) or 0
    if kind == INITIAL or size > _LARGEST_SWITCH or (size**2 > _RARE * width and not is_after_gap):
        return None
    is_in_backward = is_after_gap or (kind == GRADIENT and not has_moved)
    for site in sites:
        name, is_forward = site.operation.removesuffix("_"), site.phase == "forward"
        # A `where` that no gradient passes through only makes a mask.
        is_kink = name in _KINKS.split() if is_forward else name == "where"
        if is_kink and is_in_backward:
            return name
        # Outside all modules it only counts the right answers, unless it picks the next input.
        may_matter = (site.module or kind == EVALUATION) if is_forward else name == "sign"
        if name in _JUMPS.split() and may_matter:
            return name
    return None
