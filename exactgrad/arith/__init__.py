"""Forward and backward formulas on backend arrays, by family. Our operations and the PyTorch
bridge both call them, so nothing here knows of the tape, `Tensor` or PyTorch.

A function of `Scalar`s is a formula for `be.map`; one that takes `be` works on whole arrays, whose
rows are the last axis. `NAME_backward` stands under `NAME`, and its `g` is the result's gradient.
Arguments are trusted: the caller checks them.
"""

from typing import Any, TypeAlias

from exactgrad.backends.arrays import Array

Maybe: TypeAlias = Array | None
# A formula and its operands, not yet run, so that `dx.add(*term)` computes and adds in one pass.
Term: TypeAlias = tuple[Any, ...]
