"""The function that a name such as `numpy.sum` or `file.py:function` stands for."""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from numbers import Real
from typing import Any

import numpy as np

import exactgrad as eg
from exactgrad.backends.arrays import Array
from exactgrad.errors import ArgumentError, MissingDependencyError
from exactgrad.goldens.scripts import ScriptError, script_function
from exactgrad.goldens.scripts import script_of as script_of
from exactgrad.reveal.probes import Box, check_terms

_FORMS = "as in numpy.sum or file.py:function"
_NICKNAMES = {"np": "numpy", "eg": "exactgrad"}


@contextmanager
def opened(target: str, n: int, order: str | None = None) -> Iterator[Box]:
    """`order` is for whatever the function computes with exactgrad."""
    check_terms(n)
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
) -> Box:
    def call(*arrays: Array) -> float:
        try:
            result = function(*map(convert, arrays))
        except (Exception, SystemExit) as error:
            raise ScriptError(describe(error)) from error
        return _number(target, result)

    if not callable(function):
        raise ArgumentError(f"{target} is not a function")
    return Box(call, _takes_two(target, function, call, n), n)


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
