"""Functions of one number."""

from exactgrad.arith.rounding import narrow_format
from exactgrad.teach.lessons.lesson import Lesson

_ANY, _POSITIVE = {"x": [-1, 0.5, 2]}, {"x": [0.25, 2, 9]}

LESSONS = [
    Lesson(
        "exp",
        "The exponential is its own slope",
        "y = exp(x)",
        "dx = g * y",
        """exp(x + h) = exp(x) · exp(h), and exp(h) is about 1 + h for small h.
        > d(y, x) = exp(x) = y

        The backward pass reuses the output, and needs no second exp.
        > d(L, x) = g * d(y, x) = g * y""",
        _ANY,
    ),
    Lesson(
        "log",
        "The logarithm",
        "y = log(x)",
        "dx = g / x",
        """Differentiate both sides of x = exp(y).
        > 1 = d(exp(y), x) = exp(y) * d(y, x)
        > d(y, x) = 1 / exp(y) = 1 / x

        The logarithm responds to relative change, which makes its gradient huge near 0.
        > d(L, x) = g * d(y, x) = g / x""",
        _POSITIVE,
    ),
    Lesson(
        "sqrt",
        "The square root",
        "y = sqrt(x)",
        "dx = g / (2 * y)",
        """Differentiate both sides of x = y².
        > 1 = d(y ** 2, x) = 2 * y * d(y, x)
        > d(y, x) = 1 / (2 * y)

        > d(L, x) = g * d(y, x) = g / (2 * y)

        At 0 the slope is infinite, which is one reason why norms add a small eps under the
        root.""",
        _POSITIVE,
    ),
    Lesson(
        "sin",
        "The sine",
        "y = sin(x)",
        "dx = g * cos(x)",
        """sin(x + h) = sin x · cos h + cos x · sin h. For small h, cos h is about 1 and sin h is
        about h.
        > d(y, x) = cos(x)

        > d(L, x) = g * d(y, x) = g * cos(x)""",
        _ANY,
    ),
    Lesson(
        "cos",
        "The cosine",
        "y = cos(x)",
        "dx = -g * sin(x)",
        """cos(x + h) = cos x · cos h − sin x · sin h. For small h, cos h is about 1 and sin h is
        about h.
        > d(y, x) = -sin(x)

        > d(L, x) = g * d(y, x) = -g * sin(x)""",
        _ANY,
    ),
    Lesson(
        "sigmoid",
        "The logistic function",
        "y = 1 / (1 + exp(-x))",
        "dx = g * y * (1 - y)",
        """Differentiate the reciprocal, and split the result into two factors.
        > 1 - y = exp(-x) / (1 + exp(-x))
        > d(y, x) = exp(-x) / (1 + exp(-x)) ** 2 = y * (1 - y)

        > d(L, x) = g * d(y, x) = g * y * (1 - y)

        The slope is at most 1/4, so a chain of sigmoids starves its early layers. Try x = 20: y
        rounds to 1, and the tape's gradient is 0 where the true one is only small.""",
        _ANY,
    ),
    Lesson(
        "tanh",
        "The hyperbolic tangent",
        "y = (exp(x) - exp(-x)) / (exp(x) + exp(-x))",
        "dx = g * (1 - y) * (1 + y)",
        """The numerator and the denominator are each other's derivatives. Use the quotient rule.
        > d(exp(x) - exp(-x), x) = exp(x) + exp(-x)
        > d(y, x) = 1 - (exp(x) - exp(-x)) ** 2 / (exp(x) + exp(-x)) ** 2 = 1 - y ** 2

        > d(L, x) = g * d(y, x) = g * (1 - y) * (1 + y)

        The tape uses the factors. Near y = ±1, subtracting a rounded y² from 1 would leave mostly
        rounding error, whereas the small one of the two factors is exact.""",
        _ANY,
    ),
    Lesson(
        "silu",
        "SiLU is x times a gate",
        "sigma = 1 / (1 + exp(-x))\ny = x * sigma",
        "dx = g * (sigma + x * sigma * (1 - sigma))",
        """Take the gate's derivative from the sigmoid lesson, and use the product rule.
        > d(sigma, x) = sigma * (1 - sigma)
        > d(y, x) = sigma + x * d(sigma, x) = sigma + x * sigma * (1 - sigma)

        > d(L, x) = g * d(y, x) = g * (sigma + x * sigma * (1 - sigma))

        Many write it as below. That is the same real number, but it rounds differently, so two
        correct programs can disagree in their last bits.
        > dx = g * sigma * (1 + x * (1 - sigma))""",
        _ANY,
    ),
    Lesson(
        "erf",
        "The error function",
        "y = erf(x)",
        "dx = g * (2 / sqrt(pi)) * exp(-x ** 2)",
        """erf(x) is defined as the area under (2 / sqrt(π)) · exp(−t²) from 0 to x, so its
        derivative is that curve's height at x.
        > d(y, x) = (2 / sqrt(pi)) * exp(-x ** 2)

        > d(L, x) = g * d(y, x) = g * (2 / sqrt(pi)) * exp(-x ** 2)""",
        _ANY,
    ),
    Lesson(
        "gelu",
        "GELU is x times a probability",
        "Phi = (1 + erf(x / sqrt(2))) / 2\ny = x * Phi",
        "phi = exp(-x ** 2 / 2) / sqrt(2 * pi)\ndx = g * (Phi + x * phi)",
        """Φ is the probability that a standard normal number is below x, so its derivative is the
        normal density φ. Then use the product rule.
        > d(Phi, x) = exp(-x ** 2 / 2) / sqrt(2 * pi) = phi
        > d(y, x) = Phi + x * d(Phi, x) = Phi + x * phi

        > d(L, x) = g * d(y, x) = g * (Phi + x * phi)

        Far from 0 this is ReLU's gate, 0 or 1. With approximate=tanh, Φ is replaced by GPT-2's
        estimate of it, and φ by the slope of that estimate.""",
        _ANY,
    ),
    Lesson(
        "round_to",
        "Rounding, with a straight-through rule",
        "y = round(x, precision)",
        "dx = g",
        """The output is the nearest number with the format's precision, in significant bits. (The
        formula leaves out the format's overflow and subnormals.) That is a staircase, which is flat
        on every step and has no derivative between steps.
        > d(y, x) = 0

        With the true gradient, nothing could be learned.
        > d(L, x) = g * d(y, x) = 0

        The rule is therefore not the derivative, on purpose. From afar the staircase looks like the
        line y = x, and the straight-through estimator uses that line's slope.
        > dx = g * d(x, x) = g""",
        {"x": [0.1, 1.001, -3.3]},
        {"format": "bfloat16"},
        tables=lambda x, format: {"precision": narrow_format(format).precision},
        free_settings=("format",),
        is_derivative=False,
    ),
]
