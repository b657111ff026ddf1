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
    """Every input is in the denominator s, so every output depends on it. Use the quotient rule;
    the numerator of y[j] depends on x[i] only if j is i.
    > d(s, x[i]) = exp(x[i])
    > d(y[j], x[i]) = [i == j] * exp(x[j]) / s - exp(x[j]) * exp(x[i]) / s ** 2
      = y[j] * ([i == j] - y[i])

    Multiply by g[j] and add over j. The bracket leaves one term, and the rest is the average of g
    under y. A score matters only as far as its g differs from that average.
    > d(L, x[i]) = sum(j, g[j] * d(y[j], x[i])) = sum(j, g[j] * y[j] * ([i == j] - y[i]))
      = y[i] * (g[i] - sum(j, y[j] * g[j]))

    In matrix form, with vectors as columns, the Jacobian is the symmetric matrix in brackets.
    > dx = (diag(y) - y @ y.T) @ g

    Adding a constant to all of x changes nothing, so the dx add up to 0. The tape uses that freedom
    to subtract max x first, so that exp cannot overflow.
    > sum(i, dx[i]) = 0""",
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
    so it adds up to 1. The scores of a row are in that row's loss alone.
    > log(p[i, k]) = x[i, k] - log(sum(j, exp(x[i, j])))
    > d(log(p[i, k]), x[i, j]) = [j == k] - p[i, j]
    > d(y, x[i, j]) = -sum(k, target[i, k] * ([j == k] - p[i, j])) / n
      = (p[i, j] - target[i, j]) / n

    The gradient is what was predicted minus what happened, divided by n for the mean.
    > d(L, x[i, j]) = g * d(y, x[i, j]) = g * (p[i, j] - target[i, j]) / n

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
    """The input x[i] reaches the output by two paths, whose derivatives add: directly to y[i], and
    through r to every y[j].
    > d(r, x[i]) = x[i] / (n * r) = y[i] / n
    > d(y[j], r) = -x[j] / r ** 2 = -y[j] / r
    > d(y[j], x[i]) = [i == j] / r + d(y[j], r) * d(r, x[i]) = ([i == j] - y[i] * y[j] / n) / r

    > d(L, x[i]) = sum(j, g[j] * d(y[j], x[i])) = (g[i] - y[i] * sum(j, g[j] * y[j]) / n) / r

    With eps = 0 the bracket is g less its projection on y. Stretching x then does not change y, so
    the gradient can have no part along x.
    > dx = (g - y @ (y.T @ g) / n) / r""",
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
    The target enters linearly.
    > d(log(s[i]), x[i, j]) = exp(x[i, j]) / s[i] = p[i, j]
    > d(y, x[i, j]) = (p[i, j] - t[i, j]) / n
    > d(y, t[i, j]) = -x[i, j] / n

    The gradient is again prediction minus target, and is zero just when the two agree.
    > d(L, x[i, j]) = g * d(y, x[i, j]) = g * (p[i, j] - t[i, j]) / n
    > d(L, t[i, j]) = g * d(y, t[i, j]) = -g * x[i, j] / n""",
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
    """The input x[i] reaches the output by three paths: directly, through the mean μ, and through
    r. In the derivative of r, the terms from μ cancel, because the centred values add up to 0.
    > d(mu, x[i]) = 1 / n
    > d(r, x[i]) = sum(j, (x[j] - mu) * ([i == j] - 1 / n)) / (n * r) = y[i] / n
    > d(y[j], x[i]) = ([i == j] - d(mu, x[i]) - y[j] * d(r, x[i])) / r
      = ([i == j] - 1 / n - y[i] * y[j] / n) / r

    So g loses its mean, and its part along y.
    > d(L, x[i]) = sum(j, g[j] * d(y[j], x[i]))
      = (g[i] - sum(j, g[j]) / n - y[i] * sum(j, g[j] * y[j]) / n) / r

    What is left ignores a shift of x and, but for eps, a stretch.
    > sum(i, dx[i]) = 0""",
    {"x": [1, -2, 4, 2]},
    {"eps": "1e-5"},
)
