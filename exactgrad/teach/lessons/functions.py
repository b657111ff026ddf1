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
        """exp(x + h) = exp(x) · exp(h), and exp(h) is about 1 + h for small h. So y moves by y · h:
        the rate is the output itself, and the backward pass needs no second exp.""",
        _ANY,
    ),
    Lesson(
        "log",
        "The logarithm",
        "y = log(x)",
        "dx = g / x",
        """Differentiate both sides of exp(y) = x: exp(y) · y′ = 1, so y′ = 1 / x. The logarithm
        responds to relative change, which makes its gradient huge near 0.""",
        _POSITIVE,
    ),
    Lesson(
        "sqrt",
        "The square root",
        "y = sqrt(x)",
        "dx = g / (2 * y)",
        """Differentiate both sides of y² = x: 2 · y · y′ = 1, so y′ = 1 / (2 · y). At 0 the slope
        is infinite, which is one reason why norms add a small eps under the root.""",
        _POSITIVE,
    ),
    Lesson(
        "sin",
        "The sine",
        "y = sin(x)",
        "dx = g * cos(x)",
        """sin(x + h) = sin x · cos h + cos x · sin h. For small h, cos h is about 1 and sin h is
        about h, so y moves by h · cos x.""",
        _ANY,
    ),
    Lesson(
        "cos",
        "The cosine",
        "y = cos(x)",
        "dx = -g * sin(x)",
        """cos(x + h) = cos x · cos h − sin x · sin h. For small h, cos h is about 1 and sin h is
        about h, so y moves by −h · sin x.""",
        _ANY,
    ),
    Lesson(
        "sigmoid",
        "The logistic function",
        "y = 1 / (1 + exp(-x))",
        "dx = g * y * (1 - y)",
        """With e = exp(−x), the output is 1 / (1 + e). It moves with e at the rate −1 / (1 + e)²,
        and e moves with x at the rate −e. The product e / (1 + e)² splits into 1 / (1 + e), which
        is y, and e / (1 + e), which is 1 − y.

        The slope is at most 1/4, so a chain of sigmoids starves its early layers. Try x = 20: y
        rounds to 1, and the tape's gradient is 0 where the true one is only small.""",
        _ANY,
    ),
    Lesson(
        "tanh",
        "The hyperbolic tangent",
        "y = (exp(x) - exp(-x)) / (exp(x) + exp(-x))",
        "dx = g * (1 - y) * (1 + y)",
        """Call the numerator u and the denominator v. Each is the slope of the other, so the
        quotient rule gives (v² − u²) / v² = 1 − y².

        The tape factors this. Near y = ±1, subtracting a rounded y² from 1 would leave mostly
        rounding error, whereas the small one of the two factors is exact.""",
        _ANY,
    ),
    Lesson(
        "silu",
        "SiLU is x times a gate",
        "sigma = 1 / (1 + exp(-x))\ny = x * sigma",
        "dx = g * (sigma + x * sigma * (1 - sigma))",
        """Use the product rule. The first factor has slope 1, which leaves σ. The second has slope
        σ · (1 − σ), by the sigmoid lesson, and is multiplied by x.

        Many write this as σ · (1 + x · (1 − σ)). That is the same real number, but it rounds
        differently, so two correct programs can disagree in their last bits.""",
        _ANY,
    ),
    Lesson(
        "erf",
        "The error function",
        "y = erf(x)",
        "dx = g * (2 / sqrt(pi)) * exp(-x ** 2)",
        """erf(x) is defined as the area under (2 / sqrt(π)) · exp(−t²) from 0 to x. Moving x by h
        adds a strip of width h, so the rate is the curve's height at x.""",
        _ANY,
    ),
    Lesson(
        "gelu",
        "GELU is x times a probability",
        "Phi = (1 + erf(x / sqrt(2))) / 2\ny = x * Phi",
        "phi = exp(-x ** 2 / 2) / sqrt(2 * pi)\ndx = g * (Phi + x * phi)",
        """Φ is the probability that a standard normal number is below x, so its slope is the normal
        density φ. The product rule then gives 1 · Φ + x · φ.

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
        formula leaves out the format's overflow and subnormals.) That is a staircase: its true
        derivative is 0 on every step and undefined between steps, so nothing could be learned.

        The rule is therefore not the derivative, on purpose. From afar the staircase looks like
        the line y = x, and the straight-through estimator uses that line's slope, 1.""",
        {"x": [0.1, 1.001, -3.3]},
        {"format": "bfloat16"},
        tables=lambda x, format: {"precision": narrow_format(format).precision},
        free_settings=("format",),
        is_derivative=False,
    ),
]
