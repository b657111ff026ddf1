"""Text to ids and back: by a model's tokenizer.json, or byte by byte if it has none."""

import os
from array import array
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from exactgrad.errors import ArgumentError, FileError
from exactgrad.io.files import PathLike, read_bytes
from exactgrad.io.packages import importing
from exactgrad.io.text import decode

BYTE_VOCABULARY = 256
MAX_TOKENIZER_BYTES = 256 << 20
MAX_TOKENIZED_BYTES = 32 << 20
# In characters. The tokenizers package needs over a hundred times a text's size in memory.
_PIECE, _OVERLAP = 1 << 18, 1 << 13

_UNFINISHED = "\ufffd"
# Tokens of the prompt that are decoded again: enough to hold its last character.
_LEAD = 8


class Tokenizer(Protocol):
    def encode(self, text: bytes, bare: bool = False) -> Sequence[int]:
        """The ids of UTF-8 text; unless `bare`, with the special tokens that the tokenizer adds."""

    def decode(self, ids: Sequence[int]) -> str:
        """Bytes that make no whole character become U+FFFD."""


class ByteTokenizer:
    def encode(self, text: bytes, bare: bool = False) -> Sequence[int]:
        return memoryview(text)

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(ids).decode("utf-8", "replace")


class _Piece(NamedTuple):
    """The tokens of part of a text."""

    start: int
    end: int
    tokens: list[tuple[int, int]]  # where each starts in the whole text, and its id

    def between(self, start: int, end: int) -> list[tuple[int, int]]:
        return [token for token in self.tokens if start <= token[0] < end]


class FileTokenizer:
    def __init__(self, path: PathLike) -> None:
        advice = "this model's tokenizer needs: pip install 'exactgrad[models]'"
        with importing("tokenizers", advice=advice):
            import tokenizers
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

    def encode(self, text: bytes, bare: bool = False) -> Sequence[int]:
        if len(text) > MAX_TOKENIZED_BYTES:
            raise ArgumentError(
                f"the text's {len(text):,} bytes are past the limit of {MAX_TOKENIZED_BYTES:,}"
            )
        try:
            whole = text.decode()
            if len(whole) > _PIECE and not bare and (ids := self._in_pieces(whole)):
                return ids
            return list(self._inner.encode(whole, add_special_tokens=not bare).ids)
        except UnicodeDecodeError as error:
            raise ArgumentError(f"the text is not UTF-8 at byte {error.start:,}") from None
        except Exception as error:
            raise self._failure("cannot encode the text", error) from None

    def _in_pieces(self, text: str) -> Sequence[int] | None:
        """A cut changes the tokens near it, so pieces overlap and are joined where they agree."""
        opening = self._inner.encode(text[:_OVERLAP])
        own = [n for n, sequence in enumerate(opening.sequence_ids) if sequence is not None]
        if not own or len(own) != own[-1] + 1 - own[0]:
            return None  # the special tokens are not simply before and after the text's
        ids, done, piece = array("I", opening.ids[: own[0]]), 0, self._piece(text, 0, _PIECE)
        while piece.end < len(text):
            start = piece.end - _OVERLAP
            following = self._piece(text, start, start + _PIECE)
            middle = start + _OVERLAP // 4, piece.end - _OVERLAP // 4
            if (shared := piece.between(*middle)) and shared == following.between(*middle):
                ids.extend(token for _, token in piece.between(done, middle[0]))
                done, piece = middle[0], following
            else:
                piece = self._piece(text, piece.start, 2 * piece.end - piece.start)
        ids.extend(token for place, token in piece.tokens if place >= done)
        ids.extend(opening.ids[own[-1] + 1 :])
        return ids

    def _piece(self, text: str, start: int, end: int) -> _Piece:
        found = self._inner.encode(text[start:end], add_special_tokens=False)
        places = (start + first for first, _ in found.offsets)
        return _Piece(start, end, list(zip(places, found.ids, strict=True)))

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
