"""Modules and parameters. Each is named after the attribute that it is first assigned to."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from exactgrad.errors import ArgumentError, ArgumentTypeError, ShapeError
from exactgrad.observers import Label, inside_module
from exactgrad.tensors import Tensor, TensorLike, as_tensor


class Parameter(Tensor):
    """A leaf that a module counts among its parameters."""

    __slots__ = ("_label",)

    def __init__(self, data: TensorLike, requires_grad: bool = True) -> None:
        self._label = Label()
        super().__init__(data, requires_grad)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)
        # Thawing a frozen parameter gives it a new node, which needs the name too.
        if name in ("_node", "_label") and (node := getattr(self, "_node", None)):
            node.label = self._label

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__(), (None, {"_label": self._label})


class Module:
    """Assign parameters and modules as attributes, and define `forward`."""

    _label: Label
    _buffer_names: tuple[str, ...] = ()
    training = True

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        module = super().__new__(cls)
        module._label = Label()
        return module

    if TYPE_CHECKING:
        forward: Any
    else:

        def forward(self, *args, **kwargs):
            raise NotImplementedError(f"{type(self).__name__} defines no forward()")

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        with inside_module(self._label):
            result: Tensor = self.forward(*args, **kwargs)
        return result

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, list | tuple) and any(isinstance(x, _PARTS) for x in value):
            raise ArgumentTypeError(
                f"a plain list would hide {name!r} from parameters(): use nn.ModuleList"
            )
        if isinstance(vars(self).get(name), Parameter) and type(value) is Tensor:
            raise ArgumentTypeError(f"{name!r} is a parameter: assign a Parameter, or use copy_()")
        if isinstance(value, _PARTS) and value._label.parent is None:
            if _is_within(self._label, value._label):
                raise ArgumentError(f"{name!r} would make a module a part of itself")
            value._label.name, value._label.parent = name, self._label
        object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        parts = [f"{name}={list(p.shape)}" for name, p in self._own(Parameter)]
        children = [f"\n{name}: {child!r}" for name, child in self._own(Module)]
        nested = "".join(children).replace("\n", "\n  ") + "\n" if children else ""
        return f"{type(self).__name__}({', '.join(parts)}{nested})"

    def _own(self, kind: type[Any]) -> list[tuple[str, Any]]:
        return [(name, part) for name, part in vars(self).items() if isinstance(part, kind)]

    def _paths(self, prefix: str = "") -> Iterator[tuple[str, Parameter]]:
        """Every way to reach a parameter: a module's own first, then its children's."""
        for name, parameter in self._own(Parameter):
            yield prefix + name, parameter
        for name, child in self._own(Module):
            yield from child._paths(f"{prefix}{name}.")

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        """A tied parameter comes once, under its first name."""
        names: dict[Parameter, str] = {}
        for name, parameter in self._paths():
            names.setdefault(parameter, name)
        return ((name, parameter) for parameter, name in names.items())

    def parameters(self) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def register_buffer(self, name: str, tensor: TensorLike, persistent: bool = True) -> None:
        """An attribute that is no parameter, but that `state_dict` holds if it is persistent."""
        setattr(self, name, as_tensor(tensor).detach())
        others = tuple(other for other in self._buffer_names if other != name)
        self._buffer_names = (*others, name) if persistent else others

    def _buffer_paths(self, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
        for name, tensor in self._own(Tensor):
            if name in self._buffer_names:
                yield prefix + name, tensor
        for name, child in self._own(Module):
            yield from child._buffer_paths(f"{prefix}{name}.")

    def zero_grad(self) -> None:
        for parameter in self.parameters():
            parameter.grad = None

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        for _, child in self._own(Module):
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def state_dict(self) -> dict[str, Tensor]:
        """The parameters' values, then the buffers'. Training on does not change them."""
        return {name: x.detach() for name, x in (*self.named_parameters(), *self._buffer_paths())}

    def load_state_dict(self, state_dict: Mapping[str, TensorLike]) -> None:
        """Take on all the values, or raise and change nothing. Any name of a tied one will do."""
        paths: dict[str, Tensor] = dict([*self._paths(), *self._buffer_paths()])
        values: dict[Tensor, Tensor] = {}
        for name, given in state_dict.items():
            if name not in paths:
                raise ArgumentError(f"{type(self).__name__} has no parameter {name!r}")
            value, parameter = as_tensor(given), paths[name]
            if value.shape != parameter.shape:
                raise ShapeError(f"{name} has shape {parameter.shape}, not {value.shape}")
            earlier = values.setdefault(parameter, value)
            if earlier is not value and not np.array_equal(earlier.bits(), value.bits()):
                raise ArgumentError(f"{name} is tied to another parameter, but their values differ")
        for name, parameter in paths.items():
            if parameter not in values:
                raise ArgumentError(f"the state has no value for {name}")
        for parameter, value in values.items():
            parameter.copy_(value)


_PARTS = (Module, Parameter)


def _is_within(label: Label | None, outer: Label) -> bool:
    return label is not None and (label is outer or _is_within(label.parent, outer))
