"""Layers that treat each position by itself."""

from math import prod
from typing import Any, Literal

from exactgrad import ops
from exactgrad import softfloat as sf
from exactgrad.backends.arrays import Shape
from exactgrad.backends.formula import Number
from exactgrad.errors import ShapeError
from exactgrad.hyperparameters import non_negative_bits
from exactgrad.nn import functional
from exactgrad.nn.module import Module, Parameter
from exactgrad.random import Generator, default_generator
from exactgrad.shapes import whole_number
from exactgrad.softfloat.formats import ONE
from exactgrad.tensors import Tensor, TensorLike, as_tensor


def projection_parameters(
    shape: Shape, bias: bool, generator: Generator | None
) -> tuple[Parameter, Parameter | None]:
    """A weight [outputs, ...] and its bias, uniform within ±1 / sqrt(inputs of one output)."""
    bound = sf.to_float(sf.div(ONE, sf.sqrt(sf.from_number(prod(shape[1:])))))
    draw = (generator or default_generator).uniform
    weight = Parameter(draw(shape, -bound, bound))
    return weight, Parameter(draw(shape[0], -bound, bound)) if bias else None


class Linear(Module):
    """x Wᵀ + b, with W [out, in]. Both start uniform within ±1 / sqrt(in)."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        generator: Generator | None = None,
    ) -> None:
        self.in_features = whole_number(in_features, "in_features", 1)
        self.out_features = whole_number(out_features, "out_features", 1)
        shape = (self.out_features, self.in_features)
        self.weight, self.bias = projection_parameters(shape, bias, generator)

    def forward(self, x: TensorLike) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


class Embedding(Module):
    """A table of rows, which start normal."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        std: Number = 1,
        generator: Generator | None = None,
    ) -> None:
        self.num_embeddings = whole_number(num_embeddings, "num_embeddings", 1)
        self.embedding_dim = whole_number(embedding_dim, "embedding_dim", 1)
        draw = (generator or default_generator).normal
        self.weight = Parameter(draw((num_embeddings, embedding_dim), std=std))

    def forward(self, ids: Any) -> Tensor:
        return ops.embedding(self.weight, ids)


class RMSNorm(Module):
    """rmsnorm(x) · weight along the last axis. The weight starts at 1."""

    def __init__(self, normalized_shape: int, eps: Number = 1e-6) -> None:
        self.eps = sf.to_float(non_negative_bits(eps, "eps"))
        self.weight = Parameter(ops.ones(whole_number(normalized_shape, "normalized_shape", 1)))

    def forward(self, x: TensorLike) -> Tensor:
        return ops.mul(ops.rmsnorm(_fitting(self, x), self.eps), self.weight)


class LayerNorm(Module):
    """layernorm(x) · weight + bias along the last axis. They start at 1 and 0."""

    def __init__(self, normalized_shape: int, eps: Number = 1e-5) -> None:
        self.eps = sf.to_float(non_negative_bits(eps, "eps"))
        self.weight = Parameter(ops.ones(whole_number(normalized_shape, "normalized_shape", 1)))
        self.bias = Parameter(ops.zeros(normalized_shape))

    def forward(self, x: TensorLike) -> Tensor:
        return ops.add(ops.mul(ops.layernorm(_fitting(self, x), self.eps), self.weight), self.bias)


def _fitting(norm: RMSNorm | LayerNorm, x: TensorLike) -> Tensor:
    rows, shape = as_tensor(x), norm.weight.shape
    if rows.shape[-1:] != shape:  # a last axis of 1 would broadcast unnoticed
        raise ShapeError(f"{type(norm).__name__} of shape {shape} cannot take shape {rows.shape}")
    return rows


class SwiGLU(Module):
    """The Llama feed-forward layer: down(silu(gate(x)) · up(x))."""

    def __init__(
        self, width: int, hidden: int, *, bias: bool = False, generator: Generator | None = None
    ) -> None:
        self.gate_proj = Linear(width, hidden, bias, generator=generator)
        self.up_proj = Linear(width, hidden, bias, generator=generator)
        self.down_proj = Linear(hidden, width, bias, generator=generator)

    def forward(self, x: TensorLike) -> Tensor:
        return self.down_proj(ops.mul(ops.silu(self.gate_proj(x)), self.up_proj(x)))


class GELU(Module):
    def __init__(self, approximate: Literal["none", "tanh"] = "none") -> None:
        self.approximate = approximate

    def forward(self, x: TensorLike) -> Tensor:
        return ops.gelu(x, self.approximate)


class ReLU(Module):
    def forward(self, x: TensorLike) -> Tensor:
        return ops.relu(x)


class SiLU(Module):
    def forward(self, x: TensorLike) -> Tensor:
        return ops.silu(x)


class Tanh(Module):
    def forward(self, x: TensorLike) -> Tensor:
        return ops.tanh(x)


class Sigmoid(Module):
    def forward(self, x: TensorLike) -> Tensor:
        return ops.sigmoid(x)


class LeakyReLU(Module):
    def __init__(self, negative_slope: Number = 0.01) -> None:
        self.negative_slope = negative_slope

    def forward(self, x: TensorLike) -> Tensor:
        return functional.leaky_relu(x, self.negative_slope)


class Softplus(Module):
    def __init__(self, beta: Number = 1, threshold: Number = 20) -> None:
        self.beta, self.threshold = beta, threshold

    def forward(self, x: TensorLike) -> Tensor:
        return ops.softplus(x, self.beta, self.threshold)


class Softmax(Module):
    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def forward(self, x: TensorLike) -> Tensor:
        return ops.softmax(x, dim=self.dim)


class LogSoftmax(Module):
    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def forward(self, x: TensorLike) -> Tensor:
        return ops.log_softmax(x, self.dim)


class Identity(Module):
    def forward(self, x: TensorLike) -> Tensor:
        return as_tensor(x)
