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
    BY_SOLVER,
    CERTIFICATE,
    INCOMPLETE,
    Certificate,
    Claim,
    read_certificate,
    write_certificate,
)
from exactgrad.prove.proof import (
    QUICK,
    SLICES,
    Counterexample,
    DisprovedError,
    Proof,
    Result,
    UndecidedError,
)
from exactgrad.prove.solver import scope
from exactgrad.prove.solver.proof import SECONDS, Solved, solver_version

NAMES = (*oracle.NAMES, *arithmetic.CASES, *sums.NAMES, rows.NAME)
_SECONDS_BETWEEN_SAVES = 10


class Piece(NamedTuple):
    operation: str
    name: str
    backends: Sequence[str]
    is_pinned: bool
    seconds: int = SECONDS


class Undecided(NamedTuple):
    operation: str
    piece: str
    reason: str


class Checked(NamedTuple):
    found: Result | Counterexample | Undecided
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


def _proof_for(
    name: str, backends: Sequence[str], is_pinned: bool = True, seconds: int = SECONDS
) -> Proof:
    if list(backends) != BY_SOLVER:
        return find_proof(name, is_pinned)
    if name not in scope.FUNCTIONS:
        choices = ", ".join(scope.FUNCTIONS)
        raise ArgumentError(f"the solver has no proof of {name!r}; choose from {choices}")
    return Solved(name, seconds)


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
    pieces = {}
    for proof in map(find_proof, [name.strip().lower() for name in names] or NAMES):
        if chosen := [it for it in proof.pieces(bool(slices)) if it in (slices or [QUICK])]:
            pieces[proof.name] = chosen
        elif names:
            raise ArgumentError(f"the last slice of {proof.name} is {proof.pieces(True)[-1]}")
    return _planned(pieces, backends)


def plan_for_solver(names: Sequence[str]) -> Certificate:
    names = [name.strip().lower() for name in names] or list(scope.FUNCTIONS)
    rounders = len(scope.piece_names("round")) if "round" in names else 0
    return _planned(_solvers_pieces(names, rounders), BY_SOLVER)


def _solvers_pieces(names: Sequence[str], rounders: int) -> dict[str, Sequence[str]]:
    """With so many of the rounder's, or as many more as the other operations rest on."""
    pieces = {name: _proof_for(name, BY_SOLVER).pieces(True) for name in names if name != "round"}
    needed = [len(scope.rounders_pieces(scope.LONGEST[it])) for it in pieces if it in scope.LONGEST]
    if count := max([rounders, *needed]):
        pieces["round"] = scope.piece_names("round")[:count]
    return pieces


def _planned(pieces: Mapping[str, Sequence[str]], backends: Sequence[str]) -> Certificate:
    if list(backends) == BY_SOLVER:
        machine = machine_facts([]) | {"solver": solver_version()}
    else:
        machine = machine_facts(backends)
    del machine["source"]  # the keys say that more closely
    claims = {}
    for name in pieces:
        proof = _proof_for(name, backends)
        if unknown := set(pieces[name]) - {*proof.pieces(True), *proof.pieces(False)}:
            raise ArgumentError(f"the proof of {name} has no piece {min(unknown)!r:.40}")
        claims[name] = Claim(proof.method, pieces[name], {}, proof.key(backends))
    return Certificate(list(backends), machine, claims)


def default_path(
    names: Sequence[str], slices: Sequence[str] | None, by_solver: bool = False
) -> str:
    """Named after the request, so that different ones seldom want the same file."""
    if by_solver:
        depth = ["solver"]
    elif slices is None or len(slices) == len(SLICES):
        depth = ["exhaustive" if slices else "quick"]
    else:
        depth = ["slices", *sorted({slices[0], slices[-1]})]
    return "-".join(["certificate", *names, *depth]) + ".json"


