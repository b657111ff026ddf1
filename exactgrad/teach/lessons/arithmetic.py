"""Arithmetic on elements, and choices between elements."""

from exactgrad.teach.lessons.lesson import Lesson

_PAIR = {"a": [1, -2, 0.1], "b": [3, 0.5, -4]}
_ONE = {"x": [-1.5, 0.1, 2]}

LESSONS = [
    Lesson(
        "sub",
        "Subtraction",
        "y = a - b",
        "da = g\ndb = -g",
        """The output rises with a and falls with b.
        > d(y, a) = 1
        > d(y, b) = -1

        > d(L, a) = g * d(y, a) = g
        > d(L, b) = g * d(y, b) = -g""",
        _PAIR,
    ),
    Lesson(
        "mul",
        "Each factor gets the other",
        "y = a * b",
        "da = g * b\ndb = g * a",
        """With one factor held still, the product is linear in the other.
        > d(y, a) = b
        > d(y, b) = a

        The tape must therefore keep both inputs until the backward pass.
        > d(L, a) = g * d(y, a) = g * b
        > d(L, b) = g * d(y, b) = g * a

        In x · x the same tensor is both factors and gets both gradients, 2 · x · g in all.""",
        _PAIR,
    ),
    Lesson(
        "div",
        "Division",
        "y = a / b",
        "da = g / b\ndb = -g * y / b",
        """In a, this is multiplication by the constant 1 / b. In b it is a power, with the exponent
        −1.
        > d(y, a) = 1 / b
        > d(y, b) = -a / b ** 2 = -y / b

        The tape uses the last form, which has no square that could overflow.
        > d(L, a) = g * d(y, a) = g / b
        > d(L, b) = g * d(y, b) = -g * y / b""",
        _PAIR,
    ),
    Lesson(
        "scale",
        "Multiplication by a constant",
        "y = x * c",
        "dx = g * c",
        """The output is linear in x.
        > d(y, x) = c

        The gradient is scaled just as the value was.
        > d(L, x) = g * d(y, x) = g * c

        The factor is a plain number and gets no gradient; to learn it, use mul.""",
        _ONE,
        {"c": 3},
    ),
    Lesson(
        "neg",
        "Negation",
        "y = -x",
        "dx = -g",
        """This is multiplication by −1.
        > d(y, x) = -1

        > d(L, x) = g * d(y, x) = -g

        Negation only flips the sign bit, so it never rounds.""",
        _ONE,
    ),
    Lesson(
        "pow",
        "A power, by its base and by its exponent",
        "y = a ** b",
        "da = g * b * a ** (b - 1)\ndb = g * y * log(a)",
        """Write the power as an exponential, which is its own derivative.
        > y = exp(b * log(a))
        > d(y, a) = y * d(b * log(a), a) = y * b / a = b * a ** (b - 1)
        > d(y, b) = y * d(b * log(a), b) = y * log(a)

        > d(L, a) = g * d(y, a) = g * b * a ** (b - 1)
        > d(L, b) = g * d(y, b) = g * y * log(a)

        A negative base has real powers only at whole exponents, so there db is NaN.""",
        {"a": [2, 9, 0.5], "b": [3, 0.5, -2]},
    ),
    Lesson(
        "abs",
        "The absolute value",
        "y = x if x >= 0 else -x",
        "dx = g * ([x > 0] - [x < 0])",
        """To the right of 0 this is x, and to the left −x. So the derivative is the sign of x.
        > d(y, x) = [x > 0] - [x < 0]

        > d(L, x) = g * d(y, x) = g * ([x > 0] - [x < 0])

        At 0 there is no derivative; the tape chooses 0, midway between the two slopes.""",
        _ONE,
    ),
    Lesson(
        "maximum",
        "The larger of two takes the gradient",
        "y = a if a >= b else b",
        "da = g * [a >= b]\ndb = g * [a < b]",
        """A small change leaves the same operand the larger, and y is a copy of that one.
        > d(y, a) = [a >= b]
        > d(y, b) = [a < b]

        > d(L, a) = g * d(y, a) = g * [a >= b]
        > d(L, b) = g * d(y, b) = g * [a < b]

        At a tie there is no derivative, and the tape gives all of g to a.""",
        _PAIR,
    ),
    Lesson(
        "minimum",
        "The smaller of two takes the gradient",
        "y = a if a <= b else b",
        "da = g * [a <= b]\ndb = g * [a > b]",
        """A small change leaves the same operand the smaller, and y is a copy of that one.
        > d(y, a) = [a <= b]
        > d(y, b) = [a > b]

        So a value that was clipped gets no gradient.
        > d(L, a) = g * d(y, a) = g * [a <= b]
        > d(L, b) = g * d(y, b) = g * [a > b]

        At a tie there is no derivative, and the tape gives all of g to a.""",
        _PAIR,
    ),
    Lesson(
        "where",
        "A switch routes the gradient",
        "y = a if condition != 0 else b",
        "da = g if condition != 0 else 0\ndb = 0 if condition != 0 else g",
        """The output is a copy of the operand that was chosen. The condition is fixed, and has no
        gradient.
        > d(y, a) = [condition != 0]
        > d(y, b) = [condition == 0]

        > d(L, a) = g * d(y, a) = g * [condition != 0]
        > d(L, b) = g * d(y, b) = g * [condition == 0]

        Beware that the 0 still travels back through the other branch. If that branch has an
        infinite slope, as sqrt has at 0, the result is NaN.""",
        _PAIR,
        {"condition": [1, 0, 1]},
    ),
]
