"""A JSON object whose options are ticked off as they are read, so that none can be ignored."""

import json
from typing import Any

from exactgrad.errors import ArgumentError

_REQUIRED: Any = object()
_KINDS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    dict: "an object",
    list: "a list",
}


def shown(value: Any) -> str:
    """Someone else's text or value, short and harmless in a terminal."""
    text = json.dumps(value)
    return text if len(text) <= 80 else f"{text[:79]}…"


def parse_object(data: bytes) -> dict[str, Any]:
    """In UTF-8, -16 or -32, with or without a byte order mark."""
    try:
        text = data.decode(json.detect_encoding(data)).lstrip("\ufeff").rstrip(" \t\r\n\x1a")
        if not text:
            raise ArgumentError("it is empty")
        document = json.loads(text, object_pairs_hook=_unambiguous)
    except json.JSONDecodeError as error:
        raise ArgumentError(f"bad JSON at line {error.lineno}, column {error.colno}") from None
    except ArgumentError:
        raise
    except (ValueError, RecursionError):
        raise ArgumentError("it is not JSON text") from None
    if not isinstance(document, dict):
        raise ArgumentError("it is not a JSON object")
    return document


def _unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields and fields[name] != value:
            raise ArgumentError(f"{shown(name)} has two different values")
        fields[name] = value
    return fields


class Options:
    def __init__(self, fields: dict[str, Any], prefix: str = "") -> None:
        self.unread, self._prefix = dict(fields), prefix

    def take(self, name: str, kind: type, default: Any = _REQUIRED) -> Any:
        """Null stands for the default."""
        value = self.unread.pop(name, None)
        if value is None:
            if default is _REQUIRED:
                raise ArgumentError(f"it has no {self._prefix}{name}")
            return default
        if kind is int and type(value) is float and value.is_integer():
            return int(value)
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise ArgumentError(f"{self._prefix}{name} must be {_KINDS[kind]}, not {shown(value)}")
        return value

    def allow(self, name: str, *implemented: Any) -> None:
        value = self.unread.pop(name, None)
        if value is not None and value not in implemented:
            raise self.refusal(name, value)

    def refuse_the_rest(self) -> None:
        for name in list(self.unread):
            self.allow(name)

    def refusal(self, name: str, value: Any) -> ArgumentError:
        option = f"{shown(self._prefix + name)}: {shown(value)}"
        return ArgumentError(f"the option {option} is not implemented")
