"""A user's own code: a script as a run with a step for each `backward()`, or `file.py:function`."""

import io
import os
import runpy
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stderr, redirect_stdout
from functools import wraps
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from exactgrad.backends.arrays import Array
from exactgrad.backends.orders import DEFAULT_ORDER, find_order
from exactgrad.backends.selection import imposed_backend
from exactgrad.errors import ArgumentError, ExactGradError, FileError
from exactgrad.goldens.data_files import fingerprint
from exactgrad.goldens.golden import GRADIENTS, LOSS, OUTPUTS, Header
from exactgrad.goldens.runs import Computed, Named, OnStep, Run
from exactgrad.io.files import PathLike, read_bytes
from exactgrad.observers import Observer, observe
from exactgrad.random import manual_seed
from exactgrad.tape import Node

SCRIPT, TORCH_SCRIPT, SCRIPT_VERSION = "script", "torch-script", 1
MAX_SCRIPT_BYTES = 64 << 20


class ScriptError(ExactGradError, RuntimeError):
    """The user's script failed; the cause is its own exception."""


def script_header(
    args: Sequence[str] = (),
    order: str = DEFAULT_ORDER,
    data: Iterable[bytes] = (),
    recipe: str = SCRIPT,
) -> Header:
    files = {f"input {number}": fingerprint(content) for number, content in enumerate(data, 1)}
    return Header(recipe, SCRIPT_VERSION, {"args": list(args)}, find_order(order).name, files)


def is_script(header: Header) -> bool:
    return header.recipe in (SCRIPT, TORCH_SCRIPT)


class _Sweeps(Observer):
    def __init__(self, on_step: OnStep) -> None:
        self._on_step = on_step

    def swept(self, value: Array, leaves: Sequence[tuple[Node, Array]]) -> None:
        is_loss = value.size == 1
        root = Named(LOSS, LOSS, value.reshape(())) if is_loss else Named(OUTPUTS, "root", value)
        names = (str(node.label or "") or f"leaf{age}" for age, (node, _) in enumerate(leaves))
        gradients = [
            Named(GRADIENTS, name, gradient)
            for name, (_, gradient) in zip(unique_names(names), leaves, strict=True)
        ]
        # By shape and then age, not by name: an edit that only renames things still passes.
        gradients.sort(key=lambda gradient: gradient.array.shape)
        self._on_step(Computed([root, *gradients]))


def unique_names(names: Iterable[str]) -> Iterator[str]:
    uses: Counter[str] = Counter()
    for name in names:
        uses[name] += 1
        yield f"{name}#{uses[name]}" if uses[name] > 1 else name


def reporting_sweeps(on_step: OnStep) -> AbstractContextManager[None]:
    return observe(_Sweeps(on_step))


def script_run(
    path: PathLike,
    args: Sequence[str],
    reporting: Callable[[OnStep], AbstractContextManager[None]] = reporting_sweeps,
) -> Run:
    """Runs the script in this process, as `python SCRIPT ARGS` would, inside `reporting`."""
    name = os.fspath(path)
    read_bytes(path, MAX_SCRIPT_BYTES, "script")
    script = Path(path).resolve()

    def run(on_step: OnStep) -> None:
        manual_seed(0)  # as in a new process, whatever has run in this one
        with as_main(script, [name, *args]), reporting(on_step):
            try:
                runpy.run_path(str(script), run_name="__main__")
            except SystemExit as end:
                if end.code:
                    raise ScriptError(f"the script {name} exited with {end.code!r}") from end
            except Exception as error:
                raise ScriptError(describe_failure(error, name, script)) from error

    return run


def recorded_args(header: Header) -> list[str]:
    args = header.settings.get("args")
    if len(header.settings) != 1 or type(args) is not list or any(type(a) is not str for a in args):
        raise FileError("a script's settings must be args, a list of strings, and nothing else")
    return args


def silenced(run: Run) -> Run:
    """For a replay, whose output the user has seen once already."""

    def silent_run(on_step: OnStep) -> None:
        with (
            open(os.devnull, "w", encoding="utf-8") as nowhere,
            redirect_stdout(nowhere),
            redirect_stderr(nowhere),
        ):
            stdin, sys.stdin = sys.stdin, io.StringIO()
            try:
                run(on_step)
            finally:
                sys.stdin = stdin

    return silent_run


@contextmanager
def as_main(script: Path, argv: list[str]) -> Iterator[None]:
    saved_argv, saved_path, folder, modules = sys.argv, sys.path[:], os.getcwd(), set(sys.modules)
    sys.argv = argv
    sys.path.insert(0, str(script.parent))
    try:
        yield
    finally:
        sys.argv, sys.path[:] = saved_argv, saved_path
        os.chdir(folder)
        # The script's own modules may hold a model, which the next run must build afresh.
        for name in set(sys.modules) - modules:
            if _lies_beside(name, script):
                del sys.modules[name]


def _lies_beside(module: str, script: Path) -> bool:
    package = module.partition(".")[0]
    if package.startswith("exactgrad"):
        return False
    file = Path(getattr(sys.modules[module], "__dict__", {}).get("__file__") or "")
    return file == script.with_name(f"{package}.py") or script.parent / package in file.parents


def describe_failure(error: BaseException, name: str, script: Path) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(script)]
    where = f" at line {lines[-1]}" if lines else ""
    cause = str(error).strip().partition("\n")[0]
    return f"the script {name} failed{where}: {type(error).__name__}{': ' if cause else ''}{cause}"


def script_of(target: str) -> str | None:
    if target.lower().endswith(".py"):
        raise ArgumentError(f"name a function in that file, as in {target}:function")
    path = target.rpartition(":")[0]
    return path if path.lower().endswith(".py") else None


@contextmanager
def script_function(target: str) -> Iterator[tuple[Any, Callable[[BaseException], str]]]:
    """What the script defines under that name, and a way to describe its failures in one line."""
    path = script_of(target)
    if path is None:
        raise ArgumentError(f"{target!r} does not name a function, as in file.py:function")
    read_bytes(path, MAX_SCRIPT_BYTES, "script")
    script, name = Path(path).resolve(), target.rpartition(":")[2]

    def describe(error: BaseException) -> str:
        return describe_failure(error, path, script)

    with as_main(script, [path]):
        try:
            names = runpy.run_path(str(script), run_name=script.stem + "_loaded")
        except (Exception, SystemExit) as error:
            raise ScriptError(describe(error)) from error
        try:
            function = attrgetter(name)(SimpleNamespace(**names))
        except AttributeError:
            raise ArgumentError(f"the script {path} has no function {name!r}") from None
        yield function, describe


@contextmanager
def guarded_function(target: str) -> Iterator[Callable[..., Any]]:
    """The function, whose failures are `ScriptError`s; so are those of its backward rules."""
    with script_function(target) as (function, describe):
        if not callable(function):
            raise ArgumentError(f"{target} is not a function")

        @wraps(function, updated=())
        def guarded(*arguments: Any) -> Any:
            try:
                return function(*arguments)
            except (Exception, SystemExit) as error:
                if imposed_backend() and isinstance(error, TypeError | AttributeError):
                    raise  # it ran in binary32, so whoever imposed the backend knows more
                raise ScriptError(describe(error)) from error

        try:
            yield guarded
        except (ExactGradError, OSError, MemoryError):
            raise
        except (Exception, SystemExit) as error:
            raise ScriptError(describe(error)) from error
