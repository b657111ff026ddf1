"""The token sequences that a pretrained model is run on: in a golden, and in a user's file."""

import json
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from exactgrad.backends.arrays import Indices
from exactgrad.errors import ArgumentError, FileError, OutOfRangeError
from exactgrad.io.files import PathLike, read_bytes
from exactgrad.io.text import decode
from exactgrad.models.tokenizer import Tokenizer
from exactgrad.ops.losses import IGNORED_ID

_WHOLE_NUMBER = re.compile("-?[0-9]{1,18}")


class Example(NamedTuple):
    ids: Indices
    labels: Indices  # position for position; −100 leaves a token out of the loss


def example_of(ids: Sequence[int], labels: Sequence[int] | None = None) -> Example:
    if labels is not None and len(labels) != len(ids):
        raise ArgumentError(f"there are {len(labels):,} labels for {len(ids):,} ids")
    tokens = np.array(ids, np.int64)
    return Example(tokens, tokens if labels is None else np.array(labels, np.int64))


def check_range(example: Example, vocab_size: int) -> Example:
    labels = example.labels[example.labels != IGNORED_ID]
    for noun, values in (("id", example.ids), ("label", labels)):
        for value in values[(values < 0) | (values >= vocab_size)][:1]:
            raise OutOfRangeError(
                f"the {noun} {value} is outside the model's 0 to {vocab_size - 1}"
            )
    return example


def parse_ids(text: str) -> list[int]:
    """Whole numbers between commas or spaces, also in the brackets that Python prints."""
    if ",," in "".join(text.split()):
        raise ArgumentError("an id is missing between two commas")
    words = text.strip().removeprefix("[").removesuffix("]").replace(",", " ").split()
    for word in words:
        if not _WHOLE_NUMBER.fullmatch(word):
            raise ArgumentError(f"ids are whole numbers, not {word!r:.40}")
    return [int(word) for word in words]


def spell_ids(ids: Sequence[int] | Indices) -> str:
    return " ".join(map(str, ids))


def spell(examples: Sequence[Example]) -> str:
    """As in "5 6 7; 8 9 / -100 9": labels follow a slash where they are not the ids."""
    return "; ".join(
        spell_ids(ids) + ("" if np.array_equal(ids, labels) else f" / {spell_ids(labels)}")
        for ids, labels in examples
    )


def unspell(text: str) -> list[Example]:
    return [example_of(*map(parse_ids, part.split("/", 1))) for part in text.split(";")]


def packed(examples: Sequence[Example]) -> bytes:
    """Each example's length, ids and labels, as little-endian 32-bit integers."""
    parts = (part for ids, labels in examples for part in ([len(ids)], ids, labels))
    return b"".join(np.asarray(part).astype("<i4").tobytes() for part in parts)


MAX_DATASET_BYTES = 256 << 20

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_PADDING = " \t\n\x1a\ufeff"  # files that were joined have a mark in the middle
_BETWEEN_RECORDS = re.compile(f"[{_PADDING}]*")
_OPENS_A_RECORD = re.compile(f'[{_PADDING}]*(\\[\\s*)?{{\\s*"')
_IDS_KEYS = ("input_ids", "ids")


class Dataset:
    """One file. `tokenizer` is called only if the file holds text."""

    def __init__(self, path: PathLike, vocab_size: int, tokenizer: Callable[[], Tokenizer]) -> None:
        self._name = os.fspath(path)
        self._vocab_size = vocab_size
        self._tokenizer = tokenizer
        text = self._decoded(read_bytes(path, MAX_DATASET_BYTES))
        self._text = text.replace("\r\n", "\n").replace("\r", "\n")
        if not self._text.strip(_PADDING):
            raise FileError(f"the file {self._name} is empty")

    def examples(self, form: str | None = None) -> list[Example]:
        """`form` is "text" or "jsonl"; by default the file's name or first line tells."""
        if (form or self._guess_form()) == "jsonl":
            return self._records()
        # Whether a file ends with a line end is up to the editor.
        return [self._example({"text": self._text.rstrip("\n\x1a")})]

    def _decoded(self, data: bytes) -> str:
        try:
            text = decode(data)
        except UnicodeDecodeError as error:
            problem = f"see byte {error.start:,}"
        else:
            if "\0" not in text:
                return text
            problem = "it holds a zero byte"
        raise FileError(f"the file {self._name} is not UTF-8 or UTF-16 text: {problem}")

    def _guess_form(self) -> str:
        is_json = self._name.lower().endswith(_JSON_SUFFIXES) or _OPENS_A_RECORD.match(self._text)
        return "jsonl" if is_json else "text"

    def _records(self) -> list[Example]:
        """Also takes records that span lines, and one array of them."""
        text, decoder, examples = self._text, json.JSONDecoder(), []
        start = self._skip(0)
        while start < len(text):
            try:
                value, end = decoder.raw_decode(text, start)
                is_array = isinstance(value, list) and all(isinstance(x, dict) for x in value)
                examples += [self._example(record) for record in (value if is_array else [value])]
            except json.JSONDecodeError as error:
                raise self._failure(start, f"bad JSON ({error.msg.lower()})") from None
            except ArgumentError as error:
                raise self._failure(start, str(error)) from None
            except FileError:
                raise
            except (ValueError, OverflowError, RecursionError):
                raise self._failure(start, "a huge number, deep nesting or broken escape") from None
            start = self._skip(end)
        return examples

    def _skip(self, start: int) -> int:
        padding = _BETWEEN_RECORDS.match(self._text, start)
        return padding.end() if padding else start

    def _failure(self, start: int, problem: str) -> FileError:
        line = 1 + self._text.count("\n", 0, start)
        return FileError(f"{self._name}, line {line:,}: {problem}")

    def _example(self, record: Any) -> Example:
        if not isinstance(record, dict):
            record = {"text" if isinstance(record, str) else "ids": record}
        fields = {key.strip().lower(): value for key, value in record.items() if value is not None}
        if key := next((key for key in _IDS_KEYS if key in fields), None):
            example = _labelled(fields, key)
        elif not isinstance(fields.get("text"), str):
            raise ArgumentError('a record needs a string "text", or a list "ids" or "input_ids"')
        elif isinstance(fields.get("labels"), list):
            raise ArgumentError('"labels" go with "ids", not with "text"')
        else:
            example = example_of(self._tokenizer().encode(fields["text"].encode()))
        return check_range(example, self._vocab_size)


def _labelled(fields: dict[str, Any], key: str) -> Example:
    if "labels" not in fields and isinstance(fields.get("label"), list):
        raise ArgumentError('the key is "labels", not "label"')
    labels = _whole_numbers(fields, "labels") if "labels" in fields else None
    example = example_of(_whole_numbers(fields, key), labels)
    if "attention_mask" not in fields:
        return example
    mask = _whole_numbers(fields, "attention_mask")
    if len(mask) != len(example.ids) or not set(mask) <= {0, 1}:
        raise ArgumentError('"attention_mask" must have a 0 or 1 for each id')
    kept = [index for index, flag in enumerate(mask) if flag]
    return Example(example.ids[kept], example.labels[kept])


def _whole_numbers(fields: dict[str, Any], key: str) -> list[int]:
    values = fields[key]
    # Data frames save 3 as 3.0.
    if not isinstance(values, list) or not all(
        type(x) is int or (type(x) is float and x.is_integer()) for x in values
    ):
        hint = f", with {IGNORED_ID} to leave one out" if key == "labels" else ""
        raise ArgumentError(f'"{key}" must be a list of whole numbers{hint}')
    return [int(x) for x in values]
