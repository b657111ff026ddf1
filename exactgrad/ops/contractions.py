"""Einstein summation: the operands are multiplied from left to right, each pair by one `matmul`."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from exactgrad.errors import ArgumentError, ShapeError
from exactgrad.tensors import Tensor, TensorLike, as_tensor

_SUBSCRIPTS = re.compile(r"([a-zA-Z]*)(?:(\.\.\.)([a-zA-Z]*))?")


class _Factor(NamedTuple):
    tensor: Tensor
    labels: list[str]  # one for each axis

    def grouped(self, *groups: Sequence[str]) -> Tensor:
        """With one axis for each group of labels."""
        sizes = dict(zip(self.labels, self.tensor.shape, strict=True))
        x = self.tensor.permute([self.labels.index(label) for group in groups for label in group])
        return x.reshape([prod(sizes[label] for label in group) for group in groups])

    def summed_to(self, needed: Collection[str]) -> "_Factor":
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        labels = [label for label in self.labels if label in needed]
        return _Factor(self.tensor.sum(axes), labels) if axes else self


def einsum(equation: str, *operands: TensorLike) -> Tensor:
    """As in `einsum("bij,bjk->bik", a, b)`. A label that the result lacks is summed over."""
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        is_list_of_operands = all(isinstance(x, Tensor) for x in operands[0])
        operands = tuple(operands[0]) if is_list_of_operands else operands
    factors, result = _parsed(equation, [as_tensor(x) for x in operands])
    sizes = _sizes(factors)
    product, *rest = (_broadcast(_diagonal(factor), sizes) for factor in factors)
    for done, factor in enumerate(rest, 1):
        later = {*result, *(label for other in rest[done:] for label in other.labels)}
        product = _contracted(product, factor, later, sizes)
    return product.summed_to(result).grouped(*([label] for label in result))


def _parsed(equation: str, tensors: Sequence[Tensor]) -> tuple[list[_Factor], list[str]]:
    """The axes under `...` get the labels "-1", "-2" and so on, from the right."""
    left, arrow, right = "".join(str(equation).split()).partition("->")
    terms = left.split(",")
    if len(terms) != len(tensors):
        raise ArgumentError(f"{equation!r:.60} has {len(terms)} operands, not {len(tensors)}")
    factors = [_Factor(x, _labels(term, x.ndim)) for term, x in zip(terms, tensors, strict=True)]
    for term, (x, labels) in zip(terms, factors, strict=True):
        if len(labels) != x.ndim:
            raise ShapeError(f"the subscripts {term!r:.40} do not fit shape {x.shape}")
    counts = Counter(label for factor in factors for label in factor.labels)
    if not arrow:
        right = "..." + "".join(sorted(x for x in counts if x.isalpha() and counts[x] == 1))
    unnamed = sum(not label.isalpha() for label in counts)
    result = _labels(right, unnamed + len(right.replace("...", "")))
    if len(set(result)) < len(result) or not set(result) <= set(counts):
        raise ArgumentError(f"the result of {equation!r:.60} repeats a label, or has a new one")
    return factors, result


def _labels(term: str, rank: int) -> list[str]:
    if not (match := _SUBSCRIPTS.fullmatch(term)):
        raise ArgumentError(f"subscripts are letters and at most one '...', not {term!r:.40}")
    before, dots, after = match.groups("")
    unnamed = range(len(before + after) - rank, 0) if dots else ()
    return [*before, *map(str, unnamed), *after]


def _sizes(factors: Sequence[_Factor]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for x, labels in factors:
        for label, size in zip(labels, x.shape, strict=True):
            if sizes.get(label, 1) == 1:
                sizes[label] = size
            is_diagonal_unequal = size != x.shape[labels.index(label)]
            if is_diagonal_unequal or size not in (1, sizes[label]):
                shapes = " and ".join(str(factor.tensor.shape) for factor in factors)
                name = label if label.isalpha() else "..."
                raise ShapeError(f"{name!r} has different sizes in shapes {shapes}")
    return sizes


def _diagonal(factor: _Factor) -> _Factor:
    """With one axis for a label that is repeated."""
    sizes = dict(zip(factor.labels, factor.tensor.shape, strict=True))
    if len(sizes) == len(factor.labels):
        return factor
    places = dict(zip(sizes, np.indices(list(sizes.values()), sparse=True), strict=True))
    return _Factor(factor.tensor[tuple(places[label] for label in factor.labels)], list(sizes))


def _broadcast(factor: _Factor, sizes: dict[str, int]) -> _Factor:
    shape = tuple(sizes[label] for label in factor.labels)
    x = factor.tensor
    return factor if x.shape == shape else _Factor(x.expand(shape), factor.labels)


def _contracted(a: _Factor, b: _Factor, later: set[str], sizes: dict[str, int]) -> _Factor:
    a, b = a.summed_to({*later, *b.labels}), b.summed_to({*later, *a.labels})
    shared = [label for label in a.labels if label in b.labels]
    batch, summed = [x for x in shared if x in later], [x for x in shared if x not in later]
    rows, columns = ([x for x in factor.labels if x not in shared] for factor in (a, b))
    left, right = a.grouped(batch, rows, summed), b.grouped(batch, summed, columns)
    labels = batch + rows + columns
    y = left @ right if summed else left * right
    return _Factor(y.reshape([sizes[label] for label in labels]), labels)
