"""The exercises that come with exactgrad, in an order for teaching, and a teacher's own.

Every size varies between an exercise's cases, so that an answer with a fixed size fails.
"""

from typing import Any

import numpy as np

from exactgrad.errors import ArgumentError
from exactgrad.goldens.scripts import script_names
from exactgrad.teach.differences import Doubles
from exactgrad.teach.exercises import Exercise, exercise


@exercise(
    {"a": (4,), "b": (4,)}, {"a": (3,), "b": (3,)}, hint="Only one term of the sum holds a[i]."
)
def dot(a: Doubles, b: Doubles) -> Any:
    """The dot product: y = sum over i of a[i] * b[i]."""
    return (a * b).sum()


@exercise(
    {"w": (2, 3), "x": (3,)},
    {"w": (4, 4), "x": (4,)},
    hint="w[i, j] moves only y[i], and x[j] moves every y[i].",
)
def matvec(w: Doubles, x: Doubles) -> Any:
    """A matrix times a vector: y[i] = sum over j of w[i, j] * x[j]."""
    return (w * x).sum(-1)


@exercise(
    {"a": (2, 3), "b": (3, 4)},
    {"a": (2, 2), "b": (2, 2)},
    {"a": (3, 1), "b": (1, 2)},
    hint="Each gradient is a product of g and the other matrix, transposed. Follow the shapes.",
)
def matmul(a: Doubles, b: Doubles) -> Any:
    """A product of matrices: y[i, k] = sum over j of a[i, j] * b[j, k]."""
    return a @ b


@exercise(
    {"x": (4, 3), "w": (3, 2), "b": (2,)},
    {"x": (2, 2), "w": (2, 2), "b": (2,)},
    {"x": (1, 2), "w": (2, 3), "b": (3,)},
    hint="b is used once for each row, so its gradient adds up the rows of g.",
)
def linear(x: Doubles, w: Doubles, b: Doubles) -> Any:
    """A linear layer on a batch: y = x @ w + b."""
    return x @ w + b


@exercise(
    {"x": (2, 4)},
    {"x": [-1000.0, 0.01, 1000.0]},
    hint="g passes where x is positive. The sign of g does not matter.",
)
def relu(x: Doubles) -> Any:
    """The rectifier: y = max(x, 0), for each element."""
    return np.maximum(x, 0)


@exercise(
    {"x": (2, 3)},
    {"x": [-1000.0, 0.0, 0.5, 1000.0]},
    hint="The slope is y * (1 - y). Written with exp(-x) twice, it gives inf / inf.",
)
def sigmoid(x: Doubles) -> Any:
    """The logistic function: y = 1 / (1 + exp(-x)), for each element, however large."""
    return 1 / (1 + np.exp(-x))


@exercise(
    {"x": (3, 2), "t": (3, 2)},
    {"x": (5,), "t": (5,)},
    hint="The mean is over all elements, not only the rows; t has the opposite sign to x.",
)
def mse(x: Doubles, t: Doubles) -> Any:
    """The mean squared error: y = the mean over all elements of (x - t) ** 2."""
    return ((x - t) ** 2).mean()


@exercise(
    {"table": (4, 2), "ids": [2, 0, 2, 3, 2]},
    {"table": (3, 3), "ids": [1, 1, 0]},
    hint="An id may repeat, and dtable[ids] += g then adds only once: see np.add.at.",
)
def embedding(table: Doubles, ids: Any) -> Any:
    """An embedding: y[n] = table[ids[n]], where ids are integers."""
    return table[ids]


@exercise(
    {"x": (6,), "w": (3,)},
    {"x": (4,), "w": (2,)},
    hint="x[n] meets w[k] in y[n - k]: add g[i] * w to the window of dx that starts at i.",
)
def conv1d(x: Doubles, w: Doubles) -> Any:
    """A convolution with no padding: y[i] = sum over k of x[i + k] * w[k]."""
    return np.array([(x[i : i + len(w)] * w).sum() for i in range(len(x) - len(w) + 1)])


_HUGE = [[1000.0, 1001.0, 999.5], [-1000.0, -1002.0, -1000.5], [-1000.0, 1000.0, -999.0]]


