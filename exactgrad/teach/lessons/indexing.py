"""Picking and updating by index, and the operations that only move elements."""

from typing import Any

import numpy as np

from exactgrad import ops
from exactgrad.arith.indexing import positions_of
from exactgrad.teach.lessons.lesson import Lesson
from exactgrad.tensors import Tensor

_UPDATE = {"x": [1, 2, 3], "source": [10, 20, 30]}
_WHERE = {"dim": 0, "index": [2, 0, 2]}


def _places(x: Tensor, source: Tensor, dim: int, index: Any) -> dict[str, Any]:
    return {"place": np.take(positions_of(x.shape), index, dim)}


def _last_writers(x: Tensor, source: Tensor, dim: int, index: Any) -> dict[str, Any]:
    last = np.full(x.shape, -1)
    for t, place in enumerate(_places(x, source, dim, index)["place"].flat):
        last.flat[place] = t
    return {"last": last}


BY_INDEX = [
    Lesson(
        "embedding",
        "A row collects the gradients of its uses",
        "y[t, j] = w[ids[t], j]",
        "dw[i, j] = sum(t, [ids[t] == i] * g[t, j])",
        """Output t is a copy of the row ids[t]. Columns do not meet.
        > d(y[t, j], w[i, j]) = [ids[t] == i]

        > d(L, w[i, j]) = sum(t, g[t, j] * d(y[t, j], w[i, j])) = sum(t, [ids[t] == i] * g[t, j])

        A token that occurs twice gets both gradients, added, and the row of one that does not occur
        gets zeros. To assign here, instead of adding, is a classic bug.""",
        {"w": [[1, 2], [3, 4], [5, 6]]},
        {"ids": [2, 0, 2]},
    ),
    Lesson(
        "topk",
        "The top k take the gradient",
        """rank[j] = sum(l, [x[l] > x[j] or (x[l] == x[j] and l < j)])
        y[i] = sum(j, [rank[j] == i] * x[j])""",
        "dx[j] = g[rank[j]] if rank[j] < k else 0",
        """An element's rank is the number of elements that beat it, and output i is the element of
        rank i. Away from ties a small change alters no rank, so each output is a copy of one input.
        > d(y[i], x[j]) = [rank[j] == i]

        > d(L, x[j]) = sum(i, g[i] * d(y[i], x[j])) = g[rank[j]] if rank[j] < k else 0

        The choice itself has no gradient: an element that just missed gets 0, however close.""",
        {"x": [0.5, 3, -1, 2]},
        {"k": 2},
    ),
    Lesson(
        "index_add",
        "Adding at indices picks on the way back",
        "y[i] = x[i] + sum(t, [place[t] == i] * source[t])",
        "dx[i] = g[i]\ndsource[t] = g[place[t]]",
        """Number the elements row by row, and let place[t] be the one that source[t] is added to.
        Every output is a sum of x[i] and the elements of source that landed there.
        > d(y[i], x[j]) = [i == j]
        > d(y[i], source[t]) = [place[t] == i]

        Each bracket leaves one term. This is embedding with its two passes exchanged.
        > d(L, x[j]) = sum(i, g[i] * d(y[i], x[j])) = g[j]
        > d(L, source[t]) = sum(i, g[i] * d(y[i], source[t])) = g[place[t]]""",
        _UPDATE,
        _WHERE,
        is_flat=True,
        tables=_places,
        free_settings=tuple(_WHERE),
    ),
    Lesson(
        "index_copy",
        "What is overwritten gets no gradient",
        "y[i] = source[last[i]] if last[i] >= 0 else x[i]",
        "dx[i] = g[i] * [last[i] < 0]\ndsource[t] = sum(i, [last[i] == t] * g[i])",
        """Number the elements row by row. Let last[i] be the last element of source that is written
        to place i, or −1 if none is. Each output is a copy of one input.
        > d(y[i], x[j]) = [i == j and last[i] < 0]
        > d(y[i], source[t]) = [last[i] == t]

        Whatever was overwritten, in x or earlier in source, is in no output and gets 0.
        > d(L, x[j]) = sum(i, g[i] * d(y[i], x[j])) = g[j] * [last[j] < 0]
        > d(L, source[t]) = sum(i, g[i] * d(y[i], source[t])) = sum(i, [last[i] == t] * g[i])""",
        _UPDATE,
        _WHERE,
        is_flat=True,
        tables=_last_writers,
        free_settings=tuple(_WHERE),
    ),
]


