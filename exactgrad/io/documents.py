"""exactgrad's own JSON files: their heading, and strict access to their fields."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from exactgrad import NUMERICS_VERSION
from exactgrad.errors import FileError
from exactgrad.io.files import PathLike, check_writable, read_bytes

_Value = TypeVar("_Value")

_TYPE_NAMES = {int: "a whole number", str: "a string", list: "a list", dict: "an object"}
_HEX = re.compile("[0-9a-f]*")
_LARGEST_COUNT = 2**63


class DamageError(Exception):
    """What is wrong, without the file's name."""


def excerpt(value: Any, limit: int = 40) -> str:
    """A value from the file, made short and harmless for a message."""
    if isinstance(value, dict | list):
        return _TYPE_NAMES[type(value)]
    text = json.dumps(value)
    return text if len(text) <= limit else f"{text[:limit]}..."


def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """For `json.loads`, which would silently keep the last."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise DamageError(f"the field {excerpt(key)} appears twice")
        fields[key] = value
    return fields


def whole_if_possible(text: str) -> int | float:
    """For `json.loads`: some tools save 3 as 3.0."""
    whole, _, fraction = text.partition(".")
    return int(whole) if set(fraction) == {"0"} else float(text)


class Fields:
    """One JSON object, whose fields are taken one by one. `where` is its path, for messages."""

    def __init__(self, value: Any, where: str = "") -> None:
        if not isinstance(value, dict):
            raise DamageError(f"{where} must be an object, not {excerpt(value)}")
        self._left = dict(value)
        self._prefix = f"{where}." if where else ""

    def __contains__(self, key: str) -> bool:
        return key in self._left

    def damage(self, key: str, problem: str) -> DamageError:
        return DamageError(f"{self._prefix}{key} {problem}")

    def take(self, key: str, kind: type[_Value]) -> _Value:
        if key not in self._left:
            raise self.damage(key, "is missing")
        value = self._left.pop(key)
        if type(value) is not kind:
            raise self.damage(key, f"must be {_TYPE_NAMES[kind]}, not {excerpt(value)}")
        return value

    def count(self, key: str, least: int = 1) -> int:
        number = self.take(key, int)
        if not least <= number < _LARGEST_COUNT:
            raise self.damage(key, f"cannot be {excerpt(number)}")
        return number

    def hex(self, key: str, digits: int) -> str:
        """In lower case; the file may use either, and any spacing."""
        text = self.take(key, str)
        clean = "".join(text.lower().split())
        if len(clean) != digits or not _HEX.fullmatch(clean):
            raise self.damage(key, f"must be {digits} hex digits, not {excerpt(text)}")
        return clean

    def each(self, key: str) -> Iterator["Fields"]:
        """The objects of a list. Each must be used up before the next is asked for."""
        for index, item in enumerate(self.take(key, list)):
            fields = Fields(item, f"{self._prefix}{key}[{index}]")
            yield fields
            fields.finish()

    def finish(self) -> None:
        for key in self._left:
            raise self.damage(excerpt(key), "is not a field of this format")


_Content = TypeVar("_Content")

MAX_DOCUMENT_BYTES = 64 << 20


class Format(NamedTuple):
    noun: str
    version: int

    @property
    def tag(self) -> str:
        return f"exactgrad-{self.noun}"

    def heading(self) -> dict[str, Any]:
        versions = {"format_version": self.version, "numerics_version": NUMERICS_VERSION}
        return {"format": self.tag, **versions}

    def read(self, path: PathLike, build: Callable[[Fields], _Content]) -> _Content:
        return self.parse(read_bytes(path, MAX_DOCUMENT_BYTES, self.noun), os.fspath(path), build)

    def parse(self, data: bytes, name: str, build: Callable[[Fields], _Content]) -> _Content:
        """`build` gets the fields after the heading."""
        try:
            document = self._parse_json(data, name)
            if not isinstance(document, dict) or document.pop("format", None) != self.tag:
                raise FileError(f'{name} is not a {self.noun}: it lacks "format": "{self.tag}"')
            fields = Fields(document)
            self._check_version(fields, "format", self.version, name)
            self._check_version(fields, "numerics", NUMERICS_VERSION, name)
            return build(fields)
        except DamageError as error:
            raise FileError(f"the {self.noun} {name} is damaged: {error}") from None

    def check_destination(self, path: PathLike, keep: Iterable[PathLike] = ()) -> None:
        """Fail before a run if its file cannot be written, or would replace another kind."""
        check_writable(path, keep)
        if os.path.isfile(path):
            data = read_bytes(path, MAX_DOCUMENT_BYTES)
            if data.strip() and self.tag.encode() not in data.replace(b"\0", b""):  # as in UTF-16
                raise FileError(f"cannot write {os.fspath(path)}: it exists and is no {self.noun}")

    def _parse_json(self, data: bytes, name: str) -> Any:
        foreign, ours = f"{name} is not a {self.noun}", f"the {self.noun} {name}"
        try:
            text = data.decode(json.detect_encoding(data)).lstrip("\ufeff").rstrip(" \t\r\n\x1a")
        except UnicodeDecodeError:
            raise FileError(f"{foreign}: it is not UTF-8 or UTF-16 text") from None
        if not text:
            raise FileError(f"{ours} is empty")
        try:
            return json.loads(
                text, object_pairs_hook=without_duplicates, parse_float=whole_if_possible
            )
        except json.JSONDecodeError as error:
            if "\n<<<<<<< " in f"\n{text}":
                raise DamageError("it holds the marks of a merge conflict") from None
            if not text.lstrip().startswith("{"):
                raise FileError(f"{foreign}: it is not JSON") from None
            if text.count("{") > text.count("}"):
                raise FileError(f"{ours} is truncated at line {error.lineno}") from None
            raise DamageError(f"bad JSON at line {error.lineno}, column {error.colno}") from None
        except (ValueError, RecursionError):
            raise DamageError("it holds an absurdly long number or deep nesting") from None

    def _check_version(self, fields: Fields, what: str, known: int, name: str) -> None:
        version = fields.count(f"{what}_version")
        if version > known:
            raise FileError(
                f"the {self.noun} {name} is from a newer exactgrad: it has {what} version "
                f"{version}, and this one knows {known}; upgrade exactgrad"
            )
