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
        """The entry a[i,k] appears in every output of row i: in y[i,j] it multiplies b[k,j]. So add
        g[i,j] · b[k,j] over j. The entry b[k,j] appears in every output of column j, so its sum is
        over i.

        In matrix form da = g bᵀ and db = aᵀ g. These are two products as large as the first, which
        is why a backward pass costs about twice the forward pass.""",
        {"a": [[1, 2, 3], [4, 5, 6]], "b": [[1, 0], [0.5, -1], [2, 3]]},
    ),
    Lesson(
        "matmul_nt",
        "A linear layer: a times b transposed",
        "y[i, j] = sum(k, a[i, k] * b[j, k])",
        """da[i, k] = sum(j, g[i, j] * b[j, k])
        db[j, k] = sum(i, g[i, j] * a[i, k])""",
        """Each row of a is an example, and each row of b holds one unit's weights. The input a[i,k]
        reaches every unit j through the weight b[j,k], so da = g b.

        The weight b[j,k] is used once for each example i, so db = gᵀ a: the outer product of the
        matvec lesson, summed over the batch.""",
        {"a": [[1, 2, 3], [4, 5, 6]], "b": [[1, 0.5, 2], [0, -1, 3]]},
    ),
    Lesson(
        "sum",
        "A sum hands g to every term",
        "y = sum(i, x[i])",
        "dx[i] = g",
        """Move any term by h and the sum moves by h, so every term gets g. A sum forward is a
        broadcast backward. With dim, the same holds for each of the separate sums.""",
        _VECTOR,
        is_flat=True,
    ),
    Lesson(
        "mean",
        "A mean shares g equally",
        "n = size(x)\ny = sum(i, x[i]) / n",
        "dx[i] = g / n",
        """Move one term by h and the mean moves by h / n. This is why a loss that is averaged over
        a batch has gradients that do not grow with the batch.""",
        _VECTOR,
        is_flat=True,
    ),
    Lesson(
        "max",
        "The winner takes the gradient",
        "y = max(i, x[i])",
        "winner = argmax(i, x[i])\ndx[i] = g * [i == winner]",
        """A small move does not change which element is largest, so y is a copy of that one. It
        gets g, and the others get 0. At a tie there is no derivative; the tape picks the first.""",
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
        """Filter o slides over all channels c of the image. A weight is used at every stop (i, j),
        where it multiplies one pixel, so its gradient adds g times that pixel over all stops.

        The pixel (r, s) lies under the tap (u, v) when the filter stops at (r − u, s − v). Add over
        the taps, and let G, which is g with a border of zeros, drop the stops that do not exist.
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
        output is a max, so its g goes to the winner of its window alone. Where windows overlap, a
        pixel can win several, and adds their g.""",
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
        output is a mean of n pixels, so each of them gets g[i] / n. A pixel adds the shares of all
        the windows that it lies in.""",
        _IMAGE,
        {"kernel_size": 2},
        is_flat=True,
        tables=_windows,
        free_settings=("kernel_size", "stride"),
    ),
]
