"""Statistics of a row, logarithms that keep their digits, and the losses for yes or no."""

from exactgrad import ops
from exactgrad.teach.lessons.lesson import Lesson

_ROW = {"x": [1, -2, 4]}

LESSONS = [
    Lesson(
        "log1p",
        "The logarithm of a number near 1",
        "y = log(1 + x)",
        "dx = g / (1 + x)",
        """The inner function 1 + x has slope 1.
        > d(y, x) = d(1 + x, x) / (1 + x) = 1 / (1 + x)

        > d(L, x) = g * d(y, x) = g / (1 + x)

        Rounding 1 + x loses the low digits of a small x, and they are all of y. That is why this is
        an operation of its own. Its slope is near 1 there, and loses nothing.""",
        {"x": [0.001, 0.5, 2]},
        call=lambda x: ops.log1p(x),
    ),
    Lesson(
        "expm1",
        "The exponential less 1",
        "y = exp(x) - 1",
        "dx = g * exp(x)",
        """The constant has no slope.
        > d(y, x) = exp(x) = y + 1

        The tape takes exp(x) again, because y + 1 cancels where y is near −1.
        > d(L, x) = g * d(y, x) = g * exp(x)""",
        {"x": [-1, 0.001, 2]},
        call=lambda x: ops.expm1(x),
    ),
    Lesson(
        "softplus",
        "A smooth relu, whose slope is the sigmoid",
        "y = log(1 + exp(x))",
        "dx = g / (1 + exp(-x))",
        """Differentiate the logarithm, then divide above and below by exp(x).
        > d(y, x) = exp(x) / (1 + exp(x)) = 1 / (1 + exp(-x))

        The slope rises from 0 to 1, where relu's jumps.
        > d(L, x) = g * d(y, x) = g / (1 + exp(-x))""",
        _ROW,
        call=lambda x: ops.softplus(x),
    ),
    Lesson(
        "logsumexp",
        "A smooth maximum, whose gradient is the softmax",
        """s = sum(j, exp(x[j]))
        y = log(s)""",
        "dx[i] = g * exp(x[i]) / s",
        """Only one term of s depends on x[i].
        > d(y, x[i]) = d(s, x[i]) / s = exp(x[i]) / s

        A maximum gives all of g to one element. This shares it out, and the shares add up to g.
        > d(L, x[i]) = g * d(y, x[i]) = g * exp(x[i]) / s
        > sum(i, dx[i]) = g

        The tape subtracts max x first and adds it back, so that exp cannot overflow.""",
        _ROW,
        call=lambda x: ops.logsumexp(x, -1),
    ),
    Lesson(
        "log_softmax",
        "Log-probabilities",
        """s = sum(j, exp(x[j]))
        y[i] = x[i] - log(s)""",
        "dx[i] = g[i] - exp(y[i]) * sum(j, g[j])",
        """The first term depends on x[i] only if j is i. The second is the same for every output.
        > d(y[j], x[i]) = [i == j] - exp(x[i]) / s = [i == j] - exp(y[i])

        Nothing is divided by a probability, so one that underflows does no harm.
        > d(L, x[i]) = sum(j, g[j] * d(y[j], x[i])) = g[i] - exp(y[i]) * sum(j, g[j])""",
        _ROW,
        call=lambda x: ops.log_softmax(x),
    ),
    Lesson(
        "var",
        "The variance",
        """n = size(x)
        mu = sum(j, x[j]) / n
        y = sum(j, (x[j] - mu) ** 2) / (n - 1)""",
        "dx[i] = g * 2 * (x[i] - mu) / (n - 1)",
        """x[i] moves its own deviation, and through the mean every other. But the deviations add up
        to 0, so the second path drops out.
        > d(x[j] - mu, x[i]) = [i == j] - 1 / n
        > d(y, x[i]) = sum(j, 2 * (x[j] - mu) * ([i == j] - 1 / n)) / (n - 1)
          = 2 * (x[i] - mu) / (n - 1)

        > d(L, x[i]) = g * d(y, x[i]) = g * 2 * (x[i] - mu) / (n - 1)""",
        _ROW,
        call=lambda x: ops.var(x, -1),
    ),
    Lesson(
        "std",
        "The standard deviation",
        """n = size(x)
        mu = sum(j, x[j]) / n
        y = sqrt(sum(j, (x[j] - mu) ** 2) / (n - 1))""",
        "dx[i] = g * (x[i] - mu) / ((n - 1) * y)",
        """y² is the variance. Differentiate it both ways.
        > d(y ** 2, x[i]) = 2 * y * d(y, x[i]) = 2 * (x[i] - mu) / (n - 1)
        > d(y, x[i]) = (x[i] - mu) / ((n - 1) * y)

        > d(L, x[i]) = g * d(y, x[i]) = g * (x[i] - mu) / ((n - 1) * y)

        A constant row is a kink, and the tape gives it no gradient.""",
        _ROW,
        call=lambda x: ops.std(x, -1),
    ),
    Lesson(
        "norm",
        "The gradient of a length is a direction",
        "y = sqrt(sum(j, x[j] ** 2))",
        "dx[i] = g * x[i] / y",
        """Differentiate y² both ways.
        > d(y ** 2, x[i]) = 2 * y * d(y, x[i]) = 2 * x[i]
        > d(y, x[i]) = x[i] / y

        That is the unit vector along x. Zero has no direction, and the tape gives it no gradient.
        > d(L, x[i]) = g * d(y, x[i]) = g * x[i] / y""",
        _ROW,
        call=lambda x: ops.norm(x, dim=-1),
    ),
    Lesson(
        "cumsum",
        "Running sums run backwards",
        "y[i] = sum(j, [j <= i] * x[j])",
        "dx[j] = sum(i, [j <= i] * g[i])",
        """x[j] is in every sum from the j-th on, so the Jacobian is a triangle of ones.
        > d(y[i], x[j]) = [j <= i]

        Its transpose is the other triangle: a running sum of g from the end.
        > d(L, x[j]) = sum(i, g[i] * d(y[i], x[j])) = sum(i, [j <= i] * g[i])""",
        _ROW,
        call=lambda x: ops.cumsum(x, -1),
    ),
    Lesson(
        "binary_cross_entropy",
        "Cross-entropy for yes or no",
        """n = size(p)
        y = -sum(i, t[i] * log(p[i]) + (1 - t[i]) * log(1 - p[i])) / n""",
        """dp[i] = g * (p[i] - t[i]) / (p[i] * (1 - p[i])) / n
        dt[i] = g * (log(1 - p[i]) - log(p[i])) / n""",
        """p[i] is the predicted probability of yes, and t[i] the target. Each is in one term.
        > d(y, p[i]) = ((1 - t[i]) / (1 - p[i]) - t[i] / p[i]) / n
          = (p[i] - t[i]) / (p[i] * (1 - p[i])) / n
        > d(y, t[i]) = (log(1 - p[i]) - log(p[i])) / n

        > d(L, p[i]) = g * d(y, p[i]) = g * (p[i] - t[i]) / (p[i] * (1 - p[i])) / n
        > d(L, t[i]) = g * d(y, t[i]) = g * (log(1 - p[i]) - log(p[i])) / n

        The denominator is a sigmoid's slope, which the sigmoid's own rule multiplies back in. Once
        p has rounded to 0 or 1 that fails, so prefer binary_cross_entropy_with_logits.""",
        {"p": [0.5, 0.25, 0.875], "t": [1, 0, 1]},
        call=lambda p, t: ops.binary_cross_entropy(p, t),
        is_flat=True,
    ),
    Lesson(
        "binary_cross_entropy_with_logits",
        "Logistic regression gives p − target",
        """n = size(x)
        p[i] = 1 / (1 + exp(-x[i]))
        y = -sum(i, t[i] * log(p[i]) + (1 - t[i]) * log(1 - p[i])) / n""",
        """dx[i] = g * (p[i] - t[i]) / n
        dt[i] = -g * x[i] / n""",
        """The sigmoid's slope is p · (1 − p), and each logarithm divides by one of its factors.
        > d(log(p[i]), x[i]) = 1 - p[i]
        > d(log(1 - p[i]), x[i]) = -p[i]
        > d(y, x[i]) = ((1 - t[i]) * p[i] - t[i] * (1 - p[i])) / n = (p[i] - t[i]) / n
        > d(y, t[i]) = (log(1 - p[i]) - log(p[i])) / n = -x[i] / n

        > d(L, x[i]) = g * d(y, x[i]) = g * (p[i] - t[i]) / n
        > d(L, t[i]) = g * d(y, t[i]) = -g * x[i] / n""",
        {"x": [1, -2, 4], "t": [1, 0, 0]},
        call=lambda x, t: ops.binary_cross_entropy_with_logits(x, t),
        is_flat=True,
    ),
]
