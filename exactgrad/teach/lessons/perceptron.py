"""The four identities from which a multilayer perceptron's gradient follows."""

from exactgrad.teach.lessons.lesson import Lesson

LESSONS = [
    Lesson(
        "matvec",
        "A matrix times a vector",
        "y[i] = sum(j, w[i, j] * x[j])",
        """dw[i, j] = g[i] * x[j]
        dx[j] = sum(i, w[i, j] * g[i])""",
        """The Jacobian holds the derivative of every output by every input. The input x[j] is in
        every output, and in y[i] it multiplies w[i,j]. The weight w[i,j] is in y[i] alone.
        > d(y[i], x[j]) = w[i, j]
        > d(y[k], w[i, j]) = [k == i] * x[j]

        An input reaches the loss through every output. By the chain rule, multiply each derivative
        by that output's g, and add. This needs no Jacobian in memory.
        > d(L, x[j]) = sum(i, g[i] * d(y[i], x[j])) = sum(i, g[i] * w[i, j])
        > d(L, w[i, j]) = sum(k, g[k] * d(y[k], w[i, j])) = sum(k, g[k] * [k == i] * x[j])
          = g[i] * x[j]

        In matrix form, with vectors as columns, the forward pass reads w along its rows and the
        backward pass reads it down its columns.
        > dx = w.T @ g
        > dw = g @ x.T""",
        {"w": [[1, 2, 3], [4, 5, 6]], "x": [0.5, -1, 2]},
    ),
    Lesson(
        "add",
        "Addition copies the gradient",
        "y = a + b",
        """da = g
        db = g""",
        """Each term of a sum has the derivative 1.
        > d(y, a) = 1
        > d(y, b) = 1

        So both get g unchanged. This is why a residual connection lets a gradient through a deep
        network undiminished.
        > d(L, a) = g * d(y, a) = g
        > d(L, b) = g * d(y, b) = g

        If an operand is broadcast, as a bias is over a batch, each of its elements is in several
        outputs, and gets the sum of their g. Likewise a tensor that is used twice gets the sum of
        the gradients of its uses.""",
        {"a": [0.1, 1, -2], "b": [0.2, 3, 0.5]},
    ),
    Lesson(
        "relu",
        "ReLU is a gate",
        "y = x if x > 0 else 0",
        "dx = g if x > 0 else 0",
        """Where x is positive, y is x itself. Where x is negative, y is the constant 0.
        > d(y, x) = [x > 0]

        So g passes or stops. A unit that was off learns nothing from this example.
        > d(L, x) = g * d(y, x) = g * [x > 0]

        At x = 0 the two slopes disagree, so there is no derivative. The tape chooses 0.""",
        {"x": [-1.5, 0.25, 2]},
    ),
    Lesson(
        "mse",
        "Mean squared error",
        """n = size(p)
        y = sum(i, (p[i] - t[i]) ** 2) / n""",
        """dp[i] = g * 2 * (p[i] - t[i]) / n
        dt[i] = -dp[i]""",
        """The output is one number, so the Jacobian is one row. Only one term of the sum holds p[i]
        and t[i].
        > d(y, p[i]) = d((p[i] - t[i]) ** 2, p[i]) / n = 2 * (p[i] - t[i]) / n
        > d(y, t[i]) = -d(y, p[i])

        The gradient is the error itself, scaled.
        > d(L, p[i]) = g * d(y, p[i]) = g * 2 * (p[i] - t[i]) / n
        > d(L, t[i]) = g * d(y, t[i]) = -d(L, p[i])

        When y is the loss, g = 1 and the backward pass starts here. For the perceptron mse(v ·
        relu(w · x + b), t), go on through matvec, relu, add and matvec, each time taking the last
        step's result as the next g.""",
        {"p": [0.5, 2, -1], "t": [1, 1, 1]},
        is_flat=True,
    ),
]
