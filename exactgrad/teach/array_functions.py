"""Calls a user's numpy, PyTorch or exactgrad function on numpy arrays, and gets arrays back.

Each call gets its own copies, so it may edit them. An array of objects holds high precision.
"""

import operator
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np

from exactgrad.backends.arrays import Shape
from exactgrad.backends.precise import PreciseKernels
from exactgrad.backends.precise.arrays import each
from exactgrad.backends.precise.reals import OPERATIONS, Real, mp
from exactgrad.teach.user_functions import precisely
from exactgrad.tensors import Tensor, wrap

ArrayFunction: TypeAlias = Callable[[Sequence[Any]], Any]


def is_pytorch(x: Any) -> bool:
    return "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor)


def is_real(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype.kind in "fO"


def as_array(x: Any) -> Any:
    """An input as an array of binary64 numbers, integers or booleans; a setting as it is."""
    if is_pytorch(x):
        x = (x.double() if x.is_floating_point() else x).detach().cpu().numpy()
    elif not isinstance(x, Tensor | np.ndarray | np.floating | float | list):
        return x
    try:
        array = np.asarray(x)
    except ValueError:  # a ragged list
        return x
    if array.dtype.kind == "f":
        return array.astype(np.float64)
    return array if array.dtype.kind in "iub" else x


def adapted(
    function: Callable[..., Any], arguments: Sequence[Any], like: Sequence[Any]
) -> ArrayFunction:
    """The function, in the first library whose arrays it takes. That of `like` is tried first."""
    libraries = [_in_numpy, *[_in_pytorch] * ("torch" in sys.modules), _in_exactgrad]
    if any(map(is_pytorch, like)):
        libraries.sort(key=lambda library: library is not _in_pytorch)
    errors: list[Exception] = []
    for library in libraries:
        try:
            library(function, arguments)
        except Exception as error:
            errors.append(error)
        else:
            return partial(library, function)
    # Another library's arrays fail by their type, so any other error is the function's own.
    raise min(errors, key=is_type_error)


def is_type_error(error: BaseException) -> bool:
    return any(isinstance(e, TypeError | AttributeError) for e in (error, error.__cause__))


@contextmanager
def quietly() -> Iterator[None]:
    """Steps leave the domain and overflow, which is not the user's doing."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        yield


def _arrays_in(result: Any, convert: Callable[[Any], Any] = lambda x: x) -> Any:
    if isinstance(result, tuple | list):
        parts = [_arrays_in(part, convert) for part in result]
        return parts if isinstance(result, list) else tuple(parts)
    if isinstance(result, dict):
        return {key: _arrays_in(part, convert) for key, part in result.items()}
    result = convert(result)
    if is_pytorch(result):
        is_bfloat16 = result.dtype == sys.modules["torch"].bfloat16  # which numpy lacks
        result = (result.half() if is_bfloat16 else result).detach().cpu().numpy()
    if not isinstance(result, np.ndarray | np.number | float | int | _Number):
        return result
    array = np.array(result)
    return each(_real, array) if array.dtype == object else array


def _refuse_tensor(y: Any) -> Any:
    if isinstance(y, Tensor):
        raise TypeError("the function computes with exactgrad, which would round these inputs")
    return y


def shapes_in(result: Any) -> list[Shape]:
    """Of all the real numbers that a function returned, in whichever library."""
    if isinstance(result, list) and is_real(array := as_array(_floats_only(result))):
        return [array.shape]
    if isinstance(result, tuple | list | dict):
        parts = result.values() if isinstance(result, dict) else result
        return [shape for part in parts for shape in shapes_in(part)]
    return [array.shape] if is_real(array := as_array(result)) else []


def _floats_only(x: Any) -> Any:
    """A list of tensors is several results, and one of floats is one."""
    return list(map(_floats_only, x)) if isinstance(x, list) else x if type(x) is float else ""


# numpy


class _Number:
    """A high-precision element of a numpy array. It has no `float()`, so no cast can round it."""

    def __init__(self, value: Real) -> None:
        self.value = value

    def __bool__(self) -> bool:
        return bool(self.value)


def _real(x: Any) -> Real:
    return x.value if isinstance(x, _Number) else mp.mpf(x.item() if hasattr(x, "item") else x)


def _method(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        if any(isinstance(x, np.ndarray) for x in operands):
            return NotImplemented
        result = function(*map(_real, operands[::-1] if is_reflected else operands))
        return result if isinstance(result, bool) else _Number(result)

    return method


for _name in ("add", "sub", "mul", "truediv", "pow"):
    _function = OPERATIONS[_name.removeprefix("true")]
    setattr(_Number, f"__{_name}__", _method(_function))
    setattr(_Number, f"__r{_name}__", _method(_function, is_reflected=True))
for _name in ("neg", "pos", "abs", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(_Number, f"__{_name}__", _method(getattr(operator, _name)))
# np.exp calls each element's exp(), and so on.
for _name in ("sqrt", "exp", "log", "sin", "cos", "tanh", "log1p", "expm1", "cosh", "sinh"):
    setattr(_Number, _name, _method(OPERATIONS.get(_name) or getattr(mp, _name)))
setattr(_Number, "conjugate", _method(operator.pos))  # noqa: B010


def _in_numpy(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    def own(x: Any) -> Any:
        if not isinstance(x, np.ndarray):
            return x
        return (each(_Number, x) if x.dtype == object else x.copy())[()]

    return _arrays_in(function(*map(own, arguments)), _refuse_tensor)


# exactgrad


def _in_exactgrad(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    kernels = PreciseKernels()
    is_precise = any(is_real(x) and x.dtype == object for x in arguments)

    def values(y: Any) -> Any:
        if not isinstance(y, Tensor):
            return y
        reals = kernels.adopt(y._array).values
        return reals if is_precise else reals.astype(np.float64)

    tensors = [wrap(kernels.array(each(mp.mpf, x))) if is_real(x) else x for x in arguments]
    return _arrays_in(precisely(kernels, lambda: function(*tensors)), values)


# PyTorch


@cache
def _widening() -> Any:
    torch = sys.modules["torch"]

    def widened(x: Any) -> Any:
        return x.double() if is_pytorch(x) and x.is_floating_point() else x

    class Widening(torch.overrides.TorchFunctionMode):  # type: ignore[misc,name-defined]
        """Lets binary64 inputs meet a layer's binary32 weights."""

        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            try:
                return func(*args, **(kwargs or {}))
            except RuntimeError:
                name = getattr(func, "__name__", "_")
                if name.endswith("_") and name != "__matmul__":  # it would edit a copy
                    raise
                return func(
                    *map(widened, args), **{k: widened(x) for k, x in (kwargs or {}).items()}
                )

    return Widening


@contextmanager
def _pytorch_in_binary64() -> Iterator[Any]:
    torch = sys.modules["torch"]
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield torch
    finally:
        torch.set_default_dtype(default)


def _call_pytorch(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    torch = sys.modules["torch"]
    tensors = [torch.tensor(x.copy()) if isinstance(x, np.ndarray) else x for x in arguments]
    with _widening()():
        return function(*tensors)


def _in_pytorch(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    with _pytorch_in_binary64():
        return _arrays_in(_call_pytorch(function, arguments), _refuse_tensor)


class Autograd:
    """A PyTorch function and its own gradient, by the inputs at `places`."""

    def __init__(self, function: Callable[..., Any], places: Sequence[int]) -> None:
        self._function, self._places = function, places

    def _call(self, torch: Any, arguments: Sequence[Any]) -> tuple[list[Any], Any]:
        leaves = {i: torch.tensor(arguments[i], requires_grad=True) for i in self._places}
        inputs = [leaves[i].clone() if i in leaves else x for i, x in enumerate(arguments)]
        return list(leaves.values()), _call_pytorch(self._function, inputs)

    def _run(self, torch: Any, arguments: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        leaves, result = self._call(torch, arguments)
        parts = result if isinstance(result, tuple | list) else [result]
        outputs = [y for y in parts if is_pytorch(y) and y.is_floating_point()]
        if not outputs:
            raise TypeError(f"the function must return a tensor, not {type(result).__name__}")
        return leaves, outputs

    def shapes(self, arguments: Sequence[Any]) -> list[Shape]:
        with _pytorch_in_binary64() as torch:
            return shapes_in(self._call(torch, arguments)[1])

    def value(self, arguments: Sequence[Any]) -> Any:
        with _pytorch_in_binary64() as torch:
            outputs = _arrays_in(self._run(torch, arguments)[1])
        return outputs[0] if len(outputs) == 1 else np.concatenate([y.ravel() for y in outputs])

    def gradient(self, arguments: Sequence[Any]) -> Any:
        """The last argument is the gradient of `value`."""
        with _pytorch_in_binary64() as torch:
            leaves, outputs = self._run(torch, arguments[:-1])
            y = torch.cat([y.reshape(-1) for y in outputs])
            found = [None] * len(leaves)
            if y.requires_grad:
                g = torch.tensor(arguments[-1]).reshape(-1)
                # Given tensors and not their edges, grad() would switch the widening off.
                root, *edges = map(torch.autograd.graph.get_gradient_edge, [y, *leaves])
                with _widening()():
                    found = torch.autograd.grad([root], edges, [g], allow_unused=True)
            pairs = zip(leaves, found, strict=True)
            return _arrays_in(tuple(torch.zeros_like(x) if dx is None else dx for x, dx in pairs))

    def has_own_backward(self, arguments: Sequence[Any]) -> bool:
        """Whether the function applies a `torch.autograd.Function`."""
        with _pytorch_in_binary64() as torch:
            nodes = _behind(self._run(torch, arguments)[1])
        return any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in nodes)

    def has_other_leaves(self, arguments: Sequence[Any]) -> bool:
        """Whether a gradient also reaches tensors that are no arguments, such as parameters."""
        with _pytorch_in_binary64() as torch:
            leaves, outputs = self._run(torch, arguments)
        reached = [node.variable for node in _behind(outputs) if hasattr(node, "variable")]
        return any(all(x is not leaf for leaf in leaves) for x in reached)


def _behind(outputs: Sequence[Any]) -> set[Any]:
    """The nodes of PyTorch's graph."""
    pending, seen = [y.grad_fn for y in outputs], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return seen
