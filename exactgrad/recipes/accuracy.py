"""How far a model's loss and gradients lie from the same formulas' in binary64."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from math import inf, sqrt
from typing import NamedTuple

from exactgrad.backends.arrays import Array
from exactgrad.backends.backend import Backend
from exactgrad.backends.numpy.binary64 import Binary64Kernels
from exactgrad.backends.orders import DEFAULT_ORDER, find_order
from exactgrad.backends.selection import current_numerics, impose
from exactgrad.models.causal import LanguageModel
from exactgrad.recipes.datasets import Example
from exactgrad.recipes.pretrained import ScoreSettings, count_targets, score, windows_of
from exactgrad.tape import no_grad
from exactgrad.tensors import array_of


class Errors(NamedTuple):
    binary64_loss: float
    loss_error: float
    gradient_error: float | None  # of all gradients as one vector: relative, in the 2-norm


def errors_of(
    settings: ScoreSettings,
    model: LanguageModel,
    examples: Sequence[Example],
    progress: Callable[[int], None] = lambda done: None,
) -> Errors:
    """Of `score`, on the backend and under the order in force."""
    (step,) = score(settings, model, examples)
    assert step.loss is not None
    windows, loss = windows_of(examples, settings), 0.0
    targets = sum(map(count_targets, windows))
    be = Backend(Binary64Kernels(), find_order(DEFAULT_ORDER), current_numerics())
    model.zero_grad()
    with impose(be, exact_numbers=True):
        for index, window in enumerate(windows):
            with nullcontext() if settings.grads else no_grad():
                share = model.loss(*window) * count_targets(window) / targets
            if settings.grads:
                share.backward()
            loss += float(array_of(share, be))
            progress(index + 1)
        wrong = size = 0.0
        for name, parameter in model.named_parameters() if settings.grads else ():
            ours, true = (array_of(x, be) for x in (step.gradients[name], parameter.grad))
            wrong += _sum_of_squares(be, be.map(lambda ours, true: ours - true, ours, true))
            size += _sum_of_squares(be, true)
    relative = sqrt(wrong / size) if size else wrong and inf
    return Errors(loss, abs(step.loss.item() - loss), relative if settings.grads else None)


def _sum_of_squares(be: Backend, x: Array) -> float:
    return float(be.sum(be.dot(x, x).reshape(-1)))
