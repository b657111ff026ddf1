"""Data-parallel steps. Workers keep no state that counts, so any of them may be lost."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from exactgrad.backends.arrays import Indices
from exactgrad.backends.selection import current_backend, use_numerics, use_order
from exactgrad.cluster.jobs import Job, Shared
from exactgrad.models.causal import LanguageModel
from exactgrad.recipes.steps import Contribution, contribution

if TYPE_CHECKING:
    from exactgrad.cluster.pool import Cluster


# Gradients that come before their turn wait in memory, each as large as the model.
_AHEAD = 2


def contributions_from(
    cluster: Cluster, model: LanguageModel, batches: Sequence[Indices]
) -> Iterator[Contribution]:
    """With the cluster bound, a `Spread`."""
    replica, be = Shared("model", _itself, model), current_backend()
    jobs = (
        Job(_contribution, (batch, be.order.name, be.numerics), (replica,)) for batch in batches
    )
    return (done.value for done in cluster.map(jobs, _AHEAD))


def _itself(model: LanguageModel) -> LanguageModel:
    return model


def _contribution(model: LanguageModel, batch: Indices, order: str, numerics: int) -> Contribution:
    with use_order(order), use_numerics(numerics):
        return contribution(model, batch)
