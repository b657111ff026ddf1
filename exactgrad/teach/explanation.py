"""A lesson as a value that shows itself: as text at a prompt, and typeset in a notebook."""

from html import escape
from typing import Any

from exactgrad.errors import ArgumentTypeError
from exactgrad.teach.lessons import Lesson, lesson_html, lesson_named, tensor_cores
from exactgrad.teach.lessons.arguments import with_arguments
from exactgrad.teach.lessons.example import worked_example
from exactgrad.teach.lessons.views import lesson_lines

# A notebook has no style sheet of ours.
_STYLE = """.exactgrad-lesson math { padding: 0.3em 0; font-size: 1.15em; font-family:
"Latin Modern Math", "STIX Two Math", "Cambria Math", "DejaVu Math TeX Gyre", math }
.exactgrad-lesson .line { display: flex; align-items: baseline; margin: 0.2em 1em }
.exactgrad-lesson .example { display: flex; flex-wrap: wrap; align-items: start; gap: 1.5em }
.exactgrad-lesson table { margin: 0 }
.exactgrad-lesson :is(th, td) { padding: 0.1em 0.5em }"""


class Explanation:
    def __init__(self, lesson: Lesson) -> None:
        self._lesson = lesson

    def __repr__(self) -> str:
        return "\n".join(lesson_lines(self._lesson, worked_example(self._lesson)))

    def _repr_html_(self) -> str:
        # Browsers set MathML themselves, so MathJax is kept away.
        return (
            f'<div class="exactgrad-lesson tex2jax_ignore mathjax_ignore"><style>{_STYLE}</style>'
            f"<h3>{escape(self._lesson.title)}</h3>{lesson_html(self._lesson)}</div>"
        )


def explain(op: str, /, *values: Any, **named: Any) -> Explanation | tensor_cores.BlockLesson:
    """The lesson of the operation `op`. Values replace the example's, as in `exactgrad explain`."""
    if not isinstance(op, str):
        raise ArgumentTypeError(f"a lesson has a name such as 'softmax', not {op!r:.40}")
    words = [*map(_spelled, values), *(f"{name}={_spelled(x)}" for name, x in named.items())]
    if tensor_cores.is_named(op):
        return tensor_cores.block_lesson(words)
    return Explanation(with_arguments(lesson_named(op), words))


def _spelled(value: Any) -> str:
    value = value.tolist() if hasattr(value, "tolist") else value
    return f"[{','.join(map(_spelled, value))}]" if isinstance(value, list | tuple) else str(value)
