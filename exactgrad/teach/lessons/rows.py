"""Probabilities and normalisation: the operations on one row."""

from typing import Any

import numpy as np

from exactgrad.ops.losses import IGNORED_ID
from exactgrad.teach.lessons.evaluation import NotEvaluatedError
from exactgrad.teach.lessons.lesson import Lesson
from exactgrad.tensors import Tensor


def _one_hot(x: Tensor, ids: Any) -> dict[str, Any]:
    if np.any(np.asarray(ids) == IGNORED_ID):
        raise NotEvaluatedError(f"they leave out the rows that an id of {IGNORED_ID} drops")
    return {"target": (np.asarray(ids)[..., None] == np.arange(x.shape[-1])).astype(int)}


SOFTMAX = Lesson(
    "softmax",
    "Softmax subtracts the average gradient",
    """s = sum(j, exp(x[j]))
    y[i] = exp(x[i]) / s""",
    "dx[i] = y[i] * (g[i] - sum(j, y[j] * g[j]))",
    """Take logarithms: log y[j] = x[j] − log s. Now move x[i]. The first term moves only if j is
    i. The second moves at the rate exp(x[i]) / s = y[i], whatever j is. So log y[j] moves at the
    rate [i = j] − y[i], and y[j] at y[j] times that.

    Multiply by g[j] and add over j. The bracket leaves the one term y[i] · g[i], and the rest is
    y[i] times Σ y[j] · g[j], the average of g under y. A score matters only as far as its g
    differs from that average.

    Check it: the dx add up to 0, as they must, since adding a constant to all of x changes
    nothing. The tape uses that freedom to subtract max x first, so that exp cannot overflow.""",
    {"x": [1, 2, 3]},
)
CROSS_ENTROPY = Lesson(
    "cross_entropy",
    "Cross-entropy gives p − target",
    """n = rows(x)
    p[i, j] = exp(x[i, j]) / sum(k, exp(x[i, k]))
    y = -sum(i, sum(j, target[i, j] * log(p[i, j]))) / n""",
    "dx[i, j] = g * (p[i, j] - target[i, j]) / n",
    """Row i holds the scores of one example. Its target is 1 at the class ids[i] and 0 elsewhere,
    so its loss is −log p of the right class: log Σ exp(x[i,k]), minus the right class's score.

    Move x[i,j]. The logarithm of the sum moves at the rate exp(x[i,j]) / Σ exp(x[i,k]), which is
    p[i,j]. The right class's score moves at the rate target[i,j]. Subtract, and divide by n for
    the mean over the rows: the gradient is what was predicted minus what happened.

    Going through log and softmax one at a time would divide by p and then multiply by it, which
    fails once p underflows to 0. That is why the two are one operation.""",
    {"x": [2, 1, -1]},
    {"ids": 0},
    tables=_one_hot,
    free_settings=("ids",),
)
RMSNORM = Lesson(
    "rmsnorm",
    "RMSNorm removes the part along y",
    """n = size(x)
    r = sqrt(sum(j, x[j] ** 2) / n + eps)
    y[i] = x[i] / r""",
    "dx[i] = (g[i] - y[i] * sum(j, g[j] * y[j]) / n) / r",
    """The input x[i] reaches the output by two roads, and their gradients add. Directly, it moves
    y[i] at the rate 1 / r, which gives g[i] / r.

    It also moves r. From r² = Σ x[j]² / n + eps, the rate is x[i] / (n · r) = y[i] / n. And r
    moves every y[j], at the rate −x[j] / r² = −y[j] / r. Multiply the two rates and g[j], and add
    over j, for the second term.

    With eps = 0 the bracket is g less its projection on y. Stretching x does not change y, so
    the gradient can have no part along x.""",
    {"x": [1, -2, 2]},
    {"eps": "1e-6"},
)
SOFT_CROSS_ENTROPY = Lesson(
    "soft_cross_entropy",
    "Cross-entropy against a distribution",
    """n = rows(x)
    s[i] = sum(j, exp(x[i, j]))
    y = sum(i, log(s[i]) - sum(j, t[i, j] * x[i, j])) / n""",
    """p[i, j] = exp(x[i, j]) / s[i]
    dx[i, j] = g * (p[i, j] - t[i, j]) / n
    dt[i, j] = -g * x[i, j] / n""",
    """If a row of t adds up to 1, then −Σ t · log p is log s − Σ t · x, which is what is computed.

    Move x[i,j]: log s[i] moves at the rate exp(x[i,j]) / s[i] = p[i,j], and the second term at
    the rate t[i,j]. So the gradient is again prediction minus target, and is zero just when the
    two agree. The target enters linearly, with the coefficient −x[i,j].""",
    {"x": [[2, 1, -1]], "t": [[0.75, 0.25, 0]]},
)
LAYERNORM = Lesson(
    "layernorm",
    "LayerNorm also removes the mean",
    """n = size(x)
    mu = sum(j, x[j]) / n
    r = sqrt(sum(j, (x[j] - mu) ** 2) / n + eps)
    y[i] = (x[i] - mu) / r""",
    "dx[i] = (g[i] - sum(j, g[j]) / n - y[i] * sum(j, g[j] * y[j]) / n) / r",
    """LayerNorm is two steps: subtract the mean, then rmsnorm. Go back through them in the other
    order. By the rmsnorm lesson, the centred values get (g[i] − y[i] · Σ g[j] · y[j] / n) / r.

    Centring moves output j at the rate [i = j] − 1 / n, so its backward step is to subtract the
    mean again. The y already have mean 0, so only g loses its mean. What is left ignores a shift
    of x and, but for eps, a stretch.""",
    {"x": [1, -2, 4, 2]},
    {"eps": "1e-5"},
)
