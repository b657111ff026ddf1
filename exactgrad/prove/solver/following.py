"""Calls a soft-float function on symbols. Its code is untouched; a few names have stand-ins."""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn, Self

from exactgrad import softfloat
from exactgrad.prove.solver.symbols import Integer, Path, Symbol, Unfollowed
from exactgrad.prove.solver.theorems import MODE, MODES, Theorem
from exactgrad.softfloat import rounding
from exactgrad.softfloat.context import Context
from exactgrad.softfloat.formats import BINARY32, Format


class _UnreadFlags:
    """SMT-LIB has no flags. They may be raised, but no result may depend on them."""

    def __or__(self, flags: object) -> Self:
        return self

    def _refuse(self, *_: object) -> NoReturn:
        raise Unfollowed("it reads the flags")

    __bool__ = __eq__ = __hash__ = _refuse


class _AnyMode(Context):
    """A path that never asks for the mode holds for all five."""

    __slots__ = ("_mode",)

    def __init__(self, mode: Symbol) -> None:
        self._mode = mode
        self.flags = _UnreadFlags()  # type: ignore[assignment]

    @property
    def _rounding(self) -> str:  # type: ignore[override]
        return str(MODES[self._mode])


class Rounding(NamedTuple):
    """A call of the rounder, whose result is an unknown."""

    negative: bool
    significand: Integer
    exponent: Integer
    ctx: Context | None
    fmt: Format
    result: Symbol


class Run:
    """The theorem's function, followed along the path that a model's inputs take."""

    def __init__(self, theorem: Theorem, model: Any) -> None:
        self.path = Path(model)
        mode = self.path.unsigned(MODE)
        self.ctx = None if mode == MODES.index(None) else _AnyMode(mode)
        self.arguments = theorem.arguments(self.path, theorem.inputs)
        self.rounding: Rounding | None = None
        self._rounder: Callable[..., Integer] = rounding.round_to_format
        self._thread = threading.get_ident()  # the others see the stand-ins too
        stand_ins: dict[Any, Any] = {math.isqrt: _isqrt}
        if theorem.exact:
            # The rounder is proved without its last argument, which must then be the same call.
            if rounding.round_to_format.__defaults__ != (BINARY32,):
                raise Unfollowed("the rounder's format is not binary32 by default")
            stand_ins[self._rounder] = self._round
        try:
            with _standing_in(stand_ins):
                self.result: Integer = theorem.function(*self.arguments, self.ctx)
        except Exception as error:
            raise Unfollowed(f"{type(error).__name__}: {error}") from error

    def _round(
        self,
        negative: bool,
        significand: Integer,
        exponent: Integer,
        ctx: Context | None,
        fmt: Format = BINARY32,
    ) -> Integer:
        if threading.get_ident() != self._thread:
            return self._rounder(negative, significand, exponent, ctx, fmt)
        if not significand:
            return self._rounder(negative, 0, exponent, ctx, fmt)
        result = self.path.unknown(0, fmt.pattern_count - 1)
        self.rounding = Rounding(negative, significand, exponent, ctx, fmt, result)
        return result


def _isqrt(x: Integer) -> Integer:
    return x.path.isqrt(x) if isinstance(x, Symbol) else math.isqrt(x)


def _type(x: Any) -> type:
    """Else a function's fast path for plain integers would go unproved."""
    return {Symbol: int, _AnyMode: Context}.get(type(x), type(x))


@contextmanager
def _standing_in(stand_ins: Mapping[Callable[..., Any], Callable[..., Any]]) -> Iterator[None]:
    by_id = {id(function): stand_in for function, stand_in in stand_ins.items()}
    names = [name for name in list(sys.modules) if name.startswith(softfloat.__name__)]
    scopes = [vars(sys.modules[name]) for name in names]
    replaced = [
        (scope, *item) for scope in scopes for item in scope.items() if id(item[1]) in by_id
    ]
    try:
        for scope, name, function in replaced:
            scope[name] = by_id[id(function)]
        for scope in scopes:
            scope["type"] = _type
        yield
    finally:
        for scope in scopes:
            scope.pop("type", None)
        for scope, name, function in replaced:
            scope[name] = function
