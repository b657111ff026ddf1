"""Losses on the margins by which the right classes' scores lead the others'."""

import numpy as np

from exactgrad.arith.activations import relu, sigmoid
from exactgrad.arith.elementary import log1p
from exactgrad.arith.indexing import add_at, positions_of, take_at
from exactgrad.arith.reductions import row_means
from exactgrad.backends.arrays import Array, Indices
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Number, Scalar, exp, select


def soft_margin(x: Scalar, t: Scalar) -> Scalar:
    z = -(t * x)
    return relu(z) + log1p(exp(-abs(z)))


def soft_margin_backward(g: Scalar, x: Scalar, t: Scalar, n: Scalar) -> Scalar:
    return -((g / n) * (t * sigmoid(-(t * x))))


class Hinges:
    """For scores x [N, C], and the right classes `ids` [N, K], in which −1 stands for none."""

    def __init__(self, be: Backend, x: Array, ids: Indices, margin: Number, squared: bool) -> None:
        self.be, self.squared, classes = be, squared, x.shape[1]
        self.is_right = np.asarray((ids[..., None] == np.arange(classes)).any(1))
        self.positions = positions_of((len(x), 1)) * classes + np.maximum(ids, 0)
        counts = be.exact((ids >= 0)[..., None] & ~self.is_right[:, None])
        self.gaps = be.map(  # [N, K, C]
            lambda right, x, margin, counts: select(counts == 1, relu((margin - right) + x), 0),
            *(take_at(be, x, self.positions)[..., None], x[:, None], margin, counts),
        )

    def losses(self) -> Array:
        be, (batch, k, classes) = self.be, self.gaps.shape
        terms = be.map(lambda z: z * z, self.gaps) if self.squared else self.gaps
        return row_means(be, terms.reshape(batch, k * classes), be.constant(classes))

    def backward(self, g: Array) -> Array:
        be, g, classes = self.be, g[:, None, None], self.gaps.shape[2]
        if self.squared:
            slopes = be.map(lambda g, z, n: (g / n) * (2 * z), g, self.gaps, classes)
        else:
            slopes = be.map(lambda g, z, n: select(z > 0, g / n, 0), g, self.gaps, classes)
        rights = be.map(lambda total: -total, be.sum(slopes))
        return add_at(be, be.sum(slopes.swapaxes(1, 2)), self.positions, rights)
