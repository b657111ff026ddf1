"""The formulas that are shown, held to the operations and to numerical differentiation."""

import inspect
import re
from dataclasses import replace

import numpy as np
import pytest

from exactgrad import ops
from exactgrad.ops.define import OPERATIONS
from exactgrad.teach.lessons import LESSONS, lesson_named
from exactgrad.teach.lessons.arguments import with_arguments
from exactgrad.teach.lessons.evaluation import applied, exactly, given_values, mp
from exactgrad.teach.lessons.example import MAX_EVALUATED, forward, worked_example
from support.derivations import false_lines

NO_GRADIENT = {"argmax", "from_bits", "full", "ones", "operation", "pattern_init", "rope_table"}
NO_GRADIENT |= {"tensor", "zeros", "allclose", "arange", "argmin", "argsort", "equal", "eye"}
NO_GRADIENT |= {"full_like", "isnan", "linspace", "ones_like", "zeros_like"}
# These only call operations that have a lesson.
SHORTHANDS = {"bmm", "chunk", "clamp", "clone", "dot", "einsum", "flatten", "masked_fill", "min"}
SHORTHANDS |= {"mm", "outer", "sort", "split", "squeeze", "tril", "triu", "unsqueeze"}
STEP = mp.mpf(10) ** -30
# Shapes and settings other than the worked examples'.
VARIANTS = {
    "add": ({"a": (2, 3), "b": (3,)}, {}),
    "mul": ({"a": (2, 1), "b": (1, 3)}, {}),
    "matvec": ({"w": (2, 2, 3), "x": (3,)}, {}),
    "matmul": ({"a": (2, 2, 3), "b": (3, 1)}, {}),
    "mse": ({"p": (2, 3), "t": (2, 3)}, {}),
    "softmax": ({"x": (2, 4)}, {}),
    "cross_entropy": ({"x": (3, 4)}, {"ids": [3, 0, 3]}),
    "soft_cross_entropy": ({"x": (2, 3), "t": (2, 3)}, {}),
    "rmsnorm": ({"x": (2, 4)}, {"eps": 0.5}),
    "layernorm": ({"x": (2, 3)}, {"eps": 0.5}),
    "rope": ({"x": (3, 6)}, {"base": 10}),
    "ssm": ({"a": (2,), "x": (2, 4, 2)}, {}),
    "fnet": ({"x": (3, 3)}, {}),
    "attention": ({"q": (2, 3), "k": (4, 3), "v": (4, 1)}, {"causal": True}),
    "conv2d": ({"x": (2, 3, 3), "weight": (2, 2, 1, 2)}, {}),
    "max_pool2d": ({"x": (3, 3)}, {"kernel_size": 2, "stride": 1}),
    "avg_pool2d": ({"x": (2, 2, 3)}, {"kernel_size": 2, "stride": 1}),
    "index_add": ({"x": (2, 3), "source": (2, 2)}, {"dim": 1, "index": [-1, 2]}),
    "index_copy": ({"x": (2, 3), "source": (2, 2)}, {"dim": 1, "index": [-1, 2]}),
    "index": ({"x": (3, 2)}, {"key": (slice(1, None), 0)}),
    "concat": ({"a": (1, 2), "b": (2, 2)}, {}),
    "topk": ({"x": (2, 4)}, {"k": 3}),
}


def drawn(lesson, shapes=None, settings=None):
    """The lesson on seeded random numbers, which have no lucky zeros or symmetries."""
    rng = np.random.default_rng(7)
    if shapes is None:  # each number keeps its sign, and so stays in the domain
        top = 0.9 if lesson.name == "binary_cross_entropy" else 1.5
        operands = {
            name: np.where(np.less(x, 0), -1, 1) * rng.uniform(0.3, top, np.shape(x))
            for name, x in lesson.operands.items()
        }
    else:
        operands = {name: rng.uniform(-1.5, 1.5, shape) for name, shape in shapes.items()}
    lesson = replace(lesson, operands=operands, settings=settings or lesson.settings)
    return replace(lesson, g=rng.uniform(0.5, 2, forward(lesson)[1].shape))


CASES = {
    **LESSONS,
    **{f"{name}-random": drawn(lesson) for name, lesson in LESSONS.items()},
    **{f"{name}-variant": drawn(LESSONS[name], *variant) for name, variant in VARIANTS.items()},
    "attention-full": drawn(LESSONS["attention"], None, {"causal": False}),
}


def unlike_the_tape(lesson):
    example = worked_example(lesson)
    assert list(example.expected) == list(example.results), example.verdict
    return [
        name
        for name, bits in example.expected.items()
        # The formulas are over the reals, so the bits need not agree.
        if not np.allclose(example.results[name].numpy(), bits.view(np.float32), 2e-6, 2e-6)
    ]


def not_the_derivative(lesson):
    """Against central differences of Σ g · y, by the forward formula."""
    arrays = {**given_values(lesson), "g": exactly(worked_example(lesson).inputs["g"])}

    def loss(name, at, step):
        moved = arrays[name].copy()
        moved[at] += step
        y = applied(lesson, {**arrays, name: moved}, ["y"])["y"]
        return mp.fdot(y.flat, arrays["g"].flat)

    def is_wrong(name):
        claimed = applied(lesson, arrays, [f"d{name}"])[f"d{name}"]
        return any(
            abs((loss(name, at, STEP) - loss(name, at, -STEP)) / (2 * STEP) - claimed[at]) > 1e-50
            for at in np.ndindex(claimed.shape)
        )

    return [f"d{name}" for name in lesson.operands if is_wrong(name)]