def resumed(planned: Certificate, path: PathLike) -> Certificate:
    """The unfinished proof at `path` if it has this plan and machine; else the plan.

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
    is_alike = (earlier.machine, list(earlier.backends)) == (planned.machine, planned.backends)
    if not (is_alike and (old == new if earlier.status == INCOMPLETE else set(old) <= set(new))):
        is_unfinished = earlier.status == INCOMPLETE
        kept = "an unfinished proof of other operations, or from another machine or version"
        kept = kept if is_unfinished else "a proof that this run would not repeat"
    elif stale_parts(earlier) and not earlier.is_by_solver:
        kept, cure = "a sweep of other code", f"bring it up to date with --refresh, {cure}"
    else:
        return _carried_over(earlier, planned) if earlier.status == INCOMPLETE else planned
    if all(piece == QUICK for _, piece in old):
        return planned
    raise FileError(f"{os.fspath(path)} holds {kept}; {cure}")


def stale_parts(certificate: Certificate) -> dict[str, list[str]]:
    """For each operation that is not current, the parts of its key that have changed.

    ImportError means that a backend's generator of code cannot be loaded here.
    """
    stale = {}
    for name, claim in certificate.claims.items():
        try:
            key = _proof_for(name, certificate.backends).key(certificate.backends)
        except ArgumentError:  # an operation or a backend that there is no more
            key = {}
        if not key or key != claim.key:
            stale[name] = [part for part in key if key[part] != claim.key.get(part)]
    return stale


def refreshed(earlier: Certificate) -> Certificate:
    """The same request, with only those results that are still current."""
    pieces = {name: claim.pieces for name, claim in earlier.claims.items()}
    if earlier.is_by_solver:
        pieces = _solvers_pieces(list(pieces), len(pieces.get("round", ())))
    return _carried_over(earlier, _planned(pieces, earlier.backends))


def _carried_over(earlier: Certificate, planned: Certificate) -> Certificate:
    """The plan, with the earlier results that it would only repeat, and where they came from."""
    for name, claim in planned.claims.items():
        if (old := earlier.claims.get(name)) and old.key == claim.key:
            claim.done.update({it: old.done[it] for it in claim.pieces if it in old.done})
    for name, piece in _pieces(planned):
        if piece in planned.claims[name].done:
            machine = earlier.machine_of(name, piece)
            if machine != planned.machine:
                planned.note_worker(machine, name, piece)
    return planned


def _pieces(certificate: Certificate) -> list[tuple[str, str]]:
    return [(name, piece) for name, claim in certificate.claims.items() for piece in claim.pieces]


def remaining(certificate: Certificate) -> list[tuple[str, str]]:
    claims = certificate.claims
    return [(name, piece) for name, piece in _pieces(certificate) if piece not in claims[name].done]


def check_piece(piece: Piece) -> Result | Counterexample | Undecided:
    proof = _proof_for(piece.operation, piece.backends, piece.is_pinned, piece.seconds)
    try:
        return proof.check(piece.name, piece.backends)
    except DisprovedError as error:
        return error.counterexample
    except UndecidedError as error:
        return Undecided(piece.operation, piece.name, str(error))


def check_here(pieces: Sequence[Piece]) -> Iterator[Checked]:
    return (Checked(check_piece(piece)) for piece in pieces)


def prove(
    certificate: Certificate,
    path: PathLike,
    on_piece: Callable[[str], None],
    may_pin: bool = False,
    check: Callable[[Sequence[Piece]], Iterator[Checked]] = check_here,
    seconds: int = SECONDS,
) -> list[Undecided]:
    """Fill in the certificate, and keep it saved however the run ends.

    A piece that the solver leaves open stays to be done, and the others go on.
    """
    saved, undecided = time.monotonic(), []
    pieces = [
        Piece(
            name, piece, certificate.backends, not may_pin or sweeps.path_of(name).exists(), seconds
        )
        for name, piece in remaining(certificate)
    ]
    try:
        for (name, piece, *_), (found, worker) in zip(pieces, check(pieces), strict=True):
            if isinstance(found, Counterexample):
                certificate.counterexample = found
                break
            if isinstance(found, Undecided):
                undecided.append(found)
                continue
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
        claims = certificate.claims.values()
        if certificate.counterexample or undecided or any(claim.done for claim in claims):
            write_certificate(certificate, path)
    return undecided
