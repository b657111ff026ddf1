"""Connectionist temporal classification (Graves et al., 2006), in logarithms.

A sequence's *states* are its labels, with a blank before, between and after them.
"""

import numpy as np

from exactgrad.arith.indexing import add_at, positions_of, take_at
from exactgrad.arith.linalg import where
from exactgrad.backends.arrays import Array, Indices, Shape
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Scalar, exp, log, select


def _merged(stay: Scalar, step: Scalar, jump: Scalar, may_jump: Scalar) -> Scalar:
    jump = select(may_jump == 1, jump, "-inf")
    top = select(stay < step, step, stay)
    top = select(top < jump, jump, top)
    top = select(top == "-inf", 0, top)
    return top + log((exp(stay - top) + exp(step - top)) + exp(jump - top))


def _advanced(stay: Scalar, step: Scalar, jump: Scalar, may_jump: Scalar, x: Scalar) -> Scalar:
    return _merged(stay, step, jump, may_jump) + x


class Lattice:
    """For log-probabilities [T, N, C], and labels [N, L] of which `lengths` count."""

    def __init__(
        self,
        be: Backend,
        shape: Shape,
        labels: Indices,
        times: Indices,
        lengths: Indices,
        blank: int,
    ) -> None:
        self.be, self.times, self.last = be, times[:, None], 2 * lengths[:, None]
        classes = np.full((len(labels), 2 * labels.shape[1] + 1), blank, np.int64)
        classes[:, 1::2] = labels
        self.states = np.arange(classes.shape[1])
        # A path may jump over the blank between two labels that differ.
        self.may_jump = np.zeros((len(labels), len(self.states) + 2), bool)
        self.may_jump[:, 2:-2] = classes[:, 2:] != classes[:, :-2]
        self.positions = positions_of((*shape[:2], 1)) * shape[2] + classes
        self.is_running = np.arange(shape[0])[:, None, None] < self.times
        self.is_live = self.is_running & (self.states <= self.last)
        self.margin = be.broadcast_to(be.constant("-inf"), (len(labels), 2))

    def _emissions(self, x: Array) -> Array:
        return where(self.be, self.is_live, take_at(self.be, x, self.positions), "-inf")

    def loss(self, x: Array) -> tuple[Array, Array]:
        """Each sequence's negative log-likelihood, and the forward variables [N, T, states]."""
        be, may_jump = self.be, self.be.exact(self.may_jump[:, :-2])
        alpha = where(be, np.broadcast_to(self.states == 0, may_jump.shape), 0, "-inf")
        steps = [be.concat([self.margin, alpha], 1)]
        for emitted in self._emissions(x):
            a = steps[-1]
            alpha = be.map(_advanced, a[:, 2:], a[:, 1:-1], a[:, :-2], may_jump, emitted)
            steps.append(be.concat([self.margin, alpha], 1))
        alphas = be.concat([a[:, None] for a in steps], 1)
        rows = positions_of((len(alphas), 1)) * alphas.shape[1] + self.times
        ends = take_at(be, alphas, rows * alphas.shape[2] + self.last + [2, 1])
        losses = be.map(lambda a, b, c: -_merged(a, b, b, c), ends[:, 0], ends[:, 1], 0)
        return losses, alphas[:, 1:, 2:]

    def backward(self, g: Array, x: Array, losses: Array, alphas: Array, forgive: bool) -> Array:
        """As in PyTorch, x must come from `log_softmax`. With `forgive`, a loss of ∞ gives 0."""
        be, may_jump = self.be, self.be.exact(self.may_jump[:, 2:])
        emissions, ends = self._emissions(x), where(be, self.states >= self.last - 1, 0, "-inf")
        betas, later = [], be.broadcast_to(be.constant("-inf"), ends.shape)
        for t in reversed(range(len(x))):
            b = be.concat([later, self.margin], 1)
            beta = be.map(_merged, b[:, :-2], b[:, 1:-1], b[:, 2:], may_jump)
            beta = where(be, self.times == t + 1, ends, beta)
            later = be.map(lambda beta, x: beta + x, beta, emissions[t])
            betas.append(beta[None])
        operands = alphas.swapaxes(0, 1), be.concat(betas[::-1], 0), losses[:, None]
        shares = where(be, self.is_live, be.map(lambda a, b, y: exp((a + b) + y), *operands), 0)
        shares = add_at(be, be.zeros(x.shape), self.positions, shares)
        dx = be.map(
            lambda g, x, share, y, lost: select(y == "inf", lost, (exp(x) - share) * g),
            *(g[:, None], x, shares, losses[:, None], 0 if forgive else "nan"),
        )
        return where(be, self.is_running, dx, 0)
