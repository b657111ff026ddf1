"""A progress bar on standard error, only if that is a terminal. It leaves nothing behind."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, TypeAlias

from exactgrad.io.text import printable

if TYPE_CHECKING:
    from exactgrad.goldens.golden import Entry

# Called with the title, the steps done, and a remark.
_Draw: TypeAlias = Callable[[str, int, str], None]


def bar(total: int, wanted: bool = True) -> AbstractContextManager[_Draw]:
    if not (wanted and sys.stderr.isatty()):
        return _no_bar(total)
    return _rich_bar(total) if _has_rich() else _plain(total)


@contextmanager
def step_bar(total: int, wanted: bool = True) -> Iterator[Callable[[str], Callable[[Entry], None]]]:
    """Gives a function that starts the bar under a title and returns the steps' callback."""
    from exactgrad.softfloat import to_float

    with bar(total, wanted) as draw:

        def start(title: str) -> Callable[[Entry], None]:
            def advance(entry: Entry) -> None:
                remark = "" if entry.loss is None else f"loss {to_float(entry.loss):.4f}"
                draw(title, entry.step, remark)

            title = printable(title)
            draw(title, 0, "")
            return advance

        yield start


def _has_rich() -> bool:
    try:
        import_module("rich.progress")
    except Exception:  # missing or broken, it is not worth a run
        return False
    return True


@contextmanager
def _no_bar(total: int) -> Iterator[_Draw]:
    yield lambda title, done, remark: None


@contextmanager
def _plain(total: int) -> Iterator[_Draw]:
    width = 0

    def show(line: str) -> None:
        nonlocal width
        print(f"\r{line:{width}}\r", end="", file=sys.stderr, flush=True)
        width = len(line)

    try:
        yield lambda title, done, remark: show(f"{title[-40:]} {done}/{total} {remark}")
    finally:
        show("")


@contextmanager
def _rich_bar(total: int) -> Iterator[_Draw]:
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.fields[remark]}", markup=False),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    ) as bar:
        task = bar.add_task("", total=total, remark="")
        yield lambda title, done, remark: bar.update(
            task, description=title, completed=done, remark=remark
        )
