"""The page to play with: typed inputs and expressions, with their tape and each rounding."""

import re
from collections.abc import Iterator, Sequence
from html import escape
from random import Random
from typing import NamedTuple
from unicodedata import normalize
from urllib.parse import urlencode

import numpy as np

from exactgrad.backends.arrays import Array
from exactgrad.backends.selection import use_backend
from exactgrad.errors import ArgumentError, ShapeError
from exactgrad.io.text import printable
from exactgrad.observers import Observer, observe
from exactgrad.tape import Node
from exactgrad.teach.expressions import FUNCTIONS, MAX_CHARACTERS, Expression, parse_input
from exactgrad.teach.lessons import LESSONS, Lesson
from exactgrad.teach.pictures.page import lessons_of, page_html
from exactgrad.teach.pictures.recording import Recording
from exactgrad.teach.rounding import Roundings
from exactgrad.teach.rounding_log import roundings
from exactgrad.tensors import Tensor

MAX_ELEMENTS = 256
MAX_AXES = 8
MAX_OPERATIONS = 100
MAX_ROUNDINGS = 2000
_TITLE = "Backpropagation, bit by bit"
_ABOUT = "Edit the inputs or the expression, press Compute, and step through the tape."


class Sheet(NamedTuple):
    """What is typed: lines of `name = value`, and lines of `name = expression`."""

    inputs: str
    expression: str


EXAMPLES = {
    "A perceptron": Sheet(
        "w = [[0.5, 0.25], [-1, 0.1]]\nx = [1, 2]\nb = [0.1, 0.2]\nt = [1, 0]",
        "u = matvec(w, x)\nz = u + b\nh = relu(z)\nloss = mse(h, t)",
    ),
    "Cancellation": Sheet("a = 1e8\nb = 1", "y = (a + b) - a"),
    "A saturated sigmoid": Sheet("x = [0, 10, 20]", "y = sigmoid(x)"),
    "Cross-entropy": Sheet("scores = [2, 1, 0.1]", "loss = cross_entropy(scores, 0)"),
    "Attention": Sheet("q = 2x2\nk = 2x2\nv = 2x2\ng = [[1, 2], [3, 4]]", "y = attention(q, k, v)"),
}


def sheet_of(lesson: Lesson) -> Sheet:
    """The lesson's example, to be edited."""
    arguments, settings = list(lesson.operands), dict(lesson.settings)
    if isinstance(settings.get("ids"), int):
        arguments.append(str(settings.pop("ids")))
    has_own_settings = not all(
        LESSONS[lesson.name].settings.get(k) == settings[k] for k in settings
    )
    if (lesson.name, len(arguments)) not in FUNCTIONS or has_own_settings:
        raise ArgumentError(
            f"an expression cannot call {lesson.name} with these settings: "
            "serve the page without an operation, or use --html"
        )
    values = {**lesson.operands, **({} if lesson.g is None else {"g": lesson.g})}
    inputs = "\n".join(f"{name} = {value}".replace("'", "") for name, value in values.items())
    return Sheet(inputs, f"y = {lesson.name}({', '.join(arguments)})")


def playground_html(sheet: Sheet) -> str:
    recording, made = _run(sheet)
    return page_html(_TITLE, _ABOUT, recording, lessons_of(recording), _form(sheet), made)


def refusal_html(sheet: Sheet, reason: str) -> str:
    """The form, with all that was typed."""
    alert = f'<p id="error" role="alert">{escape(printable(reason))}</p>'
    return page_html(_TITLE, _ABOUT, None, [], _form(sheet, alert))


def _form(sheet: Sheet, alert: str = "") -> str:
    fields = "".join(
        f'<label>{name.title()}<textarea name="{name}" rows="4" spellcheck="false" '
        f'autocapitalize="off">\n{escape(text)}</textarea></label>'
        for name, text in sheet._asdict().items()
    )
    examples = "".join(
        f'<a href="/?{escape(urlencode(example._asdict()))}">{title}</a>'
        for title, example in EXAMPLES.items()
    )
    functions = " ".join(sorted({name for name, _ in FUNCTIONS}))
    return f"""<form action="/">{fields}{alert}<div><button>Compute</button>
<details><summary>Examples and help</summary>
<p>{examples}<a href="/lessons">All lessons</a></p>
<p>An input is a number, a list, or a shape such as 2x3, which gets random numbers. An expression
may use the lines above it, and the last is the output. Its gradient is the input g, or else 1.</p>
<p>Operators: <code>+ - * / ** @ x[0]</code>. Functions: <code>{functions}</code>.</p>
</details></div></form>"""


