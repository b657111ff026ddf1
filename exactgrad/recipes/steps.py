"""A training step: the gradients of its micro-batches, and the update that follows them.

Each micro-batch is computed by itself, so it matters neither where nor when.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from exactgrad.backends.arrays import Indices
from exactgrad.backends.formula import Formula, Scalar
from exactgrad.backends.selection import current_backend
from exactgrad.models.causal import LanguageModel
from exactgrad.nn import Module
from exactgrad.optim import Optimizer, clip_grad_norm_
from exactgrad.recipes.base import Step
from exactgrad.tensors import Tensor, TensorLike, array_of, wrap


def descend(model: Module, optimizer: Optimizer, loss: Tensor, clip: str | None = None) -> Step:
    """Take one step down `loss`."""
    optimizer.zero_grad()
    loss.backward()
    return update(model, optimizer, loss, clip)


def update(model: Module, optimizer: Optimizer, loss: Tensor, clip: str | None) -> Step:
    """Follow the parameters' gradients, which are reported as they were before clipping."""
    parameters = dict(model.named_parameters())
    gradients = {name: parameter.grad for name, parameter in parameters.items()}
    outputs = {} if clip is None else {"grad_norm": clip_grad_norm_(parameters.values(), clip)}
    optimizer.step()
    weights = {name: parameter.detach() for name, parameter in parameters.items()}
    state = weights | optimizer.named_state()
    return Step(loss.detach(), outputs=outputs, gradients=gradients, state=state)


MAX_MICRO_BATCHES = 4096


class Contribution(NamedTuple):
    loss: Tensor
    gradients: Mapping[str, Tensor]  # by the parameters' names


# Gives `contribution(model, batch)` for each batch, in the batches' order.
Spread: TypeAlias = Callable[[LanguageModel, Sequence[Indices]], Iterable[Contribution]]


def contribution(model: LanguageModel, batch: Indices) -> Contribution:
    """On the backend and under the order in force. The weights stay as they are."""
    model.zero_grad()
    loss = model.loss(batch)
    loss.backward()
    return Contribution(loss.detach(), {name: p.grad for name, p in model.named_parameters()})


def one_by_one(model: LanguageModel, batches: Sequence[Indices]) -> Iterator[Contribution]:
    return (contribution(model, batch) for batch in batches)


def mean_of(contributions: Iterable[Contribution]) -> Contribution:
    """Added from left to right, whatever the order of summation, and then divided once."""
    rest = iter(contributions)
    (loss, gradients), count = next(rest), 1
    for other in rest:
        loss = _off_tape(_add, loss, other.loss)
        gradients = {k: _off_tape(_add, g, other.gradients[k]) for k, g in gradients.items()}
        count += 1
    if count > 1:
        loss = _off_tape(_divide, loss, count)
        gradients = {name: _off_tape(_divide, g, count) for name, g in gradients.items()}
    return Contribution(loss, gradients)


def _add(a: Scalar, b: Scalar) -> Scalar:
    return a + b


def _divide(a: Scalar, b: Scalar) -> Scalar:
    return a / b


def _off_tape(formula: Formula, a: Tensor, b: TensorLike) -> Tensor:
    be = current_backend()
    return wrap(be.map(formula, array_of(a, be), array_of(b, be)))
