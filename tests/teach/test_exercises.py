import inspect
import json
from pathlib import Path

import numpy as np
import pytest

import exactgrad as eg
from exactgrad.teach.course import exercises_in
from support.goldens import assert_refused, exactgrad

HELPERS = """
import numpy as np

def sm(x):
    e = np.exp(x - np.max(x, axis=1, keepdims=True))
    return e / np.sum(e, axis=1, keepdims=True)

def d_sm(x, g):
    return sm(x) * (g - np.sum(g * sm(x), axis=1, keepdims=True))

def hat(x):
    return (x - x.mean(1)[:, None]) / np.sqrt(x.var(1)[:, None] + 1e-5)

def d_hat(x, g):
    rest = g - g.mean(1)[:, None] - hat(x) * (g * hat(x)).mean(1)[:, None]
    return rest / np.sqrt(x.var(1)[:, None] + 1e-5)

def d_attention(q, k, v, g):
    scale = q.shape[1] ** -0.5
    ds = d_sm(q @ k.T * scale, g @ v.T) * scale
    return ds @ k, ds.T @ q, sm(q @ k.T * scale).T @ g
"""
ANSWERS = {
    "dot": ("a @ b", "g * b, g * a"),
    "matvec": ("w @ x", "np.outer(g, x), w.T @ g"),
    "matmul": ("a.dot(b)", "g @ b.T, a.T @ g"),
    "linear": ("x.dot(w) + b", "g @ w.T, x.T @ g, g.sum(0)"),
    "relu": ("x * (x > 0)", "g * (x > 0)"),
    "sigmoid": ("(1 + np.tanh(x / 2)) / 2", "g * sigmoid(x) * (1 - sigmoid(x))"),
    "mse": ("float(np.square(x - t).mean())", "2 * g * (x - t) / x.size, 2 * g * (t - x) / x.size"),
    "embedding": ("table[ids]", "np.eye(len(table))[ids].T @ g"),
    "conv1d": ("np.correlate(x, w)", "np.convolve(g, w), np.correlate(x, g)"),
    "logsumexp": ("np.logaddexp.reduce(x, 1)", "g[:, None] * sm(x)"),
    "softmax": ("sm(x)", "d_sm(x, g)"),
    "cross_entropy": (
        "(np.logaddexp.reduce(x, 1) - x[range(len(x)), labels]).mean()",
        "g * (sm(x) - np.eye(x.shape[1])[labels]) / len(x), None",
    ),
    "layer_norm": ("hat(x) * gamma + beta", "d_hat(x, g * gamma), (g * hat(x)).sum(0), g.sum(0)"),
    "batch_norm": (
        "hat(x.T).T * gamma + beta",
        "d_hat(x.T, (g * gamma).T).T, (g * hat(x.T).T).sum(0), g.sum(0)",
    ),
    "attention": ("sm(q @ k.T / q.shape[1] ** 0.5) @ v", "d_attention(q, k, v, g)"),
}


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fill_in(name, value, gradient, address=None):
    assert exactgrad("exercise", address or name, "--start").exit_code == 0
    text = (path := Path(f"{name}.py")).read_text("utf-8")
    for answer in (value, gradient):
        text = text.replace("raise NotImplementedError", f"return {answer}", 1)
    path.write_text(text + HELPERS, "utf-8")


@pytest.mark.parametrize("name", exercises_in())
def test_each_exercise_can_be_passed(name):
    fill_in(name, *ANSWERS[name])
    result = exactgrad("exercise", name)
    assert (result.exit_code, result.output.split()[1]) == (0, "PASSED"), result.output


