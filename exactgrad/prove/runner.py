"""Plans a proof, takes up an interrupted one, and works through the pieces."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from exactgrad.backends.machine import machine_facts
from exactgrad.errors import ArgumentError, FileError
from exactgrad.io.files import PathLike
from exactgrad.prove import arithmetic, oracle, sums
from exactgrad.prove import sweeps as pins
from exactgrad.prove.certificate import (
    CERTIFICATE,
    INCOMPLETE,
    Certificate,
    Claim,
    read_certificate,
    write_certificate,
)
from exactgrad.prove.proof import QUICK, SLICES, Counterexample, DisprovedError, Proof, Tally
from exactgrad.prove.sweeps import Sweep

NAMES = (*oracle.NAMES, *arithmetic.CASES, *sums.NAMES)
_SECONDS_BETWEEN_SAVES = 10


class Piece(NamedTuple):
    operation: str
    name: str
    backends: Sequence[str]
    is_pinned: bool


class Checked(NamedTuple):
    found: Tally | Counterexample
    worker: Mapping[str, str] | None = None  # its machine's facts


def find_proof(name: str, is_pinned: bool = True) -> Proof:
    if name in oracle.NAMES:
        return Sweep(name, is_pinned)
    if name in arithmetic.CASES:
        return arithmetic.Arithmetic(name)
    if name in sums.NAMES:
        return sums.Sums(name)
    raise ArgumentError(f"there is no proof of {name!r}; choose from {', '.join(NAMES)}")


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


def resumed(planned: Certificate, path: PathLike) -> Certificate:
    """The unfinished proof at `path` if it has this plan, machine and code; else the plan."""
    CERTIFICATE.check_destination(path)
    try:
        earlier = read_certificate(path) if os.path.isfile(path) else planned
    except FileError:
        return planned  # a damaged certificate has nothing to lose
    if earlier.status != INCOMPLETE:
        return planned
    if _request(earlier) == _request(planned):
        return earlier
    if all(list(claim.pieces) == [QUICK] for claim in earlier.claims.values()):
        return planned
    raise FileError(
        f"{os.fspath(path)} holds an unfinished proof of other operations, or from another "
        "machine or version; delete it, or name another file with --out"
    )


def _request(certificate: Certificate) -> object:
    pieces = [(name, list(claim.pieces)) for name, claim in certificate.claims.items()]
    return list(certificate.backends), dict(certificate.machine), pieces


def remaining(certificate: Certificate) -> Iterator[tuple[str, str]]:
    for name, claim in certificate.claims.items():
        yield from ((name, piece) for piece in claim.pieces if piece not in claim.done)


def check_piece(piece: Piece) -> Tally | Counterexample:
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
        Piece(name, piece, certificate.backends, not may_pin or pins.path_of(name).exists())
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
                certificate.credit(worker, name, piece)
            if may_pin and name in oracle.NAMES and len(claim.done) == len(SLICES):
                pins.write_pins(name, {piece: tally.digest for piece, tally in claim.done.items()})
            on_piece(name)
            if time.monotonic() > saved + _SECONDS_BETWEEN_SAVES:
                write_certificate(certificate, path)
                saved = time.monotonic()
    finally:
        if certificate.counterexample or any(claim.done for claim in certificate.claims.values()):
            write_certificate(certificate, path)
