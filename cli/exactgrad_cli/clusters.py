"""--workers and --scheduler, for the commands that can spread their work."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import click

from exactgrad_cli.options import THREADS_KEY
from exactgrad_cli.output import echo, report_line

if TYPE_CHECKING:
    from exactgrad.cluster.pool import Cluster

_Command = TypeVar("_Command", bound=Callable[..., Any])


def _note(ctx: click.Context, param: click.Parameter, value: Any) -> None:
    ctx.meta[f"exactgrad.{param.name}"] = value


def _noted(name: str) -> Any:
    return click.get_current_context().meta.get(f"exactgrad.{name}")


def cluster_options(command: _Command) -> _Command:
    for flag, metavar, kind, default, text in (
        ("--cluster-timeout", "SECONDS", click.IntRange(1, 86_400), 30, "The wait for workers."),
        ("--scheduler", "ADDRESS", click.STRING, None, "Spread the work over this Dask cluster."),
        ("--workers", "N", click.IntRange(1, 256), None, "Spread the work over N processes."),
    ):
        command = click.option(
            flag,
            metavar=metavar,
            type=kind,
            default=default,
            show_default=True,
            expose_value=False,
            callback=_note,
            help=text,
        )(command)
    return command


def wants_cluster() -> bool:
    names = [name for name in ("workers", "scheduler") if _noted(name) is not None]
    if len(names) > 1:
        raise click.UsageError("--workers starts a cluster and --scheduler joins one; not both")
    return bool(names)


@contextmanager
def chosen_cluster(backends: Sequence[str]) -> Iterator[Cluster | None]:
    """With no `backends`, each worker uses its own."""
    if not wants_cluster():
        yield None
        return
    from exactgrad.backends.threads import get_num_threads
    from exactgrad.cluster.pool import open_cluster

    is_set = THREADS_KEY in click.get_current_context().meta
    threads = get_num_threads() if is_set or os.environ.get("EXACTGRAD_THREADS") else None
    with open_cluster(
        _noted("workers") or _noted("scheduler"),
        backends,
        threads=threads,
        timeout=_noted("cluster_timeout"),
        notify=lambda line: echo(line, err=True),
    ) as cluster:
        yield cluster


def cluster_report(cluster: Cluster | None, backends: Sequence[str] = ()) -> dict[str, Any]:
    """Print who did how much, and give the same for a JSON report. `backends` were imposed."""
    from exactgrad.io.text import counted

    if cluster is None:
        return {}
    report = cluster.report()
    for worker in report["workers"]:
        worker["backend"] = "+".join(backends) or worker["backend"]
        report_line(
            f"worker {worker['name']} on {worker['backend']}: {counted(worker['jobs'], 'job')}"
        )
    return {"cluster": report}
