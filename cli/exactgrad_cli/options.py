"""Options that several commands share. The library is imported only when they are used."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from typing import Any, TypeVar

import click

from exactgrad_cli.output import IGNORED_KEY, JSON_KEY, wants_json

_Command = TypeVar("_Command", bound=Callable[..., Any])

THREADS_KEY = "exactgrad.threads"
_SCRIPT_ARGS_KEY = "exactgrad.script_args"


def _note_json(ctx: click.Context, param: click.Parameter, value: bool) -> None:
    ctx.meta[JSON_KEY] = value


def _set_threads(ctx: click.Context, param: click.Parameter, count: int | None) -> None:
    if count is not None:
        from exactgrad.backends.threads import set_num_threads

        set_num_threads(count)
        ctx.meta[THREADS_KEY] = count


def _last_value(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> str | None:
    ignored = [f"{param.opts[0]} {value}" for value in values if value != values[-1]]
    ctx.meta.setdefault(IGNORED_KEY, []).extend(ignored)
    return values[-1] if values else None


def single_option(*names: str, **settings: Any) -> Callable[[_Command], _Command]:
    """One that says what is checked. The last value counts, and a pass names the others."""
    return click.option(*names, multiple=True, callback=_last_value, **settings)


json_option = click.option(
    "--json",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_note_json,
    help="Report as JSON.",
)
threads_option = click.option(
    "--threads",
    type=int,
    metavar="N",
    expose_value=False,
    callback=_set_threads,
    help="Threads for the native backend; they change no bit.",
)
backend_option = click.option(
    "--backend",
    metavar="NAME",
    help="reference, numpy, native or cuda.  [default: native, else numpy]",
)
golden_option = click.option(
    "--golden", "golden_path", metavar="FILE", help="Pin the run in this golden."
)
model_option = single_option(
    "--model", metavar="MODEL", help="The model that the golden pins: a path or a Hugging Face id."
)
order_option = click.option(
    "--order", default="runs", show_default=True, metavar="NAME", help="The order of summation."
)


def chosen_backend(name: str | None) -> str:
    """The proper name of the backend asked for, or of the default. Fails if it cannot run."""
    from exactgrad.backends.selection import current_backend, use_backend

    with nullcontext() if name is None else use_backend(name):
        return current_backend().name


class ScriptCommand(click.Command):
    """A command that leaves whatever follows `--` to a user's script."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if "--" in args:
            cut = args.index("--")
            args, ctx.meta[_SCRIPT_ARGS_KEY] = args[:cut], args[cut + 1 :]
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- ARGS]"]


def script_args() -> list[str] | None:
    """None if there was no `--`."""
    args: list[str] | None = click.get_current_context().meta.get(_SCRIPT_ARGS_KEY)
    return args


def script_output() -> AbstractContextManager[Any]:
    """Keeps what a script prints out of a JSON report."""
    return redirect_stdout(sys.stderr) if wants_json() else nullcontext()
