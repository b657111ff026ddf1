"""A lesson for every differentiable operation, in the order of teaching."""

from dataclasses import replace
from difflib import get_close_matches

from exactgrad.errors import ArgumentError
from exactgrad.teach.lessons import (
    arithmetic,
    everyday,
    functions,
    indexing,
    mixers,
    perceptron,
    rows,
    sums,
)
from exactgrad.teach.lessons.lesson import Lesson
from exactgrad.teach.lessons.views import lesson_html

__all__ = ["LESSONS", "Lesson", "lesson_html", "lesson_named"]

_GROUPS = {
    "The four from which an MLP follows": perceptron.LESSONS,
    "On to a transformer": [rows.SOFTMAX, rows.CROSS_ENTROPY, rows.RMSNORM, *mixers.LESSONS],
    "Their relatives": [rows.SOFT_CROSS_ENTROPY, rows.LAYERNORM],
    "Arithmetic and choices": arithmetic.LESSONS,
    "Functions of one number": functions.LESSONS,
    "Products, reductions and images": sums.LESSONS,
    "Statistics, logarithms and binary losses": everyday.LESSONS,
    "Picking and moving": [*indexing.BY_INDEX, *indexing.MOVES],
}
LESSONS = {
    lesson.name: replace(lesson, group=group)
    for group, lessons in _GROUPS.items()
    for lesson in lessons
}
_ALIASES = {"cat": "concat"}


def lesson_named(name: str) -> Lesson:
    """In any letter case, with or without underscores."""
    names = {_plain(known): known for known in LESSONS} | _ALIASES
    key = _plain(name[:100])
    if key in names:
        return LESSONS[names[key]]
    near = get_close_matches(key, names, 1) or [k for k in names if key and key in k][:1]
    hint = f"did you mean {names[near[0]]}?" if near else "`exactgrad explain` lists them"
    raise ArgumentError(f"there is no lesson {name!r:.40}: {hint}")


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
