"""Subtraction, which is also how autograd centres rows for some gradients.

`var`, `std` and `logsumexp` have no backward operator to replace. Their rules subtract a rounded
mean or result from the input, which beside a large offset leaves little of the gradient.
"""

from collections.abc import Callable

import numpy as np
import torch

from exactgrad.arith.reductions import corrected_deviations
from exactgrad.arith.softmax import corrected_log_softmax
from exactgrad.backends.arrays import Array, gather_axes
from exactgrad.backends.backend import Backend

_CORRECTIONS = {
    "VarBackward0": corrected_deviations,
    "StdBackward0": corrected_deviations,
    "VarMeanBackward0": corrected_deviations,
    "StdMeanBackward0": corrected_deviations,
    "LogsumexpBackward0": corrected_log_softmax,
}


def correction_due() -> Callable[..., Array] | None:
    node = torch._C._current_autograd_node()
    return None if node is None else _CORRECTIONS.get(node.name())


def difference(be: Backend, a: Array, b: Array) -> Array:
    plain = be.map(lambda a, b: a - b, a, b)
    correction = be.numerics > 1 and correction_due()
    if not correction or getattr(a, "shape", None) != plain.shape or not hasattr(b, "shape"):
        return plain
    sizes = (1,) * (a.ndim - b.ndim) + b.shape
    axes = [axis for axis, size in enumerate(sizes) if size != a.shape[axis]]
    if not axes:
        return plain
    rows = gather_axes(a, axes)
    result = correction(be, rows, b.reshape(rows.shape[:-1]), gather_axes(plain, axes))
    order = [axis for axis in range(a.ndim) if axis not in axes] + axes
    return result.reshape([a.shape[axis] for axis in order]).transpose(np.argsort(order).tolist())
