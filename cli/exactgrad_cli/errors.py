"""Exit statuses. Whatever goes wrong is status 2, so that 1 always means "different"."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import click

from exactgrad.errors import ExactGradError
from exactgrad_cli.output import echo, print_json

SAME, DIFFERENT, COULD_NOT_CHECK = 0, 1, 2
INTERRUPTED = 130
STATUSES = {"same": SAME, "different": DIFFERENT, "error": COULD_NOT_CHECK}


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
        return COULD_NOT_CHECK
    except MemoryError:
        return _report("out of memory; try smaller sizes")
    except (ExactGradError, OSError) as error:
        return _report(str(error))
    except SystemExit:  # as when click completes a word for a shell
        raise
    except BaseException:
        sys.excepthook(*sys.exc_info())
        return _report("that is a bug in exactgrad; please report it with the traceback above")


def _report(message: str) -> int:
    """Either stream may be the very thing that failed."""
    with suppress(OSError, ValueError):
        echo(f"error: {message}", err=True)
    with suppress(OSError, ValueError):
        print_json({"status": "error", "error": message})
    return COULD_NOT_CHECK


def run_and_exit(command: Callable[[], int | None]) -> NoReturn:
    """Flushes both streams, or Python would do so at exit and fail with a status of its own."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # as after >&-
            setattr(sys, name, open(os.devnull, "w", encoding="utf-8"))  # noqa: SIM115
    status = exit_status(command)
    for stream in (sys.stdout, sys.stderr):
        try:
            if not stream.closed:
                stream.flush()
        except OSError:
            status = max(status, COULD_NOT_CHECK)
            with suppress(OSError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(status)