@exercise(
    {"x": (2, 4)},
    {"x": _HUGE},
    hint="Subtract each row's maximum before exp, and add it after log. The slope is softmax(x).",
)
def logsumexp(x: Doubles) -> Any:
    """A stable logsumexp: y[n] = log(sum over j of exp(x[n, j])), even for x near 1000 or -1000."""
    largest = x.max(-1, keepdims=True)
    return largest[..., 0] + np.log(np.exp(x - largest).sum(-1))


@exercise(
    {"x": (2, 4)},
    {"x": _HUGE},
    hint="Subtract each row's maximum. dy[i]/dx[j] is y[i] * ([i = j] - y[j]), also for i != j.",
)
def softmax(x: Doubles) -> Any:
    """Softmax: y[n, i] = exp(x[n, i]) / sum over j of exp(x[n, j]), even for x near 1000."""
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


@exercise(
    {"x": (4, 3), "labels": [2, 0, 1, 2]},
    {"x": (2, 4), "labels": [1, 2]},
    {"x": _HUGE, "labels": [0, 1, 0]},
    hint="A row's loss is logsumexp(x) - x[label], and its slope is softmax(x) less 1 at the "
    "label. The mean divides by the rows.",
)
def cross_entropy(x: Doubles, labels: Any) -> Any:
    """Softmax with cross-entropy: y = the mean over n of -log(softmax(x)[n, labels[n]]).

    The labels are integers. x may be near 1000 or -1000, and so a probability may underflow.
    """
    return (logsumexp(x) - x[np.arange(len(x)), labels]).mean()


def _standardized(x: Doubles, axis: int) -> Any:
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


@exercise(
    {"x": (2, 4), "gamma": (4,), "beta": (4,)},
    {"x": (3, 3), "gamma": (3,), "beta": (3,)},
    hint="x reaches y in three ways: directly, through its row's mean, and through the variance.",
)
def layer_norm(x: Doubles, gamma: Doubles, beta: Doubles) -> Any:
    """Layer norm: y = gamma * (x - mean) / sqrt(variance + 1e-5) + beta, within each row.

    The variance is the mean of (x - mean) ** 2.
    """
    return gamma * _standardized(x, -1) + beta


@exercise(
    {"x": (4, 2), "gamma": (2,), "beta": (2,)},
    {"x": (3, 3), "gamma": (3,), "beta": (3,)},
    hint="As layer norm, but the means go down the columns, as do the sums for gamma and beta.",
)
def batch_norm(x: Doubles, gamma: Doubles, beta: Doubles) -> Any:
    """Batch norm: y = gamma * (x - mean) / sqrt(variance + 1e-5) + beta, within each column.

    The variance is the mean of (x - mean) ** 2.
    """
    return gamma * _standardized(x, 0) + beta


@exercise(
    {"q": (2, 3), "k": (4, 3), "v": (4, 2)},
    {"q": (3, 2), "k": (3, 2), "v": (3, 1)},
    hint="Go back one step at a time: the product with v, softmax, the scale, then q @ k.T.",
)
def attention(q: Doubles, k: Doubles, v: Doubles) -> Any:
    """Attention: y = softmax(q @ k.T / sqrt(d)) @ v, where q has d columns."""
    return softmax(q @ k.T / np.sqrt(q.shape[-1])) @ v


def exercises_in(script: str | None = None) -> dict[str, Exercise]:
    """By name: a teacher's, or by default those above."""
    found = (globals() if script is None else script_names(script)).values()
    if not (exercises := {x.name: x for x in found if isinstance(x, Exercise)}):
        raise ArgumentError(f"{script} has no function that is decorated with @eg.teach.exercise")
    return exercises


def find_exercise(address: str) -> Exercise:
    """`softmax`, or a teacher's `course.py:name`."""
    script, _, name = address.rpartition(":")
    exercises = exercises_in(script or None)
    for known, found in exercises.items():
        if known.lower() == name.strip().lower().replace("-", "_"):
            return found
    raise ArgumentError(f"there is no exercise {name!r:.40}: choose from {', '.join(exercises)}")
