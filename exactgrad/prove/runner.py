"""Plans a proof, takes up an interrupted one, and works through the pieces."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from exactgrad.backends.machine import machine_facts
from exactgrad.errors import ArgumentError, FileError
from exactgrad.io.files import PathLike
from exactgrad.prove import arithmetic, oracle, rows, sums, sweeps
from exactgrad.prove.certificate import (
    CERTIFICATE,
    INCOMPLETE,
    Certificate,
    Claim,
    read_certificate,
    write_certificate,
)
from exactgrad.prove.proof import QUICK, SLICES, Counterexample, DisprovedError, Proof, Result

NAMES = (*oracle.NAMES, *arithmetic.CASES, *sums.NAMES, rows.NAME)
_SECONDS_BETWEEN_SAVES = 10


class Piece(NamedTuple):
    operation: str
    name: str
    backends: Sequence[str]
    is_pinned: bool


class Checked(NamedTuple):
    found: Result | Counterexample
    worker: Mapping[str, str] | None = None  # its machine's facts


def find_proof(name: str, is_pinned: bool = True) -> Proof:
    if name in oracle.NAMES:
        return sweeps.Sweep(name, is_pinned)
    if name in arithmetic.CASES:
        return arithmetic.Arithmetic(name)
    if name in (*sums.NAMES, *sums.ON_REQUEST):
        return sums.Sums(name)
    if name == rows.NAME:
        return rows.Rows()
    choices = ", ".join([*NAMES, *sums.ON_REQUEST])
    raise ArgumentError(f"there is no proof of {name!r}; choose from {choices}")


def parse_slices(text: str) -> Sequence[str]:
    """As in `3F` or `00-0F,80`."""
    chosen: set[str] = set()
    for part in text.upper().split(","):
        ends = [end.strip().removeprefix("0X").zfill(2) for end in part.split("-")]
        if len(ends) > 2 or not part.strip() or not set(ends) <= set(SLICES) or ends[0] > ends[-1]:
            raise ArgumentError(f"slices are hex numbers up to FF, as in 3F or 00-0F,80: {text!r}")
        chosen.update(piece for piece in SLICES if ends[0] <= piece <= ends[-1])
    return sorted(chosen)


def plan(
    names: Sequence[str], backends: Sequence[str], slices: Sequence[str] | None
) -> Certificate:
    """A certificate with nothing done yet. With no slices, that of the quick pass."""
    claims = {}
    for proof in map(find_proof, [name.strip().lower() for name in names] or NAMES):
        pieces = [piece for piece in proof.pieces(bool(slices)) if piece in (slices or [QUICK])]
        if pieces:
            claims[proof.name] = Claim(proof.method, pieces, {})
        elif names:
            raise ArgumentError(f"the last slice of {proof.name} is {proof.pieces(True)[-1]}")
    return Certificate(backends, machine_facts(backends), claims)


def default_path(names: Sequence[str], slices: Sequence[str] | None) -> str:
    """Named after the request, so that different ones seldom want the same file."""
    if slices is None or len(slices) == len(SLICES):
        depth = ["exhaustive" if slices else "quick"]
    else:
        depth = ["slices", *sorted({slices[0], slices[-1]})]
    return "-".join(["certificate", *names, *depth]) + ".json"


def resumed(planned: Certificate, path: PathLike) -> Certificate:
    """The unfinished proof at `path` if it has this plan, machine and code; else the plan.

    A sweep may have taken an hour, so only a plan that repeats it may take its place.
    """
    CERTIFICATE.check_destination(path)
    if not os.path.isfile(path) or not os.path.getsize(path):
        return planned
    cure = "delete it, or name another file with --out"
    try:
        earlier = read_certificate(path)
    except FileError as error:
        raise FileError(f"{error}; it is kept, so {cure}") from None
    old, new = _pieces(earlier), _pieces(planned)
    is_same_machine = earlier.machine == planned.machine
    if earlier.status == INCOMPLETE:
        if is_same_machine and old == new and list(earlier.backends) == list(planned.backends):
            return earlier
        kept = "an unfinished proof of other operations, or from another machine or version"
    elif is_same_machine and set(old) <= set(new):
        return planned
    else:
        kept = "a sweep that this run would not repeat"
    if all(piece == QUICK for _, piece in old):
        return planned
    raise FileError(f"{os.fspath(path)} holds {kept}; {cure}")


def _pieces(certificate: Certificate) -> list[tuple[str, str]]:
    return [(name, piece) for name, claim in certificate.claims.items() for piece in claim.pieces]


def remaining(certificate: Certificate) -> list[tuple[str, str]]:
    claims = certificate.claims
    return [(name, piece) for name, piece in _pieces(certificate) if piece not in claims[name].done]


def check_piece(piece: Piece) -> Result | Counterexample:
    try:
        return find_proof(piece.operation, piece.is_pinned).check(piece.name, piece.backends)
    except DisprovedError as error:
        return error.counterexample


def check_here(pieces: Sequence[Piece]) -> Iterator[Checked]:
    return (Checked(check_piece(piece)) for piece in pieces)


def prove(
    certificate: Certificate,
    path: PathLike,
    on_piece: Callable[[str], None],
    may_pin: bool = False,
    check: Callable[[Sequence[Piece]], Iterator[Checked]] = check_here,
) -> None:
    """Fill in the certificate, and keep it saved however the run ends."""
    saved = time.monotonic()
    pieces = [
        Piece(name, piece, certificate.backends, not may_pin or sweeps.path_of(name).exists())
        for name, piece in remaining(certificate)
    ]
    try:
        for (name, piece, *_), (found, worker) in zip(pieces, check(pieces), strict=True):
            if isinstance(found, Counterexample):
                certificate.counterexample = found
                break
            claim = certificate.claims[name]
            claim.done[piece] = found
            if worker:
                certificate.note_worker(worker, name, piece)
            if may_pin and name in oracle.NAMES and len(claim.done) == len(SLICES):
                sweeps.write_pins(name, {piece: it.digest for piece, it in claim.done.items()})
            on_piece(name)
            if time.monotonic() > saved + _SECONDS_BETWEEN_SAVES:
                write_certificate(certificate, path)
                saved = time.monotonic()
    finally:
        if certificate.counterexample or any(claim.done for claim in certificate.claims.values()):
            write_certificate(certificate, path)
