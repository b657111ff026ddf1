"""exactgrad prove"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import click

from exactgrad_cli.clusters import chosen_cluster, cluster_options, cluster_report, wants_cluster
from exactgrad_cli.errors import COULD_NOT_CHECK, DIFFERENT, SAME
from exactgrad_cli.options import chosen_backend, json_option, single_option, threads_option
from exactgrad_cli.output import echo, print_json, report_line, unsaved_work
from exactgrad_cli.progress import bar

if TYPE_CHECKING:
    from exactgrad.cluster.pool import Cluster
    from exactgrad.prove.certificate import Certificate, Claim

_ROW = "{:<9} {:>14} {:>13} {:>12}  {}"
_STATUSES = {"proved": SAME, "disproved": DIFFERENT, "incomplete": COULD_NOT_CHECK}


@click.command()
@click.argument("names", nargs=-1, metavar="[OP]...")
@click.option(
    "--backend",
    "backends",
    multiple=True,
    metavar="NAME",
    help="A fast backend; may be repeated.  [default: all that run here]",
)
@click.option("--exhaustive", is_flag=True, help="All 256 slices of each operation.")
@click.option(
    "--slices",
    multiple=True,
    metavar="LIST",
    help="Only these slices, in hex, as in 3F or 00-0F,80.",
)
@click.option("--out", metavar="FILE", help="The certificate.  [default: named after the request]")
@single_option("--show", metavar="FILE", help="Print a stored certificate, and compute nothing.")
@click.option("--pin", is_flag=True, hidden=True, help="Write a new function's pinned digests.")
@cluster_options
@threads_option
@json_option
def prove(
    names: tuple[str, ...],
    backends: tuple[str, ...],
    exhaustive: bool,
    slices: tuple[str, ...],
    out: str | None,
    show: str | None,
    pin: bool,
) -> int:
    """Compare the fast backends with the reference and an outside oracle; write a certificate.

    An OP is neg, abs, relu, sqrt, exp, log, sin, cos, tanh, erf, sigmoid, silu, add, sub, mul, div,
    pow, maximum, minimum, compare, fma, unfused, sum, dot, matmul or rows; with none, all of them.
    Only by name: dot:fma and matmul:fma, for the order runs:fma; matmul:mma, for tensor cores.
    The default is a quick pass. Run an interrupted command again, and it goes on where it stopped.
    """
    from exactgrad.prove import runner
    from exactgrad.prove.certificate import read_certificate

    if show is not None:
        has_options = backends or exhaustive or pin or slices or out is not None
        if names or has_options or wants_cluster():
            raise click.UsageError("--show takes no operations and no other options")
        certificate = read_certificate(show)
        _print_heading(certificate)
        for name, claim in certificate.claims.items():
            _print_claim(name, claim)
        return _conclude(certificate, show)
    chosen = runner.parse_slices(",".join(slices or ["00-FF"])) if slices or exhaustive else None
    planned = runner.plan(names, _fast_backends(backends), chosen)
    if exhaustive and chosen and len(chosen) < 256:
        echo(f"warning: not exhaustive, as --slices names {len(chosen)} of 256", err=True)
    asked = [*(planned.claims if names else ()), *(planned.backends if backends else ())]
    path = runner.default_path(asked, chosen) if out is None else out
    certificate = runner.resumed(planned, path)
    with unsaved_work(), chosen_cluster(certificate.backends) as cluster:
        _run(certificate, path, pin, cluster)
    return _conclude(certificate, path, cluster)


def _fast_backends(names: Sequence[str]) -> list[str]:
    from exactgrad import available_backends

    named = [name for name in names if name.strip().lower() != "all"]
    chosen = list(dict.fromkeys(map(chosen_backend, named)))
    if "reference" in chosen:
        raise click.UsageError("the reference is always checked too; name a fast backend")
    if names and len(named) == len(names):
        return chosen
    return [name for name in available_backends() if name != "reference"]


def _run(certificate: Certificate, path: str, may_pin: bool, cluster: Cluster | None) -> None:
    from exactgrad.cluster.prove import check_on
    from exactgrad.prove import runner

    check = partial(check_on, cluster) if cluster else runner.check_here
    claims = certificate.claims
    left = Counter(name for name, _ in runner.remaining(certificate))
    total = sum(len(claim.pieces) for claim in claims.values())
    if left.total() < total:
        report_line(f"resuming {path}: {total - left.total():,} of {total:,} pieces are done")
    _print_heading(certificate)
    for name in (name for name in claims if not left[name]):
        _print_claim(name, claims[name])
    with bar(total) as draw:

        def on_piece(name: str) -> None:
            left[name] -= 1
            draw(name, total - left.total(), "")
            if not left[name]:
                _print_claim(name, claims[name])

        try:
            runner.prove(certificate, path, on_piece, may_pin, check)
        except KeyboardInterrupt:
            echo("run the same command again to go on from here", err=True)
            raise


def _described(machine: Mapping[str, str]) -> str:
    return "; ".join(fact for name, fact in machine.items() if name != "source")


def _print_heading(certificate: Certificate) -> None:
    report_line(_described(certificate.machine))
    report_line(_ROW.format("operation", "cases", "by reference", "close calls", "digest"))


def _print_claim(name: str, claim: Claim) -> None:
    result = claim.total
    counts = (f"{count:,}" for count in (result.cases, result.by_reference, result.close_calls))
    state = f"{len(claim.done)} of {len(claim.pieces)} pieces"
    report_line(_ROW.format(name, *counts, result.digest[:16] if claim.is_complete else state))


def _conclude(certificate: Certificate, path: str, cluster: Cluster | None = None) -> int:
    from exactgrad.io.text import counted

    report = cluster_report(cluster, certificate.backends)
    for machine, pieces in certificate.workers:
        count = counted(sum(map(len, pieces.values())), "piece")
        report_line(f"{count} by workers with {_described(machine)}")
    if certificate.counterexample:
        report_line(f"COUNTEREXAMPLE {certificate.counterexample}")
    elif certificate.status == "proved":
        report_line(
            f"no difference on {' and '.join(certificate.backends)}; digest {certificate.digest}"
        )
    else:
        report_line("this proof was not finished")
    report_line(f"certificate {path}")
    print_json({**certificate.to_json(with_pieces=False), "certificate": path, **report})
    return _STATUSES[certificate.status]
