"""Matrix products. Leading axes are batch axes, and broadcast."""

from math import prod

from exactgrad.backends.arrays import Array, Shape, broadcast_shapes, gather_axes
from exactgrad.backends.backend import Backend
from exactgrad.errors import ShapeError
from exactgrad.ops.define import Result, operation
from exactgrad.tape import Gradient
from exactgrad.tensors import Tensor, TensorLike, as_tensor


@operation
def matmul(be: Backend, a: Array, b: Array) -> Result:
    """a b. A 1-D a is one row and a 1-D b one column; the result lacks that axis."""
    return _matmul(be, a, b, "matmul")


@operation
def matvec(be: Backend, w: Array, x: Array) -> Result:
    if w.ndim < 2 or x.ndim != 1:
        raise ShapeError(f"matvec needs a matrix and a vector, not shapes {w.shape} and {x.shape}")
    return _matmul(be, w, x, "matvec")


@operation
def matmul_nt(be: Backend, a: Array, b: Array) -> Result:
    """a bᵀ, as one node."""
    _check_shapes("matmul_nt", a.shape, b.shape, b.shape[-1:] if b.ndim > 1 else None)
    left = a[None] if a.ndim == 1 else a
    y = _product(be, left, b.swapaxes(-1, -2))

    def backward(g: Array, da: Gradient, db: Gradient) -> None:
        g = g.reshape(shape)
        _add_product(be, da, left.shape, g, b)
        _add_product(be, db, b.shape, g.swapaxes(-1, -2), left)

    shape = y.shape
    return (y[..., 0, :] if a.ndim == 1 else y), backward


def dot(input: TensorLike, tensor: TensorLike) -> Tensor:
    return matmul(*_of_rank(1, "dot", input, tensor))


def outer(input: TensorLike, vec2: TensorLike) -> Tensor:
    a, b = _of_rank(1, "outer", input, vec2)
    return a.unsqueeze(1) * b


def mm(input: TensorLike, mat2: TensorLike) -> Tensor:
    return matmul(*_of_rank(2, "mm", input, mat2))


def bmm(input: TensorLike, mat2: TensorLike) -> Tensor:
    return matmul(*_of_rank(3, "bmm", input, mat2))


def _of_rank(rank: int, op: str, first: TensorLike, second: TensorLike) -> tuple[Tensor, Tensor]:
    a, b = as_tensor(first), as_tensor(second)
    if a.ndim != rank or b.ndim != rank:
        raise ShapeError(f"{op} needs two {rank}-D tensors, not shapes {a.shape} and {b.shape}")
    return a, b


def _matmul(be: Backend, a: Array, b: Array, op: str) -> Result:
    _check_shapes(op, a.shape, b.shape, b.shape[-2:][:1] or None)
    left = a[None] if a.ndim == 1 else a
    right = b[:, None] if b.ndim == 1 else b
    y = _product(be, left, right)

    def backward(g: Array, da: Gradient, db: Gradient) -> None:
        g = g.reshape(shape)
        _add_product(be, da, left.shape, g, right.swapaxes(-1, -2))
        _add_product(be, db, right.shape, left.swapaxes(-1, -2), g)

    shape = y.shape
    return y[..., 0 if a.ndim == 1 else slice(None), 0 if b.ndim == 1 else slice(None)], backward


def _check_shapes(op: str, a: Shape, b: Shape, summed_axis_of_b: Shape | None) -> None:
    batches = zip(reversed(a[:-2]), reversed(b[:-2]), strict=False)
    if a[-1:] != summed_axis_of_b or any(m != n and 1 not in (m, n) for m, n in batches):
        raise ShapeError(f"{op} cannot multiply shapes {a} and {b}")


def _product(be: Backend, a: Array, b: Array, start: Array | None = None) -> Array:
    if a.ndim == 2 or b.ndim > 2:
        return be.matmul(a, b, start)
    # One tall product has the same bits as a batch of short ones, and reads b once.
    rows, n = prod(a.shape[:-1]), b.shape[-1]
    start = None if start is None else start.reshape(rows, n)
    return be.matmul(a.reshape(rows, a.shape[-1]), b, start).reshape(*a.shape[:-1], n)


def _add_product(be: Backend, dx: Gradient, shape: Shape, a: Array, b: Array) -> None:
    """dx = Σ[dx] a b, for x of this shape. Batch axes that x was broadcast over join the sum."""
    if not dx.wanted:
        return
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    own_batch = (1,) * (len(batch) + 2 - len(shape)) + shape[:-2]
    joined = [axis for axis, size in enumerate(batch) if size != own_batch[axis]]
    if joined:
        a, b = (
            gather_axes(be.broadcast_to(x, batch + x.shape[-2:]), [*joined, len(batch) + 1])
            for x in (a, b.swapaxes(-1, -2))
        )
        b = b.swapaxes(-1, -2)
        batch = a.shape[:-2]
    start = None if dx.start is None else dx.start.reshape(batch + shape[-2:])
    dx.total = _product(be, a, b, start).reshape(dx.shape)
