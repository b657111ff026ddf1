"""A gradient that is not on the tape, and its function: how a user's code is to be called."""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, combinations, islice
from math import nan
from typing import Any

import numpy as np

from exactgrad.backends.arrays import Shape
from exactgrad.errors import ArgumentError, ArgumentTypeError
from exactgrad.teach.array_functions import (
    ArrayFunction,
    Autograd,
    adapted,
    as_array,
    is_pytorch,
    is_real,
)
from exactgrad.teach.differences import (
    Doubles,
)
from exactgrad.teach.user_functions import parameter_names

_NAME_OF_G = re.compile(r"g|grad|d_?(y|out|output)|grad_(y|out|output)|upstream\w*")


@dataclass(frozen=True)
class Claim:
    """A function and its claimed gradient. The inputs at `places` hold the variables."""

    f: ArrayFunction
    df: ArrayFunction  # of the arguments and g; it gives an array for each place
    arguments: Sequence[Any]
    names: Sequence[str]
    places: Sequence[int]
    takes_g: bool = True
    notes: tuple[str, ...] = ()

    @cached_property
    def spans(self) -> dict[int, slice]:
        sizes = {i: self.arguments[i].size for i in self.places}
        ends = accumulate(sizes.values())
        return {i: slice(end - n, end) for (i, n), end in zip(sizes.items(), ends, strict=True)}

    def at(self, x: Any) -> list[Any]:
        return [
            x[self.spans[i]].reshape(argument.shape) if i in self.spans else argument
            for i, argument in enumerate(self.arguments)
        ]

    @property
    def variables(self) -> Doubles:
        return np.concatenate([self.arguments[i].ravel() for i in self.places])

    def gradients(self, x: Any, g: Any) -> list[Any]:
        """Axes of size 1 in front, as `keepdims` leaves them, are no mistake."""
        shapes = [self.arguments[i].shape for i in self.places]
        return [
            dx.reshape(shape) if _unpadded(dx.shape) == _unpadded(shape) else dx
            for dx, shape in zip(self.df([*self.at(x), g]), shapes, strict=True)
        ]

    def rule(self, x: Any, g: Any) -> Any:
        """The gradients end to end, with NaN for one of another shape than its input."""
        pairs = zip(self.gradients(x, g), (self.arguments[i] for i in self.places), strict=True)
        parts = [dx.ravel() if dx.shape == v.shape else np.full(v.size, nan) for dx, v in pairs]
        return np.concatenate(parts).astype(x.dtype)


def with_gradient(f: Callable[..., Any], df: Callable[..., Any], inputs: Sequence[Any]) -> Claim:
    names, given = parameter_names(f, len(inputs)), [as_array(x) for x in inputs]
    takes_g = _takes_g(df, names)
    of_f: list[Exception] = []
    of_df: list[Exception] = []
    for arguments in _readings(given):
        errors = of_f
        try:
            function = adapted(f, arguments, inputs)
            result = function(arguments)
            g, errors = [np.ones(_value_in(result).shape)] * takes_g, of_df
            gradient = adapted(df, [*arguments, *g], inputs)
            break
        except Exception as error:
            errors.append(error)
    else:
        raise _likeliest(of_df or of_f, given)

    def gradients(call: Sequence[Any]) -> list[Any]:
        function(call[:-1])  # a layer's backward reads what its forward kept
        return _one_for_each(gradient(call if takes_g else call[:-1]), names, given, arguments)

    found = gradients([*arguments, np.ones(_value_in(result).shape)])
    places = [i for i, dx in enumerate(found) if dx is not None and is_real(arguments[i])]
    if not places:
        raise ArgumentError("the gradient function gave no gradient: does it lack a return?")
    for name, x, dx in zip(names, arguments, found, strict=True):
        if dx is not None and isinstance(x, dict | tuple | list):
            raise ArgumentError(
                f"{name} has a gradient, but a {type(x).__name__} cannot be varied: "
                "make each of its arrays an argument"
            )
    notes = []
    if skipped := [names[i] for i, x in enumerate(arguments) if is_real(x) and i not in places]:
        notes.append(f"not checked, as no gradient was given: {', '.join(skipped)}")
    if isinstance(result, tuple):
        notes.append(
            f"the function returned {len(result)} outputs; the first is taken as its value"
        )
    return Claim(
        lambda call: _value_in(function(call)),
        lambda call: [np.asarray(dx) for i, dx in enumerate(gradients(call)) if i in places],
        *(arguments, names, places, takes_g, tuple(notes)),
    )


