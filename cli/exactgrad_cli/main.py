"""The `exactgrad` command. A subcommand's module is imported only when it is run."""

import sys
from importlib import import_module
from typing import Any, NoReturn

import click

from exactgrad import NUMERICS_VERSION, __version__
from exactgrad_cli.errors import COULD_NOT_CHECK, exit_status, run_and_exit
from exactgrad_cli.output import IGNORED_KEY, echo

# Each is the function of that name in the module of that name.
_COMMANDS = {
    "verify": "Check that this machine computes the bits that goldens pin.",
    "prove": "Show that the fast backends give the reference's bits.",
    "doctor": "Report on this machine's backends and arithmetic.",
    "score": "Give a model's loss, perplexity and gradients on a text.",
    "generate": "Continue a prompt with a model.",
    "train": "Train a byte-level language model on a file, or fine-tune a model.",
    "record": "Pin the loss and gradients of your own script.",
    "audit": "Show where PyTorch's own kernels depart from ours in a script.",
    "trace": "Keep a digest of each operation of a plain PyTorch run, for diff.",
    "diff": "Compare two goldens, tensor dumps or traces, bit by bit.",
    "reveal": "Find the order in which a black-box sum or dot product adds.",
    "explain": "Derive an operation's gradient, and work an example.",
    "gradcheck": "Check a function's gradient against high precision.",
    "exercise": "List the gradient exercises, start one, or grade it.",
    "identity": "Say whether two formulas are equal, and whether their bits are.",
    "bits": "Show a binary32 number, or one rounding, in full.",
    "regen": "Write the bundled goldens again.",
    "bench": "Time the native backend against its peers.",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(import_module(f"exactgrad_cli.{cmd_name}"), cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except BrokenPipeError:  # under --help or --version
            ctx.exit(COULD_NOT_CHECK)

    def invoke(self, ctx: click.Context) -> int:
        # In here, because click would give status 1, "different", for Ctrl-C or a closed pipe.
        invoke = super().invoke

        def run() -> int | None:
            status: int | None = invoke(ctx)
            for option in () if status else ctx.meta.get(IGNORED_KEY, ()):
                echo(f"warning: {option} was ignored, as only the last value counts", err=True)
            return status

        return exit_status(run)

    def main(self, *args: Any, **settings: Any) -> NoReturn:
        main, settings["standalone_mode"] = super().main, False
        # On Windows click expands `*`, `~` and variables, even in quotes. Only `verify` takes a
        # list of files and no text, such as a prompt, a formula or a script's arguments.
        settings["windows_expand_args"] = sys.argv[1:2] == ["verify"]
        run_and_exit(lambda: main(*args, **settings))


@click.group(
    "exactgrad",
    cls=_LazyGroup,
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, message=f"exactgrad %(version)s (numerics {NUMERICS_VERSION})")
@click.pass_context
def main(ctx: click.Context) -> None:
    """Losses and gradients that are the same bits on every machine.

    Exit status: 0 the same, 1 different, 2 could not check.
    """
    if ctx.invoked_subcommand is None:
        click.echo(ctx.get_help())
