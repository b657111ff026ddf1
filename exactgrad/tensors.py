"""The tensor: an array of binary32 values and, if it needs a gradient, its node on the tape."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import prod
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from exactgrad import softfloat as sf
from exactgrad.backends.arrays import (
    Array,
    Bits,
    Floats,
    Indices,
    Shape,
    canonical_bits,
    round_to_binary32,
)
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Formula, Number, select
from exactgrad.backends.selection import current_backend, imposed_backend, keeps_numbers_exact
from exactgrad.errors import ArgumentTypeError, ShapeError, TapeError
from exactgrad.shapes import Axes, checked_axes, checked_axis, unpacked, with_numpy_names
from exactgrad.suggestions import missing
from exactgrad.tape import Node, export, refuse_graph, sweep

# A tensor, or anything that `tensor` takes: a number, nested lists of them, a numpy array.
TensorLike: TypeAlias = Any
Mask: TypeAlias = NDArray[np.bool_]


class _Method:
    """The function of this name in `ops`, with the tensor as its first argument."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, tensor: Tensor | None, owner: type) -> Callable[..., Any]:
        method: Callable[..., Any] = getattr(ops, self.name).__get__(tensor, owner)
        return method


class Tensor:
    """Make one with `tensor`, `from_bits` or an operation. Its array is never changed in place."""

    __slots__ = ("__weakref__", "_array", "_node")
    __array_ufunc__ = None  # so that `numpy_array + tensor` comes to us, and np.exp(tensor) fails

    def __init__(self, data: TensorLike, requires_grad: bool = False) -> None:
        self._array: Array = data._array if isinstance(data, Tensor) else round_to_binary32(data)
        self._node: Node | None = Node("leaf", self.shape) if requires_grad else None

    @property
    def shape(self) -> Shape:
        shape: Shape = self._array.shape
        return shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[checked_axis(dim, self.ndim)]

    def numel(self) -> int:
        return prod(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise ArgumentTypeError("a tensor of shape () has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    # Values

    def bits(self) -> Bits:
        """A uint32 copy; every NaN is 7FC00000."""
        return canonical_bits(self._array)

    def numpy(self) -> Floats:
        """A float32 copy."""
        return self.bits().view(np.float32)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.numpy(), dtype)

    def item(self) -> float:
        if self.numel() != 1:
            raise ShapeError(f"a tensor of shape {self.shape} is not one number")
        return sf.to_float(self.bits().item())

    __float__ = item

    def __int__(self) -> int:
        return int(self.item())

    def __bool__(self) -> bool:
        return self.item() != 0

    def tolist(self) -> Any:
        return np.asarray(np.frompyfunc(sf.to_float, 1, 1)(self.bits()), dtype=object).tolist()

    def __repr__(self) -> str:
        decimals: Any = {"int": lambda bits: sf.to_decimal(int(bits))}
        values = np.array2string(self.bits(), separator=", ", prefix="tensor(", formatter=decimals)
        return f"tensor({values}{', requires_grad=True' if self.requires_grad else ''})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.is_leaf:
            raise TapeError("only a leaf can be copied or pickled: call detach() first")
        return type(self), (self.numpy(), self.requires_grad)

    def copy_(self, values: TensorLike) -> Tensor:
        """Give this leaf new values. Operations already on the tape keep the old ones."""
        array = as_tensor(values)._array
        if array.shape != self.shape:
            raise ShapeError(f"cannot copy shape {array.shape} into shape {self.shape}")
        if not self.is_leaf:
            raise TapeError("only a leaf can be given new values")
        self._array = array
        return self

    # Gradients

    @property
    def is_leaf(self) -> bool:
        return self._node is None or not self._node.operands

    @property
    def requires_grad(self) -> bool:
        return self._node is not None

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if bool(wanted) != self.requires_grad:
            if not self.is_leaf:
                raise TapeError("only a leaf can stop requiring a gradient: call detach()")
            self._node = Node("leaf", self.shape) if wanted else None

    def requires_grad_(self, wanted: bool = True) -> Tensor:
        self.requires_grad = wanted
        return self

    @property
    def grad(self) -> Any:
        """The gradient as a tensor, or None before any `backward()` has reached this leaf."""
        return None if self._node is None or self._node.grad is None else wrap(self._node.grad)

    @grad.setter
    def grad(self, gradient: TensorLike | None) -> None:
        if gradient is not None:
            self._tracked("take a .grad").grad = self._gradient_like(gradient)
        elif self._node is not None:
            self._node.grad = None

    def retain_grad(self) -> None:
        """Have `backward()` fill in `.grad` although this is no leaf."""
        self._tracked("keep a gradient").keeps_grad = True

    def detach(self) -> Tensor:
        return wrap(self._array)

    def backward(
        self,
        gradient: TensorLike | None = None,
        retain_graph: bool = False,
        create_graph: bool = False,
    ) -> None:
        """Add this tensor's gradient to the `.grad` of every leaf that it depends on."""
        refuse_graph(create_graph)
        node = self._tracked("run backward()")
        be = node.backend or current_backend()
        if gradient is not None:
            seed = be.kernels.adopt(self._gradient_like(gradient))
        elif self.numel() == 1:
            seed = be.constant(1).reshape(self.shape)
        else:
            raise ShapeError(f"backward() on shape {self.shape} needs a gradient of that shape")
        sweep(node, self._array, seed, be, retain_graph)

    def _tracked(self, action: str) -> Node:
        if self._node is None:
            raise TapeError(f"cannot {action}: nothing behind this tensor has requires_grad=True")
        return self._node

    def _gradient_like(self, gradient: TensorLike) -> Array:
        array = as_tensor(gradient)._array
        if array.shape != self.shape:
            raise ShapeError(f"a gradient of shape {array.shape} does not fit shape {self.shape}")
        return array

    # Operators and methods: each is the operation of that name.

    def __add__(self, other: TensorLike) -> Tensor:
        return ops.add(self, other)

    def __radd__(self, other: TensorLike) -> Tensor:
        return ops.add(other, self)

    def __sub__(self, other: TensorLike) -> Tensor:
        return ops.sub(self, other)

    def __rsub__(self, other: TensorLike) -> Tensor:
        return ops.sub(other, self)

    def __mul__(self, other: TensorLike) -> Tensor:
        return ops.mul(self, other)

    def __rmul__(self, other: TensorLike) -> Tensor:
        return ops.mul(other, self)

    def __truediv__(self, other: TensorLike) -> Tensor:
        return ops.div(self, other)

    def __rtruediv__(self, other: TensorLike) -> Tensor:
        return ops.div(other, self)

    def __pow__(self, other: TensorLike) -> Tensor:
        return ops.pow(self, other)

    def __rpow__(self, other: TensorLike) -> Tensor:
        return ops.pow(other, self)

    def __matmul__(self, other: TensorLike) -> Tensor:
        return ops.matmul(self, other)

    def __rmatmul__(self, other: TensorLike) -> Tensor:
        return ops.matmul(other, self)

    def __pos__(self) -> Tensor:
        return self

    def __neg__(self) -> Tensor:
        return ops.neg(self)

    def __abs__(self) -> Tensor:
        return ops.abs(self)

    def __iadd__(self, other: TensorLike) -> Tensor:
        return self._updated(self + other)

    def __isub__(self, other: TensorLike) -> Tensor:
        return self._updated(self - other)

    def __imul__(self, other: TensorLike) -> Tensor:
        return self._updated(self * other)

    def __itruediv__(self, other: TensorLike) -> Tensor:
        return self._updated(self / other)

    def _updated(self, result: Tensor) -> Tensor:
        """`w -= lr * w.grad` updates a parameter. For any other tensor it rebinds the name."""
        if not (self.requires_grad and self.is_leaf):
            return result
        if result.requires_grad:
            raise TapeError("update a leaf that requires a gradient inside `with no_grad():`")
        return self.copy_(result)

    def __lt__(self, other: TensorLike) -> Mask:
        return _compare(lambda a, b: select(a < b, 1, 0), self, other)

    def __le__(self, other: TensorLike) -> Mask:
        return _compare(lambda a, b: select(a <= b, 1, 0), self, other)

    def __gt__(self, other: TensorLike) -> Mask:
        return _compare(lambda a, b: select(a < b, 1, 0), other, self)

    def __ge__(self, other: TensorLike) -> Mask:
        return _compare(lambda a, b: select(a <= b, 1, 0), other, self)

    def __eq__(self, other: object) -> Any:
        if not isinstance(other, Tensor | Real | np.ndarray | list | tuple):
            return NotImplemented
        return _compare(lambda a, b: select(a == b, 1, 0), self, other)

    def __ne__(self, other: object) -> Any:
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else ~equal

    __hash__ = object.__hash__

    def __getitem__(self, index: Any) -> Tensor:
        return ops.index(self, index)

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        return ops.reshape(self, unpacked(shape))

    view = reshape

    def expand(self, *shape: int | Sequence[int]) -> Tensor:
        return ops.broadcast_to(self, unpacked(shape))

    def permute(self, *dims: int | Sequence[int]) -> Tensor:
        return ops.permute(self, unpacked(dims))

    def transpose(self, dim0: int = -2, dim1: int = -1) -> Tensor:
        return ops.transpose(self, dim0, dim1)

    @property
    def T(self) -> Tensor:
        """The last two axes swapped."""
        return self.transpose() if self.ndim > 1 else self

    def t(self) -> Tensor:
        if self.ndim > 2:
            raise ShapeError(f"t() takes at most two axes, not shape {self.shape}: use transpose")
        return self.T

    @with_numpy_names
    def split(self, split_size: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
        return ops.split(self, split_size, dim)

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Tensor:
        shape = self.shape or (1,)
        first, last = (checked_axis(dim, len(shape)) for dim in (start_dim, end_dim))
        if first > last:
            raise ShapeError(f"cannot flatten shape {shape} from axis {first} back to axis {last}")
        return self.reshape(*shape[:first], prod(shape[first : last + 1]), *shape[last + 1 :])

    def unsqueeze(self, dim: int) -> Tensor:
        axis = checked_axis(dim, self.ndim + 1)
        return self.reshape(*self.shape[:axis], 1, *self.shape[axis:])

    def squeeze(self, dim: Axes = None) -> Tensor:
        axes = checked_axes(dim, self.ndim)
        return self.reshape([n for axis, n in enumerate(self.shape) if n != 1 or axis not in axes])

    @with_numpy_names
    def sum(self, dim: Axes = None, keepdim: bool = False) -> Tensor:
        return ops.sum(self, dim, keepdim)

    @with_numpy_names
    def mean(self, dim: Axes = None, keepdim: bool = False) -> Tensor:
        return ops.mean(self, dim, keepdim)

    @with_numpy_names
    def max(self, dim: Axes = None, keepdim: bool = False) -> Tensor:
        return ops.max(self, dim, keepdim)

    @with_numpy_names
    def argmax(self, dim: int | None = None, keepdim: bool = False) -> Indices:
        return ops.argmax(self, dim, keepdim)

    @with_numpy_names
    def topk(self, k: int, dim: int = -1, largest: bool = True) -> ops.TopK:
        return ops.topk(self, k, dim, largest)

    @with_numpy_names
    def index_add(self, dim: int, index: Any, source: TensorLike) -> Tensor:
        return ops.index_add(self, dim, index, source)

    @with_numpy_names
    def index_copy(self, dim: int, index: Any, source: TensorLike) -> Tensor:
        return ops.index_copy(self, dim, index, source)

    def round_to(self, format: str, *, flush_to_zero: bool = False) -> Tensor:
        return ops.round_to(self, format, flush_to_zero=flush_to_zero)

    def exp(self) -> Tensor:
        return ops.exp(self)

    def log(self) -> Tensor:
        return ops.log(self)

    def sqrt(self) -> Tensor:
        return ops.sqrt(self)

    def tanh(self) -> Tensor:
        return ops.tanh(self)

    def relu(self) -> Tensor:
        return ops.relu(self)

    def sigmoid(self) -> Tensor:
        return ops.sigmoid(self)

    def softmax(self, dim: int = -1) -> Tensor:
        return ops.softmax(self, dim=dim)

    abs, pow = __abs__, __pow__
    add = _Method()
    sub = _Method()
    mul = _Method()
    div = _Method()
    neg = _Method()
    maximum = _Method()
    minimum = _Method()
    clamp = _Method()
    masked_fill = _Method()
    tril = _Method()
    triu = _Method()
    sin = _Method()
    cos = _Method()
    erf = _Method()
    log1p = _Method()
    expm1 = _Method()
    softplus = _Method()
    log_softmax = _Method()
    logsumexp = _Method()
    min = _Method()
    argmin = _Method()
    sort = _Method()
    argsort = _Method()
    var = _Method()
    std = _Method()
    norm = _Method()
    cumsum = _Method()
    matmul = _Method()
    mm = _Method()
    bmm = _Method()
    dot = _Method()
    outer = _Method()
    clone = _Method()
    chunk = _Method()
    isnan = _Method()
    equal = _Method()
    allclose = _Method()

    def clip(self, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
        return ops.clamp(self, min, max)

    def square(self) -> Tensor:
        return self * self

    if not TYPE_CHECKING:  # or a type checker would take any name for an attribute

        def __getattr__(self, name):
            raise missing("Tensor", name)

        def __setitem__(self, index, value):
            raise ArgumentTypeError(
                "a tensor is never changed in place: use where, masked_fill, index_copy or concat"
            )

        # A tensor is always float32, on no device of its own, and has no visible strides.
        def contiguous(self):
            return self

        float = cpu = contiguous


def wrap(array: Array, node: Node | None = None) -> Tensor:
    """A tensor round a backend's array, with no copy."""
    tensor = Tensor.__new__(Tensor)
    tensor._array, tensor._node = array, node
    return tensor


def as_tensor(value: TensorLike) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if _hides_gradient(value):
        raise ArgumentTypeError("a list of tensors would lose their gradients: stack() them")
    if keeps_numbers_exact() and isinstance(value, Number):
        return wrap(current_backend().constant(value))
    return Tensor(value)


def _hides_gradient(value: TensorLike) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_hides_gradient, value))
    return isinstance(value, Tensor) and value.requires_grad


def array_of(value: TensorLike, be: Backend) -> Array:
    """A tensor's values as that backend's kind of array, off the tape. They then stay there."""
    tensor = as_tensor(value)
    array = be.kernels.adopt(tensor._array)
    if array is not tensor._array and imposed_backend() is None:
        tensor._array = array
    return array


def node_of(tensor: Tensor) -> Node | None:
    return tensor._node


def _compare(formula: Formula, a: TensorLike, b: TensorLike) -> Mask:
    be = current_backend()
    ones = be.map(formula, array_of(a, be), array_of(b, be))
    return export(np.asarray(canonical_bits(ones) != 0))


# Tensors and operations are one layer: each needs the other, but only when called.
from exactgrad import ops  # noqa: E402