_MATRIX = [[10, 20, 30], [40, 50, 60]]
_COPIES = """Number the elements row by row. Each output i is a copy of one input, source[i].
> d(y[i], x[j]) = [source[i] == j]

An input adds the g of all its copies.
> d(L, x[j]) = sum(i, g[i] * d(y[i], x[j])) = sum(i, [source[i] == j] * g[i])

"""
_PARTS = """Number the elements row by row. The output is a copy of a and then a copy of b.
> d(y[i], a[j]) = [i == j]
> d(y[i], b[k]) = [i == n + k]

Each bracket leaves one term.
> d(L, a[j]) = sum(i, g[i] * d(y[i], a[j])) = g[j]
> d(L, b[k]) = sum(i, g[i] * d(y[i], b[k])) = g[n + k]

"""


def _move(
    name: str, title: str, remark: str, x: Any, settings: dict[str, Any], *others: str
) -> Lesson:
    def sources(x: Tensor, **chosen: Any) -> dict[str, Any]:
        return {"source": getattr(ops, name)(positions_of(x.shape), **chosen).numpy().astype(int)}

    return Lesson(
        name,
        title,
        "y[i] = x[source[i]]",
        "dx[j] = sum(i, [source[i] == j] * g[i])",
        _COPIES + remark,
        {"x": x},
        settings,
        is_flat=True,
        tables=sources,
        free_settings=(*settings, *others),
    )


def _join(name: str, title: str, remark: str, b: list[int]) -> Lesson:
    def join(a: Tensor, b: Tensor, dim: int = 0) -> Any:
        return getattr(ops, name)([a, b], dim)

    return Lesson(
        name,
        title,
        "n = size(a)\ny[i] = a[i] if i < n else b[i - n]",
        "da[j] = g[j]\ndb[k] = g[n + k]",
        _PARTS + remark,
        {"a": [10, 20], "b": b},
        call=join,
        is_flat=True,
    )


MOVES = [
    _move(
        "index",
        "Indexing scatters the gradient back",
        "An element that is picked twice adds two gradients, and one that is not picked gets 0.",
        [10, 20, 30, 40],
        {"key": [3, 0, 3]},
    ),
    _move(
        "reshape",
        "Reshape the gradient back",
        "Here source[i] is i: no element changes its number, and dx is g in the shape of x.",
        _MATRIX,
        {"shape": [3, 2]},
    ),
    _move(
        "transpose",
        "Transpose the gradient back",
        "Swapping two axes twice restores them, so dx is g with the same two axes swapped.",
        _MATRIX,
        {},
        "dim0",
        "dim1",
    ),
    _move(
        "permute",
        "Undo the permutation",
        "Every input is used once, so dx is g with its axes in the inverse order. With three axes "
        "or more that need not be the forward order: 1,2,0 is undone by 2,0,1.",
        [_MATRIX],
        {"dims": [1, 2, 0]},
    ),
    _move(
        "broadcast_to",
        "A broadcast forward is a sum backward",
        "Each input has many copies, so dx is g summed over the axes along which x was repeated. "
        "The same happens whenever an operation broadcasts an operand.",
        [10, 20, 30],
        {"shape": [2, 3]},
    ),
    _join(
        "concat",
        "Cut the gradient at the seam",
        "So cut g where the parts were joined, and hand each its piece.",
        [30, 40, 50],
    ),
    _join(
        "stack",
        "Unstack the gradient",
        "Stacking is concat along a new axis, so each part gets its own slice of g.",
        [30, 40],
    ),
    _move(
        "patches",
        "Overlapping patches add up",
        "Each patch becomes a row. A pixel that lies in several patches adds a gradient from each.",
        _MATRIX,
        {"size": 2, "stride": 1},
        "mode",
    ),
]
