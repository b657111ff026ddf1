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
    from exactgrad.prove.certificate import Certificate
    from exactgrad.prove.runner import Undecided

_ROW = "{:<9} {:>14} {:>13} {:>12}  {}"
_SOLVERS_ROW = "{:<9} {:>7} {:>7}  {}"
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
@click.option("--solver", is_flag=True, help="Prove the reference itself for all inputs, with z3.")
@click.option(
    "--timeout",
    type=click.IntRange(1, 1_000_000),
    metavar="SECONDS",
    help="For each question to the solver.  [default: 600]",
)
@click.option("--out", metavar="FILE", help="The certificate.  [default: named after the request]")
@single_option("--show", metavar="FILE", help="Print a stored certificate, and if it is current.")
@single_option("--refresh", metavar="FILE", help="Prove again what is stale in a certificate.")
@click.option("--pin", is_flag=True, hidden=True, help="Write a new function's pinned digests.")
@cluster_options
@threads_option
@json_option
def prove(
    names: tuple[str, ...],
    backends: tuple[str, ...],
    exhaustive: bool,
    slices: tuple[str, ...],
    solver: bool,
    timeout: int | None,
    out: str | None,
    show: str | None,
    refresh: str | None,
    pin: bool,
) -> int:
    """Compare the fast backends with the reference and an outside oracle; write a certificate.

    An OP is neg, abs, relu, sqrt, exp, log, sin, cos, tanh, erf, sigmoid, silu, log1p, expm1,
    softplus, gelu, gelu_tanh, add, sub, mul, div, pow, maximum, minimum, compare, fma, unfused,
    sum, dot, matmul or rows; with none, all are checked.
    Only by name: dot:fma and matmul:fma, for the order runs:fma; matmul:mma, for tensor cores.
    The default is a quick pass. Run an interrupted command again, and it goes on where it stopped.

    With --solver, an OP is add, sub, mul, div, fma, sqrt, compare, minimum, maximum, narrow or
    round.
    """
    from exactgrad.prove import runner
    from exactgrad.prove.certificate import read_certificate

    samples = backends or exhaustive or pin or slices
    has_request = names or samples or solver or out is not None
    if show is not None:
        if has_request or timeout or refresh is not None or wants_cluster():
            raise click.UsageError("--show takes no operations and no other options")
        certificate = read_certificate(show)
        _print_heading(certificate)
        for name in certificate.claims:
            _print_claim(certificate, name)
        return _conclude(certificate, show, is_stored=True)
    if refresh is not None:
        if has_request:
            raise click.UsageError("--refresh takes its operations and options from the file")
        path, certificate = refresh, read_certificate(refresh)
        if certificate.status == "proved" and _stale_parts(certificate) == {}:
            return _conclude(certificate, path, is_stored=True)
        certificate = runner.refreshed(certificate)
    elif solver:
        if samples:
            raise click.UsageError("--solver proves the reference, with no backends or slices")
        planned = runner.plan_for_solver(names)
        asked = [name.strip().lower() for name in dict.fromkeys(names)]
        path = runner.default_path(asked, None, by_solver=True) if out is None else out
        certificate = runner.resumed(planned, path)
    else:
        if timeout:
            raise click.UsageError("--timeout is for --solver")
        chosen = (
            runner.parse_slices(",".join(slices or ["00-FF"])) if slices or exhaustive else None
        )
        planned = runner.plan(names, _fast_backends(backends), chosen)
        if exhaustive and chosen and len(chosen) < 256:
            echo(f"warning: not exhaustive, as --slices names {len(chosen)} of 256", err=True)
        asked = [*(planned.claims if names else ()), *(planned.backends if backends else ())]
        path = runner.default_path(asked, chosen) if out is None else out
        certificate = runner.resumed(planned, path)
    with unsaved_work(), chosen_cluster(certificate.backends) as cluster:
        undecided = _run(certificate, path, pin, timeout, cluster)
    return _conclude(certificate, path, cluster, undecided)


def _fast_backends(names: Sequence[str]) -> list[str]:
    from exactgrad import available_backends

    named = [name for name in names if name.strip().lower() != "all"]
    chosen = list(dict.fromkeys(map(chosen_backend, named)))
    if "reference" in chosen:
        raise click.UsageError("the reference is always checked too; name a fast backend")
    if names and len(named) == len(names):
        return chosen
    return [name for name in available_backends() if name != "reference"]


