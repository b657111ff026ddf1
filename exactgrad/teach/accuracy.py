"""Which of two equal formulas comes closer to the true value in binary32, and where."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from exactgrad import softfloat as sf
from exactgrad.backends.precise.reals import Real, from_bits, mp, ulp
from exactgrad.teach.user_functions import elements_text
from exactgrad.tensors import Tensor

SIDES = ("left", "right")


class Accuracy(NamedTuple):
    """One side's, over the random inputs. An error is the largest of the result's elements."""

    closer: int  # inputs at which its error is smaller than the other side's
    closer_within: dict[str, tuple[float, float]]  # each input's range among those
    max_error: float  # in ULP of the true value
    max_error_at: dict[str, Tensor]


@dataclass
class AccuracyTally:
    _sides: list[Accuracy] = field(default_factory=lambda: [Accuracy(0, {}, -1, {})] * 2)

    def add(
        self,
        inputs: Mapping[str, Tensor],
        bits: Sequence[tuple[int, int]],
        reals: Sequence[tuple[Real, Real]],
    ) -> None:
        """For inputs at which the sides are equal over the reals."""
        # Of two approximations to zero, the smaller is the better.
        known = [(two, min(real, key=abs)) for two, real in zip(bits, reals, strict=True)]
        errors = [max(_error(two[i], x) for two, x in known if mp.isfinite(x)) for i in (0, 1)]
        for i, side in enumerate(self._sides):
            if errors[i] > side.max_error:
                side = side._replace(max_error=errors[i], max_error_at=dict(inputs))
            if errors[i] < errors[1 - i]:
                within = {n: _widened(side.closer_within.get(n), x) for n, x in inputs.items()}
                side = side._replace(closer=side.closer + 1, closer_within=within)
            self._sides[i] = side

    def result(self) -> tuple[Accuracy, Accuracy] | None:
        left, right = self._sides
        return (left, right) if left.closer or right.closer else None


def more_accurate(left: Accuracy, right: Accuracy) -> str | None:
    """The side that is closer more often than chance explains, and no worse at its worst."""
    lead = left.closer - right.closer
    best, other = (left, right) if lead > 0 else (right, left)
    is_clear = not other.closer or lead**2 > 9 * (left.closer + right.closer)
    return SIDES[lead < 0] if is_clear and best.max_error <= other.max_error else None


def accuracy_lines(left: Accuracy, right: Accuracy) -> list[str]:
    winner = more_accurate(left, right)
    lines = [f"the {winner} is the more accurate" if winner else "neither is clearly more accurate"]
    for name, side in zip(SIDES, (left, right), strict=True):
        ranges = [f"{n} from {a:.3g} to {b:.3g}" for n, (a, b) in side.closer_within.items()]
        where = f", with {' and '.join(ranges)}" if ranges else ""
        lines.append(f"  {name:6}is closer at {side.closer:,} of the random inputs{where}")
        lines.append(f"{'':8}its largest error is {side.max_error:.3g} ULP")
        if 0 < sum(x.numel() for x in side.max_error_at.values()) <= 8:
            lines[-1] += f", at {inputs_text(side.max_error_at)}"
    return lines


def inputs_text(inputs: Mapping[str, Tensor]) -> str:
    return ", ".join(f"{name} = {elements_text(x)}" for name, x in inputs.items())


def _error(bits: int, true: Real) -> float:
    value = from_bits(bits)
    # Rounded, since the true value has an error of its own.
    return round(float(abs(value - true) / ulp(true)), 12) if mp.isfinite(value) else inf


def _widened(known: tuple[float, float] | None, x: Tensor) -> tuple[float, float]:
    values = [*(known or ()), *map(sf.to_float, x.bits().ravel().tolist())]
    return min(values, default=0), max(values, default=0)
