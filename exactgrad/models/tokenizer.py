"""Text to ids and back: by a model's tokenizer.json, or byte by byte if it has none."""

import os
from collections.abc import Sequence
from typing import Protocol

from exactgrad.errors import ArgumentError, FileError, MissingDependencyError
from exactgrad.io.files import PathLike, read_bytes
from exactgrad.io.text import decode

BYTE_VOCABULARY = 256
MAX_TOKENIZER_BYTES = 256 << 20
# The tokenizers package needs about a hundred times a text's size in memory.
MAX_TOKENIZED_BYTES = 32 << 20

_UNFINISHED = "\ufffd"
# Tokens of the prompt that are decoded again: enough to hold its last character.
_LEAD = 8


class Tokenizer(Protocol):
    def encode(self, text: bytes) -> Sequence[int]:
        """The ids of UTF-8 text, with any special tokens that the tokenizer itself adds."""

    def decode(self, ids: Sequence[int]) -> str:
        """Bytes that make no whole character become U+FFFD."""


class ByteTokenizer:
    def encode(self, text: bytes) -> Sequence[int]:
        return memoryview(text)

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(ids).decode("utf-8", "replace")


class FileTokenizer:
    def __init__(self, path: PathLike) -> None:
        try:
            import tokenizers
        except ImportError as error:
            raise MissingDependencyError(
                "this model's tokenizer needs: pip install 'exactgrad[models]'"
            ) from error
        self._name = os.fspath(path)
        data = read_bytes(path, MAX_TOKENIZER_BYTES, "tokenizer")
        try:
            self._inner = tokenizers.Tokenizer.from_str(decode(data))
        except Exception as error:  # the package raises nothing narrower
            raise self._failure("is damaged", error) from None
        # A file may have been saved with these on. They would drop, add or reshuffle tokens.
        self._inner.no_truncation()
        self._inner.no_padding()
        if getattr(self._inner.model, "dropout", None):
            self._inner.model.dropout = None

    def encode(self, text: bytes) -> Sequence[int]:
        if len(text) > MAX_TOKENIZED_BYTES:
            raise ArgumentError(
                f"the text's {len(text):,} bytes are past the limit of {MAX_TOKENIZED_BYTES:,}"
            )
        try:
            return list(self._inner.encode(text.decode()).ids)
        except UnicodeDecodeError as error:
            raise ArgumentError(f"the text is not UTF-8 at byte {error.start:,}") from None
        except Exception as error:
            raise self._failure("cannot encode the text", error) from None

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._inner.decode(list(ids), skip_special_tokens=False))

    def _failure(self, problem: str, error: Exception) -> FileError:
        return FileError(f"the tokenizer {self._name} {problem}: {' '.join(str(error).split())}")


def load_tokenizer(path: PathLike | None, vocab_size: int) -> Tokenizer:
    if path is not None:
        return FileTokenizer(path)
    if vocab_size != BYTE_VOCABULARY:
        raise FileError(
            f"text needs a tokenizer: the model has no tokenizer.json, and its {vocab_size:,} ids "
            "are not bytes"
        )
    return ByteTokenizer()


class TextStream:
    """The text of the tokens that follow a prompt, as they come, in whole characters.

    A token may hold part of a character, and its spacing may depend on the token before it.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._decode = tokenizer.decode
        self._shown = list(prompt[-_LEAD:])
        self._waiting: list[int] = []

    def add(self, token: int) -> str:
        self._waiting.append(token)
        return "" if self._pending().endswith((_UNFINISHED, "\r")) else self.flush()

    def flush(self) -> str:
        if text := self._pending():
            self._shown, self._waiting = self._waiting, []
        return text

    def _pending(self) -> str:
        return self._decode(self._shown + self._waiting)[len(self._decode(self._shown)) :]
