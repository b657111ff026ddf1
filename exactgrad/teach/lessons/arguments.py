"""A user's numbers and settings, as words of a command line, put into a lesson."""

import inspect
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from exactgrad import softfloat as sf
from exactgrad.errors import ArgumentError
from exactgrad.teach.lessons.example import forward, output_gradient
from exactgrad.teach.lessons.lesson import Lesson

MAX_DEPTH = 16
_PLAIN = str.maketrans("()−", "[]-", "\ufeff")
_WORDS = {"true": True, "false": False, "none": None, "...": ...}
_WHOLE = r"[+-]?[0-9]{1,18}"


def with_arguments(lesson: Lesson, words: Sequence[str]) -> Lesson:
    """Unnamed values are the operands in order, then the example's settings. The rest is kept."""
    known = [*inspect.signature(lesson.operation).parameters, "g"]
    order = [*lesson.operands, *lesson.settings]
    texts = texts_by_name(lesson.name, known, order, words, len(lesson.operands) == 1)
    operands, settings, g = dict(lesson.operands), dict(lesson.settings), lesson.g
    for name, text in texts.items():
        if name == "g":
            g = numbers_in(name, text)
        elif name in operands:
            operands[name] = numbers_in(name, text)
        elif name == "approximate":  # whose `none` is a word, not None
            settings[name] = text.strip().lower()
        else:
            settings[name] = _nested(name, text, _setting, is_key=name == "key")
    changed = replace(lesson, operands=operands, settings=settings, g=g)
    try:
        _, y = forward(changed)
    except ArgumentError as error:
        kept = ", ".join(f"{n}=" for n in (*lesson.operands, *lesson.settings) if n not in texts)
        hint = f" (not given, so taken from the example: {kept})" if kept else ""
        raise ArgumentError(f"{error}{hint}") from None
    output_gradient(changed, y)
    return changed


def _joined(words: Sequence[str]) -> Iterator[str]:
    """The shell splits a list that has spaces and no quotes."""
    text = ""
    for word in words:
        text = f"{text} {word.translate(_PLAIN)}".strip()
        if text.count("[") <= text.count("]") and not text.endswith((",", "=")):
            yield text
            text = ""
    if text:
        yield text


def texts_by_name(
    lesson: str, known: list[str], order: list[str], words: Sequence[str], is_unary: bool = False
) -> dict[str, str]:
    """Unnamed values take the names of `order` that are left."""
    words = list(_joined(words))
    named = [(name.strip(), text) for name, eq, text in (w.partition("=") for w in words) if eq]
    unnamed = [word for word in words if "=" not in word]
    if is_unary and len(unnamed) > 1 and not re.search(r"[\[, ]", "".join(unnamed)):
        unnamed = [",".join(unnamed)]  # the elements of the only operand
    free = [n for n in order if n not in dict(named)]
    takes = f"{lesson} takes {', '.join(known)}"
    if len(unnamed) > len(free):
        raise ArgumentError(f"too many values: {takes}; write a vector as 1,2,3")
    texts = dict(zip(free, unnamed, strict=False))
    for name, text in named:
        if name not in known:
            raise ArgumentError(f"{takes}, not {name!r:.40}")
        if name in texts:
            raise ArgumentError(f"{name} is given twice")
        texts[name] = text
    return texts


def numbers_in(name: str, text: str) -> Any:
    return _nested(name, text, _number)


def _nested(name: str, text: str, read: Any, is_key: bool = False) -> Any:
    """Lists in brackets. Several items without them are a list too, or a key's several axes."""
    if re.search(r"(^|[\[,])\s*,", text):
        raise ArgumentError(f"{name} has a comma with no value before it")
    open_lists: list[list[Any]] = [[]]
    for token in re.findall(r"[\[\]]|[^\[\],\s]+", text):
        if token == "[":
            open_lists.append([])
            if len(open_lists) > MAX_DEPTH + 1:
                raise ArgumentError(f"{name} is nested past the limit of {MAX_DEPTH} lists")
        elif token != "]":
            open_lists[-1].append(read(token))
        elif len(open_lists) > 1:
            closed = open_lists.pop()
            open_lists[-1].append(closed)
        else:
            raise ArgumentError(f"the brackets of {name} do not match")
    items = open_lists[0]
    if len(open_lists) > 1:
        raise ArgumentError(f"the brackets of {name} do not match")
    if not items:
        raise ArgumentError(f"{name} has no value")
    if len(items) == 1 and not text.rstrip().endswith(","):
        return items[0]
    return tuple(items) if is_key else items


def _number(token: str) -> str:
    """Kept as text, so that it is rounded once."""
    sf.parse(token)
    return token


def _setting(token: str) -> Any:
    if re.fullmatch(_WHOLE, token):
        return int(token)
    if re.fullmatch(f"({_WHOLE})?(:({_WHOLE})?){{1,2}}", token):
        return slice(*(int(end) if end else None for end in token.split(":")))
    return _WORDS.get(token.lower(), token.strip("'\""))