def test_every_differentiable_operation_has_a_lesson():
    public = {name for name in ops.__all__ if inspect.isfunction(getattr(ops, name))}
    assert set(LESSONS) == set(OPERATIONS) | (public - NO_GRADIENT - SHORTHANDS)
    assert lesson_named("cat") is LESSONS["concat"]


@pytest.mark.parametrize("case", CASES)
def test_the_formulas_are_the_operation_and_its_derivative(case):
    lesson = CASES[case]
    assert unlike_the_tape(lesson) == []
    assert not_the_derivative(lesson) == ([] if lesson.is_derivative else ["dx"])


@pytest.mark.parametrize("case", CASES)
def test_every_line_of_the_derivation_holds(case):
    assert false_lines(CASES[case]) == []


@pytest.mark.parametrize("name", LESSONS)
def test_any_side_of_any_line_fails_if_it_is_a_little_off(name):
    lesson = CASES[f"{name}-random"]
    planted = [
        " = ".join([*sides[:i], f"({side}) * 1.000001", *sides[i + 1 :]])
        for sides in (line.split(" = ") for line in lesson.lines.values())
        if sides[-1] != "0"
        for i, side in enumerate(sides)
    ]
    wrong = replace(lesson, derivation="".join(f"> {line}\n" for line in planted))
    assert false_lines(wrong) == list(range(1, len(planted) + 1))


@pytest.mark.parametrize(
    ("name", "right", "wrong", "number"),
    [
        ("softmax", "= y[j] * ([i == j] - y[i])", "= [i == j] * y[j] * (1 - y[i])", 2),
        ("softmax", "sum(i, dx[i]) = 0", "sum(i, y[i] * dx[i]) = 0", 5),
        ("matmul", "da = g @ b.T", "da = g.T @ b.T", 5),
        ("matmul", "db = a.T @ g", "db = g.T @ a", 6),
        ("attention", "dk = c * ds.T @ q", "dk = c * ds @ q", 14),
        ("rmsnorm", "x[i] / (n * r)", "x[i] / r", 1),
        ("ssm", "(u - t) if", "(t - u) if", 2),
    ],
)
def test_a_usual_slip_fails_at_its_line(name, right, wrong, number):
    lesson = CASES[f"{name}-random"]
    planted = replace(lesson, derivation=lesson.derivation.replace(right, wrong))
    assert false_lines(planted) == [number]


@pytest.mark.parametrize("name", LESSONS)
def test_each_operand_has_its_jacobian_and_then_its_product(name):
    jacobian, product = (
        "\n".join(line for passage in passages for line in passage.lines.values())
        for passages in LESSONS[name].sections.values()
    )
    for x in LESSONS[name].operands:
        assert re.search(rf"^d\([^=]*, {x}[\[)]", jacobian, re.MULTILINE)
        assert re.search(rf"^d\(L, {x}[\[)]", product, re.MULTILINE)


def test_only_rounding_has_a_rule_that_is_no_derivative():
    assert [name for name, lesson in LESSONS.items() if not lesson.is_derivative] == ["round_to"]


@pytest.mark.parametrize(
    ("name", "backward"),
    [
        ("softmax", "dx[i] = y[i] * (1 - y[i]) * g[i]"),
        ("rmsnorm", "dx[i] = g[i] / r"),
        ("sin", "dx = -g * cos(x)"),
    ],
)
def test_a_wrong_identity_fails_both_checks(name, backward):
    planted = replace(LESSONS[name], backward=backward)
    assert unlike_the_tape(planted) == not_the_derivative(planted) == ["dx"]


def test_an_identity_that_only_leaves_out_eps_is_caught():
    backward = "dx[i] = (g[i] - y[i] * sum(j, g[j] * x[j]) / sum(j, x[j] ** 2) * r) / r"
    assert not_the_derivative(replace(LESSONS["rmsnorm"], backward=backward)) == ["dx"]


def test_a_wrong_forward_formula_is_caught():
    assert unlike_the_tape(replace(LESSONS["exp"], forward="y = 2 * exp(x)")) == ["y", "dx"]


def test_the_longest_scan_is_evaluated():
    assert unlike_the_tape(drawn(LESSONS["ssm"], {"a": (1,), "x": (MAX_EVALUATED, 1)})) == []


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("sum [[1,2],[3,4]] dim=0", "setting dim"),
        ("gelu approximate=tanh", "setting approximate"),
        ("matmul [[1,2],[3,4]] 1,2", "other shapes"),
        ("cross_entropy [[1,2],[3,4]] ids=0,-100", "-100"),
        ("log -1", "real numbers"),
        ("pow 0 2", "no real value"),
        ("attention [[1],[2]] [[1]] [[1]]", "divide by zero"),
        ("relu " + "1," * 200, "more than 128"),
    ],
)
def test_what_the_formulas_do_not_cover_is_still_worked(words, reason):
    name, *arguments = words.split()
    example = worked_example(with_arguments(LESSONS[name], arguments))
    assert "y" in example.results
    assert not example.expected
    assert reason in example.verdict
