"""Evenly spaced points. They are computed in binary64, never fused, and then rounded once."""

import math

import numpy as np
from numpy.typing import NDArray

from exactgrad.errors import ArgumentError


def count_steps(start: float, end: float, step: float) -> int:
    length = (end - start) / step if step else math.nan
    if not (0 <= length < math.inf and math.isfinite(step)):
        raise ArgumentError(f"steps of {step} do not lead from {start} to {end}")
    return math.ceil(length)


def arange(start: float, end: float, step: float) -> NDArray[np.float64]:
    return start + np.arange(count_steps(start, end, step), dtype=np.float64) * step


def linspace(start: float, end: float, count: int) -> NDArray[np.float64]:
    """Each half counts from its own end, so that both ends are met exactly."""
    i, step = np.arange(count, dtype=np.float64), (end - start) / max(count - 1, 1)
    with np.errstate(all="ignore"):
        return np.where(i < max(count // 2, 1), start + i * step, end - (count - 1 - i) * step)