@pytest.mark.parametrize(
    ("name", "value", "gradient", "text"),
    [
        ("logsumexp", "np.log(np.exp(x).sum(1))", None, "overflows"),
        ("logsumexp", "np.logaddexp.reduce(x, 1) * 1.0001", None, "value: wrong"),
        ("softmax", None, "g * sm(x) * (1 - sm(x))", "diagonal"),
        ("dot", None, "b, a", "multiply by g"),
        ("dot", None, "g * b, None", "must return da, db"),
        ("dot", None, "g * b", "must return da, db"),
        ("dot", "2 * a @ b", "2 * g * b, 2 * g * a", "gradient: wrong"),
        ("dot", "a * b", None, "has shape (4,), not ()"),
        ("dot", "None", None, "real numbers"),
        ("dot", None, "oops", "NameError"),
        ("logsumexp", "x.mean(1) + np.log(np.exp(x.T - x.mean(1)).sum(0))", None, "overflows"),
        ("cross_entropy", "-np.log(sm(x)[range(len(x)), labels] + 1e-12).mean()", None, "not 668"),
        ("embedding", None, "np.eye(ids.max() + 1)[ids].T @ g", "has shape"),
        ("relu", "np.clip(x, 0, 6)", None, "value: wrong"),
        ("attention", "sm(q @ k.T / 3**0.5) @ v", None, "value: wrong"),
    ],
)
def test_a_mistake_fails_with_a_hint(name, value, gradient, text):
    fill_in(name, value or ANSWERS[name][0], gradient or ANSWERS[name][1])
    result = exactgrad("exercise", name, f"{name}.py")
    assert result.exit_code == 1, result.output
    assert text in result.output
    assert "hint: " in result.output


@pytest.mark.parametrize(
    ("name", "value", "gradient"),
    [
        ("sigmoid", "1 / (1 + np.exp(-np.clip(x, -500, 500)))", ANSWERS["sigmoid"][1]),
        ("matvec", "[row @ x for row in w]", ANSWERS["matvec"][1]),
        ("dot", "a @ b", "np.array([g * b, g * a])"),
    ],
)
def test_other_right_answers_pass(name, value, gradient):
    fill_in(name, value, gradient)
    assert exactgrad("exercise", name).exit_code == 0


@pytest.mark.parametrize("exercise", exercises_in().values(), ids=exercises_in())
def test_no_size_can_be_fixed_in_an_answer(exercise):
    for values in zip(*exercise.inputs(), strict=True):
        for axis in range(-min(x.ndim for x in values), 0):
            assert len({x.shape[axis] for x in values}) > 1


def test_a_starter_does_not_pass_and_is_not_overwritten():
    assert_refused(exactgrad("exercise", "layer-norm"), "layer_norm.py")
    exactgrad("exercise", "Layer-Norm", "mine.py", "--start")
    result = exactgrad("exercise", "layer_norm", "mine.py", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["ok"], report["hint"]) == (1, False, "")
    assert [part["status"] for part in report["parts"]] == ["missing", "missing"]
    assert_refused(exactgrad("exercise", "dot", "mine.py", "--start"), "exists already")
    assert_refused(exactgrad("exercise", "dot", "mine.txt", "--start"), ".py")
    assert_refused(exactgrad("exercise", "nothing"), "choose from dot")
    assert_refused(exactgrad("exercise", "--start"), "name an exercise")
    listed = json.loads(exactgrad("exercise", "--json").stdout)["exercises"]
    assert [found["name"] for found in listed] == list(ANSWERS)


def test_a_teachers_own_exercise():
    @eg.teach.exercise(
        {"x": (3,), "t": lambda random: random.dirichlet([1] * 3)}, constants=["t"], hint="p - t"
    )
    def soft_loss(x, t):
        r"""The loss -\sum t log softmax(x)."""
        return np.log(np.exp(x).sum()) - (t * x).sum()

    source = inspect.cleandoc("\n" + inspect.getsource(soft_loss.solution))
    Path("course.py").write_text(f"import numpy as np\nimport exactgrad as eg\n{source}")
    assert "soft_loss" in exactgrad("exercise", "course.py").output
    value, gradient = "-t @ np.log(sm(x[None])[0])", "g * (sm(x[None])[0] - t)"
    fill_in("soft_loss", value, gradient, "course.py:soft_loss")
    assert soft_loss.grade("soft_loss.py")
    assert exactgrad("exercise", "course.py:soft_loss").exit_code == 0
    assert_refused(exactgrad("exercise", "soft_loss.py"), "@eg.teach.exercise")
    for x, message in [([1e9], "finite result"), ([1.0, 2.0], "solution of soft_loss fails")]:
        faulty = eg.teach.exercise({"x": x, "t": (3,)})(soft_loss.solution)
        with pytest.raises(eg.ArgumentError, match=message):
            faulty.grade("soft_loss.py")
    with pytest.raises(eg.ArgumentError, match="must give its parameters"):
        eg.teach.exercise({"y": (3,)})(soft_loss.solution)
