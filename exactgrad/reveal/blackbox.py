"""A function known only by its results, under a name such as `numpy.sum` or `file.py:function`."""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

import exactgrad as eg
from exactgrad.backends.arrays import Array
from exactgrad.errors import ArgumentError, MissingDependencyError
from exactgrad.goldens.scripts import script_function, script_of
from exactgrad.scripts.script import ScriptError

_FORMS = "as in numpy.sum or file.py:function"
_NICKNAMES = {"np": "numpy", "eg": "exactgrad"}

_MIN_TERMS, _MAX_TERMS = 3, 1 << 16
_ALIGNMENT = 64

# The terms of a sum, or the two factors of a dot product's terms.
Inputs: TypeAlias = tuple[Array, ...]


class BlackBox:
    def __init__(self, function: Callable[..., float], is_dot: bool, n: int) -> None:
        _check_terms(n)
        self.is_dot, self.n, self.calls = is_dot, n, 0
        self.kind = "dot product" if is_dot else "sum"
        self._function = function
        self._ones = np.ones(n, np.float32)
        self._arguments = [_aligned(n) for _ in range(1 + is_dot)]

    def __call__(self, inputs: Inputs) -> float:
        # Copies, because the function may overwrite its arguments.
        for argument, values in zip(self._arguments, inputs, strict=True):
            argument[:] = values
        self.calls += 1
        return self._function(*self._arguments)

    def total(self, terms: Array) -> float:
        return self((terms, self._ones) if self.is_dot else (terms,))

    def sparse(self, terms: Mapping[int, float], factors: Mapping[int, float] = {}) -> float:
        """Every other term is 0, and every other factor 1."""
        a, b = np.zeros(self.n, np.float32), self._ones.copy()
        for array, values in ((a, terms), (b, factors)):
            for index, value in values.items():
                array[index] = value
        return self((a, b) if self.is_dot else (a,))


@contextmanager
def opened(target: str, n: int, order: str | None = None) -> Iterator[BlackBox]:
    """`order` is for whatever the function computes with exactgrad."""
    _check_terms(n)
    path, package = script_of(target), target.replace(":", ".").partition(".")[0]
    if order is not None and path is None and package != "exactgrad":
        raise ArgumentError(f"an order is for exactgrad's own sums; it cannot change {target}")
    # The probes overflow a narrow format on purpose.
    with eg.use_order("runs" if order is None else order), np.errstate(all="ignore"):
        if path is None:
            function = _imported(target, package)
            yield _box(target, function, n, _converter(package), _library_failure(target))
            return
        with script_function(target) as (function, describe):
            yield _box(target, function, n, np.asarray, describe)


def _imported(target: str, package: str) -> Any:
    if not package.isidentifier() or package == target:
        raise ArgumentError(f"{target!r} is not the full name of a function, {_FORMS}")
    if package not in sys.modules and find_spec(package) is None:
        if package in _NICKNAMES:
            raise ArgumentError(f"write {_NICKNAMES[package]} in full, not {package}")
        raise MissingDependencyError(
            f"{target} needs the package {package}, which is not installed"
        )
    try:
        return pkgutil.resolve_name(target)
    except (Exception, SystemExit) as error:
        raise ArgumentError(f"cannot load {target}: {_first_line(error)}") from error


def _converter(package: str) -> Callable[[Array], Any]:
    converters = {"torch": "torch.from_numpy", "exactgrad": "exactgrad.tensor"}
    convert: Callable[[Array], Any] = pkgutil.resolve_name(converters.get(package, "numpy.asarray"))
    return convert


def _library_failure(target: str) -> Callable[[BaseException], str]:
    return lambda error: f"{target} failed: {type(error).__name__}: {_first_line(error)}"


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def _box(
    target: str,
    function: Any,
    n: int,
    convert: Callable[[Array], Any],
    describe: Callable[[BaseException], str],
) -> BlackBox:
    def call(*arrays: Array) -> float:
        try:
            result = function(*map(convert, arrays))
        except (Exception, SystemExit) as error:
            raise ScriptError(describe(error)) from error
        return _number(target, result)

    if not callable(function):
        raise ArgumentError(f"{target} is not a function")
    return BlackBox(call, _takes_two(target, function, call, n), n)


def _takes_two(target: str, function: Any, call: Callable[..., float], n: int) -> bool:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        signature = None
    counts = [count for count in (1, 2) if signature is None or _binds(signature, count)]
    if not counts:
        raise ArgumentError(f"{target} must take one array (a sum) or two (a dot product)")
    if len(counts) == 1:
        return counts == [2]
    # Compiled functions and wrappers do not say, so try.
    try:
        call(np.ones(n, np.float32))
    except ScriptError as error:
        if isinstance(error.__cause__, TypeError):
            with suppress(ScriptError):
                call(np.ones(n, np.float32), np.ones(n, np.float32))
                return True
        raise
    return False


def _binds(signature: inspect.Signature, count: int) -> bool:
    with suppress(TypeError):
        signature.bind(*range(count))
        return True
    return False


def _number(target: str, result: Any) -> float:
    with suppress(AttributeError, TypeError, ValueError, RuntimeError):
        result = result.item()
    if not isinstance(result, Real):
        shape = f" of shape {tuple(result.shape)}" if hasattr(result, "shape") else ""
        raise ArgumentError(f"{target} must return one number, not {type(result).__name__}{shape}")
    try:
        return float(result)
    except OverflowError:
        raise ArgumentError(f"{target} returned a number too large for a float") from None


def _check_terms(n: int) -> None:
    if not _MIN_TERMS <= n <= _MAX_TERMS:
        raise ArgumentError(f"the number of terms must be from {_MIN_TERMS} to {_MAX_TERMS:,}")


def _aligned(n: int) -> Array:
    """Some kernels add in another order when an array starts at another address."""
    room = np.zeros(n + _ALIGNMENT, np.float32)
    first = -room.ctypes.data % _ALIGNMENT // room.itemsize
    return room[first : first + n]
