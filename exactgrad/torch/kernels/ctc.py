"""`ctc_loss`. PyTorch composes its reduction and `zero_infinity` from other operations."""

from typing import Any

import numpy as np

from exactgrad.arith.ctc import Lattice
from exactgrad.backends.arrays import Array, Indices
from exactgrad.backends.backend import Backend
from exactgrad.torch.kernels.arguments import require
from exactgrad.torch.kernels.scatter import checked_indices
from exactgrad.torch.kernels.table import aten, replaces


def _lattice(
    be: Backend, x: Array, targets: Indices, times: Any, lengths: Any, blank: int
) -> Lattice:
    times, lengths = (np.asarray(counts, np.int64).reshape(-1) for counts in (times, lengths))
    fits = x.ndim == 3 and x.size and len(times) == len(lengths) == x.shape[1]
    require(fits, "ctc_loss needs [T, N, C], and N of each kind of length", x)
    require(0 <= blank < x.shape[2], f"the blank {blank} is not a class", x)
    require(min(*times, *lengths) >= 0 and max(times) <= len(x), "a length is out of range", x)
    counts = np.arange(max(lengths)) < lengths[:, None]
    if targets.ndim == 2:
        require(len(targets) == len(lengths), "there must be one target for each input", targets)
        require(targets.shape[1] >= max(lengths), "the targets are too short", targets)
        targets = targets[:, : max(lengths)][counts]
    require(targets.shape == (lengths.sum(),), "the targets do not have these lengths", targets)
    labels = np.full(counts.shape, blank, np.int64)
    labels[counts] = checked_indices(targets, x.shape[2])
    return Lattice(be, x.shape, labels, times, lengths, blank)


@replaces(aten._ctc_loss.default, aten._ctc_loss.Tensor)
def ctc_loss(be: Backend, x: Array, *others: Any) -> tuple[Array, Array]:
    return _lattice(be, x, *others[:-1]).loss(x)


@replaces(aten._ctc_loss_backward.default, aten._ctc_loss_backward.Tensor)
def ctc_loss_backward(be: Backend, g: Array, x: Array, *others: Any) -> Array:
    targets, times, lengths, losses, alphas, blank, zero_infinity = others
    lattice = _lattice(be, x, targets, times, lengths, blank)
    return lattice.backward(g, x, losses, alphas, zero_infinity)
