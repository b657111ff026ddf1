"""A run that prints nothing, and leaves the logs and checkpoints of the real one as they are."""

import builtins
import io
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from importlib import import_module
from typing import Any

import torch

from exactgrad.scripts.hooks import wrapped


@contextmanager
def dry_run() -> Iterator[None]:
    """What would replace or remove an older file does nothing. New files are gone at the end."""
    made: set[str] = set()

    def is_kept(path: Any) -> bool:
        if not isinstance(path, str | bytes | os.PathLike):
            return False
        name = os.path.realpath(os.fsdecode(path))
        if not os.path.exists(name):
            made.add(name)
        while name not in made and name != os.path.dirname(name):
            name = os.path.dirname(name)
        return name not in made

    def opening(call: Callable[..., Any], file: Any, mode: str = "r", *a: Any, **k: Any) -> Any:
        if {*"wax+"} & {*mode} and is_kept(file):
            if "r" in mode:
                raise PermissionError(f"a run with noise may not change {file}")
            file, mode = os.devnull, mode.replace("x", "w")
        return call(file, mode, *a, **k)

    def saving(save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        path = args[1] if args[1:] else kwargs.get("f", kwargs.get("filename"))
        return None if is_kept(path) else save(*args, **kwargs)

    def copying(copy: Callable[..., Any], src: Any, dst: Any, **kwargs: Any) -> Any:
        return dst if is_kept(dst) else copy(src, dst, **kwargs)

    def moving(move: Callable[..., None], src: Any, dst: Any, **kwargs: Any) -> None:
        if is_kept(src):
            return
        if not is_kept(dst):
            move(src, dst, **kwargs)
        else:
            (shutil.rmtree if os.path.isdir(src) else os.remove)(src)

    def changing(change: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
        # `rmtree` names a folder's files by its descriptor.
        if kwargs.get("dir_fd") is not None or not is_kept(path):
            change(path, *args, **kwargs)

    hooks: list[tuple[Any, str, Callable[..., Any]]] = [
        (builtins, "open", opening),
        (io, "open", opening),
        (torch, "save", saving),
        (import_module("safetensors.torch"), "save_file", saving),
        (shutil, "copyfile", copying),
        (shutil, "rmtree", changing),
        *((os, name, moving) for name in ("replace", "rename")),
        *((os, name, changing) for name in ("remove", "unlink", "mkdir", "rmdir")),
    ]
    with ExitStack() as stack:
        stack.callback(_remove, made)
        nowhere = stack.enter_context(open(os.devnull, "w", encoding="utf-8"))
        stack.enter_context(redirect_stdout(nowhere))
        stack.enter_context(redirect_stderr(nowhere))
        for hook in hooks:
            stack.enter_context(wrapped(*hook))
        yield


def _remove(paths: set[str]) -> None:
    """Or a checkpoint with noise in it might pass for the latest."""
    for path in sorted(paths, reverse=True):
        with suppress(OSError):
            (os.rmdir if os.path.isdir(path) else os.remove)(path)