def with_autograd(f: Callable[..., Any], inputs: Sequence[Any]) -> tuple[Claim, Autograd]:
    names, tensors = parameter_names(f, len(inputs)), [x for x in inputs if is_pytorch(x)]
    # Beside PyTorch's tensors, a plain number is a setting.
    given = [x if tensors and isinstance(x, float) else as_array(x) for x in inputs]
    wanted = [i for i, x in enumerate(inputs) if getattr(x, "requires_grad", False)]
    errors = []
    for arguments in [given] if tensors and any(map(is_real, given)) else _readings(given):
        places = wanted or [i for i, x in enumerate(arguments) if is_real(x)]
        autograd = Autograd(f, places)
        try:
            autograd.value(arguments)
            return Claim(autograd.value, autograd.gradient, arguments, names, places), autograd
        except Exception as error:
            errors.append(error)
    raise _likeliest(errors, given)


def _readings(given: Sequence[Any]) -> Iterator[list[Any]]:
    """[1, 2] may be numbers or ids. First all are read as numbers, then fewer and fewer."""
    whole = [
        i
        for i, x in enumerate(given)
        if type(x) is int or (isinstance(x, np.ndarray | np.integer) and x.dtype.kind in "iu")
    ]
    subsets = (chosen for n in range(len(whole), 0, -1) for chosen in combinations(whole, n))
    for chosen in [*islice(subsets, 64), ()]:
        yield [np.array(x, np.float64) if i in chosen else x for i, x in enumerate(given)]


def _likeliest(errors: Sequence[Exception], given: Sequence[Any]) -> Exception:
    """Of the readings' errors, the one that is least likely to come from a wrong reading."""
    if any(map(is_real, given)):
        return errors[-1]
    return min(errors, key=lambda error: isinstance(error.__cause__ or error, IndexError))


def _takes_g(df: Callable[..., Any], names: Sequence[str]) -> bool:
    needed, count = parameter_names(df), len(names)
    is_shuffled = set(names) <= set(needed)
    for i, (name, wanted) in enumerate(zip(needed, names, strict=False)):
        is_no_input = name not in names and (name == "cache" or _NAME_OF_G.fullmatch(name))
        if name != wanted and (is_shuffled or is_no_input):
            raise ArgumentError(
                f"the gradient function takes {name} {f'in place of {wanted}' if i else 'first'}: "
                f"it must take the inputs, {', '.join(names)}, and then the output's gradient"
            )
    optional = list(inspect.signature(df).parameters)[count : count + 1]
    takes_g = len(needed) == count + 1 or any(map(_NAME_OF_G.fullmatch, optional))
    try:
        inspect.signature(df).bind(*range(count + takes_g))
    except TypeError:
        raise ArgumentError(
            f"the gradient function must take the inputs, {', '.join(names)}, "
            "and may then take the output's gradient"
        ) from None
    return takes_g


def _value_in(result: Any) -> Any:
    """Of `(loss, gradient)` or `(out, cache)`, the first."""
    value = result[0] if isinstance(result, tuple) and result else result
    if np.asarray(value).dtype.kind not in "fiuO" or not isinstance(value, np.ndarray | list):
        raise ArgumentTypeError(f"the function must return real numbers, not {value!r:.40}")
    return np.asarray(value)


def _one_for_each(
    result: Any, names: Sequence[str], given: Sequence[Any], arguments: Sequence[Any]
) -> list[Any]:
    """A gradient or None for each input. Those of ids and settings may have been left out."""
    if isinstance(result, dict):
        if unknown := [key for key in result if key not in names]:
            raise ArgumentError(f"there is a gradient for {unknown[0]!r}, but no such input")
        return [result.get(name) for name in names]
    if is_stacked(result, arguments):
        return list(result)
    # For a single input, a list of numbers is its gradient.
    is_several = isinstance(result, tuple) or (
        isinstance(result, list)
        and (
            len(result) == 1 or sum(map(is_real, arguments)) > 1 or any(dx is None for dx in result)
        )
    )
    found = list(result) if is_several else [result]
    if len(found) == len(names):
        return found
    for reading in (given, arguments):
        if len(found) == sum(map(is_real, reading)):
            return [found.pop(0) if is_real(x) else None for x in reading]
    raise ArgumentError(
        f"the gradient function must return one gradient for each of {', '.join(names)}, "
        f"and gave {len(found)}: give None for an input that is not to be checked"
    )


def is_stacked(result: Any, arguments: Sequence[Any]) -> bool:
    """As `np.array([da, db])` is."""
    return (
        len(arguments) > 1
        and isinstance(result, np.ndarray)
        and all(is_real(x) and result.shape == (len(arguments), *x.shape) for x in arguments)
    )


def _unpadded(shape: Shape) -> Shape:
    return _unpadded(shape[1:]) if shape[:1] == (1,) else shape
