"""Layers that do one thing in training and another after `eval()`."""

from fractions import Fraction

from exactgrad import ops
from exactgrad.backends.formula import Number
from exactgrad.errors import ShapeError
from exactgrad.hyperparameters import non_negative_bits, probability_bits
from exactgrad.nn import functional
from exactgrad.nn.module import Module, Parameter
from exactgrad.random import Generator
from exactgrad.shapes import whole_number
from exactgrad.tensors import Tensor, TensorLike, as_tensor


class Dropout(Module):
    def __init__(self, p: Number = 0.5, *, generator: Generator | None = None) -> None:
        probability_bits(p, "the p of dropout")
        self.p, self.generator = p, generator

    def forward(self, input: TensorLike) -> Tensor:
        return functional.dropout(input, self.p, self.training, generator=self.generator)


class _BatchNorm(Module):
    """With `momentum=None`, the running statistics are the plain mean over all batches."""

    _ranks: tuple[int, ...]
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    num_batches_tracked: Tensor | None = None

    def __init__(
        self,
        num_features: int,
        eps: Number = 1e-5,
        momentum: Number | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        self.num_features = whole_number(num_features, "num_features", 1)
        non_negative_bits(eps, "eps")
        probability_bits(momentum or 0, "the momentum")
        self.eps, self.momentum = eps, momentum
        self.weight = Parameter(ops.ones(num_features)) if affine else None
        self.bias = Parameter(ops.zeros(num_features)) if affine else None
        if track_running_stats:
            self.register_buffer("running_mean", ops.zeros(num_features))
            self.register_buffer("running_var", ops.ones(num_features))
            self.register_buffer("num_batches_tracked", ops.zeros(()))

    def forward(self, input: TensorLike) -> Tensor:
        x, count = as_tensor(input), self.num_batches_tracked
        if x.ndim not in self._ranks or x.shape[1] != self.num_features:
            layer = f"{type(self).__name__}({self.num_features})"
            raise ShapeError(f"{layer} cannot take shape {x.shape}")
        momentum = Fraction(1, int(count or 0) + 1) if self.momentum is None else self.momentum
        vectors = self.running_mean, self.running_var, self.weight, self.bias
        y = functional.batch_norm(x, *vectors, self.training or count is None, momentum, self.eps)
        if self.training and count is not None:
            count.copy_(count + 1)
        return y


class BatchNorm1d(_BatchNorm):
    """Of [N, C] or [N, C, L]."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Of [N, C, H, W]."""

    _ranks = (4,)
