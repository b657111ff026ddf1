"""JSON files: parsing them, checked access to their fields, and the heading of our own."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar, overload

from exactgrad import NUMERICS_VERSION
from exactgrad.errors import ArgumentError, FileError
from exactgrad.io.files import PathLike, check_writable, read_bytes

_Value = TypeVar("_Value")

_TYPE_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "a string",
    list: "a list",
    dict: "an object",
}
_REQUIRED: Any = object()
_HEX = re.compile("[0-9a-f]*")
_LARGEST_COUNT = 2**63


class DamageError(ArgumentError):
    """What is wrong, without the file's name."""


def shown(value: Any, limit: int = 80) -> str:
    """A value from a file as JSON, short and safe to print."""
    text = json.dumps(value)
    return text if len(text) <= limit else f"{text[:limit]}..."


def excerpt(value: Any, limit: int = 40) -> str:
    """Like `shown`, but a list or an object is only named."""
    return _TYPE_NAMES[type(value)] if isinstance(value, dict | list) else shown(value, limit)


def parse_object(data: bytes) -> dict[str, Any]:
    """Another program's file, which may repeat a field with the same value."""
    try:
        document = _loads(data, object_pairs_hook=partial(_fields, may_repeat=True))
    except json.JSONDecodeError as error:
        raise DamageError(_bad_json(error) if error.doc.strip() else "it is empty") from None
    except UnicodeDecodeError:
        raise DamageError("it is not JSON text") from None
    if not isinstance(document, dict):
        raise DamageError("it is not a JSON object")
    return document


def _loads(data: bytes, **hooks: Any) -> Any:
    try:
        return json.loads(data, **hooks)
    except (json.JSONDecodeError, UnicodeDecodeError, DamageError):
        raise
    except (ValueError, RecursionError):
        raise DamageError("it holds an absurdly long number or deep nesting") from None


def _bad_json(error: json.JSONDecodeError) -> str:
    return f"bad JSON at line {error.lineno}, column {error.colno}"


def _fields(pairs: list[tuple[str, Any]], may_repeat: bool = False) -> dict[str, Any]:
    """`json.loads` would silently keep the last of two."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields and not may_repeat:
            raise DamageError(f"the field {excerpt(key)} appears twice")
        if key in fields and fields[key] != value:
            raise DamageError(f"{shown(key)} has two different values")
        fields[key] = value
    return fields


def _whole_if_possible(text: str) -> int | float:
    """Some tools save 3 as 3.0. A float would round a large one."""
    whole, _, fraction = text.partition(".")
    return int(whole) if set(fraction) == {"0"} else float(text)


class Fields:
    """One JSON object, whose fields are taken one by one so that none can be ignored.

    `where` is its path, for messages.
    """

    def __init__(self, value: Any, where: str = "") -> None:
        if not isinstance(value, dict):
            raise DamageError(f"{where} must be an object, not {excerpt(value)}")
        self.unread = dict(value)
        self.numerics = 1  # of a whole document: the version that its heading names
        self._prefix = f"{where}." if where else ""

    def __contains__(self, key: str) -> bool:
        return key in self.unread

    def damage(self, key: str, problem: str) -> DamageError:
        return DamageError(f"{self._prefix}{key} {problem}")

    @overload
    def take(self, key: str, kind: type[_Value]) -> _Value: ...
    @overload
    def take(self, key: str, kind: type, default: Any) -> Any: ...
    def take(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        """Null stands for the default, if there is one."""
        if key not in self.unread and default is _REQUIRED:
            raise self.damage(key, "is missing")
        value = self.unread.pop(key, None)
        if value is None and default is not _REQUIRED:
            return default
        if kind is int and type(value) is float and value.is_integer() and abs(value) < 2**53:
            return int(value)
        if type(value) is not kind and (kind, type(value)) != (float, int):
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
        for key in self.unread:
            raise self.damage(excerpt(key), "is not a field of this format")

    def allow(self, key: str, *implemented: Any) -> None:
        """For another program's option: refuse any value but these and null."""
        value = self.unread.pop(key, None)
        if value is not None and value not in implemented:
            raise self.refusal(key, value)

    def refuse_the_rest(self) -> None:
        for key in list(self.unread):
            self.allow(key)

    def refusal(self, key: str, value: Any) -> ArgumentError:
        option = f"{shown(self._prefix + key)}: {shown(value)}"
        return ArgumentError(f"the option {option} is not implemented")


_Content = TypeVar("_Content")

MAX_DOCUMENT_BYTES = 64 << 20


class Format(NamedTuple):
    noun: str
    version: int

    @property
    def tag(self) -> str:
        return f"exactgrad-{self.noun}"

    def heading(self, numerics: int = 1) -> dict[str, Any]:
        """A file about what every version of the numerics shares, like a proof, names the first."""
        return {"format": self.tag, "format_version": self.version, "numerics_version": numerics}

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
            fields.numerics = self._check_version(fields, "numerics", NUMERICS_VERSION, name)
            return build(fields)
        except DamageError as error:
            raise FileError(f"the {self.noun} {name} is damaged: {error}") from None

    def check_destination(self, path: PathLike, keep: Iterable[PathLike] = ()) -> None:
        """Fail before a run if its file cannot be written, or would replace another kind."""
        check_writable(path, keep)
        if os.path.isfile(path):
            data = read_bytes(path, MAX_DOCUMENT_BYTES).replace(b"\0", b"")  # as in UTF-16
            # Not parsed, since a damaged one is what people write again.
            ours = rb'(?s)[\s\xbb-\xff]*[{<].*"format"\s*:\s*"%b"' % self.tag.encode()
            if data.strip() and not re.match(ours, data):
                raise FileError(f"cannot write {os.fspath(path)}: it exists and is no {self.noun}")

    def _parse_json(self, data: bytes, name: str) -> Any:
        foreign, ours = f"{name} is not a {self.noun}", f"the {self.noun} {name}"
        try:
            return _loads(data, object_pairs_hook=_fields, parse_float=_whole_if_possible)
        except UnicodeDecodeError:
            raise FileError(f"{foreign}: it is not UTF-8 or UTF-16 text") from None
        except json.JSONDecodeError as error:
            text = error.doc.strip()
            if not text:
                raise FileError(f"{ours} is empty") from None
            if "\n<<<<<<< " in f"\n{text}":
                raise DamageError("it holds the marks of a merge conflict") from None
            if not text.startswith("{"):
                raise FileError(f"{foreign}: it is not JSON") from None
            if text.count("{") > text.count("}"):
                raise FileError(f"{ours} is truncated at line {error.lineno}") from None
            raise DamageError(_bad_json(error)) from None

    def _check_version(self, fields: Fields, what: str, known: int, name: str) -> int:
        version = fields.count(f"{what}_version")
        if version > known:
            raise FileError(
                f"the {self.noun} {name} is from a newer exactgrad: it has {what} version "
                f"{version}, and this one knows {known}; upgrade exactgrad"
            )
        return version
