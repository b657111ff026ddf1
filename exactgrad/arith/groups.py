"""Reductions of values that are labelled with groups. Each group is taken in the values' order."""

import numpy as np

from exactgrad.arith.ranking import negated
from exactgrad.backends.arrays import Array, Indices
from exactgrad.backends.backend import Backend


def reduce_groups(be: Backend, values: Array, groups: Indices, count: int, how: str) -> Array:
    """`how` is sum, mean, prod, amax or amin. No group from 0 to count − 1 is empty."""
    if how == "prod":
        return _products(be, values, groups, count)
    if how in ("amax", "amin"):
        ranked = values if how == "amax" else negated(be, values)
        return be.take(values, winners(be, ranked, groups)[1])
    totals = be.scatter_add(be.zeros((count,)), groups, values)
    if how == "sum":
        return totals
    return be.map(lambda total, n: total / n, totals, be.exact(sizes(groups, count)))


def sizes(groups: Indices, count: int) -> Indices:
    return np.bincount(groups.astype(np.intp), minlength=count).astype(np.int64)


def winners(be: Backend, values: Array, groups: Indices) -> tuple[Indices, Indices]:
    """The groups that have values, and the place of each one's first top value."""
    order = be.argsort(values, descending=True)
    found, firsts = np.unique(groups[order], return_index=True)
    return found, order[firsts]


def _products(be: Backend, values: Array, groups: Indices, count: int) -> Array:
    """All groups take their k-th factor at once."""
    order, lengths = np.argsort(groups, kind="stable"), sizes(groups, count)
    starts, open_groups = np.cumsum(lengths) - lengths, np.arange(count)
    products = be.take(values, order[starts])
    for k in range(1, lengths.max(initial=0)):
        open_groups = open_groups[lengths[open_groups] > k]
        factors = be.take(values, order[starts[open_groups] + k])
        longer = be.map(lambda a, b: a * b, be.take(products, open_groups), factors)
        products = be.put(products, open_groups, longer)
    return products


def reduce_at(
    be: Backend, x: Array, positions: Indices, values: Array, how: str, include_self: bool
) -> Array:
    """x with each position's values reduced into it. With `include_self`, x's own comes first."""
    flat, values = x.reshape(-1), values.reshape(-1)
    touched, groups = np.unique(positions.reshape(-1), return_inverse=True)
    if include_self:
        groups = np.concatenate([np.arange(len(touched)), groups])
        values = be.concat([be.take(flat, touched), values], 0)
    reduced = reduce_groups(be, values, groups, len(touched), how)
    return be.put(flat, touched, reduced).reshape(x.shape)