class _Limits(Observer):
    """No operand is past the limit, so the work before a refusal is at most its square."""

    def __init__(self) -> None:
        self._count = 0

    def forward(self, op: str, operands: Sequence[Array], value: Array, node: Node | None) -> None:
        _check_size(f"the result of {op}", value.size)
        self._count += 1
        if self._count > MAX_OPERATIONS:
            raise ArgumentError(f"the expression is past the limit of {MAX_OPERATIONS} operations")


def _check_size(what: str, count: int) -> None:
    if not 0 < count <= MAX_ELEMENTS:
        raise ShapeError(f"{what} has {count:,} elements: this page takes 1 to {MAX_ELEMENTS}")


def _run(sheet: Sheet) -> tuple[Recording, Roundings]:
    lines = [(name, Expression(text)) for name, text in _lines("expression", sheet.expression)]
    if not lines:
        raise ArgumentError("type an expression, such as y = tanh(x)")
    recording = Recording()
    # The numpy backend has nothing to compile.
    with use_backend("numpy"):
        values = _inputs(sheet.inputs)
        is_g_operand = any("g" in expression.names for _, expression in lines)
        g = None if is_g_operand else values.pop("g", None)
        recording.name(**values)
        with observe(_Limits()), observe(recording), roundings(MAX_ROUNDINGS) as made:
            for name, expression in lines:
                if missing := sorted(expression.names - set(values)):
                    raise ArgumentError(
                        f"{missing[0]:.40} has no value: add {missing[0]:.40} = 1 to the inputs"
                    )
                y = expression(values)
                if name:
                    is_alias = any(y is known for known in values.values())
                    values[name] = y
                    recording.name(**{} if is_alias else {name: y})
            if y.requires_grad:
                y.backward(_output_gradient(g, y))
    for entry in recording.entries:  # u4 reads better in a formula than %4
        name = f"{'u' if entry.operands else 'c'}{entry.index}"
        entry.given_name = entry.given_name or ("" if name in values else name)
    return recording, made


def _inputs(text: str) -> dict[str, Tensor]:
    values, random = {}, Random(0)
    for name, value in _lines("inputs", text):
        if not name:
            raise ArgumentError(f"an input is written as x = [1, 2], not {value!r:.40}")
        if name in values:
            raise ArgumentError(f"the input {name:.40} is given twice")
        x = parse_input(value, random)
        _check_size(name[:40], x.numel())
        if x.ndim > MAX_AXES:
            raise ShapeError(f"{name:.40} has {x.ndim} axes: this page takes up to {MAX_AXES}")
        values[name] = Tensor(x.numpy(), requires_grad=True)
    return values


def _output_gradient(g: Tensor | None, y: Tensor) -> Tensor:
    if g is not None and g.numel() > 1 and g.shape != y.shape:
        raise ShapeError(f"g must have the output's shape {y.shape}, not {g.shape}")
    return Tensor(np.resize(1 if g is None else g.numpy(), y.shape))


def _lines(what: str, text: str) -> Iterator[tuple[str, str]]:
    """Each line's name, which may be empty, and the rest. An open bracket continues a line."""
    text = text.replace("\r\n", "\n").replace("\ufeff", "")
    if len(text) > MAX_CHARACTERS:
        raise ArgumentError(f"the text of the {what} is past {MAX_CHARACTERS:,} characters")
    line = ""
    for part in [*re.split("[\n;]", re.sub("#.*", "", text)), None]:
        line = f"{line} {part or ''}".strip()
        is_open = sum(map(line.count, "[(")) > sum(map(line.count, "])"))
        if line and (part is None or not is_open):
            named = re.fullmatch(r"([^\W\d]\w*)\s*=(?!=)\s*(.*)", line)
            if named and named[1] == "pi":
                raise ArgumentError("pi is the constant 3.14159…: choose another name")
            # Python's parser normalises the names in an expression.
            yield (normalize("NFKC", named[1]), named[2]) if named else ("", line)
            line = ""
