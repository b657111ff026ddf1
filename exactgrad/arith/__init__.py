"""Forward and backward formulas on backend arrays, by family. Our operations and the PyTorch
bridge both call them, so nothing here knows of the tape, `Tensor` or PyTorch.

A function of `Scalar`s is a formula for `be.map`; one that takes `be` works on whole arrays, whose
rows are the last axis. `NAME_backward` stands under `NAME`, and its `g` is the result's gradient.
Arguments are trusted: the caller checks them.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeAlias, TypeVar, cast

from exactgrad.backends.arrays import Array
from exactgrad.backends.backend import Backend
from exactgrad.backends.spans import Spans

Maybe: TypeAlias = Array | None
# A formula and its operands, not yet run, so that `dx.add(*term)` computes and adds in one pass.
Term: TypeAlias = tuple[Any, ...]
_Function = TypeVar("_Function", bound=Callable[..., Any])


def fused(function: _Function) -> _Function:
    """Run a function of rows through `be.rows`. Another that it calls joins its kernel."""

    @wraps(function)
    def run(be: Backend, *operands: Any, spans: Spans | None = None) -> Any:
        return be.rows(function, *operands, spans=spans)

    return cast("_Function", run)
