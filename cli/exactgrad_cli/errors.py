"""Exit statuses. Whatever goes wrong is status 2, so that 1 always means "different"."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress

import click

from exactgrad.errors import ExactGradError
from exactgrad_cli.output import echo, print_json, wants_json

SAME, DIFFERENT, COULD_NOT_CHECK = 0, 1, 2
INTERRUPTED = 130


def exit_status(command: Callable[[], int | None]) -> int:
    """Run a command, which returns its status or nothing, and report a failure in one line."""
    try:
        return command() or SAME
    except click.exceptions.Exit as end:
        return end.exit_code
    except click.ClickException as error:
        return _report(" ".join(error.format_message().split()))
    except (KeyboardInterrupt, click.Abort):
        _report("interrupted")
        return INTERRUPTED
    except BrokenPipeError:
        _abandon_stdout()
        return COULD_NOT_CHECK
    except MemoryError:
        return _report("out of memory; try smaller sizes")
    except (ExactGradError, OSError) as error:
        return _report(str(error))
    except Exception:
        sys.excepthook(*sys.exc_info())
        return _report("that is a bug in exactgrad; please report it with the traceback above")


def _report(message: str) -> int:
    echo(f"error: {message}", err=True)
    try:
        if wants_json():
            print_json({"status": "error", "error": message})
        sys.stdout.flush()
    except OSError:
        _abandon_stdout()
    return COULD_NOT_CHECK


def _abandon_stdout() -> None:
    """Or Python would fail again, with another status, as it flushes at exit."""
    with suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
