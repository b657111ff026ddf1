"""Slopes of code that runs in binary64: extrapolated differences, each with an error estimate."""

from collections.abc import Callable
from math import isfinite
from random import Random
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Doubles: TypeAlias = NDArray[np.float64]
VectorFunction: TypeAlias = Callable[[Doubles], Doubles]

EPSILON = 2.0**-52
_FIRST_STEP = 0.0923  # no simple fraction, so that no period divides it
_HALVINGS, _COARSE_HALVINGS, _ORDERS = 48, 4, 7
_PROBES, _PROBE_ORDER = 24, 6
_PROBE_STEP = 2.0**-17  # long enough to cross several binary32 numbers


class Estimate(NamedTuple):
    value: Doubles
    error: Doubles

    def weighted(self, weights: Doubles) -> "Estimate":
        """For each row of weights, that sum of the outputs."""
        return Estimate((weights * self.value).sum(-1), (abs(weights) * self.error).sum(-1))


class Column(NamedTuple):
    """Each output's slope along one variable."""

    left: Estimate
    right: Estimate
    central: Estimate
    coarse: Estimate  # central, from the longest steps only
    jumps: bool
    is_tread: bool  # an output is flat here, and moves further out on both sides


def noise_of(f: VectorFunction, x: Doubles) -> Doubles:
    """How far rounding moves each output near x. Measured, since a cast can hide anywhere in f."""
    return _roughness(f, x, _PROBE_STEP * np.maximum(abs(x), 1 / 16))


def treads_of(f: VectorFunction, x: Doubles) -> Doubles:
    """The noise of a rounding such as float16's, whose treads are too long for `noise_of`."""
    near, far = (_roughness(f, x, np.full_like(x, step)) for step in (2.0**-9, 2.0**-7))
    # Curves and kinks grow rougher with the step, and noise does not.
    return np.where(far < 4 * near, np.maximum(far, near), 0)


def epsilon_of(f: VectorFunction, x: Doubles) -> Doubles:
    """That of the narrowest format which holds each output, even after `float()` has widened it."""
    values = np.array([f(x + _direction(x) * step) for step in np.geomspace(1e-3, 0.3, 8)])
    epsilon = np.full(values.shape[1], EPSILON)
    # A constant or a count fits by its nature.
    varies = (np.ptp(values, axis=0) > 0) & np.any(values % 1 != 0, axis=0)
    for dtype in (np.float32, np.float16):
        fits = varies & np.all(values.astype(dtype) == values, axis=0)
        epsilon[fits] = np.finfo(dtype).eps
    return epsilon


def _direction(x: Doubles) -> Doubles:
    """Random, but away from a zero that is near."""
    random = Random(2)
    sizes = np.array([random.choice((-1, 1)) * random.uniform(0.5, 1) for _ in x])
    return np.where(abs(x) < 1 / 16, np.copysign(sizes, x), sizes)


def _roughness(f: VectorFunction, x: Doubles, steps: Doubles) -> Doubles:
    """Along a short line, a high divided difference leaves only noise; a median ignores a kink."""
    random, direction = Random(4), np.nan_to_num(steps, posinf=0) * _direction(x)
    times = np.array([k + 1 + 0.7 * random.random() for k in range(_PROBES)])
    values = np.array([f(x + t * direction) for t in times])
    residues = []
    for k in range(_PROBES - _PROBE_ORDER):
        window = slice(k, k + _PROBE_ORDER + 1)
        t = times[window]
        weights = 1 / (t[:, None] - t + np.eye(len(t))).prod(1)
        residue = (weights[:, None] * (values[window] - values[k])).sum(0)
        residues.append(abs(residue) / np.sqrt((weights**2).sum()))
    noise: Doubles = 5 * np.nan_to_num(np.median(residues, axis=0), posinf=0)
    return noise


class _Tableau:
    """Richardson's extrapolation of quotients whose steps halve, and its best entry so far."""

    def __init__(self, size: int, power: int) -> None:
        self.best = Estimate(np.full(size, np.nan), np.full(size, np.inf))
        self._ratio = 2.0**power  # by which the first error term shrinks in one halving
        self._row: list[Estimate] = []

    def add(self, quotient: Doubles, noise: Doubles) -> None:
        above, row = self._row, [Estimate(quotient, noise)]
        for order, earlier in enumerate(above[: _ORDERS - 1], 1):
            weight, last = 1 / (self._ratio**order - 1), row[-1]
            value = last.value + weight * (last.value - earlier.value)
            row.append(Estimate(value, last.error + weight * (last.error + earlier.error)))
            if order < len(above):  # two neighbours, since one can agree by chance
                change = np.maximum(abs(value - earlier.value), abs(value - above[order].value))
                error = 2 * change + row[-1].error
                is_better = error < self.best.error
                self.best = Estimate(*np.where(is_better, (value, error), self.best))
        self._row = row


def column(f: VectorFunction, x: Doubles, y: Doubles, noise: Doubles, i: int) -> Column:
    """Halves the step along variable i until noise outweighs what a shorter one could gain."""
    size = abs(x[i]) if isfinite(x[i]) else 0.0
    left, right, central = _Tableau(y.size, 1), _Tableau(y.size, 1), _Tableau(y.size, 2)
    step, coarse, rises = _FIRST_STEP * max(size, 1), central.best, np.zeros((2, y.size))
    for halving in range(_HALVINGS):
        below, above = x.copy(), x.copy()
        below[i] -= step
        above[i] += step
        earlier, rises = rises, np.array([y - f(below), f(above) - y])
        # The outputs are rounded, and so is x + step.
        rounding = noise + EPSILON * (abs(y) + abs(rises) * (1 + size / step))
        floors = 2 * rounding / step
        left.add(rises[0] / step, floors[0])
        right.add(rises[1] / step, floors[1])
        central.add(rises.mean(0) / step, floors.mean(0) / 2)
        if halving == 0:
            moves = np.all(abs(rises) > 1000 * rounding, axis=0)
        if halving < _COARSE_HALVINGS:
            coarse = central.best
        elif np.all([left.best.error, right.best.error] <= 4 * floors):
            break
        step /= 2
    jumps = np.any((abs(rises) > 0.99 * abs(earlier)) & (abs(rises) > 1000 * rounding))
    is_tread = np.any(moves & np.all(rises == 0, axis=0))
    return Column(left.best, right.best, central.best, coarse, bool(jumps), bool(is_tread))
