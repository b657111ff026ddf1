"""The program that renders a chat template: JSON in, JSON out. It imports nothing of exactgrad.

Jinja's sandbox keeps a template from Python's objects and from files, but not from using memory.
"""

import json
import sys
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_MEMORY_BYTES = 1 << 30
MAX_CHARACTERS = 32 << 20
# A template may ask for the date, and the same command must give the same prompt tomorrow.
TODAY = datetime(2025, 1, 1)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def render(template: str, variables: dict[str, Any]) -> str:
    """With the options and functions that transformers gives a template, and no randomness."""
    extensions: list[Any] = ["jinja2.ext.loopcontrols", _Generation]
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=extensions
    )
    jinja.filters["tojson"] = _to_json
    jinja.globals.update(raise_exception=_refuse, strftime_now=lambda form: TODAY.strftime(form))
    del jinja.filters["random"], jinja.globals["lipsum"]
    text: str = jinja.from_string(template).render(variables)
    if len(text) > MAX_CHARACTERS:
        _refuse(f"its text is past the limit of {MAX_CHARACTERS:,} characters")
    return text


if __name__ == "__main__":
    with suppress(ImportError, ValueError, OSError):  # not every system has this limit
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    try:
        print(json.dumps(render(*json.load(sys.stdin))))
    except Exception as error:  # a template can raise anything
        sys.exit(f"{type(error).__name__}: {error}"[:200])
