"""The `Tape` that users hold."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Self

from exactgrad.errors import ArgumentTypeError, TapeError
from exactgrad.io.files import PathLike, write_atomically
from exactgrad.observers import observe
from exactgrad.teach.pictures.recording import Recording
from exactgrad.teach.pictures.views import dot_source, html_table, svg_graph, text_table
from exactgrad.tensors import Tensor


class Tape:
    """Watches the operations and backward sweeps in its `with` block, and changes no bit.

    with Tape() as tape:
        loss = eg.mse(w @ x, y)
        loss.backward()
    print(tape.name(w=w, loss=loss))
    """

    def __init__(self) -> None:
        self._recording = Recording()
        self._watching: AbstractContextManager[None] | None = None

    def __enter__(self) -> Self:
        if self._watching:
            raise TapeError("this Tape is already watching: make another for an inner block")
        self._watching = observe(self._recording)
        self._watching.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        watching, self._watching = self._watching, None
        if watching:
            watching.__exit__(None, None, None)

    def name(self, /, **tensors: Tensor) -> Self:
        """Name tensors, as in `tape.name(x=x, loss=loss)`: before, in or after the block."""
        for name, tensor in tensors.items():
            if not isinstance(tensor, Tensor):
                kind = type(tensor).__name__
                raise ArgumentTypeError(f"only a tensor can be named, but {name!r} is a {kind}")
        self._recording.name(**tensors)
        return self

    def __repr__(self) -> str:
        return text_table(self._recording)

    def dot(self) -> str:
        """Graphviz source, for `dot -Tsvg`."""
        return dot_source(self._recording)

    def _repr_html_(self) -> str:
        graph = svg_graph(self._recording.entries, across=True) if self._recording.entries else ""
        graph = graph.replace("<svg ", '<svg style="max-width:none" ', 1)
        # The classes stop MathJax from reading a name between dollar signs as a formula.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f'<div style="overflow:auto">{graph}</div>{html_table(self._recording)}</div>'
        )

    def save_html(self, path: PathLike, title: str = "A tape, step by step") -> None:
        """Write a page that steps through this tape, with the lessons of its operations."""
        from exactgrad.teach.pictures.page import lessons_of, page_html

        about = "Each operation forward, then each rule backward, with values, gradients and bits."
        page = page_html(str(title), about, self._recording, lessons_of(self._recording))
        write_atomically(path, page.encode(errors="backslashreplace"))