def _run(
    certificate: Certificate, path: str, may_pin: bool, timeout: int | None, cluster: Cluster | None
) -> list[Undecided]:
    from exactgrad.cluster.prove import check_on
    from exactgrad.prove import runner
    from exactgrad.prove.solver.proof import SECONDS

    check = partial(check_on, cluster) if cluster else runner.check_here
    claims = certificate.claims
    left = Counter(name for name, _ in runner.remaining(certificate))
    total = sum(len(claim.pieces) for claim in claims.values())
    if left.total() < total:
        report_line(f"resuming {path}: {total - left.total():,} of {total:,} pieces are done")
    _print_heading(certificate)
    for name in (name for name in claims if not left[name]):
        _print_claim(certificate, name)
    with bar(total) as draw:

        def on_piece(name: str) -> None:
            left[name] -= 1
            draw(name, total - left.total(), "")
            if not left[name]:
                _print_claim(certificate, name)

        try:
            return runner.prove(certificate, path, on_piece, may_pin, check, timeout or SECONDS)
        except KeyboardInterrupt:
            echo("run the same command again to go on from here", err=True)
            raise


def _described(machine: Mapping[str, str]) -> str:
    return "; ".join(fact for name, fact in machine.items() if name != "source")


def _print_heading(certificate: Certificate) -> None:
    report_line(_described(certificate.machine))
    if certificate.is_by_solver:
        report_line(_SOLVERS_ROW.format("operation", "pieces", "paths", "verdict"))
    else:
        report_line(_ROW.format("operation", "cases", "by reference", "close calls", "digest"))


def _print_claim(certificate: Certificate, name: str) -> None:
    claim = certificate.claims[name]
    result, state = claim.total, f"{len(claim.done)} of {len(claim.pieces)} pieces"
    if certificate.is_by_solver:
        verdict = _solvers_verdict(name, claim.pieces) if claim.is_complete else "not proved"
        report_line(_SOLVERS_ROW.format(name, len(claim.done), f"{result.cases:,}", verdict))
        return
    counts = (f"{count:,}" for count in (result.cases, result.by_reference, result.close_calls))
    report_line(_ROW.format(name, *counts, result.digest[:16] if claim.is_complete else state))


def _solvers_verdict(name: str, pieces: Sequence[str]) -> str:
    from exactgrad.prove.solver.proof import ASSUMPTIONS
    from exactgrad.prove.solver.scope import LONGEST

    if name == "round":
        return f"proved for significands of up to {pieces[-1]} bits"
    if name in ASSUMPTIONS:
        return f"proved if round is, and if {ASSUMPTIONS[name]}"
    return "proved if round is" if name in LONGEST else "proved"


def _stale_parts(certificate: Certificate) -> dict[str, list[str]] | None:
    """None where the generator of a backend's code cannot be loaded."""
    from exactgrad.prove.runner import stale_parts

    try:
        return stale_parts(certificate)
    except ImportError as error:
        echo(f"warning: cannot tell here whether the certificate is current: {error}", err=True)
        return None


def _print_currency(certificate: Certificate, stale: Mapping[str, Sequence[str]]) -> None:
    reasons: dict[str, list[str]] = {}
    for name, parts in stale.items():
        reason = f"changed since: {', '.join(parts)}" if parts else "there is no such proof now"
        reason = reason if certificate.claims[name].key else "no record of the code that ran"
        reasons.setdefault(reason, []).append(name)
    lines = [f"{' '.join(names)}: {reason}" for reason, names in reasons.items()]
    verdict = "NOT CURRENT: it is about other code, and --refresh proves these again"
    report_line(verdict if stale else "current: it is about the code that is installed here", lines)


def _conclude(
    certificate: Certificate,
    path: str,
    cluster: Cluster | None = None,
    undecided: Sequence[Undecided] = (),
    is_stored: bool = False,
) -> int:
    from exactgrad.io.text import counted

    report = cluster_report(cluster, certificate.backends)
    for machine, pieces in certificate.workers:
        count = counted(sum(map(len, pieces.values())), "piece")
        report_line(f"{count} elsewhere, with {_described(machine)}")
    for name, piece, reason in undecided:
        report_line(f"NOT PROVED {name}, piece {piece}: {reason}")
    if undecided:
        report["undecided"] = [piece._asdict() for piece in undecided]
    if certificate.counterexample:
        report_line(f"COUNTEREXAMPLE {certificate.counterexample}")
    elif certificate.status != "proved":
        report_line("this proof was not finished")
    elif certificate.is_by_solver:
        report_line("no input differs from SMT-LIB's IEEE-754, in any of the five rounding modes")
    else:
        report_line(
            f"no difference on {' and '.join(certificate.backends)}; digest {certificate.digest}"
        )
    stale = _stale_parts(certificate)
    if stale or (is_stored and stale is not None):
        _print_currency(certificate, stale)
    report_line(f"certificate {path}")
    report |= {"current": None if stale is None else not stale, "stale": stale}
    print_json({**certificate.to_json(with_pieces=False), "certificate": path, **report})
    return _STATUSES[certificate.status]
