"""A proof's pieces, shared out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from exactgrad.cluster.jobs import Job
from exactgrad.prove.proof import Counterexample
from exactgrad.prove.runner import Checked, Piece, check_piece

if TYPE_CHECKING:
    from exactgrad.cluster.pool import Cluster


def check_on(cluster: Cluster, pieces: Sequence[Piece]) -> Iterator[Checked]:
    """In order, so that the first counterexample is the one that a single process would find."""
    for found, worker in cluster.map(Job(check_piece, (piece,)) for piece in pieces):
        if isinstance(found, Counterexample):
            found = found._replace(case=f"on worker {worker.name}, {found.case}")
        yield Checked(found, worker.machine)
