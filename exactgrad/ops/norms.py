"""Normalisation of rows: to a root mean square of 1, to a variance of 1, or to a sum of 1."""

from exactgrad.arith import softmax as formulas
from exactgrad.arith.norms import layer_norm, layer_norm_backward, rms_norm, rms_norm_backward
from exactgrad.arith.softmax import safe_softmax, safe_softmax_backward
from exactgrad.backends.arrays import Array
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Number
from exactgrad.backends.spans import causal_rows
from exactgrad.errors import ArgumentError, ShapeError
from exactgrad.ops.define import Result, operation
from exactgrad.shapes import checked_axis, flag, plain_number, with_numpy_names
from exactgrad.tape import Gradient
from exactgrad.tensors import Tensor, TensorLike, as_tensor


@operation
def rmsnorm(be: Backend, x: Array, eps: Number = 1e-6) -> Result:
    """x / sqrt(mean(x²) + eps)."""
    y, *statistics = rms_norm(be, x, be.constant(plain_number(eps, "eps")))

    def backward(g: Array, dx: Gradient) -> None:
        dx.add_rows(rms_norm_backward, g, x, y, *statistics)

    return y, backward


@operation
def layernorm(be: Backend, x: Array, eps: Number = 1e-5) -> Result:
    """(x − mean(x)) / sqrt(variance(x) + eps)."""
    y, d = layer_norm(be, x, be.constant(plain_number(eps, "eps")))

    def backward(g: Array, dx: Gradient) -> None:
        dx.add_rows(layer_norm_backward, g, y, d)

    return y, backward


@with_numpy_names
def softmax(x: TensorLike, causal: bool = False, *, dim: int = -1) -> Tensor:
    """With `causal`, row i covers the columns j ≤ i + (columns − rows)."""
    # PyTorch's second argument is an axis.
    causal = flag(causal, "softmax takes dim= for other than the last axis; its `causal`")
    x = as_tensor(x)
    if dim == -1 or checked_axis(dim, x.ndim) == x.ndim - 1:
        return _softmax(x, causal)
    if causal:
        raise ArgumentError("a causal softmax works on the last axis only")
    return _softmax(x.transpose(dim, -1)).transpose(dim, -1)


@operation
def _softmax(be: Backend, x: Array, causal: bool = False) -> Result:
    if x.ndim < (2 if causal else 1):
        raise ShapeError(f"{'causal ' * causal}softmax has too few axes in shape {x.shape}")
    spans = causal_rows(*x.shape[-2:]) if causal else None
    y, m, _ = safe_softmax(be, x, spans=spans)

    def backward(g: Array, dx: Gradient) -> None:
        dx.add_rows(safe_softmax_backward, g, y, m, spans=spans)

    return y, backward


@with_numpy_names
@operation
def log_softmax(be: Backend, input: Array, dim: int = -1) -> Result:
    axis = checked_axis(dim, input.ndim)
    y = formulas.log_softmax(be, input.swapaxes(axis, -1))

    def backward(g: Array, dx: Gradient) -> None:
        dx.add_array(formulas.log_softmax_backward(be, g.swapaxes(axis, -1), y).swapaxes(axis, -1))

    return y.swapaxes(axis, -1), backward
