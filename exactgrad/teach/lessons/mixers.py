"""The operations that know of positions in a sequence."""

from typing import Any

import numpy as np

from exactgrad.teach.lessons.lesson import Lesson
from exactgrad.tensors import Tensor


def _visibility(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> dict[str, Any]:
    queries, keys = q.shape[-2], k.shape[-2]
    return {"sees": np.tri(queries, keys, keys - queries if causal else keys, int)}


LESSONS = [
    Lesson(
        "rope",
        "RoPE's gradient is the rotation back",
        """theta[t, i] = t / base ** (2 * i / columns(x))
        c[t, i] = cos(theta[t, i])
        s[t, i] = sin(theta[t, i])
        y[t, 2 * i] = c[t, i] * x[t, 2 * i] - s[t, i] * x[t, 2 * i + 1]
        y[t, 2 * i + 1] = s[t, i] * x[t, 2 * i] + c[t, i] * x[t, 2 * i + 1]""",
        """dx[t, 2 * i] = c[t, i] * g[t, 2 * i] + s[t, i] * g[t, 2 * i + 1]
        dx[t, 2 * i + 1] = c[t, i] * g[t, 2 * i + 1] - s[t, i] * g[t, 2 * i]""",
        """Read each pair of columns as a point in a plane. At position t, pair i is turned by the
        angle θ[t,i], which does not depend on x. So the Jacobian is a 2 × 2 block for each pair,
        and 0 elsewhere.
        > d(y[t, 2 * i], x[t, 2 * i]) = d(y[t, 2 * i + 1], x[t, 2 * i + 1]) = c[t, i]
        > d(y[t, 2 * i + 1], x[t, 2 * i]) = -d(y[t, 2 * i], x[t, 2 * i + 1]) = s[t, i]

        Each input is in the two outputs of its pair.
        > d(L, x[t, 2 * i]) = g[t, 2 * i] * c[t, i] + g[t, 2 * i + 1] * s[t, i]
        > d(L, x[t, 2 * i + 1]) = -g[t, 2 * i] * s[t, i] + g[t, 2 * i + 1] * c[t, i]

        That is the transposed block, the rotation by −θ: turn g back by the angle by which x was
        turned. A rotation keeps lengths, so the gradient neither grows nor shrinks here.""",
        {"x": [[1, 0, 1, 0], [1, 0, 1, 0]]},
        {"base": 100},
    ),
    Lesson(
        "ssm",
        "The scan's gradient is the scan in reverse",
        "y[t, c] = a[c] * y[t - 1, c] + x[t, c] if t > 0 else x[t, c]",
        """dx[t, c] = a[c] * dx[t + 1, c] + g[t, c] if t < rows(x) - 1 else g[t, c]
        da[c] = sum(t, dx[t, c] * y[t - 1, c] if t > 0 else 0)""",
        """Channels do not meet, so follow one channel c. Each state passes to the next multiplied
        by a, so an input reaches every later state. The decay is used at every step, and its uses
        add.
        > d(y[t + 1, c], y[t, c]) = a[c]
        > d(y[u, c], x[t, c]) = a[c] ** (u - t) if u >= t else 0
        > d(y[u, c], a[c]) = sum(t, d(y[u, c], x[t, c]) * y[t - 1, c] if t > 0 else 0)

        Split the first term off the sum over u. The rest is the next step's gradient, times a; the
        last step has no rest. This is the forward recurrence, fed with g and run from the end:
        backpropagation through time.
        > d(L, x[t, c]) = sum(u, g[u, c] * d(y[u, c], x[t, c]))
          = g[t, c] + a[c] * d(L, x[t + 1, c])
        > d(L, a[c]) = sum(u, g[u, c] * d(y[u, c], a[c]))
          = sum(t, d(L, x[t, c]) * y[t - 1, c] if t > 0 else 0)

        A gradient that goes back k steps is multiplied by a^k: it vanishes if |a| < 1, and explodes
        if |a| > 1.""",
        {"a": [0.5], "x": [[1], [2], [3]]},
    ),
    Lesson(
        "fnet",
        "FNet is its own adjoint",
        """theta[i, j, k, l] = 2 * pi * (i * k / rows(x) + j * l / columns(x))
        y[k, l] = sum(i, sum(j, cos(theta[i, j, k, l]) * x[i, j]))""",
        "dx[i, j] = sum(k, sum(l, cos(theta[i, j, k, l]) * g[k, l]))",
        """The real part of a Fourier transform is linear in x. Swapping (i, j) with (k, l) does not
        change θ, so its Jacobian is symmetric.
        > d(y[k, l], x[i, j]) = cos(theta[i, j, k, l]) = d(y[i, j], x[k, l])

        > d(L, x[i, j]) = sum(k, sum(l, g[k, l] * d(y[k, l], x[i, j])))
          = sum(k, sum(l, cos(theta[k, l, i, j]) * g[k, l]))

        That is the forward formula, with g for x. The backward pass is the same fast transform, and
        needs nothing saved from the forward pass.""",
        {"x": [[1, 2, 0, 4], [-1, 3, 0.5, 2]]},
    ),
    Lesson(
        "attention",
        "Attention is a product, a softmax and a product",
        """c = 1 / sqrt(columns(q))
        s[i, j] = c * sum(m, q[i, m] * k[j, m])
        z[i] = sum(j, sees[i, j] * exp(s[i, j]))
        p[i, j] = sees[i, j] * exp(s[i, j]) / z[i]
        y[i, n] = sum(j, p[i, j] * v[j, n])""",
        """dv[j, n] = sum(i, p[i, j] * g[i, n])
        dp[i, j] = sum(n, g[i, n] * v[j, n])
        mu[i] = sum(j, p[i, j] * dp[i, j])
        ds[i, j] = p[i, j] * (dp[i, j] - mu[i])
        dq[i, m] = c * sum(j, ds[i, j] * k[j, m])
        dk[j, m] = c * sum(i, ds[i, j] * q[i, m])""",
        """Query i gives key j the score s[i,j], a softmax turns each row of scores into weights,
        and the output is the weighted average of the values. sees[i,j] is 1 if query i may look at
        key j; causal attention hides the future. Take the three steps, last first. The last is a
        product.
        > d(y[i, n], v[j, n]) = p[i, j]
        > d(y[i, n], p[i, j]) = v[j, n]

        The middle step is a softmax on each row, and the first is a product again.
        > d(p[i, l], s[i, j]) = p[i, l] * ([j == l] - p[i, j])
        > d(s[i, j], q[i, m]) = c * k[j, m]
        > d(s[i, j], k[j, m]) = c * q[i, m]

        Apply the chain rule once for each step, and sum over the index that the input lacks.
        > d(L, v[j, n]) = sum(i, g[i, n] * d(y[i, n], v[j, n])) = sum(i, p[i, j] * g[i, n])
        > d(L, p[i, j]) = sum(n, g[i, n] * d(y[i, n], p[i, j])) = sum(n, g[i, n] * v[j, n])
          = dp[i, j]

        The softmax subtracts from dp its average μ under p. A hidden key has p = 0, and its score
        gets no gradient.
        > d(L, s[i, j]) = sum(l, dp[i, l] * d(p[i, l], s[i, j])) = p[i, j] * (dp[i, j] - mu[i])
          = ds[i, j]
        > d(L, q[i, m]) = sum(j, ds[i, j] * d(s[i, j], q[i, m])) = c * sum(j, ds[i, j] * k[j, m])
        > d(L, k[j, m]) = sum(i, ds[i, j] * d(s[i, j], k[j, m])) = c * sum(i, ds[i, j] * q[i, m])

        In matrix form, the backward pass is four products.
        > dv = p.T @ g
        > dp = g @ v.T
        > dq = c * ds @ k
        > dk = c * ds.T @ q

        The first causal query sees one key, whose weight is 1 whatever its score, so its dq is
        zero.""",
        {"q": [[1, 0], [0.5, 1]], "k": [[1, 2], [-1, 1]], "v": [[1, -1], [2, 0.5]]},
        {"causal": True},
        tables=_visibility,
        free_settings=("causal",),
    ),
]
