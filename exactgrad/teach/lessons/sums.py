"""Products of matrices, reductions, convolution and pooling."""

from typing import Any

from exactgrad import ops
from exactgrad.arith.indexing import positions_of
from exactgrad.teach.lessons.lesson import Lesson
from exactgrad.tensors import Tensor

_VECTOR = {"x": [0.1, 3, -2, 0.7]}
_IMAGE = {"x": [[1, 5, 2, 0], [3, 4, -1, 7]]}


def _windows(x: Tensor, kernel_size: Any, stride: Any = None) -> dict[str, Any]:
    pixels = ops.patches(positions_of(x.shape), kernel_size, stride, "ignore_borders")
    return {"pixel": pixels.numpy().astype(int)}


LESSONS = [
    Lesson(
        "matmul",
        "A product of matrices",
        "y[i, j] = sum(k, a[i, k] * b[k, j])",
        """da[i, k] = sum(j, g[i, j] * b[k, j])
        db[k, j] = sum(i, a[i, k] * g[i, j])""",
        """The entry a[i,k] is in every output of row i, and b[k,j] is in every output of column j.
        > d(y[l, j], a[i, k]) = [l == i] * b[k, j]
        > d(y[i, m], b[k, j]) = [m == j] * a[i, k]

        In the sum over all outputs, the bracket leaves one row, or one column.
        > d(L, a[i, k]) = sum(l, sum(j, g[l, j] * d(y[l, j], a[i, k]))) = sum(j, g[i, j] * b[k, j])
        > d(L, b[k, j]) = sum(i, sum(m, g[i, m] * d(y[i, m], b[k, j]))) = sum(i, a[i, k] * g[i, j])

        These are two products as large as the first, which is why a backward pass costs about twice
        the forward pass.
        > da = g @ b.T
        > db = a.T @ g""",
        {"a": [[1, 2, 3], [4, 5, 6]], "b": [[1, 0], [0.5, -1], [2, 3]]},
    ),
    Lesson(
        "matmul_nt",
        "A linear layer: a times b transposed",
        "y[i, j] = sum(k, a[i, k] * b[j, k])",
        """da[i, k] = sum(j, g[i, j] * b[j, k])
        db[j, k] = sum(i, g[i, j] * a[i, k])""",
        """Each row of a is an example, and each row of b holds one unit's weights. An input reaches
        every unit of its own example, and a weight is used once for each example.
        > d(y[l, j], a[i, k]) = [l == i] * b[j, k]
        > d(y[i, m], b[j, k]) = [m == j] * a[i, k]

        > d(L, a[i, k]) = sum(l, sum(j, g[l, j] * d(y[l, j], a[i, k]))) = sum(j, g[i, j] * b[j, k])
        > d(L, b[j, k]) = sum(i, sum(m, g[i, m] * d(y[i, m], b[j, k]))) = sum(i, g[i, j] * a[i, k])

        In matrix form, db is the outer product of the matvec lesson, summed over the batch.
        > da = g @ b
        > db = g.T @ a""",
        {"a": [[1, 2, 3], [4, 5, 6]], "b": [[1, 0.5, 2], [0, -1, 3]]},
    ),
    Lesson(
        "sum",
        "A sum hands g to every term",
        "y = sum(i, x[i])",
        "dx[i] = g",
        """The Jacobian is one row of ones.
        > d(y, x[i]) = 1

        > d(L, x[i]) = g * d(y, x[i]) = g

        A sum forward is a broadcast backward. With dim, the same holds for each of the separate
        sums.""",
        _VECTOR,
        is_flat=True,
    ),
    Lesson(
        "mean",
        "A mean shares g equally",
        "n = size(x)\ny = sum(i, x[i]) / n",
        "dx[i] = g / n",
        """Each term counts for one part in n.
        > d(y, x[i]) = 1 / n

        > d(L, x[i]) = g * d(y, x[i]) = g / n

        This is why a loss that is averaged over a batch has gradients that do not grow with the
        batch.""",
        _VECTOR,
        is_flat=True,
    ),
    Lesson(
        "max",
        "The winner takes the gradient",
        "y = max(i, x[i])",
        "winner = argmax(i, x[i])\ndx[i] = g * [i == winner]",
        """A small change leaves the same element the largest, and y is a copy of that one.
        > d(y, x[i]) = [i == winner]

        > d(L, x[i]) = g * d(y, x[i]) = g * [i == winner]

        At a tie there is no derivative; the tape picks the first.""",
        _VECTOR,
        is_flat=True,
    ),
    Lesson(
        "conv2d",
        "Convolution goes back through the flipped filter",
        "y[o, i, j] = sum(c, sum(u, sum(v, weight[o, c, u, v] * x[c, i + u, j + v])))",
        """dweight[o, c, u, v] = sum(i, sum(j, g[o, i, j] * x[c, i + u, j + v]))
        G[o, i, j] = g[o, i, j] if 0 <= i < rows(g) and 0 <= j < columns(g) else 0
        dx[c, r, s] = sum(o, sum(u, sum(v, weight[o, c, u, v] * G[o, r - u, s - v])))""",
        """Filter o slides over all channels c of the image. At the stop (i, j), each weight
        multiplies one pixel. The pixel (r, s) lies under the tap (u, v) when the filter stops at (r
        − u, s − v).
        > d(y[o, i, j], weight[o, c, u, v]) = x[c, i + u, j + v]
        > d(y[o, i, j], x[c, r, s])
          = sum(u, sum(v, [i == r - u and j == s - v] * weight[o, c, u, v]))

        A weight adds over all stops. For a pixel, the bracket leaves one stop for each tap; G,
        which is g with a border of zeros, drops the stops that do not exist.
        > d(L, weight[o, c, u, v])
          = sum(i, sum(j, g[o, i, j] * d(y[o, i, j], weight[o, c, u, v])))
          = sum(i, sum(j, g[o, i, j] * x[c, i + u, j + v]))
        > d(L, x[c, r, s]) = sum(o, sum(i, sum(j, g[o, i, j] * d(y[o, i, j], x[c, r, s]))))
          = sum(o, sum(u, sum(v, weight[o, c, u, v] * G[o, r - u, s - v])))

        The plus signs have become minus signs: this is a convolution with the filter flipped.
        Stride, padding and dilation only change which pixel a tap meets. A bias is an add.""",
        {"x": [[[1, 2, 0], [-1, 3, 4], [2, 0.5, 1]]], "weight": [[[[1, -1], [0.5, 2]]]]},
    ),
    Lesson(
        "max_pool2d",
        "Each window's winner takes its gradient",
        "y[i] = max(u, x[pixel[i, u]])",
        """winner[i] = argmax(u, x[pixel[i, u]])
        dx[j] = sum(i, [pixel[i, winner[i]] == j] * g[i])""",
        """Number the pixels row by row, and let pixel[i,u] be the u-th pixel of window i. Each
        output is a copy of its window's winner.
        > d(y[i], x[j]) = [pixel[i, winner[i]] == j]

        Where windows overlap, a pixel can win several, and adds their g.
        > d(L, x[j]) = sum(i, g[i] * d(y[i], x[j])) = sum(i, [pixel[i, winner[i]] == j] * g[i])""",
        _IMAGE,
        {"kernel_size": 2},
        is_flat=True,
        tables=_windows,
        free_settings=("kernel_size", "stride"),
    ),
    Lesson(
        "avg_pool2d",
        "Each window shares its gradient",
        "n = columns(pixel)\ny[i] = sum(u, x[pixel[i, u]]) / n",
        "dx[j] = sum(i, sum(u, [pixel[i, u] == j] * g[i])) / n",
        """Number the pixels row by row, and let pixel[i,u] be the u-th pixel of window i. Each
        output is a mean of n pixels.
        > d(y[i], x[j]) = sum(u, [pixel[i, u] == j]) / n

        A pixel adds the shares of all the windows that it lies in.
        > d(L, x[j]) = sum(i, g[i] * d(y[i], x[j]))
          = sum(i, sum(u, [pixel[i, u] == j] * g[i])) / n""",
        _IMAGE,
        {"kernel_size": 2},
        is_flat=True,
        tables=_windows,
        free_settings=("kernel_size", "stride"),
    ),
]
